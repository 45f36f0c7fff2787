"""The answer on one screen of a terminal: the facts of `overview`, the dearest lines, the findings and the needs."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from spmdsim._util.terminal import printable
from spmdsim.cost.estimate import Cost
from spmdsim.records.columns import aligned
from spmdsim.records.finding import Finding, Findings
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.report import overview

WIDTH = 98  # A watch indents it by two.
_LINES, _NOTES, _NAMED = 7, 2, 3
_ROOM = 17  # Lines for the findings, the needs and the caveats.
_ONE_NEED = 3  # A step that does not fit is always told what fills the memory most.
_LONGEST_PLACE = 32
_NOTHING = 1e-3
_LEGEND = "Each row is a line of your code, over all layers. It waits when nothing hides its collectives."


def opening(cost: Cost, found: Findings) -> str:
    lines = (_wrapped(fact.text, f"{fact.label:8}") for fact in overview.facts(cost, found))
    return printable("\n".join(lines))


def screen(cost: Cost, found: Findings, skip: frozenset[str], *, full: bool) -> str:
    """Only a `full` one lists every line, finding and caveat."""
    dear = overview.dearest_lines(cost, skip)
    notes = [f"Caveat: {caveat}" for caveat in cost._finished.caveats]
    notes += [f"In the estimate, {note}." for note in cost.unpriced]
    if not full and len(notes) > _NOTES + 1:
        notes[_NOTES:] = [f"... and {len(notes) - _NOTES} more caveats."]
    best = overview.best(cost, found)
    caveats = "\n".join(_wrapped(note, "", "  ") for note in notes)
    room = math.inf if full else _ROOM - _height(caveats)
    told = list(_findings(sorted(found, key=lambda finding: finding is not best), room))
    sections = [
        opening(cost, found),
        "\n".join(_table(dear, cost.step_seconds, len(dear) if full else _LINES)),
        *told,
        _needs(found.needs, max(room - 1 - sum(map(_height, told)), 0 if cost.fits else _ONE_NEED)),
        caveats,
        _machine(cost),
    ]
    return printable("\n\n".join(filter(None, sections)))


def _machine(cost: Cost) -> str:
    """Where the figures hold, and what the step sends."""
    count = sum(c.runs for c in cost.collectives)
    sent = f" Each sends {format_bytes(cost.bytes_sent)} in {counted(count, 'collective')}." if count else ""
    trust = f" {cost.measured_share:.0%} of the step is priced by models that were measured on this chip."
    return _wrapped(f"Estimates for each device on {cost.placement}{cost.target.doubt}.{sent}{trust}", "")


def _table(dear: Sequence[overview.DearLine], step_seconds: float, most: int) -> Iterator[str]:
    if not dear:
        return
    shown = dear if len(dear) <= most + 1 else dear[:most]
    rows: list[Sequence[str]] = [("time", "share", "computes", "waits", "where", "mostly")]
    for line in shown:
        parts = (
            format_seconds(part) if part > _NOTHING * line.seconds else "" for part in (line.computing, line.waiting)
        )
        share = f"{line.seconds / step_seconds:.0%}"
        rows.append((format_seconds(line.seconds), share, *parts, _place(line.where, _LONGEST_PLACE), line.what))
    yield from map(_cut, aligned(rows, ">>>>", gap=2))
    if rest := dear[len(shown) :]:
        yield f"... and {len(rest):,} cheaper lines, {format_seconds(sum(line.seconds for line in rest))} in all."
    yield _LEGEND


def _place(where: str, width: int) -> str:
    """A long scope keeps its end, which says most."""
    line, _, scope = where.partition(" (")
    room = max(width - len(line) - 2, 8)
    return f"{line} (…{scope[1 - room :]}" if len(scope) > room else where


def _cut(row: str) -> str:
    """Drops the last of the things that it lists, if it is too long."""
    while len(row) > WIDTH and ", " in row[-WIDTH // 2 :]:
        row = row.rpartition(", ")[0]
    return row if len(row) <= WIDTH else f"{row[: WIDTH - 1]}…"


def _findings(found: Iterable[Finding], room: float) -> Iterator[str]:
    """The first is always told whole. Once the room is used up, each gets a line."""
    brief = []
    for rank, finding in enumerate(found):
        heading, _, body = f"! {finding}".partition("\n")
        told = f"{_place(heading, WIDTH)}\n{body}"
        room -= _height(told)
        if rank == 0 or room >= 0:
            yield told
        else:
            brief.append(_cut(f"{_place(heading, WIDTH // 2)}: {finding.cost}"))
    if len(brief) > _NAMED + 1:
        brief[_NAMED:] = [f"... and {len(brief) - _NAMED} more findings."]
    yield "\n".join(brief)


def _needs(needs: Iterable[str], room: float) -> str:
    """As many as the findings have left room for."""
    lines = ["What else is large:"]
    for need in needs:
        if len(more := [*lines, *_wrapped(need, "  ", "    ").splitlines()]) > room:
            break
        lines = more
    return "\n".join(lines) if len(lines) > 1 else ""


def _height(section: str) -> int:
    """With the empty line after it."""
    return len(section.splitlines()) + 1 if section else 0


def _wrapped(text: str, label: str, indent: str | None = None) -> str:
    hanging = " " * len(label) if indent is None else indent
    return textwrap.fill(text, WIDTH, initial_indent=label, subsequent_indent=hanging, break_on_hyphens=False)
