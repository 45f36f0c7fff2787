"""Peak memory on one device, and what fills it. `buffers.py` says which buffers are in use when."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from spmdsim._util.positions import first_positions
from spmdsim.analysis.names import argument_names
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.buffers import Assignment, Buffer
from spmdsim.cost.events import line_of
from spmdsim.cost.kernels.fusion import is_relabelling
from spmdsim.cost.kernels.graph import Kernels, kernels_of
from spmdsim.cost.kernels.in_place import IN_PLACE
from spmdsim.cost.ordering import frugal_orders
from spmdsim.cost.overlap import Moments, one_at_a_time
from spmdsim.errors import InputError
from spmdsim.frontend.program import Program
from spmdsim.ir import Block, Op, Value
from spmdsim.records.source import Source
from spmdsim.records.units import format_bytes
from spmdsim.sharding.arithmetic import ceil_div

ARGUMENT, RESULT, SAVED, GATHERED, TEMPORARY = "argument", "result", "saved for backward", "gathered", "temporary"
KEPT_ALIVE = "kept alive"
_POINTER = 8  # XLA returns several results as a tuple, which is a table with an entry for each.


@dataclass(frozen=True)
class LiveValue:
    """One device's shard of a value."""

    name: str
    type: str
    bytes: int
    source: Source
    role: str

    @property
    def kind(self) -> str:
        """Its `role`, but what is "saved for backward" or "gathered" is a "temporary" too."""
        return self.role if self.role in (ARGUMENT, RESULT) else TEMPORARY

    @property
    def scope(self) -> str:
        return self.source.scope

    @property
    def line(self) -> str:
        return line_of(self.source)


@dataclass(frozen=True, eq=False, repr=False)
class Memory:
    """Bytes on one device. `timeline` has what is alive during each kernel in order, with one iteration of a loop."""

    peak: int
    argument_bytes: int
    output_bytes: int
    donated_bytes: int
    beside_bytes: int
    """What the device holds that XLA knows nothing of: unread arguments, and a script's other arrays."""
    timeline: list[tuple[Op, int]]
    _step: int
    _assignment: Assignment
    _prediction: Prediction

    @property
    def fixed_bytes(self) -> int:
        """The arguments and results, which no schedule can make smaller."""
        return self.argument_bytes + self.output_bytes - self.donated_bytes

    @property
    def temporary_bytes(self) -> int:
        return max(self.peak - self.fixed_bytes - self.beside_bytes, 0)

    @cached_property
    def largest(self) -> tuple[LiveValue, ...]:
        """Every value that is alive at the peak, largest first."""
        arguments = kernels_of(self._prediction).module.main.body.args
        names = dict(zip(arguments, argument_names(self._prediction), strict=True))
        results, found = set(self._assignment.results), []
        for buffer in self._in_use():
            if (value := buffer.values[0][1]) in names:
                found.append(LiveValue(names[value], repr(value), buffer.size, Source(), ARGUMENT))
            elif buffer in results:
                found.append(_described(buffer.values[-1][1], buffer.size, names, RESULT))
            else:
                value = buffer.value_at(self._step)
                role = _role(value, self._assignment.last_reader.get(value))
                found.append(_described(value, buffer.size, names, role))
        return tuple(sorted([*found, *_beside(self._prediction.program)], key=lambda live: -live.bytes))

    def holders(self) -> Iterator[tuple[int | None, Op | None, int]]:
        """For each buffer at the peak: the position of its argument or else the op that fills it, and its bytes."""
        arguments = first_positions(kernels_of(self._prediction).module.main.body.args)
        for buffer in self._in_use():
            yield arguments.get(buffer.values[0][1]), _maker(buffer.value_at(self._step)), buffer.size

    def _in_use(self) -> Iterator[Buffer]:
        for buffer in self._assignment.buffers:
            if buffer.first <= self._step <= buffer.last and not any(self._step in pause for pause in buffer.pauses):
                yield buffer

    def by(self, key: str) -> dict[str, int]:
        """The bytes at the peak for each "role", "line" or "scope", most first."""
        if key not in ("role", "line", "scope"):
            raise InputError(f"Memory cannot be split by {key!r}. Choose role, line or scope.")
        sizes: Counter[str] = Counter()
        for live in self.largest:
            sizes[getattr(live, key)] += live.bytes
        return dict(sizes.most_common())

    def to_json(self) -> dict[str, Any]:
        totals = {name: getattr(self, name) for name in ("peak", "argument_bytes", "output_bytes", "donated_bytes")}
        largest = [vars(live) | {"source": str(live.source), "kind": live.kind} for live in self.largest[:20]]
        return totals | {"roles": self.by("role"), "largest": largest}

    def __repr__(self) -> str:
        donated = f", {format_bytes(self.donated_bytes)} of them donated" if self.donated_bytes else ""
        return (
            f"{format_bytes(self.peak)} at the peak (arguments {format_bytes(self.argument_bytes)}{donated}; "
            f"results {format_bytes(self.output_bytes)})"
        )


