"""What a user may hand to `observe`, `compare` or `diff`, and which of those things it is."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from spmdsim._util import files
from spmdsim.analysis.diff import Decisions
from spmdsim.compiler.options import PLATFORMS
from spmdsim.errors import InputError, UnsupportedError
from spmdsim.frontend import folders, stages
from spmdsim.frontend.captures import COPIED
from spmdsim.frontend.convention import keywords
from spmdsim.frontend.hlo import module_proto
from spmdsim.frontend.load import load, unheeded_shardings
from spmdsim.frontend.program import Program
from spmdsim.frontend.script import Script
from spmdsim.ir import Literal, write
from spmdsim.ir.bindings import BYTECODE_MAGIC
from spmdsim.ir.syntax import parse_type
from spmdsim.plan import Plan, implied_platform
from spmdsim.report import snapshots, stored
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.parse import checked_mesh, parse_mesh
from spmdsim.xla import dumps
from spmdsim.xla.hlo import looks_like_hlo, out_of_log, parse
from spmdsim.xla.profile.programs import holds_profile

_SIGNS_OF_A_GLOBAL_PROGRAM = (
    "sharding={devices=",
    "sharding={mesh[",
    "xla.sdy.sharding",
    '_target="Sharding"',
    "ToLocalShape",
)


class Hlo(NamedTuple):
    """`name` is the file that it came from, if any."""

    text: str
    name: str = ""


class Profiled(NamedTuple):
    """Where `jax.profiler` wrote."""

    path: Path


class Folder(NamedTuple):
    """Where `--xla_dump_to` wrote."""

    path: Path


def identify(subject: Any, *, as_program: bool = False) -> Script | Hlo | Folder | Decisions | Any:
    """Text and paths by what they hold. A program, in any form, is returned for the front end to load.

    A folder of dumps, and HLO with no sign of its stage, are XLA's output unless they are wanted `as_program`.
    """
    name, data = "", subject
    if files.is_path(subject) and holds_profile(Path(os.fsdecode(subject))):
        return Profiled(Path(os.fsdecode(subject)))
    if files.is_path(subject):
        name = os.fsdecode(subject)
        if script := Script.named_by(name):
            return script
        if os.path.isfile(stage := os.path.join(name, f"{stages.NAMES[0]}.mlir")):
            raise InputError(f"{name} is a folder of stages. Name one of them, such as {stage}.")
        if os.path.isdir(folder := Path(name)):
            is_program = (as_program or not dumps.holds_output(folder)) and folders.holds_programs(folder)
            return subject if is_program else Folder(folder)
        data = files.read_bytes(name)
    if not isinstance(data, str | bytes) or (isinstance(data, bytes) and BYTECODE_MAGIC in data):
        return subject
    if isinstance(data, bytes) and module_proto(data):
        if "after_optimizations" in name:
            raise InputError(f"{name} is a protocol buffer. Dump with --xla_dump_hlo_as_text, and give the .txt file.")
        return subject
    text = files.decode(data) if isinstance(data, bytes) else files.plain(data)
    if name.endswith(snapshots.SUFFIX) or snapshots.looks_like_snapshot(text):
        return snapshots.from_text(text, name or "given as text")
    if name.endswith(".json") or re.match(r'\s*\{\s*"', text):
        return stored.from_json(text, name or "The JSON")
    if re.match(r"""\s*['"]HloModule """, text):  # as a notebook shows a string
        text = re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], text.strip()[1:-1])
    is_mlir = re.search(r"""^[^"\n]{0,200}"?func\.func\b""", text, re.MULTILINE) and "HloModule " not in text
    if is_mlir:
        return subject
    text = out_of_log(text)
    is_output = (looks_like_hlo(text) or name.endswith(".hlo")) and not _is_program(text, as_program)
    return Hlo(text, name) if is_output else subject


