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
from functools import cached_property, lru_cache

from spmdsim._util.disjoint_sets import DisjointSets
from spmdsim.analysis.names import argument_names, fold_numbers
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation.factors import identity
from spmdsim.compiler.propagation.rounds import PASSES_THROUGH
from spmdsim.compiler.propagation.rules import link_of
from spmdsim.compiler.propagation.step import Link, link
from spmdsim.cost.flops import flops
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.dataflow import Users, edges, users
from spmdsim.ir.loops import trip_count
from spmdsim.ir.ops import ELEMENTWISE, MATMULS, WITH_BODY

Dimension = int
Scheme = frozenset[Dimension]
At = tuple[Value, int]
"""A value and one of its dimensions."""
_MOST_SCHEMES = 8
_FURTHEST_BACK = 400
_MOST_IN_A_LAYER = 8  # Weights of one type whose names differ only in a number.
_KEEPS_CONSTANT = ELEMENTWISE | {"constant", "iota", "broadcast_in_dim", "reshape", "slice", "transpose", "pad"}


def names_at(value: Value, dim: int) -> tuple[str, ...]:
    """The mesh axes that split a dimension, in whole or in part."""
    dims = value.sharding.dims if value.sharding else ()
    return tuple(dict.fromkeys(axis.name for axis in dims[dim].axes)) if dims else ()


class Dimensions:
    """Those of a prediction's annotated module, in which calls are inlined. Nothing is worked out until it is asked."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction, self._body = prediction, prediction.annotated.module.main.body
        self._behaviours = prediction.options.behaviours
        self._links: dict[Hashable, Link | None] = {}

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

    def link(self, op: Op) -> Link | None:
        """How shardings cross an op. It is worked out once for all ops like it."""
        key = op.name, op.attrs, *[value.type for value in (*op.operands, *op.results)]
        if key not in self._links:
            is_plain = op.name == "sdy.reshard"
            self._links[key] = handing_on(op.result.shape) if is_plain else link_of(op, self._behaviours)
        return self._links[key]

    def across(self, op: Op, tensor: int, dim: int) -> dict[int, int]:
        """Where else a dimension is among the op's tensors, which are its operands and then its results."""
        factors = _factors(self.link(op))
        wanted = next((major for *at, major, _ in factors if at == [tensor, dim]), None)
        return {
            other: index for other, index, *ends in factors if other != tensor and wanted is not None and wanted in ends
        }

    # Walks

    def last_split(self, value: Value, dim: int, axis: str) -> At | None:
        """The nearest value that this one is made from in which `axis` still splits the dimension."""
        reached = _reached([(value, dim)], self._earlier, lambda at: True)
        return next((at for at in itertools.islice(reached, _FURTHEST_BACK) if axis in names_at(*at)), None)

    def onwards_without(self, value: Value, dim: int, axis: str) -> list[At]:
        """The dimension here and in all that is made from it, as far as `axis` stays off it. Nearest first."""
        return list(_reached([(value, dim)], self._later, lambda at: axis not in names_at(*at)))

    def onwards(self, starts: Iterable[At]) -> set[Value]:
        """All the values to which these dimensions are handed on."""
        return {value for value, _ in _reached(list(starts), self._later, lambda at: True)}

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
    def constants(self) -> set[Value]:
        """One array of zeros may be shared by ops that have nothing in common."""
        found: set[Value] = set()
        for op in self._body.walk():
            if not op.regions and found.issuperset(op.operands) and op.name in _KEEPS_CONSTANT:
                found.update(op.results)
        return found

    @cached_property
    def runs(self) -> dict[Op, int]:
        """The ops outside manual regions, each with the number of times that it runs."""
        return dict(ops_with_runs(self._body))

    @cached_property
    def ops(self) -> list[Op]:
        """Those of them that depend on an argument."""
        return [op for op in self.runs if self.constants.isdisjoint(op.results)]

    @cached_property
    def matmuls(self) -> list[Op]:
        return [op for op in self.ops if op.name in MATMULS]

    @cached_property
    def trains(self) -> bool:
        """Whether the program has a backward pass."""
        return any(op.loc.source.phase == "backward" for op in self.matmuls or self.ops)

    @cached_property
    def _named(self) -> _Names:
        names, constants = _Names(), self.constants
        for op in self.ops:
            if op.name in ELEMENTWISE:  # Only quicker.
                if shape := op.result.shape:
                    names.equate([*(v for v in op.operands if v.shape == shape and v not in constants), op.result])
                continue
            values, first = (*op.operands, *op.results), dict[int, int]()
            for tensor, dim, major, _ in _factors(self.link(op)):
                if major is not None and values[tensor] not in constants:
                    name = names.first_of(values[tensor])[dim]
                    names.sets.union(first.setdefault(major, name), name)
        for source, targets in self._handed[0].items():
            names.equate([value for value in (*targets, source) if value not in constants] or [source])
        _join_layers(names, argument_names(self._prediction), self._body.args)
        return names

    def of(self, value: Value) -> tuple[Dimension, ...]:
        return self._named.of(value)

    @cached_property
    def batches(self) -> set[Dimension]:
        """Those along which activations run, and no weight: the batch and the sequence.

        Of a matmul's two operands, the weight is the one whose dimensions all belong to one argument.
        """
        given = {frozenset(self.of(argument)) for argument in self._body.args}
        forward = [op for op in self.matmuls if op.loc.source.phase == "forward"]
        of_weights: set[Dimension] = set()
        for op in forward:
            sides = [{d for d, size in zip(self.of(v), v.shape) if size > 1} for v in reversed(op.operands[:2])]
            of_weights.update(next((side for side in sides if any(side <= each for each in given)), ()))
        return {d for op in forward for d in self.sizes_in(op)} - of_weights

    def sizes_in(self, op: Op) -> dict[Dimension, int]:
        """The dimensions that meet in an op."""
        return {
            d: size for value in (*op.operands, *op.results) for d, size in zip(self.of(value), value.shape) if size > 1
        }

    def schemes(self) -> list[Scheme]:
        """Each of the busiest dimensions with all that can join it. A program with no matmul is judged by every op."""
        work: Counter[Dimension] = Counter()
        rivals: dict[Dimension, set[Dimension]] = defaultdict(set)
        for op in self.matmuls or self.ops:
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


