"""Follows one dimension of a value through the annotated module, by the factors of the sharding rules.

In `y = tanh(x @ w)`, dimension 0 of `x` is dimension 0 of `y`. Dimension 1 of `x` ends at the matmul.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation import rule_of
from spmdsim.ir import Op, Value

At = tuple[Value, int]
"""A value and one of its dimensions."""
_FURTHEST_BACK = 400


def names_at(value: Value, dim: int) -> tuple[str, ...]:
    """The mesh axes that split a dimension, in whole or in part."""
    dims = value.sharding.dims if value.sharding else ()
    return tuple(dict.fromkeys(axis.name for axis in dims[dim].axes)) if dims else ()


class Dimensions:
    def __init__(self, prediction: Prediction) -> None:
        self._module, self._behaviours = prediction.annotated.module, prediction.options.behaviours

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        users: dict[Value, list[Op]] = defaultdict(list)
        for op in self._module.main.body.walk():
            for value in op.operands:
                users[value].append(op)
        return users

    @cached_property
    def _handed(self) -> tuple[dict[Value, list[Value]], dict[Value, list[Value]]]:
        """What each value is handed on as, and what it was handed from, by loops, branches and barriers."""
        pairs: list[tuple[Value, Value]] = []
        for op in self._module.main.body.walk():
            if op.name == "optimization_barrier":
                pairs += zip(op.operands, op.results)
            elif op.name == "while":
                body = op.regions[1]
                pairs += (*zip(op.operands, body.args), *zip(body.returns, body.args), *zip(body.returns, op.results))
            elif op.name in ("case", "if"):
                pairs += (pair for region in op.regions for pair in zip(region.returns, op.results))
        onwards: dict[Value, list[Value]] = defaultdict(list)
        back: dict[Value, list[Value]] = defaultdict(list)
        for old, new in pairs:
            onwards[old].append(new)
            back[new].append(old)
        return onwards, back

    def across(self, op: Op, tensor: int, dim: int) -> dict[int, int]:
        """Where else a dimension is among the op's tensors, which are its operands and then its results."""
        if op.name == "sdy.reshard":
            return {1 - tensor: dim}
        rule = rule_of(op, self._behaviours)
        if rule is None or dim >= len(rule.tensors[tensor]):
            return {}

        def major(factors: tuple[int, ...]) -> int | None:
            return next((factor for factor in factors if rule.factors[factor].size > 1), None)

        wanted = major(rule.tensors[tensor][dim])
        return {
            other: index
            for other, dims in enumerate(rule.tensors)
            for index, factors in enumerate(dims)
            if other != tensor and wanted is not None and (major(factors) == wanted or factors[-1] == wanted)
        }

    def last_split(self, value: Value, dim: int, axis: str) -> At | None:
        """The nearest value that this one is made from in which `axis` still splits the dimension."""
        reached = _reached((value, dim), self._earlier, lambda at: True)
        return next((at for at, _ in zip(reached, range(_FURTHEST_BACK)) if axis in names_at(*at)), None)

    def onwards_without(self, value: Value, dim: int, axis: str) -> list[At]:
        """The dimension here and in all that is made from it, as far as `axis` stays off it. Nearest first."""
        return list(_reached((value, dim), self._later, lambda at: axis not in names_at(*at)))

    def _earlier(self, value: Value, dim: int) -> Iterator[At]:
        if op := value.op:
            count = len(op.operands)
            places = self.across(op, count + op.results.index(value), dim)
            yield from ((op.operands[tensor], index) for tensor, index in places.items() if tensor < count)
        yield from ((old, dim) for old in self._handed[1].get(value, ()))

    def _later(self, value: Value, dim: int) -> Iterator[At]:
        for op in self.users[value]:
            count = len(op.operands)
            places = self.across(op, list(op.operands).index(value), dim)
            yield from ((op.results[tensor - count], index) for tensor, index in places.items() if tensor >= count)
        yield from ((new, dim) for new in self._handed[0].get(value, ()))


def _reached(start: At, neighbours: Callable[[Value, int], Iterator[At]], passes: Callable[[At], bool]) -> Iterator[At]:
    pending, seen = [start], {start}
    for at in pending:
        yield at
        for other in neighbours(*at):
            if other not in seen and passes(other):
                seen.add(other)
                pending.append(other)
