"""The steps that a reader of "How to Scale Your Model" works out by hand, which are not always XLA's.

Each mesh axis of a product is in one of four cases.

    1. it splits a dimension that is kept, on one side or alike on both      multiply
    2. it splits a summed dimension on one side                              gather that side, and multiply
    3. it splits a summed dimension on both sides                            multiply, and add up the parts
    4. it splits a different kept dimension on each side                     gather the side that the result can spare

The textbook does not mind which device has which piece, so it gathers `I@(x,y)` to `I@y` in one step.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from spmdsim.records import wording
from spmdsim.records.collective import Collective
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh
from spmdsim.teach.notation.moves import after, movable
from spmdsim.teach.notation.products import partial_axes, widest
from spmdsim.teach.notation.terms import DTYPES, Statement, Term
from spmdsim.teach.steps import MULTIPLY, SLICE, SUM, Step

Splits = Mapping[str, tuple[str, ...]]


def steps_for(statement: Statement) -> list[Step]:
    work = _Worksheet(statement.mesh)
    *operands, result = (work.without_single_axes(term) for term in (*statement.operands, statement.result))
    product = operands[0]
    for i, factor in enumerate(operands[1:], start=1):
        needed, is_last = statement.needed_after(i), i == len(operands) - 1
        left, right = work.sum(product, needed | set(factor.names)), work.sum(factor, needed | set(product.names))
        left, right = work.reshard(left, left.splits), work.reshard(right, right.splits)
        named = result if is_last else Term(f"T{i}", (), dtype=widest({left.dtype, right.dtype}))
        wished = result.splits if is_last else operands[i + 1].splits | result.splits
        product = work.multiply(left, right, named, needed, wished)
        if not is_last:
            scattered = {name: [a for a in axes if a in product.unreduced] for name, axes in wished.items()}
            product = work.reshard(product, {n: (*axes, *scattered.get(n, ())) for n, axes in product.splits.items()})
    work.reshard(work.sum(product, result.names), result.splits, result.unreduced)
    return work.steps


class _Worksheet:
    """Each method writes down its steps, and returns the array that they leave."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes, self.mesh = sizes, Mesh(dict(sizes))
        self.steps: list[Step] = []

    def without_single_axes(self, term: Term) -> Term:
        return after("all_gather", [axis for axis, size in self.sizes.items() if size == 1], term)

    def sum(self, term: Term, kept: Collection[str]) -> Term:
        if all(name in kept for name in term.names):
            return term
        dims = tuple(dim for dim in term.dims if dim.name in kept)
        return self._write(SUM, [term], replace(term, dims=dims, unreduced=partial_axes([term], kept)))

    def multiply(self, left: Term, right: Term, named: Term, kept: Collection[str], wished: Splits) -> Term:
        """An axis goes to the first that claims it: a sum that both sides split, the result's wish, the left side."""
        on_left, on_right = left.splits, right.splits
        names = list(on_left | on_right)
        claims = [(n, a) for n in names if n not in kept for a in on_left[n] if a in on_right[n]]
        held = [(n, a) for side in (on_left, on_right) for n in side if n in kept for a in side[n]]
        idle = self.sizes.keys() - {*left.axes, *right.axes}
        claims += [claim for claim in held if claim[1] in wished.get(claim[0], ())] + held
        claims += [(n, a) for n in names if n in kept for a in wished.get(n, ()) if a in idle]
        owner = {axis: name for name, axis in reversed(claims)}
        splits = {n: tuple(dict.fromkeys(a for claimer, a in claims if claimer == n == owner[a])) for n in names}
        left, right = self.reshard(left, splits), self.reshard(right, splits)
        dims = {dim.name: dim for dim in (*left.dims, *right.dims)}
        order = [name for name in dict.fromkeys((*named.names, *names)) if name in kept]
        product = replace(named, dims=tuple(map(dims.__getitem__, order)), unreduced=partial_axes([left, right], kept))
        work = 2.0 * math.prod(replace(named, dims=tuple(dims.values())).shard(self.sizes).shape)
        return self._write(MULTIPLY, [left, right], product, flops=work)

    def reshard(self, term: Term, wanted: Splits, unreduced: Collection[str] = ()) -> Term:
        """What makes the shards smaller comes first."""
        goals = [wanted[name] for name in term.names]
        term = self._slice(term, [goal if set(d.axes) <= set(goal) else () for d, goal in zip(term.dims, goals)])
        for i, goal in enumerate(goals):
            term = self._move("reduce_scatter", goal, term, i)
        term = self._move("all_reduce", [axis for axis in term.unreduced if axis not in unreduced], term)
        term = self._move("all_gather", [a for a in term.axes if not any(a in goal for goal in goals)], term)
        for i, goal in enumerate(goals):
            term = self._move("all_to_all", [axis for axis in goal if axis not in term.dims[i].axes], term, i)
        term = self._slice(term, goals)
        if (ordered := term.split(wanted)) == term:
            return term
        holders = (self._groups(movable("all_gather", each)).rows for each in (term, ordered))
        pairs = Groups.of(pair for old, new in zip(*holders) for pair in zip(old, new))
        return self._send("collective_permute", pairs, term, ordered)

    def _slice(self, term: Term, goals: Sequence[Sequence[str]]) -> Term:
        more = {d.name: (*d.axes, *(a for a in goal if a not in term.axes)) for d, goal in zip(term.dims, goals)}
        return term if more == term.splits else self._write(SLICE, [term], term.split(more))

    def _move(self, kind: str, axes: Sequence[str], term: Term, onto: int | None = None) -> Term:
        axes = [axis for axis in axes if axis in movable(kind, term)]
        return self._send(kind, self._groups(axes), term, after(kind, axes, term, onto)) if axes else term

    def _groups(self, axes: Sequence[str]) -> Groups:
        return Groups.along(self.mesh, [self.mesh.axes[axis] for axis in axes])

    def _send(self, kind: str, groups: Groups, term: Term, result: Term) -> Term:
        c = Collective(kind, DTYPES[term.dtype].name, result.shard(self.sizes).shape, groups, _mesh=self.mesh)
        return self._write(wording.action(c), [term], result, c)

    def _write(
        self, action: str, operands: Sequence[Term], result: Term, c: Collective | None = None, flops: float = 0.0
    ) -> Term:
        shards, written = tuple(t.shard(self.sizes) for t in operands), f"{' * '.join(map(str, operands))} -> {result}"
        self.steps.append(Step(action, shards, result.shard(self.sizes), c, flops, written))
        return result
