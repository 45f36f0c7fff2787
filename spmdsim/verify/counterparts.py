"""Finds, for each value of the program as it was written, the per-device value that should hold its shards.

    written  ──lineage──►  simplified  ──propagation──►  annotated  ──shards──►  per device

A pass may leave a value without one. `(a / b) / c` becomes `a / (b * c)`, where nothing holds `a / b`, and an
accumulator whose all-reduce has left the loop is a partial sum until the loop ends.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spmdsim.compiler.lineage import Instance
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Block, Op, Type, Value
from spmdsim.ir.ops import WITH_BODY, manual_mesh
from spmdsim.runtime.interpreter import is_folded
from spmdsim.sharding.devices import DeviceArray
from spmdsim.sharding.placement import manual_groups
from spmdsim.sharding.tiling import Tiling
from spmdsim.verify.inlining import Inlined


class Local(NamedTuple):
    """A per-device value. `loops` has, for each loop of its counterpart, the depth of its own loop and its trips.

    There is no depth if its iteration has left the loop, and there are no trips if it serves them all.
    """

    value: Value
    loops: tuple[tuple[int | None, range | None], ...]

    def iterations(self, own: Sequence[int]) -> tuple[int, ...]:
        """Those of the written program, for those that a device is in."""
        counts = ((0 if depth is None else own[depth], trips) for depth, trips in self.loops)
        return tuple(count if trips is None else trips[count] for count, trips in counts)


class Counterpart(NamedTuple):
    """Each device's `local` value is its shard of an array of `type`. In a `shard_map`, each of `groups` has one.

    Where a loop was pipelined or unrolled, several values share its iterations. `loops` says which of the loops around
    the written value they follow, by their depth.
    """

    local: tuple[Local, ...]
    type: Type
    tiling: Tiling
    groups: DeviceArray | None
    loops: tuple[int, ...]


def counterparts(prediction: Prediction, written: Inlined) -> dict[Value, Counterpart]:
    """For those results of the inlined program's ops that have one, in program order."""
    main = prediction.partitioned.module.main
    loops_around = {value: loops for op, loops in with_loops(main.body) if not is_folded(op) for value in op.results}
    shards = dict(_shards(prediction, written))
    found: dict[Value, Counterpart] = {}

    def visit(block: Block, loops: list[Op], manual: tuple[str, ...], groups: DeviceArray | None) -> None:
        for op in block.ops:
            if op.name == "sdy.manual_computation" and op.attrs.manual_axes:
                mesh, axes = manual_mesh(op, written.module), tuple(sorted({*manual, *op.attrs.manual_axes}))
                if mesh and not _takes_parts(op):
                    visit(op.regions[0], loops, axes, manual_groups(mesh, axes))
            elif op.name in WITH_BODY:
                for region in op.regions:
                    visit(region, [*loops, _first_origin(op)] if op.name == "while" else loops, manual, groups)
            elif is_folded(op) or (loops and _fills_a_buffer(op)):
                continue
            for value in op.results:
                shard = shards.get(value)
                instances = prediction.later_lineage.instances(shard.value, loops_around) if shard else []
                if shard and (placed := _placed(instances, loops_around, loops)):
                    found[value] = Counterpart(placed[0], value.type, shard.tiling, groups, placed[1])

    visit(written.module.main.body, [], (), None)
    return found


def _placed(
    instances: Sequence[Instance], loops_around: Mapping[Value, Sequence[Op]], written: list[Op]
) -> tuple[tuple[Local, ...], tuple[int, ...]] | None:
    """With the depths of the `written` loops that they all follow. None if their own loops do not fit those."""
    local, depths = [], set()
    for instance in instances:
        around = loops_around[instance.value]
        trips = {loop and _first_origin(loop): some for loop, some in instance.trips.items()}
        if not {*around, *trips} <= {*written} or any(len(trips[loop]) > 1 for loop in trips.keys() - around):
            return None
        followed = [loop for loop in written if loop in around or loop in trips]
        loops = tuple((around.index(loop) if loop in around else None, trips.get(loop)) for loop in followed)
        local.append(Local(instance.value, loops))
        depths.add(tuple(map(written.index, followed)))
    return (tuple(local), depths.pop()) if len(depths) == 1 else None


def _shards(prediction: Prediction, written: Inlined) -> Iterator[tuple[Value, Sharded]]:
    """An unreduced value has no counterpart: it is checked once its parts have been summed."""
    lineage, shards = prediction.lineage, prediction.partitioned.shards
    annotated = prediction.annotated.causes.annotated_values()
    for calls, copies in lineage.copies.items():
        inlined = written.copies.get(calls, {})
        for original, copy in copies.items():
            value = annotated.get(lineage.latest(copy))
            if value is None or original not in inlined or not value.type.is_tensor:
                continue
            if not (value.sharding and value.sharding.unreduced) and (shard := shards.get(value)):
                yield inlined[original], shard


def with_loops(block: Block, loops: Sequence[Op] = ()) -> Iterator[tuple[Op, Sequence[Op]]]:
    """Each op outside scalar regions, and the user's loops that it is in."""
    for op in block.ops:
        yield op, loops
        for region in op.regions if op.name in WITH_BODY else ():
            yield from with_loops(region, (*loops, _first_origin(op)) if op.name == "while" else loops)


def _first_origin(op: Op) -> Op:
    while op.origin is not None:
        op = op.origin
    return op


def _takes_parts(region: Op) -> bool:
    """The unpartitioned program knows only the total of an unreduced operand, and not the part that each device has."""
    return any(sharding and sharding.unreduced for sharding in region.attrs.in_shardings)


def _fills_a_buffer(op: Op) -> bool:
    """A scan's outputs are checked when the loop ends. Checking all rows whenever one is written is quadratic."""
    return op.name == "dynamic_update_slice" and op.operands[1].type.size < op.result.type.size
