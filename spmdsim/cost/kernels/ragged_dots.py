"""A GPU computes a ragged dot as a plain one, of a copy of the rows for each group in which the other rows are zero.

    ragged_dot(rows: [m,k], weights: [g,k,n], sizes)      becomes      dot(masked: [g,m,k], weights)    over g and k

So with 64 experts the rows take 64 times their memory. If the ragged dimension is summed over, as in the weights'
gradient, both operands are copied. JAX writes the same when it lowers for a CPU, but sums over k and then g.
XLA: `ragged_dot_rewriter.cc` and `dot_dimension_sorter.cc`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from spmdsim.cost.flops import ragged_groups
from spmdsim.ir import Attrs, Value
from spmdsim.ir.attrs import DotDims
from spmdsim.ir.builder import combiner
from spmdsim.ir.graph import Graph


def expand_ragged_dots(graph: Graph) -> None:
    for op in graph.named("dot_general"):
        lhs_batch, rhs_batch, lhs_inner, rhs_inner = op.attrs.dot_dimension_numbers
        if len(lhs_inner) > 1 and ragged_groups(op.operands[0]) > 1:
            rhs_inner, lhs_inner = zip(*sorted(zip(rhs_inner, lhs_inner)))
            op.attrs = op.attrs.replace(dot_dimension_numbers=DotDims(lhs_batch, rhs_batch, lhs_inner, rhs_inner))
    by_group = functools.cache(functools.partial(_by_group, graph))
    for op in graph.named("chlo.ragged_dot"):
        graph.at(op)
        lhs, rhs, sizes = op.operands
        lhs_batch, rhs_batch, lhs_inner, rhs_inner, (ragged,), rhs_groups = op.attrs.ragged_dot_dimension_numbers
        free = [dim for dim in range(lhs.type.rank) if dim not in lhs_batch + lhs_inner]
        peers = lhs_inner if ragged in lhs_inner else free
        leading = (*lhs_batch, *peers[: peers.index(ragged)])
        if ragged in lhs_inner:
            twin = dict(zip(lhs_batch + lhs_inner, rhs_batch + rhs_inner))
            rhs = by_group(rhs, sizes, tuple(twin[dim] for dim in leading), twin[ragged])
            dims = DotDims((0, *_next(lhs_batch)), (0, *_next(rhs_batch)), _next(lhs_inner), _next(rhs_inner))
        else:
            dims = DotDims(_next(lhs_batch), rhs_batch, (0, *_next(lhs_inner)), (*rhs_groups, *rhs_inner))
        op.attrs = op.attrs.replace(dot_dimension_numbers=dims, ragged_dot_dimension_numbers=None)
        graph.rename(op, "dot_general")
        graph.set_operands(op, (by_group(lhs, sizes, leading, ragged), rhs))


def _next(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim + 1 for dim in dims)


def _by_group(g: Graph, x: Value, sizes: Value, leading: Sequence[int], ragged: int) -> Value:
    """With a new first dimension. `sizes` may have a row for each place in the `leading` dimensions."""
    *rows, groups = sizes.shape
    shape, where = (groups, *x.shape), (*_next(leading if rows else ()), 0)
    ones, padding = (1,) * sizes.type.rank, (*((0, 0) for _ in rows), (groups - 1, 0))
    steps = dict.fromkeys(("window_strides", "base_dilations", "window_dilations"), ones)
    window = Attrs(window_dimensions=(*ones[1:], groups), padding=padding, **steps)
    start, add = g.scalar(0, sizes.type.dtype), combiner("add", sizes.type.dtype)
    ends = g.emit("reduce_window", (sizes, start), sizes.type, window, (add,))
    row = g.iota(shape, ragged + 1, sizes.type.dtype)
    has_begun = g.compare(g.broadcast(g.sub(ends, sizes), shape, where), "LE", row)
    is_inside = g.binary("and", has_begun, g.compare(row, "LT", g.broadcast(ends, shape, where)))
    return g.select(is_inside, g.broadcast(x, shape, range(1, len(shape))), 0)
