"""A script that has stopped calling programs, which `settling.py` would therefore never see again.

waiting        for a request, a key press or a file that no other host will write        it is stopped
spelling out   placeholders in NumPy, as in `np.asarray(weights).astype("float16")`      it is stopped
working        on its data, or tracing a large model                                     the user is told where
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback

from spmdsim._util.terminal import printable
from spmdsim.records.units import format_bytes
from spmdsim.watching.compiles import source_of
from spmdsim.watching.until import Stop, Until

_SECONDS, _POLL = 60, 0.1
_BUSY = 0.01  # of one core
_FILLED = 2 << 30  # bytes of memory and disk


class Stalls:
    """`factor` makes it bear so many times more."""

    def __init__(self, until: Until, factor: int) -> None:
        self._until, self._factor, self._thread = until, factor, threading.get_ident()
        self._read = self._filled_before = 0
        self._has_moved, self._is_over = True, threading.Event()

    def on_program(self, is_eager: bool) -> None:
        self._has_moved = True
        if not is_eager:  # Saving weights may gather each with an eager op.
            self._read = 0

    def on_placeholder(self, size: int) -> None:
        """The script has been handed one as a NumPy array."""
        if not self._read:
            self._filled_before = _filled()
        self._read += size

    def start(self) -> None:
        threading.Thread(target=self._watch, name="spmdsim", daemon=True).start()

    def close(self) -> None:
        self._is_over.set()

    def _watch(self) -> None:
        since, used, idle, is_told = time.monotonic(), time.process_time(), 0, False
        with contextlib.suppress(Stop):
            while not self._is_over.wait(_POLL) and not self._until.ending:
                if (read := self._read) and min(read, _filled() - self._filled_before) > _FILLED * self._factor:
                    self._stop(f"which was copying {format_bytes(read)} of placeholders into real memory or files")
                if self._has_moved:
                    since, used, idle, self._has_moved = time.monotonic(), time.process_time(), 0, False
                elif (seconds := time.monotonic() - since) > _SECONDS:
                    idle = idle + 1 if time.process_time() - used < _BUSY * seconds and not self._has_help() else 0
                    if idle >= self._factor:
                        self._stop(f"which had done nothing but wait for {idle * _SECONDS:,} s")
                    if not is_told:
                        said = f"Still at {self._place()}, with no program for {_SECONDS} s. Ctrl-C ends the dry run."
                        print(printable(f"spmdsim: {said}"), file=sys.stderr, flush=True)
                    since, used, is_told = time.monotonic(), time.process_time(), True

    def _stop(self, why: str) -> None:
        advice = "" if self._until.wanted else " To go on to a later program, name it in --until."
        self._until.stop(f"Stopped the script at {self._place()}, {why}.{advice}")

    def _place(self) -> str:
        return str(source_of(sys._current_frames().get(self._thread)))

    def _has_help(self) -> bool:
        """Whether it may be waiting for a program that it started, or for the user of a debugger."""
        with contextlib.suppress(ChildProcessError, AttributeError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
        frames = traceback.walk_stack(sys._current_frames().get(self._thread))
        return any(frame.f_globals.get("__name__") in ("bdb", "pdb", "pydevd") for frame, _ in frames)


def _filled() -> int:
    """The most memory that this process has had, and all that it has written to disk."""
    if sys.platform == "win32":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) + 512 * usage.ru_oublock
