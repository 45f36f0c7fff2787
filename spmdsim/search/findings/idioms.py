"""Checks for features of JAX that do not shard as they are usually written. Each remedy needs a new trace."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from spmdsim.analysis.names import axes_of
from spmdsim.analysis.op_names import CALLBACK, called
from spmdsim.cost.flops import flops
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.ir import Location, Op, Value
from spmdsim.ir.ops import MATMULS, POINTWISE, splat_of
from spmdsim.records.collective import Collective
from spmdsim.search.dimensions import names_at
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence, only
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.spec import shard_count

_FURTHEST = 64


def callbacks(ctx: CheckContext) -> Iterator[Occurrence]:
    """A callback runs on one device, so its operands are gathered and its results are sent to all the others.

    One in a branch may be there only to report an error. Nothing says how often it runs, so only its memory counts.
    """
    calls = {op.loc: op for op, _ in ctx.automatic if op.name in ("custom_call", "send") and _is_a_callback(op)}
    moved: dict[Op, list[Collective]] = defaultdict(list)
    for c in ctx.unclaimed() if calls else ():
        if call := calls.get(c._op.loc) or _callback_behind(c, calls):
            moved[call].append(c)
    for call, listed in moved.items():
        largest = max((*call.operands, *call.results), key=lambda value: stored_bytes(value.type))
        message = "This callback runs on one device, so all of <subject> is brought together there."
        fix = Fix(
            "Hand it only what it needs, such as a norm or a row. Or call it inside jax.shard_map, where each device "
            "passes its own shard."
        )
        held, needless = (max(c.result_bytes for c in listed), 0) if listed[0]._in_branch else (0, 1)
        subject = ctx.array_names.argument_behind(largest) or repr(Value(largest.type))
        yield Occurrence("callback", call.loc.source, message, subject, only(fix), listed, held, needless=needless)


def _is_a_callback(op: Op) -> bool:
    return called(op) == CALLBACK or bool(op.attrs.get("is_host_transfer"))


def _callback_behind(c: Collective, calls: dict[Location, Op]) -> Op | None:
    """The callback whose result a collective shares out."""
    origin = c._op.origin
    makers = [value.op for value in origin.operands if value.op] if origin else []
    is_from_one_device = c.why and c.why.ends and (s := c.why.ends[0].sharding) and s.mesh.single_device is not None
    if is_from_one_device and c.why and c.why.op == "return":
        makers = [value.op for value in c._op.operands if value.op] + list(calls.values())
    return next((calls[op.loc] for op in makers if op.loc in calls), None) if is_from_one_device else None


def random_bits(ctx: CheckContext) -> Iterator[Occurrence]:
    """Two of JAX's generators make the whole array on every device, which then keeps its own part."""
    for op, times in ctx.automatic:
        is_rbg = op.name == "rng_bit_generator"
        if not (is_rbg or _joins_threefry(op)) or (shards := _shards_of_use(ctx, op.results[-1])) == 1:
            continue
        bits, source = op.results[-1], op.loc.source
        near = [] if is_rbg else [c for c in ctx.unclaimed() if c.dtype == "uint32" and c.source.stack == source.stack]
        moved = [c for c in near if c.source.path.rpartition("/")[0] == source.path.rpartition("/")[0]]
        spare = stored_bytes(bits.type) - stored_bytes(bits.type) // shards
        generator = "The rbg generator" if is_rbg else "Without jax_threefry_partitionable, the generator"
        message = f"{generator} cannot be split. Every device makes all of <subject>, and keeps one part in {shards}."
        text = (
            "Use threefry keys, of which each device computes only its own part. They draw other numbers:\n"
            'key = jax.random.key(seed, impl="threefry2x32")'
            if is_rbg
            else "Let each device compute only its own part. That draws other numbers:\n"
            'jax.config.update("jax_threefry_partitionable", True)'
        )
        subject, fixes = repr(Value(bits.type)), only(Fix(text))
        yield Occurrence(
            "random-bits", source, message, subject, fixes, moved, spare, written=spare * times, cause=generator
        )


def _joins_threefry(op: Op) -> bool:
    """The old threefry hashes the two halves of a flat counter together, and joins the two results end to end."""
    if op.name != "concatenate" or op.result.type.dtype != "ui32" or len(op.operands) != 2:
        return False
    if op.attrs.dimension != op.result.type.rank - 1 or op.operands[0].shape[-1] < _FURTHEST:
        return False
    values = list(op.operands)
    for value in values:
        if value.op and (value.op.name in ("xor", "while") or "threefry" in called(value.op)):
            return True
        values += value.op.operands if value.op and len(values) < _FURTHEST else ()
    return False


def _shards_of_use(ctx: CheckContext, bits: Value) -> int:
    """Into how many parts the array that is made from the bits, element by element, is split."""
    values = [bits]
    for value in values:
        if axes_of(value) and value.sharding:
            return math.prod(dim.shards for dim in value.sharding.dims)
        users = ctx.dimensions.users(value) if len(values) < _FURTHEST else ()
        values += [op.result for op in users if op.name in POINTWISE or op.name in ("reshape", "slice", "sdy.reshard")]
    return 1


