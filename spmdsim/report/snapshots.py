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

from spmdsim._util import files
from spmdsim.analysis.diff import Decisions
from spmdsim.analysis.routes import can_name
from spmdsim.compiler.pipelines import PIPELINES
from spmdsim.errors import InputError
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.runs import Runs
from spmdsim.report.diffs import describe
from spmdsim.report.stored import DTYPES, Routes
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
        fields = _fields([found for line in lines.values() if (found := _FIELD.fullmatch(line))], name)
        mesh = _mesh(fields)
        routes, collectives = Routes(mesh), list[Collective]()
        for number, line in lines.items():
            if not _FIELD.fullmatch(line):
                where = f" at line {number}"
                collectives += _row(line, routes, _MAX_COLLECTIVES - len(collectives))
        where = ""
        if fields["collectives"] != str(len(collectives)):
            raise ValueError(f"it should list {fields['collectives']} collectives, and lists {len(collectives)}")
    except ValueError as error:
        raise InputError(
            f"The snapshot {name} is damaged{where}: {error}. Restore it, or delete it and run pytest --spmd-update."
        ) from None
    jax = "" if fields["jax"] == "unknown" else fields["jax"]
    return Decisions(
        Collectives(collectives), mesh, fields["of"], fields["stage"], jax, platform=fields.get("platform", "")
    )


def _fields(found: list[re.Match[str]], name: str) -> dict[str, str]:
    fields = {match[1]: match[2] for match in found}
    if not re.fullmatch(r"\d{1,9}", fields.get("format", "")):
        raise ValueError("it does not say which format it is in")
    files.check_version(int(fields["format"]), VERSION, f"The snapshot {name}")
    if missing := [key for key in ("of", "stage", "jax", "collectives") if key not in fields]:
        raise ValueError(f"it has no line `{missing[0]}:`")
    if len(fields) < len(found):
        raise ValueError("a line of its header is there twice")
    if fields["of"] not in ("xla", "prediction") or fields["stage"] not in ("partitioned", "final"):
        raise ValueError(f"there is no {fields['stage']!r} stage of {fields['of']!r}")
    if fields.get("platform", "cpu") not in PIPELINES:
        raise ValueError(f"there is no platform {fields['platform']!r}")
    return fields


def _mesh(fields: dict[str, str]) -> Mesh | None:
    if "mesh" not in fields:
        return None
    try:
        axes = list(parse_sizes(fields["mesh"]).items())
    except InputError:
        raise ValueError(f"{fields['mesh'][:40]!r} is not a mesh") from None
    return checked_mesh(axes, list(map(int, fields["devices"].split(","))) if "devices" in fields else None)


def _row(line: str, routes: Routes, room: int) -> list[Collective]:
    if not (row := _ROW.fullmatch(line)) or int(row[1]) > room:
        raise ValueError(f"{line[:60]!r} is not a collective")
    repeats, kind, dtype, shape, devices, times = row.groups()
    count = None if times == "?" else int(times or 1)
    sizes = map(int, re.findall(r"\d+", shape))
    return [routes.collective(kind, _LONG_NAMES.get(dtype, dtype), sizes, devices, Runs.stored(count, None))] * int(
        repeats
    )
