"""When each kernel of a block runs, with collectives hidden behind compute. XLA: `latency_hiding_scheduler.cc`.

A device has three streams, and each does one thing at a time: compute, the links, and the link to the host. As in XLA,
the block is scheduled from its end to its start, so that a gather begins just early enough for its user:

    compute   | x @ w1      | h @ w2      |          | y + b |
    links           | gather w2 |         | all-reduce |
                                           ^ exposed: nothing is ready to compute

Going backward, a free stream takes the kernel that has the most communication before it, since that is the least
likely to be hidden otherwise. Among equals, what a collective sends is made just before it, so weights' gradients can
wait for the end of the step. Both keep values alive for long, so a `Budget` may hold a kernel back.

A synchronous collective takes the compute stream as well as the links. Beside any other, a GPU's kernels run more
slowly, since the collective is a kernel too and takes some of the cores. What they lose is exposed as well.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from spmdsim.cost.kernels.kernel import COMPUTE, HOST, LINKS, Kernel
from spmdsim.cost.ordering import Budget

Moments = list[tuple[Kernel, bool]]
"""Each kernel twice, in the order of time: with True as it begins, and with False as it ends."""


@dataclass
class Overlap:
    seconds: float = 0.0
    moments: Moments = field(default_factory=list)
    starts: dict[Kernel, float] = field(default_factory=dict)
    waits: dict[Kernel, float] = field(default_factory=dict)
    """How long the compute stream stands still for each collective or transfer."""
    slowdowns: dict[Kernel, float] = field(default_factory=lambda: defaultdict(float))
    """What each kernel loses to the collectives beside it, and what each collective takes from those kernels."""


def one_at_a_time(order: Sequence[Kernel]) -> Moments:
    return [(kernel, begins) for kernel in order for begins in (True, False)]


def in_order(order: Sequence[Kernel], seconds: Mapping[Kernel, float]) -> Overlap:
    """What runs without that scheduler: nothing overlaps."""
    found = Overlap(moments=one_at_a_time(order), waits={k: seconds[k] for k in order if k.stream != COMPUTE})
    for kernel in order:
        found.starts[kernel] = found.seconds
        found.seconds += seconds[kernel]
    return found


def overlap(
    order: Sequence[Kernel],
    seconds: Mapping[Kernel, float],
    occupies: Mapping[Kernel, Collection[str]],
    slowdown: float,
    budget: Budget | None,
) -> Overlap:
    """`occupies` has the other streams that must be free while a loop, or a synchronous collective, runs.

    `slowdown` is the share of its speed that a kernel loses beside a collective.
    """
    return _Scheduler(order, seconds, occupies, slowdown, budget).run()


class _Scheduler:
    """Time runs backward in here: `now` is how long before the end of the block."""

    def __init__(
        self,
        order: Sequence[Kernel],
        seconds: Mapping[Kernel, float],
        occupies: Mapping[Kernel, Collection[str]],
        slowdown: float,
        budget: Budget | None,
    ) -> None:
        self.seconds, self.occupies, self.slowdown, self.budget = seconds, occupies, slowdown, budget
        self.users = Counter(need for kernel in order for need in kernel.needs)
        self.rank: dict[Kernel, tuple[float, int, Kernel]] = {}
        depth: dict[Kernel, float] = {}
        sent = {need for kernel in order if kernel.stream == LINKS for need in kernel.needs}
        for position, kernel in enumerate(order):
            before = max([depth[need] for need in kernel.needs], default=0.0)
            communicates = kernel.stream != COMPUTE or occupies.get(kernel)
            depth[kernel] = before + seconds[kernel] if communicates else before
            lateness = position + len(order) if kernel in sent else position
            self.rank[kernel] = -depth[kernel], -lateness, kernel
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
            if kernel := self._take(COMPUTE):
                self._compute(kernel)
            elif self.flying:
                self._wait()
            else:  # The loop that the links were kept for has no room yet.
                self._launch(yields=False)
        found = self.found
        found.seconds = self.now
        found.moments.reverse()
        found.starts = {kernel: self.now - before_end for kernel, before_end in found.starts.items()}
        return found

    def _offer(self, kernel: Kernel) -> None:
        heapq.heappush(self.ready[COMPUTE if kernel in self.occupies else kernel.stream], self.rank[kernel])

    def _launch(self, taken: Collection[str] = (), yields: bool = True) -> None:
        """A loop that communicates competes for the links like a collective."""
        computing = self.ready[COMPUTE]
        for stream in (LINKS, HOST):
            waiting = self.ready[stream]
            if not waiting or stream in self.flying or stream in taken:
                continue
            if yields and computing and computing[0] < waiting[0] and stream in self.occupies.get(computing[0][-1], ()):
                continue
            if kernel := self._take(stream):
                self.flying[stream] = self.now + self.seconds[kernel], kernel

    def _take(self, stream: str) -> Kernel | None:
        """The first of a stream's ready kernels that can end now."""
        ready, blocked = self.ready[stream], []
        while ready and not self._can_end(ready[0][-1]):
            blocked.append(heapq.heappop(ready))
        kernel = heapq.heappop(ready)[-1] if ready else None
        for entry in blocked:
            heapq.heappush(ready, entry)
        if kernel:
            self.found.moments.append((kernel, False))
            if self.budget:
                self.budget.end(kernel)
        return kernel

    def _can_end(self, kernel: Kernel) -> bool:
        has_its_streams = self.flying.keys().isdisjoint(self.occupies.get(kernel, ()))
        return has_its_streams and (self.budget is None or self.budget.allows(kernel))

    def _compute(self, kernel: Kernel) -> None:
        left = self.seconds[kernel]
        while left:
            loss = self.slowdown if LINKS in self.flying else 0.0
            needed = left / (1 - loss)
            landing = self.flying[stream := self._first_free()][0] - self.now if self.flying else needed + 1
            if loss:
                for each in (kernel, self.flying[LINKS][1]):
                    self.found.slowdowns[each] += loss * min(needed, landing)
            if needed < landing:
                self.now += needed
                break
            left = max(left - landing * (1 - loss), 0.0)
            self._land(stream)
            self._launch(self.occupies.get(kernel, ()))
        if kernel.stream != COMPUTE:
            self.found.waits[kernel] = self.seconds[kernel]
        self._begin(kernel)

    def _wait(self) -> None:
        stream = self._first_free()
        end, kernel = self.flying[stream]
        self.found.waits[kernel] = self.found.waits.get(kernel, 0.0) + end - self.now
        self._land(stream)

    def _first_free(self) -> str:
        return min(self.flying, key=lambda stream: self.flying[stream][0])

    def _land(self, stream: str) -> None:
        self.now, kernel = self.flying.pop(stream)
        self._begin(kernel)

    def _begin(self, kernel: Kernel) -> None:
        self.found.moments.append((kernel, True))
        self.found.starts[kernel] = self.now
        if self.budget:
            self.budget.begin(kernel)
        for need in kernel.needs:
            self.users[need] -= 1
            if not self.users[need]:
                self._offer(need)
