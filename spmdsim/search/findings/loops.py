"""Checks for what is done at the wrong time: in every iteration, or long before the backward pass needs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from spmdsim.analysis.explain.reshards import Reshard, reshards
from spmdsim.analysis.names import axes_of, folded
from spmdsim.compiler.driver import optimized
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.memory import memory
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.dataflow import edges, has_effect
from spmdsim.ir.loops import trip_count
from spmdsim.ir.ops import POINTWISE, WITH_BODY, combining_op
from spmdsim.records.collective import Collective
from spmdsim.records.reason import WRITTEN_BY_USER
from spmdsim.records.source import Source
from spmdsim.search.annotations import has_a_spec
from spmdsim.search.edits import Edit, as_written, merged
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence, only
from spmdsim.search.findings.fixes import (
    change,
    constraint,
    dims_of,
    dims_of_type,
    listing,
    title,
    without,
)
from spmdsim.search.findings.movement import from_to
from spmdsim.search.findings.routes import moved_value
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.spec import Spec, format_spec, make_spec

_VIEWS = frozenset({"convert", "reshape", "transpose"})
_LINEAR = _VIEWS | {"slice", "dynamic_slice", "negate", "broadcast_in_dim", "pad", "concatenate"}
_KEPT_SHARE_OF_PEAK, _KEPT_AT_LEAST = 0.25, 64 << 20
_FURTHEST = 64


def _repeated(ctx: CheckContext, loop: Op) -> list[Collective]:
    return [] if trip_count(loop) in (0, 1) else ctx.unclaimed(inside=loop)


def _needless(loop: Op) -> float:
    """The share of the iterations that come after the first. Of a loop of unknown length, one is priced."""
    trips = trip_count(loop)
    return 1 - 1 / trips if trips else 1


def _in_all(c: Collective) -> int:
    return c.bytes * c.runs


# The same collective in every iteration


def loop_invariants(ctx: CheckContext) -> Iterator[Occurrence]:
    """The reshards of one loop are one occurrence, told by the largest."""
    for loop in ctx.loops:
        repeated = _repeated(ctx, loop)
        varying = _varying(loop) if repeated else set()
        idle = [c for c in repeated if varying.isdisjoint(c._op.results)]
        every_time = f"Every iteration of the loop{ctx.at(loop.loc.source)}"
        if moves := sorted(reshards(idle), key=lambda reshard: -sum(map(_in_all, reshard.collectives))):
            subject = folded(map(ctx.moved, moves))
            how = from_to(moves[0]) if len(moves) == 1 else f"to other shardings, the largest {from_to(moves[0])}"
            message = f"{every_time} takes <subject> {how}, though nothing has changed."
            moved = [c for reshard in moves for c in reshard.collectives]
            fixes = partial(_hoisted, ctx, loop, moves)
            yield Occurrence(
                "loop-invariant", moves[0].source, message, subject, fixes, moved, needless=_needless(loop)
            )
        for c in idle:
            if not (c.why and c.why.ends):
                message = f"{every_time} repeats the same {c.kind}, whose operand never changes."
                fix = Fix("Compute it once before the loop, and let the body close over the result.")
                price = c.result_bytes * (c.runs // (trip_count(loop) or c.runs) - 1)
                yield Occurrence(
                    "loop-invariant", c.source, message, "", only(fix), [c], needless=_needless(loop), price=price
                )


def _varying(loop: Op) -> set[Value]:
    """The values in a loop that can differ from one iteration to the next.

    An inner loop over the layers reads the same weights in the same order each time, so those do not vary.
    """
    body = loop.regions[1]
    changed = [index for index, arg in enumerate(body.args) if body.returns[index] is not arg]
    varying = {region.args[index] for region in loop.regions for index in changed}

    def hand_on(op: Op, everything: bool = False) -> None:
        for sources, targets in edges(op):
            if everything or not varying.isdisjoint(sources):
                varying.update(targets)

    def spread(block: Block) -> None:
        for op in block.ops:
            if op.name == "optimization_barrier":
                hand_on(op)
            elif op.name == "while":
                through_loop(op)
            elif op.name in WITH_BODY:
                for region in op.regions:
                    varying.update(region.args)
                    spread(region)
                varying.update(op.results)
            elif has_effect(op) or not varying.isdisjoint(op.operands):
                varying.update(op.results)

    def through_loop(inner: Op) -> None:
        (condition, step), known = inner.regions, -1
        while known < len(varying):
            known = len(varying)
            hand_on(inner, everything=condition.returns[0] in varying)
            spread(condition)
            spread(step)

    for region in loop.regions:
        spread(region)
    return varying


def _hoisted(ctx: CheckContext, loop: Op, moves: Sequence[Reshard]) -> Iterator[Fix]:
    """A constraint before the loop for each array, and the same spec in those that it meets inside."""
    written = loop.origin
    inside = {op for region in written.regions for op in region.walk()} if written else set()
    edits, lines, wanted = [], [], {}
    for reshard in moves if written else ():
        way = _way_in(moved_value(ctx, reshard), inside)
        if not way or written is None:
            continue
        outer = as_written(way[-1])
        wanted[outer] = spec = _spec_for(outer, reshard)
        edits.append(Edit(before={(written, outer): _steps(outer, spec)}))
        for value in way[:-1]:
            if (
                value.op
                and ctx.constraints.get(value) is value.op
                and (new := _spec_for(value, reshard)) != make_spec(dims_of(value))
            ):
                edits.append(change(ctx, value.op, new))
                lines.append(f"# and change the constraint{ctx.at(value.op.loc.source)} to {format_spec(new)}")
    pins = [_hoisting(ctx, value, spec, len(wanted) > 1) for value, spec in wanted.items()]
    text = f"Reshard {'them' if len(wanted) > 1 else 'it'} once, before the loop:{listing([*pins, *lines])}"
    if trip_count(loop) is None:
        yield Fix(text if wanted else "Reshard it once, before the loop.", tuple(dict.fromkeys(wanted.values())))
    elif wanted:
        yield Fix(text, tuple(dict.fromkeys(wanted.values())), edit=merged(edits))


def _steps(value: Value, spec: Spec) -> tuple[Spec, ...]:
    """A value that an op makes is first held as it is, or else that op would be done on the gathered array."""
    return (make_spec(dims_of(value)), spec) if value.op and has_a_spec(value.sharding) else (spec,)


def _hoisting(ctx: CheckContext, value: Value, spec: Spec, is_one_of_many: bool) -> str:
    code = constraint(ctx, *_steps(value, spec))[1:]
    name = ctx.array_names.argument_behind(value) or title(ctx, value)
    return f"{code}  # {name}" if is_one_of_many or value.op else code


def _way_in(value: Value | None, inside: set[Op]) -> list[Value]:
    """From a value in a loop back to the outer one that it is a cast, a view or a part of. Empty if there is none."""
    way = [] if value is None else [value]
    while way and (op := way[-1].op) in inside:
        if op.name == "optimization_barrier":
            way.append(op.operands[op.results.index(way[-1])])
        elif op.name in POINTWISE | _LINEAR | {"sdy.reshard"}:
            way.append(max(op.operands, key=lambda v: (bool(axes_of(v)), v.op not in inside, v.type.size)))
        else:
            return []
    return way


def _spec_for(value: Value, reshard: Reshard) -> Spec:
    """Where the loop wants part of an axis, all of that axis is as good, and can be written down."""
    before, after = dims_of_type(reshard.before), dims_of_type(reshard.after)
    names = [axis for dim in after for axis in dim]
    gathered = {axis for dim in before for axis in dim}.difference(names)
    if not gathered and value.shape == reshard.after.shape and len(set(names)) == len(names) > 0:
        return make_spec(after)
    return make_spec(without(dims_of(value), gathered))


# Sums that could wait


class _Sum(NamedTuple):
    """`mask` is where the sum was made unreduced again, and `carry` is what it is added to."""

    collective: Collective
    carry: Value
    is_scattered: bool
    mask: Op | None


def sums_in_loops(ctx: CheckContext) -> Iterator[Occurrence]:
    """Sums over devices whose results a loop only adds up. Those of one loop are one occurrence."""
    for loop in ctx.loops:
        summing = (c for c in _repeated(ctx, loop) if c.kind in ("all_reduce", "reduce_scatter"))
        plain = (c for c in summing if combining_op(c._op.regions[0]) == "add" and len(c._op.results) == 1)
        if not (sums := [found for c in plain if (found := _accumulated(ctx, c, loop))]):
            continue
        first = max(sums, key=lambda each: _in_all(each.collective))
        c, carries = first.collective, {each.carry: each for each in sums if each.is_scattered}
        price = sum(stored_bytes(carry.type) * (each.collective.group_size - 1) for carry, each in carries.items())
        message = (
            f"Every iteration of the loop{ctx.at(loop.loc.source)} sums <subject> over {format_axes(c.axes)}, though "
            "the loop only adds the results up. Each device could add up its own, for one sum at the end."
        )
        subject = "an array" if len(sums) == 1 else f"{len(sums)} arrays"
        source, fix = _postponed(ctx, first)
        moved = [each.collective for each in sums]
        yield Occurrence(
            "sum-in-loop", source, message, subject, only(fix), moved, needless=_needless(loop), price=price
        )


def _accumulated(ctx: CheckContext, c: Collective, loop: Op) -> _Sum | None:
    """Follows the result through linear ops, and out of inner loops that stack it, to an addition to a carry."""
    values, carry, is_scattered, mask = [c._op.result], None, c.kind == "reduce_scatter", None
    for value in values:
        for user in ctx.users[value]:
            if len(values) > _FURTHEST:
                return None
            if user is None:
                stacked = [result for inner in ctx.loops if inner is not loop for result in _results_for(inner, value)]
                if not stacked or value.op is None or value.op.name != "dynamic_update_slice":
                    return None
                values += stacked
            elif user.name in ("add", "subtract") and (total := _total_of(ctx, user, value, loop)):
                carry = total
            elif _is_linear(ctx, user, value):
                is_scattered |= user.name == "dynamic_slice"
                mask = user if user.name == "select" and _picks_a_device(user.operands[0]) else mask
                values += [] if user.result in values else [user.result]
            else:
                return None
    return None if carry is None else _Sum(c, carry, is_scattered, mask)


def _results_for(loop: Op, returned: Value) -> list[Value]:
    return [result for result, value in zip(loop.results, loop.regions[1].returns) if value is returned]


def _is_linear(ctx: CheckContext, op: Op, value: Value) -> bool:
    others = [_spread_from(v) for v in op.operands if v is not value]
    if op.name in ("multiply", "divide"):
        return len(others) == 1 and not others[0].shape and (op.name == "multiply" or op.operands[0] is value)
    if op.name == "select":
        return op.operands[0] is not value and ctx.is_constant(others[-1])
    return op.name in _LINEAR or op.name in ("add", "dynamic_update_slice")


def _spread_from(value: Value) -> Value:
    while value.op and value.op.name in ("broadcast_in_dim", "convert", "reshape"):
        value = value.op.operands[0]
    return value


def _picks_a_device(condition: Value) -> bool:
    values = [condition]
    for value in values:
        if value.op and len(values) < _FURTHEST:
            values += value.op.operands
    return any(value.op and value.op.name == "partition_id" for value in values)


def _total_of(ctx: CheckContext, add: Op, value: Value, loop: Op) -> Value | None:
    """The carry that `value` is added to, if the loop has no other use for that or for the new total."""
    body, carry = loop.regions[1], add.operands[1] if add.operands[0] is value else add.operands[0]
    while carry.op and carry.op.name in _VIEWS and len(ctx.users[carry]) == 1:
        carry = carry.op.operands[0]
    if carry not in body.args or len(ctx.users[carry]) != 1:
        return None
    total = add.result
    while len(users := ctx.users[total]) == 1 and users[0] and users[0].name in (*_VIEWS, "add"):
        total = users[0].result
    return carry if users == [None] and body.returns[list(body.args).index(carry)] is total else None


def _postponed(ctx: CheckContext, found: _Sum) -> tuple[Source, Fix]:
    c = found.collective
    axes = f"{{{', '.join(map(repr, c.axes))}}}"
    if found.mask is not None:
        source = found.mask.loc.source
        return source, Fix(
            f"The total is unreduced, but the sharding{ctx.at(source)} has dropped the weight's tag, so its gradient "
            f"is summed at once. Keep reduced={axes} in that spec."
        )
    if c.why and WRITTEN_BY_USER in (c.why.rule, *c.why.within):
        return c.source, Fix("Add up the local values in the loop, and sum over the devices once, after it.")
    explicit = "" if ctx.is_explicit else f"Make {format_axes(c.axes)} an explicit axis. "
    return c.source, Fix(
        f"{explicit}Tag the weights as reduced before the loop, so that their gradients stay unreduced in it:\n"
        f"w = jax.sharding.reshard(w, P(..., reduced={axes}))\n"
        f"total = jax.sharding.reshard(jnp.zeros(w.shape), P(..., unreduced={axes}))\n"
        "total = jax.sharding.reshard(total, P(...))  # after the loop"
    )


# Gathers that wait for the backward pass


def kept_gathers(ctx: CheckContext) -> Iterator[Occurrence]:
    """Gathers of the forward pass that the backward pass reads too, when together they fill much of the peak."""
    forward = (c for c in ctx.collectives if c.kind == "all_gather" and c._op.origin not in ctx.guessed)
    kept = [c for c in forward if c.source.phase == "forward" and _reaches_backward(ctx, c._op.results[0])]
    held = sum(c.result_bytes * c.runs for c in kept) - 2 * max((c.result_bytes for c in kept), default=0)
    if held < _KEPT_AT_LEAST or held < _KEPT_SHARE_OF_PEAK * memory(optimized(ctx.prediction)).peak:
        return
    first = max(kept, key=lambda c: c.result_bytes * c.runs)
    message = (
        f"The forward pass gathers <subject> over {format_axes(first.axes)}, and keeps all {sum(c.runs for c in kept)} "
        "gathered arrays for the backward pass."
    )
    subject = folded(ctx.array_names.argument_behind(c._op.operands[0]) or "activations" for c in kept)
    fix = Fix(
        "Put each layer, with its gathers, under jax.checkpoint, so that the backward pass gathers again. This policy "
        "repeats no matmul, but the gathers take their time twice:\n"
        "layer = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)"
    )
    yield Occurrence("kept-gather", first.source, message, subject, only(fix), kept, held=held, needless=-1)


def _reaches_backward(ctx: CheckContext, gathered: Value) -> bool:
    """By itself, or as a row of what a scan stacks. One that is made before a loop that reads it is kept on purpose."""
    values = [gathered]
    for value in values:
        for user in filter(None, ctx.users[value]):
            if user.name == "dynamic_update_slice" and user.operands[1] is value:
                stacks = (result for loop in ctx.loops for result in _results_for(loop, user.result))
                if any(op and op.loc.source.phase != "forward" for stack in stacks for op in ctx.users[stack]):
                    return True
            elif user.loc.source.phase != "forward":
                return ctx.times[user] == 1
            elif user.name in (*_VIEWS, "broadcast_in_dim"):
                values.append(user.result)
    return False
