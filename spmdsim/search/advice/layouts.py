"""A layout is one answer: a mesh, a spec for each argument, constraints to add, and the user's own to remove.

`Space` knows a program well enough to turn any layout of it into an `Edit`.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from spmdsim.analysis.names import argument_names, fold_numbers, helpers
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Module, Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.source import Source
from spmdsim.search.dimensions import Dimension, Dimensions
from spmdsim.search.edits import Edit
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec, make_spec, shard_count, spec_axes, spec_of

_CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")


class Layout(NamedTuple):
    mesh: Mesh
    arguments: tuple[Spec, ...]
    added: tuple[tuple[int, Spec], ...] = ()  # By index into `Space.sites`.
    removed: frozenset[int] = frozenset()  # By index into `Space.written`.


@dataclasses.dataclass
class Site:
    """A place for a constraint: the result of one line's matmul, in every layer.

    JAX puts a constraint on the value's gradient too, which is the first operand of the `backward` matmuls.
    """

    example: Value
    source: Source
    forward: list[Op] = dataclasses.field(default_factory=list)
    backward: list[Op] = dataclasses.field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return [*(op.result for op in self.forward), *(op.operands[0] for op in self.backward)]


class Written(NamedTuple):
    """One of the user's constraints, with its copies in other layers and in the backward pass."""

    source: Source
    results: list[Value]


class Space:
    def __init__(self, given: Prediction) -> None:
        self.given = given
        self.module = given.program.module
        self.names = argument_names(given)
        main = given.annotated.module.main
        self.arguments = main.body.args
        self.dimensions = Dimensions(given)
        self._helpers = helpers(given)
        self.sites = self._sites()
        self.written = _written(given.annotated.module, self._helpers)
        self.is_manual = any(op.name == "sdy.manual_computation" for op in self.module.walk())
        self.is_explicit = has_explicit_axes(given)
        self.fixed = {i for i, slot in enumerate(given.program.convention.slots) if slot.leaf is None}
        self._ties = self._tie_results(main.body.returns)

    @property
    def as_written(self) -> Layout:
        specs = tuple(spec_of(argument.sharding, argument.type.rank) for argument in self.arguments)
        return Layout(self.given.mesh or Mesh({}), specs)

    @property
    def everything_written(self) -> frozenset[int]:
        return frozenset(range(len(self.written)))

    def axes_along(self, dimensions: Collection[Dimension]) -> Counter[str]:
        """The user's axes that split these dimensions, by the bytes of the arguments and matmuls that they split."""
        found: Counter[str] = Counter()
        for value in (*self.arguments, *(site.example for site in self.sites)):
            axes = spec_axes(spec_of(value.sharding, value.type.rank))
            for dimension, names in zip(self.dimensions.of(value), axes):
                found.update({name: value.type.bytes for name in names if dimension in dimensions})
        return found

    def groups(self) -> list[list[int]]:
        """The arguments that change together: first all with the same dimensions, then all named alike among them."""
        coarse, fine = defaultdict(list), defaultdict(list)
        for index, argument in enumerate(self.arguments):
            if argument.type.rank and index not in self.fixed:
                coarse[argument.shape, self.dimensions.of(argument)].append(index)
                fine[argument.shape, self.dimensions.of(argument), fold_numbers(self.names[index])].append(index)
        groups = [*coarse.values(), *(group for group in fine.values() if group not in coarse.values())]
        return sorted(groups, key=lambda group: -len(group) * self.arguments[group[0]].type.bytes)

    def edit(self, layout: Layout, results: Sequence[Spec] | None = None) -> Edit:
        """`results` fixes every result's spec. Without it, state leaves as it came and propagation decides the rest."""
        keeps_axes = self.given.mesh is not None and list(layout.mesh.shape) == list(self.given.mesh.shape)
        specs = self._result_specs(layout, keeps_axes) if results is None else dict(enumerate(results))
        removed = layout.removed if keeps_axes else self.everything_written
        return Edit(
            arguments={i: spec for i, spec in enumerate(layout.arguments) if self.arguments[i].type.is_tensor},
            results={i: specs.get(i) for i, value in enumerate(self.module.main.body.returns) if value.type.is_tensor},
            changed={value: None for index in removed for value in self.written[index].results},
            added={value: (spec,) for index, spec in layout.added for value in self.sites[index].values},
            mesh=layout.mesh,
        )

    def site_specs(self, prediction: Prediction) -> tuple[tuple[int, Spec], ...]:
        """How a prediction shards the value at each site, which is found by its place in the source."""
        matmuls = reversed(_matmuls(prediction.annotated.module))
        results = {(op.loc.source.skipping(self._helpers), op.result.shape): op.result for op in matmuls}
        found = ((index, results.get((site.source, site.example.shape))) for index, site in enumerate(self.sites))
        return tuple((index, spec_of(value.sharding, value.type.rank)) for index, value in found if value)

    def _result_specs(self, layout: Layout, keeps_axes: bool) -> dict[int, Spec]:
        specs = {}
        for index, value in enumerate(self.module.main.body.returns):
            asked = self.given.annotated.problem.results[index] if keeps_axes else None
            argument, is_state = self._ties.get(index, (None, False))
            if argument is not None and (is_state or asked is None):
                specs[index] = layout.arguments[argument]
            elif asked is not None:
                specs[index] = dividing(spec_of(asked, value.type.rank), value.shape, layout.mesh)
        return specs

    def _tie_results(self, results: Sequence[Value]) -> dict[int, tuple[int, bool]]:
        """The argument that each result must be sharded like, lest a layout win by leaving work to the next call.

        State has all of an argument's dimensions. A layer's output has its input's shape and first dimension.
        """
        whole: dict[object, list[int]] = defaultdict(list)
        leading: dict[object, int] = {}
        for index, argument in enumerate(self.arguments):
            whole[argument.type, self.dimensions.of(argument)].append(index)
            leading.setdefault((argument.shape, self.dimensions.of(argument)[:1]), index)
        ties = {}
        for index, result in enumerate(results):
            dimensions = self.dimensions.of(result)
            if result.shape and (same := whole[result.type, dimensions]):
                ties[index] = same[0], True
                same.append(same.pop(0))
            elif result.shape and (result.shape, dimensions[:1]) in leading:
                ties[index] = leading[result.shape, dimensions[:1]], False
        return ties

    def _sites(self) -> list[Site]:
        """A matmul in a function that several lines call cannot take a constraint for each, and is no site."""
        sites: dict[object, Site] = {}
        owners: dict[Op | None, set[object]] = defaultdict(set)
        for op in self.dimensions.matmuls:
            source = op.loc.source
            if op.origin is None or op.origin.name not in MATMULS or not source.stack:
                continue
            backward = source.phase == "backward"
            value = op.operands[0] if backward else op.result
            key = (source.stack, fold_numbers(source.scope), value.shape, self.dimensions.of(value))
            site = sites.setdefault(key, Site(value, source.skipping(self._helpers)))
            (site.backward if backward else site.forward).append(op)
            owners[op.origin].add(key)
        return [
            site for site in sites.values() if site.forward and all(len(owners[op.origin]) == 1 for op in site.forward)
        ]

    def spec_for(
        self, value: Value, mesh: Mesh, schemes: Sequence[Collection[Dimension]], stored: Collection[str] = ()
    ) -> Spec:
        """Each axis splits its scheme's dimension. Failing that, a `stored` one splits any, as in FSDP."""
        dims: list[list[str]] = [[] for _ in value.shape]
        logical = self.dimensions.of(value)

        def room(axis: str) -> list[int]:
            return [d for d, size in enumerate(value.shape) if size % shard_count([*dims[d], axis], mesh) == 0]

        left_over = []
        for axis, scheme in zip(mesh.shape, schemes):
            if own := [d for d in room(axis) if logical[d] in scheme]:
                dims[own[0]].append(axis)
            elif axis in stored and value.type.rank > 1:
                left_over.append(axis)
        for axis in left_over:
            if places := room(axis):
                dims[min(places, key=lambda d: (bool(dims[d]), -value.shape[d]))].append(axis)
        return make_spec(dims)


