"""What the folds build with, and what the simplifier leaves for `arrange` to settle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import NO_ATTRS, NOWHERE, Attrs, Block, Literal, Op, Type, Value
from spmdsim.ir.dataflow import Users, users
from spmdsim.ir.nodes import computed

Fold = Callable[["Builder", Sequence[Value], Type, Attrs], Value | None]
FOLDS: dict[str, tuple[Fold, ...]] = {}


def fold(*names: str) -> Callable[[Fold], Fold]:
    """Enters a fold for ops of one result. An op's folds are tried in the order entered, and None declines."""

    def enter(function: Fold) -> Fold:
        FOLDS.update({name: (*FOLDS.get(name, ()), function) for name in names})
        return function

    return enter


class Builder:
    """Appends to `ops` on behalf of `source`, an op of the input that is in the function body `function`.

    A constant belongs to no block yet, and equal ones are one value: `literals` has them all. A value in `aliases`
    stands for another that folds must not see, such as a callee's argument, since XLA inlines only after it folds.
    """

    def __init__(self, function: Block, behaviours: Behaviours) -> None:
        self.function, self.behaviours = function, behaviours
        self.ops: list[Op] = []
        self.source: Op | None = None
        self.loc = NOWHERE
        self.literals: dict[Value, Literal] = {}
        self.aliases: dict[Value, Value] = {}
        self.returned_together: dict[Value, Sequence[Value]] = {}
        self.effects: dict[Op, bool] = {}  # The ops that must stay, and whether each comes before the block's results.
        self.early_results: Sequence[Value] = ()
        self.evaluated: dict[Any, Value | None] = {}
        self.transposes: dict[Value, tuple[Value, tuple[int, ...]]] = {}  # Those that became reshapes.
        self.has_nested_concatenations = False
        self._constants: dict[Any, Value] = {}
        self._users: Callable[[Block], Users] = cache(users)

    def make(self, name: str, operands: Sequence[Value], type: Type, attrs: Attrs = NO_ATTRS) -> Value:
        """The value of such an op, folded if it can be."""
        if type.size == 0:
            return self.splat(type, 0)
        for attempt in FOLDS.get(name, ()):
            if (folded := attempt(self, operands, type, attrs)) is not None:
                return folded
        return computed(name, operands, type, attrs, self.loc, self.source, self.ops)

    def constant(self, literal: Literal) -> Value:
        value = self._constants.get(literal)
        if value is None:
            key = (literal.type, literal.splat.tobytes()) if literal.is_splat else literal
            if key not in self._constants:
                op = Op("constant", (), (literal.type,), Attrs(value=literal), (), self.loc, self.source)
                self._constants[key], self.literals[op.result] = op.result, literal
            value = self._constants[literal] = self._constants[key]
        return value

    def splat(self, type: Type, element: Any) -> Value:
        return self.constant(Literal.full(type, element))

    def element(self, value: Value) -> Any:
        """The one number that fills a constant, or None."""
        literal = self.literals.get(value)
        return None if literal is None else literal.splat

    def hidden(self, value: Value) -> Value:
        alias = Value(value.type)
        self.aliases[alias] = value
        return alias

    def resolved(self, value: Value) -> Value:
        while value in self.aliases:
            value = self.aliases[value]
        return value

    def uses(self, source: Value) -> int:
        """How often the function in hand uses one of its own values. Few folds ask, so it is counted late."""
        return len(self._users(self.function)[source])

    def is_wanted(self, source: Value) -> bool:
        """Whether a value has a use besides unread constraints, which JAX may put on every result of an op."""
        reading = self._users(self.function)[source]
        return any(op is None or op.name != "sdy.sharding_constraint" or self.uses(op.result) for op in reading)

    def has_one_use(self, op: Op) -> bool:
        return op.origin is not None and self.uses(op.origin.result) == 1
