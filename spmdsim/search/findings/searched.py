"""Findings by search: the edits that `mending.py` proposes are predicted, and the best for each mistake is told.

Such a finding first has the general name `costly-sharding`. If its fix also cures what one of the checks has found,
it takes that check's name and reason.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from spmdsim.cost.estimate import Cost
from spmdsim.records.collective import Collective
from spmdsim.records.units import format_seconds
from spmdsim.records.wording import action
from spmdsim.search.annotations import CONSTRAINT, RESULTS, SITE
from spmdsim.search.findings.context import COSTLY_SHARDING, CheckContext, Fix, Occurrence, only
from spmdsim.search.findings.fixes import listing
from spmdsim.search.findings.instructions import instruction, subject_of
from spmdsim.search.findings.trials import Outcome, Trials, is_an_example, or_else
from spmdsim.search.mending import Mender, Proposal
from spmdsim.sharding.spec import format_spec

_MOST_TRIALS = 4
_CLOSE = 0.75  # Of a sketched gain. Another that is this near may really be larger.
_MOST_OF_IT = 0.9  # Of a gain. A smaller edit that wins this much is the better fix.
_LEAST_MEMORY = 1 << 20
_NOTICED = 0.02  # Of the step.


class _Passed(NamedTuple):
    worth: float
    proposal: Proposal
    outcome: Outcome


def searched(ctx: CheckContext, trials: Trials, copying: float) -> Iterator[tuple[Occurrence, Outcome]]:
    """`copying` is the time that goes to copies of caches."""
    cost = trials.cost
    if is_an_example(cost) or ctx.mesh.size == 1 or ctx.prediction.annotated.module.per_device:
        return
    mender, end = Mender(ctx.annotations, cost, copying), trials.count + _MOST_TRIALS
    left = mender.proposals()
    while left and (best := _best(ctx, mender, left, trials, end)):
        outcome = _by_removing(ctx, best, trials) or _with_a_reordering(ctx, mender, best, left, trials)
        outcome = _with_the_types(ctx, outcome) if ctx.is_explicit else outcome
        yield _occurrence(ctx, best.proposal, cost, outcome), outcome
        apart = (each for each in left if best.proposal.changes.keys().isdisjoint(each.changes))
        left = [each for each in apart if mender.gain_after(best.proposal, each).size >= 1]


def _best(ctx: CheckContext, mender: Mender, left: Sequence[Proposal], trials: Trials, end: int) -> _Passed | None:
    """Tries the best of the proposals, and those that may really be better or are smaller."""
    first, *others = _distinct(left)
    passed = list(filter(None, [_tried(ctx, first, trials, end)]))
    if not passed and others:  # The sketch has erred, so the habits of the program count more.
        second = max(others, key=lambda each: (each.gain.size >= 1, each.trust))
        is_likelier = second.gain.size >= 1 and second.trust > first.trust
        if is_likelier or (second.trust == first.trust and trials.is_worth_a_guess(second.gain)):
            passed += filter(None, [_tried(ctx, second, trials, end)])
    for proposal in others if passed else ():
        leader = max(passed, key=lambda each: each.worth)
        standard = min(max(leader.worth, mender.rank(leader.proposal)), mender.rank(first))
        if mender.rank(proposal) < _CLOSE * standard:
            break
        is_a_part = proposal.changes.items() < leader.proposal.changes.items()
        if not is_a_part or leader.worth < _CLOSE * mender.rank(leader.proposal):  # The whole has disappointed.
            passed += filter(None, [_tried(ctx, proposal, trials, end)])
    enough = _MOST_OF_IT * max((each.worth for each in passed), default=0)
    return min(passed, key=lambda each: (each.worth < enough, len(each.outcome.fix.specs), -each.worth), default=None)


def _distinct(proposals: Iterable[Proposal]) -> Iterable[Proposal]:
    """Those that change the same annotations for the same gain are mirror images, and one stands for all."""
    first: dict[Hashable, Proposal] = {}
    for each in proposals:
        first.setdefault((frozenset(each.changes), round(each.gain.time, 3), round(each.gain.memory, 3)), each)
    return first.values()


def _tried(ctx: CheckContext, proposal: Proposal, trials: Trials, end: float = math.inf) -> _Passed | None:
    """Once the count of trials is at its `end`, only what has been predicted already can pass."""
    if trials.count >= end and not trials.knows(ctx.annotations.edit(proposal.changes)):
        return None
    if outcome := trials.tried(instruction(ctx, proposal.changes)):
        gain = trials.gain(outcome.saving)
        gain = gain._replace(memory=0) if 0 < outcome.saving.memory < _LEAST_MEMORY else gain
        if gain.size >= 1 and gain.is_bearable(trials.cost):
            return _Passed(gain.worth(trials.cost), proposal, outcome)
        trials.failures += 1
    return None


def _by_removing(ctx: CheckContext, best: _Passed, trials: Trials) -> Outcome | None:
    """A constraint that is to change may do more harm than good with any spec, as in a helper that all layers call."""
    index, *others = best.proposal.changes
    if others or ctx.annotations[index].kind != CONSTRAINT or ctx.is_explicit:
        return None
    removed = trials.tried(Fix(f"Remove {subject_of(ctx, [index])}.", edit=ctx.annotations.edit({index: None})))
    return removed if removed and removed.worth > best.outcome.worth + _NOTICED else None


def _with_a_reordering(
    ctx: CheckContext, mender: Mender, best: _Passed, left: Sequence[Proposal], trials: Trials
) -> Outcome:
    """That is the smallest edit of all, so it is told even if it saves less."""
    outcome, reorderings = best.outcome, [each for each in left if all(map(mender.only_reorders, each.moves))]
    if not reorderings or best.proposal in reorderings or not (other := _tried(ctx, reorderings[0], trials)):
        return outcome
    saved = format_seconds(other.outcome.saving.step_seconds)
    return or_else(outcome, f"Or only reorder the axes, which saves {saved}", other.outcome.fix)


def _with_the_types(ctx: CheckContext, outcome: Outcome) -> Outcome:
    """A module does not say which Explicit types the user stated, so the fix tells those that the trial has changed."""
    assert outcome.after
    was = {(each.source.stack, each.shape): each.spec for each in ctx.annotations if each.kind == SITE}
    lines = [
        f"{format_spec(each.as_held(each.spec))} for the {each.type}{ctx.at(each.source)}"
        for each in CheckContext(outcome.after, ctx.skip, ctx.chip).annotations
        if each.kind == SITE and was.get((each.source.stack, each.shape), each.spec) != each.spec
    ]
    opening = "\nWhere" if "\n" in outcome.fix.text else " Where"
    text = f"{outcome.fix.text}{opening} these ops have an out_sharding or need one, it is:{listing(lines)}"
    return outcome._replace(fix=outcome.fix._replace(text=text)) if lines else outcome


def _occurrence(ctx: CheckContext, proposal: Proposal, before: Cost, outcome: Outcome) -> Occurrence:
    """Says what the fix takes away, from the two predictions."""
    assert outcome.cost
    first = ctx.annotations[proposal.moves[0].annotations[0]]
    changed = {index: ctx.annotations[index] for index in proposal.changes}
    wrong = [i for i, a in changed.items() if a.kind == first.kind and format_spec(a.spec) == format_spec(first.spec)]
    now, subject = format_spec(first.as_held(first.spec)), subject_of(ctx, wrong)
    if first.kind == CONSTRAINT and first.source.stack:
        count = len({ctx.line(ctx.annotations[index].source) for index in wrong})
        subject = "this constraint" + (f" and {count - 1} like it" if count > 1 else "")
    causes = {
        SITE: f"<subject> left to propagation, which gives it {now}",
        CONSTRAINT: f"{now} in <subject>",
        RESULTS: f"<subject> returned as {now}",
    }
    cause = causes.get(first.kind, f"<subject> sharded as {now}")
    old, new = (_seconds_by_line(ctx, cost) for cost in (before, outcome.cost))
    saved, moved, held, seconds = old - new, list[Collective](), 0, 0.0
    computing = before.compute_seconds - outcome.cost.compute_seconds
    if outcome.saving.step_seconds / before.step_seconds < outcome.saving.memory / before.peak_memory / 2:
        effect, held = "each device holds more than it needs to", outcome.saving.memory
    elif saved and saved.total() > computing:
        lines = {line for line, _ in saved if saved[line, _] > old[line, _] / 2}
        moved = [c for c in ctx.collectives if _line(ctx, c) in lines]
        ((line, what), most), *_ = saved.most_common(1)
        source = next(c.source for c in before.collectives if _line(ctx, c) == line)
        effect = f"the {what}{ctx.at(source)} takes {format_seconds(most)} that it need not"
        effect += ", and so do others" if saved.total() > 1.25 * most else ""
        seconds = 0 if moved else saved.total()
    else:
        effect, seconds = "devices repeat work that they could share out", computing
    return Occurrence(
        COSTLY_SHARDING,
        first.source,
        f"With {cause}, {effect}.",
        subject,
        only(outcome.fix),
        moved,
        held,
        seconds=seconds,
    )


def _line(ctx: CheckContext, c: Collective) -> Hashable:
    return c.source.skipping(ctx.skip).shown_frames, c.axes


def _seconds_by_line(ctx: CheckContext, cost: Cost) -> Counter[tuple[Hashable, str]]:
    seconds: Counter[tuple[Hashable, str]] = Counter()
    for c in cost.collectives:
        seconds[_line(ctx, c), action(c)] += cost.seconds_of(c) * c.runs  # type: ignore[assignment]
    return seconds
