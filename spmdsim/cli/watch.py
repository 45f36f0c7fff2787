"""`spmdsim watch`: runs a script as it is, and predicts each program that it compiles.

The script must be the first to import jax, since it may set jax's variables. Most of spmdsim imports jax too, so the
watch begins only once the script has.

To stop the script, the process ends on the spot. An exception would end only one thread, and would run each `finally`
on its way, where scripts save their state.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache, cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from spmdsim._util import files
from spmdsim._util.terminal import one_line, printable
from spmdsim.cli import colour, common, review
from spmdsim.cli.watch_saving import Saving
from spmdsim.cost import targets
from spmdsim.errors import Error, InputError
from spmdsim.frontend import startup
from spmdsim.frontend.as_main import Main
from spmdsim.frontend.script import give_devices
from spmdsim.records.failure import failure_of
from spmdsim.watching.compiles import Call
from spmdsim.watching.machine import checked_machine
from spmdsim.watching.until import Until
from spmdsim.watching.watcher import Simulated, Watched, Watcher, predicting

if TYPE_CHECKING:
    from spmdsim.cost.estimate import Cost
    from spmdsim.records.finding import Findings
    from spmdsim.watching.transcript import Transcript

_PAUSE = 30  # seconds
_IF_NONE = "If the script takes what devices there are, give it some: --devices 8."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "spmdsim watch [flags] script.py [its arguments]\n       spmdsim watch [flags] -m module [its arguments]"
    )
    parser.allow_abbrev = False  # or one of the script's flags could be an ambiguous one of ours
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file, and its own arguments")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument(
        "--dry-run", action="store_true", help="let it see the target, compute nothing large and change no file"
    )
    parser.add_argument(
        "--until", metavar="NAME|FILE:LINE", help="stop just before this jitted function, or this line's, is compiled"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="how many: the target's in a dry run, else CPUs")
    parser.add_argument(
        "--save",
        metavar="PATH",
        help="a folder for every program, or a .json or .html file for the step, or the program that sends most",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; the script's output goes to standard error")
    common.add_memory_argument(parser)
    common.add_compiler_arguments(parser)
    review.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """The script's own exit status, if that is not 0."""
    main = main_of([*(options.module or ()), *options.script], options.module is not None)
    if not options.dry_run:
        _refuse_a_late_flag(options.script)
    common.check_platform(options)
    if options.dry_run:
        options.target = checked_machine(options.target, options.platform, options.devices)
    if options.memory is not None:
        options.target = targets.load(options.target).limited_to(common.memory_limit(options))
    review.check(options)
    return (_DryWatch if options.dry_run else _RealWatch)(options).run(main)


def _refuse_a_late_flag(words: list[str]) -> None:
    """After the script, --dry-run would be the script's, which would really run and overwrite its checkpoints."""
    if "--dry-run" in words and os.path.isfile(words[0]) and not re.search(b"dry.?run", files.read_bytes(words[0])):
        raise InputError(
            f"Put --dry-run before {words[0]}, or the script really runs. If the flag is the script's own, "
            f"write `spmdsim watch -- {words[0]} --dry-run`."
        )


def main_of(words: list[str], is_module: bool) -> Main:
    if not (words := words[1:] if words[:1] == ["--"] else words):
        raise InputError("Name the script to run, as in `spmdsim watch train.py --steps 1`.")
    return (Main.of_module if is_module else Main.of_script)(words[0], words[1:])


def _copy_of(descriptor: int) -> TextIO:
    """A standard stream as it is now, whatever the script does with it."""
    return open(os.dup(descriptor), "w", encoding=sys.stdout.encoding, errors="replace")


def _flush_the_script() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError, OSError, AttributeError):  # It has closed or replaced the stream.
            stream.flush()


