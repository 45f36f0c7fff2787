"""A back end for JAX that is made of Python objects: the target's devices and hosts, as process 0 sees them.

JAX's meshes and shardings ask a device only for its attributes, and lowering asks a client only for its platform. So
they work here as they do there, for any number of devices, with no thread, no card and no network.
"""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import xla_client

from spmdsim.cost import hosts
from spmdsim.cost.limit import memory_limit
from spmdsim.cost.targets import Target
from spmdsim.cost.topology import Placement
from spmdsim.errors import UnsupportedError
from spmdsim.watching.dry_run.ledger import Ledger
from spmdsim.watching.patches import Patches


class _Gpu(NamedTuple):
    compute_capability: str
    core_count: int
    shared_memory_per_block_optin: int


_GPUS = {  # By a word of the device's kind. The figures are those of XLA's descriptions of devices.
    "A100": _Gpu("8.0", 108, 166912),
    "H100": _Gpu("9.0", 132, 232448),
    "H200": _Gpu("9.0", 132, 232448),
    "B200": _Gpu("10.0", 148, 232448),
    "GB200": _Gpu("10.0", 152, 232448),
    "GB300": _Gpu("10.3", 152, 232448),
    "MI350X": _Gpu("gfx950", 256, 163840),
}
_MEGACORES = ("TPU v4", "TPU v5p")  # Their two cores are one device.
_CUDNN = 91500


class Memory(str):
    """jaxlib compares a memory with the name of its kind."""

    @property
    def kind(self) -> str:
        return str(self)


