"""The kernels that XLA writes itself: loops over elements, transposes, reductions, gathers and scatters.

Most wait for memory. The others wait for their arithmetic, or for threads to start: a thread takes four elements, but
only one if the array's length is odd.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from spmdsim.cost.kernels.accesses import scanned_length, stored_bytes, update_of
from spmdsim.cost.kernels.layouts import ordered
from spmdsim.cost.kernels.models.work import Body, Traffic, Work, are_cold, element_bytes, together
from spmdsim.cost.targets import Target
from spmdsim.ir import Op

_SECTOR = 32  # The fewest bytes that memory gives or takes at a time.
_LINE = 128
_UNROLLED = 4
_TILE = 16  # A transpose to shorter rows than this is not tiled, and picks up its elements singly.
_LONGEST_FOR_ONE_BLOCK = {True: 16384, False: 4096}  # A longer row, or column, is summed in two kernels.


@dataclass(frozen=True, slots=True)
class Loop(Work):
    family: ClassVar[str] = "elementwise ops"
    instructions: float = 0.0
    threads: float = 0.0

    def seconds(self, chip: Target) -> float:
        figures = chip.compute
        arithmetic = self.instructions / (chip.vector_rate(self.dtype) * figures.vector_efficiency)
        memory = max(self.memory_seconds(chip), self.threads * figures.thread_startup)
        return figures.startup + together(memory, arithmetic)

    def memory_seconds(self, chip: Target) -> float:
        return self.traffic.seconds(chip)


@dataclass(frozen=True, slots=True)
class Transpose(Loop):
    """It changes the innermost dimension, so it goes through shared memory in tiles."""

    family: ClassVar[str] = "transposes"
    waste: float = 1.0

    def memory_seconds(self, chip: Target) -> float:
        return self.waste * self.traffic.seconds(chip) / chip.compute.transpose_efficiency


@dataclass(frozen=True, slots=True)
class Reduction(Loop):
    family: ClassVar[str] = "reductions"
    kernels: int = 1
    steps: float = 0.0
    """How many loads a sum down a column waits for, one after another."""

    def memory_seconds(self, chip: Target) -> float:
        figures = chip.compute
        memory = together(self.traffic.seconds(chip) / figures.reduction_efficiency, self.steps * figures.column_step)
        return (self.kernels - 1) * figures.startup + memory


@dataclass(frozen=True, slots=True)
class Gather(Loop):
    family: ClassVar[str] = "gathers and scatters"
    rows: float = 0.0

    def memory_seconds(self, chip: Target) -> float:
        return together(self.traffic.seconds(chip), self.rows * chip.compute.gather_instructions / chip.vector_flops)


@dataclass(frozen=True, slots=True)
class Scatter(Loop):
    """Each update is an atomic operation in the cache, which takes longer for elements of under four bytes."""

    family: ClassVar[str] = "gathers and scatters"
    updates: float = 0.0
    rows: float = 0.0
    is_narrow: bool = False

    def memory_seconds(self, chip: Target) -> float:
        figures = chip.compute
        atomics = self.updates * (figures.narrow_atomic_instructions if self.is_narrow else figures.atomic_instructions)
        return together(
            self.traffic.seconds(chip), (atomics + self.rows * figures.scatter_instructions) / chip.vector_flops
        )


@dataclass(frozen=True, slots=True)
class Scan(Loop):
    """A cumulative sum is done in blocks of 16, then over the blocks' totals, and so on."""

    family: ClassVar[str] = "sorts and scans"
    elements: int = 0
    length: int = 1

    def memory_seconds(self, chip: Target) -> float:
        kernels = 2 * math.log(max(self.length, 16), 16) - 2
        arithmetic = self.elements * chip.compute.scan_instructions / chip.vector_flops
        return kernels * chip.compute.startup + together(1.5 * self.traffic.seconds(chip), arithmetic)


