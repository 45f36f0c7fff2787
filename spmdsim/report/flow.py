"""The annotated program as a graph that is small enough to draw, with its collectives on the edges.

There is a node for each argument, op and result, leaving out constants. A program with too many is folded, by the
first of `FOLDS` that makes it fit: a node for each source line, then for each scope with repeated layers together,
then for each file.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import networkx as nx

from spmdsim.analysis.names import argument_names, fold_numbers, helpers, result_names
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.ops import WITH_BODY
from spmdsim.records.collective import Collective
from spmdsim.records.reason import op_name
from spmdsim.records.source import Frame, Source
from spmdsim.records.units import counted
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.sharding import Dim, Sharding

REPLICATED = "replicated"
_SUMS = ("dot_general", "convolution", "reduce")
_VIEWS = ("convert", "transpose", "reshape", "slice", "dynamic_slice", "all_gather", op_name("sdy.reshard"))


class _Where(NamedTuple):
    """What ops are folded by. `scope` is that of any layer, and `phase` is empty for the forward pass."""

    line: str = ""
    function: str = ""
    callers: tuple[Frame, ...] = ()
    scope: str = ""
    phase: str = ""


@dataclass(eq=False, repr=False, slots=True)  # networkx prints nodes in its exceptions, and a repr would walk the graph
class Node:
    """An argument, an op or a result, or several folded into one.

    A node with `collectives` stands for them alone, and its `owner` is the node that they were made for.
    """

    role: str
    title: str = ""
    value: Value | None = None
    where: _Where = _Where()  # noqa: RUF009 (it is immutable)
    inputs: Sequence[Node] = ()
    collectives: Sequence[Collective] = ()
    owner: Node | None = None
    caption: str = ""
    is_epilogue: bool = False
    manual: tuple[str, ...] = ()


@remembered
def manual_axes(prediction: Prediction) -> dict[Value, tuple[str, ...]]:
    """For each annotated value inside a `shard_map`, the axes along which it is one device's own."""
    found: dict[Value, tuple[str, ...]] = {}
    for op in prediction.annotated.module.walk():
        if op.name == "sdy.manual_computation":
            inner = list(op.regions[0].walk())
            blocks = [*op.regions, *(region for each in inner for region in each.regions)]
            for value in chain(*(block.args for block in blocks), *(each.results for each in inner)):
                found[value] = (*found.get(value, ()), *op.attrs.manual_axes)
    return found


def spec_label(value: Value | None, manual: tuple[str, ...] = ()) -> str:
    """A sharding without its sizes, as a PartitionSpec is written: `P(None, x)`."""
    sharding = value and value.sharding
    dims = [format_axes(dim.axes) if dim.axes else "None" for dim in sharding.dims] if sharding else []
    while dims and dims[-1] == "None":
        dims.pop()
    dims += [f"unreduced={format_axes(sharding.unreduced)}"] if sharding and sharding.unreduced else []
    parts = ([f"P({', '.join(dims)})"] if dims else []) + (["in a shard_map"] if manual else [])
    return " ".join(parts) or REPLICATED


def type_label(value: Value, manual: tuple[str, ...] = ()) -> str:
    """`f32[8@y] manual x` is what one device along `x` holds inside a `shard_map`."""
    return f"{value!r} manual {format_axes(manual) if len(manual) < 4 else 'axes'}" if manual else repr(value)


def annotated_op(op: Op | None, known: Container[Op]) -> Op | None:
    """The op among `known` that a per-device op was made for, through any rewrites in between."""
    while op is not None and op not in known:
        op = op.origin
    return op


def flow_graph(prediction: Prediction, collectives: Sequence[Collective], most: int) -> tuple[nx.DiGraph, str]:
    """The graph, in program order, and what was done to bring it within `most` nodes."""
    nodes = _Builder(prediction, collectives).nodes
    steps = [node for node in nodes if not node.collectives]
    if len(steps) <= most:
        graph = nx.DiGraph()
        graph.add_nodes_from(nodes)
        graph.add_edges_from((earlier, node) for node in nodes for earlier in node.inputs)
        return graph, ""
    _mark_epilogues(nodes)
    for fold in FOLDS:
        if keys := _within(most, steps, fold):
            return _folded(nodes, keys), fold.name
    run = ceil_div(len(steps), max(most - 2, 1))
    keys = {
        node: (f"part {i // run + 1}" if node.role == "op" else f"{node.role}s", "") for i, node in enumerate(steps)
    }
    return _folded(nodes, keys), f"one box for every {run} ops"


