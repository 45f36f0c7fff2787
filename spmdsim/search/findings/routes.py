"""Fixes for a needless reshard, the likeliest first. Those that need a new trace come last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from spmdsim.analysis.explain.reshards import Reshard
from spmdsim.analysis.op_names import called
from spmdsim.compiler.propagation import FactorRule, rule_of
from spmdsim.compiler.propagation.factors import PASS_THROUGH
from spmdsim.ir import Op, Value, tensor
from spmdsim.ir.ops import POINTWISE
from spmdsim.search.edits import Edit
from spmdsim.search.findings.context import CheckContext, Fix
from spmdsim.search.findings.fixes import (
    constrain,
    constraint,
    dims_of_type,
    is_reachable,
    pass_as,
    spec_of_type,
    title,
)
from spmdsim.search.findings.waypoints import cheapest_route
from spmdsim.sharding.spec import Spec, divides, format_spec, make_spec

_UPDATE = {"dynamic_update_slice": 1, "scatter": -1}  # Which operand holds the new elements.
_BY_HAND = "Write this step for one shard with jax.shard_map, and exchange only what each device needs."
_Ends = tuple[tuple[int, ...], Spec, Spec]


def moved_value(ctx: CheckContext, reshard: Reshard) -> Value | None:
    """The annotated value that a reshard moves, if it moves one as it is."""
    op, operand = reshard.origin, reshard.why.operand
    if op is None:
        return None
    if operand is None:
        value = op.results[0] if op.results else None
    else:
        value = op.operands[operand] if operand < len(op.operands) else None
    return value if value is not None and value.shape == reshard.before.shape else None


def better_route(ctx: CheckContext, reshard: Reshard) -> Iterator[Fix]:
    """Start where the data is wanted, or have the two sides agree, or go by a sharding that XLA can reach and leave."""
    if ends := _ends(ctx, reshard):
        shape, before, after = ends
        argument = ctx.array_names.argument_like(reshard.input, shape)
        yield from pass_as(ctx, argument, after, f"Pass <argument> sharded as {format_spec(after)}.")
        yield from _in_steps(ctx, reshard, ends)
        value, op = moved_value(ctx, reshard), reshard.origin
        if op and op.results and op.result in ctx.constraints and op.result.shape == shape:
            yield from constrain(ctx, op.result, before, "Use it as it is")
        if value and value.op:
            yield from constrain(ctx, value, after, f"Make {title(ctx, value)} as it is wanted")
        yield Fix(_BY_HAND)
    else:
        yield Fix(
            "One of the two shardings splits a mesh axis, as happens after a reshape. Shard a dimension that the "
            "reshape leaves alone, or make that mesh axis two."
        )


def _in_steps(ctx: CheckContext, reshard: Reshard, ends: _Ends) -> Iterator[Fix]:
    shape, before, after = ends
    value, op = moved_value(ctx, reshard), reshard.origin
    if value is None or op is None or not is_reachable(ctx, value):
        return
    route = cheapest_route(tensor(shape, reshard.input.type.dtype), before, after, ctx.mesh, ctx.prediction.options)
    if route and route[0] < sum(c.bytes for c in reshard.collectives):
        steps = (before, route[1], after)
        edit = Edit(added={value: steps}) if value.op is op else Edit(before={(op, value): steps})
        yield Fix(f"Reshard in steps:{constraint(ctx, *steps)}", steps, edit=edit)


def stay(ctx: CheckContext, reshard: Reshard) -> Iterator[Fix]:
    """For a reshard that is undone."""
    ends, op = _ends(ctx, reshard), reshard.origin
    if ends and op and op.results and op.result.shape == ends[0]:
        yield from constrain(ctx, op.result, ends[1], "Keep it as it was")


def keep_local(ctx: CheckContext, reshard: Reshard) -> Iterator[Fix]:
    """For a gather that is sliced again."""
    op, operand, ends = reshard.origin, reshard.why.operand, _ends(ctx, reshard)
    if op is None or ends is None:
        return
    shape, before, after = ends
    is_blind = op.name in POINTWISE or op.name == "sdy.reshard"
    if op.results and op.result.shape == shape and (is_blind or op.result in ctx.constraints):
        yield from constrain(ctx, op.result, before, "Keep it split")
    if is_blind:
        return
    if operand is not None and reshard.why.op == op.name and op.operands[operand].shape == shape:
        yield from _map_over_shards(ctx, reshard, op, operand)
        yield from _write_with_a_mask(ctx, op)
        yield from _shard_another_dimension(ctx, reshard, op, operand)
    argument = ctx.array_names.argument_like(reshard.input, shape)
    yield from pass_as(ctx, argument, after, f"Pass <argument> as {format_spec(after)}.")
    if op.name not in ("reshape", "transpose"):
        yield Fix(_BY_HAND)


def _map_over_shards(ctx: CheckContext, reshard: Reshard, op: Op, operand: int) -> Iterator[Fix]:
    """XLA has no rule for the op, though it treats each index of the sharded dimensions separately."""
    rule, had = rule_of(op, ctx.prediction.options.behaviours), dims_of_type(reshard.before)
    cut = [dim for dim, axes in enumerate(had) if axes]
    if (
        rule is None
        or not set(cut) <= set(_independent_dims(ctx, op, operand))
        or not divides(reshard.before.shape, had, ctx.mesh)
    ):
        return
    axes = {rule.tensors[operand][dim][0]: had[dim] for dim in cut}
    specs = [make_spec(axes.get(factors[0], ()) for factors in dims) for dims in rule.tensors]
    code = shard_map_call(specs[: rule.operand_count], specs[rule.operand_count :])
    yield Fix(
        f"Say that the shards are independent. Replace the function f that is called here with\n{code}", tuple(specs)
    )


def shard_map_call(ins: Sequence[Spec], outs: Sequence[Spec], *, check: bool = True) -> str:
    def listed(specs: Sequence[Spec]) -> str:
        return format_spec(specs[0]) if len(set(specs)) == 1 else f"({', '.join(map(format_spec, specs))})"

    unchecked = "" if check else ", check_vma=False"
    return f"jax.shard_map(f, mesh=mesh, in_specs={listed(ins)}, out_specs={listed(outs)}{unchecked})"


def _write_with_a_mask(ctx: CheckContext, op: Op) -> Iterator[Fix]:
    """One block at a fixed place can be padded out and selected, and both of those are partitioned."""
    if op.name not in _UPDATE or op.operands[_UPDATE[op.name]].type.rank != op.result.type.rank:
        return
    indices = op.operands[2:] if op.name == "dynamic_update_slice" else op.operands[1:-1]
    combines = op.name == "scatter" and (op.regions[0].ops or op.operands[1].type.rank > 1)
    if combines or not all(map(ctx.is_constant, indices)):
        return
    yield Fix(
        "Write the block with a mask, which XLA does partition. With `widths` as its margins in each dimension:\n"
        "x = jnp.where(jnp.pad(jnp.ones(block.shape, bool), widths), jnp.pad(block, widths), x)"
    )


def _shard_another_dimension(ctx: CheckContext, reshard: Reshard, op: Op, operand: int) -> Iterator[Fix]:
    had, kept = dims_of_type(reshard.before), dims_of_type(reshard.after)
    free, shape = _independent_dims(ctx, op, operand), reshard.before.shape
    needed = [dim for dim, axes in enumerate(had) if axes != kept[dim] and dim not in free]
    loose = [axis for dim in needed for axis in had[dim]]
    for dim in free if loose else ():
        dims = [() if d in needed else (*axes, *loose) if d == dim else axes for d, axes in enumerate(had)]
        if divides(shape, dims, ctx.mesh):
            spec, value = make_spec(dims), op.operands[operand]
            reason = f"The {called(op)} needs dimension {needed[0]} whole, so shard dimension {dim} instead"
            argument = ctx.array_names.argument_like(reshard.input, shape)
            yield from pass_as(ctx, argument, spec, f"{reason}: pass <argument> sharded as {format_spec(spec)}.")
            if is_reachable(ctx, value):
                edit = Edit(before={(op, value): (spec,)})
                yield Fix(f"{reason}, just before it:{constraint(ctx, spec)}", (spec,), edit=edit)
            return


def _ends(ctx: CheckContext, reshard: Reshard) -> _Ends | None:
    """The array's shape and its specs before and after, if PartitionSpecs can say them."""
    had, wanted = spec_of_type(reshard.before, ctx.mesh), spec_of_type(reshard.after, ctx.mesh)
    return None if had is None or wanted is None else (reshard.before.shape, had, wanted)


def _independent_dims(ctx: CheckContext, op: Op, operand: int) -> list[int]:
    """The operand's dimensions along which the op treats every index separately.

    Such a factor passes freely to the result. An update must span it too, or else positions along it matter.
    """
    rule: FactorRule | None = rule_of(op, ctx.prediction.options.behaviours)
    if rule is None:
        return []
    others = [rule.operand_count, *([_UPDATE[op.name] % rule.operand_count] if op.name in _UPDATE else [])]
    shared = set.intersection(*({dim[0] for dim in rule.tensors[other]} for other in others))
    free = {f for f in shared if rule.factors[f].kind == PASS_THROUGH and not rule.factors[f].blocked}
    return [index for index, dim in enumerate(rule.tensors[operand]) if dim[0] in free]
