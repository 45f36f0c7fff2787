"""Weighs a suspected waste on the finished program, and tries its fixes.

    stake      the most that could be saved. If that is little, or the later passes remove it, nothing is tried
    trial      the module is edited and predicted again, down to the finished program
    outcome    how far the step and the peak fall. A fix must lower either enough, and raise the other little

A trial takes nearly a prediction's time, so there are only a few, and the largest stakes come first.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.names import axes_of, folded
from spmdsim.compiler.driver import optimized
from spmdsim.compiler.optimize.all_gathers import cancel_all_gathers, permute_instead
from spmdsim.compiler.optimize.hoist import hoist_all_reduces
from spmdsim.compiler.optimize.narrow import narrow_collectives
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost, priced
from spmdsim.cost.topology import Placement
from spmdsim.errors import Error
from spmdsim.ir.ops import MATMULS
from spmdsim.records.collective import Collective
from spmdsim.records.finding import rows
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.search.edits import Edit, merged
from spmdsim.search.findings.context import Fix, Occurrence
from spmdsim.search.mending import Gain
from spmdsim.search.trying import predict_with

_SHARE_OF_STEP, _SHARE_OF_PEAK = 0.03, 0.05
_MARGIN_OF_BOUNDS = 1.5  # A fix that cannot be tried must promise this much more.
_BEARABLE = 0.25  # Of the step or of the peak, as the price of a saving in the other.
_NEARLY_ALL = 0.7  # Of the stake. A fix that saves this much ends the search.
_NOISE = 0.005
_WIDTH = 90
_KNOWN_OF_THE_GPU_ALONE = (narrow_collectives, cancel_all_gathers, permute_instead)
_MOST_TRIALS = 6
_FEW_OPS = 50  # The trials of so small a program take no time to speak of, so it gets twice as many.
_SHORTEST_STEP, _SMALLEST_PEAK = 1e-4, 16 << 20
_PATIENCE = 1.5  # Failed trials that are put up with, for each time that a stake holds a gain that is just enough.
_PLENTY = 0.01  # Of the memory that a job gets. To save less than this, no time at all is given up.


class Saving(NamedTuple):
    """`busy` are the seconds of computing and communicating, as if they did not overlap."""

    step_seconds: float
    busy: float
    memory: int


class Outcome(NamedTuple):
    """`after` is the prediction with the fix, if that could be tried, and `cost` is that prediction's."""

    fix: Fix
    saving: Saving
    worth: float
    words: str
    after: Prediction | None = None
    cost: Cost | None = None


