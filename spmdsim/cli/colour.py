"""Colour for an answer that goes to a terminal. It is laid over the plain text, so both say the same."""

from __future__ import annotations

from typing import TextIO

from spmdsim._util.terminal import Printable, printable

_STYLES = {
    r"(?m)^ *(step|memory|bound|change)(?=  )|^ +Fix:": "bold",
    r"(?<=step    )\S+ \w+": "bold cyan",
    r"\bfits in \S+ \w+": "green",
    r"\bDOES NOT FIT\b|\b[Nn]ot predicted\b": "bold red",
    r"(?m)^ *! .*|a close call|^ *Caveat:": "yellow",
    r"(?m)^ *time +share .*": "underline",
    r"(?m)^ *(\.\.\. and|Each row is|Simulating|--full) .*": "dim",
}


def show(text: str, stream: TextIO) -> None:
    """Writes the text as it is. Its own control characters are spelt out."""
    terminal = stream.stream if isinstance(stream, Printable) else stream
    if terminal.isatty():
        from rich.console import Console
        from rich.text import Text

        styled = Text(printable(text))
        for pattern, style in _STYLES.items():
            styled.highlight_regex(pattern, style)
        Console(file=terminal).print(styled, end="", soft_wrap=True)
    else:
        stream.write(printable(text))
    stream.flush()
