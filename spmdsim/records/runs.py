"""How often something runs: a `scan` of 50 steps around a `while_loop` runs its body 50 times an unknown number."""

from __future__ import annotations

from dataclasses import dataclass

from spmdsim.records.source import Source


@dataclass(frozen=True)
class Runs:
    """`times` is the product of the loops of known length.

    `unknown` has each other loop around it: its line, and 1 if this lies in its condition, which runs once more.
    """

    times: int = 1
    unknown: tuple[tuple[Source, int], ...] = ()

    @staticmethod
    def stored(count: int | None, known_trips: int | None) -> Runs:
        """A file does not keep the lines of loops."""
        return Runs(count) if count is not None else Runs(1 if known_trips is None else known_trips, ((Source(), 1),))

    def in_loop(self, trips: int | None, loop: Source) -> list[Runs]:
        """Those of a loop's condition, and those of its body."""
        if trips is None:
            return [Runs(self.times, (*self.unknown, (loop, extra))) for extra in (1, 0)]
        return [Runs(self.times * (trips + extra), self.unknown) for extra in (1, 0)]
