"""`spmdsim.watch`, for a block of code."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from spmdsim.analysis.names import helpers
from spmdsim.compiler.flags import checked_flags
from spmdsim.errors import InputError
from spmdsim.frontend.lowering import platform_name
from spmdsim.plan import Plan, implied_platform
from spmdsim.records.finding import Findings
from spmdsim.report import text
from spmdsim.report.screen import screen
from spmdsim.search.findings import findings
from spmdsim.watching.machine import checked_machine
from spmdsim.watching.transcript import Transcript
from spmdsim.watching.until import Stop, Until
from spmdsim.watching.watcher import Simulated, Watched, Watcher

_IF_NONE = "Shard its arguments over a mesh; spmdsim.force_host_devices(8) makes the devices."


@contextlib.contextmanager
def watch(
    *,
    until: Any = None,
    platform: str | None = None,
    target: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
    dry_run: bool = False,
    devices: int | None = None,
) -> Iterator[list[Plan]]:
    """A plan for each distinct program for several devices that JAX compiles or runs in the block, in order.

    Each is printed as it comes, unless `quiet`. `until` is a function, its name or a line such as "train.py:80", and
    ends the block just before that program is compiled. A `target` adds times, and implies a platform. The other
    options are those of `predict`.

    In a `dry_run` the block sees so many `devices` of the target, computes nothing large and changes no file. Its plans
    come when it ends, with the step first.
    """
    platform_name(platform), implied_platform(target), checked_flags(compiler_options)  # Refused now, if at all.
    if devices is not None and not dry_run:
        raise InputError("Only a dry run has devices of its own. Add dry_run=True, or use spmdsim.force_host_devices.")
    simulated = Simulated(platform, checked_machine(target, platform, devices) if dry_run else target, compiler_options)
    plans: list[Plan] = []
    transcript = Transcript(lambda said: None if quiet else print(said, end="", flush=True))
    failures = Transcript(sys.stderr.write) if quiet else transcript

    def show(watched: Watched) -> None:
        if not quiet:
            _show(watched, simulated.target, transcript, dry_run)

    with _stopping_this_thread() as stop:
        end = Until(until if until is None else str(getattr(until, "__name__", until)), stop)
        if dry_run:
            following = _dry_run(simulated, devices, end, plans, show, transcript, failures)
        else:
            following = _real_run(simulated, end, plans, show, transcript, failures)
        try:
            with following, end.following():
                yield plans
        except Stop:
            if not end.ending:  # It is for a watch around this one.
                raise
    if end.wanted is not None and not end.is_met:
        raise InputError(end.never_met())


@contextlib.contextmanager
def _real_run(
    simulated: Simulated,
    until: Until,
    plans: list[Plan],
    show: Callable[[Watched], None],
    transcript: Transcript,
    failures: Transcript,
) -> Iterator[None]:
    def on_plan(watched: Watched) -> None:
        plans.append(watched.plan)
        show(watched)

    watcher = Watcher(on_plan, failures.failure, until, simulated)
    try:
        with watcher.watching():
            yield
    finally:
        transcript.close(watcher.questions.warning(simulated.target), until.ending, if_none=_IF_NONE)


@contextlib.contextmanager
def _dry_run(
    simulated: Simulated,
    devices: int | None,
    until: Until,
    plans: list[Plan],
    show: Callable[[Watched], None],
    transcript: Transcript,
    failures: Transcript,
) -> Iterator[None]:
    from spmdsim.watching.dry_run.answer import Answer
    from spmdsim.watching.dry_run.guard import guarding_files
    from spmdsim.watching.dry_run.run import DryRun

    run = DryRun(simulated, devices, until)
    with guarding_files() as overlay, run.running():
        try:
            yield
        finally:
            has_failed = isinstance(sys.exception(), Exception)
            with overlay.lifted():
                answer = Answer(run, overlay.held_back, lambda plan: plan.cost(simulated.target), has_failed)
                plans += [each.watched.plan for each in answer.programs]
                for failure in answer.failures if failures is not transcript else ():
                    failures.failure(*failure)
                answer.tell(transcript, lambda each: show(each.watched) if each is answer.step else None, until.ending)


@contextlib.contextmanager
def _stopping_this_thread() -> Iterator[Callable[[], None]]:
    """Gives a function that raises `Stop` where it is called.

    A signal carries that from another thread to the main one, which may be waiting for the other's result.
    """
    main, is_told = threading.main_thread(), threading.Event()
    can_signal = threading.current_thread() is main and hasattr(signal, "SIGURG")

    def stop() -> None:
        if can_signal and not is_told.is_set():
            is_told.set()
            if threading.current_thread() is not main:
                signal.pthread_kill(main.ident or 0, signal.SIGURG)
        raise Stop

    def on_signal(*_: object) -> None:
        if is_told.is_set():
            raise Stop

    with contextlib.ExitStack() as undo:
        if can_signal:
            undo.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, on_signal))
        yield stop


def _show(watched: Watched, target: Any, transcript: Transcript, is_the_step: bool) -> None:
    plan = watched.plan if watched.plan._prediction.options.platform == "cpu" else watched.plan.optimized()
    prediction, cost = plan._prediction, None if target is None else plan.cost(target)
    found = Findings() if watched.is_eager else findings(prediction, target=cost)

    def told() -> str:
        if cost and (is_the_step or not watched.is_eager):
            return screen(cost, found, helpers(prediction), full=False)
        table = text.summary(prediction, allow="any", target=cost, alone=False) if watched.is_eager else None
        return "\n\n".join([table or text.table(prediction, alone=False), *(f"! {finding}" for finding in found)])

    if is_the_step:
        transcript.step(plan, told())
    else:
        transcript.program(watched.call, plan, found, told)
