"""Small collectives that do not wait for each other are launched together, so that they pay for one launch.

The gradients of a hundred biases are a hundred all-reduces, and one launch. A batch is of one kind and one set of
groups, lies in one block, and is closed at a threshold of bytes or when a collective needs an earlier member's result.
StableHLO has no reduce-scatter of several arrays, so the members stay ops of their own, side by side, with one number
in their `LAUNCH` attribute. XLA: `collective_combiner_utils.h`, and the four combiners that use it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from spmdsim.compiler.flags import Flags
from spmdsim.compiler.optimize.collectives import is_pipelined, is_plain, reason_after, reduction_of
from spmdsim.compiler.optimize.dependencies import Dependencies
from spmdsim.compiler.passes import Compilation, GraphPass
from spmdsim.ir import Block, Op
from spmdsim.ir.graph import Graph
from spmdsim.ir.ops import LAUNCH, group_mode, written_groups

_MOST_MEMBERS = 256


def launch_together(batch: Sequence[Op], compilation: Compilation) -> None:
    launch = {LAUNCH: len(compilation.batches)}
    numbered = {attrs: attrs.replace(**launch) for attrs in {op.attrs for op in batch}}
    for op in batch:
        op.attrs, compilation.batches[op] = numbered[op.attrs], batch


def _combiner(kind: str, xla: str) -> GraphPass:
    name = f"batch {kind.replace('_', '-')}s"

    def run(graph: Graph, compilation: Compilation) -> None:
        flags = compilation.options.flags
        limit = getattr(flags, f"xla_gpu_{kind}_combine_threshold_bytes")
        small: defaultdict[Block, set[Op]] = defaultdict(set)
        for op in graph.named(kind):
            if is_plain(op) and op.result.type.bytes <= limit:
                small[graph.block_of(op)].add(op)
        for block, ops in small.items():
            if len(ops) < 2:
                continue
            ordered, needs = compilation.state(Dependencies, graph, block).among(ops, compilation.batches)
            for batch in _batches(ordered, needs, limit, flags):
                launch_together(batch, compilation)
                for op in batch:
                    op.why = reason_after(op, name)

    return GraphPass(name, xla, run)


batch_all_gathers = _combiner("all_gather", "gpu-all-gather-combiner")
batch_all_reduces = _combiner("all_reduce", "gpu-all-reduce-combiner")
batch_reduce_scatters = _combiner("reduce_scatter", "gpu-reduce-scatter-combiner")
batch_permutes = _combiner("collective_permute", "collective-permute-combiner")


def _batches(ordered: list[Op], needs: list[int], limit: int, flags: Flags) -> Iterator[list[Op]]:
    waiting: defaultdict[Hashable, list[int]] = defaultdict(list)
    for i, op in enumerate(ordered):
        waiting[_key(op, flags)].append(i)
    taken = 0
    for first, op in enumerate(ordered):
        if taken >> first & 1:
            continue
        members, size, needed = 0, 0, 0
        alike = waiting[_key(op, flags)]
        batch: list[Op] = []
        for i in alike[:_MOST_MEMBERS]:
            size += ordered[i].result.type.bytes
            if size > limit or needs[i] & members or needed >> i & 1:
                break
            members, needed = members | 1 << i, needed | needs[i]
            batch.append(ordered[i])
        del alike[: len(batch)]
        taken |= members
        if len(batch) > 1:
            # Whatever waited for one member now waits for all of them, and for all that they wait for.
            needs = [need | members | needed if need & members else need for need in needs]
            yield batch


def _key(op: Op, flags: Flags) -> Hashable:
    """What the members of a batch have in common. All-gathers and permutes may differ in element type."""
    groups = written_groups(op)
    assert groups is not None
    by_dim = {
        "all_gather": flags.xla_gpu_enable_all_gather_combine_by_dim and op.attrs.get("all_gather_dim"),
        "reduce_scatter": flags.xla_gpu_enable_reduce_scatter_combine_by_dim and op.attrs.get("scatter_dimension"),
    }
    arithmetic = (reduction_of(op) or op, op.result.type.dtype) if op.regions else None
    stands_apart = is_pipelined(op) and op.name != "collective_permute"
    return group_mode(op), groups.fingerprint, arithmetic, by_dim.get(op.name), stands_apart
