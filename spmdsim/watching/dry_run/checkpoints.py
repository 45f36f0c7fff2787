"""Orbax's checkpoints, and JAX's own. Both write from native code, where the overlay does not reach.

They save nothing, and so never remove an older checkpoint either. What Orbax was given is remembered, for a script
that goes back to its best step. From a real checkpoint, large arrays are restored as placeholders.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from spmdsim.watching.dry_run.overlay import Overlay, full_name, is_remote
from spmdsim.watching.patches import Patches

_ORBAX = "orbax.checkpoint."
_KEY_FILE = "_METADATA"  # By this name Flax knows a checkpoint of Orbax's.
_READ_FOR_REAL = 1 << 16  # The elements of the largest array that is really read from a checkpoint.


def hold_back(patches: Patches, overlay: Overlay) -> None:
    _orbax(patches, overlay)
    _array_serialization(patches, overlay.note)


def _orbax(patches: Patches, overlay: Overlay) -> None:
    saved: dict[str, Any] = {}

    def remember(directory: Any, given: Any) -> None:
        """Scripts list their checkpoints, rename them and put files in them. So each has a folder, with its key."""
        overlay.note(directory)
        if not is_remote(directory):
            for item in given if _is_composite(given) else ("",):
                os.makedirs(os.path.join(directory, item), exist_ok=True)
            full = overlay.covered(file := os.path.join(directory, _KEY_FILE))
            Path(overlay.prepared(full) if full else file).write_text(f"checkpoint {len(saved)} of a dry run")
        saved[key_of(directory)] = _remembered(given)

    def key_of(directory: Any) -> str:
        file = os.path.join(directory, _KEY_FILE)
        return Path(file).read_text() if os.path.isfile(file) else full_name(directory)

    def save(_: Any, checkpointer: Any, directory: Any, *args: Any, **options: Any) -> None:
        remember(directory, _given(args, options))

    @patches.of_module(_ORBAX + "_src.checkpointers.checkpointer")
    def at_once(module: Any) -> None:
        patches.around(module.Checkpointer, "save")(save)

        @patches.around(module.Checkpointer, "restore")
        def restore(original: Any, checkpointer: Any, directory: Any, *args: Any, **options: Any) -> Any:
            if (key := key_of(directory)) in saved:
                return _restored(saved[key], _given(args, options))
            return original(checkpointer, directory, *args, **options)

    @patches.of_module(_ORBAX + "_src.checkpointers.async_checkpointer")
    def in_the_background(module: Any) -> None:
        patches.around(module.AsyncCheckpointer, "save")(save)

    @patches.of_module(_ORBAX + "checkpoint_manager")
    def by_step(module: Any) -> None:
        @patches.around(module.CheckpointManager, "save")
        def save_step(_: Any, manager: Any, step: int, *args: Any, force: bool = False, **options: Any) -> bool:
            if is_due := bool(force or manager.should_save(step)):
                given = _given(args, options)
                if not _is_composite(given):
                    items = given if manager._default_item.get() is False else {module.DEFAULT_ITEM_NAME: given}
                    given = module.args_lib.Composite(**items)
                remember(manager._get_write_step_directory(step, manager.directory), given)
                manager._add_checkpoint_info(step, options.get("metrics"))  # or every later step would be due
            return is_due

    @patches.of_module(_ORBAX + "experimental.v1._src.saving.execution")
    def by_function(module: Any) -> None:
        @patches.around(module, "save_checkpointables_impl")
        def save_tree(_: Any, path: Any, *args: Any, **options: Any) -> Any:
            overlay.note(path)
            return _Done()

    @patches.of_module(_ORBAX + "_src.serialization.serialization")
    def restoring(module: Any) -> None:
        @patches.around(module, "_read_and_create_array")
        async def read(original: Any, stored: Any, **options: Any) -> Any:
            shape, dtype = options["global_shape"], options["dtype"] or stored.dtype.numpy_dtype
            if (made := _unread(shape, dtype, options["sharding"])) is None:
                return await original(stored, **options)
            return (made, 0) if hasattr(module, "DeserializationResult") else made


class _Done:
    """Orbax's answer to a save that goes on in the background."""

    def result(self, timeout: float | None = None) -> None:
        pass


def _given(args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """What is to be saved, or to be restored into, however it was passed."""
    return next((x for x in (*args[:1], *map(options.get, ("args", "item", "items"))) if x is not None), None)


def _is_orbaxs(x: Any) -> bool:
    return any(kind.__name__ == "CheckpointArgs" for kind in type(x).__mro__)


def _is_composite(x: Any) -> bool:
    return _is_orbaxs(x) and hasattr(x, "keys")


def _tree_of(given: Any) -> Any:
    return getattr(given, "item", None) if _is_orbaxs(given) else given


@dataclasses.dataclass(frozen=True)
class _Stored:
    """An array in a checkpoint. It takes none of a device's memory, and outlives a donation."""

    on_the_host: Any
    sharding: Any


def _remembered(given: Any) -> Any:
    import jax

    from spmdsim.watching.dry_run.transfers import moved

    def stored(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return _Stored(moved(x, x.sharding.with_memory_kind("pinned_host")), x.sharding)

    if _is_composite(given):
        return type(given)(**{name: _remembered(each) for name, each in given.items()})
    return jax.tree.map(stored, _tree_of(given))


def _restored(saved: Any, given: Any) -> Any:
    """In the structure and the shardings that are asked for, or else as nested dicts, sharded as they were."""
    import jax
    from orbax.checkpoint.tree import serialize_tree

    from spmdsim.watching.dry_run.transfers import moved

    def restored(path: Any, like: Any) -> Any:
        x = leaves.get(jax.tree_util.keystr(path, simple=True, separator="/"), like)
        return moved(x.on_the_host, getattr(like, "sharding", None) or x.sharding) if isinstance(x, _Stored) else x

    if _is_composite(saved):
        wanted = dict(given.items()) if given else dict.fromkeys(saved.keys())
        return type(saved)(**{name: _restored(saved[name], each) for name, each in wanted.items()})
    leaves = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(saved)}
    if (wanted := _tree_of(given)) is None:
        wanted = saved if jax.tree_util.all_leaves([saved]) else serialize_tree(saved, keep_empty_nodes=True)
    return jax.tree.map_with_path(restored, wanted)


def _array_serialization(patches: Patches, note: Callable[..., None]) -> None:
    @patches.of_module("jax.experimental.array_serialization.pytree_serialization")
    def of_pytrees(module: Any) -> None:
        patches.around(module, "_save")(lambda _, data, directory, **options: note(directory))

    @patches.of_module("jax.experimental.array_serialization.tensorstore_impl")
    def of_arrays(module: Any) -> None:
        @patches.around(module, "async_serialize")
        async def save(_: Any, array: Any, tensorstore_spec: Any, *args: Any, **options: Any) -> None:
            store = tensorstore_spec["kvstore"]
            note(store.get("path", "") if isinstance(store, dict) else store)

        @patches.around(module, "_create_async_array_from_callback")
        async def read(original: Any, shape: Any, dtype: Any, sharding: Any, callback: Any) -> Any:
            made = _unread(shape, dtype, sharding)
            return await original(shape, dtype, sharding, callback) if made is None else made


def _unread(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    """A placeholder for a large array of a checkpoint. None for a small one, such as the number of the step."""
    import jax

    from spmdsim.watching.dry_run.transfers import unknown

    return unknown(shape, jax.dtypes.canonicalize_dtype(dtype), sharding) if math.prod(shape) > _READ_FOR_REAL else None
