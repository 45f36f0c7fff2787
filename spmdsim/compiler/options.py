"""Which XLA is simulated: its release, its back end, its machine, and the flags that it is given.

Options(behaviours, "gpu", Flags.of({"xla_gpu_all_reduce_combine_threshold_bytes": 1 << 20}))
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from spmdsim.compiler.flags import OLDER_NAMES, Flags
from spmdsim.compiler.versions import Behaviours

PLATFORMS = {"cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}
"""The pipeline for each of JAX's names of a platform."""

GPUS_IN_A_NODE = 8
_EFFORT_OF_O1 = 0.2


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

    @property
    def is_o1(self) -> bool:
        """Whether a GPU's pipeliner, double buffering and latency-hiding scheduler are on. XLA: `flag_utils.h`."""
        by_effort = self.flags.exec_time_optimization_effort >= _EFFORT_OF_O1
        return self.platform == "gpu" and (self.flags.is_above_o0 or by_effort)

    def pipelining_of(self, kind: str) -> str:
        """For a kind of collective: `on`, `off`, or `explicit` for those alone that are marked."""
        mode = getattr(self.flags, f"xla_gpu_pipeline_{kind}") if self.platform == "gpu" else "off"
        return mode if mode != "default" else "on" if self.is_o1 else "off"

    @property
    def pipelines_offloading(self) -> bool:
        by_flag = self.platform == "gpu" and self.flags.xla_gpu_enable_pipelined_host_offloading
        return by_flag or (self.is_o1 and self.behaviours.o1_pipelines_offloading)

    @property
    def unrolling(self) -> str:
        """`no_unroll`, `double_buffer` or `full_unroll`, or `auto_unroll` to double-buffer loops with collectives."""
        strategy = self.flags.xla_gpu_enable_while_loop_unrolling
        if self.platform != "gpu":
            return "no_unroll"
        if strategy in ("double_buffer", "full_unroll"):
            return strategy
        if self.flags.xla_gpu_enable_while_loop_double_buffering:
            return "double_buffer"
        return strategy if strategy == "auto_unroll" and self.is_o1 else "no_unroll"

    def refused(self) -> Iterator[str]:
        """A sentence for each flag that is simulated, but that only other releases of XLA have."""
        instead = {} if self.behaviours.pipelining_has_modes else {new: old for old, new in OLDER_NAMES.items()}
        if not self.behaviours.has_effort_option:
            instead["exec_time_optimization_effort"] = "optimization_level"
        for name in {**self.environment.get("gpu", {}), **self.given} if self.platform == "gpu" else ():
            if name in instead:
                yield f"XLA in jax {self.behaviours.version} refuses the flag {name}. Use {instead[name]}."
