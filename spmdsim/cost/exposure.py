"""Why computation waits for a step's largest collectives.

Either the compiler does not let a collective overlap, or the program gives it nothing to overlap with. To tell which,
the computation of its block is split into what it waits for, what waits for it, and the rest:

    before      beside      after
    nothing     nothing     all         it opens a loop's iteration, like FSDP's gather of a layer's weights
    all         nothing     nothing     it closes one, like the sum of that layer's gradients
    half        nothing     half        it lies between two matmuls, as in tensor parallelism
    any         plenty      any         that computation already hides other collectives
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from spmdsim.cost.durations import pattern_of
from spmdsim.cost.events import Event
from spmdsim.cost.schedule import Schedule
from spmdsim.cost.topology import Placement
from spmdsim.records.collective import Collective
from spmdsim.records.wording import action

_LARGE = 0.1  # Of the step.
_LITTLE = 0.1  # Of a block's computation.
_ASKED = 5  # The cause is that of most of the wait for so many of the longest launches.
_MANY = 4


class Cause(Enum):
    NO_SCHEDULER = "XLA's latency-hiding scheduler is off, and nothing overlaps without it"
    SYNCHRONOUS = "that kind is synchronous on this chip under these flags"
    MEMORY = "XLA gives up overlap to stay within its limit of memory"
    SMALL = "many small launches each pay for their start-up"
    OPENS_ITERATION = "each iteration of its loop needs it first"
    CLOSES_ITERATION = "each iteration of its loop starts it last"
    COMBINED = "XLA has combined several, so none can start or arrive early"
    CROWDED = "the links carry more than the computation beside it can hide"
    DEPENDENT = "nearly all computation either leads to it or needs its result"


@dataclass(frozen=True)
class Exposure:
    """Nothing is computed for so many `seconds` of the step while these `events` run. The first has that `cause`."""

    name: str
    seconds: float
    cause: Cause
    events: tuple[Event, ...]

    @property
    def why(self) -> str:
        return self.cause.value

    @property
    def collectives(self) -> list[Collective]:
        return [c for event in self.events for c in event.collectives]


def exposures(schedule: Schedule, placement: Placement) -> Iterator[Exposure]:
    """One for each kind of collective and set of axes that is waited for during a tenth of the step, longest first.

    Where nothing overlaps at all, the collectives count together.
    """
    alike: dict[str, list[Event]] = defaultdict(list)
    for event in sorted(schedule.events, key=_waited, reverse=True):
        if event.collectives and event.waited:
            alike[action(event.collectives[0]) if schedule.asynchrony.hides_latency else ""].append(event)
    for events in sorted(alike.values(), key=lambda events: -sum(map(_waited, events))):
        if (seconds := sum(map(_waited, events))) >= _LARGE * schedule.step_seconds:
            first, *others = dict.fromkeys(action(event.collectives[0]) for event in events)
            name = f"{first} and other collectives" if others else first
            causes = {event: _cause(schedule, placement, event, len(events)) for event in events[:_ASKED]}
            cause = max(causes.values(), key=lambda cause: sum(_waited(e) for e in causes if causes[e] is cause))
            events.sort(key=lambda event: causes.get(event) is not cause)
            yield Exposure(name, seconds, cause, tuple(events))


def _waited(event: Event) -> float:
    return event.waited * event.runs


def _cause(schedule: Schedule, placement: Placement, event: Event, launches: int) -> Cause:
    if not schedule.asynchrony.hides_latency:
        return Cause.NO_SCHEDULER
    if schedule.is_synchronous(event.collectives):
        return Cause.SYNCHRONOUS
    before, beside, after = schedule.computation_around(event)
    little, is_alone = _LITTLE * (before + beside + after), beside < event.seconds
    if is_alone and event.runs > 1 and min(before, after) < little:
        return Cause.OPENS_ITERATION if before < after else Cause.CLOSES_ITERATION
    if launches >= _MANY and pattern_of(event.collectives[0], placement).latency > event.seconds / 2:
        return Cause.SMALL
    if is_alone and len(event.collectives) > 1:
        return Cause.COMBINED
    if is_alone and beside <= little:
        return Cause.DEPENDENT
    return Cause.MEMORY if schedule.is_held_back else Cause.CROWDED
