"""Collectives, their changes and variants of a program, as plain text that reads well in a terminal or a CI log.

+ all_gather f32[16,8] over y    384 B    model.py:41 (mlp)
      dot_general needs operand 1 as f32[16,8], but it is f32[16@y,8] (gather into partial replication).
1 added. Each device sends 896 B instead of 512 B (+384 B).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from spmdsim.analysis.diff import Changes, Decisions
from spmdsim.analysis.names import folded, place, place_key
from spmdsim.analysis.outline import Outline
from spmdsim.analysis.routes import route
from spmdsim.analysis.usage import Amount, Move
from spmdsim.records.collective import PAIRWISE, Collective, Collectives
from spmdsim.records.columns import aligned
from spmdsim.records.source import Source
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.sharding.notation import format_type

MAX_ROWS = 40
_MOST_PLACES = 8
_ROUTE_WIDTH = 48
_Row = tuple[str, str, int, Collective]  # A mark, a description, the bytes, and where they come from.


def title(decisions: Decisions) -> str:
    version = f" (jax {decisions.jax})" if decisions.jax else ""
    platform = f" for {decisions.platform.upper()}" if decisions.platform not in ("", "cpu") else ""
    if decisions.of == "prediction":
        return f"the {'optimized ' * (decisions.stage == 'final')}prediction{platform}{version}"
    module = f" {decisions.module}" if decisions.module else ""
    return f"XLA's {decisions.stage} program{module}{platform}{version}"


def describe(c: Collective, *, whole: bool = False) -> str:
    """For example `all_gather f32[16,8] over y, 24 times`. A long list of devices is cut unless it must be `whole`."""
    devices = route(c, c._mesh)
    if len(devices) > _ROUTE_WIDTH and not whole:
        size = "" if c.kind in PAIRWISE else f" in groups of {c.group_size}"
        devices = devices[: _ROUTE_WIDTH - len(size)].rstrip("0123456789>") + f"...{size}"
    return f"{c.kind} {_array(c)} {devices}" + ("" if c.count == 1 else f", {_times(c)}")


def _array(c: Collective) -> str:
    operand = f" from {format_type(c.dtype, c._sent_shape)}" if c._sent_shape else ""
    return format_type(c.dtype, c.shape) + operand


def _times(c: Collective) -> str:
    """`50 x ? times` is in a loop of unknown length, and in others that make 50 together."""
    if c.count is None:
        return "? times" if c.runs == 1 else f"{c.runs} x ? times"
    return "1 time" if c.count == 1 else f"{c.count} times"


def listing(collectives: Iterable[Collective], limit: int | None = MAX_ROWS) -> str:
    """A row for each, with its source line and reason: the `limit` costliest, or with None all in their own order."""
    return _rows([("", describe(c), _sent(c), c) for c in collectives], limit)


def totals(collectives: Collectives) -> str:
    if not collectives:
        return "No collectives."
    unknown = ", taking a loop of unknown length as one iteration" if any(c.count is None for c in collectives) else ""
    sent = format_bytes(collectives.total_bytes)
    return f"{counted(len(collectives), 'collective')}. Each device sends {sent}{unknown}."


def observation(decisions: Decisions) -> str:
    mesh = f", on the mesh {decisions.mesh}" if decisions.mesh else ""
    notes = (f"Note: {note}" for note in decisions.notes)
    parts = [f"{title(decisions)}{mesh}", listing(decisions.collectives, None), totals(decisions.collectives)]
    if peak := decisions.usage.peak:
        parts.append(f"Its buffers take {format_bytes(peak.total)} on each device.")
    return "\n".join(filter(None, [*parts, *notes]))


def changed(changes: Changes) -> str:
    step = changes.step is not None and _moved("step", changes.step, format_seconds)
    peak = changes.peak is not None and _moved("peak", changes.peak, format_bytes)
    return "\n".join(part for part in (_changed_collectives(changes), step, peak) if part)


def _moved(what: str, move: Move, spell: Callable[[float], str]) -> str:
    """The totals, and if they are too far apart the element types and the places that account for that."""
    before, after = move.before, move.after
    share = f"{move.change / before.total:+.0%}, " if before.total and move.change else ""
    was = f" instead of {spell(before.total)}" if spell(before.total) != spell(after.total) else " either way"
    verdict = f"{share}{'beyond' if move else 'within'} the tolerance of {move.tolerance * 100:g}%"
    lines = [f"The {what}, {after.basis}, is {spell(after.total)}{was} ({verdict})."]
    if not (move and before.parts and after.parts):
        return lines[0]

    def held(side: Amount, place: str) -> str:
        return ", ".join(f"{spell(part.amount)} in {part.dtype}" for part in side.parts if part.place == place)

    if types := move.by_dtype():
        lines.append("  " + ", ".join(f"{dtype} {_signed(change, spell)}" for dtype, change in types.items()))
    places = list(move.by_place().items())
    if any(part.place for part in before.parts):
        rows = [
            [_signed(n, spell), at, f"{held(after, at) or 'nothing'}, was {held(before, at) or 'nothing'}"]
            for at, n in places
        ]
    else:
        rows = [["now at", at, held(after, at)] for at, _ in places]
    lines += [f"    {row}" for row in aligned(rows[:_MOST_PLACES], ">")]
    return "\n".join(lines)


def largest(peak: Amount) -> list[str]:
    """What fills a peak."""
    rows = [[format_bytes(part.amount), part.dtype, part.place] for part in peak.parts[:_MOST_PLACES]]
    return [f"  {row}" for row in aligned(rows, ">")]


def _changed_collectives(changes: Changes) -> str:
    """Rows marked `-`, `+` and `~`, the costliest of each first, then the change in bytes."""
    if not changes.in_collectives:
        sent = f" Each device sends {format_bytes(changes.bytes_after)}." if changes.bytes_after else ""
        return f"The collectives are the same.{sent}"
    rows = [("-", describe(c), -_sent(c), c) for c in changes.removed]
    rows += [("+", describe(c), _sent(c), c) for c in changes.added]
    rows += [("~", _resizing(old, new), _sent(new) - _sent(old), new) for old, new in changes.resized]
    parts = {"added": changes.added, "removed": changes.removed, "resized": changes.resized}
    counts = ", ".join(f"{len(items)} {word}" for word, items in parts.items() if items)
    before, after = changes.bytes_before, changes.bytes_after
    change = f" instead of {format_bytes(before)} ({_signed(after - before)})" if after != before else " either way"
    return f"{_rows(rows, MAX_ROWS)}\n{counts}. Each device sends {format_bytes(after)}{change}."


def _resizing(old: Collective, new: Collective) -> str:
    was = [_array(old)] if _array(old) != _array(new) else []
    if old.group_size != new.group_size:
        was.append(f"in groups of {old.group_size}")
    if _times(old) != _times(new):
        was.append(_times(old))
    return f"{describe(new)} (was {', '.join(was)})"


def _sent(c: Collective) -> int:
    return c.bytes * c.runs


def _signed(amount: float, spell: Callable[[float], str] = format_bytes) -> str:
    return f"+{spell(amount)}" if amount > 0 else spell(amount)


def _rows(rows: Sequence[_Row], limit: int | None) -> str:
    """The same row in several layers is given once."""
    alike: dict[tuple[str, str, int, object, str], list[Source]] = {}
    for mark, text, sent, c in rows:
        alike.setdefault((mark, text, sent, (place_key(c.source), _caller(c.source)), str(c.why or "")), []).append(
            c.source
        )
    merged = [(mark, text, sent * len(sources), why, sources) for (mark, text, sent, _, why), sources in alike.items()]
    if limit is not None:
        kept = sorted(merged, key=lambda row: -abs(row[2]))[:limit]
        merged = sorted(kept, key=lambda row: "-+~".find(row[0]))
    table, reasons = [], []
    for mark, text, sent, why, sources in merged:
        repeats = f"{len(sources)} × " if len(sources) > 1 else ""
        where = place(sources) + _caller(sources[0]) if sources[0].stack else folded(source.scope for source in sources)
        table.append([f"{mark or ' '} {repeats}{text}", (_signed if mark else format_bytes)(sent), where])
        reasons.append([f"      {why}"] if why else [])
    lines = [line for row, why in zip(aligned(table, "<><"), reasons) for line in (row, *why)]
    if hidden := len(rows) - sum(len(sources) for *_, sources in merged):
        lines.append(f"  ... and {hidden} more")
    return "\n".join(lines)


def _caller(source: Source) -> str:
    """Many models make every constraint in one wrapper, whose own line says little."""
    callers = source.own_frames[1:] if source.path.endswith("sharding_constraint") else ()
    return f", called from {Source(callers)}" if callers else ""


def side_by_side(names: Sequence[str], variants: Sequence[Decisions]) -> str:
    """A column for each variant: its communication, its loops, and the ops whose counts differ."""
    table = [["", *names], ["collectives", *(str(len(v.collectives)) for v in variants)]]
    table.append(["sent by each device", *(format_bytes(v.collectives.total_bytes) for v in variants)])
    for what, spell in ("step", format_seconds), ("peak", format_bytes):
        if all(amounts := [getattr(v.usage, what) for v in variants]):
            table.append([what, *(spell(amount.total) for amount in amounts)])
    outlines = [outline for v in variants if (outline := v.outline)]
    if len(outlines) < len(variants):
        return "\n".join([*aligned(table, "<" + ">" * len(names)), "A snapshot keeps no ops or loops to set beside."])
    table.append(["ops", *(f"{sum(outline.ops.values()):,}" for outline in outlines)])
    ops = sorted({op for outline in outlines for op in outline.ops})
    counts = {op: [outline.ops.get(op, 0) for outline in outlines] for op in ops}
    table += [[f"  {op}", *map("{:,}".format, row)] for op, row in counts.items() if len(set(row)) > 1]
    if equal := sum(row[0] for row in counts.values() if len(set(row)) == 1):
        table.append(["  the same in each", *[f"{equal:,}"] * len(names)])
    table.append(["loops", *(str(len(outline.loops)) for outline in outlines)])
    loops = itertools.zip_longest(*map(_loop_cells, outlines), fillvalue="")
    lines = aligned(table, "<" + ">" * len(names))
    if cells := [["", *row] for row in loops]:
        lines += aligned([["", *names], *cells])
    return "\n".join([*lines, sameness(names, outlines)])


def _loop_cells(outline: Outline) -> list[str]:
    cells = (
        "  " * depth + ("? iterations" if count is None else counted(count, "iteration")) + f" of {counted(ops, 'op')}"
        for depth, count, ops, _ in outline.loops
    )
    repeats = ((cell, len(list(run))) for cell, run in itertools.groupby(cells))
    return [cell + (f", {n} such loops" if n > 1 else "") for cell, n in repeats]


def sameness(names: Sequence[str], outlines: Sequence[Outline]) -> str:
    alike: dict[str, list[str]] = {}
    for name, outline in zip(names, outlines):
        alike.setdefault(outline.fingerprint, []).append(name)
    said = [f"{' and '.join(same)} are the same program, op for op." for same in alike.values() if len(same) > 1]
    return "\n".join(said) or "No two of them are the same program, op for op."
