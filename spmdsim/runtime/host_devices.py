"""Forcing JAX to see one CPU as many devices."""

from __future__ import annotations

import operator
from numbers import Integral

from spmdsim._util import jax_version, limits
from spmdsim.errors import InputError, LimitError


def force_host_devices(count: int) -> None:
    """Makes JAX start with `count` CPU devices. Call it before anything asks JAX for a device or makes an array.

    They are then JAX's default devices, on a machine with a GPU too, whose memory it leaves alone.
    It overrides `--xla_force_host_platform_device_count` in XLA_FLAGS, and leaves the other flags alone. If JAX has
    already started with at least that many, it only makes them the default.
    """
    import jax

    jax_version.check()
    check_device_count(count)
    try:
        for number in (count + 1, count):  # Once JAX has started, it refuses any number but the one that it has.
            jax.config.update("jax_num_cpu_devices", operator.index(number))
        jax.config.update("jax_platforms", "cpu")
    except RuntimeError:
        if (present := len(jax.devices("cpu"))) < count:
            raise InputError(
                f"It is too late to force {count} host devices: JAX has already started with {present}. "
                "Call spmdsim.force_host_devices before the first array is made (in a notebook, restart the kernel), "
                "or use a jax.sharding.AbstractMesh, which needs no devices."
            ) from None
        if jax.default_backend() != "cpu":
            jax.config.update("jax_platform_name", "cpu")
            jax.clear_caches()


def check_device_count(count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"The number of host devices must be a positive whole number, not {count!r}.")
    if count > limits.HOST_DEVICES:
        raise LimitError(
            f"{count} host devices are over the limit of {limits.HOST_DEVICES}. "
            "Prediction needs no devices: use a jax.sharding.AbstractMesh."
        )
