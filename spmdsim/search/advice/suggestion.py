"""What `advise` returns: a few suggestions, each with its own plan and the code that brings it about."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar, overload

import jax
from jax.sharding import PartitionSpec

from spmdsim._util.terminal import one_line
from spmdsim.analysis.names import any_layer, argument_names, code_at
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost
from spmdsim.records.source import Source
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.search.advice import paste
from spmdsim.search.advice.layouts import has_explicit_axes
from spmdsim.sharding.spec import Spec, format_spec

PlanT = TypeVar("PlanT")


class Constraint(NamedTuple):
    """A `with_sharding_constraint` to put on the matmul result of this `type` at `source`."""

    source: Source
    type: str
    spec: PartitionSpec


@dataclass(frozen=True, eq=False, repr=False)
class Suggestion(Generic[PlanT]):
    """`plan` was predicted with exactly these shardings, and `saving` is in seconds against the program as given.

    `removed` are the places of the user's own constraints that it does without.
    """

    mesh: dict[str, int]
    constraints: tuple[Constraint, ...]
    removed: tuple[Source, ...]
    plan: PlanT
    cost: Cost
    saving: float
    is_as_written: bool
    _prediction: Prediction = field(repr=False)
    _arguments: tuple[Spec, ...] = field(repr=False)
    _results: tuple[Spec, ...] = field(repr=False)

    @property
    def in_specs(self) -> Any:
        """PartitionSpecs in a tuple like the positional arguments, then a dict of any keyword arguments."""
        tree = self._prediction.program.convention.in_tree
        args, kwargs = tree.unflatten([_partition_spec(spec) for spec in self._leaves()])
        return (*args, kwargs) if kwargs else args

    @property
    def out_specs(self) -> Any:
        convention = self._prediction.program.convention
        return convention.out_tree.unflatten([_partition_spec(self._results[i]) for i in convention.results])

    @property
    def code(self) -> str:
        """Python that builds the mesh and the shardings, with `P` for PartitionSpec, and the edits to the function."""
        convention = self._prediction.program.convention
        args, kwargs = convention.in_tree.children()
        leaves, results = self._leaves(), [self._results[i] for i in convention.results]
        sizes, names = tuple(self.mesh.values()), tuple(self.mesh)
        kind = "Explicit" if has_explicit_axes(self._prediction) else "Auto"
        in_specs = paste.literal(args, leaves[: args.num_leaves], self._roots(args))
        out_specs = paste.literal(convention.out_tree, results, "result", paste.known_parts(args, leaves, "in_specs"))
        lines = [
            f"mesh = jax.make_mesh({sizes}, {names}, axis_types=(jax.sharding.AxisType.{kind},) * {len(names)})",
            f"in_specs = {in_specs}",
            f"out_specs = {out_specs}",
            "in_shardings, out_shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (in_specs, out_specs))",
        ]
        if kwargs.num_leaves:
            lines.append(
                f"kwarg_specs = {paste.literal(kwargs, leaves[args.num_leaves :], 'kwargs')}  # for jax.device_put"
            )
        return "\n".join([*lines, *(f"# {one_line(edit)}" for edit in dict.fromkeys(self._edits()))])

    def _edits(self) -> Iterator[str]:
        if self.constraints:
            yield "Pass these matmuls' results through jax.lax.with_sharding_constraint(x, NamedSharding(mesh, ...)):"
        for source, type, spec in self.constraints:
            yield f"    {format_spec(tuple(spec))} on the {type} at {_line(source)}"
        for source in self.removed:
            yield f"Remove the constraint at {Source(source.stack)}."

    def to_json(self) -> dict[str, Any]:
        figures = ("step_seconds", "seconds", "seconds_overlapped", "peak_memory", "bytes_sent")
        return {
            **{name: getattr(self.cost, name) for name in figures},
            "mesh": self.mesh,
            "saving": self.saving,
            "is_as_written": self.is_as_written,
            "placement": str(self.cost.placement),
            "arguments": dict(zip(argument_names(self._prediction), self._arguments)),
            "results": self._results,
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
        """An argument that the program never reads is replicated."""
        convention = self._prediction.program.convention
        specs = {slot.leaf: spec for slot, spec in zip(convention.slots, self._arguments)}
        return [specs.get(leaf, ()) for leaf in range(convention.in_tree.num_leaves)]

    def _roots(self, args: Any) -> list[str]:
        """The name of each positional argument, from the path of any of its leaves."""
        prediction = self._prediction
        paths = {slot.leaf: name for slot, name in zip(prediction.program.convention.slots, argument_names(prediction))}
        roots, start = [], 0
        for index, child in enumerate(args.children()):
            known = (re.match(r"\w+(?=[\[.])", paths.get(leaf, "")) for leaf in range(start, start + child.num_leaves))
            whole = paths.get(start) if jax.tree_util.treedef_is_leaf(child) else None
            roots.append(whole or next((root[0] for root in known if root), f"args[{index}]"))
            start += child.num_leaves
        return roots


@dataclass(frozen=True, eq=False, repr=False)
class Advice(Sequence[Suggestion[PlanT]]):
    """Suggestions, best first. `baseline` prices the program as given; `finished` is false if time ran out."""

    _suggestions: tuple[Suggestion[PlanT], ...]
    baseline: Cost
    memory_limit: int
    tried: int
    finished: bool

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
            **{name: getattr(self, name) for name in ("memory_limit", "tried", "finished")},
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
        head += "".join(f"\nIn these estimates, {note}." for note in given.unpriced)
        return "\n\n".join([head, *(f"{rank}. {suggestion}" for rank, suggestion in enumerate(self, 1))])


def _partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*spec) if any(spec) else PartitionSpec()


def _line(source: Source) -> str:
    place, code = any_layer(source), code_at(source)
    return f"{place} (`{textwrap.shorten(code, 60, placeholder=' ...')}`)" if code else place
