"""What XLA really did with a program, as the same records that a prediction has.

seen = spmdsim.observe(f, x)                        compiles in a child process, as far as partitioning
seen = spmdsim.observe(f, x, platform="gpu")        the same with XLA's GPU compiler, which needs no card
seen = spmdsim.observe("model.py:step", python=…)   lowers and compiles in another environment
seen = spmdsim.observe(compiled)                    reads what is there already; so do HLO text and dump folders
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from spmdsim._util import files
from spmdsim.analysis.diff import Decisions
from spmdsim.analysis.usage import Usage
from spmdsim.errors import Error, InputError, RunError
from spmdsim.plan import Plan
from spmdsim.records.collective import Collectives
from spmdsim.records.gaps import gaps_in, is_cut_short
from spmdsim.report import diffs, saving, snapshots, stored
from spmdsim.sharding.mesh import Mesh
from spmdsim.xla import buffers, dumps, hlo, subjects
from spmdsim.xla.child import DEFAULT_TIMEOUT, Outcome, Python
from spmdsim.xla.jobs import Job, back_end, check_options, job_for
from spmdsim.xla.profile.measured import Profile
from spmdsim.xla.profile.programs import program_in

LAST_RESORT = "XLA replicated a whole array as a last resort"


@dataclass(frozen=True, eq=False, repr=False)
class Observation:
    """True unless XLA failed: then `status` is "refused", "aborted" or "timeout", and `failure` says how.

    `hlo` is the text that was read. `seconds` is how long XLA took to get that far, if it was compiled here.
    """

    _record: Decisions
    status: str = "ok"
    failure: str = ""
    hlo: str = ""
    seconds: float | None = None

    @property
    def collectives(self) -> Collectives:
        """In program order. If XLA failed this raises, so that a failure never passes for no communication."""
        return self._decisions.collectives

    @property
    def peak_memory(self) -> int | None:
        """The bytes of all buffers that XLA assigns on one device. None unless it was seen to get that far."""
        peak = self._decisions.usage.peak
        return None if peak is None else int(peak.total)

    def _with(self, **changes: Any) -> Observation:
        return replace(self, _record=replace(self._record, **changes))

    @property
    def stage(self) -> str:
        return self._record.stage

    @property
    def platform(self) -> str:
        """The back end: "cpu", "gpu" or "tpu". Empty for HLO that does not say."""
        return self._record.platform

    @property
    def module(self) -> str:
        """The one that was chosen from a dump folder, such as "module_0007.jit_step". Otherwise empty."""
        return self._record.module

    @property
    def jax_version(self) -> str:
        """Of the XLA that was observed. Empty for a dump, which does not say."""
        return self._record.jax

    @property
    def caveats(self) -> Sequence[str]:
        """Doubts about the reading, and XLA's own warnings that it replicated an array as a last resort."""
        return list(self._record.notes)

    @property
    def _decisions(self) -> Decisions:
        if self.failure:
            raise RunError(f"There are no collectives to list, because {self.failure}")
        return self._record

    def to_json(self) -> dict[str, Any]:
        data = stored.decisions_to_json(self._record) | {"status": self.status, "failure": self.failure or None}
        data |= {"module": self.module or None, "peak_memory": None if self.failure else self.peak_memory}
        return data | {"collectives": None, "bytes_sent": None} if self.failure else data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.json` record with source lines, or a `.spmd` snapshot. `diff` reads both."""
        path = files.as_path(path)
        if (suffix := path.suffix.lower()) not in (".json", snapshots.SUFFIX):
            raise InputError(f"Cannot save an observation as {path}. Name a .json or a {snapshots.SUFFIX} file.")
        if suffix != ".json" and (gaps := gaps_in(self.caveats)):
            raise InputError(f"A snapshot has no place for caveats. Save a .json record instead. {gaps[0]}")
        saving.save({path: stored.dumps(self.to_json()) if suffix == ".json" else snapshots.to_text(self._decisions)})

    def __bool__(self) -> bool:
        return not self.failure

    def __repr__(self) -> str:
        return self.failure or diffs.observation(self._record)


def observe(
    program: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    stage: str | None = None,
    mesh: Any = None,
    python: Python = None,
    module: str | None = None,
    devices: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Observation:
    """The collectives that XLA inserts.

    `program` is anything that `predict` takes, a plan, or `"file.py:name"`. XLA compiles it for the `platform`, "cpu"
    or "gpu", with the flags in `compiler_options`. It does so in a child process, which gets `timeout` seconds and may
    be another environment's `python`. A file is lowered there too, with that many host `devices`. `stage` is
    "partitioned", the default, or "final".

    `program` may instead be a Compiled, HLO text, a file of it, or a dump folder or profile, where `module` picks one.
    `mesh` names the groups where the HLO does not: a JAX mesh or a dict of sizes.
    """
    where: dict[str, Any] = {"python": python, "module": module, "devices": devices, "timeout": timeout}
    compiler: dict[str, Any] = {"platform": platform, "compiler_options": compiler_options, "stage": stage}
    return observed(program, args, kwargs, mesh=mesh, **compiler, **where)


def observed(
    program: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    memory: bool | None = None,
    platform: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    stage: str | None = None,
    mesh: Any = None,
    python: Python = None,
    module: str | None = None,
    devices: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Observation:
    """`observe`, which goes on to XLA's `memory` for the final stage alone unless this says otherwise."""
    check_options(stage, timeout)
    subject, given = subjects.identify(program), subjects.as_mesh(mesh)
    subjects.warn_of_unused(subject, module=module, devices=devices)
    if is_compiled(subject):
        if args or kwargs or python or compiler_options:
            raise InputError(
                "This is compiled already, so arguments, python= and compiler_options= have no use. Leave them out."
            )
        found = _on_platform(_read(subject, stage, given, module), back_end(platform))
        if stage and is_cut_short(found.caveats):
            raise InputError(
                f"{found.module or 'The HLO'} is cut short, so it is not XLA's {stage} program. "
                "Give the whole dump, or ask for no stage to see what there is of it."
            )
        if stage not in (None, found.stage):
            raise InputError(f"This is XLA's {found.stage} program. For the {stage} one, observe the Lowered.")
        return found
    where: dict[str, Any] = {"python": python, "devices": devices, "timeout": timeout}
    with job_for(subject, args, kwargs, platform=platform, compiler_options=compiler_options, **where) as job:
        stage = stage or own_stage(subject)
        return from_outcome(
            job.compile(stage, memory=stage == "final" if memory is None else memory), stage, job, given
        )


def own_stage(subject: Any) -> str:
    """The stage that is meant when none is named. Only the GPU's compiler does what `plan.optimized()` does."""
    for_gpu = isinstance(subject, Plan) and subject._prediction.options.platform == "gpu"
    return "final" if for_gpu and subject._prediction.is_optimized else "partitioned"


def is_compiled(subject: object) -> bool:
    """Whether something that `subjects.identify` gave is a compiler's output, or a record of one, and not a program."""
    written = subjects.Hlo | subjects.Folder | subjects.Profiled | Profile
    return isinstance(subject, Observation | Decisions | jax.stages.Compiled | written)


def from_outcome(outcome: Outcome, stage: str, job: Job, mesh: Mesh | None = None) -> Observation:
    """The HLO is read if XLA got that far, whatever became of it later."""
    mesh = mesh or job.mesh
    compiler: dict[str, Any] = {"jax": job.child.jax_version, "platform": job.platform}
    if not outcome.hlo:
        nothing = Decisions(Collectives(), mesh, "xla", stage)
        return Observation(replace(nothing, **compiler), outcome.status, outcome.failure)
    record = _from_text(subjects.Hlo(outcome.hlo), stage, mesh)._record
    record = replace(
        record,
        **compiler,
        notes=(*job.notes, *record.notes, *_last_resorts(outcome.log)),
        usage=Usage(peak=outcome.peak),
    )
    return Observation(record, hlo=outcome.hlo, seconds=outcome.seconds)


def _on_platform(seen: Observation, platform: str | None) -> Observation:
    """HLO that does not say which back end made it is taken to be from the one that is named."""
    if platform and seen.platform not in ("", platform):
        raise InputError(f"This was compiled for {seen.platform}. For {platform}, observe the function or the Lowered.")
    return seen._with(platform=platform) if platform else seen


def _last_resorts(log: str) -> list[str]:
    notes = []
    for line in log.splitlines():
        if "Involuntary full rematerialization" in line:
            shape, path = re.search(r"= (\w+\[[\d,]*\])", line), re.search(r'op_name="([^"]*)"', line)
            notes.append(LAST_RESORT + (f": {shape[1]}" if shape else "") + (f" of {path[1]}" if path else "") + ".")
    return list(dict.fromkeys(notes))


def _read(subject: Any, stage: str | None, mesh: Mesh | None, module: str | None) -> Observation:
    if isinstance(subject, Observation):
        return replace(subject, _record=subject._record.on(mesh)) if mesh else subject
    if isinstance(subject, Decisions):
        if subject.of != "xla":
            raise InputError("This is a saved prediction, not something that XLA did. `diff` reads both kinds.")
        return _read(Observation(subject), stage, mesh, module)
    if isinstance(subject, subjects.Hlo):
        return _from_text(subject, None, mesh)
    if isinstance(subject, subjects.Folder):
        dump = dumps.find(subject.path, stage, module)
        text = files.decode(files.read_bytes(dump.path))
        found = _from_text(subjects.Hlo(text, str(dump.path)), dump.stage, mesh, dump.original)
        peak = buffers.peak_beside(dump.final, dump.platform) if dump.final and dump.platform else None
        return _on_platform(found._with(module=dump.module, usage=Usage(peak=peak)), dump.platform)
    if isinstance(subject, subjects.Profiled | Profile):
        program = subject._program if isinstance(subject, Profile) else program_in(subject.path, module)
        found = _from_text(subjects.Hlo(program.hlo, str(program.path)), "final", mesh)
        return _on_platform(found._with(module=program.name), program.platform)
    if not (compiled := subject.as_text()):
        raise InputError("This back end does not give out its HLO. Dump it with --xla_dump_to, and observe the folder.")
    found = _from_text(subjects.Hlo(compiled), "final", mesh or subjects.mesh_of_compiled(subject))
    platform = subjects.platform_of_compiled(subject)
    usage = Usage(peak=buffers.peak_of_compiled(subject, platform or "cpu"))
    return _on_platform(found._with(jax=jax.__version__, usage=usage), platform)


def _from_text(given: subjects.Hlo, stage: str | None, mesh: Mesh | None, original: str = "") -> Observation:
    try:
        module = hlo.parse(given.text)
        mesh = mesh or subjects.mesh_named_in(original + given.text, module.partitions)
        collectives, caveats = hlo.read_collectives(module, mesh)
    except Error as error:
        raise type(error)(f"{given.name}: {error}" if given.name else str(error)) from None
    is_excerpt = not module.entry and not module.is_cut
    stage = stage or ("final" if "is_scheduled=true" in module.header or is_excerpt else "partitioned")
    devices = (module.partitions or int(bool(module.header) and not collectives)) * (
        module.setting("replica_count") or 1
    )
    record = Decisions(collectives, mesh, "xla", stage, "", tuple(map(str, caveats)), lambda: hlo.outline_of(module))
    return Observation(replace(record, devices=devices), hlo=given.text)
