"""The logical dimensions of a program, such as its batch, its hidden units and its heads.

Two dimensions of two values are the same logical one when some op's factor rule gives them one letter. In

    y = relu(x @ up) @ down         x: [b, d]   up: [d, f]   down: [f, e]   y: [b, e]

there are four. A mesh axis can split several at once if they never meet in a matmul, and such a set is a *scheme*:
{b} is data parallelism, {f} is Megatron's column-then-row split, and {d, e} is its transpose. Layers whose weights
are named alike share their dimensions, so a model of any depth has only a handful of schemes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from networkx.utils import UnionFind

from spmdsim.analysis.names import fold_numbers
from spmdsim.compiler.propagation.rules import rule_of
from spmdsim.compiler.versions import Behaviours
from spmdsim.cost.flops import flops
from spmdsim.ir import Module, Op, Value
from spmdsim.ir.ops import CONTROL_FLOW, MATMULS

Dimension = Hashable
Scheme = frozenset[Dimension]
_MOST_SCHEMES = 6


class Dimensions:
    """Made from an annotated module, in which calls are inlined, and its arguments' names."""

    def __init__(self, module: Module, names: Sequence[str], behaviours: Behaviours) -> None:
        self._behaviours = behaviours
        self._sets = UnionFind()
        self._arguments = module.main.body.args
        self._ops: list[Op] = []
        self._constants: set[Value] = set()  # One array of zeros may be shared by ops that have nothing in common.
        for op in module.walk():
            if not op.regions and self._constants.issuperset(op.operands):
                self._constants.update(op.results)
            else:
                self._ops.append(op)
                self._link(op)
        self._join_layers(names)
        self.matmuls = [op for op in self._ops if op.name in MATMULS]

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
        given = {dimension for argument in self._arguments for dimension in self.of(argument)}
        ranked = sorted(work, key=lambda dimension: (dimension not in given, -work[dimension]))
        found: dict[Scheme, None] = {}
        for first in ranked[: 4 * _MOST_SCHEMES]:
            scheme = {first}
            for dimension in ranked:
                if rivals[dimension].isdisjoint(scheme):
                    scheme.add(dimension)
            found[frozenset(scheme)] = None
        return list(found)[:_MOST_SCHEMES]

    def _link(self, op: Op) -> None:
        for values in _handed_on(op):
            self._equate(values)
        rule = None if op.name in CONTROL_FLOW else rule_of(op, self._behaviours)
        if rule is None:
            return
        places: dict[int, list[tuple[Value, int]]] = defaultdict(list)
        for value, dims in zip((*op.operands, *op.results), rule.tensors):
            for dim, factors in enumerate(dims):
                major = next((f for f in factors if rule.factors[f].size > 1), None)
                if major is not None and not rule.factors[major].blocked and value not in self._constants:
                    places[major].append((value, dim))
        for alike in places.values():
            self._sets.union(*alike)

    def _equate(self, values: Iterable[Value]) -> None:
        values = [value for value in values if value not in self._constants]
        for dim in range(values[0].type.rank if values else 0):
            self._sets.union(*((value, dim) for value in values))

    def _join_layers(self, names: Sequence[str]) -> None:
        """Square `w1` and `w2` look like two layers, but one's columns are the other's rows, so they stay apart."""
        models: dict[object, list[Value]] = defaultdict(list)
        for name, argument in zip(names, self._arguments):
            alike = models[fold_numbers(name), argument.type]
            model = next((model for model in alike if not self._crossed(model, argument)), None)
            if model is None:
                alike.append(argument)
            else:
                self._equate([model, argument])

    def _crossed(self, a: Value, b: Value) -> bool:
        return any(x == y for i, x in enumerate(self.of(a)) for j, y in enumerate(self.of(b)) if i != j)


def _handed_on(op: Op) -> Iterator[Sequence[Value]]:
    """The values that control flow passes along unchanged."""
    if op.name == "while":
        condition, body = op.regions
        yield from zip(op.operands, condition.args, body.args, body.returns, op.results)
    elif op.name in ("case", "if", "sdy.named_computation"):
        yield from zip(op.results, *(region.returns for region in op.regions))
        if op.name == "sdy.named_computation":
            yield from zip(op.operands, op.regions[0].args)
    elif op.name in ("optimization_barrier", "sdy.reshard"):
        yield from zip(op.operands, op.results)
