"""What became of each value of the user's program on the way to propagation. `verify` follows it.

    y = x / 3      is copied, with its calls inlined, and is later replaced by      y' = x * 0.333

The passes make these tables for their own work. They are only kept here, which costs a prediction nothing.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spmdsim.ir import Module, Op, Value

Calls = tuple[Op, ...]
"""The calls that lead from the entry function to another, outermost first."""


class Share(NamedTuple):
    """Copies of `values` of a loop's body that serve some of its `trips`. `loop` is the origin of that loop."""

    loop: Op | None
    trips: range
    values: Mapping[Value, Value]


class Instance(NamedTuple):
    """A value that stands for another only in some `trips` of the loops around that one, which go by their origins.

    If it is still in such a loop, the k-th trip of the new loop is the k-th of those trips.
    """

    value: Value
    trips: Mapping[Op | None, range]

    def within(self, share: Share) -> Instance:
        """From the trips of the loop that the share lies in, to those of the loop that it was copied from."""
        own = self.trips.get(share.loop, range(len(share.trips)))
        return Instance(self.value, {**self.trips, share.loop: share.trips[own.start : own.stop : own.step]})


@dataclass(eq=False)
class Lineage:
    """`copies[calls][value]` is the first copy of a value of `written`. Each of `replacements` is a later step.

    Each of `splits` divides all the trips of a loop that was pipelined or unrolled.
    """

    written: Module | None = None
    copies: Mapping[Calls, Mapping[Value, Value]] = field(default_factory=dict)
    replacements: list[Mapping[Value, Value]] = field(default_factory=list)
    splits: list[Sequence[Share]] = field(default_factory=list)

    def latest(self, copy: Value) -> Value:
        """The value that is equal to a first copy after all the passes. It may be one that they removed."""
        for replaced in self.replacements:
            while copy in replaced:
                copy = replaced[copy]
        return copy

    def instances(self, value: Value, remaining: Container[Value]) -> list[Instance]:
        """Those of the `remaining` values that between them stand for this one in every trip, or else none."""
        value = self.latest(value)
        if value in remaining:
            return [Instance(value, {})]
        for split in self.splits:
            if all(value in share.values for share in split):
                found = [self.instances(share.values[value], remaining) for share in split]
                if all(found):
                    return [instance.within(share) for share, some in zip(split, found) for instance in some]
        return []
