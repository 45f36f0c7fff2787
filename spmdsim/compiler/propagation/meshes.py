"""Makes the shardings of one module comparable, since nothing propagates between different meshes.

Meshes over the same devices become one where they can: next to `x=2, y=4`, the mesh `all=8` is dropped and its axis
is spelled `(x, y)`. Axes of size 1 split nothing, and are removed.
XLA: `dedup_meshes.cc`. Shardy: `remove_size_one_axes.cc`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from spmdsim.sharding.axes import Axes, in_mesh_order, merged
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.placement import axes_of_digit
from spmdsim.sharding.sharding import Dim, Sharding


class Meshes:
    def __init__(self, meshes: Sequence[Mesh], *, keep_priorities: bool) -> None:
        self._keep_priorities = keep_priorities
        self._main: dict[Mesh, Mesh] = {}
        self._known: dict[Sharding, Sharding] = {}
        for mesh in meshes:
            alike = [m for m in meshes if m.shape and (m.size, m.device_ids) == (mesh.size, mesh.device_ids)]
            main = max(alike, key=_preference, default=mesh)
            self._main[mesh] = main if mesh.shape and _nest(mesh, main) else mesh
        self.kept = tuple(dict.fromkeys(self._main.values()))

    def normal(self, sharding: Sharding) -> Sharding:
        if sharding not in self._known:
            self._known[sharding] = self._respelled(sharding)
        return self._known[sharding]

    def manual_axes(self, names: Iterable[str], mesh: Mesh) -> Axes:
        """The axes of the main mesh that a `shard_map` over `names` of `mesh` is manual over."""
        return self.normal(Sharding(mesh, (), tuple(mesh.axes[name] for name in names))).replicated

    def _respelled(self, sharding: Sharding) -> Sharding:
        mesh = sharding.mesh
        main = self._main.get(mesh, mesh)

        def respell(axes: Axes) -> Axes:
            return merged(part for axis in axes for part in axes_of_digit((axis.size, mesh.stride(axis)), main))

        dims = []
        for dim in sharding.dims:
            axes = respell(dim.axes)
            dims.append(
                Dim(axes, dim.closed, dim.priority if self._keep_priorities and (axes or not dim.closed) else None)
            )
        replicated, unreduced = (in_mesh_order(respell(a), main) for a in (sharding.replicated, sharding.unreduced))
        return Sharding(main, tuple(dims), replicated, unreduced, sharding.reduction if unreduced else "sum")


def _preference(mesh: Mesh) -> tuple[bool, int]:
    """Names that the user chose come before made-up ones, then more axes before fewer."""
    return not next(iter(mesh.shape)).startswith("_"), sum(size > 1 for size in mesh.shape.values())


def _nest(a: Mesh, b: Mesh) -> bool:
    """Whether each axis of one is a run of parts of the other's: 2 × 4 and 4 × 2 nest, and 2 × 3 and 3 × 2 do not."""
    strides = sorted({mesh.stride(axis) for mesh in (a, b) for axis in mesh.axes.values()})
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(strides))
