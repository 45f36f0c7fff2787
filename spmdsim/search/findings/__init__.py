"""Findings: the waste that matters in a plan, each with a fix that was tried. A well-sharded model has none.

    checks     ask of the large collectives and arrays why they are there, and yield occurrences with possible fixes
    trials     weigh each on the finished program, and try its fixes: `edits` makes one to the module

Occurrences that differ only in their layer are one suspect. One that goes away with the fix for another was only a
symptom, so one mistake is reported once.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from spmdsim._util.gc_pause import gc_paused
from spmdsim._util.settings import settings
from spmdsim.analysis import names
from spmdsim.analysis.collectives import collectives
from spmdsim.compiler.driver import on_platform, unoptimized
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.cost import targets
from spmdsim.cost.estimate import Cost, mesh_axes
from spmdsim.cost.targets import Target, TargetLike
from spmdsim.cost.topology import Placement, place
from spmdsim.errors import InputError
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.finding import Finding, Findings, check_patterns
from spmdsim.records.source import Source
from spmdsim.records.units import format_bytes, format_flops, format_seconds
from spmdsim.search.findings import constraints, idioms, kernels, layout, loops, movement, results
from spmdsim.search.findings.context import CheckContext, Occurrence
from spmdsim.search.findings.overlap import exposed_collectives
from spmdsim.search.findings.trials import Outcome, Trials

Check = Callable[[CheckContext], Iterator[Occurrence]]

_FOR_ONE_REASON: tuple[Check, ...] = (
    idioms.callbacks,
    idioms.random_bits,
    idioms.gathered_vmaps,
    idioms.indexed_writes,
    loops.sums_in_loops,
    movement.last_resorts,
    loops.loop_invariants,
    movement.round_trips,
    movement.gathers_sliced_again,
)
"""A collective belongs to the first of these that claims it."""
_FOR_ANY_REASON: tuple[Check, ...] = (
    constraints.dropped_axes,
    constraints.moved_weights,
    constraints.late_casts,
    results.replicated_outputs,
    loops.kept_gathers,
    layout.replicated_computations,
    layout.replicated_values,
    layout.padding,
)
_OF_ONE_DEVICE_TOO: tuple[Check, ...] = (kernels.wide_matmuls, kernels.misaligned_matmuls, kernels.copied_caches)
_ALLOWED = re.compile(r"#\s*spmdsim:\s*allow\s+([\w\-, ]+)")


class Suspect(NamedTuple):
    check: Check | None
    group: list[Occurrence]


class Verdict(NamedTuple):
    suspect: Suspect
    outcome: Outcome


def findings(
    prediction: Prediction,
    *,
    allow: str | Iterable[str] = (),
    skip: str | Iterable[object] = (),
    target: TargetLike | Cost | None = None,
) -> Findings:
    """Worst first, without those that `allow`, the project or a `# spmdsim: allow NAME` comment permits.

    They are for what the compiler of the `target`, or else of the project's target, makes of the program. If there is
    neither they are for the plan's own compiler, priced on a usual chip of its platform.
    """
    project = settings()
    try:
        check_patterns(project.allow)
    except InputError as error:
        raise InputError(f"[tool.spmdsim] in {project.file}: {error}") from None
    if prediction.later_lineage.splits:  # The checks know loops as they were written, not pipelined or unrolled.
        prediction = unoptimized(prediction)
    platform, placement = machine(prediction, target or project.target)
    found = _found(prediction, names.helpers(prediction, skip), platform, placement)
    return found.allow(*project.allow, *_listed(allow))


def machine(prediction: Prediction, target: TargetLike | Cost | None = None) -> tuple[str, Placement]:
    """Whose compiler is asked, and where its program runs."""
    if isinstance(target, Cost):
        return target.target.platform, target.placement
    own = prediction.options.platform
    chip = targets.load(target or ("h100" if own == "gpu" else targets.DEFAULT))
    return chip.platform if target else own, place(mesh_axes(prediction), chip)


@remembered
def _found(prediction: Prediction, skip: frozenset[str], platform: str, placement: Placement) -> Findings:
    with gc_paused():
        judged = on_platform(prediction, platform)
        found = [v for v in verdicts(judged, skip, placement) if not all(map(_allowed_in_code, v.suspect.group))]
        planned = collectives(prediction.partitioned.module).by(_alike) if found and judged is not prediction else {}
        return Findings(_finding(verdict, skip, planned) for verdict in found)


def verdicts(prediction: Prediction, skip: frozenset[str], placement: Placement) -> list[Verdict]:
    """The suspects that have a fix worth making, worst first."""
    trials = Trials(prediction, placement)
    suspects = _suspects(CheckContext(prediction, skip, placement.target))
    stakes = [(suspect, trials.stake(suspect.group)) for suspect in suspects]
    large = [(suspect, trials.worth(stake)) for suspect, stake in stakes if trials.matters(stake)]
    cures, upheld = _Cures(skip, placement.target), list[Verdict]()
    for suspect, _ in sorted(large, key=lambda pair: -round(pair[1], 6)):
        if not any(cures.by(verdict, suspect) for verdict in upheld) and (outcome := trials.best(suspect.group)):
            upheld.append(Verdict(suspect, outcome))
    causes: list[Verdict] = []
    for verdict in sorted(upheld, key=lambda verdict: -verdict.outcome.worth):
        if not any(cures.by(better, verdict.suspect) or cures.by(verdict, better.suspect) for better in causes):
            causes.append(verdict)
    hidden = exposed_collectives(prediction, trials.cost, (verdict.outcome for verdict in causes))
    return causes + [Verdict(Suspect(None, [found]), outcome) for found, outcome in hidden]


def _suspects(ctx: CheckContext) -> list[Suspect]:
    alike: dict[object, Suspect] = {}
    of_shardings = (*_FOR_ONE_REASON, *_FOR_ANY_REASON) if ctx.prediction.annotated.module.partitions > 1 else ()
    for check in (*of_shardings, *_OF_ONE_DEVICE_TOO):
        for found in check(ctx):
            if check in _FOR_ONE_REASON:
                ctx.claimed.update(c._op for c in found.collectives)
            where = names.place_key(found.source.skipping(ctx.skip))
            key = found.cause or (found.name, where, found.message, names.fold_numbers(found.subject))
            alike.setdefault(key, Suspect(check, [])).group.append(found)
    return list(alike.values())


class _Cures:
    """Asks a suspect's check again, of the program with another suspect's fix."""

    def __init__(self, skip: frozenset[str], chip: Target) -> None:
        self._skip, self._chip = skip, chip
        self._contexts: dict[Prediction, CheckContext] = {}
        self._left: dict[tuple[Prediction, Check], set[object]] = {}

    def by(self, verdict: Verdict, suspect: Suspect) -> bool:
        after = verdict.outcome.after
        if after is None or suspect.check is None:
            return _moved(suspect) > set() and _moved(suspect) <= _moved(verdict.suspect)
        if after not in self._contexts:
            self._contexts[after] = CheckContext(after, self._skip, self._chip)
        if (after, suspect.check) not in self._left:
            self._left[after, suspect.check] = set(map(self._key, suspect.check(self._contexts[after])))
        return self._left[after, suspect.check].isdisjoint(map(self._key, suspect.group))

    def _key(self, found: Occurrence) -> object:
        return found.source.skipping(self._skip).shown_frames or found.subject


def _moved(suspect: Suspect) -> set[object]:
    return {c._op for found in suspect.group for c in found.collectives}


def _alike(c: Collective) -> object:
    return c, c.source


def _counterparts(listed: Iterable[Collective], planned: Mapping[object, Collectives]) -> Collectives:
    """The plan's own collectives for those that another back end has, as far as the two agree."""
    unused = {key: iter(alike) for key, alike in planned.items()}
    return Collectives(next(unused.get(_alike(c), iter(())), c) for c in listed)


