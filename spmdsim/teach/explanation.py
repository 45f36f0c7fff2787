"""What a line of the notation turns into: each array's shards, then the steps that one device takes.

Up to three lists of steps are shown, each only where it differs from the one before: the partitioner's, those after an
accelerator's later passes, and the textbook's.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

from spmdsim.plan import Plan, predict
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.columns import aligned
from spmdsim.records.units import counted, format_bytes, format_flops, format_seconds
from spmdsim.sharding.notation import format_axes, format_type
from spmdsim.teach import roofline, textbook
from spmdsim.teach.notation import read
from spmdsim.teach.notation.terms import Statement, Term
from spmdsim.teach.program import stablehlo
from spmdsim.teach.steps import Step, amount_to_the_same, steps_of

if TYPE_CHECKING:
    from spmdsim.cost.estimate import Cost


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Print it for the story. `plan` is the prediction itself, to run, draw or price."""

    plan: Plan
    _statement: Statement
    _cost: Cost | None

    @property
    def collectives(self) -> Collectives:
        return self.plan.collectives

    @cached_property
    def _finished(self) -> list[Step]:
        platform = self._cost.target.platform if self._cost else None
        return steps_of((predict(stablehlo(self._statement), platform=platform) if platform else self.plan).optimized())

    @cached_property
    def _textbook(self) -> list[Step]:
        return textbook.steps_for(self._statement)

    def to_json(self) -> dict[str, Any]:
        statement, cost = self._statement, self._cost
        told = {
            "notation": str(statement),
            "mesh": dict(statement.mesh),
            "dtype": statement.result.dtype,
            "notes": list(statement.notes),
            "arrays": [self._array(term) for term in statement.terms],
            "xla": [self._step_json(step) for step in steps_of(self.plan)],
            "optimized": [self._step_json(step) for step in self._finished],
            "textbook": [self._step_json(step) for step in self._textbook],
        }
        if cost:
            times = {"ideal": roofline.ideal(self._textbook, cost.placement), "estimate": roofline.estimated(cost)}
            told["topology"] = roofline.topology(cost.placement, statement.mesh)
            told["seconds"] = {name: each._asdict() | {"bound": each.bound} for name, each in times.items()}
        return told

    def _array(self, term: Term) -> dict[str, Any]:
        mesh = self._statement.mesh
        shard = term.shard(mesh)
        return {
            "array": str(term),
            "dtype": term.dtype,
            "shape": list(term.shape),
            "shard_shape": list(shard.shape),
            "shard_bytes": shard.bytes,
            "copies": math.prod(size for axis, size in mesh.items() if axis not in term.axes),
            "total_bytes": shard.bytes * math.prod(mesh.values()),
        }

    def _step_json(self, step: Step) -> dict[str, Any]:
        c, cost = step.collective, self._cost
        moved = c and {"kind": c.kind, "axes": list(c.axes), "bytes": c.bytes, "why": c.why and str(c.why)}
        return {
            "action": step.action,
            "operands": " * ".join(map(str, step.operands)),
            "result": str(step.result),
            "flops": step.flops,
            "collective": moved | {"seconds": cost.seconds_of(c)} if moved and c and cost else moved,
            **({"ideal_seconds": roofline.ideal_seconds(step, cost.placement)} if cost else {}),
        }

    def __repr__(self) -> str:
        statement = self._statement
        mesh = ",".join(f"{axis}={size}" for axis, size in statement.mesh.items())
        rows = [("", "whole array", "on each device", "", "copies", "on all devices")]
        for array in map(self._array, statement.terms):
            whole, shard = (format_type(array["dtype"], array[key]) for key in ("shape", "shard_shape"))
            each, everywhere = (format_bytes(array[key]) for key in ("shard_bytes", "total_bytes"))
            rows.append((array["array"], whole, shard, each, str(array["copies"]), everywhere))
        parts = [
            [f"{statement}   on the mesh {mesh} ({counted(self._devices, 'device')})", *statement.notes],
            _indented(rows),
            *([] if statement.is_lone_array else self._stories()),
        ]
        if statement.result.unreduced:
            axes = format_axes(statement.result.unreduced)
            parts.append([f"{statement.result.name} is unreduced: its value is the sum of the parts along {axes}."])
        parts.append([f"Caveat: {caveat}" for caveat in self.plan.caveats])
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    @property
    def _devices(self) -> int:
        return math.prod(self._statement.mesh.values())

    def _stories(self) -> Iterator[list[str]]:
        partitioned, finished, by_hand = steps_of(self.plan), self._finished, self._textbook
        is_rewritten, departs = not amount_to_the_same(partitioned, finished), not amount_to_the_same(finished, by_hand)
        agreed = "" if is_rewritten or departs else ", as textbooks teach"
        yield [f"What XLA's partitioner has each device do{agreed}:", *self._told(partitioned, reasons=True)]
        if is_rewritten and departs:
            yield ["What an accelerator's compiler makes of that:", *self._told(finished)]
        if departs:
            yield ["What textbooks teach instead:", *self._told(by_hand)]
        elif is_rewritten:
            yield ["What textbooks teach, and an accelerator's compiler makes of that:", *self._told(by_hand)]
        if self._cost and (by_hand or finished):
            yield list(roofline.report(self._cost, self._statement.mesh, by_hand, finished if departs else None))

    def _told(self, steps: Sequence[Step], *, reasons: bool = False) -> Iterator[str]:
        rows = [(f"{i}. {step.action}", str(step), self._price(step)) for i, step in enumerate(steps, start=1)]
        said = None
        for line, step in zip(_indented(rows), steps):
            yield line
            if reasons and step.collective and step.collective.why and (why := _reason(step.collective)) != said:
                yield from textwrap.wrap(said := why, 100, initial_indent=" " * 7, subsequent_indent=" " * 7)
        sent = [step.collective.bytes for step in steps if step.collective]
        if not sent:
            yield "  No communication." if steps else "  Nothing: every device already has what it needs."
        elif len(sent) > 1:
            yield f"  In all, each device sends {format_bytes(sum(sent))}."

    def _price(self, step: Step) -> str:
        if c := step.collective:
            time = f", about {format_seconds(self._cost.seconds_of(c))}" if self._cost else ""
            return f"sends {format_bytes(c.bytes)}{time}"
        everywhere = f" ({format_flops(step.flops * self._devices)} on all)" if self._devices > 1 else ""
        return format_flops(step.flops) + everywhere if step.flops else ""

    def _repr_html_(self) -> str:
        from spmdsim.report import display, gallery

        statement = self._statement
        pictures = [display.picture(gallery.sketch(t.sharding(statement.mesh), str(t))) for t in statement.terms]
        row = "→".join(["×".join(pictures[: len(statement.operands)]), *pictures[len(statement.operands) :]])
        style = "display:flex;flex-wrap:wrap;align-items:center;gap:8px;font-size:20px"
        return f'<div style="{style}">{row}</div><pre style="margin-top:8px">{escape(repr(self))}</pre>'


def explain(
    text: str,
    mesh: str | Mapping[str, int],
    *,
    sizes: str | Mapping[str, int] | None = None,
    dtype: Any = None,
    target: str | None = None,
) -> Explanation:
    """Predicts an array, a reshard or a product, such as `A[I@x,J] * B[J,K] -> C[I,K]`, on a mesh such as `x=2,y=4`.

    `sizes` are like `I=128,J=512`; the rest get about 1024. `dtype` is f32 unless given. With a `target` such as
    "tpu-v5e", the textbook's ideal times are set beside the estimated ones.
    """
    statement = read(text, mesh, sizes, dtype)
    plan = predict(stablehlo(statement), platform="cpu")
    return Explanation(plan, statement, None if target is None else plan.cost(target))


def _reason(c: Collective) -> str:
    assert c.why
    if c.kind == "all_reduce" and not c.why.before:
        return "Each device holds only part of a sum, so the parts are added up."
    if not c.why.before:
        return str(c.why)
    rule = "XLA finds no direct way, so it gathers everything and slices again" if c.why.last_resort else c.why.rule
    return f"It is {c.why.before} and must become {c.why.after} ({rule})."


def _indented(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in aligned(rows)]
