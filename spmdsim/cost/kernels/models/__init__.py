"""A small model for each family of kernels. Each is written in the chip's own peaks, so that it carries over.

    work = work_of(body)        such as Matmul(dtype="bf16", flops=2e12, ...), whatever the chip
    work.seconds(target)

The figures that they use are a target's `[compute]`, which `cost/fit_kernels.py` fits to measured times.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from spmdsim.cost.kernels.matmul_shapes import is_dot, product_of
from spmdsim.cost.kernels.models.attention import Attention, custom_kernel
from spmdsim.cost.kernels.models.fusions import Reduction, fusion
from spmdsim.cost.kernels.models.matmuls import Matmul, matmul
from spmdsim.cost.kernels.models.solvers import fft, solver
from spmdsim.cost.kernels.models.sorts import ordering
from spmdsim.cost.kernels.models.work import Body, Work, widest_operand
from spmdsim.cost.targets import Target
from spmdsim.ir.ops import MATMULS

_SECONDS_TO_HEAT = 0.03


def work_of(body: Body) -> Work:
    op = body.roots[0]
    if dots := [each for each in body.ops if each.name in MATMULS]:
        if is_dot(dots[0]) and product_of(dots[0]).is_reduction:
            return Reduction(widest_operand(dots[0]), body.traffic, body.instructions)
        return matmul(dots, body)
    if op.name in ("sort", "chlo.top_k"):
        return ordering(op, body)
    if op.name == "fft":
        return fft(op, body)
    if op.name in ("custom_call", "cholesky", "triangular_solve"):
        return solver(op, body) or custom_kernel(op, body) or Work(widest_operand(op), body.traffic)
    return fusion(body) if op.results else Work(widest_operand(op), body.traffic)


class Load(NamedTuple):
    """How many `seconds` a step would multiply for at the chip's peaks, and their share of its kernels' time."""

    seconds: float
    duty: float


def load_of(chip: Target, works: Iterable[tuple[Work, int]]) -> Load:
    """Of a step that does each work so many times."""
    runs: Counter[Work] = Counter()
    for work, times in works:
        runs[work] += times
    seconds = sum(n * work.flops / work.peak(chip) for work, n in runs.items() if isinstance(work, Matmul | Attention))
    return Load(seconds, seconds and seconds / sum(n * work.seconds(chip) for work, n in runs.items()))


def heated(chip: Target, load: Load) -> Target:
    """The chip under that load. At its limit of power it lowers its clock, of which power goes as the cube."""
    if load.duty <= chip.compute.sustained_duty:
        return chip
    drop = 1 - (chip.compute.sustained_duty / load.duty) ** (1 / 3)
    clock = 1 - drop * load.seconds / (load.seconds + _SECONDS_TO_HEAT)
    flops = tuple((name, clock * rate) for name, rate in chip.flops)
    return dataclasses.replace(chip, flops=flops, vector_flops=clock * chip.vector_flops)