def has_explicit_axes(prediction: Prediction) -> bool:
    return any(getattr(mesh, "explicit_axes", ()) for mesh in prediction.program.jax_meshes)


def result_specs(prediction: Prediction) -> tuple[Spec, ...]:
    main = prediction.annotated.module.main
    shardings = main.result_shardings or [None] * len(main.body.returns)
    return tuple(spec_of(sharding, value.type.rank) for sharding, value in zip(shardings, main.body.returns))


def dividing(spec: Spec, shape: Sequence[int], mesh: Mesh) -> Spec:
    """Without the axes that would split a dimension unevenly, which JAX forbids of arguments and results."""
    return make_spec(
        [axis for end, axis in enumerate(axes, 1) if size % shard_count(axes[:end], mesh) == 0]
        for axes, size in zip(spec_axes(spec), shape)
    )


def _matmuls(module: Module) -> list[Op]:
    return [op for op in module.walk() if op.name in MATMULS]


def _written(module: Module, helpers: Collection[str]) -> list[Written]:
    """One for each line that the user would edit, which is not in the wrapper that they all go through."""
    found: dict[object, Written] = {}
    for op in module.walk():
        if op.origin and op.origin.name in _CONSTRAINTS and op.name == "sdy.reshard":
            source = op.origin.loc.source.skipping(helpers)
            found.setdefault(source.shown_frames, Written(source, [])).results.append(op.result)
    return list(found.values())
