"""A snapshot is a program's collectives as a few sorted lines, made to be read in a code review.

    # spmdsim snapshot. To accept a change, run pytest --spmd-update.
    format: 1
    of: xla
    stage: partitioned
    jax: 0.12.1
    platform: gpu
    mesh: x=2,y=4
    collectives: 3

    2 x all_gather f32[16,8] over y
    1 x collective_permute f32[1,8] over x: ring +1, 24 times

It holds no file, line, scope or order, so it stays the same when code moves or is renamed.

Format 2 adds the known loops around one of unknown length (`50 x ? times`), a ragged all-to-all's operand, and for a
target the lines below. A snapshot that needs none of that is written in format 1, which every release reads.

    target: h100
    step: 12.34 ms, estimated for h100; bf16 10.2, communication 2.14
    peak: 1536 MiB, as XLA assigns it on gpu; bf16 1024, f32 512
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from spmdsim._util import files
from spmdsim._util.terminal import one_line
from spmdsim.analysis.diff import Decisions
from spmdsim.analysis.routes import can_name
from spmdsim.analysis.usage import Amount, Part, Usage
from spmdsim.errors import InputError
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.runs import Runs
from spmdsim.report.diffs import describe
from spmdsim.report.stored import DTYPES, checked_collective
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import short_dtype
from spmdsim.sharding.parse import checked_mesh, parse_sizes

VERSION = 2
SUFFIX = ".spmd"
BANNER = "# spmdsim snapshot. To accept a change, run pytest --spmd-update."

_MAX_COLLECTIVES = 1_000_000
_FIELD = re.compile(r"(format|of|stage|jax|platform|mesh|devices|target|step|peak|collectives): ?(.*)")
_N = r"\d{1,18}"
_SHAPE = rf"\[((?:{_N},?)*+)\]"
_TIMES = rf", (?:({_N}) times|(?:({_N}) x )?(\?) times)"
_ROW = re.compile(rf"(\d{{1,9}}) x (\w+) (\w+){_SHAPE}(?: from \w+{_SHAPE})? (.+?)(?:{_TIMES})?")
_AMOUNT = re.compile(r"(\d{1,18}(?:\.\d+)?) (ms|MiB), ([^;]+)(?:; (.+))?")
_UNITS = {"ms": 1e-3, "MiB": 1 << 20}
_LONG_NAMES = {short_dtype(name): name for name in DTYPES}


def looks_like_snapshot(text: str) -> bool:
    return text.lstrip().startswith(("# spmdsim snapshot", "format:"))


def to_text(decisions: Decisions) -> str:
    mesh = decisions.mesh if can_name(decisions.mesh) else None
    usage = decisions.usage if decisions.usage.target else Usage()
    is_new = usage.target or any(c._sent_shape or (c.count is None and c.runs != 1) for c in decisions.collectives)
    fields = {
        "format": VERSION if is_new else 1,
        "of": decisions.of,
        "stage": decisions.stage,
        "jax": decisions.jax or "unknown",
        "platform": decisions.platform or None,
        "mesh": mesh,
        "devices": mesh and mesh.device_ids and ",".join(map(str, mesh.device_ids)),
        "target": one_line(usage.target) or None,
        "step": usage.step and _amount_text(usage.step, "ms"),
        "peak": usage.peak and _amount_text(usage.peak, "MiB"),
        "collectives": len(decisions.collectives),
    }
    ordered = sorted(decisions.collectives, key=lambda c: (c.kind, c.axes, c.dtype, c.shape, describe(c, whole=True)))
    rows = [f"{n} x {row}" for row, n in Counter(describe(c, whole=True) for c in ordered).items()]
    header = [BANNER, *(f"{key}: {value}" for key, value in fields.items() if value is not None)]
    return "\n".join([*header, *([""] if rows else []), *rows]) + "\n"


def _amount_text(amount: Amount, unit: str) -> str:
    def number(value: float) -> str:
        return np.format_float_positional(value / _UNITS[unit], 6, fractional=False, trim="-")

    parts = ", ".join(f"{dtype} {number(value)}" for dtype, value in amount.by_dtype().items())
    return f"{number(amount.total)} {unit}, {one_line(amount.basis)}" + (f"; {parts}" if parts else "")


def _amount(text: str) -> Amount | None:
    if not text:
        return None
    if not (found := _AMOUNT.fullmatch(text)):
        raise ValueError(f"{text[:60]!r} is not a step or a peak")
    unit, parts = _UNITS[found[2]], re.findall(r"(\w+) (-?\d{1,18}(?:\.\d+)?)", found[4] or "")
    return Amount(float(found[1]) * unit, found[3], tuple(Part("", dtype, float(n) * unit) for dtype, n in parts))


def from_text(text: str, name: str) -> Decisions:
    """Reads the text of the file called `name`."""
    lines = {number: " ".join(line.split()) for number, line in enumerate(text.splitlines(), 1)}
    lines = {number: line for number, line in lines.items() if line and not line.startswith("#")}
    where = ""
    try:
        if any(line.startswith(("<<<<<<<", ">>>>>>>")) for line in lines.values()):
            raise ValueError("it holds an unresolved merge conflict")
        header = _header([found for line in lines.values() if (found := _FIELD.fullmatch(line))], name)
        mesh, collectives = _mesh(header) if header.mesh else None, list[Collective]()
        usage = Usage(_amount(header.step), _amount(header.peak), header.target)
        for number, line in lines.items():
            if not _FIELD.fullmatch(line):
                where = f" at line {number}"
                collectives += _row(line, mesh, _MAX_COLLECTIVES - len(collectives))
        where = ""
        if header.collectives != len(collectives):
            raise ValueError(f"it should list {header.collectives} collectives, and lists {len(collectives)}")
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(
            f"The snapshot {name} is damaged{where}: {error}. Restore it, or delete it and run pytest --spmd-update."
        ) from None
    jax = "" if header.jax == "unknown" else header.jax
    return Decisions(
        Collectives(collectives), mesh, header.of, header.stage, jax, platform=header.platform, usage=usage
    )


class _Header(msgspec.Struct):
    of: Literal["xla", "prediction"]
    stage: Literal["partitioned", "final"]
    jax: str
    collectives: int
    platform: Literal["", "cpu", "gpu", "tpu"] = ""
    mesh: str = ""
    devices: str = ""
    target: str = ""
    step: str = ""
    peak: str = ""


def _header(found: list[re.Match[str]], name: str) -> _Header:
    fields = {match[1]: match[2] for match in found}
    if not re.fullmatch(r"\d{1,9}", fields.get("format", "")):
        raise ValueError("it does not say which format it is in")
    files.check_version(int(fields["format"]), VERSION, f"The snapshot {name}")
    if len(fields) < len(found):
        raise ValueError("a line of its header is there twice")
    return msgspec.convert(fields, _Header, strict=False)


def _mesh(header: _Header) -> Mesh:
    ids = list(map(int, header.devices.split(","))) if header.devices else None
    try:
        return checked_mesh(list(parse_sizes(header.mesh).items()), ids)
    except InputError:
        raise ValueError(f"{header.mesh[:40]!r} is not a mesh") from None


def _row(line: str, mesh: Mesh | None, room: int) -> list[Collective]:
    if not (row := _ROW.fullmatch(line)) or int(row[1]) > room:
        raise ValueError(f"{line[:60]!r} is not a collective")
    repeats, kind, dtype, shape, operand, devices, count, known_trips, unknown = row.groups()
    runs = Runs.stored(None if unknown else int(count or 1), int(known_trips or 1))
    found = checked_collective(kind, _LONG_NAMES.get(dtype, dtype), _sizes(shape), devices, mesh)
    return [replace(found, _runs=runs).sent_from(tuple(_sizes(operand)) if operand else None)] * int(repeats)


def _sizes(shape: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", shape)]
