"""FFTs and dense solvers, as cuFFT, cuSOLVER and cuBLAS do them.

An FFT goes over its array once for each dimension, at nearly the speed of memory. A factorization works through its
matrix column by column, each of which waits for the last, and only a large one is limited by its arithmetic.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import ClassVar

from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.models.work import Body, Traffic, Work, together
from spmdsim.cost.kernels.opaque import target_of
from spmdsim.cost.targets import Target
from spmdsim.cost.targets.compute import SolverFigures
from spmdsim.ir import Op

_ROUTINES = {
    "potrf": ("cholesky", 1 / 3),
    "trsm": ("triangular_solve", 1),
    "getrf": ("lu", 2 / 3),
    "geqrf": ("qr", 4 / 3),
    "orgqr": ("householder_product", 4 / 3),
    "syevd": ("eigh", 9),
    "gesvd": ("svd", 21),
    "gesvdj": ("jacobi_svd", 21),
}
"""Their names in a target, and their operations in units of n³."""
_ALSO = {"cholesky": "potrf", "triangular_solve": "trsm", "ungqr": "orgqr", "heevd": "syevd", "gesdd": "gesvd"}
_LONGEST_IN_ONE_PASS = 16384
_CALL = re.compile(r"(?:(?:cu|hip)solver_|lapack_[sdcz])([a-z]+)(?:_ffi)?")


@dataclass(frozen=True, slots=True)
class Fft(Work):
    """`traffic` is that of one of its `passes`. An inverse has so many bytes `scaled`, and perhaps `copied` first."""

    family: ClassVar[str] = "FFTs"
    passes: int
    scaled: int
    copied: int
    butterflies: float
    """Each counts thrice in doubles, or if a length is no power of two."""

    def seconds(self, chip: Target) -> float:
        figures = chip.compute
        memory = self.passes * self.traffic.seconds(chip) / figures.fft_efficiency
        arithmetic = self.butterflies * figures.fft_instructions / chip.vector_rate(self.dtype)
        beside = chip.memory_seconds(2 * self.copied + 2 * self.scaled / figures.scaling_efficiency)
        return self.passes * figures.startup + together(memory, arithmetic) + beside

    @property
    def workspace(self) -> int:
        return self.copied


@dataclass(frozen=True, slots=True)
class Solver(Work):
    """Of `batch` matrices, each with so many `columns` to work through, `elements` in all, and its `flops`."""

    family: ClassVar[str] = "solvers"
    routine: str
    batch: int
    columns: int
    elements: int
    flops: float
    is_batched: bool
    """Whether one call solves them all. Otherwise JAX solves one after another."""

    def figures(self, chip: Target) -> SolverFigures | None:
        return chip.compute.solvers.get(f"batched_{self.routine}" if self.is_batched else self.routine)

    def seconds(self, chip: Target) -> float:
        rate = min(chip.fma_rate, chip.matmul_rate(self.dtype))
        figures, arithmetic = self.figures(chip), self.batch * self.flops / rate
        if figures is None:
            return Work.seconds(self, chip) + arithmetic
        waiting = figures.startup + self.columns * figures.column + self.elements * figures.element
        working = self.batch * self.elements * figures.each + arithmetic / figures.efficiency
        return (1 if self.is_batched else self.batch) * waiting + working

    def is_measured(self, chip: Target) -> bool:
        figures = self.figures(chip)
        return self.family in chip.measured and self.dtype == "f32" and figures is not None and not figures.assumed

    @property
    def workspace(self) -> int:
        """Roughly what cuSOLVER asks for: several copies of the matrix for a spectrum, and little for the others."""
        return int(self.traffic.bytes) * {"eigh": 2, "svd": 1, "jacobi_svd": 1}.get(self.routine, 0)


def fft(op: Op, body: Body) -> Fft:
    """cuFFT does not scale an inverse, and destroys its operand if the result is real."""
    given, result, kind = stored_bytes(op.operands[0].type), stored_bytes(op.result.type), op.attrs.fft_type
    *outer, last = op.attrs.fft_length
    passes = sum(1 + (length > 2048) for length in outer) + 1
    if last > _LONGEST_IN_ONE_PASS:  # Real numbers then take a pass of their own too.
        passes += 2 if "R" in kind else 1
    scaled, copied = result if kind.startswith("I") else 0, given if kind == "IRFFT" else 0
    dtype, points = op.result.type.dtype, max(math.prod(op.attrs.fft_length), 1)
    butterflies = min(op.operands[0].type.size, op.result.type.size) * math.log2(points)
    effort = 3 if "f64" in dtype or points.bit_count() > 1 else 1
    return Fft(dtype, Traffic(given + result), passes, scaled, copied, butterflies * effort)


def solver(op: Op, body: Body) -> Solver | None:
    call = _CALL.fullmatch(target_of(op) or "")
    name = call[1] if call else op.name
    if (name := _ALSO.get(name, name)) not in _ROUTINES or not op.operands or op.operands[0].type.rank < 2:
        return None
    matrix = op.operands[0].type
    (routine, cubes), (short, long) = _ROUTINES[name], sorted(matrix.shape[-2:])
    batch = math.prod(matrix.shape[:-2])
    if name == "trsm":
        long = op.results[0].type.size // max(batch * short, 1)
    columns = short // 4 if name == "trsm" and long == 1 else short  # A vector has a quicker routine.
    flops = cubes * short * short * long * (4 if "complex" in matrix.dtype else 1)
    largest = {"getrf": 128 * batch, "geqrf": 128 * batch, "orgqr": 128 * batch, "gesvdj": 32, "gesvd": 0}
    is_batched = batch > 1 and short <= largest.get(name, short)
    return Solver(matrix.dtype, body.traffic, routine, batch, columns, short * long, flops, is_batched)