class _Builder:
    """Lists the `nodes`, each after its inputs."""

    def __init__(self, prediction: Prediction, collectives: Sequence[Collective]) -> None:
        main = prediction.annotated.module.main
        known, outermost = set(main.body.walk()), set(prediction.partitioned.module.main.body.ops)
        self.seen = cache(partial(_seen, skip=helpers(prediction)))
        self.in_any_layer = cache(fold_numbers)
        self.manual = manual_axes(prediction)
        self.nodes: list[Node] = []
        self.node_of: dict[Value, Node] = {}
        self.made_for: dict[Op | None, list[Collective]] = {}
        for c in collectives:
            op, why = annotated_op(c._op, known), c.why
            if why and why.op == "return" and why.operand is not None and c._op in outermost:
                op = None if any(value.op is op for value in main.body.returns[why.operand :][:1]) else op
            self.made_for.setdefault(op, []).append(c)
        for name, argument in zip(argument_names(prediction), main.body.args):
            self.node_of[argument] = Node("argument", name, argument)
            self.nodes.append(self.node_of[argument])
        self.block(main.body)
        self.results(prediction)
        read = {earlier for node in self.nodes for earlier in node.inputs}
        self.nodes = [node for node in self.nodes if node.role != "argument" or node in read]

    def block(self, block: Block) -> None:
        for op in block.ops:
            operands = list(op.operands)
            if op.name in WITH_BODY:
                for region in op.regions[op.name == "while" :]:
                    self.node_of |= {a: self.node_of[v] for a, v in zip(region.args, op.operands) if v in self.node_of}
                    self.block(region)
                    operands = [*region.returns] if region.args else [*operands, *region.returns]
            if op in self.made_for or any(value in self.node_of for value in operands):
                largest = max(op.results, key=lambda value: value.type.size, default=None)
                node = Node("op", op_name(op.name), largest, self.where(op.loc.source))
                node.manual = self.manual.get(largest, ()) if largest else ()
                last = self.connect(node, operands, self.made_for.pop(op, []))
                self.node_of |= dict.fromkeys(op.results, last)

    def where(self, source: Source) -> _Where:
        phase = source.phase
        return _Where(*self.seen(source.stack), self.in_any_layer(source.scope), "" if phase == "forward" else phase)

    def connect(self, node: Node, operands: Sequence[Value], collectives: list[Collective]) -> Node:
        """Collectives that reshard an operand go on its edge, and the others after the op. Returns the last node."""
        on_edge: dict[Node | None, list[Collective]] = {}
        for c in collectives:
            index = c.why.operand if c.why and c.why.op != "return" else None
            source = self.node_of.get(operands[index]) if index is not None and index < len(operands) else None
            on_edge.setdefault(source, []).append(c)
        sources = dict.fromkeys(self.node_of[value] for value in operands if value in self.node_of)
        node.inputs = [self.after(source, on_edge.get(source, []), node) for source in sources]
        self.nodes.append(node)
        if node.title in _SUMS and node.value:
            node.value = _before_summing(node.value, on_edge.get(None, []))
        return self.after(node, on_edge.get(None, []), node)

    def after(self, node: Node, collectives: list[Collective], owner: Node) -> Node:
        if not collectives:
            return node
        self.nodes.append(Node("collective", inputs=[node], collectives=collectives, owner=owner))
        return self.nodes[-1]

    def results(self, prediction: Prediction) -> None:
        """What is left over reshards the results, and knows which."""
        main = prediction.annotated.module.main
        left: dict[int, list[Collective]] = {}
        for c in (c for collectives in self.made_for.values() for c in collectives):
            left.setdefault(min((c.why and c.why.operand) or 0, len(main.body.returns) - 1), []).append(c)
        for i, (name, value) in enumerate(zip(result_names(prediction), main.body.returns)):
            wanted = main.result_shardings[i] if main.result_shardings else value.sharding
            node = Node("result", name, Value(value.type, None, wanted))
            if (source := self.node_of.get(value)) is None:
                self.nodes.append(source := Node("op", "constant", value))
            node.inputs = [self.after(source, left.get(i, []), node)]
            self.nodes.append(node)


