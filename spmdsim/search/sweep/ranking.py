"""What `sweep` returns: the choices that fit, fastest first, and the rest with their reasons."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, overload

from spmdsim._util.terminal import one_line, printable
from spmdsim.cost.estimate import Cost
from spmdsim.cost.targets import Target
from spmdsim.records.columns import aligned
from spmdsim.records.source import Caveat
from spmdsim.records.units import counted, format_bytes, format_seconds, listed_names

Choice = Mapping[str, Any]


class Planned(Protocol):
    """What a sweep asks of a `Plan`."""

    @property
    def caveats(self) -> Sequence[Caveat]: ...
    def cost(self, target: Any) -> Cost: ...


PlanT = TypeVar("PlanT", bound=Planned)


@dataclass(frozen=True, eq=False, repr=False)
class Candidate(Generic[PlanT]):
    """`reason` says why it is not ranked. One that could not be predicted has no `plan` and no `cost`."""

    choice: Choice
    plan: PlanT | None = None
    cost: Cost | None = None
    reason: str | None = None
    tokens: float | None = None
    """In one step, on all devices."""

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.cost.step_seconds if self.tokens and self.cost and self.cost.step_seconds else None

    @property
    def label(self) -> str:
        return " ".join(f"{name}={_shown(value)}" for name, value in self.choice.items())

    def to_json(self) -> dict[str, Any]:
        choice = {name: _plain(value) for name, value in self.choice.items()}
        if self.plan is None or self.cost is None:
            return {"choice": choice, "reason": self.reason}
        figures = ("step_seconds", "compute_seconds", "communication_seconds", "peak_memory", "bytes_sent")
        return {
            "choice": choice,
            "reason": self.reason,
            **{name: getattr(self.cost, name) for name in figures},
            **({"tokens_per_second": self.tokens_per_second} if self.tokens else {}),
            "placement": str(self.cost.placement),
            "unpriced": list(self.cost.unpriced),
            "caveats": [str(caveat) for caveat in self.plan.caveats],
        }

    def __repr__(self) -> str:
        cost = self.cost
        priced = f"{format_seconds(cost.step_seconds)}, {format_bytes(cost.peak_memory)}" if cost else ""
        return printable(f"{self.label}: {'; '.join(filter(None, (priced, self.reason)))}")


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Sequence[Candidate[PlanT]]):
    """The candidates that fit, best first. `rest` has those that do not, smallest first, then those that failed."""

    _ranked: tuple[Candidate, ...]
    rest: tuple[Candidate, ...]
    target: str
    memory_limit: int
    per: str | None
    _label: str

    @staticmethod
    def of(candidates: Sequence[Candidate], target: Target, memory_limit: int, per: str | None) -> Ranking:
        def slowness(c: Candidate) -> float:
            return seconds_per(c, per) / (1 if per else c.tokens or 1)

        ranked = sorted((c for c in candidates if not c.reason), key=lambda c: (slowness(c), _peak(c)))
        rest = sorted((c for c in candidates if c.reason), key=_peak)
        return Ranking(tuple(ranked), tuple(rest), target.name, memory_limit, per, target.label)

    def __len__(self) -> int:
        return len(self._ranked)

    @overload
    def __getitem__(self, index: int) -> Candidate[PlanT]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        if not self._ranked and not isinstance(index, slice):
            raise IndexError(f"No choice is ranked. Print the result to see why. {self.rest[0]!r}")
        return self._ranked[index]

    def to_json(self) -> dict[str, Any]:
        return {
            "estimate": True,
            **{name: getattr(self, name) for name in ("target", "memory_limit", "per")},
            "ranked": [candidate.to_json() for candidate in self],
            "rest": [candidate.to_json() for candidate in self.rest],
        }

    def __repr__(self) -> str:
        everything = (*self, *self.rest)
        head = (
            f"Estimates for {self._label}: {len(self)} of {counted(len(everything), 'choice')} "
            f"can run within {format_bytes(self.memory_limit)}."
        )
        names = list(dict.fromkeys(name for candidate in everything for name in candidate.choice))
        rates = ["tokens/s"] if any(candidate.tokens for candidate in everything) else []
        figures = ["step", *([f"per {self.per}"] if self.per else []), *rates, "compute", "sent", "peak"]
        rows = [["", *names, *figures, ""]]
        for rank, candidate in enumerate((each for each in everything if each.cost), 1):
            values = [_shown(candidate.choice[name]) if name in candidate.choice else "" for name in names]
            place = "" if candidate.reason else f"{rank}."
            rows.append([place, *values, *self._figures(candidate), candidate.reason or ""])
        table = aligned(rows, ">" * (len(rows[0]) - 1), gap=2) if len(rows) > 1 else []
        parts = [head], table, _failures(self.rest), _doubts(everything)
        return printable("\n\n".join("\n".join(lines) for lines in parts if lines))

    def _figures(self, candidate: Candidate) -> list[str]:
        cost = candidate.cost
        assert cost
        times = [cost.step_seconds, *([seconds_per(candidate, self.per)] if self.per else [])]
        rates = [f"{candidate.tokens_per_second or 0:,.0f}"] if candidate.tokens else []
        sizes = map(format_bytes, (cost.bytes_sent, cost.peak_memory))
        return [*map(format_seconds, times), *rates, format_seconds(cost.compute_seconds), *sizes]


def _failures(candidates: Iterable[Candidate]) -> list[str]:
    """A row for each error. Two that differ only in their numbers are the same, and the first is shown."""
    alike: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        if candidate.cost is None:
            alike.setdefault(re.sub(r"(?<![:\d])\d+", "", candidate.reason or ""), []).append(candidate)
    rows = []
    for first, *others in alike.values():
        also = f" (also {listed_names([other.label for other in others], 4)})" if others else ""
        rows.append(f"{first.label}{also}: {first.reason}")
    return rows


def seconds_per(candidate: Candidate, per: str | None) -> float:
    assert candidate.cost
    return candidate.cost.step_seconds / (float(candidate.choice[per]) if per else 1)


def _peak(candidate: Candidate) -> float:
    return candidate.cost.peak_memory if candidate.cost else math.inf


def _doubts(candidates: Iterable[Candidate]) -> list[str]:
    """What any of the plans guessed, or any of the estimates left out."""
    found: dict[str, None] = {}
    for candidate in candidates:
        if candidate.plan and candidate.cost:
            found |= dict.fromkeys(f"Caveat: {caveat}" for caveat in candidate.plan.caveats)
            found |= dict.fromkeys(f"In these estimates, {note}." for note in candidate.cost.unpriced)
    return list(found)


def _shown(value: Any) -> str:
    """A function, such as a checkpoint's policy, goes by its name."""
    return one_line(str(getattr(value, "__name__", value)))


def _plain(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return _shown(value)
