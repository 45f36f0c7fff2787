"""A spec is a sharding as users write it: the entries of a PartitionSpec, one for each dimension.

    (("x", "y"), None, "z")    has the axes    [("x", "y"), (), ("z",)]    and is written    P(('x', 'y'), None, 'z')

Fixes and advice are given in specs, since those can be pasted.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding

Spec = tuple[str | tuple[str, ...] | None, ...]


def spec_of(sharding: Sharding | None, rank: int) -> Spec:
    """A PartitionSpec cannot name a part of an axis, so each dimension is cut short at the first one."""
    if sharding is None or not sharding.dims:
        return (None,) * rank
    cut = [[axis.name if axis.whole else None for axis in dim.axes] + [None] for dim in sharding.dims]
    return make_spec([name for name in names[: names.index(None)] if name] for names in cut)


def make_spec(dims: Iterable[Sequence[str]]) -> Spec:
    return tuple(tuple(names) if len(names) > 1 else names[0] if names else None for names in dims)


def spec_axes(spec: Spec) -> list[tuple[str, ...]]:
    return [(entry,) if isinstance(entry, str) else entry or () for entry in spec]


def format_spec(spec: Spec) -> str:
    """As Python, with `P` for `jax.sharding.PartitionSpec`."""
    return f"P({', '.join(map(repr, spec))})" if any(spec) else "P()"


def shard_count(axes: Iterable[str], mesh: Mesh) -> int:
    """How many shards these axes cut a dimension into."""
    return math.prod(mesh.shape[axis] for axis in axes)


def divides(shape: Sequence[int], dims: Sequence[Sequence[str]], mesh: Mesh) -> bool:
    """Whether these axes split each dimension evenly, as JAX demands of arguments and results."""
    return all(size % shard_count(axes, mesh) == 0 for size, axes in zip(shape, dims))


def dividing(spec: Spec, shape: Sequence[int], mesh: Mesh) -> Spec:
    """Without the axes that would split a dimension unevenly."""
    return make_spec(
        [axis for end, axis in enumerate(axes, 1) if size % shard_count(axes[:end], mesh) == 0]
        for axes, size in zip(spec_axes(spec), shape)
    )
