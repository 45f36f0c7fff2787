"""XLA's own peak, from what it dumps once it has assigned buffers.

    allocation 4: size 65536, parameter 0, shape |bf16[64,512]|       in …-buffer-assignment.txt
    allocation 20: size 9437208, preallocated-temp:
    Live ranges at 19 (peak):                                         in …-live-range.txt
      gemm_fusion_dot.11{}: 4194304 bytes

All allocations are held for the whole step, so the peak is their sum. The live ranges say what fills them,
but for the gaps between values, and for values that share a buffer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import jax

from spmdsim._util import files
from spmdsim.analysis.names import fold_numbers
from spmdsim.analysis.usage import Amount, Part, assigned_on
from spmdsim.errors import Error
from spmdsim.ir.hlo_text import Array, HloModule, Instruction, numbers, parse
from spmdsim.records.source import Source
from spmdsim.sharding.notation import short_dtype

_ALLOCATION = re.compile(r"^allocation \d+: (?:\S+, )?size (\d{1,19})(.*)", re.MULTILINE)
_LIVE = re.compile(r"^\s+([\w.\-]+)(?:\{([\d,]*)\})?: (\d{1,19}) bytes", re.MULTILINE)
_NOT_IN_DEVICE_MEMORY = {
    "gpu": "thread-local|color 5",
    "cpu": "thread-local|constant",
    "tpu": "thread-local|color [1-9]",
}


def peak_beside(final: Path, platform: str) -> Amount | None:
    """`final` is a dump's `after_optimizations.txt`. None if XLA has not written its buffers there."""

    def text(ending: str) -> str:
        path = final.with_stem(final.stem + ending)
        return files.decode(files.read_bytes(path)) if path.is_file() else ""

    allocations, elsewhere = (
        _ALLOCATION.findall(assignment := text("-buffer-assignment")),
        _NOT_IN_DEVICE_MEMORY[platform],
    )
    if not allocations:
        return None
    total = sum(int(size) for size, kind in allocations if not re.search(elsewhere, kind))
    live = (text("-live-range") or assignment).partition("(peak):")[2].partition("Stack trace")[0]
    try:
        parts = list(_parts(parse(text("")), live))
    except Error:
        parts = []
    unexplained = Part("XLA's packing of buffers", "other", total - sum(part.amount for part in parts))
    return Amount.of(total, assigned_on(platform), [*parts, unexplained] if parts else [])


def peak_of_compiled(compiled: jax.stages.Compiled, platform: str) -> Amount | None:
    if (used := compiled.memory_analysis()) is None:
        return None
    held = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    return Amount(held - used.alias_size_in_bytes, assigned_on(platform))


def _parts(module: HloModule, live: str) -> Iterator[Part]:
    named = {name: each for c in module.computations.values() for name, each in c.instructions.items()}
    for name, index, size in _LIVE.findall(live):
        if instruction := named.get(name):
            shape = instruction.shape
            for i in numbers(index):
                shape = shape[i] if isinstance(shape, list) and i < len(shape) else shape
            if isinstance(shape, Array) and shape.element != "token":
                yield Part(_place(module, instruction), short_dtype(shape.dtype), int(size))


def _place(module: HloModule, instruction: Instruction) -> str:
    source = module.source(instruction)
    if instruction.opcode == "parameter":
        return f"argument {fold_numbers(source.path or instruction.literal)}"
    return str(Source(source.stack)) if source.stack else f"XLA's {instruction.opcode.removesuffix('-start')}"
