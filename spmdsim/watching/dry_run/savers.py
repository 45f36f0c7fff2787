"""Libraries that save in a way of their own.

Some write from native code, or to a bucket, where the overlay does not reach. Others would spell out a placeholder,
which takes as much memory and disk as the real array. Each is patched only if the script imports it.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from spmdsim.watching.dry_run.files import redirected
from spmdsim.watching.dry_run.overlay import Overlay
from spmdsim.watching.patches import Patches

_ORBAX = "orbax.checkpoint."
_READ_FOR_REAL = 1 << 16  # The elements of the largest array that is really read from a checkpoint.


def hold_back(patches: Patches, overlay: Overlay) -> None:
    def note(path: Any, action: str = "writing") -> None:
        overlay.held_back[os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(path)] = action

    patches.add(os.environ, "WANDB_MODE", "disabled")
    _keep_placeholders_small(patches)
    _orbax(patches, note)
    _array_serialization(patches, note)
    _buckets(patches, note)
    _native(patches, overlay, note)


def _keep_placeholders_small(patches: Patches) -> None:
    @patches.of_module("jax")
    def in_numpy(_: Any) -> None:
        import numpy as np

        from spmdsim.watching.dry_run.placeholders import is_large_placeholder, placeholder

        def reduce(x: np.ndarray) -> Any:
            return (placeholder, (x.shape, x.dtype, x.flat[0])) if is_large_placeholder(x) else x.__reduce__()

        patches.add(copyreg.dispatch_table, np.ndarray, reduce)

        @patches.around(np.lib.format, "write_array")
        def write_array(original: Any, file: Any, x: Any, *args: Any, **options: Any) -> None:
            original(file, _cut(x), *args, **options)

    @patches.of_module("flax.serialization")
    def in_flax(serialization: Any) -> None:
        patches.around(serialization, "_ndarray_to_bytes")(lambda original, x: original(_cut(x)))


def _cut(x: Any) -> Any:
    """One element of a placeholder. Any other array as it is."""
    import numpy as np

    from spmdsim.watching.dry_run.placeholders import is_large_placeholder

    return x[(slice(1),) * x.ndim].copy() if is_large_placeholder(x := np.asanyarray(x)) else x


def _orbax(patches: Patches, note: Callable[..., None]) -> None:
    """It saves nothing, so it never removes an older checkpoint either. Large arrays are restored as placeholders."""

    def save(_: Any, checkpointer: Any, directory: Any, *args: Any, **options: Any) -> None:
        note(directory)

    @patches.of_module(_ORBAX + "_src.checkpointers.checkpointer")
    def at_once(module: Any) -> None:
        patches.around(module.Checkpointer, "save")(save)

    @patches.of_module(_ORBAX + "_src.checkpointers.async_checkpointer")
    def in_the_background(module: Any) -> None:
        patches.around(module.AsyncCheckpointer, "save")(save)

    @patches.of_module(_ORBAX + "checkpoint_manager")
    def by_step(module: Any) -> None:
        @patches.around(module.CheckpointManager, "save")
        def save_step(_: Any, manager: Any, step: int, *args: Any, force: bool = False, **options: Any) -> bool:
            if is_due := bool(force or manager.should_save(step)):
                note(manager.directory / str(step))
                manager._add_checkpoint_info(step, options.get("metrics"))  # or every later step would be due
            return is_due

    @patches.of_module(_ORBAX + "experimental.v1._src.saving.execution")
    def by_function(module: Any) -> None:
        @patches.around(module, "save_checkpointables_impl")
        def save_tree(_: Any, path: Any, *args: Any, **options: Any) -> Any:
            note(path)
            return _Done()

    @patches.of_module(_ORBAX + "_src.serialization.serialization")
    def restoring(module: Any) -> None:
        @patches.around(module, "_read_and_create_array")
        async def read(original: Any, stored: Any, **options: Any) -> Any:
            shape, dtype = options["global_shape"], options["dtype"] or stored.dtype.numpy_dtype
            if (made := _unread(shape, dtype, options["sharding"])) is None:
                return await original(stored, **options)
            return (made, 0) if hasattr(module, "DeserializationResult") else made


def _array_serialization(patches: Patches, note: Callable[..., None]) -> None:
    """JAX's own checkpoints, likewise."""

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


