"""Reshards in which dimensions trade their tile counts.

    f32[16@x,8] -> f32[16,8@x]

Each device cuts its rows into as many pieces of columns as x has devices, sends each piece to the device that wants
those columns, and stacks the rows that it receives: one all-to-all. Three counts that go round take two such *trades*,
and trades among different dimensions share one all-to-all.

Our all-to-all splits one dimension and joins another. XLA's splits and joins the same dimension, with reshapes around
it. So the two have the same elements and groups, but not the same shapes.

XLA: GetReshardAllToAllSourceTargetDims, ReshardWithAllToAll and TryMultipleSourceTargetDims.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.reshard.permute import permute_to
from spmdsim.compiler.partition.reshard.uneven import realigned, recut
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Value
from spmdsim.ir.builder import replaced
from spmdsim.sharding.devices import DeviceArray, memoised
from spmdsim.sharding.tiling import Shape, Tiling


class Trade(NamedTuple):
    """Dimension `giver` has a multiple of the tiles of `taker`, and they swap counts."""

    giver: int
    taker: int


def trade_tiles(ctx: Context, x: Sharded, target: Tiling) -> Sharded | None:
    """The counts are the same but for their order. If the tiles end on the wrong devices, a permute follows."""
    planned = plan_trades(x.tiling.counts, target.counts)
    if not planned:
        return None
    trades = list(planned)
    may_share = True
    while trades:
        together, others = _independent(x, target, trades) if may_share else ([], trades)
        may_share = len(together) < 2
        x, trades = (_one_trade(ctx, x, trades[0]), trades[1:]) if may_share else (_at_once(ctx, x, together), others)
    return permute_to(ctx, x, target)


@memoised
def plan_trades(source: Shape, target: Shape) -> tuple[Trade, ...] | None:
    """Trades that lead from one order of counts to another, always serving a dimension with the fewest tiles."""
    if sorted(source) != sorted(target):
        return None
    counts = list(source)
    unsettled = [dim for dim, count in enumerate(source) if count != target[dim]]
    trades = []
    while unsettled:
        taker = min(reversed(unsettled), key=counts.__getitem__)
        unsettled.remove(taker)
        has, needs = counts[taker], target[taker]
        if has == needs:
            continue
        if needs % has:
            return None
        givers = [dim for dim in unsettled if counts[dim] == needs]
        preferred = (dim for dim in givers if (target[dim] > 1 if has == 1 else target[dim] == has))
        giver = next(preferred, givers[-1])
        trades.append(Trade(giver, taker))
        counts[giver], counts[taker] = has, needs
        unsettled.remove(giver)
        unsettled.append(giver)
    return tuple(trades)


def _one_trade(ctx: Context, x: Sharded, trade: Trade) -> Sharded:
    """Padding is added where the taker is to be cut, and removed where the giver was joined."""
    giver, taker = trade
    factor = x.tiling.counts[giver] // x.tiling.counts[taker]
    after = x.tiling.move(giver, taker, factor)
    padded = after.padded_shape(x.shape)
    value = _resized(ctx, x, taker, padded[taker])
    value = ctx.all_to_all(value, _partners(after, (taker,), (factor,)), taker, giver)
    joined = Sharded(value, replaced(x.shape, giver, x.tiling.padded_shape(x.shape)[giver]), after)
    return Sharded(_resized(ctx, joined, giver, padded[giver]), x.shape, after)


def _resized(ctx: Context, x: Sharded, dim: int, size: int) -> Value:
    width = size // x.tiling.counts[dim]
    return recut(ctx, x, dim, size) or realigned(ctx, x, dim, width, step=width)


def _independent(x: Sharded, target: Tiling, trades: Sequence[Trade]) -> tuple[list[Trade], list[Trade]]:
    """The trades that have no dimension in common and no padding, and the others."""
    together: list[Trade] = []
    others: list[Trade] = []
    for trade in sorted(trades, key=lambda trade: trade.taker):
        giver, taker = trade
        even = x.shape[giver] % x.tiling.counts[giver] == 0 and x.shape[taker] % target.counts[taker] == 0
        free = not any(giver in other or taker in other for other in together)
        (together if even and free else others).append(trade)
    return (together, others) if _lead_to(x.tiling.counts, together + others, target.counts) else ([], list(trades))


def _lead_to(source: Shape, trades: Sequence[Trade], target: Shape) -> bool:
    """Whether trades still reach the target in this order."""
    counts = list(source)
    for giver, taker in trades:
        if counts[giver] % counts[taker]:
            return False
        counts[giver], counts[taker] = counts[taker], counts[giver]
    return tuple(counts) == target


def _at_once(ctx: Context, x: Sharded, trades: Sequence[Trade]) -> Sharded:
    """Brings the pieces of every taker to the front, exchanges them, and puts each in front of its giver."""
    givers, takers = zip(*trades)
    factors = tuple(x.tiling.counts[giver] // x.tiling.counts[taker] for giver, taker in trades)
    after, rest = x.tiling, list(x.value.shape)
    for (giver, taker), factor in zip(trades, factors):
        after = after.move(giver, taker, factor)
        rest[taker] //= factor
    # Label the dimensions of the cut shard: trade i's pieces are i, and dimension d is len(trades) + d.
    sizes = (*factors, *rest)

    def labels(holders: Sequence[int]) -> list[int]:
        fronts = [[holders.index(dim)] if dim in holders else [] for dim in range(x.rank)]
        return [label for dim, front in enumerate(fronts) for label in (*front, len(trades) + dim)]

    cut = labels(takers)
    value = ctx.transpose(ctx.reshape(x.value, (sizes[label] for label in cut)), map(cut.index, range(len(cut))))
    value = ctx.all_to_all(ctx.reshape(value, (math.prod(factors), *rest)), _partners(after, takers, factors), 0, 0)
    value = ctx.transpose(ctx.reshape(value, sizes), labels(givers))
    return Sharded(ctx.reshape(value, after.shard_shape(x.shape)), x.shape, after)


@memoised
def _partners(after: Tiling, takers: tuple[int, ...], factors: tuple[int, ...]) -> DeviceArray:
    """The rows of devices that exchange pieces: those whose new tiles were one tile of each taker."""
    minor = dict(zip(takers, factors))
    pairs = [n for dim, size in enumerate(after.devices.shape) for n in (size // minor.get(dim, 1), minor.get(dim, 1))]
    return after.devices.reshape(*pairs).rows(*(2 * dim + 1 for dim in takers))