class Trials:
    def __init__(self, prediction: Prediction, placement: Placement) -> None:
        self._prediction, self._placement = prediction, placement
        self._known: dict[Hashable, tuple[Prediction, Cost] | None] = {}
        self.count = self.failures = 0
        is_tiny = sum(1 for _ in prediction.annotated.module.walk()) < _FEW_OPS
        self._most = _MOST_TRIALS * (2 if is_tiny else 1)

    @cached_property
    def cost(self) -> Cost:
        return self._priced(self._prediction)

    def _priced(self, prediction: Prediction) -> Cost:
        """A plan for the CPU stands for any accelerator, so it does not count on what only the GPU is known to do."""
        if prediction.options.platform == "cpu" and not self._prediction.is_optimized:
            options = prediction.options
            disabled = options.flags.xla_disable_hlo_passes | {each.xla for each in _KNOWN_OF_THE_GPU_ALONE}
            flags = dataclasses.replace(options.flags, xla_disable_hlo_passes=disabled)
            prediction = dataclasses.replace(prediction, options=dataclasses.replace(options, flags=flags))
        return priced(prediction, optimized(prediction), self._placement)

    # The stake

    def stake(self, group: Sequence[Occurrence]) -> Saving:
        chip = self._placement.target
        busy = sum(self._seconds(c, found) * found.needless for found in group for c in found.collectives)
        busy += sum(found.flops for found in group) / chip.matmul_rate("bf16")
        busy += sum(found.written for found in group) / chip.memory_bandwidth
        busy += sum(found.seconds for found in group)
        memory = sum(found.held - found.price for found in group)
        return Saving(min(busy, self.cost.step_seconds), busy, memory and min(memory, self.cost.peak_memory))

    def _seconds(self, c: Collective, found: Occurrence) -> float:
        """Its share of the time of what the later passes made of it. None of it, if they undo the waste."""
        return (c.bytes * c.runs / max(self._sent[purpose(c)], 1)) * sum(
            seconds
            for (is_hoisted, dtype), seconds in self._finished[purpose(c)].items()
            if (found.name != "sum-in-loop" or not is_hoisted) and (found.name != "late-cast" or dtype == c.dtype)
        )

    @cached_property
    def _finished(self) -> dict[Hashable, dict[tuple[bool, str], float]]:
        """The time of the finished program's collectives by purpose, by whether they left a loop, and by type."""
        seconds: dict[Hashable, dict[tuple[bool, str], float]] = defaultdict(lambda: defaultdict(float))
        for c in self.cost.collectives:
            is_hoisted = c.why is not None and hoist_all_reduces.name in c.why.passes
            seconds[purpose(c)][is_hoisted, c.dtype] += self.cost.seconds_of(c) * c.runs
        return seconds

    @cached_property
    def _sent(self) -> dict[Hashable, int]:
        listed = collectives(self._prediction.partitioned.module)
        return {each: alike.total_bytes for each, alike in listed.by(purpose).items()}

    def _shares(self, saving: Saving) -> tuple[float, float]:
        """Of the time and of the peak."""
        seconds = max(saving.step_seconds / (self.cost.step_seconds or 1), saving.busy / (self.cost.seconds or 1))
        return seconds, saving.memory and saving.memory / (self.cost.peak_memory or 1)

    def matters(self, saving: Saving, margin: float = 1) -> bool:
        seconds, memory = self._shares(saving)
        return seconds >= margin * _SHARE_OF_STEP or memory >= margin * _SHARE_OF_PEAK

    def worth(self, saving: Saving) -> float:
        """One measure for ranking. A share of the memory counts half as much as a share of the time."""
        seconds, memory = self._shares(saving)
        return seconds + memory / (2 if memory > 0 else 20)

    def is_worth_a_guess(self, gain: Gain) -> bool:
        """A program with nothing to mend should pay for one trial at most. Only a large stake is worth more."""
        return self.failures <= max(gain.size - 1, 0) * _PATIENCE

    def gain(self, saving: Saving) -> Gain:
        return Gain(saving.step_seconds / (self.cost.step_seconds or 1), saving.memory / (self.cost.peak_memory or 1))

    # The outcome

    def best(self, group: Sequence[Occurrence]) -> Outcome | None:
        """The best of the fixes that pass their trials, or else the first that cannot be tried.

        One that hands back the results with other shardings may only leave the work to the caller, so it comes second.
        """
        stake, passed, is_a_fault = self.stake(group), list[Outcome](), group[0].is_a_fault

        def comes_first(outcome: Outcome) -> bool:
            return is_a_fault or self._keeps_results(outcome)

        for fix in _common_fixes(group):
            if fix.edit is None:
                if not passed:
                    return self._bounded(fix, group)
            elif group[0].is_a_guess and not self.is_worth_a_guess(self.gain(stake)):
                continue
            elif outcome := self.tried(fix, whatever_it_saves=is_a_fault):
                passed.append(outcome)
                if outcome.worth >= _NEARLY_ALL * self.worth(stake) and comes_first(outcome):
                    break
        return max(passed, key=lambda outcome: (comes_first(outcome), round(outcome.worth, 2)), default=None)

    def remedy(self, group: Sequence[Occurrence]) -> Outcome | None:
        """The first of the fixes that cannot be tried."""
        return next((self._bounded(fix, group) for fix in _common_fixes(group) if fix.edit is None), None)

    def _keeps_results(self, outcome: Outcome) -> bool:
        """Or splits them further."""
        old, new = (
            each.annotated.module.main.body.returns for each in (self._prediction, outcome.after or self._prediction)
        )
        return all(was.sharding is now.sharding or axes_of(was) < axes_of(now) for was, now in zip(old, new))

    def _bounded(self, fix: Fix, group: Sequence[Occurrence]) -> Outcome | None:
        stake = self.stake(group)
        if not self.matters(stake, _MARGIN_OF_BOUNDS) or not self._has_room_for(-stake.memory):
            return None
        if stake.step_seconds < 0 and not self._is_worth_the_time(stake):
            return None
        busy = stake.busy + self._on_whole_arrays(
            [c for found in group if found.needless > 0 for c in found.collectives]
        )
        stake = Saving(min(busy, self.cost.step_seconds), busy, stake.memory)
        parts = []
        if stake.step_seconds > _NOISE * self.cost.step_seconds:
            parts.append(f"{format_seconds(stake.step_seconds)} of a step of {format_seconds(self.cost.step_seconds)}")
        if stake.memory > 0:
            parts.append(f"{format_bytes(stake.memory)} of a peak of {format_bytes(self.cost.peak_memory)}")
        price = f", and takes up to {format_bytes(-stake.memory)} more memory" if stake.memory < 0 else ""
        most, chip = " and ".join(parts), self._placement.target.label
        words = f"Not tried, as it needs a new trace. On {chip} it saves at most {most}{price}."
        return Outcome(fix, stake, self.worth(stake), words)

    def _on_whole_arrays(self, moved: Sequence[Collective]) -> float:
        """The time of the ops that these gathers feed, as far as they stay whole. A remedy shares that out too."""
        gathers = [c for c in moved if c.kind == "all_gather"]
        axes = {axis for c in gathers for axis in c.axes}
        whole = {op for c in gathers if (op := c._op.origin) and op.name not in MATMULS}
        for op in self._prediction.annotated.module.walk() if whole else ():
            if any(v.op in whole for v in op.operands) and all(axes.isdisjoint(axes_of(v)) for v in op.operands):
                whole.add(op)
        return sum(seconds for op, seconds in self.cost.schedule.computing() if op.origin in whole)

    def tried(self, fix: Fix, *, whatever_it_saves: bool = False) -> Outcome | None:
        """None unless it passes its trial."""
        if fix.edit is None or (predicted := self._predicted(fix.edit)) is None:
            return None
        old, (after, new) = self.cost, predicted
        saving = Saving(
            old.step_seconds - new.step_seconds, old.seconds - new.seconds, old.peak_memory - new.peak_memory
        )
        seconds, memory = self._shares(saving)
        is_faster = seconds >= _SHARE_OF_STEP and saving.step_seconds > _NOISE * old.step_seconds
        is_smaller = memory >= _SHARE_OF_PEAK
        helps = (is_faster and self._has_room_for(-saving.memory)) or (is_smaller and self._is_worth_the_time(saving))
        if not (helps or whatever_it_saves):
            self.failures += 1
            return None
        return Outcome(fix, saving, self.worth(saving), f"Tried {self._where}: {changes(old, new)}.", after, new)

    def knows(self, edit: Edit) -> bool:
        return edit.key in self._known

    def _predicted(self, edit: Edit) -> tuple[Prediction, Cost] | None:
        """None once the trials are used up, and if the edited program is refused or has more that is guessed."""
        key = edit.key
        if key not in self._known and self.count < self._most:
            self.count += 1
            try:
                after = predict_with(edit, self._prediction)
                is_as_sure = len(after.caveats) <= len(self._prediction.caveats)
                self._known[key] = (after, self._priced(after)) if is_as_sure else None
            except Error:
                self._known[key] = None
        return self._known.get(key)

    def _has_room_for(self, more: int) -> bool:
        return more <= 0 or more <= (self.cost.margin if self.cost.fits else _BEARABLE * self.cost.peak_memory)

    def _is_worth_the_time(self, saving: Saving) -> bool:
        """To fit is worth any time. While memory is plentiful, the step may only move within an estimate's error."""
        cost = self.cost
        if not cost.fits or cost.is_close_call:
            return 0 < -cost.margin <= saving.memory or -saving.step_seconds <= _BEARABLE * cost.step_seconds
        is_much = saving.memory >= _PLENTY * cost.memory_limit and Gain(0, self.gain(saving).memory).size >= 1
        return -saving.step_seconds <= (_SHARE_OF_STEP * cost.step_seconds if is_much else 0)

    @property
    def _where(self) -> str:
        chip, platform = self._placement.target, self._prediction.options.platform
        is_the_chips = platform == chip.platform
        return (
            f"for {chip.label}"
            if is_the_chips
            else f"on this plan for {platform.upper()}, at the speeds of {chip.label}"
        )


