"""The one way to rewrite a function: as a graph in which each value knows its users.

    graph = Graph(body)
    for op in graph.named("negate"):
        if inner := made_by(op.operands[0], "negate"):
            graph.replace(op.result, inner.operands[0])     # and whatever nothing needs any more goes
    graph.close()

As in HLO, ops have no order while the graph is open, and a region sees the values around it only as inputs. So each use
of an outer value goes through a `capture` op, which no pattern looks through by accident, and a `return` op uses what
a block yields. `close` removes both, and lists each op after its operands.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from spmdsim.ir.attrs import NO_ATTRS, Attrs
from spmdsim.ir.builder import Builder, Draft, attrs
from spmdsim.ir.dataflow import MAY_HAVE_EFFECT, has_effect
from spmdsim.ir.literal import Literal
from spmdsim.ir.nodes import Block, Op, Value, computed
from spmdsim.ir.ops import WITH_BODY
from spmdsim.ir.types import Type, tensor

in_program_order = attrgetter("position")
"""The key by which to sort ops."""

_WITHOUT_A_PLACE = frozenset({"broadcast_in_dim", "transpose"})  # Made again, they belong to the op that is rewritten.

WRITTEN, REWIRED, ONLY_USER = "is new", "has other operands", "has become the only user of an operand"
"""What can happen to an op, as a graph's journal has it."""


def made_by(value: Value, name: str) -> Op | None:
    """The op that makes the value, if it has this name."""
    op = value.op
    return op if op is not None and op.name == name else None


