"""A beginner's common mistakes, in the course's words. JAX reports them in its own, which suppose much more."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec

from spmdsim.records.units import counted
from spmdsim.sharding.notation import format_axes

_NOT_KNOWN_YET = "is not known until the program runs"
_ADVICE = {
    "replication which can't be statically inferred": (
        "out_specs promises the same result on several devices, but JAX cannot tell that yours is. It trusts psum, "
        "pmax and pmean to make a value the same everywhere, but not all_gather or ppermute."
    ),
    "TracerBoolConversionError": (
        f"The condition {_NOT_KNOWN_YET}, so Python cannot test it. Use jnp.where in place of `if`, and & in place "
        "of `and` or of a chain like `a <= b < c`."
    ),
    "TracerIntegerConversionError": (
        f"The number {_NOT_KNOWN_YET}, so it cannot index a Python list or end a range. It can index an array, such "
        "as jnp.stack(your_list)."
    ),
    "Slice entries must be static": (
        f"An end of the slice {_NOT_KNOWN_YET}, but every shape must be known before. "
        "jax.lax.dynamic_slice_in_dim(array, start, length, axis) takes a fixed length from any start."
    ),
    "TracerArrayConversionError": f"The array {_NOT_KNOWN_YET}, so NumPy cannot work on it. Use jnp in place of np.",
    "passed to reshard cannot contain": (
        "jax.reshard is for Explicit axes. With Auto axes use a constraint, and inside a shard_map a collective."
    ),
    r"carry.*to='varying'": (
        "The loop's state starts out the same on every device, and then differs, which changes its type. Do the first "
        "turn before the loop and start from its result, or use a Python loop."
    ),
}


def advice_on(error: str) -> str | None:
    """What to do about an error, given as its class's name and its text."""
    return next((advice for sign, advice in _ADVICE.items() if re.search(sign, error, re.DOTALL)), None)


def axes_by_dimension(spec: PartitionSpec, rank: int = 0) -> list[tuple[str, ...]]:
    """P("x", ("y", "z")) with a rank of 3 is [("x",), ("y", "z"), ()]."""
    entries = [*spec.partitions, *(None for _ in range(len(spec), rank))]
    return [() if e is None else tuple(map(str, e if isinstance(e, tuple) else [e])) for e in entries]


def misfit(spec: PartitionSpec, mesh: Mapping[str, int], shape: Sequence[int] | None = None) -> str | None:
    """Why no array of that shape on that mesh can have the spec. An empty mesh is one that is not known."""
    dims = axes_by_dimension(spec)
    used = [axis for axes in dims for axis in axes]
    for axis in used:
        if mesh and axis not in mesh:
            return f"{spec} names {axis}, but the mesh has only {', '.join(mesh)}."
        if used.count(axis) > 1:
            return f"{spec} uses {axis} twice. An axis can split only one dimension of an array."
    if shape is not None and len(dims) > len(shape):
        together = " Axes that split the same dimension go in one tuple." if len(used) > 1 else ""
        return f"{spec} is for {counted(len(dims), 'dimension')}, but the array has {len(shape)}.{together}"
    for dim, (axes, size) in enumerate(zip(dims, shape or ())):
        if size % (pieces := math.prod(mesh[axis] for axis in axes)):
            return f"{spec} splits dimension {dim} over {format_axes(axes)}, but {size} does not divide by {pieces}."
    return None
