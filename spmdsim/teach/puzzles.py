"""A puzzle is a plain function on whole arrays, the shardings that it is called with, and budgets.

The learner writes a function that does the same, or chooses shardings for the plain one. The answer's per-device
program is run on threads and verified, its result is compared with the plain function's, and its cost is held to the
budgets.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from spmdsim.cost.estimate import Cost
from spmdsim.errors import Error, InputError
from spmdsim.plan import Plan, predict
from spmdsim.records.collective import Collectives
from spmdsim.records.columns import aligned
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.records.wording import action, format_runs
from spmdsim.sharding.notation import format_type
from spmdsim.teach import budgets
from spmdsim.teach.feedback import Feedback
from spmdsim.teach.mistakes import advice_on, axes_by_dimension, misfit
from spmdsim.teach.notation import read_array, read_mesh
from spmdsim.teach.notation.terms import DTYPES, Term

_SECONDS_TO_RUN = 60.0
_MOST_ROWS = 8


class _Failed(Exception):
    """The answer is wrong before its budgets are looked at."""


class _Untried(Exception):
    """The answer still has its `...`."""


@dataclass(frozen=True)
class _Attempt:
    """A function, and how it is called. With `result`, jit is asked for that sharding."""

    function: Callable[..., Any]
    mesh: Mesh | AbstractMesh
    specs: Sequence[PartitionSpec]
    result: PartitionSpec | None


class Puzzle:
    """A task that marks its own answers. See `check`.

    `plain` says what to compute. `takes` and `gives` are types such as "f32[64@x,8]", on one of JAX's meshes. The
    answer is a function, unless `choose` names the arguments, or "mesh", whose specs or sizes are to be found. Then a
    result that is given without axes may be sharded in any way.

    The budgets are for one device of the `target`: `max_sent`, `max_stored` (the arguments) and `max_peak` in bytes,
    `max_collectives`, `max_time` as a share of the plain version's, `max_exposed` as a share of the communication, and
    `only` one kind of collective. `shrink` maps sizes to smaller ones, on which the numbers are checked. `scale` is the
    standard deviation of those numbers.
    """

    def __init__(
        self,
        plain: Callable[..., Any],
        takes: Sequence[str],
        gives: str,
        mesh: Mesh | AbstractMesh,
        *,
        choose: Sequence[str] = (),
        max_sent: int | str | None = None,
        max_stored: int | str | None = None,
        max_peak: int | str | None = None,
        max_collectives: int | None = None,
        max_time: float | None = None,
        max_exposed: float | None = None,
        only: str | None = None,
        shrink: Mapping[int, int] | None = None,
        scale: float = 0.5,
        target: str = "h100",
    ) -> None:
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise InputError(f"A puzzle needs one of JAX's meshes, not {mesh!r}. Make one with jax.make_mesh.")
        self._plain, self._mesh, self._target, self._shrink = plain, mesh, target, dict(shrink or {})
        self._scale = scale
        *self._takes, self._gives = (_typed(text, mesh) for text in (*takes, gives))
        self._names = list(inspect.signature(plain).parameters)[: len(takes)]
        self._choose = [choose] if isinstance(choose, str) else list(choose)
        for name in set(self._choose) - {*self._names, "mesh"}:
            raise InputError(f"There is no argument {name} to choose. Name some of {', '.join(self._names)}, or mesh.")
        sizes = zip(budgets.SIZES, (max_sent, max_stored, max_peak))
        self._budgets = [budgets.of_bytes(name, most) for name, most in sizes if most is not None]
        if max_collectives is not None:
            self._budgets.append(budgets.of_collectives(max_collectives))
        if max_time is not None:
            self._budgets.append(budgets.of_time(max_time, lambda: self._plain_cost))
        if max_exposed is not None:
            self._budgets.append(budgets.of_exposure(max_exposed))
        if only is not None:
            self._budgets.append(budgets.of_kind(only))

    @cached_property
    def plan(self) -> Plan:
        """What the compiler makes of the plain function, if it is left to itself."""
        return self._as_set(self._left_to_the_compiler({}), {})

    @cached_property
    def _plain_cost(self) -> Cost:
        return self.plan.cost(self._target)

    def check(self, answer: Callable[..., Any] | None = None, /, **chosen: Any) -> Feedback:
        """Marks a function, or what was to be chosen, as in `check(x=P("x", None))` or `check(mesh={"x": 8})`."""
        if (answer is None) != bool(self._choose) or set(chosen) != set(self._choose):
            call = ", ".join(f"{name}=..." for name in self._choose) or "your_function"
            raise InputError(f"This puzzle is answered with puzzle.check({call}).")
        try:
            if any(value is ... for value in (answer, *chosen.values())):
                raise _Untried
            attempt = self._left_to_the_compiler(chosen) if self._choose else self._as_written(answer)
            plan = self._predicted(attempt, {})
            if not self._choose:
                self._check_sharding(plan)
            self._check_numbers(attempt, plan)
            if any(c.count is None for c in plan.collectives):
                raise _Failed("It sends in a loop of unknown length, so it cannot be priced. Use constant bounds.")
        except _Untried:
            return Feedback(None, "Your turn: put your answer in place of ... and run the cell again.")
        except _Failed as failure:
            return Feedback(False, f"Not yet. {failure}")
        cost = plan.cost(self._target)
        spent = {budget: budget.spend(cost) for budget in self._budgets}
        over = " and ".join(budget.name for budget, (_, is_within) in spent.items() if not is_within)
        rows = [(b.name, used, b.allowed, "" if is_within else "over") for b, (used, is_within) in spent.items()]
        lines = [
            f"Not yet. The numbers are right, but it breaks the budget for {over}." if over else "Solved.",
            *aligned([("on one device", "yours", "budget", ""), *rows], "<>>"),
            *(self._times(cost) if any(budget.is_of_time for budget in self._budgets) else ()),
            *_sent(cost.collectives),
        ]
        return Feedback(not over, "\n".join(lines), plan)

    def _times(self, cost: Cost) -> Iterator[str]:
        for whose, each in (("Yours", cost), ("The plain version", self._plain_cost)):
            step, waiting = format_seconds(each.step_seconds), format_seconds(each.exposed_seconds)
            yield f"{whose} takes {step}, of which a device waits for {waiting}."

    def _as_written(self, answer: object) -> _Attempt:
        """With Explicit axes, the function itself must produce the result's sharding."""
        if not callable(answer):
            raise InputError("The answer is not a function. Give the function itself, without calling it.")
        result = None if AxisType.Explicit in self._mesh.axis_types else _spec(self._gives)
        return _Attempt(answer, self._mesh, [_spec(term) for term in self._takes], result)

    def _left_to_the_compiler(self, chosen: Mapping[str, Any]) -> _Attempt:
        sizes = dict(self._mesh.shape)
        if "mesh" in chosen:
            sizes = read_mesh(chosen["mesh"])
            if sizes.keys() != self._mesh.shape.keys() or math.prod(sizes.values()) != self._mesh.size:
                raise _Failed(
                    f"The mesh must have the axes {', '.join(self._mesh.shape)}, and {self._mesh.size} devices."
                )
        mesh = _auto_mesh(sizes)
        specs = [chosen.get(name, _spec(term)) for name, term in zip(self._names, self._takes)]
        for name, spec, term in zip(self._names, specs, self._takes):
            if not isinstance(spec, PartitionSpec):
                raise InputError(f'Write the sharding of {name} as a spec, such as P("x", None), not as {spec!r}.')
            if chosen and (why := misfit(spec, sizes, term.shape)):
                raise _Failed(f"{name} is {format_type(term.dtype, term.shape)}. {why}")
        return _Attempt(self._plain, mesh, specs, None if self._choose and not self._gives.axes else _spec(self._gives))

    def _predicted(self, attempt: _Attempt, shrink: Mapping[int, int]) -> Plan:
        wanted = _resized(self._gives, shrink)

        def call(*args: jax.Array) -> jax.Array:
            result = attempt.function(*args)
            if result is ...:
                raise _Untried
            if result is None:
                raise _Failed("The function returns nothing. End it with `return`.")
            if not isinstance(result, jax.Array):
                raise _Failed(f"The function returns a {type(result).__name__}. It must return one array.")
            if (result.shape, result.dtype) != (wanted.shape, DTYPES[wanted.dtype]):
                got, due = format_type(result.dtype.name, result.shape), format_type(wanted.dtype, wanted.shape)
                raise _Failed(f"The whole result is {got}, and must be {due}.")
            return result

        call.__signature__ = inspect.signature(self._plain)  # type: ignore[attr-defined]  # It names the arguments.
        with _on(attempt.mesh), _explaining_errors(attempt.function):
            args = [
                jax.ShapeDtypeStruct(
                    _resized(t, shrink).shape, DTYPES[t.dtype], sharding=NamedSharding(attempt.mesh, s)
                )
                for t, s in zip(self._takes, attempt.specs)
            ]
            result = None if attempt.result is None else NamedSharding(attempt.mesh, attempt.result)
            return predict(jax.jit(call, out_shardings=result, keep_unused=True), *args, platform="gpu")

    def _as_set(self, attempt: _Attempt, shrink: Mapping[int, int]) -> Plan:
        """If the plain function fails, that is the fault of the puzzle and not of an answer."""
        try:
            return self._predicted(attempt, shrink)
        except _Failed as failure:
            raise InputError(f"The puzzle's plain function does not fit its types. {failure}") from None

    def _check_sharding(self, plan: Plan) -> None:
        spec, wanted = plan.out_shardings.spec, self._gives
        dims = tuple(replace(d, axes=axes) for d, axes in zip(wanted.dims, axes_by_dimension(spec, len(wanted.dims))))
        if (got := replace(wanted, dims=dims, unreduced=tuple(spec.unreduced))) != wanted:
            raise _Failed(f"The result is sharded as {got}, and must be {wanted}.")

    @cached_property
    def _examples(self) -> list[tuple[list[np.ndarray], np.ndarray]]:
        """Seeded arguments, each with the plain function's result on one device.

        Integers can index any dimension. A lone one goes through the values at which an answer that is off by one goes
        wrong: the first few, both sides of a border between shards, and the last.
        """
        rng, terms = np.random.default_rng(0), [_resized(term, self._shrink) for term in self._takes]
        least = min((size for term in terms for size in term.shape if size > 1), default=2)
        borders = {least // devices for devices in (*self._mesh.shape.values(), self._mesh.size)}
        edges = sorted({index % least for index in (-1, 0, 1, 2, 3, *borders, *(border - 1 for border in borders))})
        count = 1 if all("f" in term.dtype for term in terms) else len(edges)

        def drawn(term: Term) -> np.ndarray:
            """The argument's value in each example."""
            if "f" in term.dtype:
                return rng.normal(0, self._scale, (count, *term.shape))
            return rng.integers(0, least, (count, *term.shape)) if term.shape else rng.permutation(edges)

        alone = _auto_mesh(dict.fromkeys(self._mesh.shape, 1))
        whole = self._as_set(_Attempt(self._plain, alone, [PartitionSpec()] * len(terms), None), self._shrink)
        values = [drawn(term).astype(DTYPES[term.dtype]) for term in terms]
        examples = ([np.asarray(value[i]) for value in values] for i in range(count))
        return [(args, np.asarray(whole.run(*args), np.float64)) for args in examples]

    def _check_numbers(self, attempt: _Attempt, plan: Plan) -> None:
        examples = self._examples
        try:
            plan = self._predicted(attempt, self._shrink) if self._shrink else plan
            for args, expected in examples:
                self._compare(np.asarray(plan.run(*args, timeout=_SECONDS_TO_RUN), np.float64), expected, args)
            if not (verdict := plan.verify(*examples[0][0], timeout=_SECONDS_TO_RUN)):
                raise _Failed(f"It does not verify.\n{verdict}")
        except (_Failed, Error) as failure:
            shapes = ", ".join(format_type(arg.dtype.name, arg.shape) for arg in examples[0][0])
            small = f"\nThis is on smaller arrays, {shapes}, so read any sizes from .shape." if self._shrink else ""
            raise _Failed(f"{failure}{small}") from None

    def _compare(self, got: np.ndarray, expected: np.ndarray, args: Sequence[np.ndarray]) -> None:
        rounding = 0 if "f" not in self._gives.dtype else 0.04 if DTYPES[self._gives.dtype].itemsize < 4 else 1e-4
        largest = np.abs(expected).max(initial=0)
        is_off = ~np.isclose(got, expected, rtol=0, atol=rounding * largest)
        if not is_off.any():
            return
        at = tuple(np.argwhere(is_off)[0].tolist())
        scalars = ", ".join(f"{name} = {arg.item():g}" for name, arg in zip(self._names, args) if not arg.ndim)
        told = (
            f"The numbers are wrong{f' for {scalars}' if scalars else ''}: {is_off.sum():,} of {is_off.size:,}. The "
            f"first is at {list(at)}, where yours is {got[at]:.6g} and the plain function's is {expected[at]:.6g}."
        )
        if np.allclose(np.sort(got, axis=None), np.sort(expected, axis=None), rtol=0, atol=1e-6 * largest):
            told += "\nYou have all the right numbers, but in the wrong places."
        raise _Failed(told)

    def __repr__(self) -> str:
        takes = (
            f"{name}: {format_type(term.dtype, term.shape) if name in self._choose else term}"
            for name, term in zip(self._names, self._takes)
        )
        mesh = ",".join(f"{axis}={size}" for axis, size in self._mesh.shape.items())
        limits = (f"  {budget.name}: {budget.allowed}" for budget in self._budgets)
        return "\n".join([f"Puzzle on the mesh {mesh}: ({', '.join(takes)}) -> {self._gives}", *limits])


def _auto_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _typed(text: str, mesh: Mesh | AbstractMesh) -> Term:
    term = read_array(text, dict(mesh.shape))
    if not term.dtype:
        raise InputError(f"{text} has no element type. Write it as in f32[64@x,8].")
    return replace(term, name=term.dtype)


def _spec(term: Term) -> PartitionSpec:
    return PartitionSpec(*(dim.axes or None for dim in term.dims), unreduced=set(term.unreduced))


def _resized(term: Term, sizes: Mapping[int, int]) -> Term:
    return replace(term, dims=tuple(replace(dim, size=sizes.get(dim.size, dim.size)) for dim in term.dims))


@contextlib.contextmanager
def _on(mesh: Mesh | AbstractMesh) -> Iterator[None]:
    """Whatever mesh the learner has set, the puzzle's is the current one."""
    with jax.set_mesh(mesh if isinstance(mesh, Mesh) else None), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield


@contextlib.contextmanager
def _explaining_errors(function: Callable[..., Any]) -> Iterator[None]:
    """A learner's code may raise anything. It is told the error and its own line, without JAX's long traceback."""
    try:
        yield
    except Exception as wrapped:
        error = (isinstance(wrapped, Error) and wrapped.__cause__) or wrapped
        if isinstance(error, _Failed | _Untried):
            raise error from None
        if "'ellipsis'" in str(error):
            raise _Untried from None
        file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
        own = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f" at `{own[-1]}`" if own and own[-1] else ""
        said = f"{type(error).__name__}: {str(error).strip()}"
        if advice := advice_on(said):  # JAX's own advice, further down, would mislead: "pass check_vma=False".
            said = f"{advice}\n{said.splitlines()[0]}"
        raise _Failed(f"It stops with an error{where}.\n{said[:1000]}") from None


def _sent(collectives: Collectives) -> Iterator[str]:
    alike = list(collectives.by(lambda c: (action(c), c.dtype, c.shape)).values())
    yield "What it sends:" if alike else "It sends nothing."
    rows = [
        (f"  {format_runs(same)} × {action(c)}", format_type(c.dtype, c.shape), format_bytes(same.total_bytes))
        for same in alike[:_MOST_ROWS]
        for c in same[:1]
    ]
    yield from aligned(rows, "<<>")
    if len(alike) > _MOST_ROWS:
        yield "  and smaller ones"
