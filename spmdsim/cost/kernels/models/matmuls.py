"""Matmuls and convolutions: their arithmetic at the rate of their element type, beside their memory traffic.

Tensor cores work on tiles, so a short side is padded. They load 16 bytes at a time, and if an array's rows are no
multiple of that, as with a vocabulary of 50,257, a far slower kernel is used.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from spmdsim.cost.flops import flops, ragged_groups
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.matmul_shapes import Side, extent, is_filter_gradient, is_image_gradient, product_of
from spmdsim.cost.kernels.models.work import Body, Traffic, Work, element_bytes, together
from spmdsim.cost.targets import Target
from spmdsim.cost.targets.target import ramped
from spmdsim.ir import Op, Value

ALIGNMENT = 16
_CUBLAS_WORKSPACE = 32 << 20
_ONE_BY_ONE = 4  # The strain of loading elements singly.
_TPU_PASSES = {"HIGH": 3, "HIGHEST": 6}  # Of bf16, for one product of f32.


@dataclass(frozen=True, slots=True)
class Matmul(Work):
    """`flops` are those that the chip does, with padding and every pass. Exact f32 does without the tensor cores."""

    family: ClassVar[str] = "matmuls"
    flops: float = 0.0
    is_exact: bool = False
    misaligned: int = 0
    """The length of a row that is no multiple of 16 bytes, if there is one."""
    is_thin: bool = False
    slow_bytes: int = 0
    """Those of the arrays with such rows."""
    is_converting: bool = False
    """Whether it widens an operand as it loads it, such as weights of 8 bits."""
    strain: float = 0.0
    """How many more loads its misaligned operands take, roughly."""
    turned: int = 0
    """The operands that f32 tensor cores must turn. They can take one whose contraction is not innermost."""
    turned_bytes: int = 0
    """Those for int8 can take none. Such an operand is first transposed, by a kernel that does not tile."""

    def seconds(self, chip: Target) -> float:
        figures = chip.compute
        memory = self.traffic.seconds(chip) / figures.matmul_memory_efficiency
        memory += chip.memory_seconds(self.slow_bytes) * (1 / figures.misaligned_memory_efficiency - 1)
        arithmetic = ramped(self.flops / self.rate(chip), figures.matmul_ramp)
        turning = self.turned_bytes * figures.turning_instructions / chip.vector_flops
        return figures.matmul_startup + turning + together(arithmetic, memory)

    def peak(self, chip: Target) -> float:
        return chip.fma_rate if self.is_exact else chip.matmul_rate(self.dtype)

    def rate(self, chip: Target) -> float:
        figures = chip.compute
        if self.is_exact:
            return chip.fma_rate * figures.exact_efficiency
        rate = chip.matmul_rate(self.dtype) * chip.matmul_efficiency(self.dtype)
        rate *= figures.converting_efficiency if self.is_converting else 1
        rate *= figures.turned_efficiency**self.turned if self.dtype == "f32" else 1
        return 1 / (1 / rate + self.strain * figures.misaligned_penalty / chip.matmul_rate("bf16"))

    def aligned(self) -> Matmul:
        return dataclasses.replace(self, misaligned=0, slow_bytes=0, strain=0)

    def is_measured(self, chip: Target) -> bool:
        return self.family in chip.measured and chip.has_rate(self.dtype)

    @property
    def workspace(self) -> int:
        return 0 if self.is_thin else _CUBLAS_WORKSPACE + self.turned_bytes


@dataclass(frozen=True, slots=True)
class RaggedDot(Matmul):
    """Of the masked copies that `ragged_dots.py` makes. They are mostly zeros, which draw so little power that the
    chip keeps a higher clock.
    """

    family: ClassVar[str] = "ragged dots"

    def rate(self, chip: Target) -> float:
        return Matmul.rate(self, chip) * chip.compute.ragged_speedup


@dataclass(frozen=True, slots=True)
class Convolution(Matmul):
    """A matmul whose rows are the windows. One with a filter for each feature is elementwise work."""

    family: ClassVar[str] = "convolutions"
    is_depthwise: bool = False
    padded: int = 0
    """The bytes of the copies that are made for cuDNN: of an image with too few features, or of volumes."""

    def seconds(self, chip: Target) -> float:
        figures = chip.compute
        if self.is_depthwise:
            rate = chip.fma_rate * figures.depthwise_efficiency
        else:
            rate = self.rate(chip) * figures.convolution_efficiency
        memory = self.traffic.seconds(chip) / figures.convolution_memory_efficiency
        arithmetic = ramped(self.flops / rate, figures.matmul_ramp)
        return figures.matmul_startup + together(arithmetic, memory) + chip.memory_seconds(2 * self.padded)

    @property
    def workspace(self) -> int:
        return self.padded


def matmul(dots: Sequence[Op], body: Body) -> Matmul:
    """Several dots in one kernel share an operand."""
    dot = dots[0]
    if dot.name == "convolution":
        return _convolution(dot, body)
    product, (dtype, passes, is_exact) = product_of(dot), _arithmetic(dot, body.platform)
    if body.platform != "gpu":
        unread = sum(stored_bytes(v.type) * (1 - 1 / ragged_groups(v)) for v in dot.operands[:2])
        size = max(body.traffic.bytes - unread, stored_bytes(dot.result.type))
        traffic = Traffic(size, min(body.traffic.cold, size))
        return Matmul(dtype, traffic, passes * flops(dot), is_thin=True)
    work = passes * sum(_padded_flops(*product_of(each)[:4]) for each in dots)
    sides = [*zip((*dot.operands, dot.result), product.sides)]
    rows = [(value, row) for value, side in sides if (row := _row(value, side, body))]
    turned = [value for value, side in sides[:2] if _is_turned(value, side, body)]
    padding = 2 * sum(stored_bytes(v.type) for v in dot.operands) if product.is_split and product.k % 16 else 0
    model = RaggedDot if max(map(ragged_groups, dot.operands)) > 1 else Matmul
    return model(
        dtype,
        Traffic(body.traffic.bytes + padding, body.traffic.cold),
        work,
        is_exact,
        misaligned=max((row for _, row in rows), default=0),
        is_thin=product.is_thin,
        slow_bytes=sum(stored_bytes(value.type) for value, _ in rows),
        is_converting=any(op.name == "convert" and element_bytes(op.operands[0]) < 2 for op in body.ops),
        strain=sum(_strain(value, side, body) for value, side in sides[:2]),
        turned=len(turned) // 2,
        turned_bytes=sum(value.type.size for value in turned) if dtype == "i8" else 0,
    )


def _padded_flops(batch: int, m: int, n: int, k: int) -> float:
    return 2 * batch * _rounded(max(m, n), 64) * _rounded(min(m, n), 32) * _rounded(k, 16)


def _rounded(size: int, tile: int) -> int:
    return math.ceil(size / tile) * tile


def _row(value: Value, side: Side, body: Body) -> int:
    """The length of its rows in memory, if they are misaligned."""
    innermost = body.layout(value)[-1:]
    length = next((extent(value.type, dims) for dims in side if set(innermost) & set(dims)), 0)
    return length if length * element_bytes(value) % ALIGNMENT and length > ALIGNMENT else 0


def _is_turned(operand: Value, side: Side, body: Body) -> bool:
    return not set(body.layout(operand)[-1:]) <= set(side.inner)


def _strain(operand: Value, side: Side, body: Body) -> float:
    """Rows that start on 4 bytes can still be loaded ahead, and more easily so if they are not the contraction."""
    row, size = _row(operand, side, body), element_bytes(operand)
    if not row:
        return 0
    return _ONE_BY_ONE if row * size % 4 else size / 2 if _is_turned(operand, side, body) else size


def _arithmetic(op: Op, platform: str) -> tuple[str, float, bool]:
    """The type that is multiplied, the real products for each one that is asked for, and whether they are exact f32."""
    dtype = max(op.operands[:2], key=element_bytes).type.dtype
    if algorithm := op.attrs.get("algorithm"):
        found = re.search(r"lhs_precision_type = (\w+).*num_primitive_operations = (\d+)", algorithm.text)
        if found:
            return found[1].replace("tf32", "f32"), int(found[2]), found[1] == "f32" and platform == "gpu"
    listed = op.attrs.get("precision_config")
    precision = max(re.findall(r"HIGH\w*", listed.text), default="") if listed and "f32" in dtype else ""
    passes = {"complex<f32>": 4, "complex<f64>": 3}.get(dtype, 1)
    if platform == "gpu":
        return dtype, passes, precision == "HIGHEST"
    return dtype, passes * _TPU_PASSES.get(precision, 1), False


def _convolution(op: Op, body: Body) -> Convolution:
    (image, filter), dims = op.operands, op.attrs.dimension_numbers
    dtype, passes, is_exact = _arithmetic(op, body.platform)
    if body.platform != "gpu":
        return Convolution(dtype, body.traffic, passes * flops(op))
    groups = op.attrs.get("feature_group_count", 1) * op.attrs.get("batch_group_count", 1)
    is_gradient = is_filter_gradient(op)
    outputs = max(filter.shape[dims.kernel_output_feature_dimension] // groups, 1)
    inputs = (
        op.result.shape[dims.output_batch_dimension]
        if is_gradient
        else filter.shape[dims.kernel_input_feature_dimension]
    )
    is_volume = len(dims.input_spatial_dimensions) > 2
    if groups > 1 and inputs <= 1:  # For volumes, cuDNN has only its general kernel.
        return Convolution(dtype, body.traffic, flops(op) * (8 if is_volume else 1), is_depthwise=True)
    inputs = max(inputs, 1)
    widened = _rounded(inputs, max(int(ALIGNMENT / element_bytes(image)), 1) if image.type.size else 1)
    padded = stored_bytes(image.type) * widened // inputs if widened > inputs else 0
    waste = _rounded(inputs, 16) / inputs * max(_rounded(outputs, 64), 96) / outputs
    work = passes * flops(op) * waste
    strides = op.attrs.get("rhs_dilation" if is_gradient else "window_strides", ())
    window = (
        extent(op.result.type, dims.output_spatial_dimensions)
        if is_gradient
        else filter.type.size // (inputs * outputs * groups)
    )
    unread = stored_bytes(image.type) * max(1 - window / math.prod(strides), 0)
    traffic = Traffic(body.traffic.bytes - unread, min(body.traffic.cold, body.traffic.bytes - unread))
    strain = _ONE_BY_ONE if padded else 0
    if is_volume:  # XLA puts features first, and cuDNN puts them last again.
        padded += int(2 * body.traffic.bytes)
    turned = 2 if is_gradient else int(is_image_gradient(op))
    return Convolution(dtype, traffic, work, is_exact, strain=strain, turned=turned, padded=padded)
