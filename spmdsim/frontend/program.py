"""A module together with all that JAX knows about calling it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from spmdsim.frontend.convention import Convention
from spmdsim.frontend.jax_private import PartitionCallback
from spmdsim.ir import Module
from spmdsim.records.source import Caveat


@dataclass(frozen=True, eq=False)
class Program:
    """`devices` are JAX's, one for each partition id, and are empty for an abstract mesh or a file.

    `jax_meshes` are the meshes that the user wrote. `callbacks` are the host callbacks that the module's custom calls
    refer to by index, and `keepalive` holds what else they point to. `lowered` is the `jax.stages.Lowered` of exactly
    this module, if there is one.

    A dry run knows two more things: the bytes that the script has `kept_alive` on a device beside the arguments, and
    the `cluster`, a `Placement` that says where the device with each id sits.
    """

    module: Module
    convention: Convention
    platform: str = "cpu"
    devices: tuple[Any, ...] = ()
    jax_meshes: tuple[Any, ...] = ()
    callbacks: tuple[Any, ...] = ()
    lowered: Any = None
    caveats: tuple[Caveat, ...] = ()
    keepalive: Any = None
    compiler_options: tuple[tuple[str, Any], ...] = ()
    partition_callbacks: tuple[PartitionCallback, ...] = ()
    kept_alive: int = 0
    cluster: Any = None

    def with_module(self, module: Module) -> Program:
        """For the same function under other shardings."""
        devices = self.devices if module.partitions == self.module.partitions else ()
        return replace(self, module=module, devices=devices, lowered=None)
