"""Choosing among the methods that apply, by trying each.

Batching and counted dimensions always win, in that order. The others are each run once on a draft
that is thrown away, with whatever is left inside a group simply replicated. The one whose largest
op needs least memory wins, and of equals the one that sends least. For `table[1024@x, 64]` and
`indices[16@x]` on four devices:

    split the listed dimension       gathers the table, whose all-gather then holds 320 KiB
    split the looked-up dimension    gathers the indices, and holds 68 KiB in the gather itself

XLA: GatherPartitionMethodsOrderedByCost and EvaluatePartitionCost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.partition.indexing import methods
from spmdsim.compiler.partition.indexing.roles import Grouping, Indexing
from spmdsim.compiler.partition.indexing.steps import in_place_of
from spmdsim.compiler.partition.reasons import name_of
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op, Value
from spmdsim.sharding.devices import memoised

Method = Callable[[Indexing], Grouping | None]

PREFERRED: tuple[Method, ...] = (methods.split_batching_dimensions, methods.split_counted_dimensions)
RANKED: tuple[Method, ...] = (
    methods.split_carried_dimensions,
    methods.split_looked_up_dimensions,
    methods.split_listed_dimensions,
)

Trial = Callable[[Context, Grouping], Sequence[Sharded]]
"""Carries out a grouping, without recursion, and returns the results."""


def stand_in(ctx: Context, x: Sharded) -> Sharded:
    """An operand for a trial, which must not know how it was made: even zeros cost their gather."""
    return in_place_of(ctx, x, Value(x.value.type))


def ranked(ctx: Context, p: Indexing, trial: Trial, *, may_split_indices: bool) -> list[tuple[str, Grouping]]:
    """The name and grouping of each method that applies, best first."""
    options = [option for option in _options(p) if may_split_indices or not option[1].split_indices]
    if len(options) > 1:
        options.sort(key=lambda option: _cost(ctx.aside(), trial, option[1]))
    return options


@memoised
def _options(p: Indexing) -> list[tuple[str, Grouping]]:
    def applicable(candidates: Iterable[Method]) -> list[tuple[str, Grouping]]:
        return [(name_of(method), grouping) for method in candidates if (grouping := method(p))]

    return applicable(PREFERRED)[:1] or applicable(RANKED)


def _cost(scratch: Context, trial: Trial, grouping: Grouping) -> tuple[int, int]:
    """The most bytes that one op holds, and the bytes that all of them send."""
    live = {result.value for result in trial(scratch, grouping)}
    memory = traffic = 0
    for op in reversed(scratch.draft.ops):
        if live.isdisjoint(op.results):
            continue
        live.update(op.operands)
        if op.name in ("scatter", "all_reduce"):  # These work in place.
            memory = max(memory, _bytes(op.operands))
        elif op.name in ("gather", "all_gather", "all_to_all", "collective_permute"):
            memory = max(memory, _bytes(op.operands) + _bytes(op.results))
        traffic += _sent(op)
    return memory, traffic


def _sent(op: Op) -> int:
    if op.name in ("all_gather", "all_to_all"):
        members = op.attrs.replica_groups.size
        return _bytes(op.results) * (members - 1) // members
    return {"all_reduce": 2, "collective_permute": 1}.get(op.name, 0) * _bytes(op.results)


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.type.bytes for value in values)
