"""Read an array, a reshard or a product written on one line.

    A[I@x,J@y] * B[J@y,K] -> C[I@x,K]             a matmul; J is summed over because the result lacks it
    A[I_XY, J] ·_J B[J, K] → C[I_XY, K]           the subscripts of "How to Scale Your Model", also in LaTeX
    AllGather_X(A[I_X, J])                        a collective by its name
    float32[16@x,32] -> float32[16,32@(x,y)]      types as `jax.typeof` prints them

A line passes through `spelling` (markup to plain text), `grammar` (text to terms), `subscripts` (which letters are mesh
axes) and `products` (which dimensions are summed). Where it could mean two things, it is refused.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from spmdsim.errors import InputError
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.parse import parse_mesh, parse_sizes
from spmdsim.teach.notation import grammar, products, spelling, subscripts
from spmdsim.teach.notation.moves import checked_result
from spmdsim.teach.notation.terms import Dim, Statement, Term, element_type

DEFAULT_SIZE = 1024
_MAX_RANK = 16


def is_notation(text: str) -> bool:
    """Whether `text` is meant as notation, however badly written, rather than as a file's name or as MLIR."""
    if len(text) > grammar.MAX_LENGTH or re.search(r"\.\w+(:\w+)?$|func\.func|HloModule", text):
        return False
    return bool(re.match(r"[^/\[]*\[|[\w, ]+->", spelling.plain(text)))


def read(text: str, mesh: Any, sizes: str | Mapping[str, int] | None = None, dtype: Any = None) -> Statement:
    """The statement that `text` spells on `mesh`. A dimension with no size gets about 1024, evenly divisible."""
    axes = read_mesh(mesh)
    given = parse_sizes(spelling.pairs(sizes or {}), "a list of sizes", "I=128,J=512")
    line = subscripts.resolved(grammar.parse(text), axes, given)
    for term in line.terms:
        _check_term(term, axes)
    if line.move:
        line = replace(line, result=checked_result(line.move, line.operands[0], line.result, axes))
    terms = products.as_einsum(line)
    _check_term(terms[-1], axes)
    _check_unreduced(terms[:-1], terms[-1])
    *operands, result = _typed(_sized(terms, axes, given), dtype)
    assumed = {dim.label: dim.size for term in operands for dim in term.dims if dim.label not in given}
    notes = [*line.notes, *products.surprises(operands, result)]
    if listed := ",".join(f"{name}={size}" for name, size in assumed.items() if not name.isdigit()):
        notes.append(f"Sizes that were not given are taken as {listed}.")
    is_lone = len(operands) == 1 and line.result is None
    return Statement(tuple(operands), result, axes, is_lone, tuple(notes))


def read_array(text: str, mesh: Mapping[str, int]) -> Term:
    """One array with numbers for its dimensions, such as `f32[16@x,10@y]`. They need not divide evenly."""
    line = subscripts.resolved(grammar.parse(text), mesh, {})
    if len(line.terms) > 1 or line.move:
        raise InputError(f"{text} is more than one array. Give one, such as f32[16@x,32].")
    (term,) = line.terms
    if not all(dim.size for dim in term.dims):
        raise InputError(f"{term} has no sizes. Write its dimensions as numbers, as in f32[16@x,32].")
    _check_term(term, mesh)
    return term


def read_mesh(given: Any) -> dict[str, int]:
    """From text such as `x=2,y=4` or `Mesh({'X': 2, 'Y': 4})`, a dict, or one of JAX's meshes."""
    if given is None:
        raise InputError("The notation needs a mesh. Give its axes and their sizes, such as x=2,y=4.")
    return dict(parse_mesh(spelling.pairs(given)).shape)


def _check_term(term: Term, mesh: Mapping[str, int]) -> None:
    if len(term.dims) > _MAX_RANK:
        raise InputError(f"{term.name} has {len(term.dims)} dimensions. The notation takes at most {_MAX_RANK}.")
    for axis in term.axes:
        if term.axes.count(axis) > 1:
            raise InputError(f"{term} uses the axis {axis} twice. One axis can split only one thing in an array.")
    for dim in term.dims:
        if dim.name in mesh:
            raise InputError(
                f"In {term}, {dim.name} is a mesh axis used as a dimension. Write I@{dim.name}, or I@(x,y) for two."
            )
        if term.names.count(dim.name) > 1 and not dim.name.isdigit():
            raise InputError(
                f"{term} has the dimension {dim.label} twice. Give each dimension of an array its own name."
            )


def _check_unreduced(operands: Sequence[Term], result: Term) -> None:
    if len(operands) > 1 and any(term.unreduced for term in operands):
        raise InputError("The operands of a product cannot be unreduced. Sum them first, as in A[I,J]{U:x} -> A[I,J].")
    if len(operands) > 2 and result.unreduced:
        raise InputError("Only a product of two arrays can be left unreduced. Explain the products one at a time.")
    for axis in result.unreduced:
        if axis not in products.partial_axes(operands, result.names):
            raise InputError(
                f"{result} cannot be unreduced over {axis}: partial sums arise only where every operand splits a "
                f"summed dimension over {axis}, as in A[I,J@{axis}] * B[J@{axis},K] -> C[I,K]{{U:{axis}}}."
            )


def _sized(terms: list[Term], mesh: Mapping[str, int], given: Mapping[str, int]) -> list[Term]:
    shards: dict[str, int] = {}
    for dim in (dim for term in terms for dim in term.dims):
        shards[dim.label] = math.lcm(shards.get(dim.label, 1), dim.shards(mesh))
    for name in given.keys() - {label for label in shards if not label.isdigit()}:
        raise InputError(f"There is a size for {name}, but no array has such a dimension. Check its spelling.")

    def sized(term: Term, dim: Dim) -> Dim:
        multiple = shards[dim.label]
        size = dim.size or given.get(dim.label) or ceil_div(DEFAULT_SIZE, multiple) * multiple
        if size % dim.shards(mesh):
            raise InputError(
                f"{term} splits a dimension of size {size} into {dim.shards(mesh)} shards. JAX wants arguments and "
                f"results to divide evenly: choose a multiple of {multiple}."
            )
        return replace(dim, size=size)

    return [replace(term, dims=tuple(sized(term, dim) for dim in term.dims)) for term in terms]


def _typed(terms: list[Term], given: Any) -> list[Term]:
    """An array without an element type has the one that is `given`, or else that of the others, or else f32."""
    written = {term.dtype for term in terms if term.dtype}
    default = None if given is None else element_type(getattr(given, "__name__", str(given)), required=True)
    is_unused = default and default not in written and all(term.dtype for term in terms)
    if is_unused or (len(terms) == 2 and len(written | {default} - {None}) > 1):
        both = " and ".join(sorted(filter(None, written | {default})))
        raise InputError(f"The notation does not convert between {both}. Use one element type.")
    if not default and len(written) > 1 and not all(term.dtype for term in terms[:-1]):
        raise InputError("The arrays differ in element type, and some have none. Write each one's, as in bf16[I,J].")
    default = default or (products.widest(written) if written else "f32")
    return [replace(term, dtype=term.dtype or default) for term in terms]
