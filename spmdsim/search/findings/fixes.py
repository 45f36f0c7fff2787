"""The pieces that fixes are made of: each gives the words to paste and the edit that tries them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from spmdsim.analysis.names import axes_of
from spmdsim.analysis.op_names import called
from spmdsim.ir import Op, Value
from spmdsim.records.sharded_type import ShardedType
from spmdsim.search.dimensions import names_at
from spmdsim.search.edits import Edit, as_written, merged
from spmdsim.search.findings.context import CheckContext, Fix
from spmdsim.search.state import state_of
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec, divides, format_spec, make_spec, spec_axes

Dims = list[tuple[str, ...]]
"""For each dimension, the mesh axes that split it."""
_MOST_LINES = 8


def named(spec: Spec) -> str:
    return f"NamedSharding(mesh, {format_spec(spec)})"


def constraint(ctx: CheckContext, *specs: Spec, name: str = "x") -> str:
    """Lines of code, each after a line break."""
    function = "jax.sharding.reshard" if ctx.is_explicit else "jax.lax.with_sharding_constraint"
    return "".join(f"\n{name} = {function}({name}, {named(spec)})" for spec in specs)


def listing(lines: Iterable[str]) -> str:
    """Each after a line break, and each once."""
    distinct = list(dict.fromkeys(lines))
    more = [f"and {len(distinct) - _MOST_LINES} more"] if len(distinct) > _MOST_LINES else []
    return "".join(f"\n{line}" for line in (*distinct[:_MOST_LINES], *more))


def change(ctx: CheckContext, written: Op, spec: Spec) -> Edit:
    """Another spec on the line of a constraint. Every layer asks for it, and gets the same edit."""
    copies = ctx.copies_of(written)
    if (copies[0], spec) not in ctx.changes:
        ctx.changes[copies[0], spec] = Edit(changed={op.result: spec for op in copies})
    return ctx.changes[copies[0], spec]


def constrain(ctx: CheckContext, value: Value, spec: Spec, purpose: str) -> Iterator[Fix]:
    """Gives an annotated value `spec`: by changing the constraint that it has, or else by adding one."""
    if written := ctx.constraints.get(value):
        text = f"{purpose}: change the constraint{ctx.at(written.loc.source)} to {format_spec(spec)}."
        yield Fix(text, (spec,), edit=change(ctx, written, spec))
    elif is_reachable(ctx, value):
        yield Fix(f"{purpose}:{constraint(ctx, spec)}", (spec,), edit=Edit(added={value: (spec,)}))


def constrain_all(ctx: CheckContext, wanted: Sequence[tuple[Value, Spec]], purpose: str, *, keep: bool = False) -> Fix:
    """`constrain` for several values. Those of the backward pass follow from the others, and are not listed.

    With `keep`, no constraint that is there already is changed.
    """
    edits, lines, specs = [], [], []
    for value, spec in wanted:
        written = None if keep else ctx.constraints.get(value)
        edits.append(change(ctx, written, spec) if written else Edit(added={value: (spec,)}))
        op = written or as_written(value).op
        if op is None or op.loc.source.phase == "forward":
            specs.append(spec)
            what = (
                f"change the constraint{ctx.at(op.loc.source)}" if op and written else f"constrain {title(ctx, value)}"
            )
            lines.append(f"{what} to {format_spec(spec)}")
    return Fix(f"{purpose}:{listing(lines)}", tuple(dict.fromkeys(specs)), edit=merged(edits))


def title(ctx: CheckContext, value: Value) -> str:
    """An argument's name, or the op and the line that make the value."""
    value = as_written(value)
    if value.op is None:
        return ctx.array_names.argument_behind(value) or f"the loop's carry {value!r}"
    return f"the result of the {called(value.op)}{ctx.at(value.op.loc.source)}"


def pass_as(ctx: CheckContext, argument: str | None, spec: Spec, text: str) -> Iterator[Fix]:
    """`text` says to pass `<argument>` so. To shard no argument at all would save the traffic, but is no answer."""
    if argument is not None:
        index, args = ctx.argument_numbers[argument], ctx.prediction.annotated.module.main.body.args
        shape, stays_sharded = args[index].shape, any(spec) or any(axes_of(v) for v in args if v is not args[index])
        if stays_sharded and len(shape) == len(spec) and divides(shape, spec_axes(spec), ctx.mesh):
            stated = ctx.prediction.annotated.problem.results
            results = {
                i: spec for i, state in state_of(ctx.prediction).items() if state.argument == index and stated[i]
            }
            text += " Give it that in out_shardings too." if results else ""
            yield Fix(text, (spec,), argument, Edit(arguments={index: spec}, results=results))


def is_reachable(ctx: CheckContext, value: Value) -> bool:
    """Whether the user's code can hold the value: not if JAX made it for a derivative or in a function of its own."""
    op = as_written(value).op
    if op is None:
        return True
    source = op.loc.source
    if source.phase == "backward" or ("jvp(" in source.path and ctx.is_constant(value)):
        return False
    function = source.path.rpartition("/")[0]
    if not function.rpartition("/")[2].removeprefix("jvp(").startswith("jit(") or "/" not in function:
        return True
    users = [user.loc.source for user in ctx.dimensions.users(value)]
    return not users or any(user.frame != source.frame or not user.path.startswith(function) for user in users)


def dims_of(value: Value) -> Dims:
    return [names_at(value, dim) for dim in range(value.type.rank)]


def dims_of_type(array: ShardedType) -> Dims:
    return [tuple(dict.fromkeys(axis.name for axis in dim)) for dim in array.axes or ()]


def without(dims: Dims, axes: Iterable[str]) -> Dims:
    gone = set(axes)
    return [tuple(axis for axis in dim if axis not in gone) for dim in dims]


def spec_of_type(array: ShardedType, mesh: Mesh) -> Spec | None:
    """None unless it is split by whole axes of the mesh, which is all that a PartitionSpec can say."""
    if array.axes is None or not all(axis.whole and axis.name in mesh.shape for dim in array.axes for axis in dim):
        return None
    return make_spec(dims_of_type(array))