def _reached(
    starts: list[At], neighbours: Callable[[Value, int], Iterator[At]], passes: Callable[[At], bool]
) -> Iterator[At]:
    pending, seen = starts, set(starts)
    for at in pending:
        yield at
        for other in neighbours(*at):
            if other not in seen and passes(other):
                seen.add(other)
                pending.append(other)


def handing_on(shape: tuple[int, ...]) -> Link:
    """The link between a value and a copy of it."""
    return link(identity(shape), PASSES_THROUGH, True)


def ops_with_runs(block: Block, times: int = 1) -> Iterator[tuple[Op, int]]:
    """The ops outside manual regions, and how often each runs. A loop of unknown length counts once."""
    for op in block.ops:
        yield op, times
        if op.name in WITH_BODY and op.name != "sdy.manual_computation":
            iterations = trip_count(op) if op.name == "while" else None
            for region in op.regions:
                yield from ops_with_runs(region, times * (1 if iterations is None else iterations))


@lru_cache(maxsize=4096)
def _factors(link: Link | None) -> list[tuple[int, int, int | None, int]]:
    """For each dimension of each of an op's tensors: its major factor of a size above 1, and its minor one."""
    found = []
    for tensor, dims in enumerate(link.rule.tensors) if link else ():
        assert link
        for dim, factors in enumerate(dims):
            major = next((f for f in factors if link.rule.factors[f].size > 1), None)
            is_crossed = major is not None and not link.rule.factors[major].blocked
            found.append((tensor, dim, major if is_crossed else None, factors[-1]))
    return found


class _Names:
    """Gives each dimension of each value a number, and keeps the `sets` of those that are the same."""

    def __init__(self) -> None:
        self.sets, self._first = DisjointSets(), dict[Value, tuple[int, ...]]()

    def first_of(self, value: Value) -> tuple[int, ...]:
        if value not in self._first:
            self._first[value] = tuple([self.sets.new() for _ in value.shape])
        return self._first[value]

    def of(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.sets.find, self.first_of(value)))

    def equate(self, values: list[Value]) -> None:
        first = self.first_of(values[0])
        for value in values:
            if (own := self._first.setdefault(value, first)) is not first:
                for pair in zip(first, own):
                    self.sets.union(*pair)


def _join_layers(names: _Names, paths: Iterable[str], arguments: Iterable[Value]) -> None:
    """Square `w1` and `w2` look like two layers, but the columns of `w1` are the rows of `w2`, so they stay apart."""

    def are_crossed(a: Value, b: Value) -> bool:
        return any(i != j and x == y for i, x in enumerate(names.of(a)) for j, y in enumerate(names.of(b)))

    models: dict[object, list[Value]] = defaultdict(list)
    for path, argument in zip(paths, arguments):
        alike = models[fold_numbers(path), argument.type]
        if model := next((model for model in alike[:_MOST_IN_A_LAYER] if not are_crossed(model, argument)), None):
            names.equate([model, argument])
        else:
            alike.append(argument)
