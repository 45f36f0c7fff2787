"""Convolutions that are cut along their spatial dimensions.

Batch and feature dimensions are shared out as for a dot, which calls here with what is left. A layer
and its gradients over an image `f32[1, 8, 64@x]` meet both strategies:

    forward, and the input's gradient   the kernel is small and whole: each shard fetches a halo of
                                        the image and computes its own part of the result.
    the kernel's gradient               the "kernel" is the result's gradient, as large as the image
                                        and cut like it: each shard convolves its parts of the two,
                                        and an all-reduce adds up the small results.

XLA: the spatial cases of PartitionConvolutionBaseCase, in convolution_handler.cc.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from spmdsim.compiler.partition import halo
from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.halo import Bounds, Offset, Reach
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.windows.geometry import POINTWISE, Window
from spmdsim.compiler.partition.windows.operand import padded_on_left, windowed
from spmdsim.ir import ConvDims, Op, Value
from spmdsim.sharding.tiling import Shape, Tiling

T = TypeVar("T")

Compute = Callable[..., Value]
"""Writes the local convolution of two values. Keywords override the op's attributes."""


class _Convolution(NamedTuple):
    """The problem to solve. Each operand's dimensions are listed so that those that meet have the same place."""

    op: Op
    lhs: Sharded
    rhs: Sharded
    shape: Shape
    want: Tiling
    compute: Compute

    @property
    def dims(self) -> ConvDims:
        return self.op.attrs.dimension_numbers

    @property
    def lhs_dims(self) -> Shape:
        dims = self.dims
        return dims.input_batch_dimension, dims.input_feature_dimension, *dims.input_spatial_dimensions

    @property
    def rhs_dims(self) -> Shape:
        dims = self.dims
        return (
            dims.kernel_output_feature_dimension,
            dims.kernel_input_feature_dimension,
            *dims.kernel_spatial_dimensions,
        )

    @property
    def result_dims(self) -> Shape:
        dims = self.dims
        return dims.output_batch_dimension, dims.output_feature_dimension, *dims.output_spatial_dimensions

    @property
    def windows(self) -> list[Window]:
        """One for each spatial dimension."""
        attrs = self.op.attrs
        fields = zip(self.rhs_dims[2:], attrs.window_strides, attrs.padding, attrs.rhs_dilation, attrs.lhs_dilation)
        return [Window(self.rhs.shape[dim], stride, low, high, *rest) for dim, stride, (low, high), *rest in fields]

    def cuts_groups(self, lhs: Tiling, rhs: Tiling) -> bool:
        """Whether these tilings cut through feature or batch groups, which neither strategy can follow."""
        counts = self.op.attrs.batch_group_count, self.op.attrs.feature_group_count
        outputs_cut = rhs.counts[self.rhs_dims[0]] > 1
        return any(n > 1 and (outputs_cut or lhs.counts[dim] > 1) for n, dim in zip(counts, self.lhs_dims))


def convolve_with_halos(
    ctx: Context, op: Op, lhs: Sharded, rhs: Sharded, shape: Shape, want: Tiling, compute: Compute
) -> Value | None:
    """This device's part of a result of `shape` that is cut by `want`, or None if neither strategy applies."""
    return ctx.first(
        (_sum_over_kernel_shards, _halos_for_result_shards), _Convolution(op, lhs, rhs, shape, want, compute)
    )


def _sum_over_kernel_shards(ctx: Context, conv: _Convolution) -> Value | None:
    """Each shard of the kernel fetches the inputs that it ever meets. It costs halos and one all-reduce.

    XLA: PartitionConvolutionWithSpatialDimensionHaloExchangeOnLHS.
    """
    if not (conv.lhs.tiling.is_tiled and conv.rhs.tiling.is_tiled):
        return None
    aligned = _align(ctx, conv)
    if aligned is None or any(window.base_dilation > 1 for window in conv.windows):
        return None
    lhs, rhs = aligned
    value, tiling = ctx.mask(lhs, 0, conv.lhs_dims[:2]).value, lhs.tiling
    padding, bounds = list(conv.op.attrs.padding), []
    for place, window in enumerate(conv.windows):
        dim, taps = conv.lhs_dims[2 + place], rhs.value.shape[conv.rhs_dims[2 + place]]
        if tiling.counts[dim] == 1:
            continue
        extent, start = lhs.shape[dim], Offset(taps * window.dilation, -window.low)
        size = (window.positions(extent) - 1) * window.stride + window._replace(size=taps).span
        reach = Reach.of_size(start, size, tiling.counts[dim])
        fetched = halo.fetch(ctx, value, tiling, dim, reach, extent)
        if fetched is None:
            return None
        value, padding[place] = fetched, (0, 0)
        bounds.append(Bounds.around(dim, reach, extent))
    value = halo.mask_outside(ctx, value, tiling, bounds, 0)
    partial = conv.compute(value, rhs.value, padding=tuple(padding))
    total = Sharded(_add_up(ctx, partial, tiling, conv.lhs_dims[1:]), conv.shape, ctx.replicated(len(conv.shape)))
    return ctx.reshard(total, conv.want).value


