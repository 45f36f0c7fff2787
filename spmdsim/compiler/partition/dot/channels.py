"""Convolutions whose channels come in groups that do not mix, such as depthwise ones.

Output feature `f` reads only the input features of its own group, so the features act as a batch
dimension as long as no group is cut in two. On a mesh a=4, with 8 groups:

    [2, 16@a, 32] * [8@a, 2, 3] -> [2, 8@a, 32]     each device convolves two groups

The gradient of the kernel has *batch groups* instead: there it is the input's batch that pairs up
with the output features. Both kinds are called channel groups here.

XLA: PartitionConvolutionWithFeatureGroupCount, PartitionConvolutionWithBatchGroupCount and
PartitionConvOnBatchOrFeatureGroupedDims.
"""

from __future__ import annotations

from spmdsim.compiler.partition.dot.batch import group_by_batch_dimensions
from spmdsim.compiler.partition.dot.contraction import LHS, OUT, RHS, Contraction, DotSteps, Roles
from spmdsim.compiler.partition.sides import Dim, on


def mixes_channels(c: Contraction) -> bool:
    """Whether a device's kernel reads several input features of a feature group. XLA then gives up.

    So a depthwise convolution is partitioned well, and other grouped convolutions go straight to the last resorts.
    """
    inputs = on(RHS, c.roles.contracting)[0]
    return c.roles.feature_groups > 1 and c.shard(RHS).shape[inputs] > 1


def share_out_channel_groups(c: Contraction) -> DotSteps | None:
    """All devices share out an operand's groups. Costs a reshard of the other operand and of the result."""
    roles, channels = c.roles, _channels(c.roles)
    count, sizes = _group_count(roles), _sizes(c, channels)
    fits = sizes == [count, count] if roles.batch_groups > 1 else all(size % count == 0 for size in sizes)
    if not fits or count % c.want.size:
        return None
    return next((_cut_by_channels(c, side) for side in (LHS, RHS) if c.spans(side, (channels,))), None)


def group_by_channel_groups(c: Contraction) -> DotSteps | None:
    """Groups devices by channel groups as if those were a batch. Costs reshards of whatever disagrees."""
    if not (_has_whole_groups(c) and _keeps_groups_whole(c, c.tiles(OUT, (_channels(c.roles),)))):
        return None
    steps = group_by_batch_dimensions(c._replace(roles=_with_channels_as_batch(c.roles)))
    if steps is None or steps.inner is None or not _keeps_groups_whole(c, steps.result.counts[_output_features(c)]):
        return None
    return steps._replace(inner=steps.inner._replace(roles=c.roles))


def keep_only_channel_groups(c: Contraction) -> DotSteps | None:
    """Follows the side with most tiles of channel groups. Costs a gather of every other dimension."""
    batch = _with_channels_as_batch(c.roles).batch
    side = max((LHS, RHS, OUT), key=lambda side: c.tiles(side, batch))
    tiles = c.tiles(side, batch)
    if c.strict or tiles == 1 or _group_count(c.roles) % tiles or not _has_whole_groups(c):
        return None
    return _cut_by_channels(c, side)


def _cut_by_channels(c: Contraction, model: int) -> DotSteps:
    lhs, rhs, out = (c.carry(model, side, (_channels(c.roles),)) for side in (LHS, RHS, OUT))
    return DotSteps(((lhs,), (rhs,)), out)


def _channels(roles: Roles) -> Dim:
    """The dimension along which the groups lie, on each side."""
    inputs = roles.free[LHS] if roles.batch_groups > 1 else roles.contracting
    _, kernel, result = roles.free[RHS][0]
    return inputs[0][LHS], kernel, result


def _output_features(c: Contraction) -> int:
    return on(OUT, c.roles.free[RHS])[0]


def _with_channels_as_batch(roles: Roles) -> Roles:
    batch = (*roles.batch, _channels(roles))
    if roles.batch_groups > 1:
        return Roles(batch, roles.contracting, ((), ()))
    kernel_inputs = (None, roles.contracting[0][RHS], None)
    return Roles(batch, (), (roles.free[LHS][:1], (kernel_inputs,)))


def _group_count(roles: Roles) -> int:
    return roles.feature_groups * roles.batch_groups


def _sizes(c: Contraction, channels: Dim) -> list[int]:
    return [c.types[side].shape[place] for side in (LHS, RHS) for place in on(side, (channels,))]


def _has_whole_groups(c: Contraction) -> bool:
    """XLA's test, which looks at the input alone."""
    channels = _channels(c.roles)
    inputs, outputs = _sizes(c, channels)
    return inputs == outputs or (c.tilings[LHS].is_tiled and _group_count(c.roles) % c.tiles(LHS, (channels,)) == 0)


def _keeps_groups_whole(c: Contraction, tiles: int) -> bool:
    count = _group_count(c.roles)
    return tiles == 1 or count % tiles == 0 or _sizes(c, _channels(c.roles)) == [count, count]
