"""Which values of a per-device program ever reach memory. XLA: `priority_fusion.cc` and `gemm_fusion.cc`.

A compiler does not store every op's result. It computes cheap ops inside the kernels that use them:

1. A *view* (a broadcast, reshape, transpose, slice or widening convert) is redone inside each of its users.
2. An elementwise op is fused when all its uses end up in one kernel. If they end up in several, it is repeated in each
   as long as that takes less time than storing it would.
3. A reduction ends its kernel, unless it is along rows and goes back into them: a *diamond*, as in a softmax.
4. A TPU's matmul takes in anything. On a GPU a thin matmul, which Triton compiles, takes in what is no larger than its
   own operand. Libraries, collectives, loops and results take in nothing.

    h = dot(x, w); b = broadcast(bias); s = add(h, b); y = tanh(s)

stores only `h` and `y`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from spmdsim.cost.kernels.accesses import RANDOM_BITS, UPDATES, accesses, stored_bytes
from spmdsim.cost.kernels.layouts import Layout, ordered, row_major
from spmdsim.cost.kernels.matmul_shapes import Side, extent, is_dot, product_of
from spmdsim.cost.kernels.opaque import is_annotation, target_of
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.ops import MATMULS, POINTWISE, WITH_BODY, inputs

_VIEWS = frozenset({"broadcast_in_dim", "reverse", "iota", "partition_id", "replica_id", "slice", "dynamic_slice"})
_FUSIBLE = POINTWISE | _VIEWS | {"gather", "pad", "concatenate", "copy", RANDOM_BITS}
FUSING = _FUSIBLE | UPDATES | {"reduce", "reduce_window", "chlo.scan"}
"""The ops whose kernels can compute their own operands."""

_SHIFTS = frozenset({"slice", "dynamic_slice", "pad", "concatenate", "reverse"})
MOST_OPERANDS = 96  # Of one kernel, as in XLA.
_MANY = 8  # More kernels than these need not be told apart.
_LONGEST_ROW = (
    1 << 15
)  # That one of a GPU's cores can hold for a softmax. Other chips' are taken to hold twice as much.
_SHORT_SUM = 16  # A reduction of fewer elements is a loop like any other.
_BYTES_IN_A_LAUNCH, _INSTRUCTIONS_IN_A_BYTE = 3e6, 10  # About what XLA reckons to take as long.
_MOST_REPEATED = 160  # Ops. XLA too limits the code of one kernel, and its branches.


def is_relabelling(op: Op) -> bool:
    """Whether its result is its operand's buffer, seen in another way. Layouts are chosen so that transposes are."""
    if op.name == "broadcast_in_dim":
        return op.result.type.size == op.operands[0].type.size
    return op.name in ("reshape", "transpose") or (op.name == "custom_call" and is_annotation(op))


def is_uniform(value: Value) -> bool:
    """Whether it is one number everywhere, or not yet written. A loop fills its own carry with such a value."""
    op = value.op
    if op is None:
        return False
    if op.name == "broadcast_in_dim":
        return op.operands[0].type.size == 1 and is_uniform(op.operands[0])
    return bool(op.attrs.value.is_splat) if op.name == "constant" else target_of(op) == "AllocateBuffer"


def fills_its_own(update: Op) -> bool:
    """The first row of a scan's outputs, once its iteration has left the loop, is written together with the zeros."""
    table = update.operands[0]
    is_filled = table.op is not None and is_uniform(table) and not target_of(table.op)
    return update.name == "dynamic_update_slice" and is_filled


def carried(loop: Op) -> list[bool]:
    """Which of a loop's operands change from one iteration to the next."""
    body = loop.regions[1]
    return [given is not returned for given, returned in zip(body.args, body.returns, strict=True)]


def _is_view(op: Op) -> bool:
    if op.name == "constant":
        return bool(op.attrs.value.is_splat)
    if op.name == "convert":
        return stored_bytes(op.result.type) >= stored_bytes(op.operands[0].type)
    return op.name in _VIEWS


