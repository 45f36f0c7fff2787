"""Giving each shard the part of an operand that its windows cover.

    seen = windowed(ctx, x, windows, want, fill)       # halos exchanged, padding filled in
    y = ctx.emit(..., seen.value, ...)                 # the op itself, with seen.windows
    y = seen.results_of(ctx, y, shard_shape)           # needed only where the base is dilated

There are three ways to get there. If the windowed dimensions are whole on every device, each cuts
out its part. Otherwise the operand is tiled like the result and shards exchange halos. If those
would amount to the whole array, the windowed dimensions are gathered, which leads back to the first.

XLA: PartitionedHlo::ReshardAsWindowedInput.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from spmdsim.compiler.partition import halo
from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.halo import Among, Bounds, Reach
from spmdsim.compiler.partition.halo.routes import Message, NeighbourRoute, Route, Shift
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.quirks.halos import meaning_of, purpose_of_halos
from spmdsim.compiler.partition.quirks.named_shardings import reshard_unnamed
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.windows.geometry import POINTWISE, CutWindow, Trimmed, Window, cut_window, trim
from spmdsim.ir import Value
from spmdsim.ir.builder import Index
from spmdsim.sharding.devices import memoised
from spmdsim.sharding.tiling import Shape, Tiling

Windows = tuple[Window, ...]


class Windowed(NamedTuple):
    """Sliding `windows` over `value` gives this device's results, after `skips` that are not its own."""

    value: Value
    windows: Windows
    skips: tuple[Index, ...]

    @property
    def shape(self) -> Shape:
        """Of what the windows give."""
        return tuple(window.positions(extent) for window, extent in zip(self.windows, self.value.shape))

    def results_of(self, ctx: Context, computed: Value, shard_shape: Shape) -> Value:
        return ctx.dynamic_slice(computed, self.skips, shard_shape)


def windowed(
    ctx: Context, x: Sharded, windows: Windows, target: Tiling, fill: Any = None, *, for_pad: bool = False
) -> Windowed | None:
    """What a device needs of `x` for its part of a result that is cut by `target`, or None if XLA cannot tell.

    The windows' padding holds `fill`, or garbage if that is None. Equal windows over one operand share an exchange,
    as far as `quirks/halos.py` lets them.
    """
    halos = _halos_for(windows, x.shape, target)
    if halos is None:
        return None
    value = _covered(ctx, x, halos, fill, for_pad)
    if fill is not None:
        value = halo.mask_outside(ctx, value, target, halos.bounds, fill)
    skips = (halo.evaluate(ctx, halos.cuts[dim].skip, target, dim) if dim in halos.cuts else 0 for dim in range(x.rank))
    return Windowed(value, halos.local, tuple(skips))


def padded_on_left(ctx: Context, x: Sharded, dims: Sequence[int]) -> Value | None:
    """This device's shard if the padding of uneven `dims` came first, as it must before they are reversed.

    XLA: HaloExchangeToPadOnLeft.
    """
    gaps = (-size % count if dim in dims else 0 for dim, (size, count) in enumerate(zip(x.shape, x.tiling.counts)))
    seen = windowed(ctx, x, tuple(Window(low=gap) for gap in gaps), x.tiling)
    return None if seen is None else seen.value


class _DimExchange(NamedTuple):
    """The exchange along one dimension."""

    dim: int
    trimmed: Trimmed
    reach: Reach
    route: Route


class _Halos(NamedTuple):
    """What each shard has to fetch so that its windows are covered."""

    windows: Windows
    target: Tiling
    whole: Tiling
    """The target with no windowed dimension cut."""
    cuts: dict[int, CutWindow]
    exchanges: tuple[_DimExchange, ...] | None
    """None if halos would not pay. Those within one shard come last: XLA narrows them only after all is sent."""
    among: Among
    local: Windows
    bounds: tuple[Bounds, ...]


