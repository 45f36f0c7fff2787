"""From the annotated module to the per-device module.

    %0 = dot_general %a, %b          a: f32[16,32@y], b: f32[32@y,8], result: f32[16,8]

becomes, on each of four devices,

    %0 = dot_general %a, %b          f32[16,8] x f32[8,8]
    %1 = all_reduce %0

`walk` visits the ops, `rules` holds the table that `families` fills, and `reshard` moves data between tilings.
`quirks` has XLA's oddities. XLA: SpmdPartitioner::Run.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import spmdsim.compiler.partition.families  # noqa: F401
from spmdsim.compiler.options import Options
from spmdsim.compiler.partition.context import Context, Job
from spmdsim.compiler.partition.quirks.missed_trades import hooks_for
from spmdsim.compiler.partition.reasons import ReasonTracker
from spmdsim.compiler.partition.reshard.gather import replicate
from spmdsim.compiler.partition.reshard.ladder import climb
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.walk import partition_region
from spmdsim.ir import Module, Value
from spmdsim.ir.builder import Draft
from spmdsim.ir.dataflow import remove_dead_code
from spmdsim.records.source import Caveat
from spmdsim.sharding.devices import DeviceArray
from spmdsim.sharding.placement import tiling_of
from spmdsim.sharding.tiling import Tiling


@dataclass(frozen=True, eq=False)
class Partitioned:
    """The per-device `module`, and how its arguments and results are cut from the whole arrays.

    `shards` says what became of each annotated value. One that nothing needs in that tiling is not in the module. In
    a manual region, tilings are over the devices that agree on every manual axis.
    """

    module: Module
    in_tilings: tuple[Tiling, ...]
    out_tilings: tuple[Tiling, ...]
    shards: Mapping[Value, Sharded]
    caveats: tuple[Caveat, ...]

    def rewritten(self, module: Module, copies: Mapping[Value, Value]) -> Partitioned:
        """For a later form of the module, in which `copies` stand for its values."""
        return replace(self, module=module, shards=_CopiedShards(self.shards, copies))


@dataclass(frozen=True, eq=False)
class _CopiedShards(Mapping[Value, Sharded]):
    """What became of each annotated value in the copy. Few are ever looked up, so none is made ahead."""

    shards: Mapping[Value, Sharded]
    copies: Mapping[Value, Value]

    def __getitem__(self, value: Value) -> Sharded:
        shard = self.shards[value]
        return Sharded(self.copies.get(shard.value, shard.value), shard.shape, shard.tiling)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)


def partition(annotated: Module, options: Options) -> Partitioned:
    """The program for one device, with the collectives that XLA's SPMD partitioner would choose."""
    main = annotated.main
    ctx = top_context(annotated, options)
    shardings = main.result_shardings or [None] * len(main.body.returns)
    ins = tuple(map(ctx.tiling_of, main.body.args))
    outs = tuple(tiling_of(s, value.type.rank, ctx.size) for s, value in zip(shardings, main.body.returns))
    if annotated.per_device:
        return Partitioned(annotated, ins, outs, {}, ())
    body = partition_region(ctx, main.body, ins, outs, closed=True)
    remove_dead_code(body)  # That of strategies that gave up halfway, and of reshards that later ones cut short.
    module = replace(annotated.with_main(body=body, result_shardings=()), per_device=True)
    return Partitioned(module, ins, outs, ctx.job.shards, tuple(dict.fromkeys(ctx.job.caveats)))


def top_context(annotated: Module, options: Options) -> Context:
    """The context of all the module's partitions, with nothing written yet."""
    job = Job(annotated, options, ReasonTracker(annotated.mesh), climb, replicate)
    return Context(job, Draft(), DeviceArray.iota(1, annotated.partitions), hooks_for(options.behaviours))
