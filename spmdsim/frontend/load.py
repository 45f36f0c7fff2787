"""The one way in: whatever the user has becomes a checked `Program`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jaxlib.mlir import ir

from spmdsim._util import files, jax_version
from spmdsim.errors import InputError
from spmdsim.frontend import checks, folders, lowering, named, saved
from spmdsim.frontend.convention import Convention, keywords
from spmdsim.frontend.program import Program
from spmdsim.ir import Module
from spmdsim.records.source import Caveat


def load(
    subject: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
    implied: str | None = None,
) -> Program:
    """A function with its arguments, a Lowered, an Exported, MLIR text or bytecode, or a path.

    A `platform` was asked for by name. One that is only `implied`, as by a target, takes the place of the CPU.
    """
    jax_version.check()
    if implied and platform is None and not isinstance(subject, Program):
        program = _load_implied(subject, args, keywords(kwargs), implied)
    else:
        program = _load(subject, args, keywords(kwargs), lowering.platform_name(platform))
    checks.check_size(program.module)
    checks.check_static(program.module)
    return program


def with_arguments(made: Any) -> tuple[Any, tuple[Any, ...]]:
    """A user's function that makes a program may give a pair of a function and its arguments."""
    is_pair = isinstance(made, tuple) and len(made) == 2 and callable(made[0]) and isinstance(made[1], tuple | list)
    return (made[0], tuple(made[1])) if is_pair else (made, ())


def load_module(subject: Any) -> Module:
    """Just the module, which may have dynamic shapes."""
    jax_version.check()
    module = _module(*_contents(subject))[0] if _is_saved(subject) else _load(subject, (), {}, None).module
    checks.check_size(module)
    return module


def _load_implied(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any], implied: str) -> Program:
    """What cannot be lowered for that platform, or was not exported for it, is taken as it is."""
    try:
        program = _load(subject, args, kwargs, lowering.platform_name(implied))
    except InputError:
        program = _load(subject, args, kwargs, None)
    return dataclasses.replace(program, platform=implied) if program.platform == "cpu" else program


def _load(subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None) -> Program:
    if isinstance(subject, Program):
        return subject
    subject = _unwrapped(subject)
    if isinstance(subject, jax.export.Exported):
        program = lowering.from_exported(subject, args, kwargs, platform)
    elif isinstance(subject, jax.stages.Lowered):
        program = lowering.from_lowered(subject)
    elif isinstance(subject, jax.stages.Traced):
        program = lowering.from_traced(subject, platform)
    elif _is_saved(subject):
        data, name = _contents(subject)
        if isinstance(data, bytes) and (exported := saved.exported(data)):
            return _load(exported, args, kwargs, platform)
        module, doubts = _module(data, name)
        checks.count_partitions(module)
        checks.check_ids(module)
        program = Program(module, Convention.flat(module.main), platform or "cpu", caveats=doubts)
    elif isinstance(subject, jax.stages.Compiled):
        raise InputError("This is already compiled. Pass the Lowered to predict, or read it with spmdsim.observe.")
    elif callable(subject):
        return lowering.from_function(subject, args, kwargs, platform)
    elif hasattr(subject, "eqns"):
        raise InputError(saved.JAXPR_ADVICE)
    else:
        raise InputError(
            f"This {type(subject).__name__} is not a program. "
            "Pass a function and its arguments, a Lowered, an Exported, StableHLO text or bytecode, or a path."
        )
    caveats = [*unheeded_shardings(program, args, kwargs), *_missing_callbacks(program)]
    return dataclasses.replace(program, caveats=(*program.caveats, *caveats))


def _unwrapped(subject: Any) -> Any:
    """Flax and Equinox keep JAX's own Lowered or Traced inside theirs."""
    inner = getattr(subject, "lowered", None) or getattr(subject, "traced", None)
    return inner if isinstance(inner, jax.stages.Lowered | jax.stages.Traced) else subject


def unheeded_shardings(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Caveat]:
    """Checks the arguments of a program that was lowered earlier, whose own shardings stand."""
    main = program.module.main
    given = program.convention.check(main, args, kwargs) if args or kwargs else {}
    for i, leaf in given.items():
        sharding, arg = getattr(leaf, "sharding", None), main.body.args[i]
        if isinstance(sharding, jax.sharding.NamedSharding) and not named.splits_alike(sharding, arg.sharding):
            yield Caveat(
                f"{program.convention.name(main, i)} is given as {sharding.spec}, but the plan is for {arg!r}, "
                "as it was lowered. Use plan.with_shardings to change that."
            )


def _missing_callbacks(program: Program) -> Iterator[Caveat]:
    """Only a Lowered holds its Python functions."""
    for op in () if program.keepalive else program.module.walk():
        if op.name == "custom_call" and re.search("python_.*callback", op.attrs.call_target_name):
            outcome = "cannot call" if any(result.type.is_tensor for result in op.results) else "skips"
            yield Caveat(f"A run {outcome} this callback: a saved module holds no Python functions.", op.loc.source)


def _is_saved(subject: Any) -> bool:
    return isinstance(subject, str | bytes | bytearray | memoryview | os.PathLike | ir.Module)


def _module(data: Any, name: str) -> tuple[Module, tuple[Caveat, ...]]:
    return saved.parse(data if isinstance(data, str | bytes) else data.operation.get_asm(enable_debug_info=True), name)


def _contents(subject: Any) -> tuple[Any, str]:
    """What was given, and the name of its file."""
    if files.is_path(subject):
        subject = folders.program_in(Path(subject)) if os.path.isdir(subject) else subject
        return files.read_bytes(subject), os.fsdecode(subject)
    return bytes(subject) if isinstance(subject, bytearray | memoryview) else subject, ""
