"""What a target holds. Peaks come from data sheets, and an efficiency is the share of a peak that is really reached."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Annotated, Literal

import msgspec
import numpy as np

from spmdsim.errors import Error

MEASURED_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
Shares = tuple[tuple[str, float], ...]
Figure = Annotated[float, msgspec.Meta(ge=1e-15, le=1e30)]  # Wide enough for any machine, and no product overflows.
FigureOrZero = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
ByElement = Figure | dict[Literal["bf16", "f16", "f32", "f64", "f8", "f4", "i4", "i8", "i16", "i32", "i64"], Figure]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a target's file."""


class TargetError(Error):
    """A target, or a placement on it, that cannot be used."""


@dataclasses.dataclass(frozen=True, slots=True)
class Link:
    """`bandwidth` is the peak in one direction, and `latency` is for one hop."""

    bandwidth: float
    latency: float
    efficiency: Shares = ()  # For each kind of collective. Over 1 if the switch does the sums.
    by_group_size: tuple[tuple[int, float], ...] = ()  # A further share, since a small group cannot use every lane.
    ramp: float = 0.0

    def seconds(self, size: float, kind: str, members: int) -> float:
        """For `size` bytes to cross it in a collective of so many members. A permute goes as an all-to-all of two."""
        share = dict(self.efficiency).get(kind if kind in MEASURED_KINDS else "all_to_all", 1.0)
        if self.by_group_size:
            sizes, shares = zip(*self.by_group_size)
            share *= float(np.interp(members, sizes, shares))
        return ramped(size / (self.bandwidth * share), self.ramp)


def ramped(seconds: float, ramp: float) -> float:
    """A pipeline must fill and drain. With the best size of chunk, that takes time as the root of the work."""
    return seconds + math.sqrt(ramp * seconds)


class Compute(Table, frozen=True):
    """How near kernels come to the chip's peaks, and what each pays to start. The defaults are an ideal chip's."""

    startup: FigureOrZero = 0.0
    memory_efficiency: Figure = 1.0
    matmul_startup: FigureOrZero = 0.0
    matmul_ramp: FigureOrZero = 0.0
    matmul_efficiency: ByElement = 1.0
    attention_efficiency: Figure = 1.0
    fusion_efficiency: Figure = 1.0  # The bytes that our kernels move, as a share of those that the compiler's do.


class Price(Table, frozen=True):
    """What one call of a kernel costs on one device: its `seconds`, or else the work that it does."""

    seconds: FigureOrZero | None = None
    flops: FigureOrZero = 0.0
    bytes_accessed: FigureOrZero | None = None  # None for its operands and results.


@dataclasses.dataclass(frozen=True, slots=True)
class Target:
    """One kind of device, the links that join devices into a slice (or node), and the network that joins slices."""

    name: str
    platform: str  # Whose compiler makes its programs: "gpu" or "tpu".
    memory: int
    memory_bandwidth: float
    flops: Shares
    kind: str  # "torus" or "switch"
    largest_slice: tuple[int, ...]
    wraparound: str
    link: Link
    startup: float  # Paid once by every launch of collectives, whatever its size.
    network: Link | None
    sources: tuple[tuple[str, str], ...] = ()
    slice_shape: tuple[int, ...] | None = None  # From a name such as "tpu-v5e:8x4".
    host: Link | None = None  # Between a device and its host's memory.
    cores: Link | None = None  # Between the two devices of a chip, if it has two.
    device_kind: str = ""  # As JAX calls it, which decides how `jax.make_mesh` orders the devices.
    vector_flops: float = math.inf  # Simple elementwise operations a second.
    compute: Compute = dataclasses.field(default_factory=Compute, hash=False)
    kernels: tuple[tuple[str, Price], ...] = ()

    def matmul_rate(self, element: str) -> float:
        """Operations a second on an element type such as "f8E4M3FN"; the bf16 rate where the target lists none."""
        return _for_element(self.flops, element)

    def memory_seconds(self, size: float) -> float:
        return size / (self.memory_bandwidth * self.compute.memory_efficiency)

    def matmul_seconds(self, flops: float, size: float, element: str) -> float:
        """The longer of its arithmetic and of moving `size` bytes."""
        share = self.compute.matmul_efficiency
        rate = self.matmul_rate(element) * (
            _for_element(tuple(share.items()), element) if isinstance(share, dict) else share
        )
        arithmetic = ramped(flops / rate, self.compute.matmul_ramp)
        return self.compute.matmul_startup + max(arithmetic, self.memory_seconds(size))

    def wraps(self, shape: tuple[int, ...]) -> tuple[bool, ...]:
        """Which axes of a slice of this shape are closed into rings."""
        if self.wraparound == "cubes":
            return (all(size % 4 == 0 for size in shape),) * len(shape)
        if self.wraparound == "full-axis":
            return tuple(size == max(self.largest_slice) for size in shape)
        return (self.wraparound == "always",) * len(shape)


def _for_element(figures: Shares, element: str) -> float:
    table, family = dict(figures), re.match(r"bf16|[fi]\d+|", element.removeprefix("u"))
    return table.get(family.group() if family else "", table.get("bf16", 1.0))
