"""What a puzzle's answer may spend. All are measured on the finished program, as the target would run it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from spmdsim.cost.estimate import Cost
from spmdsim.errors import InputError
from spmdsim.records.collective import KINDS
from spmdsim.records.units import format_bytes, format_seconds, parse_bytes

SIZES: dict[str, Callable[[Cost], int]] = {
    "bytes sent": lambda cost: cost.bytes_sent,
    "arguments stored": lambda cost: cost.memory.argument_bytes,
    "peak memory": lambda cost: cost.peak_memory,
}


class Budget(NamedTuple):
    """`spend` says what an answer uses, and whether that is within what is `allowed`."""

    name: str
    allowed: str
    spend: Callable[[Cost], tuple[str, bool]]
    is_of_time: bool = False


def of_bytes(name: str, given: int | str) -> Budget:
    if (most := parse_bytes(str(given))) is None:
        raise InputError(f"{given!r} is not a budget for {name}. Give a size, such as 4096 or '4 KiB'.")

    def spend(cost: Cost) -> tuple[str, bool]:
        used = SIZES[name](cost)
        looks_equal = used != most and format_bytes(used) == format_bytes(most)
        return f"{used:,} B" if looks_equal else format_bytes(used), used <= most

    return Budget(name, format_bytes(most), spend)


def of_collectives(most: int) -> Budget:
    if not isinstance(most, int) or most < 0:
        raise InputError(f"{most!r} is not a budget for collectives. Give a whole number.")
    return Budget(
        "collectives run", str(most), lambda cost: (str(n := sum(c.runs for c in cost.collectives)), n <= most)
    )


def of_time(most: float, plain: Callable[[], Cost]) -> Budget:
    """A share of the plain version's time, so that it does not rest on any one figure of the machine."""
    _require_share(most, "time", "the plain version's")

    def spend(cost: Cost) -> tuple[str, bool]:
        share = cost.step_seconds / plain().step_seconds
        return f"{format_seconds(cost.step_seconds)}, {share:.0%}", share <= most

    return Budget("time", f"{most:.0%} of the plain version's", spend, is_of_time=True)


def of_exposure(most: float) -> Budget:
    """A share of the answer's own communication. It asks for overlap, however much a machine gains by that."""
    _require_share(most, "exposed communication", "all communication")

    def spend(cost: Cost) -> tuple[str, bool]:
        waited = cost.exposed_seconds - cost.slowdown_seconds  # No answer can help the latter.
        share = waited / cost.communication_seconds if cost.communication_seconds else 0
        return f"{share:.0%}", share <= most

    return Budget("exposed communication", f"{most:.0%}", spend, is_of_time=True)


def _require_share(most: float, name: str, whole: str) -> None:
    if not isinstance(most, int | float) or most <= 0:
        raise InputError(f"{most!r} is not a budget for {name}. Give a share of {whole}, such as 0.8.")


def of_kind(only: str) -> Budget:
    if only not in KINDS:
        raise InputError(f"No collective is called {only!r}. Choose from {', '.join(KINDS)}.")

    def spend(cost: Cost) -> tuple[str, bool]:
        kinds = cost.collectives.counts()
        return ", ".join(kinds) or "none", kinds.keys() <= {only}

    return Budget("kinds of collective", only, spend)
