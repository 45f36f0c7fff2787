"""The order of each array's dimensions in a GPU's memory. XLA: `layout_assignment.cc`, and its namesake for GPU.

Some ops insist on an order: a batched matmul wants its batch outermost, cuDNN its features innermost, and an all-gather
the dimension that it gathers outermost. Each wish spreads through the ops that keep an order, and through transposes,
which then cost nothing. Where it meets another wish, or an argument, there is a `copy`:

    cache: bf16[batch, time, head, d]      an argument, so it lies in this order
    new = dynamic_update_slice(cache, k)   takes the order that the matmul wants, after a copy of the whole cache
    dot(q, new), batched by batch, head    wants [batch, head, d, time]
    return new                             a result, so it is copied back

A loop's body chooses first, and the program around it has to comply. Later releases let an argument's order into the
loop: see `versions.py`.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from spmdsim.compiler.versions import Behaviours
from spmdsim.cost.flops import ragged_groups
from spmdsim.cost.kernels.accesses import RANDOM_BITS
from spmdsim.cost.kernels.matmul_shapes import Side, is_dot, is_filter_gradient, is_image_gradient, product_of
from spmdsim.cost.kernels.opaque import is_annotation
from spmdsim.cost.kernels.ragged_dots import expand_ragged_dots
from spmdsim.ir import Attrs, Block, Op, Type, Value
from spmdsim.ir.graph import Graph
from spmdsim.ir.ops import LAUNCH, POINTWISE, WITH_BODY
from spmdsim.ir.reshapes import inverse, is_sorted, reshape_groups

Layout = tuple[int, ...]
"""The dimensions that are longer than 1, outermost first."""

_KEEP_THE_ORDER = POINTWISE | {
    *("slice", "dynamic_slice", "dynamic_update_slice", "pad", "concatenate", "reverse", "chlo.scan"),
    *("reduce_window", "select_and_scatter", "all_reduce", "collective_permute", "collective_broadcast"),
    *("all_gather", "reduce_scatter", "all_to_all"),
}
_OUTERMOST = {"all_gather": "all_gather_dim", "reduce_scatter": "scatter_dimension", "all_to_all": "split_dimension"}
_MADE_IN_ANY_ORDER = ("broadcast_in_dim", "iota", "constant", RANDOM_BITS)
_TAKE_ANY_ORDER = WITH_BODY | {*_MADE_IN_ANY_ORDER, "reduce", "gather", "return", "capture"}


@functools.lru_cache(maxsize=4096)
def row_major(type: Type) -> Layout:
    return ordered(type, range(type.rank))


def ordered(type: Type, dims: Iterable[int]) -> Layout:
    return tuple(dim for dim in dims if type.shape[dim] > 1)


def assign_layouts(body: Block, behaviours: Behaviours) -> dict[Value, Layout]:
    """Writes the copies into a function's body. A value that is not listed is row-major."""
    graph = Graph(body)
    _pad_convolutions(graph)
    expand_ragged_dots(graph)
    _expand_random_bits(graph)
    assignment = _Assignment(graph, behaviours)
    launches: dict[int, list[Op]] = defaultdict(list)
    for op in graph.named(*_OUTERMOST, "all_reduce", "collective_permute"):
        if LAUNCH in op.attrs:
            launches[op.attrs.get(LAUNCH)].append(op)
    graph.close({op: together for together in launches.values() for op in together})
    return assignment.layouts


def _pad_convolutions(graph: Graph) -> None:
    """cuDNN pads both ends of a dimension alike, so XLA pads the rest. XLA: `conv_padding_legalization.cc`."""
    for op in graph.named("convolution"):
        image, dims = op.operands[0], op.attrs.dimension_numbers.input_spatial_dimensions
        extra = {dim: abs(high - low) for dim, (low, high) in zip(dims, op.attrs.padding) if min(low, high) >= 0}
        if any(extra.values()) and set(op.attrs.lhs_dilation) <= {1}:
            high = tuple(extra.get(dim, 0) for dim in range(image.type.rank))
            graph.set_operands(op, (graph.at(op).pad(image, 0, (0,) * len(high), high), op.operands[1]))


def _expand_random_bits(graph: Graph) -> None:
    """Each number is worked out from its position, so it fuses like an iota. XLA: `rng_bit_generator_expander.cc`."""
    for op in graph.named("rng_bit_generator"):
        (state,), emit = op.operands, graph.at(op).emit
        graph.replace_op(op, [emit("add", (state, state), state.type), emit(RANDOM_BITS, (state,), op.results[1].type)])