class _Watch:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._process = options, os.getpid()
        has_wanted = options.dry_run or options.until is not None
        self._saving = Saving(options.save, has_wanted) if options.save is not None else None
        self._until = Until(options.until, self._stop)
        self._simulated = Simulated(options.platform, options.target, common.compiler_options(options))
        self._records: list[dict[str, Any]] = []
        self._unpredicted: list[dict[str, Any]] = []
        self._failed_checks: list[str] = []
        self._has_predicted = self._has_started = False
        self._patches, self._ending = contextlib.ExitStack(), threading.RLock()

    def run(self, main: Main) -> int:
        _flush_the_script()
        with _copy_of(1) as self._out, _copy_of(2) as self._errors, self._patches:
            if self._options.json:  # It has standard output to itself.
                os.dup2(2, 1)
            self._patches.callback(startup.after_importing("jax", self._start))
            self._patches.enter_context(self._until.following())
            status = self._run(main)
            if os.getpid() != self._process:  # a child that the script forked
                return status
            with self._ending:
                return self._end(status)

    def _run(self, main: Main) -> int:
        raise NotImplementedError

    def _start(self) -> None:
        self._has_started = True

    def _close(self, status: int) -> dict[str, Any]:
        """Writes the end of the transcript, and gives what the JSON has beside the programs."""
        raise NotImplementedError

    def _stop(self) -> NoReturn:
        """On any thread. Others that get here wait for the end."""
        with self._ending:
            self._exit(lambda: self._end(0))

    def _exit(self, end: Callable[[], int]) -> NoReturn:
        status = 2
        try:
            _flush_the_script()
            for descriptor in (1, 2):  # Its other threads may still be printing.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            for child in multiprocessing.active_children():
                child.kill()
            status = end() if os.getpid() == self._process else 0
        except BrokenPipeError:
            status = 141
        except BaseException as error:
            said = str(error) if isinstance(error, Error) else repr(error)
            print(printable(f"spmdsim watch: {said}"), file=self._errors, flush=True)
        finally:
            os._exit(status)

    @cached_property
    def _transcript(self) -> Transcript:
        from spmdsim.watching.transcript import Transcript

        return Transcript(self._write)

    def _write(self, said: str) -> None:
        """After what the script has printed so far."""
        if not self._options.json:
            if not self._options.dry_run:  # Its script has been flushed, and may be held in the middle of a print.
                _flush_the_script()
            colour.show(said, self._out)

    def _on_plan(self, watched: Watched, seen: review.Review, is_shown: bool = True) -> None:
        from spmdsim.records.finding import Findings

        options, call = self._options, watched.call
        self._has_predicted = True
        is_searched = not watched.is_eager and (is_shown or options.json) and "any" not in options.allow
        found = seen.findings() if is_searched else Findings()
        if options.json:
            self._records.append(_named(call) | seen.to_json() | {"findings": [each.to_json() for each in found]})
        elif is_shown and options.dry_run:
            self._transcript.step(seen.plan, seen.answer(found))
        elif is_shown:
            self._transcript.program(call, seen.plan, found, lambda: _told(seen, found, is_searched))
        if not watched.is_eager:
            self._failed_checks += [f"{finding.id} in {call.name}" for finding in seen.failures()]
        if self._saving:
            self._saving.add(watched, seen)

    def _on_failure(self, call: Call, reason: str) -> None:
        self._unpredicted.append(_named(call) | {"reason": reason})

    def _end(self, status: int) -> int:
        options, until = self._options, self._until
        if not self._has_started:
            if status and not options.json:  # It failed, or printed its usage, before it got to JAX.
                return status
            import jax  # noqa: F401
        with predicting:
            more = self._close(status)
        if options.json:
            everything = {"programs": self._records, "unpredicted": self._unpredicted} | more
            print(json.dumps(everything, indent=2), file=self._out, flush=True)
        problems = self._saving.end() if self._saving else []
        if until.wanted is not None and not until.is_met:
            problems.append(until.never_met())
        if options.fail_on and (self._unpredicted or not self._has_predicted):
            missed = ", ".join(each["name"] for each in self._unpredicted) or (
                "a step" if options.dry_run else "any program"
            )
            problems.append(f"--fail-on could not check {missed}.")
        failed = [f"--fail-on met {', '.join(self._failed_checks)}."] if self._failed_checks else []
        for said in (*failed, *problems):
            print(printable(f"spmdsim watch: {said}"), file=self._errors, flush=True)
        return status or len(failed) or (2 if problems else 0)


