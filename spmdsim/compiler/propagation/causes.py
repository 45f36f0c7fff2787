"""Answers "why is this sharded so?" from the log that the solver kept.

Each entry of the log says which tensor of an op gave which axes to which other. Following the givers backwards from
any axis of any value ends at something that the user wrote. Nothing here is computed until it is asked for.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from spmdsim.compiler.propagation.export import Exporter
from spmdsim.compiler.propagation.network import CONSTRAINT, Edge, Node, RegionNode
from spmdsim.compiler.propagation.reshards import Settled
from spmdsim.compiler.propagation.rounds import ROUNDS
from spmdsim.compiler.propagation.solve import Solution
from spmdsim.compiler.propagation.step import Gain
from spmdsim.ir import Function, Op, Value
from spmdsim.records.cause import Cause, Conflict, Kind, Step
from spmdsim.records.source import Source
from spmdsim.sharding.axes import overlap
from spmdsim.sharding.mesh import Axis

GIVEN, EXPLICIT = "given", "explicit reshards"


class Causes:
    """Values and ops are those of the annotated module. `results[i]` stands for the function's i-th result."""

    def __init__(self, function: Function, exporter: Exporter, solution: Solution) -> None:
        self._function, self._solution, self._net = function, solution, exporter.net
        self._values, self._ops, self._dropped = exporter.values, exporter.ops, exporter.dropped
        self.settled: Settled = {}
        self._origins: dict[Cause, Cause] = {}

    @cached_property
    def results(self) -> tuple[Value, ...]:
        for edge, sharding in zip(self._net.results, self._function.result_shardings):
            self._values[edge.slots[-1]] = Value(self._net.types[edge.slots[-1]], None, sharding)
        return tuple(self._values[edge.slots[-1]] for edge in self._net.results)

    def annotated_values(self) -> dict[Value, Value]:
        """The value that was made for each op's result in the module that propagation was given."""
        made: dict[Value, Value] = {}
        bodies = [self._net.main]
        for body in bodies:
            for node in body.nodes:
                bodies += node.bodies if isinstance(node, RegionNode) else ()
                if not isinstance(node, Edge):
                    made.update(zip(node.op.results, map(self._values.__getitem__, node.slots[node.count :])))
        return made

    def steps(self) -> Iterator[Step]:
        """The annotations, and then every change in the order made. Replaying them gives each value's sharding."""
        stamped = self._net.stamped
        givers = {slot: stamp.slots[-1] for slot, stamp in stamped.items() if stamp.op.name == CONSTRAINT}
        seeds = {slot: seed for slot, seed in enumerate(self._solution.seeds) if seed is not None}
        for slot in sorted(seeds, key=lambda slot: (givers.get(slot, slot), slot in givers)):  # A constraint is first.
            op = self._op(stamped[slot]) if slot in stamped else None
            yield Step(
                self._value(slot), seeds[slot], op, (self._value(givers[slot]),) if slot in givers else (), GIVEN
            )
        for node, change, when in self._solution.log:
            changed = node.slots[change.tensor]
            sources = tuple(dict.fromkeys(self._value(node.slots[gain.source]) for gain in change.gains))
            for slot in (changed, *(s for s in self._net.tied.get(changed, ()) if s != changed)):
                yield Step(self._value(slot), change.sharding, self._op(node), sources, self._round(*when))
                sources = (self._value(changed),)

    def chain(self, value: Value, axis: str | Axis) -> tuple[Cause, ...]:
        """How `axis` came to `value`: first the last step, and last the annotation. Empty if the value lacks it."""
        found = [(dim, own) for dim, own in _axes(value) if axis in (own, own.name, str(own))]
        return tuple(self._links(value, *found[0])) if found else ()

    def ends(self, value: Value) -> dict[Axis, tuple[Cause, Cause]]:
        """The first and the last link of each axis's chain. A chain may cross every layer, so it is walked once."""
        found = {}
        for dim, axis in _axes(value):
            walked: list[Cause] = []
            for cause in self._links(value, dim, axis):
                walked.append(cause)
                if cause in self._origins:
                    break
            origin = self._origins.get(walked[-1], walked[-1])
            self._origins |= dict.fromkeys(walked, origin)
            found[axis] = walked[0], origin
        return found

    def _links(self, value: Value, dim: int, axis: Axis) -> Iterator[Cause]:
        while value not in self._slots and (neighbour := self._neighbour_with(value, axis)):
            op = self.settled[value][0] if value in self.settled else value.op
            yield Cause("across", value, dim, axis, op, neighbour[0], _source(op), EXPLICIT)
            value, dim = neighbour
        if value in self._slots:
            yield from self._trace(self._slots[value], dim, axis)
        else:
            yield Cause("annotation", value, dim, axis, value.op, source=_source(value.op))

    def conflicts(self, value: Value) -> tuple[Conflict, ...]:
        """The axes that a neighbour has and the value did not take, each with the reason."""
        slot, found = self._slots.get(value), []
        nodes = () if slot is None else dict.fromkeys([self._net.makers[slot], *self._net.users[slot]])
        for node in nodes:
            if node is None or node.link is None:
                continue
            for tensor, offer, reason in node.link.refusals(tuple(self._solution.shardings[s] for s in node.slots)):
                if node.slots[tensor] == slot:
                    op, giver = self._op(node), self._value(node.slots[offer.source])
                    found.append(Conflict(value, offer.dim, offer.axes, giver, op, _source(op), reason))
        return tuple(dict.fromkeys(found))

    def _trace(self, slot: int, dim: int, axis: Axis) -> Iterator[Cause]:
        time = len(self._solution.log)
        while found := self._arrival(slot, dim, axis, time):
            time, gain = found
            node, change, when = self._solution.log[time]
            taker, giver = node.slots[change.tensor], node.slots[gain.source]
            op, round = self._op(node), self._round(*when)
            if taker != slot:
                yield Cause("tied", self._value(slot), dim, axis, op, self._value(taker), _source(op), round)
            sides = (gain.source < node.count, change.tensor < node.count)
            kind: Kind = "across" if sides[0] == sides[1] else "forward" if sides[0] else "backward"
            yield Cause(kind, self._value(taker), dim, axis, op, self._value(giver), _source(op), round)
            slot, dim = giver, gain.source_dim
        if slot in self._net.copied:
            yield Cause("tied", self._value(slot), dim, axis, None, self._value(self._net.copied[slot]), round=GIVEN)
            slot = self._net.copied[slot]
        yield self._annotation(slot, dim, axis)

    def _arrival(self, slot: int, dim: int, axis: Axis, before: int) -> tuple[int, Gain] | None:
        """The first entry of the log that put the axis on that dimension, unless it was there from the start."""
        seed = self._solution.seeds[slot]
        if seed and seed.dims and any(overlap(axis, own) for own in seed.dims[dim].axes):
            return None
        for time in self._history.get(slot, ()):
            for gain in self._solution.log[time][1].gains:
                if time < before and gain.dim == dim and any(overlap(axis, other) for other in gain.axes):
                    return time, gain
        return None

    def _annotation(self, slot: int, dim: int, axis: Axis) -> Cause:
        net, value = self._net, self._value(slot)
        node = net.stamped.get(slot) or net.makers[slot]
        if node is None and (index := self._arguments.get(slot)) is not None:
            name = self._function.arg_names[index] if self._function.arg_names else ""
            return Cause("argument", value, dim, axis, round=GIVEN, index=index, name=name)
        if isinstance(node, Edge) and node.owner is None:
            return Cause("result", value, dim, axis, round=GIVEN, index=node.places[0][1])
        op = self._op(node) if node else None
        kinds: dict[str, Kind] = {"sdy.reshard": "constraint", "sdy.manual_computation": "shard_map"}
        return Cause(kinds.get(op.name if op else "", "annotation"), value, dim, axis, op, None, _source(op), GIVEN)

    def _neighbour_with(self, value: Value, axis: Axis) -> tuple[Value, int] | None:
        """For a value that was added after propagation: one that it took the axis from, and on which dimension."""
        for other in self.settled[value][1] if value in self.settled else value.op.operands if value.op else ():
            for d, dim in enumerate(other.sharding.dims if other.sharding else ()):
                if any(overlap(axis, own) for own in dim.axes):
                    return other, d
        return None

    @cached_property
    def _slots(self) -> dict[Value, int]:
        return {self._value(slot): slot for slot in reversed(range(len(self._values)))}

    @cached_property
    def _arguments(self) -> dict[int, int]:
        return {slot: index for index, slot in enumerate(self._net.main.args)}

    @cached_property
    def _returned(self) -> dict[int, Value]:
        return {edge.slots[-1]: result for edge, result in zip(self._net.results, self.results)}

    @cached_property
    def _history(self) -> dict[int, list[int]]:
        history: dict[int, list[int]] = {}
        for time, (node, change, _) in enumerate(self._solution.log):
            changed = node.slots[change.tensor]
            for slot in self._net.tied.get(changed, (changed,)):
                history.setdefault(slot, []).append(time)
        return history

    def _value(self, slot: int) -> Value:
        value: Value | None = self._dropped.get(slot) or self._values[slot]
        return value or self._returned[slot]

    def _op(self, node: Node) -> Op | None:
        owner = node.owner if isinstance(node, Edge) else node
        if owner is None or isinstance(owner, RegionNode):
            return None if owner is None else self._ops[owner]
        if node.op.name == "sdy.propagation_barrier" or not node.op.results:
            return node.op
        op = self._value(node.slots[-1]).op
        while op and op.name != node.op.name and node.op.name != CONSTRAINT and op.operands:
            op = op.operands[0].op  # A reshard or an all-reduce was put after it.
        return op

    def _round(self, priority: int, round: int) -> str:
        several = len(self._solution.priorities) > 1
        return f"priority {priority}, {ROUNDS[round]}" if several else ROUNDS[round]


def _source(op: Op | None) -> Source:
    return op.loc.source if op else Source()


def _axes(value: Value) -> list[tuple[int, Axis]]:
    return [(d, axis) for d, dim in enumerate(value.sharding.dims if value.sharding else ()) for axis in dim.axes]
