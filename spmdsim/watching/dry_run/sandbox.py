"""Refuses the writes that do not come through the overlay: those of native code, and of other programs.

On Linux the kernel does that, by Landlock, which needs no privileges. It binds one thread and all that the thread
starts, for good. So the command binds its main thread, and keeps one free to save its results. A block can bind only
the programs that it starts. Where the main thread is not bound, Python's audit events at least stop Python's own
functions that were imported by name before the overlay covered them.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import errno
import functools
import os
import queue
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from spmdsim.watching.dry_run.files import WRITING
from spmdsim.watching.dry_run.overlay import Overlay
from spmdsim.watching.patches import Patches

T = TypeVar("T")

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Linux's system calls
_NO_NEW_PRIVILEGES = 38
_WRITE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 0b10, 0b1_1111_1111_0000, 1 << 13, 1 << 14
_CHANGES = {  # How many of each event's arguments are paths that change, after how many that do not.
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), (0, 1)),
    **dict.fromkeys(("os.link", "os.symlink"), (1, 2)),
    "os.rename": (0, 2),
    "open": (0, 1),
}
_audited: list[Overlay] = []


def bind_this_thread(scratch: str) -> bool:
    """Whether the system could. Afterwards it can write only in `scratch`, and to devices."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    if (version := libc.syscall(_CREATE_RULESET, None, 0, 1)) < 1:
        return False
    rights = _WRITE | _REMOVE_OR_MAKE | (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in filter(os.path.isdir, (scratch, "/dev", "/proc")):
        opened = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    is_bound = libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0 and libc.syscall(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return is_bound


class Worker:
    """A thread that does what it is handed, with the rights that its maker had at the time."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="spmdsim", daemon=True).start()

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def do(self, job: Callable[[], T]) -> T:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put((future, job))
        return future.result()

    def close(self) -> None:
        self._jobs.put(None)


def refuse_what_can_be_seen(patches: Patches, overlay: Overlay) -> None:
    """For a process whose main thread is not bound."""
    _listen()
    _audited.append(overlay)
    patches.callback(_audited.remove, overlay)

    @patches.around(os, "system")
    @patches.around(subprocess.Popen, "__init__")
    def start_bound(original: Any, *args: Any, **options: Any) -> Any:
        def bind_and_start() -> Any:
            with overlay.lifted():
                bind_this_thread(overlay.scratch)
                return original(*args, **options)

        worker = Worker()
        try:
            return worker.do(bind_and_start)
        finally:
            worker.close()


@functools.cache
def _listen() -> None:
    """Python cannot remove an audit hook. This one does nothing between dry runs."""

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if _audited and event in _CHANGES and (event != "open" or args[2] & WRITING):
            for path in args[slice(*_CHANGES[event])]:
                if _audited[-1].covered(path, follow=event == "open"):
                    raise PermissionError(errno.EACCES, "A dry run changes no file", path)

    sys.addaudithook(on_event)
