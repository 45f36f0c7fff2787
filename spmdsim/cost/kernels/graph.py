"""A per-device program as the kernels that a device launches: what each reads, writes and waits for.

`fusion.py` decides which ops end a kernel. Kernels that go over the same large array are then joined, so that Adam's
three updates read the gradient once (XLA: `multi_output_fusion.cc`), and so are small matmuls of the same operand
(`dot_merger.cc`). Collectives that are launched together are one kernel. Time and memory are estimated on this graph.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.cost.kernels import opaque
from spmdsim.cost.kernels.accesses import UPDATES, Accesses, accesses, scanned_length, stored_bytes, update_of
from spmdsim.cost.kernels.fusion import (
    FUSING,
    MOST_OPERANDS,
    Fusion,
    carried,
    fills_its_own,
    is_relabelling,
    is_uniform,
)
from spmdsim.cost.kernels.in_place import with_copies
from spmdsim.cost.kernels.kernel import COMPUTE, HOST, LINKS, Kernel
from spmdsim.cost.kernels.layouts import Layout, assign_layouts
from spmdsim.cost.kernels.matmul_shapes import is_dot, product_of
from spmdsim.cost.kernels.models import work_of
from spmdsim.cost.kernels.models.fusions import Loop
from spmdsim.cost.kernels.models.work import Body, Traffic, Work, are_cold
from spmdsim.cost.kernels.offloading import is_transfer, on_host
from spmdsim.cost.kernels.tiles import tiled_bytes
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.loops import trip_count
from spmdsim.ir.ops import LAUNCH, MATMULS, POINTWISE, WITH_BODY, callee, is_donated
from spmdsim.records.collective import KINDS

FEWEST_IN_A_COMMAND_BUFFER = 5
_MOST_MERGED = 64 << 20  # The bytes of the other operands and the results of matmuls that become one.


class Graph(NamedTuple):
    """A block's kernels, each after those that it needs, and the buffers that the block returns."""

    kernels: list[Kernel]
    outputs: list[Value]


class Kernels:
    """The graph of each block of a per-device module. For a GPU, `module` is a copy of it that has its layouts."""

    def __init__(self, prediction: Prediction) -> None:
        self.module, self.platform = prediction.partitioned.module, prediction.options.platform
        self.room = tiled_bytes if self.platform == "tpu" else stored_bytes
        """The bytes of a buffer for a type."""
        self.layouts: dict[Value, Layout] = {}
        copier = Copier()
        self._copies = copier.copies
        if self.platform == "gpu":
            functions = self.module.functions.items()
            copies = {name: dataclasses.replace(f, body=copier.block(f.body)) for name, f in functions}
            self.module = dataclasses.replace(self.module, functions=copies)
            for function in copies.values():
                self.layouts |= assign_layouts(function.body, prediction.options.behaviours)
        self.on_host = on_host(self.module)
        self.donated = _donated(self.module.main.body, prediction) - self.on_host
        self.graphs: dict[Block, Graph] = {}
        """A block comes after those inside it."""
        self.add(self.module.main.body, self.donated)

    def add(self, block: Block, owned: Collection[Value]) -> None:
        """It may overwrite the arguments that it has `owned`."""
        if block not in self.graphs:
            self.graphs[block] = _Builder(self, block).graph(owned)

    def launched(self, block: Block | None = None, runs: int = 1) -> Iterator[tuple[Kernel, int]]:
        """Each kernel, and how often it runs in a step. A loop of unknown length and every branch count once."""
        for kernel in self.graphs[block or self.module.main.body].kernels:
            yield kernel, runs
            trips = trip_count(kernel.op) if kernel.op.name == "while" else None
            for body in kernel.bodies[-1:] if trips is not None else kernel.bodies:
                yield from self.launched(body, runs * (1 if trips is None else trips))

    def works(self) -> Iterator[tuple[Work, int]]:
        return ((kernel.work, runs) for kernel, runs in self.launched() if kernel.work)

    def counterpart(self, value: Value) -> Value:
        """What stands here for a value of the per-device module."""
        return self._copies.get(value, value)

    def results(self) -> list[Value]:
        """Every value of the per-device module that is written to memory."""
        written = [value for graph in self.graphs.values() for kernel in graph.kernels for value in kernel.writes]
        originals = {copy: value for value, copy in self._copies.items()}
        return [originals.get(value, value) for value in written]