def _before_summing(value: Value, collectives: Sequence[Collective]) -> Value:
    """What a product is until the collectives after it have added up its parts: unreduced."""
    sums = [c for c in collectives if c.kind in ("all_reduce", "reduce_scatter")]
    if not sums or not (mesh := value.sharding.mesh if value.sharding else sums[0]._mesh):
        return value
    names = {name for c in sums for name in c.axes}
    whole = value.sharding or Sharding.of(mesh, *[None] * value.type.rank)
    dims = tuple(Dim(tuple(axis for axis in dim.axes if axis.name not in names)) for dim in whole.dims)
    unreduced = (*whole.unreduced, *(axis for name, axis in mesh.axes.items() if name in names))
    return Value(value.type, None, Sharding(mesh, dims, (), unreduced))


def _seen(stack: tuple[Frame, ...], skip: frozenset[str]) -> tuple[str, str, tuple[Frame, ...]]:
    """The line, its function and its callers, from outside the helpers. A lambda goes by its line."""
    source = Source(stack).skipping(skip)
    if source.frame is None:
        return "", "", ()
    function = source.frame.function.rpartition(".")[2]
    return str(source), str(source) if function.startswith("<") else function, source.own_frames


class _Fold(NamedTuple):
    """Nodes with the same key become one. A key is a title, a caption and anything else that keeps nodes apart."""

    name: str
    key: Callable[[Node], tuple[Hashable, ...]]


def _within(most: int, steps: list[Node], fold: _Fold) -> dict[Node, tuple[Hashable, ...]] | None:
    """Each node's key, unless there are too many different ones."""
    keys, distinct = {}, set()
    for node in steps:
        keys[node] = key = fold.key(node)
        distinct.add(key)
        if len(distinct) > most:
            return None
    return keys


def _root(node: Node) -> tuple[Hashable, ...]:
    """`params['mlp']['up']` goes with the rest of `params`."""
    return fold_numbers(re.split(r"[\[.]", node.title)[0]), "", node.role


def _by_line(node: Node) -> tuple[Hashable, ...]:
    if node.role != "op":
        return fold_numbers(node.title), "", node.role
    return node.where.line or node.title, f"{node.where.scope} {node.where.phase}".strip()


def _by_scope(node: Node, depth: int | None = None) -> tuple[Hashable, ...]:
    if node.role != "op":
        return _root(node)
    scope = "/".join(node.where.scope.split("/")[:depth])
    return scope or node.where.function or "other ops", node.where.phase, node.is_epilogue


def _by_file(node: Node) -> tuple[Hashable, ...]:
    if node.role != "op":
        return f"{node.role}s", ""
    return node.where.line.rpartition(":")[0] or "other ops", "backward" if node.where.phase else ""


def _mark_epilogues(nodes: list[Node]) -> None:
    """What a function does after the scopes that it calls is kept apart from what it does before them."""
    edges = [(earlier, node) for node in nodes for earlier in node.inputs]
    openings = {_by_scope(node) for node in _after_a_scope((b, a) for a, b in reversed(edges))}
    for node in _after_a_scope(edges):
        node.is_epilogue = _by_scope(node) in openings


def _after_a_scope(edges: Iterable[tuple[Node, Node]]) -> list[Node]:
    """The ops outside any named scope to which one leads, within the same pass.

    The edges into a node come before those out of it.
    """
    passes: dict[Node, set[str]] = defaultdict(set)
    for earlier, node in edges:
        passes[node] |= passes[earlier]
        if earlier.where.scope:
            passes[node].add(earlier.where.phase)
    return [
        node for node, seen in passes.items() if node.role == "op" and not node.where.scope and node.where.phase in seen
    ]


def _by_call(node: Node) -> tuple[Hashable, ...]:
    """A helper gets a box for each place that calls it, which keeps the order of things."""
    return (*_by_line(node), node.where.callers)


