"""A collective as it runs, hop by hop round a ring.

Each device's buffer is cut into as many pieces as the ring has devices. In every hop, each device sends one piece.

    all_gather        passes on the piece that it last received                       n - 1 hops
    reduce_scatter    adds its own term to the piece that it received, passes it on   n - 1 hops
    all_reduce        a reduce_scatter, then an all_gather                            2 (n - 1) hops
    all_to_all        in round k, sends a piece to the device k places on             n - 1 rounds
    a permute         sends its whole buffer                                          1 hop

So the hops add up to `Collective.bytes`. A piece is striped with the colours of the devices whose data is in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from spmdsim.records.collective import PAIRWISE, Collective
from spmdsim.records.units import counted, format_bytes
from spmdsim.records.wording import action
from spmdsim.report.pictures.diagram import CHIP, SMALL, Diagram, Flight, Point, Scene, number, shorten, width_of
from spmdsim.report.pictures.exchange import Buffers, combiner, cut_and_join, groups_of
from spmdsim.report.pictures.palette import INK, MUTED, PAPER, RULE, WASH, device_colour, tint

MOST_DEVICES = 8
_ON_A_RING = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "collective_permute")
_UFUNCS: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
_SLOT, _MOST_VALUES = 17.0, 4


class Piece(NamedTuple):
    """The devices whose data is in it, and its values if they are known."""

    makers: frozenset[int]
    values: np.ndarray | None


class Place(NamedTuple):
    """A slot in one of a device's rows. A second row is for what it receives, where that cannot go in the first."""

    device: int
    row: int
    slot: int


class Hop(NamedTuple):
    doing: str
    moves: dict[Place, Place]
    keeps: bool = False


State = dict[Place, Piece]


def can_draw(c: Collective) -> bool:
    return c.kind in _ON_A_RING and 1 < len(_rings(c)[0]) <= MOST_DEVICES


def _rings(c: Collective) -> list[list[int]]:
    """A permute among few devices is shown whole, though they may form several cycles."""
    groups = groups_of(c)
    everybody = sorted(device for group in groups for device in group)
    return [everybody] if c.kind in PAIRWISE and len(everybody) <= MOST_DEVICES else groups


def hops(c: Collective, ring: Sequence[int]) -> list[Hop]:
    n = len(ring)

    def pass_on(first: int) -> Iterator[dict[Place, Place]]:
        """Each device starts with the slot that is `first` places before its own."""
        for back in range(first, first + n - 1):
            slots = [(i - back) % n for i in range(n)]
            yield {Place(ring[i], 0, slot): Place(ring[(i + 1) % n], 0, slot) for i, slot in enumerate(slots)}

    def deal(k: int) -> dict[Place, Place]:
        return {Place(ring[i], 0, (i + k) % n): Place(ring[(i + k) % n], 1, i) for i in range(n)}

    if c.kind in PAIRWISE:
        return [Hop("hand it over", {Place(a, 0, 0): Place(b, 1, 0) for a, b in c.groups if a in ring})]
    if c.kind == "all_to_all":
        return [Hop(f"send {counted(k, 'place')} on", deal(k)) for k in range(1, n)]
    verb = "add" if combiner(c) == "sum" else "combine"
    reducing = [Hop(f"pass on and {verb}", moves) for moves in pass_on(1)]
    gathering = [Hop("pass on a copy", moves, keeps=True) for moves in pass_on(0)]
    return {"all_gather": gathering, "reduce_scatter": reducing, "all_reduce": reducing + gathering}[c.kind]


def states(c: Collective, ring: Sequence[int], before: Buffers) -> list[State]:
    """What each device holds at the start, and after every hop."""
    found = [dict(_start(c, ring, before))]
    for hop in hops(c, ring):
        old = found[-1]
        new = {place: piece for place, piece in old.items() if hop.keeps or place not in hop.moves}
        for source, target in hop.moves.items():
            new[target] = _combined(c, old[source], new[target]) if target in new else old[source]
        found.append(new)
    return found


