"""Finds the collectives of a loop whose results are only stored, so that they can wait for the next iteration.

    g = all_reduce(partial)                   stack = dynamic_update_slice(stack, reshape(g * scale), i, 0)

Here `g` is *formatted* by a product and a reshape, and stored in one row of a scan's output. To do that an iteration
later takes `partial`, `scale` and `i`. XLA: `CheckStoreIntoSliceIsCompatible`, and `value_range.cc` for the row.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator

from spmdsim.compiler.optimize.iterations import Rewrite, must_run
from spmdsim.ir import Op, Value
from spmdsim.ir.graph import made_by
from spmdsim.ir.ops import ALL_ELEMENTWISE, splat_of

_FORMATTING = ALL_ELEMENTWISE.union(
    ("slice", "dynamic_slice", "pad", "reshape", "transpose", "broadcast_in_dim", "concatenate", "reduce"),
    ("bitcast_convert", "custom_call", "all_reduce", "all_gather", "reduce_scatter", "collective_permute"),
)
_LINEAR: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
}


class Stores:
    """`stacks` has each update in which one of the `candidates` ends, and the place of the carry that it fills."""

    def __init__(self, r: Rewrite, candidates: Iterable[Op]) -> None:
        self.graph, self.body, self.counter = r.graph, r.body, r.counter
        self.ends = r.trips[0], r.trips[-1]
        self._from_outside = r.depending_on([*r.body.args, *(op.result for op in r.graph.captures(r.body))])
        self.stacks: dict[Value, int] = {}
        self._ops: dict[Op, None] = {}
        for op in candidates:
            if len(op.operands) == 1:
                self._follow(op)

    def inputs(self) -> list[Value]:
        """What the collectives, their formatting and the updates need from the rest of their iteration."""
        values = (value for op in self._ops for value in _costly_operands(op) if value.op not in self._ops)
        return [x for x in dict.fromkeys(values) if not (made_by(x, "constant") or made_by(x, "capture"))]

    def _follow(self, collective: Op) -> None:
        ops, updates = [collective], []
        for op in ops:
            for user in (user for value in op.results for user in self.graph.users(value) if user not in ops):
                if user.name == "dynamic_update_slice" and user.operands[1] in op.results:
                    updates.append(user)
                elif self._is_formatting(user):
                    ops.append(user)
                else:
                    return
        if len(set(updates)) == 1 and (carry := self._stack_of(updates[0])) is not None:
            self.stacks[updates[0].result] = carry
            self._ops.update(dict.fromkeys([*ops, updates[0]]))

    def _is_formatting(self, op: Op) -> bool:
        """A slice's place may depend on the device, but on nothing that comes into the loop."""
        if op.name == "dynamic_slice":
            return self._from_outside.isdisjoint(op.operands[1:])
        return op.name in _FORMATTING and not must_run(self.graph, op)

    def _stack_of(self, update: Op) -> int | None:
        """The carry of which the update writes one row in each iteration, if nothing else in the loop reads it."""
        stack, _, *starts = update.operands
        rows = [start for start in starts if splat_of(start) != 0]
        if stack not in self.body.args or len(stack.uses) > 1 or len(update.result.uses) > 1 or len(rows) != 1:
            return None
        carry, span = self.body.args.index(stack), self._span(rows[0])
        is_row = span is not None and not made_by(rows[0], "constant")
        return carry if is_row and self.graph.returns(self.body)[carry] is update.result else None

    def _span(self, index: Value) -> tuple[int, int] | None:
        """The least and the most that it can be, if it is linear in the counter, and that is the first carry."""
        op = index.op
        if op is None:
            is_counter = self.counter.carry == 0 and index is self.body.args[0]
            return _ends([self.counter.start + self.counter.step * trip for trip in self.ends]) if is_counter else None
        if op.name == "constant":
            return _ends([int(splat_of(index))])
        if op.name == "select":
            choice = self._decided(op.operands[0])
            return None if choice is None else self._span(op.operands[1 if choice else 2])
        spans = [span for x in op.operands if op.name in _LINEAR and (span := self._span(x))]
        if not spans or len(spans) < len(op.operands) or (op.name == "multiply" and all(a < b for a, b in spans)):
            return None
        return _ends(list(itertools.starmap(_LINEAR[op.name], itertools.product(*spans))))

    def _decided(self, test: Value) -> bool | None:
        """JAX asks whether an index is negative, to count it from the end."""
        op = made_by(test, "compare")
        left, right = map(self._span, op.operands) if op and op.attrs.comparison_direction == "LT" else (None, None)
        if left is None or right is None:
            return None
        return True if left[1] < right[0] else False if left[0] >= right[1] else None


def _ends(numbers: list[int]) -> tuple[int, int]:
    return min(numbers), max(numbers)


def _costly_operands(op: Op) -> Iterator[Value]:
    """A slice's place and a broadcast are made again, and the stack is at hand."""
    operands = {"dynamic_slice": op.operands[:1], "dynamic_update_slice": op.operands[1:]}.get(op.name, op.operands)
    for value in operands:
        spread = made_by(value, "broadcast_in_dim")
        yield spread.operands[0] if spread else value
