"""Who holds which part of an array.

Each shard is a tile in its place in the array, headed by the devices that hold it: several devices are copies. The two
most finely split dimensions lie in the plane of the page. Other split dimensions make a row of panels, and so do the
partial results of an unreduced array, with plus signs between them. Hatching is padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spmdsim.report.pictures.diagram import CHIP, SMALL, Diagram, chip_width, fold, number, shorten, width_of
from spmdsim.report.pictures.palette import MUTED, SHARED, device_colour, tint
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Axis
from spmdsim.sharding.notation import format_axes, format_type
from spmdsim.sharding.sharding import Sharding

MOST_VALUES = 256
_PAGE, _GAP, _ROW, _ELLIPSIS = 800.0, 4.0, 15.0, 18.0


def diagram(
    dtype: str,
    shape: Sequence[int] | None,
    sharding: Sharding,
    blocks: Mapping[int, np.ndarray] | None = None,
    name: str = "",
) -> Diagram:
    """`blocks` are the devices' real shards, if it `has_room` for them. With no `shape`, it sketches the sharding."""
    array = _Array(
        tuple(dim.shards for dim in sharding.dims) if shape is None else tuple(shape), sharding, shape is not None
    )
    drawing = Diagram()
    plane = _Plane(drawing, array, blocks)
    left = x = plane.margin
    y = 0.0
    previous: tuple[int, ...] | None = None
    for panel in fold(list(itertools.product(*(range(count) for count in plane.panel_counts))), 4):
        width = _ELLIPSIS if panel is None else max(plane.width, width_of(plane.caption(panel), SMALL) - 14)
        if x > left and x + width > _PAGE and panel is not None:
            x, y = left, y + plane.height + 44
        if panel is None:
            drawing.text(x - plane.margin / 2, y + 14 + plane.height / 2, "⋯", colour=MUTED)
        else:
            if panel[-1] and (previous is None or previous[:-1] == panel[:-1]):
                drawing.text(x - plane.margin - 9, y + 14 + plane.height / 2, "+", size=16)
            plane.draw(x, y, panel)
        x, previous = x + width + (panel is not None) * plane.margin + 22, panel
    written = format_type(dtype, array.shape, sharding) if array.sized else ""
    title = ": ".join(filter(None, (shorten(name, 60), written)))
    drawing.heading(0, -14 if math.prod(plane.panel_counts) > 1 else -4, title, *_notes(dtype, array) * array.sized)
    return drawing


def has_room(shape: Sequence[int], sharding: Sharding) -> bool:
    """Whether the array's values can be written out: it is small, and at most a matrix."""
    return len(shape) <= 2 and 0 < math.prod(shape) <= MOST_VALUES and max(sharding.shard_shape(shape), default=1) <= 24


def blocks_of(whole: np.ndarray, sharding: Sharding) -> dict[int, np.ndarray]:
    """Each device's shard of an array, without its padding."""
    array = _Array(whole.shape, sharding, True)
    return {
        int(device): whole[tuple(slice(*array.span(d, shard)) for d, shard in enumerate(index[:-2]))]
        for index, device in np.ndenumerate(array.holders())
    }


@dataclass(frozen=True)
class _Array:
    shape: tuple[int, ...]
    sharding: Sharding
    sized: bool

    @property
    def local(self) -> tuple[int, ...]:
        return self.sharding.shard_shape(self.shape)

    @property
    def counts(self) -> tuple[int, ...]:
        """Shards along each dimension, then the number of partial results."""
        return (*(dim.shards for dim in self.sharding.dims), math.prod(a.size for a in self.sharding.unreduced))

    def holders(self) -> np.ndarray:
        """The devices, indexed by shard along each dimension, then by partial result, then by copy."""
        axes: list[Axis] = [*(axis for dim in self.sharding.dims for axis in dim.axes), *self.sharding.unreduced]
        if (only := self.sharding.mesh.single_device) is not None:
            return np.full((*self.counts, 1), only)
        return np.array(Groups.along(self.sharding.mesh, axes).rows).T.reshape(*self.counts, -1)

    def span(self, dim: int, shard: int) -> tuple[int, int]:
        """The elements that are real, not padding."""
        size, step = self.shape[dim], self.local[dim]
        return min(shard * step, size), min(shard * step + step, size)


