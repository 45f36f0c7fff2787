"""The copies that a GPU makes where a buffer may not be overwritten. XLA: `copy_insertion.cc`.

An update, such as `cache.at[t].set(k)`, writes into its operand, and a loop into the buffers that its carries start in.
That will do only if the program owns the buffer, and all its other readers are certain to have finished. Otherwise the
whole operand is copied first. Likewise a new carry that cannot be written over the old one is copied there afterwards:

    u = u + laplacian(u)      in a loop: each element needs its old neighbours, so every iteration ends in a copy
    before, u = u, new        and so does a carry that moves to another place
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from spmdsim.cost.kernels.accesses import UPDATES, stored_bytes
from spmdsim.cost.kernels.fusion import is_uniform
from spmdsim.cost.kernels.kernel import COMPUTE, Kernel
from spmdsim.ir import Attrs, Block, Op, Value

IN_PLACE = "spmdsim.in_place"


def with_copies(
    block: Block, kernels: list[Kernel], outputs: list[Value], owned: Collection[Value], is_loop: bool
) -> tuple[list[Kernel], list[Value]]:
    """The kernels and the outputs. The block may overwrite what its kernels write, and its `owned` arguments."""
    readers: dict[Value, list[Kernel]] = defaultdict(list)
    makers = {value: kernel for kernel in kernels for value in kernel.writes}
    for kernel in kernels:
        for value in kernel.reads:
            readers[value].append(kernel)
    returned, found = set(outputs), []

    def is_last_reader(kernel: Kernel, value: Value) -> bool:
        return all(other is kernel or kernel.waits_for(other) for other in readers[value])

    taken: set[Value] = set()
    for kernel in kernels:
        for result, (old, *_) in list(kernel.may_overwrite.items()) if _must_overwrite(kernel) else ():
            is_free = (old in makers or old in owned) and old not in returned and old not in taken
            if is_free and (is_uniform(old) or is_last_reader(kernel, old)) and not _is_repeated(kernel, readers):
                taken.add(old)
            elif old in kernel.reads:
                found.append(copy := _copy(old, makers.get(old), kernel.op, kernel.index - 0.5))
                kernel.reads[copy.op.result] = kernel.reads.pop(old)
                kernel.needs.append(copy)
                kernel.may_overwrite[result] = copy.writes
        found.append(kernel)
    outputs = list(outputs)
    for i, (old, new) in enumerate(zip(block.args, outputs) if is_loop else ()):
        maker = makers.get(new)
        if new is old or old not in owned or not (maker or (new in owned and readers[new])):
            continue
        if not maker or _reads_elsewhere(maker, old) or not is_last_reader(maker, old):
            found.append(copy := _copy(new, maker, (maker or readers[new][0]).op, len(kernels)))
            copy.needs += [reader for reader in readers[old] if reader is not maker]
            outputs[i] = copy.op.result
    return found, outputs


def _reads_elsewhere(kernel: Kernel, value: Value) -> bool:
    """Whether it needs other elements of the value than the one that it would overwrite."""
    return value in kernel.reads and not any(value in olds for olds in kernel.may_overwrite.values())


def _is_repeated(kernel: Kernel, readers: Mapping[Value, list[Kernel]]) -> bool:
    """Whether a matmul reads the updated array, and so does a fusion, which XLA has repeat the update on the old."""
    users = readers[kernel.op.results[0]] if kernel.op.name == "dynamic_update_slice" else []
    return any(user.elements for user in users) and any(user.op.name == "dot_general" for user in users)


def _must_overwrite(kernel: Kernel) -> bool:
    return kernel.op.name in UPDATES or kernel.op.name == "while"


def _copy(value: Value, maker: Kernel | None, reason: Op, index: float) -> Kernel:
    op, size = Op("copy", (value,), (value.type,), Attrs(**{IN_PLACE: True}), loc=reason.loc), stored_bytes(value.type)
    reads = {} if is_uniform(value) else {value: size}  # An array of zeros is made again.
    return Kernel([op], COMPUTE, reads, [maker] if maker else [], index, [op.result], size, computed=[op])
