"""`advise` and `sweep`: they take what `predict` takes, put a question to `search/`, and answer with plans."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spmdsim.compiler.driver import on_platform, predict_program
from spmdsim.cost import limit, targets
from spmdsim.frontend.load import load, with_arguments
from spmdsim.plan import Plan, predict
from spmdsim.search.advice import advice_for
from spmdsim.search.advice.suggestion import Advice
from spmdsim.search.arguments import check_positive
from spmdsim.search.sweep.ranking import Choice, Ranking
from spmdsim.search.sweep.sweeping import Sweep


def advise(
    program: Any,
    /,
    *args: Any,
    target: targets.TargetLike | None = None,
    devices: int | None = None,
    mesh: str | Mapping[str, int] | None = None,
    memory_limit: float | None = None,
    budget: float = 30.0,
    top: int = 3,
    progress: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
) -> Advice[Plan]:
    """The `top` fastest shardings found in `budget` seconds that fit in `memory_limit` bytes, or in what a job gets.

    `program` is a Plan, or anything that `predict` takes; it need have no shardings. The search tries meshes of
    `devices` devices (by default as many as the program has, else as JAX has, else 8), or only `mesh` if that gives
    sizes by axis name. A progress bar is shown on a terminal, unless `progress` says otherwise.
    """
    chip = targets.load(target)
    for name, number in {"budget": budget, "memory_limit": memory_limit, "top": top, "devices": devices}.items():
        check_positive(name, number, whole=name in ("top", "devices"), optional=name in ("memory_limit", "devices"))
    loaded = None if isinstance(program, Plan) else load(program, args, kwargs, platform, chip.platform)
    start = time.monotonic()
    given = on_platform(predict_program(loaded) if loaded else program._prediction, chip.platform)
    chip = chip.limited_to(memory_limit)
    return advice_for(given, chip, devices, mesh, limit.memory_limit(chip).bytes, start, budget, top, progress, Plan)


def sweep(
    build: Callable[..., Any],
    choices: Iterable[Choice] | Mapping[str, Iterable[Any]],
    *,
    target: targets.TargetLike | None = None,
    memory_limit: float | None = None,
    per: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Ranking[Plan]:
    """The choices that fit in `memory_limit` bytes, or in what a job gets, fastest first. The others are in `.rest`.

    `build(**choice)` gives what `predict` takes, or a pair of a function and its arguments. `choices` is a list of
    dicts, or a dict of lists whose every combination is tried. Steps of different sizes compare by their time `per`
    unit of one of the keys, such as "batch". A progress bar is shown on a terminal, unless `progress` says otherwise.
    """
    work = Sweep.of(build, choices, target, memory_limit, per, compiler_options, plan_of)
    return work.ranking(list(work.run(progress)))


def plan_of(built: Any, platform: str, flags: Mapping[str, Any]) -> Plan:
    """The plan of what a sweep's `build` returned."""
    subject, args = with_arguments(built._prediction.program if isinstance(built, Plan) else built)
    return predict(load(subject, args, implied=platform), platform=platform, compiler_options=flags)
