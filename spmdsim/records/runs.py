"""How often something runs: a `scan` of 50 steps around a `while_loop` runs its body 50 times an unknown number."""

from __future__ import annotations

from dataclasses import dataclass

from spmdsim.records.source import Source


@dataclass(frozen=True)
class Runs:
    """`times` is the product of the loops of known length. `unknown` has the line of each other loop around it."""

    times: int = 1
    unknown: tuple[Source, ...] = ()

    @staticmethod
    def stored(count: int | None, known_trips: int | None) -> Runs:
        """A file does not keep the lines of loops."""
        return Runs(count) if count is not None else Runs(1 if known_trips is None else known_trips, (Source(),))

    def in_loop(self, trips: int | None, loop: Source) -> tuple[Runs, Runs]:
        """Those of a loop's condition, which runs once more than its body, and those of the body."""
        if trips is None:
            return (Runs(self.times, (*self.unknown, loop)),) * 2
        return Runs(self.times * (trips + 1), self.unknown), Runs(self.times * trips, self.unknown)
