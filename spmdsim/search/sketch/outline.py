"""A program with everything taken out that cannot make one sharding differ from another.

Values that are joined by elementwise ops, or handed round a loop, share a *slot*, and so do all the values of one
annotation. Then ops that do the same to the same slots are one *node*. That folds the layers of an unrolled model onto
each other, and a recomputed forward pass onto the first:

    h1 = tanh(x @ w1) * 2;  x1 = pin(h1);  h2 = tanh(x1 @ w2) * 2;  x2 = pin(h2)

has the slots {x}, {w1, w2} and {h1, x1, h2, x2}, and little else. A slot knows how much time and memory went to its
values, as if one device had all of them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from spmdsim._util.disjoint_sets import DisjointSets
from spmdsim.compiler.propagation.step import Link
from spmdsim.cost.estimate import Cost
from spmdsim.cost.flops import flops
from spmdsim.ir import Op, Value
from spmdsim.ir.dataflow import edges
from spmdsim.ir.ops import ELEMENTWISE, MATMULS
from spmdsim.records.collective import KINDS
from spmdsim.search.annotations import Annotations, has_a_spec
from spmdsim.search.dimensions import handing_on
from spmdsim.sharding.sharding import Sharding


@dataclass(eq=False, slots=True)
class Node:
    """`slots` are those of its operands and then its results, with None for a constant. `sizes` are their bytes.

    `seconds` is the time of all its `runs` on one device. A matmul's may instead be that of reading its operands.
    """

    link: Link
    slots: tuple[int | None, ...]
    sizes: tuple[int, ...]
    runs: int
    seconds: float = 0.0
    is_matmul: bool = False
    sending: float = 0.0
    """The time of its collectives in the real prediction."""


class Outline:
    """`stated` has the annotation of each slot that has one, and `fixed` the shardings that no search can change.

    `now` has what the real propagation gave each of the other slots.
    """

    def __init__(self, annotations: Annotations, cost: Cost) -> None:
        self._annotations, self._dimensions, self._chip = annotations, annotations.dimensions, cost.target
        self._sets, self._slots = DisjointSets(), dict[Value, int]()
        self.now: dict[int, Sharding | None] = {}
        self.stated: dict[int, int] = {}
        self.fixed: dict[int, Sharding | None] = {}
        self._nodes: list[Node] = []
        self._of_op: dict[Op, Node] = {}
        self._copies: set[tuple[Value, int]] = set()
        self._state_annotations()
        for op in self._dimensions.ops:
            self._add(op)
        self._add_results()
        self.seconds: dict[int | None, float] = defaultdict(float)  # None has what no sharding changes.
        self.bytes: dict[int | None, float] = defaultdict(float)
        self._join_repeats()
        self._weigh(cost)
        self._add_collectives(cost)
        self.nodes = self._distinct_nodes()

    def slot(self, value: Value) -> int:
        if value not in self._slots:
            self._slots[value] = slot = self._sets.new()
            self.now[slot] = value.sharding
        return self._sets.find(self._slots[value])

    def _is_free(self, slot: int) -> bool:
        return slot not in self.stated and slot not in self.fixed

    def _state_annotations(self) -> None:
        annotations, arguments = self._annotations, self._annotations.prediction.annotated.module.main.body.args
        own = {each: self._sets.new() for each in annotations}
        self.stated = {slot: index for index, slot in enumerate(own.values())}
        for each, slot in own.items():
            self._slots.update(dict.fromkeys((*each.values, *(arguments[i] for i in each.arguments)), slot))
        self._slots.update((value, own[each]) for value, each in annotations.pinned.items())
        for value in arguments:
            if value not in self._slots:
                self.fixed[self.slot(value)] = value.sharding

    def _add(self, op: Op) -> None:
        runs, constants = self._dimensions.runs[op], self._dimensions.constants
        if op.name in ELEMENTWISE or op.name == "sdy.reshard":
            if op.name == "sdy.reshard" and not has_a_spec(op.result.sharding):
                self._fix(op.result, op.result.sharding)
            for operand in op.operands:
                if operand.shape and operand not in constants:
                    self._hand_on(operand, self.slot(op.result), runs)
        elif op.name == "sdy.manual_computation":
            for operand, wanted in zip(op.operands, op.attrs.in_shardings):
                self._hand_on(operand, self._fix(Value(operand.type), wanted), runs)
            for result in op.results:
                self._fix(result, result.sharding)
        elif link := self._dimensions.link(op):
            values = (*op.operands, *op.results)
            slots = tuple([self.slot(v) if v.shape and v not in constants else None for v in values])
            node = self._of_op[op] = Node(link, slots, tuple([v.type.bytes for v in values]), runs)
            self._nodes.append(node)
            if op.name in MATMULS:
                dtype, chip = op.operands[0].type.dtype, self._chip
                node.is_matmul = True
                node.seconds = runs * flops(op) / (chip.matmul_rate(dtype) * chip.matmul_efficiency(dtype))
        else:
            for sources, targets in edges(op):
                for value in (*sources, *targets[1:]):
                    if value.shape and value not in constants:
                        self._hand_on(value, self.slot(targets[0]), runs)

    def _add_results(self) -> None:
        returns = self._annotations.prediction.annotated.module.main.body.returns
        for slot, index in self.stated.items():
            for result in self._annotations[index].results:
                self._hand_on(returns[result], slot, 1)

    def _fix(self, value: Value, sharding: Sharding | None) -> int:
        slot = self._slots[value] = self._sets.new()
        self.fixed[slot] = sharding
        return slot

    def _hand_on(self, value: Value, target: int, runs: int) -> None:
        """Two slots become one, unless either has a sharding of its own. XLA reshards a value once for all users."""
        source = self.slot(value)
        if self._is_free(source) and self._is_free(target) and self.now[source] is self.now[target]:
            self._sets.union(source, target)
        elif source != target and value.shape and (value, target) not in self._copies:
            self._copies.add((value, target))
            self._nodes.append(Node(handing_on(value.shape), (source, target), (value.type.bytes,) * 2, runs))

    def _found(self, slots: Sequence[int | None]) -> tuple[int | None, ...]:
        return tuple([None if slot is None else self._sets.find(slot) for slot in slots])

    def _join_repeats(self) -> None:
        first: dict[Hashable, int] = {}
        for node in self._nodes:
            *operands, result = self._found(node.slots)
            if result is not None and self._is_free(result):
                self._sets.union(first.setdefault((node.link, self.now[result], *operands), result), result)

    def _distinct_nodes(self) -> list[Node]:
        distinct: dict[Hashable, Node] = {}
        for node in self._nodes:
            node.slots = self._found(node.slots)
            first = distinct.setdefault((node.link, node.slots, node.sizes), node)
            if first is not node:
                first.runs += node.runs
                first.seconds += node.seconds
                first.sending += node.sending
        return list(distinct.values())

    def _weigh(self, cost: Cost) -> None:
        """The real kernels say what fusion leaves of each op, and the real peak which values are alive at once."""
        for op, seconds in cost.schedule.computing():
            origin = op.origin
            node = self._of_op.get(origin) if origin else None
            if origin and node and node.is_matmul and op.name in MATMULS:
                continue
            if origin and op.name == "dynamic_slice" != origin.name:  # It takes a device's own part, for a reshard.
                origin = None
            largest = max(_arrays(origin), key=lambda value: value.type.size, default=None) if origin else None
            if node and origin and origin.name in _OF_THE_RESULT and op.name == origin.name:
                largest = origin.result
            self._charge(self.seconds, largest, seconds)
        arguments = self._annotations.prediction.annotated.module.main.body.args
        runs = self._dimensions.runs
        for argument, maker, size in cost.memory.holders():
            origin = maker.origin if maker and maker.name not in KINDS else None
            made = origin.result if origin and origin.results and not origin.regions else None
            if origin and made and size * shards_of(made.sharding) > made.type.bytes * runs.get(origin, 0):
                made = None  # It holds more than the op makes, such as a gathered operand.
            self._charge(self.bytes, made if argument is None else arguments[argument], size)

    def _add_collectives(self, cost: Cost) -> None:
        for c in cost.collectives:
            op, seconds = c._op.origin, cost.seconds_of(c) * c.runs
            if op in self._of_op:
                self._of_op[op].sending += seconds
            elif op and op.results and op.result.shape and op.result in self._slots:
                operands = [v for v in op.operands if v.shape == op.result.shape and v in self._slots] or [op.result]
                operand = next((v for v in operands if v.sharding is not op.result.sharding), operands[0])
                slots, sizes = (self.slot(operand), self.slot(op.result)), (operand.type.bytes,) * 2
                self._nodes.append(Node(handing_on(operand.shape), slots, sizes, 0, sending=seconds))

    def _charge(self, account: dict[int | None, float], value: Value | None, amount: float) -> None:
        if value is None or value not in self._slots:
            account[None] += amount
        else:
            account[self.slot(value)] += amount * shards_of(value.sharding)


_OF_THE_RESULT = frozenset({"slice", "dynamic_slice", "gather"})


def _arrays(op: Op) -> Iterator[Value]:
    return iter((*op.results, *op.operands) if not op.regions or op.name in ("reduce", "scatter", "sort") else ())


def shards_of(sharding: Sharding | None) -> int:
    return math.prod([dim.shards for dim in sharding.dims]) if sharding else 1
