"""Plans and observations as JSON. A file says which format it is in, and every format that was ever written opens.

    {"format": "spmdsim.decisions", "version": 1, "of": "prediction", "stage": "partitioned", "jax": "0.12.1",
     "mesh": {"axes": ["x", "y"], "sizes": [2, 4], "device_ids": null},
     "collectives": [{"kind": "all_gather", "dtype": "float32", "shape": [16, 8], "devices": "over y", ...}], ...}

Devices are stored in the words of `analysis.routes`, so a plan for 8,192 of them is as small as one for 8. A key may
be added within a version; readers pass over those they do not know. docs/regression-testing.md lists them all.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from spmdsim._util import files
from spmdsim.analysis.diff import Changes, Decisions
from spmdsim.analysis.outline import Loop, Outline
from spmdsim.analysis.routes import parse_route, route
from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.records.collective import KINDS, PAIRWISE, Collective, Collectives
from spmdsim.records.reason import Reason
from spmdsim.records.runs import Runs
from spmdsim.records.source import Frame, Source
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_type
from spmdsim.sharding.parse import checked_mesh

FORMAT = "spmdsim.decisions"
VERSION = 1

_MAX_NUMBER = 1 << 63
_NUMPY_TYPES = {np.dtype(code).name for code in "?bhilqBHILQefdFD"}
DTYPES = frozenset(_NUMPY_TYPES | {name for name in dir(ml_dtypes) if re.match(r"b?float\d|u?int\d", name)})


def to_json(prediction: Prediction) -> str:
    """What `plan.save("plan.json")` writes."""
    return dumps(prediction_to_json(prediction))


def dumps(data: dict[str, Any]) -> str:
    """A line for each key, and for each item of a list, so that files are compact and `grep` finds whole records."""

    def spelled(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {spelled(value)}" for key, value in data.items()) + "\n}\n"


def prediction_to_json(prediction: Prediction) -> dict[str, Any]:
    main = prediction.annotated.module.main
    names = main.arg_names or [""] * len(main.body.args)
    return decisions_to_json(Decisions.predicted(prediction)) | {
        "simulates": prediction.xla,
        "arguments": [{"name": name, "type": repr(value)} for name, value in zip(names, main.body.args)],
        "results": [
            {"type": format_type(value.type.dtype, value.shape, sharding) if value.type.is_tensor else value.type.text}
            for value, sharding in zip(main.body.returns, main.result_shardings or [None] * len(main.body.returns))
        ],
    }


def decisions_to_json(decisions: Decisions) -> dict[str, Any]:
    mesh, outline = decisions.mesh, decisions.outline
    return {
        "format": FORMAT,
        "version": VERSION,
        "of": decisions.of,
        "stage": decisions.stage,
        "jax": decisions.jax,
        "platform": decisions.platform or None,
        "mesh": mesh and _mesh_to_json(mesh),
        "bytes_sent": decisions.collectives.total_bytes,
        "collectives": [collective_to_json(c) for c in decisions.collectives],
        "caveats": list(decisions.notes),
        "program": outline and outline_to_json(outline),
    }


def _mesh_to_json(mesh: Mesh) -> dict[str, Any]:
    """In lists, because the order of the axes matters and tools sort keys."""
    ids = mesh.device_ids and list(mesh.device_ids)
    return {"axes": list(mesh.shape), "sizes": list(mesh.shape.values()), "device_ids": ids}


def collective_to_json(c: Collective) -> dict[str, Any]:
    return {
        "kind": c.kind,
        "dtype": c.dtype,
        "shape": list(c.shape),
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
    passes = {"passes": list(why.passes)} if why.passes else {}
    plain = {key: getattr(why, key) for key in ("rule", "op", "within", "operand", "before", "after", "last_resort")}
    return plain | {"within": list(why.within), **passes, "text": str(why)}


def changes_to_json(changes: Changes) -> dict[str, Any]:
    return {
        "added": [collective_to_json(c) for c in changes.added],
        "removed": [collective_to_json(c) for c in changes.removed],
        "resized": [{"before": collective_to_json(a), "after": collective_to_json(b)} for a, b in changes.resized],
        "bytes_before": changes.bytes_before,
        "bytes_after": changes.bytes_after,
    }


def outline_to_json(outline: Outline) -> dict[str, Any]:
    loops = [loop._asdict() | {"source": _source_to_json(loop.source)} for loop in outline.loops]
    return {"ops": outline.ops, "loops": loops, "fingerprint": outline.fingerprint}


def _source_to_json(source: Source) -> dict[str, Any]:
    place = {"file": source.file, "line": source.line, "scope": source.scope, "phase": source.phase}
    return place | {"path": source.path, "stack": [list(frame) for frame in source.stack]}


def from_json(text: str, name: str) -> Decisions:
    """Reads the text of the file called `name`."""
    record = record_in(text, name)
    if isinstance(record, str):
        raise InputError(f"{name} records a failure, not a program: {record}")
    return record


def record_in(text: str, name: str) -> Decisions | str:
    """What was decided, or else how XLA failed."""
    try:
        data = json.loads(text)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f"{name} is JSON, but not a saved plan or observation. Give a file that `save` wrote.")
        files.check_version(_get(data, "version", int), VERSION, name)
        return _get(data, "failure", str, optional=True) or _decisions(data)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{name} is damaged: {error}. Restore it, or save it again.") from None


def _get(data: Any, key: str, kind: type, *, optional: bool = False) -> Any:
    """A field of the given type. Numbers are counts and sizes."""
    if not isinstance(data, dict) or not (key in data or optional):
        raise ValueError(f"{key!r} is missing")
    value: Any = data.get(key)
    if value is None and optional:
        return None
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < _MAX_NUMBER):
        raise ValueError(f"{key!r} cannot be {json.dumps(value)[:40]}")
    return value


def _each(data: Any, key: str, kind: type) -> list[Any]:
    return [_get({key: item}, key, kind) for item in _get(data, key, list)]


def _decisions(data: dict[str, Any]) -> Decisions:
    mesh = outline = None
    if given := _get(data, "mesh", dict, optional=True):
        ids = _each(given, "device_ids", int) if given.get("device_ids") else None
        mesh = checked_mesh(list(zip(_each(given, "axes", str), _each(given, "sizes", int), strict=True)), ids)
    if program := _get(data, "program", dict, optional=True):
        ops, loops = _get(program, "ops", dict), map(_loop, _each(program, "loops", dict))
        outline = Outline({op: _get(ops, op, int) for op in ops}, tuple(loops), _get(program, "fingerprint", str))
    routes = Routes(mesh)
    collectives = Collectives(_collective(item, routes) for item in _each(data, "collectives", dict))
    of, stage, jax = (_get(data, key, str) for key in ("of", "stage", "jax"))
    notes, platform = tuple(_each(data, "caveats", str)), _get(data, "platform", str, optional=True) or ""
    return Decisions(collectives, mesh, of, stage, jax, notes, lambda: outline, platform)


def _loop(data: dict[str, Any]) -> Loop:
    depth = _get(data, "depth", int)
    if depth > 1000:
        raise ValueError(f"no loop is {depth} deep")
    return Loop(depth, _get(data, "trips", int, optional=True), _get(data, "ops", int), _source(data))


def _collective(data: dict[str, Any], routes: Routes) -> Collective:
    why = None
    if given := _get(data, "why", dict, optional=True):
        rule, op, before, after = (_get(given, key, str) for key in ("rule", "op", "before", "after"))
        within, operand = tuple(_each(given, "within", str)), _get(given, "operand", int, optional=True)
        why = Reason(rule, op, within, operand, before, after, _get(given, "last_resort", bool))
        why = dataclasses.replace(why, passes=tuple(_each(given, "passes", str) if "passes" in given else ()))
    kind, dtype, devices = (_get(data, key, str) for key in ("kind", "dtype", "devices"))
    runs = Runs.stored(_get(data, "count", int, optional=True), _get(data, "known_trips", int, optional=True))
    return routes.collective(kind, dtype, _each(data, "shape", int), devices, runs, _source(data), why)


def _source(data: dict[str, Any]) -> Source:
    source = _get(data, "source", dict)
    frames = _each(source, "stack", list)
    if any(list(map(type, frame)) != [str, int, str] for frame in frames):
        raise ValueError("a stack frame is not a file, a line and a function")
    return Source(tuple(Frame(*frame) for frame in frames), _get(source, "path", str))


class Routes:
    """Makes the collectives of one stored file, reading each description of devices once."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._groups: dict[tuple[str, bool], Groups] = {}

    def collective(
        self,
        kind: str,
        dtype: str,
        shape: Iterable[int],
        devices: str,
        runs: Runs,
        source: Source = Source(),  # noqa: B008 (it is immutable)
        why: Reason | None = None,
    ) -> Collective:
        shape = tuple(shape)
        if kind not in KINDS or dtype not in DTYPES:
            raise ValueError(f"{kind if kind not in KINDS else dtype!r} is neither a collective nor an element type")
        if math.prod(shape) >= _MAX_NUMBER:
            raise ValueError("no array is that large")
        if (key := (devices, kind in PAIRWISE)) not in self._groups:
            self._groups[key] = parse_route(*key, self._mesh)
        return Collective(kind, dtype, shape, self._groups[key], runs, source, why, self._mesh)
