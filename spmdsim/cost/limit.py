"""How much of a chip's memory a job really gets. XLA: `gpu_helpers.cc` and `GetSchedulerMemoryLimit`.

A TPU's `memory` is what its runtime leaves free. On a GPU, JAX's allocator takes a share. Of an H100's 79.2 GiB:

    before jax 0.12.1                        59.4 GiB, which is 75%
    since then                               the pool starts at 75%, and grows into whatever the card has left
    XLA_PYTHON_CLIENT_MEM_FRACTION=0.9       71.2 GiB, in every release

XLA does not know that share. It compiles against 80% of the card, and above that it gives up overlap and then
rematerializes.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import jax

from spmdsim._util.jax_version import parsed
from spmdsim.compiler.flags import flags_in, words_of_xla_flags
from spmdsim.cost.targets import Target
from spmdsim.errors import InputError

_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_POLICY = "xla_gpu_memory_fraction_policy"
_POOL_GROWS_SINCE = "0.12.1"
_DEFAULT_FRACTION = 0.75
_HIGHEST_FRACTION = 0.98  # An assumption: CUDA's context and NCCL's buffers lie outside the pool.
_COMPILED_FOR = 0.8  # Of the card.
_HEADROOM = 0.02  # Of the card, in a fraction that is suggested.


@dataclass(frozen=True)
class MemoryLimit:
    """The job gets so many `bytes`. If that is a fraction of a `card`, the `variable` can raise it."""

    bytes: int
    compiled_for: int
    """What XLA takes the job to have."""
    card: int | None = None
    variable: str = _FRACTIONS[0]
    unasked: float = math.inf
    """The bytes that the job gets unless it sets the fraction which its target takes for granted."""

    def condition_for(self, peak: int) -> str:
        """The setting without which a peak that is within the limit would not be, if the environment lacks it."""
        return (
            f"{self.variable}={self.bytes / self.card:.3g}" if self.card and self.unasked < peak <= self.bytes else ""
        )

    def fraction_for(self, peak: int) -> float | None:
        """The memory fraction under which a peak that is over the limit would fit, if there is one."""
        if self.card is None or not self.bytes < peak <= self.card * _HIGHEST_FRACTION:
            return None
        return min(math.ceil(100 * (peak / self.card + _HEADROOM)) / 100, _HIGHEST_FRACTION)

    def for_temporaries(self, fixed: int, percent: int) -> int:
        """What XLA allows itself beside the `fixed` arguments and results: so many percent of the rest."""
        return max(self.compiled_for - fixed, 0) * percent // 100


def memory_limit(chip: Target, environment: Mapping[str, str] | None = None) -> MemoryLimit:
    """For a job that starts with this environment, or else with the present one, under the installed jax."""
    if chip.platform != "gpu" or chip.is_limit:
        return MemoryLimit(chip.memory, chip.memory)
    environment = os.environ if environment is None else environment
    variable, fraction = _fraction_in(environment)
    if policy := flags_in(words_of_xla_flags(environment.get("XLA_FLAGS", ""))).get(_POLICY):
        variable, fraction = f"--{_POLICY}", _cap_of(policy)
    if environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":  # It has no pool.
        fraction = 1
    unasked = fraction or (1 if _pool_grows(environment) else _DEFAULT_FRACTION)
    size = int(chip.memory * min(fraction or chip.memory_fraction or unasked, _HIGHEST_FRACTION))
    return MemoryLimit(size, int(chip.memory * _COMPILED_FOR), chip.memory, variable, unasked * chip.memory)


def _cap_of(policy: str) -> float:
    if not (found := re.fullmatch(r"(?:[\d.]+-)?(1|1\.0*|0?\.\d+)(\+?)", policy)):
        raise InputError(f"The flag {_POLICY} is {policy!r}. Write it as 0.75, 0.75+ or 0.75-0.85.")
    return 1 if found[2] else float(found[1])


def _fraction_in(environment: Mapping[str, str]) -> tuple[str, float | None]:
    named = [name for name in _FRACTIONS if environment.get(name)]
    if len(named) > 1:
        raise InputError(f"Both {' and '.join(named)} are set, which JAX refuses on a GPU. Unset one of them.")
    if not named:
        return _FRACTIONS[0], None
    try:
        fraction = float(environment[named[0]])
    except ValueError:
        fraction = math.nan
    may_spill = environment.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true")
    if not (0 < fraction <= 1 or (may_spill and 1 < fraction < math.inf)):
        raise InputError(f"{named[0]} is {environment[named[0]]!r}. Give a share of the card, such as 0.9.")
    return named[0], fraction


def _pool_grows(environment: Mapping[str, str]) -> bool:
    """Only the default allocator's does, and only if it is preallocated."""
    is_default = environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower() in ("default", "bfc")
    preallocates = environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    return is_default and preallocates and parsed(jax.__version__) >= parsed(_POOL_GROWS_SINCE)
