"""Places in the user's code, and the source that the report shows: the lines that made ops, and a few around them.

Both are numbered as they are met, so that everything else in the page can refer to one by its number.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from spmdsim.analysis.names import fold_numbers, lines_of
from spmdsim.records.source import Frame, Source, file_label

_ABOVE, _BELOW, _BRIDGED, _LONGEST = 12, 2, 4, 400


class Place(NamedTuple):
    """`folded` is the `scope` of any layer. `lines` are the ids of its line and of its callers, innermost first."""

    label: str
    scope: str
    folded: str
    phase: str
    lines: tuple[int, ...]


class Places:
    """A place is seen from outside the helpers in `skip`, so that a wrapped constraint is on its caller's line."""

    def __init__(self, sources: Iterable[Source], skip: frozenset[str]) -> None:
        """The callers that all `sources` share are not the program but the script that traced it, and are left out."""
        stacks = {stack for stack in {source.stack for source in sources} if Source(stack).own_frames}
        deepest = max(map(len, stacks), default=0)
        whole = [stack for stack in stacks if len(stack) < deepest] or stacks  # JAX cuts long stacks short
        self._outside = set.intersection(*map(set, whole)) if whole else set()
        self.skip = skip
        self._numbers: dict[Place, int] = {}
        self._stacks: dict[tuple[Frame, ...], tuple[str, tuple[int, ...]]] = {}
        self._lines: dict[tuple[str, int], tuple[int, Frame]] = {}

    def of(self, source: Source) -> Place:
        (label, lines), scope = self._seen(source.stack), source.scope
        return Place(label, scope, fold_numbers(scope), source.phase, lines)

    def number(self, source: Source) -> int:
        return self._numbers.setdefault(self.of(source), len(self._numbers))

    def line(self, source: Source) -> int:
        """The id of its line, or -1 if that is unknown."""
        return next(iter(self._seen(source.stack)[1]), -1)

    def table(self) -> list[Place]:
        return list(self._numbers)

    def files(self) -> list[dict[str, Any]]:
        """Each file's rows are (number, text, id). Context has the id -1, and a gap has the number 0."""
        by_file: dict[str, dict[int, tuple[int, Frame]]] = {}
        for (file, number), line in self._lines.items():
            by_file.setdefault(file, {})[number] = line
        return [_excerpt(file, lines) for file, lines in by_file.items()]

    def _seen(self, stack: tuple[Frame, ...]) -> tuple[str, tuple[int, ...]]:
        if stack not in self._stacks:
            seen = Source(stack).skipping(self.skip)
            callers = (frame for frame in seen.own_frames if frame not in self._outside)
            ids = (
                self._lines.setdefault((frame.file, frame.line), (len(self._lines), frame))[0]
                for frame in (*reversed(seen.shown_frames), *callers)
            )
            self._stacks[stack] = str(seen) if stack else "", tuple(dict.fromkeys(ids))
        return self._stacks[stack]


def _around(number: int, text: list[str]) -> Iterator[int]:
    """Up to the start of the function if that is near, and down to the end of the paragraph."""
    if not 0 < number <= len(text):
        return
    for n in range(number, max(number - _ABOVE, 0), -1):
        yield n
        if text[n - 1].lstrip().startswith("def ") or text[n - 1][:1].strip():
            break
    for n in range(number + 1, min(number + _BELOW, len(text)) + 1):
        if not text[n - 1].strip():
            break
        yield n


def _excerpt(file: str, lines: dict[int, tuple[int, Frame]]) -> dict[str, Any]:
    """A line that is not at hand is stood in for by the name of its function."""
    text = lines_of(file)
    rows: list[tuple[int, str, int]] = []
    for number in sorted({*lines, *(n for line in lines for n in _around(line, text))}):
        last = rows[-1][0] if rows and text else number - 1
        if number - last > _BRIDGED:
            rows.append((0, "", -1))
            last = number - 1
        for n in range(last + 1, number + 1):
            line_id, frame = lines.get(n, (-1, Frame(file, n)))
            code = text[n - 1].rstrip() if 0 < n <= len(text) else frame.function and f"in {frame.function}"
            rows.append((n, code[:_LONGEST], line_id))
    name = file if file.endswith(label := file_label(file)) else label
    return {"path": name, "found": bool(text), "lines": rows}