class Fusion:
    """Which ops of a block are `fused`: computed by each kernel that uses them, and by no kernel of their own.

    It is found by going from users to producers. `stored` has the ops whose results some user needs in memory. `users`
    has the ways in which an op's results are asked for, each with the share of them that it takes. A way is named by
    the op that ends a kernel, or by a slice within a kernel, since the op would be computed again for each slice.
    """

    def __init__(self, block: Block, layouts: Mapping[Value, Layout], platform: str) -> None:
        self.fused: set[Op | None] = set()
        self.stored: set[Op | None] = {value.op for value in block.returns}
        self.users: dict[Op | None, dict[Op, float]] = {}
        self.inputs: dict[Op, Sequence[Value]] = {}
        """For each loop or conditional, its operands and what its regions use."""
        self._layouts, self._platform = layouts, platform
        self._matmuls: dict[Op | None, list[tuple[Op, Side | None]]] = {}
        """The matmuls that an op's result goes straight into, and which of its dimensions are which, if they say."""
        self._sums: dict[Op, Op] = {}
        self._readers: dict[Value, list[Op]] = defaultdict(list)
        undecided = []
        for op in reversed(block.ops):
            for value in set(op.operands):
                self._readers[value].append(op)
            if op.name in FUSING or op.name == "constant" or is_relabelling(op):
                if not self._ask_through(op):
                    undecided.append(op)
            elif op.name in MATMULS:
                self._ask_for_matmul(op)
            else:
                self._ask_stored(op)
        for op in reversed(undecided):
            if self._is_worth_repeating(op):
                self.fused.add(op)
        for op in block.ops if platform == "gpu" else ():
            if op.name == "dynamic_update_slice":
                self._keep_reads_apart(op)

    def is_inside(self, value: Value) -> bool:
        return value.op in self.fused

    def _ask_through(self, op: Op) -> bool:
        """Whether that decides it. Otherwise several kernels use it, and each could compute it."""
        users, matmuls = self.users.get(op, {}), self._matmuls.get(op)
        if is_relabelling(op):
            if op in self.stored:
                self.stored.add(op.operands[0].op)
            if matmuls:
                self._matmuls.setdefault(op.operands[0].op, []).extend(_seen_through(op, matmuls))
            self.fused.add(op)
        elif op in self.stored or op.name in UPDATES or (matmuls and not self._goes_into(op, matmuls)):
            self.stored.add(op)
        elif matmuls:
            self.fused.add(op)
            for value in op.operands:
                self._matmuls.setdefault(value.op, []).extend((dot, None) for dot, _ in matmuls)
        elif _is_view(op) or (
            len(users) == 1 and sum(users.values()) <= 1 and (op.name in _FUSIBLE or self._stays_in_kernel(op, *users))
        ):
            self.fused.add(op)
        elif op.name not in _FUSIBLE:
            self.stored.add(op)
        if op.name in UPDATES and not fills_its_own(op):
            self.stored.update(value.op for value in op.operands[: len(op.results)])
        if op not in self.fused:
            self._use(op.operands, {op: 1.0})
        elif op.name in _SHIFTS and op.operands[0].type.size > 1:
            share = sum(users.values()) * min(op.result.type.size / op.operands[0].type.size, 1)
            self._use(op.operands, {op: share})
        else:
            self._use(op.operands, users)
        return op in self.fused or op in self.stored

    def _ask_for_matmul(self, op: Op) -> None:
        self._use(op.operands, {op: 1.0})
        product = product_of(op) if is_dot(op) else None
        if self._platform != "tpu" and not (product and product.is_reduction):
            for position, value in enumerate(op.operands):
                self._matmuls.setdefault(value.op, []).append((op, product.sides[position] if product else None))

    def _goes_into(self, op: Op, matmuls: Sequence[tuple[Op, Side | None]]) -> bool:
        """Whether each of these matmuls computes the op as it loads its operand."""
        if op.name == "reverse" and all(matmul.name == "convolution" for matmul, _ in matmuls):
            return True  # cuDNN has a kernel for the image's gradient.
        if self._platform != "gpu":
            return _is_view(op)
        if not all(is_dot(matmul) for matmul, _ in matmuls):
            return False
        if op.name == "copy":
            source = op.operands[0]
            layout = self._layouts.get(source) or row_major(source.type)
            return all(side and _can_be_tiled(source, layout, side) for _, side in matmuls)
        if not all(product_of(matmul).is_thin for matmul, _ in matmuls):
            return False
        if op.name in ("slice", "broadcast_in_dim", "constant"):
            return _is_view(op)
        varying = _varying(op)
        is_no_larger = sum(stored_bytes(value.type) for value in varying) <= stored_bytes(op.result.type)
        is_last_cast = op.name == "convert" and len(self.users[op]) == len(matmuls) and not _is_computed(varying)
        return op.name in POINTWISE and (is_no_larger or is_last_cast)

    def _stays_in_kernel(self, op: Op, user: Op) -> bool:
        """Whether a reduction is part of the one kernel that uses it."""
        if op.name != "reduce" or len(op.results) > 1 or user.name not in FUSING - UPDATES - _SHIFTS:
            return False
        rows, result = op.operands[0], op.result.type
        if user.name != "reduce" and user.result.type.size == result.size:
            return self._sums.setdefault(user, op) is op  # What follows it is done to each sum, but only of one array.
        if rows.type.size < _SHORT_SUM * result.size and not self._is_along_rows(op):
            return True
        goes_back = user.name in POINTWISE and user.result.type.size == rows.type.size and self._is_along_rows(op)
        if self._platform != "gpu":
            return goes_back and rows.type.size <= 2 * _LONGEST_ROW * result.size
        return goes_back and rows.type.size <= _LONGEST_ROW * result.size and self._is_diamond(op)

    def _is_diamond(self, reduce: Op) -> bool:
        """Whether the sums meet nothing before they meet the array again. XLA: `softmax_rewriter_triton.cc`."""
        value, summed = reduce.result, set(_made_alone_from(reduce.operands[0]))
        while len(readers := self._readers[value]) == 1 and len(readers[0].results) == 1:
            if others := _varying(readers[0]) - {value}:
                return any(summed.intersection(_made_alone_from(other)) for other in others)
            value = readers[0].result
        return False

    def _is_along_rows(self, reduce: Op) -> bool:
        rows = reduce.operands[0]
        summed = set(ordered(rows.type, reduce.attrs.dimensions))
        layout = self._layouts.get(rows) or row_major(rows.type)
        return set(layout[len(layout) - len(summed) :]) == summed

    def _is_worth_repeating(self, op: Op) -> bool:
        """Storing a value reads its inputs and writes it, and each kernel reads it. Repeating it reads them in each."""
        times, inside = sum(self.users.get(op, {}).values()), accesses([op], self.is_inside)
        if not times:
            return True
        if len(inside.ops) > _MOST_REPEATED or any(inner.name == "reduce" for inner in inside.ops):
            return False
        each: float = sum(inside.reads.values())
        if self._platform == "gpu":
            if sum(inner.name in ("pad", "concatenate") for inner in inside.ops) > 1:
                return False
            each = max(each, inside.instructions / _INSTRUCTIONS_IN_A_BYTE)
        launch = _BYTES_IN_A_LAUNCH if len(inside.reads) < _MANY // 2 else 0
        return times * each < each + (1 + times) * stored_bytes(op.result.type) + launch

    def _keep_reads_apart(self, update: Op) -> None:
        """A kernel that updates a buffer in place may read only the part that it writes. Other reads go before it.

        In `u.at[1:-1].add(u[2:] - u[:-2])` the difference is stored. XLA: `ShouldFuseInPlaceOp`.
        """
        buffer, new = update.operands[:2]
        readers = [op for op in accesses([update], self.is_inside).ops if op is not update and buffer in op.operands]
        slices = [op for op in readers if op.name in ("slice", "dynamic_slice")]
        self.fused.difference_update(op for op in readers if op not in slices and not is_relabelling(op))
        if len(slices) > 1 and new.op:
            steps = [value.op for value in new.op.operands if value.op not in slices and value.shape == new.shape]
            self.fused.difference_update(op for op in steps or [new.op] if op and not is_relabelling(op))

    def _ask_stored(self, op: Op) -> None:
        used = op.operands
        if op.name in WITH_BODY:
            used = self.inputs[op] = [value for value in inputs(op) if not _is_made_inside(op, value)]
        self.stored.update(value.op for value in used)

    def _use(self, values: Iterable[Value], users: dict[Op, float]) -> None:
        for value in values:
            known = self.users.get(value.op)
            if known is None:
                self.users[value.op] = users
            elif known is not users and len(known) < _MANY:
                self.users[value.op] = known | users


