"""A collective as before, arrows and after.

Devices stand side by side, group by group. Data has the colour of the device that it came from, so after a gather each
buffer is a rainbow. Grey with a striped hem is what several devices' data combine to. Small buffers show real values.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from spmdsim.records.collective import PAIRWISE, Collective
from spmdsim.records.units import format_bytes
from spmdsim.records.wording import action
from spmdsim.report.pictures.diagram import CHIP, SMALL, Diagram, chip_width, fold, number, shorten, width_of
from spmdsim.report.pictures.palette import MUTED, PAPER, SHARED, WASH, device_colour, line_colour, tint
from spmdsim.sharding.notation import format_axes, format_type

Buffers = Mapping[int, np.ndarray]

MOST_VALUES = 64
_PAGE, _GAP, _BETWEEN_GROUPS, _ARROWS, _STRENGTH = 820.0, 7.0, 18.0, 66.0, 0.55
_MEANING = {
    "all_gather": "every device of a group gets all of the group's pieces",
    "all_reduce": "each device combines one piece of all the buffers, and sends it to the rest",
    "reduce_scatter": "each device combines one piece of all the buffers, and keeps it",
    "all_to_all": "each device deals its pieces out, one to each device of its group",
    "ragged_all_to_all": "each device deals out pieces of unequal size",
    "collective_permute": "each buffer goes to one device; a device that is sent nothing gets zeros",
    "collective_broadcast": "the first device of a group sends its buffer to the others",
    "send": "each buffer goes to one device",
}
_COMBINES = ("all_reduce", "reduce_scatter")
_SYMBOLS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod", "and": "and", "or": "or"}


def diagram(
    c: Collective, before: Buffers | None = None, after: Buffers | None = None, *, titled: bool = True
) -> Diagram:
    """`before` and `after` hold each device's real operand and result, if the program was run.

    Unless it is `titled`, it is narrow and names no size or place, so it serves for all of one `pattern`.
    """
    groups = groups_of(c)
    cells = _with_values(c, before, after, len(groups[0])) if before and after else None
    cells = cells or _in_outline(c, groups)
    fitting = min(16 if titled else 12, int(_PAGE // (cells.width + _GAP)))
    side_by_side = max(1, (fitting if titled else 8) // len(groups[0]))
    shown = [fold(group, fitting if len(group) <= fitting else 6) for group in groups[:side_by_side]]
    drawing, x = Diagram(), 0.0
    bottom = CHIP + cells.height(cells.operand) + _ARROWS + {"all_reduce": 50, "reduce_scatter": 3}.get(c.kind, 0)
    for group, members in zip(groups, shown):
        _draw_group(drawing, c, cells, group, {d: x + i * (cells.width + _GAP) for i, d in enumerate(members)}, bottom)
        x += len(members) * (cells.width + _GAP) + _BETWEEN_GROUPS
    for y, word, shape in ((CHIP / 2, "before", _operand_shape(c)), (bottom + CHIP / 2, "after", c.shape)):
        drawing.text(-10, y, word, align="right", bold=True)
        drawing.text(-10, y + 13, format_type(c.dtype, shape) * titled, size=SMALL, colour=MUTED, align="right")
    left, _ = drawing.extent()
    part = [f"{len(shown)} of {len(groups):,} groups shown"] if len(shown) < len(groups) else []
    if titled:
        facts = [
            f"a device sends {format_bytes(c.bytes)}",
            *part,
            *([shorten(str(c.source), 50)] if c.source.stack else []),
        ]
        title = f"{c.kind} over {shorten(format_axes(c.axes), 40)}" if c.axes else c.kind
        drawing.heading(left, -14, title, _MEANING[c.kind], "; ".join(facts))
    else:
        drawing.heading(left, -12, "", _MEANING[c.kind], *part)
    return drawing


def described(c: Collective) -> str:
    return f"The devices before and after the {action(c)}"


def has_room(c: Collective) -> bool:
    """Whether its buffers are small enough for their values to be written out."""
    size = max(math.prod(c.shape), math.prod(_operand_shape(c)))
    return size <= MOST_VALUES and c.kind not in ("ragged_all_to_all", "send")


def pattern(c: Collective) -> Hashable:
    """Equal for collectives whose untitled pictures are."""
    return (
        c.kind,
        c.groups,
        combiner(c),
        tuple(dim if dim is None else 0 < dim == len(c.shape) - 1 for dim in cut_and_join(c)),
    )


def groups_of(c: Collective) -> list[list[int]]:
    """The sets of devices that have to do with each other: for a permute, its rings and chains."""
    if c.kind not in PAIRWISE:
        return [list(group) for group in c.groups]
    pairs = nx.Graph([pair for pair in c.groups if len(pair) == 2])
    return sorted((sorted(ring) for ring in nx.connected_components(pairs)), key=lambda ring: (-len(ring), ring))


def cut_and_join(c: Collective) -> tuple[int | None, int | None]:
    """The dimension along which an operand is cut into pieces, and that along which pieces are joined."""
    attrs = c._op.attrs if c._op else {}
    if c.kind == "all_gather":
        return None, attrs.get("all_gather_dim", 0)
    if c.kind == "reduce_scatter":
        return attrs.get("scatter_dimension", 0), None
    if c.kind in ("all_to_all", "ragged_all_to_all"):
        return attrs.get("split_dimension", 0), attrs.get("concat_dimension", 0)
    return None, None


def _operand_shape(c: Collective) -> tuple[int, ...]:
    """An observed collective does not say which dimension it works on, so its operand is given flat."""
    cut, join = cut_and_join(c)
    if cut == join:
        return c.shape
    shape = list(c.shape) if c._op else [math.prod(c.shape)]
    if cut is not None:
        shape[cut] *= c.group_size
    if join is not None:
        shape[join] //= c.group_size
    return tuple(shape)


@dataclass(frozen=True)
class _Cells:
    """Buffers as grids of cells. Each cell of `result` holds the place in its group of the device that it came from."""

    operand: np.ndarray
    result: np.ndarray
    cell_width: float
    cell_height: float
    before: Mapping[int, list[list[str]]]
    after: Mapping[int, list[list[str]]]

    @property
    def width(self) -> float:
        return max(self.operand.shape[1], self.result.shape[1]) * self.cell_width

    def height(self, grid: np.ndarray) -> float:
        return grid.shape[0] * self.cell_height


def _flat(buffer: np.ndarray, focus: int) -> np.ndarray:
    """A vector stands upright. Beyond a matrix, the rows are the dimension that the collective works on."""
    if buffer.ndim == 2:
        return buffer
    return np.moveaxis(buffer, focus, 0).reshape(buffer.shape[focus], -1) if buffer.ndim else buffer.reshape(1, 1)


def _senders(shape: Sequence[int], join: int | None, members: int) -> np.ndarray:
    return np.zeros(shape, int) if join is None else np.indices(shape)[join] * members // shape[join]


def _with_values(c: Collective, before: Buffers, after: Buffers, members: int) -> _Cells | None:
    """None if the values would not fit on the page."""
    cut, join = cut_and_join(c)

    def texts(buffers: Buffers, focus: int) -> dict[int, list[list[str]]]:
        return {d: [[number(v) for v in row] for row in _flat(b, focus).tolist()] for d, b in buffers.items()}

    first, last = cut or join or 0, join or cut or 0
    written = texts(before, first), texts(after, last)
    widest = max(width_of(text) for side in written for rows in side.values() for row in rows for text in row)
    operand, result = _flat(np.zeros(_operand_shape(c), int), first), _flat(_senders(c.shape, join, members), last)
    least = 26 / max(operand.shape[1], result.shape[1])
    cells = _Cells(operand, result, max(widest + 7, least), 14.0, *written)
    fits = (cells.width + _GAP) * min(members, 5) <= _PAGE and max(len(operand), len(result)) <= 24
    return cells if fits else None


def _in_outline(c: Collective, groups: list[list[int]]) -> _Cells:
    """One cell for each piece."""
    cut, join = cut_and_join(c)
    pieces = min(len(groups[0]), 16)
    across = len(c.shape) - 1 if len(c.shape) > 1 else -1

    def shape(dim: int | None) -> tuple[int, int]:
        return (1, 1) if dim is None else (1, pieces) if dim == across else (pieces, 1)

    operand = np.zeros(shape(cut), int)
    result = _senders(shape(join), None if join is None else int(join == across), pieces)
    rows, columns = np.maximum(operand.shape, result.shape)
    width = max(40.0, chip_width(max(map(max, groups))) + 4)
    return _Cells(operand, result, width / columns, 28.0 if rows == 1 else max(4.0, min(14.0, 56 / rows)), {}, {})


def _draw_group(
    drawing: Diagram, c: Collective, cells: _Cells, group: list[int], left: dict[int | None, float], bottom: float
) -> None:
    """`left` places the devices that are shown. Its key None is the gap that stands for the rest."""
    top = CHIP + cells.height(cells.operand) + 2
    shown = [device for device in left if device is not None]
    sender = {pair[1]: pair[0] for pair in c.groups} if c.kind in PAIRWISE else dict.fromkeys(group, group[0])
    for device, x in left.items():
        if device is None:
            for y in (CHIP / 2, bottom + CHIP / 2):
                drawing.text(x + cells.width / 2, y, "⋯", colour=MUTED)
            continue
        if c.kind in _COMBINES or cut_and_join(c)[1] is not None:
            sources: Sequence[int | None] = group[:16]
        else:
            sources = [sender.get(device)]
        _draw_buffer(drawing, cells, x, 0, device, cells.operand, [device], cells.before.get(device, []))
        _draw_buffer(drawing, cells, x, bottom, device, cells.result, sources, cells.after.get(device, []))

    def centre(device: int) -> float:
        return left.get(device, left.get(None, 0.0)) + cells.width / 2

    def each_to_each(start: float, end: float, reach: float, colour: str | None = None) -> None:
        for i, source in enumerate(shown):
            spread = ((i + 0.5) / len(shown) - 0.5) * min(reach, 7 * len(shown))
            for target in shown:
                ends = [(centre(source), start), (centre(target) + spread, end)]
                drawing.arrow(ends, colour or line_colour(source), weight=1.1 if len(shown) <= 4 else 0.6)

    if c.kind in _COMBINES:
        y, width = top + _ARROWS - 14, min(cells.width, 32)
        each_to_each(top, y, width)
        for device in shown:
            drawing.box(centre(device) - width / 2, y, width, 13, PAPER, device_colour(device), radius=6)
            drawing.text(centre(device), y + 6.5, combiner(c), size=SMALL)
        if c.kind == "all_reduce":
            each_to_each(y + 13, bottom - 1, cells.width, MUTED)
    elif cut_and_join(c)[1] is None:
        for target in group:
            if target in sender and (target in left or sender[target] in left):
                ends = [(centre(sender[target]), top), (centre(target), bottom - 1)]
                drawing.arrow(ends, line_colour(sender[target]), weight=1.6)
    else:
        each_to_each(top, bottom - 1, cells.width)


def combiner(c: Collective) -> str:
    ops = c._op.regions[0].ops if c._op and c._op.regions else []
    return _SYMBOLS.get(ops[-1].name, "op") if len(ops) == 1 else "op"


def _draw_buffer(
    drawing: Diagram,
    cells: _Cells,
    x: float,
    y: float,
    device: int,
    grid: np.ndarray,
    sources: Sequence[int | None],
    texts: list[list[str]],
) -> None:
    drawing.chip(x, y, device, cells.width)
    rows, columns = grid.shape
    width, height = cells.cell_width, cells.cell_height
    x, y = x + (cells.width - columns * width) / 2, y + CHIP + 1
    colours = [WASH if source is None else tint(device_colour(source), _STRENGTH) for source in sources]
    if not grid.any():
        drawing.fill(x, y, columns * width, rows * height, colours if len(colours) == 1 else [SHARED])
    if not grid.any() and len(colours) > 1:
        drawing.fill(x, y + rows * height, columns * width, 4, [device_colour(d) for d in sources if d is not None])
    for (i, j), sender in np.ndenumerate(grid):
        if grid.any():
            drawing.fill(x + j * width, y + i * height, width, height, [colours[sender % len(colours)]])
        if grid.size > 1:
            drawing.outline(x + j * width, y + i * height, width, height)
        if texts:
            drawing.text(x + (j + 0.5) * width, y + (i + 0.5) * height, texts[i][j])
