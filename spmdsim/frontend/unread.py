"""The arguments that a function never reads. JAX leaves them out of the module, but they still lie on the devices.

An evaluation step that is handed the whole training state reads the weights, and not the optimizer's moments. Only a
trace still knows how those are sharded, unless their types say it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from spmdsim.frontend import jax_private
from spmdsim.frontend.convention import Slot, is_key
from spmdsim.frontend.program import Unread
from spmdsim.records.collective import packed_bytes
from spmdsim.sharding.notation import format_type


def of_lowered(lowered: Any, traced: Any, slots: Sequence[Slot]) -> tuple[Unread, ...]:
    if not _dropped(lowered.in_tree, slots):
        return ()
    types = jax_private.argument_types(lowered)
    shardings = jax_private.given_shardings(traced) if traced else []
    return tuple(_unread(lowered.in_tree, types, shardings if len(shardings) == len(types) else (), slots))


def of_exported(exported: Any, slots: Sequence[Slot]) -> tuple[Unread, ...]:
    return tuple(_unread(exported.in_tree, exported.in_avals, (), slots))


def _dropped(in_tree: Any, slots: Sequence[Slot]) -> list[int]:
    return sorted(set(range(in_tree.num_leaves)) - {slot.leaf for slot in slots})


def _unread(in_tree: Any, types: Sequence[Any], shardings: Sequence[Any], slots: Sequence[Slot]) -> Iterator[Unread]:
    paths = {leaf: path for path, leaf in jax.tree.leaves_with_path(in_tree.unflatten(range(in_tree.num_leaves)))}
    for leaf in _dropped(in_tree, slots):
        aval, sharding = types[leaf], shardings[leaf] if shardings else None
        is_on_host = "host" in str(getattr(sharding, "memory_kind", sharding))
        if is_on_host or not isinstance(aval, jax.core.ShapedArray) or is_key(aval.dtype) or not aval.ndim:
            continue
        if not all(isinstance(size, int) for size in aval.shape):  # It has a symbolic dimension.
            continue
        if sharding is None and aval.sharding.mesh.are_all_axes_explicit:
            sharding = aval.sharding
        shards = None
        if sharding is not None and sharding.num_devices > 1:
            shards = aval.size // (math.prod(sharding.shard_shape(aval.shape)) or 1)
        name = ("args", "kwargs")[paths[leaf][0].idx] + jax.tree_util.keystr(paths[leaf][1:])
        yield Unread(name, format_type(aval.dtype.name, aval.shape), packed_bytes(aval.size, aval.dtype), shards)
