"""Which computations of a dry run are small enough to be done for real, and doing them, on spmdsim's own runtime.

*Work* is counted in elements touched, each of which takes about a nanosecond. A trivial program always runs. One that
is larger runs while an allowance lasts, so that a model of many small weights fills neither the time nor the memory.

Of a large program, the trivial part runs: the step counter and the random key that pass through it stay right.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from spmdsim.cost.flops import flops
from spmdsim.errors import Error
from spmdsim.frontend.program import Program
from spmdsim.ir import Block, Module, Op, Value
from spmdsim.ir.loops import trip_count
from spmdsim.ir.ops import MATMULS, callee, inputs
from spmdsim.runtime.elements import kind
from spmdsim.runtime.grid import Host
from spmdsim.runtime.threads import Deadline
from spmdsim.verify.reference import Reference, runnable
from spmdsim.watching.dry_run.arrays import Contents
from spmdsim.watching.dry_run.placeholders import fill_of, placeholder

TRIVIAL = 1 << 20
_ALLOWANCE = 1 << 31
_KEEPING = 32  # An element that is kept counts as so many that are computed.
_OP, _THREAD = 500, 50_000
_FLOPS_PER_ELEMENT = 32
_UNKNOWN_TRIPS = 10
_SECONDS = 10  # A loop on made-up numbers may never end.


class Allowance:
    def __init__(self) -> None:
        self._left = _ALLOWANCE

    def spend(self, work: float) -> bool:
        """Whether the work may be done. No one piece gets more than half of what is left."""
        if work > TRIVIAL:
            if 2 * work > self._left:
                return False
            self._left -= int(work)
        return True

    def affords(self, shape: Sequence[int]) -> bool:
        return self.spend(_KEEPING * math.prod(shape))


class Evaluation:
    """The results of one program. `for_gpu` lowers it again, in case it calls a library that the runtime lacks."""

    def __init__(self, program: Program, for_gpu: Callable[[], Program | None]) -> None:
        self._program, self._for_gpu, self._module = program, for_gpu, program.module
        self._functions: dict[str, float] = {}
        self._has_failed = False

    @cached_property
    def work(self) -> float:
        body = self._module.main.body
        return self._of_block(body) + _KEEPING * sum(value.type.size for value in body.returns)

    def __call__(self, arguments: Sequence[Contents | None], allowance: Allowance) -> list[Contents | None]:
        """None stands for a token."""
        are_known = all(x is None or x.is_known for x in arguments)
        if (are_known or self.work <= TRIVIAL) and not self._has_failed and allowance.spend(self.work):
            if (results := self._whole(arguments)) is not None:
                return [None if x is None else _checked(x, are_known) for x in results]
            self._has_failed = True
        found, (part, places, read) = list(self._placeholders), self._trivial_part
        if places:
            are_known = all(x is None or x.is_known for x in (arguments[i] for i in read))
            for place, x in zip(places, _run(part, arguments, Host(quiet=True)) or ()):
                found[place] = _checked(x, are_known)
        body = self._module.main.body
        given = dict(zip(body.args, arguments))
        for place in self._reasoned.difference(places):
            value = body.returns[place]
            fill = fill_of(value, self._module, lambda arg: _only_number(given[arg]))
            found[place] = Contents(placeholder(value.shape, value.type.numpy, fill), False)
        return found

    def _whole(self, arguments: Sequence[Contents | None]) -> list[Any] | None:
        results = _run(self._runnable, arguments, Host(callbacks=self._program.callbacks))
        if results is None and (again := self._for_gpu()):
            self._program, self._runnable, self._for_gpu = again, runnable(again.module), lambda: None
            return self._whole(arguments)
        return results

    @cached_property
    def _runnable(self) -> Module:
        return runnable(self._module)

    @cached_property
    def _placeholders(self) -> list[Contents | None]:
        returns = self._module.main.body.returns
        return [Contents(placeholder(v.shape, v.type.numpy), False) if v.type.is_tensor else None for v in returns]

    @cached_property
    def _reasoned(self) -> frozenset[int]:
        """The results whose placeholder may depend on the arguments."""
        returns = self._module.main.body.returns
        return frozenset(i for i, value in enumerate(returns) if value.type.is_tensor and _is_discrete(value))

    @cached_property
    def _trivial_part(self) -> tuple[Module, list[int], list[int]]:
        """A module for the integers and scalars that only trivial ops lead to, their places, and the arguments read."""
        main = self._module.main
        cheap = {arg for arg in main.body.args if arg.type.size <= TRIVIAL}
        for op in main.body.ops:
            if cheap.issuperset(op.operands) and self._of_op(op) <= TRIVIAL and cheap.issuperset(inputs(op)):
                cheap.update(op.results)
        returns = main.body.returns
        scalars = {i for i, value in enumerate(returns) if value.type.is_tensor and not value.shape}
        places = [i for i in sorted(scalars | self._reasoned) if returns[i] in cheap]
        needed, ops = {returns[i] for i in places}, []
        for op in reversed(main.body.ops):
            if not needed.isdisjoint(op.results):
                needed.update(inputs(op))
                ops.append(op)
        part = dataclasses.replace(main, body=Block(main.body.args, ops[::-1], [returns[i] for i in places]))
        module = dataclasses.replace(self._module, functions=self._module.functions | {self._module.entry: part})
        return module, places, [i for i, arg in enumerate(main.body.args) if arg in needed]

    def _of_block(self, block: Block) -> float:
        return sum(map(self._of_op, block.ops))

    def _of_op(self, op: Op) -> float:
        if name := callee(op):
            if name not in self._functions:
                self._functions[name] = self._of_block(self._module.functions[name].body)
            return self._functions[name]
        inside = sum(map(self._of_block, op.regions))
        if op.name == "while":
            trips = trip_count(op)
            return inside * (_UNKNOWN_TRIPS if trips is None else trips)
        if op.name == "sdy.manual_computation":
            return (inside + _THREAD) * self._module.partitions
        arithmetic = flops(op) / _FLOPS_PER_ELEMENT if op.name in MATMULS else 0
        return _OP + inside + arithmetic + max((value.type.size for value in (*op.operands, *op.results)), default=0)


def _run(module: Module, arguments: Sequence[Contents | None], host: Host) -> list[Any] | None:
    """None if the runtime cannot, as with a Pallas kernel."""
    try:
        return Reference(module, [[x and x.array for x in arguments]], host, Deadline.after(_SECONDS))()[0]
    except Error:
        return None


def _checked(array: Any, is_known: bool) -> Contents:
    """Made-up numbers are all alike, and dividing by their spread gives a NaN that the script would not have seen."""
    array = np.asarray(array)
    if not is_known and kind(array.dtype) == "f" and not np.isfinite(array).all():
        array = placeholder(array.shape, array.dtype)
    return Contents(array, is_known)


def _is_discrete(value: Value) -> bool:
    return kind(value.type.numpy) in "biu"


def _only_number(x: Contents | None) -> Any:
    """That of a scalar or a placeholder."""
    return x.array.flat[0] if x and x.array.size and not any(x.array.strides) else None