class Graph(Builder):
    """Edits a function's body in place. New ops are written as with any `Builder`, `at` an op that they stand for."""

    def __init__(self, body: Block, partitions: int = 1) -> None:
        super().__init__(Draft())
        self.body, self.partitions = body, partitions
        self.owner: dict[Block, Op] = {}  # The loop, branch or shard_map whose region a block is.
        self.end: dict[Block, Op] = {}
        self.replaced: dict[Value, Value] = {}
        self.journal: list[tuple[Op, str]] = []  # It only grows. A pass that runs again reads on from where it was.
        self.dead_ends: dict[Op, None] = {}  # Unused ops that still count as users of their operands.
        self.edits = 0
        self._named: defaultdict[str, dict[Op, None]] = defaultdict(dict)
        self._captures: dict[Block, dict[Op, None]] = {}
        self._roots: dict[Block, list[Op]] = {}
        self._fresh: list[Op] = []
        self._positions = itertools.count()
        self._like = self.open(body, None)
        self._block = body

    # Looking

    def named(self, *names: str) -> list[Op]:
        """The ops with these names, in program order. One may have gone by its turn: ask `op in graph`."""
        return sorted(itertools.chain(*map(self._named.__getitem__, names)), key=in_program_order)

    def count(self, name: str) -> int:
        return len(self._named[name])

    def blocks(self) -> list[Block]:
        return [block for block, end in self.end.items() if end in self]

    def __contains__(self, op: Op) -> bool:
        return op.block is not None

    def block_of(self, op: Op) -> Block:
        assert op.block is not None
        return op.block

    def users(self, value: Value) -> list[Op]:
        """Each op that uses the value, once."""
        uses = value.uses
        return uses[:] if len(uses) < 2 else list(dict.fromkeys(uses))

    def only_user(self, value: Value) -> Op | None:
        uses = value.uses
        return uses[0] if uses and uses.count(uses[0]) == len(uses) else None

    def private(self, value: Value, name: str) -> Op | None:
        """The op called `name` that makes the value, if only one op uses it."""
        op = value.op
        return op if op is not None and op.name == name and self.only_user(value) else None

    def returns(self, block: Block) -> Sequence[Value]:
        return self.end[block].operands

    def captures(self, block: Block) -> list[Op]:
        return list(self._captures[block])

    def roots(self, block: Block) -> list[Op]:
        """Its `return`, and the other ops that stay for their own sake."""
        return [root for root in self._roots[block] if root in self]

    def has_effect(self, op: Op) -> bool:
        return has_effect(op, self.roots)

    def ops(self, block: Block, together: Mapping[Op, Sequence[Op]] = {}) -> list[Op]:
        """The block's ops, each after its operands, first operand first. XLA: `MakeInstructionPostOrder`.

        An op in `together` is listed side by side with the others of its group, which have one operand each.
        """
        found: list[Op] = []
        seen: set[Op | None] = {None}
        stack: list[Any] = []
        for root in self.roots(block):
            if root in seen:
                continue
            seen.add(root)
            stack += (root, *self.inputs(root)[::-1])
            while stack:
                top = stack.pop()
                if type(top) is Op:
                    found.append(top)
                elif (op := top.op) not in seen:
                    if op in together:
                        seen.update(together[op])
                        stack += (*together[op][::-1], *(member.operands[0] for member in together[op][::-1]))
                        continue
                    seen.add(op)
                    stack.append(op)
                    if op.name != "capture":
                        stack += (self.inputs(op) if op.regions else op.operands)[::-1]
        return found

    def inputs(self, op: Op) -> Sequence[Value]:
        """Its operands, then the values that its regions capture."""
        if op.name not in WITH_BODY:
            return op.operands
        captured = dict.fromkeys(c.operands[0] for region in op.regions for c in self._captures[region])
        return [*op.operands, *sorted(captured, key=self._capture_order(op))]

    # Writing

    def at(self, op: Op, block: Block | None = None) -> Graph:
        """The ops that are written from now on have the place of `op` in the source, and are in its block."""
        self._like, self._block = op, block or op.block or self.block_of(op)
        return self

    def emit_op(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        attributes: Attrs = NO_ATTRS,
        regions: Sequence[Block] = (),
    ) -> Op:
        like = self._like
        if len(types) == 1 and not regions:
            computed(name, operands, types[0], attributes, like.loc, like.origin, self._fresh)
        else:
            self._fresh.append(Op(name, operands, types, attributes, regions, like.loc, like.origin))
        self._enter(op := self._fresh[-1], self._block, like.position)
        self.journal.append((op, WRITTEN))
        return op

    def scalar(self, number: Any, dtype: str = "i32") -> Value:
        if isinstance(number, Value):
            return number
        type = tensor((), dtype)
        return self.emit("constant", (), type, attrs(value=Literal.full(type, number)))

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        """Written even if it changes nothing. The simplifier removes it a sweep later, as XLA's does."""
        return self.emit("reshape", (x,), x.type.with_shape(tuple(shape)))

    def reshaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        return super().reshape(x, shape)

    def again(
        self, op: Op, operands: Sequence[Value], shape: tuple[int, ...] | None = None, dtype: str = "", **changes: Any
    ) -> Value:
        """An op like this one of one result, with other operands, and perhaps another type and other attributes."""
        type = op.results[0].type
        if shape is not None or dtype:
            type = tensor(type.shape if shape is None else shape, dtype or type.dtype)
        new = self.emit_op(op.name, operands, (type,), op.attrs.replace(**changes) if changes else op.attrs, op.regions)
        if op.name not in _WITHOUT_A_PLACE:
            new.loc, new.origin, new.why = op.loc, op.origin, op.why
        return new.results[0]

    def capture(self, value: Value, block: Block) -> Value:
        """An outer value as the block sees it."""
        for op in value.uses:
            if op.name == "capture" and op.block is block:
                return op.results[0]
        op = Op("capture", (value,), (value.type,), loc=self.owner[block].loc)
        self._enter(op, block, self.owner[block].position)
        self._captures[block][op] = None
        return op.results[0]

    def replace(self, old: Value, new: Value) -> None:
        """Has every user of `old` use `new`, which is equal to it, and removes what is then dead."""
        self.replace_uses(old, new)
        self.prune([old.op])

    def replace_uses(self, old: Value, new: Value) -> None:
        """`replace`, but nothing is removed yet."""
        self.replaced[old] = new
        self._move_uses(old, new, old.uses[:])

    def abandon(self, op: Op, new: Value) -> None:
        """Replaces the op's result, but leaves the op until `remove_dead_ends`, as some of XLA's rewrites do."""
        self.leave(op)
        self.replace_uses(op.result, new)
        self._fresh.clear()

    def leave(self, op: Op) -> None:
        """Keeps an op that is about to lose its last user. It and its operands are listed early."""
        self.dead_ends[op] = None
        roots = self._roots[block := self.block_of(op)]
        roots.insert(roots.index(self.end[block]), op)

    def remove_dead_ends(self) -> None:
        dead, self.dead_ends = self.dead_ends, {}
        self.prune(dead)

    def replace_op(self, op: Op, values: Sequence[Value]) -> None:
        for i, old in enumerate(op.results):
            if old.uses:
                self.replace_uses(old, values[i])
        self.prune((op,))

    def substitute(self, op: Op, ops: Sequence[Op], values: Sequence[Value]) -> None:
        """Puts ordinary ops, loops among them, in the place of an op that may have effects. They have those now."""
        block = self.block_of(op)
        for new in ops:
            self._enter(new, block, op.position)
            for region in new.regions if new.name in WITH_BODY else ():
                self.open(region, new)
        self.journal += zip(ops, itertools.repeat(WRITTEN))
        roots = self._roots[block]
        place = next(i for i, root in enumerate(roots) if root.name == "return" or root.position >= op.position)
        roots[place:place] = filter(self.has_effect, ops)
        for old, value in zip(op.results, values):
            self.replace_uses(old, value)
        self.prune([*ops, *self.remove(op)])

    def reroute(self, old: Value, new: Value, users: Iterable[Op]) -> None:
        """Has only these ops use `new` in the place of `old`."""
        self._move_uses(old, new, users)
        self.prune([old.op])

    def set_operands(self, op: Op, operands: Sequence[Value]) -> None:
        before, op.operands = op.operands, operands
        for value in operands:
            value.uses.append(op)
        for value in before:
            value.uses.remove(op)
        self._rewired(op)
        self.prune([value.op for value in before])

    def rename(self, op: Op, name: str) -> None:
        del self._named[op.name][op]
        op.name, self._named[name][op] = name, None

    def new_value(self, type: Type, op: Op | None = None) -> Value:
        """For a loop's or a branch's new argument or result."""
        value = Value(type, op)
        value.uses = []
        return value

    def prune(self, suspects: Iterable[Op | None] = ()) -> None:
        """Removes those of the suspects and of the newly written ops that nothing uses, and so on upwards."""
        pending = [*suspects, *self._fresh]
        self._fresh.clear()
        while pending:
            op = pending.pop()
            if op is None or op.block is None:
                continue
            for value in op.results:
                if value.uses:
                    break
            else:
                if op.name != "return" and op not in self.dead_ends and not has_effect(op, self.roots):
                    pending += self.remove(op)

    def remove(self, op: Op) -> list[Op | None]:
        """Takes an op out whatever its effects, and gives the ops that may be dead now."""
        block, op.block = op.block, None
        del self._named[op.name][op]
        self.edits += 1
        suspects: list[Op | None] = []
        if op.name == "capture" and block:
            del self._captures[block][op]
        elif op.name in WITH_BODY:
            for region in op.regions:
                for inner in self.ops(region)[::-1] if self.owner.get(region) is op else ():
                    suspects += self.remove(inner)
        for value in op.operands:
            uses = value.uses
            uses.remove(op)
            if not uses:
                suspects.append(value.op)
            elif len(uses) == 1 and uses[0] is not op:
                self.journal.append((uses[0], ONLY_USER))
        return suspects

    def inline(self, region: Block, args: Sequence[Value], block: Block) -> list[Value]:
        """Moves a region's ops into the block around it, and gives what it returned. Its op must be removed next."""
        for arg, value in zip(region.args, args):
            self._move_uses(arg, value, self.users(arg))
        ops, end = self.ops(region), self.end[region]
        for capture in self.captures(region):
            self._move_uses(capture.result, capture.operands[0], self.users(capture.result))
            self.remove(capture)
        for op in ops:
            if op in self:
                op.block = block
                self.journal.append((op, WRITTEN))
        self._roots[block] += [root for root in self._roots[region] if root is not end]
        del self.owner[region]
        self._fresh += self.remove(end)  # type: ignore[arg-type]
        return list(end.operands)

    # Opening and closing

    def open(self, block: Block, owner: Op | None) -> Op:
        """Enters a block's ops, and gives its `return`."""
        if owner is not None:
            self.owner[block] = owner
        self._captures[block] = {}
        for arg in block.args:
            arg.uses = []
        own, end, named = set(block.args), Op("return", block.returns, ()), self._named
        for op, position in zip((*block.ops, end), self._positions):
            if owner is not None:
                if not own.issuperset(op.operands):
                    op.operands = [value if value in own else self._imported(value, block) for value in op.operands]
                own.update(op.results)
            op.block, op.position, named[op.name][op] = block, position, None
            for value in op.operands:
                value.uses.append(op)
            for value in op.results:
                value.uses = []
            if op.regions and op.name in WITH_BODY:
                for region in op.regions:
                    self.open(region, op)
        self.end[block], block.returns = end, end.operands
        self._roots[block] = self._roots_of(block, end)
        self.journal += zip(block.ops, itertools.repeat(WRITTEN))
        return end

    def close(self, together: Mapping[Op, Sequence[Op]] = {}) -> None:
        """Makes the body an ordinary block again. As in XLA, the ops are ordered before the dead ends are removed."""
        orders = {block: self.ops(block, together) for block in self.blocks()}
        self.remove_dead_ends()
        for block, ops in orders.items():
            if self.end[block] in self:
                self._close(block, ops)

    def _close(self, block: Block, ops: list[Op]) -> None:
        for capture in self._captures[block]:
            outer = capture.operands[0]
            while inner := made_by(outer, "capture"):
                outer = inner.operands[0]
            self.replaced[capture.result] = outer
            for user in self.users(capture.result):
                user.operands = [outer if value is capture.result else value for value in user.operands]
        block.ops = [op for op in ops if op.block and op.name not in {"capture", "return"}]
        block.returns = self.end[block].operands

    def latest(self, value: Value) -> Value:
        """What has taken the place of a value."""
        while value in self.replaced:
            value = self.replaced[value]
        return value

    def _roots_of(self, block: Block, end: Op) -> list[Op]:
        """Where a walk over the block starts."""
        last = max((v.op.position for v in end.operands if v.op and v.op.name != "capture"), default=-1)
        others = [
            op
            for op in block.ops
            if op.name in MAY_HAVE_EFFECT or not (op.results and op.results[0].uses)
            if self.has_effect(op) or not any(value.uses for value in op.results)
        ]
        early = [op for op in others if op.position < last and not any(value.uses for value in op.results)]
        return [*early, end, *others]

    def _imported(self, value: Value, block: Block) -> Value:
        """A value of any enclosing block, captured by each block on the way in."""
        outer = self.block_of(self.owner[block])
        is_there = value in outer.args if value.op is None else value.op.block is outer
        return self.capture(value if is_there else self._imported(value, outer), block)

    def _capture_order(self, op: Op) -> Any:
        order = {self.latest(value): i for i, value in enumerate(op.regions[0].closure)}
        return lambda value: order.get(value, len(order))

    def _enter(self, op: Op, block: Block, position: int) -> None:
        op.block, op.position, self._named[op.name][op] = block, position, None
        for value in op.operands:
            value.uses.append(op)
        for value in op.results:
            value.uses = []

    def _move_uses(self, old: Value, new: Value, users: Iterable[Op]) -> None:
        before, after = old.uses, new.uses
        for user in users:
            if user is new.op or old not in user.operands:
                continue
            user.operands = operands = [*user.operands]
            for _ in range(operands.count(old)):
                operands[operands.index(old)] = new
                before.remove(user)
                after.append(user)
            self._rewired(user)

    def _rewired(self, op: Op) -> None:
        if op.name == "return":
            self.block_of(op).returns = op.operands
        self.journal.append((op, REWIRED))
        self.edits += 1
