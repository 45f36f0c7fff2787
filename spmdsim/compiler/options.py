"""Which XLA is simulated: its release, its back end, its machine, and the flags that it is given.

Options(behaviours, "gpu", Flags.of({"xla_gpu_all_reduce_combine_threshold_bytes": 1 << 20}))
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spmdsim.compiler.flags import Flags
from spmdsim.compiler.versions import Behaviours

PLATFORMS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}
"""The pipeline for each of JAX's names of a platform."""

GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Options:
    """`given` has every flag from JAX's config, `jax.jit` and `compiler_options`, to hand to the real XLA.

    `environment` has, for each platform, the flags that the environment held when the prediction was asked for.
    """

    behaviours: Behaviours
    platform: str = "cpu"
    flags: Flags = dataclasses.field(default_factory=Flags)
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    environment: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict, compare=False)
    nvlink_domain: int = GPUS_IN_A_NODE
    """How many GPUs NVLink joins."""

    def on(self, platform: str) -> Options:
        flags = Flags.of({**self.environment.get(platform, {}), **self.given})
        return dataclasses.replace(self, platform=platform, flags=flags)
