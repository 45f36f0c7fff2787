"""Pictures of shardings, collectives and plans.

Each function but `hops` and `report` draws on `ax`, or on a new figure of the right size, and returns the Axes. A
device has the same colour in all of them. Large meshes and programs are folded, and the picture says how.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from matplotlib.axes import Axes

from spmdsim.cost.estimate import Cost
from spmdsim.errors import Error, InputError
from spmdsim.plan import Plan
from spmdsim.plan import as_plan as _as_plan
from spmdsim.records.collective import Collective
from spmdsim.records.trace import Trace
from spmdsim.report import display, gallery, page
from spmdsim.report.pictures import charts as _charts
from spmdsim.report.pictures import dataflow as _dataflow
from spmdsim.report.pictures import exchange as _exchange
from spmdsim.report.pictures import ring as _ring
from spmdsim.report.pictures import schedule as _schedule
from spmdsim.report.pictures import shards as _shards
from spmdsim.report.pictures import timeline as _timeline
from spmdsim.report.pictures import tradeoff as _tradeoff
from spmdsim.report.pictures import traffic as _traffic
from spmdsim.report.pictures.canvas import new_axes, paint
from spmdsim.search.sweep.ranking import Ranking, seconds_per
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Dim, Sharding
from spmdsim.teach.notation import read_array, read_mesh

__all__ = [
    "collective",
    "dataflow",
    "hops",
    "memory",
    "report",
    "scaling",
    "schedule",
    "shards",
    "sweep",
    "timeline",
    "traffic",
]

# A program within these is run unasked, to show real values.
_QUICK_BYTES, _QUICK_DEVICES, _QUICK_SECONDS = 1 << 20, 64, 5.0


def shards(array: Any, sharding: Any = None, *, name: str = "", ax: Axes | None = None) -> Axes:
    """Which devices hold which part of an array, with copies, padding and unreduced parts. Small ones show values.

    `array` is a sharded array or ShapeDtypeStruct; or any array, with a NamedSharding as `sharding`; or a
    NamedSharding alone; or a type such as "f32[16@x,10@y]", with a mesh such as "x=2,y=4" as `sharding`.
    Devices are numbered by their position in the mesh.
    """
    if isinstance(array, NamedSharding):
        layout = gallery.from_named(array)
        return paint(_axes(ax), _shards.diagram("", None, layout, name=name or f"{array.spec} on {layout.mesh}"))
    if isinstance(array, str):
        axes = read_mesh(sharding)
        term = read_array(array, axes)
        return paint(_axes(ax), _shards.diagram(term.dtype or term.name, term.shape, term.sharding(axes), name=name))
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise InputError(f"Cannot draw the shards of a {type(array).__name__}. Give an array, or a type and its mesh.")
    layout = _layout(array, getattr(array, "sharding", None) if sharding is None else sharding)
    blocks = _blocks(array, layout) if _shards.has_room(array.shape, layout) else None
    return paint(_axes(ax), _shards.diagram(str(array.dtype), array.shape, layout, blocks, name))


def _layout(array: Any, sharding: Any) -> Sharding:
    if not isinstance(sharding, NamedSharding) and len(devices := getattr(sharding, "device_set", ())) == 1:
        return Sharding(Mesh({}, [device.id for device in devices]), (Dim(),) * len(array.shape))
    if not isinstance(sharding, NamedSharding):
        raise InputError(
            "The array has no NamedSharding. Give one, as in plots.shards(x, NamedSharding(mesh, P('x')))."
        )
    if len(sharding.spec) > len(array.shape):
        raise InputError(f"{sharding.spec} has more entries than the shape {array.shape} has dimensions. Shorten it.")
    return gallery.from_named(sharding, len(array.shape))


def _blocks(array: Any, layout: Sharding) -> dict[int, np.ndarray] | None:
    """The real shards, if there are any to be had: there are none under `jit`, or on other hosts."""
    if isinstance(array, np.ndarray | np.generic):
        return None if layout.unreduced or array.dtype.kind in "OUS" else _shards.blocks_of(np.asarray(array), layout)
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer) or array.is_deleted():
        return None
    if not array.is_fully_addressable or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        return None
    if not layout.unreduced:
        return _shards.blocks_of(np.asarray(array), layout)
    if not isinstance(array.sharding, NamedSharding) or _layout(array, array.sharding) is not layout:
        return None
    position = {device: i for i, device in enumerate(np.ravel(array.sharding.mesh.devices))}
    return {position[shard.device]: np.asarray(shard.data) for shard in array.addressable_shards}


def collective(
    plan: Plan | Collective, which: int | Collective = 0, *, args: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """One of a plan's collectives, given by itself or by its index, as before, arrows and after.

    If its arrays are small, the plan is run to show their values: on `args`, or on seeded inputs if the whole program
    is small. A collective without its plan, such as an observed one, is drawn without values.
    """
    return paint(_axes(ax), _exchange.diagram(*_with_buffers(plan, which, args)))


def hops(plan: Plan | Collective, which: int | Collective = 0, *, args: Sequence[Any] | None = None) -> object:
    """A collective in motion, hop by hop round a ring of up to eight devices, for a notebook.

    It is chosen, and gets its values, as for `collective`.
    """
    c, before, _ = _with_buffers(plan, which, args)
    if not _ring.can_draw(c):
        raise InputError(
            f"Cannot animate {c!r}: that takes one of the five usual collectives, among 2 to {_ring.MOST_DEVICES} "
            "devices. plots.collective draws any."
        )
    return display.Animation(*gallery.hops(c, before))


def _with_buffers(
    plan: Plan | Collective, which: int | Collective, args: Sequence[Any] | None
) -> tuple[Collective, _exchange.Buffers, _exchange.Buffers]:
    """The collective, and what each device brings to it and takes from it, if that is known."""
    if isinstance(plan, Collective):
        return plan, {}, {}
    plan = _as_plan(plan)
    c = _chosen(plan, which)
    trace = None
    if _exchange.has_room(c) and args is not None:
        trace = plan.trace(*args, keep_arrays=True)
    elif _exchange.has_room(c) and _is_quick(plan):
        with contextlib.suppress(Error):
            trace = plan.trace(keep_arrays=True, timeout=_QUICK_SECONDS)
    met = trace.exchanges.get(c._op, {}) if trace else {}
    # One op can move several arrays, and each of them is a collective.
    nth = [other is c for other in plan.collectives if other._op is c._op].index(True)
    before = {device: [a for a in own.operands if np.size(a)][nth] for device, own in met.items()}
    after = {device: [a for a in own.results if np.size(a)][nth] for device, own in met.items()}
    return c, before, after


def _chosen(plan: Plan, which: int | Collective) -> Collective:
    listed = plan.collectives
    if not listed:
        raise InputError("The plan has no collectives to draw. plots.dataflow(plan) shows its shardings.")
    if isinstance(which, Collective) and any(c is which for c in listed):
        return which
    if isinstance(which, int | np.integer) and -len(listed) <= which < len(listed):
        return listed[which]
    raise InputError(f"The plan has no collective {which!r}. Give one of plan.collectives, or 0 to {len(listed) - 1}.")


def _is_quick(plan: Plan) -> bool:
    if _devices(plan) > _QUICK_DEVICES or plan._prediction.program.callbacks:
        return False
    return all(c.count is not None for c in plan.collectives) and plan.memory.peak <= _QUICK_BYTES


def dataflow(plan: Plan, *, boxes: int = 32, ax: Axes | None = None) -> Axes:
    """The program's ops, coloured by sharding, with its collectives on the edges.

    A program that needs more than `boxes` is folded by source line, and then by scope with repeated layers together.
    """
    if not isinstance(boxes, int) or boxes < 3:
        raise InputError(f"A graph cannot be drawn in {boxes!r} boxes. Give a whole number, 3 or more.")
    plan = _as_plan(plan)
    return paint(_axes(ax), _dataflow.diagram(plan._prediction, plan.collectives, boxes))


def traffic(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """The bytes that each device sends to each other one, loops included."""
    plan = _as_plan(plan)
    return _traffic.draw(_axes(ax), plan.collectives, _devices(plan))


def timeline(plan: Plan | Trace, *, args: Sequence[Any] = (), ax: Axes | None = None) -> Axes:
    """When each device computed, waited and exchanged: in a trace, or in a run on `args` or on seeded inputs."""
    trace = plan if isinstance(plan, Trace) else _as_plan(plan).trace(*args)
    return _timeline.draw(_axes(ax), trace)


def memory(plan: Plan, *, target: Any = None, ax: Axes | None = None) -> Axes:
    """One device's estimated memory over the program, against that of a `target` such as "tpu-v5e" if one is given."""
    if target is None:
        return _charts.memory(_axes(ax), _as_plan(plan).memory)
    cost = _as_plan(plan).cost(target)
    return _charts.memory(_axes(ax), cost.memory, (cost.target.name, cost.memory_limit))


