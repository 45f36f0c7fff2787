"""Patterns of slices that are replaced before partitioning, since they are much cheaper seen whole.

    concatenate(x[k:], x[:k])           a rotation                    jnp.roll
    pad(x)[a:b]                         one pad, perhaps negative     a stencil's neighbour
    concatenate(x[a:b], x, x[c:d])      a pad and two rotations       jnp.pad with mode="wrap"

The slices must have no other use, so sharing one between two rolls silently loses the rewrite. The
annotated program is left as it is: a block's ops are listed anew, with stand-ins that take over the
results of the ops that they replace.

XLA: SpmdPartitioner::PreprocessHlos, FindRotateRightPattern and FindPadWithWrapPattern.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from spmdsim.compiler.passes import Compilation, module_pass
from spmdsim.ir import NO_ATTRS, Attrs, Block, Literal, Op, Type, Value, tensor
from spmdsim.ir.builder import index_dtype, replaced
from spmdsim.ir.dataflow import Users, needed, users
from spmdsim.ir.nodes import Module, StandIn
from spmdsim.ir.ops import ALL_ELEMENTWISE, ROTATE, WITH_BODY, manual_mesh
from spmdsim.sharding.placement import manual_groups, tiling_of
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.tiling import Tiling

_COPY = "sdy.reshard"

_ELEMENTWISE = ALL_ELEMENTWISE | {_COPY}


@module_pass("merge patterns of slices", xla="SpmdPartitioner::PreprocessHlos")
def merge_slice_patterns(module: Module, compilation: Compilation) -> Module:
    return module.with_main(body=_block(module, module.main.body, (), module.partitions))


def _block(module: Module, block: Block, manual: tuple[str, ...], size: int) -> Block:
    """The block with its patterns replaced. It runs on groups of `size` devices that agree on the `manual` axes."""
    ops = list(_merged(block, lambda value: tiling_of(value.sharding, value.type.rank, size, manual)))
    for i, op in enumerate(ops):
        if op.name not in WITH_BODY:
            continue
        inside = manual, size
        if op.name == "sdy.manual_computation" and (mesh := manual_mesh(op, module)):
            axes = tuple(sorted({*manual, *op.attrs.manual_axes}))
            inside = axes, manual_groups(mesh, axes).shape[1]
        regions = [_block(module, region, *inside) for region in op.regions]
        if regions != list(op.regions):
            ops[i] = StandIn(op.name, op.operands, (), op.attrs, regions, op.loc, op)
            ops[i].results = op.results
    return block if ops == block.ops else Block(block.args, ops, block.returns)


def _merged(block: Block, tiling_of: Callable[[Value], Tiling]) -> Sequence[Op]:
    """The ops to partition in place of the block's own. Those of nested blocks are not looked at."""
    found = _Matches(block, tiling_of)
    for op in block.ops:
        for pattern in _PATTERNS.get(op.name, ()):
            if stand_ins := pattern(found, op):
                stand_ins[-1].results, found.stand_ins[op] = op.results, stand_ins
                break
    if not found.stand_ins:
        return block.ops
    return needed([new for op in block.ops for new in found.stand_ins.get(op, (op,))], set(block.returns))


class _Matches:
    """The `stand_ins` for each op of a block that has matched so far. The last of them makes the op's result."""

    def __init__(self, block: Block, tiling_of: Callable[[Value], Tiling]) -> None:
        self.block, self.tiling_of = block, tiling_of
        self.stand_ins: dict[Op, list[Op]] = {}

    @cached_property
    def users(self) -> Users:
        return users(self.block)

    @cached_property
    def own_ops(self) -> set[Op]:
        return set(self.block.ops)

    def maker(self, value: Value) -> Op | None:
        """The op of this block that now makes `value`."""
        op = value.op
        return self.stand_ins.get(op, [op])[-1] if op and op in self.own_ops else None

    def used_once(self, value: Value) -> bool:
        return len(set(self.users[value])) == 1

    def before_copies(self, value: Value) -> Value:
        """`value` as it was before any reshards whose results nothing else uses."""
        while (op := self.maker(value)) and op.name == _COPY and self.used_once(value):
            value = op.operands[0]
        return value

    def private(self, value: Value, name: str) -> Op | None:
        """The op called `name` that makes `value`, looking through reshards, if nothing else uses its result."""
        passed = [value]
        while (op := self.maker(passed[-1])) and op.name == _COPY:
            passed.append(op.operands[0])
        return op if op and op.name == name and all(map(self.used_once, passed)) else None


