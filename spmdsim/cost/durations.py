"""How long each kernel of a per-device program takes on a machine, with nothing else running.

A kernel that computes takes what its family's model says. Collectives that are launched together are one kernel, and
take what `timing` says of their total size.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from spmdsim.analysis.names import any_layer
from spmdsim.cost import targets
from spmdsim.cost.flops import flops
from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.graph import FEWEST_IN_A_COMMAND_BUFFER, Kernels
from spmdsim.cost.kernels.kernel import HOST, LINKS, Kernel
from spmdsim.cost.kernels.models import heated, load_of
from spmdsim.cost.kernels.models.attention import Attention, Declared
from spmdsim.cost.kernels.models.matmuls import Convolution, Matmul
from spmdsim.cost.kernels.models.solvers import Fft, Solver
from spmdsim.cost.kernels.models.work import Traffic, Work
from spmdsim.cost.kernels.opaque import opaque_name
from spmdsim.cost.targets.target import Price, Target, TargetError
from spmdsim.cost.timing import Pattern, pattern
from spmdsim.cost.topology import Placement
from spmdsim.ir import Op, Value
from spmdsim.records.collective import PAIRWISE, Collective
from spmdsim.sharding.groups import Groups

_READING_AHEAD = 0.75  # Of a collective's time. It is an assumption, and under 1 so that no collective is free.


@dataclass(frozen=True, slots=True)
class _Timed(Work):
    """A kernel whose time the user has given."""

    given: float

    def seconds(self, chip: Target) -> float:
        return self.given

    def is_measured(self, chip: Target) -> bool:
        return True


class Durations:
    """`guesses` names what could not be priced. `prices` are the user's, by the names of kernels."""

    def __init__(
        self,
        kernels: Kernels,
        placement: Placement,
        collectives: Iterable[Collective],
        prices: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(prices, Mapping | None) or not all(isinstance(name, str) for name in prices or ()):
            raise TargetError("kernels= maps the names of kernels to their prices, as in {'flash_*': 2e-3}.")
        self.placement = placement
        self.chip = heated(placement.target, load_of(placement.target, kernels.works()))
        self.guesses: dict[str, None] = {}
        given = [(name, p if callable(p) else targets.price(p, name)) for name, p in (prices or {}).items()]
        self._prices = [*given, *self.chip.kernels]
        self._unused = dict.fromkeys(prices or ())
        self._priced: dict[Kernel, Work] = {}
        self._kernel_flops: dict[Op, float] = {}
        self._collectives: dict[Value, list[Collective]] = defaultdict(list)
        self.kinds: set[str] = set()
        for collective in collectives:
            self.kinds.add(collective.kind)
            self._collectives[kernels.counterpart(collective._op.result)].append(collective)

    @property
    def unpriced(self) -> tuple[str, ...]:
        return *self.guesses, *(f"no kernel is called {name!r}, so its price is not used" for name in self._unused)

    def note(self, what: str, op: Op, guess: str) -> None:
        self.guesses[f"{what} at {any_layer(op.loc.source)} {guess}"] = None

    def collectives(self, kernel: Kernel) -> list[Collective]:
        return [c for op in kernel.ops for c in self._collectives.get(op.result, ())] if kernel.stream == LINKS else []

    def crosses_the_network(self, collective: Collective) -> bool:
        return any(axis.name == "network" for axis in pattern_of(collective, self.placement).busiest)

    def flops(self, op: Op) -> float:
        """An opaque kernel's are known once it has been timed."""
        return self._kernel_flops.get(op) or flops(op)

    def work(self, kernel: Kernel) -> Work | None:
        """What it was priced by, once it has been timed."""
        return self._priced.get(kernel, kernel.work)

    def seconds(self, kernel: Kernel) -> float:
        """Without what its bodies take."""
        if kernel.stream == LINKS:
            return collective_seconds(self.collectives(kernel), self.placement)
        if kernel.stream == HOST:
            return self._transfer(kernel.op)
        work = kernel.work
        if kernel.op.name == "custom_call" and (name := opaque_name(kernel.op)):
            work = self._priced[kernel] = self._opaque(kernel.op, name, work or Work("", Traffic(0)))
        return work.seconds(self.chip) if work else 0.0

    def with_prefetching(
        self, order: Sequence[Kernel], seconds: Mapping[Kernel, float], synchronous: Collection[Kernel]
    ) -> dict[Kernel, float]:
        """The shorter times of the kernels whose weights a TPU has read ahead, while it waited for a collective.

        This is how decoding reaches 85% of the memory's bandwidth, though it stops for two sums in each layer.
        A block is taken to repeat, so that its last collective serves its first weights.
        """
        if not (self.chip.prefetch and synchronous):
            return {}
        shorter, ahead, first = {}, 0.0, next(i for i, kernel in enumerate(order) if kernel in synchronous)
        for kernel in (*order[first:], *order[:first]):
            if kernel in synchronous:
                ahead = min(ahead + _READING_AHEAD * seconds[kernel] / self.chip.memory_seconds(1), self.chip.prefetch)
            elif ahead and type(work := kernel.work) is Matmul and (fetched := min(ahead, work.traffic.cold)):
                rest = Traffic(work.traffic.bytes - fetched)
                shorter[kernel], ahead = dataclasses.replace(work, traffic=rest).seconds(self.chip), ahead - fetched
        return shorter

    def _transfer(self, op: Op) -> float:
        link = self.chip.host
        if link is None:
            self.note("the transfer", op, "takes no time, since the target has no [host] link")
            return 0.0
        return link.latency + stored_bytes(op.result.type) / link.bandwidth

    def _opaque(self, op: Op, name: str, work: Work) -> Work:
        if price := self._price(op, name):
            self._kernel_flops[op] = price.flops
            traffic = work.traffic if price.bytes_accessed is None else Traffic(price.bytes_accessed)
            if price.seconds is None:
                return Declared(work.dtype, traffic, price.flops)
            return _Timed(work.dtype, traffic, price.seconds)
        if isinstance(work, Attention | Declared | Solver):
            self._kernel_flops[op] = work.flops * (work.batch if isinstance(work, Solver) else 1)
        else:
            self.note(f"the kernel {name}", op, "is opaque: only its reads and writes count, until kernels= prices it")
        if isinstance(work, Attention) and work.guess:
            self.note(f"the kernel {name}", op, work.guess)
        return work

    def _price(self, op: Op, name: str) -> Price | None:
        """That of the first pattern that matches. A function is given one device's operands."""
        matching = [(key, price) for key, price in self._prices if key == name or fnmatch.fnmatchcase(name, key)]
        for key, _ in matching:
            self._unused.pop(key, None)
        if not matching:
            return None
        key, price = matching[0]
        if isinstance(price, Price):
            return price
        arrays = [jax.ShapeDtypeStruct(v.shape, v.type.numpy) for v in op.operands if v.type.is_tensor]
        return targets.price(price(*arrays), key)


def launch_seconds(order: Sequence[Kernel], chip: Target) -> float:
    """The host's time to launch a block's kernels. A long enough run of them is one command buffer, a CUDA graph."""
    seconds = 0.0
    launched = (kernel for kernel in order if kernel.work or kernel.stream == LINKS)
    for can_be_buffered, run in itertools.groupby(launched, _can_be_buffered):
        count = len(list(run))
        is_buffered = can_be_buffered and count >= FEWEST_IN_A_COMMAND_BUFFER
        seconds += chip.compute.command_buffer_launch if is_buffered else count * chip.compute.launch
    return seconds


def _can_be_buffered(kernel: Kernel) -> bool:
    return not (kernel.stream == LINKS or kernel.bodies or isinstance(kernel.work, Convolution | Fft | Solver))


def collective_seconds(batch: Sequence[Collective], placement: Placement) -> float:
    """For one launch of them all."""
    size = sum(map(largest_array, batch))
    if len(batch) == 2 and batch[0].kind in PAIRWISE and batch[0]._members != batch[1]._members:
        return _both_ways(batch[0]._members, batch[1]._members, placement).seconds(size / 2)
    return pattern_of(batch[0], placement).seconds(size) if batch else 0.0


@functools.lru_cache(maxsize=64)
def _both_ways(there: Groups, back: Groups, placement: Placement) -> Pattern:
    """The two permutes of a TPU's windowed einsum. They share a link only where the ring is not closed."""
    return pattern("collective_permute", [*there.rows, *back.rows], placement)


def pattern_of(collective: Collective, placement: Placement) -> Pattern:
    kind = "collective_permute" if collective.kind in PAIRWISE else collective.kind
    return _cached_pattern(kind, collective._members, placement)


@functools.lru_cache(maxsize=512)
def _cached_pattern(kind: str, members: Groups, placement: Placement) -> Pattern:
    return pattern(kind, members.rows, placement)


def largest_array(collective: Collective) -> int:
    """The bytes of its operand or its result, on one device."""
    return collective.filled_bytes * (collective.group_size if collective.kind == "reduce_scatter" else 1)
