"""Which HLO instruction launched each kernel, and in which call of the program.

An event names its instruction, except inside a GPU's command buffer. There a fusion's kernel is called after the first
fusion that is equal to it, and a library's kernels have names of their own. But a command buffer is a run of the
schedule, so the kernels can be laid beside the instructions in order:

    kernels        loop_add_fusion_1   Memset  nvjet_tst_256x128   memcpy128   loop_add_fusion_1
    instructions   loop_add_fusion.1   custom-call.4               copy.7      loop_add_fusion.3
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from spmdsim.ir.hlo_text import HloModule, Instruction
from spmdsim.xla.hlo.calls import Visit, walk
from spmdsim.xla.profile.instructions import fused, is_fusion
from spmdsim.xla.profile.xplane import Span

Call = list[tuple[Visit, Span]]
_LAUNCH_NOTHING = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
    | {"while", "call", "conditional"}  # Where these have events, they span those of their bodies.
)
_COPY, _COLLECTIVE, _LIBRARY = "copy", "collective", "library"
_DOES_THE_WORK = re.compile(r"nvjet|gemm|gemv|Cijk|cutlass|fprop|bprop|[dw]grad|conv\dd|convolve", re.IGNORECASE)
_FINISHES_IT = re.compile(r"splitKreduce|convert_dq|fmha_reduce", re.IGNORECASE)
_LOOK_AHEAD = 8


def calls(module: HloModule, spans: Sequence[Span]) -> list[Call]:
    """The spans of each whole call, with their instructions. A trace may begin or end in the middle of a call."""
    schedule = _Schedule(module)
    placed = sorted(schedule.place(spans), key=lambda pair: pair[1].start)
    found: dict[Hashable, Call] = defaultdict(list)
    launches: dict[Instruction, object] = {}
    number, previous = 0, None
    for visit, span in placed:
        instruction, launch = visit.instruction, span.stats.get("correlation_id")
        if not visit.depth:  # Outside of loops an instruction runs once, so when it runs again another call has begun.
            is_again = launches.get(instruction, launch) != launch and instruction is not previous
            if is_again or (previous and schedule.is_first(instruction) and instruction is not previous):
                number, launches = number + 1, {}
            launches[instruction] = launch
        found[span.stats.get("run_id", number)].append((visit, span))
        previous = instruction
    outside = [len({visit.instruction for visit, _ in call if not visit.depth}) for call in found.values()]
    return [call for call, count in zip(found.values(), outside) if count == max(outside)]


class _Schedule:
    """The instructions that may launch something, in order, with each loop's body once."""

    def __init__(self, module: HloModule) -> None:
        self._module = module
        instructions = (i for computation in module.computations.values() for i in computation.instructions.values())
        inside = {instruction.attribute("calls") for instruction in instructions if is_fusion(instruction)}
        self._steps = [
            visit
            for visit in walk(module)
            if visit.computation.name not in inside and visit.instruction.opcode not in _LAUNCH_NOTHING
        ]
        self._kinds = [self._kinds_of(visit.instruction) for visit in self._steps]
        self._by_name = {_as_kernel(visit.instruction.name): i for i, visit in enumerate(self._steps)}

    def is_first(self, instruction: Instruction) -> bool:
        return instruction is self._steps[0].instruction

    def place(self, spans: Sequence[Span]) -> Iterator[tuple[Visit, Span]]:
        launches: dict[Hashable, list[Span]] = defaultdict(list)
        for span in spans:
            launches[span.stats["hlo_op"], span.stats.get("correlation_id", span.start)].append(span)
        known: dict[Hashable, list[int]] = {}
        reached = 0
        for launched in launches.values() if self._steps else ():
            name, kernels = str(launched[0].stats["hlo_op"]), [span.name for span in launched]
            if (position := self._by_name.get(_as_kernel(name))) is not None:
                positions = [position] * len(launched)
            elif "correlation_id" not in launched[0].stats:
                continue  # Off a GPU, it is a loop or a call.
            elif not (positions := known.get(key := (name, *kernels), [])):
                positions = known[key] = self._positions(kernels, reached)
            reached = positions[-1] + 1
            yield from ((self._steps[position], span) for position, span in zip(positions, launched))

    def _kinds_of(self, instruction: Instruction) -> tuple[Hashable, ...]:
        """The kernels that it could launch. The first is what it shares with any instruction that is equal to it."""
        opcode = instruction.opcode
        if opcode == "custom-call":
            return (_LIBRARY,)
        if opcode in ("copy", "copy-start", "fusion-start"):
            return (instruction.name, _COPY)
        if opcode != "fusion":
            return (instruction.name, _COLLECTIVE if opcode.endswith("-start") else None)
        inside = [each.opcode for each in fused(self._module, instruction)]
        alike = instruction.shape_text, *inside
        return (alike, _COPY) if any("slice" in name for name in inside) else (alike,)

    def _positions(self, kernels: Sequence[str], reached: int) -> list[int]:
        """Where the run fits best. Of equal fits, the first from the position that earlier buffers have `reached`."""
        groups = list(self._groups(kernels))
        order = (*range(reached, len(self._steps)), *range(reached))
        best: tuple[float, list[int]] = float("inf"), [min(reached, len(self._steps) - 1)] * len(groups)
        for start in (position for position in order if groups[0][0] in self._kinds[position]):
            best = min(best, self._fit([kind for kind, _ in groups], start, best[0]), key=lambda fit: fit[0])
            if not best[0]:
                break
        return [position for position, (_, count) in zip(best[1], groups) for _ in range(count)]

    def _fit(self, kinds: Sequence[Hashable], start: int, worst: float) -> tuple[float, list[int]]:
        """How many kernels find no instruction, and each one's position. Those go with the kernel before them."""
        positions, misses, at = [], 0, start - 1
        for kind in kinds:
            found = self._next(kind, at + 1)
            misses += found is None
            if misses >= worst:
                break
            at = at if found is None else found
            positions.append(at)
        return misses, positions

    def _next(self, kind: Hashable, start: int) -> int | None:
        """A copy could be many an instruction's, so it passes none that must launch a kernel of its own."""
        for position, kinds in enumerate(self._kinds[start : start + _LOOK_AHEAD], start):
            if kind in kinds:
                return position
            if kind == _COPY and len(kinds) == 1:
                break
        return None

    def _groups(self, kernels: Sequence[str]) -> Iterator[tuple[Hashable, int]]:
        """The kind of each instruction that these kernels stand for, and how many of them are its own."""
        groups: list[tuple[Hashable, int]] = []
        preparing = 0  # A library may clear or pad buffers before the kernel that does the work.
        for name in kernels:
            first, is_later, _ = name.partition("__")  # Each stage of a sort is a kernel, as in `sort_6__2`.
            position = self._by_name.get(first)
            if groups and (_FINISHES_IT.search(name) or (position is not None and is_later)):
                groups[-1] = groups[-1][0], groups[-1][1] + 1
            elif position is not None or name.lower().startswith(("memcpy", "nccl")):
                groups += [(_LIBRARY, preparing)] if preparing else []
                other = _COLLECTIVE if name.lower().startswith("nccl") else _COPY
                groups.append((other if position is None else self._kinds[position][0], 1))
                preparing = 0
            elif _DOES_THE_WORK.search(name):
                groups.append((_LIBRARY, preparing + 1))
                preparing = 0
            else:
                preparing += 1
        yield from groups
        if preparing:
            yield _LIBRARY, preparing


def _as_kernel(name: str) -> str:
    return re.sub(r"[.\-]", "_", name)
