"""Sorts and top-k on a GPU, which has three kernels for them. XLA: `sort_rewriter.cc` and `topk_specializer.cc`.

radix    CUB's, for plain comparisons of long rows. Each of several rows has one core to itself
bitonic  XLA's own, for the rest. It pads a row to a power of two, and goes over it log²(n) / 2 times
top-k    for up to 16 of at least 1,024 floats, with one core for each row. Any other top-k sorts its whole rows
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from spmdsim.cost.kernels.models.work import Body, Traffic, Work, element_bytes, together
from spmdsim.cost.targets import Target
from spmdsim.ir import Op

_TILE_STAGES = 12  # A bitonic sort does the comparisons within 2 ** 12 elements in shared memory.
_SHORTEST = 128  # A shorter row leaves some of its threads idle.
_RADIX_FROM = {1: ((0, 1300),), 2: ((12, 1 << 16), (16, 1 << 14), (18, 1 << 13), (33, 1 << 12), (66, 1 << 11))}
_RADIX_FROM |= {4: ((26, 1 << 17), (31, 1 << 16), (38, 1 << 15), (44, 1 << 14), (52, 1 << 13))}
_RADIX_FROM |= {8: ((55, 1 << 17), (70, 1 << 16), (92, 1 << 15), (160, 1 << 14))}
"""For each size of key, pairs of rows and their length above which XLA calls CUB on Hopper."""
_ONE_ROW_FROM = {1: 0, 2: 512, 4: 22000, 8: 1 << 17}


@dataclass(frozen=True, slots=True)
class _Ordering(Work):
    family: ClassVar[str] = "sorts and scans"
    rows: int
    length: int
    key_bytes: int
    record_bytes: int
    """Of a key and of all that moves with it."""

    @property
    def size(self) -> int:
        return self.rows * self.length * self.record_bytes


@dataclass(frozen=True, slots=True)
class BitonicSort(_Ordering):
    comparing: int
    """The ops in one comparison. JAX's sort has many for floats, to put NaNs last."""

    def seconds(self, chip: Target) -> float:
        figures, stages = chip.compute, math.ceil(math.log2(max(self.length, 2)))
        beyond = max(stages - _TILE_STAGES, 0)
        passes = 1 + beyond + beyond * (beyond + 1) // 2
        comparisons = self.rows * max(2**stages, _SHORTEST) * stages * (stages + 1) / 2
        instructions = figures.bitonic_instructions + figures.bitonic_byte_instructions * self.record_bytes
        instructions += self.comparing
        memory = self.traffic.seconds(chip) + passes * Traffic(2 * self.size).seconds(chip)
        return (1 + passes) * figures.startup + memory + comparisons * instructions / chip.vector_flops

    @property
    def workspace(self) -> int:
        return max(self.size - int(self.traffic.bytes) // 2, 0)


@dataclass(frozen=True, slots=True)
class RadixSort(_Ordering):
    def seconds(self, chip: Target) -> float:
        figures, before = chip.compute, self.traffic.seconds(chip)
        if self.rows == 1:
            each = Traffic(2 * self.size).seconds(chip) / figures.radix_efficiency
            return before + self.key_bytes * (figures.radix_startup + each)
        passes = math.ceil(8 * self.key_bytes / 6)
        weight = (1 + (self.record_bytes - self.key_bytes) / 4) ** 0.85  # What goes with a key is only moved.
        waves = math.ceil(self.rows / figures.cores)
        return before + passes * (figures.startup + waves * self.length * figures.radix_step * weight)

    @property
    def workspace(self) -> int:
        """It sorts from one buffer into another, with a third for the passes between."""
        return max(3 * self.size - int(self.traffic.bytes), self.size)


@dataclass(frozen=True, slots=True)
class TopK(_Ordering):
    k: int = 1

    def seconds(self, chip: Target) -> float:
        figures = chip.compute
        step = figures.narrow_top_k_step if self.key_bytes < 4 else figures.top_k_step
        waves = max(self.rows / (2 * figures.cores), 1)
        searching = self.k * (self.length * step * waves + self.rows * figures.top_k_instructions / chip.vector_flops)
        return figures.startup + together(self.traffic.seconds(chip), searching)


def ordering(op: Op, body: Body) -> Work:
    keys = op.operands[0]
    length = keys.shape[op.attrs.dimension if op.name == "sort" else -1]
    rows, dtype = keys.type.size // max(length, 1), keys.type.dtype
    key = max(int(element_bytes(keys)), 1)
    if op.name == "sort":
        record, comparing = max(int(sum(map(element_bytes, op.operands))), 1), 9 if "f" in dtype else 1
        is_last = op.attrs.dimension % keys.type.rank == keys.type.rank - 1
        is_plain = is_last and len(op.operands) <= 2 and record - key <= 4
    elif dtype == "bf16" and length < 1 << 16:  # Each number is packed with its position.
        key, record, comparing, is_plain = 4, 4, 1, True
    elif dtype in ("f32", "bf16") and op.attrs.k <= 16 and length >= 1024:
        return TopK(dtype, body.traffic, rows, length, key, key, 1 << (max(op.attrs.k, 1) - 1).bit_length())
    else:
        record, comparing, is_plain = key + 4, 3, True
    is_alone = op.name == "sort" and len(op.operands) == 1 and comparing > 1
    if body.platform == "gpu" and is_plain and _is_long(key, rows, length):
        return RadixSort(dtype, body.traffic, rows, length, key, 2 * key if is_alone else record)  # With tidied keys.
    # Positions keep it stable.
    return BitonicSort(dtype, body.traffic, rows, length, key, key + 4 if is_alone else record, comparing)


def _is_long(key_bytes: int, rows: int, length: int) -> bool:
    if rows == 1:
        return length > _ONE_ROW_FROM.get(key_bytes, math.inf)
    return any(rows > fewest and length > shortest for fewest, shortest in _RADIX_FROM.get(key_bytes, ()))
