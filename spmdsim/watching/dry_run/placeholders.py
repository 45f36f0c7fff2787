"""What a script finds when it reads a result that was never computed.

A float is 1, so that a loss can be logged, divided by and checked. An integer is 3, which is not the id of a padding
or an end token, so that decoding goes on. A truth value is worked out from those, so both of these hold:

    assert jnp.isfinite(field).all()
    assert not jnp.isnan(field).any()
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from spmdsim.ir import Block, Module, Op, Value
from spmdsim.ir.ops import callee, splat_of
from spmdsim.runtime.elements import kind

_LARGE = 1 << 18  # bytes
_FILLS = {"b": False, "i": 3, "u": 3}
_AS_THEIR_OPERAND = frozenset(
    {"reduce", "all_reduce", "all_gather", "broadcast_in_dim", "reshape", "transpose", "slice", "dynamic_slice"}
    | {"concatenate", "convert", "abs", "sdy.sharding_constraint", "sdy.reshard"}
)
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC: dict[str, Callable[..., Any]] = {
    "is_finite": lambda x: True,
    "not": operator.not_,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "select": lambda test, a, b: a if test else b,
}
_DEPTH = 200


def placeholder(shape: tuple[int, ...], dtype: Any, fill: Any = None) -> np.ndarray:
    return np.broadcast_to(np.array(_usual(dtype) if fill is None else fill).astype(dtype), shape)


def is_large_placeholder(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.nbytes > _LARGE and not any(s for s, n in zip(x.strides, x.shape) if n > 1)


def _usual(dtype: Any) -> Any:
    return _FILLS.get(kind(np.dtype(dtype)), 1)


def fill_of(result: Value, module: Module, of_argument: Callable[[Value], Any]) -> Any:
    """The one number that stands for each element of an integer or boolean result."""
    known: dict[tuple[Value, int], Any] = {}
    scopes = []  # Their ids are keys, so they must stay alive.

    def fill(value: Value, given: Callable[[Value], Any], depth: int) -> Any:
        if (value, id(given)) not in known:
            found = work_out(value, given, depth + 1) if depth < _DEPTH else None
            known[value, id(given)] = _usual(value.type.numpy) if found is None else found
        return known[value, id(given)]

    def through(body: Block, op: Op, place: int, given: Callable[[Value], Any], depth: int) -> Any:
        passed = dict(zip(body.args, op.operands))
        scopes.append(lambda arg: fill(passed[arg], given, depth) if arg in passed else given(arg))
        return fill(body.returns[place], scopes[-1], depth)

    def work_out(value: Value, given: Callable[[Value], Any], depth: int) -> Any:
        if (op := value.op) is None:
            return given(value)
        if body := body_of(op, value, given, depth):
            return through(body, op, op.results.index(value), given, depth)
        if op.name in _AS_THEIR_OPERAND and len(op.results) == 1:
            return fill(op.operands[0], given, depth)
        if op.name == "compare":
            return _COMPARISONS[op.attrs.comparison_direction](*(fill(x, given, depth) for x in op.operands))
        if op.name == "clamp":
            return sorted(fill(x, given, depth) for x in op.operands)[1]
        if op.name in _LOGIC and (value.type.dtype == "i1" or op.name == "select"):
            return _LOGIC[op.name](*(fill(x, given, depth) for x in op.operands))
        return splat_of(value)

    def body_of(op: Op, value: Value, given: Callable[[Value], Any], depth: int) -> Block | None:
        """The block that gives the value. One turn of a loop settles a flag, but not a count."""
        if name := callee(op):
            return module.functions[name].body
        if op.name == "case":
            return op.regions[min(int(fill(op.operands[0], given, depth)), len(op.regions) - 1)]
        is_flag_of_a_loop = op.name == "while" and value.type.dtype == "i1"
        return op.regions[-1] if is_flag_of_a_loop or op.name == "sdy.manual_computation" else None

    return fill(result, of_argument, 0)
