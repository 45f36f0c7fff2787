"""What a dry run has found: the step first, then the other programs that matter, then how the run went."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from spmdsim._util.terminal import one_line
from spmdsim.cost.estimate import Cost
from spmdsim.plan import Plan
from spmdsim.records.units import counted, format_bytes, format_seconds, listed_names
from spmdsim.watching.compiles import Call
from spmdsim.watching.dry_run.executables import Executable
from spmdsim.watching.dry_run.run import DryRun
from spmdsim.watching.dry_run.settling import MINOR
from spmdsim.watching.watcher import Watched, reason_of

_MATTERS = 0.01  # Of the time of the step's calls, or of the chip's memory.
_INITIALISER = 100  # Its results are so many times larger than its arguments.
_OTHERS = 8


@dataclass(frozen=True, eq=False)
class Priced:
    watched: Watched
    cost: Cost
    calls: int
    is_in_the_loop: bool

    @property
    def seconds(self) -> float:
        """Of all its calls."""
        return self.cost.step_seconds * max(self.calls, 1)

    @property
    def kept_alive(self) -> int:
        return self.watched.plan._prediction.program.kept_alive

    @property
    def works_on_state(self) -> bool:
        """It is no initialiser, and no helper that leaves the model alone."""
        memory = self.cost.memory
        is_minor = memory.peak - self.kept_alive < MINOR * self.kept_alive
        return not is_minor and memory.output_bytes < _INITIALISER * memory.argument_bytes

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, float]:
        """The step is the program that ranks highest."""
        is_wanted, is_jitted = self.watched.is_wanted, not self.watched.is_eager
        return is_wanted, is_jitted, self.works_on_state, self.is_in_the_loop, self.seconds

    @property
    def verdict(self) -> str:
        fit = "" if self.cost.fits and not self.cost.is_close_call else f": {self.cost._verdict()}"
        return f"{format_seconds(self.cost.step_seconds)}, {format_bytes(self.cost.peak_memory)} at the peak{fit}"


class Answer:
    """`price` gives a plan's cost on the target. `programs` has the step first, and leaves out most eager ops."""

    def __init__(
        self, run: DryRun, held_back: Mapping[str, str], price: Callable[[Plan], Cost], has_failed: bool
    ) -> None:
        self._run, self._held_back = run, dict(held_back)
        self.failures: list[tuple[Call, str]] = []
        seen = [each for each in list(run.programs.values()) if not each.is_on_the_host]
        priced = filter(None, (self._priced(each, price) for each in seen if not each.is_eager or each.is_large))
        ranked = sorted(priced, key=lambda each: each.rank, reverse=True)
        self.step = ranked[0] if ranked and not self._misses_its_step() else None
        if has_failed and self.step and (self.step.watched.is_eager or not self.step.works_on_state):
            self.step = None  # The script was still setting things up.
        fullest = max((each for each in ranked if each.watched.is_eager), key=_peak, default=None)
        self.programs = [
            each
            for each in ranked
            if each is self.step
            or not each.watched.is_eager
            or (each is fullest and not each.cost.fits)
            or (each.is_in_the_loop and self._is_slow(each))
        ]

    def _priced(self, executable: Executable, price: Callable[[Plan], Cost]) -> Priced | None:
        try:
            if plan := executable.plan():
                watched = Watched(executable.call, plan, executable.is_eager, executable is self._run.wanted)
                return Priced(watched, price(plan), executable.calls, executable in self._run.loop)
        except Exception as error:
            executable.failure = reason_of(error)
        self.failures.append((executable.call, executable.failure or ""))
        return None

    def _misses_its_step(self) -> bool:
        """Whether the step is among the programs that could not be predicted. No other may pass for it."""
        run = self._run
        candidates = [run.wanted] if run.wanted else run.loop or run.programs.values()
        return any(each.failure and not each.is_eager for each in candidates)

    def _is_slow(self, other: Priced) -> bool:
        return not self.step or other.seconds >= _MATTERS * self.step.seconds

    def _matters(self, other: Priced) -> bool:
        own = other.cost.peak_memory - other.kept_alive
        return self._is_slow(other) or own >= _MATTERS * other.cost.memory_limit

    def opening(self) -> Iterator[str]:
        cluster = self._run.cluster
        hosts = counted(cluster.hosts, "host")
        yield f"Dry run on {cluster.size:,} × {cluster.target.name} in {hosts}."
        if self.step:
            yield f"The step is {self.step.watched.call}."
        elif not self.failures:
            yield "The script reached no step."

    def others(self) -> Iterator[str]:
        others = [each for each in self.programs if each is not self.step and self._matters(each)]
        others.sort(key=lambda each: each.cost.fits)
        lines = [f"{self._name_of(each)}: {each.verdict}" for each in others[:_OTHERS]]
        lines += [f"and {len(others) - _OTHERS} more, which --json lists"] if len(others) > _OTHERS else []
        size, source = self._run.fullest
        if size > max(map(_peak, self.programs), default=0):
            lines.append(f"placing arrays at {source} DOES NOT FIT: it puts {format_bytes(size)} on one device")
        lines += [f"{call}: not predicted. {reason}" for call, reason in self.failures]
        if lines:
            yield from ("Other programs:" if self.step else "Programs:", *(f"  {line}" for line in lines))

    def _name_of(self, other: Priced) -> str:
        call = other.watched.call
        if self.step and call == self.step.watched.call:
            return f"{one_line(call.name)}, as compiled for other arguments"
        return f"the eager {call}" if other.watched.is_eager else str(call)

    def closing(self) -> Iterator[str]:
        yield from self._run.leniency.sentences()
        for action, paths in self.held_back.items():
            yield f"Held back {action} {listed_names(paths)}."

    @property
    def held_back(self) -> dict[str, list[str]]:
        """The paths that the script meant to be "writing" and "removing", from the working folder where they can be."""
        found: dict[str, list[str]] = {}
        for path, action in self._held_back.items():
            found.setdefault(action, []).append(one_line(path.removeprefix(self._run.folder + os.sep)))
        return found


def _peak(program: Priced) -> int:
    return program.cost.peak_memory
