"""Finds the layers of an unrolled model from its dataflow alone, and makes the same model with fewer of them.

    h1 = tanh(x @ w1);  h2 = tanh(h1 @ w2);  h3 = tanh(h2 @ w3)

A *family* is the same op, or the same argument, in each layer: here the three `tanh`, the three matmuls and the three
weights. The search starts from a kind of op that occurs once in each layer, and follows the operands and the users of
all its members in step. So it reaches each layer's part of the backward pass and of the optimizer too. A layer that
differs from most others, as the first and the last usually do, is *irregular* and is never left out.

To leave out the second layer, each op that read one of its values reads what its own counterpart there read:

    h1 = tanh(x @ w1);  h3 = tanh(h1 @ w3)
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from spmdsim.ir.copier import Copier
from spmdsim.ir.dataflow import remove_dead_code, users
from spmdsim.ir.nodes import Block, Module, Op, Value
from spmdsim.ir.ops import WITH_BODY, has_plain_regions, inputs

Node = Op | Value
"""An op of the entry function's own block, or one of its arguments."""
Family = dict[int, Node]
"""By layer."""

_FEWEST_LAYERS = 8
_MOST_SEEDS = 4
_MOST_DEAD = 0.05  # Of the ops that are to be kept. If more are dead, the layers were not what they seemed.


class Shortened(NamedTuple):
    """A module with fewer layers, and the positions that its `arguments` and `results` have in the whole one."""

    module: Module
    arguments: list[int]
    results: list[int]


def node_of(value: Value) -> Node:
    return value.op or value


class Layers:
    """`member[node]` is a node's family and layer. `regular` are the layers that are alike in every family."""

    def __init__(self, module: Module, index: _Index, seed: Sequence[Op]) -> None:
        self.module, self._index = module, index
        self.count, self.regular = len(seed), list(range(len(seed)))
        self.families: list[Family] = []
        self.member: dict[Node, tuple[int, int]] = {}
        sure: deque[Family] = deque([dict(enumerate(seed))])
        guessed: deque[Family] = deque()
        while sure or guessed:
            if family := self._enter((sure or guessed).popleft()):
                sure += self._operands(family)
                for reading, is_sure in self._users(family):
                    (sure if is_sure else guessed).append(reading)

    @property
    def size(self) -> int:
        """How many ops and arguments the regular layers have."""
        return len(self.families) * len(self.regular)

    @property
    def stretches(self) -> list[list[int]]:
        """The regular layers, in runs with no irregular one in between."""
        runs = itertools.groupby(enumerate(self.regular), lambda pair: pair[1] - pair[0])
        return [[layer for _, layer in run] for _, run in runs]

    # Finding them

    def _enter(self, nodes: Family) -> Family | None:
        """Makes a family of the nodes if most are new and alike. The layers of the others are irregular from now on."""
        kinds = self._index.kinds
        new = {i: node for i in self.regular if (node := nodes.get(i)) in kinds and node not in self.member}
        if 2 * len(set(new.values())) <= self.count or len(set(new.values())) < len(new):
            return None
        ((usual, count),) = Counter(map(kinds.__getitem__, new.values())).most_common(1)
        if 2 * count <= self.count:
            return None
        family = {i: node for i, node in new.items() if node and kinds[node] == usual}
        self.regular = list(family)
        self.member.update((node, (len(self.families), i)) for i, node in family.items())
        self.families.append(family)
        return family

    def _operands(self, family: Family) -> Iterator[Family]:
        for column in zip(*(self._index.inputs.get(node, ()) for node in family.values())):
            yield dict(zip(family, map(node_of, column)))

    def _users(self, family: Family) -> Iterator[tuple[Family, bool]]:
        """Where a value has several users of one kind, pairing them by their order is a guess."""
        found: dict[tuple[Hashable, int], Family] = defaultdict(dict)
        for i, node in family.items():
            for key, user in self._index.users(node).items():
                found[key][i] = user
        return ((reading, (kind, 1) not in found) for (kind, _), reading in found.items())

    # Leaving some out

    def shortened(self, dropped: Collection[int]) -> Shortened | None:
        """Without these regular layers. Each stretch must keep one. None if what is left does not hang together."""
        main, gone = self.module.main, {f[i] for f in self.families for i in dropped}
        arguments = [i for i, arg in enumerate(main.body.args) if arg not in gone]
        results = [i for i, value in enumerate(main.body.returns) if node_of(value) not in gone]
        kept = [op for op in main.body.ops if op not in gone]
        reads = {op: self._index.inputs[op] for op in kept}
        rewired = {op for op in kept for value in reads[op] if node_of(value) in gone}
        reads |= {op: [self._instead(op, i, gone) for i in range(len(reads[op]))] for op in rewired}
        if (ordered := _in_order(reads)) is None:
            return None
        copier = Copier()
        body = Block([copier.argument(main.body.args[i]) for i in arguments])
        copier.copies.update(zip((main.body.args[i] for i in arguments), body.args))
        for op in ordered:
            if op in rewired:
                copier.copies.update((old, copier.copies[new]) for old, new in zip(self._index.inputs[op], reads[op]))
            copier.append(op, body.ops)
        body.returns = [copier.copies[main.body.returns[i]] for i in results]
        copied = body.ops
        remove_dead_code(body)
        if sum(map(_has_a_kind, set(copied).difference(body.ops))) > _MOST_DEAD * len(kept):
            return None
        rows = {"arg_names": arguments, "arg_attrs": arguments, "result_shardings": results, "result_attrs": results}
        fields = {name: [getattr(main, name)[i] for i in which] for name, which in rows.items() if getattr(main, name)}
        return Shortened(self.module.with_main(body=body, **fields), arguments, results)

    def _instead(self, op: Op, position: int, gone: Collection[Node]) -> Value:
        """What an op reads at a position, once some nodes are gone.

        An op with no counterparts, as in an irregular layer, reads the same value of the nearest layer that is left.
        """
        value = self._index.inputs[op][position]
        counterparts = self.families[self.member[op][0]] if op in self.member else {}
        for _ in range(self.count):
            if node_of(value) not in gone or (layer := self.member[node_of(value)][1]) not in counterparts:
                break
            value = self._index.inputs[counterparts[layer]][position]
        if node_of(value) not in gone:
            return value
        family, layer = self.member[node_of(value)]
        stretch = next(run for run in self.stretches if layer in run)
        nearest = min((i for i in stretch if self.families[family][i] not in gone), key=lambda i: abs(i - layer))
        return _values(self.families[family][nearest])[_values(node_of(value)).index(value)]


