"""The buffers of one device, and when each is in use. XLA: `copy_insertion.cc` and `buffer_assignment.cc`.

A buffer is in use from the start of the kernel that writes it to the end of the last that reads it. An elementwise
kernel, an update, an all-reduce and a loop write over an operand that dies there. With 4 MiB in each array:

    h = x @ w        x w h       12 MiB
    t = h * x        x w t       12 MiB   in h's buffer
    u = t @ w        x w t u     16 MiB   the peak

Some buffers are reserved. Arguments and results have theirs for the whole program, and a loop's carries while they
hold a value. A result goes in a donated argument's buffer, and a new carry in the old one's, if the old value is dead
by then. Otherwise it is made elsewhere and copied, a result as soon as its home is free. Until a result is made,
its buffer can hold temporaries, where XLA allows it.
"""

from __future__ import annotations

import bisect
import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from spmdsim.cost.kernels.graph import Kernels
from spmdsim.cost.kernels.kernel import Kernel
from spmdsim.cost.overlap import Moments
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.types import tensor

_LOOSEST_FIT = 2  # A result's buffer is kept for temporaries of at least half its size.
_TRIES = 8


@dataclass(eq=False, slots=True)
class Buffer:
    """In use from step `first` to step `last`, both included. `values` has what it holds, each with its first step."""

    size: int
    first: int
    last: int
    values: list[tuple[int, Value]]
    reserved: bool = False
    pauses: tuple[range, ...] = ()
    """The steps of a loop at which the old carry is dead and the new one is not made yet. Others can use it then."""

    def value_at(self, step: int) -> Value:
        return next((value for since, value in reversed(self.values) if since <= step), self.values[-1][1])


