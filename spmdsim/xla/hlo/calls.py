"""Walks a module as it would run: into each call, fusion, branch and loop, knowing how often that happens."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spmdsim.errors import InputError, LimitError
from spmdsim.ir.hlo_text import Computation, HloModule, Instruction
from spmdsim.records.runs import Runs
from spmdsim.xla.hlo.loops import Loop, Scope

MAX_DEPTH = 100
MAX_VISITS = 5_000_000

_CALLEE = re.compile(r"\b(?:calls|to_apply|\w+_computations?)=(\{[^{}]*\}|%?[\w.\-]+)")
_CALLERS = ("call", "fusion", "conditional", "async", "custom-call")


class Visit(NamedTuple):
    """`instruction` lies under `depth` loops. If it is a loop itself, `trips` is its trip count."""

    instruction: Instruction
    computation: Computation
    runs: Runs
    depth: int
    trips: int | None = None
    caller: Visit | None = None
    """The call, fusion or async op that its computation belongs to."""


def callees(instruction: Instruction) -> list[str]:
    """The computations that it runs. Those that only combine two scalars, as in a reduce, are left out."""
    if instruction.opcode == "while":
        return [instruction.attribute(part) or "?" for part in ("condition", "body")]
    if instruction.opcode.removesuffix("-start") not in _CALLERS:
        return []
    return [name for listed in _CALLEE.findall(instruction.attributes) for name in re.findall(r"[\w.\-]+", listed)]


def roots(module: HloModule) -> list[Computation]:
    """The entry, or in an excerpt or a cut dump every computation that no other one calls."""
    if module.entry and not module.is_cut:
        return [module.entry]
    called = {name for c in module.computations.values() for i in c.instructions.values() for name in callees(i)}
    return [computation for name, computation in module.computations.items() if name not in called]


def walk(module: HloModule, arguments: Sequence[int | None] = ()) -> Iterator[Visit]:
    """Every instruction, once for each place that its computation is called from. Known `arguments` can fix trips."""
    visits = (visit for root in roots(module) for visit in _walk(Scope(module, root, [*arguments]), Runs(), 0, 0))
    for seen, visit in enumerate(visits):
        if seen > MAX_VISITS:
            raise LimitError(
                f"With its calls inlined the HLO has over {MAX_VISITS:,} instructions, which is the limit."
            )
        yield visit


def _walk(scope: Scope, runs: Runs, depth: int, nesting: int, caller: Visit | None = None) -> Iterator[Visit]:
    module = scope.module
    if nesting > MAX_DEPTH:
        raise InputError(f"The HLO's computations call each other over {MAX_DEPTH} deep, or in a circle. Is it intact?")
    for instruction in scope.computation.instructions.values():
        names = callees(instruction)
        missing = [name for name in names if name not in module.computations]
        if missing and module.entry and not module.is_cut:
            raise instruction.error(f"calls %{missing[0]}, which is not there")
        if instruction.opcode == "while":
            loop = Loop(scope, instruction)
            trips, carry = loop.trips(), [loop.invariants()]
            yield Visit(instruction, scope.computation, runs, depth, trips)
            for part, inner in zip((loop.test, loop.body), runs.in_loop(trips, module.source(instruction))):
                yield from _walk(Scope(module, part, list(carry)), inner, depth + 1, nesting + 1)
            continue
        yield (visit := Visit(instruction, scope.computation, runs, depth, None, caller))
        for i, name in enumerate(names):
            if name in module.computations:
                operands = scope.operands(instruction)
                arguments = operands[i + 1 : i + 2] if instruction.opcode == "conditional" else operands
                called = Scope(module, module.computations[name], arguments)
                yield from _walk(called, runs, depth, nesting + 1, visit)
