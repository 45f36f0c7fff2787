"""Pictures as images for a notebook, each with a description for those who cannot see it."""

from __future__ import annotations

from jax.sharding import NamedSharding, PartitionSpec

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.frontend.named import sharding_for
from spmdsim.ir import tensor
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.wording import action
from spmdsim.report.pictures import dataflow as _dataflow
from spmdsim.report.pictures import exchange as _exchange
from spmdsim.report.pictures import ring, shards, svg
from spmdsim.report.pictures.canvas import image, paint
from spmdsim.report.pictures.diagram import Diagram, Image
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding


def from_named(named: NamedSharding, rank: int | None = None) -> Sharding:
    """Our form of JAX's sharding, for an array of any sizes. Its `rank` is that of the spec unless given."""
    mesh, spec = Mesh(dict(named.mesh.shape)), named.spec
    rank = len(spec) if rank is None else rank
    sharding = sharding_for(PartitionSpec(*spec.partitions), mesh, tensor((mesh.size,) * rank, "f32"), "the array")
    if not all(dim.closed for dim in sharding.dims):
        raise InputError(f"{spec} leaves a dimension open, so there is no one layout to draw. Name its axes, or None.")
    unreduced = tuple(axis for name, axis in mesh.axes.items() if name in spec.unreduced)
    return Sharding(mesh, sharding.dims, (), unreduced)


def sharding(given: Sharding | NamedSharding) -> Image:
    if isinstance(given, Sharding):
        return sketch(given, repr(given))
    ours = from_named(given)
    return sketch(ours, f"{given.spec} on {ours.mesh}")


def sketch(layout: Sharding, name: str) -> Image:
    return _painted(shards.diagram("", None, layout, name=name), f"The devices that hold each shard of {name}")


def exchange(c: Collective) -> Image:
    return _painted(_exchange.diagram(c), _exchange.described(c))


def hops(c: Collective, before: _exchange.Buffers) -> tuple[Image, list[Image]]:
    """The collective in motion, and a still of each hop."""
    scenes, alt = ring.scenes(c, before), f"The {action(c)}, hop by hop"
    return svg.animation(scenes, alt), [svg.image(scene.still, f"{alt}: {i} done") for i, scene in enumerate(scenes)]


def dataflow(prediction: Prediction, listed: Collectives, boxes: int) -> Image:
    return _painted(_dataflow.diagram(prediction, listed, boxes), _dataflow.ALT)


def _painted(diagram: Diagram, alt: str) -> Image:
    return image(lambda ax: paint(ax, diagram), alt)
