"""Targets: the hardware that a plan is priced on, as data.

Each built-in target is a TOML file beside this one, with a source for every figure. A user's file has the same form,
and may start from a built-in one and change only what differs:

    base = "h100"
    name = "our cluster"

    [network]
    bandwidth = 2.5e10

All figures are in bytes, seconds and operations a second. A bandwidth is that of one link in one direction.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from spmdsim._util import files
from spmdsim._util.settings import settings
from spmdsim.cost.targets.tables import parse_shape, platform_of, price, target_of
from spmdsim.cost.targets.target import Link, Target, TargetError

__all__ = ["DEFAULT", "Link", "Target", "TargetError", "TargetLike", "load", "names", "parse", "parse_shape", "price"]

DEFAULT = "tpu-v5e"
_ALIASES = {"tpu-v4p": "tpu-v4", "trillium": "tpu-v6e", "ironwood": "tpu-7x", "tpu7x": "tpu-7x"}
FORMAT = 2
_MEASURED_GPU = "h100"
_LAUNCHES_IN_FORMAT_1 = 2.1
_LARGEST_FILE = 1 << 20


TargetLike = str | os.PathLike[str] | Target


def names() -> list[str]:
    beside = resources.files(__name__).iterdir()
    return sorted(file.name.removesuffix(".toml") for file in beside if file.name.endswith(".toml"))


def load(target: TargetLike | None) -> Target:
    """A built-in target by name, or a TOML file by path. Either may end in a slice shape, as in "tpu-v5e:8x4".

    None is the project's target, or else the `DEFAULT`.
    """
    target = (settings().target or DEFAULT) if target is None else target
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | os.PathLike):
        raise TargetError(f"A target is a name or a path, not {type(target).__name__}. Try {_listed(names())}.")
    text = os.fspath(target)
    if shaped := re.fullmatch(r"(.+):(\d+(?:x\d+)*)", text):
        return dataclasses.replace(load(shaped[1]), slice_shape=parse_shape(shaped[2]))
    if name := _built_in_name(text):
        return _built_in(name)
    if text.endswith(".toml") or os.path.exists(text):
        return parse(_read(Path(text)), text)
    raise TargetError(f"There is no target {text!r}. Choose {_listed(names())}, or give the path of a .toml file.")


def parse(text: str, where: str) -> Target:
    """The target that a TOML text describes; `where` names it in errors."""
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TargetError(f"{where} is not valid TOML: {error}. docs/cost.md shows a target file.") from None
    try:
        return _from_table({"name": Path(where).stem} | _migrated(table, where))
    except TargetError as error:
        raise TargetError(f"{where}: {error}") from None


def to_toml(base: str, tables: Mapping[str, Any], sources: Mapping[str, str]) -> str:
    """A file that changes these figures of the built-in target `base`, to three digits."""
    return tomli_w.dumps({"format": FORMAT, "base": base, **_rounded(tables), "sources": sources})


def cited(tables: Mapping[str, Any], source: str) -> dict[str, str]:
    """The entry of `[sources]` for these figures."""
    keys = (f"{name}.{key}" for name, table in tables.items() if isinstance(table, Mapping) for key in table)
    return {", ".join(keys): source}


def _rounded(figures: Any) -> Any:
    if isinstance(figures, Mapping):
        return {str(key): _rounded(value) for key, value in figures.items()}
    return float(f"{figures:.3g}") if isinstance(figures, float) else figures


def _built_in_name(text: str) -> str | None:
    name = _ALIASES.get(text.lower(), text.lower())
    return next((known for known in names() if known in (name, f"tpu-{name}")), None)


def _built_in_table(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__name__).joinpath(f"{name}.toml").read_text("utf-8"))


@functools.lru_cache(maxsize=32)
def _built_in(name: str) -> Target:
    return _from_table(_built_in_table(name))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise TargetError(f"Cannot read the target file {path}: {reason}. Check the path.") from None
    if len(data) > _LARGEST_FILE:
        raise TargetError(f"{path} is over 1 MiB, so it is not a target file. docs/cost.md shows one.")
    return files.decode(data)


def _from_table(table: dict[str, Any]) -> Target:
    if "base" in table:
        if (base := table.pop("base")) not in names():
            raise TargetError(f"base is {base!r}. It must be {_listed(names())}.")
        table = merged(_built_in_table(base), table)
    if platform_of(table) == "gpu":  # XLA's kernels are much the same on every GPU.
        measured = _built_in_table(_MEASURED_GPU)
        table = merged({name: measured[name] for name in ("compute", "overlap")}, table)
    return target_of(table)


def _migrated(table: dict[str, Any], where: str) -> dict[str, Any]:
    """Format 1 had a `fusion_efficiency`, and with it a longer start, to make up for kernels that are now counted."""
    version = table.pop("format", 1)
    files.check_version(version if type(version) is int else 0, FORMAT, where)
    compute = table.get("compute")
    was_corrected = version == 1 and isinstance(compute, dict) and compute.pop("fusion_efficiency", None)
    if was_corrected and isinstance(table["compute"].get("startup"), float):
        table["compute"]["startup"] /= _LAUNCHES_IN_FORMAT_1
    if version == 1 and table.get("base") in names() and "Fitted to nccl-tests" in str(table.get("sources")):
        for name in ("links", "network"):
            _raise_the_peak(table.get(name), _built_in_table(table["base"])[name]["bandwidth"])
    return table


def _raise_the_peak(link: Any, bandwidth: float) -> None:
    """The fit that wrote format 1 gave links that beat its base's peak any efficiency that it took."""
    shares = link.get("efficiency") if isinstance(link, dict) and "bandwidth" not in link else None
    if isinstance(shares, dict) and (most := max((s for s in shares.values() if type(s) is float), default=0)) > 2:
        link["efficiency"] = {kind: share / most if type(share) is float else share for kind, share in shares.items()}
        link["bandwidth"] = most * bandwidth


def merged(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        found[key] = merged(base[key], value) if both else value
    return found


def _listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} or {last}" if first else last
