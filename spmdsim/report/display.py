"""How things show themselves in Jupyter: `html(record)` is what their `_repr_html_` returns.

The HTML is plain, with inline styles and inherited colours, so that it suits any front end and theme. Users' text is
always escaped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from jax.sharding import NamedSharding

from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.names import place, place_key
from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import Error
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.units import counted, format_bytes
from spmdsim.records.wording import action, format_runs
from spmdsim.report import diffs, gallery
from spmdsim.report.pictures import ring
from spmdsim.report.pictures.diagram import Image
from spmdsim.report.text import simulated
from spmdsim.search.findings import findings
from spmdsim.sharding.notation import format_type
from spmdsim.sharding.sharding import Sharding

MOST_ROWS = 12
_CELL = "text-align:{};padding:2px 10px;vertical-align:top"
_NUMERIC = ("runs", "sent", "change")


def html(record: Any) -> str | None:
    """None if its text is its best form. Plans and diffs are defined above us, and so are known by their parts."""
    if isinstance(record, Collective):
        return _collective(record)
    if isinstance(record, Collectives):
        return _collectives(record)
    if isinstance(record, Sharding | NamedSharding):
        try:
            return picture(gallery.sharding(record))
        except Error:  # a sharding that is left open, say
            return None
    if isinstance(prediction := getattr(record, "_prediction", None), Prediction):
        return _plan(prediction)
    return _diff(record) if hasattr(record, "resized") else None


@dataclass(frozen=True, repr=False)
class Framed:
    """A whole web page, shown in a notebook's cell. It can run its script but cannot reach the notebook."""

    page: str
    height: int

    def _repr_html_(self) -> str:
        style = f"width:100%;height:{self.height:d}px;border:1px solid #8884;border-radius:6px"
        frame = f'title="spmdsim report" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {frame} srcdoc="{escape(self.page)}"></iframe>'

    def __repr__(self) -> str:
        return 'A report, which shows itself in a notebook. Elsewhere, use plan.save("plan.html").'


@dataclass(frozen=True, repr=False)
class Animation:
    """A picture that moves, with its stills folded away beneath it for those who want to look at leisure."""

    moving: Image
    stills: Sequence[Image]

    def _repr_html_(self) -> str:
        stills = "".join(map(picture, self.stills))
        return f"{picture(self.moving)}<details><summary>One step at a time</summary>{stills}</details>"

    def __repr__(self) -> str:
        return f"{self.moving.alt}: an animation, which shows itself in a notebook."


def picture(image: Image) -> str:
    style = "max-width:100%;border-radius:6px;margin:2px 8px 2px 0;vertical-align:top"
    return f'<img src="{image.src}" alt="{escape(image.alt)}" width="{image.width}" style="{style}">'


def _paragraph(text: str) -> str:
    # Jupyter would read the text between two dollar signs as mathematics.
    return f'<p class="tex2jax_ignore mathjax_ignore" style="margin:4px 0">{escape(text)}</p>'


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def cells(tag: str, texts: Iterable[str]) -> str:
        styles = (
            _CELL.format("right" if name in _NUMERIC else "left")
            + (";min-width:18em" if name == "why" else ";white-space:nowrap")
            for name in head
        )
        return "<tr>" + "".join(f'<{tag} style="{s}">{escape(t)}</{tag}>' for s, t in zip(styles, texts)) + "</tr>"

    if not rows:
        return ""
    body = "".join(cells("td", row) for row in rows[:MOST_ROWS])
    rest = _paragraph(f"… and {counted(len(rows) - MOST_ROWS, 'smaller row')}.") * (len(rows) > MOST_ROWS)
    opening = '<table class="tex2jax_ignore mathjax_ignore" style="margin:4px 0;table-layout:auto;font-size:12px">'
    return f"{opening}<thead>{cells('th', head)}</thead><tbody>{body}</tbody></table>{rest}"


def _folded(listed: Collectives) -> list[Collectives]:
    """Each on its own if they are few. Otherwise every layer's are together, most bytes first."""
    if len(listed) <= MOST_ROWS // 2:
        return [Collectives([c]) for c in listed]
    return list(listed.by(lambda c: (action(c), c.dtype, c.shape, c.source.phase, place_key(c.source))).values())


def _result(c: Collective) -> str:
    return format_type(c.dtype, c.shape) + ("" if c.count == 1 else f" ×{'?' if c.count is None else c.count}")


def _where(same: Collectives) -> str:
    phase = same[0].source.phase
    known = place([c.source for c in same]) if same[0].source.stack else ""
    return known + (f", {phase}" if phase != "forward" else "")


def _collectives(listed: Collectives) -> str:
    rows = [
        (
            action(same[0]),
            format_type(same[0].dtype, same[0].shape),
            format_runs(same),
            format_bytes(same.total_bytes),
            _where(same),
            str(same[0].why or ""),
        )
        for same in _folded(listed)
    ]
    return _table(("collective", "result", "runs", "sent", "where", "why"), rows) + _paragraph(diffs.totals(listed))


def _collective(c: Collective) -> str:
    drawn = gallery.hops(c, {})[0] if ring.can_draw(c) else gallery.exchange(c)
    return picture(drawn) + (_paragraph(str(c.why)) if c.why else "")


def _plan(prediction: Prediction) -> str:
    listed = collectives(prediction.partitioned.module, prediction.mesh)
    notes = [f"Caveat: {caveat}" for caveat in prediction.caveats[:3]]
    if found := findings(prediction):
        notes.append(
            f"{counted(len(found), 'finding')} in plan.findings: {', '.join(dict.fromkeys(f.name for f in found))}."
        )
    notes.append(simulated(prediction))
    return picture(gallery.dataflow(prediction, listed, 24)) + _collectives(listed) + "".join(map(_paragraph, notes))


def _diff(changes: Any) -> str:
    def row(word: str, same: Collectives, change: int) -> tuple[str, ...]:
        name = (f"{len(same)} × " if len(same) > 1 else "") + action(same[0])
        return (
            word,
            name,
            _result(same[0]),
            ("+" if change > 0 else "") + format_bytes(change),
            _where(same),
            str(same[0].why or ""),
        )

    rows = [(same.total_bytes, row("− removed", same, -same.total_bytes)) for same in _folded(changes.removed)]
    rows += [(same.total_bytes, row("+ added", same, same.total_bytes)) for same in _folded(changes.added)]
    for old, new in changes.resized:
        change = new.bytes * new.runs - old.bytes * old.runs
        rows.append((abs(change), row(f"~ was {_result(old)}", Collectives([new]), change)))
    ordered = [cells for _, cells in sorted(rows, key=lambda item: -item[0])]
    before, after = format_bytes(changes.bytes_before), format_bytes(changes.bytes_after)
    summary = (
        f"Each device sends {after} instead of {before}." if rows else f"The collectives are the same: {after} each."
    )
    return _table(("", "collective", "result", "change", "where", "why"), ordered) + _paragraph(summary)
