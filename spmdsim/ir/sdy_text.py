"""Writes meshes and shardings as Shardy spells them: `<@mesh, [{"x", ?}p1, {"y":(1)2}], unreduced={"z"}>`."""

from __future__ import annotations

from collections.abc import Iterable

from spmdsim.ir.syntax import quote
from spmdsim.sharding.mesh import Axis, Mesh
from spmdsim.sharding.sharding import Sharding


def mesh_text(mesh: Mesh) -> str:
    axes = ", ".join(f"{quote(name)}={size}" for name, size in mesh.shape.items())
    return f"<[{axes}]{f', device_ids={list(mesh.device_ids)}' if mesh.device_ids else ''}>"


def sharding_text(sharding: Sharding, mesh_name: str) -> str:
    dims = (
        _axes_text(dim.axes, open=not dim.closed) + ("" if dim.priority is None else f"p{dim.priority}")
        for dim in sharding.dims
    )
    text = f"@{mesh_name}, [{', '.join(dims)}]"
    if sharding.replicated:
        text += f", replicated={_axes_text(sharding.replicated)}"
    if sharding.unreduced:
        text += (
            f", unreduced={'' if sharding.reduction == 'sum' else sharding.reduction}{_axes_text(sharding.unreduced)}"
        )
    return f"<{text}>"


def _axes_text(axes: Iterable[Axis], open: bool = False) -> str:
    names = [quote(axis.name) + ("" if axis.whole else f":({axis.pre}){axis.size}") for axis in axes]
    return "{" + ", ".join(names + (["?"] if open else [])) + "}"
