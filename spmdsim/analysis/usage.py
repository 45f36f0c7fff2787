"""A program's step and peak, what they are made of, and whether they have moved since another program.

Each is a total with its parts, by place and element type. So a change can be laid at the lines that account for it:

    before   model.py:41 bf16  5 ms        after   model.py:41 f32  11 ms
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from spmdsim.errors import InputError

TOLERANCE = 0.05
"""The share of the step or the peak by which it may move, either way, and still be the same."""


class Part(NamedTuple):
    """The `place` is a line or an argument, and is empty in a snapshot. For time spent waiting, `dtype` says why."""

    place: str
    dtype: str
    amount: float


@dataclass(frozen=True)
class Amount:
    """Seconds or bytes. Two can be set against each other only if they have the same `basis`."""

    total: float
    basis: str
    parts: tuple[Part, ...] = ()

    @staticmethod
    def of(total: float, basis: str, parts: Iterable[Part]) -> Amount:
        merged: Counter[tuple[str, str]] = Counter()
        for place, dtype, amount in parts:
            merged[place, dtype] += amount  # type: ignore[assignment]
        return Amount(total, basis, tuple(Part(*key, amount) for key, amount in merged.most_common() if amount))

    def by_dtype(self) -> dict[str, float]:
        return {part.dtype: part.amount for part in Amount.of(0, "", (p._replace(place="") for p in self.parts)).parts}


def estimated_for(target: str) -> str:
    return f"estimated for {target}"


def assigned_on(platform: str) -> str:
    return f"as XLA assigns it on {platform}"


@dataclass(frozen=True)
class Usage:
    """Of one device. `target` names the chip that was asked about, if any."""

    step: Amount | None = None
    peak: Amount | None = None
    target: str = ""


@dataclass(frozen=True)
class Move:
    """True if it is beyond the `tolerance`."""

    before: Amount
    after: Amount
    tolerance: float

    @staticmethod
    def between(before: Amount | None, after: Amount | None, tolerance: float) -> Move | None:
        return Move(before, after, tolerance) if before and after and before.basis == after.basis else None

    @property
    def change(self) -> float:
        return self.after.total - self.before.total

    def __bool__(self) -> bool:
        return abs(self.change) > self.tolerance * self.before.total

    def by_dtype(self) -> dict[str, float]:
        """How much each element type gained, of those that account for some of the change. The largest come first."""
        old, new = self.before.by_dtype(), self.after.by_dtype()
        return self._largest({dtype: new.get(dtype, 0) - old.get(dtype, 0) for dtype in new | old})

    def by_place(self) -> dict[str, float]:
        """The same for each place. A part that has only moved to another line is no change.

        A snapshot has no places. Against one, these are the places that now hold the element types that gained.
        """
        if not any(part.place for part in self.before.parts):
            gained = [dtype for dtype, change in self.by_dtype().items() if change > 0]
            parts = [part for part in self.after.parts if part.dtype in gained]
        else:
            old, new = (_unmatched(*sides) for sides in ((self.before, self.after), (self.after, self.before)))
            parts = [*new, *(part._replace(amount=-part.amount) for part in old)]
        changes: dict[str, float] = {}
        for place, _, amount in parts:
            changes[place] = changes.get(place, 0) + amount
        return self._largest({place: change for place, change in changes.items() if place})

    def _largest(self, changes: dict[str, float]) -> dict[str, float]:
        least = 0.01 * abs(self.change)
        return {
            key: changes[key] for key in sorted(changes, key=lambda k: -abs(changes[k])) if abs(changes[key]) > least
        }


def _unmatched(side: Amount, other: Amount) -> list[Part]:
    """The parts that the `other` side has neither in the same place, nor in a place that this side lacks."""

    def size(part: Part) -> tuple[str, str]:
        return part.dtype, f"{part.amount:.3e}"

    own, same = {(part.place, size(part)) for part in side.parts}, {(p.place, size(p)) for p in other.parts}
    moved = Counter(size(part) for part in other.parts if (part.place, size(part)) not in own)
    left = []
    for part in side.parts:
        if (part.place, size(part)) not in same:
            moved[size(part)] -= 1
            left += [part] if moved[size(part)] < 0 else []
    return left


def checked_tolerance(tolerance: object) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise InputError(f"The tolerance is {tolerance!r}. Give a share from 0 up to 1, such as 0.05 for 5%.")
    return float(tolerance)
