"""A collective moves to a neighbouring iteration of its loop, where it can run beside work that does not wait for it.

An all-gather goes *backwards*: each layer fetches the weights of the next, and the last layer leaves the loop.

    for i in range(8):                           w = all_gather(ws[0])
        x = layer(x, all_gather(ws[i]))          for i in range(7):
                                                     x, w = layer(x, w), all_gather(ws[i + 1])
                                                 x = layer(x, w)

A sum that is only stored goes *forwards*: each layer sums the last one's gradient, and the first leaves the loop.

    for i in range(8):                           g = grad(0)
        gs[i] = all_reduce(grad(i))              for i in range(1, 8):
                                                     gs[i - 1], g = all_reduce(g), grad(i)
                                                 gs[7] = all_reduce(g)

The price is memory, for what is carried from one iteration to the next. Offloaded values travel in the same two ways.
XLA: `collective_pipeliner.cc`, and its settings in `gpu_compiler.cc`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from spmdsim.compiler.optimize.collectives import MOVED_BACKWARDS, MOVED_FORWARDS
from spmdsim.compiler.optimize.iterations import PEELED, Rewrite, State, plain_counter
from spmdsim.compiler.optimize.stores import Stores
from spmdsim.compiler.optimize.unroll import UNCOUNTED
from spmdsim.compiler.passes import Compilation, GraphPass
from spmdsim.ir import NO_ATTRS, Op, Value
from spmdsim.ir.graph import Graph
from spmdsim.ir.loops import counting
from spmdsim.ir.ops import HOST_MEMORIES, placement_of

_RESHAPING = frozenset({"reshape", "broadcast_in_dim", "transpose"})

Chooser = Callable[[Graph, Compilation], list[Op]]
Mover = Callable[[Rewrite, Sequence[Op]], None]


def _backwards(r: Rewrite, candidates: Sequence[Op]) -> None:
    """An op moves unless it needs an array from the iteration before, and all that it is computed from moves with it.

    What the iteration itself needs of that is computed twice. So under `jax.checkpoint` a gather of activations can
    take half a layer along, with that half's own collectives.
    """
    carries = zip(r.body.args, r.graph.returns(r.body))
    changing = [arg for arg, update in carries if update is not arg and not (arg.type.is_tensor and arg.type.size == 1)]
    waiting = r.depending_on(changing)
    moved = [value for op in candidates for value in op.results if value not in waiting]
    if not moved:
        return
    if _loses_its_trip_count(r):
        r.loop.attrs = r.loop.attrs.replace(**{UNCOUNTED: 1})
    count = len(r.body.args)

    def fetch(state: State, trips: range) -> list[Value]:
        return r.part(moved, dict(zip(r.body.args, state)), trips, MOVED_BACKWARDS)

    def work(state: State, trips: range, label: str = "") -> list[Value]:
        return r.iteration(state[:count], trips, label, known=dict(zip(moved, state[count:])))

    def body(state: State) -> State:
        following = work(state, r.trips[:-1])
        return [*following, *fetch(following, r.trips[1:])]

    state = r.repeat(r.trips[:-1], [*r.loop.operands, *fetch(r.loop.operands, r.trips[:1])], body)
    r.finish(work(state, r.trips[-1:], PEELED))


def _loses_its_trip_count(r: Rewrite) -> bool:
    """XLA works out where an inner loop's counter ends from the outer one, and then no longer recognises that.

    It happens in gradient accumulation over scanned layers, since the peeled layer reads the inner counter.
    """
    i = r.counter.carry
    inner = ((op, counting(op)) for op in r.ops if op.name == "while")
    return any(counter and counter.carry == i and op.results[i].uses for op, counter in inner)


def _forwards(r: Rewrite, candidates: Sequence[Op]) -> None:
    stores = Stores(r, candidates)
    if not stores.stacks:
        return
    count, written, carried = len(r.body.args), list(stores.stacks), stores.inputs()

    def work(state: State, trips: range, label: str = "") -> list[Value]:
        as_they_were = {update: state[i] for update, i in stores.stacks.items()}
        return r.iteration(state[:count], trips, label, known=as_they_were, also=carried)

    def store(state: State, trips: range) -> list[Value]:
        known = {r.body.args[i]: state[i] for i in stores.stacks.values()} | dict(zip(carried, state[count:]))
        filled = dict(zip(stores.stacks.values(), r.part(written, known, trips, MOVED_FORWARDS)))
        return [filled.get(i, value) for i, value in enumerate(state[:count])]

    first = work(r.loop.operands, r.trips[:1], PEELED)
    state = r.repeat(r.trips[1:], first, lambda state: work(store(state, r.trips[:-1]), r.trips[1:]))
    r.finish(store(state, r.trips[-1:]))


def _collectives(kind: str, graph: Graph, compilation: Compilation) -> list[Op]:
    mode = compilation.options.pipelining_of(kind)
    if mode == "explicit":
        return [op for op in graph.named(kind) if _is_marked(op)]
    return graph.named(kind) if mode == "on" else []


def _is_marked(op: Op) -> bool:
    mark = op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("is_pipelineable", "")
    return str(mark).lower() in ("true", "t", "yes", "y", "1")


def _transfers(is_wanted: Callable[[Op], bool], graph: Graph, compilation: Compilation) -> list[Op]:
    return list(filter(is_wanted, graph.named("custom_call"))) if compilation.options.pipelines_offloading else []


def _offloads_a_row(op: Op) -> bool:
    return placement_of(op) in HOST_MEMORIES and "dynamic_update_slice" in _readers(op.result)


def _readers(value: Value) -> Iterator[str]:
    for user in value.uses:
        yield from _readers(user.result) if user.name in _RESHAPING else [user.name]


def _fetches_a_row(op: Op) -> bool:
    source = op.operands[0].op if placement_of(op) == "device" else None
    while source and source.name in _RESHAPING:
        source = source.operands[0].op
    return source is not None and source.name == "dynamic_slice"


def _pipeliner(what: str, choose: Chooser, move: Mover) -> GraphPass:
    def run(graph: Graph, compilation: Compilation) -> None:
        """Inner loops come first. What leaves one moves on only if the outer loop had a candidate of its own."""
        bodies = {op.block for op in choose(graph, compilation)}
        for loop in reversed(graph.named("while")):
            if loop.regions[1] in bodies and (counter := plain_counter(graph, loop)):
                graph.remove_dead_ends()
                candidates = [op for op in choose(graph, compilation) if op.block is loop.regions[1]]
                move(Rewrite(graph, loop, counter, compilation), candidates)

    direction = "backward" if move is _backwards else "forward"
    return GraphPass(f"pipeline {what}", f"collective-pipeliner-{direction}", run)


pipeline_all_reduces = _pipeliner("all-reduces", partial(_collectives, "all_reduce"), _forwards)
pipeline_all_gathers = _pipeliner("all-gathers", partial(_collectives, "all_gather"), _backwards)
pipeline_reduce_scatters = _pipeliner("reduce-scatters", partial(_collectives, "reduce_scatter"), _forwards)
pipeline_offloads = _pipeliner("offloads", partial(_transfers, _offloads_a_row), _forwards)
pipeline_fetches = _pipeliner("fetches from the host", partial(_transfers, _fetches_a_row), _backwards)
