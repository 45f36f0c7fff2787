"""Propagation as a list of steps that the report's slider can replay.

The page gets a row for each value, such as `%3 = dot_general inputs, weights`, and for each step the row that changed,
its new type, the rows that the sharding came from, and the end of a sentence about it. A value gives a sharding only
after the step in which it got one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spmdsim.analysis.names import argument_names, result_names
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation.causes import GIVEN
from spmdsim.ir import Block, Value
from spmdsim.ir.ops import WITH_BODY
from spmdsim.records.cause import Step
from spmdsim.records.reason import op_name
from spmdsim.report.flow import manual_axes
from spmdsim.report.page.places import Places
from spmdsim.report.page.types import Types
from spmdsim.sharding.sharding import Sharding

_MOST_OPERANDS = 6
_WAYS = {  # By whether the giver is an operand, and whether the taker is.
    (True, True): "across",
    (True, False): "forward through",
    (False, True): "backward through",
    (False, False): "through",
}


def replay(prediction: Prediction, names: Mapping[Value, str], places: Places, types: Types) -> dict[str, Any]:
    """`names` are those of the annotated program's listing."""
    main, manual = prediction.annotated.module.main, manual_axes(prediction)
    rows = _Rows({**names, **dict(zip(main.body.args, argument_names(prediction)))}, places)
    for argument in main.body.args:
        rows.add(argument, "", -1)
    rows.block(main.body, 0)
    for name, result, returned in zip(result_names(prediction), prediction.annotated.causes.results, main.body.returns):
        rows.names[result] = name
        rows.add(result, f"return {rows.names[returned]}", -1)

    def type_of(value: Value, sharding: Sharding | None) -> int:
        return types.number(value.type, sharding, manual.get(value, ()))

    stories: dict[str, int] = {}
    bare = {value: type_of(value, None) for value in rows.number}
    now: dict[Value, int] = {}
    steps, annotations = [], 0

    def record(value: Value, new: int, givers: Sequence[Value], story: str) -> None:
        sources = [rows.number[giver] for giver in givers if giver in now]
        now[value] = new
        steps.append((rows.number[value], new, sources, stories.setdefault(story, len(stories))))

    for step in prediction.annotated.causes.steps():
        value = step.value
        if value in bare and value.type.rank:
            new = type_of(value, step.sharding)
            is_given = step.round == GIVEN and any(dim.closed for dim in step.sharding.dims)
            if new != now.get(value, None if is_given else bare[value]):
                record(value, new, step.givers, _story(step))
                annotations += step.round == GIVEN
    for value in rows.number:
        if (final := type_of(value, value.sharding)) != now.get(value, bare[value]):
            record(value, final, (), " as the shardings are tidied for the partitioner.")
    values = {"text": rows.text, "line": rows.line, "forward": rows.forward, "type": list(bare.values())}
    return {"values": values, "steps": steps, "stories": list(stories), "annotations": annotations}


def _story(step: Step) -> str:
    if not step.givers:
        op = step.op or step.value.op
        is_named = op is not None and op.name in ("sdy.reshard", "sdy.manual_computation")
        return f", because the {op_name(op.name) if op and is_named else 'program'} says so."
    if step.op is None:
        return ", through the function's return."
    if step.round == GIVEN:
        return ": a sharding constraint holds for its input too."
    ways = {_WAYS[giver in step.op.operands, step.value in step.op.operands] for giver in step.givers}
    way = ways.pop() if len(ways) == 1 else "through"
    return f", {way} the {op_name(step.op.name)}. Round: {step.round}."


class _Rows:
    def __init__(self, names: dict[Value, str], places: Places) -> None:
        self.names, self.places = names, places
        self.number: dict[Value, int] = {}
        self.text: list[str] = []
        self.line: list[int] = []
        self.forward: list[int] = []

    def add(self, value: Value, made_by: str, line: int, depth: int = 0) -> None:
        self.number[value] = len(self.text)
        self.text.append("  " * depth + self.names[value] + (f" = {made_by}" if made_by else ""))
        self.line.append(line)
        self.forward.append(int(value.op is None or value.op.loc.source.phase == "forward"))

    def block(self, block: Block, depth: int) -> None:
        for op in block.ops:
            line = -1 if op.name == "constant" else self.places.line(op.loc.source)  # JAX puts those at jit's caller
            for region in op.regions[op.name == "while" :] if op.name in WITH_BODY else ():
                for i, argument in enumerate(region.args):
                    self.add(argument, f"input {i} of the {op_name(op.name)}", line, depth + 1)
                self.block(region, depth + 1)
            operands = [self.names[value] for value in op.operands[:_MOST_OPERANDS]]
            made_by = (
                f"{op_name(op.name)} {', '.join([*operands, '…'] if len(op.operands) > _MOST_OPERANDS else operands)}"
            )
            for result in op.results:
                self.add(result, made_by.strip(), line, depth)