def fusion(body: Body) -> Loop:
    """The model of its most demanding op."""
    root = body.roots[0]
    named = {op.name: op for op in body.ops}
    common = root.results[0].type.dtype, body.traffic, body.instructions
    if op := named.get("scatter") or named.get("select_and_scatter"):
        return _scatter(op, body)
    if length := scanned_length(root):
        return Scan(*common, elements=root.operands[0].type.size, length=length)
    if op := named.get("gather"):
        return _gather(op, body)
    if sums := [op for op in body.ops if op.name == "reduce" and op.operands[0].type.size > 8 * op.result.type.size]:
        return _reduction(max(sums, key=lambda op: op.operands[0].type.size), len(sums), body)
    if turns := [op for op in body.ops if op.name in ("copy", "transpose") and _changes_innermost(op, body)]:
        narrow = [op.result.type.size for op in turns if op.result.shape[body.layout(op.result)[-1]] < _TILE]
        return Transpose(*common, threads=sum(narrow), waste=_tiling(turns[0], body))
    return Loop(*common, threads=_threads(root))


def _threads(root: Op) -> float:
    size = update_of(root).type.size if root.name == "dynamic_update_slice" else root.results[0].type.size
    pieces = [value.shape[-1] for value in root.operands] if root.name == "concatenate" else []
    return size / math.gcd(_UNROLLED, size, *pieces)


def _changes_innermost(op: Op, body: Body) -> bool:
    before, after = body.layout(op.operands[0])[-1:], body.layout(op.result)[-1:]
    return before != (tuple(op.attrs.permutation[dim] for dim in after) if op.name == "transpose" else after)


def _tiling(op: Op, body: Body) -> float:
    """How much more it moves, in whole lines of the cache, than the rows that it reads and writes."""
    rows = [value.shape[body.layout(value)[-1]] * element_bytes(value) for value in (op.operands[0], op.result)]
    return math.prod(min(math.ceil(row / _LINE) * _LINE / row, 1.4) for row in rows if row)


def _reduction(op: Op, count: int, body: Body) -> Reduction:
    """Writing an array beside the sums, or making several sums, keeps a thread from taking many elements at a time."""
    rows, sums = op.operands[0].type, op.results[0].type.size
    summed = ordered(rows, op.attrs.dimensions)
    is_along_rows = body.layout(op.operands[0])[-1] in summed
    is_split = rows.size > sums * _LONGEST_FOR_ONE_BLOCK[is_along_rows]
    beside = sum(root.results[0].type.size == rows.size for root in body.roots) if op in body.roots else 0
    is_misaligned = is_along_rows and rows.size // max(sums, 1) * element_bytes(op.operands[0]) % 16
    instructions = body.instructions + rows.size * (4 * count + 36 * beside + (16 * count if is_misaligned else 0))
    steps = 0 if is_along_rows or is_split else rows.size / max(sums, 1) * (1 + 2 * beside)
    return Reduction(rows.dtype, body.traffic, instructions, kernels=1 + is_split, steps=steps)


def _gather(op: Op, body: Body) -> Gather:
    table, result = op.operands[0], op.result.type
    rows = result.size / max(math.prod(op.attrs.slice_sizes), 1)
    wasted = min(max(rows * _SECTOR - stored_bytes(result), 0), stored_bytes(table.type))
    traffic = Traffic(body.traffic.bytes + wasted, body.traffic.cold)
    return Gather(result.dtype, traffic, body.instructions, _threads(body.roots[0]), rows)


def _scatter(op: Op, body: Body) -> Scatter:
    """What it changes is read and written, in whole pairs of sectors."""
    table = op.operands[0]
    if op.name == "select_and_scatter":  # The gradient of a max-pool, whose indices a first kernel finds.
        rows = updates = op.operands[1].type.size
        traffic = Traffic(body.traffic.bytes + 2 * 4 * table.type.rank * updates)
        rows //= table.shape[-1]
    else:
        new = op.operands[-1].type
        window = math.prod(new.shape[dim] for dim in op.attrs.scatter_dimension_numbers.update_window_dims)
        updates, rows = new.size, new.size // max(window, 1)
        changed = max(stored_bytes(new), rows * 2 * _SECTOR)
        changed = changed if are_cold([table]) else min(changed, stored_bytes(table.type))
        traffic = Traffic(body.traffic.bytes - stored_bytes(new) + 2 * changed, body.traffic.cold)
    return Scatter(table.type.dtype, traffic, body.instructions, 0, updates, rows, element_bytes(table) < 4)
