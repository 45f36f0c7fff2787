"""A dot or a convolution as a library sees it: a batch of products of an m × k matrix and a k × n matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from spmdsim.ir import Attrs, Op, Type

Dims = tuple[int, ...]
_THIN = 256  # With a side this short a matmul waits for memory, and Triton's kernel beats cuBLAS's.
_MOST_FOR_A_REDUCTION = 10_000_000


class Side(NamedTuple):
    """The dimensions of an operand or of the result, in groups. The result's `inner` ones are those of n."""

    batch: Dims
    outer: Dims
    inner: Dims


class Product(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    sides: tuple[Side, Side, Side]
    """Of both operands and the result."""

    @property
    def is_thin(self) -> bool:
        return min(self.m, self.n, self.k) <= _THIN

    @property
    def is_reduction(self) -> bool:
        """A product with a vector is a multiply and a sum, unless it is large. XLA: `dot_strength_reduction.cc`."""
        is_small = (self.m + self.n) * self.k < _MOST_FOR_A_REDUCTION
        return self.k == 1 or (min(self.m, self.n) == 1 and (is_small or self.m == self.n))

    @property
    def is_split(self) -> bool:
        """Whether it has too few tiles to fill a GPU, so that parts of k go to different cores and are summed later."""
        return self.k >= 256 and self.batch * math.ceil(self.m / 128) * math.ceil(self.n / 128) <= 96


def is_dot(op: Op) -> bool:
    return op.name in ("dot_general", "dot")


def product_of(dot: Op) -> Product:
    return _product(dot.operands[0].type, dot.operands[1].type, dot.attrs)


@functools.lru_cache(maxsize=4096)
def _product(lhs: Type, rhs: Type, attrs: Attrs) -> Product:
    numbers = attrs.get("dot_dimension_numbers") or attrs.get("ragged_dot_dimension_numbers")
    lhs_batch, rhs_batch, lhs_inner, rhs_inner, *ragged = numbers or ((), (), (lhs.rank - 1,), (0,))
    left = Side(lhs_batch, _others(lhs, lhs_batch + lhs_inner), lhs_inner)
    right = Side(rhs_batch, _others(rhs, rhs_batch + rhs_inner + (ragged[1] if ragged else ())), rhs_inner)
    rows, columns = len(lhs_batch), len(lhs_batch) + len(left.outer)
    result = Side(tuple(range(rows)), tuple(range(rows, columns)), tuple(range(columns, columns + len(right.outer))))
    batch, m, k = (extent(lhs, dims) for dims in left)
    return Product(batch, m, extent(rhs, right.outer), k, (left, right, result))


def _others(type: Type, dims: Dims) -> Dims:
    return tuple(dim for dim in range(type.rank) if dim not in dims)


def extent(type: Type, dims: Sequence[int]) -> int:
    return math.prod(type.shape[dim] for dim in dims)


def is_filter_gradient(convolution: Op) -> bool:
    """JAX writes it as a convolution whose window is the whole image, with batch and features trading places."""
    dims = convolution.attrs.dimension_numbers
    window = extent(convolution.operands[1].type, dims.kernel_spatial_dimensions)
    is_grouped = convolution.attrs.get("batch_group_count", 1) > 1
    is_turned = dims.input_feature_dimension < dims.input_batch_dimension
    return is_grouped or (is_turned and window >= extent(convolution.result.type, dims.output_spatial_dimensions))


def is_image_gradient(convolution: Op) -> bool:
    """JAX writes it with a filter whose inputs and outputs have traded places."""
    _, _, _, inputs, outputs, window, *_ = convolution.attrs.dimension_numbers
    return inputs > outputs and len(window) > 0 and min(inputs, outputs) > max(window)
