"""Where a value's sharding came from, in the user's names and lines.

    The result of dot_general is f32[8@x,16@y]: @x from argument x; @y from the constraint at mlp.py:9.

Propagation keeps the whole way by which each axis reached each value. A reader wants only the annotation at its end.
"""

from __future__ import annotations

from functools import cached_property

from spmdsim.analysis.explain.inferred import origin_of_result
from spmdsim.analysis.names import REF, at_line, axes_of, constraints, result_names
from spmdsim.analysis.op_names import constraint_called
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Op, Value
from spmdsim.records.cause import Cause
from spmdsim.records.source import Source
from spmdsim.sharding.notation import format_axes


class Origins:
    """For the values of a prediction's annotated module. Lines are seen from outside the helpers in `skip`."""

    def __init__(self, prediction: Prediction, skip: frozenset[str]) -> None:
        self._asked, self._annotated = prediction.program.module.main, prediction.annotated.module
        self._causes, self._skip = prediction.annotated.causes, skip
        self._program = prediction.program.module
        self._results = result_names(prediction)

    def story(self, title: str, value: Value) -> str:
        """A sentence on where its axes came from, then a line for each of the first two offers that it refused."""
        refused = [
            f"\n  It did not take {format_axes(conflict.axes)} on dimension {conflict.dim} from {conflict.giver!r}"
            f"{at_line(conflict.source, self._skip)}: {conflict.reason}."
            for conflict in self._causes.conflicts(value)
        ]
        given = value in self._given and self._asked.body.args[self._given[value]].sharding
        origins = ", as it is given" if given and given is value.sharding else f": {self.of(value)}"
        return f"{title} is {value!r}{origins}." + "".join(list(dict.fromkeys(refused))[:2])

    def of(self, value: Value) -> str:
        """`@data from the constraint at model.py:9; @model from argument w`."""
        axes: dict[str, list[str]] = {}
        for axis, ends in self._causes.ends(value).items():
            axes.setdefault(self._annotation(*ends), []).append(f"@{axis}")
        parts = [f"{', '.join(names)} {origin}" for origin, names in axes.items()]
        return "; ".join([*parts, *self._kept_out(value)]) or self._why_whole(value)

    def _kept_out(self, value: Value) -> list[str]:
        """A constraint decides which axes a value lacks as much as which it has."""
        written = self._constraints.get(value)
        if written is None or value.op is None or not axes_of(value):
            return []
        lost = set().union(*(axes_of(v) for v in value.op.operands if v.shape == value.shape)) - axes_of(value)
        names = ", ".join(f"@{axis}" for axis in sorted(lost))
        return [f"{self._constraint(written.loc.source)} leaves out {names}"] if lost else []

    def _annotation(self, last_step: Cause, cause: Cause) -> str:
        if cause.kind == "argument" and cause.index is not None:
            origin = f"from argument {self._argument(cause.index)}"
        elif cause.kind == "result" and cause.index is not None:
            if inferred := self._inferred(cause.index):
                return f"from {inferred}"
            name = self._results[cause.index]
            origin = f"from {name}" if name.startswith(REF) else f"from the out_shardings of {name}"
        elif cause.kind == "constraint":
            origin = f"from {self._constraint(cause.source)}"
        else:
            origin = f"from the {cause.kind}{at_line(cause.source, self._skip)}"
        return origin + (", carried backwards" if last_step.kind == "backward" else "")

    def _inferred(self, result: int) -> str:
        """What gave a result its sharding, if that was settled before any `out_shardings` had a say."""
        if (origin := origin_of_result(self._program, result)) is None:
            return ""
        if origin in self._asked.body.args:
            return f"argument {self._argument(self._asked.body.args.index(origin))}"
        if origin.op and origin.op.name == "sdy.manual_computation":
            return f"the shard_map{at_line(origin.op.loc.source, self._skip)}"
        return self._constraint(origin.op.loc.source) if origin.op else ""

    def _constraint(self, source: Source) -> str:
        return f"the {constraint_called(source)}{at_line(source, self._skip)}"

    def _argument(self, index: int) -> str:
        """Its name, or else its number."""
        names = self._asked.arg_names
        return names[index] if names and names[index] else str(index)

    def _why_whole(self, value: Value) -> str:
        if value.sharding and value.sharding.mesh.single_device is not None:
            return "on one device"
        if written := self._constraints.get(value):
            return f"replicated by {self._constraint(written.loc.source)}"
        if value in self._given and self._asked.body.args[self._given[value]].sharding:
            return f"replicated, as argument {self._argument(self._given[value])} is given"
        results = self._causes.results
        if value.op is None and value in results and self._asked.result_shardings[index := results.index(value)]:
            return f"replicated, like {like}" if (like := self._inferred(index)) else "replicated by out_shardings"
        return "replicated"

    @cached_property
    def _constraints(self) -> dict[Value, Op]:
        return constraints(self._annotated)

    @cached_property
    def _given(self) -> dict[Value, int]:
        return {value: index for index, value in enumerate(self._annotated.main.body.args)}