FOLDS = (
    _Fold("one box for each source line", _by_call),
    _Fold("one box for each source line", lambda node: _by_call(node) if node.role == "op" else _root(node)),
    _Fold("one box for each source line", lambda node: _by_line(node) if node.role == "op" else _root(node)),
    _Fold("one box for each scope; * stands for every layer", _by_scope),
    _Fold("one box for each outer scope; * stands for every layer", lambda node: _by_scope(node, 1)),
    _Fold("one box for each file", _by_file),
)


def _folded(nodes: list[Node], keys: dict[Node, tuple[Hashable, ...]]) -> nx.DiGraph:
    """Edges that lead back, as from one layer's end to the next one's start, and short cuts are left out."""
    members: dict[tuple[Hashable, ...], list[Node]] = {}
    for node in sorted(keys, key=lambda node: node.role == "result"):
        members.setdefault(keys[node], []).append(node)
    box_of = {node: box for key, alike in members.items() for box in [_merged(key, alike)] for node in alike}
    box_of |= {pill: box_of[pill.owner] for pill in nodes if pill.owner}
    folded = nx.DiGraph()
    folded.add_nodes_from(box_of.values())
    rank = {box: i for i, box in enumerate(folded)}
    links = Counter((box_of[a], box_of[b]) for b in nodes for a in b.inputs if box_of[a] is not box_of[b])
    for a, b in sorted(links, key=lambda link: (rank[link[0]] > rank[link[1]], -links[link])):
        if not nx.has_path(folded, b, a):
            folded.add_edge(a, b)
    folded.remove_edges_from(set(folded.edges) - set(nx.transitive_reduction(folded).edges))
    _add_pills(folded, nodes, box_of)
    return folded


def _add_pills(folded: nx.DiGraph, nodes: list[Node], box_of: dict[Node, Node]) -> None:
    """Collectives go on the edge that their array takes: from the argument that it is, or to the box that next uses it.

    So FSDP's gathers lie between the weights and a layer, and its reduce-scatters between a layer and the update.
    """
    rank = {box: i for i, box in enumerate(folded)}
    exits: dict[Node, set[Node]] = defaultdict(set)
    for node in reversed(nodes):
        for earlier in node.inputs:
            exits[earlier] |= exits[node] if box_of[node] is box_of[earlier] else {box_of[node]}
    alike: dict[tuple[Hashable, ...], tuple[Node, set[Node], list[Collective]]] = {}
    for pill in (node for node in nodes if node.collectives):
        source, own = _argument_behind(pill) or pill.inputs[0], box_of[pill]
        start = box_of[source]
        key = start, own, *((c.kind, c.axes) for c in pill.collectives)
        _, ends, collectives = alike.setdefault(key, (start, set(), []))
        ends |= exits[pill] if start is own else {own}
        collectives += pill.collectives
    on_edge: dict[tuple[Node, Node | None], Node] = {}
    for start, ends, collectives in alike.values():
        end = min((box for box in ends if not nx.has_path(folded, box, start)), key=rank.__getitem__, default=None)
        pill = on_edge.setdefault((start, end), Node("collective"))
        pill.collectives = [*pill.collectives, *collectives]
        folded.remove_edges_from([(start, end)])
        nx.add_path(folded, [start, pill, end] if end else [start, pill])


def _argument_behind(pill: Node) -> Node | None:
    """The argument that a collective moves, though it may have been cast, reshaped or sliced on its way."""
    node = pill
    while node.inputs and (node.collectives or node.title in _VIEWS):
        node = node.inputs[0]
    return node if node.role == "argument" else None


def _merged(key: tuple[Hashable, ...], nodes: list[Node]) -> Node:
    """A box shows the type that most of its bytes have."""
    if len(nodes) == 1 and nodes[0].role != "op":
        return nodes[0]
    weights: Counter[Hashable] = Counter()
    examples = {}
    for node in nodes:
        if value := node.value:
            weights[value.type, value.sharding, node.manual] += value.type.bytes
            examples[value.type, value.sharding, node.manual] = node
    commonest = examples[max(examples, key=weights.__getitem__)] if examples else nodes[0]
    what = counted(len(nodes), "op" if nodes[0].role == "op" else "array") if len(nodes) > 1 else nodes[0].title
    caption = ", ".join(filter(None, (str(key[1]), what)))
    return Node(nodes[0].role, str(key[0]), commonest.value, caption=caption, manual=commonest.manual)
