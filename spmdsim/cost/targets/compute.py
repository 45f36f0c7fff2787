"""A target's `[compute]`: how near each family of kernels comes to the chip's peaks, and what it pays to start.

The defaults are an ideal chip's. An *efficiency* is a share of a peak, and *instructions* are what takes the vector
units as long as one element or row does. Most other figures are in seconds.
The models that use them are in `cost/kernels/models/`.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

Figure = Annotated[float, msgspec.Meta(ge=1e-15, le=1e30)]  # Wide enough for any machine, and no product overflows.
FigureOrZero = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Share = Annotated[float, msgspec.Meta(ge=1e-15, le=2)]  # A little over 1 can make up for a peak that is too low.
Delay = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Element = Literal["bf16", "f16", "f32", "f64", "f8", "f4", "i4", "i8", "i16", "i32", "i64", "c64", "c128"]
ByElement = Share | dict[Element, Share]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a target's file."""


class SolverFigures(Table, frozen=True):
    startup: Delay = 0.0
    column: Delay = 0.0
    element: Delay = 0.0  # Of one matrix, however many are solved side by side.
    each: Delay = 0.0  # For each element of every matrix.
    efficiency: Share = 1.0
    assumed: bool = False  # If no such call was among those that were timed.


class Compute(Table, frozen=True):
    cores: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1  # Sorts give a row to each.
    launch: Delay = 0.0  # The host's time to launch one kernel,
    command_buffer_launch: Delay = 0.0  # or a whole run of them.
    startup: Delay = 0.0  # The device's time for an empty kernel.
    sustained_duty: Share = 1.0  # The share of its peak FLOP/s that the chip can keep up at its full clock.
    thread_startup: Delay = 0.0
    memory_efficiency: Share = 1.0
    cache_speedup: Figure = 1.0
    vector_efficiency: Share = 1.0
    transpose_efficiency: Share = 1.0  # Of what a plain kernel reaches, as is the next.
    reduction_efficiency: Share = 1.0
    column_step: Delay = 0.0
    gather_instructions: FigureOrZero = 0.0
    scatter_instructions: FigureOrZero = 0.0
    atomic_instructions: FigureOrZero = 0.0
    narrow_atomic_instructions: FigureOrZero = 0.0

    matmul_startup: Delay = 0.0
    matmul_ramp: Delay = 0.0
    matmul_efficiency: ByElement = 1.0
    matmul_memory_efficiency: Share = 1.0
    exact_efficiency: Share = 1.0  # Of the vector units, for f32 at the highest precision.
    converting_efficiency: Share = 1.0  # Of what a matmul reaches.
    turned_efficiency: Share = 1.0  # In f32, if neither operand's contraction is innermost.
    turning_instructions: FigureOrZero = 0.0
    misaligned_penalty: FigureOrZero = 0.0  # In units of the time at the bf16 peak.
    misaligned_memory_efficiency: Share = 1.0
    ragged_speedup: Figure = 1.0
    convolution_efficiency: Share = 1.0  # Of what a matmul reaches.
    convolution_memory_efficiency: Share = 1.0
    depthwise_efficiency: Share = 1.0

    attention_efficiency: Share = 1.0
    attention_backward_efficiency: Share = 1.0
    attention_wasted_keys: FigureOrZero = 0.0
    softmax_instructions: FigureOrZero = 0.0

    scan_instructions: FigureOrZero = 1.0
    bitonic_instructions: FigureOrZero = 1.0
    bitonic_byte_instructions: FigureOrZero = 0.0
    radix_startup: Delay = 0.0
    radix_step: Delay = 0.0
    radix_efficiency: Share = 1.0
    top_k_step: Delay = 0.0
    narrow_top_k_step: Delay = 0.0
    top_k_instructions: FigureOrZero = 0.0  # For each of the k, in each row.

    fft_efficiency: Share = 1.0
    fft_instructions: FigureOrZero = 0.0
    scaling_efficiency: Share = 1.0
    solvers: dict[str, SolverFigures] = msgspec.field(default_factory=dict)
