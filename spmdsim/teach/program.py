"""Write a statement of the notation as the StableHLO that JAX would lower it to.

`A[I@x,J@y] * B[J@y,K] -> C[I@x,K]` becomes a function of two sharded arguments with one `dot_general` and a sharded
result, as `jax.jit(partial(jnp.einsum, "ij,jk->ik"), out_shardings=...)` would. More operands are multiplied from left
to right, and propagation decides how the products in between are sharded.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from spmdsim.errors import LimitError
from spmdsim.ir.syntax import quote
from spmdsim.ir.types import mlir_dtype
from spmdsim.teach.notation.products import widest
from spmdsim.teach.notation.terms import DTYPES, Statement, Term

_MOST_ELEMENTS = 2**56
_ZEROS = {"bool": "false", "c64": "(0.0,0.0)", "c128": "(0.0,0.0)"}


class _Value(NamedTuple):
    ssa: str
    dims: tuple[str, ...]
    dtype: str


def stablehlo(statement: Statement) -> str:
    """The text of a module whose `main` takes the statement's operands and returns its result."""
    body = _Body(statement)
    operands, result = statement.operands, statement.result
    values = [_Value(f"%arg{i}", term.names, term.dtype) for i, term in enumerate(operands)]
    arguments = ", ".join(
        f"{value.ssa}: {body.type(value)} {{sdy.sharding = #sdy.sharding{_sharding(term)}}} loc({quote(term.name)})"
        for value, term in zip(values, operands, strict=True)
    )
    product = values[0]
    for i, factor in enumerate(values[1:], start=1):
        needed = statement.needed_after(i)
        left, right = body.sum(product, needed | set(factor.dims)), body.sum(factor, needed | set(product.dims))
        common = widest({left.dtype, right.dtype})
        dtype = result.dtype if i == len(values) - 1 else common
        product = body.dot(body.convert(left, common), body.convert(right, common), needed, dtype)
    product = body.transpose(body.sum(product, set(result.names)))
    axes = ", ".join(f"{quote(axis)}={size}" for axis, size in statement.mesh.items())
    returned = body.type(product)
    return "\n".join(
        [
            f"module @notation attributes {{mhlo.num_partitions = {math.prod(statement.mesh.values())} : i32}} {{",
            f"  sdy.mesh @mesh = <[{axes}]>",
            f"  func.func public @main({arguments})",
            f"      -> ({returned} {{jax.result_info = {quote(result.name)}, "
            f"sdy.sharding = #sdy.sharding{_sharding(result)}}}) {{",
            *(f"    {line}" for line in body.lines),
            f"    return {product.ssa} : {returned}",
            "  }",
            "}",
        ]
    )


def _sharding(term: Term) -> str:
    def axes(names: Iterable[str]) -> str:
        return "{" + ", ".join(map(quote, names)) + "}"

    unreduced = f", unreduced={axes(term.unreduced)}" if term.unreduced else ""
    return f"<@mesh, [{', '.join(axes(dim.axes) for dim in term.dims)}]{unreduced}>"


class _Body:
    """The ops of the function, appended one at a time."""

    def __init__(self, statement: Statement) -> None:
        self.result = statement.result
        self.sizes = {dim.name: dim.size for term in statement.operands for dim in term.dims}
        self.lines: list[str] = []

    def type(self, value: _Value) -> str:
        shape = [self.sizes[name] for name in value.dims]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise LimitError(f"An array of shape {shape} is too large to describe. Give smaller sizes, such as I=8.")
        return f"tensor<{''.join(f'{size}x' for size in shape)}{mlir_dtype(DTYPES[value.dtype])}>"

    def sum(self, value: _Value, keep: set[str]) -> _Value:
        """Sum over the dimensions that nothing else needs."""
        gone = [i for i, name in enumerate(value.dims) if name not in keep]
        if not gone:
            return value
        zero = _Value(f"%{len(self.lines)}", (), value.dtype)
        literal = _ZEROS.get(value.dtype, "0.0" if "f" in value.dtype else "0")
        self.lines.append(f"{zero.ssa} = stablehlo.constant dense<{literal}> : {self.type(zero)}")
        text = f"reduce({value.ssa} init: {zero.ssa}) applies stablehlo.add across dimensions = {gone}"
        return self._op(text, [value, zero], tuple(name for name in value.dims if name in keep), value.dtype)

    def convert(self, value: _Value, dtype: str) -> _Value:
        return value if value.dtype == dtype else self._op(f"convert {value.ssa}", [value], value.dims, dtype)

    def dot(self, left: _Value, right: _Value, keep: set[str], dtype: str) -> _Value:
        """Like `jnp.einsum`, swap the operands unless the product comes out in the result's order as it is."""
        batch = [name for name in self.result.names if name in left.dims and name in right.dims]
        batch += [name for name in left.dims if name in right.dims and name in keep and name not in batch]
        summed = [name for name in left.dims if name not in keep]

        def dims(a: _Value, b: _Value) -> tuple[str, ...]:
            return (*batch, *(name for name in (*a.dims, *b.dims) if name not in batch and name not in summed))

        if set(dims(left, right)) == set(self.result.names) and dims(left, right) != self.result.names:
            left, right = right, left

        def pairs(names: list[str]) -> str:
            return " x ".join(str([side.dims.index(name) for name in names]) for side in (left, right))

        text = (
            f"dot_general {left.ssa}, {right.ssa}, batching_dims = {pairs(batch)}, contracting_dims = {pairs(summed)}"
        )
        return self._op(text, [left, right], dims(left, right), dtype)

    def transpose(self, value: _Value) -> _Value:
        """Put the dimensions in the result's order."""
        if value.dims == self.result.names:
            return value
        order = [value.dims.index(name) for name in self.result.names]
        return self._op(f"transpose {value.ssa}, dims = {order}", [value], self.result.names, value.dtype)

    def _op(self, text: str, operands: list[_Value], dims: tuple[str, ...], dtype: str) -> _Value:
        value, attributes = _Value(f"%{len(self.lines)}", dims, dtype), ""
        if self.result.unreduced and set(dims) == set(self.result.names):
            # Partial sums are kept only by an op that is told to keep them.
            order = tuple(self.result.dims[self.result.names.index(name)] for name in dims)
            sharding = _sharding(Term("", order, self.result.unreduced))
            attributes = f" {{sdy.sharding = #sdy.sharding_per_value<[{sharding}]>}}"
        types = ", ".join(map(self.type, operands))
        self.lines.append(f"{value.ssa} = stablehlo.{text}{attributes} : ({types}) -> {self.type(value)}")
        return value
