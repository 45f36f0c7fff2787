"""A rough price for any choice of shardings, in a hundredth of the time that it takes to predict one.

    outline    the program with its repeats and its elementwise ops folded away
    prices     what one op costs, from its factors

Propagation is the real one, but nothing is partitioned or scheduled. No sharding crosses an annotation, so the
annotations cut the outline into *regions* that are priced apart. Changing one annotation prices only the regions that
touch it:

    x ──[ up, gelu ]── pin ──[ down ]── pin        w_up touches the first region, and w_down the second

A sketch only picks the choices that are worth predicting. None of its figures is ever reported.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from spmdsim._util.disjoint_sets import DisjointSets
from spmdsim.compiler.propagation import network
from spmdsim.compiler.propagation.solve import solve
from spmdsim.compiler.propagation.step import Shardings
from spmdsim.cost.topology import Placement
from spmdsim.ir import Op, tensor
from spmdsim.ir.ops import mapped
from spmdsim.search.annotations import Choice
from spmdsim.search.sketch.outline import Node, Outline, shards_of
from spmdsim.search.sketch.prices import Prices
from spmdsim.sharding.axes import Axes
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec

_NO_OP, _ANY_ARRAY = Op("", (), ()), tensor((1,), "f32")
_LEAST_SURPRISE = 0.75  # Where the sketch is too dear for one op and too cheap for another, they may be one collective.


class Price(NamedTuple):
    """For one device."""

    computing: float = 0.0
    communicating: float = 0.0
    memory: float = 0.0


def total(prices: Iterable[Price]) -> Price:
    return Price(*map(sum, zip(*prices)))


class Region:
    """Nodes, with the slots that they `own`. `annotations` has the slot of each annotation that bears on them."""

    def __init__(self, outline: Outline, nodes: Sequence[Node], own: Sequence[int]) -> None:
        self.nodes, self.net = nodes, network.Network()
        reached = dict.fromkeys((*own, *(slot for node in nodes for slot in node.slots if slot is not None)))
        local = {slot: self.net.slot(_ANY_ARRAY, outline.fixed.get(slot)) for slot in reached}
        for node in nodes:
            slots = [self.net.slot(_ANY_ARRAY) if slot is None else local[slot] for slot in node.slots]
            made = network.Node(_NO_OP, slots, node.link.rule.operand_count, node.link, self.net.main)
            self.net.main.nodes.append(made)
            for slot in slots:
                self.net.users[slot].append(made)
        self.net.number()
        self.annotations = {outline.stated[slot]: local[slot] for slot in reached if slot in outline.stated}
        self._indices = tuple(self.annotations)
        self.own = [(local[slot], outline.seconds.get(slot, 0.0), outline.bytes.get(slot, 0.0)) for slot in own]

    def specs(self, choice: Choice) -> Choice:
        return mapped(self._indices, choice)

    def placed(self, shardings: Sequence[Sharding | None]) -> list[tuple[Node, Shardings]]:
        """Each node with the shardings of its tensors, given that of each slot."""
        return [(node, mapped(made.slots, shardings)) for node, made in zip(self.nodes, self.net.main.nodes)]


def regions_of(outline: Outline, firm: Collection[int]) -> list[Region]:
    """The `firm` annotations always have a spec. Each is a region of its own, with no nodes."""
    walls = {slot for slot, index in outline.stated.items() if index in firm}.union(outline.fixed)
    sets, number = DisjointSets(), defaultdict[int, int](lambda: sets.new())
    places = []
    for node in outline.nodes:
        places.append(place := sets.new())
        for slot in node.slots:
            if slot is not None and slot not in walls:
                sets.union(place, number[slot])
    nodes: dict[int, list[Node]] = defaultdict(list)
    own: dict[int, list[int]] = defaultdict(list)
    for node, place in zip(outline.nodes, places):
        nodes[sets.find(place)].append(node)
    for slot in dict.fromkeys((*outline.seconds, *outline.bytes)):
        if slot is not None:
            own[sets.find(number[slot])].append(slot)
    return [Region(outline, nodes[place], own[place]) for place in dict.fromkeys((*nodes, *own))]


class Sketch:
    """Prices choices on one mesh. `effort` counts the nodes that it has gone through."""

    def __init__(self, outline: Outline, regions: Sequence[Region], mesh: Mesh, placement: Placement) -> None:
        self.mesh, self.effort = mesh, 0
        self._regions, self._now, self._prices = regions, outline.now, Prices(mesh, placement)
        self._rest = Price(outline.seconds.get(None, 0.0), 0.0, outline.bytes.get(None, 0.0))
        self._solved, self._node, self._sharding = cache(self._solve), cache(self._prices.of), cache(self._of_spec)
        self._touching: dict[int, list[Region]] = defaultdict(list)
        for region in regions:
            for index in region.annotations:
                self._touching[index].append(region)
        self._surprises: dict[Hashable, float] = {}

    def learn(self, choice: Choice) -> None:
        """Takes in the real collectives, which were those of this choice.

        Where XLA does worse than the cheapest way, the difference is charged to the op for as long as its shardings
        stay as they are. So whatever is really dear is worth changing, even if the sketch cannot tell why.
        """
        gaps: dict[Hashable, float] = defaultdict(float)
        for region in self._regions:
            specs = region.specs(choice)
            for node, shardings in region.placed(self._solved(region, specs)[1]):
                gap = node.sending - self._node(node, shardings).communicating
                gaps[(node, shardings) if gap <= 0 or self._is_as_predicted(node, shardings) else (region, specs)] += (
                    gap
                )
        share = max(sum(gaps.values()) / (sum(gap for gap in gaps.values() if gap > 0) or 1), _LEAST_SURPRISE)
        self._surprises = {key: gap * share for key, gap in gaps.items() if gap > 0}
        self._solved.cache_clear()

    def _is_as_predicted(self, node: Node, shardings: Shardings) -> bool:
        pairs = ((self._now[slot], sharding) for slot, sharding in zip(node.slots, shardings) if slot in self._now)
        return all(_axes(real) == _axes(sketched) for real, sketched in pairs)

    def price(self, choice: Choice) -> Price:
        return total([self._rest, *(self._in(region, choice)[0] for region in self._regions)])

    def best_case(self, choice: Choice, annotations: Iterable[int], price: Price) -> Price:
        """The choice's `price` if all that these annotations bear on were shared out evenly, with nothing sent."""
        regions, devices = self._near(annotations), self.mesh.size
        now = total([Price(), *(self._in(region, choice)[0] for region in regions)])
        own = [each for region in regions for each in region.own]
        seconds = sum(node.seconds for region in regions for node in region.nodes) + sum(each[1] for each in own)
        least = Price(seconds / devices, 0.0, sum(each[2] for each in own) / devices)
        return Price(*(whole - old + new for whole, old, new in zip(price, now, least)))

    def _near(self, annotations: Iterable[int]) -> Collection[Region]:
        return dict.fromkeys(region for index in annotations for region in self._touching[index])

    def _in(self, region: Region, choice: Choice) -> tuple[Price, Sequence[Sharding | None]]:
        return self._solved(region, region.specs(choice))

    def _of_spec(self, spec: Spec | None) -> Sharding | None:
        return None if spec is None else Sharding.of(self.mesh, *spec)

    def _solve(self, region: Region, specs: Choice) -> tuple[Price, Sequence[Sharding | None]]:
        self.effort += len(region.nodes)
        seeds = [seed if seed and seed.mesh is self.mesh else None for seed in region.net.seeds]
        for slot, spec in zip(region.annotations.values(), specs):
            seeds[slot] = self._sharding(spec)
        shardings = solve(region.net, seeds).shardings if None in seeds else seeds
        computing, communicating, memory = 0.0, self._surprises.get((region, specs), 0.0), 0.0
        for key in region.placed(shardings):
            seconds = self._node(*key)
            computing += seconds.computing
            communicating += seconds.communicating + self._surprises.get(key, 0.0)
        for slot, own_seconds, size in region.own:
            count = shards_of(shardings[slot])
            computing, memory = computing + own_seconds / count, memory + size / count
        return Price(computing, communicating, memory), shardings


def _axes(sharding: Sharding | None) -> dict[int, Axes]:
    return {index: dim.axes for index, dim in enumerate(sharding.dims) if dim.axes} if sharding else {}