def _listed(patterns: str | Iterable[str]) -> list[str]:
    return list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]


def _allowed_in_code(found: Occurrence) -> bool:
    """The comment may be on any line of the call stack, so that a shared helper need not allow it for all callers."""
    comments = (_ALLOWED.search(names.code_at(Source((frame,)))) for frame in found.source.stack)
    return any(found.name in re.split(r"[, ]+", comment[1]) for comment in comments if comment)


def _finding(verdict: Verdict, skip: frozenset[str], planned: Mapping[object, Collectives]) -> Finding:
    group, outcome = verdict.suspect.group, verdict.outcome
    first, sources = group[0], [found.source.skipping(skip) for found in group]
    moved = _counterparts((c for found in group for c in found.collectives), planned)
    subject, held = names.folded(found.subject for found in group), sum(found.held for found in group)
    inner = (takewhile(seen.frame.__ne__, found.source.stack) for found, seen in zip(group, sources))
    return Finding(
        name=first.name,
        source=sources[0],
        message=first.message.replace("<subject>", subject),
        cost=_cost(group, moved) + (f", in {len(group)} places" if len(group) > 1 else ""),
        fix=outcome.fix.text.replace("<subject>", subject),
        bytes=held or moved.total_bytes,
        collectives=moved,
        specs=outcome.fix.specs,
        argument=outcome.fix.argument,
        places=len(group),
        tried=outcome.after is not None,
        seconds_saved=outcome.saving.step_seconds,
        memory_saved=outcome.saving.memory,
        saving=outcome.words,
        _where=names.place(sources) if first.source.stack else "",
        _inner_lines=tuple({f"{os.path.basename(f.file)}:{f.line}" for frames in inner for f in frames}),
    )


def _cost(group: Sequence[Occurrence], moved: Collectives) -> str:
    held, flops = sum(found.held for found in group), sum(found.flops for found in group)
    if seconds := sum(found.seconds for found in group):
        return f"{format_seconds(seconds)} on each device"
    if flops:
        return f"{format_flops(flops)} on each device that could be shared out"
    if held:
        return f"{format_bytes(held)} of each device's memory"
    sent = f"{format_bytes(moved.total_bytes)} sent by each device"
    return f"at least {sent}" if any(c.count is None for c in moved) else sent
