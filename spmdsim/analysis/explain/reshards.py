"""The collectives that one reshard was made of, told in terms of the whole array.

Going from `f32[16@x,16]` to `f32[16,16@y]` is one reshard, however many steps it takes. A rule that works within groups
of devices may record only its group's part of a result, such as `f32[48@data,64]` for one half of
`f32[48@data,128@model]`. The user knows the whole array, and a fix must name all its axes, so `reason_of` puts the
other half back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from spmdsim.ir import Op, Value
from spmdsim.records.collective import Collective
from spmdsim.records.reason import WRITTEN_BY_USER, Reason
from spmdsim.records.sharded_type import ShardedType
from spmdsim.records.source import Source
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.mesh import Axis
from spmdsim.sharding.sharding import Dim


class Reshard(NamedTuple):
    why: Reason
    before: ShardedType
    after: ShardedType
    collectives: list[Collective]

    @property
    def input(self) -> Value:
        """The per-device value that is moved."""
        return self.collectives[0]._op.operands[0]

    @property
    def origin(self) -> Op | None:
        return self.collectives[0]._op.origin

    @property
    def source(self) -> Source:
        return self.collectives[0].source

    @property
    def user(self) -> str:
        return "the return" if self.why.op == "return" else f"the {self.why.op_called}"


def reshards(listed: Iterable[Collective]) -> list[Reshard]:
    """Those of the collectives that are steps of a reshard, grouped by it."""
    found: dict[object, list[Collective]] = {}
    for c in listed:
        if c.why and c.why.ends:
            found.setdefault((c._op.origin, c.why.operand, c.why.ends), []).append(c)
    reasons = ((reason_of(steps[0]), steps) for steps in found.values())
    return [Reshard(why, *why.ends, steps) for why, steps in reasons if why.ends]


def is_from_autodiff(collective: Collective) -> bool:
    """One that was in the program before partitioning, but in the backward pass, which the user did not write."""
    why = collective.why or Reason(WRITTEN_BY_USER)
    return WRITTEN_BY_USER in (why.rule, *why.within) and collective.source.phase == "backward"


def reason_of(collective: Collective) -> Reason:
    """The collective's reason, with `before` and `after` of the whole array where that can be told."""
    why, op = collective.why or Reason(WRITTEN_BY_USER), collective._op.origin
    if op is None or not op.results or not why.within or why.op != op.name or (why.operand or 0) >= len(op.operands):
        return why
    if why.ends is None:
        return why
    before, after = why.ends
    value = op.result if why.operand is None else op.operands[why.operand]
    if before.axes is None or after.axes is None or before.shape == value.shape or len(before.shape) != value.type.rank:
        return why
    taken = {axis for dim in (*before.axes, *after.axes) for axis in dim}
    outer = []
    for dim, part in enumerate(before.shape):
        axes = _grouped_by(op, value, dim, part, taken)
        if axes is None:
            return why
        outer.append(axes)
        taken.update(axes)
    return why.resharding(_whole(before, value, outer), _whole(after, value, outer))


def _whole(part: ShardedType, value: Value, outer: Sequence[tuple[Axis, ...]]) -> ShardedType:
    """All of `value`, given one group's `part` and, for each dimension, the axes that tell the groups apart."""
    assert part.sharding is not None
    dims = tuple(Dim(axes + dim.axes) for axes, dim in zip(outer, part.sharding.dims))
    return ShardedType(part.dtype, value.shape, part.sharding.with_dims(dims))


def _grouped_by(op: Op, value: Value, dim: int, part: int, taken: set[Axis]) -> tuple[Axis, ...] | None:
    """The axes that leave `part` of a dimension to each group: its own, or those of one as long at the op."""
    size = value.shape[dim]
    if part == size:
        return ()
    cuts = [value.sharding.dims[dim]] if value.sharding and value.sharding.dims else []
    for other in (*op.results, *op.operands):
        cuts += [cut for n, cut in zip(other.shape, other.sharding.dims if other.sharding else ()) if n == size]
    for cut in cuts:
        for end in range(1, len(cut.axes) + 1):
            axes = cut.axes[:end]
            if ceil_div(size, Dim(axes).shards) == part and taken.isdisjoint(axes):
                return axes
    return None
