"""The changes that a search tries on an annotation: an axis is added, dropped, moved or reordered.

There are too many to price them all, so the likeliest come first. A mistake usually disagrees with the rest of the
program. If other annotations put `fsdp` on the batch and `tp` on the heads, then for

    q: [batch, time@fsdp, heads]        the first move is to        [batch@fsdp, time, heads@tp]
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from spmdsim.search.annotations import Annotations, Choice
from spmdsim.search.dimensions import Dimension
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec, divides, make_spec, spec_axes

_MOST_COMBINATIONS = 32


class Move(NamedTuple):
    """Gives some annotations, which are alike, one spec."""

    annotations: tuple[int, ...]
    spec: Spec | None

    def made(self, choice: Choice) -> Choice:
        changed = list(choice)
        for index in self.annotations:
            changed[index] = self.spec
        return tuple(changed)


def neighbours(spec: Spec, shape: Sequence[int], mesh: Mesh) -> Iterator[Spec]:
    """The specs that differ in where one axis is, or in whether it is used."""
    for axis in (axis for axis, size in mesh.shape.items() if size > 1):
        without = [[name for name in axes if name != axis] for axes in spec_axes(spec)]
        options = [without]
        for dim, axes in enumerate(without):
            for place in range(len(axes) + 1):
                options.append([*without[:dim], [*axes[:place], axis, *axes[place:]], *without[dim + 1 :]])
        yield from (new for dims in options if (new := make_spec(dims)) != spec and divides(shape, dims, mesh))


class Habits:
    """Where a choice's annotations put each axis, and in which order."""

    def __init__(self, annotations: Annotations, choice: Choice, mesh: Mesh) -> None:
        self._annotations, self._choice, self._mesh = annotations, choice, mesh
        self._placed: dict[tuple[Dimension, str], set[int]] = defaultdict(set)
        self._ordered: dict[tuple[str, str], set[int]] = defaultdict(set)
        for index, spec in enumerate(choice):
            for dimension, axes in zip(annotations[index].dimensions, spec_axes(spec or ())):
                for axis in axes:
                    self._placed[dimension, axis].add(index)
                for pair in itertools.combinations(axes, 2):
                    self._ordered[pair].add(index)

    def moves(self, family: tuple[int, ...]) -> Iterator[tuple[float, Move]]:
        """Each with how much better it agrees with the other annotations than the present spec does."""
        first = self._annotations[family[0]]
        present = self._choice[family[0]] or first.spec
        now = self._agreement(present, family)
        usual = self._usual(family, present)
        for spec in dict.fromkeys((*usual, *neighbours(present, first.shape, self._mesh))):
            if spec != present:
                yield self._agreement(spec, family) - now, Move(family, spec)

    def _usual(self, family: Sequence[int], present: Spec) -> Iterator[Spec]:
        """Every axis is where it is now, or on a dimension where another annotation has it."""
        first = self._annotations[family[0]]
        now = {axis: dim for dim, axes in enumerate(spec_axes(present)) for axis in axes}
        names = [*now, *(axis for axis, size in self._mesh.shape.items() if size > 1 and axis not in now)]
        places = [
            {now.get(axis): None}
            | {dim: None for dim, d in enumerate(first.dimensions) if _by_others(self._placed[d, axis], family)}
            for axis in names
        ]
        for chosen in itertools.islice(itertools.product(*places), _MOST_COMBINATIONS):
            dims = [[axis for axis, at in zip(names, chosen) if at == dim] for dim in range(len(first.shape))]
            if divides(first.shape, dims, self._mesh):
                yield max(
                    map(make_spec, (dims, [axes[::-1] for axes in dims])), key=lambda s: self._agreement(s, family)
                )

    def _agreement(self, spec: Spec, family: Sequence[int]) -> float:
        """Any use of an axis counts a little, and its use on a batch counts most."""
        total, batches = 0.0, self._annotations.dimensions.batches
        for dimension, axes in zip(self._annotations[family[0]].dimensions, spec_axes(spec)):
            for axis in axes:
                is_usual = _by_others(self._placed[dimension, axis], family)
                total += (1.5 if dimension in batches else 1.0) if is_usual else 0.25
            total -= sum(0.5 for a, b in itertools.combinations(axes, 2) if _by_others(self._ordered[b, a], family))
        return total


def _by_others(annotations: set[int], family: Iterable[int]) -> bool:
    return not annotations.issubset(family)
