"""How values flow through a function: who uses each, what loops and calls hand on, and what is needed at all.

    for user in users(body)[value]: ...                 # None stands for a block's return
    for sources, targets in edges(loop): ...            # (initial, yielded) -> (result, the regions' arguments)

All of it is for ordinary blocks. An open `Graph` keeps its own users up to date, and drops dead ops as it goes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from spmdsim.ir.nodes import Block, Op, Value
from spmdsim.ir.ops import EFFECTS, WITH_BODY, has_plain_regions, inputs

Users = defaultdict[Value, list[Op | None]]

MAY_HAVE_EFFECT = EFFECTS | WITH_BODY | {"custom_call", "sdy.sharding_constraint"}
"""No op with another name has an effect."""


def blocks_in(body: Block) -> Iterator[Block]:
    """The block, and then all those inside it."""
    yield body
    for op in body.ops:
        for region in op.regions:
            yield from blocks_in(region)


def users(body: Block) -> Users:
    """The ops that use each value, once for each operand, in this block and inside it. None stands for a return."""
    found: Users = defaultdict(list)
    for block in blocks_in(body):
        for value in block.returns:
            found[value].append(None)
        for op in block.ops:
            for value in op.operands:
                found[value].append(op)
    return found


class Edge(NamedTuple):
    """Each of the `targets` holds one of the `sources`, unchanged. Shardy: a data-flow edge."""

    sources: Sequence[Value]
    targets: Sequence[Value]


def edges(op: Op) -> Iterator[Edge]:
    """What a loop, a branch, a call or a barrier hands on. In and out of a `shard_map`, the shape changes."""
    if op.name == "while":
        condition, body = op.regions
        yield from map(Edge, zip(op.operands, body.returns), zip(op.results, condition.args, body.args))
    elif op.name in WITH_BODY:
        yield from map(Edge, zip(op.operands), zip(op.regions[0].args))
        yield from map(Edge, zip(*(region.returns for region in op.regions)), zip(op.results))
    elif op.name == "optimization_barrier":
        yield from map(Edge, zip(op.operands), zip(op.results))


def handed_over(ops: Iterable[Op]) -> dict[Value, Sequence[Value]]:
    """For each target of these ops' edges, the values that it can take over."""
    return {target: sources for op in ops for sources, targets in edges(op) for target in targets}


def has_effect(op: Op, ops_in: Callable[[Block], Iterable[Op]] = attrgetter("ops")) -> bool:
    """Whether an op must stay even if nothing uses its results."""
    if op.name not in MAY_HAVE_EFFECT:
        return False
    if op.name in WITH_BODY:
        return any(has_effect(inner, ops_in) for region in op.regions for inner in ops_in(region))
    if op.name == "sdy.sharding_constraint":
        return bool(op.result.sharding and op.result.sharding.unreduced)
    return op.name in EFFECTS or bool(op.attrs.get("has_side_effect"))


def needed(ops: Sequence[Op], live: set[Value], inputs_of: Callable[[Op], Iterable[Value]] = inputs) -> list[Op]:
    """Those of the ops that lead to a `live` value or to an effect. All that they read is added to `live`."""
    kept = []
    for op in reversed(ops):
        if not live.isdisjoint(op.results) or has_effect(op):
            kept.append(op)
            live.update(inputs_of(op) if op.regions and not has_plain_regions(op) else op.operands)
    return kept[::-1]


def remove_dead_code(body: Block) -> None:
    """Edits a block, and the loops and branches in it, so that only the `needed` ops are left."""
    live: set[Value] = set()

    def sweep(block: Block) -> None:
        live.update(block.returns)
        block.ops = needed(block.ops, live, sweep_inside)

    def sweep_inside(op: Op) -> Iterable[Value]:
        if op.name not in WITH_BODY:  # A reducer may be shared with another module.
            return inputs(op)
        for region in op.regions:
            sweep(region)
        return op.operands

    sweep(body)
