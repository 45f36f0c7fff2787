"""Which collectives a chip's compiler lets run beside computation, under the flags that it is given.

    a100       none, unless its latency-hiding scheduler is switched on
    h100       all, unless a flag names some, or the program has one that XLA's estimator does not know
    tpu-v5e    all-gathers and permutes, unless a flag adds another kind

XLA: `IsLHSEnabled` in `gpu_hlo_schedule.cc`. For a TPU it is what its published default flags say.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from spmdsim.compiler.options import Options
from spmdsim.cost.targets import Target

UNKNOWN_TO_THE_ESTIMATOR = frozenset({"ragged_all_to_all", "collective_broadcast"})


class Asynchrony(NamedTuple):
    """Unless it `hides_latency`, a program runs one kernel or collective after another."""

    hides_latency: bool
    synchronous: frozenset[str]
    """The kinds of collective that stop computation even so."""


def asynchrony(chip: Target, options: Options, kinds: Iterable[str]) -> Asynchrony:
    """For a program with collectives of these `kinds`."""
    flags = options.flags
    if chip.platform == "tpu":
        switched = dict(flags.asynchronous_on_tpu)
        kinds = {*chip.synchronous, *switched}
        return Asynchrony(chip.hides_latency, frozenset(kind for kind in kinds if not switched.get(kind)))
    has_estimator = flags.xla_gpu_enable_analytical_sol_latency_estimator and UNKNOWN_TO_THE_ESTIMATOR.isdisjoint(kinds)
    is_on = flags.xla_gpu_enable_latency_hiding_scheduler
    if is_on is None or (not is_on and options.behaviours.latency_hiding_ignores_false):
        is_on = options.is_o1 or (chip.hides_latency and has_estimator)
    is_left_out = "latency-hiding-scheduler" in flags.xla_disable_hlo_passes
    return Asynchrony(is_on and not is_left_out, flags.xla_gpu_disable_async_collectives.union(chip.synchronous))
