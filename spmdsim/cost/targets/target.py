"""What a target holds. Peaks come from data sheets, and an efficiency is the share of a peak that is really reached."""

from __future__ import annotations

import dataclasses
import functools
import math
import re

import numpy as np

from spmdsim.cost.targets.compute import Compute, FigureOrZero, Table
from spmdsim.errors import InputError

MEASURED_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
Shares = tuple[tuple[str, float], ...]
_WIDENED = {"f16": "bf16", "f4": "f8", "f8": "bf16", "i4": "i8", "i8": "bf16"}
"""What XLA converts a type to, on a chip that cannot multiply it."""


class TargetError(InputError):
    """A target, or a placement on it, that cannot be used."""


@dataclasses.dataclass(frozen=True, slots=True)
class Link:
    """`bandwidth` is the peak in one direction, and `latency` is for one hop."""

    bandwidth: float
    latency: float
    efficiency: Shares = ()  # For each kind of collective. Over 1 if the switch does the sums.
    by_group_size: tuple[tuple[int, float], ...] = ()  # A further share, since a small group cannot use every lane.
    ramp: float = 0.0
    startup: float = 0.0  # What a launch pays on top of the target's own, if it uses this network.
    two_nodes: float = 1.0  # How much quicker an all-reduce is between just two nodes, where NCCL uses a tree,
    two_nodes_ramp: float | None = None  # and how slowly that tree fills.

    def seconds(self, size: float, kind: str, members: int, is_of_two_nodes: bool = False) -> float:
        """For `size` bytes to cross it in a collective of so many members. A permute goes as an all-to-all of two."""
        share = dict(self.efficiency).get(kind if kind in MEASURED_KINDS else "all_to_all", 1.0)
        if self.by_group_size:
            sizes, shares = zip(*self.by_group_size)
            share *= float(np.interp(members, sizes, shares))
        ramp = self.two_nodes_ramp if is_of_two_nodes and self.two_nodes_ramp is not None else self.ramp
        return ramped(size / (self.bandwidth * share), ramp)


def ramped(seconds: float, ramp: float) -> float:
    """A pipeline must fill and drain. With the best size of chunk, that takes time as the root of the work."""
    return seconds + math.sqrt(ramp * seconds)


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
    cache: float = 0.0  # The bytes of a GPU's L2.
    measured: tuple[str, ...] = ()  # The families of kernels whose figures were fitted to this chip's own times.
    memory_fraction: float | None = None  # Of a GPU's memory, for a job whose environment names none.
    hides_latency: bool = True  # Whether its compiler overlaps anything without being asked to.
    synchronous: tuple[str, ...] = ()  # The kinds of collective that stop computation, unless a flag says otherwise.
    slowdown: float = 0.0  # The share of its speed that a kernel loses beside a collective.
    prefetch: float = 0.0  # The bytes of weights that a TPU can read ahead into its vector memory.
    is_limit: bool = False  # Whether a job gets all of `memory`, whatever JAX's allocator would take.

    def limited_to(self, memory_limit: float | None) -> Target:
        """The same chip, if it gave each job so many bytes."""
        return dataclasses.replace(self, memory=int(memory_limit), is_limit=True) if memory_limit else self

    @property
    def doubt(self) -> str:
        """What follows its name or its placement beside a figure. Nothing here was run on a TPU."""
        return " (not measured)" if self.platform == "tpu" and not self.measured else ""

    @property
    def label(self) -> str:
        return self.name + self.doubt

    @property
    def fma_rate(self) -> float:
        """Operations a second of the vector units, in multiply-adds of f32."""
        return 2 * self.vector_flops if self.vector_flops < math.inf else self.matmul_rate("bf16") / 16

    def matmul_rate(self, element: str) -> float:
        """Real operations a second on an element type such as "f8E4M3FN".

        A narrow type that the chip lacks is widened, and a wide one goes to the vector units. A TPU rounds f32 to bf16.
        """
        rates, name = dict(self.flops), _real_format(self._widened(element))
        if name == "f32" and self.platform == "tpu":
            return rates.get(name, rates["bf16"])
        return rates.get(name) or self.fma_rate / {"f32": 1, "f64": 2, "i64": 8}.get(name, 2)

    def _widened(self, element: str) -> str:
        name = number_format(element)
        while name in _WIDENED and name not in dict(self.flops):
            name = _WIDENED[name]
        return name

    def vector_rate(self, element: str) -> float:
        """For instructions, of which one in f64 counts as several. A few chips have hardly any units for that."""
        is_double = _real_format(element) == "f64" and self.has_rate("f64")
        return self.vector_flops * (min(2 * self.matmul_rate("f64") / self.fma_rate, 1) if is_double else 1)

    def has_rate(self, element: str) -> bool:
        return element == "f16" or _real_format(element) in dict(self.flops)

    def matmul_efficiency(self, element: str) -> float:
        shares = self.compute.matmul_efficiency
        if not isinstance(shares, dict):
            return shares
        return shares.get(self._widened(element)) or shares.get("bf16", 1.0)  # type: ignore[call-overload,no-any-return]

    def memory_seconds(self, size: float) -> float:
        return size / (self.memory_bandwidth * self.compute.memory_efficiency)

    def wraps(self, shape: tuple[int, ...]) -> tuple[bool, ...]:
        """Which axes of a slice of this shape are closed into rings."""
        if self.wraparound == "cubes":
            return (all(size % 4 == 0 for size in shape),) * len(shape)
        if self.wraparound == "full-axis":
            return tuple(size == max(self.largest_slice) for size in shape)
        return (self.wraparound == "always",) * len(shape)


@functools.cache
def number_format(element: str) -> str:
    """The name by which a target knows an element type: "f8E4M3FN" is "f8", and "ui8" is "i8"."""
    family = re.match(r"bf16|[fi]\d+", element.removeprefix("u"))
    other = {"complex<f32>": "c64", "complex<f64>": "c128", "i1": "i8", "i2": "i4", "f6": "f8"}
    return other.get(name := family[0] if family else element, name)


def _real_format(element: str) -> str:
    return {"c64": "f32", "c128": "f64"}.get(name := number_format(element), name)
