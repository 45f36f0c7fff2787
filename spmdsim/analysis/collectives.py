"""Reads the collectives off a per-device program. Nothing is listed that is not in it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from spmdsim.analysis.op_names import called
from spmdsim.ir import NO_ATTRS, Block, Module, Op, Type
from spmdsim.ir.attr_text import ragged_groups
from spmdsim.ir.loops import trip_count
from spmdsim.ir.ops import CALLS, CONTROL_FLOW, callee, group_mode
from spmdsim.ir.syntax import integers
from spmdsim.records.collective import KINDS, PAIRWISE, Collective, Collectives
from spmdsim.records.reason import WRITTEN_BY_USER, Reason
from spmdsim.records.runs import Runs
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.modes import id_space, process_groups

_OF_INTEREST = frozenset({*KINDS, *CALLS, *CONTROL_FLOW, "custom_call"})


def collectives(module: Module, mesh: Mesh | None = None) -> Collectives:
    """In program order. One in a branch counts as if the branch were always taken."""
    return Collectives(_in_block(module, mesh or module.mesh, module.main.body, Runs(), False))


def _in_block(module: Module, mesh: Mesh | None, block: Block, runs: Runs, in_branch: bool) -> Iterator[Collective]:
    for op in block.ops:
        if op.name not in _OF_INTEREST:
            continue
        if op.name == "while":
            for region, inner in zip(op.regions, runs.in_loop(trip_count(op), op.loc.source)):
                yield from _in_block(module, mesh, region, inner, in_branch)
        elif op.name in ("case", "if"):
            for region in op.regions:
                yield from _in_block(module, mesh, region, runs, True)
        elif name := callee(op):
            yield from _in_block(module, mesh, module.functions[name].body, runs, in_branch)
        elif kind := _kind(op):
            members, source, why = _members(op, kind, module), op.loc.source, _reason(op)
            for type in _moved(op, kind):
                if members.size > 1 and type.size:
                    c = Collective(kind, type.numpy.name, type.shape, members, runs, source, why, mesh, op, in_branch)
                    yield c.sent_from(op.operands[0].shape)


def _reason(op: Op) -> Reason:
    why = op.why or Reason(WRITTEN_BY_USER)
    if why.op in ("custom_call", "sdy.reshard") and op.origin is not None and op.origin.name == why.op:
        return replace(why, called=called(op.origin))
    return why


def _kind(op: Op) -> str | None:
    if op.name == "custom_call":
        return "ragged_all_to_all" if op.attrs.call_target_name == "ragged_all_to_all" else None
    return None if op.attrs.get("is_host_transfer") else op.name


def _moved(op: Op, kind: str) -> list[Type]:
    return [value.type for value in (op.operands if kind == "send" else op.results) if value.type.is_tensor]


def _members(op: Op, kind: str, module: Module) -> Groups:
    """The op's groups as process ids. Where those are its own ids, they are not listed."""
    written, grid = _written_groups(op, kind), (module.replicas, module.partitions)
    if kind in PAIRWISE and written.is_listed and all(source == target for source, target in written.rows):
        return Groups.of([])
    mode = "cross_partition" if kind == "ragged_all_to_all" else group_mode(op)
    if mode == "flattened_ids" or (mode == "cross_partition" and module.replicas == 1 and written.size):
        return written
    _, everyone = id_space(mode, *grid)
    rows = written.rows if written.size or kind in PAIRWISE else (tuple(everyone),)
    return Groups.of(process_groups(mode, rows, *grid))


def _written_groups(op: Op, kind: str) -> Groups:
    if kind == "ragged_all_to_all":
        return ragged_groups(op)
    if kind == "send" and "source_target_pairs" not in op.attrs:
        text = op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("_xla_send_recv_source_target_pairs", "")
        return Groups.of(map(integers, re.findall(r"\{[\d, ]+\}", text)))
    return op.attrs.get("source_target_pairs") or op.attrs.replica_groups
