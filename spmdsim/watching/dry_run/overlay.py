"""A scratch folder laid over every file, so that a script can write, rename and remove as it likes and change nothing.

    writing ckpt/latest.pkl      writes SCRATCH/files/home/me/run/ckpt/latest.pkl
    removing ckpt/old.pkl        only notes that the file is gone

The script then reads what it wrote, and does not find what it removed. `files.py` sends Python's functions here.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_COPIED = 1 << 26  # Of a larger file that is changed or renamed, the copy has the size and not the contents.


def _on_real_files(method: Callable[Concatenate[Overlay, P], T]) -> Callable[Concatenate[Overlay, P], T]:
    @functools.wraps(method)
    def call(self: Overlay, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.lifted():
            return method(self, *args, **kwargs)

    return call


class Overlay:
    """Its methods take absolute paths, as `covered` gives them."""

    def __init__(self) -> None:
        self.scratch = os.path.realpath(tempfile.mkdtemp(prefix="spmdsim-"))
        self.held_back: dict[str, str] = {}
        """What the script meant to do to each path: "writing" or "removing"."""
        self._root = os.path.join(self.scratch, "files")
        self._removed: set[str] = set()
        self._links: dict[str, str] = {}
        self._thread = threading.local()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """This thread sees and changes the real files."""
        before, self._thread.is_lifted = getattr(self._thread, "is_lifted", False), True
        try:
            yield
        finally:
            self._thread.is_lifted = before

    def covered(self, path: Any, follow: bool = True) -> str | None:
        """The absolute path. None for a descriptor, a device such as /dev/null, and the scratch folder itself."""
        if getattr(self._thread, "is_lifted", False) or not isinstance(path, str | bytes | os.PathLike) or not path:
            return None
        with self.lifted():
            full = os.path.abspath(os.fsdecode(path))
            if full.startswith(("/dev/", "/proc/")) and not full.startswith("/dev/shm/"):
                return None
            folder, name = (full, "") if follow else os.path.split(full)
            folder = os.path.realpath(folder)
            for link, target in tuple(self._links.items()):
                folder = target + folder[len(link) :] if _is_within(folder, link) else folder
            full = os.path.join(folder, name) if name else folder
            is_special = os.path.exists(full) and not (os.path.isfile(full) or os.path.isdir(full))  # such as a pipe
        return None if (is_special and follow) or _is_within(full, self.scratch) else full

    def note(self, path: Any, action: str = "writing") -> None:
        """For what is held back in some other way."""
        self.held_back[full_name(path)] = action

    def as_named(self, place: str) -> str:
        """The script's name for a place that may be in the scratch folder."""
        return place.removeprefix(self._root)

    def _copy_of(self, full: str) -> str:
        return os.path.join(self._root, full.replace(":", "").lstrip(os.sep))

    @_on_real_files
    def seen(self, full: str) -> str:
        """Where the script's view of it lies."""
        copy = self._copy_of(full)
        is_own = os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(full))
        return copy if is_own or any(_is_within(full, gone) for gone in tuple(self._removed)) else full

    def written(self, full: str, keep: bool = False) -> str:
        """Where it is to be written. With `keep`, what it holds now is there."""
        copy = self.prepared(full, keep)
        self.held_back[full] = "writing"
        return copy

    @_on_real_files
    def prepared(self, full: str, keep: bool = False) -> str:
        copy, seen = self._copy_of(full), self.seen(full)
        if not os.path.isdir(self.seen(os.path.dirname(full))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), full)
        os.makedirs(copy if os.path.isdir(seen) else os.path.dirname(copy), exist_ok=True)
        if seen != copy and os.path.isfile(seen):
            with open(copy, "wb") as file:
                file.truncate(size := os.path.getsize(seen))
            if keep and size <= _COPIED:
                shutil.copyfile(seen, copy)
        return copy

    @_on_real_files
    def names(self, full: str) -> list[str] | None:
        """What is in a folder. None if the script has not touched it."""
        copy = self._copy_of(full)
        if not os.path.isdir(copy) and self.seen(full) == full:
            return None
        names = dict.fromkeys([*os.listdir(self.seen(full)), *os.listdir(copy)])
        return [name for name in names if os.path.lexists(self.seen(os.path.join(full, name)))]

    @_on_real_files
    def remove(self, full: str) -> None:
        """With all that is in it."""
        os.lstat(self.seen(full))
        copy = self._copy_of(full)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(copy) and not os.path.islink(copy):
            shutil.rmtree(copy)
        elif os.path.lexists(copy):
            os.unlink(copy)
        for table in (self.held_back, self._links):
            for path in [path for path in table if _is_within(path, full)]:
                del table[path]
        if os.path.lexists(full):
            self._removed.add(full)
            self.held_back[full] = "removing"

    @_on_real_files
    def taken(self, full: str) -> str:
        """Removes it, and gives a path in the scratch folder that has what it held."""
        place = os.path.join(tempfile.mkdtemp(dir=self.scratch), "moved")
        self._gather(full, place)
        self.remove(full)
        return place

    def _gather(self, full: str, place: str) -> None:
        seen = self.seen(full)
        if os.path.islink(seen):
            os.symlink(self._copy_of(self._links.get(full) or os.path.realpath(full)), place)
        elif os.path.isdir(seen):
            os.mkdir(place)
            names = self.names(full)
            for name in os.listdir(seen) if names is None else names:
                self._gather(os.path.join(full, name), os.path.join(place, name))
        else:
            os.link(self.prepared(full, keep=True), place)

    @_on_real_files
    def link(self, full: str, target: str) -> None:
        """The link on disk leads into the scratch folder, so that nothing real can be written through it."""
        os.symlink(self._copy_of(target), self.written(full))
        self._links[full] = target

    @_on_real_files
    def discard(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


def is_remote(path: Any) -> bool:
    return "://" in os.fspath(path)


def full_name(path: Any) -> str:
    return os.fspath(path) if is_remote(path) else os.path.abspath(path)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)
