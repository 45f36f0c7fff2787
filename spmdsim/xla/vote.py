"""Whose numbers are wrong? Witnesses that can fail in different ways run the same program on the same inputs.

                    XLA's kernels      our NumPy kernels
    partitioned     sharded XLA        spmdsim
    as written      unsharded XLA      the unpartitioned program

We copy XLA's decisions, so the two above may share a fault, and agreeing with each other is not enough: each must agree
with one below. Unsharded XLA takes a compilation, so it is asked only if the other three differ. It abstains on manual
regions, which mean nothing on one device.

Two sets of kernels round differently. `verify.compare.Judge` allows each element what rounding can do to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import Error
from spmdsim.frontend.convention import Convention
from spmdsim.sharding.notation import format_type
from spmdsim.verify import running
from spmdsim.verify.compare import Judge

Results = Sequence[Any]
"""An array for each argument or result of the entry function, or None for a token."""
SHARDED, UNSHARDED, OURS, AS_WRITTEN = "sharded XLA", "unsharded XLA", "spmdsim", "the unpartitioned program"
SHARED_FAULT = "spmdsim's plan makes the same mistake as XLA. Please report it."
ONLY_COLLECTIVES = "Pass numbers=False or --no-numbers to compare only the collectives."


class Disagreement(NamedTuple):
    """The first place at which two witnesses differ, and what each has there. With no `position`, shapes differ."""

    result: int
    type: str
    elements: int
    position: tuple[int, ...] | None
    values: dict[str, str]

    def __str__(self) -> str:
        said = ", ".join(f"{witness} has {value}" for witness, value in self.values.items())
        if self.position is None:
            return f"Result {self.result} has the wrong shape: {said}."
        return (
            f"Result {self.result}, {self.type}, differs in {self.elements:,} places. At {list(self.position)}, {said}."
        )


@dataclass(frozen=True)
class Vote:
    """`agree` is None if nothing was decided, and if something should have been, `why` says what stood in the way.

    `blame` is "xla", "spmdsim" or "undecided" when they disagree.
    """

    agree: bool | None
    blame: str | None = None
    disagreement: Disagreement | None = None
    notes: tuple[str, ...] = ()
    why: str = ""


def our_results(prediction: Prediction, inputs: Results, timeout: float) -> Results:
    """The per-device program's results as whole arrays."""
    main = prediction.program.module.main
    program = replace(prediction.program, convention=Convention.flat(main), devices=())
    results = running.run(replace(prediction, program=program), [x for x in inputs if x is not None], timeout=timeout)
    arrays = map(np.asarray, results if isinstance(results, tuple) else (results,))
    return [next(arrays) if value.type.is_tensor else None for value in main.body.returns]


def vote(judge: Judge, sharded: Results, ours: Results | None, unsharded: Callable[[], Results | None]) -> Vote:
    """A witness with no results abstains."""
    try:
        written: Results | None = judge.expected
    except Error:
        written = None
    try:
        return _vote(judge, sharded, ours, written, unsharded)
    except Error as error:
        return Vote(None, why=f"The effect of rounding could not be measured: {error} {ONLY_COLLECTIVES}")


def _vote(
    judge: Judge,
    sharded: Results,
    ours: Results | None,
    written: Results | None,
    unsharded: Callable[[], Results | None],
) -> Vote:
    def agree(a: Results | None, b: Results) -> bool:
        return a is None or _disagreement(judge, a, b, {}) is None

    def agreed(standard: Results) -> Vote:
        judgement = judge(sharded, standard)
        return Vote(True) if judgement else Vote(None, why=judgement.why)

    if written is not None and agree(sharded, written) and agree(ours, written):
        return agreed(written)
    manual = any(op.name == "sdy.manual_computation" for op in judge.reference.module.walk())
    whole = None if manual else unsharded()
    abstains = f"Unsharded XLA abstains, because {'the program has a manual region' if manual else 'it failed'}."
    name, standard = (AS_WRITTEN, written) if whole is None else (UNSHARDED, whole)
    if standard is None:
        return Vote(None, why=f"{abstains} We cannot run the unpartitioned program either. {ONLY_COLLECTIVES}")
    xla_is_right, we_are_right = agree(sharded, standard), agree(ours, standard)
    if xla_is_right and we_are_right:
        return agreed(standard)
    witnesses = {who: run for who, run in {SHARDED: sharded, name: standard, OURS: ours}.items() if run is not None}
    found = _disagreement(judge, ours if xla_is_right and ours else sharded, standard, witnesses)
    notes = (abstains,) if whole is None else ()
    if xla_is_right:
        return Vote(False, "spmdsim", found, notes)
    if whole is None:  # Our kernels have no second opinion.
        return Vote(False, "undecided", found, notes)
    if we_are_right:
        return Vote(False, "xla", found)
    return Vote(False, "xla", found, (SHARED_FAULT,)) if agree(ours, sharded) else Vote(False, "undecided", found)


def _disagreement(judge: Judge, a: Results, b: Results, witnesses: dict[str, Results]) -> Disagreement | None:
    for i, (x, y) in enumerate(zip(a, b, strict=True)):
        if x is not None and x.shape != y.shape:
            types = {name: format_type(run[i].dtype.name, run[i].shape) for name, run in witnesses.items()}
            return Disagreement(i, format_type(y.dtype.name, y.shape), y.size, None, types)
    for i, wrong in judge(a, b).wrong.items():
        at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        values = {name: str(results[i][at]) for name, results in witnesses.items()}
        return Disagreement(i, format_type(a[i].dtype.name, a[i].shape), int(wrong.sum()), at, values)
    return None
