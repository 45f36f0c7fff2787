"""Checks for waste that no sharding removes. Each remedy changes the function, and so needs a new trace.

ffi_call(...)(q)             XLA knows nothing of the kernel, and runs it on whole arrays
jnp.split(x @ w, 2, -1)      each half lies on half of the devices, and must be spread out again
[x @ x.T for x in xs]        each small matrix is summed over all devices, where each could have had one whole
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from spmdsim.analysis.explain.reshards import reshards
from spmdsim.analysis.names import axes_of
from spmdsim.analysis.op_names import CALLBACK, called
from spmdsim.cost.flops import flops
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import CUSTOM_PARTITIONING, MATMULS
from spmdsim.records.collective import Collective
from spmdsim.search.dimensions import names_at
from spmdsim.search.edits import as_written
from spmdsim.search.findings import routes
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence, only
from spmdsim.search.findings.fixes import constraint, dims_of
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.spec import Spec, make_spec

_FEWEST_TO_STACK = 4
_MOST_PARTS = 16  # Of a split. A smaller slice is an index.
_SOLVERS = frozenset({"cholesky", "triangular_solve", "custom_call"})


def unpartitioned_kernels(ctx: CheckContext) -> Iterator[Occurrence]:
    """The gathers may be charged to the kernel, or to the ops that make its operands."""
    for op in ctx.dimensions.ops:
        if op.name != "custom_call" or ctx.dimensions.link(op) or not _is_a_kernel(op):
            continue
        moved = [c for c in ctx.collectives if c._op.origin is op and c._op not in ctx.claimed]
        if moved and (split := [value for value in op.operands if axes_of(value)]):
            largest = max(split, key=lambda value: value.type.bytes)
            specs = [make_spec(dims_of(value)) for value in op.operands]
            outs = [_spec_like(value, [largest, *op.operands]) for value in op.results]
            message = (
                f"XLA has no sharding rule for the kernel {called(op)}, so it gathers <subject> and runs all of the "
                "kernel on every device."
            )
            text = (
                "Call the kernel inside jax.shard_map. Split only the dimensions along which it treats each row by "
                f"itself:\n{routes.shard_map_call(specs, outs, check=False)}"
            )
            yield Occurrence("no-rule", op.loc.source, message, repr(largest), only(Fix(text, (*specs, *outs))), moved)


def _spec_like(result: Value, operands: Sequence[Value]) -> Spec:
    """That of an operand of its shape. Or else each dimension is split like one of its size in the first operand."""
    model = next((each for each in operands if each.shape == result.shape), operands[0])
    unused: dict[int, list[tuple[str, ...]]] = defaultdict(list)
    for size, axes in zip(model.shape, dims_of(model)):
        unused[size].append(axes)
    return make_spec([unused[size].pop(0) if unused[size] else () for size in result.shape])


def _is_a_kernel(op: Op) -> bool:
    """Not one that says how it is partitioned, though a saved module has lost that."""
    is_known = op.attrs.call_target_name == CUSTOM_PARTITIONING or "sdy.sharding_rule" in op.attrs
    return not is_known and called(op) != CALLBACK


def cuts_across_shards(ctx: CheckContext) -> Iterator[Occurrence]:
    """What one line needs for a split or a reshape is one occurrence, with what its derivative needs."""
    for ops, moved in _by_line(ctx, lambda op: op.name in ("slice", "concatenate", "pad", "reshape")):
        if found := next(((op, dim) for op in ops if (dim := _split_dimension(ctx, op)) is not None), None):
            op, dim = found
            whole, part = op.operands[0], op.result.shape[dim]
            message = (
                f"This split of <subject> cuts across the shards of dimension {dim}. Each part lies on only some of "
                f"the devices along {format_axes(names_at(whole, dim))}, and must be spread over all of them again."
            )
            fix = Fix(_apart(whole.shape[dim], part))
            yield Occurrence("cut-across-shards", op.loc.source, message, repr(whole), only(fix), moved)
        elif found := next(((op, dim) for op in ops if (dim := _reshaped_dimension(op, moved)) is not None), None):
            op, dim = found
            axes = format_axes(names_at(op.operands[0], dim))
            message = (
                f"This reshape of <subject> to {list(op.result.shape)} cuts across its shards along {axes}. A shard "
                "of the old shape is no block of the new one, so XLA moves the data."
            )
            fixes = partial(_for_a_reshape, ctx, moved, axes)
            yield Occurrence("cut-across-shards", op.loc.source, message, repr(op.operands[0]), fixes, moved)


def _apart(whole: int, part: int) -> str:
    if whole % part:
        how = "Or give each part a weight of its own."
    elif part == 1:
        how = f"Store the weight with that dimension of {whole} too, and shard the one after it."
    else:
        how = f"In the weight, make the {whole} two dimensions, [{whole // part}, {part}], and shard only the second."
    return f"Give the fused parts a dimension of their own. {how}"


def _for_a_reshape(ctx: CheckContext, moved: Sequence[Collective], axes: str) -> Iterator[Fix]:
    for reshard in reshards(moved)[:1]:
        yield from (fix for fix in routes.keep_local(ctx, reshard) if fix.edit)
    yield Fix(
        f"Shard a dimension that the reshape leaves alone. Or see that {axes} splits only the outermost of the "
        "dimensions that are merged or made, and divides it."
    )


def _split_dimension(ctx: CheckContext, op: Op) -> int | None:
    """The sharded dimension of which this slice and others each take a large part, as no halo or shift does.

    To take a stack apart is no split, unless a reshape has made the stack of one fused array.
    """
    if op.name != "slice":
        return None
    whole = op.operands[0]
    maker = as_written(whole).op
    least = 1 if maker and maker.name == "reshape" else 2
    siblings = [user for user in ctx.dimensions.users(whole) if user.name == "slice"]
    for dim, size in enumerate(whole.shape):
        parts = [each.result.shape[dim] for each in siblings]
        if (
            names_at(whole, dim)
            and len(parts) > 1
            and sum(parts) == size
            and min(parts) >= max(least, size / _MOST_PARTS)
        ):
            rejoined = {user for each in siblings for user in ctx.dimensions.users(each.result)}
            return None if all(user.name == "concatenate" for user in rejoined) else dim
    return None


def _reshaped_dimension(op: Op, moved: Sequence[Collective]) -> int | None:
    """One along whose axes data moves, unless a new dimension starts at the same element and its shards divide that."""
    operand = op.operands[0]
    if op.name != "reshape" or operand.sharding is None:
        return None
    crossed = {axis for c in moved if c._op.origin is op for axis in c.axes}
    starts = {math.prod(op.result.shape[:dim]): size for dim, size in enumerate(op.result.shape) if size > 1}
    for dim, cut in enumerate(operand.sharding.dims):
        if crossed.intersection(names_at(operand, dim)) and starts.get(math.prod(operand.shape[:dim]), 1) % cut.shards:
            return dim
    return None


def matrices_one_by_one(ctx: CheckContext) -> Iterator[Occurrence]:
    """Many matrices that are each multiplied by themselves or factorized, as in Muon and Shampoo."""
    for ops, moved in _by_line(ctx, _is_of_one_matrix):
        (shape, count), *_ = _side_by_side(ctx, ops).most_common(1)
        if count < _FEWEST_TO_STACK:
            continue
        op = next(op for op in ops if op.operands[0].shape == shape)
        matrices = {_untransposed(each.operands[0]) for each in ops}
        others = {each for each in ctx.dimensions.matmuls if not matrices.isdisjoint(map(_untransposed, each.operands))}
        moved += [c for c in ctx.unclaimed() if c._op.origin in others and c._op.origin not in ops]
        axes = tuple(dict.fromkeys(axis for c in moved for axis in c.axes))
        message = (
            f"{count} matrices like <subject> go through this {called(op)} one by one. Each is split over "
            f"{format_axes(axes)}, so each needs collectives of its own."
        )
        spec = make_spec([axes, (), ()])
        text = (
            "Stack the matrices of one shape, and shard the stack so that each device has whole ones:"
            f"\nx = jnp.stack(matrices){constraint(ctx, spec)}"
        )
        repeated = [each for each in ctx.dimensions.matmuls if _follows(each, ops)]
        spare = sum(flops(each) * ctx.dimensions.runs[each] for each in repeated) * (1 - 1 / moved[0].group_size)
        fixes = only(Fix(text, (spec,)))
        yield Occurrence("one-by-one", op.loc.source, message, repr(op.operands[0]), fixes, moved, flops=spare)


def _is_of_one_matrix(op: Op) -> bool:
    if not op.operands or op.operands[0].type.rank < 2 or math.prod(op.operands[0].shape[:-2]) > 1:
        return False
    return _untransposed(op.operands[0]) is _untransposed(op.operands[1]) if op.name in MATMULS else op.name in _SOLVERS


def _untransposed(value: Value) -> Value:
    while value.op and value.op.name in ("transpose", "reshape", "convert", "sdy.reshard"):
        value = value.op.operands[0]
    return value


def _follows(matmul: Op, ops: Sequence[Op]) -> bool:
    """Whether every device repeats a matmul on what one of the ops gave."""
    return not any(map(axes_of, (*matmul.operands, matmul.result))) and any(v.op in ops for v in matmul.operands)


def _side_by_side(ctx: CheckContext, ops: Sequence[Op]) -> Counter[tuple[int, ...]]:
    """How many of the ops of each shape wait for none of the others."""
    later, chosen, first = set[Value](), set(ops), Counter[tuple[int, ...]]()
    for op in ctx.dimensions.ops:
        is_later = not later.isdisjoint(op.operands)
        if op in chosen:
            first[op.operands[0].shape] += not is_later
        if is_later or op in chosen:
            later.update(op.results)
    return first


def _by_line(ctx: CheckContext, is_wanted: Callable[[Op], bool]) -> Iterator[tuple[list[Op], list[Collective]]]:
    """The unclaimed collectives of such ops, for each line that has any."""
    lines: dict[object, list[Collective]] = defaultdict(list)
    for c in ctx.unclaimed():
        if (op := c._op.origin) and op in ctx.dimensions.runs and is_wanted(op):
            lines[op.loc.source.skipping(ctx.skip).shown_frames].append(c)
    for moved in lines.values():
        yield list(dict.fromkeys(c._op.origin for c in moved if c._op.origin)), moved