def _add_up(ctx: Context, partial: Value, tiling: Tiling, dims: Shape) -> Value:
    """The sum over the shards of `dims`, which are all that `tiling` cuts."""
    if ctx.behaviours.convolution_sums_by_dimension:
        return ctx.combine(partial, tiling, dims)
    if tiling.copies > 1:  # An all-reduce over all devices counts a shard once for each copy.
        wrong_numbers.warn(ctx, wrong_numbers.COPIES_COUNTED)
        partial = ctx.select(ctx.compare(ctx.ordinal(tiling, tiling.rank), "EQ", 0), partial, 0)
    return ctx.all_reduce(partial)


def _align(ctx: Context, conv: _Convolution) -> tuple[Sharded, Sharded] | None:
    """Cuts the smaller operand like the larger, and zeroes the kernel's padding.

    Only dimensions that are summed over may be cut. Along a reversed one, the last shard meets the first inputs.
    """
    lhs, rhs = conv.lhs, conv.rhs
    flipped = [dim for dim, flag in zip(conv.rhs_dims[2:], conv.op.attrs.window_reversal) if flag]
    if flipped:
        shifted = padded_on_left(ctx, rhs, flipped)
        if shifted is None:
            return None
        zeroed = ctx.mask(Sharded(shifted, rhs.shape, rhs.tiling), 0, left=flipped)
        rhs = zeroed.seen_as(rhs.tiling.padded_shape(rhs.shape), rhs.tiling)
    if lhs.type.bytes < conv.rhs.type.bytes:
        lhs_tiling = _carried(rhs.tiling.reverse(flipped), conv.rhs_dims, conv.lhs_dims)
    else:
        lhs_tiling = lhs.tiling
    rhs_tiling = _carried(lhs_tiling, conv.lhs_dims, conv.rhs_dims).reverse(flipped)
    if lhs_tiling.counts[conv.lhs_dims[0]] > 1 or (flipped and rhs_tiling.counts != rhs.tiling.counts):
        return None
    lhs, rhs = ctx.reshard(lhs, lhs_tiling), ctx.reshard(rhs, rhs_tiling)
    return None if conv.cuts_groups(lhs_tiling, rhs_tiling) else (lhs, ctx.mask(rhs, 0))


def _halos_for_result_shards(ctx: Context, conv: _Convolution) -> Value | None:
    """Each shard of the result fetches the inputs under it, and the whole kernel. It costs halos.

    XLA: PartitionConvolutionTiledOutput.
    """
    want = conv.want
    if not want.is_tiled or want.counts[conv.result_dims[1]] > 1 or conv.cuts_groups(conv.lhs.tiling, conv.rhs.tiling):
        return None
    tiling = _carried(want, conv.result_dims, conv.lhs_dims)
    if conv.cuts_groups(tiling, ctx.replicated(tiling.rank)):
        wrong_numbers.warn(ctx, wrong_numbers.MIXED_BATCH_GROUPS)
        return None
    lhs, rhs = ctx.reshard(conv.lhs, tiling), ctx.replicate(conv.rhs)
    windows = _placed((POINTWISE, POINTWISE, *conv.windows), conv.lhs_dims)
    seen = windowed(ctx, lhs, windows, tiling, 0)
    if seen is None:
        return None
    padding = tuple((seen.windows[dim].low, seen.windows[dim].high) for dim in conv.lhs_dims[2:])
    skips = _placed([seen.skips[dim] for dim in conv.lhs_dims], conv.result_dims)
    return ctx.dynamic_slice(conv.compute(seen.value, rhs.value, padding=padding), skips, want.shard_shape(conv.shape))


def _carried(tiling: Tiling, source_dims: Shape, target_dims: Shape) -> Tiling:
    """The tiling that cuts each of `target_dims` as this one cuts its counterpart in `source_dims`."""
    return tiling.project(_placed(source_dims, target_dims))


def _placed(items: Sequence[T], places: Shape) -> tuple[T, ...]:
    """`items[i]` at position `places[i]`."""
    return tuple(items[places.index(place)] for place in range(len(places)))
