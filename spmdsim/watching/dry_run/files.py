"""Sends Python's own functions on files to the overlay. `pathlib`, `shutil`, `pickle` and NumPy are built on these."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from spmdsim.watching.dry_run.overlay import Overlay
from spmdsim.watching.patches import Patches

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_COPIES_OF_OPEN = {"bz2": "_builtin_open", "tarfile": "bltn_open"}


def redirected(overlay: Overlay, path: Any, writes: bool = False, keep: bool = False) -> Any:
    """The path to use in place of the script's."""
    if not (full := overlay.covered(path)):
        return path
    return overlay.written(full, keep) if writes else overlay.seen(full)


def cover(patches: Patches, overlay: Overlay) -> None:
    """A path that is relative to a descriptor is left to `sandbox.py`."""
    os.mkdir(temporary := os.path.join(overlay.scratch, "tmp"))
    patches.replace(tempfile, "tempdir", temporary)
    patches.add(os.environ, "TMPDIR", temporary)

    real_folder, start = os.getcwd, os.getcwd()
    patches.callback(lambda: os.chdir(start) if real_folder().startswith(overlay.scratch) else None)
    patches.around(os, "getcwd")(lambda original: overlay.as_named(original()))  # The script may enter a new folder.

    def on_path(*names: str, follow: bool = True) -> Callable[[Any], None]:
        """For a function that takes the absolute path, in place of those of `os` whose first argument is a path."""

        def replace(function: Any) -> None:
            @patches.around(os, *(name for name in names if hasattr(os, name)))
            def on_covered(original: Any, path: Any = ".", *args: Any, **options: Any) -> Any:
                is_plain = options.get("dir_fd") is None
                if full := is_plain and overlay.covered(path, follow and options.get("follow_symlinks", True)):
                    return function(original, full, *args, **options)
                return original(path, *args, **options)

        return replace

    @patches.around(builtins, "open")
    @patches.around(io, "open")
    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        place = redirected(overlay, file, writes=not set(mode).isdisjoint("wax+"), keep="w" not in mode)
        opened = original(place, mode, *args, **options)
        if place is not file:  # Scripts go on to rename `f.name`.
            raw = getattr(opened, "buffer", opened)
            getattr(raw, "raw", raw).name = os.fspath(file)
        return opened

    for module, name in _COPIES_OF_OPEN.items():
        patches.of_module(module)(lambda loaded, name=name: patches.replace(loaded, name, builtins.open))  # type: ignore[misc]

    @on_path("open")
    def open_descriptor(original: Any, full: str, flags: int, *args: Any, **options: Any) -> int:
        place = overlay.written(full, keep=not flags & os.O_TRUNC) if flags & WRITING else overlay.seen(full)
        return original(place, flags, *args, **options)

    def read(original: Any, full: str, *args: Any, **options: Any) -> Any:
        return original(overlay.seen(full), *args, **options)

    on_path("stat", "access", "chdir", "statvfs", "listxattr", "getxattr")(read)
    on_path("lstat", "readlink", follow=False)(read)

    @on_path("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
    def change(original: Any, full: str, *args: Any, **options: Any) -> None:
        original(overlay.prepared(full, keep=True), *args, **options)

    @patches.around(os, *filter(vars(os).get, ("chmod", "fchmod", "chown", "fchown", "utime")))
    def change_by_name_only(original: Any, path: Any, *args: Any, **options: Any) -> None:
        """The kernel would allow these on a real file that is open for reading."""
        if not isinstance(path, int) and options.get("dir_fd") is None:
            original(path, *args, **options)

    @on_path("mkdir", "mkfifo", follow=False)
    def make(original: Any, full: str, *args: Any, **options: Any) -> None:
        original(overlay.prepared(full, keep=True), *args, **options)

    @on_path("remove", "unlink", follow=False)
    def remove(_: Any, full: str, **__: Any) -> None:
        _refuse_if(stat.S_ISDIR(os.lstat(full).st_mode), errno.EISDIR, full)
        overlay.remove(full)

    @on_path("rmdir", follow=False)
    def remove_folder(_: Any, full: str, **__: Any) -> None:
        _refuse_if(bool(os.listdir(full)), errno.ENOTEMPTY, full)
        overlay.remove(full)

    @patches.around(shutil, "rmtree")
    def remove_tree(original: Any, path: Any, ignore_errors: bool = False, *args: Any, **options: Any) -> None:
        if (full := overlay.covered(path, follow=False)) and os.path.isdir(full):
            return overlay.remove(full)
        with overlay.lifted():
            return original(overlay.seen(full) if full else path, ignore_errors, *args, **options)

    @patches.around(os, "rename", "replace")
    def rename(original: Any, src: Any, dst: Any, **options: Any) -> None:
        source, target = overlay.covered(src, follow=False), overlay.covered(dst, follow=False)
        if any(options.values()):
            return original(src, dst, **options)
        if source != target or not source:
            _refuse_if(bool(target) and os.path.isdir(dst) and bool(os.listdir(dst)), errno.ENOTEMPTY, dst)
            os.lstat(src)
            place = overlay.written(target) if target else dst
            original(overlay.taken(source) if source else src, place)
        return None

    @patches.around(os, "symlink", "link")
    def link(original: Any, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        if not (full := overlay.covered(dst, follow=False)):
            return original(src, dst, *args, **options)
        target = os.path.join(os.path.dirname(full) if original.__name__ == "symlink" else "", os.fsdecode(src))
        return overlay.link(full, overlay.covered(target) or target)

    @on_path("listdir")
    def list_folder(original: Any, full: str) -> list[str]:
        names = overlay.names(full)
        return original(full) if names is None else names

    @patches.around(os, "scandir")
    def scan_folder(original: Any, path: Any = ".") -> Any:
        full = overlay.covered(path)
        names = overlay.names(full) if full else None
        if names is None:
            return original(full if full and real_folder().startswith(overlay.scratch) else path)
        return _Entries(_Entry(os.path.join(path, name)) for name in names)


def _refuse_if(is_wrong: bool, code: int, path: str) -> None:
    if is_wrong:
        raise OSError(code, os.strerror(code), path)


class _Entry(os.PathLike[str]):
    """As `os.DirEntry`."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return Path(self.path).stat(follow_symlinks=follow_symlinks)


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close
