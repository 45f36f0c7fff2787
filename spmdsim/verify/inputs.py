"""Seeded arguments, for a check that is given none. Each is drawn to suit what the program does with it.

    tanh(x @ w)        w has a variance of 1 / fan-in, so that the twelfth layer is as lively as the first
    table[ids]         ids are spread over all the rows, so that each device's rows are looked up
    g / sqrt(v)        v is positive
    cholesky(a)        a is positive definite

Other floats are normal. Other integers are from 0 to 15, since they may be numbers of steps.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from spmdsim.errors import RunError
from spmdsim.frontend.program import Program
from spmdsim.ir import Block, Module, Op, Type, Value
from spmdsim.ir.dataflow import handed_over
from spmdsim.ir.ops import MATMULS
from spmdsim.runtime.elements import Array, kind, wide, widen
from spmdsim.runtime.interpreter import Compiler, Override
from spmdsim.runtime.registry import Kernel
from spmdsim.verify.compare import Judge, Results
from spmdsim.verify.inlining import Inlined
from spmdsim.verify.reference import Reference
from spmdsim.verify.rounding import terms

_SMALL_INTEGERS, _GENTLE_INTEGERS = 16, 4
_MOST_ITERATIONS = 20_000

_VIEWS = frozenset(
    {"broadcast_in_dim", "convert", "dynamic_slice", "gather", "reshape", "reverse", "slice", "transpose", "pad"}
    | {"sdy.reshard", "sdy.sharding_constraint", "all_gather", "all_to_all", "collective_permute"}
)
"""The ops whose result holds the elements of their first operand."""
_CHOICES = frozenset({"concatenate", "select", "clamp", "maximum", "minimum"})
_KEEP_POSITIVE = _CHOICES | {"add", "multiply", "divide", "reduce"}
_RESCALE = frozenset({"add", "subtract", "multiply", "divide", "round_nearest_even", "maximum", "minimum"})
_NEED_POSITIVE = frozenset({"sqrt", "rsqrt", "log", "log2", "log_plus_one", "power"})


@dataclass
class _Use:
    """What the program asks of one argument. Integers stay under `limit`, or else add up to `total`."""

    fan_in: int | None = None
    positive: bool = False
    definite: bool = False
    limit: int | None = None
    distinct: bool = False
    total: int | None = None


def seeded_inputs(program: Program, seed: int = 0, *, gentle: bool = False) -> list[list[Any]]:
    """The entry's arguments for each replica, with the program's own constants in their places.

    `gentle` ones are for a program that gives NaN or does not end: all floats are positive, and integers are 1 to 3.
    """
    body = Inlined(program.module).module.main.body
    uses = _Uses(body).of

    def drawn(replica: int, place: int) -> Array:
        arg, source = body.args[place], np.random.default_rng([seed, replica, place])
        draw = _floats if kind(arg.type.numpy) in "fc" else _integers
        return np.asarray(draw(source, arg.type, uses[arg], gentle)).astype(arg.type.numpy, copy=False)

    def own(replica: int) -> list[Any]:
        return program.convention.fill(lambda place, _: drawn(replica, place))

    return [own(replica) for replica in range(program.module.replicas)]


def seeded_judge(program: Program, seed: int, reference_on: Callable[[list[list[Any]]], Reference]) -> Judge:
    """A judge of the program on seeded inputs, which are its `reference.inputs`.

    They are gentle if that leaves more of the results finite, or if a loop seems not to end on the others.
    """
    tried: list[Judge] = []
    with suppress(_LongLoop):
        judge = Judge(reference_on(seeded_inputs(program, seed)))
        if not share_not_finite(judge.run(_iteration_limit(judge.reference.module))):
            return judge
        tried.append(judge)
    tried.append(Judge(reference_on(seeded_inputs(program, seed, gentle=True))))
    return min(tried, key=lambda judge: share_not_finite(judge.expected))


class _LongLoop(RunError):
    pass


def _iteration_limit(module: Module) -> Override:
    """Ends a run in which some loop's condition is tested very often."""
    tests = {op.regions[0].returns[0].op for op in module.walk() if op.name == "while"}

    def counted(op: Op, compiler: Compiler) -> Kernel | None:
        if op not in tests:
            return None
        iterations, run = itertools.count(), compiler.kernel(op)

        def test(*operands: Any) -> Any:
            if next(iterations) > _MOST_ITERATIONS:
                raise _LongLoop
            return run(*operands)

        return test

    return counted


def share_not_finite(results: Results) -> float:
    arrays = [x for x in results if hasattr(x, "dtype") and x.size]
    return sum(1 - float(np.isfinite(widen(x)).mean()) for x in arrays) / max(len(arrays), 1)


def _floats(source: np.random.Generator, type: Type, use: _Use, gentle: bool) -> Array:
    """Terms of both signs add up to the root of their number, and positive ones to their number."""
    fan_in, real = use.fan_in or 1, np.finfo(wide(type.numpy)).dtype

    def part() -> Array:
        if gentle or use.positive:
            return source.uniform(0.05, 1, type.shape) * min(2 / fan_in, 1)
        return source.standard_normal(type.shape, real) / math.sqrt(fan_in)

    x = part() + 1j * part() if kind(type.numpy) == "c" else part()
    if use.definite and type.rank > 1 and type.shape[-1] == type.shape[-2]:
        return x @ x.conj().mT / max(type.shape[-1], 1) + np.eye(type.shape[-1])
    return x


