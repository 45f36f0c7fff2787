"""The layouts worth predicting: broad starting points, and small changes to a good one.

A starting point gives each axis of a mesh one scheme, with or without FSDP. A change moves one mesh axis in one group
of arguments or in one constraint, or drops a constraint.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from spmdsim.cost.flops import flops
from spmdsim.search.advice.layouts import Layout, Space, dividing
from spmdsim.search.dimensions import Scheme
from spmdsim.sharding.arithmetic import factorizations
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec, make_spec, shard_count, spec_axes


def resized(space: Space, devices: int, fixed: Mesh | None) -> Iterator[Layout]:
    """The user's own specs and constraints on meshes with the same names, those nearest to theirs first."""
    written = space.as_written
    own = written.mesh.shape
    if not own or (fixed and list(fixed.shape) != list(own)):
        return
    shapes = [tuple(fixed.shape.values())] if fixed else _shapes_near(list(own.values()), devices)
    for sizes in sorted(shapes, key=lambda sizes: sum(abs(math.log(a / b)) for a, b in zip(sizes, own.values()))):
        mesh = Mesh(zip(own, sizes))
        yield Layout(mesh, tuple(dividing(s, a.shape, mesh) for s, a in zip(written.arguments, space.arguments)))


def _shapes_near(own: Sequence[int], devices: int) -> list[tuple[int, ...]]:
    """A code base may have a dozen axes, most of size 1. Of those, one at a time is brought in."""
    in_use = {index for index, size in enumerate(own) if size > 1}
    found: dict[tuple[int, ...], None] = {}
    for axes in {frozenset(in_use | {extra}) for extra in range(len(own))}:
        for sizes in factorizations(devices, len(axes)):
            chosen = dict(zip(sorted(axes), sizes))
            found[tuple(chosen.get(index, 1) for index in range(len(own)))] = None
    return sorted(found)


def from_schemes(space: Space, devices: int, fixed: Mesh | None) -> list[tuple[float, Mesh, tuple[Scheme, ...]]]:
    """Meshes with a scheme for each axis, by the fewest matmul operations that a device could then do."""
    schemes = space.dimensions.schemes()
    work: dict[tuple[tuple[object, int], ...], float] = {}
    for op in space.dimensions.matmuls:
        meeting = tuple(space.dimensions.sizes_in(op).items())
        work[meeting] = work.get(meeting, 0) + flops(op)
    if fixed:
        choices = itertools.islice(itertools.product(schemes, repeat=len(fixed.shape)), 2000)
        options = [(fixed, chosen) for chosen in choices]
    else:
        shapes = [(devices,), *(sizes for sizes in factorizations(devices, 2) if min(sizes) > 1)]
        pairs = [(sizes, chosen) for sizes in shapes for chosen in itertools.permutations(schemes, len(sizes))]
        names = {chosen: _axis_names(space, chosen) for chosen in dict.fromkeys(chosen for _, chosen in pairs)}
        options = [_on_own_axes(space, names[chosen], sizes, chosen) for sizes, chosen in pairs]

    def least(mesh: Mesh, chosen: Sequence[Scheme]) -> float:
        total = 0.0
        for meeting, count in work.items():
            sizes = dict(meeting)
            for size, scheme in zip(mesh.shape.values(), chosen):
                if (split := next((d for d in sizes if d in scheme and sizes[d] % size == 0), None)) is not None:
                    count, sizes[split] = count / size, sizes[split] // size
            total += count
        return total

    return sorted(((least(*option), *option) for option in options), key=lambda option: option[0])


