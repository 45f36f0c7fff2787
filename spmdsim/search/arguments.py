"""Checks of the numbers that a search is given."""

from __future__ import annotations

import math
from typing import Any

from spmdsim.errors import InputError


def check_positive(name: str, number: Any, *, whole: bool = False, optional: bool = False) -> None:
    if number is None and optional:
        return
    if isinstance(number, bool) or not isinstance(number, int if whole else int | float) or not 0 < number < math.inf:
        raise InputError(f"{name} must be a positive {'whole number' if whole else 'number'}, not {number!r}.")
