"""Puts together what the search and the checks have found, so that one mistake is reported once.

Occurrences that differ only in their layer are one suspect. A suspect that goes away with a fix which the search found
gives that fix its name and its reason, unless it has a better fix itself. Any other suspect has its own fixes tried,
if its stake is large enough.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from spmdsim.analysis import names
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.targets import Target
from spmdsim.search.findings import constraints, idioms, kernels, layout, loops, movement, results, rewrites, state
from spmdsim.search.findings.context import CheckContext, Occurrence
from spmdsim.search.findings.overlap import exposed_collectives
from spmdsim.search.findings.searched import searched
from spmdsim.search.findings.trials import Outcome, Trials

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
_WITH_A_FIX_OF_THEIR_OWN = (constraints.late_casts, state.changed_state, *_OF_ONE_DEVICE_TOO)
"""Their reasons would make no sense beside another fix."""
_TELLING = 0.3  # A suspect names a fix only if its stake is this share of what the fix saves.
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
    found = [Verdict(Suspect(None, [occurrence]), outcome) for occurrence, outcome in searched(ctx, trials)]
    cures, upheld, cured = _Cures(ctx.skip, ctx.chip), list[Verdict](), defaultdict[int, list[str]](list)
    for suspect, stake in sorted(large, key=lambda pair: -round(pair[1], 6)):
        cure = next((each for each in (*upheld, *found) if cures.by(each, suspect)), None)
        if cure:
            cured[id(cure.outcome)].append(suspect.group[0].name)
            if cure.suspect.check or stake < _TELLING * cure.outcome.worth:
                continue
        own = trials.best(suspect.group) if not cure or stake >= _to_beat(suspect, cure.outcome) else None
        if own and (not cure or _beats(suspect, own, cure.outcome)):
            upheld.append(Verdict(suspect, own))
            found = [each for each in found if each is not cure]
        elif own and cure and not own.after and own.worth >= _FAR_MORE * cure.outcome.worth:
            upheld.append(Verdict(suspect, own))
        elif cure and suspect.check not in _WITH_A_FIX_OF_THEIR_OWN:
            found[found.index(cure)] = Verdict(suspect, cure.outcome)
    causes: list[Verdict] = []
    for verdict in sorted((*found, *upheld), key=lambda verdict: -round(verdict.outcome.worth, 6)):
        rivals = [better for better in causes if better.outcome.after or verdict not in found]
        if not any(cures.by(better, verdict.suspect) or cures.by(verdict, better.suspect) for better in rivals):
            causes.append(verdict)
    causes = [verdict._replace(cures=tuple(cured[id(verdict.outcome)])) for verdict in causes]
    hidden = exposed_collectives(ctx.prediction, trials.cost, (verdict.outcome for verdict in causes))
    return causes + [Verdict(Suspect(None, [occurrence]), outcome) for occurrence, outcome in hidden]


def _to_beat(suspect: Suspect, searched: Outcome) -> float:
    """A tie goes to the search, which mends the cause, unless the check knows how JAX is meant to be used there."""
    return searched.worth * (1 - _TIE if suspect.check in (*_IDIOMS, *_WITH_A_FIX_OF_THEIR_OWN) else 1 + _TIE)


def _beats(suspect: Suspect, own: Outcome, searched: Outcome) -> bool:
    is_sure = own.after is not None or suspect.check in _IDIOMS
    is_as_small = len(set(own.fix.specs)) <= len(set(searched.fix.specs)) + 1
    return is_sure and is_as_small and own.worth >= _to_beat(suspect, searched)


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
