"""Double buffering: a loop does two iterations in each trip, so that what it carries need not be copied.

    for i in range(7):                     state = body(0, state)
        state = body(i, state)             for i in range(1, 7, 2):
                                               state = body(i + 1, barrier(body(i, state)))

XLA does this when its kernels and batches are already formed, and has the second half wait for the first. The barrier
stands for both. Only a collective that reads the state itself goes round it. XLA: `double_buffer_loop_unrolling.cc`.
"""

from __future__ import annotations

from spmdsim.compiler.optimize.collectives import is_collective
from spmdsim.compiler.optimize.iterations import PEELED, Rewrite, State, plain_counter
from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.control_flow import simplify_loops
from spmdsim.ir.graph import Graph

UNCOUNTED = "spmdsim.uncounted"
"""The attribute of a loop whose length XLA has lost track of, so that it is not unrolled."""


@graph_pass("unroll the loop", xla="loop-double-buffer-transformer")
def unroll_loops(graph: Graph, compilation: Compilation) -> None:
    """Left to itself, XLA takes only the loops that have a collective of their own. Inner loops come first."""
    strategy = compilation.options.unrolling
    if strategy == "no_unroll":
        return
    graph.remove_dead_ends()
    compilation.edit(simplify_loops, graph)
    for loop in reversed(graph.named("while")):
        if UNCOUNTED not in loop.attrs and (counter := plain_counter(graph, loop)):
            r = Rewrite(graph, loop, counter, compilation)
            if strategy != "auto_unroll" or any(map(is_collective, r.ops)):
                _unroll(r, len(r.trips) if strategy == "full_unroll" else 2)


def _unroll(r: Rewrite, factor: int) -> None:
    state, peeled = r.loop.operands, len(r.trips) % factor
    if peeled:
        state = r.iteration(state, r.trips[:1], PEELED)

    def body(state: State) -> State:
        state = r.iteration(state, r.trips[peeled::factor], unroll_loops.name)
        for offset in range(peeled + 1, peeled + factor):
            state = _after_a_barrier(r, state, r.trips[offset::factor])
        return state

    r.finish(r.repeat(r.trips[peeled::factor], state, body))


def _after_a_barrier(r: Rewrite, state: State, trips: range) -> State:
    barrier = r.builder.emit_op("optimization_barrier", state, [value.type for value in state])
    ops, before = r.builder.draft.ops, dict(zip(barrier.results, state))
    start = len(ops)
    following = r.iteration(barrier.results, trips, unroll_loops.name)
    for op in filter(is_collective, ops[start:]):
        op.operands = [before.get(value, value) for value in op.operands]
    return following
