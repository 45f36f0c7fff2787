"""Compares two modules as graphs, from their results up, so that the order of ops and their names do not matter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shardy_input import read_input_dump

from spmdsim.compiler.options import Options
from spmdsim.compiler.passes import Compilation
from spmdsim.compiler.propagation import driver
from spmdsim.compiler.simplify.to_hlo import convert_to_hlo
from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import Block, Module, Op, Value
from spmdsim.ir.dataflow import remove_dead_code
from spmdsim.ir.read import parse
from spmdsim.sharding.sharding import Sharding

_SYNONYMS = {
    "sdy.constant": "constant",
    "dot": "dot_general",
    "sdy.all_gather": "sdy.reshard",
    "func.call": "sdy.named_computation",
    "mhlo.topk": "chlo.top_k",
}
_SCALAR_BODIES = {"all_reduce", "reduce", "reduce_scatter", "reduce_window", "scatter", "select_and_scatter", "sort"}


@dataclass
class Comparison:
    """`ops` lists where the graphs differ, and `shardings` where they match but are sharded differently."""

    values: int = 0
    ops: list[str] = field(default_factory=list)
    shardings: list[str] = field(default_factory=list)
    pairs: list[tuple[Op, Op]] = field(default_factory=list)


def name_of(op: Op) -> str:
    return _SYNONYMS.get(op.name, op.name.replace("mhlo.", "chlo."))


def _essence(sharding: Sharding | None) -> object:
    """Every way to say "replicated" is the same."""
    if sharding is None or not (sharding.unreduced or any(dim.axes for dim in sharding.dims)):
        return sharding and sharding.mesh.single_device
    return sharding.mesh, [dim.axes for dim in sharding.dims], sharding.unreduced


def compare(ours: Module, theirs: Module) -> Comparison:
    found = Comparison()
    a, b = ours.main, theirs.main
    for i, (mine, other) in enumerate(
        zip(a.result_shardings or (), b.result_shardings or [None] * len(b.body.returns))
    ):
        if _essence(mine) != _essence(other):
            found.shardings.append(f"result {i}: ours {mine}, Shardy's {other}")
    pending, seen, partner = list(_block_pairs(a.body, b.body)), set(), {}
    while pending:
        mine, other = pair = tuple(map(_past_barriers, pending.pop()))
        if pair in seen:
            continue
        seen.add(pair)
        found.values += 1
        if problem := _mismatch(mine, other, partner):
            found.ops.append(problem)
            continue
        in_manual_body = other.op is None and other.sharding is None and other not in b.body.args
        if _essence(mine.sharding) != _essence(other.sharding) and not in_manual_body:
            found.shardings.append(f"{mine.op or 'argument'}: ours {mine}, Shardy's {other}")
        if mine.op and other.op and (mine.op, other.op) not in seen:
            seen.add((mine.op, other.op))
            found.pairs.append((mine.op, other.op))
            pending += _op_pairs(mine.op, other.op, theirs, found)
    return found


def _past_barriers(value: Value) -> Value:
    """XLA drops a propagation barrier after Shardy's last dump, and we drop it before.

    Shardy also has ops to move a value to and from one device, which our partitioner does where it is used.
    """
    while (op := value.op) and (op.name == "sdy.propagation_barrier" or _is_for_one_device(op)):
        value = op.operands[0]
    return value


def _is_for_one_device(op: Op) -> bool:
    ends = (op.operands[0], op.result) if op.name == "sdy.reshard" else ()
    return any(value.sharding and value.sharding.mesh.single_device is not None for value in ends)


def _mismatch(mine: Value, other: Value, partner: dict[Value, Value]) -> str | None:
    a, b = mine.op, other.op
    if mine.type is not other.type or (a is None) != (b is None):
        return f"ours {a or mine}, Shardy's {b or other}"
    if (
        a
        and b
        and (name_of(a), len(a.operands), a.results.index(mine))
        != (name_of(b), len(b.operands), b.results.index(other))
    ):
        return f"ours {a}, Shardy's {b}"
    shared_freely = a and (a.name == "constant" or (a.name == "broadcast_in_dim" and not a.operands[0].shape))
    if (
        mine.shape
        and not shared_freely
        and (partner.setdefault(mine, other), partner.setdefault(other, mine)) != (other, mine)
    ):
        return f"{a or mine} is one value in one module, and several in the other"
    return None


def _op_pairs(a: Op, b: Op, theirs: Module, found: Comparison) -> Iterator[tuple[Value, Value]]:
    yield from zip(a.operands, b.operands)
    declared = [list(map(_essence, op.attrs.get("in_shardings", ()))) for op in (a, b)]
    if declared[0] != declared[1]:
        found.shardings.append(f"in_shardings: ours {a.attrs.in_shardings}, Shardy's {b.attrs.in_shardings}")
    if a.name not in _SCALAR_BODIES:
        regions = [theirs.functions[b.attrs.callee].body] if b.name == "func.call" else b.regions
        for mine, other in zip(a.regions, regions):
            yield from _block_pairs(mine, other)


def _block_pairs(a: Block, b: Block) -> Iterator[tuple[Value, Value]]:
    yield from zip(a.returns, b.returns)
    yield from zip(a.args, b.args)
    yield from zip(
        *([v for op in block.ops if op.attrs.get("has_side_effect") for v in op.operands] for block in (a, b))
    )


def order_of(module: Module) -> list[str]:
    """The ops in order, less constants and spread scalars: each use gets a copy, so they have no place of their own."""
    constant: set[Value] = set()
    order = []
    for op in module.main.body.walk():
        if not op.regions and constant.issuperset(op.operands):
            constant.update(op.results)
        elif any(value.shape for value in op.results) and (op.name != "broadcast_in_dim" or op.operands[0].shape):
            order.append(f"{name_of(op)} {op.result.type}")
    return order


def differences(folder: Path, behaviours: Behaviours) -> dict[str, list[str]]:
    """Checks spmdsim against the dumps in a folder: JAX's `input.mlir`, and Shardy's `sdy00.mlir` to `sdy03.mlir`.

    folds       what we make of JAX's module has the ops of dump 00, in its order
    shardings   given dump 00, we give each value the sharding that it has in dump 02
    whole       from JAX's module, we reach the ops and shardings of dump 03
    """
    arrived = convert_to_hlo.run(parse((folder / "input.mlir").read_text()), Compilation(Options(behaviours)))
    received = read_input_dump((folder / "sdy00.mlir").read_text())
    ours, theirs = (driver.annotate(driver.pose(module, behaviours)) for module in (arrived, received))
    folds = compare(arrived, received).ops
    for module in (arrived, received):
        remove_dead_code(module.main.body)
    if not folds and order_of(arrived) != order_of(received):
        folds = ["the same ops, in another order"]
    propagated = compare(theirs.module, parse((folder / "sdy02.mlir").read_text()))
    driver.settle(ours)
    whole = compare(ours.module, parse((folder / "sdy03.mlir").read_text()))
    return {"folds": folds, "shardings": propagated.ops + propagated.shardings, "whole": whole.ops + whole.shardings}
