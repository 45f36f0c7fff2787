"""Which of the program's arguments or results a collective moves.

An FSDP gather moves a weight: going back through casts and reshapes leads to `params['up']`. A gradient's all-reduce
moves no argument, but going forwards through the optimizer's elementwise ops leads to `result['up']`.
"""

from __future__ import annotations

from functools import cached_property

from spmdsim._util.positions import first_positions
from spmdsim.analysis.names import argument_names, result_names
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import POINTWISE
from spmdsim.records.collective import Collective

_REARRANGING = frozenset(
    {"reshape", "transpose", "slice", "dynamic_slice", "pad", "convert", "sdy.reshard", "sdy.sharding_constraint"}
    | {"all_gather", "all_to_all", "collective_permute"}
)
_TOWARDS_A_RESULT = _REARRANGING | POINTWISE | {"all_reduce", "reduce_scatter"}


class ArrayNames:
    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self._arguments: dict[Value, str] = {}
        for module in (prediction.annotated.module, prediction.partitioned.module):
            self._arguments.update(zip(module.main.body.args, argument_names(prediction), strict=True))

    def of(self, collective: Collective) -> str | None:
        op: Op = collective._op
        argument = self.argument_behind(op.operands[0]) if op.operands else None
        ends_a_step = collective.source.phase == "backward" or (op.why is not None and op.why.op == "return")
        return argument or (self._results.get(op.results[0]) if ends_a_step else None)

    def argument_behind(self, value: Value) -> str | None:
        """The argument of which an annotated or a per-device value is a cast, a view or a part."""
        while (op := value.op) is not None and (op.name in _REARRANGING or op.name == "optimization_barrier"):
            value = op.operands[op.results.index(value)]
        return self._arguments.get(value)

    def argument_like(self, value: Value, shape: tuple[int, ...]) -> str | None:
        """The argument of this whole `shape` that a per-device value is made from, element by element."""
        while value.op is not None and value.op.name in POINTWISE and len(value.op.operands) == 1:
            value = value.op.operands[0]
        name = self.argument_behind(value)
        transposed = value.op is not None and value.op.origin is not None and value.op.origin.name == "transpose"
        return name if name and self._shapes[name] == shape and not transposed else None

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {self._arguments[value]: value.shape for value in self._prediction.annotated.module.main.body.args}

    @cached_property
    def _results(self) -> dict[Value, str]:
        """For each value, the first result that is made from it element by element."""
        body = self._prediction.partitioned.module.main.body
        first = first_positions(body.returns)
        for op in reversed(body.ops):
            if op.name in _TOWARDS_A_RESULT and (index := first.get(op.result)) is not None:
                for value in op.operands if op.name in POINTWISE else op.operands[:1]:
                    first[value] = min(index, first.get(value, index))
        names = result_names(self._prediction)
        return {value: names[index] for value, index in first.items()}
