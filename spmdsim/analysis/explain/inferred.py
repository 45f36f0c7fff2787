"""Under Explicit axes JAX infers each result's sharding, and writes it just as it would write `out_shardings`.

    def step(w, moment):          w is replicated, and moment is f32[64@a]
        return w - moment         the result is f32[64@a], and it is moment that is the reason

JAX also states the sharding after each op. So a result that only repeats its value's is traced back along those.
"""

from __future__ import annotations

from collections.abc import Iterator

from spmdsim.analysis.op_names import CONSTRAINT, constraint_called
from spmdsim.ir import Module, Value
from spmdsim.ir.dataflow import handed_over
from spmdsim.ir.ops import callee


def origin_of_result(module: Module, index: int) -> Value | None:
    """The argument, or else the op's result, that has this result's sharding already. None if it takes a reshard."""
    main = module.main
    wanted, start = main.result_shardings[index], main.body.returns[index]
    while start.sharding is None and (inner := _made_inside(module, start)):
        start = inner
    if wanted is None or start.sharding is not wanted:
        return None
    pending, seen = [main.body.returns[index]], set()
    while pending:
        value = pending.pop()
        if value in seen or value.shape != start.shape or value.sharding not in (None, wanted):
            continue
        seen.add(value)
        if value.sharding and (value.op is None or _is_written(value)):
            return value
        pending += reversed([*_sources(value)])
    return start


def _made_inside(module: Module, value: Value) -> Value | None:
    """What a call, a loop or a branch returns as this result."""
    if (op := value.op) is None:
        return None
    if name := callee(op):
        return module.functions[name].body.returns[op.results.index(value)]
    return handed_over([op]).get(value, [None])[-1]


def _is_written(value: Value) -> bool:
    """By the user, as a constraint, a reshard or the specs of a `shard_map`."""
    op = value.op
    return op is not None and (op.name != "sdy.sharding_constraint" or constraint_called(op.loc.source) == CONSTRAINT)


def _sources(value: Value) -> Iterator[Value]:
    if op := value.op:
        yield from [op.operands[op.results.index(value)]] if op.name == "while" else op.operands
