"""The program as boxes coloured by sharding, with its collectives as dark labels on the edges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from spmdsim.compiler.prediction import Prediction
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.units import counted, format_bytes
from spmdsim.report.flow import REPLICATED, Node, flow_graph, spec_label, type_label
from spmdsim.report.pictures.diagram import SMALL, Diagram, shorten, width_of
from spmdsim.report.pictures.layers import layout
from spmdsim.report.pictures.palette import COLOURS, INK, MUTED, PAPER, RULE, WASH, tint
from spmdsim.report.text import devices_of
from spmdsim.sharding.notation import format_axes

ALT = "The program's ops, coloured by sharding, with its collectives on the edges"
_FOLDED = "collectives inside a box are on the edge that their array takes"
_LINE, _MOST_LINES = 11.5, 4
_COLOURS = [COLOURS[i] for i in (0, 1, 2, 6, 3, 9, 5, 7, 8, 4, 11, 10)]  # those that differ most as tints first


def diagram(prediction: Prediction, collectives: Collectives, most: int) -> Diagram:
    graph, folding = flow_graph(prediction, collectives, most)
    lines = {node: _pill_lines(node.collectives) if node.collectives else _box_lines(node) for node in graph}
    sizes = {n: (max(width_of(line, SMALL) for line in lines[n]) + 16, len(lines[n]) * _LINE + 6) for n in graph}
    centres, waypoints = layout(graph, sizes)
    specs = Counter(spec_label(node.value, node.manual) for node in graph if not node.collectives)
    sharded = [spec for spec in specs if spec != REPLICATED][: len(_COLOURS)]
    colours = {REPLICATED: "#9AA3B0", **dict(zip(sharded, _COLOURS))}
    drawing = Diagram()
    for (a, b), between in waypoints.items():
        sources = sorted(graph.predecessors(b), key=lambda n: (waypoints[n, b] or [centres[n]])[-1][0])
        shift = (sources.index(a) - (len(sources) - 1) / 2) * min(14, sizes[b][0] / len(sources))
        start = (centres[a][0], centres[a][1] + sizes[a][1] / 2)
        end = (centres[b][0] + shift, centres[b][1] - sizes[b][1] / 2)
        drawing.arrow([start, *between, end], "#8791A0", head=not b.collectives, weight=1.0)
    for node, centre in centres.items():
        _draw_node(drawing, node, lines[node], centre, sizes[node], colours.get(spec_label(node.value, node.manual)))
    left, right = drawing.extent()
    for i, spec in enumerate(spec for spec in colours if spec in specs):
        drawing.box(right + 22, 4 + 15 * i, 16, 10, _fill(spec, colours[spec]), colours[spec], radius=2)
        drawing.text(right + 44, 9 + 15 * i, shorten(spec, 36), size=SMALL, align="left")
    total = f"{counted(len(collectives), 'collective')}, {format_bytes(collectives.total_bytes)} sent by each device"
    notes = [shorten(devices_of(prediction), 60)] + ([folding, _FOLDED] if folding else [])
    drawing.heading(left, -16, total if collectives else "No collectives", *notes)
    return drawing


def _fill(spec: str, colour: str) -> str:
    return WASH if spec == REPLICATED else tint(colour, 0.38)


def _box_lines(node: Node) -> list[str]:
    kind = ("mostly " if node.caption[-1:] == "s" else "") + type_label(node.value, node.manual) if node.value else ""
    return [shorten(line, 46) for line in (node.title, node.caption, kind) if line]


def _pill_lines(collectives: Sequence[Collective]) -> list[str]:
    lines = []
    for (kind, axes), same in Collectives(collectives).by(lambda c: (c.kind, c.axes)).items():
        times = f"{len(same)} × " if len(same) > 1 else ""
        over = f" over {shorten(format_axes(axes), 24)}" if axes else ""
        lines.append(f"{times}{kind}{over}, {format_bytes(same.total_bytes)}")
    return (
        lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]
    )


def _draw_node(
    drawing: Diagram,
    node: Node,
    lines: list[str],
    centre: tuple[float, float],
    size: tuple[float, float],
    colour: str | None,
) -> None:
    (x, y), (width, height) = centre, size
    top = y - height / 2
    if node.collectives:
        drawing.box(x - width / 2, top, width, height, INK, INK, radius=8)
    else:
        fill = _fill(spec_label(node.value, node.manual), colour) if colour else PAPER
        drawing.box(x - width / 2, top, width, height, fill, (colour or RULE) if node.role == "op" else MUTED)
    for i, line in enumerate(lines):
        ink = PAPER if node.collectives else INK
        drawing.text(x, top + 3 + (i + 0.5) * _LINE, line, size=SMALL, colour=ink, bold=i == 0 and not node.collectives)
