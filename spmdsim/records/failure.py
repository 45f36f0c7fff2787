"""An exception from a user's code, as a table or a last line shows it."""

from __future__ import annotations

import traceback

from spmdsim.errors import Error
from spmdsim.records.source import Frame, Source

_LONGEST_REASON = 300


def failure_of(error: BaseException) -> str:
    """In one line, with the user's own line if the error passed through one."""
    message = " ".join(str(error).split())
    message = message[:_LONGEST_REASON] + "…" if len(message) > _LONGEST_REASON else message
    if isinstance(error, Error):
        return message
    frames = reversed(traceback.extract_tb(error.__traceback__))
    own = Source(tuple(Frame(frame.filename, frame.lineno or 0, frame.name) for frame in frames)).own_frames
    place = f" at {Source(own[:1])}" if own else ""
    return f"raised {type(error).__name__}{place}" + (f": {message}" if message else "")
