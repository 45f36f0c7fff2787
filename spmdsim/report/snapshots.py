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
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Literal

import msgspec

from spmdsim._util import files
from spmdsim.analysis.diff import Decisions
from spmdsim.analysis.routes import can_name
from spmdsim.errors import InputError
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.runs import Runs
from spmdsim.report.diffs import describe
from spmdsim.report.stored import DTYPES, checked_collective
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import short_dtype
from spmdsim.sharding.parse import checked_mesh, parse_sizes

VERSION = 1
SUFFIX = ".spmd"
BANNER = "# spmdsim snapshot. To accept a change, run pytest --spmd-update."

_MAX_COLLECTIVES = 1_000_000
_FIELD = re.compile(r"(format|of|stage|jax|platform|mesh|devices|collectives): ?(.*)")
_ROW = re.compile(r"(\d{1,9}) x (\w+) (\w+)\[((?:\d{1,18},?)*+)\] (.+?)(?:, (\d{1,18}|\?) times)?")
_LONG_NAMES = {short_dtype(name): name for name in DTYPES}


def looks_like_snapshot(text: str) -> bool:
    return text.lstrip().startswith(("# spmdsim snapshot", "format:"))


def to_text(decisions: Decisions) -> str:
    mesh = decisions.mesh if can_name(decisions.mesh) else None
    fields = {
        "format": VERSION,
        "of": decisions.of,
        "stage": decisions.stage,
        "jax": decisions.jax or "unknown",
        "platform": decisions.platform or None,
        "mesh": mesh,
        "devices": mesh and mesh.device_ids and ",".join(map(str, mesh.device_ids)),
        "collectives": len(decisions.collectives),
    }
    ordered = sorted(decisions.collectives, key=lambda c: (c.kind, c.axes, c.dtype, c.shape, describe(c, whole=True)))
    rows = [f"{n} x {row}" for row, n in Counter(describe(c, whole=True) for c in ordered).items()]
    header = [BANNER, *(f"{key}: {value}" for key, value in fields.items() if value is not None)]
    return "\n".join([*header, *([""] if rows else []), *rows]) + "\n"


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
    return Decisions(Collectives(collectives), mesh, header.of, header.stage, jax, platform=header.platform)


class _Header(msgspec.Struct):
    of: Literal["xla", "prediction"]
    stage: Literal["partitioned", "final"]
    jax: str
    collectives: int
    platform: Literal["", "cpu", "gpu", "tpu"] = ""
    mesh: str = ""
    devices: str = ""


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
    repeats, kind, dtype, shape, devices, times = row.groups()
    runs = Runs.stored(None if times == "?" else int(times or 1), None)
    sizes = [int(size) for size in re.findall(r"\d+", shape)]
    found = checked_collective(kind, _LONG_NAMES.get(dtype, dtype), sizes, devices, mesh)
    return [replace(found, _runs=runs)] * int(repeats)
