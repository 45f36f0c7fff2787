"""The answer that the terminal and the report both open with, in words and figures that either can lay out.

    step     3.97 s, at 56% of the chip's peak FLOP/s
    memory   fits: 11.2 GiB of 59.4 GiB
    bound    computation: 80% of the step, mostly matmuls; 20% waits for collectives
    change   Give jax.jit out_shardings. The step falls by 12%.

Then come the dearest lines of the user's code, each with its computation and its communication.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spmdsim.analysis.names import place, place_key
from spmdsim.cost.estimate import Cost
from spmdsim.cost.events import Event, line_of
from spmdsim.records.collective import Collective
from spmdsim.records.finding import Finding, Findings
from spmdsim.records.source import Source
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.records.wording import action

GOOD, DOUBTFUL, BAD = "good", "doubtful", "bad"
_MENTIONED = 0.1  # A smaller share of a line's time is not named.
_NEGLIGIBLE = 0.005
_ROLES = {
    "argument": "arguments",
    "result": "results",
    "temporary": "temporaries",
    "kept alive": "the script's other arrays",
}


class Fact(NamedTuple):
    label: str
    text: str
    tone: str = ""


@dataclass(eq=False)
class DearLine:
    """One line of the user's code, in all layers and passes. `waiting` is for transfers that nothing hides."""

    sources: list[Source] = field(default_factory=list)
    computing: float = 0.0
    waiting: float = 0.0
    collectives: list[Collective] = field(default_factory=list)
    parts: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting

    @property
    def where(self) -> str:
        return place(list(dict.fromkeys(self.sources)))

    @property
    def what(self) -> str:
        """Its dearest kernels and collectives."""
        ranked = sorted(self.parts, key=self.parts.__getitem__, reverse=True)
        return ", ".join(
            name for name in ranked[:3] if name == ranked[0] or self.parts[name] > _MENTIONED * self.seconds
        )


def dearest_lines(cost: Cost, skip: frozenset[str]) -> list[DearLine]:
    """They add up to the step. `skip` names the helpers whose callers' lines are shown."""
    lines: dict[Hashable, DearLine] = defaultdict(DearLine)
    seen: dict[Source, tuple[Source, DearLine]] = {}

    def line_at(source: Source) -> DearLine:
        if source not in seen:
            outside = source.skipping(skip)
            seen[source] = outside, lines[place_key(outside)]
            seen[source][1].sources.append(outside)
        return seen[source][1]

    for event in cost.schedule.events:
        for c in event.collectives:
            line, waiting = line_at(c.source), cost.exposed_of(c)
            line.collectives.append(c)
            line.waiting += waiting
            line.parts[action(c)] += waiting
        if not event.collectives:
            line, is_kernel = line_at(event.source), event.stream == "compute"
            seconds = event.delay
            line.computing += seconds if is_kernel else 0
            line.waiting += 0 if is_kernel else seconds
            name = event.family if event.family == "attention" else event.name  # Its kernels have long names.
            line.parts[f"{event.dtype} {name}".strip()] += seconds
    return sorted((line for line in lines.values() if line.seconds), key=lambda line: -line.seconds)


def facts(cost: Cost, found: Findings) -> list[Fact]:
    return [Fact("step", _step(cost)), _memory(cost), Fact("bound", _bound(cost)), _change(cost, found)]


def _step(cost: Cost) -> str:
    share = f", at {cost.utilization:.0%} of the chip's peak FLOP/s" if cost.utilization >= _NEGLIGIBLE else ""
    return format_seconds(cost.step_seconds) + share + ("" if cost.mfu is None else f" (MFU {cost.mfu:.0%})")


def _memory(cost: Cost) -> Fact:
    tone = BAD if not cost.fits else DOUBTFUL if cost.is_close_call else GOOD
    roles = [(role, size) for role, size in cost.memory.by("role").items() if size > _MENTIONED * cost.peak_memory]
    parts = ", ".join(f"{size / cost.peak_memory:.0%} {_ROLES.get(role, role)}" for role, size in roles[:3])
    return Fact("memory", f"{cost._verdict()}. The peak is {format_bytes(cost.peak_memory)}: {parts}", tone)


def _bound(cost: Cost) -> str:
    if not cost.step_seconds:
        return "nothing: the program does no work"
    shares = [
        (seconds, name, detail) for name, seconds, detail in _streams(cost) if seconds > _NEGLIGIBLE * cost.step_seconds
    ]
    return "; ".join(
        f"{name} {seconds / cost.step_seconds:.0%}" + (f", mostly {detail}" if rank == 0 else "")
        for rank, (seconds, name, detail) in enumerate(sorted(shares, reverse=True))
    )


def _streams(cost: Cost) -> Iterator[tuple[str, float, str]]:
    """What the step's time goes to, and the largest part of each."""
    names = {"compute": "computation", "links": "waiting for collectives", "host": "waiting for the host"}
    for stream, name in names.items():
        parts: Counter[str] = Counter()
        for event in cost.schedule.events:
            if event.stream == stream:
                parts[_kind_of(event)] += event.delay  # type: ignore[assignment]
        if parts:
            yield name, parts.total(), parts.most_common(1)[0][0]


def _kind_of(event: Event) -> str:
    if event.is_memory_bound and event.family == "matmuls":
        return "matmuls that wait for the chip's memory"
    return action(event.collectives[0]) if event.collectives else event.family or event.name


def best(cost: Cost, found: Findings) -> Finding | None:
    """The one that saves most memory if the step does not fit, and else most time."""
    helpful = (f for f in found if cost.fits or f.memory_saved >= _MENTIONED * -cost.margin)
    return max(helpful, key=lambda f: (0 if cost.fits else f.memory_saved, f.seconds_saved), default=None)


def _change(cost: Cost, found: Findings) -> Fact:
    if (finding := best(cost, found)) is None:
        what = "none to suggest" if cost.fits else "To fit, use more devices, a smaller batch or more jax.checkpoint"
        return Fact("change", f"{what}. spmdsim sweep compares other meshes and batches")
    savings = {
        "the step": finding.seconds_saved / (cost.step_seconds or 1),
        "the peak": finding.memory_saved / (cost.peak_memory or 1),
    }
    gains = " and ".join(f"{share:.0%} of {what}" for what, share in savings.items() if share >= _NEGLIGIBLE)
    first = re.split(r"(?<=[a-z)][.:])\s", finding.fix.partition("\n")[0], maxsplit=1)[0].rstrip(".:")
    if not finding.argument and finding.source.stack and not re.search(r"\w:\d", first):
        first = f"At {line_of(finding.source)}: {first[0].lower()}{first[1:]}"
    gain = f". That saves {'' if finding.tried else 'up to '}{gains}" if gains else ""
    return Fact("change", first + gain, DOUBTFUL)
