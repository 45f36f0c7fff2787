"""Check a learner's prediction against what spmdsim predicts.

    check("all_gather over x, 2 collective_permute", plan)      the collectives, in any order; axes are optional
    check(P("x", None), plan.out_shardings)                     a sharding
    check((4, 8), x.sharding.shard_shape(x.shape))              a shape, a number, an array, a word or a truth value

A wrong answer is told what it would have meant, but not the right one. `...` is an exercise not yet tried.
"""

from __future__ import annotations

import ast
import contextlib
import math
import re
from typing import Any

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from spmdsim.errors import InputError
from spmdsim.records.collective import Collectives
from spmdsim.sharding.notation import format_axes
from spmdsim.teach.feedback import Feedback, right, wrong
from spmdsim.teach.guesses import check_collectives
from spmdsim.teach.mistakes import axes_by_dimension, misfit

_TRUTH_VALUES = {"true": True, "yes": True, "false": False, "no": False}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def check(answer: Any, truth: Any) -> Feedback:
    """Compares an answer with a plan's collectives, a sharding, or a value."""
    if answer is ...:
        return Feedback(None, "Your turn: put your prediction in place of ... and run the cell again.")
    if isinstance(answer, str):
        answer = answer.strip().removeprefix("Right: ")
    if isinstance(getattr(truth, "collectives", truth), Collectives):
        return check_collectives(answer, truth)
    if isinstance(truth, NamedSharding):
        return _check_spec(_spec(answer), truth.spec, dict(truth.mesh.shape))
    if isinstance(truth, PartitionSpec):
        return _check_spec(_spec(answer), truth, {})
    return _check_value(answer, truth)


def _spec(answer: object) -> PartitionSpec:
    """The spec itself, a sharding that has it, or its text."""
    if isinstance(answer, str) and (call := re.fullmatch(r"(?:P|PartitionSpec)(\(.*\))\.?", answer)):
        with contextlib.suppress(*_UNREADABLE):
            parsed = ast.parse(f"P{call[1]}", mode="eval").body
            if isinstance(parsed, ast.Call):
                marks = {k.arg: ast.literal_eval(k.value) for k in parsed.keywords if k.arg in ("unreduced", "reduced")}
                return PartitionSpec(*map(ast.literal_eval, parsed.args), **marks)
    answer = answer.spec if isinstance(answer, NamedSharding) else answer
    if not isinstance(answer, PartitionSpec):
        raise InputError(f'Write a sharding as a PartitionSpec, such as P("x", None), not as {answer!r}.')
    return answer


def _check_spec(answer: PartitionSpec, truth: PartitionSpec, mesh: dict[str, int]) -> Feedback:
    answered, true = axes_by_dimension(answer, len(truth)), axes_by_dimension(truth, len(answer))
    if answered != true and (why := misfit(answer, mesh)):
        return wrong(why)
    for dim, (guessed, real) in enumerate(zip(answered, true)):
        if guessed != real:
            pieces = f" into {math.prod(mesh[axis] for axis in guessed)} pieces" if mesh else ""
            does = f"split dimension {dim} over {format_axes(guessed)}{pieces}" if guessed else None
            is_reordered = set(guessed) == set(real)
            then = "The axes are right, but their order matters." if is_reordered else "That is not what happens to it."
            return wrong(f"{answer} would {does or f'leave dimension {dim} whole on every device'}. {then}")
    if answer.unreduced != truth.unreduced:
        parts = f"partial sums along {format_axes(sorted(answer.unreduced))}" if answer.unreduced else "no partial sums"
        return wrong(f"The dimensions are right, but {answer} would have {parts}.")
    return right(truth)


def _check_value(answer: object, truth: object) -> Feedback:
    real = np.asarray(truth)
    if real.dtype == object:
        raise InputError(
            f"Cannot check against a {type(truth).__name__}. Give a plan, a sharding, an array or a number."
        )
    is_words = real.dtype.kind in "US"
    if isinstance(answer, str) and (real.ndim or not is_words):
        with contextlib.suppress(*_UNREADABLE):
            text = answer.removesuffix(".")
            answer = _TRUTH_VALUES[text.lower()] if text.lower() in _TRUTH_VALUES else ast.literal_eval(text)
    try:
        guessed = np.asarray(answer)
    except ValueError:
        return wrong("The rows of your answer differ in length.")
    if not is_words and guessed.dtype.kind in "USO":
        return wrong(f"Answer with {'True or False' if real.dtype == bool else 'plain numbers, and no units'}.")
    if guessed.shape != real.shape:
        wanted = "one value" if not real.ndim else f"{real.size} values" if real.ndim == 1 else f"of shape {real.shape}"
        return wrong(f"The answer is {wanted}.")
    same = _same(guessed, real)
    if same.all():
        return right(truth if isinstance(truth, tuple) else real.tolist())
    where = np.argwhere(~same)[0].tolist()
    place = f"Your entry at {where}, {guessed[tuple(where)]}," if real.ndim else str(answer)
    return wrong(f"{place} is {_how_far(guessed[tuple(where)], real[tuple(where)])}.")


def _same(guessed: np.ndarray, real: np.ndarray) -> np.ndarray:
    if real.dtype.kind in "US":
        a, b = (np.char.strip(np.char.lower(each.astype(str)), " .") for each in (guessed, real))
        return np.asarray(a == b)
    if real.dtype.kind in "biu":
        return np.asarray(guessed == real)
    exact = real.astype(complex)
    noise = 1e-6 * np.abs(exact[np.isfinite(exact)]).max(initial=0)
    return np.isclose(guessed, exact, rtol=0.02, atol=noise, equal_nan=True)


def _how_far(guessed: Any, real: Any) -> str:
    if real.dtype.kind not in "iuf" or guessed.dtype.kind not in "iuf" or np.isnan([guessed, real]).any():
        return "not it"
    low, high = sorted((float(guessed), float(real)))
    by = "" if low <= 0 else ", by a factor of two or more" if high >= 2 * low else ", but within a factor of two"
    return f"too {'small' if guessed < real else 'large'}{by}"
