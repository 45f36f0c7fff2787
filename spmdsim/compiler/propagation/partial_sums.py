"""Writes out the ops that start and end an unreduced value, each as a `shard_map` over the whole mesh.

So the partitioner never decides any of this. With y=2, for the shards `a` and `b` of the two devices along y:

    reduce    a, b  ->  a + b, a + b      an all-reduce ends the state
    mask      a, a  ->  a, 0              a replicated value becomes parts
    pad       a, b  ->  [a 0], [0 b]      and so does a split one

XLA: `export_manual_reduction_collectives.cc`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from spmdsim.compiler.propagation.reshards import replicated
from spmdsim.compiler.propagation.unreduced import MASK, PAD, REDUCE
from spmdsim.errors import UnsupportedError
from spmdsim.ir import Attrs, Block, Channel, Op, Type, Value, tensor
from spmdsim.ir.builder import Builder, Draft, combiner
from spmdsim.ir.ops import has_plain_regions, unused_channel_id
from spmdsim.records.reason import Reason
from spmdsim.records.sharded_type import ShardedType
from spmdsim.sharding.axes import Axes, without
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.sharding import Sharding


def spell_out(body: Block) -> None:
    """Replaces the ops that `unreduced.insert` added. Their collectives get channels that the program does not use."""
    _spell_out(body, (), itertools.count(unused_channel_id(body.walk())))


def _spell_out(block: Block, outer: tuple[str, ...], channels: Iterator[int]) -> None:
    """`outer` are the axes that are manual here already."""
    for op in block.ops:
        if op.name in (REDUCE, MASK, PAD):
            _as_manual(op, outer, channels)
        elif op.regions and not has_plain_regions(op):
            for region in op.regions:
                _spell_out(region, outer + tuple(op.attrs.get("manual_axes", ())), channels)


def _as_manual(op: Op, outer: tuple[str, ...], channels: Iterator[int]) -> None:
    (operand,), target = op.operands, op.result.sharding
    assert target is not None
    source = operand.sharding or replicated(target.mesh, operand)
    if any(size % dim.shards for size, dim in zip(operand.shape, source.dims)):
        raise UnsupportedError(
            f"XLA cannot reduce {operand!r} at {op.loc.source}, because its shards are uneven. Pad it to divide evenly."
        )
    body = _Body(op, operand.type.with_shape(source.shard_shape(operand.shape)), source, target)
    result = body.summed(next(channels)) if op.name == REDUCE else body.masked() if op.name == MASK else body.padded()
    for made in body.draft.ops:
        made.origin = op.origin
    names = tuple(name for name in target.mesh.shape if name not in outer)
    op.name, op.regions = "sdy.manual_computation", [Block((body.shard,), body.draft.ops, (result,))]
    op.attrs = Attrs(in_shardings=(source,), manual_axes=names)


class _Body(Builder):
    """What each device does to its own shard to get from `source` to `target`."""

    def __init__(self, op: Op, local: Type, source: Sharding, target: Sharding) -> None:
        super().__init__(Draft(op))
        self.op, self.shard, self.source, self.target = op, Value(local), source, target

    def position(self, axes: Axes) -> Value:
        """This device's place along `axes`, taken together."""
        mesh = self.target.mesh
        if mesh.device_ids:
            raise UnsupportedError(
                f"The value at {self.op.loc.source} cannot be made unreduced on reordered devices. "
                "Give the mesh its devices in their usual order."
            )
        device, place = self.emit("partition_id", (), tensor((), "ui32")), self.scalar(0, "ui32")
        for axis in axes:
            own = self.binary("remainder", self.div(device, mesh.stride(axis)), axis.size)
            place = self.add(self.mul(place, axis.size), own)
        return place

    def summed(self, channel: int) -> Value:
        axes, type = without(self.source.unreduced, self.target.unreduced), self.shard.type
        reducer = combiner({"sum": "add", "max": "maximum", "min": "minimum"}[self.source.reduction], type.dtype)
        groups = Groups.along(self.source.mesh, axes)
        attrs = Attrs(replica_groups=groups, channel_handle=Channel(channel, 1), use_global_device_ids=True)
        made, whole = self.emit_op("all_reduce", (self.shard,), (type,), attrs, (reducer,)), self.op.result.type
        before, after = (ShardedType(whole.dtype, whole.shape, s) for s in (self.source, self.target))
        why = Reason("unreduced axes dropped", self.op.origin.name if self.op.origin else "")
        made.why = why.resharding(before, after)
        return made.result

    def masked(self) -> Value:
        """For a sum, only the first device along the new axes keeps the value."""
        if self.target.reduction != "sum":
            return self.shard
        place = self.position(without(self.target.unreduced, self.source.unreduced))
        return self.select(self.compare(place, "EQ", 0), self.shard, 0)

    def padded(self) -> Value:
        """Each device puts its shard in its place among zeros."""
        zeros = self.full(self.shard.type.with_shape(self.target.shard_shape(self.op.result.shape)), 0)
        places = (
            self.position(without(has.axes, keeps.axes)) for has, keeps in zip(self.source.dims, self.target.dims)
        )
        return self.dynamic_update_slice(zeros, self.shard, list(map(self.mul, places, self.shard.shape)))
