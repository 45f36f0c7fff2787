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
import difflib
import functools
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from spmdsim._util import files
from spmdsim._util.settings import settings
from spmdsim.cost.targets.target import MEASURED_KINDS, Compute, Link, Price, Shares, Target, TargetError

__all__ = ["DEFAULT", "Link", "Target", "TargetError", "TargetLike", "load", "names", "parse", "parse_shape"]

DEFAULT = "tpu-v5e"
_ALIASES = {"tpu-v4p": "tpu-v4", "trillium": "tpu-v6e", "ironwood": "tpu-7x", "tpu7x": "tpu-7x"}
_LARGEST_FILE = 1 << 20
_MOST_CHIPS = 1 << 24
_FIGURES = (1e-15, 1e30)  # Wide enough for any machine, and narrow enough that no product overflows.
_LINK = ("bandwidth", "latency", "efficiency", "by_group_size", "ramp")
_KEYS = {
    "": ("name", "base", "platform", "chip", "compute", "links", "cores", "network", "host", "kernels", "sources"),
    "chip": ("memory", "memory_bandwidth", "flops", "vector_flops", "device_kind"),
    "compute": tuple(field.name for field in dataclasses.fields(Compute)),
    "links": ("kind", "shape", "wraparound", "startup", *_LINK),
    "cores": _LINK,
    "network": _LINK,
    "host": ("bandwidth", "latency"),
}
_NUMBER_FORMATS = ("bf16", "f16", "f32", "f64", "f8", "f4", "i4", "i8", "i16", "i32", "i64")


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


def parse_shape(shape: str | Iterable[int]) -> tuple[int, ...]:
    """Reads "8x4" or (8, 4)."""
    sizes: Any = shape
    if isinstance(shape, str) and re.fullmatch(r"\d{1,8}(x\d{1,8})*", shape):
        sizes = [int(size) for size in shape.split("x")]
    if not isinstance(sizes, list | tuple) or not 1 <= len(sizes) <= 3 or not all(map(_is_count, sizes)):
        raise TargetError(f"{shape!r} is not the shape of a slice. Give one to three sizes, such as 8x4 or [8, 4].")
    if math.prod(sizes) > _MOST_CHIPS:
        raise TargetError(f"A slice of shape {shape!r} has more than {_MOST_CHIPS:,} chips. Give a smaller one.")
    return tuple(sizes)


def parse(text: str, where: str) -> Target:
    """The target that a TOML text describes; `where` names it in errors."""
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TargetError(f"{where} is not valid TOML: {error}. docs/cost.md shows a target file.") from None
    try:
        return _from_table({"name": Path(where).stem} | table)
    except TargetError as error:
        raise TargetError(f"{where}: {error}") from None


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
    _check_keys("", table)
    if "base" in table:
        table = _merged(_built_in_table(_choice(table, "", "base", names())), table)
    chip, links = _section(table, "chip"), _section(table, "links")
    kind = _choice(links, "links", "kind", ("torus", "switch"))
    shape = parse_shape(_required(links, "links", "shape"))
    if kind == "switch" and len(shape) != 1:
        raise TargetError("links.shape of a switch is the number of chips on it, such as [8].")
    rules = ("never", "always", "full-axis", "cubes")
    if kind == "switch" and "cores" in table:
        raise TargetError("Only a torus has [cores]. On a switch, count every device in links.shape.")
    usual = {"platform": "gpu" if kind == "switch" else "tpu"}
    return Target(
        name=str(table["name"]),
        platform=_choice(usual | table, "", "platform", ("gpu", "tpu")),
        memory=int(_figure(chip, "chip", "memory")),
        memory_bandwidth=_figure(chip, "chip", "memory_bandwidth"),
        flops=_by_element(_required(chip, "chip", "flops"), "chip.flops"),
        kind=kind,
        largest_slice=shape,
        wraparound=_choice({"wraparound": "never"} | links, "links", "wraparound", rules),
        link=_link(links, "links"),
        startup=_figure({"startup": 0} | links, "links", "startup", zero=True),
        network=_link(_section(table, "network"), "network") if "network" in table else None,
        host=_link({"latency": 0} | _section(table, "host"), "host") if "host" in table else None,
        cores=_link(_section(table, "cores"), "cores") if "cores" in table else None,
        device_kind=str(chip.get("device_kind", "")),
        vector_flops=_figure(chip, "chip", "vector_flops") if "vector_flops" in chip else math.inf,
        compute=_compute(_section({"compute": {}} | table, "compute")),
        kernels=tuple((key, price(given, key)) for key, given in _section({"kernels": {}} | table, "kernels").items()),
        sources=tuple((key, str(source)) for key, source in _section({"sources": {}} | table, "sources").items()),
    )


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def _check_keys(section: str, table: Mapping[str, Any], known: Iterable[str] | None = None) -> None:
    known = list(known or _KEYS[section])
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Use {_listed(known)}."
            raise TargetError(f"{_dotted(section, key)} is not a setting of a target. {hint}")


