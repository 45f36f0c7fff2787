"""The program as it was written, with each call replaced by a copy of its callee, and nothing else changed.

A function that is called twice has one set of values in the module and two in a run. Once it is inlined, each value
has one meaning, and can be given its own inputs and its own counterpart on the devices.
"""

from __future__ import annotations

from spmdsim.compiler.lineage import Calls
from spmdsim.ir import Block, Location, Module, Op, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.ops import callee, mapped, partitioner_of


class Inlined:
    """`copies[calls][value]` is the value of `module` that stands for one of the original. An op keeps its `origin`."""

    def __init__(self, original: Module) -> None:
        self.copies: dict[Calls, dict[Value, Value]] = {}
        self.module = original.with_main(body=_Inliner(original, self.copies, (), None).block(original.main.body))


class _Inliner(Copier):
    """Copies one call of a function. `call` is the place of the last of the `calls`, as reached through the others."""

    def __init__(
        self, module: Module, by_call: dict[Calls, dict[Value, Value]], calls: Calls, call: Location | None
    ) -> None:
        super().__init__()
        self.module, self.by_call, self.calls, self.call = module, by_call, calls, call
        by_call[calls] = self.copies

    def op(self, op: Op, into: list[Op]) -> None:
        loc = op.loc.called_from(self.call) if self.call else op.loc
        if body := self.body_of(op):
            inside = _Inliner(self.module, self.by_call, (*self.calls, op), loc)
            self.copies.update(zip(op.results, inside.splice(body, mapped(op.operands, self.copies), into)))
        else:
            copy = self.append(op, into)
            copy.loc, copy.origin = loc, op

    def body_of(self, op: Op) -> Block | None:
        """What runs in the place of a call. For a `custom_partitioning`, that is the function on whole arrays."""
        if partitioner := partitioner_of(op, self.module):
            return Inlined(partitioner.whole).module.main.body
        return self.module.functions[name].body if (name := callee(op)) else None