def or_else(outcome: Outcome, opening: str, other: Fix) -> Outcome:
    """With a second fix told after its own. The saving is still that of the first."""
    fix = outcome.fix
    prose, *code = other.text.split("\n")
    told = f"{opening}: {prose[0].lower()}{prose[1:]}"
    lines = [fix.text, *rows(told, _WIDTH)] if "\n" in fix.text else [f"{fix.text} {told}"]
    text = "\n".join([*lines, *code])
    return outcome._replace(fix=fix._replace(text=text, specs=(*fix.specs, *other.specs)))


def is_an_example(cost: Cost) -> bool:
    """A program this small has nothing that is worth a search."""
    return cost.step_seconds < _SHORTEST_STEP and cost.peak_memory < _SMALLEST_PEAK


def purpose(c: Collective) -> Hashable:
    """What the later passes keep of a collective: the op that needs it, and whether it sums."""
    return c._op.origin or c._op.loc, c.kind in ("all_reduce", "reduce_scatter")


def _common_fixes(group: Sequence[Occurrence]) -> Iterator[Fix]:
    """The fixes for the first occurrence, each made in all the layers that have one that reads the same."""
    offered = [list(found.fixes()) for found in group]
    for fix in offered[0]:
        alike = [each for fixes in offered for each in fixes if each.text == fix.text]
        edits = [each.edit for each in alike if each.edit]
        names = folded(each.argument or "" for each in alike)
        yield fix._replace(text=fix.text.replace("<argument>", names), edit=merged(edits) if edits else None)


def changes(old: Cost, new: Cost) -> str:
    step = _change("step", old.step_seconds, new.step_seconds, format_seconds)
    return f"{step}, and {_change('peak', old.peak_memory, new.peak_memory, format_bytes)}"


def _change(what: str, old: float, new: float, formatted: Callable[[Any], str]) -> str:
    if abs(new - old) <= _NOISE * old:
        return f"the {what} stays at {formatted(old)}"
    return f"the {what} {'falls' if new < old else 'rises'} from {formatted(old)} to {formatted(new)}"
