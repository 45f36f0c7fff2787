"""Which part of a collective's result each device goes on to keep, where a dynamic slice is all that reads it.

XLA: `MatchWithDynamicSlice` in `collective_opt_utils.cc`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spmdsim.compiler.optimize.collectives import has_global_ids, is_plain
from spmdsim.compiler.simplify.algebraic.table import is_elementwise, spread_scalar
from spmdsim.ir import Op, Value
from spmdsim.ir.evaluate import Scalars
from spmdsim.ir.graph import Graph
from spmdsim.ir.reshapes import unmodified_dims
from spmdsim.sharding.groups import Groups

_LEGIBLE = frozenset(
    {"constant", "partition_id", "convert", "reshape", "multiply", "subtract", "clamp", "dynamic_slice"}
)


class Part(NamedTuple):
    """`slice` keeps `size` places along the collective's dimension `dim`. Each partition keeps the part `number`."""

    slice: Op
    dim: int
    size: int
    number: np.ndarray
    is_own: bool
    """Whether there is a part for each member of a group, and the i-th member keeps the i-th."""


class OwnParts:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._scalars = graph, Scalars(graph.partitions)
        self._known: dict[object, tuple[np.ndarray, bool] | None] = {}

    def kept_of(self, collective: Op, after: Sequence[Op] = ()) -> Part | None:
        """Either the elementwise ops `after` may come between, or a reshape that leaves the sliced dimension alone."""
        if not is_plain(collective) or not has_global_ids(collective) or collective.attrs.replica_groups.size < 2:
            return None
        whole = (after[-1] if after else collective).result
        user = self._graph.only_user(whole)
        read = user.result if user and user.name == "reshape" and not after else whole
        user = self._graph.only_user(read)
        if user is None or user.name != "dynamic_slice" or user.operands[0] is not read:
            return None
        cut = [dim for dim, (size, kept) in enumerate(zip(read.shape, user.result.shape)) if size != kept]
        sources = {new: old for old, new in unmodified_dims(whole.shape, read.shape).items()}
        if len(cut) != 1 or cut[0] not in sources:
            return None
        (dim,), groups = cut, collective.attrs.replica_groups
        if _is_written(user) and not _is_legible(user.operands[1 + dim]):
            return None
        key = (groups, user.operands[1 + dim], read.shape[dim], user.result.shape[dim])
        if key not in self._known:
            self._known[key] = self._indices(*key)
        found = self._known[key]
        return Part(user, sources[dim], user.result.shape[dim], *found) if found else None

    def elementwise_after(self, collective: Op) -> list[Op]:
        """The ops that follow it in single file, each with nothing but scalars for its other operands."""
        chain, value = [], collective.results[0]
        while (user := self._graph.only_user(value)) and is_elementwise(user):
            if [operand for operand in user.operands if spread_scalar(operand) is None] != [value]:
                break
            chain.append(user)
            value = user.result
        return chain

    def _indices(self, groups: Groups, start: Value, whole: int, size: int) -> tuple[np.ndarray, bool] | None:
        offsets = self._scalars.of(start)
        if offsets is None or (offsets % size).any() or len(set(map(len, groups.rows))) > 1:
            return None
        index = offsets // size
        in_order = (index[np.array(groups.rows) % len(index)] == np.arange(groups.size)).all()
        return index, bool(in_order and whole // size == groups.size)


def _is_written(cut: Op) -> bool:
    """By the user. The partitioner's own offsets are tables in XLA, however they are worked out here."""
    return cut.why is None and cut.origin is not None and cut.origin.name in ("dynamic_slice", "gather")


def _is_legible(offset: Value, depth: int = 8) -> bool:
    """XLA follows only a few ops from an offset to the device's id. `axis_index` is a remainder, which is not one."""
    op = offset.op
    return depth > 0 and op is not None and op.name in _LEGIBLE and all(_is_legible(x, depth - 1) for x in op.operands)
