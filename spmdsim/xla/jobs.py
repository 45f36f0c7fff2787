"""One program, and the XLA that is to compile it: which environment, which back end and which flags.

    with job_for(f, (x,), platform="gpu") as job:
        outcome = job.compile("final")

A function is lowered for the platform that is asked for, or else for the project's or the CPU. A Lowered, an Exported
and a plan bring their own platform and flags, and what the caller names goes before those.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from spmdsim._util import files
from spmdsim.compiler.flags import Flags, checked_flags, flags_of_jax
from spmdsim.compiler.options import PLATFORMS
from spmdsim.errors import InputError, UnsupportedError
from spmdsim.frontend.load import load
from spmdsim.frontend.lowering import platform_name
from spmdsim.frontend.program import Program
from spmdsim.frontend.script import Script
from spmdsim.plan import Plan, implied_platform, predict
from spmdsim.records.gaps import gaps_in
from spmdsim.runtime.host_devices import check_device_count
from spmdsim.sharding.mesh import Mesh
from spmdsim.verify.reference import runnable
from spmdsim.xla import subjects
from spmdsim.xla.child import DEFAULT_TIMEOUT, Child, Lowering, Outcome, Python, borrow, partitions_of

STAGES = ("partitioned", "final")
_NO_TPU = "XLA for TPU cannot be run here"
CPU_FOR_TPU = f"{_NO_TPU}, so this is what XLA for CPU does."


@dataclass(frozen=True)
class Job:
    """`text` is the StableHLO. `program` is what it was read from, unless the child lowered it."""

    child: Child
    text: str
    timeout: float = DEFAULT_TIMEOUT
    platform: str = "cpu"
    flags: Mapping[str, Any] = field(default_factory=dict)
    program: Program | None = None
    notes: tuple[str, ...] = ()

    @property
    def mesh(self) -> Mesh | None:
        return self.program.module.mesh if self.program else subjects.mesh_named_in(self.text, partitions_of(self.text))

    def compile(self, stage: str, **how: Any) -> Outcome:
        """`how` is as for `Child.compile`."""
        text, final = self.text, stage == "final"
        if self.program and self.program.partition_callbacks:
            how["partition_callbacks"] = self.program.partition_callbacks
            if how.get("unsharded"):
                text = subjects.module_text(self.program.with_module(runnable(self.program.module)))
        return self.child.compile(text, self.timeout, final=final, platform=self.platform, flags=self.flags, **how)


@contextlib.contextmanager
def job_for(
    subject: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    python: Python = None,
    devices: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Iterator[Job]:
    """`subject` is what `subjects.identify` gave. A script is lowered in the child, with that many host `devices`."""
    given = checked_flags(compiler_options)
    Flags.of(given)
    if back_end(platform) == "tpu":
        raise UnsupportedError(f"{_NO_TPU}. Predict its collectives, or give a dump from a TPU.")
    if isinstance(subject, Script):
        with _lowered_in_a_child(subject, args, kwargs, platform, python, devices, timeout) as (child, lowered):
            text, notes = lowered.text, tuple[str, ...]()
            if lowered.saved is not None or (partitions_of(text) == 1 and "sdy.mesh" in text):
                program = load(lowered.saved or text)  # which counts the devices of its mesh
                text, notes = subjects.module_text(program), _gaps(program)
            job = Job(child, text, timeout, flags=flags_of_jax() | lowered.flags | given, notes=notes)
            yield _on(platform or _or_the_projects(lowered.platform), job)
        return
    program = subjects.program_of(subject, args, kwargs, platform)
    own, flags = _or_the_projects(program.platform), flags_of_jax() | checked_flags(dict(program.compiler_options))
    if isinstance(subject, Plan):
        own, flags = subject._prediction.options.platform, dict(subject._prediction.options.given)
    text, notes = subjects.module_text(program), (*subjects.unheeded(subject, program, args, kwargs), *_gaps(program))
    with borrow(python) as child:
        yield _on(platform or own, Job(child, text, timeout, flags=flags | given, program=program, notes=notes))


def _gaps(program: Program) -> tuple[str, ...]:
    return tuple(gaps_in(program.caveats))


def _or_the_projects(lowered_for: str) -> str:
    """A program is lowered for the CPU unless somebody says otherwise, so that says little."""
    return (implied_platform() or "cpu") if lowered_for == "cpu" else lowered_for


def _on(platform: str, job: Job) -> Job:
    if back_end(platform) == "tpu":
        return dataclasses.replace(job, notes=(CPU_FOR_TPU, *job.notes))
    return dataclasses.replace(job, platform=PLATFORMS[platform.lower()])


def plan_for(
    subject: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    stage: str | None = None,
    python: Python = None,
    devices: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Plan:
    """The prediction of what `job_for` would have XLA do. A plan that is for that already is returned as it is."""
    flags = checked_flags(compiler_options)
    if isinstance(subject, Script):
        with _lowered_in_a_child(subject, args, kwargs, platform, python, devices, timeout) as (_, lowered):
            platform = platform or _or_the_projects(lowered.platform)
            plan = predict(lowered.saved or lowered.text, platform=platform, compiler_options=lowered.flags | flags)
    elif isinstance(subject, Plan):
        plan, own, prediction = subject, dict(subject._prediction.options.given), subject._prediction
        platform = back_end(platform) or prediction.options.platform
        is_past_the_stage = prediction.is_optimized and stage == "partitioned"
        if platform != prediction.options.platform or own | flags != own or is_past_the_stage:
            plan = predict(prediction.program, platform=platform, compiler_options=own | flags)
    else:
        program = subjects.program_of(subject, args, kwargs, platform)
        plan = predict(program, platform=platform or _or_the_projects(program.platform), compiler_options=flags)
    return plan.optimized() if stage == "final" else plan


@contextlib.contextmanager
def _lowered_in_a_child(
    script: Script,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    platform: str | None,
    python: Python,
    devices: int | None,
    timeout: float,
) -> Iterator[tuple[Child, Lowering]]:
    """Each script gets a process of its own, since it may configure JAX."""
    if args or kwargs:
        raise InputError(f"{script.name} makes its own arguments. Leave them out.")
    if devices is not None:
        check_device_count(devices)
    files.read_bytes(script.path)  # A missing file is reported before a child is started for it.
    platform = platform or ("gpu" if implied_platform() == "gpu" else None)
    with contextlib.closing(Child(python, devices or 0, for_a_script=True)) as child:
        yield child, child.lower(str(script.path.absolute()), script.name, timeout, platform=platform_name(platform))


def back_end(platform: str | None) -> str | None:
    """The compiler, which is "cpu", "gpu" or "tpu", from any of JAX's names for a platform."""
    return PLATFORMS.get(platform_name(platform) or "")


def check_options(stage: str | None, timeout: float = DEFAULT_TIMEOUT) -> None:
    if stage is not None and stage not in STAGES:
        raise InputError(f"There is no stage {stage!r}. Choose from {', '.join(STAGES)}.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
