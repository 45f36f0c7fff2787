"""An order for a block's kernels in which values die early. XLA: `hlo_memory_scheduler.cc`.

The per-device program lists its ops in the order in which the results need them. Taken literally, that would keep
every activation until its weight's gradient is wanted, at the very end of a training step. So XLA also tries a greedy
order, which always runs the ready kernel that frees the most bytes beyond those it writes, and keeps the better one.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.remembered import remembered
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.graph import Graph, kernels_of
from spmdsim.cost.kernels.kernel import Kernel
from spmdsim.ir import Block, Value


@remembered
def frugal_orders(prediction: Prediction) -> dict[Block, list[Kernel]]:
    """The order for each block. A block comes after those inside it."""
    return {block: _frugal_order(graph) for block, graph in kernels_of(prediction).graphs.items()}


def _frugal_order(graph: Graph) -> list[Kernel]:
    sizes = {value: stored_bytes(value.type) for kernel in graph.kernels for value in kernel.writes}
    mortal = sizes.keys() - graph.outputs
    readers: dict[Value, list[Kernel]] = {value: [] for value in mortal}
    for kernel in graph.kernels:
        for value in kernel.reads:
            if value in readers:
                readers[value].append(kernel)
    orders = _greedy(graph.kernels, sizes, readers), graph.kernels
    return min(orders, key=lambda order: _peak(order, sizes, readers))


class Budget:
    """Follows a block's bytes while it is scheduled from its end, and allows `slack` more than the `order` needs.

    Going backward, a value comes alive where its last reader ends, and dies where its writer begins. The kernel whose
    turn it is in that order is always allowed, so that there is a way on.
    """

    def __init__(self, order: list[Kernel], outputs: Iterable[Value], slack: int) -> None:
        self._sizes = {value: stored_bytes(value.type) for kernel in order for value in kernel.writes}
        self._start(order, outputs)
        between, during = [], []
        for kernel in reversed(order):
            between.append(self._bytes)
            self.end(kernel)
            during.append(self._bytes)
            self.begin(kernel)
        still_to_come = itertools.accumulate(reversed(during), max)
        most = max(during, default=0) + slack
        self._allowed = {k: most - (peak - now) for k, peak, now in zip(order, still_to_come, reversed(between))}
        self._start(order, outputs)

    def _start(self, order: list[Kernel], outputs: Iterable[Value]) -> None:
        self._left, self._begun = list(order), set[Kernel]()
        self._alive = self._sizes.keys() & outputs
        self._bytes = sum(self._sizes[value] for value in self._alive)

    def _new(self, kernel: Kernel) -> set[Value]:
        return {value for value in kernel.reads if value in self._sizes and value not in self._alive}

    def allows(self, kernel: Kernel) -> bool:
        turn, growth = self._left[-1], sum(self._sizes[value] for value in self._new(kernel))
        return kernel is turn or not growth or self._bytes + growth <= self._allowed[turn]

    def end(self, kernel: Kernel) -> None:
        new = self._new(kernel)
        self._alive |= new
        self._bytes += sum(self._sizes[value] for value in new)

    def begin(self, kernel: Kernel) -> None:
        dead = self._alive.intersection(kernel.writes)
        self._alive -= dead
        self._bytes -= sum(self._sizes[value] for value in dead)
        self._begun.add(kernel)
        while self._left and self._left[-1] in self._begun:
            self._left.pop()


def _greedy(kernels: list[Kernel], sizes: dict[Value, int], readers: dict[Value, list[Kernel]]) -> list[Kernel]:
    """Of kernels that free as much, the one with more users goes first, and then the one that became ready last."""
    users: dict[Kernel, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        for need in kernel.needs:
            users[need].append(kernel)
    missing = {kernel: len(kernel.needs) for kernel in kernels}
    left = {value: len(reading) for value, reading in readers.items()}
    ready: list[tuple[float, int, int, Kernel]] = []
    clock = itertools.count()

    def offer(kernel: Kernel) -> None:
        made = sum(sizes[value] for value in kernel.writes)
        freed = sum(sizes[value] for value in kernel.reads if left.get(value) == 1)
        growth = made - freed if made > 8 else -float("inf")  # Scalars go at once.
        heapq.heappush(ready, (growth, -len(users[kernel]), -next(clock), kernel))

    for kernel in kernels:
        if not kernel.needs:
            offer(kernel)
    order = []
    while ready:
        kernel = heapq.heappop(ready)[-1]
        if missing.pop(kernel, None) is None:  # It was offered again, and has run.
            continue
        order.append(kernel)
        improved: list[Kernel] = []
        for value in kernel.reads:
            if value in left:
                left[value] -= 1
                improved += readers[value] if left[value] == 1 else ()
        for user in users[kernel]:
            missing[user] -= 1
        for other in dict.fromkeys(users[kernel] + improved):
            if missing.get(other) == 0:
                offer(other)
    return order


def _peak(order: Iterable[Kernel], sizes: dict[Value, int], readers: dict[Value, list[Kernel]]) -> int:
    read: Counter[Value] = Counter()
    live = peak = 0
    for kernel in order:
        for value in kernel.writes:
            live += sizes[value]
        peak = max(peak, live)
        for value in kernel.reads:
            if value in readers:
                read[value] += 1
                live -= sizes[value] if read[value] == len(readers[value]) else 0
    return peak
