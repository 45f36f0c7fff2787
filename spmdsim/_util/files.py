"""Reading and writing users' files: any usual encoding in, and nothing half-written out."""

from __future__ import annotations

import os
import secrets
import shutil
from pathlib import Path
from typing import BinaryIO

import chardet

from spmdsim._util import limits
from spmdsim.errors import InputError, LimitError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, str(path))
            return read_stream(file, str(path))
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None


def read_stream(stream: BinaryIO, name: str) -> bytes:
    chunks, size = [], 0
    while chunk := stream.read(1 << 20):
        size += len(chunk)
        _check_size(size, name)
        chunks.append(chunk)
    return b"".join(chunks)


def _check_size(size: int, name: str) -> None:
    if size > limits.FILE_BYTES:
        raise LimitError(
            f"{name} is over the limit of {limits.FILE_BYTES >> 20} MiB. "
            "Pass large arrays to the function as arguments, so that they are not saved with it."
        )


def decode(data: bytes) -> str:
    """Text with Unix line ends, from any of the `_ENCODINGS`. What is not text at all has no encoding."""
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) or 1)
    return plain(data.decode(found["encoding"] or "utf-8", errors="replace"))


def plain(text: str) -> str:
    """Without a byte-order mark, and with Unix line ends."""
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def check_version(found: int, known: int, name: str) -> None:
    """`found` is the format that the stored file `name` says it is in."""
    if found > known:
        raise InputError(
            f"{name} is in format {found}, and this spmdsim reads formats up to {known}. Upgrade spmdsim to read it."
        )
    if found < 1:
        raise InputError(f"{name} is damaged: there is no format {found}. Restore it.")


def is_path(given: object) -> bool:
    """A string is a path unless it looks like a program."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    one_line = bool(given.strip()) and len(given) < 4096 and "\n" not in given
    return one_line and (os.path.exists(given) or not ("{" in given or " = " in given))


def as_path(path: object) -> Path:
    name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        raise InputError(f"{path!r} is not a path. Give the name of a file or folder.")
    return Path(name)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write(path, text.encode(errors="backslashreplace"))


def write(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the file in one step, so that a failure leaves the old one whole. Its permissions stay."""
    target = Path(os.path.realpath(as_path(path)))
    scratch = target.parent / f".spmdsim-{secrets.token_hex(8)}.tmp"
    try:
        if (exists := target.exists()) and not (target.is_file() and target.stat().st_mode & 0o222):
            raise InputError(f"Cannot write {path}: it is read-only, or not a plain file. Choose another place.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_bytes(data)
            if exists:
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