def gathered_vmaps(ctx: CheckContext) -> Iterator[Occurrence]:
    """A `vmap` adds a dimension to the specs of a `shard_map`, and leaves it whole unless it is told an axis."""
    for op, times in ctx.automatic:
        if op.name != "sdy.manual_computation" or "vmap(" not in op.loc.source.path:
            continue
        specs = (*op.attrs.in_shardings, *(result.sharding for result in op.results))
        used = {axis.name for spec in specs if spec for dim in spec.dims for axis in dim.axes}
        unused = [axis for axis in op.attrs.manual_axes if axis not in used and ctx.mesh.shape.get(axis, 1) > 1]
        mapped = [
            (value, dim, axis)
            for value in op.operands
            for dim, size in enumerate(value.shape)
            if any(size in result.shape for result in op.results)
            for axis in unused
            if ctx.dimensions.last_split(value, dim, axis)
        ]
        if not mapped:
            continue
        value, dim, _ = mapped[0]
        axes = list(dict.fromkeys(axis for v, d, axis in mapped if (v, d) == (value, dim)))
        makers = {op, *(v.op for v, _, _ in mapped)}
        moved = [c for c in ctx.unclaimed() if c._op.origin in makers and set(c.axes) & set(axes)]
        work = sum(flops(inner) for inner in op.regions[0].walk() if inner.name in MATMULS) * times
        message = (
            f"Dimension {dim} of <subject> is split over {format_axes(axes)}, but the vmap does not tell this "
            "shard_map so. It is gathered, and every device runs the body for all of it."
        )
        name = repr(axes[0] if len(axes) == 1 else tuple(axes))
        fix = Fix(f"Name the axis that the mapped dimension is split over:\njax.vmap(f, spmd_axis_name={name})")
        subject = ctx.array_names.argument_behind(value) or repr(Value(value.type))
        spare = work * (1 - 1 / shard_count(axes, ctx.mesh))
        yield Occurrence("gathered-vmap", op.loc.source, message, subject, only(fix), moved, flops=spare)


def indexed_writes(ctx: CheckContext) -> Iterator[Occurrence]:
    """`x.at[jnp.arange(n), i].set(v)` writes each row's own entries, but XLA sees indices that could be anywhere.

    All that one line needs for it is one occurrence, with the reads and writes that JAX adds for the derivative.
    """
    moved: dict[Op, list[Collective]] = defaultdict(list)
    for c in ctx.unclaimed():
        if c._op.origin and c._op.origin.name in ("scatter", "gather"):
            moved[c._op.origin].append(c)
    lines: dict[object, list[tuple[Op, tuple[str, ...]]]] = defaultdict(list)
    for op in moved:
        if axes := _counted_axes(op):
            lines[op.loc.source.skipping(ctx.skip).shown_frames].append((op, axes))
    for listed in lines.values():
        op, axes = min(listed, key=lambda each: (each[0].loc.source.phase != "forward", each[0].name != "scatter"))
        if crossing := [c for each, _ in listed for c in moved[each] if set(c.axes) & set(axes)]:
            if op.name == "scatter":
                verb, code = "write", "jax.vmap(lambda row, i, v: row.at[i].set(v))(x, i, v)"
            else:
                verb, code = "read", "jax.vmap(lambda row, i: row[i])(x, i)"
            message = (
                f"This {verb} counts along a dimension that is split over {format_axes(axes)}, so each device needs "
                "only its own rows. XLA cannot tell that from the indices, and exchanges them."
            )
            fix = Fix(f"Index one row, and map over the rows with jax.vmap in the place of the arange:\n{code}")
            yield Occurrence("indexed-write", op.loc.source, message, "", only(fix), crossing)


def _counted_axes(op: Op) -> tuple[str, ...]:
    """The axes that split a dimension of the table along which one of the indices counts 0, 1, 2, ..."""
    is_write = op.name == "scatter"
    numbers = op.attrs.scatter_dimension_numbers if is_write else op.attrs.dimension_numbers
    indexed = numbers.scatter_dims_to_operand_dims if is_write else numbers.start_index_map
    table, indices = op.operands[0], op.operands[len(op.results)]
    while indices.op and indices.op.name in ("sdy.reshard", "convert"):
        indices = indices.op.operands[0]
    parts = indices.op.operands if indices.op and indices.op.name == "concatenate" else [indices]
    for part, dim in zip(parts, indexed) if len(parts) == len(indexed) else ():
        along = _counts_along(part)
        if along is None or part.shape[along] != table.shape[dim]:
            continue
        if axes := names_at(table, dim) or names_at(op.operands[len(op.results)], along):
            return axes
    return ()


def _counts_along(value: Value) -> int | None:
    """The dimension along which a value is 0, 1, 2, ..., if it is the same along all others."""
    op = value.op
    if op is None:
        return None
    if op.name == "iota":
        return op.attrs.iota_dimension
    if op.name == "constant" and splat_of(value) is None and value.type.size in value.shape:
        is_a_range = np.array_equal(op.attrs.value.array().ravel(), np.arange(value.type.size))
        return value.shape.index(value.type.size) if is_a_range else None
    if op.name in ("convert", "sdy.reshard", "select"):  # JAX selects the index itself unless it is negative.
        return _counts_along(op.operands[-1])
    if op.name == "optimization_barrier":
        return _counts_along(op.operands[op.results.index(value)])
    if op.name not in ("broadcast_in_dim", "reshape", "transpose") or (dim := _counts_along(op.operands[0])) is None:
        return None
    if op.name == "broadcast_in_dim":
        return op.attrs.broadcast_dimensions[dim]
    if op.name == "transpose":
        return op.attrs.permutation.index(dim)
    before = op.operands[0].shape
    same = (d for d, size in enumerate(value.shape) if size == before[dim])
    return next((d for d in same if math.prod(value.shape[:d]) == math.prod(before[:dim])), None)
