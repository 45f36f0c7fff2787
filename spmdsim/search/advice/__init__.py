"""Searching for better shardings: of the mesh, of the arguments, and of the matmuls' results.

    advice = spmdsim.advise(f, *args, target="tpu-v5e", devices=64)
    print(advice[0].code)

It is the findings' search with everything free. `starts` proposes layouts, and `search` sketches and predicts them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from spmdsim._util import limits
from spmdsim._util.gc_pause import gc_paused
from spmdsim.analysis.names import at_line, helpers
from spmdsim.analysis.op_names import called
from spmdsim.compiler.driver import predict_program
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost import targets
from spmdsim.cost.estimate import Cost, cost
from spmdsim.cost.topology import place
from spmdsim.errors import InputError, UnsupportedError
from spmdsim.ir import Op
from spmdsim.ir.ops import CUSTOM_PARTITIONING
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.search.advice.paste import Code
from spmdsim.search.advice.search import Clock, Search
from spmdsim.search.advice.starts import Layout
from spmdsim.search.advice.suggestion import Advice, Constraint, PlanT, Suggestion, specs_at_entry
from spmdsim.search.advice.unread import with_unread
from spmdsim.search.annotations import CONSTRAINT, SITE, Annotations
from spmdsim.search.dimensions import Dimensions
from spmdsim.search.progress import progress_bar
from spmdsim.search.trying import edited_program, propagated_with
from spmdsim.sharding.mesh import Mesh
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
    annotations = Annotations(given, Dimensions(given), helpers(given), tie_results=True)
    devices, fixed = _machine(given, devices, mesh)
    place([("devices", devices)], chip)  # A machine that cannot be built is refused before the search, not in it.
    on_as_many = given.program.module.partitions == devices
    baseline, clock = (
        cost(given, chip if on_as_many else dataclasses.replace(chip, slice_shape=None)),
        Clock(start, budget),
    )
    with progress_bar("Searching", progress) as bar, gc_paused():
        search = Search(annotations, baseline, chip, limit, clock, lambda s: bar(min(clock.spent, 1), _status(s)))
        trials = search.run(devices, fixed, top)
        found = [_suggestion(annotations, trial.layout, chip, baseline, to_plan) for trial in trials]
    if given.mesh and given.mesh.size == devices and fixed in (None, given.mesh) and baseline.peak_memory <= limit:
        found = [s for s in found if s.cost.step_seconds < baseline.step_seconds * _WORTH_A_CHANGE]
        found.append(_as_written(annotations, baseline, to_plan))
    fitting = _ranked([suggestion for suggestion in found if suggestion.cost.peak_memory <= limit])
    if not fitting:
        raise _nothing_fits(search, found, devices)
    return Advice(
        tuple(fitting[:top]),
        baseline,
        limit,
        len(search.trials),
        not clock.has_run_out,
        tuple(_left_fixed(annotations)),
    )


def _ranked(found: Sequence[Suggestion]) -> list[Suggestion]:
    """Fastest first. The search puts simpler layouts earlier, so a later one that is barely faster is dropped."""
    kept: list[Suggestion] = []
    for suggestion in found:
        steps = (earlier.cost.step_seconds for earlier in kept)
        if not any(_NEARLY * step <= suggestion.cost.step_seconds <= step * (1 + 1e-9) for step in steps):
            kept.append(suggestion)
    return sorted(kept, key=lambda suggestion: suggestion.cost.step_seconds)


def _machine(given: Prediction, devices: int | None, sizes: Any) -> tuple[int, Mesh | None]:
    """How many devices to search for, and the one mesh to use if there is no choice."""
    fixed = None if sizes is None else parse_mesh(sizes)
    own, module = given.mesh, given.program.module
    if own and (tied := next(filter(_is_tied_to_its_mesh, given.annotated.module.walk()), None)):
        if fixed not in (None, own) or devices not in (None, own.size):
            raise UnsupportedError(
                f"A {called(tied)}'s shapes hold only on its own mesh, {own}. Trace it on the other one."
            )
        fixed = own
    if fixed and devices not in (None, fixed.size):
        raise InputError(f"The mesh {fixed} has {fixed.size} devices, not {devices}. Give the mesh or the count alone.")
    counts = (module.partitions, jax.device_count())
    devices = fixed.size if fixed else devices or next((count for count in counts if count > 1), _USUAL_DEVICES)
    if devices > limits.DEVICES:
        raise InputError(f"{devices:,} devices are more than the {limits.DEVICES:,} that can be searched. Give fewer.")
    return devices, fixed


def _is_tied_to_its_mesh(op: Op) -> bool:
    return op.name == "sdy.manual_computation" or op.attrs.get("call_target_name") == CUSTOM_PARTITIONING


def _left_fixed(annotations: Annotations) -> Iterator[str]:
    given = annotations.prediction
    regions = [op for op in annotations.dimensions.runs if _is_tied_to_its_mesh(op)]
    if regions:
        yield f"the mesh, since the shapes in a {called(regions[0])} hold only on that"
    skip = helpers(given)
    places = [f"the specs of the shard_map{at_line(op.loc.source, skip)}" for op in regions if op.regions]
    places += (f"the sharding {v!r}{at_line(v.op.loc.source, skip)}" for v in annotations.unsaid[:1] if v.op)
    yield from dict.fromkeys(places)


def _suggestion(
    annotations: Annotations, layout: Layout, chip: targets.Target, baseline: Cost, to_plan: Callable
) -> Suggestion:
    """Predicted once more from the start, with the result shardings spelled out as they will be pasted."""
    given, edit = annotations.prediction, annotations.edit_for(*layout)
    arguments, results = specs_at_entry(propagated_with(edit, given).module)
    left_open = Code(given, arguments, results).left_open
    returned = {i: None if i in left_open else results[i] for i in given.program.convention.results}
    program = edited_program(edit._replace(results=returned), given)
    prediction = predict_program(with_unread(program, arguments, layout.mesh), given.options)
    priced = cost(prediction, chip)
    edited = [(each, spec) for each, spec, old in zip(annotations, layout.choice, annotations.written) if spec != old]
    in_the_body = [(each, spec) for each, spec in edited if each.kind in (CONSTRAINT, SITE)]
    return Suggestion(
        mesh=dict(layout.mesh.shape),
        constraints=tuple(
            Constraint(each.source, each.type, PartitionSpec(*each.as_held(spec))) for each, spec in in_the_body if spec
        ),
        removed=tuple(dict.fromkeys(each.source for each, _ in in_the_body if each.kind == CONSTRAINT)),
        plan=to_plan(prediction),
        cost=priced,
        saving=baseline.step_seconds - priced.step_seconds,
        is_as_written=False,
        _prediction=prediction,
        _is_explicit=annotations.is_explicit,
    )


def _as_written(annotations: Annotations, baseline: Cost, to_plan: Callable) -> Suggestion:
    given = annotations.prediction
    return Suggestion(
        dict(annotations.mesh.shape), (), (), to_plan(given), baseline, 0.0, True, given, annotations.is_explicit
    )


def _nothing_fits(search: Search, found: Sequence[Suggestion], devices: int) -> Exception:
    if not found:
        return search.failure or InputError("The program has no array that could be split. Pass one with dimensions.")
    least = min((suggestion.cost for suggestion in found), key=lambda cost: cost.peak_memory)
    fraction = f"a memory fraction of {least.fitting_fraction:g}, " if least.fitting_fraction else ""
    return InputError(
        f"None of {counted(len(search.trials), 'layout')} on {counted(devices, 'device')} fits in "
        f"{format_bytes(search.limit)}: the smallest needs {format_bytes(least.peak_memory)}. "
        f"Use {fraction}more devices or a smaller batch, donate the state, or add jax.checkpoint."
    )


def _status(search: Search) -> str:
    best = f", best {format_seconds(search.best.step_seconds)}" if search.best and not search.best.excess else ""
    return counted(len(search.trials), "layout") + best
