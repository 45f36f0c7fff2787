"""The rule for `convolution`: a dot with spatial dimensions, which climbs the same ladder.

The input's batch is a free dimension, as are the kernel's output features, and the input features
are contracted. A window that does not really slide makes its dimension one of a dot's too:

    a kernel of size 1, unpadded            a free dimension of the input
    a kernel as large as the input          a contracting dimension, as in a kernel's gradient

Only the dimensions that remain are spatial. Cutting them takes halos: see `windows/convolution.py`.

XLA: ParseConvolutionDimsInfo and CreateShardedConvolution.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.dot.contraction import LHS, RHS, Roles
from spmdsim.compiler.partition.dot.ladder import contract
from spmdsim.compiler.partition.rules import partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.sides import Dim
from spmdsim.compiler.partition.windows.geometry import Window
from spmdsim.ir import Attrs, Op, Value
from spmdsim.sharding.devices import memoised
from spmdsim.sharding.tiling import Shape, Tiling


@partition_rule("convolution", repeatable=True)
def convolution(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """Costs halos if only space is cut, and otherwise what a dot would."""
    roles = _roles(op.attrs, args[LHS].shape, args[RHS].shape)
    return contract(ctx, op, args, want, roles, functools.partial(_convolve, ctx, op, roles))


def _spatial_dims(attrs: Attrs) -> list[tuple[int, int, int]]:
    numbers = attrs.dimension_numbers
    return list(
        zip(numbers.input_spatial_dimensions, numbers.kernel_spatial_dimensions, numbers.output_spatial_dimensions)
    )


def _windows(attrs: Attrs, kernel: Shape) -> list[Window]:
    sizes = [kernel[dim] for dim in attrs.dimension_numbers.kernel_spatial_dimensions]
    lows, highs = ([edges[end] for edges in attrs.padding] for end in (0, 1))
    return list(map(Window, sizes, attrs.window_strides, lows, highs, attrs.rhs_dilation, attrs.lhs_dilation))


@memoised
def _roles(attrs: Attrs, image: Shape, kernel: Shape) -> Roles:
    numbers = attrs.dimension_numbers
    dims: defaultdict[str, tuple[Dim, ...]] = defaultdict(tuple)
    dims["left"] += ((numbers.input_batch_dimension, None, numbers.output_batch_dimension),)
    dims["right"] += ((None, numbers.kernel_output_feature_dimension, numbers.output_feature_dimension),)
    dims["contracting"] += ((numbers.input_feature_dimension, numbers.kernel_input_feature_dimension, None),)
    for dim, window, is_reversed in zip(_spatial_dims(attrs), _windows(attrs, kernel), attrs.window_reversal):
        dims[_role(window, is_reversed, image[dim[LHS]])] += (dim,)
    free = dims["left"], dims["right"]
    groups = attrs.feature_group_count, attrs.batch_group_count
    return Roles(dims["batch"], dims["contracting"], free, dims["spatial"], *groups)


def _role(window: Window, is_reversed: bool, n: int) -> str:
    """The role of a dimension along which `window` slides over `n` elements."""
    if is_reversed:
        if window == Window(n, n, n - 1, n - 1, base_dilation=n - 1):
            return "batch"
        overhang = window.size - 1
        return "right" if n == 1 and window == Window(window.size, 1, overhang, overhang) else "spatial"
    if window in (_as_batch(n), Window(n, dilation=max(n - 1, 1), base_dilation=n)):
        return "batch"
    if window == Window(n, window.stride):
        return "contracting"
    return "left" if window == Window() else "spatial"


def _as_batch(n: int) -> Window:
    """The window under which tap `i` meets element `i` at position `i`, and holes everywhere else."""
    return Window(n, stride=max(n - 1, 1), base_dilation=n)


def _convolve(ctx: Context, op: Op, roles: Roles, image: Value, kernel: Value, /, **changes: Any) -> Value:
    """One device's convolution, with windows and group counts that suit its shards.

    Under `vmap`, XLA can misplace the examples of a kernel's gradient if they are cut. Here each example keeps its own
    gradient.
    """
    attrs, numbers = op.attrs.replace(**changes), op.attrs.dimension_numbers
    windows, reversal = _windows(attrs, kernel.shape), list(attrs.window_reversal)
    shape = list(image.shape)
    for i, dim in enumerate(_spatial_dims(attrs)):
        size = windows[i].size
        if dim in roles.batch:
            windows[i], reversal[i] = _as_batch(size), False
        elif dim in roles.free[RHS]:
            windows[i] = Window(size, 1, size - 1, size - 1)
        shape[dim[-1]] = windows[i].positions(image.shape[dim[LHS]])
    images = image.shape[numbers.input_batch_dimension]
    batch = op.result.shape[numbers.output_batch_dimension] if roles.batch_groups > 1 else images
    shape[numbers.output_batch_dimension] = batch
    shape[numbers.output_feature_dimension] = kernel.shape[numbers.kernel_output_feature_dimension]
    attrs = attrs.replace(
        window_strides=tuple(window.stride for window in windows),
        padding=tuple((window.low, window.high) for window in windows),
        lhs_dilation=tuple(window.base_dilation for window in windows),
        rhs_dilation=tuple(window.dilation for window in windows),
        window_reversal=tuple(reversal),
        feature_group_count=(
            image.shape[numbers.input_feature_dimension] // kernel.shape[numbers.kernel_input_feature_dimension]
        ),
        batch_group_count=images // batch,
    )
    return ctx.emit(op.name, (image, kernel), op.result.type.with_shape(tuple(shape)), attrs)
