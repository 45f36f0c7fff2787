"""Puts each block in the order that HLO gives it, and its ops in HLO's spelling.

HLO keeps no order. When XLA turns it back into MLIR, it starts from the results and lists each op after its operands,
first operand first; what it never reaches is dead. In

    a = sin(x);  b = cos(x);  c = tan(x);  return b + a

Shardy sees `cos`, `sin`, `add`. Where two ops would shard `x` differently, the one that it sees first wins.
XLA: `HloComputation::MakeInstructionPostOrder`, and `XlaBuilder` for the spelling.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from spmdsim.compiler.simplify.to_hlo.builder import Builder
from spmdsim.compiler.simplify.to_hlo.folds import attrs_of
from spmdsim.ir import NO_ATTRS, Attrs, Block, Op, Type, Value
from spmdsim.ir.dataflow import users
from spmdsim.ir.nodes import computed

_Part = tuple[str, Type, Attrs]


def arrange(block: Block, builder: Builder, early: Sequence[Value] = ()) -> None:
    """Edits a block that the simplifier made, and those inside it. The walk starts from the `early` values."""
    _Arranger(block, builder).run(early)


def _shares_regions(op: Op) -> bool:
    """Whether the op's regions are those of the input module, which no stage needs to look into."""
    return op.origin is not None and op.regions is op.origin.regions


