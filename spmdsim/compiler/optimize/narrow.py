"""Data that is only moved travels in the narrower of two element types.

    convert(all_gather(w), to bf16)      becomes      all_gather(convert(w, to bf16))

So an f32 weight that is cast after its gather costs half. A quantization moves likewise, with its scale. First the
conversions are moved past slices, pads and transposes, so that they lie next to the collective.
XLA: `convert_mover.cc`, `collective_quantizer.cc` and `all_reduce_promotion.cc`.
"""

from __future__ import annotations

from functools import cache

from spmdsim.compiler.optimize.collectives import is_plain, reduction_of, remade
from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.algebraic.table import filling, spread_scalar
from spmdsim.ir import Op, Value
from spmdsim.ir.graph import Graph, made_by
from spmdsim.ir.ops import splat_of
from spmdsim.ir.types import numpy_dtype
from spmdsim.records.collective import packed_bytes
from spmdsim.records.reason import WRITTEN_BY_USER

_COMMUTING = frozenset({"concatenate", "pad", "reshape", "slice", "transpose"})
_MOVING = ("all_gather", "all_to_all", "collective_broadcast", "collective_permute")


@cache
def _bits(dtype: str) -> int:
    return packed_bytes(8, numpy_dtype(dtype))


def _widths(convert: Op) -> tuple[int, int]:
    """The bits of an element, before and after."""
    return _bits(convert.operands[0].type.dtype), _bits(convert.results[0].type.dtype)


def _widens(op: Op | None) -> bool:
    before, after = _widths(op) if op and op.name == "convert" else (0, 0)
    return max(before, 8) < after


def _narrows(op: Op | None) -> bool:
    before, after = _widths(op) if op and op.name == "convert" else (0, 0)
    return before > max(after, 8)


@graph_pass("move conversions", xla="convert-mover")
def move_conversions(graph: Graph, compilation: Compilation) -> None:
    """Whatever only rearranges is done in the narrow type."""
    pending = graph.named("convert")
    for convert in pending:
        before, after = _widths(convert)
        if before == after or before < 8 or after < 8 or convert not in graph:
            continue
        if made := (_widened_later if before < after else _narrowed_earlier)(graph, convert):
            pending += [value.op for value in made if value.op and value.op.name == "convert"]


def _widened_later(g: Graph, convert: Op) -> list[Value]:
    user, narrow = g.only_user(convert.result), convert.operands[0].type
    if user is None or user.name not in _COMMUTING:
        return []
    for value in user.operands:
        other, number = g.private(value, "convert"), splat_of(value)
        is_exact = number is not None and number.astype(narrow.numpy).astype(value.type.numpy) == number
        if not (is_exact or (other and other.operands[0].type.dtype == narrow.dtype)):
            return []
    g.at(user)
    operands = [x.op.operands[0] if x.op and x.op.operands else g.convert(x, narrow.dtype) for x in user.operands]
    wide = g.convert(g.again(user, operands, dtype=narrow.dtype), user.result.type.dtype)
    g.replace(user.result, wide)
    return [wide]


def _narrowed_earlier(g: Graph, convert: Op) -> list[Value]:
    maker, dtype = convert.operands[0].op, convert.result.type.dtype
    if maker is None or maker.name not in _COMMUTING or not g.only_user(maker.result):
        return []
    operands = [g.at(convert).convert(value, dtype) for value in maker.operands]
    g.replace(convert.result, g.again(maker, operands, dtype=dtype))
    return operands


@graph_pass("narrow collectives", xla="collective-quantizer")
def narrow_collectives(graph: Graph, compilation: Compilation) -> None:
    for op in graph.named(*_MOVING):
        if op in graph and is_plain(op) and not _widen_afterwards(graph.at(op), op):
            _narrow_beforehand(graph, op)


def _widen_afterwards(g: Graph, op: Op) -> bool:
    """For an operand that has been widened, perhaps scaled, and then reshaped or sliced."""
    value, shapings = op.operands[0], []
    while value.op and value.op.name in ("reshape", "slice"):
        shapings.append(value.op)
        value = value.op.operands[0]
    scaling = _scaling(op, value.op)
    convert = (scaling[1] if scaling else value).op
    if convert is None or not _widens(convert):
        return False
    narrow = convert.operands[0]
    for shaping in reversed(shapings):
        narrow = g.again(shaping, (narrow,), dtype=narrow.type.dtype)
    wide = g.convert(remade(g, op, narrow, narrow_collectives.name, op.result.shape), op.result.type.dtype)
    g.replace(op.result, g.binary(scaling[0].name, wide, scaling[2]) if scaling else wide)
    return True


def _narrow_beforehand(g: Graph, op: Op) -> None:
    """For a result that is reshaped or sliced, perhaps scaled and clamped, and then narrowed."""
    user, shapings = g.only_user(op.result), []
    while user and user.name in ("reshape", "slice"):
        shapings.append(user)
        user = g.only_user(user.result)
    scaling = _scaling(op, user)
    clamp = g.only_user(scaling[0].result) if scaling else None
    bounds = [filling(value) for value in clamp.operands[::2]] if clamp and clamp.name == "clamp" else [None]
    convert = g.only_user(clamp.result) if clamp and all(bound is not None for bound in bounds) else user
    if convert is None or not _narrows(convert) or not g.only_user(convert.result):
        return
    value = op.operands[0]
    if scaling:
        low, high = (g.full(value.type, bound) for bound in bounds)
        value = g.emit("clamp", (low, g.binary(scaling[0].name, value, scaling[2]), high), value.type)
    value = remade(g, op, g.convert(value, convert.result.type.dtype), narrow_collectives.name, op.result.shape)
    for shaping in shapings:
        value = g.again(shaping, (value,), dtype=value.type.dtype)
    g.replace(convert.result, value)


def _scaling(collective: Op, op: Op | None) -> tuple[Op, Value, Value] | None:
    """A product or quotient, its array and its scalar, if every device has the same scalar.

    The partitioner replicates every scalar. In a `shard_map` we know that only of a constant.
    """
    if op is None or op.name not in ("multiply", "divide"):
        return None
    is_users = collective.why is None or collective.why.rule == WRITTEN_BY_USER
    for array, factor in [op.operands, op.operands[::-1]][: 1 + (op.name == "multiply")]:
        scalar = spread_scalar(factor)
        if scalar and (not is_users or made_by(scalar, "constant")):
            return op, array, scalar
    return None


@graph_pass("widen all-reduces", xla="all-reduce-promotion")
def widen_all_reduces(graph: Graph, compilation: Compilation) -> None:
    """NCCL cannot add 16-bit integers."""
    for op in graph.named("all_reduce", "reduce_scatter"):
        dtype = op.results[0].type.dtype
        if dtype in ("i16", "ui16") and is_plain(op) and reduction_of(op):
            wide = graph.at(op).convert(op.operands[0], dtype.replace("16", "32"))
            graph.replace(
                op.result, graph.convert(remade(graph, op, wide, widen_all_reduces.name, op.result.shape), dtype)
            )