class _Assignment:
    def __init__(self, graph: Graph, behaviours: Behaviours) -> None:
        self.graph = graph
        self.layouts: dict[Value, Layout] = {}
        self.ties: dict[Value, list[tuple[Value, Op, bool]]] = defaultdict(list)
        """The values that should have the same order as this one, the op between them, and whether they follow it."""
        self.uses: list[tuple[Op, int, Value]] = []
        """An op, one of its operands' positions, and the value that this operand is tied to."""
        self.wishes: list[tuple[Op, int, Layout]] = []
        self.copies: dict[tuple[Value, Layout], Value] = {}
        self.behaviours = behaviours
        self.layouts.update((argument, row_major(argument.type)) for argument in graph.body.args)
        self._assign(graph.body)
        self._write_copies()

    def _assign(self, block: Block) -> None:
        ops = self.graph.ops(block)
        first, pinned = len(self.wishes), []
        for op in ops:
            if op.name in WITH_BODY:
                continue
            if not self._tie(op) and op.name not in _TAKE_ANY_ORDER:
                operands, results = _wanted(op)
                self.wishes += [(op, i, layout) for i, layout in enumerate(operands) if layout is not None]
                pinned += [(value, layout) for value, layout in zip(op.results, results) if layout is not None]
            elif op.name in _OUTERMOST:
                dim = op.attrs.get(_OUTERMOST[op.name])
                order = [dim, *(other for other in range(op.result.type.rank) if other != dim)]
                pinned.append((op.result, ordered(op.result.type, order)))
        self.layouts.update(pinned)
        own = self.wishes[first:]
        self._enter(block, pinned)
        for op in ops:
            if op.name in WITH_BODY:
                self._assign_inside(op)
        seeds = [*((op.operands[i], layout) for op, i, layout in own), *pinned]
        seeds.sort(key=lambda seed: seed[0].op.position if seed[0].op else -1)
        for value, layout in seeds:
            self._spread(value, layout)
        self._settle(block, ops)

    def _enter(self, block: Block, pinned: Sequence[tuple[Value, Layout]]) -> None:
        """Lets the order of the function's arguments into a loop, in the releases that do so."""
        if block is self.graph.body or not self.behaviours.loops_take_any_layout:
            return
        if not self.behaviours.gathers_leave_stacks_in_place:
            for value, layout in pinned:
                if value.op and value.op.name == "all_gather":
                    self._spread(value, layout)
        for capture in self.graph.captures(block):
            if (given := self._of_an_argument(capture.operands[0])) is not None:
                self.layouts.setdefault(capture.result, given)

    def _of_an_argument(self, value: Value) -> Layout | None:
        op = value.op
        if op is None or op.name == "capture":
            return self.layouts.get(value)
        layout = self._of_an_argument(op.operands[0]) if op.name in ("transpose", "reshape") else None
        return None if layout is None else _across(op, op.operands[0].type, value.type, layout, True)

    def _assign_inside(self, op: Op) -> None:
        graph = self.graph
        body = op.regions[-1]
        if op.name == "while":
            for i, carry in enumerate(body.args):
                self._join(graph.end[body], i, carry)
        for region in op.regions:
            self._assign(region)
            for capture in graph.captures(region):
                if (layout := self.layouts.get(capture.result)) is not None:
                    self.wishes.append((capture, 0, layout))
                    self._spread(capture.operands[0], layout)
        for i, (result, inner) in enumerate(zip(op.results, body.args if op.name == "while" else graph.returns(body))):
            self._spread(result, layout := self._layout(inner))
            if op.name == "while":
                self.wishes.append((op, i, layout))
                self._spread(op.operands[i], layout)

    def _settle(self, block: Block, ops: Sequence[Op]) -> None:
        """What nobody has asked about is row-major. Results are decided first, and then arguments."""
        graph = self.graph
        if block is graph.body:
            for i, value in enumerate(graph.returns(block)):
                self.wishes.append((graph.end[block], i, row_major(value.type)))
                self._spread(value, row_major(value.type))
        for value in (*block.args, *(capture.result for capture in graph.captures(block))):
            self._spread(value, row_major(value.type))
        for op in ops:
            for value in op.results:
                if value not in self.layouts and op.name not in _MADE_IN_ANY_ORDER:
                    self._spread(value, row_major(value.type))

    def _tie(self, op: Op) -> bool:
        """Ties the op's results to its operands, if it is one that keeps their order."""
        name = op.name
        if name == "optimization_barrier":
            for i, result in enumerate(op.results):
                self._join(op, i, result)
        elif name in _KEEP_THE_ORDER or (name == "custom_call" and is_annotation(op)):
            result = op.results[0]
            for i, operand in enumerate(op.operands) if result.type.rank > 1 else ():
                if operand.type.rank == result.type.rank:
                    self._join(op, i, result)
        elif name in ("transpose", "reshape") or (name == "broadcast_in_dim" and _only_adds_ones(op)):
            self._join(op, 0, op.results[0])
        else:
            return False
        return True

    def _join(self, op: Op, position: int, other: Value) -> None:
        operand = op.operands[position]
        if operand.op is None or operand.op.name not in _MADE_IN_ANY_ORDER or _only_adds_ones(operand.op):
            self.ties[operand].append((other, op, True))
            self.ties[other].append((operand, op, False))
            self.uses.append((op, position, other))

    def _spread(self, start: Value, layout: Layout) -> None:
        """Gives a value this order unless it has one, and passes its order on to all that have none yet."""
        layouts, ties, pending = self.layouts, self.ties, [start]
        layouts.setdefault(start, layout)
        while pending:
            value = pending.pop()
            for other, op, follows in ties.pop(value, ()):
                if other not in layouts:
                    found = _across(op, value.type, other.type, layouts[value], follows)
                    if found is not None:
                        layouts[other] = found
                        pending.append(other)

    def _layout(self, value: Value) -> Layout:
        return self.layouts.get(value) or row_major(value.type)

    def _write_copies(self) -> None:
        for op, position, other in self.uses:
            operand, layout = op.operands[position], self._layout(other)
            needed = _across(op, other.type, operand.type, layout, False)
            if needed is None:  # A reshape that cannot give this order gives rows, which are then copied.
                self._give(op, position, row_major(operand.type))
                self._copy_result(other, row_major(other.type))
            elif _across(op, operand.type, other.type, self._layout(operand), True) != layout:
                self._give(op, position, needed)
        for op, position, layout in self.wishes:
            if not is_dot(op):
                self._give(op, position, layout)
        for op in self.graph.named("dot_general", "dot"):
            self._copy_for_dot(op)
        for (value, _), copy in self.copies.items():
            if any(user.name == "capture" for user in copy.uses):
                self._serve_peeled_iterations(value, copy)

    def _serve_peeled_iterations(self, stack: Value, copy: Value) -> None:
        """An iteration that has left a loop takes its row from the loop's own copy, so the original need not stay."""
        rows = [user for user in stack.uses if user.name in ("slice", "dynamic_slice")]
        self.graph.reroute(stack, copy, rows)

    def _copy_for_dot(self, dot: Op) -> None:
        product = product_of(dot)
        if product.is_reduction:
            return
        for position, side in enumerate(product.sides[:2]):
            operand = dot.operands[position]
            if not is_matrix(operand.type, self._layout(operand), side):
                self._give(dot, position, _as_matrix(operand.type, side, position))
        if not is_matrix(dot.result.type, self._layout(dot.result), product.sides[2]):
            self._copy_result(dot.result, row_major(dot.result.type))

    def _give(self, op: Op, position: int, layout: Layout) -> None:
        operand = op.operands[position]
        if self.layouts.get(operand, layout) == layout or not operand.type.size:
            return
        if (operand, layout) not in self.copies:
            self.copies[operand, layout] = self._copy(operand, layout, op)
        self.graph.set_operands(
            op, [*op.operands[:position], self.copies[operand, layout], *op.operands[position + 1 :]]
        )

    def _copy_result(self, value: Value, made_as: Layout) -> None:
        assert value.op is not None
        users = self.graph.users(value)
        if users:
            self.graph.reroute(value, self._copy(value, self._layout(value), value.op), users)
        self.layouts[value] = made_as

    def _copy(self, value: Value, layout: Layout, reason: Op) -> Value:
        """It has the line of the op that needs it, or for a result, of the op that made it."""
        block = self.graph.block_of(
            self.graph.owner[reason.block] if reason.name == "capture" and reason.block else reason
        )
        like = value.op if reason.name == "return" and value.op else reason
        copy = self.graph.at(like, block).emit("copy", (value,), value.type)
        self.layouts[copy] = layout
        return copy


