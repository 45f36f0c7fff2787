"""Which dimensions of a program's values are the same logical one, such as its batch or its heads.

Two are the same when an op's factor rule gives them one letter, or when a loop or a call hands the value on. In

    y = relu(x @ up) @ down         x: [b, d]   up: [d, f]   down: [f, e]   y: [b, e]

there are four. `across` takes one step along a dimension, the walks take many, and `of` names all that they reach.

A mesh axis can split several dimensions at once if they never meet in a matmul, and such a set is a *scheme*:
{b} is data parallelism, {f} is Megatron's column-then-row split, and {d, e} is its transpose. Layers whose weights
are named alike share their dimensions, so a model of any depth has only a handful of schemes.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any

from spmdsim.analysis.names import argument_names, fold_numbers
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation.rules import rule_of
from spmdsim.cost.flops import flops
from spmdsim.ir import Op, Value
from spmdsim.ir.dataflow import Users, edges, users
from spmdsim.ir.ops import MATMULS

Dimension = Hashable
Scheme = frozenset[Dimension]
At = tuple[Value, int]
"""A value and one of its dimensions."""
_MOST_SCHEMES = 6
_FURTHEST_BACK = 400


def names_at(value: Value, dim: int) -> tuple[str, ...]:
    """The mesh axes that split a dimension, in whole or in part."""
    dims = value.sharding.dims if value.sharding else ()
    return tuple(dict.fromkeys(axis.name for axis in dims[dim].axes)) if dims else ()


class Dimensions:
    """Those of a prediction's annotated module, in which calls are inlined. Nothing is worked out until it is asked."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction, self._body = prediction, prediction.annotated.module.main.body

    # One step

    @cached_property
    def _users(self) -> Users:
        return users(self._body)

    def users(self, value: Value) -> list[Op]:
        return list(filter(None, self._users[value]))

    @cached_property
    def _handed(self) -> tuple[dict[Value, list[Value]], dict[Value, list[Value]]]:
        """What each value is handed on as, and what it was handed from. A `shard_map` has dimensions of its own."""
        onwards: dict[Value, list[Value]] = defaultdict(list)
        back: dict[Value, list[Value]] = defaultdict(list)
        for op in self._body.walk():
            for sources, targets in edges(op) if op.name != "sdy.manual_computation" else ():
                for source, target in itertools.product(sources, targets):
                    onwards[source].append(target)
                    back[target].append(source)
        return onwards, back

    def _factors(self, op: Op) -> Iterator[tuple[int, int, int | None, int]]:
        """For each dimension of each of the op's tensors: its major factor of a size above 1, and its minor one."""
        if op.name == "sdy.reshard":
            yield from ((tensor, dim, dim, dim) for tensor in (0, 1) for dim in range(op.result.type.rank))
        elif rule := rule_of(op, self._prediction.options.behaviours):
            for tensor, dims in enumerate(rule.tensors):
                for dim, factors in enumerate(dims):
                    major = next((f for f in factors if rule.factors[f].size > 1), None)
                    yield tensor, dim, None if major is None or rule.factors[major].blocked else major, factors[-1]

    def across(self, op: Op, tensor: int, dim: int) -> dict[int, int]:
        """Where else a dimension is among the op's tensors, which are its operands and then its results."""
        factors = list(self._factors(op))
        wanted = next((major for *at, major, _ in factors if at == [tensor, dim]), None)
        return {
            other: index for other, index, *ends in factors if other != tensor and wanted is not None and wanted in ends
        }

    # Walks

    def last_split(self, value: Value, dim: int, axis: str) -> At | None:
        """The nearest value that this one is made from in which `axis` still splits the dimension."""
        reached = _reached((value, dim), self._earlier, lambda at: True)
        return next((at for at in itertools.islice(reached, _FURTHEST_BACK) if axis in names_at(*at)), None)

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
        for op in self.users(value):
            count = len(op.operands)
            places = self.across(op, list(op.operands).index(value), dim)
            yield from ((op.results[tensor - count], index) for tensor, index in places.items() if tensor >= count)
        yield from ((new, dim) for new in self._handed[0].get(value, ()))

    # The whole program

    @cached_property
    def _constants(self) -> set[Value]:
        """One array of zeros may be shared by ops that have nothing in common."""
        found: set[Value] = set()
        for op in self._body.walk():
            if not op.regions and found.issuperset(op.operands):
                found.update(op.results)
        return found

    @cached_property
    def _ops(self) -> list[Op]:
        return [op for op in self._body.walk() if self._constants.isdisjoint(op.results)]

    @cached_property
    def matmuls(self) -> list[Op]:
        return [op for op in self._ops if op.name in MATMULS]

    @cached_property
    def _sets(self) -> Any:
        from networkx.utils import UnionFind

        sets = UnionFind()
        for op in self._ops:
            values, alike = (*op.operands, *op.results), defaultdict(list)
            for tensor, dim, major, _ in self._factors(op):
                if major is not None and values[tensor] not in self._constants:
                    alike[major].append((values[tensor], dim))
            for places in alike.values():
                sets.union(*places)
        for source, targets in self._handed[0].items():
            _equate(sets, [value for value in (source, *targets) if value not in self._constants])
        _join_layers(sets, argument_names(self._prediction), self._body.args)
        return sets

    def of(self, value: Value) -> tuple[Dimension, ...]:
        return tuple(self._sets[value, dim] for dim in range(value.type.rank))

    def sizes_in(self, op: Op) -> dict[Dimension, int]:
        """The dimensions that meet in an op."""
        return {
            d: size for value in (*op.operands, *op.results) for d, size in zip(self.of(value), value.shape) if size > 1
        }

    def schemes(self) -> list[Scheme]:
        """Each of the busiest dimensions with all that can join it. A program with no matmul is judged by every op."""
        work: Counter[Dimension] = Counter()
        rivals: dict[Dimension, set[Dimension]] = defaultdict(set)
        for op in self.matmuls or self._ops:
            together = self.sizes_in(op)
            for dimension in together:
                work[dimension] += int(flops(op)) + sum(result.type.size for result in op.results)
                rivals[dimension].update(together)
        given = {dimension for argument in self._body.args for dimension in self.of(argument)}
        ranked = sorted(work, key=lambda dimension: (dimension not in given, -work[dimension]))
        found: dict[Scheme, None] = {}
        for first in ranked[: 4 * _MOST_SCHEMES]:
            scheme = {first}
            for dimension in ranked:
                if rivals[dimension].isdisjoint(scheme):
                    scheme.add(dimension)
            found[frozenset(scheme)] = None
        return list(found)[:_MOST_SCHEMES]


def _reached(start: At, neighbours: Callable[[Value, int], Iterator[At]], passes: Callable[[At], bool]) -> Iterator[At]:
    pending, seen = [start], {start}
    for at in pending:
        yield at
        for other in neighbours(*at):
            if other not in seen and passes(other):
                seen.add(other)
                pending.append(other)


def _equate(sets: Any, values: list[Value]) -> None:
    for dim in range(values[0].type.rank):
        sets.union(*((value, dim) for value in values))


def _join_layers(sets: Any, names: Iterable[str], arguments: Iterable[Value]) -> None:
    """Square `w1` and `w2` look like two layers, but the columns of `w1` are the rows of `w2`, so they stay apart."""

    def are_crossed(a: Value, b: Value) -> bool:
        return any(sets[a, i] == sets[b, j] for i, j in itertools.permutations(range(a.type.rank), 2))

    models: dict[object, list[Value]] = defaultdict(list)
    for name, argument in zip(names, arguments):
        alike = models[fold_numbers(name), argument.type]
        if model := next((model for model in alike if not are_crossed(model, argument)), None):
            _equate(sets, [model, argument])
        else:
            alike.append(argument)
