"""Checks for constraints that say the wrong thing, or stand in the wrong place.

Such a mistake shows far from its line, as many gathers or as matmuls that are repeated. These checks start from the
constraint or the matmul, and their fixes change every constraint that would undo the change.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from spmdsim.analysis.explain.reshards import Reshard, reshards
from spmdsim.analysis.names import axes_of, folded
from spmdsim.analysis.op_names import called
from spmdsim.cost.flops import flops
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.collective import Collective
from spmdsim.search.dimensions import At, names_at
from spmdsim.search.edits import Edit
from spmdsim.search.findings.context import COSTLY_SHARDING, CheckContext, Fix, Occurrence, only
from spmdsim.search.findings.fixes import constrain_all, constraint, dims_of, dims_of_type, without
from spmdsim.search.findings.routes import moved_value
from spmdsim.sharding.notation import format_axes, format_type
from spmdsim.sharding.spec import Spec, divides, format_spec, make_spec, shard_count

_FAR_CHEAPER = 8  # Gathering weights is what FSDP is, so it is questioned only where activations are this much smaller.
_MOVING = ("all_gather", "all_to_all")
_REARRANGING = frozenset({"reshape", "transpose", "slice", "dynamic_slice", *_MOVING})


def dropped_axes(ctx: CheckContext) -> Iterator[Occurrence]:
    """A constraint that leaves out an axis by which the data came split, so that all that follows lacks it too."""
    asked: set[Op] = set()
    for written in dict.fromkeys(ctx.constraints.values()):
        if written in asked or written in ctx.guessed or written.loc.source.phase != "forward":
            continue
        asked.update(ctx.copies_of(written))
        value = written.result
        for dim in range(value.type.rank):
            unused = [axis for axis, size in ctx.mesh.shape.items() if size > 1 and axis not in axes_of(value)]
            earlier = next(filter(None, (ctx.dimensions.last_split(value, dim, axis) for axis in unused)), None)
            lost = [axis for axis in names_at(*earlier) if axis in unused] if earlier else []
            if earlier and _is_a_batch(ctx, later := ctx.dimensions.onwards_without(value, dim, lost[0]), lost[0]):
                asked.update(op for v, _ in later if v in ctx.constraints for op in ctx.copies_of(ctx.constraints[v]))
                yield _dropped(ctx, written, earlier, later, lost)
                break


def _is_a_batch(ctx: CheckContext, later: Sequence[At], axis: str) -> bool:
    """Not if it is gathered for a matmul that has another use for the axis, as FSDP and sequence parallelism do."""
    for value, dim in later:
        for op in ctx.dimensions.users(value):
            if op.name in MATMULS:
                kept = ctx.dimensions.across(op, list(op.operands).index(value), dim).get(len(op.operands))
                is_idle = not any(axis in axes_of(v) for v in (*op.operands, op.result))
                return kept is not None and (kept == 0 or is_idle)
    return not any(value in ctx.result_numbers for value, _ in later)


def _dropped(ctx: CheckContext, written: Op, earlier: At, later: Sequence[At], lost: list[str]) -> Occurrence:
    value = later[0][0]
    ops = {v.op for v, _ in later} | {op for v, _ in later for op in ctx.dimensions.users(v)} | {written.operands[0].op}
    moved = [c for c in ctx.collectives if c._op.origin in ops and set(lost) & set(c.axes)]
    idle = {
        op: times
        for op, times in ctx.automatic
        if op.name in MATMULS and op in ops and not any(lost[0] in axes_of(v) for v in (*op.operands, op.result))
    }
    work = sum(flops(op) * idle[op.origin] for op in ctx.module.walk() if op.name in MATMULS and op.origin in idle)
    count = shard_count(lost, ctx.mesh)
    message = (
        f"Dimension {earlier[1]} of <subject> is split over {format_axes(names_at(*earlier))}, but this constraint to "
        f"{format_spec(make_spec(dims_of(value)))} leaves out {format_axes(lost)}. From here on, {count} devices each "
        "hold the same rows."
    )
    subject = ctx.array_names.argument_behind(earlier[0]) or repr(earlier[0])
    fixes = partial(_restored, ctx, later, names_at(*earlier), lost)
    return Occurrence("dropped-axis", written.loc.source, message, subject, fixes, moved, flops=work * (1 - 1 / count))


def _restored(ctx: CheckContext, later: Sequence[At], had: Sequence[str], lost: list[str]) -> Iterator[Fix]:
    wanted = []
    for value, dim in later:
        dims = dims_of(value)
        if value.op is not None and ctx.constraints.get(value) is value.op and axes_of(value).isdisjoint(lost):
            dims[dim] = (
                *(axis for axis in had if axis in (*lost, *dims[dim])),
                *(a for a in dims[dim] if a not in had),
            )
            if divides(value.shape, dims, ctx.mesh):
                wanted.append((value, make_spec(dims)))
    for some in (wanted, wanted[:1])[: len(wanted)]:
        yield constrain_all(ctx, some, f"Keep it split over {format_axes(lost)}")


class _Gathered(NamedTuple):
    """A matmul that gathers an operand, and the specs of its other operand and its result that would spare that."""

    reshard: Reshard
    matmul: Op
    specs: list[tuple[Value, Spec]]


def moved_weights(ctx: CheckContext) -> Iterator[Occurrence]:
    """Matmuls that gather their larger side. Those of one axis are one occurrence, since they hand on their results."""
    alike: dict[tuple[str, ...], list[_Gathered]] = defaultdict(list)
    for reshard in reshards(c for c in ctx.collectives if c.kind == "all_gather" and c._op.origin not in ctx.guessed):
        op, operand = reshard.origin, reshard.why.operand
        if op is None or op.name not in MATMULS or operand not in (0, 1) or moved_value(ctx, reshard) is None:
            continue
        ends = zip(dims_of_type(reshard.before), dims_of_type(reshard.after))
        for dim, (had, kept) in enumerate(ends):
            lost = tuple(axis for axis in had if axis not in kept and axis in ctx.mesh.shape)
            if lost and (specs := _towards_the_weights(ctx, reshard, op, dim, lost)):
                alike[lost].append(_Gathered(reshard, op, specs))
    for axes, gathered in alike.items():
        first = gathered[0]
        shapes = {math.prod(each.reshard.collectives[-1].shape) for each in gathered}
        sums = (
            c for c in ctx.collectives if c.kind == "all_reduce" and math.prod(c.shape) in shapes and c.axes == axes
        )
        moved = [*(c for each in gathered for c in each.reshard.collectives), *sums]
        larger, smaller = _sides(ctx, gathered)
        message = (
            f"The {called(first.matmul)} gathers <subject> over {format_axes(axes)}, from {first.reshard.before} to "
            f"{first.reshard.after}. The {larger} travel, though the {smaller} are smaller."
        )
        subject = folded(ctx.moved(each.reshard) for each in gathered)
        fixes = partial(_moving_activations, ctx, gathered, axes)
        name = "moved-weights" if larger == "weights" else COSTLY_SHARDING
        yield Occurrence(
            name, first.matmul.loc.source, message, subject, fixes, moved, is_a_guess=name == COSTLY_SHARDING
        )


def _sides(ctx: CheckContext, gathered: Sequence[_Gathered]) -> tuple[str, str]:
    """What to call the operands that travel, and the others. No weight has a batch."""
    operands = (each.matmul.operands[each.reshard.why.operand or 0] for each in gathered)
    are_weights = all(ctx.dimensions.batches.isdisjoint(ctx.dimensions.of(value)) for value in operands)
    return ("weights", "activations") if are_weights else ("large operands", "other operands")


def _towards_the_weights(
    ctx: CheckContext, reshard: Reshard, op: Op, dim: int, axes: tuple[str, ...]
) -> list[tuple[Value, Spec]]:
    """The activations with `axes` where the weights have them. Empty unless it sends less to take them there."""
    operand, count = reshard.why.operand or 0, shard_count(axes, ctx.mesh)
    places = ctx.dimensions.across(op, operand, dim)
    specs, elements = [], 0
    for tensor, value in ((1 - operand, op.operands[1 - operand]), (len(op.operands), op.result)):
        dims = without(dims_of(value), axes)
        whole = value.type.size // shard_count([axis for names in dims for axis in names], ctx.mesh)
        elements += whole // count if tensor in places else whole
        if tensor in places:
            dims[places[tensor]] += axes
        if tensor in places or value is not op.result:
            specs.append((value, make_spec(dims)))
        if not divides(value.shape, dims, ctx.mesh):
            return []
    is_for_each_expert = len(places) == 2
    weights = math.prod(reshard.collectives[-1].shape)
    return specs if elements * (1 if is_for_each_expert else _FAR_CHEAPER) < weights else []


def _moving_activations(ctx: CheckContext, gathered: Sequence[_Gathered], axes: Sequence[str]) -> Iterator[Fix]:
    wanted = [_as_the_user_has_it(ctx, each.matmul, *pair) for each in gathered for pair in each.specs]
    larger, smaller = _sides(ctx, gathered)
    purpose = f"Leave the {larger} where they are, and send the {smaller} to them over {format_axes(axes)}"
    yield constrain_all(ctx, wanted, purpose)
    yield constrain_all(ctx, wanted, purpose, keep=True)


def _as_the_user_has_it(ctx: CheckContext, matmul: Op, value: Value, spec: Spec) -> tuple[Value, Spec]:
    """An einsum may transpose what its matmul gives."""
    users = ctx.dimensions.users(value)
    if value.op is matmul and len(users) == 1 and users[0].name == "transpose":
        return users[0].result, tuple(spec[dim] for dim in users[0].attrs.permutation)
    return value, spec


def late_casts(ctx: CheckContext) -> Iterator[Occurrence]:
    """An array that is moved, and then only used in a narrower type. Those that one line casts are one occurrence."""
    alike: dict[object, list[tuple[Collective, Value, Op]]] = defaultdict(list)
    for c in ctx.collectives:
        is_a_suspect = c.kind in _MOVING and c._op.origin not in ctx.guessed and len(c._op.operands) == 1
        if is_a_suspect and (cast := _narrowing_cast(ctx, c._op.result)) and (value := _before_moving(ctx, c)):
            alike[cast.loc.source.skipping(ctx.skip).shown_frames, c.dtype, cast.result.type.dtype].append(
                (c, value, cast)
            )
    for listed in alike.values():
        c, value, cast = max(listed, key=lambda each: each[0].bytes)
        narrow, spec = cast.result.type, make_spec(dims_of(value))
        message = (
            f"<subject> is moved as {format_type(c.dtype, c.shape)}, and then cast to {narrow.numpy.name}"
            f"{ctx.at(cast.loc.source)}. Nothing uses the bits that the cast drops."
        )
        specs = {v: make_spec(dims_of(v)) if axes_of(v) else None for _, v, _ in listed}
        edit = Edit(narrowed={v: (narrow.dtype, each) for v, each in specs.items()})
        text = f"Cast it before it moves:\nx = x.astype(jnp.{narrow.numpy.name})"
        fix = Fix(text + constraint(ctx, spec), (spec,), edit=edit) if axes_of(value) else Fix(text, edit=edit)
        subject = folded(ctx.array_names.argument_behind(c._op.operands[0]) or "An array" for c, _, _ in listed)
        needless = 1 - stored_bytes(narrow) / stored_bytes(cast.operands[0].type)
        yield Occurrence(
            "late-cast", c.source, message, subject, only(fix), [c for c, _, _ in listed], needless=needless
        )


def _narrowing_cast(ctx: CheckContext, value: Value) -> Op | None:
    """A cast to a narrower type in which every use of a per-device value ends."""
    values, casts = [value], []
    for value in values:
        for user in ctx.users[value]:
            if user and user.name == "convert" and stored_bytes(user.result.type) < stored_bytes(value.type):
                casts.append(user)
            elif user and user.name in _REARRANGING and user.operands[0] is value:
                values.append(user.result)
            else:
                return None
    return casts[0] if len({cast.result.type.dtype for cast in casts}) == 1 else None


def _before_moving(ctx: CheckContext, c: Collective) -> Value | None:
    """The annotated value that a collective moves for a constraint, a cast or a view, or that the user's own moves."""
    op = c._op.origin
    if op is None or op.name not in (*_REARRANGING, "convert", "sdy.reshard"):
        return None
    return op.operands[0] if op.operands[0].type.numpy.name == c.dtype else None
