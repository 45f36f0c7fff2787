"""Writes out the ops that start and end an unreduced value, each as a `shard_map` over the whole mesh.

So the partitioner never decides any of this. With y=2, for the shards `a` and `b` of the two devices along y:

    reduce    a, b  ->  a + b, a + b      an all-reduce ends the state
    mask      a, a  ->  a, 0              a replicated value becomes parts
    pad       a, b  ->  [a 0], [0 b]      and so does a split one

XLA: `export_manual_reduction_collectives.cc`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from spmdsim.compiler.propagation.reshards import replicated
from spmdsim.compiler.propagation.unreduced import MASK, PAD, REDUCE
from spmdsim.errors import UnsupportedError
from spmdsim.ir import NO_ATTRS, Attrs, Block, Channel, Literal, Op, Type, Value, tensor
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
    body.block.returns = [
        body.reduce(next(channels)) if op.name == REDUCE else body.mask() if op.name == MASK else body.pad()
    ]
    names = tuple(name for name in target.mesh.shape if name not in outer)
    op.name, op.regions = "sdy.manual_computation", [body.block]
    op.attrs = Attrs(in_shardings=(source,), manual_axes=names)


class _Body:
    """What each device does to its own shard to get from `source` to `target`."""

    def __init__(self, op: Op, local: Type, source: Sharding, target: Sharding) -> None:
        self.op, self.source, self.target = op, source, target
        self.shard = Value(local)
        self.block = Block((self.shard,))

    def add(self, name: str, operands: Sequence[Value], type: Type, attrs: Attrs = NO_ATTRS) -> Value:
        self.block.ops.append(Op(name, operands, (type,), attrs, (), self.op.loc, self.op.origin))
        return self.block.ops[-1].result

    def filled(self, type: Type, element: int) -> Value:
        scalar = self.add("constant", (), type.with_shape(()), Attrs(value=Literal.full(type.with_shape(()), element)))
        return self.add("broadcast_in_dim", (scalar,), type, Attrs(broadcast_dimensions=())) if type.rank else scalar

    def position(self, axes: Axes) -> Value:
        """This device's place along `axes`, taken together."""
        mesh, index = self.target.mesh, tensor((), "ui32")
        if mesh.device_ids:
            raise UnsupportedError(
                f"The value at {self.op.loc.source} cannot be made unreduced on reordered devices. "
                "Give the mesh its devices in their usual order."
            )
        device, place = self.add("partition_id", (), index), self.filled(index, 0)
        for axis in axes:
            size = self.filled(index, axis.size)
            steps = self.add("divide", (device, self.filled(index, mesh.stride(axis))), index)
            own = self.add("remainder", (steps, size), index)
            place = self.add("add", (self.add("multiply", (place, size), index), own), index)
        return place

    def reduce(self, channel: int) -> Value:
        axes, scalar = without(self.source.unreduced, self.target.unreduced), self.shard.type.with_shape(())
        combine = {"sum": "add", "max": "maximum", "min": "minimum"}[self.source.reduction]
        reducer = Op(combine, (Value(scalar), Value(scalar)), (scalar,))
        groups = Groups.along(self.source.mesh, axes)
        attrs = Attrs(replica_groups=groups, channel_handle=Channel(channel, 1), use_global_device_ids=True)
        result = self.add("all_reduce", (self.shard,), self.shard.type, attrs)
        made, whole = self.block.ops[-1], self.op.result.type
        made.regions = [Block(reducer.operands, [reducer], reducer.results)]
        before, after = (ShardedType(whole.dtype, whole.shape, s) for s in (self.source, self.target))
        why = Reason("unreduced axes dropped", self.op.origin.name if self.op.origin else "")
        made.why = why.resharding(before, after)
        return result

    def mask(self) -> Value:
        """For a sum, only the first device along the new axes keeps the value."""
        if self.target.reduction != "sum":
            return self.shard
        place, type = self.position(without(self.target.unreduced, self.source.unreduced)), self.shard.type
        first = self.add(
            "compare", (place, self.filled(place.type, 0)), tensor((), "i1"), Attrs(comparison_direction="EQ")
        )
        first = self.add("broadcast_in_dim", (first,), type.with_dtype("i1"), Attrs(broadcast_dimensions=()))
        return self.add("select", (first, self.shard, self.filled(type, 0)), type)

    def pad(self) -> Value:
        """Each device puts its shard in its place among zeros."""
        type, starts = self.shard.type.with_shape(self.target.shard_shape(self.op.result.shape)), []
        for size, has, keeps in zip(self.shard.shape, self.source.dims, self.target.dims):
            place = self.position(without(has.axes, keeps.axes))
            starts.append(self.add("multiply", (place, self.filled(place.type, size)), place.type))
        return self.add("dynamic_update_slice", (self.filled(type, 0), self.shard, *starts), type)