def _integers(source: np.random.Generator, type: Type, use: _Use, gentle: bool) -> Array:
    if kind(type.numpy) == "b":
        return source.integers(0, 2, type.shape)
    if use.total is not None and type.rank and type.size:
        return source.multinomial(use.total, np.full(type.shape[-1], 1 / type.shape[-1]), type.shape[:-1])
    limit = min(use.limit or _SMALL_INTEGERS, int(ml_dtypes.iinfo(type.numpy).max) + 1)
    if use.distinct and type.size <= limit:
        return source.choice(limit, type.shape, replace=False)
    if gentle and limit >= _GENTLE_INTEGERS:
        return source.integers(1, _GENTLE_INTEGERS, type.shape)
    return source.integers(0, limit, type.shape)


class _Uses:
    """Walks back from each op that asks something of an operand, to the arguments that the operand is made of."""

    def __init__(self, body: Block) -> None:
        self.of: defaultdict[Value, _Use] = defaultdict(_Use)
        self._args, self._handed = set(body.args), handed_over(body.walk())
        self._seen: defaultdict[object, set[Value]] = defaultdict(set)
        self._first_terms: dict[Value, int] = {}
        for op in body.walk():
            self._note(op)

    def _note(self, op: Op) -> None:
        if op.name in MATMULS:
            self._note_fan_in(op)
        if op.name in _NEED_POSITIVE:
            for use in self._behind(op.operands[0], _KEEP_POSITIVE, "positive"):
                use.positive = True
        elif op.name == "cholesky" or "potrf" in op.attrs.get("call_target_name", ""):
            for use in self._behind(op.operands[0], _KEEP_POSITIVE, "definite"):
                use.definite = True
        elif op.name == "chlo.ragged_dot":
            (ragged,) = op.attrs.ragged_dot_dimension_numbers.lhs_ragged_dimensions
            for use in self._behind(op.operands[2], (), "total"):
                use.total = op.operands[0].shape[ragged]
        elif op.name == "while":
            for use in self._behind(op.regions[0].returns[0], _CHOICES | {"compare", "and", "or"}, "steps"):
                use.limit = min(use.limit or _SMALL_INTEGERS, _SMALL_INTEGERS)
        distinct = bool(op.attrs.get("unique_indices"))
        for index, limit in _index_limits(op):
            for use in self._behind(index, _CHOICES, (limit, distinct)):
                use.limit = max(min(use.limit or limit, limit), 1)
                use.distinct |= distinct

    def _behind(self, value: Value, through: Collection[str], question: object) -> Iterator[_Use]:
        """The arguments that reach `value` by views and the ops `through`, unless this was asked of them before."""
        pending, seen = [value], self._seen[question]
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in self._args:
                yield self.of[value]
            elif value in self._handed:
                pending += self._handed[value]
            elif (op := value.op) and op.name in _VIEWS:
                pending.append(op.operands[0])
            elif op and op.name in through and not _is_square(op):
                pending += op.operands[op.name == "select" :]

    def _note_fan_in(self, product: Op) -> None:
        """One side of a product is the weights: the right one, unless that is a vector or no argument.

        The backward pass sums the same arrays over the batch. So it is an argument's first product that counts.
        """
        count, (left, right) = terms(product), product.operands[:2]
        sides = (left, right) if right.type.size == count else (right, left)
        args = [arg for arg in map(self._argument_in, sides) if arg is not None]
        fitting = [arg for arg in args if self._first_terms.setdefault(arg, count) == count]
        if fitting and not any(self.of[arg].fan_in for arg in args):
            self.of[fitting[0]].fan_in = count

    def _argument_in(self, value: Value) -> Value | None:
        """The argument of which a value is a part, perhaps rescaled or rounded."""
        while value not in self._args:
            if value in self._handed:
                value = self._handed[value][0]
            elif (op := value.op) and (op.name in _VIEWS or op.name in _RESCALE):
                value = op.operands[0]
            else:
                return None
        return value


def _is_square(op: Op) -> bool:
    return op.name == "multiply" and op.operands[0] is op.operands[1]


def _index_limits(op: Op) -> Iterator[tuple[Value, int]]:
    """Each operand that is an index, and how many values it may take."""
    if op.name == "gather":
        shape, sizes = op.operands[0].shape, op.attrs.slice_sizes
        dims = op.attrs.dimension_numbers.start_index_map
        yield op.operands[1], min((shape[dim] - sizes[dim] + 1 for dim in dims), default=1)
    elif op.name == "scatter":
        dims = op.attrs.scatter_dimension_numbers.scatter_dims_to_operand_dims
        yield op.operands[len(op.results)], min((op.operands[0].shape[dim] for dim in dims), default=1)
    elif op.name in ("dynamic_slice", "dynamic_update_slice"):
        shape = op.operands[0].shape
        window = op.result.shape if op.name == "dynamic_slice" else op.operands[1].shape
        for start, full, size in zip(op.operands[::-1], shape[::-1], window[::-1]):
            yield start, full - size + 1
    elif op.name == "compare" and op.attrs.comparison_direction == "EQ":  # As in `one_hot`.
        for index, other in (op.operands, op.operands[::-1]):
            while other.op and other.op.name == "broadcast_in_dim":
                other = other.op.operands[0]
            if other.op and other.op.name == "iota":
                yield index, other.shape[other.op.attrs.iota_dimension]
