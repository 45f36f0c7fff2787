"""What a search can change: the shardings that a program states, and the places where it could state one.

Those that belong together are one `Annotation`, and always change together:

    arguments     a weight in every layer, its optimizer's moments, and the results that they come back as
    constraint    one line of the source, in every layer and in the recomputed and the backward pass
    site          the result of one line's matmul or lookup, where a constraint could be added

A *choice* has a spec for each annotation, or None for one that is left to propagation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from spmdsim.analysis.names import fold_numbers
from spmdsim.analysis.op_names import called
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Module, Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.source import Source
from spmdsim.search.dimensions import Dimension, Dimensions
from spmdsim.search.editor import Places
from spmdsim.search.edits import Edit, as_written, is_from_type
from spmdsim.search.state import state_of
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_type
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec, spec_of

ARGUMENTS, RESULTS, CONSTRAINT, SITE = "arguments", "results", "constraint", "site"
Choice = tuple[Spec | None, ...]
T = TypeVar("T")
_WRITTEN = ("sdy.sharding_constraint", "sdy.reshard")


@dataclass(eq=False)
class Annotation:
    """`spec` is what the `example` has now, whether that is stated or propagated.

    `arguments` and `results` are positions. `values` are the results of a constraint's copies, or a site's values and
    their gradients, since JAX constrains those too.
    """

    kind: str
    example: Value
    dimensions: tuple[Dimension, ...]
    spec: Spec
    source: Source = field(default_factory=Source)
    arguments: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    order: Sequence[int] = ()
    """How an einsum transposes the matmul's result before the user has it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    @property
    def type(self) -> str:
        return format_type(self.example.type.dtype, self.as_held(self.shape))

    def as_held(self, entries: tuple[T, ...]) -> tuple[T, ...]:
        """A spec or a shape of the example, for the array that the user's code holds."""
        return tuple(entries[dim] for dim in self.order) or entries


