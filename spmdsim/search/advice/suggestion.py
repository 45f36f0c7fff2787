"""What `advise` returns: a few suggestions, each with its own plan and the code that brings it about."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, overload

from jax.sharding import PartitionSpec

from spmdsim._util.terminal import one_line
from spmdsim.analysis.names import any_layer, argument_names, code_at
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost
from spmdsim.ir import Module
from spmdsim.records.source import Source
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.search.advice import unread
from spmdsim.search.advice.paste import Code
from spmdsim.sharding.spec import Spec, format_spec, spec_of

PlanT = TypeVar("PlanT")


class Constraint(NamedTuple):
    """A `with_sharding_constraint` to put on the array of this `type` that is made at `source`."""

    source: Source
    type: str
    spec: PartitionSpec


@dataclass(frozen=True, eq=False, repr=False)
class Suggestion(Generic[PlanT]):
    """`plan` was predicted with exactly these shardings, and `saving` is in seconds against the program as given.

    `removed` are the places of the user's own constraints that it does without. Where one of the `constraints` has the
    same place, it stands in for the user's.
    """

    mesh: dict[str, int]
    constraints: tuple[Constraint, ...]
    removed: tuple[Source, ...]
    plan: PlanT
    cost: Cost
    saving: float
    is_as_written: bool
    _prediction: Prediction = field(repr=False)
    _is_explicit: bool = field(repr=False)

    @cached_property
    def _at_entry(self) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
        return specs_at_entry(self._prediction.annotated.module)

    @property
    def in_specs(self) -> Any:
        """PartitionSpecs in a tuple like the positional arguments, then a dict of any keyword arguments."""
        tree = self._prediction.program.convention.in_tree
        args, kwargs = tree.unflatten([_partition_spec(spec) for spec in self._leaves()])
        return (*args, kwargs) if kwargs else args

    @property
    def out_specs(self) -> Any:
        convention = self._prediction.program.convention
        return convention.out_tree.unflatten([_partition_spec(self._at_entry[1][i]) for i in convention.results])

    @property
    def code(self) -> str:
        """Python that builds the mesh and the shardings, with `P` for PartitionSpec, and the edits to the function."""
        sizes, names, kind = tuple(self.mesh.values()), tuple(self.mesh), "Explicit" if self._is_explicit else "Auto"
        lines = [
            f"mesh = jax.make_mesh({sizes}, {names}, axis_types=(jax.sharding.AxisType.{kind},) * {len(names)})",
            *Code(self._prediction, *self._at_entry).lines(),
            "in_shardings, out_shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (in_specs, out_specs))",
        ]
        return "\n".join([*lines, *(f"# {one_line(edit)}" for edit in dict.fromkeys(self._edits()))])

    def _edits(self) -> Iterator[str]:
        added = [each for each in self.constraints if each.source not in self.removed]
        if added and self._is_explicit:
            yield "Give these ops an out_sharding:"
        elif added:
            yield "Pass these arrays through jax.lax.with_sharding_constraint(x, NamedSharding(mesh, ...)):"
        for source, type, spec in added:
            yield f"    {format_spec(tuple(spec))} on the {type} at {_line(source)}"
        for source in self.removed:
            line, new = Source(source.stack), [each for each in self.constraints if each.source == source]
            yield from (
                f"Change the constraint on the {type} at {line} to {format_spec(tuple(spec))}." for _, type, spec in new
            )
            yield from () if new else [f"Remove the constraint at {line}."]

    def to_json(self) -> dict[str, Any]:
        figures = ("step_seconds", "seconds", "seconds_overlapped", "peak_memory", "bytes_sent")
        return {
            **{name: getattr(self.cost, name) for name in figures},
            "mesh": self.mesh,
            "saving": self.saving,
            "is_as_written": self.is_as_written,
            "placement": str(self.cost.placement),
            "arguments": dict(zip(argument_names(self._prediction), self._at_entry[0])),
            "results": self._at_entry[1],
            "constraints": [
                {"file": source.file, "line": source.line, "type": type, "spec": tuple(spec)}
                for source, type, spec in self.constraints
            ],
            "removed": [{"file": source.file, "line": source.line} for source in self.removed],
            "code": self.code,
        }

    def __repr__(self) -> str:
        mesh = ", ".join(f"{name}={size}" for name, size in self.mesh.items() if size > 1) or "1 device"
        change = f"{format_seconds(abs(self.saving))} {'less' if self.saving >= 0 else 'more'}"
        head = (
            f"{mesh}: {format_seconds(self.cost.step_seconds)} ({'as written' if self.is_as_written else change}), "
            f"{format_bytes(self.cost.peak_memory)} at the peak, {format_bytes(self.cost.bytes_sent)} sent"
        )
        body = f"on {self.cost.placement}" + ("" if self.is_as_written else f"\n{self.code}")
        return f"{head}\n{textwrap.indent(body, '    ')}"

    def _leaves(self) -> list[Spec]:
        return [() if at is None else self._at_entry[0][at] for at in unread.positions(self._prediction.program)]


@dataclass(frozen=True, eq=False, repr=False)
class Advice(Sequence[Suggestion[PlanT]]):
    """Suggestions, best first. `baseline` prices the program as given; `finished` is false if time ran out.

    `fixed` says in words what the search could not change.
    """

    _suggestions: tuple[Suggestion[PlanT], ...]
    baseline: Cost
    memory_limit: int
    tried: int
    finished: bool
    fixed: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self._suggestions)

    @overload
    def __getitem__(self, index: int) -> Suggestion[PlanT]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Suggestion[PlanT]]: ...
    def __getitem__(self, index: int | slice) -> Suggestion[PlanT] | Sequence[Suggestion[PlanT]]:
        return self._suggestions[index]

    def to_json(self) -> dict[str, Any]:
        return {
            "estimate": True,
            "target": self.baseline.target.name,
            "baseline": {name: getattr(self.baseline, name) for name in ("step_seconds", "seconds", "peak_memory")},
            **{name: getattr(self, name) for name in ("memory_limit", "tried", "finished", "fixed")},
            "suggestions": [suggestion.to_json() for suggestion in self],
        }

    def __repr__(self) -> str:
        given, devices = self.baseline, counted(len(self.baseline.placement.coordinates), "device")
        over = ", which does not fit" if given.peak_memory > self.memory_limit else ""
        tried = counted(self.tried, "layout") + ("" if self.finished else " (a larger budget would try more)")
        peak = format_bytes(given.peak_memory)
        head = (
            f"Estimates for {given.target.label}, within {format_bytes(self.memory_limit)}, from {tried}.\n"
            f"As given, on {devices}: {format_seconds(given.step_seconds)}, {peak} at the peak{over}."
        )
        head += "".join(f"\nLeft as it is: {what}." for what in self.fixed)
        head += "".join(f"\nIn these estimates, {note}." for note in given.unpriced)
        return "\n\n".join([head, *(f"{rank}. {suggestion}" for rank, suggestion in enumerate(self, 1))])


def specs_at_entry(annotated: Module) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    """Those of the arguments, and those of the results."""
    body = annotated.main.body
    returned = annotated.main.result_shardings or [None] * len(body.returns)
    return (
        tuple(spec_of(value.sharding, value.type.rank) for value in body.args),
        tuple(spec_of(sharding, value.type.rank) for sharding, value in zip(returned, body.returns)),
    )


def _partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*spec) if any(spec) else PartitionSpec()


def _line(source: Source) -> str:
    place, code = any_layer(source), code_at(source)
    return f"{place} (`{textwrap.shorten(code, 60, placeholder=' ...')}`)" if code else place