def _varying(op: Op) -> set[Value]:
    return {value for value in op.operands if not is_uniform(value)}


def _made_alone_from(value: Value) -> Iterator[Value]:
    """The value, and each array from which it is made element by element, with no other."""
    yield value
    while (op := value.op) and (op.name in POINTWISE or is_relabelling(op)) and len(varying := _varying(op)) == 1:
        (value,) = varying
        yield value


def _is_computed(values: Iterable[Value]) -> bool:
    return any(value.op and value.op.name in FUSING for value in values)


def _seen_through(op: Op, matmuls: Sequence[tuple[Op, Side | None]]) -> Iterable[tuple[Op, Side | None]]:
    for matmul, side in matmuls:
        if side and op.name == "transpose":
            yield matmul, Side(*(tuple(op.attrs.permutation[dim] for dim in dims) for dims in side))
        else:
            yield matmul, None


def _can_be_tiled(value: Value, layout: Layout, side: Side) -> bool:
    """Triton reads a batch and a contraction that each lie together, and rows that lie in up to two pieces."""
    if extent(value.type, side.batch) > 1 and layout[-1] in side.batch:
        return False
    pieces = [_pieces(layout, ordered(value.type, dims)) for dims in side]
    return pieces[0] <= 1 and pieces[1] <= 2 and pieces[2] <= 1


def _pieces(layout: Layout, dims: Layout) -> int:
    places = [layout.index(dim) for dim in dims]
    return sum(place != before + 1 for before, place in zip([-2, *places], places))


def _is_made_inside(op: Op, value: Value) -> bool:
    """A constant is copied into the regions that use it, and a loop fills its own carries."""
    return is_uniform(value) and value.op is not None and (value.op.name == "constant" or value in op.operands)
