"""Reshards that XLA makes for a scatter, though the result would be right without them.

For example, if it splits the indices of a table f32[16@x,8] whose updates are f32[4@x,8], a newer XLA first gathers the
updates, because they share the axis x with the table's rows.

XLA: HandleScatter and PartitionScatterIndexPassthroughDimensions.
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.indexing import steps
from spmdsim.compiler.partition.indexing.methods import split_listed_dimensions
from spmdsim.compiler.partition.indexing.roles import INDICES, SLICES, TABLE, Grouping, Indexing
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.sides import on
from spmdsim.sharding.devices import joined
from spmdsim.sharding.grouping import ungroup
from spmdsim.sharding.tiling import Shape, Tiling


def repadded(ctx: Context, indices: Sharded) -> Sharded:
    """XLA gathers unevenly cut indices and cuts them again, only to choose what is in their padding."""
    if indices.tiling.divides(indices.shape):
        return indices
    with ctx.strategy("pad uneven indices anew"):
        return ctx.reshard(ctx.replicate(indices).copy(), indices.tiling)


def forget_resharded_indices(ctx: Context, grouping: Grouping, indices: Sharded) -> None:
    """When they split the table's rows, newer XLAs reshard the indices even if an earlier op has done so."""
    if not grouping.split_table:
        keep_resharded_indices_private(ctx, grouping, indices)
    elif ctx.behaviours.scatter_reshards_indices_anew and grouping.sides[INDICES].inner.is_tiled:
        ctx.forget_reshard(indices, ungroup(grouping.sides[INDICES]))


def keep_resharded_indices_private(ctx: Context, grouping: Grouping, indices: Sharded) -> None:
    """The newest share no tiled reshard of the indices with other ops, earlier or later."""
    if ctx.behaviours.reshards_remember_their_form and (target := ungroup(grouping.sides[INDICES])).is_tiled:
        ctx.forget_reshard(indices, target)


def start_in_vain(ctx: Context, p: Indexing, mesh: Shape, table: Sharded, slices: Sharded) -> None:
    """XLA sets out to split the indices before it sees that it cannot, as when the updates overwrite.

    Its reshards are remembered. So a table of zeros is made anew, where the last resort alone would gather it.
    """
    ctx.reshard(slices, _updates_without_clashes(p, mesh))
    if grouping := split_listed_dimensions_of_updates(p, mesh):
        steps.bring(ctx, grouping, TABLE, table)


def split_listed_dimensions_of_updates(p: Indexing, mesh: Shape) -> Grouping | None:
    """What a scatter really does once that method has won its trial, if it still applies."""
    slices = _updates_without_clashes(p, mesh)
    grouping = split_listed_dimensions(p._replace(tilings=(*p.tilings[:SLICES], slices)))
    return grouping and grouping._replace(stops=(*grouping.stops[:SLICES], slices))


def _updates_without_clashes(p: Indexing, mesh: Shape) -> Tiling:
    """Newer XLAs first gather the updates wherever they share an axis with the table's rows, unless they are scalars.

    `mesh` has the sizes of the program's axes. Axes of different meshes never clash.

    This rule is inferred from XLA's dumps, and has a known gap: for a few scatters whose indices are cut too, XLA does
    not gather the updates, and we do.
    """
    table, _, slices = p.tilings
    if not p.behaviours.scatter_gathers_clashing_updates or slices.rank == len(p.roles.indexed):
        return slices
    meshes = {mesh if p.named[side] else _implied_mesh(p.tilings[side]) for side in (TABLE, SLICES)}
    if len(meshes) > 1 or None in meshes:
        return slices
    rows = [(table.devices, dim) for dim in p.roles.index_map]
    return slices.replicate(dim for dim in on(SLICES, p.roles.indexed) if not joined((slices.devices, dim), *rows))


def _implied_mesh(tiling: Tiling) -> Shape | None:
    """The axis sizes that XLA makes up for a tiling without names: as few as can describe it."""
    by_dim = tiling.devices.digits_by_dim()
    if by_dim is None:
        return None
    slowest_first = sorted((digit for digits in by_dim for digit in digits), key=lambda digit: -digit[1])
    return tuple(size for size, _ in slowest_first)
