"""What one device does, step by step: as a textbook has it, or as read off a per-device program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from spmdsim.cost.flops import flops
from spmdsim.ir import Value
from spmdsim.plan import Plan
from spmdsim.records import wording
from spmdsim.records.collective import Collective
from spmdsim.sharding.notation import short_dtype
from spmdsim.teach.notation.terms import Shard

MULTIPLY, SUM, SLICE = "multiply", "sum", "keep own slice"
_LOCAL_WORK = {"dot_general": MULTIPLY, "reduce": SUM, "dynamic_slice": SLICE}


@dataclass(frozen=True)
class Step:
    """`written` is the step in the notation, where its arrays have names."""

    action: str
    operands: tuple[Shard, ...]
    result: Shard
    collective: Collective | None = None
    flops: float = 0.0
    written: str = ""

    def __str__(self) -> str:
        return self.written or f"{' * '.join(map(str, self.operands))} -> {self.result}"


def steps_of(plan: Plan) -> list[Step]:
    """The ops that matter to a learner: those on the data itself, without the reshapes and offsets around them."""
    body = plan._prediction.partitioned.module.main.body
    moved = {c._op: c for c in plan.collectives}
    data: set[Value] = set(body.args)
    steps = []
    for op in body.ops:
        operands = [value for value in op.operands if value in data]
        if operands:
            data.update(op.results)
        if operands and (c := moved.get(op)):
            steps.append(Step(wording.action(c), tuple(map(_shard, operands)), _shard(op.result), c))
        elif operands and op.name in _LOCAL_WORK:
            stored = (v.op.operands[0] if v.op and v.op.name == "convert" else v for v in operands)
            work = flops(op) if op.name == "dot_general" else 0.0
            steps.append(Step(_LOCAL_WORK[op.name], tuple(map(_shard, stored)), _shard(op.result), flops=work))
    return steps


def _shard(value: Value) -> Shard:
    return Shard(short_dtype(value.type.numpy.name), value.shape)


def amount_to_the_same(a: Sequence[Step], b: Sequence[Step]) -> bool:
    """Whether they send the same and compute as much, in whatever order."""

    def sent(steps: Sequence[Step]) -> Counter[tuple[str, int]]:
        return Counter((step.action, step.collective.bytes) for step in steps if step.collective)

    return sent(a) == sent(b) and sum(step.flops for step in a) == sum(step.flops for step in b)