def schedule(plan: Plan | Cost, *, target: Any = None, ax: Axes | None = None) -> Axes:
    """When a step computes and communicates on a target, and which communication it waits for."""
    return _schedule.draw(_axes(ax), plan if isinstance(plan, Cost) else _as_plan(plan).cost(target))


def scaling(
    plans: Iterable[Plan] | Mapping[str, Iterable[Plan]], *, target: Any = None, ax: Axes | None = None
) -> Axes:
    """The estimated time of a step against the number of devices: for some plans, or for named lists of them."""
    series = {}
    for name, listed in (plans if isinstance(plans, Mapping) else {"step": plans}).items():
        series[str(name)] = [
            (_devices(p), p.cost(target)) for p in map(_as_plan, listed if isinstance(listed, Iterable) else ())
        ]
    if not series or not all(series.values()):
        raise InputError("Give a list of plans, such as [plan.with_shardings(mesh={'data': n}) for n in (2, 4, 8)].")
    return _charts.scaling(_axes(ax), series)


def sweep(ranked: Ranking, *, ax: Axes | None = None) -> Axes:
    """The estimated time against the memory of each choice in what `spmdsim.sweep` returned."""
    if not isinstance(ranked, Ranking):
        raise InputError(f"Expected what spmdsim.sweep returns, not a {type(ranked).__name__}. Pass it whole.")
    priced = ((each, each.cost) for each in (*ranked, *ranked.rest) if each.cost)
    points = [_tradeoff.Point(cost.peak_memory, seconds_per(each, ranked.per), each.label) for each, cost in priced]
    if not points:
        raise InputError("No choice could be predicted, so there is nothing to draw. Print the sweep to see why.")
    title = f"Estimated time {f'per {ranked.per}' if ranked.per else 'of a step'} on {ranked._label}"
    return _tradeoff.draw(_axes(ax), points, title, ranked.memory_limit)


def report(
    plan: Plan, *, target: Any = None, before: Plan | None = None, profile: Any = None, height: int = 720
) -> object:
    """The report that `plan.save("plan.html")` writes, shown inside a notebook."""
    earlier = None if before is None else _as_plan(before)._prediction
    shown = page.render(_as_plan(plan)._prediction, target=target, before=earlier, profile=profile)
    return display.Framed(shown, int(height))


def _devices(plan: Plan) -> int:
    module = plan._prediction.partitioned.module
    return module.partitions * module.replicas


def _axes(ax: Axes | None) -> Axes:
    if ax is not None and not isinstance(ax, Axes):
        raise InputError(f"ax is a {type(ax).__name__}. Give one matplotlib Axes, or leave it out for a new figure.")
    return ax or new_axes()
