"""Collectives that computation waits for, and the flags that would hide them. `cost/exposure.py` says why it waits.

    the scheduler is off, or a kind is synchronous    switch it on             the same kernels are scheduled again
    it opens or closes a loop's iteration             pipeline it, or unroll   the later passes run again
    it is launched with too many others, or too few   a combiner's threshold   likewise

One cause can hide another: an A100 needs its scheduler before the pipeliner is of any use. So each flag is tried on top
of those that have helped, and together they are one finding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from spmdsim.compiler.driver import optimized, unoptimized
from spmdsim.compiler.flags import ASYNC_ON_TPU, OLDER_NAMES, Flags
from spmdsim.compiler.options import Options
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost, priced
from spmdsim.cost.exposure import Cause, Exposure
from spmdsim.records.collective import Collectives
from spmdsim.search.findings.context import Fix, Occurrence, only
from spmdsim.search.findings.trials import Outcome, Saving, changes

_GAIN = 0.05  # Of the step. Less is not worth a flag.
_MOST_TRIALS = 3
_OF_THE_SCHEDULE_ALONE = (Cause.NO_SCHEDULER, Cause.SYNCHRONOUS, Cause.MEMORY)
_MORE_MEMORY = 1.25
_LEVEL, _SCHEDULER = "optimization_level", "xla_gpu_enable_latency_hiding_scheduler"
_Settings = Mapping[str, Any]


class _Mended(NamedTuple):
    """The `cost` under more `flags`, which hide what was `exposed`."""

    cost: Cost
    flags: _Settings
    exposed: tuple[Exposure, ...]


def exposed_collectives(
    prediction: Prediction, cost: Cost, others: Iterable[Outcome]
) -> Iterator[tuple[Occurrence, Outcome]]:
    """While the fixes of `others` would change the step much, it is too early to look at flags."""
    saved = sum(outcome.saving.step_seconds for outcome in others)
    if prediction.options.platform != cost.target.platform or saved >= _GAIN * cost.step_seconds:
        return
    best, tried = _Mended(cost, {}, ()), list[_Settings]()
    while len(tried) < _MOST_TRIALS and (untried := next((e for e in _remedies(best.cost) if e[1] not in tried), None)):
        exposure, flags = untried
        tried.append(flags)
        after = _cost_under(flags, exposure.cause, prediction, best.cost)
        if _has_room(cost, after) and best.cost.step_seconds - after.step_seconds >= _GAIN * cost.step_seconds:
            best = _Mended(after, {**best.flags, **flags}, (*best.exposed, exposure))
        elif exposure.cause is Cause.NO_SCHEDULER and any(_remedies(after)):  # It may be needed for the next one.
            best = _Mended(after, flags, (exposure,))
    if cost.step_seconds - best.cost.step_seconds >= _GAIN * cost.step_seconds > 0:
        yield _reported(cost, best)


def _cost_under(flags: _Settings, cause: Cause, prediction: Prediction, cost: Cost) -> Cost:
    options = dataclasses.replace(cost._options, given={**cost._options.given, **flags}).on(cost._options.platform)
    if cause in _OF_THE_SCHEDULE_ALONE:
        return priced(cost._asked, cost._finished, cost.placement, options=options)
    flagged = dataclasses.replace(unoptimized(prediction), options=options)
    return priced(flagged, optimized(flagged), cost.placement)


def _has_room(old: Cost, new: Cost) -> bool:
    is_bearable = new.fits if old.fits else new.peak_memory <= _MORE_MEMORY * old.peak_memory
    return is_bearable and (old.rematerializes or not new.rematerializes)


def _remedies(cost: Cost) -> Iterator[tuple[Exposure, _Settings]]:
    can_hide = (1 - cost.target.slowdown) * cost.compute_seconds >= _GAIN * cost.step_seconds
    remedy = _on_a_tpu if cost.target.platform == "tpu" else _on_a_gpu
    for exposure in cost.exposures:
        if (can_hide or exposure.cause is Cause.SMALL) and (flags := remedy(exposure, cost._options)):
            yield exposure, flags


def _on_a_tpu(exposure: Exposure, options: Options) -> _Settings:
    """Only what the user has switched off. Whether a TPU could overlap more than its defaults do was not measured."""
    switches = ASYNC_ON_TPU.get(exposure.collectives[0].kind, ()) if exposure.cause is Cause.SYNCHRONOUS else ()
    return {name: "true" for name, _ in options.flags.others if name in switches}


def _on_a_gpu(exposure: Exposure, options: Options) -> _Settings:
    batch, flags = exposure.events[0].collectives, options.flags
    kind = batch[0].kind
    threshold = f"xla_gpu_{kind}_combine_threshold_bytes"
    match exposure.cause:
        case Cause.NO_SCHEDULER:
            return {_SCHEDULER: "true"}
        case Cause.SYNCHRONOUS if kind in flags.xla_gpu_disable_async_collectives:
            return {"xla_gpu_disable_async_collectives": "NOOP"}
        case Cause.MEMORY:
            return {"xla_gpu_memory_limit_slop_factor": max(2 * flags.xla_gpu_memory_limit_slop_factor, 100)}
        case Cause.SMALL if getattr(flags, threshold, 0) < (default := getattr(Flags, threshold, 0)):
            return {threshold: 1 << default.bit_length()}
        case Cause.COMBINED if hasattr(flags, threshold):  # The power of two that makes about four launches of it.
            return {threshold: 1 << (sum(c._op.result.type.bytes for c in batch) // 8).bit_length()}
        case Cause.OPENS_ITERATION | Cause.CLOSES_ITERATION:
            return _across_iterations(kind, options)
    return {}


def _across_iterations(kind: str, options: Options) -> _Settings:
    """The pipeliner alone makes a loop copy what it carries, which unrolling avoids. O1 switches on both."""
    switch = f"xla_gpu_enable_pipelined_{kind}"
    if switch in OLDER_NAMES and not options.is_o1:
        return {_LEVEL: "O1"}
    if switch in OLDER_NAMES and options.pipelining_of(kind) != "on":
        return {OLDER_NAMES[switch]: "on"}
    return {"xla_gpu_enable_while_loop_double_buffering": "true"} if options.unrolling == "no_unroll" else {}


def _instruction(flags: _Settings, options: Options) -> str:
    """What `compiler_options` sets would override the environment."""
    steps = ['set jax_optimization_level to "O1"'] if _LEVEL in flags else []
    implied = (
        (_LEVEL, _SCHEDULER) if steps and options.flags.xla_gpu_enable_latency_hiding_scheduler is None else (_LEVEL,)
    )
    if others := [name for name in flags if name not in implied]:
        variable = "LIBTPU_INIT_ARGS" if options.platform == "tpu" else "XLA_FLAGS"
        if options.given.keys() & others:
            steps.append(f"put {', '.join(f'{name}={flags[name]}' for name in others)} in compiler_options")
        else:
            steps.append(f"add {' '.join(f'--{name}={flags[name]}' for name in others)} to {variable}")
    text = ", and ".join(steps)
    return f"{text[0].upper()}{text[1:]}."


def _reported(old: Cost, best: _Mended) -> tuple[Occurrence, Outcome]:
    new, first = best.cost, best.exposed[0]
    message = f"Computation waits for {first.name}, since {first.why}."
    if second := next((each for each in best.exposed if each.cause is not first.cause), None):
        message += f" It would still wait for {second.name}, since {second.why}."
    fix = Fix(_instruction(best.flags, old._options))
    source, moved = first.collectives[0].source, Collectives(first.collectives)
    saving = Saving(old.step_seconds - new.step_seconds, 0.0, old.peak_memory - new.peak_memory)
    words = f"Tried for {old.target.label}: {changes(old, new)}."
    occurrence = Occurrence("exposed-collective", source, message, "", only(fix), moved, seconds=first.seconds)
    return occurrence, Outcome(fix, saving, saving.step_seconds / old.step_seconds, words, new._finished, new)
