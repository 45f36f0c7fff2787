"""Rules for the ops that only rearrange: broadcasts, reshapes, transposes and reversals. Also for constants.

Broadcasts move down, past elementwise ops and into each other, so that arithmetic is done on the small array. That
array has fewer dimensions, and so fewer ways to be sharded.
"""

from __future__ import annotations

import math

import numpy as np

from spmdsim.compiler.simplify.algebraic.table import is_elementwise, rule, spread_scalar
from spmdsim.errors import Error
from spmdsim.ir import Op, Value
from spmdsim.ir.graph import WRITTEN, Graph, made_by
from spmdsim.ir.ops import ELEMENTWISE
from spmdsim.ir.reshapes import (
    differ_in_ones,
    inverse,
    is_sorted,
    picked,
    reshape_groups,
    unmodified_dims,
    without_ones,
)

_SINKS = ELEMENTWISE | {"bitcast_convert"}
_LARGEST_READ = 1 << 20  # A constant with more elements is not decoded to see whether it counts upwards.


@rule("constant")
def constant(g: Graph, op: Op) -> Value | None:
    """Equal elements are a broadcast, and 0, 3, 6, ... is three times an iota."""
    literal, type = op.attrs.value, op.result.type
    if type.size <= 1:
        return None
    if literal.is_splat:
        return g.full(type, literal.splat)
    if type.rank != 1 or type.size > _LARGEST_READ or type.dtype == "i1" or type.dtype[0] == "c":
        return None
    try:
        numbers = literal.array()
    except Error:  # The module was saved without its large constants.
        return None
    step = numbers[1]
    if numbers[0] != 0 or (step != 1 and (type.dtype[0] not in "iu" or step == 0)):
        return None
    if not np.array_equal(numbers.astype(np.float64), np.arange(type.size) * float(step)):
        return None
    counting = g.iota(type.shape, 0, type.dtype)
    return counting if step == 1 else g.binary("multiply", counting, step)


@rule("iota")
def iota(g: Graph, op: Op) -> Value | None:
    return g.full(op.result.type, 0) if op.result.shape[op.attrs.iota_dimension] == 1 else None


@rule("broadcast_in_dim")
def broadcast(g: Graph, op: Op) -> Value | None:
    x, shape, dims = op.operands[0], op.results[0].type.shape, op.attrs.broadcast_dimensions
    if x.type.size == op.results[0].type.size and is_sorted(dims):
        return g.reshape(x, shape)
    if (inner := made_by(x, "reshape")) and (fewer := _before_ones_were_added(inner)) is not None:
        return g.broadcast(inner.operands[0], shape, picked(dims, fewer))
    if _sink_past_users(g, op) or not x.type.rank:
        return None
    if inner := made_by(x, "iota"):
        return g.at(op).iota(shape, dims[inner.attrs.iota_dimension], x.type.dtype)
    if inner := made_by(x, "broadcast_in_dim"):
        return g.at(op).broadcast(inner.operands[0], shape, picked(dims, inner.attrs.broadcast_dimensions))
    if 1 in x.shape:
        kept = [dim for dim, size in zip(dims, x.shape) if size != 1]
        return g.at(op).broadcast(g.reshape(x, without_ones(x.shape)), shape, kept)
    return None


def _before_ones_were_added(reshape: Op) -> list[int] | None:
    """Where each of its operand's dimensions goes, if the reshape does nothing but add dimensions of size 1."""
    before, after = reshape.operands[0].type.shape, reshape.results[0].type.shape
    kept = unmodified_dims(before, after)
    return list(kept.values()) if len(kept) == len(before) else None


def _sink_past_users(g: Graph, op: Op) -> bool:
    sunk = False
    for user in g.users(op.results[0]):
        if user.name in _SINKS and user.results[0].uses and (value := _sunk(g, user, op)):
            g.abandon(user, value)
            g.journal.append((op, WRITTEN))  # Its own turn is over, and it may still have users.
            sunk = True
    return sunk


@rule(*_SINKS, only_after=["broadcast_in_dim"], first=True)
def sink_broadcast(g: Graph, op: Op) -> None:
    """`broadcast(a) * broadcast(b)` is `broadcast(a * b)`."""
    model = None
    for value in op.operands:
        maker = value.op
        if maker is None or maker.name != "broadcast_in_dim":
            return
        if model is None or not model.operands[0].type.rank:
            model = maker
    if model and (sunk := _sunk(g, op, model)):
        g.abandon(op, sunk)


def _sunk(g: Graph, op: Op, model: Op) -> Value | None:
    """The elementwise op done before the broadcast `model`, if its other operands are alike or are scalars."""
    small = model.operands[0].type
    for value in op.operands:
        maker = value.op
        if maker is None or maker.name != "broadcast_in_dim":
            return None
        if maker.operands[0].type.rank and not (maker.operands[0].type is small and maker.attrs is model.attrs):
            return None
    if not is_elementwise(op) or op.result.sharding:
        return None
    g.at(op)
    sources = [value.op.operands[0] for value in op.operands if value.op]
    operands = [source if source.type.rank else g.broadcast(source, small.shape) for source in sources]
    return g.again(model, (g.again(op, operands, small.shape),), dtype=op.result.type.dtype)


@rule("reshape")
def reshape(g: Graph, op: Op) -> Value | None:
    x, shape = op.operands[0], op.results[0].type.shape
    if x.type.shape == shape:
        return x
    inner = x.op
    if inner is None:
        return None
    if inner.name == "reshape":
        return g.reshape(inner.operands[0], shape)
    if inner.name == "transpose":
        return _undone(op) or _transposed_last(g, op, inner)
    if inner.name == "broadcast_in_dim":
        kept, dims = unmodified_dims(x.shape, shape), inner.attrs.broadcast_dimensions
        if not all(dim in kept for dim in dims):
            return None
        return g.broadcast(inner.operands[0], shape, [kept[dim] for dim in dims])
    if inner.name == "iota":
        return _reshaped_iota(g, inner, shape)
    if inner.name == "dynamic_update_slice" and differ_in_ones(x.shape, shape) and g.only_user(x):
        return _reshaped_update(g, inner, shape)
    return None


