"""The machine that a dry run is asked to stand in for. This file does not import jax."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from spmdsim._util import limits
from spmdsim._util.settings import settings
from spmdsim.cost import hosts, targets
from spmdsim.errors import InputError, LimitError

_PLATFORMS = {"cuda": "gpu", "rocm": "gpu"}


def checked_machine(target: Any, platform: str | None, devices: Any) -> Any:
    """The target: the one that is named, else the project's, else a usual one of that platform."""
    platform = platform or (None if target else settings().platform)
    platform = platform and _PLATFORMS.get(platform.lower(), platform.lower())
    chosen = target or settings().target or ("h100" if platform == "gpu" else targets.load(None).name)
    chip = targets.load(chosen)
    if platform not in (None, chip.platform):
        raise InputError(f"A dry run on {chip.name} uses the compiler for {chip.platform}. Leave out the platform.")
    if devices is not None:
        if isinstance(devices, bool) or not isinstance(devices, Integral) or devices < 1:
            raise InputError(f"The number of devices must be a positive whole number, not {devices!r}.")
        if int(devices) > (most := limits.DRY_RUN_DEVICES):
            raise LimitError(f"{devices:,} devices are over a dry run's limit of {most:,}. Give fewer.")
        hosts.numbered(chip, int(devices))
    return chosen
