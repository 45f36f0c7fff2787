"""How long one collective takes: its launch, its hops, and the time that its busiest link is in use.

Most groups are grids: so many chips along each physical axis. Those have closed forms, the ones in "How to Scale
Your Model". With `V` bytes in the gathered array and `w` bytes a second each way on a link:

    along k chips      all-gather, reduce-scatter     hops
    of a ring          V / 2w                         k / 2
    of a line          V (k - 1) / kw                 k - 1
    on a switch        V (k - 1) / kw                 k - 1, or log2 k between slices

Several axes work at once, so their bandwidths add. Groups whose members are `s` apart interleave, and each gets 1/s
of a link. An all-reduce is a reduce-scatter and then an all-gather. Permutes, and groups that are not grids, are
routed over the machine, and what shares a link waits its turn.

Between nodes of GPUs, NCCL goes round rings of all the members, each ring leaving a node by another port. So a port
carries (n - 1) / n of its share however few the nodes are, and a gather waits for n - 1 hops. A small all-reduce goes
by a tree instead.

Loads are linear in the array's size, so a `Pattern` is worked out once for one byte and then scaled. `Link.seconds`
says how much of `w` is really reached.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spmdsim.cost.device_order import CORE, NETWORK, PhysicalAxis
from spmdsim.cost.topology import Placement
from spmdsim.cost.traffic import Traffic

_EXCHANGES = ("all_to_all", "ragged_all_to_all")
_PERMUTE = "collective_permute"
_Rows = Sequence[Sequence[int]]


class Span(NamedTuple):
    """How a group lies along one physical axis."""

    number: int  # Of the axis, among the machine's.
    axis: PhysicalAxis
    members: int
    stride: int  # The widest gap between members, which is also how many groups share a link.
    closed: bool  # Whether the members go right round a ring.
    hops: int


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """What a collective asks of the machine for each byte of its largest array, operand or result."""

    placement: Placement
    kind: str
    groups: _Rows
    spans: list[Span] | None
    hops_along: dict[PhysicalAxis, int]
    busiest: dict[PhysicalAxis, float]  # The load on the busiest link of each physical axis that is used.

    @property
    def hops(self) -> int:
        return sum(self.hops_along.values())

    @property
    def is_of_two_nodes(self) -> bool:
        """Whether it is an all-reduce among several GPUs on each of two nodes."""
        spans = self.spans or []
        return self.kind == "all_reduce" and _is_one_ring(spans) and spans[0].members == 2

    @property
    def latency(self) -> float:
        """The time for an empty array."""
        startup = self.placement.target.startup + sum(axis.link.startup for axis in self.busiest)
        return startup + sum(hops * axis.link.latency for axis, hops in self.hops_along.items())

    def transfers(self, size: float) -> dict[PhysicalAxis, float]:
        """How long the busiest link of each physical axis is in use."""
        members = {span.axis: span.members for span in self.spans or ()}
        is_tree = self.is_of_two_nodes
        size /= self.placement.axes[0].link.two_nodes if is_tree else 1
        return {
            axis: axis.link.seconds(size * load, self.kind, members.get(axis, len(self.groups[0])), is_tree)
            for axis, load in self.busiest.items()
        }

    def seconds(self, size: float) -> float:
        return self.latency + max(self.transfers(size).values(), default=0.0)

    def traffic(self) -> Traffic:
        """The load on every link."""
        if self.spans is None:
            return _routed(self.kind, self.groups, self.placement)[0]
        traffic, shape = Traffic(self.placement), self.placement.shape
        ordered = np.sort(np.ravel_multi_index(tuple(self.placement.coordinates.T), shape)[np.asarray(self.groups)])
        grids = np.stack(np.unravel_index(ordered, shape), -1).reshape(-1, *(s.members for s in self.spans), len(shape))
        for dim, span in enumerate(self.spans, 1):
            rows = np.moveaxis(grids, dim, -2).reshape(-1, span.members, len(shape))
            _load_rows(traffic, self.kind, rows, span, self.busiest[span.axis])
        return traffic


def pattern(kind: str, groups: _Rows, placement: Placement) -> Pattern:
    """`groups` holds positions in the mesh: the groups of the collective, or a permute's source-target pairs."""
    spans = _grid(kind, groups, placement)
    rounds = 2 if kind == "all_reduce" else 1
    if spans is None:
        traffic, hops = _routed(kind, groups, placement)
        if kind not in (_PERMUTE, *_EXCHANGES):
            rounds *= max(map(len, groups)) - 1
        slowest = hops[np.lexsort((hops.sum(1), hops @ [axis.link.latency for axis in placement.axes]))[-1]]
        along = dict(zip(placement.axes, (rounds * slowest).tolist(), strict=True))
        return Pattern(placement, kind, groups, None, along, traffic.busiest())
    along = {s.axis: rounds * (1 if kind in _EXCHANGES and s.axis.wiring == "switch" else s.hops) for s in spans}
    if _is_one_ring(spans) and kind in ("all_gather", "reduce_scatter"):
        nodes, node = spans
        along = {nodes.axis: nodes.members - 1, node.axis: nodes.members * node.hops}
    loads = _exchange_loads(spans) if kind in _EXCHANGES else _gather_loads(spans)
    return Pattern(placement, kind, groups, spans, along, {axis: rounds * load for axis, load in loads.items()})


