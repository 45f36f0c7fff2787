"""Checks each op on its own: the devices' result against the op as it was written, applied to their own operands.

The written program runs on whole arrays, a little behind the devices. After each op, its result is compared with the
devices' shards of it, and is then *replaced* by them:

    h = x @ up         the devices' h is within the bound of one matmul, so go on with theirs
    a = tanh(h)        both sides had the same h, so theirs must be within the last places of ours
    y = a @ down       again the bound of one matmul, in the first layer as in the hundredth

So rounding cannot pile up, and the first op to fail is the one that is wrong. A value of which the devices have no
counterpart goes on with its bound, and is checked as part of the next op that has one.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import RunError
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.dataflow import handed_over
from spmdsim.ir.ops import WITH_BODY
from spmdsim.runtime.elements import Array
from spmdsim.runtime.grid import Grid, Group, Process
from spmdsim.runtime.interpreter import Compiler
from spmdsim.runtime.kernels.control import IDENTITIES
from spmdsim.runtime.kernels.manual import manual_computation
from spmdsim.runtime.launch import Launch
from spmdsim.runtime.layout import TiledArray
from spmdsim.runtime.recorder import communicates
from spmdsim.runtime.registry import KERNELS, Frame, Kernel
from spmdsim.sharding.devices import DeviceArray
from spmdsim.verify.bounds import Bounder, Inexact, InexactCut, as_inexact, bounder, plain, rounds
from spmdsim.verify.compare import Tolerance
from spmdsim.verify.counterparts import Counterpart, counterparts, with_loops
from spmdsim.verify.devices import Devices, Order
from spmdsim.verify.inlining import Inlined
from spmdsim.verify.reference import Reference
from spmdsim.verify.rounding import distance
from spmdsim.verify.shards import Holders
from spmdsim.verify.verdict import Mismatch


class _Failed(RunError):
    """Ends the run once an op is known to be wrong."""


@dataclass(eq=False)
class _Checkpoint(Order):
    """The order for the counterpart of an `op`'s result. `place` numbers these in program order."""

    op: Op
    counterpart: Counterpart
    place: int
    holders: dict[int, Holders]
    executions: Counter[int] = field(default_factory=Counter)


