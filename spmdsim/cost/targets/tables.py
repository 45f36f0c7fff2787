"""The tables of a target's file, which msgspec checks, and the target that they describe."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from spmdsim.cost.targets.compute import Compute, Delay, Element, FigureOrZero, Share, Table
from spmdsim.cost.targets.target import MEASURED_KINDS, Link, Price, Target, TargetError

_MOST_CHIPS = 1 << 24
_UNITS = "Figures are in bytes, seconds and operations a second, as in 80e9 or 5e-6, and a share is as in 0.8."
_Amount = Annotated[float, msgspec.Meta(ge=1e4, le=1e30)]  # Less was meant as gigabytes or teraflops.
_Count = Annotated[int, msgspec.Meta(gt=0)]
_Kind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]


class _Chip(Table, frozen=True):
    memory: _Amount
    memory_bandwidth: _Amount
    flops: _Amount | dict[Element, _Amount]
    vector_flops: _Amount = math.inf
    cache: FigureOrZero = 0.0
    device_kind: str = ""
    memory_fraction: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None


class _Host(Table, frozen=True):
    bandwidth: _Amount
    latency: Delay = 0.0


class _Link(Table, frozen=True):
    bandwidth: _Amount
    latency: Delay
    efficiency: Share | dict[_Kind, Share] = msgspec.field(default_factory=dict)
    by_group_size: dict[_Count, Share] = msgspec.field(default_factory=dict)
    ramp: Delay = 0.0

    def link(self) -> Link:
        given, by_size = self.efficiency, tuple(sorted(self.by_group_size.items()))
        shares = given.items() if isinstance(given, dict) else ((kind, given) for kind in MEASURED_KINDS)
        return Link(self.bandwidth, self.latency, tuple(shares), by_size, self.ramp)


class _Network(_Link, frozen=True):
    startup: Delay = 0.0
    two_nodes: Share = 1.0
    two_nodes_ramp: Delay | None = None

    def link(self) -> Link:
        own = {name: getattr(self, name) for name in ("startup", "two_nodes", "two_nodes_ramp")}
        return dataclasses.replace(_Link.link(self), **own)


class _Links(_Link, kw_only=True, frozen=True):
    kind: Literal["torus", "switch"]
    shape: Any
    wraparound: Literal["never", "always", "full-axis", "cubes"] = "never"
    startup: Delay = 0.0


class _Overlap(Table, frozen=True):
    by_default: bool = True
    synchronous: tuple[_Kind | Literal["ragged_all_to_all", "collective_permute"], ...] = ()
    slowdown: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    prefetch: FigureOrZero = 0.0


class _File(Table, frozen=True):
    name: Any
    chip: _Chip
    links: _Links
    platform: Literal["gpu", "tpu"] | None = None
    measured: tuple[str, ...] = ()
    compute: Compute = msgspec.field(default_factory=Compute)
    overlap: _Overlap = msgspec.field(default_factory=_Overlap)
    cores: _Link | None = None
    network: _Network | None = None
    host: _Host | None = None
    kernels: dict[str, Any] = msgspec.field(default_factory=dict)
    sources: dict[str, Any] = msgspec.field(default_factory=dict)


def target_of(table: dict[str, Any]) -> Target:
    file = _checked(table, _File, 'docs/cost.md shows a target file, which may inherit figures with base = "h100".')
    chip, links = file.chip, file.links
    shape = parse_shape(links.shape)
    if links.kind == "switch" and len(shape) != 1:
        raise TargetError("links.shape of a switch is the number of chips on it, such as [8].")
    if links.kind == "switch" and file.cores:
        raise TargetError("Only a torus has [cores]. On a switch, count every device in links.shape.")
    if "bf16" not in (flops := chip.flops if isinstance(chip.flops, dict) else {"bf16": chip.flops}):
        raise TargetError("chip.flops has no rate for bf16. Add it.")
    return Target(
        name=str(file.name),
        platform=platform_of(table),
        memory=int(chip.memory),
        memory_bandwidth=chip.memory_bandwidth,
        flops=tuple(flops.items()),
        kind=links.kind,
        largest_slice=shape,
        wraparound=links.wraparound,
        link=links.link(),
        startup=links.startup,
        network=file.network.link() if file.network else None,
        host=Link(file.host.bandwidth, file.host.latency) if file.host else None,
        cores=file.cores.link() if file.cores else None,
        device_kind=chip.device_kind,
        vector_flops=chip.vector_flops,
        cache=chip.cache,
        memory_fraction=chip.memory_fraction,
        hides_latency=file.overlap.by_default,
        synchronous=file.overlap.synchronous,
        slowdown=file.overlap.slowdown,
        prefetch=file.overlap.prefetch,
        measured=file.measured,
        compute=file.compute,
        kernels=tuple((name, price(given, name)) for name, given in file.kernels.items()),
        sources=tuple((key, str(source)) for key, source in file.sources.items()),
    )


def platform_of(table: dict[str, Any]) -> str:
    """Of a file that may not have been checked yet. Devices on a switch are GPUs, unless it says otherwise."""
    is_switch = isinstance(links := table.get("links"), dict) and links.get("kind") == "switch"
    return str(table.get("platform") or ("gpu" if is_switch else "tpu"))


def parse_shape(shape: str | Iterable[int]) -> tuple[int, ...]:
    """Reads "8x4" or (8, 4)."""
    is_text = isinstance(shape, str) and re.fullmatch(r"\d{1,8}(x\d{1,8})*", shape)
    sizes = _checked(
        [int(size) for size in str(shape).split("x")] if is_text else shape,
        Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1, max_length=3)],
        f"{shape!r} is not the shape of a slice. Give one to three sizes, such as 8x4 or [8, 4].",
    )
    if math.prod(sizes) > _MOST_CHIPS:
        raise TargetError(f"A slice of shape {shape!r} has more than {_MOST_CHIPS:,} chips. Give a smaller one.")
    return tuple(sizes)


def price(given: Any, name: str) -> Price:
    """Reads the price of the kernel `name`: seconds, a table of `Price`'s fields, or a `pl.CostEstimate`."""
    if hasattr(given, "flops") and hasattr(given, "bytes_accessed"):
        given = {"flops": given.flops, "bytes_accessed": given.bytes_accessed}
    table = given if isinstance(given, Mapping) else {"seconds": given}
    plain = {key: value.item() if isinstance(value, np.number) else value for key, value in table.items()}
    return _checked(plain, Price, f"Price the kernel {name} in seconds, or by its flops and bytes_accessed.")


def _checked(given: Any, kind: Any, advice: str) -> Any:
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        is_out_of_range = kind is _File and re.search("`float` [<>]", str(error))
        raise TargetError(f"{error}. {_UNITS if is_out_of_range else advice}") from None
