"""`compare`: a prediction against the real XLA, in its collectives and in its numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax

from spmdsim.analysis.diff import Changes, Decisions, changes
from spmdsim.errors import Error, InputError
from spmdsim.plan import Plan
from spmdsim.records.collective import Collectives
from spmdsim.records.gaps import is_cut_short
from spmdsim.records.units import counted
from spmdsim.report import diffs, stored
from spmdsim.verify.compare import Judge
from spmdsim.verify.partition_functions import IN_F32, wrong_partition_function
from spmdsim.verify.verdict import AGREES, DIFFERS, INCONCLUSIVE, Status
from spmdsim.xla import subjects
from spmdsim.xla.child import DEFAULT_TIMEOUT, Python
from spmdsim.xla.inputs import judge_for, obstacle
from spmdsim.xla.jobs import Job, check_options, job_for, plan_for
from spmdsim.xla.observation import Observation, from_outcome, is_compiled, observe, own_stage
from spmdsim.xla.vote import AS_WRITTEN, ONLY_COLLECTIVES, SHARDED, Disagreement, Results, Vote, our_results, vote

FORMAT_VERSION = 1

_BLAMED = {
    "xla": "XLA computes wrong numbers once this program is sharded.",
    "spmdsim": "spmdsim computes wrong numbers for this program. Please report it.",
    "undecided": "The numbers differ, and there is no majority to say whose are wrong.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """True only if its `status` is "agrees". `failure` says how XLA failed, if it did."""

    plan: Plan
    observation: Observation
    _vote: Vote
    failure: str = ""

    @property
    def status(self) -> Status:
        """One of "agrees", "differs", and "inconclusive" if XLA failed or a fault could not have shown."""
        if self.numbers_agree is False or (self._saw_it_all and self._changes):
            return DIFFERS
        return INCONCLUSIVE if self.failure or self._vote.why or not self._saw_it_all else AGREES

    @property
    def collectives_agree(self) -> bool:
        """In kind, element type, size, devices and how often they run. False if XLA failed before that stage."""
        return self._saw_it_all and not self._changes

    @property
    def _saw_it_all(self) -> bool:
        return bool(self.observation) and not is_cut_short([*self.observation.caveats, *self.plan.caveats])

    @property
    def numbers_agree(self) -> bool | None:
        """None if they were not compared, or if that decided nothing; then `notes` say why."""
        return self._vote.agree

    @property
    def blame(self) -> str | None:
        """Whose numbers are wrong: "xla", "spmdsim" or "undecided". None if nobody's are."""
        return self._vote.blame

    @property
    def notes(self) -> Sequence[str]:
        return [*filter(None, [self._vote.why]), *self._vote.notes]

    @property
    def missed(self) -> Collectives:
        """What XLA has and the prediction lacks."""
        return Collectives([*self._changes.added, *(pair.after for pair in self._changes.resized)])

    @property
    def extra(self) -> Collectives:
        """What the prediction has and XLA lacks."""
        return Collectives([*self._changes.removed, *(pair.before for pair in self._changes.resized)])

    @cached_property
    def _changes(self) -> Changes:
        return changes(Decisions.predicted(self.plan._prediction), self.observation._decisions)

    def to_json(self) -> dict[str, Any]:
        found = self._vote.disagreement
        return {
            "format": "spmdsim.comparison",
            "version": FORMAT_VERSION,
            "jax": self.observation.jax_version,
            "platform": self.observation.platform or None,
            "stage": self.observation.stage,
            "status": self.status,
            "failure": self.failure or None,
            "collectives_agree": self.collectives_agree,
            "numbers_agree": self.numbers_agree,
            "blame": self.blame,
            "missed": [stored.collective_to_json(c) for c in self.missed] if self.observation else None,
            "extra": [stored.collective_to_json(c) for c in self.extra] if self.observation else None,
            "disagreement": found and found._asdict(),
            "notes": self.notes,
        }

    def __bool__(self) -> bool:
        return self.status == AGREES

    def __repr__(self) -> str:
        lines = [self.failure] if self.failure else []
        if self.collectives_agree:
            seen = counted(len(self.observation.collectives), "collective")
            how = "as predicted" if self.observation.stage == "partitioned" else "and moves what was predicted"
            lines.append(f"The collectives agree: {diffs.title(self.observation._record)} has {seen}, {how}.")
        elif self.observation and not self._saw_it_all:
            lines.append("Inconclusive: the HLO is cut short. Give the whole of it.")
        elif self.observation:
            lines += ["The collectives differ.", "--- predicted", f"+++ {diffs.title(self.observation._record)}"]
            lines.append(diffs.changed(self._changes))
        if self.blame:
            lines += [_BLAMED[self.blame], f"  {self._vote.disagreement}"]
        elif self._vote.why:
            lines.append(f"The numbers are inconclusive. {self._vote.why}")
        else:
            lines.append("The numbers agree." if self.numbers_agree else "The numbers were not compared.")
        return "\n".join([*lines, *(f"Note: {note}" for note in self._vote.notes)])


