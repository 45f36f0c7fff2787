"""Which collective of the finished program each one of the plan became.

A later pass keeps the op that a collective was made for, and its reason. So most are matched by those:

    all_reduce over data, for the dot at model.py:9      became      reduce_scatter over data, for the same dot

One that has no match was either merged into its neighbour, as two all-reduces are before their sum, or removed.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from spmdsim.ir import Module, Op, dataflow
from spmdsim.ir.ops import POINTWISE
from spmdsim.records.collective import Collective, Collectives

_MERGING = ("reassociate", "fold")
_ON_THE_WAY = POINTWISE | {"reshape", "pad", "slice", "dynamic_slice"}
_STEPS = 8


class Kinship(NamedTuple):
    became: list[list[int]]
    """For each collective of the plan, the places of those in the finished program. Empty if it was removed."""
    merged: set[int]
    """Those of the plan that live on only in another's."""

    def came_from(self, count: int) -> list[list[int]]:
        earlier: list[list[int]] = [[] for _ in range(count)]
        for place in sorted(range(len(self.became)), key=self.merged.__contains__):
            for later in self.became[place]:
                earlier[later].append(place)
        return earlier


def kinship(module: Module, plan: Collectives, finished: Collectives) -> Kinship:
    """`module` is the plan's."""
    became: list[list[int]] = [[] for _ in plan]
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for place, c in enumerate(plan):
        alike[_purpose(c)].append(place)
    for later, c in enumerate(finished):
        if places := alike[_purpose(c)]:
            became[min(places, key=lambda place: (*_unlikeness(plan[place], c), len(became[place])))].append(later)
    place_of = {c._op: place for place, c in enumerate(plan)}
    merged: set[int] = set()
    if all(became):
        return Kinship(became, merged)
    users = dataflow.users(module.main.body)
    for place in [place for place, later in enumerate(became) if not later]:
        op = plan[place]._op
        readers = (place_of[user] for user in users.get(op.operands[0], ()) if user in place_of)
        heirs = [later for twin in readers if plan[twin] == plan[place] for later in became[twin]]
        nearby = (later for other in _neighbours(op, users) if other in place_of for later in became[place_of[other]])
        heirs += (later for later in nearby if _is_merger(finished[later]))
        if heirs:
            became[place], merged = heirs[:1], merged | {place}
    return Kinship(became, merged)


def _purpose(c: Collective) -> Hashable:
    return c._op.origin or c.source, c.why and dataclasses.replace(c.why, passes=())


def _is_merger(c: Collective) -> bool:
    return c.why is not None and any(name.startswith(_MERGING) for name in c.why.passes)


def _unlikeness(earlier: Collective, later: Collective) -> tuple[bool, ...]:
    is_rewritten = bool(later.why and later.why.passes)
    return (
        not set(earlier.axes) & set(later.axes),
        earlier.kind != later.kind and not (is_rewritten and earlier.kind == "all_reduce"),
        (earlier.axes, earlier.shape) != (later.axes, later.shape) and not is_rewritten,
    )


def _neighbours(start: Op, users: dataflow.Users) -> Iterator[Op]:
    """The ops that light arithmetic joins it to, nearest first."""
    seen, front = {start}, [start]
    for _ in range(_STEPS):
        reached = [user for op in front for result in op.results for user in users.get(result, ()) if user]
        reached += [value.op for op in front if op is not start for value in op.operands if value.op]
        fresh = [op for op in dict.fromkeys(reached) if op not in seen]
        seen.update(fresh)
        yield from fresh
        front = [op for op in fresh if op.name in _ON_THE_WAY]
