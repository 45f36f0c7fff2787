"""Floating-point operations in one op, counting a multiply-add as two.

`f32[8,16] @ f32[16,4]` has 8 × 4 results of 16 multiply-adds each: 1,024. An elementwise op has one for each element,
and an op that only moves data has none. An opaque kernel's count is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from spmdsim.ir import Op, Value
from spmdsim.ir.ops import ELEMENTWISE, contracted_dims

_VIEWS = frozenset({"transpose", "reshape", "convert", "copy"})


def ragged_groups(value: Value) -> int:
    """How many masked copies of an array this is, in a ragged dot that JAX has expanded. One for any other value.

    Where there is no such op, JAX copies the rows for each group, and zeroes those outside `start <= iota < end`.
    """
    select = _maker(value, _VIEWS)
    if select is None or select.name != "select":
        return 1
    mask, copies = _maker(select.operands[0], _VIEWS | {"broadcast_in_dim"}), _maker(select.operands[1], _VIEWS)
    if mask is None or copies is None or (mask.name, copies.name) != ("and", "broadcast_in_dim"):
        return 1
    if not all(map(_compares_rows, mask.operands)) or copies.result.type.rank != copies.operands[0].type.rank + 1:
        return 1
    return max(copies.result.type.size // max(copies.operands[0].type.size, 1), 1)


def _compares_rows(value: Value) -> bool:
    test = _maker(value, _VIEWS | {"broadcast_in_dim"})
    makers = [_maker(side, _VIEWS | {"broadcast_in_dim"}) for side in test.operands] if test else []
    return test is not None and test.name == "compare" and any(op and op.name == "iota" for op in makers)


def _maker(value: Value, through: Collection[str]) -> Op | None:
    while value.op and value.op.name in through:
        value = value.op.operands[0]
    return value.op


def _dot(op: Op) -> float:
    contracted, ragged = contracted_dims(op), op.attrs.get("ragged_dot_dimension_numbers")
    products = op.result.type.size * math.prod(op.operands[0].shape[dim] for dim in contracted)
    if ragged and set(ragged.lhs_ragged_dimensions) & set(contracted):
        products //= max(op.result.shape[0], 1)  # Each group sums only its own part of the contraction.
    return 2 * products // max(map(ragged_groups, op.operands[:2]))


def _convolution(op: Op) -> float:
    kernel = op.operands[1]
    features = kernel.shape[op.attrs.dimension_numbers.kernel_output_feature_dimension]
    holes = math.prod(op.attrs.get("lhs_dilation", ()))
    return 2 * op.result.type.size * kernel.type.size / max(features * holes, 1)


def _fft(op: Op) -> float:
    points = max(op.operands[0].type.size, op.result.type.size)
    return 5 * points * math.log2(max(math.prod(op.attrs.fft_length), 1))


def _window(op: Op, windows: int) -> float:
    return windows * math.prod(op.attrs.window_dimensions)


_COUNTS: dict[str, Callable[[Op], float]] = {
    **dict.fromkeys(ELEMENTWISE - {"convert"}, lambda op: op.result.type.size),
    **dict.fromkeys(("dot", "dot_general", "chlo.ragged_dot"), _dot),
    "convolution": _convolution,
    "fft": _fft,
    "reduce": lambda op: op.operands[0].type.size * len(op.results),
    "reduce_window": lambda op: _window(op, op.result.type.size),
    "select_and_scatter": lambda op: _window(op, op.operands[1].type.size),
    "scatter": lambda op: op.operands[-1].type.size,
    "sort": lambda op: op.result.type.size * math.log2(max(op.result.shape[op.attrs.dimension], 1)),
    "cholesky": lambda op: op.result.type.size * op.result.shape[-1] / 3,
    "triangular_solve": lambda op: op.result.type.size * op.operands[0].shape[-1],
}


def flops(op: Op) -> float:
    """Those of the op itself: not of a loop's body, and none for an opaque kernel."""
    count = _COUNTS.get(op.name)
    return count(op) if count else 0