def compare(
    program: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    stage: str | None = None,
    numbers: bool = True,
    seed: int = 0,
    dump: Any = None,
    module: str | None = None,
    python: Python = None,
    devices: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Comparison:
    """Checks the prediction for `program`, which is anything that `predict` takes, a plan, or `"file.py:name"`.

    XLA compiles it as for `observe`, and the "final" `stage` is set against `plan.optimized()`. Unless `numbers` is
    False or the platform is "gpu", both sides also run it, and must get what the unpartitioned program does. Inputs
    from `seed` take the place of any `args` that are ShapeDtypeStructs or left out.

    `dump` stands in for XLA: a Compiled, HLO text, or a file or folder from any back end, in which `module` picks one
    by name.
    """
    check_options(stage, timeout)
    if type(seed) is not int or seed < 0:
        raise InputError(f"The seed must be a whole number from 0 up, not {seed!r}.")
    subject = subjects.identify(program, as_program=True)
    if is_compiled(subject):
        raise InputError("This is XLA's side of a comparison. Give the program itself, and this with dump= or --dump.")
    where: dict[str, Any] = {"python": python, "devices": devices, "timeout": timeout}
    subjects.warn_of_unused(subject, devices=devices, module=module if dump is None else None)
    if dump is not None:
        return _with_dump(subject, args, kwargs, platform, compiler_options, stage, dump, module, where)
    with job_for(subject, args, kwargs, platform=platform, compiler_options=compiler_options, **where) as job:
        given = subject if isinstance(subject, Plan) else job.program or job.text
        plan = plan_for(given, platform=job.platform, compiler_options=job.flags, stage=stage)
        stage, program = stage or own_stage(plan), plan._prediction.program
        if not numbers:
            return against_xla(plan, job, stage)
        if job.platform == "gpu":
            found = against_xla(plan, job, stage)
            return replace(found, _vote=Vote(None, notes=(*found.notes, "Without a card, XLA for GPU runs nothing.")))
        if why := obstacle(program):
            found = against_xla(plan, job, stage)
            return replace(found, _vote=replace(found._vote, why=f"{why} {ONLY_COLLECTIVES}"))
        return against_xla(plan, job, stage, judge_for(program, args, kwargs, seed, timeout))


def _with_dump(
    subject: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    platform: str | None,
    compiler_options: Mapping[str, Any] | None,
    stage: str | None,
    dump: Any,
    module: str | None,
    where: Mapping[str, Any],
) -> Comparison:
    found = subjects.identify(dump)
    if not is_compiled(found):
        raise InputError("The dump is not XLA's output. Give a Compiled, its text, or a folder from --xla_dump_to.")
    plan = plan_for(subject, args, kwargs, platform=platform, compiler_options=compiler_options, **where)
    seen = observe(found, platform=platform, stage=stage, mesh=plan._prediction.mesh, module=module)
    if seen.platform not in ("", plan._prediction.options.platform):  # a function is lowered again, for that platform
        plan = plan_for(subject, args, kwargs, platform=seen.platform, compiler_options=compiler_options, **where)
    plan = plan_for(plan, stage=seen.stage)
    notes = ("A dump cannot be run.", *subjects.unheeded(subject, plan._prediction.program, args, kwargs))
    return Comparison(plan, seen, Vote(None, notes=(*notes, *_doubts(plan, seen))), seen.failure)


def _doubts(plan: Plan, seen: Observation) -> Iterator[str]:
    yield from seen.caveats
    if seen.jax_version not in ("", jax.__version__):
        yield f"The prediction is for jax {jax.__version__}, and this XLA is that of jax {seen.jax_version}."
    if seen.stage == "final" and plan._prediction.options.platform != "gpu":
        yield (
            "This is a final program, so it is set against the optimized plan, whose passes are the GPU's. Other back "
            "ends differ; to see the partitioner alone, dump with --xla_dump_hlo_pass_re=spmd-partitioning."
        )


def against_xla(
    plan: Plan, job: Job, stage: str = "partitioned", judge: Judge | None = None, *, fuzzing: bool = False
) -> Comparison:
    """Runs on the inputs of the `judge`. With none, nothing is run. The programs of `fuzzing` are compiled in haste."""
    prediction, notes, ours = plan._prediction, [], None
    inputs = judge.reference.inputs[0] if judge else None
    if inputs is not None:
        try:
            ours = our_results(prediction, inputs, job.timeout)
        except Error as error:
            notes.append(f"spmdsim abstains: {error}")
    how: dict[str, Any] = {"inputs": inputs, "callbacks": prediction.program.callbacks, "quick": fuzzing}
    outcome = job.compile(stage, **how)
    seen, verdict = from_outcome(outcome, stage, job, prediction.mesh), Vote(None)
    notes += _doubts(plan, seen)
    if judge and outcome.outputs is not None:

        def unsharded() -> Results | None:
            return job.compile(stage, **how, unsharded=True).outputs

        verdict = vote(judge, outcome.outputs, ours, unsharded)
        if verdict.agree and (wrong := wrong_partition_function(prediction, judge.reference, None)):
            values = {SHARDED: str(wrong.got), AS_WRITTEN: str(wrong.expected)}
            found = Disagreement(0, wrong.type, wrong.count, wrong.index, values)
            verdict = Vote(
                False, "undecided", found, (f"That is of the custom_partitioning at {wrong.source}. {IN_F32}",)
            )
    return Comparison(plan, seen, replace(verdict, notes=(*notes, *verdict.notes)), outcome.failure)