@memoised
def _halos_for(windows: Windows, shape: Shape, target: Tiling) -> _Halos | None:
    sliding = [dim for dim, window in enumerate(windows) if window != POINTWISE]
    cuts, exchanges, bounds = {}, [], []
    among: list[Any] = [range(count) for count in target.counts]
    for dim in (dim for dim in sliding if target.counts[dim] > 1):
        window, extent = windows[dim], shape[dim]
        cut = cut_window(window, extent, target.counts[dim])
        if cut is None:
            return None
        cuts[dim] = cut
        bounds.append(Bounds(dim, cut.reach.start, 0 if window.low > 0 else None, extent if window.high > 0 else None))
        if exchange := _exchange_along(dim, window, extent, cut.reach):
            exchanges.append(exchange)
            among[dim] = exchange.trimmed.shards
    exchanges.sort(key=lambda exchange: exchange.reach.shards == 1)
    return _Halos(
        windows,
        target,
        target.replicate(sliding),
        cuts,
        tuple(exchanges) if len(exchanges) == len(cuts) else None,
        tuple(among),
        tuple(cuts[dim].local if dim in cuts else window for dim, window in enumerate(windows)),
        tuple(bounds),
    )


def _exchange_along(dim: int, window: Window, extent: int, reach: Reach) -> _DimExchange | None:
    trimmed = trim(window, extent, reach.shards)
    size, shards = trimmed.limit - trimmed.start, len(trimmed.shards)
    reach = Reach(reach.start.plus(0, -trimmed.dropped), reach.limit.plus(0, -trimmed.dropped), shards)
    if shards == 1:
        return _DimExchange(dim, trimmed, reach, NeighbourRoute((Message(0, size, Shift(0, 1)),), 0))
    # XLA's compact exchange cannot start in a hole that negative padding has cut into.
    starts_on_element = window.low >= 0 or window.low % window.base_dilation == 0
    route = halo.choose_route(reach, size, trimmed.extent, starts_on_element)
    return None if route is None else _DimExchange(dim, trimmed, reach, route)


def _covered(ctx: Context, x: Sharded, halos: _Halos, fill: Any, for_pad: bool) -> Value:
    """The elements that this device's windows cover. An exchange is made once for each operand, window and purpose."""
    if x.tiling.is_replicated or (x.tiling is halos.whole and x.tiling is not halos.target):
        return _cut_out(ctx, x, halos)
    x = reshard_unnamed(ctx, x, halos.target)
    if halos.exchanges is None:
        if not all(cut.skip.is_constant for cut in halos.cuts.values()):
            wrong_numbers.warn(ctx, wrong_numbers.MISPLACED_HOLES)
        with ctx.strategy("gather instead of halos"):
            return _cut_out(ctx, reshard_unnamed(ctx, x, halos.whole), halos)
    key = (x.key, x.shape, halos.windows, halos.target, purpose_of_halos(ctx.behaviours, fill, for_pad))
    if key not in ctx.memo:
        ctx.memo[key] = _exchange(ctx, x, halos.exchanges, halos.among), meaning_of(fill)
    value, first_fill = ctx.memo[key]
    is_padded = any(bounds.low is not None or bounds.high is not None for bounds in halos.bounds)
    if is_padded and fill is not None and first_fill != meaning_of(fill):
        wrong_numbers.warn(ctx, wrong_numbers.SHARED_PADDING)
    return value


def _cut_out(ctx: Context, x: Sharded, halos: _Halos) -> Value:
    """Takes this device's part of each dimension that it holds whole. It costs no communication."""
    value, target = x.value, halos.target
    for dim in target.cut_dims:
        if x.tiling.counts[dim] == 1:
            shards = target.counts[dim]
            cut = halos.cuts.get(dim) or cut_window(POINTWISE, x.shape[dim], shards)
            assert cut is not None
            value = halo.take(ctx, value, target, dim, cut.reach.start, cut.reach.size, shards)
    return value


def _exchange(ctx: Context, x: Sharded, exchanges: Sequence[_DimExchange], among: Among) -> Value:
    """One dimension after another, so that a later halo carries the corners of the earlier ones."""
    value = x.value
    for dim, trimmed, _, _ in exchanges:
        value = halo.slice_along(ctx, value, dim, trimmed.start, trimmed.limit)
    for dim, _, reach, route in exchanges:
        value = halo.exchange(ctx, value, x.tiling, dim, reach, route, among)
    return value
