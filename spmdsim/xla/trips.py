"""The length of a loop that an argument fixes.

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
from spmdsim.frontend.program import Program
from spmdsim.ir import Block, Module, Op
from spmdsim.ir.builder import attrs
from spmdsim.ir.copier import Copier
from spmdsim.ir.literal import Literal
from spmdsim.plan import Plan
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
