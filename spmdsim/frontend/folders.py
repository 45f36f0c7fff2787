"""Finds the program in a folder of dumps, or in its subfolders.

    jax_ir0003_jit_step_compile.mlir                  from JAX_DUMP_IR_TO
    module_0007.jit_step.before_optimizations.txt     from --xla_dump_to

JAX compiles many small modules besides the user's. We take the one that computes on several devices, and ask if that
leaves a choice.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

from spmdsim._util import files
from spmdsim.errors import InputError
from spmdsim.frontend import stages

_DUMPS = ("jax_ir*.mlir", "*module_*.before_optimizations.txt", "*module_*.before_optimizations.hlo.pb")
_SEVERAL_DEVICES = re.compile(rb'(?:num_(?:partitions|replicas) ?= ?|<\[[^\]\n]*"=)(?!1\b)\d|devices=\[')
_FUNCTION = re.compile(r"jit_(\w+?)(?:_compile)?\.")
_PRIMITIVES = (
    "convert_element_type",
    "broadcast_in_dim",
    "iota",
    "dynamic_slice",
    "squeeze",
    "gather",
    "reshape",
    "copy",
)
_DEEPEST = 4  # XLA's own subfolders are two deep, and a job may give each host a folder.
_MOST_LISTED = 12


def dumps_in(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        path for depth in range(_DEEPEST + 1) for path in folder.glob("*/" * depth + pattern) if path.is_file()
    )


def holds_programs(folder: Path) -> bool:
    return any(dumps_in(folder, pattern) for pattern in _DUMPS)


def program_in(folder: Path) -> Path:
    if (stage := folder / f"{stages.NAMES[0]}.mlir").is_file():
        raise InputError(f"{folder} is a folder of stages. Name one of them, such as {stage}.")
    dumps = next(filter(None, (dumps_in(folder, pattern) for pattern in _DUMPS)), None)
    if dumps is None:
        raise InputError(
            f"{folder} is a folder with no dumps of programs. Name a file in it, or run the script with "
            f"JAX_DUMP_IR_TO={folder}."
        )
    sharded = [path for path in dumps if _SEVERAL_DEVICES.search(files.read_bytes(path))] or dumps
    chosen = [path for path in sharded if not _is_of_jax_itself(path)] or sharded
    chosen = list({hash(files.read_bytes(path)): path for path in chosen}.values())  # Each host dumps the same.
    if len(chosen) > 1:
        largest = sorted(chosen, key=lambda path: -path.stat().st_size)[:_MOST_LISTED]
        listed = "".join(f"\n  {path}" for path in largest)
        apart = len({path.parent for path in dumps}) > 1
        advice = "Name one of them, or one run's JAX_DUMP_IR_TO or --xla_dump_to." if apart else "Name one of them."
        raise InputError(f"{folder} holds {len(chosen)} programs. {advice} The largest come first:{listed}")
    return chosen[0]


def _is_of_jax_itself(path: Path) -> bool:
    """Such as `_reduce_sum`. A user's function may have such a name too, but then the module's frames name it."""
    name = found[1] if (found := _FUNCTION.search(path.name)) else ""
    modules = (module for key, module in list(sys.modules.items()) if key.startswith("jax."))
    is_in_jax = name in _PRIMITIVES or (name.startswith("_") and any(name in vars(module) for module in modules))
    frame = rf'"(?:[\w.<>]+\.)?{name}"(?:\(#loc\d*\)\)\n|\n)'.encode()
    return is_in_jax and not re.search(frame, files.read_bytes(path))
