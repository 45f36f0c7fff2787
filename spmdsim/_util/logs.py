"""Text that has been through a log, where something stands before each line.

    [rank0]: 09:14:51.120 HloModule jit_step          HloModule jit_step
    [rank1]: 09:14:51.120 HloModule jit_step    ->
    [rank0]: 09:14:51.121 ENTRY main {                ENTRY main {

The first line shows what a prefix looks like. Its numbers may change from line to line, but not that of the process.
"""

from __future__ import annotations

import re
from itertools import islice

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_NUMBERED = r"\w*\d\w*"
_PROCESS = r"(?i:rank|default|task|worker|host|process|node|pid)[ =:_-]{0,2}\d+|^ *\d+:(?!\d)|^\[\d+,\d+\]"
_LONGEST_PREFIX = 300


def without_colours(text: str) -> str:
    """Without a terminal's escape codes."""
    return _COLOUR.sub("", text)


def without_prefixes(text: str, start: re.Pattern[str]) -> str:
    """`start` finds where the logged text begins. Other lines are left blank, so that numbers stay true."""
    found = start.search(text)
    if found is None:
        return text
    begin = text.rfind("\n", 0, found.start()) + 1
    prefix = text[begin : found.start()]
    if not prefix.strip() or len(prefix) > _LONGEST_PREFIX:
        return text
    lines = text.split("\n")
    following = islice(filter(str.strip, lines[text.count("\n", 0, begin) + 1 :]), 2)
    if not any(map(_like(prefix, same_process=False).match, following)):  # one message of many lines
        return text[:begin] + text[found.start() :]
    own = _like(prefix, same_process=True)
    return "\n".join(line[matched.end() :] if (matched := own.match(line)) else "" for line in lines)


def _like(prefix: str, *, same_process: bool) -> re.Pattern[str]:
    def pattern(piece: re.Match[str]) -> str:
        if piece["process"]:
            return re.escape(piece[0]) + r"(?!\d)" if same_process else re.sub(r"\d+", r"\\d+", re.escape(piece[0]))
        return r"\w++" if piece["numbered"] else r"\s++" if piece[0].isspace() else re.escape(piece[0])

    pieces = rf"(?P<process>{_PROCESS})|(?P<numbered>{_NUMBERED})|\s+|."
    return re.compile(r"\s*?" + re.sub(pieces, pattern, prefix.strip()) + (" ?" if prefix[-1].isspace() else ""))
