"""How often a `while` goes round.

Late in compilation XLA usually writes that down. Otherwise it has to be worked out from what every `scan`
looks like: one carried integer starts at a constant, gains a constant in the body, and meets a constant in the test.

    body:  next = add(carry#0, 1)         test:  compare(carry#0, 24), direction=LT         start:  tuple(0, ...)
"""

from __future__ import annotations

import re
from typing import NamedTuple

from spmdsim.ir.hlo_text import Computation, HloModule, Instruction
from spmdsim.ir.loops import trips_while

_MAX_STEPS = 24


class Carried(NamedTuple):
    """Element `slot` of a loop's carry, plus `offset`. With no slot it is the whole carry."""

    slot: int | None = None
    offset: int = 0


class Lazy(NamedTuple):
    """The value of `name` in `scope`, to be looked up only if somebody needs it."""

    scope: Scope
    name: str


Known = int | Carried | Lazy | list["Known"] | None


class Scope:
    """A computation, with what is known of the arguments of one call to it."""

    def __init__(self, module: HloModule, computation: Computation, arguments: list[Known]) -> None:
        self.module, self.computation, self.arguments = module, computation, arguments

    def operands(self, instruction: Instruction) -> list[Known]:
        return [Lazy(self, name) for name in instruction.operands]

    def inside(self, instruction: Instruction) -> Scope | None:
        """The computation of a fusion, as this one calls it."""
        called = instruction.opcode == "fusion" and self.module.computations.get(instruction.attribute("calls") or "?")
        return Scope(self.module, called, self.operands(instruction)) if called else None


def _force(value: Known, steps: int = _MAX_STEPS) -> Known:
    """Follows a value back to a constant, a carry or a tuple. It gives up after some steps."""
    if not isinstance(value, Lazy):
        return value
    scope, (name, *indices) = value.scope, value.name.split("#")
    instruction = scope.computation.instructions.get(name)
    if instruction is None or steps <= 0:
        return None
    result = _evaluate(scope, instruction, steps - 1)
    for index in indices:
        result = _element(result, _integer(index), steps - 1)
    return result


def _evaluate(scope: Scope, instruction: Instruction, steps: int) -> Known:
    opcode, operands = instruction.opcode, scope.operands(instruction)
    if opcode == "constant":
        return _integer(instruction.literal) if instruction.text[0] in "su" else None
    if opcode == "parameter":
        return _element(scope.arguments, _integer(instruction.literal), steps)
    if opcode == "tuple":
        return operands
    if fused := scope.inside(instruction):
        return _force(Lazy(fused, fused.computation.root), steps)
    if opcode in ("copy", "opt-barrier") and operands:
        return _force(operands[0], steps)
    if opcode == "convert" and operands and instruction.text.startswith(("s32[]", "s64[]")):
        return _force(operands[0], steps)
    if opcode == "multiply" and len(operands) == 2:
        a, b = (_force(operand, steps // 2) for operand in operands)
        return a * b if isinstance(a, int) and isinstance(b, int) else None
    if opcode == "get-tuple-element" and operands:
        return _element(_force(operands[0], steps), _integer(instruction.attribute("index")), steps)
    if opcode in ("add", "subtract") and len(operands) == 2:
        a, b = (_force(operand, steps // 2) for operand in operands)
        if opcode == "subtract":
            b = -b if isinstance(b, int) else None
        a, b = (b, a) if isinstance(a, int) else (a, b)
        if isinstance(b, int) and isinstance(a, int | Carried):
            return a + b if isinstance(a, int) else Carried(a.slot, a.offset + b)
    return None


def _element(whole: Known, index: int | None, steps: int = _MAX_STEPS) -> Known:
    if index is not None and isinstance(whole, list) and 0 <= index < len(whole):
        return _force(whole[index], steps)
    return Carried(index) if index is not None and whole == Carried() else None


def _integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?\d{1,19}", text) else None


class Loop:
    """A `while` instruction as one call of its computation sees it."""

    def __init__(self, scope: Scope, instruction: Instruction) -> None:
        module, empty = scope.module, Computation("")
        self.test = module.computations.get(instruction.attribute("condition") or "?", empty)
        self.body = module.computations.get(instruction.attribute("body") or "?", empty)
        self._text, self._in_test = instruction.text, Scope(module, self.test, [Carried()])
        self._start = _force(next(iter(scope.operands(instruction)), None))
        self._next = _force(Lazy(Scope(module, self.body, [Carried()]), self.body.root))

    def invariants(self) -> list[Known]:
        """The carry as every iteration sees it: the starting value of each element that the body hands on unchanged."""
        start = self._start if isinstance(self._start, list) else []
        return [value if _element(self._next, i) == Carried(i) else None for i, value in enumerate(start)]

    def trips(self) -> int | None:
        if stated := re.search(r'known_trip_count\\?":\s*\{(?:\\?"n\\?":\s*\\?"?(\d{1,18}))?', self._text):
            return int(stated[1] or 0)
        scope, test = self._in_test, self.test.instructions.get(self.test.root)
        if test and (fused := scope.inside(test)):
            scope, test = fused, fused.computation.instructions.get(fused.computation.root)
        if test is None or test.opcode != "compare" or len(test.operands) != 2:
            return None
        left, right = (self._progress(_force(side)) for side in scope.operands(test))
        if left is None or right is None:
            return None
        return trips_while(left[0] - right[0], test.attribute("direction"), left[1] - right[1])

    def _progress(self, value: Known) -> tuple[int, int] | None:
        """A value's start, and what each iteration adds to it."""
        if not isinstance(value, Carried):
            return (value, 0) if isinstance(value, int) else None
        start, following = self._start, self._next
        if value.slot is not None:
            start, following = _element(start, value.slot), _element(following, value.slot)
        if isinstance(start, int) and isinstance(following, Carried) and following.slot == value.slot:
            return start + value.offset, following.offset
        return None
