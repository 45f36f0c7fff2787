"""Searching for better shardings: of the mesh, of the arguments, and of the matmuls' results.

    advice = spmdsim.advise(f, *args, target="tpu-v5e", devices=64)
    print(advice[0].code)

`candidates` proposes layouts, and `search` predicts and prices them.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from spmdsim._util import limits
from spmdsim.compiler.driver import predict_program
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost import targets
from spmdsim.cost.estimate import Cost, cost
from spmdsim.cost.topology import place
from spmdsim.errors import InputError, UnsupportedError
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.search.advice.layouts import Space, result_specs
from spmdsim.search.advice.search import Search, Trial
from spmdsim.search.advice.suggestion import Advice, Constraint, PlanT, Suggestion
from spmdsim.search.progress import progress_bar
from spmdsim.search.trying import edited_program
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_type
from spmdsim.sharding.parse import parse_mesh

_NEARLY = 0.97  # Down to this share of a simpler layout's time, another is not worth listing.
_WORTH_A_CHANGE = 0.999  # Likewise against the program as written.
_USUAL_DEVICES = 8


def advice_for(
    given: Prediction,
    chip: targets.Target,
    devices: int | None,
    mesh: str | Mapping[str, int] | None,
    limit: int,
    start: float,
    budget: float,
    top: int,
    progress: bool | None,
    to_plan: Callable[[Prediction], PlanT],
) -> Advice[PlanT]:
    """What `spmdsim.advise` returns. The budget is counted from `start`, a reading of `time.monotonic`."""
    if given.program.module.per_device or given.program.module.replicas > 1:
        raise UnsupportedError(
            "This program is already split by hand. Ask for advice on the function that it was made from."
        )
    space = Space(given)
    devices, fixed = _machine(space, devices, mesh)
    place([("devices", devices)], chip)  # A machine that cannot be built is refused before the search, not in it.
    price = functools.partial(cost, target=chip)
    on_as_many = given.program.module.partitions == devices
    baseline = cost(given, chip if on_as_many else dataclasses.replace(chip, slice_shape=None))
    with progress_bar("Searching", progress) as bar:
        search = Search(space, price, limit, budget, lambda spent, s: bar(spent, _status(s)), start=start, reserved=top)
        trials = search.run(devices, fixed, top, max(rate for _, rate in chip.flops))
    found: list[Suggestion] = []
    for trial in trials:
        if not found or time.monotonic() + search.seconds_each < start + budget:
            found.append(_suggestion(space, trial, price, baseline, to_plan))
    if given.mesh and given.mesh.size == devices and fixed in (None, given.mesh) and baseline.peak_memory <= limit:
        found = [s for s in found if s.cost.step_seconds < baseline.step_seconds * _WORTH_A_CHANGE]
        found.append(_as_written(space, baseline, to_plan))
    fitting = _ranked([suggestion for suggestion in found if suggestion.cost.peak_memory <= limit])
    if not fitting:
        raise _nothing_fits(search, found, devices)
    return Advice(tuple(fitting[:top]), baseline, limit, len(search.trials), search.finished)


def _ranked(found: Sequence[Suggestion]) -> list[Suggestion]:
    """Fastest first. The search puts simpler layouts earlier, so a later one that is barely faster is dropped."""
    kept: list[Suggestion] = []
    for suggestion in found:
        steps = (earlier.cost.step_seconds for earlier in kept)
        if not any(_NEARLY * step <= suggestion.cost.step_seconds <= step * (1 + 1e-9) for step in steps):
            kept.append(suggestion)
    return sorted(kept, key=lambda suggestion: suggestion.cost.step_seconds)


def _machine(space: Space, devices: int | None, sizes: Any) -> tuple[int, Mesh | None]:
    """How many devices to search for, and the one mesh to use if there is no choice."""
    fixed = None if sizes is None else parse_mesh(sizes)
    own = space.given.mesh
    if space.is_manual and own:
        if fixed not in (None, own) or devices not in (None, own.size):
            raise UnsupportedError(f"A shard_map's shapes hold only on its own mesh, {own}. Trace it on the other one.")
        fixed = own
    if fixed and devices not in (None, fixed.size):
        raise InputError(f"The mesh {fixed} has {fixed.size} devices, not {devices}. Give the mesh or the count alone.")
    counts = (space.module.partitions, jax.device_count())
    devices = fixed.size if fixed else devices or next((count for count in counts if count > 1), _USUAL_DEVICES)
    if devices > limits.DEVICES:
        raise InputError(f"{devices:,} devices are more than the {limits.DEVICES:,} that can be searched. Give fewer.")
    return devices, fixed


def _suggestion(
    space: Space, trial: Trial, price: Callable[[Prediction], Cost], baseline: Cost, to_plan: Callable
) -> Suggestion:
    """Predicted once more from the start, with the result shardings spelled out as they will be pasted."""
    layout, results = trial.layout, trial.results
    prediction = predict_program(edited_program(space.edit(layout, results), space.given), space.given.options)
    priced = price(prediction)
    sites = [(space.sites[index], spec) for index, spec in layout.added]
    return Suggestion(
        mesh=dict(layout.mesh.shape),
        constraints=tuple(
            Constraint(site.source, format_type(site.example.type.dtype, site.example.shape), PartitionSpec(*spec))
            for site, spec in sites
        ),
        removed=tuple(space.written[index].source for index in sorted(layout.removed)),
        plan=to_plan(prediction),
        cost=priced,
        saving=baseline.step_seconds - priced.step_seconds,
        is_as_written=False,
        _prediction=prediction,
        _arguments=layout.arguments,
        _results=results,
    )


def _as_written(space: Space, baseline: Cost, to_plan: Callable) -> Suggestion:
    layout, given = space.as_written, space.given
    return Suggestion(
        dict(layout.mesh.shape),
        (),
        (),
        to_plan(given),
        baseline,
        0.0,
        True,
        given,
        layout.arguments,
        result_specs(given),
    )


def _nothing_fits(search: Search, found: Sequence[Suggestion], devices: int) -> Exception:
    if not found:
        return search.failure or InputError("The program has no array that could be split. Pass one with dimensions.")
    least = min(suggestion.cost.peak_memory for suggestion in found)
    return InputError(
        f"None of {counted(len(search.trials), 'layout')} on {counted(devices, 'device')} fits in "
        f"{format_bytes(search.limit)}: the smallest needs {format_bytes(least)}. Use more devices or a smaller batch, "
        "donate the state, or add jax.checkpoint."
    )


def _status(search: Search) -> str:
    best = f", best {format_seconds(search.best.step_seconds)}" if search.best and not search.best.excess else ""
    return counted(len(search.trials), "layout") + best
