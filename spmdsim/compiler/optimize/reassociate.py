"""Arithmetic on the results of two like collectives is done first, so that one collective will do.

    all_reduce(a) + all_reduce(b)      becomes      all_reduce(a + b)
    all_gather(a) * all_gather(b)      becomes      all_gather(a * b)

Two gradients of one weight are then summed over devices once. But nothing is seen through a transpose, so those of a
tied embedding stay apart. XLA: `all_reduce_reassociate.cc`, `reduce_scatter_reassociate.cc`, `all_gather_optimizer.cc`.
"""

from __future__ import annotations

from collections.abc import Iterator

from spmdsim.compiler.optimize.collectives import is_plain, reduction_of, remade, same_groups
from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.algebraic.arithmetic import holds_every_value
from spmdsim.ir import Op, Value
from spmdsim.ir.graph import Graph, made_by
from spmdsim.ir.ops import splat_of

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


@graph_pass("reassociate all-reduces", xla="all-reduce-reassociate")
def reassociate_all_reduces(graph: Graph, compilation: Compilation) -> None:
    may_widen = compilation.options.flags.xla_gpu_enable_reassociation_for_converted_ar
    for op in _arithmetic_after(graph, "all_reduce"):
        left, right = (_path_to_all_reduce(graph, value, op.name) for value in op.operands)
        if left and right and _are_alike(left[-1], right[-1], op.name):
            total = _summed_first(graph.at(op), op, left, right, may_widen)
            if total is not None:
                graph.replace(op.result, total)


def _arithmetic_after(graph: Graph, kind: str) -> Iterator[Op]:
    """The commutative ops, in program order, unless there are too few such collectives for any to combine."""
    for op in graph.named(*_COMMUTATIVE) if graph.count(kind) else ():
        left, right = op.operands[0].op, op.operands[1].op
        if left is not None and right is not None and left.name in _ON_THE_WAY and right.name in _ON_THE_WAY:
            yield from [op] if op in graph else []


_REARRANGING = frozenset({"reshape", "pad", "slice", "convert"})
_ON_THE_WAY = _REARRANGING | {"all_reduce", "reduce_scatter", "all_gather", "dynamic_slice"}


def _path_to_all_reduce(g: Graph, value: Value, by: str) -> list[Op] | None:
    """The ops from a value back to an all-reduce, if they only rearrange it and nothing else needs them."""
    path: list[Op] = []
    while value.op and g.only_user(value):
        op = value.op
        path.append(op)
        if op.name == "all_reduce":
            return path if is_plain(op) else None
        is_own_part = op.name == "dynamic_slice" and len(path) == 1 and made_by(op.operands[0], "all_reduce")
        if not (is_own_part or op.name in _REARRANGING):
            return None
        if op.name == "pad" and (by != "add" or splat_of(op.operands[1]) != 0):
            return None
        value = op.operands[0]
    return None


def _are_alike(a: Op, b: Op, by: str) -> bool:
    return reduction_of(a) == reduction_of(b) == by and same_groups(a, b)


def _summed_first(g: Graph, op: Op, left: list[Op], right: list[Op], may_widen: bool) -> Value | None:
    first, second, name = left[-1], right[-1], reassociate_all_reduces.name
    if "dynamic_slice" in (left[0].name, right[0].name):
        same_part = left[0].name == right[0].name and list(left[0].operands[1:]) == list(right[0].operands[1:])
        if not same_part or first.result.type is not second.result.type:
            return None
        total = remade(g, first, g.binary(op.name, first.operands[0], second.operands[0]), name)
        return g.again(left[0], (total, *left[0].operands[1:]))
    if sum(each.result.type.size for each in {first, second}) < op.result.type.size:
        return None
    converts = [step for step in (*left, *right) if step.name == "convert"]
    if converts and not (may_widen and _only_widen(converts, left, right)):
        return None
    return remade(g, first, g.binary(op.name, _without_last(g, left), _without_last(g, right)), name)


def _only_widen(converts: list[Op], *paths: list[Op]) -> bool:
    """Whether each all-reduce is used as it is or merely widened. The sum is then exchanged in the wide type."""
    if any(len(path) > 1 + (path[0].name == "convert") for path in paths):
        return False
    narrow = {convert.operands[0].type.dtype for convert in converts}
    return len(narrow) == 1 and holds_every_value(converts[0].result.type.dtype, *narrow)


def _without_last(g: Graph, path: list[Op]) -> Value:
    """What the path gives if its all-reduce is left out."""
    value = path[-1].operands[0]
    for step in reversed(path[:-1]):
        value = g.again(step, (value, *step.operands[1:]))
    return value


@graph_pass("reassociate reduce-scatters", xla="reduce-scatter-reassociate")
def reassociate_reduce_scatters(graph: Graph, compilation: Compilation) -> None:
    for op, left, right in _pairs(graph, "reduce_scatter", "scatter_dimension"):
        if _are_alike(left, right, op.name):
            _exchange_once(graph, op, left, right, reassociate_reduce_scatters.name)


@graph_pass("reassociate all-gathers", xla="all-gather-optimizer")
def reassociate_all_gathers(graph: Graph, compilation: Compilation) -> None:
    for op, left, right in _pairs(graph, "all_gather", "all_gather_dim"):
        if same_groups(left, right):
            _exchange_once(graph, op, left, right, reassociate_all_gathers.name)


def _pairs(g: Graph, kind: str, dim: str) -> Iterator[tuple[Op, Op, Op]]:
    """Each commutative op on two such collectives along one dimension that nothing else needs."""
    for op in _arithmetic_after(g, kind):
        left, right = (g.private(value, kind) for value in op.operands)
        if left and right and is_plain(left) and is_plain(right) and left.attrs.get(dim) == right.attrs.get(dim):
            yield op, left, right


def _exchange_once(g: Graph, op: Op, left: Op, right: Op, by: str) -> None:
    combined = g.at(op).binary(op.name, left.operands[0], right.operands[0])
    g.replace(op.result, remade(g, left, combined, by, op.result.shape))
