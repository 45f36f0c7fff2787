"""What XLA for GPU does to the loops of windowed einsums, which `partition/dot/windowed_einsum.py` writes.

A layer often multiplies one activation by two weights. The first dot is a loop that passes the activation's shards
round a ring, and the second gathers them. But every shard has already been to every device, so the loop keeps them:

    a = windowed_einsum(x, gate)            a, whole = windowed_einsum(x, gate)
    b = dot(all_gather(x), up)              b = dot(whole, up)

XLA also unrolls each loop, which changes nothing that is sent. XLA: `windowed_einsum_handler.cc`.
"""

from __future__ import annotations

import numpy as np

from spmdsim.compiler.optimize.batch import launch_together
from spmdsim.compiler.partition.dot.windowed_einsum import BOTH_WAYS, WINDOWED
from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.control_flow import KEEP_ONE_TRIP
from spmdsim.ir import NO_ATTRS, Op, Value
from spmdsim.ir.builder import Index
from spmdsim.ir.graph import Graph


@graph_pass("reuse windows", xla="windowed-einsum-handler")
def reuse_windows(graph: Graph, compilation: Compilation) -> None:
    for loop in graph.named("while"):
        marks = loop.attrs.get("mhlo.frontend_attributes", NO_ATTRS)
        if WINDOWED not in marks:
            continue
        loop.attrs = loop.attrs.replace(**{"mhlo.frontend_attributes": marks.replace(**{KEEP_ONE_TRIP: "true"})})
        for gather in graph.users(loop.operands[0]) if marks.get(WINDOWED) == "lhs" else ():
            if gather.name == "all_gather" and (dots := _later_dots(graph, loop, gather)):
                graph.reroute(gather.result, _keep_windows(graph, loop, gather), dots)


@graph_pass("send both ways", xla="windowed-einsum-handler")
def send_both_ways(graph: Graph, compilation: Compilation) -> None:
    """A TPU's two permutes in opposite directions run at once, since they use different links."""
    for loop in graph.named("while"):
        if loop.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get(WINDOWED) == BOTH_WAYS:
            sends = [op for op in graph.named("collective_permute") if graph.block_of(op) is loop.regions[1]]
            launch_together(sends, compilation)


def _later_dots(g: Graph, loop: Op, gather: Op) -> list[Op]:
    """The dots after the loop that read the gather, if its groups are the loop's rings."""
    rows = np.array(gather.attrs.replica_groups.rows)
    ring = set(zip(rows.ravel(), np.roll(rows, 1, axis=1).ravel()))
    if ring != set(_sends(g, loop)[0].attrs.source_target_pairs.rows):
        return []
    dots = (op for op in g.users(gather.result) if op.name in ("dot", "dot_general"))
    return [op for op in dots if op.position > loop.position]


def _sends(g: Graph, loop: Op) -> list[Op]:
    """The permute of each of an iteration's two turns. The first two carries are a window and its number."""
    second = g.returns(loop.regions[1])[0].op
    assert second is not None and second.operands[0].op is not None
    return [second.operands[0].op, second]


def _keep_windows(g: Graph, loop: Op, gather: Op) -> Value:
    """Gives the loop one more carry, in which it lays the windows side by side."""
    body, type, dim = loop.regions[1], gather.result.type, gather.attrs.all_gather_dim
    g.set_operands(loop, [*loop.operands, g.at(loop).full(type, 0)])
    for region in loop.regions:
        region.args = [*region.args, g.new_value(type)]
    loop.results = (*loop.results, g.new_value(type, loop))
    whole = body.args[-1]
    for turn, send in enumerate(_sends(g, loop)):
        window = send.operands[0]
        number = g.at(send).binary("remainder", g.add(body.args[1], turn), gather.attrs.replica_groups.size)
        starts: list[Index] = [g.mul(number, size) if d == dim else 0 for d, size in enumerate(window.shape)]
        whole = g.dynamic_update_slice(whole, window, starts)
        send.why = send.why and send.why.after_pass(reuse_windows.name)
    g.set_operands(g.end[body], [*g.returns(body), whole])
    return loop.results[-1]