def find_layers(module: Module) -> Layers | None:
    """The repeated part of the entry function that has the most ops. Its calls must have been inlined."""
    index = _Index(module.main.body)
    by_kind: dict[int, list[Op]] = defaultdict(list)
    for op in module.main.body.ops:
        if op in index.kinds:
            by_kind[index.kinds[op]].append(op)
    seeds: dict[int, list[list[Op]]] = defaultdict(list)
    for ops in by_kind.values():
        if len(ops) >= _FEWEST_LAYERS:
            seeds[len(ops)].append(ops)
    best = None
    for count in sorted(seeds, key=lambda count: -len(seeds[count]))[:_MOST_SEEDS]:
        layers = Layers(module, index, seeds[count][0])
        best = layers if best is None or layers.size > best.size else best
        if 4 * best.size > 3 * len(index.kinds):
            break
    return best


class _Index:
    """`kinds` numbers the nodes so that those that look alike are equal."""

    def __init__(self, body: Block) -> None:
        numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        self.inputs: dict[Node, Sequence[Value]] = {
            op: inputs(op) if op.regions and not has_plain_regions(op) else op.operands for op in body.ops
        }
        self.kinds: dict[Node | None, int] = {arg: numbers[arg.type] for arg in body.args}
        self.kinds.update(
            (op, numbers[_looks(op), *(v.type for v in self.inputs[op])]) for op in body.ops if _has_a_kind(op)
        )
        self._users = users(body)

    def users(self, node: Node) -> dict[tuple[Hashable, int], Op]:
        """Each by its kind and the operand that it reads, and by how many such came before it."""
        found: dict[tuple[Hashable, int], Op] = {}
        for result, value in enumerate(_values(node)):
            for user in dict.fromkeys(self._users[value]):
                if user and user in self.kinds:
                    kind, n = (result, self.kinds[user], user.operands.index(value)), 0
                    while (kind, n) in found:
                        n += 1
                    found[kind, n] = user
        return found


def _has_a_kind(op: Op) -> bool:
    """Layers share constants. And sums of scalars, such as a gradient's norm, may visit the layers in any order."""
    return op.name in WITH_BODY or (op.name != "constant" and any(v.type.shape for v in (*op.results, *op.operands)))


def _looks(op: Op) -> Hashable:
    """All but its operands. The numbers in a constant may differ from layer to layer."""
    inside = [_looks(inner) for region in op.regions for inner in region.ops] if op.regions else ()
    return op.name, op.name == "constant" or op.attrs, *[(value.type, value.sharding) for value in op.results], *inside


def _values(node: Node) -> Sequence[Value]:
    return node.results if isinstance(node, Op) else (node,)


def _in_order(reads: dict[Op, Sequence[Value]]) -> list[Op] | None:
    """The ops in the order given, except that each comes after those that it `reads`. None if they go in a circle."""
    done: dict[Op | None, None] = {None: None}
    for first in reads:
        path = [first]
        while path:
            for value in reads[path[-1]]:
                if value.op and value.op not in done:
                    path.append(value.op)
                    break
            else:
                done[path.pop()] = None
            if len(path) > len(reads):
                return None
    return list(filter(None, done))