class _RealWatch(_Watch):
    def _run(self, main: Main) -> int:
        give_devices(self._options.devices)
        return main.run()

    def _start(self) -> None:
        def on_plan(watched: Watched) -> None:
            self._on_plan(watched, review.Review(watched.plan, self._options))

        def on_failure(call: Call, reason: str) -> None:
            self._on_failure(call, reason)
            self._transcript.failure(call, reason)

        super()._start()
        self._watcher = Watcher(on_plan, on_failure, self._until, self._simulated)
        self._patches.enter_context(self._watcher.watching())

    def _close(self, status: int) -> dict[str, Any]:
        warning = self._watcher.questions.warning(common.target_of(self._options))
        self._transcript.close(warning, self._until.ending, if_none=_IF_NONE)
        return {"warning": warning} if warning else {}


class _DryWatch(_Watch):
    """Its main thread can write no file ever again, so the process always ends here, and another thread saves."""

    def _run(self, main: Main) -> NoReturn:
        from spmdsim.watching.dry_run.guard import guarding_files
        from spmdsim.watching.dry_run.sandbox import Worker

        self._scribe = Worker()
        if hasattr(signal, "SIGURG"):
            signal.signal(signal.SIGURG, self._pause)
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # It cleans up after the loader's workers.
        self._overlay = self._patches.enter_context(guarding_files(for_good=True))
        status = main.run()
        if os.getpid() == self._process:
            atexit._run_exitfuncs()
        with self._ending:
            self._exit(lambda: self._end(status))

    def _start(self) -> None:
        from spmdsim.watching.dry_run.run import DryRun

        super()._start()
        self._dry_run = DryRun(self._simulated, self._options.devices, self._until)
        self._patches.enter_context(self._dry_run.running())

    def _pause(self, _: int, frame: FrameType | None) -> None:
        """Holds the main thread while another ends the run. Not for good: it may have a lock that the answer needs."""
        is_importing = any("importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if self._until.ending and not is_importing and not predicting._is_owned():  # type: ignore[attr-defined]
            time.sleep(_PAUSE)

    def _end(self, status: int) -> int:
        if threading.current_thread() is not threading.main_thread() and hasattr(signal, "SIGURG"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

        def end_and_clean() -> int:
            with self._overlay.lifted(), contextlib.ExitStack() as afterwards:
                afterwards.callback(self._overlay.discard)
                return _Watch._end(self, status)

        return self._scribe.do(end_and_clean)

    def _close(self, status: int) -> dict[str, Any]:
        from spmdsim.watching.dry_run.answer import Answer, Priced

        review_of = cache(lambda plan: review.Review(plan, self._options))
        answer = Answer(
            self._dry_run, self._overlay.held_back, lambda plan: cast("Cost", review_of(plan).cost), bool(status)
        )

        def show(each: Priced) -> None:
            is_step = each is answer.step
            self._on_plan(each.watched._replace(is_wanted=is_step), review_of(each.watched.plan), is_step)

        ending = self._until.ending or _ending(status, answer.advice)
        answer.tell(self._transcript, show, ending)
        for failure in answer.failures:
            self._on_failure(*failure)
        self._has_predicted = answer.name is not None
        return {"step": answer.name, "ending": ending, "held_back": answer.held_back}


def _told(seen: review.Review, found: Findings, is_searched: bool) -> str:
    if seen.cost and is_searched:
        return seen.answer(found)
    return "\n\n".join([seen.summary(alone=False, with_findings=is_searched), *(f"! {finding}" for finding in found)])


def _ending(status: int, advice: Callable[[BaseException], str | None]) -> str:
    error = getattr(sys, "last_value", None)
    if not status:
        return "The script ran to its end."
    if error is None:
        return f"The script exited with status {status}."
    said = one_line(failure_of(error)).rstrip(".")
    if isinstance(error, Error):
        return f"The script failed: {said}."
    return " ".join(filter(None, [f"The script {said}.", advice(error)]))


def _named(call: Call) -> dict[str, Any]:
    return {"name": call.name, "called_at": {"file": call.source.file, "line": call.source.line}}