@remembered
def kernels_of(prediction: Prediction) -> Kernels:
    return Kernels(prediction)


def _donated(body: Block, prediction: Prediction) -> set[Value]:
    """A donation is of use only if some result can take the buffer: one whose shard is as large."""
    takers = Counter(stored_bytes(value.type) for value in body.returns)
    donated = set()
    for argument, attrs in zip(body.args, prediction.program.module.main.arg_attrs, strict=False):
        size = stored_bytes(argument.type)
        if is_donated(attrs) and takers[size]:
            takers[size] -= 1
            donated.add(argument)
    return donated


class _Builder:
    def __init__(self, kernels: Kernels, block: Block) -> None:
        self.all, self.block, self.away = kernels, block, kernels.on_host
        self.fusion = Fusion(block, kernels.layouts, kernels.platform)
        self.kernels: list[Kernel] = []
        self.absorbed: set[Kernel] = set()
        self.needed: set[Kernel] = set()
        self.maker: dict[Value, Kernel] = {}
        self.readers: dict[Value, list[Kernel]] = {}
        self._diamonds: set[Value] = set()
        """What a softmax and its like have stored. XLA repeats those in their users, and Triton overwrites nothing."""
        self.buffer: dict[Value, Value] = {}  # For what a barrier or a loop hands on as it is.
        self.launches: dict[int, Kernel] = {}

    def graph(self, owned: Collection[Value]) -> Graph:
        for op in self.block.ops:
            if self.away and self._touches_host(op):
                self.fusion.fused.discard(op)
                self._add_on_host(op)
            elif op in self.fusion.fused:
                continue
            elif op.name in FUSING:
                self._add_fusion(op)
            elif op.name in MATMULS:
                self._add_matmul(op)
            else:
                self._add_other(op)
        kernels = [kernel for kernel in self.kernels if kernel not in self.absorbed]
        outputs = [self._buffer_of(value) for value in self.block.returns]
        _drop_unread(kernels, outputs)
        if self.all.platform == "gpu":
            is_loop = self.block is not self.all.module.main.body
            kernels, outputs = with_copies(self.block, kernels, outputs, owned, is_loop)
        self._describe(kernels)
        return Graph(kernels, outputs)

    def _describe(self, kernels: list[Kernel]) -> None:
        """Gives each kernel that computes its work."""
        written = {value for kernel in kernels for value in kernel.writes}
        given = {value for kernel in kernels for value in kernel.reads if value not in written}
        cold = given if len(kernels) > 2 and are_cold(list(given)) else set()
        working = [kernel for kernel in kernels if kernel.stream == COMPUTE and kernel.traffic]
        in_buffer = len(working) >= FEWEST_IN_A_COMMAND_BUFFER
        for kernel in working:
            traffic = Traffic(kernel.traffic, sum(size for value, size in kernel.reads.items() if value in cold))
            if kernel.bodies:  # A loop fills its own carries.
                kernel.work = Loop(kernel.writes[0].type.dtype, traffic)
                continue
            ops, layouts = kernel.computed or kernel.ops, self.all.layouts
            body = Body(kernel.ops, ops, traffic, kernel.instructions, layouts, self.all.platform, in_buffer)
            kernel.work = work_of(body)

    def _held(self, value: Value) -> Value:
        """The stored value of which this is a relabelling."""
        while value.op in self.fusion.fused and value.op and is_relabelling(value.op):
            value = value.op.operands[0]
        return value

    def _buffer_of(self, value: Value) -> Value:
        held = self._held(value)
        return self.buffer.get(held, held)

    def _kernel(self, op: Op, stream: str, reads: dict[Value, int]) -> Kernel:
        needs = list(dict.fromkeys(self.maker[value] for value in reads if value in self.maker))
        if self.buffer or self.away:
            reads = {self.buffer.get(value, value): size for value, size in reads.items() if value not in self.away}
        return Kernel([op], stream, reads, needs, len(self.kernels))

    def _computing(self, op: Op) -> tuple[Kernel, Accesses]:
        inside = accesses([op], self._is_inside)
        kernel = self._kernel(op, COMPUTE, inside.reads)
        kernel.computed, kernel.instructions = inside.ops, inside.instructions
        return kernel, inside

    def _is_inside(self, value: Value) -> bool:
        """A uniform constant is part of each kernel that uses it, even one inside a loop."""
        op = value.op
        return op in self.fusion.fused or (op is not None and op.name == "constant" and is_uniform(value))

    def _whole(self, values: Iterable[Value]) -> dict[Value, int]:
        return {self._held(value): stored_bytes(value.type) for value in values}

    def _write(self, kernel: Kernel, values: Iterable[Value]) -> None:
        self.needed.update(kernel.needs)
        for value in values:
            self.maker[value] = kernel
            if value not in self.away and value not in self.buffer:
                kernel.writes.append(value)
                kernel.written += stored_bytes(value.type)

    def _append(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        self._write(kernel, kernel.op.results)

    def _add_fusion(self, op: Op) -> None:
        kernel, inside = self._computing(op)
        if op.name in UPDATES:
            self._add_update(kernel)
            return
        result = op.result.type
        alike = [v for v in inside.reads if v.type.size == result.size and v not in inside.shuffled]
        sums = [each.operands[0].type.size for each in inside.ops if each.name == "reduce"]
        in_place = [buffer for value in alike if (buffer := self.buffer.get(value, value)) not in self._diamonds]
        if self.all.platform == "gpu" and result.size in sums:
            self._diamonds.add(op.result)
        kernel.elements = 0 if scanned_length(op) else max([result.size, *sums])
        if matmul := self._matmul_before(kernel, alike):
            kernel = self._join_as_last(matmul, kernel)
            in_place = [value for value in in_place if value in kernel.reads and self.all.platform == "tpu"]
            kernel.elements = 0
        elif other := self._sibling(kernel):
            kernel = self._join_anywhere(other, kernel)
        else:
            self.kernels.append(kernel)
        self._write(kernel, op.results)
        kernel.may_overwrite[op.result] = in_place
        for value in inside.reads:
            self.readers.setdefault(value, []).append(kernel)

    def _add_update(self, kernel: Kernel) -> None:
        """An update in place touches only what it changes."""
        op = kernel.op
        self._append(kernel)
        if fills_its_own(op):
            return
        for result, operand in zip(op.results, op.operands):
            kernel.may_overwrite[result] = [whole := self._buffer_of(operand)]
            kernel.reads.setdefault(whole, 0)
        kernel.written = stored_bytes(update_of(op).type)

    def _add_matmul(self, op: Op) -> None:
        kernel, _ = self._computing(op)
        is_mergeable = self.all.platform == "gpu" and is_dot(op) and product_of(op).is_thin
        shared = [self._held(value) for value in op.operands] if is_mergeable else []
        earlier = (other for value in shared for other in self.readers.get(value, [])[-4:])
        if other := next((other for other in earlier if self._can_merge(other, kernel)), None):
            kernel = self._join_anywhere(other, kernel)
        else:
            self.kernels.append(kernel)
        self._write(kernel, op.results)
        for value in shared:
            self.readers.setdefault(value, []).append(kernel)

    def _can_merge(self, first: Kernel, second: Kernel) -> bool:
        if first in self.absorbed or first in second.needs or not all(map(is_dot, first.ops)):
            return False
        one, other = product_of(first.op), product_of(second.op)
        own = sum(
            size
            for value, size in (first.reads | second.reads).items()
            if (value in first.reads) != (value in second.reads)
        )
        is_small = own + first.written + stored_bytes(second.op.result.type) <= _MOST_MERGED
        return is_small and (one.batch, one.k) == (other.batch, other.k) and self._can_join(first, second)

    def _matmul_before(self, kernel: Kernel, alike: Iterable[Value]) -> Kernel | None:
        """A matmul that nothing else reads, and that can do this kernel's work to its result before storing it."""
        for value in alike:
            op, matmul = value.op, self.maker.get(value)
            if not matmul or not op or matmul.ops != [op] or op.name not in MATMULS or op in self.fusion.stored:
                continue
            if list(self.fusion.users.get(op, ())) == [kernel.op] and self._can_finish(op, kernel):
                return matmul
        return None

    def _can_finish(self, matmul: Op, kernel: Kernel) -> bool:
        """A GPU's libraries add a bias, and cuDNN also an image and a ReLU. Triton does what needs no other array."""
        if self.all.platform == "tpu":
            return True
        size, product = stored_bytes(matmul.result.type), product_of(matmul) if is_dot(matmul) else None
        is_generated = product and (product.is_reduction or (product.is_thin and not product.is_split))
        if is_generated or self.all.platform == "cpu":
            allowed, can_read = POINTWISE, sum(kernel.reads.values()) < 1.125 * size
        elif product:
            allowed, can_read = frozenset({"add"}), all(value.op in (None, matmul) for value in kernel.reads)
        else:
            allowed, can_read = frozenset({"add", "maximum"}), True
        names = (op.name for op in kernel.computed if not is_relabelling(op))
        fits = can_read and stored_bytes(kernel.op.result.type) <= size
        return fits and all(name in allowed or name in ("broadcast_in_dim", "constant") for name in names)

    def _sibling(self, kernel: Kernel) -> Kernel | None:
        """An earlier kernel that goes over one of the same arrays. On a GPU, a matmul's result does not count."""
        for value in kernel.reads if kernel.elements > 1 else ():
            if value.type.size < kernel.elements // 2:
                continue
            maker = self.maker.get(value)
            is_of_matmul = self.all.platform == "gpu" and maker and is_dot(maker.op)
            for other in (maker, *([] if is_of_matmul else self.readers.get(value, [])[:-4:-1])):
                if (
                    other
                    and other not in self.absorbed
                    and self._are_alike(other, kernel)
                    and self._can_join(other, kernel)
                ):
                    return other
        return None

    def _are_alike(self, first: Kernel, second: Kernel) -> bool:
        """Whether they go over as many elements in the same way, and the second does not wait for the first's sums."""
        if first.elements != second.elements or len(first.reads) + len(first.writes) >= MOST_OPERANDS:
            return False
        if any(value.type.size != first.elements for value in first.writes if value in second.reads):
            return False
        if first in second.needs and self.all.platform == "gpu":
            before, after = ({op.name for op in kernel.computed} for kernel in (first, second))
            if "copy" in before or ("reduce" in before and "reduce" not in after):
                return False
        manners = {
            (
                op.name,
                op.results[0].type.size if op.name == "reduce" else 0,
                op.name == "reduce" and op.attrs.dimensions[-1:] == (op.operands[0].type.rank - 1,),
            )
            for op in (*first.computed, *second.computed)
            if op.name in ("reduce", "copy") and op.operands[0].type.size == first.elements
        }
        return len(manners) <= 1 or self.all.platform != "gpu"

    def _can_join(self, first: Kernel, second: Kernel) -> bool:
        """The second can run as early as the first, or the first as late as the second.

        Off a GPU, where nothing says that XLA does more, the second must not come to wait for anything new.
        """
        is_ready = all(need.index <= first.index for need in second.needs)
        if self.all.platform == "gpu":
            return is_ready or first not in self.needed
        return is_ready and (first in second.needs or set(first.needs) <= set(second.needs))

    def _join_anywhere(self, first: Kernel, second: Kernel) -> Kernel:
        if all(need.index <= first.index for need in second.needs):
            return self._join(first, second)
        return self._join_as_last(first, second)

    def _join_as_last(self, first: Kernel, second: Kernel) -> Kernel:
        """Nothing but the second may need the first."""
        joined = self._join(dataclasses.replace(first, index=len(self.kernels)), second)
        joined.needs = [need for need in joined.needs if need is not first]
        self.absorbed.add(first)
        self.kernels.append(joined)
        self.maker.update(dict.fromkeys(first.writes, joined))
        return joined

    def _join(self, first: Kernel, second: Kernel) -> Kernel:
        first.ops.append(second.op)
        repeated = len(set(first.computed).intersection(second.computed))
        first.instructions += second.instructions * (1 - repeated / max(len(second.computed), 1))
        first.computed = list(dict.fromkeys(first.computed + second.computed))
        first.reads |= {
            v: max(size, first.reads.get(v, 0)) for v, size in second.reads.items() if v not in first.writes
        }
        first.needs += [need for need in second.needs if need is not first and need not in first.needs]
        return first

    def _add_other(self, op: Op) -> None:
        if op.name in KINDS or opaque.target_of(op) == "ragged_all_to_all":
            self._add_collective(op)
        elif op.name in WITH_BODY or callee(op):
            self._add_with_bodies(op)
        elif op.name == "optimization_barrier":
            self.buffer.update(zip(op.results, map(self._buffer_of, op.operands), strict=True))
            self._append(self._kernel(op, COMPUTE, dict.fromkeys(self._whole(op.operands), 0)))
        elif op in self.fusion.stored or op in self.fusion.users or not op.results or not is_uniform(op.result):
            kernel = self._kernel(op, COMPUTE, self._whole(op.operands))
            self._append(kernel)
            kernel.may_overwrite = {op.results[r]: [self._buffer_of(op.operands[i])] for r, i in opaque.aliases(op)}
            if op.name == "constant" or opaque.target_of(op) == "AllocateBuffer":
                kernel.written = 0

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
        changes = carried(op) if op.name == "while" else []
        for body in bodies:
            self.all.add(body, [carry for carry, change in zip(body.args, changes) if change and body is bodies[-1]])
        starts = {result: start for result, start, change in zip(op.results, op.operands, changes) if change}
        self.buffer |= {r: self._buffer_of(v) for r, v, change in zip(op.results, op.operands, changes) if not change}
        rest = Counter(self.fusion.inputs.get(op, op.operands)) - Counter(starts.values())
        fixed = self._whole(rest)
        given = self._whole(start for start in starts.values() if not is_uniform(start))
        kernel = self._kernel(op, COMPUTE, dict.fromkeys(given | fixed, 0))
        kernel.bodies = bodies
        self._append(kernel)
        kernel.may_overwrite = {r: [self._buffer_of(v)] for r, v in starts.items() if self._held(v) not in fixed}
        kernel.written = sum(stored_bytes(r.type) for r, v in starts.items() if r not in self.away and _is_filled(v))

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
        self._append(self._kernel(op, COMPUTE, dict.fromkeys(accesses([op], self.fusion.is_inside).reads, 0)))


def _drop_unread(kernels: list[Kernel], outputs: list[Value]) -> None:
    """A value need not be stored after all if its kernel was joined with all those that read it."""
    read = {value for kernel in kernels for value in kernel.reads}.union(outputs)
    for kernel in kernels:
        if len(kernel.ops) > 1 and kernel.stream == COMPUTE:
            kernel.writes = [value for value in kernel.writes if value in read]
            kernel.written = sum(stored_bytes(value.type) for value in kernel.writes)


def _is_filled(start: Value) -> bool:
    return is_uniform(start) and start.op is not None and start.op.name != "custom_call"
