"""Checks for memory and arithmetic that a sharding wastes.

Replication is often meant: data parallelism copies the weights, and tensor parallelism the residual stream. So these
checks speak only when the waste is a real share of the whole, by the thresholds below.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from spmdsim.analysis.names import axes_of
from spmdsim.cost.flops import flops
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.graph import kernels_of
from spmdsim.cost.memory import memory
from spmdsim.ir import Op, Type, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.reason import op_name
from spmdsim.records.source import Source
from spmdsim.records.units import format_bytes
from spmdsim.search.edits import Edit
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence
from spmdsim.search.findings.fixes import Dims, constrain, constrain_all, dims_of, named, pass_as
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec, format_spec, make_spec, shard_count

_MANY_FLOPS, _SHARE_OF_FLOPS = 1e8, 0.1
_LARGE, _SHARE_OF_MEMORY = 16 << 20, 0.1
_HUGE = 1 << 30
_SHARE_OF_PADDING = 0.15


def replicated_computations(ctx: CheckContext) -> Iterator[Occurrence]:
    """Matmuls that some mesh axis plays no part in, when together they waste a tenth of a device's arithmetic."""
    times = {op: count for op, count in ctx.automatic if op.name in MATMULS and op not in ctx.guessed}
    work: dict[Op, float] = dict.fromkeys(times, 0)
    for op in ctx.module.walk():
        if op.name in MATMULS and op.origin in times:
            work[op.origin] += flops(op) * times[op.origin]
    wasted = {}
    for op, count in times.items():
        idle = unused_axes(ctx, [*op.operands, op.result])
        if idle and work[op] * ctx.mesh.size >= 2 * flops(op) * count:
            wasted[op] = idle, work[op] * (1 - 1 / shard_count(idle, ctx.mesh))
    if sum(waste for _, waste in wasted.values()) < max(_MANY_FLOPS, _SHARE_OF_FLOPS * sum(work.values())):
        return
    worst = max(waste for _, waste in wasted.values())
    for op, (idle, waste) in wasted.items():
        if waste >= _SHARE_OF_FLOPS * worst:
            message = (
                f"No operand or result of this {op_name(op.name)}, which gives {op.result!r}, is sharded over "
                f"{format_axes(idle)}, so {shard_count(idle, ctx.mesh)} devices each do the same work."
            )
            yield Occurrence(
                "replicated-compute",
                op.loc.source,
                message,
                "",
                partial(_spread, ctx, op.result, idle),
                flops=waste,
                is_a_guess=True,
            )


def replicated_values(ctx: CheckContext) -> Iterator[Occurrence]:
    """A stored value that is large, a real share of peak memory, and needlessly the same along some axis."""
    idle = _needless_copies(ctx)
    for value in _first_to_fill_memory(ctx, list(idle)) if idle else ():
        size, axes = shard_bytes(value), idle[value]
        along = format_axes(axes)
        message = f"<subject> is {value!r}: {format_bytes(size)} on each device, and the same all along {along}."
        fixes, saving = partial(_spread, ctx, value, axes), size - size // shard_count(axes, ctx.mesh)
        yield Occurrence(
            "replicated-value", _source(value), message, _title(ctx, value), fixes, held=saving, is_a_guess=True
        )


def _needless_copies(ctx: CheckContext) -> dict[Value, list[str]]:
    """For each large value, the axes that it does not use though all that they do split is much smaller.

    One with the shape of an all-reduce over that axis is the known price of a scheme, unless it is huge.
    """
    values = _values(ctx)
    suspects = [v for v in values if shard_bytes(v) >= _LARGE and v.op not in ctx.guessed and unused_axes(ctx, [v])]
    if not suspects:
        return {}
    largest_split = {
        axis: max((shard_bytes(v) for v in values if axis in axes_of(v)), default=0) for axis in ctx.mesh.shape
    }
    summed = {(math.prod(c.shape), axis) for c in ctx.collectives if c.kind == "all_reduce" for axis in c.axes}
    shards = ctx.prediction.partitioned.shards

    def needless(value: Value, axis: str) -> bool:
        size = shard_bytes(value)
        return size >= _HUGE or (size > 2 * largest_split[axis] and (shards[value].value.type.size, axis) not in summed)

    idle = {v: [axis for axis in unused_axes(ctx, [v]) if needless(v, axis)] for v in suspects if v in shards}
    return {value: axes for value, axes in idle.items() if axes}


