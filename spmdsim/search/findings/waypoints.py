"""A way round a reshard that XLA can only do by replicating.

`f32[8@y,4@x,16]` to `f32[8,4,16@(x,y)]` is a last resort, but by way of `f32[8@y,4,16@x]` it is two all-to-alls.
Each possible waypoint is tried on the partitioner itself, so the advice is a prediction and not a rule of thumb.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from spmdsim.analysis.collectives import collectives
from spmdsim.compiler.options import Options
from spmdsim.compiler.partition import partition
from spmdsim.ir import Block, Function, Module, Op, Type, Value
from spmdsim.records.collective import Collectives
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec, make_spec, spec_axes

_MOST_WAYPOINTS = 256


@functools.lru_cache(maxsize=256)
def cheapest_route(type: Type, before: Spec, after: Spec, mesh: Mesh, options: Options) -> tuple[int, Spec] | None:
    """The fewest bytes that one waypoint can bring it down to, and that waypoint."""
    axes = list(dict.fromkeys(axis for spec in (before, after) for dim in spec_axes(spec) for axis in dim))
    waypoints = [
        waypoint
        for waypoint in itertools.islice(_specs(axes, type.rank), _MOST_WAYPOINTS)
        if waypoint not in (before, after)
    ]
    priced = [
        (sent, waypoint)
        for waypoint in waypoints
        if (sent := _sent(type, (before, waypoint, after), mesh, options)) is not None
    ]
    return min(priced, key=lambda route: route[0], default=None)


def _specs(axes: list[str], rank: int) -> Iterator[Spec]:
    """Every way to put some of the axes on the dimensions, those that use more first."""
    for count in range(len(axes), 0, -1):
        for order in itertools.permutations(axes, count):
            for dims in itertools.combinations_with_replacement(range(rank), count):
                yield make_spec([axis for axis, on in zip(order, dims) if on == dim] for dim in range(rank))


def _sent(type: Type, specs: Sequence[Spec], mesh: Mesh, options: Options) -> int | None:
    """The bytes that a chain of reshards sends, or None if a step is itself a last resort."""
    listed = collectives_along(type, [Sharding.of(mesh, *spec) for spec in specs], mesh, options)
    return None if any(c.why and c.why.last_resort for c in listed) else listed.total_bytes


def collectives_along(type: Type, shardings: Sequence[Sharding], mesh: Mesh, options: Options) -> Collectives:
    """Those that take an array through each of the shardings in turn."""
    first, *rest = shardings
    body = Block([value := Value(type, sharding=first)])
    for sharding in rest:
        body.ops.append(Op("sdy.reshard", (value,), (type,)))
        value = body.ops[-1].result
        value.sharding = sharding
    body.returns = [value]
    module = Module({"main": Function("main", body, rest[-1:])}, partitions=mesh.size, meshes=(mesh,))
    return collectives(partition(module, options).module)