class Annotations(Sequence[Annotation]):
    """Those of one prediction. `skip` names the helpers whose callers' lines the user would edit.

    A gradient that is sharded like its weight stays so, as does a layer's output that is like its input. Otherwise a
    layout could win by leaving work to the next call. With `tie_results` they are made alike, whatever they are now.
    """

    def __init__(
        self, prediction: Prediction, dimensions: Dimensions, skip: Iterable[str], *, tie_results: bool = False
    ) -> None:
        self.prediction, self.dimensions, self._skip = prediction, dimensions, frozenset(skip)
        self.mesh = prediction.mesh or Mesh({})
        self._main, self._problem = prediction.annotated.module.main, prediction.annotated.problem
        self._found: dict[Hashable, Annotation] = {}
        self.from_types: list[Value] = []  # The constraints with which JAX states the types of Explicit axes.
        self.unsaid: list[Value] = []  # Those that no spec can say.
        self._add_results(self._add_arguments(), tie_results)
        self._add_constraints()
        self._add_sites()
        self._listed = [each for each in self._found.values() if each.kind != SITE or each.source.stack]
        self.written: Choice = tuple(None if each.kind == SITE else each.spec for each in self)

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, index: int) -> Annotation:  # type: ignore[override]
        return self._listed[index]

    def __iter__(self) -> Iterator[Annotation]:
        return iter(self._listed)

    def of_kind(self, *kinds: str) -> list[int]:
        return [index for index, each in enumerate(self) if each.kind in kinds]

    def alike(self, choice: Choice, among: Iterable[int]) -> list[tuple[int, ...]]:
        """Several lines may state one sharding for one array, such as the residual stream, and be wrong together."""
        families: dict[Hashable, list[int]] = defaultdict(list)
        for index in among:
            each = self[index]
            families[each.kind, each.shape, each.dimensions, choice[index] or each.spec].append(index)
        return list(map(tuple, families.values()))

    def twins(self, choice: Choice) -> list[tuple[int, ...]]:
        """Arguments of one shape and spec, such as a cache's keys and values, usually come from one rule."""
        families: dict[Hashable, list[int]] = defaultdict(list)
        for index in self.of_kind(ARGUMENTS):
            has_a_batch = not self.dimensions.batches.isdisjoint(self[index].dimensions)
            families[self[index].shape, has_a_batch, choice[index]].append(index)
        return list(map(tuple, families.values()))

    def edit(self, changes: Mapping[int, Spec | None]) -> Edit:
        """Gives these annotations new specs."""
        changed = [(self[index], spec) for index, spec in changes.items()]
        constraints = {v: spec for each, spec in changed if each.kind == CONSTRAINT for v in each.values}
        return Edit(
            arguments={i: spec for each, spec in changed for i in each.arguments},
            results={i: spec for each, spec in changed for i in each.results},
            changed={**dict.fromkeys(self._retyped(changed)), **constraints},
            added={v: (spec,) for each, spec in changed if each.kind == SITE and spec for v in each.values},
        )

    def _retyped(self, changed: Iterable[tuple[Annotation, Spec | None]]) -> list[Value]:
        """Under Explicit axes a new trace gives other types to what is made from a changed value, and to gradients."""
        reached = self.dimensions.onwards(
            (value, dim)
            for each, spec in (changed if self.from_types else ())
            for dim, (old, new) in enumerate(zip(each.spec, spec or each.spec))
            for value in (*each.values, *(self._main.body.args[i] for i in each.arguments))
            if old != new
        )
        like = set(map(self.dimensions.of, reached))
        return [v for v in self.from_types if v in reached or (_is_a_gradient(v) and self.dimensions.of(v) in like)]

    def edit_for(self, mesh: Mesh, choice: Choice) -> Edit:
        """For a whole choice. If the mesh only has other sizes and the specs are the user's, the body is left alone."""
        keeps_axes = list(mesh.shape) == list(self.mesh.shape)
        edit = self.edit({i: spec for i, spec in enumerate(choice) if self.is_edited(i, spec, keeps_axes)})
        if keeps_axes and not edit.touches_the_body:
            return edit._replace(mesh=mesh)
        others = [*self.from_types, *([] if keeps_axes else self.unsaid)]
        return edit._replace(changed={**dict.fromkeys(others), **edit.changed}, mesh=mesh)

    def first_astray(self, annotated: Module, wanted: Mapping[int, Spec | None]) -> int | None:
        """Of some constraints or sites, the earliest whose array has another spec in an edited form of the program."""
        old, new = Places(self.prediction.annotated.module), Places(annotated)
        owners = {
            old.of(as_written(value.op.operands[0]) if value.op and self[index].kind == CONSTRAINT else value): index
            for index in wanted
            for value in self[index].values
        }
        for value in (value for op in annotated.walk() for value in op.results if value.shape):
            index = owners.get(new.of(value))
            if index is not None and spec_of(value.sharding, value.type.rank) != wanted[index]:
                return index
        return None

    def is_edited(self, index: int, spec: Spec | None, keeps_axes: bool) -> bool:
        kind = self[index].kind
        return spec != self.written[index] or kind in (ARGUMENTS, RESULTS) or (kind == CONSTRAINT and not keeps_axes)

    @cached_property
    def is_explicit(self) -> bool:
        """Whether the mesh's axes are Explicit, so that JAX has stated the sharding of most ops."""
        if meshes := self.prediction.program.jax_meshes:
            return any(mesh.explicit_axes for mesh in meshes)
        stated = sum(value.op is not None and called(value.op).startswith("explicit") for value in self.from_types)
        return stated > sum(len(each.values) for each in self if each.kind == CONSTRAINT) // 2

    def _like(self, kind: str, value: Value, sharding: Sharding | None, *place: Hashable) -> Annotation:
        dimensions, spec = self.dimensions.of(value), spec_of(sharding, value.type.rank)
        key = kind, value.shape, None if kind == CONSTRAINT else dimensions, None if kind == SITE else spec, place
        if key not in self._found:
            self._found[key] = Annotation(kind, value, dimensions, spec)
        return self._found[key]

    def _add_arguments(self) -> dict[int, Annotation]:
        found = {}
        for index, (value, slot) in enumerate(zip(self._main.body.args, self.prediction.program.convention.slots)):
            if value.shape and slot.leaf is not None and has_a_spec(value.sharding):
                found[index] = self._like(ARGUMENTS, value, value.sharding)
                found[index].arguments.append(index)
        return found

    def _add_results(self, arguments: dict[int, Annotation], is_tied: bool) -> None:
        state = {result: arguments.get(each.argument) for result, each in state_of(self.prediction).items()}
        whole = {(each.shape, each.dimensions): each for each in reversed(arguments.values())}
        leading = {(each.shape, each.dimensions[:1]): each for each in reversed(arguments.values())}
        for index, (value, sharding) in enumerate(zip(self._main.body.returns, self._main.result_shardings)):
            if not value.shape or not has_a_spec(sharding):
                continue
            dimensions, is_stated = self.dimensions.of(value), self._problem.results[index] is not None
            model = state.get(index) or (whole.get((value.shape, dimensions)) if is_stated or is_tied else None)
            like = None if is_stated else leading.get((value.shape, dimensions[:1]))
            if like and (is_tied or like.spec == spec_of(sharding, value.type.rank)):
                model = model or like
            if model and (is_tied or not is_stated or model.spec == spec_of(sharding, value.type.rank)):
                model.results.append(index)
            elif is_stated:
                self._like(RESULTS, value, sharding).results.append(index)

    def _add_constraints(self) -> None:
        for op in self.dimensions.runs:
            if op.name != "sdy.reshard" or not op.origin or op.origin.name not in _WRITTEN:
                continue
            if not has_a_spec(op.result.sharding):
                self.unsaid.append(op.result)
            elif is_from_type(op):
                self.from_types.append(op.result)
            elif op.result.shape:
                source = op.loc.source.skipping(self._skip)
                found = self._like(CONSTRAINT, op.result, op.result.sharding, source.shown_frames)
                found.source = found.source if found.values else source
                found.values.append(op.result)

    def _add_sites(self) -> None:
        """An op in a function that several lines call cannot take a constraint for each, and is no site."""
        makers: dict[Annotation, list[Op]] = defaultdict(list)
        owners: dict[Op | None, set[Annotation]] = defaultdict(set)
        for op in self.dimensions.ops:
            if (value := _at_site(op)) and value.shape and value not in self.pinned:
                source = op.loc.source
                site = self._like(SITE, value, value.sharding, source.stack, fold_numbers(source.scope))
                site.values.append(value)
                owners[op.origin].add(site)
                makers[site] += [op] if value.op is op else []
        for site, ops in makers.items():
            if ops and all(len(owners[op.origin]) == 1 for op in ops):
                site.example, site.source = ops[0].result, ops[0].loc.source.skipping(self._skip)
                for user in self.dimensions.users(site.example)[:1]:
                    is_einsum = user.name == "transpose" and user.loc.source.stack == ops[0].loc.source.stack
                    site.order = user.attrs.permutation if is_einsum and "->" in user.loc.source.path else ()

    @cached_property
    def pinned(self) -> dict[Value, Annotation]:
        """The values that the user's constraints fix: their own results, and the operands that they are stamped on."""
        constraints = [each for each in self._found.values() if each.kind == CONSTRAINT]
        found = {value: each for each in constraints for value in each.values}
        for value, each in list(found.items()):
            assert value.op
            operand = value.op.operands[0]
            if operand.op and not operand.op.regions and operand.sharding is value.sharding:
                found.setdefault(operand, each)
        return found


def _at_site(op: Op) -> Value | None:
    """What a matmul or a lookup gives. For one of the backward pass, it is the gradient of that."""
    if op.origin is None or op.origin.name != op.name or op.name not in (*MATMULS, "gather", "scatter"):
        return None
    if op.loc.source.phase == "backward":
        return None if op.name == "gather" else op.operands[-1 if op.name == "scatter" else 0]
    return None if op.name == "scatter" else op.result


def _is_a_gradient(value: Value) -> bool:
    return value.op is not None and value.op.loc.source.phase == "backward"


def has_a_spec(sharding: Sharding | None) -> bool:
    """Not if part of a mesh axis splits a dimension, or if the value is unreduced. A spec says neither."""
    return sharding is None or (not sharding.unreduced and all(a.whole for dim in sharding.dims for a in dim.axes))
