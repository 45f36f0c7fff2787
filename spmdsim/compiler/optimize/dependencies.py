"""Which collectives of a block wait for which, and the order in which XLA lists them.

    a = all_gather(w);  b = all_gather(v);  s = all_reduce(tanh(x @ a) @ b)

Here `s` waits for `a`, and then for `b`. Each batch that is formed can change the order, so it is asked for several
times. The ops in between do not affect the order, so they are left out.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from spmdsim.ir import Block, Op
from spmdsim.ir.graph import Graph

_KINDS = frozenset({"all_gather", "all_reduce", "reduce_scatter", "collective_permute"})
Batches = Mapping[Op, Sequence[Op]]


class _Junction(NamedTuple):
    """A collective, or an op at which several meet. `reached` has a bit for each collective up to here."""

    op: Op
    inputs: Sequence[_Junction]
    reached: int


class Dependencies:
    """It holds until the graph is edited, so the passes that form batches come last."""

    def __init__(self, graph: Graph, block: Block) -> None:
        nearest: dict[Op | None, _Junction] = {}
        bit = 1
        for op in graph.ops(block):
            inputs, reached = [], 0
            for value in graph.inputs(op) if op.regions else op.operands:
                if (junction := nearest.get(value.op)) and (more := reached | junction.reached) != reached:
                    inputs.append(junction)
                    reached = more
            if op.name in _KINDS:
                nearest[op], bit = _Junction(op, inputs, reached | bit), bit << 1
            elif inputs:
                nearest[op] = _Junction(op, inputs, reached) if len(inputs) > 1 else inputs[0]
        self._nearest = nearest
        self._roots = [nearest[root] for root in graph.roots(block) if root in nearest]

    def among(self, ops: Container[Op], batches: Batches) -> tuple[list[Op], list[int]]:
        """These collectives in order, and for each a set of bits: which of the others must have finished before it."""
        ordered: list[Op] = []
        needs: list[int] = []
        after: dict[Op, int] = {}
        for members, inputs in self._in_order(batches):
            need = 0
            for junction in inputs:
                need |= after[junction.op]
            for op in members:
                after[op] = need
                if op in ops:
                    needs.append(need)
                    after[op] |= 1 << len(ordered)
                    ordered.append(op)
        return ordered, needs

    def _in_order(self, batches: Batches) -> Iterator[tuple[Sequence[Op], Sequence[_Junction]]]:
        """Each batch or lone op with its inputs, in the order of `Graph.ops`."""
        seen: set[Op] = set()
        stack: list[tuple[Sequence[Op], Sequence[_Junction], Iterator[_Junction]]] = [((), (), iter(self._roots))]
        while stack:
            for op, inputs, _ in stack[-1][2]:
                if op not in seen:
                    if members := batches.get(op):
                        inputs = [junction for member in members for junction in self._nearest[member].inputs]
                    seen.update(members := members or (op,))
                    stack.append((members, inputs, iter(inputs)))
                    break
            else:
                yield stack.pop()[:2]
