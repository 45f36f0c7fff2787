"""When each kernel of a block runs, with collectives hidden behind compute. XLA: `latency_hiding_scheduler.cc`.

A device has three streams, and each does one thing at a time: compute, the links, and the link to the host. As in XLA,
the block is scheduled from its end to its start, so that a gather begins just early enough for its user:

    compute   | x @ w1      | h @ w2      |          | y + b |
    links           | gather w2 |         | all-reduce |
                                           ^ exposed: nothing is ready to compute

Going backward, a free stream takes the kernel that has the most communication before it, since that is the least
likely to be hidden otherwise. This can keep values alive for long.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from spmdsim.cost.kernels.kernel import COMPUTE, HOST, LINKS, Kernel

Moments = list[tuple[Kernel, bool]]
"""Each kernel twice, in the order of time: with True as it begins, and with False as it ends."""


@dataclass
class Overlap:
    seconds: float = 0.0
    moments: Moments = field(default_factory=list)
    starts: dict[Kernel, float] = field(default_factory=dict)
    exposed: dict[Kernel, float] = field(default_factory=dict)
    """How long the compute stream waits for each collective or transfer."""


def one_at_a_time(order: Sequence[Kernel]) -> Moments:
    return [(kernel, begins) for kernel in order for begins in (True, False)]


def overlap(
    order: Sequence[Kernel], seconds: Mapping[Kernel, float], occupies: Mapping[Kernel, Collection[str]]
) -> Overlap:
    """`occupies` has the other streams that a loop's body uses. They must be free for the whole loop."""
    return _Scheduler(order, seconds, occupies).run()


class _Scheduler:
    """Time runs backward in here: `now` is how long before the end of the block."""

    def __init__(
        self,
        order: Sequence[Kernel],
        seconds: Mapping[Kernel, float],
        occupies: Mapping[Kernel, Collection[str]],
    ) -> None:
        self.seconds, self.occupies = seconds, occupies
        self.users = Counter(need for kernel in order for need in kernel.needs)
        self.rank: dict[Kernel, tuple[float, int, Kernel]] = {}
        depth: dict[Kernel, float] = {}
        for position, kernel in enumerate(order):
            before = max([depth[need] for need in kernel.needs], default=0.0)
            communicates = kernel.stream != COMPUTE or occupies.get(kernel)
            depth[kernel] = before + seconds[kernel] if communicates else before
            self.rank[kernel] = -depth[kernel], -position, kernel
        self.ready: dict[str, list[tuple[float, int, Kernel]]] = {COMPUTE: [], LINKS: [], HOST: []}
        self.flying: dict[str, tuple[float, Kernel]] = {}  # For a busy stream, when it will be free and of what.
        self.now = 0.0
        self.found = Overlap()
        for kernel in order:
            if not self.users[kernel]:
                self._offer(kernel)

    def run(self) -> Overlap:
        while self.flying or any(self.ready.values()):
            self._launch()
            if kernel := self._next_compute():
                self._compute(kernel)
            elif self.flying:
                self._wait()
        found = self.found
        found.seconds = self.now
        found.moments.reverse()
        found.starts = {kernel: self.now - before_end for kernel, before_end in found.starts.items()}
        return found

    def _offer(self, kernel: Kernel) -> None:
        heapq.heappush(self.ready[kernel.stream], self.rank[kernel])

    def _launch(self, taken: Collection[str] = ()) -> None:
        """A loop that communicates competes for the links like a collective."""
        computing = self.ready[COMPUTE]
        for stream in (LINKS, HOST):
            waiting = self.ready[stream]
            if not waiting or stream in self.flying or stream in taken:
                continue
            if computing and computing[0] < waiting[0] and stream in self.occupies.get(computing[0][-1], ()):
                continue
            kernel = heapq.heappop(waiting)[-1]
            self.flying[stream] = self.now + self.seconds[kernel], kernel
            self.found.moments.append((kernel, False))

    def _next_compute(self) -> Kernel | None:
        ready, blocked = self.ready[COMPUTE], []
        while ready and not self.flying.keys().isdisjoint(self.occupies.get(ready[0][-1], ())):
            blocked.append(heapq.heappop(ready))
        kernel = heapq.heappop(ready)[-1] if ready else None
        for entry in blocked:
            heapq.heappush(ready, entry)
        return kernel

    def _compute(self, kernel: Kernel) -> None:
        end = self.now + self.seconds[kernel]
        self.found.moments.append((kernel, False))
        while self.flying and self.flying[stream := self._first_free()][0] <= end:
            self._land(stream)
            self._launch(self.occupies.get(kernel, ()))
        self.now = end
        self._begin(kernel)

    def _wait(self) -> None:
        stream = self._first_free()
        end, kernel = self.flying[stream]
        self.found.exposed[kernel] = self.found.exposed.get(kernel, 0.0) + end - self.now
        self._land(stream)

    def _first_free(self) -> str:
        return min(self.flying, key=lambda stream: self.flying[stream][0])

    def _land(self, stream: str) -> None:
        self.now, kernel = self.flying.pop(stream)
        self._begin(kernel)

    def _begin(self, kernel: Kernel) -> None:
        self.found.moments.append((kernel, True))
        self.found.starts[kernel] = self.now
        for need in kernel.needs:
            self.users[need] -= 1
            if not self.users[need]:
                self._offer(need)
