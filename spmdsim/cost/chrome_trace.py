"""A schedule in Chrome's trace event format, which ui.perfetto.dev opens. Each stream is a thread, in microseconds."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from spmdsim._util import files
from spmdsim.cost.events import Event, Loop
from spmdsim.errors import InputError

_TRACKS = ("loops", "compute", "links", "host")
_OPENING = '{"generator": "spmdsim"'


def save(events: Iterable[Event], loops: Iterable[Loop], given: str | os.PathLike[str]) -> None:
    path = files.as_path(given)
    if path.is_file() and (old := files.read_bytes(path)).strip() and not old.startswith(_OPENING.encode()):
        raise InputError(f"{path} exists, and is not a trace that spmdsim wrote. To save there, delete it first.")
    lines = ",\n".join(map(json.dumps, _entries(events, loops)))
    files.write_text(path, f'{_OPENING}, "format": 1, "traceEvents": [\n{lines}\n]}}\n')


def _entries(events: Iterable[Event], loops: Iterable[Loop]) -> Iterator[dict[str, Any]]:
    """A loop spans all its iterations, and the first of them is shown in full."""
    for number, track in enumerate(_TRACKS, 1):
        yield {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": track}}
    for loop in loops:
        name = f"{loop.iterations} iterations"
        yield _span(name, "loops", loop.start, loop.seconds * loop.iterations, line=str(loop.source))
    for event in events:
        details = {"line": str(event.source), "runs": event.runs, "exposed µs": event.exposed * 1e6}
        yield _span(event.name, event.stream, event.start, event.lasts, **details)


def _span(name: str, track: str, start: float, seconds: float, **details: Any) -> dict[str, Any]:
    """In whole nanoseconds, so that rounding makes no two spans of a track overlap."""
    first, last = round(start * 1e9), round((start + seconds) * 1e9)
    place = {"pid": 1, "tid": _TRACKS.index(track) + 1, "ts": first / 1e3, "dur": (last - first) / 1e3}
    return {"ph": "X", "name": name, **place, "args": details}