def _is_program(hlo: str, if_in_doubt: bool) -> bool:
    if "is_scheduled=true" in hlo or re.search(r"ENTRY \S*_spmd\b", hlo):
        return False
    try:
        module = parse(hlo)
    except InputError:  # Whoever reads it next says so, with the file's name.
        return False
    is_global = any(sign in text for text in module.texts() for sign in _SIGNS_OF_A_GLOBAL_PROGRAM)
    return module.entry is not None and (is_global or if_in_doubt)


def warn_of_unused(subject: Any, *, module: str | None = None, devices: int | None = None) -> None:
    """Of options that mean nothing for what `identify` gave."""
    if module is not None and not isinstance(subject, Folder | Profiled):
        warnings.warn(
            "module= chooses from a dump folder or a profile, and this is not one. Leave it out.", stacklevel=3
        )
    if devices is not None and not isinstance(subject, Script):
        warnings.warn('devices= is for "file.py:name". This program has its own devices. Leave it out.', stacklevel=3)


def program_of(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, platform: str | None) -> Program:
    """With no `platform`, a function is lowered for the project's, or else for the CPU, whatever this machine has."""
    if isinstance(subject, Plan):
        return subject._prediction.program
    implied = implied_platform()
    if implied == "tpu" or (callable(subject) and not implied):
        return load(subject, args, kwargs, platform or ("cpu" if callable(subject) else None))
    return load(subject, args, kwargs, platform, implied)


def unheeded(subject: Any, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[str]:
    """A sentence for each array whose sharding the `program` of the `subject` does not follow. Wrong shapes raise."""
    copies = [caveat for caveat in program.caveats if str(caveat).startswith(COPIED)]
    others = () if callable(subject) else unheeded_shardings(program, args, keywords(kwargs))
    return list(map(str, [*copies, *others]))


def module_text(program: Program) -> str:
    """The StableHLO to give XLA: JAX's own where we have it, so that our reader plays no part."""
    module = program.module
    if module.per_device or module.replicas > 1:
        raise UnsupportedError(
            "This program is already written for each device, so XLA has nothing to partition. "
            "`predict` lists its collectives."
        )
    text = "" if program.lowered is None else str(program.lowered.as_text(debug_info=True))
    if text and "jax.uses_shape_polymorphism = true" not in text:
        return text
    text = write.to_text(module, locations=True).replace(f"@{module.entry}(", "@main(")
    return re.sub(r"dense_resource<__elided__\w*> : (tensor<[^ ]*>)", _stand_in, text)


def _stand_in(elided: re.Match[str]) -> str:
    """Dumps leave out large constants. What XLA decides depends only on their not being all one number."""
    type = parse_type(elided[1])
    return Literal.of(np.resize(np.array([1, 0], type.numpy), type.shape)).text()


def as_mesh(mesh: Any) -> Mesh | None:
    """From a JAX mesh, a dict of sizes, or text such as `x=2,y=4`."""
    return mesh if mesh is None or isinstance(mesh, Mesh) else parse_mesh(mesh)


def mesh_of_compiled(compiled: jax.stages.Compiled) -> Mesh | None:
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return next((as_mesh(s.mesh) for s in shardings if isinstance(s, jax.NamedSharding) and s.mesh.size > 1), None)


def platform_of_compiled(compiled: jax.stages.Compiled) -> str | None:
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return next((PLATFORMS.get(device.platform) for sharding in shardings for device in sharding.device_set), None)


def mesh_named_in(text: str, devices: int | None) -> Mesh | None:
    """The first mesh of all `devices` that StableHLO declares, or that HLO names by the user's own axes."""
    for spelled in re.finditer(r"""(?:mesh<|mesh @[\w.]++ = <|mesh)\[([^\]\n]{1,500})\](, device_ids)?""", text):
        axes = [(name, int(size)) for name, size in re.findall(r"""['"]([^'"\\]+)\\?['"]=(\d{1,7})""", spelled[1])]
        if not spelled[2] and not any(re.fullmatch(r"_?axis_\d+", name) for name, _ in axes):
            try:
                if (mesh := checked_mesh(axes, None)).size == devices:
                    return mesh
            except ValueError:
                continue
    return None
