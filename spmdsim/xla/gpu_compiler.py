"""XLA's GPU compiler on a machine with no GPU.

The compiler is in JAX's CUDA plugin. It needs no driver and none of NVIDIA's libraries until it generates code, which
comes after every decision about collectives. Given a description of a chip, it compiles for any number of them.

A JAX that finds the plugin and no card complains at every start. So `install` puts it in a folder of its own, which
only our child process looks in. A plugin that the environment has already is used instead.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from spmdsim.compiler.options import GPUS_IN_A_NODE
from spmdsim.errors import InputError, UnsupportedError

H100 = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version { major: 13 }
    dnn_version_info { major: 9 minor: 10 }
    gpu_device_info {
        cuda_compute_capability { major: 9 }
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
        l2_cache_size: 52428800  device_memory_size: 84929347584  memory_bandwidth: 3352320000000
    }
"""
"""An H100 SXM, as XLA's GpuTargetConfigProto."""

KERNEL_CHOOSERS = ("autotuner", "config-assigner")
"""The pass that times kernels on a card, by its older and its newer name. It changes no collective."""


class Plugin(NamedTuple):
    """The plugin as one environment sees it: the `version` that its jaxlib needs, and our `folder` for it."""

    version: str
    folder: str
    found: bool

    @property
    def packages(self) -> list[str]:
        return [f"jax-cuda13-pjrt=={self.version}", f"jax-cuda13-plugin=={self.version}"]


def topology(devices: int) -> dict[str, str]:
    """What `jax.experimental.topologies` needs to make at least that many compile-only devices.

    Each node is a slice of its own, since NVLink ends at the node.
    """
    nodes = -(-devices // GPUS_IN_A_NODE)
    return {"platform": "cuda", "target_config": H100, "topology": f"{nodes}x1x{GPUS_IN_A_NODE}"}


def require(plugin: Plugin, python: str | None) -> None:
    """`python` is the environment's interpreter, unless that is our own."""
    if not plugin.found:
        command = "spmdsim install-gpu-compiler" + (f" --python {python}" if python else "")
        raise UnsupportedError(
            f"XLA's GPU compiler for jaxlib {plugin.version} is not installed. Run `{command}`: it needs Linux and "
            "400 MB, but no GPU, and leaves your JAX as it is. Or ask for the platform cpu."
        )


def install(plugin: Plugin, python: str) -> None:
    """The folder appears whole or not at all, so an interrupted download is never taken for the compiler."""
    folder = Path(plugin.folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            target = Path(scratch, "plugin")
            options = ["--no-deps", "--only-binary=:all:", "--target", str(target)]
            command = [python, "-m", "pip", "install", *options, *plugin.packages]
            if subprocess.run(command, env=os.environ | {"TMPDIR": scratch}).returncode:
                raise UnsupportedError(
                    f"pip could not install {' and '.join(plugin.packages)}, which exist only for Linux and may "
                    "follow a new jax by some days. "
                    f"If this environment has no pip, give them to its installer with --no-deps --target {folder}."
                )
            shutil.rmtree(folder, ignore_errors=True)
            target.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Set XDG_CACHE_HOME to another place.") from None