class _Done:
    """Orbax's answer to a save that goes on in the background."""

    def result(self, timeout: float | None = None) -> None:
        pass


def _buckets(patches: Patches, note: Callable[..., None]) -> None:
    """`etils.epath`, on which Orbax and most loggers are built, reaches gs:// and s3:// paths."""

    @patches.of_module("etils.epath.backend")
    def remote(backend: Any) -> None:
        for kind in (type(backend.tf_backend), type(backend.fsspec_backend)):
            patches.silence(kind, "makedirs", "mkdir")
            patches.around(kind, "rmtree", "remove")(lambda _, self, path, **options: note(path, "removing"))
            patches.around(kind, "rename", "replace", "copy")(lambda _, self, path, dst, *a, **options: note(dst))

            @patches.around(kind, "open")
            def open_file(original: Any, self: Any, path: Any, mode: str) -> Any:
                if set(mode).isdisjoint("wax+"):
                    return original(self, path, mode)
                note(path)
                return open(os.devnull, mode.replace("x", "w"))


def _native(patches: Patches, overlay: Overlay, note: Callable[..., None]) -> None:
    def to_the_overlay(module: str, function: str, writes: Callable[..., bool] = lambda *_, **__: True) -> None:
        """For a function whose first argument is a path. What would go to a bucket goes to the scratch folder."""

        def call(original: Any, path: Any, *args: Any, **options: Any) -> Any:
            place = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
            if "://" in place and writes(*args, **options):
                note(place)
                path = os.path.join(tempfile.mkdtemp(), "remote")
            elif place and "://" not in place and not place.startswith((":", "file:")):  # The last are SQLite's.
                found = redirected(overlay, place, writes(*args, **options), keep=True)
                path = os.fsencode(found) if isinstance(path, bytes) else found
            return original(path, *args, **options)

        patches.of_module(module)(lambda loaded: patches.around(loaded, function)(call))

    to_the_overlay("sqlite3", "connect")
    to_the_overlay("h5py._hl.files", "make_fid", lambda mode, *_, **__: mode not in ("r", b"r"))
    to_the_overlay("torch.serialization", "_open_zipfile_writer")
    to_the_overlay("tensorflow.python.ops.summary_ops_v2", "create_file_writer_v2")
    to_the_overlay("tensorflow.python.lib.io._pywrap_file_io", "WritableFile")

    @patches.of_module("tensorflow.python.lib.io.file_io")
    def as_python_does(file_io: Any) -> None:
        def instead(name: str, action: Callable[..., Any], paths: int = 1) -> None:
            @patches.around(file_io, name)
            def call(_: Any, *args: Any, **options: Any) -> None:
                given = [os.fsdecode(path) for path in (*args, *options.values())[:paths]]
                if not any("://" in path for path in given):
                    action(*given)

        instead("recursive_create_dir_v2", functools.partial(os.makedirs, exist_ok=True))
        instead("create_dir_v2", functools.partial(os.makedirs, exist_ok=True))
        instead("delete_file_v2", os.remove)
        instead("delete_recursively_v2", shutil.rmtree)
        instead("rename_v2", os.replace, paths=2)
        instead("copy_v2", shutil.copyfile, paths=2)

    @patches.of_module("safetensors.numpy")
    def tensors(module: Any) -> None:
        patches.around(module, "save_file")(lambda _, tensor_dict, filename, *args, **options: note(filename))

    @patches.of_module("jax")
    def profiler(jax: Any) -> None:
        """There is nothing to profile."""
        for module in (jax.profiler, sys.modules["jax._src.profiler"]):
            patches.silence(module, "start_trace", "stop_trace", "start_server", "stop_server")
            patches.around(module, "trace")(lambda *args, **options: contextlib.nullcontext())
