"""What one step costs on a target: time, traffic and memory, for each device. Every figure is an estimate.

`durations.py` says how long each kernel and collective takes, and `schedule.py` how much of that overlaps:

    max(compute, communication)  <=  step_seconds  <=  compute + communication

What the step takes beyond its computation is exposed: `compute_seconds + exposed_seconds == step_seconds`.

It is the finished program that is priced, since an accelerator runs a reduce-scatter where the partitioner wrote an
all-reduce.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.names import any_layer, fold_numbers
from spmdsim.compiler.driver import on_platform, optimized
from spmdsim.compiler.options import Options
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost import targets
from spmdsim.cost.durations import Durations, largest_array, pattern_of
from spmdsim.cost.events import seconds_by
from spmdsim.cost.exposure import Exposure, exposures
from spmdsim.cost.kernels.graph import kernels_of
from spmdsim.cost.kernels.kernel import COMPUTE, HOST, LINKS
from spmdsim.cost.limit import MemoryLimit, memory_limit
from spmdsim.cost.memory import Memory, memory
from spmdsim.cost.schedule import Schedule
from spmdsim.cost.targets import Target, TargetLike
from spmdsim.cost.timing import Pattern
from spmdsim.cost.topology import AxisChoices, Edge, Placement, place
from spmdsim.cost.traffic import Traffic
from spmdsim.errors import InputError
from spmdsim.ir import Op
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.units import counted, format_bytes, format_flops, format_seconds
from spmdsim.records.wording import action

_SHOWN = 5
_CLOSE_CALL = 0.1  # Of the limit. The peak's usual error is within this.
_SECOND_TRY = 0.9
_NOTICED = 0.01  # Of the limit. To rematerialize less than this costs no time to speak of.


@dataclass(frozen=True, eq=False, repr=False)
class Cost:
    """An estimate for one device and one call of the program. `unpriced` names what it leaves out or guesses."""

    placement: Placement
    collectives: Collectives
    schedule: Schedule
    memory: Memory
    unpriced: tuple[str, ...]
    _limit: MemoryLimit
    _asked: Prediction
    _finished: Prediction
    _options: Options
    _model_flops: float | None = None

    @property
    def target(self) -> Target:
        return self.placement.target

    @property
    def step_seconds(self) -> float:
        """The best estimate of the step: collectives overlap with computation as far as their dependencies allow."""
        return self.schedule.step_seconds

    @property
    def compute_seconds(self) -> float:
        return self.schedule.busy[COMPUTE]

    def by(self, key: str) -> dict[str, float]:
        """`compute_seconds` for each "line", "scope", "dtype", "family" or "op", longest first."""
        return seconds_by((event for event in self.schedule.events if event.stream == COMPUTE), key)

    @property
    def communication_seconds(self) -> float:
        return self.schedule.busy[LINKS]

    @property
    def host_seconds(self) -> float:
        """The time for moving offloaded arrays to and from the host."""
        return self.schedule.busy[HOST]

    @property
    def exposed_seconds(self) -> float:
        """What collectives and transfers add to `compute_seconds`, which is the time of the kernels on their own."""
        return self.schedule.exposed_seconds

    @property
    def slowdown_seconds(self) -> float:
        """The part of `exposed_seconds` in which a GPU's kernels wait for the cores that a collective has taken."""
        return self.schedule.slowdown_seconds

    @functools.cached_property
    def exposures(self) -> tuple[Exposure, ...]:
        """The collectives for which computation waits a tenth of the step or more, each with `why`."""
        return tuple(exposures(self.schedule, self.placement))

    @property
    def seconds(self) -> float:
        """The step if no communication overlaps with computation."""
        return self.compute_seconds + self.communication_seconds + self.host_seconds

    @property
    def seconds_overlapped(self) -> float:
        """The step if all of it does."""
        return max(self.schedule.busy.values())

    @functools.cached_property
    def unmeasured(self) -> dict[str, float]:
        """The seconds of the step that are priced by models which were not measured on this chip, by their family."""
        events = (event for event in self.schedule.events if not event.is_measured)
        waits = (e if e.stream == COMPUTE else dataclasses.replace(e, seconds=e.exposed) for e in events)
        return {family: seconds for family, seconds in seconds_by(waits, "family").items() if seconds}

    @property
    def measured_share(self) -> float:
        """The share of the step that is priced by models which were fitted to this chip's own times."""
        return max(1 - sum(self.unmeasured.values()) / self.step_seconds, 0.0) if self.step_seconds else 1.0

    @property
    def flops(self) -> float:
        return self.schedule.flops

    @property
    def utilization(self) -> float:
        """The FLOP/s of the step, as a share of the chip's bf16 peak. Recomputation and replicated work count."""
        return self._share_of_peak(self.flops)

    @property
    def mfu(self) -> float | None:
        """Model FLOP/s utilization: the same for the `model_flops` that were given. None without them."""
        if self._model_flops is None:
            return None
        return self._share_of_peak(float(self._model_flops) / len(self.placement.coordinates))

    def _share_of_peak(self, flops: float) -> float:
        return flops / (self.step_seconds * self.target.matmul_rate("bf16")) if self.step_seconds else 0.0

    @property
    def bytes_sent(self) -> int:
        return self.collectives.total_bytes

    @property
    def memory_limit(self) -> int:
        """The bytes of the chip's memory that the job gets."""
        return self._limit.bytes

    @property
    def fitting_fraction(self) -> float | None:
        """For a step that does not fit on a GPU, the memory fraction under which it would."""
        return self._limit.fraction_for(self.peak_memory)

    @property
    def rematerializes(self) -> bool:
        """Whether XLA will compute values again to lower the peak. Neither the peak nor the step here allows for it."""
        disabled = self._options.flags.xla_disable_hlo_passes & {"rematerialization", "remat-pipeline"}
        excess = self.memory.temporary_bytes - _room(self._options, self._limit, self.memory)
        return not disabled and excess > _NOTICED * self.memory_limit

    @property
    def peak_memory(self) -> int:
        return self.memory.peak

    @property
    def margin(self) -> int:
        """The bytes of the `memory_limit` that are left at the peak. Negative if it does not fit."""
        return self.memory_limit - self.peak_memory

    @property
    def fits(self) -> bool:
        return self.margin >= 0

    @property
    def is_close_call(self) -> bool:
        """Whether the margin, either way, is too small for `fits` to be trusted."""
        return abs(self.margin) < _CLOSE_CALL * self.memory_limit

    def seconds_of(self, collective: Collective) -> float:
        """The time for one run of any collective on this mesh. One of a batch has its share of the batch's time."""
        if collective._op in self._per_byte:
            return self._per_byte[collective._op][0] * largest_array(collective)
        return self._pattern(collective).seconds(largest_array(collective))

    def exposed_of(self, collective: Collective) -> float:
        """How long computation waits for a collective during the step, in all its runs.

        It may be of the plan before the later passes. It then has its share of what became of its line's collectives.
        """
        if collective._op in self._per_byte:
            return self._per_byte[collective._op][1] * largest_array(collective)
        return self._exposed_by_line.get(_line(collective), 0.0) * collective.bytes * collective.runs

    @functools.cached_property
    def _per_byte(self) -> dict[Op, tuple[float, float]]:
        """For each collective op, the seconds of one run and the exposed seconds of all, for each of its bytes."""
        found: dict[Op, tuple[float, float]] = {}
        for event in self.schedule.events:
            size = sum(map(largest_array, event.collectives))
            for c in event.collectives:
                found[c._op] = event.seconds / size, event.exposed * event.runs / size
        return found

    @functools.cached_property
    def _exposed_by_line(self) -> dict[Hashable, float]:
        """The exposed seconds for each byte that a line sends over some axes, in the plan that was asked about."""
        exposed: dict[Hashable, float] = defaultdict(float)
        for c in self.collectives:
            exposed[_line(c)] += self.exposed_of(c) if c._op in self._per_byte else 0.0
        sent = collectives(self._asked.partitioned.module).by(_line)
        return {line: exposed[line] / max(listed.total_bytes, 1) for line, listed in sent.items()}

    def hops_of(self, collective: Collective) -> int:
        """How many links its slowest piece crosses, one after another."""
        return self._pattern(collective).hops

    @functools.cached_property
    def link_bytes(self) -> dict[Edge, float]:
        """The bytes that cross each edge of `placement.graph` during the step."""
        total = Traffic(self.placement)
        for used, size in self._bytes_by_pattern().items():
            total.loads += used.traffic().loads * float(size)
        return total.by_edge()

    def _pattern(self, collective: Collective) -> Pattern:
        return pattern_of(collective, self.placement)

    def _bytes_by_pattern(self) -> Counter[Pattern]:
        sizes: Counter[Pattern] = Counter()
        for collective in self.collectives:
            sizes[self._pattern(collective)] += largest_array(collective) * collective.runs
        return sizes

    def _busiest_links(self) -> dict[str, float]:
        """For each physical axis, the sum over collectives of what their busiest link carries."""
        totals: dict[str, float] = defaultdict(float)
        for used, size in self._bytes_by_pattern().items():
            for axis, load in used.busiest.items():
                totals[axis.name] += load * size
        return dict(sorted(totals.items()))

    def to_json(self) -> dict[str, Any]:
        times = ("step_seconds", "seconds", "seconds_overlapped", "compute_seconds", "communication_seconds")
        figures = (
            *times,
            "host_seconds",
            "exposed_seconds",
            "slowdown_seconds",
            "flops",
            "utilization",
            "mfu",
            "bytes_sent",
        )
        return {
            "estimate": True,
            "target": self.target.name,
            "placement": str(self.placement),
            **{name: getattr(self, name) for name in (*figures, "peak_memory", "fits", "margin")},
            **{name: getattr(self, name) for name in ("memory_limit", "fitting_fraction", "rematerializes")},
            "busiest_link_bytes": self._busiest_links(),
            "memory": self.memory.to_json(),
            "collectives": [
                {"collective": repr(c), "count": c.count, "seconds": self.seconds_of(c), "hops": self.hops_of(c)}
                | {"exposed": self.exposed_of(c)}
                for c in self.collectives
            ],
            "exposures": [{"name": each.name, "seconds": each.seconds, "why": each.why} for each in self.exposures],
            "measured_share": self.measured_share,
            "unmeasured": self.unmeasured,
            "unpriced": list(self.unpriced),
        }

    def __repr__(self) -> str:
        lines = [f"Estimate for each device on {self.placement}{self.target.doubt}"]
        doubts = {"trust": [self._trust()], "not priced": self.unpriced}
        for label, rows in (self._time_rows() | self._memory_rows() | doubts).items():
            lines += [f"  {label if index == 0 else '':15}{row}" for index, row in enumerate(rows)]
        return "\n".join(lines)

    def _trust(self) -> str:
        shares = {family: seconds / self.step_seconds for family, seconds in self.unmeasured.items()}
        rest = ", ".join(f"{family} {share:.0%}" for family, share in list(shares.items())[:_SHOWN] if share >= 0.005)
        measured = f"{self.measured_share:.0%} of the step is priced by models measured on this chip"
        return f"{measured}; not measured: {rest}" if rest else measured

    def _time_rows(self) -> dict[str, Sequence[str]]:
        sent = f"{format_bytes(self.bytes_sent)} sent in {counted(sum(c.runs for c in self.collectives), 'collective')}"
        times = [
            (sum(map(self.exposed_of, alike)), sum(self.seconds_of(c) * c.runs for c in alike), name)
            for name, alike in self.collectives.by(action).items()
        ]
        links = ", ".join(f"{format_bytes(size)} along {name}" for name, size in self._busiest_links().items())
        lost = self.slowdown_seconds
        slowed = f", of which {format_seconds(lost)} in kernels that a collective slows" if lost else ""
        return {
            "step": [
                f"{format_seconds(self.step_seconds)} ({format_seconds(self.seconds_overlapped)} with full overlap, "
                f"{format_seconds(self.seconds)} with none)"
            ],
            "utilization": [
                f"{self.utilization:.0%} of the peak bf16 FLOP/s"
                + ("" if self.mfu is None else f"; MFU {self.mfu:.0%}")
            ],
            "compute": [
                f"{format_seconds(self.compute_seconds)} for {format_flops(self.flops)} and their memory traffic"
            ],
            "exposed": [
                format_seconds(self.exposed_seconds) + slowed,
                *(f"{format_seconds(each.seconds):>9}  {each.name}: {each.why}" for each in self.exposures),
            ]
            if self.collectives or self.host_seconds
            else [],
            "communication": [
                f"{format_seconds(self.communication_seconds)} for {sent}" if self.collectives else "none",
                *(
                    f"{format_seconds(seconds):>9}  {name}, {_how_exposed(exposed, seconds)}"
                    for exposed, seconds, name in sorted(times, reverse=True)[:_SHOWN]
                ),
            ],
            "offloading": self._host_rows(),
            "busiest links": [links] if links else [],
        }

    def _host_rows(self) -> Sequence[str]:
        if not self.host_seconds:
            return []
        exposed = sum(event.exposed * event.runs for event in self.schedule.events if event.stream == HOST)
        return [f"{format_seconds(self.host_seconds)} to and from the host, {_how_exposed(exposed, self.host_seconds)}"]

    def _verdict(self) -> str:
        room, margin = format_bytes(self.memory_limit), format_bytes(abs(self.margin))
        verdict = f"fits in {room} with {margin} to spare" if self.fits else f"DOES NOT FIT in {room}, by {margin}"
        if condition := self._limit.condition_for(self.peak_memory):
            verdict += f", given {condition}"
        return verdict + (", a close call" if self.is_close_call else "") + self._remedy()

    def _remedy(self) -> str:
        """What ends a sentence about the limit."""
        if fraction := self.fitting_fraction:
            slower = ", and XLA would then rematerialize" if self.rematerializes else ""
            return f". It would fit with {self._limit.variable}={fraction:g}{slower}"
        if self.rematerializes and self.fits:
            return ". XLA will rematerialize, so the step will be slower"
        is_within_reach = self.peak_memory - self.memory.temporary_bytes / 2 <= self.memory_limit
        return ". XLA will try to rematerialize, which is slower" if self.rematerializes and is_within_reach else ""

    def _memory_rows(self) -> dict[str, Sequence[str]]:
        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for live in self.memory.largest:
            place = f" at {any_layer(live.source)}" if live.source.stack else ""
            name = fold_numbers(live.name) if live.kind == "argument" else live.name
            alike[live.type, name + place].append(live.bytes)
        largest = sorted(alike.items(), key=lambda item: -sum(item[1]))[:_SHOWN]
        return {
            "memory": [
                f"{self.memory}: {self._verdict()}",
                *(
                    f"{format_bytes(sum(sizes)):>9}  {f'{len(sizes)} × ' * (len(sizes) > 1)}{type}  {name}"
                    for (type, name), sizes in largest
                ),
            ]
        }


