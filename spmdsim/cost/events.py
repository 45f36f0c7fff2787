"""What a schedule is made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from spmdsim.errors import InputError
from spmdsim.records.collective import Collective
from spmdsim.records.source import Source

KEYS = ("line", "scope", "dtype", "family", "op")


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
    """What a collective or a transfer adds to the step, which is `waited` and `slowdown`. Zero for a kernel."""
    runs: int
    source: Source
    collectives: tuple[Collective, ...] = ()
    dtype: str = ""
    """The element type that it computes in, such as "bf16". For a matmul it is that of the operands."""
    family: str = ""
    """The model that priced it, such as "matmuls"."""
    is_measured: bool = False
    """Whether that model was fitted to times from this chip."""
    waited: float = 0.0
    """How long nothing at all is computed because of it."""
    slowdown: float = 0.0
    """What a kernel loses to the collectives that run beside it, or what a collective takes from those kernels."""
    is_memory_bound: bool = False
    """Whether reading and writing the chip's memory would alone take most of a kernel's time."""

    @property
    def lasts(self) -> float:
        return self.seconds + self.slowdown if self.stream == "compute" else self.seconds

    @property
    def delay(self) -> float:
        """What all its runs add to the step. Those of all events add up to it."""
        return self.runs * (self.seconds if self.stream == "compute" else self.exposed)

    @property
    def op(self) -> str:
        return self.name

    @property
    def line(self) -> str:
        return line_of(self.source)

    @property
    def scope(self) -> str:
        return self.source.scope


@dataclass(frozen=True, slots=True)
class Loop:
    """`seconds` is for one of its `iterations`, and `start` is that of the first."""

    start: float
    seconds: float
    iterations: int
    source: Source


def line_of(source: Source) -> str:
    """Such as `model.py:41`, or nothing if it is not known."""
    return str(Source(source.stack)) if source.stack else ""


def seconds_by(events: Iterable[Event], key: str) -> dict[str, float]:
    """The time of all their runs for each value of one of the `KEYS`, longest first."""
    if key not in KEYS:
        raise InputError(f"Time cannot be split by {key!r}. Choose {', '.join(KEYS[:-1])} or {KEYS[-1]}.")
    totals: dict[str, float] = defaultdict(float)
    for event in events:
        totals[getattr(event, key)] += event.seconds * event.runs
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
