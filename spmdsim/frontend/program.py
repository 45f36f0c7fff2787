"""A module together with all that JAX knows about calling it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spmdsim.frontend.convention import Convention
from spmdsim.frontend.jax_private import PartitionCallback
from spmdsim.ir import Module
from spmdsim.records.source import Caveat


class Unread(NamedTuple):
    """An argument that JAX leaves out of the module, though the caller holds it. `shards` is None if not known."""

    name: str
    type: str
    bytes: int
    shards: int | None


@dataclass(frozen=True, eq=False)
class Program:
    """`devices` are JAX's, one for each partition id, and are empty for an abstract mesh or a file.

    `jax_meshes` are the meshes that the user wrote. `callbacks` are the host callbacks that the module's custom calls
    refer to by index, and `keepalive` holds what else they point to. `lowered` is the `jax.stages.Lowered` of exactly
    this module, if there is one.

    A dry run knows three more things: the bytes that the script has `kept_alive` on a device beside the arguments that
    are read, the `cluster`, a `Placement` that says where the device with each id sits, and the `environment` with
    which the script started JAX.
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
    unread: tuple[Unread, ...] = ()
    kept_alive: int = 0
    cluster: Any = None
    environment: Mapping[str, str] | None = None

    def with_module(self, module: Module) -> Program:
        """For the same function under other shardings."""
        if module.partitions == self.module.partitions:
            return replace(self, module=module, lowered=None)
        unread = tuple(each._replace(shards=None) for each in self.unread)
        return replace(self, module=module, devices=(), lowered=None, unread=unread)
