"""How long each kernel of a per-device program takes on a machine, with nothing else running.

A kernel pays for its launch, and then takes the longer of its arithmetic and its reads and writes. Collectives that
are launched together are one kernel, and take what `timing` says of their total size.
"""

from __future__ import annotations

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from spmdsim.analysis.names import any_layer
from spmdsim.cost import targets
from spmdsim.cost.flops import flops, ragged_groups, vector_work
from spmdsim.cost.fusion import FUSING, stored_bytes
from spmdsim.cost.kernel_work import widest_operand, work_of
from spmdsim.cost.kernels import HOST, LINKS, Kernel
from spmdsim.cost.opaque import opaque_name
from spmdsim.cost.targets.target import Price, TargetError
from spmdsim.cost.timing import Pattern, pattern
from spmdsim.cost.topology import Placement
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.collective import PAIRWISE, Collective
from spmdsim.sharding.groups import Groups

_LIGHT = 1 << 18  # A kernel that moves fewer bytes is all launch, whatever it computes.


class Durations:
    """`guesses` names what could not be priced. `prices` are the user's, by the names of kernels."""

    def __init__(
        self, placement: Placement, collectives: Iterable[Collective], prices: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(prices, Mapping | None) or not all(isinstance(name, str) for name in prices or ()):
            raise TargetError("kernels= maps the names of kernels to their prices, as in {'flash_*': 2e-3}.")
        self.placement, self.chip = placement, placement.target
        self.guesses: dict[str, None] = {}
        given = [(name, p if callable(p) else targets.price(p, name)) for name, p in (prices or {}).items()]
        self._prices = [*given, *self.chip.kernels]
        self._unused = dict.fromkeys(prices or ())
        self._kernel_flops: dict[Op, float] = {}
        self._collectives: dict[Op, list[Collective]] = defaultdict(list)
        for collective in collectives:
            self._collectives[collective._op].append(collective)

    @property
    def unpriced(self) -> tuple[str, ...]:
        return *self.guesses, *(f"no kernel is called {name!r}, so its price is not used" for name in self._unused)

    def note(self, what: str, op: Op, guess: str) -> None:
        self.guesses[f"{what} at {any_layer(op.loc.source)} {guess}"] = None

    def collectives(self, kernel: Kernel) -> list[Collective]:
        return [c for op in kernel.ops for c in self._collectives.get(op, ())] if kernel.stream == LINKS else []

    def flops(self, op: Op) -> float:
        """An opaque kernel's are known once it has been timed."""
        return self._kernel_flops.get(op) or flops(op)

    def seconds(self, kernel: Kernel, stored: Collection[Value]) -> float:
        """Without what its bodies take. `stored` has the values that the kernels of its block write."""
        if kernel.stream == LINKS:
            batch = self.collectives(kernel)
            return pattern_of(batch[0], self.placement).seconds(sum(map(largest_array, batch))) if batch else 0.0
        op, chip, traffic = kernel.op, self.chip, kernel.traffic
        if kernel.stream == HOST:
            return self._transfer(op)
        if op.name in MATMULS:
            return self._matmul(kernel)
        if op.name == "custom_call" and (name := opaque_name(op)):
            return self._opaque(kernel, name)
        if not traffic or (op.name == "select" and ragged_groups(op.result) > 1):
            return 0.0
        arithmetic = (
            vector_work(kernel.ops, stored) / chip.vector_flops if traffic > _LIGHT and op.name in FUSING else 0
        )
        return chip.compute.startup + max(chip.memory_seconds(traffic) / chip.compute.fusion_efficiency, arithmetic)

    def _transfer(self, op: Op) -> float:
        link = self.chip.host
        if link is None:
            self.note("the transfer", op, "takes no time, since the target has no [host] link")
            return 0.0
        return link.latency + stored_bytes(op.result.type) / link.bandwidth

    def _matmul(self, kernel: Kernel) -> float:
        element = min((value.type.dtype for value in kernel.op.operands[:2]), key=self.chip.matmul_rate)
        traffic = kernel.written + sum(size / ragged_groups(value) for value, size in kernel.reads.items())
        return self.chip.matmul_seconds(flops(kernel.op), traffic, element) if traffic else 0.0

    def _opaque(self, kernel: Kernel, name: str) -> float:
        op, chip = kernel.op, self.chip
        if price := self._price(op, name):
            self._kernel_flops[op] = price.flops
            traffic = kernel.traffic if price.bytes_accessed is None else price.bytes_accessed
            return (
                chip.matmul_seconds(price.flops, traffic, widest_operand(op))
                if price.seconds is None
                else price.seconds
            )
        work = work_of(op)
        if work is None:
            self.note(f"the kernel {name}", op, "is opaque: only its reads and writes count, until kernels= prices it")
            return chip.compute.startup + chip.memory_seconds(kernel.traffic)
        if work.guess:
            self.note(f"the kernel {name}", op, work.guess)
        self._kernel_flops[op] = work.flops
        seconds = chip.matmul_seconds(work.flops, work.bytes_accessed or kernel.traffic, work.element)
        if work.is_attention:
            return max(seconds, work.flops / chip.matmul_rate(work.element) / chip.compute.attention_efficiency)
        return seconds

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


def pattern_of(collective: Collective, placement: Placement) -> Pattern:
    kind = "collective_permute" if collective.kind in PAIRWISE else collective.kind
    return _cached_pattern(kind, collective._members, placement)


@functools.lru_cache(maxsize=512)
def _cached_pattern(kind: str, members: Groups, placement: Placement) -> Pattern:
    return pattern(kind, members.rows, placement)


def largest_array(collective: Collective) -> int:
    """The bytes of its operand or its result, on one device."""
    return collective.filled_bytes * (collective.group_size if collective.kind == "reduce_scatter" else 1)
