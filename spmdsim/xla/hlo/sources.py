"""The user's line for each array of a collective.

A reshard may have no line of its own, and a combined collective keeps just one of its arrays' lines, or none:

    %sums = (f32[4], f32[8]) reduce-scatter(%a, %b)      each has the line that made its operand
    %whole = (f32[4], f32[8]) all-gather(%v, %w)         each has the line that uses its result
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from spmdsim.ir.hlo_text import Computation, HloModule, Instruction
from spmdsim.records.source import Source
from spmdsim.xla.hlo.calls import Visit

_SEARCH = 8


class Sources:
    def __init__(self, module: HloModule) -> None:
        self._module, self._users = module, cache(_users)

    def of(self, visit: Visit, arrays: int) -> list[Source]:
        instruction, computation = visit.instruction, visit.computation
        nearby = chain([instruction], self._ahead(instruction, computation), _behind(instruction, computation))
        whole = self._first(nearby) or self._module.source(instruction)
        if arrays == 1 or arrays != len(instruction.operands):
            return [whole] * arrays
        return [self._of_array(visit, i) or whole for i in range(arrays)]

    def _of_array(self, visit: Visit, index: int) -> Source | None:
        is_gather, name = visit.instruction.opcode.startswith("all-gather"), visit.instruction.operands[index]
        while visit.caller and (given := visit.computation.instructions.get(name)) and given.opcode == "parameter":
            visit = visit.caller  # It is wrapped in an async op or a fusion.
            name = {str(i): each for i, each in enumerate(visit.instruction.operands)}.get(given.literal, "")
        computation, made = visit.computation, visit.computation.instructions.get(name.partition("#")[0])
        before = [made, *_behind(made, computation)] if made else []
        after = list(self._after_element(visit.instruction, computation, index))
        return self._first([*after, *before] if is_gather else [*before, *after])

    def _after_element(self, whole: Instruction, computation: Computation, index: int) -> Iterator[Instruction]:
        users = self._users(computation)
        whole = next((user for user in users[whole.name] if user.opcode.endswith("-done")), whole)
        parts = [user for user in users[whole.name] if user.attribute("index") == str(index)]
        for user in [*(user for part in parts for user in users[part.name]), *users[f"{whole.name}#{index}"]][:1]:
            yield from (user, *self._ahead(user, computation))

    def _ahead(self, instruction: Instruction, computation: Computation) -> Iterator[Instruction]:
        for _ in range(_SEARCH):
            if not (users := self._users(computation)[instruction.name]):
                return
            yield (instruction := users[0])

    def _first(self, instructions: Iterable[Instruction]) -> Source | None:
        return next((source for source in map(self._module.source, instructions) if source.stack), None)


def _behind(instruction: Instruction, computation: Computation) -> Iterator[Instruction]:
    for _ in range(_SEARCH):
        if not (maker := computation.instructions.get(next(iter(instruction.operands), ""))):
            return
        yield (instruction := maker)


def _users(computation: Computation) -> dict[str, list[Instruction]]:
    users = defaultdict(list)
    for user in computation.instructions.values():
        for name in user.operands:
            users[name].append(user)
    return users
