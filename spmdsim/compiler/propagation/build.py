"""Makes the network of a function. Most values get one slot and most ops one node, with two exceptions.

A constant has a slot for each use, and so has all that is computed from constants alone. One mask used by two layers
says nothing about the layers, and must not carry a sharding from one to the other. But a table that is broadcast over
the batch rarely gets a sharding at all, and then its copies would all be alike. So a build may bet on that, and let the
broadcasts share one table. `Network.shared` lists the slots that must stay unsharded for the bet to hold. If it
holds, the annotated module shows the table once, where Shardy's has each copy. A transpose is not among the ops that
keep a value constant, so a transposed mask does carry a sharding between its users.

A value that passes through a loop, a branch or a `shard_map` gets an *edge*: a node that links what goes in to what
comes out. A loop's carry has the edge `initial, yielded -> result`, and the body's argument always equals the result.

Shardy: `constant_or_scalar_splitter.cc` and `add_data_flow_edges.cc`. XLA: `open_while_free_vars_sharding.cc`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from spmdsim._util import limits
from spmdsim.compiler.propagation import manual
from spmdsim.compiler.propagation.factors import identity
from spmdsim.compiler.propagation.meshes import Meshes
from spmdsim.compiler.propagation.network import CONSTRAINT, Body, Edge, Network, Node, Place, RegionNode, fully_open
from spmdsim.compiler.propagation.rounds import EDGE
from spmdsim.compiler.propagation.rules import is_elementwise, is_guess, link_of
from spmdsim.compiler.propagation.step import Link, link
from spmdsim.compiler.versions import Behaviours
from spmdsim.errors import LimitError
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.ops import ELEMENTWISE, has_plain_regions
from spmdsim.sharding.sharding import Sharding

_KEEPS_CONSTANT = ELEMENTWISE | {"constant", "iota", "broadcast_in_dim", "reshape", "slice", "bitcast_convert"}
_Recipe = list[tuple[Op, list[int], Body, Link | None]]
"""The nodes of one copy of a constant. An operand is a slot, or if negative counts back from the end of the copy."""


def build(body: Block, args: Sequence[Sharding | None], meshes: Meshes, behaviours: Behaviours, share: bool) -> Network:
    """The network of an arranged function whose arguments start with the given shardings."""
    builder = _Builder(meshes, behaviours, dict(zip(body.args, args)), share)
    net = builder.net
    builder.fill(net.main, body, [builder.define(arg) for arg in body.args])
    returning = Op("func.return", (), ())
    for i, value in enumerate(body.returns):
        slot = net.slot(value.type)
        tie = link(identity(value.shape), EDGE) if value.shape else None
        net.results.append(builder.edge(returning, None, [(net.main.returns, i)], slot, tie, Body()))
    for edge in builder.edges:  # MLIR hands a value's uses over to its edge last first, so that is their order now.
        net.users[edge.slots[-1]].reverse()
    for value, group in builder.groups:
        net.groups += [(slot, group) for slot in builder.members(value)]
    return net


class _Builder:
    def __init__(
        self, meshes: Meshes, behaviours: Behaviours, given: dict[Value, Sharding | None], share: bool
    ) -> None:
        self.meshes, self.behaviours, self.given, self.share = meshes, behaviours, given, share
        self.net = Network()
        self.edges: list[Edge] = []
        self.noted: dict[int, list[int]] = {}  # By the id of a row of slots: where each is among its slot's users.
        self.feed_scalars: dict[Value, int] = {}  # Constants that are not copied, since a scalar is all they make.
        self.tables: dict[Value, int] = {}  # Those that are not copied, on the bet that they stay unsharded.
        self.slots: dict[Value, int] = {}
        self.constant: set[Value] = set()
        self.split: dict[Value, tuple[Body, Link | None]] = {}  # The values with a slot for each use instead.
        self.recipes: dict[Value, _Recipe] = {}
        self.links: dict[Any, Link | None] = {}
        self.groups: list[tuple[Value, int]] = []

    def define(self, value: Value) -> int:
        seed = self.given.get(value, value.sharding)
        slot = self.slots[value] = self.net.slot(value.type, seed and self.meshes.normal(seed))
        return slot

    def fill(self, body: Body, block: Block, args: list[int]) -> None:
        body.args = args
        slots, constant, split = self.slots, self.constant, self.split
        for op in block.ops:
            name = op.name
            if name in _KEEPS_CONSTANT:
                if constant.issuperset(op.operands) and (name != "bitcast_convert" or is_elementwise(op)):
                    self.constant_op(op, body)
                    continue
                if name == "broadcast_in_dim" and not op.operands[0].type.rank:
                    split[op.results[0]] = body, None
                    continue
            elif name in _SPECIAL or (op.regions and not has_plain_regions(op)):
                _SPECIAL.get(name, _Builder.with_reducer)(self, op, body)
                continue
            operands = []
            for value in op.operands:
                operands.append(slots[value] if value in slots else self.copy(value))
            if len(op.results) == 1:
                slots[op.results[0]] = self.node(op, operands, self.link(op), body)
            else:
                self.node_with_results(op, operands, body)
        body.returns += map(self.use, block.returns)
        self.note_uses(body.returns, Node(Op("return", (), ()), [], 0, None, body))

    def constant_op(self, op: Op, body: Body) -> None:
        """A scalar has no sharding to keep apart, so it is not copied, and neither is what it is computed from."""
        self.constant.add(op.result)
        if op.result.shape:
            self.split[op.result] = body, self.link(op)
            return
        self.slots[op.result] = self.node(op, self.once(op.operands, self.feed_scalars), None, body)

    def once(self, values: Sequence[Value], made: dict[Value, int]) -> list[int]:
        """Slots for constants, with nodes only for the parts of them that have not been `made` before."""
        slots, split = self.slots, self.split
        for part in self.parts(values, made):
            operands = [made[v] if v in split else slots[v] for v in part.operands]
            home, tie = split[value := part.results[0]]
            made[value] = self.node(part, operands, tie, home)
        return [made[v] if v in split else slots[v] for v in values]

    def note_uses(self, row: list[int], user: Node) -> None:
        """Keeps the uses in program order. An edge may take a use over later."""
        self.noted[id(row)] = []
        for slot in row:
            self.noted[id(row)].append(len(self.net.users[slot]))
            self.net.users[slot].append(user)

    def node(self, op: Op, operands: list[int], tie: Link | None, body: Body) -> int:
        """Adds the node of an op with one result, and gives that result's slot."""
        net, result = self.net, op.results[0]
        node, users = Node(op, operands, len(operands), tie, body), net.users
        for slot in operands:
            users[slot].append(node)
        slot = len(users)
        operands.append(slot)
        users.append([])
        net.types.append(result.type)
        net.makers.append(node)
        net.seeds.append(result.sharding and self.meshes.normal(result.sharding))
        body.nodes.append(node)
        return slot

    def node_with_results(self, op: Op, operands: list[int], body: Body) -> None:
        node = Node(op, operands, len(operands), self.new_link(op), body)
        self.note_uses(operands, node)
        for slot in self.close(node):
            self.net.makers[slot] = node

    def link(self, op: Op) -> Link | None:
        """The link of an op with one result, which is worked out once for all ops like it."""
        operands = op.operands
        key: tuple[Any, ...] = (op.name, op.attrs, op.results[0].type)
        if op.name not in ELEMENTWISE:
            key = (key, operands[0].type) if len(operands) == 1 else (key, *[v.type for v in operands])
        try:
            return self.links[key]
        except KeyError:
            return self.links.setdefault(key, self.new_link(op))

    def new_link(self, op: Op) -> Link | None:
        if is_guess(op) and any(v.shape for v in op.operands):
            self.net.guessed.append(op)
        return link_of(op, self.behaviours)

    def use(self, value: Value) -> int:
        return self.slots[value] if value in self.slots else self.copy(value)

    def copy(self, value: Value) -> int:
        """New nodes for a constant and for all that it is computed from, scalars aside."""
        op = value.op
        if op and op.name == "broadcast_in_dim" and ((spread := op.operands[0]) not in self.split or self.share):
            home, tie = self.split[value]
            return self.node(op, [self.table(spread) if spread in self.split else self.slots[spread]], tie, home)
        if value not in self.recipes:
            parts = self.parts([value], ())
            earlier = {part.results[0]: i - len(parts) for i, part in enumerate(parts)}
            self.recipes[value] = [
                (part, [earlier.get(v) or self.slots[v] for v in part.operands], *self.split[part.results[0]])
                for part in parts
            ]
        recipe = self.recipes[value]
        end = len(self.net.types) + len(recipe)
        if end > limits.OPS:
            raise LimitError(
                f"Shardy copies a constant for each use, with all that it is computed from. At "
                f"{recipe[-1][0].loc.source} that makes over {limits.OPS:,} ops. "
                "Pass the constant in as an argument, or roll the steps into a scan."
            )
        for part, sources, body, tie in recipe:
            operands = []
            for source in sources:
                operands.append(source + end if source < 0 else source)
            self.node(part, operands, tie, body)
        return end - 1

    def table(self, value: Value) -> int:
        """The one slot of a constant that is broadcast. Where it reuses earlier nodes, those are noted as shared."""
        tables, first = self.tables, len(self.net.types)
        (slot,) = self.once([value], tables)
        used = [slot, *(s for node in self.net.makers[first:] if node for s in node.slots[:-1])]
        self.net.shared += [s for s in used if s < first and self.net.types[s].rank]
        return slot

    def parts(self, values: Sequence[Value], known: Container[Value]) -> list[Op]:
        """The ops that make these constants, each after those that it needs, and without those that are `known`."""
        found: list[Op] = []
        seen: set[Value] = set()
        pending: list[Any] = [*reversed(values)]
        while pending:
            top = pending.pop()
            if type(top) is Op:
                found.append(top)
            elif top in self.split and top not in seen and top not in known:
                seen.add(top)
                pending.append(top.op)
                pending += top.op.operands[::-1]
        return found

    def constraint(self, op: Op, body: Body) -> None:
        self.slots[op.result] = self.node(op, [self.use(op.operands[0])], self.link(op), body)
        self.net.constraints.append(body.nodes[-1])

    def group(self, op: Op, body: Body) -> None:
        value = op.operands[0]
        self.groups.append((value, op.attrs.group_id))
        if value in self.slots:
            self.net.users[self.slots[value]].append(Node(op, [self.slots[value]], 1, None, body))

    def members(self, value: Value) -> list[int]:
        """The slot of a value in a group, or of each copy if it is a constant."""
        if value in self.slots:
            return [self.slots[value]]
        return [slot for slot, maker in enumerate(self.net.makers) if maker and maker.op is value.op]

    def edge(
        self, op: Op, owner: RegionNode | None, places: list[Place], slot: int, tie: Link | None, body: Body
    ) -> Edge:
        edge = Edge(op, [*(row[i] for row, i in places), slot], len(places), tie, body)
        edge.owner, edge.places = owner, places
        for row, i in places:
            self.net.users[row[i]][self.noted[id(row)][i]] = edge
        self.net.makers[slot] = edge
        self.edges.append(edge)
        body.nodes.append(edge)
        return edge

    def plain_edge(self, node: RegionNode, places: list[Place], slot: int, body: Body) -> None:
        shape = self.net.types[slot].shape
        self.edge(node.op, node, places, slot, link(identity(shape, len(places)), EDGE) if shape else None, body)

    def open_region_node(self, op: Op, body: Body) -> RegionNode:
        node = RegionNode(op, [self.use(v) for v in op.operands], len(op.operands), None, body)
        node.bodies = [Body() for _ in op.regions]
        self.note_uses(node.slots, node)
        return node

    def close(self, node: Node) -> list[int]:
        """Places the node, after any constants that its regions asked for, and gives the slots of its results."""
        node.body.nodes.append(node)
        node.slots += map(self.define, node.op.results)
        return node.slots[node.count :]

    def with_reducer(self, op: Op, body: Body) -> None:
        """An op with a factor rule of its own, and a reducer that is more than a line of arithmetic."""
        node = self.open_region_node(op, body)
        node.link = self.new_link(op)
        for inner, region in zip(node.bodies, op.regions):
            self.fill(inner, region, [self.define(arg) for arg in region.args])
        for slot in self.close(node):
            self.net.makers[slot] = node

    def while_(self, op: Op, body: Body) -> None:
        """A captured value with a sharding gets an open constraint, so that the loop may shard it further."""
        net, opened = self.net, {}
        for value in dict.fromkeys(v for region in op.regions for v in region.captures()):
            given = self.given.get(value, value.sharding)
            if given and given.dims and given is not fully_open(given, value.type.rank) and value not in self.split:
                anything = fully_open(self.meshes.normal(given), value.type.rank)
                body.nodes.append(net.constrain(self.slots[value], anything, op, body))
                opened[value] = body.nodes[-1].slots[1]
        node, outer = self.open_region_node(op, body), {value: self.slots[value] for value in opened}
        self.slots.update(opened)
        for inner, region in zip(node.bodies, op.regions):
            self.given.update((arg, result.sharding) for arg, result in zip(region.args, op.results))
            self.fill(inner, region, [self.define(arg) for arg in region.args])
        self.slots.update(outer)
        cond, loop = node.bodies
        for i, slot in enumerate(self.close(node)):
            self.plain_edge(node, [(node.slots, i), (loop.returns, i)], slot, body)
            net.tied.update(dict.fromkeys(tied := (cond.args[i], loop.args[i], slot), tied))

    def branches(self, op: Op, body: Body) -> None:
        node = self.open_region_node(op, body)
        for inner, region in zip(node.bodies, op.regions):
            self.fill(inner, region, [])
        for i, slot in enumerate(self.close(node)):
            if op.name in self.behaviours.ops_without_rule:
                self.net.makers[slot] = node
            else:
                self.plain_edge(node, [(inner.returns, i) for inner in node.bodies], slot, body)

    def optimization_barrier(self, op: Op, body: Body) -> None:
        node = self.open_region_node(op, body)
        for i, slot in enumerate(self.close(node)):
            self.plain_edge(node, [(node.slots, i)], slot, body)

    def named_computation(self, op: Op, body: Body) -> None:
        node = self.open_region_node(op, body)
        (inner,), (region,) = node.bodies, op.regions
        if self.behaviours.late_calls_are_opaque:
            self.net.guessed.append(op)
        args = [self.define(arg) for arg in region.args]
        for i, slot in enumerate(args):
            self.plain_edge(node, [(node.slots, i)], slot, inner)
        self.net.polled += (edge for edge in inner.nodes if isinstance(edge, Edge))
        self.fill(inner, region, args)
        for i, slot in enumerate(self.close(node)):
            self.plain_edge(node, [(inner.returns, i)], slot, body)

    def manual_computation(self, op: Op, body: Body) -> None:
        net, node = self.net, self.open_region_node(op, body)
        (inner,), (region,) = node.bodies, op.regions
        written = [s for s in (*op.attrs.in_shardings, *(v.sharding for v in op.results)) if s and s.mesh.shape]
        axes = node.manual = self.meshes.manual_axes(op.attrs.manual_axes, written[0].mesh) if written else ()
        node.declared = [manual.sealed(self.meshes.normal(s), axes) for s in op.attrs.in_shardings]
        for i, (arg, declared) in enumerate(zip(region.args, node.declared)):
            self.slots[arg] = slot = net.slot(arg.type, manual.inside(declared, axes))
            self.given[arg] = net.seeds[slot]
            tie = manual.boundary(arg.shape, declared, axes, True) if arg.shape else None
            net.polled.append(self.edge(op, node, [(node.slots, i)], slot, tie, inner))
        self.fill(inner, region, [self.slots[arg] for arg in region.args])
        for i, slot in enumerate(self.close(node)):
            seed, shape = net.seeds[slot], net.types[slot].shape
            seed = net.seeds[slot] = seed and manual.sealed(seed, axes)
            tie = manual.boundary(shape, seed, axes, False) if shape and seed else None
            self.edge(op, node, [(inner.returns, i)], slot, tie, body)
        net.constraints.append(node)


_SPECIAL: dict[str, Callable[[_Builder, Op, Body], None]] = {
    "case": _Builder.branches,
    "if": _Builder.branches,
    "optimization_barrier": _Builder.optimization_barrier,
    "sdy.manual_computation": _Builder.manual_computation,
    "sdy.named_computation": _Builder.named_computation,
    "sdy.reshard": _Builder.constraint,
    CONSTRAINT: _Builder.constraint,
    "sdy.sharding_group": _Builder.group,
    "while": _Builder.while_,
}
