"""The per-device run, watched from outside: it goes on in the background, and hands over the shards that it computes.

A shard is kept only until it is taken. The devices pause when too many are waiting, unless one is wanted that they
have yet to compute. So a long loop needs no more memory than a short one.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from spmdsim.ir import Op, Value
from spmdsim.runtime.elements import Array, kind, widen
from spmdsim.runtime.grid import Group, Process
from spmdsim.runtime.interpreter import Compiler
from spmdsim.runtime.launch import Launch
from spmdsim.runtime.recorder import communicates
from spmdsim.runtime.registry import Frame, Kernel
from spmdsim.runtime.rendezvous import Stopped
from spmdsim.verify.counterparts import Local

_MOST_KEPT_BYTES = 256 << 20
_BYTES_PER_ENTRY = 300
_POLL_SECONDS = 0.02
_VIEWS_OF_MORE = ("dynamic_slice", "slice")

NOTHING, NAN, ZEROS, NUMBERS = range(4)
"""The best that a collective has carried. It carried nothing if it never ran, and infinities count as zeros."""


@dataclass(eq=False)
class Order:
    """For the shards in `local` values. Those of `groups[device]` are handed over together, to so many `takers`."""

    local: Sequence[Local]
    groups: Sequence[Group]
    takers: int


class Devices:
    """`carried` has an entry for each collective of the per-device module."""

    def __init__(self, launch: Launch, orders: Iterable[Order]) -> None:
        self._launch = launch
        self._orders: defaultdict[Value, list[tuple[Order, Local]]] = defaultdict(list)
        for order in orders:
            for local in order.local:
                self._orders[local.value].append((order, local))
        self.carried = {op: NOTHING for op in launch.module.main.body.walk() if communicates(op)}
        self.results: Future[dict[int, list[Any]]] = Future()
        self._kept: defaultdict[Hashable, dict[int, Array]] = defaultdict(dict)
        self._taken: Counter[Hashable] = Counter()
        self._kept_bytes = self._waiting = 0
        self._is_watched = True
        self._change = threading.Condition()

    @contextmanager
    def running(self, inputs: Sequence[Sequence[Any]]) -> Iterator[None]:
        """The devices are stopped at the end, if they have not finished."""
        stop: list[BaseException] = []

        def run() -> None:
            try:
                self.results.set_result(self._launch(inputs, override=self._watched, stop=stop))
            except BaseException as error:
                self.results.set_exception(error)
            self._notify()

        thread = threading.Thread(target=run, name="spmdsim devices", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.append(Stopped())
            self.let_go()
            thread.join()

    def let_go(self) -> None:
        """No more shards will be taken."""
        self._is_watched = False
        self._notify()

    def take(self, order: Order, iterations: tuple[int, ...], taker: Process, *, keep: bool) -> dict[int, Array] | None:
        """The shards of the taker's group in these iterations of the loops. None if the devices ended without them."""
        group = order.groups[taker.id]
        key = order, group[0], iterations
        shards = self._kept[key]
        if len(shards) < len(group) and not self._wait(shards, len(group), taker):
            return None
        if not keep and (order.takers == 1 or self._is_last_taker(key, order.takers)):
            del self._kept[key]
            self._kept_bytes -= len(group) * (shards[group[0]].nbytes + _BYTES_PER_ENTRY)
        return shards

    def _is_last_taker(self, key: Hashable, takers: int) -> bool:
        with self._change:
            self._taken[key] += 1
            return self._taken[key] == takers and bool(self._taken.pop(key))

    def _wait(self, shards: dict[int, Array], count: int, taker: Process) -> bool:
        """Looks again now and then. To be woken by every shard would cost more than computing it."""
        with self._change:
            self._waiting += 1
            self._change.notify_all()
            while len(shards) < count and not self.results.done() and not taker.stop:
                self._change.wait(_POLL_SECONDS)
            self._waiting -= 1
        if taker.stop:
            raise Stopped
        return len(shards) == count

    def _notify(self) -> None:
        with self._change:
            self._change.notify_all()

    def _pause(self, process: Process) -> None:
        with self._change:
            while self._kept_bytes > _MOST_KEPT_BYTES and self._is_watched and not (self._waiting or process.stop):
                self._change.wait(_POLL_SECONDS)

    def _watched(self, op: Op, compiler: Compiler) -> Kernel | None:
        wanted = [(i, self._orders[value]) for i, value in enumerate(op.results) if value in self._orders]
        if not wanted and op not in self.carried:
            return None
        run = self._noting_what_is_carried(op, compiler.kernel(op)) if op in self.carried else compiler.kernel(op)
        kept, copies = self._kept, op.name in _VIEWS_OF_MORE  # A view would keep all of its buffer from being reused.

        def hand_over(frame: Frame, *operands: Any) -> Sequence[Any]:
            process, results = frame[0], run(frame, *operands)
            for i, orders in wanted if self._is_watched else ():
                shard = results[i].copy() if copies else results[i]
                for order, local in orders:
                    kept[order, order.groups[process.id][0], local.iterations(process.iterations)][process.id] = shard
                    self._kept_bytes += shard.nbytes + _BYTES_PER_ENTRY
            if self._kept_bytes > _MOST_KEPT_BYTES:
                self._pause(process)
            return results

        return hand_over

    def _noting_what_is_carried(self, op: Op, run: Kernel) -> Kernel:
        def note(frame: Frame, *operands: Any) -> Any:
            if self.carried[op] < NUMBERS:
                best = max((_worth(x) for x in operands if x is not None), default=NUMBERS)
                with self._change:
                    self.carried[op] = max(self.carried[op], best)
            return run(frame, *operands)

        return note


def _worth(x: Array) -> int:
    """False says as much as True."""
    x = widen(x)
    if kind(x.dtype) == "b" or not x.size or (np.isfinite(x) & (x != 0)).any():
        return NUMBERS
    return NAN if np.isnan(x).all() else ZEROS
