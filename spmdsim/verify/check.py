"""The check itself: op by op, then end to end, and last whether a fault could have shown at all.

If every op is right to at least half its digits, the plan is right, however far apart the results end up: that is
then the program's own doing, as when a near tie in `round` falls the other way. The results decide only what the ops
cannot: when one was loose, when the user gives a tolerance, and when XLA runs the plan and shows nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError, RunError
from spmdsim.ir import Function, Op
from spmdsim.ir.write import to_mlir
from spmdsim.records.units import counted
from spmdsim.runtime.elements import Array, kind
from spmdsim.runtime.launch import Argument, Launch
from spmdsim.runtime.layout import TiledArray
from spmdsim.verify import devices
from spmdsim.verify.bounds import sum_of_parts
from spmdsim.verify.compare import ADVICE, Judge, Results, Tolerance, arrays_in, emptiness
from spmdsim.verify.inputs import seeded_judge, share_not_finite
from spmdsim.verify.op_by_op import OpByOp
from spmdsim.verify.partition_functions import IN_F32, wrong_partition_function
from spmdsim.verify.reference import Reference, runnable
from spmdsim.verify.rounding import distance, eps, size_of
from spmdsim.verify.shards import Holders
from spmdsim.verify.verdict import Mismatch, Verdict

Inputs = Sequence[Sequence[Any]]
_MAGNIFIES = "The program magnifies rounding errors, so its results are much further apart than any op's."


class _Result(NamedTuple):
    """One result of one replica, as the devices have it."""

    name: str
    holders: Holders
    shards: list[Array]
    whole: Array


@np.errstate(all="ignore")
def check(
    prediction: Prediction, launch: Launch, inputs: Inputs | None, *, seed: int = 0, fixed: Tolerance | None = None
) -> Verdict:
    """`inputs` are the entry's, for each replica, or None to make some. `fixed` is the user's own tolerance."""
    _check_valid(launch)
    launch = replace(launch, host=replace(launch.host, random=False))
    written, quiet = runnable(prediction.program.module), replace(launch.host, quiet=True)
    main, is_pjrt = written.main, launch.engine == "pjrt"

    def reference_on(given: Inputs) -> Reference:
        whole = [[Argument(x, at, launch.host.devices).whole() for x, at in zip(own, launch.ins)] for own in given]
        return Reference(written, whole, quiet, launch.deadline)

    judge = seeded_judge(prediction.program, seed, reference_on) if inputs is None else Judge(reference_on(inputs))
    judge.fixed, inputs, expected = fixed, inputs or judge.reference.inputs, judge.expected
    by_xla = _results(main, launch, launch(inputs)) if is_pjrt else None
    on_threads = replace(launch, engine="threads", host=quiet) if is_pjrt else launch
    ops = OpByOp(prediction, on_threads, judge.reference, fixed)
    results = _follow(ops, main, on_threads, inputs, judge)
    results = results if by_xla is None else by_xla

    count = sum(value.type.is_tensor for value in main.body.returns)
    verdict = Verdict(launch.grid.size, count, ops.error, first=ops.first)
    if ops.first:
        far = {i: _far_apart(result.whole, expected[i]) for i, result in results.items()}
        return replace(verdict, mismatches=_mismatches(results, expected, far) or (ops.first,))
    if wrong := wrong_partition_function(prediction, judge.reference, fixed):
        return replace(verdict, mismatches=(wrong,), first=wrong, notes=(IN_F32,))
    why = emptiness(arrays_in(expected)) or _idle_collectives(ops.devices.carried)
    if is_pjrt or fixed or ops.loose:
        judgement = judge([results[i].whole if i in results else None for i in range(len(expected))])
        if mismatches := _mismatches(results, expected, judgement.wrong):
            return replace(verdict, mismatches=mismatches, first=ops.loose)
        why = why or judgement.why
    if not fixed and not any(arg.type.is_tensor and arg.type.size for arg in main.body.args):
        why = ""  # There are no other inputs to try.
    return replace(verdict, why=why, notes=() if why else tuple(_notes(launch, ops, results, expected)))


def _check_valid(launch: Launch) -> None:
    """NumPy would broadcast its way through some ill-typed programs."""
    try:
        to_mlir(launch.module)
    except InputError as error:
        raise RunError(f"The per-device program is invalid, which is a fault of spmdsim's. {error}") from None


def _follow(ops: OpByOp, main: Function, launch: Launch, inputs: Inputs, judge: Judge) -> dict[int, _Result]:
    """Runs the check of each op, and gives the devices' results. A wrong plan may fail or never end, and has none."""
    wholes = zip(inputs, judge.reference.inputs)
    starts = [[_start(*each, launch) for each in zip(given, whole, launch.ins)] for given, whole in wholes]
    with ops.devices.running(inputs):
        followed = ops.run(starts)
        finished, _ = wait([ops.devices.results], judge.patience if ops.first else None)
    if ops.first and (not finished or ops.devices.results.exception()):
        return {}
    results = _results(main, launch, ops.devices.results.result())
    flat = [x for own in followed or () for x in own]
    for i, result in results.items() if followed else ():
        ops.check_result(result.name, result.holders, result.shards, flat[i])
    return results