def _only_adds_ones(op: Op) -> bool:
    return op.name == "broadcast_in_dim" and op.operands[0].type.size == op.results[0].type.size


def _across(op: Op, given: Type, other: Type, layout: Layout, follows: bool) -> Layout | None:
    """The order of the value at the op's other end in which no element moves. None if there is no such order."""
    if op.name == "transpose":
        order = inverse(op.attrs.permutation) if follows else op.attrs.permutation
        return tuple([order[dim] for dim in layout])
    if given.shape == other.shape:
        return layout
    if op.name in ("reshape", "broadcast_in_dim"):
        return _reshaped(given, other, layout)
    return _resized(other, layout)


@functools.lru_cache(maxsize=4096)
def _resized(type: Type, layout: Layout) -> Layout:
    """A dimension that was of size 1, such as that of a scan's stack, goes outermost."""
    if is_sorted(layout):
        return row_major(type)
    return ordered(type, (*(dim for dim in range(type.rank) if dim not in layout), *layout))


@functools.lru_cache(maxsize=4096)
def _reshaped(before: Type, after: Type, layout: Layout) -> Layout | None:
    if is_sorted(layout) or not before.size:
        return row_major(after)
    groups = [(ordered(before, old), ordered(after, new)) for old, new in reshape_groups(before.shape, after.shape)]
    groups = sorted((group for group in groups if group[0]), key=lambda group: layout.index(group[0][0]))
    is_kept = layout == tuple(dim for old, _ in groups for dim in old)
    return tuple(dim for _, new in groups for dim in new) if is_kept else None