def _axis_names(space: Space, chosen: Sequence[Scheme]) -> list[str]:
    """Each scheme gets the user's axis that does most of its work today. New names are for when theirs run out."""
    claims = [(bytes, i, axis) for i, scheme in enumerate(chosen) for axis, bytes in space.axes_along(scheme).items()]
    names: dict[int, str] = {}
    for _, index, axis in sorted(claims, key=lambda claim: -claim[0]):
        if index not in names and axis not in names.values():
            names[index] = axis
    own = space.as_written.mesh.shape
    for index, usual in enumerate(_usual_names(space, chosen)):
        if index not in names:
            spare = sorted(own, key=lambda axis: (axis != usual, own[axis] == 1)) + [usual, "x", "y"]
            names[index] = next(name for name in spare if name not in names.values())
    return [names[index] for index in range(len(chosen))]


def _on_own_axes(
    space: Space, names: Sequence[str], sizes: Sequence[int], chosen: Sequence[Scheme]
) -> tuple[Mesh, tuple[Scheme, ...]]:
    """The user's other axes stay where they are, with size 1, since the rest of their code names them."""
    used = iter(zip(names, sizes, chosen))
    axes = [next(used) if axis in names else (axis, 1, frozenset()) for axis in space.as_written.mesh.shape]
    axes += used
    return Mesh((name, size) for name, size, _ in axes), tuple(scheme for _, _, scheme in axes)


def _usual_names(space: Space, chosen: Sequence[Scheme]) -> list[str]:
    """An axis is "data" if it splits the first dimension of the matmuls' results, as a batch does, and else "model"."""
    batches = {space.dimensions.of(site.example)[:1] for site in space.sites}
    inputs = {d for argument in space.arguments for d in space.dimensions.of(argument)}
    names = ["data" if any((d,) in batches and d in inputs for d in scheme) else "model" for scheme in chosen]
    return names if space.sites and len(set(names)) == len(names) else ["x", "y"][: len(chosen)]


def laid_out(space: Space, mesh: Mesh, chosen: Sequence[Scheme], stored: Sequence[str]) -> Layout:
    """Weights that are stored split pull activations their way, so with `stored` axes every matmul is constrained."""
    arguments = tuple(
        (None,) * value.type.rank if index in space.fixed else space.spec_for(value, mesh, chosen, stored)
        for index, value in enumerate(space.arguments)
    )
    added = (
        tuple((i, space.spec_for(site.example, mesh, chosen)) for i, site in enumerate(space.sites)) if stored else ()
    )
    return Layout(mesh, arguments, added, space.everything_written)


def _with_fewer_constraints(layout: Layout) -> Iterator[Layout]:
    if layout.added:
        yield layout._replace(added=())
    for entry in layout.added:
        yield layout._replace(added=tuple(other for other in layout.added if other is not entry))


def changes(space: Space, layout: Layout, sites: dict[int, Spec]) -> Iterator[Layout]:
    """Every layout that is one step away, the likeliest gains first. `sites` has each site's present spec."""
    yield from _with_fewer_constraints(layout)
    for group in space.groups():
        for spec in _neighbours(layout.arguments[group[0]], space.arguments[group[0]].shape, layout.mesh):
            yield layout._replace(
                arguments=tuple(spec if i in group else old for i, old in enumerate(layout.arguments))
            )
    for index in space.everything_written - layout.removed:
        yield layout._replace(removed=layout.removed | {index})
    for index, present in sites.items():
        for spec in _neighbours(present, space.sites[index].example.shape, layout.mesh):
            yield layout._replace(added=tuple(sorted((dict(layout.added) | {index: spec}).items())))


def _neighbours(spec: Spec, shape: Sequence[int], mesh: Mesh) -> Iterator[Spec]:
    """The specs that differ in where one axis is, or in whether it is used."""
    for axis in (axis for axis, size in mesh.shape.items() if size > 1):
        without = [[name for name in axes if name != axis] for axes in spec_axes(spec)]
        options = [without]
        for dim, size in enumerate(shape):
            if size % shard_count([*without[dim], axis], mesh) == 0:
                options.append([*without[:dim], [*without[dim], axis], *without[dim + 1 :]])
        yield from (option for option in map(make_spec, options) if option != spec)
