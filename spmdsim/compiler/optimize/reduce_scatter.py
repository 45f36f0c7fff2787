"""An all-reduce of which each device keeps its own part becomes a reduce-scatter, which sends half as much.

For `f32[16,8@y] · f32[8@y,16] -> f32[16@y,16]` the partitioner sums the whole product and then keeps a quarter:

    s = all_reduce(p)
    r = dynamic_slice(s, 4 * y)      becomes      r = reduce_scatter(p)

The slice must cut one dimension, and the i-th member of each group must keep the i-th part. So none is formed if the
axes are in another order on the result than in the sum, or if the dimension needs padding first.
A TPU also keeps the all-reduce where it cannot cut the rows into pieces of its own.
XLA: `reduce_scatter_creator.cc` and `all_reduce_splitter.cc`.
"""

from __future__ import annotations

from collections import defaultdict

from spmdsim.compiler.optimize import regroup
from spmdsim.compiler.optimize.collectives import has_global_ids, is_plain, remade
from spmdsim.compiler.optimize.own_parts import OwnParts, Part
from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.algebraic.table import spread_scalar
from spmdsim.ir import Block, Op, Type, Value
from spmdsim.ir.builder import replaced
from spmdsim.ir.graph import Graph
from spmdsim.sharding.groups import Groups

_SHORTEST_ROW, _LONGEST_ROW = 512, 1 << 18


@graph_pass("form reduce-scatters", xla="reduce-scatter-creator")
def form_reduce_scatters(graph: Graph, compilation: Compilation) -> None:
    parts = OwnParts(graph)
    for op in graph.named("all_reduce"):
        between = parts.elementwise_after(op) if compilation.behaviours.reduce_scatters_pass_elementwise_ops else []
        part = parts.kept_of(op, between)
        if part is None or not part.is_own:
            continue
        if compilation.options.platform == "tpu" and not _suits_a_tpu(op.result.type, part):
            continue
        shape, size = op.result.shape, part.size
        even = graph.at(op).resize(op.operands[0], replaced(shape, part.dim, size * op.attrs.replica_groups.size))
        scattered = remade(
            graph,
            op,
            even,
            form_reduce_scatters.name,
            replaced(shape, part.dim, size),
            "reduce_scatter",
            scatter_dimension=part.dim,
        )
        for step in between:
            scattered = _on_part(graph.at(step), step, scattered)
        graph.replace(part.slice.result, graph.reshaped(scattered, part.slice.result.shape))


def _suits_a_tpu(summed: Type, part: Part) -> bool:
    """By the cases in MaxText's `shard_mode_performance.md`, for a v5p.

    A part's rows must fill a vector register, which those of `bf16[32000,512]` do not when they are cut in four. And
    none formed for rows of 151,936 elements. The reason for that is not known, and is taken to be their length.
    """
    cuts_rows = part.dim == summed.rank - 1
    row = (part.size if cuts_rows else summed.shape[-1]) * summed.numpy.itemsize
    return summed.rank < 2 or (row >= _SHORTEST_ROW if cuts_rows else row <= _LONGEST_ROW)


def _on_part(g: Graph, op: Op, part: Value) -> Value:
    """An elementwise op of one array and some scalars, on a part of that array."""
    scalars = map(spread_scalar, op.operands)
    return g.again(op, [part if each is None else g.broadcast(each, part.shape, ()) for each in scalars], part.shape)


@graph_pass("split all-reduces", xla="all-reduce-splitter")
def split_all_reduces(graph: Graph, compilation: Compilation) -> None:
    """If several members keep the same part, the sum is done in two steps, of which the first can be scattered.

    XLA does so only if the block already has an all-reduce over the groups of either step, to be batched with.
    """
    parts, present = OwnParts(graph), defaultdict[Block, set[Groups]](set)
    reductions = [op for op in graph.named("all_reduce") if is_plain(op) and has_global_ids(op)]
    for op in reductions:
        present[graph.block_of(op)].add(op.attrs.replica_groups)
    for op in reductions:
        part = parts.kept_of(op)
        if part is None or part.slice.operands[0] is not op.result or len(graph.users(part.slice.result)) > 1:
            continue
        steps = regroup.split(op.attrs.replica_groups, part.number, op.result.shape[part.dim] // part.size)
        if steps and not compilation.behaviours.any_all_reduce_is_split and not _are_neighbours(graph, *steps):
            continue
        if steps and any(step.rows == groups.rows for step in steps for groups in present[graph.block_of(op)]):
            name = split_all_reduces.name
            early = remade(graph.at(op), op, op.operands[0], name, replica_groups=steps[0])
            own = graph.again(part.slice, (early, *part.slice.operands[1:]))
            graph.replace(part.slice.result, remade(graph, op, own, name, replica_groups=steps[1]))


def _are_neighbours(graph: Graph, first: Groups, second: Groups) -> bool:
    """Whether the two steps span all devices, and the first is among consecutive ones."""
    everyone = [device for row in first.rows for device in row]
    return first.size * second.size == graph.partitions and everyone == sorted(everyone)