_IN_USE: WeakValueDictionary[Any, Cost] = WeakValueDictionary()  # So that findings do not price a plan once more.


def cost(
    prediction: Prediction,
    target: TargetLike | None = None,
    *,
    slice_shape: str | Sequence[int] | None = None,
    placement: AxisChoices | None = None,
    kernels: Mapping[str, Any] | None = None,
    model_flops: float | None = None,
) -> Cost:
    if model_flops is not None and not (isinstance(model_flops, numbers.Real) and 0 < float(model_flops) < 1e30):
        raise InputError(f"model_flops is {model_flops!r}. Give the FLOPs of one step on all devices, such as 6e15.")
    chip = targets.load(target)
    placed = place(mesh_axes(prediction), chip, slice_shape=slice_shape, placement=placement)
    cluster, devices = prediction.program.cluster, prediction.program.devices
    if cluster and devices and cluster.target == chip and not (slice_shape or placement):
        placed = cluster.of_mesh(placed.mesh, [device.id for device in devices])
    return priced(prediction, optimized(compiled_for(prediction, chip)), placed, kernels, model_flops)


def compiled_for(prediction: Prediction, chip: Target) -> Prediction:
    """What the chip's own compiler makes of the program."""
    return on_platform(prediction, chip.platform, nvlink_domain=math.prod(chip.largest_slice))