class _Writer:
    """Collects the stand-ins for one op. Their results are sharded like its own unless they are scalars."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.ops: list[Op] = []

    def write(self, name: str, operands: Sequence[Value], type: Type, attrs: Attrs = NO_ATTRS) -> Value:
        self.ops.append(StandIn(name, operands, (type,), attrs, loc=self.op.loc, origin=self.op))
        return self.sharded(self.op.result.sharding if type.rank else None)

    def sharded(self, sharding: Sharding | None) -> Value:
        """The latest result, with this sharding."""
        self.ops[-1].result.sharding = sharding
        return self.ops[-1].result

    def constant(self, number: int, dtype: str) -> Value:
        type = tensor((), dtype)
        return self.write("constant", (), type, Attrs(value=Literal.full(type, number)))

    def pad(self, x: Value, fill: Value, low: tuple[int, ...], high: tuple[int, ...]) -> Value:
        widths = Attrs(edge_padding_low=low, edge_padding_high=high, interior_padding=(0,) * len(low))
        return self.write("pad", (x, fill), self.op.result.type, widths)

    def rotate(self, x: Value, amount: int) -> Value:
        return self.write(ROTATE, (x,), x.type, Attrs(dimension=self.op.attrs.dimension, amount=amount))


def _slice_of_pad(found: _Matches, op: Op) -> list[Op] | None:
    """One halo exchange instead of two, if some cut dimension is both padded and sliced.

    The operand, the pad and the slice must have one tiling, with no stride and no interior padding.
    """
    pad, tiling = found.private(op.operands[0], "pad"), found.tiling_of(op.result)
    if pad is None or any(found.tiling_of(value) is not tiling for value in (pad.result, pad.operands[0])):
        return None
    lows, highs, shape = pad.attrs.edge_padding_low, pad.attrs.edge_padding_high, pad.result.shape
    if any(pad.attrs.interior_padding) or any(stride != 1 for stride in op.attrs.strides):
        return None
    if not any((lows[dim] or highs[dim]) and op.result.shape[dim] != shape[dim] for dim in tiling.cut_dims):
        return None
    lows = tuple(low - start for low, start in zip(lows, op.attrs.start_indices))
    highs = tuple(high + limit - size for high, limit, size in zip(highs, op.attrs.limit_indices, shape))
    writer = _Writer(op)
    writer.pad(pad.operands[0], pad.operands[1], lows, highs)
    return writer.ops


def _two_slices_swapped(found: _Matches, op: Op) -> list[Op] | None:
    """The end of an array, then its start, is a rotation, provided that the result is tiled like the array."""
    dim, tiling = op.attrs.dimension, found.tiling_of(op.result)
    if len(op.operands) != 2 or tiling.counts[dim] == 1:
        return None
    tail, head = (found.private(value, "slice") for value in op.operands)
    if tail is None or head is None or (x := tail.operands[0]) is not head.operands[0]:
        return None
    if x.type is not op.result.type or found.tiling_of(x) is not tiling:
        return None
    if tail.attrs.start_indices[dim] != head.attrs.limit_indices[dim] or not _dense(dim, tail, head):
        return None
    writer = _Writer(op)
    writer.rotate(x, tail.result.shape[dim])
    return writer.ops


def _slices_around_array(found: _Matches, op: Op) -> list[Op] | None:
    """An array between two slices of itself is padded, and each margin is filled from a rotation of the whole.

    With `.` for padding, `concatenate(x[3:], x, x[:1])` of `a b c d` is

        padded                   . a b c d .
        rotated for the left     d . . a b c       gives the first element
        rotated for the right    b c d . . a       gives the last
    """
    dim, type = op.attrs.dimension, op.result.type
    if len(op.operands) != 3 or found.tiling_of(op.result).counts[dim] == 1:
        return None
    x = found.before_copies(op.operands[1])
    left, right = _margin(found, op.operands[0], x, dim), _margin(found, op.operands[2], x, dim)
    if left is None or right is None:
        return None
    low, high, extent = op.operands[0].shape[dim], op.operands[2].shape[dim], type.shape[dim]
    writer, none = _Writer(op), (0,) * type.rank
    padded = writer.pad(x, writer.constant(0, type.dtype), replaced(none, dim, low), replaced(none, dim, high))
    index = writer.write("iota", (), type.with_dtype(index_dtype(extent)), Attrs(iota_dimension=dim))
    merged = padded
    for (cut, *changes), place, direction, edge in ((left, 0, "LT", low), (right, extent - high, "GE", extent - high)):
        source = writer.rotate(padded, (place - low - cut.attrs.start_indices[dim]) % extent)
        for change in changes:
            writer.write(change.name, (source,), type.with_dtype(change.result.type.dtype), change.attrs)
            source = writer.sharded(change.result.sharding)
        edges = writer.write(
            "broadcast_in_dim", (writer.constant(edge, index.type.dtype),), index.type, Attrs(broadcast_dimensions=())
        )
        in_margin = writer.write(
            "compare", (index, edges), type.with_dtype("i1"), Attrs(comparison_direction=direction)
        )
        merged = writer.write("select", (in_margin, source, merged), type)
    return writer.ops


def _margin(found: _Matches, value: Value, x: Value, dim: int) -> list[Op] | None:
    """The slice of `x` that `value` comes from, then the elementwise ops that it went through, such as a negation."""
    value, changes = found.before_copies(value), []
    if not found.used_once(value):
        return None
    while (op := found.maker(value)) and op.name in _ELEMENTWISE and found.used_once(value):
        if len(op.operands) > 1:
            return None
        changes += [op] if op.name != _COPY else []
        value = op.operands[0]
    if op is None or op.name != "slice" or op.operands[0] is not x or not _dense(dim, op):
        return None
    return [op, *reversed(changes)]


def _dense(dim: int, *slices: Op) -> bool:
    return all(op.attrs.strides[dim] == 1 for op in slices)


_PATTERNS = {"slice": (_slice_of_pad,), "concatenate": (_two_slices_swapped, _slices_around_array)}
