"""What a fused kernel reads, and how many instructions it runs. XLA: `gpu_hlo_cost_analysis.cc`.

A kernel computes each element of its result from scratch. So an op inside it runs once for each element that is asked
of it, and again for each slice through which it is asked:

    t = exp(x); y = t[1:] - t[:-1]      two exponentials for each element of y, but x is read once, through the cache
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from spmdsim.cost.kernels.matmul_shapes import is_dot
from spmdsim.ir import Op, Type, Value
from spmdsim.ir.ops import POINTWISE
from spmdsim.records.collective import packed_bytes

RANDOM_BITS = "random_bits"
UPDATES = frozenset({"dynamic_update_slice", "scatter"})
_SLICES = frozenset({"slice", "dynamic_slice", "gather", "reverse", "pad", "concatenate", "reduce_window"})
_KEEP_PLACES = POINTWISE | {"reshape", "broadcast_in_dim", "transpose", "custom_call", "dynamic_update_slice"}
_INSTRUCTIONS = {
    **dict.fromkeys(("reshape", "transpose", "broadcast_in_dim", "constant", "custom_call", "bitcast_convert"), 0),
    **dict.fromkeys(("shift_left", "shift_right_logical", "or"), 0.3),  # A rotation is one instruction.
    **dict.fromkeys(("slice", "dynamic_slice", "reverse", "copy", "rsqrt", "sqrt"), 4),
    **dict.fromkeys(("pad", "concatenate", "gather", "divide", "exponential", "exp2"), 8),
    **dict.fromkeys(("logistic", "remainder", "chlo.erf", "exponential_minus_one"), 18),
    **dict.fromkeys(("tanh", "sine", "cosine"), 22),
    **dict.fromkeys(("log", "log2", "log_plus_one", "tan", "cbrt"), 28),
    **dict.fromkeys(("power", "atan2"), 70),
    RANDOM_BITS: 120,
}
"""For one element. These are rough lengths of what CUDA's library compiles to, and any other op counts as one."""
_ONE_BY_ONE = 24  # To work out where an element is and load it, if that cannot be done for four at a time.


@functools.lru_cache(maxsize=4096)
def stored_bytes(type: Type) -> int:
    """On a device, which packs the narrowest elements."""
    return packed_bytes(type.size, type.numpy) if type.is_tensor else sum(map(stored_bytes, type.elements))


class Accesses(NamedTuple):
    """`reads` has the bytes read of each stored value. Those that are `shuffled` are not read where it writes."""

    reads: dict[Value, int]
    shuffled: set[Value]
    instructions: float
    ops: list[Op]


def accesses(roots: Iterable[Op], is_inside: Callable[[Value], bool]) -> Accesses:
    """Of a kernel that ends in `roots`, and computes for itself each value that `is_inside`."""
    elements: dict[Value, float] = {}
    shuffled: set[Value] = set()
    seen: set[tuple[Value, Op | None]] = set()
    ops = dict.fromkeys(roots)
    pending: list[tuple[Op, float, Op | None]] = [(op, -1.0, None) for op in ops]
    instructions = 0.0
    while pending:
        op, asked, via = pending.pop()  # `via` is the last op on the way here that moves elements.
        name = op.name
        if name in POINTWISE:
            asked = op.results[0].type.size if asked < 0 else asked
            instructions += asked * _instructions(name, op.results[0].type.dtype)
            counts: Iterable[float] = (asked, asked, asked)
        else:
            runs, counts = _asked_of_operands(op, asked)
            instructions += runs * (_ONE_BY_ONE if _is_out_of_step(op) else _INSTRUCTIONS.get(name, 1))
            via = via if name in _KEEP_PLACES or (via and name not in _SLICES) else op
        for value, count in zip(op.operands, counts):
            if (value, via) in seen:
                continue
            seen.add((value, via))
            count = min(count, value.type.size)
            if is_inside(value):
                assert value.op is not None
                ops[value.op] = None
                pending.append((value.op, count, via))
            else:
                elements[value] = elements.get(value, 0) + count
                if via is not None:
                    shuffled.add(value)
    reads = {v: int(stored_bytes(v.type) * min(count / (v.type.size or 1), 1)) for v, count in elements.items()}
    return Accesses(reads, shuffled, instructions, list(ops))


def update_of(op: Op) -> Value:
    """What one of the `UPDATES` writes."""
    return op.operands[1 if op.name == "dynamic_update_slice" else -1]


def scanned_length(op: Op) -> int:
    """Of the rows of a cumulative sum, which JAX may write as a window that is as long as they are. Otherwise zero."""
    if op.name == "chlo.scan":
        return op.operands[0].shape[op.attrs.dimension]
    if op.name != "reduce_window":
        return 0
    window = math.prod(op.attrs.window_dimensions)
    is_running = any(side == window >= size > 1 for side, size in zip(op.attrs.window_dimensions, op.results[0].shape))
    return window if is_running and window > 16 else 0


def _is_out_of_step(op: Op) -> bool:
    """Whether it makes rows that do not start on a vector's boundary, or spreads rows apart."""
    if op.name not in ("slice", "pad") or not op.result.shape:
        return False
    return op.result.shape[-1] % 4 != 0 or op.result.type.size > 1.9 * op.operands[0].type.size


def _asked_of_operands(op: Op, asked: float) -> tuple[float, list[float]]:
    """How often the op runs, and the elements that it asks of each operand. `asked` is negative for a kernel's root."""
    name, sizes = op.name, [float(value.type.size) for value in op.operands]
    size = op.results[0].type.size if op.results else 1
    if name in UPDATES and asked < 0:  # It is done in place.
        return update_of(op).type.size, [*[0.0] * len(op.results), *sizes[len(op.results) :]]
    asked = size if asked < 0 else asked
    share = asked / (size or 1)
    if name in ("slice", "dynamic_slice", "gather"):
        return asked, [asked, *sizes[1:]]
    counts = [each * share for each in sizes]
    if name == "reduce":
        return counts[0] * len(op.regions[0].ops if op.regions else op.results), counts
    if name == "reduce_window" and not scanned_length(op):
        return asked * math.prod(op.attrs.window_dimensions) * 8 * len(op.results), counts
    return (2 * max(counts) if is_dot(op) else asked), counts


@functools.cache
def _instructions(name: str, dtype: str) -> float:
    """A GPU has fewer lanes for doubles, and takes several steps for a long integer or a complex number."""
    if name == "log" and dtype in ("bf16", "f16"):  # The hardware's own is exact enough.
        return 4
    effort = {"f64": 3, "i64": 4, "ui64": 4, "complex<f32>": 3, "complex<f64>": 8}.get(dtype, 1)
    return _INSTRUCTIONS.get(name, 1) * effort
