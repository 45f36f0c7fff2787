"""The one way to copy a block. A copy that differs from the original is a subclass, which overrides `op`.

    class WithoutNegations(Copier):
        def op(self, op: Op, into: list[Op]) -> None:
            if op.name == "negate":
                self.copies[op.result] = self.copies[op.operands[0]]      # its users read its operand
            else:
                self.append(op, into)

    body = WithoutNegations().block(module.main.body)

A copy keeps the order of the ops. For rewrites that must know a value's users, there is `graph.Graph`.
"""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim.ir.nodes import Block, Op, Value, computed
from spmdsim.ir.ops import has_plain_regions, mapped


class Copier:
    """`copies` has what stands for each value so far. A plain reducer or comparator is shared, and never edited."""

    def __init__(self) -> None:
        self.copies: dict[Value, Value] = {}

    def block(self, block: Block) -> Block:
        copy = Block([self.argument(arg) for arg in block.args])
        copy.returns = self.splice(block, copy.args, copy.ops)
        copy.closure = [self.copies[value] for value in block.closure if value in self.copies]
        return copy

    def splice(self, block: Block, args: Sequence[Value], into: list[Op]) -> Sequence[Value]:
        """Appends copies of the block's ops that read `args`, as inlining does, and gives what they return."""
        self.copies.update(zip(block.args, args))
        for op in block.ops:
            self.op(op, into)
        return mapped(block.returns, self.copies)

    def argument(self, arg: Value) -> Value:
        return Value(arg.type, None, arg.sharding)

    def op(self, op: Op, into: list[Op]) -> None:
        """Appends whatever stands for the op, and enters its results in `copies`."""
        self.append(op, into)

    def append(self, op: Op, into: list[Op]) -> Op:
        """Appends an exact copy, which the caller may still change."""
        operands, results = mapped(op.operands, self.copies), op.results
        regions = [self.block(r) for r in op.regions] if op.regions and not has_plain_regions(op) else op.regions
        if len(results) == 1:  # Only quicker.
            new = self.copies[results[0]] = computed(
                op.name, operands, results[0].type, op.attrs, op.loc, op.origin, into
            )
            copy = into[-1]
            copy.regions, copy.why, new.sharding = regions, op.why, results[0].sharding
            return copy
        copy = Op(op.name, operands, [value.type for value in results], op.attrs, regions, op.loc, op.origin, op.why)
        for old, new in zip(results, copy.results):
            self.copies[old], new.sharding = new, old.sharding
        into.append(copy)
        return copy
