"""Which letters of a dimension are its name, and which are mesh axes.

On a mesh X, Y:

    I_XY, I_{X,Y}, I_xy     I, split over X and Y
    IXY                     the same, as it is copied from a page that sets subscripts low
    d_ff, N_heads           names, since ff and heads are no axes
    I_Z                     refused: Z looks like an axis, and the mesh has none

To keep a name that looks like one of these, give it a size.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from spmdsim.errors import InputError
from spmdsim.teach.notation.grammar import Line
from spmdsim.teach.notation.terms import Dim, Term

_SURELY_A_SUBSCRIPT = re.compile(r"\d+_.*|\w+_\{?[XYZxyz]+\}?")


def resolved(line: Line, mesh: Mapping[str, int], sizes: Collection[str]) -> Line:
    """The line with each dimension under its own name, and each axis under the mesh's name for it."""
    dims = [dim for term in line.terms for dim in term.dims]
    names = {*sizes, *(dim.name for dim in dims if dim.axes and not _SURELY_A_SUBSCRIPT.fullmatch(dim.name))}
    notes: list[str] = []

    def read(term: Term, dim: Dim) -> Dim:
        name, axes = dim.name, axes_of(dim.axes, mesh, term)
        if name not in names:
            name, below = _split(term, dim, mesh, dims)
            if below and axes:
                raise InputError(f"In {term}, {dim} has both a subscript and an @. Write {name}@(x,y) or {name}_XY.")
            axes = axes or below
        name = re.sub("[{} ]", "", name)
        if _SURELY_A_SUBSCRIPT.fullmatch(name) and name not in names:
            raise InputError(f"In {term}, {dim.name} has its axes in two places. Write them together, as in I_XY.")
        if "_" in name and name not in names:
            notes.append(f"{name} is read as the name of a dimension: the mesh has no axis {name.partition('_')[2]}.")
        return Dim(name, axes, int(name) if name.isdigit() else 0)

    terms = [
        replace(term, dims=tuple(read(term, dim) for dim in term.dims), unreduced=axes_of(term.unreduced, mesh, term))
        for term in line.terms
    ]
    count = len(line.operands)
    result = terms[count] if line.result else None
    return replace(line, operands=tuple(terms[:count]), result=result, notes=(*line.notes, *dict.fromkeys(notes)))


def axes_of(words: Sequence[str], mesh: Mapping[str, int], where: object) -> tuple[str, ...]:
    axes: list[str] = []
    for word in words:
        if not (found := spelled_axes(word, mesh)):
            raise InputError(f"{where} uses the axis {word}, but the mesh has only {', '.join(mesh)}.")
        axes += found
    return tuple(axes)


def spelled_axes(word: str, mesh: Mapping[str, int]) -> tuple[str, ...]:
    """`XY` as X and Y, in either case. Empty unless the word is an axis, or is made of axes of one letter."""
    by_spelling = {axis.swapcase(): axis for axis in mesh} | {axis: axis for axis in mesh}
    if word in by_spelling:
        return (by_spelling[word],)
    return tuple(map(by_spelling.__getitem__, word)) if set(word) <= by_spelling.keys() else ()


def _split(term: Term, dim: Dim, mesh: Mapping[str, int], dims: Sequence[Dim]) -> tuple[str, tuple[str, ...]]:
    """A dimension's name, and the axes in its subscript."""
    others = {other.name for other in dims}
    if parts := re.fullmatch(r"(.+)_\{?([^_{}]+)\}?", dim.name):
        stem, below = parts[1], parts[2].replace(",", " ").split() or [parts[2]]
        is_axes = all(spelled_axes(word, mesh) for word in below)
        if is_axes and len(below[0]) > 1 and below[0] in mesh and (stem.islower() or f"{stem}_{below[0]}" == "D_model"):
            raise InputError(
                f"In {term}, {dim.name} could be a name, or a sharded dimension. Write it {stem}@{below[0]}, or give "
                "it a size to keep it as a name."
            )
        is_like_axes = _SURELY_A_SUBSCRIPT.fullmatch(dim.name) or len(below) > 1 or parts[2].isupper()
        if is_axes or is_like_axes or stem in others:
            return stem, axes_of(below, mesh, term)
    elif parts := re.fullmatch(r"([A-Z][a-z]+(?=[A-Z]+$)|[A-Z])([A-Za-z]+)", dim.name):
        stem, flat = parts.groups()
        is_axes = len(spelled_axes(flat, mesh)) == len(flat) or set(flat) <= set("XYZ")
        if is_axes and (stem in others or not any(other.axes for other in dims)):
            return stem, axes_of([flat], mesh, term)
    return dim.name, ()