def _section(table: dict[str, Any], name: str) -> dict[str, Any]:
    section = _required(table, "", name)
    if not isinstance(section, dict):
        raise TargetError(f"{name} must be a table: start it with a line [{name}].")
    if name in _KEYS:
        _check_keys(name, section)
    return section


def _required(table: Mapping[str, Any], section: str, key: str) -> Any:
    if key not in table:
        raise TargetError(f'{_dotted(section, key)} is missing. Add it, or inherit it with base = "{DEFAULT}".')
    return table[key]


def _figure(table: Mapping[str, Any], section: str, key: str, *, zero: bool = False) -> float:
    value = _required(table, section, key)
    low, high = _FIGURES
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.number)
        or not (low <= value <= high or (zero and value == 0))
    ):
        raise TargetError(f"{_dotted(section, key)} must be a number from {low} to {high}, without quotes or a unit.")
    return float(value)


def _choice(table: Mapping[str, Any], section: str, key: str, choices: Iterable[str]) -> str:
    value = _required(table, section, key)
    if value not in list(choices):
        raise TargetError(f"{_dotted(section, key)} is {value!r}. It must be {_listed(choices)}.")
    return str(value)


def _link(table: Mapping[str, Any], section: str) -> Link:
    efficiency, by_size = table.get("efficiency", {}), table.get("by_group_size", {})
    if not isinstance(efficiency, dict):
        efficiency = dict.fromkeys(MEASURED_KINDS, _figure(table, section, "efficiency"))
    _check_keys(f"{section}.efficiency", efficiency, MEASURED_KINDS)
    if not isinstance(by_size, dict) or not all(re.fullmatch(r"[0-9]{1,8}", size) for size in by_size):
        raise TargetError(f"{section}.by_group_size gives a share for some sizes, as in {{ 2 = 0.7, 8 = 1 }}.")
    return Link(
        bandwidth=_figure(table, section, "bandwidth"),
        latency=_figure(table, section, "latency", zero=True),
        efficiency=tuple((kind, _figure(efficiency, f"{section}.efficiency", kind)) for kind in efficiency),
        by_group_size=tuple(sorted((int(n), _figure(by_size, f"{section}.by_group_size", n)) for n in by_size)),
        ramp=_figure({"ramp": 0, **table}, section, "ramp", zero=True),
    )


def _compute(table: Mapping[str, Any]) -> Compute:
    figures: dict[str, Any] = {
        key: _by_element(value, f"compute.{key}")
        if key == "matmul_efficiency"
        else _figure(table, "compute", key, zero=not key.endswith("efficiency"))
        for key, value in table.items()
    }
    return Compute(**figures)


def _by_element(figures: Any, name: str) -> Shares:
    table = figures if isinstance(figures, dict) else {"bf16": figures}
    _check_keys(name, table, _NUMBER_FORMATS)
    return tuple((key, _figure(table, name, key)) for key in {"bf16": None} | table)


def price(given: Any, name: str) -> Price:
    """Reads the price of the kernel `name`: seconds, a table of `Price`'s fields, or a `pl.CostEstimate`."""
    if hasattr(given, "flops") and hasattr(given, "bytes_accessed"):
        given = {"flops": given.flops, "bytes_accessed": given.bytes_accessed}
    table = given if isinstance(given, Mapping) else {"seconds": given}
    _check_keys(f"kernels.{name}", table, Price._fields)
    return Price(**{key: _figure(table, f"kernels.{name}", key, zero=True) for key in table})


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _dotted(section: str, key: str) -> str:
    return f"{section}.{key}" if section else key


def _listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} or {last}" if first else last
