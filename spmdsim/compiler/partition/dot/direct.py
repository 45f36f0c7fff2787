"""Strategies that end in one multiplication on each device, with no further grouping.

Those that ask the least of the operands come early in the ladder. On a mesh a=4:

    [16@a, 8] @ [8, 32@a] -> [16@a, 32]     the left operand fits, so the right one is gathered

The others are tried once grouping has failed, and make the operands fit:

    [16, 8@a] @ [8, 32] -> [16@a, 32]       an all-to-all moves the left operand's cut to its rows

XLA: PartitionBaseCaseBeforePartialMatch, PartitionBaseCaseAfterPartialMatch and
ReshardLHSRHSToMatchOutputSharding, in dot_handler.cc.
"""

from __future__ import annotations

from spmdsim.compiler.partition.dot.contraction import (
    GATHERED,
    LHS,
    OUT,
    RHS,
    Contraction,
    DotSteps,
    PartialSums,
    by_side,
)
from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.sides import Dims, on


def operands_share_a_batch_cut(c: Contraction) -> DotSteps | None:
    """Both operands are cut alike along batch dimensions alone. Costs a reshard of the result."""
    batch = c.roles.batch
    if c.want.is_partial or not c.spans(LHS, batch) or c.carry(LHS, RHS, batch) is not c.tilings[RHS]:
        return None
    return DotSteps(((), ()), c.carry(LHS, OUT, batch))


def one_operand_fits_the_result(c: Contraction) -> DotSteps | None:
    """An operand is cut as the result is, over all devices. Costs a reshard of the other one."""
    roles = c.roles
    for side, dims in (LHS, roles.batch), (RHS, roles.batch), (LHS, roles.free[LHS]), (RHS, roles.free[RHS]):
        if c.spans(side, dims) and c.carry(side, OUT, dims) is c.want:
            return _split(c, dims)
    return None


def result_is_cut_in_one_role(c: Contraction) -> DotSteps | None:
    """All devices share out the batch, or one operand's free dimensions. Costs a reshard of both operands."""
    for dims in c.roles.batch, *c.roles.free:
        if c.spans(OUT, dims):
            return _split(c, dims)
    return None


def sum_rather_than_gather(c: Contraction) -> DotSteps | None:
    """Only one operand is cut, along the contraction, and it outweighs the result. Costs an all-reduce."""
    dims = c.roles.contracting
    for side in RHS, LHS:
        alone = c.want.is_replicated and c.tilings[1 - side].is_replicated
        if alone and c.spans(side, dims) and c.types[side].size > c.types[OUT].size:
            sums = PartialSums(dims, c.carry(side, LHS, dims), on(LHS, dims))
            return DotSteps(by_side(side, (), (c.carry(side, 1 - side, dims),)), c.want, sums=sums)
    return None


def operands_follow_the_result(c: Contraction) -> DotSteps | None:
    """Each device gets all that its tile of the result depends on. Costs a reshard of both operands."""
    roles = c.roles
    if roles.spatial:
        return None
    if not roles.has_groups:
        return _following(c, roles.kept)
    # A device with some of the output features would pair them with the wrong groups of inputs.
    images = roles.free[LHS][roles.batch_groups > 1 :]
    dims = roles.batch + images + roles.free[RHS][1:]
    fault = wrong_numbers.MIXED_FEATURE_GROUPS if c.tiles(OUT, roles.free[RHS][:1]) > 1 else None
    return _following(c, dims)._replace(result=c.want.keep(on(OUT, dims)), fault=fault)


def replicate_both_operands(c: Contraction) -> DotSteps:
    """Every device computes everything. Costs a gather of both operands, and all the arithmetic."""
    return DotSteps((GATHERED, GATHERED), c.want.keep(()))


def _split(c: Contraction, dims: Dims) -> DotSteps:
    """Cuts the operands along the dimensions of one role. An operand that lacks them is gathered."""
    lhs, rhs = (GATHERED if dims is c.roles.free[1 - side] else (c.carry(OUT, side, dims),) for side in (LHS, RHS))
    return DotSteps((lhs, rhs), c.want)


def _following(c: Contraction, dims: Dims) -> DotSteps:
    """Cuts the operands along `dims` as the result is, except where they only have a stand-in of size 1."""
    lhs, rhs = (tuple(dim for dim in dims if dim not in c.roles.free[1 - side]) for side in (LHS, RHS))
    return DotSteps(((c.carry(OUT, LHS, lhs),), (c.carry(OUT, RHS, rhs),)), c.want)
