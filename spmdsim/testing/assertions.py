"""Each assertion fails with the collectives at fault, their source lines and their reasons."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from spmdsim.analysis.diff import Decisions
from spmdsim.cost.usage import peak_of
from spmdsim.errors import InputError
from spmdsim.records.collective import KINDS, Collective
from spmdsim.records.source import file_label
from spmdsim.records.units import format_bytes, parse_bytes
from spmdsim.report import diffs
from spmdsim.sharding.notation import format_axes
from spmdsim.testing.judged import Judged, check_can_fail
from spmdsim.xla import compare
from spmdsim.xla.jobs import CPU_FOR_TPU
from spmdsim.xla.observation import LAST_RESORT
from spmdsim.xla.pricing import chip_for

Key = tuple[str, frozenset[str] | None]
"""A kind of collective, with the axes that it crosses or None for any."""


def assert_no_collectives(program: Any, /, *args: Any, **options: Any) -> None:
    """Nothing moves between devices."""
    __tracebackhide__ = True
    judged = Judged(program, args, options)
    if judged.decisions.collectives:
        raise AssertionError(_report("Expected no collectives", judged.explained()))


def assert_collectives(program: Any, /, *args: Any, counts: Mapping[Any, int], **options: Any) -> None:
    """There are exactly these, and no others: `counts={"all_gather": 2, ("all_reduce", "data"): 1}`.

    A key is a kind, or a kind with the axis or axes that it crosses; a bare kind takes what the others leave.
    A collective in a loop counts once.
    """
    __tracebackhide__ = True
    if not isinstance(counts, Mapping):
        raise InputError(f"counts is {counts!r}. Give a dict by kind, such as {{'all_gather': 2}}.")
    wanted = {_key(key): count for key, count in counts.items()}
    judged = Judged(program, args, options)
    _check_axes(wanted, judged.decisions)

    def key_of(c: Collective) -> Key:
        exact = c.kind, frozenset(c.axes)
        return exact if exact in wanted or (c.kind, None) not in wanted else (c.kind, None)

    found = Counter(map(key_of, judged.decisions.collectives))
    if wrong := [key for key in wanted | found if found[key] != wanted.get(key, 0)]:
        faults = (f"Expected {wanted.get(key, 0)} {_spelled(key)}, found {found[key]}" for key in wrong)
        raise AssertionError(_report(".\n".join(faults), judged.explained()))


def assert_bytes_at_most(
    program: Any, /, *args: Any, budget: float | str, trips: int | Mapping[str, int] | None = None, **options: Any
) -> None:
    """Each device sends at most `budget` in one call: a number of bytes, or text such as "1.5 MiB".

    A loop runs as often as the arguments say. If they do not, `trips` must: as one number for all such loops, or by
    each one's line, as in `{"solver.py:12": 100}`.
    """
    __tracebackhide__ = True
    limit, judged = _bytes(budget), Judged(program, args, options)
    judged.count_trips(trips)
    if (sent := judged.decisions.collectives.total_bytes) > limit:
        problem = f"Each device sends {format_bytes(sent - limit)} more than the budget of {format_bytes(limit)}"
        raise AssertionError(_report(problem, judged.explained()))
    if endless := judged.decisions.collectives.filter(lambda c: c.count is None):
        loop, _ = endless[0]._runs.unknown[0]
        stated = f'{{"{file_label(loop.file)}:{loop.line}": 100}}' if loop.file else "100"
        raise AssertionError(
            f"Inconclusive. The loop at {loop} has no known length, and it holds {endless[0]}.\n"
            f"State the most iterations that it takes, as in trips={stated}, or pass the number as a concrete argument."
        )


def assert_memory_at_most(program: Any, /, *args: Any, budget: float | str, target: Any = None, **options: Any) -> None:
    """One device's peak is at most `budget`. It is XLA's own, or with `of="prediction"` our estimate."""
    __tracebackhide__ = True
    limit, chip = _bytes(budget), None if target is None else chip_for(target, options.get("platform"))
    judged = Judged(program, args, options, chip=chip, memory=True)
    peak = judged.decisions.usage.peak
    if judged.observation is None:
        peak = peak or peak_of(
            judged.plan.memory if judged.decisions.platform == "cpu" else judged.plan.optimized().memory
        )
    elif CPU_FOR_TPU in judged.decisions.notes or (chip and chip.platform != judged.decisions.platform):
        raise InputError("XLA's peak here is for another kind of chip than the target. Give of='prediction'.")
    elif peak is None or judged.observation.peak_memory is None:
        raise AssertionError(
            "Inconclusive. XLA was not seen to assign its buffers. Give the function, a Compiled or a dump folder."
        )
    if peak.total > limit:
        over = f"{format_bytes(peak.total - limit)} more than the budget of {format_bytes(limit)}"
        problem = f"The peak, {peak.basis}, is {format_bytes(peak.total)} on each device, which is {over}."
        raise AssertionError("\n".join([problem, *diffs.largest(peak)]))


def assert_no_last_resort(program: Any, /, *args: Any, **options: Any) -> None:
    """No reshard falls back on replicating a whole array, which XLA calls an involuntary full rematerialization."""
    __tracebackhide__ = True
    judged = Judged(program, args, options)
    if judged.observation and judged.observation.seconds is None:
        raise InputError("XLA reports a last resort only in its log while it compiles. Give the function or Lowered.")
    warnings = [note for note in judged.decisions.notes if note.startswith(LAST_RESORT)]
    if warnings or any(c.why and c.why.last_resort for c in judged.decisions.collectives):
        culprits = diffs.listing(c for c in judged.explained().collectives if c.why and c.why.last_resort)
        said = warnings or ["A whole array is replicated as a last resort."]
        advice = "Constrain it to a sharding in between, so that each step moves one axis."
        raise AssertionError("\n".join(filter(None, [*said, culprits, advice])))


def assert_agrees_with_xla(program: Any, /, *args: Any, **options: Any) -> None:
    """XLA inserts the predicted collectives and computes the right numbers. The options are those of `compare`."""
    __tracebackhide__ = True
    if not (comparison := compare(program, *args, **options)):
        raise AssertionError(
            str(comparison)
            if comparison.status == "differs"
            else f"The comparison with XLA is inconclusive.\n{comparison}"
        )
    check_can_fail(comparison.observation._decisions)


def _report(problem: str, decisions: Decisions) -> str:
    parts = [
        f"{problem}.",
        f"In {diffs.title(decisions)}:",
        diffs.listing(decisions.collectives),
        diffs.totals(decisions.collectives),
    ]
    return "\n".join(filter(None, parts))


def _key(given: Any) -> Key:
    kind, *axes = given if isinstance(given, tuple) and given else (given,)
    if (kind := str(kind).replace("-", "_")) not in KINDS:
        raise InputError(f"No collective is called {kind!r}. Choose from {', '.join(KINDS)}.")
    names = frozenset(name for axis in axes for name in (axis if isinstance(axis, tuple) else (axis,)))
    return kind, names or None


def _check_axes(wanted: Mapping[Key, int], decisions: Decisions) -> None:
    """A misspelt axis with a count of 0 would otherwise pass for ever."""
    known = decisions.mesh.shape if decisions.mesh else {}
    if unknown := sorted(str(axis) for _, axes in wanted for axis in axes or () if axis not in known):
        advice = f"Choose from {', '.join(known)}." if known else "Give mesh= to name the groups."
        raise InputError(f"The program's mesh has no axis {unknown[0]!r}. {advice}")


def _spelled(key: Key) -> str:
    return f"{key[0]} over {format_axes(sorted(key[1]))}" if key[1] else key[0]


def _bytes(budget: float | str) -> float:
    if isinstance(budget, int | float) and budget >= 0:
        return budget
    if (size := parse_bytes(str(budget))) is not None:
        return size
    raise InputError(f"The budget {budget!r} is not a size. Give a number of bytes, or text such as '1.5 MiB'.")