def _undone(op: Op) -> Value | None:
    """The start of a chain of transposes, and of reshapes that move a dimension of size 1, which changes nothing."""
    value, order = op.result, tuple(range(len(without_ones(op.result.shape))))
    while value.op and value.op.name in ("reshape", "transpose"):
        step, value = value.op, value.op.operands[0]
        if value.shape.count(1) > 1 or step.result.shape.count(1) > 1:
            return None
        if step.name == "transpose":
            long = [dim for dim, size in enumerate(value.shape) if size != 1]
            order = picked([long.index(dim) for dim in step.attrs.permutation if dim in long], order)
        elif not differ_in_ones(value.shape, step.result.shape):
            return None
    return value if value is not op.operands[0] and value.type is op.result.type and is_sorted(order) else None


def _transposed_last(g: Graph, op: Op, transpose: Op) -> Value | None:
    """Reshape, transpose, reshape is one reshape and a transpose, if the last only merges what stayed together."""
    first, order = made_by(transpose.operands[0], "reshape"), transpose.attrs.permutation
    if first is None:
        return None
    starts = []
    for merged, parts in reshape_groups(op.result.shape, transpose.result.shape):
        if len(merged) != 1 or not parts or any(order[dim + 1] != order[dim] + 1 for dim in parts[:-1]):
            return None
        starts.append(order[parts[0]])
    before = inverse(starts)
    return g.transpose(g.reshape(first.operands[0], picked(op.result.shape, before)), inverse(before))


def _reshaped_iota(g: Graph, iota: Op, shape: tuple[int, ...]) -> Value | None:
    """A counting dimension that is split becomes a sum of iotas, as a number is of its digits."""
    dim, dtype = iota.attrs.iota_dimension, iota.result.type.dtype
    parts = next((new for old, new in reshape_groups(iota.result.shape, shape) if list(old) == [dim]), None)
    if not parts or shape[parts[0]] == 1:
        return None
    total = g.iota(shape, parts[-1], dtype)
    for part in reversed(parts[:-1]):
        weight = math.prod(shape[part + 1 : parts[-1] + 1])
        total = g.binary("add", total, g.binary("multiply", g.iota(shape, part, dtype), weight))
    return total


def _reshaped_update(g: Graph, update: Op, shape: tuple[int, ...]) -> Value | None:
    """The reshape moves up to the array that is written to, where it may meet its inverse."""
    target, piece, *starts = update.operands
    if not starts:
        return None
    source = {new: old for old, new in unmodified_dims(target.shape, shape).items()}
    zero = g.scalar(0, starts[0].type.dtype)
    sizes = [piece.shape[source[dim]] if dim in source else 1 for dim in range(len(shape))]
    starts = [starts[source[dim]] if dim in source else zero for dim in range(len(shape))]
    return g.again(update, (g.reshape(target, shape), g.reshape(piece, sizes), *starts), shape)


@rule("transpose")
def transpose(g: Graph, op: Op) -> Value | None:
    x, order = op.operands[0], op.attrs.permutation
    if is_sorted(order):
        return x
    if inner := made_by(x, "transpose"):
        return g.transpose(inner.operands[0], picked(inner.attrs.permutation, order))
    if made_by(x, "reshape") and (start := _undone(op)):
        return start
    if 1 in x.shape and is_sorted([dim for dim in order if x.shape[dim] != 1]):
        return g.reshape(x, op.result.shape)
    if inner := made_by(x, "broadcast_in_dim"):
        dims = picked(inverse(order), inner.attrs.broadcast_dimensions)
        return g.broadcast(inner.operands[0], op.result.shape, dims) if is_sorted(dims) else None
    return None


@rule("reverse")
def reverse(g: Graph, op: Op) -> Value | None:
    """A reversal moves up, so that two may cancel."""
    x, dims = op.operands[0], op.attrs.dimensions
    inner = x.op
    if spread_scalar(x) or all(x.shape[dim] == 1 for dim in dims):
        return x
    if inner is None:
        return None
    if inner.name == "reverse":
        once = tuple(sorted(set(dims) ^ set(inner.attrs.dimensions)))
        return g.again(op, inner.operands, dimensions=once) if once else inner.operands[0]
    if inner.name in ELEMENTWISE and inner.name not in ("compare", "complex") and len(inner.operands) == 2:
        left, right = inner.operands
        if spread_scalar(left):
            return g.again(inner, (left, g.again(op, (right,))))
        return g.again(inner, (g.again(op, (left,)), right)) if spread_scalar(right) else None
    if inner.name == "reshape" and (places := _before_ones_were_added(inner)) is not None:
        source = inner.operands[0]
        before = tuple(places.index(dim) for dim in dims if x.shape[dim] != 1)
        return g.reshape(g.again(op, (source,), source.shape, dimensions=before), x.shape)
    return None


@rule("optimization_barrier")
def optimization_barrier(g: Graph, op: Op) -> list[Value] | None:
    """An array that is made only to pass the barrier, and is not read afterwards, is not made."""
    kept = [i for i, (x, y) in enumerate(zip(op.operands, op.results)) if y.uses or not g.only_user(x)]
    if len(kept) == len(op.operands):
        return None
    operands = picked(op.operands, kept)
    results = dict(zip(kept, g.emit_op(op.name, operands, [x.type for x in operands]).results))
    return [results.get(i, x) for i, x in enumerate(op.operands)]
