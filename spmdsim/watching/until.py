"""Where a watch is to stop: at a jitted function, by its name, or at a line, such as `train.py:80`.

At a line, it stops before the program that the line compiles. A line inside a jitted function, or its `def`, stands
for that function. After a line that compiles nothing, it stops when the line is done.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from spmdsim._util.jax_version import relying_on_jax
from spmdsim._util.terminal import one_line
from spmdsim.errors import InputError
from spmdsim.records.units import listed_names
from spmdsim.watching.compiles import Compile


class Stop(SystemExit):
    """Ends a block that is watched. No `except Exception` catches it, and a thread dies of it quietly."""


class Until:
    """`stop` does not return. It is called again by any thread that gets to JAX afterwards."""

    def __init__(self, wanted: str | None, stop: Callable[[], None]) -> None:
        self.wanted, self._stop = wanted, stop
        self.ending: str | None = None
        """Why it has stopped, as a sentence."""
        self.is_met = False
        self._names: dict[str, None] = {}
        self._thread_at_the_line: int | None = None
        place = re.fullmatch(r"(.+):(\d+)", wanted or "")
        self._file, self._line = (os.path.normpath(place[1]), int(place[2])) if place else ("", 0)
        if os.path.isfile(self._file):
            self._file = os.path.abspath(self._file)
            if _statement_at(self._file, self._line) is None:
                raise InputError(f"There is no code at {wanted}. Name the line that calls the step.")

    def is_met_by(self, compile: Compile) -> bool:
        name = compile.name
        self._names[name] = None
        if self._file:
            return self._thread_at_the_line == threading.get_ident() and not compile.is_eager
        return self.wanted in (name, f"jit({name})", f"jit_{name}")  # as in Python, JAX's logs and XLA's dumps

    def stop(self, ending: str) -> None:
        self.ending = self.ending or ending
        self._stop()

    def stop_before(self, name: str) -> None:
        self.is_met = True
        self.stop(f"Stopped before compiling {one_line(name)}.")

    def stay_stopped(self) -> None:
        if self.ending:
            self._stop()

    def never_met(self) -> str:
        """The programs that set things up come first, so the last are named."""
        if self._file:
            return f"Nothing was compiled at {self.wanted}. Name a line that the script reaches, or a function."
        others = f"It compiled {listed_names([*reversed(self._names)])}." if self._names else "Nothing was."
        return f"No program called {self.wanted} was compiled. {others}"

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follows the file's lines as a debugger does, if a line is wanted."""
        with contextlib.ExitStack() as undo:
            if self._file:
                undo.callback(sys.settrace, sys.gettrace())
                undo.callback(threading.settrace, threading.gettrace())
                threading.settrace(self._on_call)
                sys.settrace(self._on_call)
                for frame, _ in traceback.walk_stack(None):  # those that are running already
                    if follow := self._on_call(frame):
                        undo.callback(setattr, frame, "f_trace", frame.f_trace)
                        frame.f_trace = follow
            yield

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if not _is_named(code.co_filename, self._file) or self.ending:
            return None
        if not (statement := _statement_at(code.co_filename, self._line)):
            return None
        is_the_function = code.co_name == statement.function and code.co_firstlineno in statement.lines
        has_begun = False

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal has_begun
            is_there = is_the_function if statement.function else frame.f_lineno in statement.lines
            if is_there and event == "line" and self._thread_at_the_line is None:
                has_begun, self._thread_at_the_line = True, threading.get_ident()
            elif has_begun and (event == "return" or not is_there) and not _is_tracing():
                self.is_met = True
                self.stop(f"Stopped after {self.wanted}, which compiles nothing new.")
            return on_line

        return on_line


class _Statement(NamedTuple):
    lines: range
    """Without those of its body."""
    function: str | None
    """The name that it defines, if it is a `def`."""


@lru_cache(maxsize=8)
def _statement_at(file: str, line: int) -> _Statement | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # Running it will say so.
        return _Statement(range(line, line + 1), None)
    found = None
    for node in ast.walk(tree):  # outermost first
        if isinstance(node, ast.stmt):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            last = max(node.lineno, node.body[0].lineno - 1) if hasattr(node, "body") else node.end_lineno or first
            if first <= line <= last:
                found = _Statement(range(first, last + 1), node.name if isinstance(node, ast.FunctionDef) else None)
    return found


@lru_cache(maxsize=4096)
def _is_named(file: str, wanted: str) -> bool:
    return file.endswith(os.sep + wanted) or os.path.realpath(file) == os.path.realpath(wanted)


@relying_on_jax()
def _is_tracing() -> bool:
    return "jax" in sys.modules and not sys.modules["jax._src.core"].trace_state_clean()
