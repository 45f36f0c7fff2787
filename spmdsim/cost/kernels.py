"""A per-device program as the kernels that a device launches: what each reads, writes and waits for.

`fusion.py` decides which ops end a kernel. Kernels that go over the same large array are then joined, so that Adam's
three updates read the gradient once (XLA: `multi_output_fusion.cc`). Collectives that are launched together are one
kernel. Time and memory are both estimated on this graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.compiler.versions import Behaviours
from spmdsim.cost import fusion, opaque
from spmdsim.cost.fusion import FUSING, PARTIAL_READS, UPDATES, Demand, stored_bytes
from spmdsim.cost.layouts import copied_for_loops
from spmdsim.cost.offloading import is_transfer, on_host
from spmdsim.ir import Block, Module, Op, Value
from spmdsim.ir.ops import LAUNCH, MATMULS, POINTWISE, WITH_BODY, callee
from spmdsim.records.collective import KINDS

COMPUTE, LINKS, HOST = "compute", "links", "host"
_MOST_OPERANDS = 96  # Of one kernel, as in XLA.
_KEEPS_PLACES = POINTWISE | UPDATES | {"reshape", "broadcast_in_dim", "custom_call"}
_NOTHING: frozenset[Value] = frozenset()


@dataclass(eq=False, slots=True)
class Kernel:
    """`ops` end in it, and the rest are fused into them. A value stands for the buffer that holds it."""

    ops: list[Op]
    stream: str
    reads: dict[Value, int]
    """The bytes that it reads of each."""
    needs: list[Kernel]
    index: int
    writes: list[Value] = field(default_factory=list)
    written: int = 0
    may_overwrite: dict[Value, Sequence[Value]] = field(default_factory=dict)
    """For a value that it writes, the operands whose buffer it can take if nothing else needs them."""
    bodies: Sequence[Block] = ()
    elements: int = 0
    """How many elements an elementwise kernel or a reduction goes over. Zero for any other."""

    @property
    def op(self) -> Op:
        return self.ops[0]

    @property
    def traffic(self) -> int:
        return sum(self.reads.values()) + self.written


class Graph(NamedTuple):
    """A block's kernels, each after those that it needs, and the buffers that the block returns."""

    kernels: list[Kernel]
    outputs: list[Value]


class Kernels:
    """The graph of each block of a module."""

    def __init__(self, module: Module, platform: str, behaviours: Behaviours) -> None:
        self.module, self.platform = module, platform
        self.on_host = on_host(module)
        self.copied = copied_for_loops(module, behaviours) if platform == "gpu" else set()
        self.stored: set[Value] = set()
        """The values that a kernel ends in, rather than being computed inside others."""
        self.graphs: dict[Block, Graph] = {}
        """A block comes after those inside it."""
        self.add(module.main.body)

    def add(self, block: Block) -> None:
        if block not in self.graphs:
            self.graphs[block] = _Builder(self, block).graph()

    def results(self) -> list[Value]:
        """Every value that is written to memory."""
        return [value for graph in self.graphs.values() for kernel in graph.kernels for value in kernel.writes]


@remembered
def kernels_of(prediction: Prediction) -> Kernels:
    options = prediction.options
    return Kernels(prediction.partitioned.module, options.platform, options.behaviours)


class _Recipe(NamedTuple):
    """How a kernel comes by a value: the bytes that it `reads` of stored ones, of which some are `shuffled`."""

    reads: dict[Value, int]
    shuffled: frozenset[Value] = _NOTHING


