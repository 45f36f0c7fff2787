"""Keeping track of why the partitioner is doing what it does, so that each collective can say.

Rules and reshards name each strategy as they try it. When a collective is written, the names that
are open at that moment become its reason, with the reshard that is under way:

    dot_general needs operand 1 as f32[32,8], but it is f32[32@y,8] (one operand fits the result > replicate).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op, Value
from spmdsim.records.reason import Reason
from spmdsim.records.sharded_type import tiled_type
from spmdsim.sharding.devices import DeviceArray, joined, memoised
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.tiling import Shape, Tiling

LAST_RESORT = "replicate as a last resort"
"""The strategy at which XLA warns of an "involuntary full rematerialization"."""

COMBINE = "combine partial results"
"""The strategy of the all-reduces that finish a sum."""


class Reshard(NamedTuple):
    """A reshard of `source` to `target`, within each of `groups`."""

    source: Sharded
    target: Tiling
    groups: DeviceArray


class Operand(NamedTuple):
    """Which operand a shard belongs to, and how the whole of it is cut among the members of each of `groups`."""

    number: int
    shape: Shape
    tiling: Tiling
    groups: DeviceArray

    def after(self, reshard: Reshard) -> Operand | None:
        """The whole operand once each group has resharded its part. None if the shard is now part of something else."""
        source, target, groups = reshard
        if groups is self.groups and source.tiling is self.tiling:
            return self._replace(tiling=target)
        tiling = _with_parts_recut(self.tiling, self.groups, source.tiling, target, groups)
        return self._replace(tiling=tiling, groups=DeviceArray.iota(1, tiling.size)) if tiling else None


class ReasonTracker:
    """The strategies and reshards that are open, outermost first. `with tracker.under(name):` opens a strategy."""

    def __init__(self, mesh: Mesh | None) -> None:
        self.mesh = mesh
        self.names: list[str] = []
        self.open_reshards: list[Reshard] = []  # The one that a rule asked for, then those that it has led to.
        self.reshard_count = 0  # How many have been started.
        self.operands: dict[Value, Operand] = {}  # For the op's operands, and for what has been resharded from them.
        self.returning = False  # Whether the operands are what a block yields.

    def begin(self, args: Sequence[Sharded], groups: DeviceArray) -> None:
        """Starts on an op with these operands."""
        self.operands = {arg.value: Operand(i, arg.shape, arg.tiling, groups) for i, arg in enumerate(args)}

    def start(self, reshard: Reshard) -> None:
        self.open_reshards.append(reshard)
        self.reshard_count += 1

    def finish(self, result: Value) -> None:
        """Closes the latest reshard. If a rule asked for it, `result` is the same operand in another tiling."""
        reshard = self.open_reshards.pop()
        if self.open_reshards or result in self.operands:
            return
        operand = self.operands.get(reshard.source.value)
        if operand and (now := operand.after(reshard)):
            self.operands[result] = now

    def under(self, name: str) -> ReasonTracker:
        self.names.append(name)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.names.pop()

    def reason(self, op: Op | None, kind: str) -> Reason:
        """The reason for an op of this kind, written now on behalf of `op`.

        Inside a group of devices, it shows an operand as the whole array, and a partial result as one group's part.
        """
        *within, rule = self.names or [kind.replace("_", "-")]
        name = op.name if op and not self.returning else "return"
        if not self.open_reshards:
            return Reason(rule, name, tuple(within))
        reshard = self.open_reshards[0]
        source, target, groups = reshard
        was = self.operands.get(source.value)
        now = was and was.after(reshard)
        if was and now:
            ends = [(x.shape, x.tiling, x.groups) for x in (was, now)]
        else:
            ends = [(source.shape, tiling, groups) for tiling in (source.tiling, target)]
        before, after = (tiled_type(source.dtype, shape, tiling, self.mesh, among) for shape, tiling, among in ends)
        why = Reason(rule, name, tuple(within), was.number if was else None, last_resort=LAST_RESORT in self.names)
        return why.resharding(before, after)


@memoised
def _with_parts_recut(
    whole: Tiling, outer: DeviceArray, source: Tiling, target: Tiling, inner: DeviceArray
) -> Tiling | None:
    """The tiling over all devices that is `whole`, but with each `inner` group's part cut by `target`, not `source`."""
    if whole.rank != source.rank or not whole.rank or any(n % m for n, m in zip(whole.counts, source.counts)):
        return None
    parts = whole.coarsen(tuple(n // m for n, m in zip(whole.counts, source.counts)))
    levels = parts.devices.in_each(outer), target.devices.in_each(inner)
    devices = joined(*((level, dim + 1) for dim in range(whole.rank) for level in levels))
    return Tiling.of(devices).recount([n * m for n, m in zip(parts.counts, target.counts)]) if devices else None


@memoised
def name_of(strategy: Callable[..., object]) -> str:
    """What a strategy is called in reasons: `_update_within_one_shard` is "update within one shard"."""
    return strategy.__name__.strip("_").replace("_", " ")
