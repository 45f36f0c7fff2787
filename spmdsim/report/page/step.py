"""Where the finished program's memory and time go: the data of the views Memory and Schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from spmdsim.analysis.names import argument_names, fold_numbers, folded
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost
from spmdsim.cost.memory import LiveValue, Memory
from spmdsim.ir import Op
from spmdsim.records.reason import op_name
from spmdsim.records.source import Source
from spmdsim.report.page.places import Places
from spmdsim.sharding.arithmetic import ceil_div

_MOST_POINTS = 1200


def memory(used: Memory, prediction: Prediction, places: Places) -> dict[str, Any]:
    """A point of the `curve` is (kernel's number, bytes, op, place). One of `alive` is (role, name, type, place,
    how many, bytes).
    """
    timeline, run = used.timeline, max(ceil_div(len(used.timeline), _MOST_POINTS), 1)
    # A long program is drawn in runs, each at its highest, so that no spike is lost.
    highest = (max(timeline[at : at + run], key=lambda point: point[1]) for at in range(0, len(timeline), run))
    curve = [(i * run, size, op_name(op.name), places.number(op.loc.source)) for i, (op, size) in enumerate(highest)]
    readers = _first_readers(prediction)
    alive: dict[tuple[str, str, str, int], list[LiveValue]] = defaultdict(list)
    for live in used.largest:
        source = readers.get(live.name, live.source) if live.kind == "argument" else live.source
        alive[live.role, fold_numbers(live.name), live.type, places.number(source)].append(live)
    return {
        "peak": used.peak,
        "arguments": used.argument_bytes,
        "kernels": len(timeline),
        "curve": curve,
        "alive": [
            (role, _called(same), type, place, len(same), sum(live.bytes for live in same))
            for (role, _, type, place), same in alive.items()
        ],
    }


def _called(same: list[LiveValue]) -> str:
    name = folded(live.name for live in same)
    return op_name(name) if name.startswith("sdy.") else name


def _first_readers(prediction: Prediction) -> dict[str, Source]:
    """An argument has no line of its own, so it is shown at the first that reads it."""
    body = prediction.annotated.module.main.body
    names = dict(zip(body.args, argument_names(prediction)))
    return {
        names[value]: Source(op.loc.source.stack)
        for op in reversed(body.ops)
        for value in op.operands
        if value in names
    }


def schedule(priced: Cost, numbers: Mapping[Op, int], places: Places) -> dict[str, Any]:
    """An event is (name, stream, start, seconds, lasts, exposed, waited, runs, place, collectives).

    `numbers` are the collectives'.
    """
    events = [
        (
            e.name,
            e.stream,
            e.start,
            e.seconds,
            e.lasts,
            e.exposed,
            e.waited,
            e.runs,
            places.number(e.source),
            [numbers[c._op] for c in e.collectives],
        )
        for e in priced.schedule.events
    ]
    loops = [(loop.start, loop.seconds, loop.iterations, places.number(loop.source)) for loop in priced.schedule.loops]
    return {"seconds": priced.step_seconds, "events": events, "loops": loops}
