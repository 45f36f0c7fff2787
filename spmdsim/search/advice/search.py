"""The search with everything free. The sketch prices thousands of layouts, and a dozen or so are predicted.

    1. On each mesh, the axes take the roles that the sketch finds best. The best few layouts are predicted.
    2. From the best of those, the moves that the sketch favours are predicted, and kept if they gain.
    3. Of the constraints, only those that propagation needs are kept.

Fitting in memory comes first, then time. Among layouts of nearly the same time the simpler wins, so each mesh axis
has a small price. For a model with many unrolled layers, a layout is predicted on a few of them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

from spmdsim.cost.estimate import Cost, cost
from spmdsim.cost.targets import Target
from spmdsim.cost.topology import place
from spmdsim.errors import Error
from spmdsim.search.advice.starts import Layout, Roles, meshes_of, resized
from spmdsim.search.annotations import CONSTRAINT, SITE, Annotations
from spmdsim.search.edits import Edit
from spmdsim.search.estimates import Estimate, Estimator
from spmdsim.search.moves import Habits, Move
from spmdsim.search.sketch import Price, Sketch, regions_of
from spmdsim.search.sketch.outline import Outline
from spmdsim.search.trying import predict_with, propagated_with
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import dividing

_PRICE_OF_AN_AXIS, _LEAST_GAIN = 0.02, 0.005
_EXPOSED = 0.5  # The share of a sketch's communication that is taken to lengthen the step.
_PRICE_OF_EXCESS = 5  # Steps, for a peak of twice the limit.
_CLOSE = 1.15  # A start whose sketch is within this factor of the best may really be better.
_STARTS, _MOVES = 4, 6  # Predicted for each mesh that is suggested, at most.


class Trial(NamedTuple):
    """Trials sort best first."""

    excess: float  # Bytes over the memory limit.
    score: float
    number: int
    step_seconds: float
    peak: float
    layout: Layout


class Clock:
    """A `budget` of seconds from `start`, a reading of `time.monotonic`. `has_run_out` once it has refused."""

    def __init__(self, start: float, budget: float) -> None:
        self._start, self._budget, self.reserved, self.has_run_out = start, budget, 0.0, False

    @property
    def spent(self) -> float:
        """As a share, with the seconds that are `reserved` for what follows the search."""
        return (time.monotonic() - self._start + self.reserved) / self._budget

    def allows(self, share: float = 1) -> bool:
        self.has_run_out |= self.spent >= share
        return self.spent < share


class Search:
    def __init__(
        self,
        annotations: Annotations,
        given: Cost,
        chip: Target,
        limit: int,
        clock: Clock,
        report: Callable[[Search], None],
    ) -> None:
        self.annotations, self.limit, self.trials = annotations, limit, dict[Layout, Trial | None]()
        self.failure: Error | None = None
        self._chip, self._price, self._clock, self._report = chip, partial(cost, target=chip), clock, report
        self._estimator, self._roles = Estimator(annotations.prediction, self._price), Roles(annotations)
        self._corrections: Estimate | None = None
        self._sketch, self._wanted = cache(self._new_sketch), 1
        self._outline = Outline(annotations, given)
        self._regions = regions_of(self._outline, range(len(annotations)))

    @property
    def best(self) -> Trial | None:
        return min(filter(None, self.trials.values()), default=None)

    def run(self, devices: int, mesh: Mesh | None, count: int) -> list[Trial]:
        """The best trials that were reached on `count` different meshes, and the user's own specs on their best."""
        self._wanted = count
        own = sorted(resized(self.annotations, devices, mesh), key=lambda layout: self._score(self._pinned(layout)))
        theirs = self._best_of(own[:_STARTS] if any(map(any, filter(None, self.annotations.written))) else [])
        leaders = [self._best_of(layouts) for layouts in self._starts(devices, mesh)[:count]]
        if theirs and not any(leader and leader < theirs for leader in leaders):
            leaders.insert(0, self._try(self._pinned(theirs.layout)))
        found = [self._simplified(self._climbed(leader)) for leader in leaders[:count] if leader]
        return [*([theirs] if theirs else []), *sorted(found)]

    # Sketches

    def _new_sketch(self, mesh: Mesh) -> Sketch:
        return Sketch(self._outline, self._regions, mesh, place(mesh.shape.items(), self._chip))

    def _score(self, layout: Layout, unseen: float = 0) -> float:
        """`unseen` are the bytes at the peak that the sketch is known to miss."""
        return self._scored(self._sketch(layout.mesh).price(layout.choice), layout.mesh, unseen)

    def _scored(self, price: Price, mesh: Mesh, unseen: float) -> float:
        excess = max((price.memory + unseen) / self.limit - 1, 0)
        return _with_axes(price.computing + _EXPOSED * price.communicating, mesh) * (1 + _PRICE_OF_EXCESS * excess)

    def _pinned(self, layout: Layout) -> Layout:
        """With a constraint at each site, for the sharding that it has now."""
        specs = zip(self.annotations, layout.choice)
        return layout._replace(
            choice=tuple(spec or dividing(each.spec, each.shape, layout.mesh) for each, spec in specs)
        )

    def _starts(self, devices: int, fixed: Mesh | None) -> list[list[Layout]]:
        """For each mesh the layouts that are worth predicting, with the most promising mesh first."""
        found: list[tuple[float, list[Layout]]] = []
        lay_out = self._roles.laid_out if fixed else self._roles.named
        for mesh in [fixed] if fixed else meshes_of(devices):
            if found and not self._clock.allows(0.4):
                break
            ranked = self._roles.best(mesh, self._score)
            layouts = {
                round(score / (ranked[0][0] or 1), 4): lay_out(mesh, roles)
                for score, roles in reversed(ranked)
                if score <= _CLOSE * ranked[0][0]
            }
            found.append((ranked[0][0], list(layouts.values())[::-1][:_STARTS]))
        return [layouts for _, layouts in sorted(found, key=lambda pair: pair[0])]

    def _moves(self, layout: Layout, unseen: float) -> list[Move]:
        """Those that gain on the sketch, best first."""
        annotations, choice = self.annotations, layout.choice
        sketch, habits = self._sketch(layout.mesh), Habits(annotations, choice, layout.mesh)
        price, found = sketch.price(choice), []
        enough = self._scored(price, layout.mesh, unseen) * (1 - _LEAST_GAIN)
        for family in annotations.alike(choice, range(len(annotations))):
            if self._scored(sketch.best_case(choice, family, price), layout.mesh, unseen) < enough:
                moves = (move for _, move in habits.moves(family))
                scores = ((self._score(layout._replace(choice=move.made(choice)), unseen), move) for move in moves)
                found += [(score, move) for score, move in scores if score < enough]
        return [move for _, move in sorted(found, key=lambda pair: pair[0])]

    # Predictions

    def _best_of(self, layouts: Iterable[Layout]) -> Trial | None:
        return min(filter(None, map(self._try, layouts)), default=None)

    def _climbed(self, trial: Trial) -> Trial:
        """A move is made only while the sketch still favours it, after those that were made before it."""
        left, failed = _MOVES * (2 if trial.excess else 1), set[Move]()
        while left and self._clock.allows():
            start = trial
            for move in self._moves(trial.layout, self._unseen(trial)):
                layout, unseen = trial.layout._replace(choice=move.made(trial.layout.choice)), self._unseen(trial)
                if not left or move in failed or self._score(layout, unseen) >= self._score(trial.layout, unseen):
                    continue
                left -= 1
                other = self._try(layout)
                if other and (other.excess, other.score) < (trial.excess, trial.score * (1 - _LEAST_GAIN)):
                    trial = other
                else:
                    failed.add(move)
            if trial is start:
                break
        return trial

    def _unseen(self, trial: Trial) -> float:
        return trial.peak - self._sketch(trial.layout.mesh).price(trial.layout.choice).memory

    def _simplified(self, trial: Trial) -> Trial:
        """Constraints are put in one by one, at the first array that propagation would shard otherwise."""
        annotations, (mesh, wanted) = self.annotations, trial.layout
        kinds = (CONSTRAINT,) if annotations.is_explicit else (CONSTRAINT, SITE)
        left = [index for index in annotations.of_kind(*kinds) if wanted[index] != annotations.written[index]]
        choice = Move(tuple(left), None).made(wanted)
        while left and self._clock.allows():
            module = propagated_with(annotations.edit_for(mesh, choice), annotations.prediction).module
            index = annotations.first_astray(module, {index: wanted[index] for index in left})
            if index is None:
                break
            left.remove(index)
            choice = Move((index,), wanted[index]).made(choice)
        other = self._try(Layout(mesh, choice))
        is_as_good = other and (other.excess, other.score) <= (trial.excess, trial.score * (1 + _LEAST_GAIN))
        return other if other and is_as_good else trial

    def _try(self, layout: Layout) -> Trial | None:
        """However small the budget, one layout is tried."""
        if layout not in self.trials and (self.best is None or self._clock.allows()):
            try:
                seconds, peak, _ = self._figures(self.annotations.edit_for(*layout))
                excess, score = max(peak - self.limit, 0), _with_axes(seconds, layout.mesh)
                self.trials[layout] = Trial(excess, score, len(self.trials), seconds, peak, layout)
            except Error as error:  # Such as a mesh that the program's own constraints cannot lie on.
                self.failure, self.trials[layout] = error, None
            self._report(self)
        return self.trials.get(layout)

    def _figures(self, edit: Edit) -> Estimate:
        """The first layout is also predicted whole, which tells by how much estimates from a few layers are off."""
        estimate = self._estimator.estimate(edit)
        if estimate and self._corrections:
            return Estimate(*(figure * factor for figure, factor in zip(estimate, self._corrections)))
        began, priced = time.monotonic(), self._price(predict_with(edit, self.annotations.prediction))
        whole = Estimate(priced.step_seconds, priced.peak_memory, priced.bytes_sent)
        self._clock.reserved = (1 + 2 * self._wanted) * (time.monotonic() - began)
        self._corrections = estimate and Estimate(*(a / b if b else 1 for a, b in zip(whole, estimate)))
        return whole


def _with_axes(seconds: float, mesh: Mesh) -> float:
    return seconds * (1 + _PRICE_OF_AN_AXIS * sum(size > 1 for size in mesh.shape.values()))