class OpByOp:
    """One run of both programs. Afterwards `first` is the first op that is wrong, if any is.

    `error` is the worst of any op. `loose` is the first that stayed within its bound with under half its digits right.
    """

    def __init__(self, prediction: Prediction, launch: Launch, reference: Reference, fixed: Tolerance | None) -> None:
        written = Inlined(prediction.lineage.written or reference.module)
        module = replace(written.module, partitions=launch.grid.partitions)
        self._reference, self._launch, self._fixed = replace(reference, module=module), launch, fixed
        self._checkpoints = dict(self._checkpoints_for(counterparts(prediction, written)))
        self._uncertain = _uncertain_values(module.main.body, self._checkpoints, launch)
        self._wrong: list[tuple[Any, Mismatch]] = []
        self._loose: list[tuple[Any, Mismatch]] = []
        self._errors = [0.0] * launch.grid.size
        self.devices = Devices(launch, self._checkpoints.values())

    @property
    def first(self) -> Mismatch | None:
        return _earliest(self._wrong)

    @property
    def loose(self) -> Mismatch | None:
        return _earliest(self._loose)

    @property
    def error(self) -> float:
        return max(self._errors)

    def _checkpoints_for(self, found: dict[Value, Counterpart]) -> Iterator[tuple[Value, _Checkpoint]]:
        """Outside a `shard_map`, one thread usually runs the written program, and takes the shards of all devices."""
        groups_of, is_alone = cache(partial(_groups, self._launch.grid)), self._reference.grid.size == 1
        holders: defaultdict[Hashable, dict[int, Holders]] = defaultdict(dict)
        for place, (value, counterpart) in enumerate(found.items()):
            assert value.op is not None
            groups = groups_of(counterpart.groups)
            takers = 1 if is_alone and counterpart.groups is None else len(groups[0])
            shared = holders[value.type, counterpart.tiling, counterpart.groups]
            yield value, _Checkpoint(counterpart.local, groups, takers, value.op, counterpart, place, shared)

    def run(self, inputs: Sequence[Sequence[Any]]) -> list[list[Any]] | None:
        """Follows the devices, which are running. Gives each replica's results, or None if an op is wrong."""
        try:
            results = replace(self._reference, inputs=inputs)(self._followed)
        except _Failed:
            return None
        finally:
            self.devices.let_go()
        return None if self._wrong else results

    def check_result(self, name: str, holders: Holders, shards: Sequence[Array], expected: Any) -> None:
        """The last step: what the devices return may have been resharded once more."""
        self._compare(holders, shards, as_inexact(expected), (len(self._wrong) + len(self._loose),), what=name)

    def _followed(self, op: Op, compiler: Compiler) -> Kernel | None:
        """What runs in the place of a written op. One that is exact, and is not checked, just runs."""
        points = [(i, self._checkpoints[value]) for i, value in enumerate(op.results) if value in self._checkpoints]
        if op.name == "sdy.manual_computation":
            return self._checked(manual_computation(op, compiler, InexactCut), points)
        if op.name in WITH_BODY or op.name in IDENTITIES:
            return self._checked(compiler.kernel(op), points) if points else None
        uncertain = {i for i, value in enumerate(op.operands) if value in self._uncertain}
        carries_on = not self._uncertain.isdisjoint(op.results)
        if not (points or uncertain or carries_on) or op.name not in KERNELS:
            return None
        run = _on_plain_operands(compiler.kernel(op)) if uncertain else compiler.kernel(op)
        if not (uncertain or rounds(op)) or not all(value.type.is_tensor for value in op.results):
            return self._checked(run, points)
        bound = bounder(op, compiler, uncertain)
        if not (carries_on or communicates(op)):
            return self._checked(run, points, bound)
        kept = [value in self._uncertain or value in self._checkpoints for value in op.results]

        def bounded(frame: Frame, *operands: Any) -> list[Any]:
            results = bound(frame, operands, run(frame, *operands))
            return [x if keep else x.value for x, keep in zip(results, kept)]

        return self._checked(bounded, points)

    def _checked(self, run: Kernel, points: Sequence[tuple[int, _Checkpoint]], bound: Bounder | None = None) -> Kernel:
        """Runs an op and goes on with the devices' results. A `bound` is worked out only if those are not the same."""

        def step(frame: Frame, *operands: Any) -> Sequence[Any]:
            process, ours = frame[0], run(frame, *operands)
            if self._wrong and process.grid.size == 1:
                raise _Failed
            results = list(ours)
            for i, point in points:
                results[i], (holders, shards) = plain(ours[i]), self._shards(point, process)
                if shards and not holders.hold_exactly(shards, results[i]):
                    expected = bound(frame, operands, ours)[i] if bound else as_inexact(ours[i])
                    results[i] = self._compare_op(point, process, holders, shards, expected)
            return results

        return step if points else run

    def _shards(self, point: _Checkpoint, process: Process) -> tuple[Holders, list[Array]]:
        """A process that shares its group with others looks at its own copy of each tile, and leaves them theirs."""
        id, iterations, loops = process.id, process.iterations, point.counterpart.loops
        if id not in point.holders:
            holders = Holders(TiledArray(point.counterpart.type, point.counterpart.tiling), point.groups[id])
            point.holders[id] = holders if point.takers == 1 else holders.seen_from(id)
        holders, is_hoisted = point.holders[id], len(loops) < len(iterations)
        point.executions[id] += 1
        if is_hoisted:
            iterations = tuple(iterations[depth] for depth in loops)
        shards = self.devices.take(point, iterations, process, keep=is_hoisted)
        if shards is None and self.devices.results.exception():
            raise _Failed
        return holders, [shards[device] for device in holders.devices] if shards else []

    def _compare_op(
        self, point: _Checkpoint, process: Process, holders: Holders, shards: Sequence[Array], expected: Inexact
    ) -> Array:
        when, execution = (process.iterations, point.place, process.id), point.executions[process.id] - 1
        names = {"what": point.op.name, "source": point.op.loc.source, "execution": execution}
        return self._compare(holders, shards, expected, when, **names)

    def _compare(self, holders: Holders, shards: Sequence[Array], expected: Inexact, when: Any, **names: Any) -> Array:
        """Notes what is wrong or loose, and gives the whole array that the devices have."""
        got, slot = holders.array.join(shards), holders.devices[0]
        gap = distance(got, expected.value)
        beyond_given = gap > (self._fixed.of(expected.value) if self._fixed else 0)
        wrong = beyond_given & ~(gap <= expected.bound)
        errors = expected.errors(gap)
        self._errors[slot] = max(self._errors[slot], error := float(errors.max(initial=0)))
        if found := holders.mismatch(got, expected.value, wrong) or holders.unequal_copy(shards):
            self._wrong.append((when, replace(found, **names)))
        elif error > (limit := math.sqrt(expected.eps)) and not self._loose:
            found = holders.mismatch(got, expected.value, beyond_given & (errors > limit))
            self._loose += [(when, replace(found, **names))] if found else []
        return got


def _on_plain_operands(run: Kernel) -> Kernel:
    return lambda frame, *operands: run(frame, *map(plain, operands))


def _earliest(found: list[tuple[Any, Mismatch]]) -> Mismatch | None:
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _groups(grid: Grid, manual: DeviceArray | None) -> list[Group]:
    """For each device, those with which it shares a whole array."""
    rows = [range(grid.partitions)] if manual is None else manual.to_numpy().tolist()
    groups = [tuple(start + i for i in row) for start in range(0, grid.size, grid.partitions) for row in rows]
    by_device = {device: group for group in groups for device in group}
    return [by_device[device] for device in range(grid.size)]


def _uncertain_values(body: Block, checked: Container[Value], launch: Launch) -> set[Value]:
    """Those that may be `Inexact`: the ones that are rounded and not checked, and all that is then made of them."""
    users: defaultdict[Value, list[Value]] = defaultdict(list)
    pending = [arg for arg, array in zip(body.args, launch.ins) if array.unreduced]
    for value, sources in handed_over(body.walk()).items():
        for source in sources:
            users[source].append(value)
    captured: set[Value] = set()
    for op, _ in with_loops(body):
        if op.name == "sdy.manual_computation":
            pending += (value for value in op.results if value.sharding and value.sharding.unreduced)
        elif op.name not in WITH_BODY:
            pending += op.results if not all(value in checked for value in op.results) and rounds(op) else ()
            captured.update(value for region in op.regions for value in region.captures())
            for value in op.operands:
                users[value] += op.results
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in found and value not in checked and value not in captured and value.type.is_tensor:
            found.add(value)
            pending += users[value]
    return found
