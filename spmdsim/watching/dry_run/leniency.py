"""What JAX refuses on several hosts and allows on one. A dry run lets it pass, and says so at the end."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
from jax._src import array, mesh_utils, pjit

from spmdsim.records.source import Source
from spmdsim.watching.compiles import source_of
from spmdsim.watching.patches import Patches

_READ = "it reads an array that other hosts hold part of. Use multihost_utils.process_allgather, or save with Orbax"
_NUMPY = "it gives jit a NumPy array to split over hosts. Use jax.make_array_from_process_local_data"
_MESH = "its mesh splits an axis of the torus. Use mesh_utils.create_device_mesh with allow_split_physical_axes=True"


class Leniency:
    def __init__(self) -> None:
        self._first: dict[str, Source] = {}

    def sentences(self) -> list[str]:
        return [f"On the cluster the script would fail at {source}: {why}." for why, source in self._first.items()]

    def _note(self, why: str) -> None:
        if why not in self._first:
            self._first[why] = source_of()

    def on_read(self, x: Any) -> None:
        is_here = x.is_fully_addressable or x.is_fully_replicated
        if not (is_here or _READ in self._first or array._process_has_full_value_in_mcjax(x.sharding, x.shape)):
            self._note(_READ)

    def allow(self, patches: Patches) -> None:
        @patches.around(pjit, "_resolve_in_shardings")
        def of_arguments(original: Any, args: Any, shardings: Any) -> Any:
            args = list(args)
            for i, (arg, sharding) in enumerate(zip(args, shardings)):
                if arg.is_np_array and not getattr(sharding, "is_fully_replicated", True) and jax.process_count() > 1:
                    self._note(_NUMPY)
                    args[i] = dataclasses.replace(arg, is_np_array=False)
            return original(args, shardings)

        @patches.around(mesh_utils, "_create_device_mesh_for_nd_torus")
        def on_a_torus(original: Any, *args: Any, **options: Any) -> Any:
            try:
                return original(*args, **options)
            except NotImplementedError:
                mesh = original(*args, **options | {"allow_split_physical_axes": True})
                self._note(_MESH)
                return mesh