def memory(prediction: Prediction, moments: Mapping[Block, Moments] | None = None) -> Memory:
    """Under a schedule for each block. Without one, nothing overlaps and the order is the one that needs least."""
    kernels = kernels_of(prediction)
    body, donated = kernels.module.main.body, kernels.donated
    moments = moments or {block: one_at_a_time(order) for block, order in frugal_orders(prediction).items()}
    lends_results = kernels.platform != "gpu" or prediction.options.behaviours.results_hold_temporaries
    assignment = Assignment(kernels, moments, donated, lends_results)
    table = _POINTER * len(body.returns) if len(body.returns) > 1 else 0
    beside = sum(live.bytes for live in _beside(prediction.program))
    before, *during = (_bytes_in_use(assignment) + table + beside).tolist()
    step = int(np.argmax(during)) if during else -1
    arguments, results = ([v for v in values if v not in kernels.on_host] for values in (body.args, body.returns))
    return Memory(
        peak=during[step] if during else before,
        argument_bytes=_total(kernels, arguments),
        output_bytes=_total(kernels, results) + table,
        donated_bytes=_total(kernels, donated),
        beside_bytes=beside,
        timeline=list(zip(assignment.steps, during, strict=True)),
        _step=step,
        _assignment=assignment,
        _prediction=prediction,
    )


def _beside(program: Program) -> Iterator[LiveValue]:
    """An unread argument whose sharding is not known is taken to be spread over all devices."""
    unread = 0
    for each in program.unread:
        unread += (size := ceil_div(each.bytes, each.shards or program.module.partitions))
        yield LiveValue(f"{each.name}, which is not read", each.type, size, Source(), ARGUMENT)
    if program.kept_alive > unread:
        yield LiveValue("the script's other arrays", "", program.kept_alive - unread, Source(), KEPT_ALIVE)


def _bytes_in_use(assignment: Assignment) -> np.ndarray:
    """Before the first step, and at each."""
    changes = [0] * (len(assignment.steps) + 2)
    for buffer in assignment.buffers:
        changes[buffer.first + 1] += buffer.size
        changes[buffer.last + 2] -= buffer.size
        for pause in buffer.pauses:
            changes[pause.start + 1] -= buffer.size
            changes[pause.stop + 1] += buffer.size
    return np.cumsum(np.array(changes[:-1], object))


def _total(kernels: Kernels, values: Iterable[Value]) -> int:
    return sum(kernels.room(value.type) for value in values)


def _described(value: Value, size: int, arguments: Mapping[Value, str], role: str) -> LiveValue:
    op = _maker(value)
    if op is None:
        name = f"copy of {arguments[value]}" if value in arguments else "loop carry"
        return LiveValue(name, repr(value), size, value.op.loc.source if value.op else Source(), role)
    return LiveValue(
        _copy_name(op, arguments) if op.name == "copy" else op.name, repr(value), size, op.loc.source, role
    )


def _copy_name(copy: Op, arguments: Mapping[Value, str]) -> str:
    source = copy.operands[0]
    while source.op and is_relabelling(source.op):
        source = source.op.operands[0]
    name = arguments.get(source) or (source.op.name if source.op else "loop carry")
    return f"copy of {name}" if IN_PLACE in copy.attrs else f"copy of {name} in another layout"


def _maker(value: Value) -> Op | None:
    """The op that computes a value. For what a scan stacks, it is the one that computes each piece."""
    op = value.op
    if op is None or op.name != "while":
        return op
    inner = _maker(op.regions[1].returns[op.results.index(value)])
    if inner is None or inner.name != "dynamic_update_slice":
        return inner
    piece = inner.operands[1]
    while piece.op and is_relabelling(piece.op):
        piece = piece.op.operands[0]
    return _maker(piece) or inner


def _role(value: Value, last_reader: Op | None) -> str:
    op = _maker(value) or value.op
    if op is None or op.name == "copy":
        return TEMPORARY
    if op.name == "all_gather":
        return GATHERED
    is_saved = last_reader and last_reader.loc.source.phase != "forward" and op.loc.source.phase == "forward"
    return SAVED if is_saved else TEMPORARY
