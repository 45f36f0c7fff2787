"""Checks for communication that need not happen. They read the collectives reshard by reshard."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from spmdsim.analysis.explain.reshards import Reshard, reshards
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import POINTWISE, WITH_BODY
from spmdsim.records.collective import KINDS
from spmdsim.search.findings import routes
from spmdsim.search.findings.context import CheckContext, Occurrence
from spmdsim.sharding.notation import format_axes

_LAYOUT_BLIND = POINTWISE | {"reshape", "transpose", "slice", "pad"}  # As good in one sharding as in another.
_FURTHEST = 48  # How many ops a check follows a value through.


def last_resorts(ctx: CheckContext) -> Iterator[Occurrence]:
    for reshard in reshards(c for c in ctx.unclaimed() if c.why and c.why.last_resort):
        message = (
            f"XLA has no direct way to take <subject> {from_to(reshard)} for {reshard.user}, so it replicates it and "
            'slices it again. It calls this an "involuntary full rematerialization".'
        )
        fixes = partial(routes.better_route, ctx, reshard)
        yield Occurrence("last-resort", reshard.source, message, ctx.moved(reshard), fixes, reshard.collectives)


def from_to(reshard: Reshard) -> str:
    return f"from {reshard.before} to {reshard.after}"


def round_trips(ctx: CheckContext) -> Iterator[Occurrence]:
    every = reshards(ctx.unclaimed())
    ending_in = {reshard.collectives[-1]._op: reshard for reshard in every}
    for back in every:
        for there in _reshards_before(back.input, ending_in):
            moved = [*there.collectives, *back.collectives]
            if not _undoes(back, there) or not ctx.claimed.isdisjoint(c._op for c in moved):
                continue
            if _ends(ctx, there.collectives[-1]._op.result, back.collectives[0]._op):
                message = (
                    f"For {there.user}, <subject> goes {from_to(there)}. For {back.user}{ctx.at(back.source)} "
                    "it goes back, and nothing in between needed the change."
                )
                yield Occurrence(
                    "round-trip", there.source, message, ctx.moved(there), partial(routes.stay, ctx, there), moved
                )


def _undoes(back: Reshard, there: Reshard) -> bool:
    """Whether the two have the same ends in opposite order, whatever their element types."""
    return there.before.is_cut_like(back.after) and there.after.is_cut_like(back.before)


def _reshards_before(value: Value, ending_in: dict[Op, Reshard]) -> Iterator[Reshard]:
    """The reshards from which `value` is made by layout-blind ops alone."""
    ops = [value.op]
    for op in ops:
        if op in ending_in:
            yield ending_in[op]
        elif op is not None and op.name in _LAYOUT_BLIND and len(ops) < _FURTHEST:
            ops += [operand.op for operand in op.operands if operand.op not in ops]


def _ends(ctx: CheckContext, value: Value, last: Op) -> bool:
    """Whether every use of `value` leads through layout-blind ops to `last`."""
    values = [value]
    for value in values:
        for user in ctx.users[value]:
            if user is last:
                continue
            if user is None or user.name not in _LAYOUT_BLIND or len(values) > _FURTHEST:
                return False
            values += [] if user.result in values else [user.result]
    return True


def gathers_sliced_again(ctx: CheckContext) -> Iterator[Occurrence]:
    """An op that gathers several operands is one occurrence, told by the largest."""
    by_op: dict[Op | None, list[Reshard]] = {}
    for reshard in reshards(c for c in ctx.unclaimed() if c.kind in ("all_gather", "all_reduce")):
        if any(c.kind == "all_gather" for c in reshard.collectives) and _is_only_sliced(ctx, reshard):
            by_op.setdefault(reshard.origin, []).append(reshard)
    for together in by_op.values():
        reshard = max(together, key=lambda reshard: reshard.collectives[-1].result_bytes)
        moved = [c for each in together for c in each.collectives]
        axes = [axis for axis in ctx.mesh.shape if any(axis in c.axes for c in moved)] or ["its devices"]
        if reshard.why.op == "sdy.reshard" or reshard.why.op in POINTWISE:
            written = ctx.constraints.get(reshard.origin.result) if reshard.origin else None
            cause = f"the constraint{ctx.at(written.loc.source)}" if written else reshard.user
            message = f"For {cause}, <subject> is gathered {from_to(reshard)}, and then only a slice of it is used."
        else:
            message = (
                f"XLA does not keep {reshard.user} split over {format_axes(axes)}. "
                f"It gathers <subject> {from_to(reshard)}, though each device ends up with only a slice."
            )
        yield Occurrence(
            "gather-then-slice",
            reshard.source,
            message,
            ctx.moved(reshard),
            partial(routes.keep_local, ctx, reshard),
            moved,
        )


def _is_only_sliced(ctx: CheckContext, reshard: Reshard) -> bool:
    """Whether every use of a gather ends in a slice that undoes it.

    Only layout-blind ops may come between, and those that were written for the op that asked for the gather.
    """
    last = reshard.collectives[-1]
    values, sliced = [last._op.result], False
    between: list[Op] = []
    for value in values:
        for user in ctx.users[value]:
            if user is None or user.name in KINDS or user.name in WITH_BODY or len(between) > _FURTHEST:
                return False
            if user.name == "dynamic_slice" and _differs_within_groups(ctx, user, reshard):
                sliced = True
            elif user.name not in _LAYOUT_BLIND and user.origin is not reshard.origin:
                return False
            elif user not in between:
                between.append(user)
                values += user.results
    return sliced


def _differs_within_groups(ctx: CheckContext, cut: Op, reshard: Reshard) -> bool:
    """Whether devices that gathered together keep different parts."""
    offsets = [offset for start in cut.operands[1:] if (offset := ctx.scalars.of(start)) is not None]
    return any(np.ptp(offset[np.array(c.groups[0]) % len(offset)]) for offset in offsets for c in reshard.collectives)
