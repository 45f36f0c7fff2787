"""Plans and observations as JSON. A file says which format it is in, and every format that was ever written opens.

    {"format": "spmdsim.decisions", "version": 1, "of": "prediction", "stage": "partitioned", "jax": "0.12.1",
     "mesh": {"axes": ["x", "y"], "sizes": [2, 4], "device_ids": null},
     "collectives": [{"kind": "all_gather", "dtype": "float32", "shape": [16, 8], "devices": "over y", ...}], ...}

Devices are stored in the words of `analysis.routes`, so a plan for 8,192 of them is as small as one for 8. A key may
be added within a version; readers pass over those they do not know. docs/formats.md lists them all.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import replace
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np

from spmdsim._util import files
from spmdsim.analysis.diff import Changes, Decisions
from spmdsim.analysis.outline import Loop, Outline
from spmdsim.analysis.routes import parse_route, route
from spmdsim.analysis.usage import Move, Usage
from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.records.collective import KINDS, PAIRWISE, Collective, Collectives
from spmdsim.records.reason import Reason
from spmdsim.records.runs import Runs
from spmdsim.records.source import Source
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_type
from spmdsim.sharding.parse import checked_mesh

FORMAT = "spmdsim.decisions"
VERSION = 1

_MAX_NUMBER = (1 << 63) - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_NUMBER)]
_NUMPY_TYPES = {np.dtype(code).name for code in "?bhilqBHILQefdFD"}
DTYPES = frozenset(_NUMPY_TYPES | {name for name in dir(ml_dtypes) if re.match(r"b?float\d|u?int\d", name)})


def dumps(data: dict[str, Any]) -> str:
    """A line for each key, and for each item of a list, so that files are compact and `grep` finds whole records."""

    def spelled(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {spelled(value)}" for key, value in data.items()) + "\n}\n"


def prediction_to_json(prediction: Prediction, usage: Usage | None = None) -> dict[str, Any]:
    main = prediction.annotated.module.main
    names = main.arg_names or [""] * len(main.body.args)
    return decisions_to_json(replace(Decisions.predicted(prediction), usage=usage or Usage())) | {
        "simulates": prediction.xla,
        "arguments": [{"name": name, "type": repr(value)} for name, value in zip(names, main.body.args)],
        "results": [
            {"type": format_type(value.type.dtype, value.shape, sharding) if value.type.is_tensor else value.type.text}
            for value, sharding in zip(main.body.returns, main.result_shardings or [None] * len(main.body.returns))
        ],
    }


def decisions_to_json(decisions: Decisions) -> dict[str, Any]:
    mesh, outline = decisions.mesh, decisions.outline
    ids = list(mesh.device_ids) if mesh and mesh.device_ids else None
    return {
        "format": FORMAT,
        "version": VERSION,
        "of": decisions.of,
        "stage": decisions.stage,
        "jax": decisions.jax,
        "platform": decisions.platform or None,
        "mesh": mesh and msgspec.to_builtins(_Mesh([*mesh.shape], [*mesh.shape.values()], ids)),
        "bytes_sent": decisions.collectives.total_bytes,
        "collectives": [collective_to_json(c) for c in decisions.collectives],
        "caveats": list(decisions.notes),
        "program": outline and outline_to_json(outline),
        "usage": msgspec.to_builtins(decisions.usage) if decisions.usage.peak else None,
    }


def collective_to_json(c: Collective) -> dict[str, Any]:
    return {
        "kind": c.kind,
        "dtype": c.dtype,
        "shape": list(c.shape),
        **({"operand_shape": list(c._sent_shape)} if c._sent_shape else {}),
        "axes": list(c.axes),
        "devices": route(c, c._mesh),
        "group_size": c.group_size,
        "bytes": c.bytes,
        "count": c.count,
        **({"known_trips": c.runs} if c.count is None else {}),
        "source": _source_to_json(c.source),
        "why": c.why and _reason_to_json(c.why),
    }


def _reason_to_json(why: Reason) -> dict[str, Any]:
    kept = {key: list(value) if type(value) is tuple else value for key, value in vars(why).items() if key != "ends"}
    return kept | {"text": str(why)}


def changes_to_json(changes: Changes) -> dict[str, Any]:
    return {
        "added": [collective_to_json(c) for c in changes.added],
        "removed": [collective_to_json(c) for c in changes.removed],
        "resized": [{"before": collective_to_json(a), "after": collective_to_json(b)} for a, b in changes.resized],
        "bytes_before": changes.bytes_before,
        "bytes_after": changes.bytes_after,
        "step": _move_to_json(changes.step),
        "peak": _move_to_json(changes.peak),
    }


def _move_to_json(move: Move | None) -> dict[str, Any] | None:
    if move is None:
        return None
    totals = {"before": move.before.total, "after": move.after.total, "basis": move.after.basis}
    verdict = {"tolerance": move.tolerance, "moved": bool(move)}
    return totals | verdict | ({"by_dtype": move.by_dtype(), "by_place": move.by_place()} if move else {})


def outline_to_json(outline: Outline) -> dict[str, Any]:
    loops = [loop._asdict() | {"source": _source_to_json(loop.source)} for loop in outline.loops]
    return {"ops": outline.ops, "loops": loops, "fingerprint": outline.fingerprint}


def _source_to_json(source: Source) -> dict[str, Any]:
    place = {"file": source.file, "line": source.line, "scope": source.scope, "phase": source.phase}
    return place | {"path": source.path, "stack": [list(frame) for frame in source.stack]}


def from_json(text: str, name: str) -> Decisions:
    """Reads the text of the file called `name`."""
    if isinstance(record := record_in(text, name), str):
        raise InputError(f"{name} records a failure, not a program: {record}")
    return record


def record_in(text: str, name: str) -> Decisions | str:
    """What was decided, or else how XLA failed."""
    try:
        data = json.loads(text)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f"{name} is JSON, but not a saved plan or observation. Give a file that `save` wrote.")
        files.check_version(msgspec.convert(data.get("version"), int), VERSION, name)
        return msgspec.convert(data.get("failure"), str | None) or _decisions(msgspec.convert(data, _Record))
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{name} is damaged: {error}. Restore it, or save it again.") from None


class _Mesh(msgspec.Struct):
    """In lists, because the order of the axes matters and tools sort keys."""

    axes: list[str]
    sizes: list[_Count]
    device_ids: list[_Count] | None = None


class _Loop(msgspec.Struct):
    depth: Annotated[int, msgspec.Meta(ge=0, le=1000)]
    ops: _Count
    source: Source
    trips: _Count | None = None


class _Program(msgspec.Struct):
    ops: dict[str, _Count]
    loops: list[_Loop]
    fingerprint: str


class _Collective(msgspec.Struct):
    kind: str
    dtype: str
    shape: list[_Count]
    devices: str
    source: Source
    count: _Count | None = None
    known_trips: _Count | None = None
    operand_shape: tuple[_Count, ...] | None = None
    why: Reason | None = None

    def on(self, mesh: Mesh | None) -> Collective:
        found = checked_collective(self.kind, self.dtype, self.shape, self.devices, mesh).sent_from(self.operand_shape)
        return replace(found, _runs=Runs.stored(self.count, self.known_trips), source=self.source, why=self.why)


class _Record(msgspec.Struct):
    of: str
    stage: str
    jax: str
    caveats: tuple[str, ...]
    collectives: list[_Collective]
    platform: str | None = None
    mesh: _Mesh | None = None
    program: _Program | None = None
    usage: Usage | None = None


def _decisions(record: _Record) -> Decisions:
    mesh = outline = None
    if given := record.mesh:
        mesh = checked_mesh(list(zip(given.axes, given.sizes, strict=True)), given.device_ids or None)
    if program := record.program:
        loops = (Loop(**msgspec.structs.asdict(loop)) for loop in program.loops)
        outline = Outline(program.ops, tuple(loops), program.fingerprint)
    collectives = Collectives(c.on(mesh) for c in record.collectives)
    about = record.of, record.stage, record.jax, record.caveats
    return Decisions(collectives, mesh, *about, lambda: outline, record.platform or "", usage=record.usage or Usage())


def checked_collective(kind: str, dtype: str, shape: list[int], devices: str, mesh: Mesh | None) -> Collective:
    if kind not in KINDS or dtype not in DTYPES:
        raise ValueError(f"{kind if kind not in KINDS else dtype!r} is neither a collective nor an element type")
    if math.prod(shape) > _MAX_NUMBER:
        raise ValueError("no array is that large")
    return Collective(kind, dtype, tuple(shape), parse_route(devices, kind in PAIRWISE, mesh), _mesh=mesh)
