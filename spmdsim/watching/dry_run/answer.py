"""What a dry run has found: the step first, then the other programs that matter, then how the run went."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spmdsim._util.terminal import one_line
from spmdsim.cost.estimate import Cost
from spmdsim.plan import Plan
from spmdsim.records.units import counted, format_bytes, format_seconds, listed_names
from spmdsim.watching.compiles import Call
from spmdsim.watching.dry_run.executables import Executable
from spmdsim.watching.dry_run.run import DryRun
from spmdsim.watching.dry_run.settling import MINOR
from spmdsim.watching.transcript import Transcript
from spmdsim.watching.watcher import Watched, reason_of

_MATTERS = 0.01  # Of the time of the step's calls, or of the chip's memory.
_INITIALISER = 100  # Its results are so many times larger than its arguments.
_DRAWING = 1000  # FLOPs for each byte of its results. Drawing random numbers takes far fewer.
_RIVAL = 0.25  # A step takes at least this share of the time of one call of its evaluation.
_OTHERS = 8


@dataclass(frozen=True, eq=False)
class Priced:
    watched: Watched
    cost: Cost
    calls: Sequence[int]
    is_fed_back: bool
    is_in_the_loop: bool

    @property
    def seconds(self) -> float:
        """Of all its calls."""
        return self.cost.step_seconds * max(len(self.calls), 1)

    @property
    def kept_alive(self) -> int:
        return self.watched.plan._prediction.program.kept_alive

    @property
    def is_initialiser(self) -> bool:
        made, given = self.cost.memory.output_bytes, self.cost.memory.argument_bytes
        return made >= _INITIALISER * given and self.cost.flops < _DRAWING * made and not self.watched.is_wanted

    @property
    def is_minor(self) -> bool:
        """A helper that leaves the model alone."""
        return self.cost.peak_memory - self.kept_alive < MINOR * self.kept_alive

    @property
    def standing(self) -> tuple[bool, ...]:
        return self.watched.is_wanted, not self.is_initialiser, not self.watched.is_eager, not self.is_minor

    def rhythm(self, step: Priced) -> str:
        """How often it is called beside the step, if that is regular."""
        if turns := _between(self.calls[-2:], step.calls):
            return ", once a step" if turns == 1 else f", once in {turns:,} steps"
        times = _between(step.calls[-2:], self.calls)
        return f", {times:,} times a step" if times > 1 and times == _between(step.calls[-3:-1], self.calls) else ""

    @property
    def verdict(self) -> str:
        fit = "" if self.cost.fits and not self.cost.is_close_call else f": {self.cost._verdict()}"
        return f"{format_seconds(self.cost.step_seconds)}, {format_bytes(self.cost.peak_memory)} at the peak{fit}"


class Answer:
    """`price` gives a plan's cost on the target. `programs` has the step first, and leaves out most eager ops."""

    def __init__(
        self, run: DryRun, held_back: Mapping[str, str], price: Callable[[Plan], Cost], has_failed: bool
    ) -> None:
        self._run, self._held_back, self._has_failed = run, dict(held_back), has_failed
        run.stalls.close()
        self.failures: list[tuple[Call, str]] = []
        seen = [each for each in list(run.programs.values()) if not each.is_on_the_host]
        priced = filter(None, (self._priced(each, price) for each in seen if not each.is_eager or each.is_large))
        ranked = sorted(priced, key=lambda each: (each.standing, each.is_in_the_loop, each.seconds), reverse=True)
        self.step = self._step_among(ranked)
        ranked.sort(key=lambda each: each is not self.step)
        fullest = max((each for each in ranked if each.watched.is_eager), key=_peak, default=None)
        self.programs = [
            each
            for each in ranked
            if each is self.step
            or not each.watched.is_eager
            or (each is fullest and not each.cost.fits)
            or (each.is_in_the_loop and self._is_slow(each))
        ]

    @property
    def name(self) -> str | None:
        """Of the step. The slowest op of a script that jits none is shown in its place, but does not pass for it."""
        watched = self.step and self.step.watched
        return watched.call.name if watched and (watched.is_wanted or not watched.is_eager) else None

    def _step_among(self, ranked: Sequence[Priced]) -> Priced | None:
        """The first, unless that is an evaluation which has taken longer than the program that updates the state."""
        if not ranked or (first := ranked[0]).is_initialiser or self._misses_its_step():
            return None
        if self._has_failed and (first.watched.is_eager or first.is_minor):
            return None  # The script was still setting things up.
        least = _RIVAL * first.cost.step_seconds
        updating = (each for each in ranked if each.is_fed_back and each.cost.step_seconds >= least)
        return next((each for each in updating if each.standing == first.standing), first)

    def _priced(self, executable: Executable, price: Callable[[Plan], Cost]) -> Priced | None:
        try:
            if plan := executable.plan():
                watched = Watched(executable.call, plan, executable.is_eager, executable is self._run.wanted)
                is_in_the_loop = executable in self._run.loop
                return Priced(watched, price(plan), list(executable.calls), executable.is_fed_back, is_in_the_loop)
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

    def tell(self, transcript: Transcript, show: Callable[[Priced], None], ending: str | None) -> None:
        """`show` is given each of the `programs`, just where the step belongs."""
        transcript.paragraph(*self._opening())
        for each in self.programs:
            show(each)
        if others := list(self._others()):
            transcript.paragraph(*others)
        held_back = (f"Held back {action} {listed_names(paths)}." for action, paths in self.held_back.items())
        is_unsure = self.step and self.step.is_in_the_loop and not (self.step.is_fed_back or self.step.watched.is_eager)
        doubt = "That loop updates no state. If training follows it, name the step in --until." if is_unsure else None
        transcript.close(*self._run.leniency.sentences(), *held_back, ending, doubt)

    def _opening(self) -> Iterator[str]:
        cluster, step = self._run.cluster, self.step
        yield f"Dry run on {cluster.size:,} × {cluster.target.name} in {counted(cluster.hosts, 'host')}."
        if step is None:
            if not self.failures:
                yield "The script reached no step." + (
                    " To take a program for it, use --until." if self.programs else ""
                )
            return
        if self.name is None:
            yield f"No step is under jax.jit, so this is only the slowest op: {step.watched.call}."
        elif self._has_failed and not step.is_fed_back:
            yield f"The script failed, perhaps before its step. The largest program so far is {step.watched.call}."
        else:
            yield f"The step is {step.watched.call}."
        if (used := step.watched.plan._prediction.program.module.partitions) < cluster.size:
            yield f"It runs on only {used:,} of the devices. To use all, shard its arguments over a mesh of all."

    def _others(self) -> Iterator[str]:
        others = [each for each in self.programs if each is not self.step and self._matters(each)]
        others.sort(key=lambda each: each.cost.fits)
        distinct: dict[Any, str] = {}
        for each in others:
            name, rhythm = self._name_of(each), each.rhythm(self.step) if self.step else ""
            distinct.setdefault((name, each.watched.is_eager or each.verdict), f"{name}{rhythm}: {each.verdict}")
        lines = [*distinct.values()][:_OTHERS]
        lines += [f"and {len(distinct) - _OTHERS} more, which --json lists"] if len(distinct) > _OTHERS else []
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

    def advice(self, error: BaseException) -> str | None:
        """For an error that a real run may not have had."""
        said = str(error).lower()
        if "permission denied" in said:
            return "A dry run lets native code and other programs write no file."
        if isinstance(error, FileNotFoundError):
            return "The script's own code really runs, so give it that file, or synthetic data."
        if "number of devices" in said:
            return "--devices sets how many it sees."
        if self._run.has_made_up_numbers and not isinstance(error, KeyboardInterrupt):
            return "It had read placeholders, whose numbers are made up. --until stops it at its step."
        return None

    @property
    def held_back(self) -> dict[str, list[str]]:
        """The paths that the script meant to be "writing" and "removing", from the working folder where they can be."""
        found: dict[str, list[str]] = {}
        for path, action in self._held_back.items():
            found.setdefault(action, []).append(one_line(path.removeprefix(self._run.folder + os.sep)))
        return found


def _between(ends: Sequence[int], calls: Sequence[int]) -> int:
    return sum(ends[0] < call < ends[-1] for call in calls) if ends else 0


def _peak(program: Priced) -> int:
    return program.cost.peak_memory