class Device:
    """`facts` are the attributes that only some platforms have, such as a TPU's `coords`."""

    def __init__(self, client: Client, id: int, process: int, kind: str, **facts: Any) -> None:
        self.client, self.id, self.platform, self.device_kind = client, id, client.platform, kind
        self.process_index = self.host_id = self.task_id = process
        self.local_hardware_id = id if process == 0 else None
        self._slice = facts.pop("slice_index", None)
        vars(self).update(facts)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(device, jax.Device)` holds."""
        return xla_client.Device

    @property
    def slice_index(self) -> int:
        """Each node of GPUs is a slice to a hybrid mesh. `jax.make_mesh` refuses several, and is not told."""
        if self._slice is None or (self.platform == "gpu" and sys._getframe(1).f_code.co_name == "make_mesh"):
            raise AttributeError("slice_index")
        return self._slice

    def default_memory(self) -> Memory:
        return Memory("device")

    def memory(self, kind: str) -> Memory:
        return Memory(kind)

    def addressable_memories(self) -> list[Memory]:
        return [Memory(kind) for kind in ("device", "pinned_host", "unpinned_host")]

    def memory_stats(self) -> dict[str, int] | None:
        if self.platform == "cpu":
            return None
        cluster = self.client.cluster
        used, limit = cluster.ledger.on(self), cluster.memory_limit
        sizes = {"bytes_in_use": used, "peak_bytes_in_use": used, "largest_free_block_bytes": max(limit - used, 0)}
        return sizes | {"bytes_limit": limit, "bytes_reservable_limit": limit, "bytes_reserved": 0}

    def __str__(self) -> str:
        return f"{self.client._raw_platform}:{self.id}"

    def __repr__(self) -> str:
        return f"{self.client._raw_platform.capitalize()}Device(id={self.id})"


class Client:
    runtime_type, is_c_api, serialize_with_sdy = "pjrt_ifrt", False, True

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self._raw_platform = cluster, name
        self.platform = "gpu" if name in ("cuda", "rocm") else name
        self.platform_version = f"{name} (a dry run of spmdsim)"
        self.all: list[Device] = []

    def devices(self) -> list[Device]:
        return list(self.all)

    def local_devices(self) -> list[Device]:
        return [device for device in self.all if device.process_index == 0]

    def device_count(self) -> int:
        return len(self.all)

    def local_device_count(self) -> int:
        return len(self.local_devices())

    def process_index(self) -> int:
        return 0

    def live_arrays(self) -> list[Any]:
        return []

    def heap_profile(self) -> bytes:
        return b""

    def make_python_callback_from_host_send_and_recv(self, callback: Any, *_: Any) -> Any:
        return callback

    def compile_and_load(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("A dry run's devices cannot run anything. Use its arrays and meshes inside the block.")


class Cluster:
    """It is built when the script first asks for a device, since the script may yet say how many it wants."""

    def __init__(self, target: Target, devices: int | None, ledger: Ledger) -> None:
        self.target, self._devices, self.ledger = target, devices, ledger

    @cached_property
    def size(self) -> int:
        """As given; else the slice in the target's name; else the host devices that were asked for; else one host."""
        shape = self.target.slice_shape if self.target.kind == "torus" else None
        named = shape and math.prod(shape) * (2 if self.target.cores else 1)
        return self._devices or named or _host_devices() or hosts.devices_per_host(self.target, 8)

    @cached_property
    def environment(self) -> dict[str, str]:
        """As it is when JAX starts its back end. A memory fraction that the script sets later has no effect."""
        return dict(os.environ)

    @cached_property
    def memory_limit(self) -> int:
        return memory_limit(self.target, self.environment).bytes

    @cached_property
    def placement(self) -> Placement:
        return hosts.numbered(self.target, self.size)

    @cached_property
    def client(self) -> Client:
        target, kind = self.target, self.target.device_kind or self.target.name
        name = "tpu" if target.platform == "tpu" else "rocm" if "AMD" in kind else "cuda"
        client, per_host = Client(self, name), hosts.devices_per_host(target, self.size)
        facts = self._of_tpu if name == "tpu" else self._of_gpu
        for id, site in enumerate(self.placement.coordinates.tolist()):
            client.all.append(Device(client, id, id // per_host, kind, slice_index=site[0], **facts(site)))
        return client

    @property
    def hosts(self) -> int:
        return self.client.all[-1].process_index + 1

    def _of_tpu(self, site: Sequence[int]) -> dict[str, Any]:
        rank = len(self.placement.slice_shape)
        return {
            "coords": [*site[1 : 1 + rank], 0, 0][:3],
            "core_on_chip": site[-1] if self.target.cores else 0,
            "num_cores": 2 if self.target.device_kind in _MEGACORES else 1,
        }

    def _of_gpu(self, site: Sequence[int]) -> dict[str, Any]:
        known = _GPUS.keys() & set(re.split("[ -]", self.target.device_kind))
        return _GPUS[min(known, default="H100")]._asdict()

    def _backends(self) -> dict[str, Client]:
        self.memory_limit  # noqa: B018  The allocator's settings are read now.
        cpu = Client(self, "cpu")
        cpu.all += [Device(cpu, id, 0, "cpu") for id in range(_host_devices() or 1)]
        return {"cpu": cpu, self.client._raw_platform: self.client}

    def stand_in(self, patches: Patches) -> None:
        """JAX's real back ends are not started, or are put aside."""
        backends: dict[str, Client] = {}
        patches.replace(xla_bridge, "_backends", backends)
        patches.replace(xla_bridge, "backends_are_initialized", lambda: False)  # No setting comes too late.

        @patches.around(xla_bridge, "_discover_and_register_pjrt_plugins")
        def start(_: Any) -> None:
            """Looking for plugins is the first thing that JAX does when it needs a back end."""
            if not backends:
                backends.update(self._backends())

        @patches.around(xla_bridge, "_get_backend_uncached")
        def get_backend(original: Callable[[Any], Any], platform: Any = None) -> Any:
            return original(platform or self.client._raw_platform)

        patches.silence(distributed.State, "initialize", "shutdown")
        patches.replace(distributed.global_state, "client", _Coordinator())
        patches.replace(distributed.global_state, "preemption_sync_manager", _Coordinator())

        @patches.of_module("jax._src.cudnn.fused_attention_stablehlo")
        def have_cudnn(attention: Any) -> None:
            if self.target.platform == "gpu":
                patches.replace(attention, "check_cudnn_version", lambda: _CUDNN)

        @patches.of_module("jax.experimental.multihost_utils")
        def agree(multihost_utils: Any) -> None:
            """Every host is taken to hold what this one does, so a broadcast must not add up the copies."""

            @patches.around(multihost_utils, "_psum")
            def of_one_host(psum: Any, by_host: Any) -> Any:
                return psum(jax.tree.map(lambda x: x[:1], by_host))

            patches.silence(multihost_utils, "assert_equal")


def _host_devices() -> int | None:
    flag = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    configured = jax.config.values["jax_num_cpu_devices"]
    return configured if configured > 0 else int(flag[-1]) if flag else None


class _Coordinator:
    """What `jax.distributed` connects to. The other hosts are always there already, and nothing is ever preempted."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def key_value_set(self, key: str, value: Any, allow_overwrite: bool = False) -> None:
        self._values[key] = value

    def blocking_key_value_get(self, key: str, timeout_in_ms: int = 0) -> Any:
        if key not in self._values:
            raise jax.errors.JaxRuntimeError(f"NOT_FOUND: in a dry run, no other host has set {key}")
        return self._values[key]

    def key_value_dir_get(self, prefix: str) -> list[tuple[str, Any]]:
        return [(key, value) for key, value in self._values.items() if key.startswith(prefix)]

    def key_value_delete(self, key: str) -> None:
        self._values.pop(key, None)

    def wait_at_barrier(self, *_: Any, **__: Any) -> None:
        pass

    def get_live_nodes(self, processes: Sequence[int]) -> dict[int, int]:
        return dict.fromkeys(processes, 0)

    def reached_sync_point(self, step: int) -> bool:
        return False

    key_value_set_bytes, key_value_dir_get_bytes = key_value_set, key_value_dir_get
    key_value_try_get = key_value_try_get_bytes = blocking_key_value_get_bytes = blocking_key_value_get
