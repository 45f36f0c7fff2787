"""Writing a loop anew from copies of its body, as the pipeliner and the unroller do.

    r = Rewrite(graph, loop, counter, compilation)         # for i in range(8): state = body(i, state)
    state = r.iteration(loop.operands, range(1), PEELED)   # state = body(0, state)
    state = r.repeat(range(1, 8), state, lambda args: r.iteration(args, range(1, 8)))
    r.finish(state)

Each copy is told which of the old loop's iterations it does. `verify` needs that to find the values of each iteration.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from spmdsim.compiler.lineage import Share
from spmdsim.compiler.optimize.batch import launch_together
from spmdsim.compiler.optimize.collectives import is_collective, reason_after
from spmdsim.compiler.passes import Compilation
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.builder import Builder, Draft
from spmdsim.ir.copier import Copier
from spmdsim.ir.dataflow import needed
from spmdsim.ir.graph import Graph
from spmdsim.ir.loops import Counter, counting
from spmdsim.ir.ops import channel_id, placement_of, unused_channel_id

State = Sequence[Value]

PEELED = "peel an iteration"
"""The pass, in the reason of a collective whose iteration has left the loop."""


def plain_counter(graph: Graph, loop: Op) -> Counter | None:
    """The counter of a loop that runs at least twice, if its condition has no effect."""
    counter = counting(loop)
    if counter is None or (counter.trips or 0) < 2 or loop.operands[counter.carry].shape:
        return None
    return counter if len(graph.roots(loop.regions[0])) == 1 else None


def must_run(graph: Graph, op: Op) -> bool:
    """JAX gives a move to or from the host an effect, which XLA has dropped by now."""
    return graph.has_effect(op) and not placement_of(op)


class Rewrite:
    """The ops that will take the place of a loop with a `plain_counter`. The graph does not change until `finish`."""

    def __init__(self, graph: Graph, loop: Op, counter: Counter, compilation: Compilation) -> None:
        self.graph, self.loop, self.counter, self.compilation = graph, loop, counter, compilation
        self.body, self.trips = loop.regions[1], range(counter.trips or 0)
        self.ops = graph.ops(self.body)
        self.builder = Builder(Draft(loop))
        self._shares: dict[bool, list[Share]] = {True: [], False: []}
        self._channels = compilation.state(_unused_channels, graph)

    def depending_on(self, values: Iterable[Value]) -> set[Value]:
        """These values, the results of the body's effects, and all that the body computes from either."""
        found = set(values)
        for op in self.ops:
            if not found.isdisjoint(self.graph.inputs(op)) or must_run(self.graph, op):
                found.update(op.results)
        return found

    def iteration(
        self, state: State, trips: range, label: str = "", known: Mapping[Value, Value] = {}, also: State = ()
    ) -> list[Value]:
        """Writes the body, but for the values that are `known`. Gives the next state, and then the values in `also`.

        The `label` is added to the reason of each collective.
        """
        wanted, known = [*self.graph.returns(self.body), *also], {**dict(zip(self.body.args, state)), **known}
        return self._copy(wanted, known, trips, label, is_whole=True)

    def part(self, wanted: State, known: Mapping[Value, Value], trips: range, label: str) -> list[Value]:
        """Writes only what the body does to get from the `known` values to the `wanted` ones."""
        return self._copy(wanted, known, trips, label, is_whole=False)

    def repeat(self, trips: range, state: State, body: Callable[[State], State]) -> list[Value]:
        """Writes a loop whose counter takes the values that the old one had in these `trips`."""
        b, (i, start, step, _) = self.builder, self.counter
        types, first = [value.type for value in state], start + step * trips.start
        with b.draft.region(*types) as condition:
            stop = first + step * trips.step * len(trips)
            condition.returns = [b.compare(condition.args[i], "LT" if step > 0 else "GT", stop)]
        condition.closure = self.loop.regions[0].closure
        with b.draft.region(*types) as block:
            block.returns = returns = list(body(block.args))
            returns[i] = b.binary("add" if step > 0 else "subtract", block.args[i], abs(step) * trips.step)
        block.ops = needed(block.ops, set(returns))
        operands = [*state[:i], b.scalar(first, types[i].dtype), *state[i + 1 :]]
        loop = b.emit_op("while", operands, types, self.loop.attrs, (condition, block))
        loop.origin = self.loop.origin
        return list(loop.results)

    def finish(self, state: State) -> None:
        self.compilation.lineage.splits += filter(None, self._shares.values())
        self.graph.substitute(self.loop, self.builder.draft.ops, state)

    def _copy(
        self, wanted: State, known: Mapping[Value, Value], trips: range, label: str, *, is_whole: bool
    ) -> list[Value]:
        copier, live, ops = _OpenCopier(self.graph, known), set(wanted), []
        for op in reversed(self.ops):
            if any(x in live and x not in known for x in op.results) or (is_whole and must_run(self.graph, op)):
                ops.append(op)
                live.update(self.graph.inputs(op))
        for op in reversed(ops):
            copier.op(op, self.builder.draft.ops)
        self._tell_apart(copier.collectives, label)
        self._shares[is_whole].append(Share(self.loop.origin, trips, copier.made))
        return [copier.copies[value] for value in wanted]

    def _tell_apart(self, copies: Mapping[Op, Op], label: str) -> None:
        """The copy of a collective has a channel of its own, and shares a launch with the copies of its batch."""
        batches = self.compilation.batches
        for op in copies.values():
            if channel_id(op) > 0:
                op.attrs = op.attrs.replace(
                    channel_handle=op.attrs.channel_handle._replace(handle=next(self._channels))
                )
            if label:
                op.why = reason_after(op, label)
        for old, op in copies.items():
            if old in batches and op not in batches:
                launch_together([copies[member] for member in batches[old] if member in copies], self.compilation)


def _unused_channels(graph: Graph) -> Iterator[int]:
    return itertools.count(unused_channel_id(op for block in graph.blocks() for op in graph.ops(block)))


class _OpenCopier(Copier):
    """Makes ordinary ops of those in an open graph. `made` has their results, and `collectives` the collectives."""

    def __init__(self, graph: Graph, known: Mapping[Value, Value]) -> None:
        super().__init__()
        self.graph = graph
        self.copies.update(known)
        self.made: dict[Value, Value] = {}
        self.collectives: dict[Op, Op] = {}

    def splice(self, block: Block, args: Sequence[Value], into: list[Op]) -> Sequence[Value]:
        is_open = block in self.graph.end
        return super().splice(Block(block.args, self.graph.ops(block), block.returns) if is_open else block, args, into)

    def op(self, op: Op, into: list[Op]) -> None:
        if op.name == "capture":
            self.copies[op.result] = self.copies.get(op.operands[0], op.operands[0])
        elif op.name != "return":
            copy = self.append(op, into)
            self.made.update(zip(op.results, copy.results))
            if is_collective(op):
                self.collectives[op] = copy