def _first_to_fill_memory(ctx: CheckContext, values: list[Value]) -> Iterator[Value]:
    """Those that are stored and are a real share of the peak, leaving out what is only made from an earlier one."""
    kernels, shards = kernels_of(ctx.prediction), ctx.prediction.partitioned.shards
    floor = _SHARE_OF_MEMORY * memory(ctx.prediction).peak
    stored = {*ctx.module.main.body.args, *kernels.results()}
    total: dict[Type, int] = {}  # A hundred layers' copies of a weight count together.
    for value in values:
        total[value.type] = shard_bytes(value) + (total.get(value.type, 0) if value.op is None else 0)
    covered: set[Value] = set()
    made: set[Type] = set()  # The types of those that are covered, arguments aside.
    for value in values:
        size = shard_bytes(value)
        refills = value.type in ctx.stacks and value.type in made
        if value.op and (refills or any(v in covered and shard_bytes(v) * 2 >= size for v in value.op.operands)):
            covered.add(value)
        elif shards[value].value in stored and max(total[value.type], size) >= floor:
            covered.add(value)
            yield value
        if value.op and value in covered:
            made.add(value.type)


def padding(ctx: CheckContext) -> Iterator[Occurrence]:
    """A dimension whose shards are much padding, in one of the program's larger values. Each is reported once."""
    values, live = _values(ctx), None
    floor = max((value.type.size for value in values), default=0) / 4
    seen = set()
    for value in values:
        if value.sharding is None or value.type.size < floor:
            continue
        for dim, (size, cut) in enumerate(zip(value.shape, value.sharding.dims, strict=False)):
            extra = -size % cut.shards
            if not extra or extra < _SHARE_OF_PADDING * (size + extra) or (size, cut.axes) in seen:
                continue
            live = live or {op.origin for op in ctx.module.walk()}
            if (
                value.op not in live
                or value.op is None
                or value.op.name in ("slice", "constant", "iota", "broadcast_in_dim")
            ):
                continue
            seen.add((size, cut.axes))
            message = (
                f"<subject> is {value!r}, but {cut.shards} does not divide {size}. Each shard is padded to "
                f"{(size + extra) // cut.shards}, so {extra / (size + extra):.0%} of the memory and work is wasted."
            )
            waste = max(shard_bytes(value) * extra // (size + extra), 1)
            yield Occurrence(
                "padding", _source(value), message, _title(ctx, value), partial(_even_out, ctx, value, dim), held=waste
            )


def _values(ctx: CheckContext) -> list[Value]:
    arguments = ctx.prediction.annotated.module.main.body.args
    return [v for v in (*arguments, *(r for op, _ in ctx.automatic for r in op.results)) if v.type.rank]


def _source(value: Value) -> Source:
    return value.op.loc.source if value.op else Source()


def _title(ctx: CheckContext, value: Value) -> str:
    return (
        f"The result of this {op_name(value.op.name)}"
        if value.op
        else ctx.array_names.argument_behind(value) or "An array"
    )


def shard_bytes(value: Value, like: Value | None = None) -> int:
    """Of one device's part, or of what that would be with the sharding of `like`."""
    return _bytes_of_shard(value.type, (value if like is None else like).sharding)


@lru_cache(maxsize=1024)
def _bytes_of_shard(type: Type, sharding: Sharding | None) -> int:
    return stored_bytes(type.with_shape(sharding.shard_shape(type.shape)) if sharding and sharding.dims else type)


def unused_axes(ctx: CheckContext, values: Sequence[Value]) -> list[str]:
    used = set().union(*map(axes_of, values))
    return [axis for axis, size in ctx.mesh.shape.items() if size > 1 and axis not in used]


def _with_axes(ctx: CheckContext, shape: Sequence[int], dims: Dims, axes: Sequence[str]) -> Spec | None:
    """Adds each axis to the first dimension that it divides, whole dimensions before those already split."""
    dims, placed = list(dims), False
    for axis in axes:
        room = [d for d, size in enumerate(shape) if size % shard_count([*dims[d], axis], ctx.mesh) == 0]
        if room:
            dim, placed = min(room, key=lambda d: bool(dims[d])), True
            dims[dim] += (axis,)
    return make_spec(dims) if placed else None


def _spreadings(ctx: CheckContext, value: Value, axes: Sequence[str]) -> Iterator[Spec]:
    """The axes on a whole dimension, on the first beside those that it has, and on the last.

    The dimension that a loop steps along is left whole, since each iteration would have to fetch its own slice.
    """
    dims, first = dims_of(value), int(value.type in ctx.stacks)
    shape = (1,) * first + value.shape[first:]
    only = [tuple(size if d == dim else 1 for d, size in enumerate(shape)) for dim in (first, len(shape) - 1)]
    yield from filter(None, dict.fromkeys(_with_axes(ctx, sizes, dims, axes) for sizes in (shape, *only)))


def _spread(ctx: CheckContext, value: Value, axes: Sequence[str]) -> Iterator[Fix]:
    purpose = f"Shard it over {format_axes(axes)}"
    for spec in (specs := list(_spreadings(ctx, value, axes))):
        if value.op is None:
            argument = ctx.array_names.argument_behind(value)
            yield from pass_as(ctx, argument, spec, f"Pass <argument> sharded as {format_spec(spec)}.")
        elif value.type in ctx.stacks and not spec[0]:
            yield from _spread_rows(ctx, value, spec[1:], axes)
        elif value in ctx.result_numbers and value not in ctx.constraints:
            edit = Edit(results={ctx.result_numbers[value]: spec})
            yield Fix(f"{purpose}, with an entry in out_shardings:\n{named(spec)}", (spec,), edit=edit)
        else:
            yield from constrain(ctx, value, spec, purpose)
    if not specs:
        count = shard_count(axes, ctx.mesh)
        yield Fix(f"Pad one of its dimensions to a multiple of {count}, and shard that over {format_axes(axes)}.")


def _spread_rows(ctx: CheckContext, stack: Value, spec: Spec, axes: Sequence[str]) -> Iterator[Fix]:
    """The user sees no stack, but the array that each iteration adds to it."""
    rows = [
        op.operands[1] for op, _ in ctx.automatic if op.name == "dynamic_update_slice" and op.result.type is stack.type
    ]
    for i, row in enumerate(rows):
        while row.op and row.op.name in ("reshape", "broadcast_in_dim") and row.shape != stack.shape[1:]:
            rows[i] = row = row.op.operands[0]
    wanted = [(row, spec) for row in rows if row.shape == stack.shape[1:]]
    if wanted:
        purpose = f"It holds an array for each iteration of a loop. In the body, shard that over {format_axes(axes)}"
        yield constrain_all(ctx, wanted, purpose)


def _even_out(ctx: CheckContext, value: Value, dim: int) -> Iterator[Fix]:
    dims = dims_of(value)
    axes, dims[dim] = dims[dim], ()
    if spec := _with_axes(ctx, value.shape, dims, axes):
        yield from constrain(ctx, value, spec, "Shard it evenly")
    shards = value.sharding.dims[dim].shards if value.sharding else 1
    size = value.shape[dim] + -value.shape[dim] % shards
    yield Fix(f"Make dimension {dim} a multiple of {shards}, such as {size}, so that the padding does useful work.")
