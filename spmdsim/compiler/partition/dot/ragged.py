"""The rule for `ragged_dot`, in which runs of one dimension of the left operand form groups.

Where the runs end is only known when the program runs, so the ragged dimension and the groups stay
whole. The others are cut as in a plain dot. On a mesh x=2, y=4, with 4 experts:

    [64, 16@x] @ [4, 16@x, 32@y] -> [64, 32@y]      an all-reduce over x

Shardy reshards the operands beforehand so that they agree, and there is no ladder to climb.

JAX emits this op for TPUs. For a CPU it writes a plain dot with a mask.

XLA: HandleRaggedDot.
"""

from __future__ import annotations

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.dot.contraction import LHS, OUT, RHS, Contraction, Roles
from spmdsim.compiler.partition.dot.rules import dot_roles
from spmdsim.compiler.partition.rules import partition_rule
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.sides import Dims, on
from spmdsim.ir import Op
from spmdsim.ir.attrs import DotDims, RaggedDotDims
from spmdsim.sharding.tiling import Tiling


@partition_rule("chlo.ragged_dot", repeatable=True)
def ragged_dot(ctx: Context, op: Op, args: list[Sharded], want: Tiling) -> Sharded:
    """Costs an all-reduce if contracting dimensions are cut, and a reshard of whatever disagrees."""
    numbers: RaggedDotDims = op.attrs.ragged_dot_dimension_numbers
    lhs, rhs, sizes = args
    roles, sized = _roles(numbers, lhs.rank, rhs.rank)
    c = Contraction(roles, (lhs.type, rhs.type, op.result.type), (lhs.tiling, rhs.tiling, want))
    with ctx.strategy("keep ragged groups whole"):
        lhs, rhs = (
            ctx.mask(ctx.reshard(args[side], tiling), 0, on(side, roles.contracting))
            for side, tiling in enumerate(_operand_tilings(c))
        )
        sizes = ctx.reshard(sizes, lhs.tiling.project([*sized[: sizes.rank - 1], None]))
        product = ctx.per_device(op, [lhs, rhs, sizes], c.carry(OUT, OUT, roles.kept))
        total = ctx.combine(product.value, lhs.tiling, on(LHS, roles.contracting))
    return Sharded(total, product.shape, product.tiling)


def _operand_tilings(c: Contraction) -> list[Tiling]:
    """As the result is cut, and along the contraction as the left operand is, if both can be."""
    plain = [c.carry(OUT, side, c.roles.kept) for side in (LHS, RHS)]
    lhs, rhs = (plain[side].merge(c.carry(LHS, side, c.roles.contracting)) for side in (LHS, RHS))
    return [lhs, rhs] if lhs and rhs else plain


def _roles(numbers: RaggedDotDims, lhs_rank: int, rhs_rank: int) -> tuple[Roles, list[int | None]]:
    """The dimensions that may be cut, and those of the left operand that the group sizes have too."""
    *plain, (ragged,), rhs_groups = numbers
    lhs_batch, rhs_batch, lhs_contracting, rhs_contracting = plain
    dot = dot_roles(DotDims(lhs_batch, rhs_batch, lhs_contracting, rhs_contracting + rhs_groups), lhs_rank, rhs_rank)
    if ragged in lhs_batch:  # Then the groups make no difference.
        return dot, [None] * lhs_batch.index(ragged)
    leading = ragged in lhs_contracting  # Then the result starts with a dimension of groups.

    def cuttable(dims: Dims) -> Dims:
        return tuple((lhs, rhs, out if out is None else out + leading) for lhs, rhs, out in dims if lhs != ragged)

    peers = lhs_contracting if leading else on(LHS, dot.free[LHS])
    roles = Roles(cuttable(dot.batch), cuttable(dot.contracting), (cuttable(dot.free[LHS]), cuttable(dot.free[RHS])))
    return roles, [*lhs_batch, *peers[: peers.index(ragged)]]
