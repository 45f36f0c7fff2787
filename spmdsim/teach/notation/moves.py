"""What each collective does to an array's subscripts.

all_gather        A[I@x,J]     ->  A[I,J]        takes an axis away
all_reduce        A[I,J]{U:x}  ->  A[I,J]        takes the mark away
reduce_scatter    A[I,J]{U:x}  ->  A[I,J@x]      turns the mark into a split
all_to_all        A[I@x,J]     ->  A[I,J@x]      moves an axis to another dimension
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from spmdsim.errors import InputError
from spmdsim.sharding.notation import format_axes
from spmdsim.teach.notation.grammar import Move
from spmdsim.teach.notation.subscripts import axes_of
from spmdsim.teach.notation.terms import Term

SUMS = ("all_reduce", "reduce_scatter")
SPLITS = ("reduce_scatter", "all_to_all")


def movable(kind: str, term: Term) -> tuple[str, ...]:
    """The axes that a collective of this kind can work on."""
    return term.unreduced if kind in SUMS else tuple(axis for dim in term.dims for axis in dim.axes)


def after(kind: str, axes: Sequence[str], term: Term, onto: int | None = None) -> Term:
    """The array once the collective is done. `onto` is the dimension that the axes then split, if they do."""
    dims = (
        replace(dim, axes=(*(axis for axis in dim.axes if axis not in axes), *(axes if i == onto else ())))
        for i, dim in enumerate(term.dims)
    )
    return replace(term, dims=tuple(dims), unreduced=tuple(axis for axis in term.unreduced if axis not in axes))


def checked_result(move: Move, term: Term, result: Term | None, mesh: Mapping[str, int]) -> Term:
    """What a collective that is called by its name gives. A `result` that was written must be just that."""
    kind, words, onto = move.kind, list(move.subscript), None
    if kind in SPLITS and len(words) > 1 and words[-1] in term.names:
        onto = term.names.index(words.pop())
    axes = axes_of(words, mesh, f"The {kind}") or movable(kind, term)
    if result and not words:
        axes = tuple(axis for axis in axes if _place(axis, term) != _place(axis, result)) or axes
    if not axes or not set(axes) <= set(movable(kind, term)):
        needed = "unreduced" if kind in SUMS else "split"
        example = f"{{U:{next(iter(axes or mesh))}}}" if kind in SUMS else f"I@{next(iter(axes or mesh))}"
        over = f" over {format_axes(axes)}" if axes else ""
        raise InputError(
            f"The {kind} needs an array that is {needed}{over}, and {term} is not. Mark it, as in {example}."
        )
    if kind in SPLITS and onto is None:
        onto = _place(axes[0], result) if result else 0 if len(term.dims) == 1 else None
        if onto is None or not 0 <= onto < len(term.dims):
            raise InputError(f"Say which dimension of {term} the {kind} splits: give a result with {axes[0]} on it.")
    made = after(kind, axes, term, onto)
    if made == term:
        raise InputError(f"The {kind} leaves {term} as it is. Move {format_axes(axes)} to another dimension.")
    if result and (made.dims, set(made.unreduced)) != (result.dims, set(result.unreduced)):
        raise InputError(
            f"The {kind} over {format_axes(axes)} turns {term} into {made}, not {result}. Mend the result, or write "
            f"{term} -> {result} to see what that takes."
        )
    return result or made


def _place(axis: str, term: Term) -> int | None:
    """The dimension that an axis splits, or -1 if the array is unreduced over it."""
    return -1 if axis in term.unreduced else next((i for i, dim in enumerate(term.dims) if axis in dim.axes), None)
