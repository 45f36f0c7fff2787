"""Roughly what one op costs under given shardings, from its factors alone.

An op is computed with each mesh axis on at most one of its factors. Its operands are resharded to match, and its
result is summed over the axes of any reduction and resharded as it is wanted. For `[b, d] @ [d@x, f] -> [b@x, f]`:

    x on b     gather the right operand, and do 1/x of the work
    x on d     slice the left operand, do 1/x of the work, and reduce-scatter the result

The price is that of the cheapest way that one of the op's own tensors suggests. The partitioner's real choice is the
business of `compiler/partition/`, and may be worse.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from spmdsim.compiler.propagation.factors import NEED_REPLICATION, PERMUTATION, REDUCTION, FactorRule, project
from spmdsim.cost.timing import pattern
from spmdsim.cost.topology import Placement
from spmdsim.search.sketch.outline import Node
from spmdsim.sharding.axes import Axes, common_prefix, shards
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Axis, Mesh
from spmdsim.sharding.sharding import Sharding

Split = dict[int, Axes]
"""The axes on each factor that has any."""
_OVERFLOW = -1  # Stands for a factor, with the axes that a reshape has no room for.
_USUAL_SIZE = 1 << 25
_HALO = 0.1  # The share of a shard that a slice or a window sends to its neighbours.


class Seconds(NamedTuple):
    computing: float
    communicating: float


class Prices:
    """On one mesh of one machine."""

    def __init__(self, mesh: Mesh, placement: Placement) -> None:
        self._mesh, self._placement = Mesh(mesh.shape), placement
        self._rate, self._reshard = cache(self._rate_of), cache(self._reshard_rate)

    def of(self, node: Node, shardings: Sequence[Sharding | None]) -> Seconds:
        rule = node.link.rule
        tensors = [(n, _split(rule, n, shardings[n])) for n, slot in enumerate(node.slots) if slot is not None]
        if not any(split for _, split in tensors):
            return self._price(node, tensors, {})
        return min((self._price(node, tensors, way) for way in _ways(node, tensors)), key=sum)

    def _price(self, node: Node, tensors: Sequence[tuple[int, Split]], way: Split) -> Seconds:
        rule, moving, touched = node.link.rule, 0.0, 0.0
        summed = [axis for f, axes in way.items() if rule.factors[f].kind == REDUCTION for axis in axes]
        shifted = [axis for f, axes in way.items() if rule.factors[f].kind == PERMUTATION for axis in axes]
        for n, own in tensors:
            factors, size = _factors(rule, n), node.sizes[n]
            local = {f: axes for f, axes in way.items() if f in factors}
            shard = size / shards(_all(local))
            touched += shard
            if n < rule.operand_count:
                moving += self._moving(own, local, factors, size)
                continue
            scattered = [axis for axis in summed if axis in _all(own)]
            moving += self._seconds("reduce_scatter", scattered, shard)
            moving += self._seconds("all_reduce", set(summed).difference(scattered), shard / shards(scattered))
            moving += self._seconds("all_to_all", shifted, shard * _HALO)
            moving += self._moving(local, own, factors, size / shards(scattered), scattered)
        computing = node.seconds / shards(_all(way))
        if node.is_matmul:
            computing = max(computing, node.runs * self._placement.target.memory_seconds(touched))
        return Seconds(computing, moving * node.runs)

    def _moving(self, old: Split, new: Split, factors: Iterable[int], size: float, done: Sequence[Axis] = ()) -> float:
        if old == new or not old:
            return 0.0
        pairs = tuple(
            (old.get(f, ()), tuple([axis for axis in new.get(f, ()) if axis not in done]))
            for f in (*factors, _OVERFLOW)
            if f in old or f in new
        )
        latency, per_byte = self._reshard(pairs)
        return latency + size * per_byte

    def _reshard_rate(self, pairs: Sequence[tuple[Axes, Axes]]) -> tuple[float, float]:
        """For a reshard with these axes before and after on each factor, and for each byte of the whole array."""
        before, after = ([axis for axes in side for axis in axes] for side in zip(*pairs))
        kept = [axis for pair in pairs for axis in common_prefix(*pair)]
        leaving, arriving = ({axis for axis in axes if axis not in kept} for axes in (before, after))
        moved = {axis for old, new in pairs for axis in old if axis in arriving and axis not in new}
        steps: list[tuple[str, set[Axis], int]] = []
        if all(shards(old) == shards(new) for old, new in pairs):
            steps.append(("all_to_all", leaving and leaving | arriving, shards(before)))
        elif (
            moved
            and leaving != arriving
            and shards(before) != shards(after)
            and leaving - arriving
            and arriving - leaving
        ):
            steps.append(("all_gather", leaving, shards(kept)))
        else:
            steps.append(("all_to_all", leaving & arriving, shards(before)))
            steps.append(("all_gather", leaving - arriving, shards([axis for axis in after if axis in before])))
        rates = [(self._rate(kind, frozenset(axes)), count) for kind, axes, count in steps if axes]
        return sum(rate[0] for rate, _ in rates), sum(rate[1] / count for rate, count in rates)

    def _seconds(self, kind: str, axes: Iterable[Axis], size: float) -> float:
        if not axes:
            return 0.0
        latency, per_byte = self._rate(kind, frozenset(axes))
        return latency + size * per_byte

    def _rate_of(self, kind: str, axes: frozenset[Axis]) -> tuple[float, float]:
        """The seconds that a collective takes to start, and for each byte."""
        return _rate(kind, axes, self._mesh, self._placement)


@lru_cache(maxsize=1024)
def _rate(kind: str, axes: frozenset[Axis], mesh: Mesh, placement: Placement) -> tuple[float, float]:
    largest = {axis.name: axis for axis in sorted(axes, key=lambda axis: axis.size)}
    used = pattern(kind, Groups.along(mesh, sorted(largest.values(), key=mesh.stride)[::-1]).rows, placement)
    return 0.0, used.seconds(_USUAL_SIZE) / _USUAL_SIZE


def _ways(node: Node, tensors: Sequence[tuple[int, Split]]) -> Iterator[Split]:
    """The result's own split. For a matmul or a reduction, also those that keep an operand where it is."""
    rule = node.link.rule
    results = [split for n, split in tensors if n >= rule.operand_count]
    operands = [split for n, split in sorted(tensors, key=lambda each: -node.sizes[each[0]]) if n < rule.operand_count]
    orders = [results]
    if any(factor.kind == REDUCTION for factor in rule.factors):
        orders += [[*results, *operands], *([operand, *results] for operand in operands)]
    barred = {_OVERFLOW, *(f for f, factor in enumerate(rule.factors) if factor.kind == NEED_REPLICATION)}
    if node.is_matmul:  # XLA matches a factor only if two tensors cut it into as many parts.
        barred.update(f for a, b in itertools.product(operands, results) for f in a if _is_nested(a[f], b.get(f, ())))
    seen: list[Split] = []
    for order in orders:
        way: Split = {}
        for split in order:
            for f, axes in split.items():
                if f not in way and f not in barred:
                    used = {axis.name for axis in _all(way)}
                    if free := tuple([axis for axis in axes if axis.name not in used or not axis.whole]):
                        way[f] = free
        if way not in seen:
            seen.append(way)
            yield way


def _is_nested(a: Axes, b: Axes) -> bool:
    return shards(a) != shards(b) and not set(a).isdisjoint(b)


def _all(split: Split) -> list[Axis]:
    return [axis for axes in split.values() for axis in axes]


@lru_cache(maxsize=4096)
def _factors(rule: FactorRule, tensor: int) -> tuple[int, ...]:
    return tuple(f for dim in rule.tensors[tensor] for f in dim)


@lru_cache(maxsize=1 << 14)
def _split(rule: FactorRule, tensor: int, sharding: Sharding | None) -> Split:
    projection = project(rule, tensor, sharding)
    split = projection.axes | {_OVERFLOW: tuple(_all(projection.overflow))}
    return {f: axes for f, axes in split.items() if axes}
