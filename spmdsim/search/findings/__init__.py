"""Findings: the waste that matters in a plan, each with a fix that was tried. A well-sharded model has none.

searched   edits the annotations around what is dear, and keeps the smallest edit that wins most of it back
checks     know particular kinds of waste. They name what the search found, and have remedies of their own
trials     predict each fix on the finished program
verdicts   lists the checks, and sees that one mistake is reported once
needs      says why the mesh needs whatever else is large
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from spmdsim._util.gc_pause import gc_paused
from spmdsim._util.settings import settings
from spmdsim.analysis import names
from spmdsim.analysis.collectives import collectives
from spmdsim.compiler.driver import unoptimized
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.cost import targets
from spmdsim.cost.estimate import Cost, compiled_for, mesh_axes
from spmdsim.cost.targets import TargetLike
from spmdsim.cost.topology import Placement, place
from spmdsim.errors import InputError
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.finding import Finding, Findings, check_patterns
from spmdsim.records.source import Source
from spmdsim.records.units import format_bytes, format_flops, format_seconds
from spmdsim.search.findings.context import CheckContext, Occurrence
from spmdsim.search.findings.needs import needs
from spmdsim.search.findings.trials import Trials
from spmdsim.search.findings.verdicts import Verdict, verdicts

_ALLOWED = re.compile(r"#\s*spmdsim:\s*allow\s+([\w\-, ]+)")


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
    allowed = [*project.allow, *_listed(allow)]
    check_patterns(allowed)
    if "any" in allowed:
        return Findings()
    if prediction.later_lineage.splits:  # The checks know loops as they were written, not pipelined or unrolled.
        prediction = unoptimized(prediction)
    platform, placement = machine(prediction, target or project.target)
    return _found(prediction, names.helpers(prediction, skip), platform, placement).allow(*allowed)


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
        judged = compiled_for(prediction, placement.target) if platform == placement.target.platform else prediction
        ctx, trials = CheckContext(judged, skip, placement.target), Trials(judged, placement)
        upheld = verdicts(ctx, trials)
        found = [v for v in upheld if not all(map(_allowed_in_code, v.suspect.group))]
        planned = collectives(prediction.partitioned.module).by(_alike) if found and judged is not prediction else {}
        listed = Findings(_finding(verdict, skip, planned) for verdict in found)
        return listed.with_needs(needs(ctx, trials.cost, upheld), placement.target.label)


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
        _cures=verdict.cures,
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
