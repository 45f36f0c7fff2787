"""Puts together what the search and the checks have found, so that one mistake is reported once.

Occurrences that differ only in their layer are one suspect. A suspect that goes away with a fix which the search found
gives that fix its name and its reason, unless it has a better fix itself. Any other suspect has its own fixes tried,
if its stake is large enough.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from spmdsim.analysis import names
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.targets import Target
from spmdsim.search.findings import constraints, idioms, kernels, layout, loops, movement, results, rewrites, state
from spmdsim.search.findings.context import CheckContext, Occurrence
from spmdsim.search.findings.overlap import exposed_collectives
from spmdsim.search.findings.searched import searched
from spmdsim.search.findings.trials import Outcome, Trials, or_else

Check = Callable[[CheckContext], Iterator[Occurrence]]

_IDIOMS: tuple[Check, ...] = (
    idioms.callbacks,
    idioms.random_bits,
    idioms.gathered_vmaps,
    idioms.indexed_writes,
    rewrites.unpartitioned_kernels,
)
_FOR_ONE_REASON: tuple[Check, ...] = (
    *_IDIOMS,
    rewrites.cuts_across_shards,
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
    state.changed_state,
    rewrites.matrices_one_by_one,
    loops.kept_gathers,
    layout.replicated_computations,
    layout.replicated_values,
    layout.padding,
)
_OF_ONE_DEVICE_TOO: tuple[Check, ...] = (
    state.undonated_state,
    kernels.wide_matmuls,
    kernels.misaligned_matmuls,
    kernels.copied_caches,
)
_WITH_A_FIX_OF_THEIR_OWN = (constraints.late_casts, *_OF_ONE_DEVICE_TOO)
"""Their reasons would make no sense beside another fix."""
_WINNING_TIES = (*_IDIOMS, *_WITH_A_FIX_OF_THEIR_OWN, state.changed_state)
"""They know how JAX is meant to be used there. Any other tie goes to the search, which mends the cause."""
_REWRITES = (rewrites.unpartitioned_kernels, rewrites.cuts_across_shards, rewrites.matrices_one_by_one)
"""Their remedies keep the user's scheme, so they are told even where another sharding would do."""
_TELLING = 0.3  # A suspect names a fix only if its stake is this share of what the fix saves.
_LARGE = 0.1  # Of the step. A rewrite's stake of this size is always named.
_TIE = 0.05
_FAR_MORE = 1.5  # A remedy whose bound is this many times what the search saved is told beside it.


class Suspect(NamedTuple):
    """One that a search has found, of shardings or of flags, has no `check`."""

    check: Check | None
    group: list[Occurrence]


class Verdict(NamedTuple):
    """`cures` has the names of the other suspects that go away with its fix."""

    suspect: Suspect
    outcome: Outcome
    cures: tuple[str, ...] = ()


def verdicts(ctx: CheckContext, trials: Trials) -> list[Verdict]:
    """The suspects that have a fix worth making, worst first."""
    stakes = [(suspect, trials.stake(suspect.group)) for suspect in _suspects(ctx)]
    large = [(s, trials.worth(stake)) for s, stake in stakes if trials.matters(stake) or s.group[0].is_a_fault]
    copying = sum(stake.busy for suspect, stake in stakes if suspect.check is kernels.copied_caches)
    hearing = _Hearing(ctx, trials, searched(ctx, trials, copying))
    for suspect, stake in sorted(large, key=lambda pair: -round(pair[1], 6)):
        hearing.hear(suspect, stake)
    causes = hearing.causes()
    hidden = exposed_collectives(ctx.prediction, trials.cost, (verdict.outcome for verdict in causes))
    return causes + [Verdict(Suspect(None, [occurrence]), outcome) for occurrence, outcome in hidden]


class _Hearing:
    """Starts with what the search has `_found`, and hears the checks' suspects one at a time, the largest first."""

    def __init__(self, ctx: CheckContext, trials: Trials, found: Iterable[tuple[Occurrence, Outcome]]) -> None:
        self._trials, self._cures = trials, _Cures(ctx.skip, ctx.chip)
        self._found = [Verdict(Suspect(None, [occurrence]), outcome) for occurrence, outcome in found]
        self._upheld: list[Verdict] = []

    def hear(self, suspect: Suspect, stake: float) -> None:
        for verdicts in (self._upheld, self._found):
            for index, verdict in enumerate(verdicts):
                if self._cures.by(verdict, suspect):
                    verdict = verdict._replace(cures=(*verdict.cures, suspect.group[0].name))
                    verdicts[index] = verdict if verdict.suspect.check else self._contested(verdict, suspect, stake)
                    return
        if own := self._trials.best(suspect.group):
            self._upheld.append(Verdict(suspect, own))

    def _contested(self, found: Verdict, suspect: Suspect, stake: float) -> Verdict:
        """What becomes of a nameless fix that cures a suspect: it gives way to the suspect's own, or takes its name."""
        worth, is_a_rewrite = found.outcome.worth, suspect.check in _REWRITES
        is_what_it_saves = found.outcome.saving.step_seconds > 0 or suspect.group[0].held
        is_telling = is_what_it_saves and (stake >= _TELLING * worth or (is_a_rewrite and stake >= _LARGE))
        if not is_telling and not suspect.group[0].is_a_fault:
            return found
        to_beat = worth * (1 - _TIE if suspect.check in _WINNING_TIES else 1 + _TIE)
        if own := self._trials.best(suspect.group) if stake >= to_beat else None:
            is_sure = own.after is not None or suspect.check in _IDIOMS
            is_as_small = len(set(own.fix.specs)) <= len(set(found.outcome.fix.specs)) + 1
            if is_sure and is_as_small and own.worth >= to_beat:
                return found._replace(suspect=suspect, outcome=own)
            if not own.after and own.worth >= _FAR_MORE * worth:
                self._upheld.append(Verdict(suspect, own))
                return found
        if is_a_rewrite and (remedy := self._trials.remedy(suspect.group)):
            return found._replace(suspect=suspect, outcome=or_else(found.outcome, "Or, with a new trace", remedy.fix))
        return found if suspect.check in _WITH_A_FIX_OF_THEIR_OWN else found._replace(suspect=suspect)

    def causes(self) -> list[Verdict]:
        """Of two that cure each other's waste, the better. A remedy that was not tried displaces no searched fix."""
        kept: list[Verdict] = []
        for verdict in sorted((*self._found, *self._upheld), key=lambda verdict: -round(verdict.outcome.worth, 6)):
            rivals = [better for better in kept if better.outcome.after or verdict not in self._found]
            if not any(self._are_one(better, verdict) for better in rivals):
                kept.append(verdict)
        return kept

    def _are_one(self, a: Verdict, b: Verdict) -> bool:
        edits = a.outcome.fix.edit, b.outcome.fix.edit
        overlap = bool(edits[0] and edits[1] and edits[0].results.keys() & edits[1].results.keys())
        return overlap or self._cures.by(a, b.suspect) or self._cures.by(b, a.suspect)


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
        return found.name if found.is_a_fault else found.source.skipping(self._skip).shown_frames or found.subject


def _moved(suspect: Suspect) -> set[object]:
    return {c._op for found in suspect.group for c in found.collectives}