@functools.lru_cache(maxsize=4096)
def is_matrix(type: Type, layout: Layout, side: Side) -> bool:
    """Whether each group of dimensions lies together and in order, and the batch is not innermost."""
    batch, outer, inner = (ordered(type, dims) for dims in side)
    orders = (batch, outer, inner), (batch, inner, outer), (outer, batch, inner), (inner, batch, outer)
    return any(layout == first + second + third for first, second, third in orders)


def _as_matrix(type: Type, side: Side, position: int) -> Layout:
    """m × k on the left and k × n on the right. XLA: `dot_decomposer.cc`."""
    return ordered(type, side.batch + (side.inner + side.outer if position else side.outer + side.inner))


_Wishes = tuple[Sequence[Layout | None], Sequence[Layout | None]]


def _wanted(op: Op) -> _Wishes:
    """The orders that an op wants for its operands and gives to its results. None is for any."""
    if is_dot(op):
        return _wanted_by_dot(op)
    if op.name == "convolution":
        image, filter, result = (ordered(v.type, dims) for v, dims in zip((*op.operands, op.result), _for_cudnn(op)))
        return (image, filter), (result,)
    if op.name == "triangular_solve":
        by_columns = [ordered(v.type, (*range(v.type.rank - 2), v.type.rank - 1, v.type.rank - 2)) for v in op.operands]
        return by_columns, by_columns[1:]
    return [*_declared(op.operands, op.attrs, "operand_layouts")], [*_declared(op.results, op.attrs, "result_layouts")]


def _wanted_by_dot(dot: Op) -> _Wishes:
    """A plain matmul takes either order of its matrices. A batched one gives the order that a transpose of it wants."""
    product, result = product_of(dot), dot.result
    if product.batch == 1 or product.is_reduction:
        return (), ()
    operands = [_as_matrix(dot.operands[i].type, product.sides[i], i) for i in (0, 1)]
    if all(_is_canonical(side) for side in product.sides[:2]) or ragged_groups(dot.operands[1]) > 1:
        operands = [row_major(value.type) for value in dot.operands]
    if len(result.uses) == 1 and result.uses[0].name == "transpose":
        turned = ordered(result.type, result.uses[0].attrs.permutation)
        if is_matrix(result.type, turned, product.sides[2]):
            return operands, (turned,)
    return operands, (row_major(result.type),)


def _is_canonical(side: Side) -> bool:
    """Whether it is already a batch of matrices, which XLA then leaves as they are."""
    return side.batch == tuple(range(len(side.batch))) and len(side.outer) <= 1 and len(side.inner) == 1


def _for_cudnn(convolution: Op) -> Iterator[Sequence[int]]:
    """NHWC for images and OHWI for filters, whichever of them this convolution computes."""
    batch, feature, space, inputs, outputs, window, *result = convolution.attrs.dimension_numbers
    if is_filter_gradient(convolution):
        yield from ((feature, *space, batch), (inputs, *window, outputs), (result[1], *result[2], result[0]))
        return
    yield (batch, *space, feature)
    yield (inputs, *window, outputs) if is_image_gradient(convolution) else (outputs, *window, inputs)
    yield (result[0], *result[2], result[1])


def _declared(values: Sequence[Value], attrs: Attrs, name: str) -> Iterator[Layout]:
    """A custom call lists each array's dimensions innermost first."""
    listed = re.findall(r"dense<(.*?)>", attrs.get(name).text) if name in attrs else []
    for i, value in enumerate(values):
        dims = [int(dim) for dim in re.findall(r"\d+", listed[i])] if len(listed) == len(values) else []
        is_whole = sorted(dims) == list(range(value.type.rank))
        yield ordered(value.type, reversed(dims)) if is_whole else row_major(value.type)
