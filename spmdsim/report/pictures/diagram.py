"""A diagram is a list of boxes, text and arrows, in which text always fits its box.

It is laid out in points, from the top left, in a monospaced font whose widths are known before anything is drawn.
`canvas.py` paints one with matplotlib, and `svg.py` writes one for the report, a hundred times sooner.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from spmdsim.report.pictures.palette import INK, MUTED, device_colour, ink_on

T = TypeVar("T")
Point = tuple[float, float]

FONT, SMALL, HEADING = 9.0, 8.0, 11.0
CHIP = 13.0
_ADVANCE = 0.635  # of a DejaVu Sans Mono character, in font sizes, once it is rounded up to whole pixels
_MARGIN = 8.0


class Image(NamedTuple):
    """A picture for a web page: a data URI, a description, and its width in CSS pixels."""

    src: str
    alt: str
    width: int


class Label(NamedTuple):
    """Text that is centred vertically on y. `align` is "left", "center" or "right"."""

    x: float
    y: float
    text: str
    size: float
    colour: str
    align: str
    bold: bool
    rotation: float


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str = "none"
    edge: str = "none"
    radius: float = 0.0

    @property
    def corners(self) -> list[Point]:
        right, bottom = self.x + self.width, self.y + self.height
        return [(self.x, self.y), (right, self.y), (right, bottom), (self.x, bottom)]


class Arrow(NamedTuple):
    """`curve` has its start and then three points for each cubic piece. `head` is a triangle, or empty."""

    curve: list[Point]
    head: list[Point]
    colour: str
    weight: float


class Flight(NamedTuple):
    """A part of an animation that moves. `route` has its offsets, and `left_behind` is drawn where it set out."""

    piece: Diagram
    left_behind: Diagram
    route: list[Point]


class Scene(NamedTuple):
    """A picture that stands still for a moment, and the parts that then move across it."""

    still: Diagram
    flights: list[Flight]


class Diagram:
    """y grows downward. From the back: `arrows`, flat `cells`, their `outlines`, `hatches`, `boxes`, `labels`."""

    def __init__(self) -> None:
        self.arrows: list[Arrow] = []
        self.cells: list[Box] = []
        self.outlines: list[Box] = []
        self.hatches: list[Box] = []
        self.boxes: list[Box] = []
        self.labels: list[Label] = []
        self._corners: list[Point] = []

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = FONT,
        colour: str = INK,
        align: str = "center",
        bold: bool = False,
        rotation: float = 0,
    ) -> None:
        if not text:
            return
        self.labels.append(Label(x, y, text, size, colour, align, bold, rotation))
        width = width_of(text, size)
        left = x - width * {"left": 0, "center": 0.5, "right": 1}[align]
        self._corners += [(left, y - size * 0.6), (left + width, y + size * 0.6)]

    def heading(self, x: float, y: float, title: str, *notes: str) -> None:
        """A title and its notes, the last of which sits on y."""
        self.text(x, y - 13 * len(notes) - 3, title, size=HEADING, align="left", bold=True)
        for i, note in enumerate(reversed(notes)):
            self.text(x, y - 13 * i, note, size=SMALL, colour=MUTED, align="left")

    def fill(self, x: float, y: float, width: float, height: float, colours: Sequence[str]) -> None:
        """A flat rectangle, in upright stripes if it has several colours."""
        step = width / len(colours)
        self.cells += [Box(x + i * step, y, step, height, colour) for i, colour in enumerate(colours)]
        self._corners += [(x, y), (x + width, y + height)]

    def box(self, x: float, y: float, width: float, height: float, fill: str, edge: str, radius: float = 3) -> None:
        self.boxes.append(Box(x, y, width, height, fill, edge, radius))
        self._corners += [(x, y), (x + width, y + height)]

    def outline(self, x: float, y: float, width: float, height: float) -> None:
        """A white line that sets a cell off from its neighbours."""
        self.outlines.append(Box(x, y, width, height))

    def hatch(self, x: float, y: float, width: float, height: float) -> None:
        """How padding looks."""
        self.hatches.append(Box(x, y, width, height))

    def chip(self, x: float, y: float, device: int, width: float) -> None:
        """A device's number on its colour."""
        colour = device_colour(device)
        self.fill(x, y, width, CHIP, [colour])
        self.text(x + width / 2, y + CHIP / 2, str(device), size=SMALL, colour=ink_on(colour), bold=True)

    def arrow(self, points: Sequence[Point], colour: str, *, head: bool = True, weight: float = 1.2) -> None:
        """A smooth line down through the points."""
        *rest, (x, y) = points
        points = [*rest, (x, y - 4 * head)]
        vertices = [points[0]]
        for (x0, y0), (x1, y1) in pairwise(points):
            vertices += [(x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
        self.arrows.append(Arrow(vertices, [(x, y), (x - 2.4, y - 5), (x + 2.4, y - 5)] * head, colour, weight))
        self._corners += points

    def line(self, points: Sequence[Point], colour: str) -> None:
        """An arrow in any direction, through points that lie close together."""
        tip, behind = complex(*points[-1]), complex(*points[-2])
        back = (behind - tip) / abs(behind - tip)
        head = [(corner.real, corner.imag) for corner in (tip, tip + back * (7 + 3j), tip + back * (7 - 3j))]
        self.arrows.append(Arrow([points[0], *(p for a, b in pairwise(points) for p in (a, b, b))], head, colour, 1.2))
        self._corners += points

    def reserve(self, x: float, y: float) -> None:
        """Makes the frame reach a point at which nothing is drawn."""
        self._corners.append((x, y))

    def extent(self) -> tuple[float, float]:
        """How far left and right the drawing reaches so far."""
        xs = [x for x, _ in self._corners] or [0.0]
        return min(xs), max(xs)

    def frame(self) -> Box:
        """All that is drawn, with a margin."""
        xs, ys = zip(*self._corners, strict=True)
        left, top = min(xs) - _MARGIN, min(ys) - _MARGIN
        return Box(left, top, max(xs) + _MARGIN - left, max(ys) + _MARGIN - top)


def width_of(text: str, size: float = FONT) -> float:
    return max(map(len, text.split("\n"))) * size * _ADVANCE


def shorten(text: str, length: int) -> str:
    """At most `length` printable characters, cut from the middle."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"


def fold(items: Sequence[T], most: int) -> list[T | None]:
    """The items, or when there are too many the first few, None for the gap, and the last."""
    return list(items) if len(items) <= most else [*items[: max(1, most // 2)], None, items[-1]]


def chip_width(device: int) -> float:
    return max(CHIP, width_of(str(device), SMALL) + 5)


def number(value: Any) -> str:
    """An array's element in a few characters."""
    if isinstance(value, complex):
        return f"{value:.2g}"
    if not isinstance(value, float) or (value.is_integer() and abs(value) < 1e5):
        return f"{value:.0f}"
    return f"{value:.2f}" if 0.01 <= abs(value) < 10 else f"{value:.3g}"
