"""Which device of a machine is at each position of a mesh: as `jax.make_mesh` has it, or as the user asks.

Either way the answer has a row for each position, with that device's place along each physical axis.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from spmdsim.cost.targets import Link, TargetError

NETWORK, CORE = "network", "core"


class PhysicalAxis(NamedTuple):
    name: str
    size: int
    wiring: str  # "ring", "line" or "switch"
    link: Link


@dataclasses.dataclass(slots=True)
class _Device:
    """As much of a TPU as `mesh_utils` looks at."""

    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def as_jax_does(
    sizes: Mapping[str, int], axes: Sequence[PhysicalAxis], crossing: Mapping[str, int], device_kind: str
) -> np.ndarray:
    """The axes in `crossing`, and then the first others, go between slices, as in `create_hybrid_device_mesh`."""
    slices, between = axes[0].size // math.prod(crossing.values()), []
    for name, size in sizes.items():
        between.append(crossing.get(name) or math.gcd(size, slices))
        slices //= 1 if name in crossing else between[-1]
    inside = [size // outer for size, outer in zip(sizes.values(), between, strict=True)]
    slice_of, position = (np.zeros(math.prod(sizes.values()), int) for _ in range(2))
    for digits, outer, inner in zip(_digits(list(sizes.values())).T, between, inside, strict=True):
        slice_of, position = slice_of * outer + digits // inner, position * inner + digits % inner
    return np.column_stack([slice_of, _within_slice(inside, axes[1:], device_kind)[position]])


def _digits(sizes: Sequence[int]) -> np.ndarray:
    """Every index into an array of these sizes, in order."""
    rest, digits = np.arange(math.prod(sizes)), np.zeros((math.prod(sizes), len(sizes)), int)
    for index in reversed(range(len(sizes))):
        rest, digits[:, index] = np.divmod(rest, sizes[index])
    return digits


def _within_slice(shape: Sequence[int], axes: Sequence[PhysicalAxis], device_kind: str) -> np.ndarray:
    """JAX numbers a slice's devices by core first, then along X, Y and Z."""
    from jax.experimental import mesh_utils

    if axes[0].wiring == "switch" or math.prod(shape) == 1:
        return _digits([axis.size for axis in axes])
    torus = [axis.size for axis in axes if axis.name != CORE]
    has_cores = len(torus) < len(axes)
    z, y, x, core = _digits([*[*torus, 1, 1][2::-1], axes[-1].size if has_cores else 1]).T
    kind = "TPU7x" if has_cores else device_kind.replace("TPU7x", "")  # JAX knows two cores by this name.
    chips = zip(x.tolist(), y.tolist(), z.tolist())
    devices = [_Device(i, chip, on_chip, kind) for i, (chip, on_chip) in enumerate(zip(chips, core.tolist()))]
    mesh = mesh_utils.create_device_mesh([n for n in shape if n > 1], devices, allow_split_physical_axes=True)
    return np.column_stack([x, y, z][: len(torus)] + ([core] if has_cores else []))[[device.id for device in mesh.flat]]


def as_asked(
    sizes: Mapping[str, int], axes: Sequence[PhysicalAxis], wanted: Mapping[str, tuple[str, ...]]
) -> np.ndarray:
    """Gives out the physical axes: first to the mesh axes that ask, and within each kind to the last first."""
    free = [axis.size for axis in axes]
    parts: dict[str, list[tuple[int, int, int]]] = {name: [] for name in sizes}  # Of an axis, a size and a stride.
    last_first = list(sizes)[::-1]
    for name in sorted(last_first, key=lambda name: len(wanted.get(name, ())) or math.inf):
        left = sizes[name]
        for index in reversed(_indices(wanted[name], axes) if name in wanted else _preferred(left, free)):
            if (size := math.gcd(left, free[index])) > 1:
                parts[name].insert(0, (index, size, axes[index].size // free[index]))
                left, free[index] = left // size, free[index] // size
        if left > 1:
            machine = ", ".join(f"{axis.name}={axis.size}" for axis in axes)
            raise TargetError(
                f"Mesh axis {name}={sizes[name]} does not fit on {' and '.join(wanted[name]) or 'no axis'} "
                f"of a machine with {machine}. Name more physical axes for it, or give another slice shape."
            )
    taken = [part for own in parts.values() for part in own]
    places = np.zeros((math.prod(sizes.values()), len(axes)), int)
    for (index, _, stride), digits in zip(taken, _digits([size for _, size, _ in taken]).T, strict=True):
        places[:, index] += digits * stride
    return places


def _indices(names: tuple[str, ...], axes: Sequence[PhysicalAxis]) -> list[int]:
    known = [axis.name.lower() for axis in axes]
    for name in names:
        if name not in known:
            raise TargetError(f"There is no physical axis {name!r}. Use {', '.join(axis.name for axis in axes)}.")
    return [known.index(name) for name in names]


def _preferred(size: int, free: list[int]) -> Sequence[int]:
    """Axes of the slice whose free chips make up exactly `size`, as many as can be; failing that, all axes."""
    inside = [index for index in range(1, len(free)) if free[index] > 1]
    for count in range(len(inside), 0, -1):
        for chosen in itertools.combinations(inside, count):
            if math.prod(free[index] for index in chosen) == size:
                return chosen
    return range(len(free))
