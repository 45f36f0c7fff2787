"""Users' text on a terminal, which would obey an escape character in a scope's name instead of showing it."""

from __future__ import annotations

import io
import re
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters spelt out, as in `\\x1b`. Line ends and tabs stay."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(text: str) -> str:
    """Likewise, for a name, which must not start a line of its own either."""
    return text if text.isprintable() else printable(text).replace("\n", r"\n").replace("\t", r"\t")


class Printable(io.TextIOBase):
    """A stream that passes on only `printable` text."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()