def _is_one_ring(spans: list[Span]) -> bool:
    """Whether a group has several GPUs on each of several nodes."""
    return len(spans) == 2 and all(span.axis.wiring == "switch" for span in spans)


def _grid(kind: str, groups: _Rows, placement: Placement) -> list[Span] | None:
    """The groups' extent along each physical axis, if all are the same grid in different places."""
    if kind == _PERMUTE or len(set(map(len, groups))) != 1:
        return None
    chips = placement.coordinates[np.asarray(groups)]
    chips = chips - chips.min(axis=1, keepdims=True)
    shapes = np.sort(np.ravel_multi_index(tuple(np.moveaxis(chips, -1, 0)), placement.shape))
    places = [np.unique(chips[0, :, index]) for index in range(len(placement.axes))]
    if (shapes != shapes[0]).any() or math.prod(map(len, places)) != chips.shape[1]:
        return None
    return [_span(index, placement.axes[index], along) for index, along in enumerate(places) if len(along) > 1]


def _span(index: int, axis: PhysicalAxis, places: np.ndarray) -> Span:
    if axis.wiring == "switch":  # NCCL goes round a ring within a node, and may use a tree between nodes.
        hops = math.ceil(math.log2(len(places))) if axis.name == NETWORK else len(places) - 1
        return Span(index, axis, len(places), 1, False, hops)
    stride, length = int(np.diff(places).max()), int(places[-1])
    closed = axis.wiring == "ring" and axis.size - length <= stride
    return Span(index, axis, len(places), stride, closed, axis.size // 2 if closed else length)


def _gather_loads(spans: list[Span]) -> dict[PhysicalAxis, float]:
    """A level carries only what the quicker levels below it do not: a chip's cores, then a slice, then the network.

    Within a level, the axes share the work and end together.
    """
    loads: dict[PhysicalAxis, float] = {}
    share = 1.0
    for depth in range(3):
        if level := [span for span in spans if {CORE: 0, NETWORK: 2}.get(span.axis.name, 1) == depth]:
            members = math.prod(span.members for span in level)
            own = (share if _is_one_ring(spans) else 1) / members
            arriving = 1.0 if any(span.closed for span in level) else 1 - own
            ports = sum((1 + span.closed) / span.stride for span in level)
            loads |= {span.axis: share * arriving / ports for span in level}
            share /= members
    return loads


def _exchange_loads(spans: list[Span]) -> dict[PhysicalAxis, float]:
    """Every piece goes its own way, so the middle link of a row carries all that changes sides."""

    def load(span: Span) -> float:
        k = span.members
        if span.axis.wiring == "switch":
            return 1 - 1 / k
        return span.stride * (k // 2) * (k - k // 2) / k / (1 + span.closed)

    return {span.axis: load(span) for span in spans}


def _routed(kind: str, groups: _Rows, placement: Placement) -> tuple[Traffic, np.ndarray]:
    """Who sends how much to whom, where there is no grid: directly, or round each group in its own order."""
    flows = []
    for k in set(map(len, groups)):
        rows = np.array([group for group in groups if len(group) == k])
        if kind == _PERMUTE:
            sources, destinations, load = rows[:, 0], rows[:, 1], 1.0
        elif kind in _EXCHANGES:
            sources, destinations, load = np.repeat(rows, k, 1), np.tile(rows, k), 1 / k
        else:
            sources, destinations, load = rows, np.roll(rows, -1, 1), (2 if kind == "all_reduce" else 1) * (1 - 1 / k)
        flows.append((sources.ravel(), destinations.ravel(), np.full(sources.size, load)))
    sources, destinations, loads = map(np.concatenate, zip(*flows))
    traffic = Traffic(placement)
    return traffic, traffic.route(placement.coordinates[sources], placement.coordinates[destinations], loads)


def _load_rows(traffic: Traffic, kind: str, rows: np.ndarray, span: Span, busiest: float) -> None:
    """Loads the links between neighbours in rows of a grid. On a line, they carry less towards the ends."""
    k, index = span.members, span.number
    starts, ends = (chips.reshape(-1, rows.shape[-1]) for chips in (rows, np.roll(rows, -1, 1)))
    if span.axis.wiring == "switch":
        traffic.through_switch(index, starts, ends, busiest)
        return
    behind = np.arange(1, k + 1)
    if span.closed:
        forward = backward = np.ones(k)
    elif kind in _EXCHANGES:
        forward = backward = behind * (k - behind) / ((k // 2) * (k - k // 2))
    else:
        forward, backward = behind % k / (k - 1), (k - behind) / (k - 1)
    lengths = (ends[:, index] - starts[:, index]) % span.axis.size
    for direction, shares in enumerate((forward, backward)):
        traffic.along(index, direction, starts, lengths, np.tile(shares, len(rows)) * busiest / span.stride)