class _Builder:
    def __init__(self, kernels: Kernels, block: Block) -> None:
        self.all, self.block, self.away = kernels, block, kernels.on_host
        self.demand = Demand(block, matmuls_fuse=kernels.platform == "tpu")
        self.kernels: list[Kernel] = []
        self.absorbed: set[Kernel] = set()
        self.recipes: dict[Value, _Recipe] = {}
        self.maker: dict[Value, Kernel] = {}
        self.last_reader: dict[Value, Kernel] = {}
        self.buffer: dict[Value, Value] = {}  # For what a barrier or a loop hands on as it is.
        self.launches: dict[int, Kernel] = {}
        self.copies: dict[Value, Value] = {}

    def graph(self) -> Graph:
        fused, stored = self.demand.fused, self.demand.stored
        for op in self.block.ops:
            if self.away and self._touches_host(op):
                self._add_on_host(op)
            elif op in fused:
                self.recipes[op.result] = self._recipe(op)
                if len(self.recipes[op.result].reads) > _MOST_OPERANDS:
                    self._add_fusion(op, self.recipes.pop(op.result))
            elif op.name not in FUSING:
                self._add_other(op)
            elif op in stored or not self._repeats(op):
                self._add_fusion(op, self._recipe(op))
        self.all.stored.update(self.maker)
        outputs = [self._buffer_of(value) for value in self.block.returns]
        return Graph([kernel for kernel in self.kernels if kernel not in self.absorbed], outputs)

    def _of(self, value: Value) -> _Recipe:
        recipe = self.recipes.get(value)
        if recipe is None:
            is_splat = value.op and value.op.name == "constant" and value not in self.maker and fusion.is_uniform(value)
            recipe = self.recipes[value] = _Recipe({} if is_splat else {value: stored_bytes(value.type)})
        return recipe

    def _held(self, value: Value) -> Value:
        """The stored value of which this is a relabelling."""
        while value.op in self.demand.fused and fusion.is_relabelling(value.op) and value not in self.maker:
            value = value.op.operands[0]
        return value

    def _buffer_of(self, value: Value) -> Value:
        held = self._held(value)
        return self.buffer.get(held, held)

    def _joined(self, values: Sequence[Value]) -> _Recipe:
        if len(values) == 1:
            return self._of(values[0])
        reads: dict[Value, int] = {}
        shuffled = _NOTHING
        for value in values:
            part = self._of(value)
            reads |= part.reads
            if part.shuffled:
                shuffled |= part.shuffled
        return _Recipe(reads, shuffled)

    def _recipe(self, op: Op) -> _Recipe:
        if op.name in PARTIAL_READS:
            most = stored_bytes(op.result.type)
            reads = {value: min(size, most) for value, size in self._joined(op.operands).reads.items()}
            return _Recipe(reads, frozenset(reads))
        recipe = self._joined(op.operands)
        return recipe if op.name in _KEEPS_PLACES else _Recipe(recipe.reads, frozenset(recipe.reads))

    def _repeats(self, op: Op) -> bool:
        """Leaves an op to each of the kernels that use it, if that moves fewer bytes."""
        recipe, users = self._recipe(op), self.demand.users.get(op, ())
        read, written = sum(recipe.reads.values()), stored_bytes(op.result.type)
        if len(recipe.reads) > _MOST_OPERANDS or not fusion.is_worth_repeating(read, written, len(users)):
            return False
        self.recipes[op.result] = recipe
        return True

    def _kernel(self, op: Op, stream: str, reads: dict[Value, int]) -> Kernel:
        needs = list(dict.fromkeys(self.maker[value] for value in reads if value in self.maker))
        if self.buffer or self.away:
            reads = {self.buffer.get(value, value): size for value, size in reads.items() if value not in self.away}
        return Kernel([op], stream, reads, needs, len(self.kernels))

    def _whole(self, values: Iterable[Value]) -> dict[Value, int]:
        return {self._held(value): stored_bytes(value.type) for value in values}

    def _write(self, kernel: Kernel, values: Iterable[Value]) -> None:
        for value in values:
            self.maker[value] = kernel
            if value not in self.away and value not in self.buffer:
                kernel.writes.append(value)
                kernel.written += stored_bytes(value.type)

    def _append(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        self._write(kernel, kernel.op.results)

    def _add_fusion(self, op: Op, recipe: _Recipe) -> None:
        kernel = self._kernel(op, COMPUTE, dict(recipe.reads))
        if op.name in UPDATES:
            self._add_update(kernel)
            return
        result = op.result.type
        alike = [v for v in recipe.reads if v.type.size == result.size and v not in recipe.shuffled]
        in_place = [self.buffer.get(value, value) for value in alike]
        kernel.elements = op.operands[0].type.size if op.name == "reduce" else result.size
        if self._follows_matmul(kernel, alike):
            in_place = [value for value in in_place if value in kernel.reads and self.all.platform == "tpu"]
        elif host := self._sibling(kernel, recipe):
            kernel = self._join(host, kernel)
        if kernel.index == len(self.kernels):
            self.kernels.append(kernel)
        self._write(kernel, op.results)
        kernel.may_overwrite[op.result] = in_place
        self.last_reader.update(dict.fromkeys(recipe.reads, kernel))

    def _add_update(self, kernel: Kernel) -> None:
        """An update in place touches only what it changes."""
        op = kernel.op
        self._append(kernel)
        for result, operand in zip(op.results, op.operands):
            kernel.may_overwrite[result] = [whole := self._buffer_of(operand)]
            kernel.reads[whole] = 0
        kernel.written = stored_bytes(op.operands[1 if op.name == "dynamic_update_slice" else -1].type)

    def _follows_matmul(self, kernel: Kernel, alike: Iterable[Value]) -> bool:
        """Makes a kernel the end of a matmul that nothing else reads. On a GPU it must read no other large array."""
        for value in alike:
            op, matmul = value.op, self.maker.get(value)
            if not matmul or not op or op.name not in MATMULS or op in self.demand.stored:
                continue
            size = kernel.reads[value]
            is_light = sum(kernel.reads.values()) < 1.125 * size and stored_bytes(kernel.op.result.type) <= size
            if self.demand.users.get(op) == (kernel.op,) and (is_light or self.all.platform == "tpu"):
                del kernel.reads[value]
                kernel.reads |= matmul.reads
                kernel.needs = list(dict.fromkeys([k for k in kernel.needs if k is not matmul] + matmul.needs))
                kernel.ops, kernel.elements = [op, kernel.op], 0
                self.absorbed.add(matmul)
                return True
        return False

    def _sibling(self, kernel: Kernel, recipe: _Recipe) -> Kernel | None:
        """An earlier kernel that goes over one of the same arrays, and comes after all that this one needs."""
        latest = max((need.index for need in kernel.needs), default=-1)
        for value in recipe.reads:
            if value.type.size == kernel.elements > 1:
                for other in (self.last_reader.get(value), self.maker.get(value)):
                    if other and other.elements == kernel.elements and other.index >= latest:
                        waits_for_sum = any(v.op.name == "reduce" for v in other.writes if v.op and v in recipe.reads)
                        if not waits_for_sum and len(other.reads) + len(other.writes) < _MOST_OPERANDS:
                            return other
        return None

    def _join(self, first: Kernel, second: Kernel) -> Kernel:
        first.ops.append(second.op)
        first.reads |= {value: size for value, size in second.reads.items() if value not in first.writes}
        first.needs += [need for need in second.needs if need is not first and need not in first.needs]
        return first

    def _add_other(self, op: Op) -> None:
        if op.name in MATMULS:
            self._append(self._kernel(op, COMPUTE, dict(self._joined(op.operands).reads)))
        elif op.name in KINDS or opaque.target_of(op) == "ragged_all_to_all":
            self._add_collective(op)
        elif op.name in WITH_BODY or callee(op):
            self._add_with_bodies(op)
        elif op.name == "optimization_barrier":
            self.buffer.update(zip(op.results, map(self._buffer_of, op.operands), strict=True))
            self._append(self._kernel(op, COMPUTE, dict.fromkeys(self._whole(op.operands), 0)))
        elif op in self.demand.stored or op in self.demand.users or not op.results or not fusion.is_uniform(op.result):
            kernel = self._kernel(op, COMPUTE, self._whole(op.operands))
            self._append(kernel)
            kernel.may_overwrite = {op.results[r]: [self._buffer_of(op.operands[i])] for r, i in opaque.aliases(op)}
            kernel.written *= op.name != "constant" and opaque.target_of(op) != "AllocateBuffer"

    def _add_collective(self, op: Op) -> None:
        kernel, launch = self._kernel(op, LINKS, self._whole(op.operands)), op.attrs.get(LAUNCH)
        if launch in self.launches:
            kernel = self._join(self.launches[launch], kernel)
            self._write(kernel, op.results)
        else:
            self._append(kernel)
        if launch is not None:
            self.launches[launch] = kernel
        in_place = {"all_reduce": op.operands, "custom_call": op.operands[1:2]}.get(op.name, ())
        kernel.may_overwrite |= {result: [self._buffer_of(value)] for result, value in zip(op.results, in_place)}

    def _add_with_bodies(self, op: Op) -> None:
        name = callee(op)
        bodies = [self.all.module.functions[name].body] if name else op.regions
        for body in bodies:
            self.all.add(body)
        changes = fusion.carried(op) if op.name == "while" else []
        starts = {result: start for result, start, change in zip(op.results, op.operands, changes) if change}
        self.buffer |= {r: self._buffer_of(v) for r, v, change in zip(op.results, op.operands, changes) if not change}
        rest = Counter(self.demand.inputs.get(op, op.operands)) - Counter(starts.values())
        fixed = self._whole(self._laid_out(value, op) for value in rest)
        given = self._whole(start for start in starts.values() if not fusion.is_uniform(start))
        kernel = self._kernel(op, COMPUTE, dict.fromkeys(given | fixed, 0))
        kernel.bodies = bodies
        self._append(kernel)
        kernel.may_overwrite = {r: [self._buffer_of(v)] for r, v in starts.items() if self._held(v) not in fixed}
        kernel.written = sum(stored_bytes(r.type) for r, v in starts.items() if r not in self.away and _is_filled(v))

    def _laid_out(self, value: Value, loop: Op) -> Value:
        """The value, or the copy of it that loops read."""
        argument = self._held(value)
        if argument not in self.all.copied or loop.name != "while":
            return value
        if argument not in self.copies:
            copy = Op("copy", (argument,), (argument.type,), loc=loop.loc)
            self._append(self._kernel(copy, COMPUTE, self._whole([argument])))
            self.copies[argument] = copy.result
        return self.copies[argument]

    def _touches_host(self, op: Op) -> bool:
        if op.name in WITH_BODY or op.name == "optimization_barrier" or not op.results:
            return False
        return op.result in self.away or opaque.target_of(op) == opaque.PLACEMENT

    def _add_on_host(self, op: Op) -> None:
        if is_transfer(op, self.away):
            self._append(self._kernel(op, HOST, self._whole(op.operands)))
            return
        if op.result not in self.away:  # From the device to the device.
            self.buffer[op.result] = self._buffer_of(op.operands[0])
        self._append(self._kernel(op, COMPUTE, dict.fromkeys(self._joined(op.operands).reads, 0)))


def _is_filled(start: Value) -> bool:
    return fusion.is_uniform(start) and start.op is not None and start.op.name != "custom_call"
