"""The numbers of a comparison: whether a program can be run on both sides, and on which inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from spmdsim.errors import Error
from spmdsim.frontend.program import Program
from spmdsim.ir import TOKEN
from spmdsim.runtime.grid import Host
from spmdsim.runtime.memory import check_fits
from spmdsim.runtime.threads import Deadline
from spmdsim.verify.compare import Judge
from spmdsim.verify.inputs import seeded_inputs, seeded_judge
from spmdsim.verify.reference import Reference, runnable
from spmdsim.xla.vote import Results


def obstacle(program: Program) -> str:
    """Why runs of the program cannot be set against each other, if they cannot."""
    body = program.module.main.body
    for op in program.module.walk():
        is_callback = op.name == "custom_call" and "callback" in op.attrs.call_target_name
        if is_callback and any(result.type.is_tensor for result in op.results):
            if op.attrs.get("has_side_effect"):
                return f"The callback at {op.loc.source} has effects, so each run may get other values from it."
            if not program.callbacks:
                return f"The program needs the callback at {op.loc.source}, and a saved module holds no Python."
        if op.name in ("infeed", "outfeed") or op.attrs.get("is_host_transfer"):
            return f"The {op.name} at {op.loc.source} needs a host to talk to."
        if op.name == "rng":
            return f"The rng op at {op.loc.source} gives other numbers in each run."
    if not all(value.type.is_tensor or value.type is TOKEN for value in (*body.args, *body.returns)):
        return "The program takes or gives a tuple, which cannot be handed to a child process."
    try:
        check_fits(program.module, 4, None)  # each side holds the arrays, and copies of them in transit
        for op in program.module.walk():
            if op.name == "constant":
                op.attrs.value.array()  # A dump may have left its numbers out.
    except Error as error:
        return str(error)
    return ""


def given_arrays(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[int, Any]:
    """The arguments that have values, by their place among the entry function's."""
    if all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
        return {}
    return program.convention.concrete(program.module.main, args, kwargs or {})


def judge_on(program: Program, inputs: Results, timeout: float) -> Judge:
    return Judge(_reference(program, inputs, timeout))


def judge_for(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any] | None, seed: int, timeout: float
) -> Judge:
    """On the arguments that have values, and on seeded ones in place of the rest."""
    given, convention = given_arrays(program, args, kwargs), program.convention
    if all(slot.leaf is None or place in given for place, slot in enumerate(convention.slots)):
        return judge_on(program, convention.fill(lambda place, _: given[place]), timeout)

    def reference_on(seeded: list[list[Any]]) -> Reference:
        return _reference(program, [given.get(place, x) for place, x in enumerate(seeded[0])], timeout)

    with contextlib.suppress(Error):  # XLA can still run what we cannot.
        return seeded_judge(program, seed, reference_on)
    return Judge(reference_on(seeded_inputs(program, seed, gentle=True)))


def _reference(program: Program, inputs: Results, timeout: float) -> Reference:
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    host = Host(callbacks=program.callbacks, quiet=True)
    return Reference(runnable(program.module), [arrays], host, Deadline.after(timeout))
