"""Writing the ops that one device runs. Nothing here knows about other devices.

    zeros = b.full(tensor((4, 8), "f32"), 0)
    b.dynamic_update_slice(zeros, row, [b.mul(index, 2), 0])

Wherever an index or an operand of arithmetic is expected, a Python number will do. Helpers that
would change nothing, such as a reshape to the same shape, write no op.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spmdsim.ir import NO_ATTRS, NOWHERE, Attrs, Block, Literal, Op, Type, Value, tensor
from spmdsim.sharding.devices import memoised
from spmdsim.sharding.tiling import Shape

Index = Value | int
"""An integer scalar, known now or only when the program runs."""


def index_dtype(*numbers: int) -> str:
    """What counts this far, with room to add a halo or a second offset."""
    return "i32" if all(abs(number) < 1 << 30 for number in numbers) else "i64"


attrs = memoised(Attrs)
"""`Attrs(...)`, but quicker for values seen before. It does not tell True from 1."""


class Draft:
    """A block being written: its ops so far, and the annotated op that they are for."""

    __slots__ = ("captured", "known", "ops", "origin")

    def __init__(self, origin: Op | None = None) -> None:
        self.ops: list[Op] = []
        self.origin = origin
        self.known: dict[object, Value] = {}  # Scalars already written, by what they mean.
        self.captured: set[Value] = set()  # Values of enclosing blocks. XLA cannot see how they were made.

    @contextmanager
    def region(self, *types: Type) -> Iterator[Block]:
        """A block with arguments of these types, which takes all that is written inside the `with`."""
        block, outer = Block([Value(type) for type in types], [], ()), (self.ops, self.known)
        self.ops, self.known = block.ops, {}
        yield block
        self.ops, self.known = outer


class Builder:
    """Appends ops to a draft, and infers their types."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    def emit_op(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        attributes: Attrs = NO_ATTRS,
        regions: Sequence[Block] = (),
    ) -> Op:
        """Writes an op with any number of results."""
        origin = self.draft.origin
        op = Op(name, operands, types, attributes, regions, origin.loc if origin else NOWHERE, origin)
        self.draft.ops.append(op)
        return op

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        type: Type,
        attributes: Attrs = NO_ATTRS,
        regions: Sequence[Block] = (),
    ) -> Value:
        """Writes an op with one result."""
        return self.emit_op(name, operands, (type,), attributes, regions).results[0]

    # Constants

    def scalar(self, number: Any, dtype: str = "i32") -> Value:
        """A constant of rank 0, written once in each block. A value is returned as it is."""
        if isinstance(number, Value):
            return number
        key = (repr(number), dtype)
        if key not in self.draft.known:
            type = tensor((), dtype)
            literal = attrs(value=Literal.full(type, number))
            self.draft.known[key] = self.emit("constant", (), type, literal)
        return self.draft.known[key]

    def constant(self, literal: Literal) -> Value:
        return self.emit("constant", (), literal.type, Attrs(value=literal))

    def full(self, type: Type, fill: Any) -> Value:
        """An array of one number or scalar value."""
        return self.broadcast(self.scalar(fill, type.dtype), type.shape)

    def iota(self, shape: Shape, dim: int, dtype: str | None = None) -> Value:
        return self.emit("iota", (), tensor(shape, dtype or index_dtype(shape[dim])), attrs(iota_dimension=dim))

    def lookup(self, table: ArrayLike | Literal, index: Index) -> Value:
        """`table[index]`, as a scalar. A list of numbers is taken as i32."""
        literal = table if isinstance(table, Literal) else Literal.of(np.asarray(table, np.int32))
        return self.reshape(self.dynamic_slice(self.constant(literal), [index], (1,)), ())

    # Arithmetic

    def binary(self, name: str, a: Any, b: Any) -> Value:
        """An elementwise op. A number or a scalar is broadcast to the other operand's shape."""
        a, b = self._alike(a, b)
        return self.emit(name, (a, b), a.type)

    def add(self, a: Any, b: Any) -> Value:
        return a if _is(b, 0) and isinstance(a, Value) else self.binary("add", a, b)

    def sub(self, a: Any, b: Any) -> Value:
        return a if _is(b, 0) and isinstance(a, Value) else self.binary("subtract", a, b)

    def mul(self, a: Any, b: Any) -> Value:
        return a if _is(b, 1) and isinstance(a, Value) else self.binary("multiply", a, b)

    def div(self, a: Any, b: Any) -> Value:
        return a if _is(b, 1) and isinstance(a, Value) else self.binary("divide", a, b)

    def compare(self, a: Any, direction: str, b: Any) -> Value:
        """For example `compare(index, "LT", 4)`."""
        a, b = self._alike(a, b)
        return self.emit("compare", (a, b), a.type.with_dtype("i1"), attrs(comparison_direction=direction))

    def select(self, condition: Value, yes: Any, no: Any) -> Value:
        yes, no = self._alike(yes, no)
        shape = yes.shape or condition.shape
        condition, yes, no = (self._stretched(x, shape) for x in (condition, yes, no))
        return self.emit("select", (condition, yes, no), yes.type)

    def convert(self, x: Value, dtype: str) -> Value:
        return x if x.type.dtype == dtype else self.emit("convert", (x,), x.type.with_dtype(dtype))

    def _alike(self, a: Any, b: Any) -> tuple[Value, Value]:
        a, b = self._of_one_type(a, b)
        shape = a.shape or b.shape
        return self._stretched(a, shape), self._stretched(b, shape)

    def _of_one_type(self, *operands: Any) -> list[Value]:
        """Numbers take the type of the values. An i32 index is widened beside an i64, or a number beyond its range."""
        dtypes = [x.type.dtype for x in operands if isinstance(x, Value)] or ["i32"]
        if "i32" in dtypes and (
            "i64" in dtypes or any(type(x) is int and not -(1 << 31) <= x < 1 << 31 for x in operands)
        ):
            return [self.convert(self.scalar(x, "i64"), "i64") for x in operands]
        return [self.scalar(x, dtypes[0]) for x in operands]

    def _stretched(self, x: Value, shape: Shape) -> Value:
        return x if x.shape else self.broadcast(x, shape)

    def reduce(self, x: Value, start: Value, dims: Sequence[int], by: Block) -> Value:
        shape = tuple(size for dim, size in enumerate(x.shape) if dim not in dims)
        return self.emit("reduce", (x, start), x.type.with_shape(shape), attrs(dimensions=tuple(dims)), (by,))

    def largest(self, arrays: Sequence[Value], k: int) -> list[Value]:
        """The first `k` of each row of each array, once the rows are sorted by the first array, downwards."""
        *batch, _ = arrays[0].shape
        comparator = _descending(*(x.type.dtype for x in arrays))
        how = attrs(dimension=len(batch), is_stable=True)
        ordered = self.emit_op("sort", arrays, [x.type for x in arrays], how, (comparator,)).results
        rank, shape = len(batch) + 1, (*batch, k)
        bounds = attrs(start_indices=(0,) * rank, limit_indices=shape, strides=(1,) * rank)
        return [self.emit("slice", (x,), x.type.with_shape(shape), bounds) for x in ordered]

    # Shapes

    def broadcast(self, x: Value, shape: Shape, dims: Iterable[int] = ()) -> Value:
        """Dimension `i` of `x` becomes dimension `dims[i]`."""
        if not shape:
            return x
        where = attrs(broadcast_dimensions=tuple(dims))
        return self.emit("broadcast_in_dim", (x,), x.type.with_shape(shape), where)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if shape == x.shape else self.emit("reshape", (x,), x.type.with_shape(shape))

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        if order == tuple(range(len(order))):
            return x
        type = x.type.with_shape(tuple(x.shape[dim] for dim in order))
        return self.emit("transpose", (x,), type, attrs(permutation=order))

    def slice(self, x: Value, starts: Shape, limits: Shape, strides: Shape | None = None) -> Value:
        strides = strides or (1,) * len(starts)
        shape = tuple(map(len, map(range, starts, limits, strides)))
        if shape == x.shape:
            return x
        bounds = attrs(start_indices=starts, limit_indices=limits, strides=strides)
        return self.emit("slice", (x,), x.type.with_shape(shape), bounds)

    def pad(self, x: Value, fill: Any, low: Shape, high: Shape, interior: Shape | None = None) -> Value:
        interior = interior or (0,) * len(low)
        if not any((*low, *high, *interior)):
            return x
        sizes = zip(x.shape, low, high, interior)
        shape = tuple(lo + n + max(n - 1, 0) * gap + hi for n, lo, hi, gap in sizes)
        widths = attrs(edge_padding_low=low, edge_padding_high=high, interior_padding=interior)
        operands = (x, self.scalar(fill, x.type.dtype))
        return self.emit("pad", operands, x.type.with_shape(shape), widths)

    def resize(self, x: Value, shape: Shape, fill: Any = 0) -> Value:
        """Trims or pads the end of each dimension."""
        if shape == x.shape:
            return x
        origin = (0,) * len(shape)
        x = self.slice(x, origin, tuple(map(min, shape, x.shape)))
        return self.pad(x, fill, origin, tuple(n - m for n, m in zip(shape, x.shape)))

    def concatenate(self, pieces: Sequence[Value], dim: int) -> Value:
        if len(pieces) == 1:
            return pieces[0]
        shape = replaced(pieces[0].shape, dim, sum(piece.shape[dim] for piece in pieces))
        type = pieces[0].type.with_shape(shape)
        return self.emit("concatenate", tuple(pieces), type, attrs(dimension=dim))

    def dynamic_slice(self, x: Value, starts: Iterable[Index], shape: Shape) -> Value:
        if shape == x.shape:
            return x
        operands = (x, *self._of_one_type(*starts))
        return self.emit("dynamic_slice", operands, x.type.with_shape(shape), attrs(slice_sizes=shape))

    def dynamic_update_slice(self, x: Value, update: Value, starts: Iterable[Index]) -> Value:
        return self.emit("dynamic_update_slice", (x, update, *self._of_one_type(*starts)), x.type)


def replaced(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape` with one dimension replaced by any number of others."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


@memoised
def combiner(name: str, dtype: str) -> Block:
    """The region that applies a binary op to two scalars. Booleans are added with `or`."""
    args = (Value(tensor((), dtype)), Value(tensor((), dtype)))
    op = Op("or" if (name, dtype) == ("add", "i1") else name, args, (args[0].type,))
    return Block(args, [op], op.results)


@memoised
def _descending(*dtypes: str) -> Block:
    """A sort's comparator. Among floats, it gives NaNs and signed zeros a place too."""
    args = [Value(tensor((), dtype)) for dtype in dtypes for _ in "ab"]
    order = {"compare_type": "TOTALORDER"} if dtypes[0].startswith(("f", "bf")) else {}
    op = Op("compare", args[:2], (tensor((), "i1"),), Attrs(comparison_direction="GT", **order))
    return Block(args, [op], op.results)


def _is(operand: object, number: int) -> bool:
    return isinstance(operand, int) and operand == number