class _Arranger:
    def __init__(self, block: Block, builder: Builder) -> None:
        self.block, self.builder = block, builder
        self.unseen = set(block.ops)
        self.ops: list[Op] = []
        self.constants: dict[Value, Value] = {}

    def run(self, early: Sequence[Value]) -> None:
        block, effects = self.block, self.builder.effects
        kept = [op for op in block.ops if op in effects] if effects else []
        self.visit([op for op in kept if effects[op]])
        self.visit([*early, *block.returns])
        self.visit(kept)
        block.returns = [self.local(value) for value in block.returns]
        block.ops = self.ops

    def visit(self, roots: Sequence[Op | Value]) -> None:
        """A depth-first walk. The stack holds values to reach, and ops whose operands are above them."""
        unseen, aliases, literals = self.unseen, self.builder.aliases, self.builder.literals
        stack: list[Any] = []
        for root in roots:
            if isinstance(root, Value):
                stack.append(root)
            elif root in unseen:
                unseen.remove(root)
                stack += (root, *reversed(self.inputs(root)))
            while stack:
                top = stack.pop()
                if type(top) is Op:
                    for value in top.operands:
                        if value in literals or value in aliases:
                            top.operands = [self.local(value) for value in top.operands]
                            break
                    if top.name in _RESPELLINGS:
                        _RESPELLINGS[top.name](self, top)
                    self.ops.append(top)
                elif (op := top.op) in unseen:
                    unseen.remove(op)
                    stack.append(op)
                    stack += (self.inputs(op) if op.regions else op.operands)[::-1]
                elif top in aliases:
                    stack.append(aliases[top])
                    stack += self.builder.returned_together.pop(top, ())[::-1]

    def inputs(self, op: Op) -> Sequence[Value]:
        """The operands that the op has in HLO, where what a region captures is an operand too."""
        if not op.regions or _shares_regions(op):
            return op.operands
        named = [value for region in op.regions for value in region.captures()]
        for region in op.regions:
            arrange(region, self.builder)
        if op.name == "sdy.manual_computation":
            _drop_unused_arguments(op)
        live = dict.fromkeys(value for region in op.regions for value in region.captures())
        closure = [*(value for value in named if self.builder.resolved(value) in live), *live]
        op.regions[0].closure = list(dict.fromkeys(map(self.builder.resolved, closure)))
        return [*op.operands, *closure]

    def local(self, value: Value) -> Value:
        """What an alias stands for, and this block's own copy of a constant."""
        value = self.builder.resolved(value)
        literal = self.builder.literals.get(value)
        if literal is None:
            return value
        if value not in self.constants:
            assert value.op is not None
            if literal.is_splat and literal.type.size > 1:
                scalar = self.local(self.builder.splat(literal.type.with_shape(()), literal.splat))
                self.constants[value] = self.spread(scalar, literal.type, value.op)
            else:
                self.constants[value] = self.add(("constant", literal.type, value.op.attrs), (), value.op)
        return self.constants[value]

    def add(self, part: _Part, operands: Sequence[Value], like: Op) -> Value:
        return computed(part[0], operands, part[1], part[2], like.loc, like.origin, self.ops)

    def spread(self, scalar: Value, type: Type, like: Op) -> Value:
        return self.add(("broadcast_in_dim", type, attrs_of(broadcast_dimensions=())), (scalar,), like)

    def broadcast(self, op: Op) -> None:
        *parts, (_, _, op.attrs) = _broadcast_parts(op.operands[0].type, op.result.type, op.attrs)
        for part in parts:
            op.operands = (self.add(part, op.operands, op),)

    def spread_scalars(self, op: Op) -> None:
        shape = op.result.shape
        op.operands = [v if v.shape == shape else self.spread(v, v.type.with_shape(shape), op) for v in op.operands]

    def all_to_all(self, op: Op) -> None:
        """HLO's splits and joins the same dimension. The pieces are moved to another by a transpose."""
        split, join, count = op.attrs.split_dimension, op.attrs.concat_dimension, op.attrs.split_count
        if split == join or len(op.operands) > 1:
            return
        type = op.operands[0].type
        apart = (*type.shape[:split], count, type.shape[split] // count, *type.shape[split + 1 :])
        order = [d for d in range(len(apart)) if d != split]
        order.insert(join, split)
        moved = type.with_shape(tuple(apart[d] for d in order))
        exchange, reshape = op.attrs.replace(concat_dimension=split), ("reshape", type.with_shape(apart), NO_ATTRS)
        if self.builder.behaviours.all_to_all_reshapes_first:
            value = self.add((op.name, reshape[1], exchange), (self.add(reshape, op.operands, op),), op)
        else:
            value = self.add(reshape, (self.add((op.name, type, exchange), op.operands, op),), op)
        value = self.add(("transpose", moved, attrs_of(permutation=tuple(order))), (value,), op)
        op.name, op.operands, op.attrs = "reshape", (value,), NO_ATTRS

    def convert(self, op: Op) -> None:
        type = op.operands[0].type
        if type.dtype[0] == "c" and op.result.type.dtype[0] != "c":
            op.operands = (self.add(("real", type.with_dtype(type.dtype[8:-1]), NO_ATTRS), op.operands, op),)


_RESPELLINGS: dict[str, Callable[[_Arranger, Op], None]] = {
    "all_to_all": _Arranger.all_to_all,
    "broadcast_in_dim": _Arranger.broadcast,
    "clamp": _Arranger.spread_scalars,
    "convert": _Arranger.convert,
    "select": _Arranger.spread_scalars,
}


@lru_cache(maxsize=4096)
def _broadcast_parts(operand: Type, result: Type, attrs: Attrs) -> tuple[_Part, ...]:
    """HLO's broadcast only adds dimensions, in order. From 8 × 1 to 4 × 8 × 2 it goes by 4 × 8 × 1 and 4 × 8."""
    dims, shape = attrs.broadcast_dimensions, operand.shape
    parts: list[_Part] = []
    if list(dims) != sorted(dims):
        order = tuple(sorted(range(len(dims)), key=dims.__getitem__))
        dims, shape = tuple(sorted(dims)), tuple(shape[d] for d in order)
        parts.append(("transpose", operand.with_shape(shape), attrs_of(permutation=order)))
    sizes = dict(zip(dims, shape))
    unstretched = tuple(sizes.get(d, size) for d, size in enumerate(result.shape))
    parts.append(("broadcast_in_dim", result.with_shape(unstretched), attrs_of(broadcast_dimensions=dims)))
    if unstretched != result.shape:
        kept = tuple(d for d, size in enumerate(result.shape) if unstretched[d] == size)
        parts.append(("reshape", result.with_shape(tuple(result.shape[d] for d in kept)), NO_ATTRS))
        parts.append(("broadcast_in_dim", result, attrs_of(broadcast_dimensions=kept)))
    return tuple(parts)


def _drop_unused_arguments(op: Op) -> None:
    (body,) = op.regions
    used = users(body)
    kept = [i for i, arg in enumerate(body.args) if arg in used]
    if len(kept) < len(body.args):
        op.operands, body.args, shardings = (
            [row[i] for i in kept] for row in (op.operands, body.args, op.attrs.in_shardings)
        )
        op.attrs = op.attrs.replace(in_shardings=tuple(shardings))
