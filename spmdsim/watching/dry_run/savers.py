"""Libraries that save in a way of their own.

Some write from native code, or to a bucket, where the overlay does not reach. Others would spell out a placeholder,
which takes as much memory and disk as the real array. Each is patched only if the script imports it.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from spmdsim.watching.dry_run.files import redirected
from spmdsim.watching.dry_run.overlay import Overlay, is_remote
from spmdsim.watching.patches import Patches


def hold_back(patches: Patches, overlay: Overlay) -> None:
    patches.add(os.environ, "WANDB_MODE", "disabled")
    patches.of_module("jax")(lambda _: _keep_placeholders_small(patches))
    _buckets(patches, overlay.note)
    _native(patches, overlay)


def _keep_placeholders_small(patches: Patches) -> None:
    """A placeholder is written as an empty array, with two more dimensions of size 0, and read back as it was."""
    import numpy as np

    from spmdsim.watching.dry_run.placeholders import is_large_placeholder, placeholder

    def reduce(x: np.ndarray) -> Any:
        return (placeholder, (x.shape, x.dtype, x.flat[0])) if is_large_placeholder(x) else x.__reduce__()

    def emptied(x: Any) -> Any:
        return np.empty((*x.shape, 0, 0), x.dtype) if is_large_placeholder(x := np.asanyarray(x)) else x

    def read(original: Any, *args: Any, **options: Any) -> Any:
        x = original(*args, **options)
        return placeholder(x.shape[:-2], x.dtype) if x.ndim > 2 and x.shape[-2:] == (0, 0) else x

    patches.add(copyreg.dispatch_table, np.ndarray, reduce)
    patches.around(np.lib.format, "read_array", "open_memmap")(read)

    @patches.around(np.lib.format, "write_array")
    def write_array(original: Any, file: Any, x: Any, *args: Any, **options: Any) -> None:
        original(file, emptied(x), *args, **options)

    @patches.of_module("flax.serialization")
    def in_flax(serialization: Any) -> None:
        patches.around(serialization, "_chunk")(lambda original, x: x if is_large_placeholder(x) else original(x))
        patches.around(serialization, "_ndarray_to_bytes")(lambda original, x: original(emptied(x)))
        patches.around(serialization, "_ndarray_from_bytes")(read)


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


def _native(patches: Patches, overlay: Overlay) -> None:
    def to_the_overlay(module: str, function: str, writes: Callable[..., bool] = lambda *_, **__: True) -> None:
        """For a function whose first argument is a path. What would go to a bucket goes to the scratch folder."""

        def call(original: Any, path: Any, *args: Any, **options: Any) -> Any:
            place = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
            if is_remote(place) and writes(*args, **options):
                overlay.note(place)
                path = os.path.join(tempfile.mkdtemp(), "remote")
            elif place and not is_remote(place) and not place.startswith((":", "file:")):  # The last are SQLite's.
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
                if not any(map(is_remote, given)):
                    action(*given)

        instead("recursive_create_dir_v2", functools.partial(os.makedirs, exist_ok=True))
        instead("create_dir_v2", functools.partial(os.makedirs, exist_ok=True))
        instead("delete_file_v2", os.remove)
        instead("delete_recursively_v2", shutil.rmtree)
        instead("rename_v2", os.replace, paths=2)
        instead("copy_v2", shutil.copyfile, paths=2)

    @patches.of_module("safetensors.numpy")
    def tensors(module: Any) -> None:
        patches.around(module, "save_file")(lambda _, tensor_dict, filename, *args, **kwargs: overlay.note(filename))

    @patches.of_module("jax")
    def profiler(jax: Any) -> None:
        """There is nothing to profile."""
        for module in (jax.profiler, sys.modules["jax._src.profiler"]):
            patches.silence(module, "start_trace", "stop_trace", "start_server", "stop_server")
            patches.around(module, "trace")(lambda *args, **options: contextlib.nullcontext())
