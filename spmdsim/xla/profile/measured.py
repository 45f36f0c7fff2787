"""`read_profile`, and the profile that it returns.

With a target, XLA's own kernels are priced by the models that price a plan's. So a difference here is the model's
error, or a kernel that is slower than it should be, and never a difference in fusion.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from spmdsim._util import files
from spmdsim._util.gc_pause import gc_paused
from spmdsim._util.terminal import printable
from spmdsim.cost import targets
from spmdsim.cost.durations import collective_seconds
from spmdsim.cost.events import Event, seconds_by
from spmdsim.cost.kernels.kernel import COMPUTE, LINKS
from spmdsim.cost.kernels.models import heated, load_of
from spmdsim.cost.kernels.models.work import Work
from spmdsim.cost.targets import Target, TargetLike
from spmdsim.cost.topology import place
from spmdsim.errors import Error, InputError
from spmdsim.ir.hlo_text import Instruction, parse
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.columns import aligned
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.xla.hlo.calls import Visit, callees, walk
from spmdsim.xla.hlo.reader import Reader, read_collectives
from spmdsim.xla.hlo.sources import Sources
from spmdsim.xla.profile.attribution import Call, calls
from spmdsim.xla.profile.instructions import Describer, fused
from spmdsim.xla.profile.programs import Program, program_in
from spmdsim.xla.profile.xplane import Span
from spmdsim.xla.subjects import mesh_named_in


class Difference(NamedTuple):
    """The seconds in one step of a line, a scope or whatever else is `key`."""

    key: str
    measured: float
    estimated: float


def read_profile(path: str | os.PathLike[str], *, module: str | None = None) -> Profile:
    """Reads what `jax.profiler` wrote on a GPU, a TPU or the CPU: its folder, or an `.xplane.pb` file in it.

    `module` names the jitted function to look at. By default it is the one that took longest.
    """
    with gc_paused():
        return Profile(program_in(files.as_path(path), module))


class Profile:
    """One program on the first device. `step_seconds` is the median of its `steps`, and other times are means.

    `kernels` has an event for each instruction that ran, by its name in the `hlo`.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.name, self.platform, self.chip, self.hlo = program.name, program.platform, program.chip, program.hlo
        try:
            self._module = parse(self.hlo)
            whole = calls(self._module, program.spans)
        except Error as error:
            raise type(error)(f"{program.path}: {error}") from None
        if not whole:
            raise InputError(
                f"The kernels in {program.path} are not those of its HLO, so it is damaged. Profile again."
            )
        self._reader = Reader(self._module, mesh_named_in(self.hlo, self._module.partitions))
        self.steps = len(whole)
        self.step_seconds = statistics.median(max(span.end for _, span in call) - call[0][1].start for call in whole)
        self._timed = self._time(whole)
        self.kernels: tuple[Event, ...] = tuple(event for event, _ in self._timed)

    @functools.cached_property
    def collectives(self) -> Collectives:
        """Those that were really compiled."""
        return read_collectives(self._module, self._reader.mesh)[0]

    def by(self, key: str) -> dict[str, float]:
        """The kernels' seconds in one step for each "line", "scope", "dtype", "family" or "op", longest first."""
        return seconds_by(self.kernels, key)

    def against(self, target: TargetLike, by: str = "line") -> list[Difference]:
        """Measured beside estimated, the largest difference first."""
        measured, estimated = self.by(by), seconds_by(self._estimates(target), by)
        rows = (Difference(key, seconds, estimated[key]) for key, seconds in measured.items())
        return sorted(rows, key=lambda row: -abs(row.measured - row.estimated))

    def summary(self, *, target: TargetLike | None = None, by: str = "line", rows: int | None = 12) -> str:
        measured = self.by(by)
        busy, sent = sum(measured.values()), format_bytes(self.collectives.total_bytes)
        lines = [
            f"{self.name} on {self.chip}: {format_seconds(self.step_seconds)} a step, in {counted(self.steps, 'step')}",
            f"Kernels take {format_seconds(busy)}. It sends {sent} in {counted(len(self.collectives), 'collective')}.",
        ]
        if target is None:
            table = [("measured", "share", by)]
            table += [(format_seconds(t), f"{t / (busy or 1):.0%}", key or "(none)") for key, t in measured.items()]
        else:
            differences = self.against(target, by)
            total = format_seconds(sum(row.estimated for row in differences))
            lines.append(f"On {targets.load(target).name} they are estimated at {total}.")
            table = [("measured", "estimated", by)]
            table += [(format_seconds(m), format_seconds(e), key or "(none)") for key, m, e in differences]
        shown = table if rows is None else table[: rows + 1]
        lines += [f"  {line}" for line in aligned(shown, ">>")]
        if len(shown) < len(table):
            lines.append(f"  and {len(table) - len(shown):,} more")
        if self._program.others:
            lines.append(f"These also ran: {', '.join(self._program.others)}.")
        return printable("\n".join(lines))

    def to_json(self, *, target: TargetLike | None = None) -> dict[str, Any]:
        fields = ("name", "line", "scope", "dtype", "family", "runs", "seconds")
        kernels = [{name: getattr(event, name) for name in fields} for event in self.kernels]
        for kernel, estimate in zip(kernels, () if target is None else self._estimates(target)):
            kernel["estimated_seconds"] = estimate.seconds
        totals = {name: getattr(self, name) for name in ("name", "platform", "chip", "steps", "step_seconds")}
        return totals | {"bytes_sent": self.collectives.total_bytes, "kernels": kernels}

    def __repr__(self) -> str:
        return self.summary()

    def _chip(self, target: TargetLike) -> Target:
        chip = targets.load(target)
        if chip.platform != self.platform:
            advice = "There is no target for a CPU." if self.platform == "cpu" else "Name the chip that it ran on."
            raise InputError(f"This profile is from a {self.platform.upper()}, and {chip.name} is not one. {advice}")
        return chip

    def _timed_work(self, target: TargetLike) -> list[tuple[Event, Work]]:
        """What a target can be fitted to."""
        self._chip(target)
        return [(event, work) for event, work in self._timed if work and event.seconds > 0]

    def _estimates(self, target: TargetLike) -> list[Event]:
        chip = self._chip(target)
        chip = heated(chip, load_of(chip, ((work, event.runs) for event, work in self._timed if work)))
        mesh, devices = self._reader.mesh, (self._module.partitions or 1) * (self._module.setting("replica_count") or 1)
        placed = place(list(mesh.shape.items()) if mesh and mesh.size == devices else [("devices", devices)], chip)
        seconds = (work.seconds(chip) if work else collective_seconds(e.collectives, placed) for e, work in self._timed)
        return [dataclasses.replace(event, seconds=each) for event, each in zip(self.kernels, seconds)]

    def _time(self, whole: Sequence[Call]) -> list[tuple[Event, Work | None]]:
        visits: dict[Instruction, Visit] = {}
        spans: dict[Instruction, list[Span]] = defaultdict(list)
        for visit, span in (pair for call in whole for pair in call):
            visits[visit.instruction] = visit
            spans[visit.instruction].append(span)
        describer, nearby = Describer(self._module, self.platform), Sources(self._module)
        moved, found = self._moved(), []
        for instruction, visit in visits.items():
            own, batch = spans[instruction], tuple(moved.get(instruction, ()))
            launches = max(round(len(own) / self.steps / len({span.name for span in own})), 1)
            runs = launches if visit.runs.unknown else min(launches, max(visit.runs.times, 1))
            work = None if batch else describer.work(instruction, visit.computation)
            inside = (self._module.source(each) for each in (instruction, *fused(self._module, instruction)[::-1]))
            source = next((each for each in inside if each.stack), None) or nearby.of(visit, 1)[0]
            start, seconds = own[0].start - whole[0][0][1].start, sum(s.seconds for s in own) / self.steps / runs
            family, dtype = (work.family, work.dtype) if work else ("collectives" if batch else "waiting", "")
            stream = LINKS if batch else COMPUTE
            found.append(
                (Event(instruction.name, stream, start, seconds, 0.0, runs, source, batch, dtype, family), work)
            )
        return found

    def _moved(self) -> dict[Instruction, list[Collective]]:
        """The collectives of each instruction. One that wraps a collective, to start it or to fuse it, has it too."""
        visits = {visit.instruction: visit for visit in walk(self._module)}
        own = {instruction: found for instruction, visit in visits.items() if (found := self._reader.read(visit))}
        inside = {visits[instruction].computation.name: found for instruction, found in own.items()}
        wrappers = (i for i in visits if i.opcode not in ("while", "call", "conditional"))
        return {i: inside[name] for i in wrappers for name in callees(i) if name in inside} | own
