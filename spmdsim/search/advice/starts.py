"""The layouts that a search starts from: the user's own on other meshes, and a *role* for each mesh axis.

A role says which dimensions the axis splits. The usual kinds of parallelism are all roles:

    data       the batch                       FSDP       the batch, and weights are stored split
    tensor     heads and the hidden layer      sequence   the same, and elsewhere the sequence
    context    the sequence                    expert     the experts, and elsewhere the batch
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from spmdsim.search.annotations import ARGUMENTS, SITE, Annotation, Annotations, Choice
from spmdsim.search.dimensions import Dimension, Scheme
from spmdsim.sharding.arithmetic import factorizations
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec, dividing, make_spec, shard_count, spec_axes

_MOST_SIZES = 12
_SMALL = 0.002  # Of all the arguments' bytes. Smaller weights are not worth storing split.


class Layout(NamedTuple):
    mesh: Mesh
    choice: Choice


class Role(NamedTuple):
    """The axis splits the dimensions of its `scheme`.

    An activation that has none of those is split along `elsewhere`, and if the role `stores`, a weight along any.
    """

    scheme: Scheme
    stores: bool = False
    elsewhere: Dimension | None = None


def resized(annotations: Annotations, devices: int, fixed: Mesh | None) -> Iterator[Layout]:
    """The user's own specs on meshes with the same names, those nearest to theirs first."""
    own = annotations.mesh.shape
    if not own or (fixed and list(fixed.shape) != list(own)):
        return
    in_use = [name for name, size in own.items() if size > 1] or list(own)[:1]
    shapes = [fixed.shape] if fixed else [own | dict(zip(in_use, s)) for s in factorizations(devices, len(in_use))]
    shapes.sort(key=lambda shape: sum(abs(math.log(shape[name] / size)) for name, size in own.items()))
    for mesh in map(Mesh, shapes[:_MOST_SIZES]):
        specs = zip(annotations, annotations.written)
        yield Layout(mesh, tuple(spec and dividing(spec, each.shape, mesh) for each, spec in specs))


def meshes_of(devices: int) -> list[Mesh]:
    """Those of one axis and of two. `Roles.named` gives them their names."""
    shapes = [(devices,), *(sizes for sizes in factorizations(devices, 2) if min(sizes) > 1)]
    return [Mesh(zip("xy", sizes)) for sizes in shapes]


class Roles:
    def __init__(self, annotations: Annotations) -> None:
        self._annotations, dimensions = annotations, annotations.dimensions
        self._schemes = dimensions.schemes() or [frozenset()]
        self._batches = dimensions.batches.intersection(
            d for i in annotations.of_kind(SITE) for d in annotations[i].dimensions
        )
        self._largest = _SMALL * sum(len(each.arguments) * each.example.type.bytes for each in annotations)

    def best(self, mesh: Mesh, score: Callable[[Layout], float]) -> list[tuple[float, tuple[Role, ...]]]:
        """All that were scored, best first. One axis after another takes its best role, until none changes."""
        scores: dict[tuple[Role, ...], float] = {}

        def scored(roles: tuple[Role, ...]) -> float:
            if roles not in scores:
                scores[roles] = score(self.laid_out(mesh, roles))
            return scores[roles]

        axes = [axis for axis, size in enumerate(mesh.shape.values()) if size > 1]
        roles, before = min(((Role(scheme, True),) * len(mesh.shape) for scheme in self._schemes), key=scored), None
        while roles != before:
            before = roles
            for axis in axes[::-1]:
                options = [(*roles[:axis], role, *roles[axis + 1 :]) for role in self._near(roles[axis])]
                plain = sorted(options, key=scored)[:2]
                varied = (
                    (*roles[:axis], role, *roles[axis + 1 :]) for each in plain for role in self._like(each[axis])
                )
                roles = min((roles, *varied), key=scored)
        return sorted(((seconds, roles) for roles, seconds in scores.items()), key=lambda pair: pair[0])

    def _near(self, role: Role) -> list[Role]:
        return [Role(scheme, role.stores) for scheme in self._schemes]

    def _like(self, role: Role) -> list[Role]:
        others = [] if role.scheme & self._batches else sorted(self._batches)[:2]
        return [Role(role.scheme, stores, elsewhere) for elsewhere in (None, *others) for stores in (False, True)]

    def laid_out(self, mesh: Mesh, roles: Sequence[Role]) -> Layout:
        """Every site has a constraint, since weights that are stored split would pull activations their way."""
        return Layout(mesh, tuple(self._spec(each, mesh, roles) for each in self._annotations))

    def _spec(self, annotation: Annotation, mesh: Mesh, roles: Sequence[Role]) -> Spec:
        shape, logical = annotation.shape, annotation.dimensions
        dims: list[list[str]] = [[] for _ in shape]

        def room(axis: str) -> list[int]:
            return [d for d, size in enumerate(shape) if size % shard_count([*dims[d], axis], mesh) == 0]

        stored = []
        for axis, role in zip(mesh.shape, roles):
            places = [d for d in room(axis) if logical[d] in role.scheme]
            if mesh.shape[axis] == 1:
                continue
            if places := places or [d for d in room(axis) if logical[d] == role.elsewhere]:
                dims[places[0]].append(axis)
            elif role.stores and self._is_stored(annotation):
                stored.append(axis)
        split = [bool(axes) for axes in dims]
        for axis in stored:
            if places := room(axis):
                dims[min(places, key=lambda d: (split[d], not dims[d], -shape[d]))].append(axis)
        return make_spec(dims)

    def _is_stored(self, annotation: Annotation) -> bool:
        is_large = len(annotation.arguments) * annotation.example.type.bytes >= self._largest
        return annotation.kind == ARGUMENTS and is_large and self._batches.isdisjoint(annotation.dimensions)

    def named(self, mesh: Mesh, roles: Sequence[Role]) -> Layout:
        """With the user's own axes. Those left over stay, with size 1, since the rest of their code names them."""
        names = self._names(roles)
        used = iter(zip(names, mesh.shape.values(), roles))
        axes = [next(used) if axis in names else (axis, 1, Role(frozenset())) for axis in self._annotations.mesh.shape]
        axes += used
        return self.laid_out(Mesh((name, size) for name, size, _ in axes), [role for _, _, role in axes])

    def _names(self, roles: Sequence[Role]) -> list[str]:
        """Each role gets the user's axis that does most of its work today. New names are for when theirs run out."""
        claims: Counter[tuple[int, str]] = Counter()
        for each in self._annotations:
            for dimension, axes in zip(each.dimensions, spec_axes(each.spec)):
                owners = (index for index, role in enumerate(roles) if dimension in role.scheme)
                claims.update({(index, axis): each.example.type.bytes for index in owners for axis in axes})
        names: dict[int, str] = {}
        for (index, axis), _ in claims.most_common():
            if index not in names and axis not in names.values():
                names[index] = axis
        own = self._annotations.mesh.shape
        usual = ["data" if role.scheme & self._batches else "model" for role in roles]
        for index, name in enumerate(usual if self._batches and len(set(usual)) == len(usual) else "xy"[: len(roles)]):
            if index not in names:
                spare = sorted(own, key=lambda axis: (axis != name, own[axis] == 1)) + [name, "x", "y"]
                names[index] = next(each for each in spare if each not in names.values())
        return [names[index] for index in range(len(roles))]