def _notes(dtype: str, array: _Array) -> list[str]:
    mesh, counts = array.sharding.mesh, array.counts
    copies = mesh.size // math.prod(counts)
    holds = f"; each device holds {format_type(dtype, array.local)}"
    notes = [f"mesh {shorten(str(mesh), 60)}{holds}"] if mesh.shape else []
    if copies > 1:
        used = {axis.name for dim in array.sharding.dims for axis in dim.axes if axis.whole}
        idle = [name for name in mesh.shape if name not in used | {axis.name for axis in array.sharding.unreduced}]
        notes.append(f"{copies} copies of each shard, along {shorten(format_axes(idle), 40)}")
    if counts[-1] > 1:
        notes.append(f"the array is the {array.sharding.reduction} of {counts[-1]} partial results")
    if any(size % count for size, count in zip(array.shape, counts)):
        notes.append("hatched: padding that makes the shards equal")
    return notes


class _Plane:
    """The grid of tiles that every panel repeats. `down` and `across` are the dimensions it shows, or None."""

    def __init__(self, drawing: Diagram, array: _Array, blocks: Mapping[int, np.ndarray] | None) -> None:
        self.drawing, self.array, self.holders = drawing, array, array.holders()
        rank, counts = len(array.shape), array.counts
        finest = sorted(sorted(range(rank), key=lambda d: (counts[d], d))[-2:])
        self.down, self.across = [None, None, *finest][-2:]
        self.others = [d for d in range(rank) if d not in finest]
        self.panel_counts = [*(counts[d] for d in self.others), counts[-1]]
        self.texts = {device: _texts(block) for device, block in (blocks or {}).items()}
        self.tag, self.most_tags = chip_width(int(self.holders.max())), 8 if self._count(self.across) <= 2 else 4
        self.tile_width, self.body = self._tile_size()
        fitting = max(4, int(_PAGE // (self.tile_width + _GAP)))
        self.columns = fold(range(self._count(self.across)), fitting if self._count(self.across) <= fitting else 6)
        self.rows = fold(range(self._count(self.down)), 8 if self._count(self.down) <= 8 else 6)
        self.width = sum((_ELLIPSIS if c is None else self.tile_width) + _GAP for c in self.columns) - _GAP
        self.height = sum((_ELLIPSIS if r is None else CHIP + self.body) + _GAP for r in self.rows) - _GAP
        self.margin = 0.0 if self._count(self.down) == 1 else width_of(self._label(self.down, -1), SMALL) + 6

    def _count(self, dim: int | None) -> int:
        return 1 if dim is None else self.array.counts[dim]

    def _extent(self, dim: int | None) -> int:
        return 1 if dim is None else max(self.array.local[dim], 1)

    def _tile_size(self) -> tuple[float, float]:
        tags = len(fold(range(self.holders.shape[-1]), self.most_tags))
        least = max(tags * (self.tag + 1), width_of(self._label(self.across, -1), SMALL) + 6)
        if self.texts:
            cell = max(width_of(text) for block in self.texts.values() for row in block for text in row) + 8
            return max(least, max(cell, 21) * self._extent(self.across)), _ROW * self._extent(self.down) + 2
        if not self.array.sized:
            return max(least, 96 / self._count(self.across)), max(7.0, 88 / self._count(self.down) - CHIP)
        last = [count - 1 for count in self.array.counts[:-1]]
        padded = self.across is not None and self.array.shape[self.across] % self._count(self.across)
        width = max(
            least, (width_of(self._slices(last), SMALL) + 10) / (0.7 if padded else 1), 180 / self._count(self.across)
        )
        return width, 26.0 if self.down is None else max(26.0, 84 / self._count(self.down))

    def _label(self, dim: int | None, shard: int) -> str:
        """The mesh coordinates of a row or column, such as `x=1,y=3`."""
        if dim is None or not (axes := self.array.sharding.dims[dim].axes):
            return ""
        coordinates = np.unravel_index(shard % self._count(dim), [axis.size for axis in axes])
        return ",".join(f"{shorten(str(axis), 16)}={at}" for axis, at in zip(axes, coordinates))

    def _slices(self, index: Sequence[int]) -> str:
        if not self.array.sized:
            return ""
        spans = ((self.array.counts[d], *self.array.span(d, shard)) for d, shard in enumerate(index))
        return f"[{','.join(':' if count == 1 else f'{low}:{high}' for count, low, high in spans)}]"

    def caption(self, panel: tuple[int, ...]) -> str:
        partial = f"partial {panel[-1] + 1} of {self.panel_counts[-1]}" if self.panel_counts[-1] > 1 else ""
        return "  ".join(filter(None, [*map(self._label, self.others, panel), partial]))

    def draw(self, left: float, top: float, panel: tuple[int, ...]) -> None:
        index: dict[int | None, int] = dict(zip(self.others, panel))
        self.drawing.text(left, top + 3, self.caption(panel), size=SMALL, align="left", bold=True)
        y = top + 24 if self._count(self.across) > 1 else top + 12
        for i, row in enumerate(self.rows):
            x, height = left, _ELLIPSIS if row is None else CHIP + self.body
            if row is not None:
                label = self._label(self.down, row)
                self.drawing.text(x - 5, y + height / 2, label, size=SMALL, colour=MUTED, align="right")
            for column in self.columns:
                width = _ELLIPSIS if column is None else self.tile_width
                if i == 0 and column is not None:
                    self.drawing.text(x + width / 2, y - 7, self._label(self.across, column), size=SMALL, colour=MUTED)
                if row is None or column is None:
                    angle = 0 if row is not None else 90 if column is not None else -45
                    self.drawing.text(x + width / 2, y + height / 2, "⋯", colour=MUTED, rotation=angle)
                else:
                    at = {**index, self.down: row, self.across: column}
                    self._tile(x, y, [at[d] for d in range(len(self.array.shape))], panel[-1])
                x += width + _GAP
            y += height + _GAP

    def _tile(self, x: float, y: float, index: list[int], partial: int) -> None:
        drawing, width, body = self.drawing, self.tile_width, self.body
        devices = self.holders[(*index, partial)].tolist()
        self._head(x, y, devices)
        y += CHIP
        real = [high - low for low, high in (self.array.span(d, shard) for d, shard in enumerate(index))]
        down, across = (1.0 if d is None else real[d] / self._extent(d) for d in (self.down, self.across))
        if not all(real):
            drawing.hatch(x, y, width, body)
        elif self.texts:
            self._padding(x, y, down, across)
            cell, line = width / self._extent(self.across), body / self._extent(self.down)
            for i, row in enumerate(self.texts.get(devices[0], ())):
                for j, text in enumerate(row):
                    drawing.text(x + (j + 0.5) * cell, y + (i + 0.5) * line, text)
        else:
            # A sliver of padding must still show, and must leave the label readable.
            down, across = (1.0 if share == 1 else min(max(share, 0.7), 0.85) for share in (down, across))
            self._padding(x, y, down, across)
            drawing.text(x + width * across / 2, y + body * down / 2, self._slices(index), size=SMALL)

    def _head(self, x: float, y: float, devices: list[int]) -> None:
        """A shard with one holder takes its colour. Copies are grey, with a tag for each holder, unless partial."""
        drawing, width = self.drawing, self.tile_width
        is_grey = len(devices) > 1 and not self.array.sharding.unreduced
        drawing.fill(x, y, width, CHIP + self.body, [SHARED if is_grey else tint(device_colour(devices[0]), 0.42)])
        if len(devices) == 1:
            drawing.chip(x, y, devices[0], width)
            return
        for device in fold(devices, self.most_tags):
            if device is None:
                drawing.text(x + self.tag / 2, y + CHIP / 2, "…", size=SMALL)
            else:
                drawing.chip(x, y, device, self.tag)
            x += self.tag + 1

    def _padding(self, x: float, y: float, down: float, across: float) -> None:
        if down < 1:
            self.drawing.hatch(x, y + self.body * down, self.tile_width, self.body * (1 - down))
        if across < 1:
            self.drawing.hatch(x + self.tile_width * across, y, self.tile_width * (1 - across), self.body)


def _texts(block: np.ndarray) -> list[list[str]]:
    return [[number(value) for value in row] for row in np.atleast_2d(block).tolist()]