def _start(given: Any, whole: Any, array: TiledArray, launch: Launch) -> Any:
    """An argument as the written program gets it. The total of an unreduced one has been rounded."""
    if not array.unreduced or kind(whole.dtype) not in "fc":
        return whole
    source = Argument(given, array, launch.host.devices)
    sizes = [size_of(source.shard(partition)) for partition in range(launch.grid.partitions)]
    return sum_of_parts(whole, array.join(sizes))


def _results(main: Function, launch: Launch, got: Mapping[int, Sequence[Any]]) -> dict[int, _Result]:
    """By their places among the results of all replicas. Tokens are left out."""
    grid, found = launch.grid, {}
    if len(got) < grid.size:
        raise InputError(
            'verify needs every shard in this process. Use engine="threads", or compare plan.run yourself.'
        )
    for replica in range(grid.replicas):
        own = range(replica * grid.partitions, (replica + 1) * grid.partitions)
        for place, array in enumerate(launch.outs):
            if array.type.is_tensor:
                shards = [got[device][place] for device in own]
                result = _Result(_name(main, place), Holders(array, own), shards, array.join(shards))
                found[replica * len(launch.outs) + place] = result
    return found


def _name(function: Function, place: int) -> str:
    path = function.result_attrs[place].get("jax.result_info") if function.result_attrs else None
    return str(path) if path else f"result {place}"


def _mismatches(results: dict[int, _Result], expected: Results, wrong: Mapping[int, Array]) -> tuple[Mismatch, ...]:
    """For each result that has `wrong` elements, or copies that are not equal."""
    mismatches = []
    for i, (name, holders, shards, whole) in results.items():
        found = holders.mismatch(whole, expected[i], wrong[i]) if i in wrong else None
        if found := found or holders.unequal_copy(shards):
            mismatches.append(replace(found, what=name))
    return tuple(mismatches)


def _far_apart(got: Array, expected: Array) -> Array:
    """Where under half the digits agree, of the element or of a typical one."""
    gap = distance(got, expected)
    if kind(expected.dtype) not in "fc" or not gap.any():
        return gap > 0
    size = np.nan_to_num(size_of(expected), posinf=0)
    return gap > math.sqrt(eps(expected.dtype)) * (size + np.median(size))


def _idle_collectives(carried: Mapping[Op, int]) -> str:
    """Why a wrong collective could have gone unseen, if one could."""
    for op, worth in carried.items():
        if worth == devices.NAN:
            return f"The {op.name} at {op.loc.source} carried only NaN, so a fault there could not show. {ADVICE}"
    if carried and max(carried.values()) < devices.NUMBERS:
        how = "ran" if max(carried.values()) == devices.NOTHING else "carried anything but zeros"
        return f"No collective {how} on these inputs, so a fault could not show. Pass arguments on which they do."
    return ""


def _notes(launch: Launch, ops: OpByOp, results: dict[int, _Result], expected: Results) -> Iterator[str]:
    if any(op.name == "rng" for op in launch.module.walk()):
        yield "The rng op's numbers depend on the partitioning, so on the threads a constant took their place."
    if idle := [op for op, worth in ops.devices.carried.items() if worth < devices.NUMBERS]:
        yield (
            f"{counted(len(idle), 'collective')} of {len(ops.devices.carried)} did not run or carried only zeros on "
            f"these inputs, such as the {idle[0].name} at {idle[0].loc.source}, so a fault there might not show."
        )
    if (share := share_not_finite(expected)) > 0:
        yield f"{share:.0%} of the results are NaN or infinite in both programs, and those prove little."
    if any(2 * _far_apart(result.whole, expected[i]).sum() > result.whole.size for i, result in results.items()):
        yield _MAGNIFIES
