"""The length of a loop that an argument fixes, or that the user states.

    lax.fori_loop(0, n, ...)        n is traced, so neither XLA nor a plan knows how often the body runs

A check that is given `n = 1000` does know. The program stays as it was compiled, and is only counted again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.diff import Decisions
from spmdsim.errors import InputError
from spmdsim.frontend.program import Program
from spmdsim.ir import Block, Module, Op
from spmdsim.ir.builder import attrs
from spmdsim.ir.copier import Copier
from spmdsim.ir.literal import Literal
from spmdsim.plan import Plan
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.runs import Runs
from spmdsim.records.source import Source, file_label
from spmdsim.xla import hlo
from spmdsim.xla.inputs import given_arrays
from spmdsim.xla.observation import Observation


def with_trips(
    decisions: Decisions, side: Observation | Plan, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Decisions:
    """`decisions` are those of the `side`, for this `program`."""
    main, given = program.module.main, given_arrays(program, args, kwargs)
    known = [
        int(given[place]) if place in given and not arg.shape and np.issubdtype(arg.type.numpy, np.integer) else None
        for place, arg in enumerate(main.body.args)
    ]
    if isinstance(side, Observation):
        return replace(decisions, collectives=hlo.read_collectives(hlo.parse(side.hlo), decisions.mesh, known)[0])
    module = _with_constants(side._prediction.partitioned.module, known)
    return replace(decisions, collectives=collectives(module, decisions.mesh))


def with_stated_trips(decisions: Decisions, stated: int | Mapping[str, int]) -> Decisions:
    """`stated` is for every loop of unknown length, or has a number for each by its line, such as "solver.py:12"."""
    numbers = stated.values() if isinstance(stated, Mapping) else [stated]
    if not all(isinstance(n, int | np.integer) and not isinstance(n, bool) and n > 0 for n in numbers):
        raise InputError(
            f'trips is {stated!r}. Give a whole number from 1 up, or a dict such as {{"solver.py:12": 100}}.'
        )

    def trips_of(loop: Source) -> int | None:
        if not isinstance(stated, Mapping):
            return stated
        lines = (f"{name}:{frame.line}" for frame in loop.stack for name in (frame.file, file_label(frame.file)))
        return next((stated[line] for line in lines if line in stated), None)

    def counted(c: Collective) -> Collective:
        runs = Runs(c.runs)
        for loop, extra in c._runs.unknown:
            runs = runs.in_loop(trips_of(loop), loop)[1 - extra]
        return replace(c, _runs=runs)

    return replace(decisions, collectives=Collectives(map(counted, decisions.collectives)))


def _with_constants(module: Module, known: Sequence[int | None]) -> Module:
    body = module.main.body
    constants = {
        arg: Op("constant", (), [arg.type], attrs(value=Literal.full(arg.type, number)))
        for arg, number in zip(body.args, known)
        if number is not None
    }
    ops = list(constants.values())
    returns = Copier().splice(body, [constants[arg].result if arg in constants else arg for arg in body.args], ops)
    return module.with_main(body=Block(body.args, ops, returns))
