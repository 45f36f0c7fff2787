"""What every family's model starts from, and what it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.layouts import Layout, row_major
from spmdsim.cost.targets import Target
from spmdsim.ir import Op, Value

_CACHEABLE = 1 << 25


class Traffic(NamedTuple):
    """The bytes that a kernel reads and writes. Those that are `cold` are certainly not in the cache."""

    bytes: float
    cold: float = 0.0

    def seconds(self, chip: Target) -> float:
        """A small kernel finds in the cache what the last one wrote, and leaves its own result there."""
        warm = self.bytes - self.cold
        cached = warm * max(1 - (warm / chip.cache) ** 2, 0) if chip.cache else 0
        return chip.memory_seconds(self.bytes - cached + cached / chip.compute.cache_speedup)


class Body(NamedTuple):
    """One kernel, of ours or of XLA's own HLO. It ends in `roots`, and `ops` has those and all that is fused in."""

    roots: Sequence[Op]
    ops: Sequence[Op]
    traffic: Traffic
    instructions: float
    layouts: Mapping[Value, Layout]
    platform: str
    in_command_buffer: bool = True

    def layout(self, value: Value) -> Layout:
        return self.layouts.get(value) or row_major(value.type)


@dataclass(frozen=True, slots=True)
class Work:
    """What a kernel's time depends on, whatever the chip. `dtype` is the element type that it computes in."""

    family: ClassVar[str] = "opaque kernels"
    dtype: str
    traffic: Traffic

    def seconds(self, chip: Target) -> float:
        return chip.compute.startup + self.traffic.seconds(chip)

    def is_measured(self, chip: Target) -> bool:
        """Whether its model was fitted to kernels like this one on this chip."""
        return self.family in chip.measured

    @property
    def workspace(self) -> int:
        """The bytes that a GPU's library needs while it runs."""
        return 0


def are_cold(arguments: Sequence[Value]) -> bool:
    """Whether a program's or a loop's inputs are too large to stay in a cache from one use to the next."""
    return sum(stored_bytes(value.type) for value in arguments) > _CACHEABLE


def together(first: float, second: float) -> float:
    """The time for two things that go on at once. They get in each other's way most when they are equally long."""
    longer, shorter = max(first, second), min(first, second)
    return longer * (1 + (shorter / longer) ** 4) ** 0.25 if longer else 0.0


def element_bytes(value: Value) -> float:
    return stored_bytes(value.type) / (value.type.size or 1)


def widest_operand(op: Op) -> str:
    """The element type of its largest operand."""
    arrays = [value.type for value in op.operands if value.type.is_tensor]
    return max(arrays, key=lambda type: type.size).dtype if arrays else "bf16"
