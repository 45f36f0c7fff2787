"""A project's settings, from the nearest pyproject.toml at or above the working folder that has them.

    [tool.spmdsim]
    target = "h100"                       # what is priced; it implies the platform
    platform = "gpu"                      # which compiler is simulated
    packages = ["maxtext"]                # installed, but the project's own code
    skip = ["sharding_utils.py", "dense"] # helpers whose callers' lines are shown
    allow = ["padding@model.py"]          # findings to hide

An argument or a flag wins over the first two, and is added to the others.
"""

from __future__ import annotations

import contextlib
import os
import tomllib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec

from spmdsim._util import files
from spmdsim.errors import InputError

PLATFORMS = ("cpu", "gpu", "tpu")
_Name = Annotated[str, msgspec.Meta(min_length=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    platform: str | None = None
    target: str | None = None
    packages: tuple[_Name, ...] = ()
    skip: tuple[_Name, ...] = ()
    allow: tuple[_Name, ...] = ()
    file: Path | None = None
    """Where they were read."""


_FOLDER: ContextVar[Path | None] = ContextVar("spmdsim_project", default=None)


@contextlib.contextmanager
def project_at(folder: Path) -> Iterator[None]:
    """Within this block, `folder` takes the place of the working folder. A test's project is where its file is."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def settings() -> Settings:
    """As the file is now, so that a notebook sees an edit."""
    try:
        here = _FOLDER.get() or Path.cwd()
    except FileNotFoundError:  # It has been deleted.
        return Settings()
    for path in (folder / "pyproject.toml" for folder in (here, *here.parents)):
        if os.path.isfile(path) and (found := _parsed(files.read_bytes(path), path)):
            return found
    return Settings()


@lru_cache(maxsize=16)
def _parsed(data: bytes, path: Path) -> Settings | None:
    """Another tool's slip is not ours to report, so a file that does not mention us is not parsed."""
    if b"spmdsim" not in data.replace(b"\0", b""):  # In UTF-16 and UTF-32, zeros stand between the letters.
        return None
    try:
        tools = tomllib.loads(files.decode(data)).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from None
    table = tools.get("spmdsim") if isinstance(tools, dict) else None
    if table is None:
        return None
    try:
        table = msgspec.convert(table, dict)
        lists = {key: [table[key]] for key in ("packages", "skip", "allow") if isinstance(table.get(key), str)}
        found = msgspec.convert(table | lists, Settings)
    except msgspec.ValidationError as error:
        advice = "Give platform and target a name in quotes, and packages, skip and allow a list of names."
        raise InputError(f"[tool.spmdsim] in {path} is wrong: {error}. {advice}") from None
    platform, target = found.platform and found.platform.lower(), found.target
    if platform not in (None, *PLATFORMS):
        raise InputError(f"[tool.spmdsim] in {path} has platform = {platform!r}. Choose from {', '.join(PLATFORMS)}.")
    target = str(path.parent / target) if target and ".toml" in target else target
    return msgspec.structs.replace(found, platform=platform, target=target, file=path)
