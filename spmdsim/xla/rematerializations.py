"""Puts the "involuntary full rematerialization" warnings of a log into findings.

    ... cannot go from sharding {devices=[4,2,1]<=[2,4]T(1,0)} to {devices=[1,1,8]<=[8]} efficiently for HLO operation
    %copy.1 = f32[1,3,32]{2,1,0} copy(%sin.1), ..., metadata={op_name="jit(f)/sharding_constraint" ...}

The shape there is one device's, so the array is f32[4,6,32]. The log has no program, but the reshard alone can be
predicted, and so can other ways to do it.
"""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

from spmdsim._util import logs
from spmdsim.compiler import versions
from spmdsim.compiler.options import PLATFORMS, Options
from spmdsim.compiler.simplify import gspmd
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.errors import Error, InputError
from spmdsim.frontend.hlo import named
from spmdsim.ir import Type, Value, hlo_text, tensor
from spmdsim.ir.types import mlir_dtype
from spmdsim.records.finding import Finding, Findings
from spmdsim.records.sharded_type import ShardedType
from spmdsim.records.source import Source
from spmdsim.records.units import format_bytes
from spmdsim.search.findings.fixes import named as named_sharding
from spmdsim.search.findings.fixes import spec_of_type
from spmdsim.search.findings.waypoints import cheapest_route, collectives_along
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.parse import parse_mesh
from spmdsim.sharding.sharding import Dim, Sharding
from spmdsim.sharding.spec import Spec, format_spec

_WARNING = re.compile(
    r"Involuntary full rematerialization\..{0,80}? from sharding (?P<before>\{.*?\}) to (?P<after>\{.*?\}) "
    r"(?:efficiently|without doing a full)(?:.{0,60}? HLO operation:? %?[\w.\-]+ = (?P<instruction>.*))?"
)
_UNTRIED = "Not tried, as the log does not have the program."
_AGREE = "Find the two annotations that ask for these shardings, and have them agree."


class _Warning(NamedTuple):
    """Older releases do not print the instruction, and then there is no `shard`."""

    before: str
    after: str
    shard: hlo_text.Array | None
    source: Source


def explained(log: str, mesh: Any = None, platform: str | None = None) -> Findings:
    """Largest first. `mesh` names the axes of shardings that only count devices."""
    counts = Counter(map(_read, _WARNING.finditer(logs.without_colours(log))))
    if not counts:
        raise InputError("The log's warnings are cut short before their shardings. Give each on one whole line.")
    options = Options(versions.for_version(jax.__version__)[0], PLATFORMS.get((platform or "").lower(), "cpu"))
    known = parse_mesh(mesh) if mesh else None
    found = (_repeated(_finding(warning, known, options), count) for warning, count in counts.items())
    return Findings(sorted(found, key=lambda finding: -finding.bytes))


def _read(found: re.Match[str]) -> _Warning:
    instruction = hlo_text.Instruction("", found["instruction"] or "", 0)
    try:
        (shard,), source = hlo_text.arrays(instruction.shape), hlo_text.HloModule().source(instruction)
    except (InputError, ValueError):
        return _Warning(found["before"], found["after"], None, Source())
    return _Warning(found["before"], found["after"], shard, source)


def _repeated(finding: Finding, count: int) -> Finding:
    """Each layer warns, and so does each process of a job."""
    again = f", and the log warns of it {count} times" if count > 1 else ""
    return dataclasses.replace(finding, cost=finding.cost + again, places=count)


def _finding(warning: _Warning, known: Mesh | None, options: Options) -> Finding:
    source = warning.source
    shardings = _shardings(warning, None)
    if known and shardings:
        if (count := max(sharding.mesh.size for sharding in shardings)) != known.size:
            raise InputError(f"The mesh {known} does not have the devices of the log, which are {count}. Correct it.")
        shardings = _shardings(warning, known)
    if warning.shard is None or shardings is None:
        message = f"XLA has no direct way to take an array from {warning.before} to {warning.after}."
        return Finding("last-resort", source, message, "all of that array on every device", _AGREE, saving=_UNTRIED)
    before, after = shardings
    mesh = max(before.mesh, after.mesh, key=lambda mesh: mesh.size)
    shape = tuple(size * dim.shards for size, dim in zip(warning.shard.shape, before.dims)) or warning.shard.shape
    type = tensor(shape, mlir_dtype(np.dtype(warning.shard.dtype)))
    old, new = (ShardedType(warning.shard.dtype, shape, sharding) for sharding in shardings)
    whole = Sharding(mesh, (Dim(),) * len(shape))
    moved = collectives_along(type, (before, whole, after), mesh, options)
    op = f" at {source.path}" if source.path else ""
    message = f"XLA has no direct way to take {old} to {new}{op}, so it replicates the array and slices it again."
    if not (known or named.is_named(warning.before + warning.after)):
        message += f" The log names no axes, so the mesh is taken as {mesh}: give yours with --mesh."
    cost = f"{format_bytes(moved.total_bytes)} sent by each device, which holds all {format_bytes(stored_bytes(type))}"
    finding = Finding("last-resort", source, message, cost, _AGREE, moved.total_bytes, saving=_UNTRIED)
    if before.mesh.single_device is not None or after.mesh.single_device is not None:
        fix = (
            "Only one device has the array, as happens with a callback. Call that inside jax.shard_map, so that each "
            "device handles its own shard, or load the array outside jax.jit with jax.make_array_from_callback."
        )
        return dataclasses.replace(finding, fix=fix)
    return _with_a_route(finding, type, spec_of_type(old, mesh), spec_of_type(new, mesh), mesh, options)


def _shardings(warning: _Warning, known: Mesh | None) -> tuple[Sharding, Sharding] | None:
    """None if they are damaged, or of a kind that we do not read."""
    if warning.shard is None:
        return None
    texts, value = (warning.before, warning.after), Value(tensor(warning.shard.shape, "f32"))
    try:
        if named.is_named("".join(texts)):
            before, after = (each and each.sharding for each in (named.read(text, value.type.rank) for text in texts))
        else:
            before, after = gspmd.shardings_of(value, texts, known)
    except (Error, LookupError, ValueError):
        return None
    return (before, after) if before and after else None


def _with_a_route(
    finding: Finding, type: Type, before: Spec | None, after: Spec | None, mesh: Mesh, options: Options
) -> Finding:
    if before is None or after is None:
        return finding
    route = cheapest_route(type, before, after, mesh, options)
    if route is None or route[0] >= finding.bytes:
        fix = f"Have the annotations agree, on {format_spec(before)} or on {format_spec(after)}."
        return dataclasses.replace(finding, fix=fix, specs=(before, after))
    steps = (before, route[1], after)
    lines = "".join(f"\nx = jax.lax.with_sharding_constraint(x, {named_sharding(spec)})" for spec in steps)
    saving = f"Tried on this reshard alone: each device sends {format_bytes(route[0])}, and none holds all of it."
    return dataclasses.replace(finding, fix=f"Reshard in steps:{lines}", specs=steps, tried=True, saving=saving)
