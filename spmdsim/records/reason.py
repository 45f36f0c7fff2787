"""Why a collective exists."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from spmdsim._util.terminal import one_line
from spmdsim.records.sharded_type import ShardedType

WRITTEN_BY_USER = "written in the program"
_OP_NAMES = {"sdy.reshard": "sharding constraint", "sdy.manual_computation": "shard_map", "while": "loop"}


def op_name(name: str) -> str:
    """As a user would call it."""
    return _OP_NAMES.get(name) or name.rpartition(".")[2]


@dataclass(frozen=True)
class Reason:
    """The `rule` that made a collective while `op` was being partitioned.

    `within` names the strategies that led to that rule, outermost first. A reshard takes `operand` (an index, or None
    for a result or a temporary) from `before` to `after`, both in the notation. `last_resort` marks a reshard for
    which nothing better than replicating the whole array was found.
    """

    rule: str
    op: str = ""
    within: tuple[str, ...] = ()
    operand: int | None = None
    before: str = ""
    after: str = ""
    last_resort: bool = False
    passes: tuple[str, ...] = field(default=(), repr=False)
    """The passes after partitioning that made or moved the collective, in the order that they ran."""
    ends: tuple[ShardedType, ShardedType] | None = field(default=None, repr=False, compare=False)
    """The types and shardings that `before` and `after` spell out. A reason read from a file has only the text."""
    called: str = field(default="", repr=False, compare=False)
    """What the user calls the `op`, such as QR, if its name alone does not tell."""

    @property
    def op_called(self) -> str:
        return self.called or op_name(self.op)

    def resharding(self, before: ShardedType, after: ShardedType) -> Reason:
        """This reason, for a reshard between these two."""
        return replace(self, before=str(before), after=str(after), ends=(before, after))

    def after_pass(self, name: str) -> Reason:
        """This reason, once that pass has made or moved the collective. A pass is listed once."""
        return self if name in self.passes else replace(self, passes=(*self.passes, name))

    def __str__(self) -> str:
        return one_line(f"{self._need()} {self.later}" if self.passes else self._need())

    @property
    def later(self) -> str:
        """A sentence that names the `passes`, or nothing if there are none."""
        return f"Later passes: {', '.join(self.passes)}." if self.passes else ""

    def _need(self) -> str:
        rules = " > ".join((*self.within, self.rule))
        if not self.op:
            return f"{rules[:1].upper()}{rules[1:]}."
        op = self.op_called
        if not (self.before and self.after):
            return f"{op} needs it ({rules})."
        if self.op == "return":
            return f"A result must leave as {self.after}, but it is made as {self.before} ({rules})."
        if self.operand is None:
            return f"{op} has {self.before} and needs {self.after} ({rules})."
        return f"{op} needs operand {self.operand} as {self.after}, but it is {self.before} ({rules})."
