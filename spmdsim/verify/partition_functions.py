"""Checks a `custom_partitioning` in bf16 or f16 once more, with those types widened to f32.

Its two programs share no values but their ends, so the check of each op must allow for all the rounding in between.
Over the five ops of a bf16 norm that is 5%, enough to hide a mean that was not taken across the devices. In f32 the
same two programs round by a millionth. All that is left of bf16 then is in their constants, such as 1/3.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import Error
from spmdsim.ir import Block, Literal, Module, Op, Type, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.nodes import Partitioner
from spmdsim.ir.ops import partitioner_of
from spmdsim.runtime.elements import Array, kind
from spmdsim.runtime.interpreter import Compiler
from spmdsim.runtime.launch import Launch
from spmdsim.runtime.layout import TiledArray
from spmdsim.runtime.registry import Frame, Kernel
from spmdsim.sharding.placement import tiling_of
from spmdsim.verify.compare import Judge, Tolerance
from spmdsim.verify.inlining import Inlined
from spmdsim.verify.reference import Reference
from spmdsim.verify.rounding import distance, eps, size_of
from spmdsim.verify.shards import Holders
from spmdsim.verify.verdict import Mismatch

IN_F32 = "Its function and its partition function were both run in f32, so rounding cannot explain that gap."
_NARROW = ("bf16", "f16")
_NEED_THEIR_TYPES = ("bitcast_convert", "custom_call", "rng")


def wrong_partition_function(prediction: Prediction, reference: Reference, fixed: Tolerance | None) -> Mismatch | None:
    """On the operands that each kind of call first gets in the `reference` run."""
    module = prediction.annotated.module
    calls = {
        (partitioner, *((value.type, value.sharding) for value in (*op.operands, *op.results))): (op, partitioner)
        for function in module.functions.values()
        for op in (_outside_manual_regions(function.body) if module.partitioners else ())
        if (partitioner := partitioner_of(op, module)) and _narrow_types(partitioner.whole)
    }
    given = _first_operands(replace(reference, module=prediction.program.module)) if calls else {}
    for op, partitioner in calls.values():
        if operands := given.get(_call_kind(op, partitioner)):
            try:
                found = _checked(op, partitioner, module.partitions, operands, reference, fixed)
            except Error:  # It cannot run in f32. The check of each op stands.
                continue
            if found:
                return replace(found, what="custom_partitioning", source=op.loc.source)
    return None


def _outside_manual_regions(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for region in op.regions if op.name != "sdy.manual_computation" else ():
            yield from _outside_manual_regions(region)


def _narrow_types(module: Module) -> set[Type]:
    return {v.type for op in module.walk() for v in (*op.operands, *op.results) if v.type.dtype in _NARROW}


def _call_kind(op: Op, partitioner: Partitioner) -> tuple[Any, ...]:
    return partitioner, *(value.type for value in op.operands)


def _first_operands(reference: Reference) -> dict[tuple[Any, ...], Sequence[Array]]:
    found: dict[tuple[Any, ...], Sequence[Array]] = {}

    def watch(op: Op, _: Compiler) -> Kernel | None:
        if (partitioner := partitioner_of(op, reference.module)) is None:
            return None
        whole = replace(reference, module=Inlined(partitioner.whole).module)

        def run(_: Frame, *operands: Array) -> list[Any]:
            found.setdefault(_call_kind(op, partitioner), [np.array(x) for x in operands])
            return replace(whole, inputs=[operands])()[0]

        return run

    reference(watch)
    return found


def _checked(
    op: Op, partitioner: Partitioner, devices: int, operands: Sequence[Array], like: Reference, fixed: Tolerance | None
) -> Mismatch | None:
    asked = [
        tuple((v.type, tiling_of(v.sharding, v.type.rank, devices)) for v in vs) for vs in (op.operands, op.results)
    ]
    answer = partitioner.per_device(*asked)
    whole, local = Inlined(partitioner.whole).module, replace(Inlined(answer.module).module, partitions=devices)
    if any(each.name in _NEED_THEIR_TYPES for module in (whole, local) for each in module.main.body.walk()):
        return None
    ins, outs = (
        [TiledArray(_wide(value.type), tiling) for value, tiling in zip(values, tilings)]
        for values, tilings in ((op.operands, answer.operands), (op.results, answer.results))
    )
    inputs = [[x.astype(layout.type.numpy) for x, layout in zip(operands, ins)]]
    by_device = Launch(_widened(local), ins, outs, like.host, deadline=like.deadline)(inputs)
    got = [layout.join([by_device[d][i] for d in range(devices)]) for i, layout in enumerate(outs)]

    step = max(eps(type.numpy) for type in _narrow_types(whole))
    judge = Judge(replace(like, module=_widened(whole), inputs=inputs))
    for i, wrong in judge(got).wrong.items():
        expected = judge.expected[i]
        if kind(expected.dtype) not in "fc":
            continue  # A constant's last place can tip a near tie.
        size = np.nan_to_num(size_of(expected), posinf=0)
        allowed = step * (size + np.median(size)) + (fixed.of(expected) if fixed else 0)
        for nudges in ([step], [step, -step]):
            nudged = replace(judge.reference, module=_widened(whole, nudges))()[0][i]
            allowed = allowed + distance(nudged, expected)
        beyond = wrong & (distance(got[i], expected) > allowed)
        if found := Holders(outs[i], range(devices)).mismatch(got[i], expected, beyond):
            return found
    return None


def _wide(type: Type) -> Type:
    return type.with_dtype("f32") if type.dtype in _NARROW else type


def _widened(module: Module, nudges: Sequence[float] = (0,)) -> Module:
    """Each constant that may have been rounded is moved by the next of the `nudges`, as a share of itself."""
    return module.with_main(body=_Widener(itertools.cycle(nudges)).block(module.main.body))


class _Widener(Copier):
    def __init__(self, nudges: Iterator[float]) -> None:
        super().__init__()
        self._nudges = nudges

    def argument(self, arg: Value) -> Value:
        return Value(_wide(arg.type))

    def op(self, op: Op, into: list[Op]) -> None:
        copy = self.append(op, into)
        if copy.regions is op.regions:  # A plain reducer is shared.
            copy.regions = [self.block(region) for region in op.regions]
        for value in copy.results:
            value.type = _wide(value.type)
        if op.name == "constant" and op.result.type.dtype in _NARROW:
            numbers = op.attrs.value.array().astype(np.float32)
            is_exact = numbers * 8 == np.rint(numbers * 8)
            nudged = np.where(is_exact, numbers, numbers * (1 + next(self._nudges))).astype(np.float32)
            copy.attrs = op.attrs.replace(value=Literal.of(nudged))
