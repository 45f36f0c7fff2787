"""Arrays that a function captures, and that are split over devices.

    x = jax.device_put(table, rows)
    total = lambda: jitted_sum(x)           a call of it all-reduces

To lower `total` we jit it, and JAX may then copy `x` whole into the program, which no longer communicates. So such
arrays become arguments. Inside a jit of the user's own the copy is what really happens, and it gets a caveat.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from spmdsim.frontend.program import Program
from spmdsim.records.source import Caveat
from spmdsim.sharding.notation import format_type

COPIED = "JAX copies a captured array whole into the program"


def copied(constants: Sequence[Any], program: Program) -> list[jax.Array]:
    """Those that are split, and that JAX has not made arguments of by itself."""
    passed = {id(slot.constant) for slot in program.convention.slots}
    return [x for x in constants if _is_split(x) and id(x) not in passed]


def _is_split(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.sharding.is_fully_replicated


def all_constants(closed: Any) -> Iterator[Any]:
    """Of a closed jaxpr, and of those inside it."""
    pending, seen = [closed], set()
    while pending:
        jaxpr = pending.pop()
        yield from getattr(jaxpr, "consts", ())
        for value in (value for eqn in jaxpr.eqns for value in eqn.params.values()):
            for inner in value if type(value) is tuple else (value,):
                if hasattr(inner, "eqns") and id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def as_arguments(function: Any, traced: jax.stages.Traced) -> tuple[Callable[..., Any], list[jax.Array]]:
    """The function with a list of its split arrays as a new first argument, and that list."""
    closed: Any = traced.jaxpr

    def lifted(captured: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        rest = iter(captured)
        constants = [next(rest) if _is_split(x) else x for x in closed.consts]
        results = jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, constants))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(traced.out_tree, results)

    lifted.__name__ = traced.fun_name
    with contextlib.suppress(ValueError):  # Only the arguments' names depend on it.
        first, own = inspect.signature(lifted).parameters["captured"], inspect.signature(function).parameters
        vars(lifted)["__signature__"] = inspect.Signature([first, *own.values()])
    return lifted, [x for x in closed.consts if _is_split(x)]


def taken_as_arguments(arrays: Sequence[jax.Array]) -> Caveat:
    return Caveat(
        f"The function captures the sharded {_listed(arrays)}, taken here as an argument. "
        "If you jit the function itself, JAX may copy that whole into the program instead."
    )


def copied_whole(arrays: Sequence[jax.Array]) -> Caveat:
    return Caveat(f"{COPIED}, so the sharding of {_listed(arrays)} plays no part. Pass it as an argument.")


def _listed(arrays: Sequence[jax.Array]) -> str:
    return format_type(arrays[0].dtype.name, arrays[0].shape) + (
        f" and {len(arrays) - 1} more" if len(arrays) > 1 else ""
    )
