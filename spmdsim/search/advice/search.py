"""The search: predict the starting points, then climb from the best few one change at a time.

A layout is judged by its cost on the target. Fitting in memory comes first, then time. Among layouts of nearly the same
time the simpler wins, so each extra mesh axis and each edit to the code has a small price. For a model with many
unrolled layers, each layout is first estimated from a few layers, and only a promising one is predicted whole.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from spmdsim._util.gc_pause import gc_paused
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost
from spmdsim.errors import Error
from spmdsim.search.advice import candidates
from spmdsim.search.advice.layouts import Layout, Space, result_specs
from spmdsim.search.edits import Edit
from spmdsim.search.estimates import Estimate, Estimator
from spmdsim.search.trying import predict_with
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec

_PRICE_OF_AN_AXIS, _PRICE_OF_AN_EDIT, _LEAST_GAIN = 0.02, 0.003, 0.01
_SHARE_FOR_RESIZING, _SHARE_FOR_STARTS = 0.2, 0.55
_DOUBT_OF_A_PEAK = 1.3  # An estimated peak may be too low by this factor.
_STARTS_CONFIRMED = 4  # At most, for each suggestion that is wanted.
_FROM_THE_START = 1.5  # How much longer a prediction takes if the program is simplified again.
_HOPELESS = 2  # A start whose arithmetic alone takes this many times the best step is not predicted.


class Trial(NamedTuple):
    """Small enough to keep for every layout, which a prediction is not. Trials sort best first."""

    excess: float  # Bytes over the memory limit.
    score: float
    bytes_sent: float
    number: int
    step_seconds: float
    peak: float
    layout: Layout
    is_estimate: bool
    sites: tuple[tuple[int, Spec], ...] = ()  # How propagation sharded each site, and each result.
    results: tuple[Spec, ...] = ()


@dataclass
class Search:
    space: Space
    price: Callable[[Prediction], Cost]
    limit: int
    budget: float
    report: Callable[[float, Search], None]
    trials: dict[Layout, Trial | None] = field(default_factory=dict)
    best: Trial | None = None
    failure: Error | None = None
    finished: bool = True
    start: float = field(default_factory=time.monotonic)
    reserved: int = 0
    """How many more predictions the budget must pay for after the search."""
    _durations: list[float] = field(default_factory=list)  # Of the whole predictions.
    _exact: dict[Layout, Trial | None] = field(default_factory=dict)

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self.space.given, self.price)

    def run(self, devices: int, mesh: Mesh | None, count: int, peak_rate: float) -> list[Trial]:
        """The best trials that were reached from `count` different starting points."""
        for layout in candidates.resized(self.space, devices, mesh):
            if not self._has_time(1 if self.space.is_explicit else _SHARE_FOR_RESIZING):
                break
            self._try(layout)
        if self.space.is_explicit:  # Its shardings are part of its types: only the axes' sizes are free.
            return self._leaders(count)
        for layout in self._starts(devices, mesh, peak_rate):
            if not self._has_time(_SHARE_FOR_STARTS):
                break
            self._try(layout)
        leaders = self._leaders(count)
        left = 1 - self._spent()
        ends = [1 - left / 2 * (len(leaders) - 1 - rank) / max(len(leaders) - 1, 1) for rank in range(len(leaders))]
        return sorted({self._climb(trial, end) for trial, end in zip(leaders, ends)})

    def _starts(self, devices: int, mesh: Mesh | None, peak_rate: float) -> Iterator[Layout]:
        for flops, shape, schemes in candidates.from_schemes(self.space, devices, mesh):
            if self.best and not self.best.excess and flops / peak_rate > _HOPELESS * self.best.step_seconds:
                return
            names = [name for name, size in shape.shape.items() if size > 1]
            for stored in dict.fromkeys([(), tuple(names[:1]), tuple(names)]):
                yield (layout := candidates.laid_out(self.space, shape, schemes, stored))
                trial = self.trials.get(layout)
                if stored and trial and trial.peak * (_DOUBT_OF_A_PEAK if trial.is_estimate else 1) <= self.limit:
                    break

    def _leaders(self, count: int) -> list[Trial]:
        """The best of each way to name and size the mesh, so that the advice is not one idea three times."""
        best: dict[object, Trial] = {}
        confirmations = _STARTS_CONFIRMED * count
        for trial in sorted(filter(None, self.trials.values())):
            kind = frozenset(trial.layout.mesh.shape.items()), bool(trial.layout.removed)
            is_wanted = best[kind].excess if kind in best else sum(not each.excess for each in best.values()) < count
            if not is_wanted or (best and trial.is_estimate and not (confirmations and self._has_time(1))):
                continue
            confirmations -= trial.is_estimate
            if exact := self._confirmed(trial):
                best[kind] = min(exact, best.get(kind, exact))
        return sorted(best.values())[:count]

    def _climb(self, trial: Trial, until: float) -> Trial:
        """Takes any change that gains, and goes on down the list from there, until a whole list has none."""
        skip = 0
        while self._has_time(until):
            options = list(candidates.changes(self.space, trial.layout, dict(trial.sites)))
            for index in (*range(skip, len(options)), *range(min(skip, len(options)))):
                if not self._has_time(until):
                    return trial
                other = self._try(options[index])
                if (
                    other
                    and self._is_promising(other, trial)
                    and (other := self._confirmed(other))
                    and _is_worth_it(other, trial)
                ):
                    trial, skip = other, index
                    break
            else:
                break
        return trial

    def _is_promising(self, new: Trial, old: Trial) -> bool:
        """An estimate is corrected by the error that the estimate for the `old` layout had."""
        first = self.trials[old.layout]
        if not new.is_estimate or first is None:
            return True
        excess = max(new.peak * old.peak / (first.peak or 1) - self.limit, 0)
        return _is_worth_it(new._replace(excess=excess, score=new.score * old.score / (first.score or 1)), old)

    def _try(self, layout: Layout) -> Trial | None:
        if layout not in self.trials:
            edit = self.space.edit(layout)
            trial = self.trials[layout] = self._unless_refused(
                lambda: self._estimated(layout, edit) or self._predicted(layout, edit)
            )
            self.best = min(trial, self.best or trial) if trial else self.best
            self.report(min(self._spent(), 1), self)
        return self.trials[layout]

    def _confirmed(self, trial: Trial) -> Trial | None:
        layout = trial.layout
        if trial.is_estimate and layout not in self._exact:
            exact = self._unless_refused(lambda: self._predicted(layout, self.space.edit(layout)))
            self._exact[layout] = exact and exact._replace(number=trial.number)
        return self._exact.get(layout, trial)

    def _unless_refused(self, judge: Callable[[], Trial]) -> Trial | None:
        try:
            with gc_paused():
                return judge()
        except Error as error:  # Such as a mesh that the program's own constraints cannot lie on.
            self.failure = error
            return None

    def _estimated(self, layout: Layout, edit: Edit) -> Trial | None:
        estimate = self._estimator.estimate(edit)
        return estimate and self._trial(layout, estimate)

    def _predicted(self, layout: Layout, edit: Edit) -> Trial:
        began, prediction = time.monotonic(), predict_with(edit, self.space.given)
        trial = self._trial(layout, self.price(prediction))
        self._durations.append(time.monotonic() - began)
        return trial._replace(sites=self.space.site_specs(prediction), results=result_specs(prediction))

    def _trial(self, layout: Layout, cost: Cost | Estimate) -> Trial:
        axes = sum(size > 1 for size in layout.mesh.shape.values())
        edits = len(layout.added) + len(layout.removed)
        seconds, peak = cost.step_seconds, cost.peak_memory
        score = seconds * (1 + _PRICE_OF_AN_AXIS * axes + _PRICE_OF_AN_EDIT * edits)
        excess = max(peak - self.limit, 0)
        return Trial(
            excess, score, cost.bytes_sent, len(self.trials), seconds, peak, layout, isinstance(cost, Estimate)
        )

    def _spent(self) -> float:
        """The share of the budget that is gone after one more trial and the reserved predictions."""
        return (time.monotonic() - self.start + (1 + self.reserved) * self.seconds_each) / self.budget

    @property
    def seconds_each(self) -> float:
        """For a whole prediction, from the start."""
        return _FROM_THE_START * sum(self._durations) / max(len(self._durations), 1)

    def _has_time(self, share: float) -> bool:
        """However small the budget, one layout is tried."""
        enough = self.best is None or self._spent() < share
        self.finished &= enough
        return enough


def _is_worth_it(new: Trial, old: Trial) -> bool:
    """A change must gain more than the estimates' noise, unless it is one constraint fewer."""
    margin = 0 if len(new.layout.added) < len(old.layout.added) else _LEAST_GAIN
    return (new.excess, new.score) < (old.excess, old.score * (1 - margin))