def _start(c: Collective, ring: Sequence[int], before: Buffers) -> Iterator[tuple[Place, Piece]]:
    count, cut = 1 if c.kind in (*PAIRWISE, "all_gather") else len(ring), cut_and_join(c)[0]
    for i, device in enumerate(ring):
        parts: Sequence[np.ndarray | None] = [None] * count
        if (own := before.get(device)) is not None and own.size % count == 0 and own.size <= count * _MOST_VALUES:
            parts = np.split(own.ravel() if cut is None else own, count, cut or 0)
        for slot, values in enumerate(parts, start=i if c.kind == "all_gather" else 0):
            stays = c.kind == "all_to_all" and slot == i
            yield Place(device, int(stays), slot), Piece(frozenset([device]), values)


def _combined(c: Collective, a: Piece, b: Piece) -> Piece:
    ufunc = _UFUNCS.get(combiner(c))
    is_known = a.values is not None and b.values is not None
    return Piece(a.makers | b.makers, ufunc(a.values, b.values) if ufunc and is_known else None)


def scenes(c: Collective, before: Buffers) -> list[Scene]:
    """One for each hop, with the pieces that then set out, and one for the end."""
    groups = _rings(c)
    steps, held = hops(c, groups[0]), states(c, groups[0], before)
    stage = _Stage(c, groups[0], held)
    unit, each = "round" if c.kind == "all_to_all" else "hop", format_bytes(c.bytes / len(steps))
    notes = [f"{counted(len(steps), unit)} × {each} = {format_bytes(c.bytes)} sent by a device"]
    if c.kind == "all_to_all":
        notes.append("a piece for a distant device also loads the links on its way")
    if len(groups) > 1:
        notes.append(f"1 of {len(groups):,} groups shown")
    made = []
    for done, (state, hop) in enumerate(zip(held, [*steps, None])):
        title, doing = (f"{unit} {done + 1} of {len(steps)}", hop.doing) if hop else ("done", "")
        drawing = stage.draw(
            state, title, doing, f"{format_bytes(c.bytes * done / len(steps))} sent", done / len(steps)
        )
        drawing.heading(drawing.extent()[0], stage.top - 14, shorten(action(c), 50), *notes)
        made.append(Scene(drawing, list(stage.flights(state, hop)) if hop else []))
    return made


