"""Which values of a per-device program ever reach memory. XLA: `priority_fusion.cc`.

A compiler does not store every op's result. It computes cheap ops inside the kernels that use them:

1. A *view* (a broadcast, reshape, transpose, slice or widening convert) is redone inside each of its users.
2. An elementwise op is fused when all its uses end up in one kernel. If they end up in several, it is repeated in each
   as long as reading its inputs again moves fewer bytes than storing it would.
3. A reduction ends its kernel, unless it is along rows and goes back into them, as in a softmax.
4. A GPU's matmul takes in only views, and a TPU's takes in anything. Collectives, loops and results take in nothing.

    h = dot(x, w); b = broadcast(bias); s = add(h, b); y = tanh(s)

stores only `h` and `y`. This file says what each op's users ask of it, and `kernels.py` builds the kernels.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from spmdsim.cost.opaque import is_annotation, target_of
from spmdsim.ir import Block, Op, Type, Value
from spmdsim.ir.ops import MATMULS, POINTWISE, WITH_BODY, inputs
from spmdsim.records.collective import packed_bytes

PARTIAL_READS = frozenset({"slice", "dynamic_slice", "gather"})
UPDATES = frozenset({"dynamic_update_slice", "scatter"})
_VIEWS = frozenset({"broadcast_in_dim", "reverse", "iota", "partition_id", "replica_id", "slice", "dynamic_slice"})
_FUSIBLE = POINTWISE | _VIEWS | {"gather", "pad", "concatenate"}
FUSING = _FUSIBLE | UPDATES | {"reduce", "reduce_window"}
"""The ops whose kernels can compute their own operands."""

_MANY = 8  # More kernels than these need not be told apart.


@lru_cache(maxsize=4096)
def stored_bytes(type: Type) -> int:
    """On a device, which packs the narrowest elements."""
    return packed_bytes(type.size, type.numpy) if type.is_tensor else sum(map(stored_bytes, type.elements))


def is_relabelling(op: Op) -> bool:
    """Whether its result is its operand's buffer, seen in another way. XLA chooses layouts so that transposes are."""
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


class Demand:
    """What is asked of each op of a block, found by going from users to producers.

    `fused` ops are computed by their users, and `stored` ones must reach memory. The others are free to go either way.
    `users` has the ops that end the kernels in which an op's results are used.
    """

    def __init__(self, block: Block, matmuls_fuse: bool) -> None:
        self.fused: set[Op] = set()
        self.stored: set[Op | None] = {value.op for value in block.returns}
        self.users: dict[Op | None, tuple[Op, ...]] = {}
        self.inputs: dict[Op, Sequence[Value]] = {}
        """For each loop or conditional, its operands and what its regions use."""
        self._beside_matmul: set[Op | None] = set()
        for op in reversed(block.ops):
            if op.name in FUSING or op.name == "constant" or is_relabelling(op):
                self._ask_through(op)
            elif op.name in MATMULS:
                self._use(op.operands, (op,))
                self._beside_matmul.update(() if matmuls_fuse else (value.op for value in op.operands))
            else:
                self._ask_stored(op)

    def _ask_through(self, op: Op) -> None:
        users, stored, beside_matmul = self.users.get(op, ()), op in self.stored, op in self._beside_matmul
        if is_relabelling(op) or (not stored and _is_view(op)):
            self.fused.add(op)
            if stored:
                self.stored.add(op.operands[0].op)
            if beside_matmul and op.operands:
                self._beside_matmul.add(op.operands[0].op)
        elif beside_matmul or op.name in UPDATES:
            self.stored.add(op)
        elif not stored and len(users) == 1 and (op.name in _FUSIBLE or _returns_to_rows(op, users[0])):
            self.fused.add(op)
        elif op.name not in _FUSIBLE:
            self.stored.add(op)
        if op.name in UPDATES:
            self.stored.update(value.op for value in op.operands[: len(op.results)])
        self._use(op.operands, users if op in self.fused else (op,))

    def _ask_stored(self, op: Op) -> None:
        used = op.operands
        if op.name in WITH_BODY:
            used = self.inputs[op] = [value for value in inputs(op) if not _is_made_inside(op, value)]
        self.stored.update(value.op for value in used)

    def _use(self, values: Iterable[Value], users: tuple[Op, ...]) -> None:
        for value in values:
            known = self.users.get(value.op)
            if known is None:
                self.users[value.op] = users
            elif known is not users and len(known) < _MANY:
                self.users[value.op] = tuple(dict.fromkeys(known + users))


def _is_made_inside(op: Op, value: Value) -> bool:
    """A constant is copied into the regions that use it, and a loop fills its own carries."""
    return is_uniform(value) and value.op is not None and (value.op.name == "constant" or value in op.operands)


def _returns_to_rows(op: Op, user: Op) -> bool:
    if op.name != "reduce" or len(op.results) > 1 or user.name not in POINTWISE:
        return False
    rows = op.operands[0].type
    return tuple(op.attrs.dimensions) == (rows.rank - 1,) and user.result.type.size == rows.size


def is_worth_repeating(read: int, written: int, kernels: int) -> bool:
    """Storing a value reads its inputs and writes it, and each kernel reads it. Repeating it reads them in each."""
    return kernels * read < read + written + kernels * written
