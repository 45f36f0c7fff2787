"""Quantities as people read them: three significant digits and a unit."""

from __future__ import annotations

import re
from collections.abc import Sequence

from spmdsim._util.terminal import one_line


def format_bytes(count: float) -> str:
    """`1536` is `1.5 KiB`."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def parse_bytes(text: str) -> float | None:
    """`1.5 KiB` is 1536, and `2GB`, `2g` and `2e9` are all the same. None if the text is not a size."""
    parts = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?(?:e[0-9]{1,2})?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if parts is None:
        return None
    return float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " ")


def format_seconds(seconds: float) -> str:
    """`0.00056` is `560 µs`."""
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s")) if seconds else "0 s"


def format_flops(count: float) -> str:
    """`2e12` is `2 TFLOP`."""
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def counted(count: int, noun: str) -> str:
    """`1 device`, `8,192 devices`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed_names(names: Sequence[str], most: int = 8) -> str:
    """`init, step`, or the first few of many."""
    return one_line(", ".join([*names[:most], "..."] if len(names) > most else names))


def _scaled(amount: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while abs(amount) >= step - 0.5 and power < len(units) - 1:
        amount, power = amount / step, power + 1
    return f"{amount:,.0f} {units[power]}" if abs(amount) >= 100 else f"{amount:.3g} {units[power]}"