def priced(
    prediction: Prediction,
    finished: Prediction,
    placed: Placement,
    kernels: Mapping[str, Any] | None = None,
    model_flops: float | None = None,
    options: Options | None = None,
) -> Cost:
    """The cost of one `finished` form of a prediction, whichever back end made it. Other `options` only schedule it."""
    limit = memory_limit(placed.target, prediction.program.environment)
    key = (prediction, finished, placed, limit, model_flops) if not (kernels or options) else None
    if known := _IN_USE.get(key):
        return known
    options = options or finished.options
    listed = collectives(finished.partitioned.module)
    durations = Durations(kernels_of(finished), placed, listed, kernels)
    schedule, used = _scheduled(finished, durations, options, limit)
    made = Cost(placed, listed, schedule, used, durations.unpriced, limit, prediction, finished, options, model_flops)
    if key:
        _IN_USE[key] = made
    return made


def _scheduled(
    finished: Prediction, durations: Durations, options: Options, limit: MemoryLimit
) -> tuple[Schedule, Memory]:
    """Overlap keeps values alive for longer. If that takes too much, XLA schedules again against a lower limit."""
    schedule = Schedule(finished, durations, options)
    used = memory(finished, schedule.moments)
    room = _room(options, limit, used)
    if used.temporary_bytes <= room or (least := memory(finished)).peak >= used.peak:
        return schedule, used
    schedule = Schedule(finished, durations, options, slack=max(int(_SECOND_TRY * room) - least.temporary_bytes, 0))
    used = memory(finished, schedule.moments)
    return schedule, used if used.temporary_bytes <= room else min(used, least, key=lambda each: each.peak)


def _room(options: Options, limit: MemoryLimit, used: Memory) -> int:
    """For temporaries."""
    percent = options.flags.xla_gpu_memory_limit_slop_factor if limit.card else 100
    return limit.for_temporaries(used.fixed_bytes, percent)


def mesh_axes(prediction: Prediction) -> list[tuple[str, int]]:
    module = prediction.partitioned.module
    axes = list(prediction.mesh.shape.items()) if prediction.mesh else [("partitions", module.partitions)]
    return ([("replicas", module.replicas)] if module.replicas > 1 else []) + axes


def _line(collective: Collective) -> Hashable:
    """What a collective keeps through the later passes, which may change its kind and its size."""
    return collective.source, collective.axes


def _how_exposed(exposed: float, seconds: float) -> str:
    if exposed >= 0.995 * seconds:
        return "all exposed"
    return f"{format_seconds(exposed)} exposed" if exposed > 0.005 * seconds else "hidden"