class _Stage:
    """Devices stand round an ellipse, clockwise from the upper left, each as a card with its slots."""

    def __init__(self, c: Collective, ring: Sequence[int], held: Sequence[State]) -> None:
        self.ring, n = ring, len(ring)
        self.is_on_ring = c.kind not in PAIRWISE
        self.links = list(zip(ring, [*ring[1:], ring[0]])) if self.is_on_ring else [p for p in c.groups if p[0] in ring]
        self.slots, self.rows = n if self.is_on_ring else 1, 2 if c.kind in (*PAIRWISE, "all_to_all") else 1
        self.is_striped = c.kind in ("all_reduce", "reduce_scatter")
        widest = max(width_of(_text(piece)) for state in held for piece in state.values())
        self.slot_width = max(widest + 10, 120 / self.slots if self.is_on_ring else 48, 2.0 * n)
        self.width, self.height = self.slots * self.slot_width + 4, CHIP + self.rows * (_SLOT + 2) + 2
        apart = math.sin(math.pi / max(n, 4))
        self.radii = max((self.width / 2 + 30) / apart, self.width / 2 + 80), (self.height / 2 + 28) / apart
        self.top = min(-self.radii[1] - _SLOT / 2, self.centre(ring[0])[1] - self.height / 2)

    def centre(self, device: int) -> Point:
        return self.on_ellipse(self.ring.index(device))

    def on_ellipse(self, position: float) -> Point:
        angle = 2 * math.pi * (position - 0.5) / len(self.ring)
        return self.radii[0] * math.sin(angle), -self.radii[1] * math.cos(angle)

    def corner(self, place: Place) -> Point:
        x, y = self.centre(place.device)
        left, top = x - self.width / 2 + 2, y - self.height / 2 + CHIP + 2
        return left + place.slot * self.slot_width, top + place.row * (_SLOT + 2)

    def way(self, source: int, target: int) -> list[Point]:
        """Clockwise round the ellipse. A permute's pairs that are not neighbours are joined the short way."""
        start, n = self.ring.index(source), len(self.ring)
        length = (self.ring.index(target) - start) % n
        if not self.is_on_ring and length != 1:
            (x0, y0), (x1, y1) = self.centre(source), self.centre(target)
            bends = ((t, 0.3 * t * (1 - t)) for t in np.linspace(0, 1, 25).tolist())
            return [(x0 + t * (x1 - x0) + bend * (y1 - y0), y0 + t * (y1 - y0) - bend * (x1 - x0)) for t, bend in bends]
        return [self.on_ellipse(start + t) for t in np.linspace(0, length, 24 * length + 1).tolist()]

    def draw(self, state: State, title: str, doing: str, sent: str, progress: float) -> Diagram:
        drawing = Diagram()
        for side in (-1, 1):
            drawing.reserve(side * (self.radii[0] + self.slot_width / 2), self.radii[1] + _SLOT / 2)
        for source, target in self.links:
            outside = [p for p in self.way(source, target) if not (self.covers(source, p) or self.covers(target, p))]
            if len(outside) > 1:
                drawing.line(outside, MUTED)
        for device in self.ring:
            x, y = self.centre(device)
            drawing.fill(x - self.width / 2, y - self.height / 2, self.width, self.height, [RULE])
            drawing.chip(x - self.width / 2, y - self.height / 2, device, self.width)
            for place in (Place(device, row, slot) for row in range(self.rows) for slot in range(self.slots)):
                self.draw_piece(drawing, place, state.get(place))
        x, y = (0.0, -16.0) if self.is_on_ring else (0.0, self.radii[1] + self.height / 2 + 16)
        drawing.text(x, y, title, bold=True)
        drawing.text(x, y + 12, doing, size=SMALL, colour=MUTED)
        drawing.fill(x - 40, y + 21, 80, 3, [RULE])
        drawing.fill(x - 40, y + 21, 80 * progress, 3, [INK])
        drawing.text(x, y + 33, sent, size=SMALL)
        return drawing

    def covers(self, device: int, point: Point) -> bool:
        x, y = self.centre(device)
        return abs(point[0] - x) < self.width / 2 + 2 and abs(point[1] - y) < self.height / 2 + 2

    def draw_piece(self, drawing: Diagram, place: Place, piece: Piece | None) -> None:
        (x, y), width = self.corner(place), self.slot_width - 1
        stripes = (self.ring if self.is_striped else piece.makers) if piece else ()
        colours = [tint(device_colour(d), 0.6) if piece and d in piece.makers else PAPER for d in stripes]
        drawing.fill(x + 0.5, y, width, _SLOT, colours or [WASH])
        if piece:
            drawing.text(x + self.slot_width / 2, y + _SLOT / 2, _text(piece))

    def flights(self, state: State, hop: Hop) -> Iterator[Flight]:
        for source, target in hop.moves.items():
            piece, left_behind = Diagram(), Diagram()
            self.draw_piece(piece, source, state[source])
            piece.box(*self.corner(source), self.slot_width, _SLOT, "none", INK, radius=1)
            if not hop.keeps:
                self.draw_piece(left_behind, source, None)
            way = np.array(self.way(source.device, target.device)) - (self.slot_width / 2, _SLOT / 2)
            t = np.linspace(0, 1, len(way))[:, None]  # It leaves its slot for the link, and the link for its new slot.
            way += (1 - t) ** 4 * (self.corner(source) - way[0]) + t**4 * (self.corner(target) - way[-1])
            yield Flight(piece, left_behind, [(x, y) for x, y in (way[::2] - way[0]).tolist()])


def _text(piece: Piece) -> str:
    return "" if piece.values is None else " ".join(map(number, piece.values.ravel().tolist()))
