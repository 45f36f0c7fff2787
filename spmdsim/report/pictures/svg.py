"""A diagram or an animation as an SVG image, which needs no matplotlib. A browser runs nothing that is in an image."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from spmdsim.report.pictures.diagram import Box, Diagram, Flight, Image, Point, Scene
from spmdsim.report.pictures.palette import PAPER, RULE

_ANCHORS = {"left": "start", "center": "middle", "right": "end"}
_FONT = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" xml:space="preserve"'
_PIXELS = 100 / 72  # to a point
_STILL, _MOVING, _AT_THE_END = 1.0, 1.2, 3.0  # seconds


def image(diagram: Diagram, alt: str) -> Image:
    return _image(diagram.frame(), _shapes(diagram), alt)


def animation(scenes: Sequence[Scene], alt: str) -> Image:
    """The scenes in turn, over and over. It is declared in SMIL, so it plays without a script."""
    total = (_STILL + _MOVING) * (len(scenes) - 1) + _AT_THE_END

    def timed(*moments: float) -> str:
        return f'keyTimes="{";".join(f"{t / total:.4f}" for t in moments)}" dur="{total:g}s" repeatCount="indefinite"'

    def shown(start: float, end: float, shapes: Iterable[str]) -> str:
        values = f'attributeName="display" calcMode="discrete" values="none;inline;none" {timed(0, start, end)}'
        return f'<g display="{"none" if start else "inline"}"><animate {values}/>{"".join(shapes)}</g>'

    def flying(flight: Flight, start: float, end: float) -> str:
        route = f'path="M{_points(flight.route)}" calcMode="linear" keyPoints="0;0;1;1" {timed(0, start, end, total)}'
        return f"<g><animateMotion {route}/>{''.join(_shapes(flight.piece))}</g>"

    layers = []
    for i, (still, flights) in enumerate(scenes):
        start = i * (_STILL + _MOVING)
        leaving, end = start + _STILL, start + _STILL + _MOVING if flights else total
        gaps = (shape for flight in flights for shape in _shapes(flight.left_behind))
        moving = shown(leaving, end, [*gaps, *(flying(flight, leaving, end - 0.1) for flight in flights)])
        layers += [shown(start, end, _shapes(still)), moving]
    return _image(scenes[0].still.frame(), layers, alt)


def _image(frame: Box, shapes: Iterable[str], alt: str) -> Image:
    x, y, width, height, *_ = frame
    paper = _rectangle(frame._replace(fill=PAPER))
    size = f'width="{width * _PIXELS:.0f}" height="{height * _PIXELS:.0f}" viewBox="{x:g} {y:g} {width:g} {height:g}"'
    text = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_FONT}>{paper}{"".join(shapes)}</svg>'
    return Image(f"data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}", alt, round(width * _PIXELS))


def _shapes(diagram: Diagram) -> Iterator[str]:
    for curve, head, colour, weight in diagram.arrows:
        path = f"M{_points(curve[:1])} C{_points(curve[1:])}"
        yield f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{weight}"/>'
        yield (f'<polygon points="{_points(head)}" fill="{colour}"/>' if head else "")
    yield from map(_rectangle, diagram.cells)
    yield from (_rectangle(outline._replace(edge=PAPER)) for outline in diagram.outlines)
    yield from (_rectangle(hatch._replace(fill=RULE)) for hatch in diagram.hatches)
    yield from map(_rectangle, diagram.boxes)
    for x, y, text, size, colour, align, bold, rotation in diagram.labels:
        look = f'font-size="{size}" fill="{colour}" font-weight="{"bold" if bold else "normal"}"'
        at = f'transform="translate({x:g} {y:g}) rotate({-rotation:g})" dy="0.35em" text-anchor="{_ANCHORS[align]}"'
        yield f"<text {at} {look}>{escape(text)}</text>"


def _rectangle(box: Box) -> str:
    at = f'x="{box.x:g}" y="{box.y:g}" width="{box.width:g}" height="{box.height:g}" rx="{box.radius:g}"'
    return f'<rect {at} fill="{box.fill}" stroke="{box.edge}" stroke-width="0.8"/>'


def _points(points: Sequence[Point]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
