"""Where each device of a mesh sits in a machine, and the links between them.

A machine is a product of physical axes. Two slices of an 8x4 torus have three: `network` (2), `X` (8) and `Y` (4).
GPU nodes have two: `network` and `node`. The first mesh axes cross the network, and within a slice the devices lie
where `jax.make_mesh` puts them, which JAX itself is asked:

    mesh data=2, model=4 on a 2x4 slice of TPU v5e
    model   a 2x2 square, not the line along Y

The links are a networkx graph over the chips' coordinates, in which a switch is a node of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from spmdsim.cost.device_order import CORE, NETWORK, PhysicalAxis, as_asked, as_jax_does
from spmdsim.cost.targets import Target, TargetError, parse_shape
from spmdsim.records.units import counted
from spmdsim.sharding.arithmetic import divisors

if TYPE_CHECKING:
    import networkx as nx

Chip = tuple[int, ...]
Edge = tuple[Hashable, Hashable]
AxisChoices = Mapping[str, str | Sequence[str]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Placement:
    """A mesh laid on a target. `axes[0]` is the network between slices."""

    target: Target
    axes: tuple[PhysicalAxis, ...]
    mesh: tuple[tuple[str, int], ...]
    coordinates: np.ndarray
    """Row `i` is where the device at position `i` of the mesh sits."""

    @property
    def slices(self) -> int:
        return self.axes[0].size

    @property
    def slice_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes[1:] if axis.name != CORE)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @functools.cached_property
    def graph(self) -> nx.DiGraph:
        """Chips and switches, with an edge for each direction of each link, carrying its `axis` and `bandwidth`."""
        import networkx as nx

        graph = nx.DiGraph()
        for chip in itertools.product(*(range(axis.size) for axis in self.axes)):
            graph.add_node(chip)
            for index, axis in enumerate(self.axes):
                for place in _neighbours(axis, chip[index]):
                    other = self.moved(chip, index, place)
                    graph.add_edges_from([(chip, other), (other, chip)], axis=axis.name, bandwidth=axis.link.bandwidth)
        return graph

    def of_mesh(self, mesh: tuple[tuple[str, int], ...], positions: Sequence[int]) -> Placement:
        """For another mesh, which is made of the devices at these positions of this one."""
        return Placement(self.target, self.axes, mesh, self.coordinates[list(positions)])

    def moved(self, chip: Chip, index: int, place: int | str) -> Hashable:
        """The node at another `place` along one physical axis: a chip, or the switch."""
        if isinstance(place, int):
            return (*chip[:index], place, *chip[index + 1 :])
        return NETWORK if index == 0 else f"switch {chip[0]}"

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.slice_shape))
        if self.target.kind == "switch":
            machine = f"{counted(self.slices, 'node')} of {shape}"
        else:
            rings = [axis.name for axis in self.axes if axis.wiring == "ring"]
            wraps = f"wraparound on {', '.join(rings)}" if rings else "no wraparound"
            machine = f"{counted(self.slices, 'slice')} of {shape} ({wraps})"
        placed = [self._describe(index) for index, (_, size) in enumerate(self.mesh) if size > 1]
        return f"{self.target.name}, {machine}" + (f": {'; '.join(placed)}" if placed else "")

    def _describe(self, index: int) -> str:
        """Where the first group along one mesh axis lies."""
        name, size = self.mesh[index]
        stride = math.prod(size for _, size in self.mesh[index + 1 :])
        counts = (len(np.unique(places)) for places in self.coordinates[: size * stride : stride].T)
        pieces = [
            axis.name if count == axis.size else f"{count} of {axis.name}'s {axis.size}"
            for axis, count in zip(self.axes, counts, strict=True)
            if count > 1
        ]
        return f"{name}={size} on {' and '.join(pieces)}"


def _neighbours(axis: PhysicalAxis, place: int) -> list[int | str]:
    """One end of each link along an axis. The other end finds the rest."""
    if axis.wiring == "switch":
        return ["switch"] if axis.size > 1 else []
    return [(place + 1) % axis.size] if axis.wiring == "ring" or place + 1 < axis.size else []


def place(
    mesh: Iterable[tuple[str, int]],
    target: Target,
    *,
    slice_shape: str | Sequence[int] | None = None,
    placement: AxisChoices | None = None,
) -> Placement:
    """Lays mesh axes, given as (name, size), on a target. `placement` says where some must lie; the rest are chosen."""
    sizes = dict(mesh)
    given = target.slice_shape if slice_shape is None else parse_shape(slice_shape)
    return _place(tuple(sizes.items()), target, given, tuple(_checked_choices(placement or {}, sizes).items()))


@functools.lru_cache(maxsize=64)
def _place(
    mesh: tuple[tuple[str, int], ...],
    target: Target,
    given: tuple[int, ...] | None,
    choices: tuple[tuple[str, tuple[str, ...]], ...],
) -> Placement:
    sizes, wanted = dict(mesh), dict(choices)
    crossing = {name: sizes[name] for name, on in choices if on == (NETWORK,)}
    axes = machine(target, math.prod(sizes.values()), given, math.prod(crossing.values()))
    if crossing.keys() == wanted.keys() and axes[0].size % math.prod(crossing.values()) == 0:
        return Placement(target, axes, mesh, as_jax_does(sizes, axes, crossing, target.device_kind))
    return Placement(target, axes, mesh, as_asked(sizes, axes, wanted))


def machine(target: Target, devices: int, shape: tuple[int, ...] | None, slices: int = 1) -> tuple[PhysicalAxis, ...]:
    """The axes of so many devices, in slices of that `shape`, or else of the largest that gives so many `slices`."""
    cores = math.gcd(devices // slices, 2 if target.cores else 1)
    chips = devices // cores
    shape = _checked_shape(shape, target, chips, cores) if shape else _default_shape(target, chips // slices)
    return _physical_axes(target, shape, chips // math.prod(shape), cores)


def _checked_choices(placement: AxisChoices, sizes: dict[str, int]) -> dict[str, tuple[str, ...]]:
    if not isinstance(placement, Mapping) or not all(isinstance(on, str | list | tuple) for on in placement.values()):
        raise TargetError(
            "A placement maps mesh axes to physical ones, as in {'data': 'network', 'model': ('X', 'Y')}."
        )
    for name in placement:
        if name not in sizes:
            raise TargetError(
                f"The placement names {name!r}, but the mesh has only {', '.join(sizes) or 'one device'}."
            )
    lists = {name: [on] if isinstance(on, str) else on for name, on in placement.items()}
    return {name: tuple(str(axis).lower().replace("dcn", NETWORK) for axis in on) for name, on in lists.items()}


def _fits(shape: Sequence[int], target: Target) -> bool:
    """Switches join whole cubes of a pod into any shape."""
    if target.wraparound == "cubes" and all(target.wraps(tuple(shape))):
        return math.prod(shape) <= math.prod(target.largest_slice)
    return all(size <= limit for size, limit in zip(sorted(shape), sorted(target.largest_slice), strict=True))


def _checked_shape(shape: tuple[int, ...], target: Target, chips: int, cores: int) -> tuple[int, ...]:
    text, rank = "x".join(map(str, shape)), len(target.largest_slice)
    shape += (1,) * (rank - len(shape))
    if len(shape) > rank or not _fits(shape, target):
        largest = "x".join(map(str, target.largest_slice))
        raise TargetError(f"{target.name} has no slice of {text}: its largest is {largest}. Use several smaller ones.")
    if chips % math.prod(shape):
        devices = f"{chips * cores} devices" + (", two to a chip," if cores > 1 else "")
        raise TargetError(f"The mesh's {devices} do not fill whole slices of {text}. Give a shape that divides them.")
    return shape


def _default_shape(target: Target, chips: int) -> tuple[int, ...]:
    """The largest slice that divides the chips; of those, whole cubes if that closes rings, then the squarest."""
    shapes = itertools.combinations_with_replacement(divisors(chips), len(target.largest_slice))
    best = max(
        (shape for shape in shapes if chips % math.prod(shape) == 0 and _fits(shape, target)),
        key=lambda shape: (math.prod(shape), all(target.wraps(shape)), -sum(shape)),
    )
    return tuple(sorted(best, key=lambda size: (size == 1, size)))


def _physical_axes(target: Target, shape: tuple[int, ...], slices: int, cores: int) -> tuple[PhysicalAxis, ...]:
    if slices > 1 and target.network is None:
        raise TargetError(
            f"The mesh needs {slices} slices of {target.name}, which has no network between slices. "
            "Add a [network] table to its file, or enlarge links.shape."
        )
    network = PhysicalAxis(NETWORK, slices, "switch", target.network or target.link)
    if target.kind == "switch":
        return network, PhysicalAxis("node", shape[0], "switch", target.link)
    wirings = ["ring" if wraps and size > 2 else "line" for size, wraps in zip(shape, target.wraps(shape), strict=True)]
    torus = [PhysicalAxis(*axis, target.link) for axis in zip("XYZ", shape, wirings, strict=False)]
    return network, *torus, *([PhysicalAxis(CORE, cores, "line", target.cores)] if target.cores else [])
