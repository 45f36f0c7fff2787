"""Writes the solved network out as a module, with every sharding closed and every constraint a reshard.

The function's own arguments and results must split evenly and by whole axes, since they are JAX arrays. Values inside
keep what they got: reshaping `f32[16@y]` to 2 × 8 is free, and only returning it costs two all-gathers.
Shardy: `export_pipeline.cc`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from spmdsim.compiler.propagation import manual
from spmdsim.compiler.propagation.network import CONSTRAINT, Body, Edge, Network, Node, RegionNode
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.nodes import computed
from spmdsim.ir.ops import mapped
from spmdsim.sharding.axes import dividing
from spmdsim.sharding.sharding import Dim, Sharding


@lru_cache(maxsize=8192)
def closed(sharding: Sharding) -> Sharding:
    dims = tuple(Dim(dim.axes) for dim in sharding.dims)
    return Sharding(sharding.mesh, dims, (), sharding.unreduced, sharding.reduction)


@lru_cache(maxsize=8192)
def even(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    return sharding.with_dims(tuple(d._replace(axes=dividing(d.axes, n)) for d, n in zip(sharding.dims, shape)))


@lru_cache(maxsize=8192)
def at_entry(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """A sub-axis stays only on a dimension that the user closed."""
    dims = even(sharding, shape).dims
    whole = (d if d.closed else Dim(tuple(itertools.takewhile(lambda axis: axis.whole, d.axes))) for d in dims)
    return closed(sharding.with_dims(tuple(whole)))


class Exporter:
    """`values[slot]` is the value made for a slot, and `ops[node]` the op made for a node with regions."""

    def __init__(self, net: Network, shardings: Sequence[Sharding | None]) -> None:
        self.net, self.open = net, shardings
        closing = {sharding: sharding and closed(sharding) for sharding in set(shardings)}
        self.closed = list(map(closing.__getitem__, shardings))
        self.values: list[Any] = [None] * len(shardings)
        self.ops: dict[RegionNode, Op] = {}
        self.dropped: dict[int, Value] = {}  # Stand-ins for the results of barriers, which XLA removes.

    def entry(self) -> tuple[Block, list[Sharding | None]]:
        """The function's body and the shardings of its results."""
        results = [edge.slots[-1] for edge in self.net.results]
        for slot in (*self.net.main.args, *results):
            if sharding := self.open[slot]:
                self.closed[slot] = at_entry(sharding, self.net.types[slot].shape)
        body = self.block(self.net.main)
        if len(results) == 1 and not self.closed[results[0]] and self.net.main.returns[0] in self.dropped:
            return body, [body.returns[0].sharding]  # In HLO the result is the value itself, once the barrier is gone.
        return body, [self.closed[slot] for slot in results]

    def block(self, body: Body) -> Block:
        values, types, shardings = self.values, self.net.types, self.closed
        for slot in body.args:
            values[slot] = Value(types[slot], None, shardings[slot])
        block = Block(tuple(values[slot] for slot in body.args))
        ops = block.ops
        merged: dict[Any, Value] = {}
        for node in body.nodes:
            op, slots = node.op, node.slots
            name = op.name
            if type(node) is not Node or op.regions or len(op.results) != 1 or name == "sdy.propagation_barrier":
                self.other(node, ops)
                continue
            slot, key = slots[-1], None
            if node.link is None and name in ("constant", "broadcast_in_dim"):
                # The copies of a constant that ended up sharded alike are one again.
                key = (op.attrs, types[slot], self.open[slot], node.count and values[slots[0]])
                if key in merged:
                    values[slot] = merged[key]
                    continue
            elif name == CONSTRAINT:
                name = "sdy.reshard"
            operands = mapped(slots[:-1], values)
            value = values[slot] = computed(name, operands, types[slot], op.attrs, op.loc, op.origin, ops)
            value.sharding = shardings[slot]
            if key:
                merged[key] = value
        block.returns = mapped(body.returns, values)
        return block

    def other(self, node: Node, ops: list[Op]) -> None:
        if isinstance(node, Edge):
            return
        op, results = node.op, node.slots[node.count :]
        operands = tuple(self.values[slot] for slot in node.slots[: node.count])
        if op.name == "sdy.propagation_barrier":
            # A known gap: on jax 0.10.2, XLA may reshard otherwise for a concatenation that reads a barrier directly.
            self.values[results[0]] = operands[0]
            self.dropped[results[0]] = Value(operands[0].type, None, self.closed[results[0]])
            return
        made = Op(op.name, operands, [v.type for v in op.results], op.attrs, op.regions, op.loc, op.origin)
        if isinstance(node, RegionNode):
            self.regions(node, made)
        for slot, value in zip(results, made.results):
            self.values[slot], value.sharding = value, self.closed[slot]
        ops.append(made)

    def regions(self, node: RegionNode, made: Op) -> None:
        self.ops[node] = made
        if made.name in ("sdy.manual_computation", "sdy.named_computation"):
            for slot in (*node.bodies[0].args, *node.slots[node.count :]):
                sharding = self.closed[slot]
                self.closed[slot] = sharding and even(sharding, self.net.types[slot].shape)
        made.regions = tuple(map(self.block, node.bodies))
        if made.name == "sdy.manual_computation":
            inner = [arg.sharding for arg in made.regions[0].args]
            outer = [closed(manual.outside(s or d, d, node.manual)) for s, d in zip(inner, node.declared)]
            names = tuple(dict.fromkeys(axis.name for axis in node.manual))
            made.attrs = made.attrs.replace(in_shardings=tuple(outer), manual_axes=names)