class Assignment:
    """A step is the start of a kernel. A loop's body has its steps once, after that of the loop itself."""

    def __init__(
        self, kernels: Kernels, moments: Mapping[Block, Moments], donated: Collection[Value], lends_results: bool
    ) -> None:
        self._kernels, self._moments = kernels, moments
        self.steps: list[Op] = []
        self.buffers: list[Buffer] = []
        self.last_reader: dict[Value, Op] = {}
        self._last_use: dict[Value, int] = {}
        main = kernels.module.main.body
        arguments = {value: self._new(value) for value in main.args if value not in kernels.on_host}
        self.results = self._run_main(main, arguments, donated, lends_results)

    @property
    def _now(self) -> int:
        return len(self.steps) - 1

    def _new(self, value: Value) -> Buffer:
        self.buffers.append(Buffer(self._kernels.room(value.type), self._now, self._now, [(self._now, value)]))
        return self.buffers[-1]

    def _run_main(
        self, main: Block, arguments: dict[Value, Buffer], donated: Collection[Value], lends_results: bool
    ) -> list[Buffer]:
        """Gives the buffers that are set aside for results."""
        donors = {value: buffer for value, buffer in arguments.items() if value in donated}
        for buffer in arguments.values():
            buffer.reserved = True
        outputs = self._run(main, dict(donors))
        kept = set(outputs)
        spare: dict[int, list[Buffer]] = defaultdict(list)
        for donor in sorted(donors.values(), key=lambda buffer: -buffer.last):
            spare[donor.size] += [] if donor in kept else [donor]
        results: list[Buffer] = []
        seen: set[Buffer] = set()
        for value, made in sorted(zip(main.returns, outputs), key=lambda pair: pair[1].first if pair[1] else self._now):
            if value in self._kernels.on_host or (made and made.reserved and made not in seen):
                seen.update([made] if made else [])
                continue
            made = self._new(value) if made is None or made in seen else made
            seen.add(made)
            if spare[made.size]:
                self._move_into(home := spare[made.size].pop(), made)
                made.last = min(made.last, max(home.last, self._last_use.get(made.values[-1][1], self._now)))
            else:
                results.append(made)
        if lends_results:
            self._lend(results)
        for buffer in (*arguments.values(), *results):
            buffer.first, buffer.last, buffer.pauses = -1, self._now, ()
        return results

    def _run(self, block: Block, owned: dict[Value, Buffer]) -> list[Buffer | None]:
        """Gives the buffer of each value that the block returns, or None for one that the block does not own."""
        graph = self._kernels.graphs[block]
        uses = Counter(value for kernel in graph.kernels for value in (*kernel.reads, *kernel.writes))
        uses.update(graph.outputs)
        for kernel, begins in self._moments[block]:
            if begins:
                self._begin(kernel, owned, uses)
                continue
            now, op = self._now, kernel.ops[0]
            for value in (*kernel.reads, *kernel.writes):
                uses[value] -= 1
                self.last_reader[value], self._last_use[value] = op, now
                if not uses[value] and value in owned:
                    owned.pop(value).last = now
        outputs = [owned.get(value) for value in graph.outputs]
        for buffer in filter(None, outputs):
            buffer.last = self._now
        return outputs

    def _begin(self, kernel: Kernel, owned: dict[Value, Buffer], uses: Mapping[Value, int]) -> None:
        self.steps.append(kernel.ops[0])
        for value in kernel.writes:
            size = self._kernels.room(value.type)
            dying = [
                v for v in kernel.may_overwrite.get(value, ()) if uses[v] == 1 and v in owned and v in kernel.reads
            ]
            if fitting := [old for old in dying if owned[old].size == size]:
                buffer = owned[value] = owned.pop(max(fitting, key=lambda old: owned[old].reserved))
                buffer.values += [] if buffer.reserved else [(self._now, value)]
            else:
                owned[value] = self._new(value)
        if self._kernels.platform == "gpu" and kernel.work and (size := kernel.work.workspace):
            self._new(Op("workspace", (), (tensor((size,), "ui8"),), loc=kernel.op.loc).result)
        for body in kernel.bodies:
            self._run_body(kernel.op, body, [owned.get(result) for result in kernel.op.results])

    def _run_body(self, op: Op, body: Block, homes: list[Buffer | None]) -> None:
        """What a body returns belongs in the buffers of the op's results. In a loop, those start with the carries."""
        if op.name == "while" and body is op.regions[0]:
            self._run(body, {})
            return
        carries = {given: home for given, home in zip(body.args, homes) if home and op.name == "while"}
        was_reserved = [(home, home.reserved) for home in homes if home]
        for home, _ in was_reserved:
            home.reserved = True
        for place, made in zip(homes, self._run(body, carries)):
            if place and made and not made.reserved:
                if op.name == "while" and made.values[-1][0] > place.last + 1:
                    place.pauses += (range(place.last + 1, made.values[-1][0]),)
                self._move_into(place, made)
        for home, reserved in was_reserved:
            home.reserved = reserved

    def _move_into(self, home: Buffer, made: Buffer) -> None:
        """Has the last value in `made` written straight to its home, if that is free by then."""
        born = made.values[-1][0]
        if home.last < born:
            made.last = born if born > made.first else made.first - 1

    def _lend(self, results: Iterable[Buffer]) -> None:
        """Puts temporaries in the smallest result's buffer that is free for as long as they live."""
        free = sorted((result.size, result.first, number) for number, result in enumerate(results))
        lent: list[tuple[int, tuple[int, int, int]]] = []
        for buffer in self.buffers if free else ():
            while lent and lent[0][0] < buffer.first:
                bisect.insort(free, heapq.heappop(lent)[1])
            if buffer.reserved or not buffer.first <= buffer.last < self._now:
                continue
            start = bisect.bisect(free, (buffer.size, buffer.last + 1))
            for index, (size, needed_at, _) in enumerate(free[start : start + _TRIES], start):
                if needed_at > buffer.last and size <= _LOOSEST_FIT * buffer.size:
                    heapq.heappush(lent, (buffer.last, free.pop(index)))
                    buffer.last = buffer.first - 1
                    break
