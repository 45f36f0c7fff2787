"""What a schedule is made of."""

from __future__ import annotations

from dataclasses import dataclass

from spmdsim.records.collective import Collective
from spmdsim.records.source import Source


@dataclass(frozen=True, slots=True)
class Event:
    """One kernel, one launch of collectives, or one transfer to or from the host."""

    name: str
    stream: str
    """ "compute", "links" or "host"."""
    start: float
    """Seconds from the start of the step to its first run."""
    seconds: float
    """For one run, as is `exposed`."""
    exposed: float
    """How long the compute stream waits for it. Zero for a kernel of that stream."""
    runs: int
    source: Source
    collectives: tuple[Collective, ...] = ()


@dataclass(frozen=True, slots=True)
class Loop:
    """`seconds` is for one of its `iterations`, and `start` is that of the first."""

    start: float
    seconds: float
    iterations: int
    source: Source
