"""The schedule of one step: when each kernel runs, and how long the compute stream waits for each collective.

`overlap.py` schedules one block. A loop is then one kernel of the block around it, as long as all its iterations:

    compute   | embed | [ x @ w1 | h @ w2 ] × 32            | loss |
    links             | [  gather w2 ]                              | all-reduce |

As in XLA, no collective is in flight from one iteration to the next. It is the pipeliner that hides a gather behind the
iteration before, by moving it there, and double buffering, by putting two iterations in one body.
Of a conditional's branches, the slowest counts.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from spmdsim.compiler.options import Options
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost import chrome_trace
from spmdsim.cost.asynchrony import asynchrony
from spmdsim.cost.durations import Durations, launch_seconds
from spmdsim.cost.events import Event, Loop
from spmdsim.cost.kernels.graph import kernels_of
from spmdsim.cost.kernels.kernel import COMPUTE, HOST, LINKS, Kernel
from spmdsim.cost.kernels.opaque import opaque_name
from spmdsim.cost.ordering import Budget, frugal_orders
from spmdsim.cost.overlap import Moments, Overlap, in_order, overlap
from spmdsim.ir import Block, Op
from spmdsim.ir.loops import trip_count
from spmdsim.records.collective import Collective
from spmdsim.records.reason import op_name
from spmdsim.records.units import format_seconds
from spmdsim.records.wording import action

_MOSTLY = 0.6
_SLOWDOWN = "slowdown"
_FAMILIES = {COMPUTE: "launches", LINKS: "collectives", HOST: "offloading"}


class _Timed(NamedTuple):
    """One run of a block. `busy` has the seconds for which each stream works."""

    times: Overlap
    durations: dict[Kernel, float]
    bodies: dict[Kernel, list[tuple[Block, int]]]
    busy: Counter[str]
    flops: float


class Schedule:
    """`events` are in order of their start, and those in a loop are listed once.

    With a `slack`, overlap may take only about so many bytes more than the order that needs least.
    """

    def __init__(
        self, prediction: Prediction, durations: Durations, options: Options, slack: int | None = None
    ) -> None:
        self._durations, self._slack = durations, slack
        self._main, self._graphs = kernels_of(prediction).module.main.body, kernels_of(prediction).graphs
        self.asynchrony = asynchrony(durations.chip, options, durations.kinds)
        self._timed: dict[Block, _Timed] = {}
        for block, order in frugal_orders(prediction).items():
            self._timed[block] = self._time(block, order)
        whole = self._timed[self._main]
        self.step_seconds: float = whole.times.seconds
        self.flops: float = whole.flops
        self.slowdown_seconds: float = float(whole.busy[_SLOWDOWN])
        self.busy: dict[str, float] = {stream: float(whole.busy[stream]) for stream in (COMPUTE, LINKS, HOST)}

    @property
    def exposed_seconds(self) -> float:
        return max(self.step_seconds - self.busy[COMPUTE], 0.0)

    @property
    def is_held_back(self) -> bool:
        return self._slack is not None

    @property
    def moments(self) -> dict[Block, Moments]:
        return {block: timed.times.moments for block, timed in self._timed.items()}

    @cached_property
    def events(self) -> tuple[Event, ...]:
        found = (self._event(*each) for each in self._walk(self._main, 0.0, 1))
        return tuple(
            sorted((event for event in found if event.seconds or event.slowdown), key=lambda event: event.start)
        )

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        found = []
        for timed, kernel, start, _ in self._walk(self._main, 0.0, 1):
            if kernel.op.name == "while" and (iterations := timed.bodies[kernel][1][1]):
                start += timed.durations[kernel]
                each = sum(self._timed[body].times.seconds for body, times in timed.bodies[kernel] if times)
                found.append(Loop(start, each, iterations, kernel.op.loc.source))
        return tuple(sorted(found, key=lambda loop: loop.start))

    def computing(self) -> Iterator[tuple[Op, float]]:
        """The op in which each kernel of the compute stream ends, with the time of all its runs."""
        for timed, kernel, _, runs in self._walk(self._main, 0.0, 1):
            if kernel.stream == COMPUTE:
                yield kernel.op, timed.durations[kernel] * runs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which ui.perfetto.dev opens. No other kind of file is replaced."""
        chrome_trace.save(self.events, self.loops, path)

    def __repr__(self) -> str:
        step, waiting = format_seconds(self.step_seconds), format_seconds(self.exposed_seconds)
        return f"Schedule({len(self.events):,} events in {step}, of which {waiting} exposed)"

    def _time(self, block: Block, order: list[Kernel]) -> _Timed:
        durations = {kernel: self._durations.seconds(kernel) for kernel in order}
        synchronous = {kernel for kernel in order if self.is_synchronous(self._durations.collectives(kernel))}
        durations |= self._durations.with_prefetching(order, durations, synchronous)
        bodies = {kernel: self._bodies(kernel) for kernel in order if kernel.bodies}
        for kernel in bodies:
            durations[kernel] += self._waiting_for_launches(kernel, bodies[kernel])
        flops = sum(map(self._durations.flops, block.ops))
        busy: Counter[str] = Counter()
        for kernel, seconds in durations.items():
            busy[kernel.stream] += seconds  # type: ignore[assignment]
        whole, occupies = dict(durations), {kernel: [LINKS] for kernel in synchronous}
        for kernel, run in bodies.items():
            inside: Counter[str] = Counter()
            for body, times in run:
                timed = self._timed[body]
                whole[kernel] += times * timed.times.seconds
                flops += times * timed.flops
                inside.update({stream: times * seconds for stream, seconds in timed.busy.items()})
            occupies[kernel] = [stream for stream in (LINKS, HOST) if inside[stream]]
            busy.update(inside)
        found = (
            self._overlap(block, order, whole, occupies) if self.asynchrony.hides_latency else in_order(order, whole)
        )
        busy[_SLOWDOWN] += sum(lost for k, lost in found.slowdowns.items() if k.stream == LINKS)  # type: ignore
        return _Timed(found, durations, bodies, busy, flops)

    def _overlap(
        self, block: Block, order: list[Kernel], seconds: dict[Kernel, float], occupies: dict[Kernel, list[str]]
    ) -> Overlap:
        """XLA fixes the order, and with it the peak, without knowing that a collective slows the kernels beside it."""

        def under(slowdown: float) -> Overlap:
            budget = None if self._slack is None else Budget(order, self._graphs[block].outputs, self._slack)
            return overlap(order, seconds, occupies, slowdown, budget)

        found = under(self._durations.chip.slowdown)
        return replace(found, moments=under(0.0).moments) if found.slowdowns else found

    def computation_around(self, event: Event) -> tuple[float, float, float]:
        """In one run of a collective's block: the seconds that it waits for, that are free to run beside it, and that
        wait for it.
        """
        timed, launch = next(
            (timed, kernel)
            for timed in self._timed.values()
            for kernel in timed.durations
            if any(c is event.collectives[0] for c in self._durations.collectives(kernel))
        )
        earlier, later = {launch}, {launch}
        for kernel in reversed(timed.durations):
            earlier.update(kernel.needs if kernel in earlier else ())
        for kernel in timed.durations:
            later.update(() if later.isdisjoint(kernel.needs) else [kernel])
        seconds = {
            kernel: own + sum(times * self._timed[body].busy[COMPUTE] for body, times in timed.bodies.get(kernel, ()))
            for kernel, own in timed.durations.items()
            if kernel.stream == COMPUTE
        }
        parts = earlier, seconds.keys() - earlier - later, later
        before, beside, after = (sum(seconds.get(kernel, 0.0) for kernel in part) for part in parts)
        return before, beside, after

    def is_synchronous(self, batch: Sequence[Collective]) -> bool:
        return bool(batch) and batch[0].kind in self.asynchrony.synchronous

    def _waiting_for_launches(self, kernel: Kernel, bodies: list[tuple[Block, int]]) -> float:
        """A loop's iteration is no shorter than the host's time to launch it. That time counts as the loop's own."""
        body, iterations = bodies[-1]
        timed = self._timed[body]
        launching = launch_seconds(list(timed.durations), self._durations.chip) if kernel.op.name == "while" else 0
        return iterations * max(launching - timed.times.seconds, 0)

    def _bodies(self, kernel: Kernel) -> list[tuple[Block, int]]:
        """The blocks that a loop, a conditional or a call runs, and how often."""
        if kernel.op.name != "while":
            return [(max(kernel.bodies, key=lambda body: self._timed[body].times.seconds), 1)]
        iterations = self._iterations(kernel.op)
        tests = 0 if trip_count(kernel.op) is not None else iterations + 1  # XLA counts a known length on the host.
        return [(kernel.bodies[0], tests), (kernel.bodies[1], iterations)]

    def _iterations(self, loop: Op) -> int:
        iterations = trip_count(loop)
        if iterations is None:
            self._durations.note("the loop", loop, "runs an unknown number of times, and is counted once")
        return 1 if iterations is None else iterations

    def _walk(self, block: Block, start: float, runs: int) -> Iterator[tuple[_Timed, Kernel, float, int]]:
        timed = self._timed[block]
        for kernel, offset in timed.times.starts.items():
            yield timed, kernel, start + offset, runs
            inner = start + offset + timed.durations[kernel]
            for body, times in timed.bodies.get(kernel, ()):
                yield from self._walk(body, inner, runs * times) if times else ()
                inner += self._timed[body].times.seconds

    def _event(self, timed: _Timed, kernel: Kernel, start: float, runs: int) -> Event:
        op, batch = kernel.op, tuple(self._durations.collectives(kernel))
        if batch:
            name = action(batch[0])
        else:
            name = "host transfer" if kernel.stream == HOST else opaque_name(op) or op_name(op.name)
        waited, slowdown = timed.times.waits.get(kernel, 0.0), timed.times.slowdowns.get(kernel, 0.0)
        exposed = 0.0 if kernel.stream == COMPUTE else waited + slowdown
        work, chip = self._durations.work(kernel), self._durations.chip
        family = work.family if work else _FAMILIES[kernel.stream]
        if batch and self._durations.crosses_the_network(batch[0]):
            family = "the network"
        is_measured = work.is_measured(chip) if work else family in chip.measured
        dtype = work.dtype if work else next((value.type.dtype for value in op.results), "")
        seconds, source = timed.durations[kernel], op.loc.source
        is_memory_bound = work is not None and work.traffic.seconds(chip) > _MOSTLY * seconds
        facts = batch, dtype, family, is_measured, waited, slowdown, is_memory_bound
        return Event(name, kernel.stream, start, seconds, exposed, runs, source, *facts)
