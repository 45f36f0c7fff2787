"""Mark a learner's list of collectives, such as "2 all_gather over x, all_reduce over (x,y)".

A wrong list is told what it would have done. All that is said is read off the plan, so none of it can be false of it.
"""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from spmdsim.errors import InputError
from spmdsim.plan import Plan
from spmdsim.records.collective import KINDS, Collective, Collectives
from spmdsim.records.wording import action
from spmdsim.sharding.notation import format_axes
from spmdsim.teach.explanation import Explanation
from spmdsim.teach.feedback import Feedback, right, wrong
from spmdsim.teach.notation import moves
from spmdsim.teach.notation.products import partial_axes
from spmdsim.teach.notation.subscripts import axes_of, spelled_axes
from spmdsim.teach.notation.terms import Statement

_EXAMPLE = '"none", "all_gather over x" or "2 collective_permute, all_reduce over (x,y)"'
_NOTHING = ("", "none", "nothing", "no communication", "no collective", "no collectives")
_NICKNAMES = {
    "permute": "collective_permute",
    "ppermute": "collective_permute",
    "psum": "all_reduce",
    "psum_scatter": "reduce_scatter",
}
_NUMBERS = {"a": 1, "an": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
_GUESS = re.compile(
    rf"(?:(?P<times>[0-9]{{1,4}}|(?:{'|'.join(_NUMBERS)})(?= )) ?(?:[×*]|x )? ?)?(?P<kind>[a-z][a-z_ -]*?)"
    r"(?:(?: over | along | on |(?<!to)_(?=\{|[a-z]{1,3}$))(?P<axes>[\w.-]+|[({][\w., -]+[)}]))?",
    re.IGNORECASE,
)
_DOES = {
    "all_gather": "would give each device the pieces that the others{along} hold",
    "all_reduce": "would combine the arrays of the devices{along}, and give the result to each",
    "reduce_scatter": "would combine the arrays of the devices{along}, and leave each a piece of the result",
    "all_to_all": "would have the devices{along} trade pieces, so that another dimension is the one that is split",
    "collective_permute": "would have devices{along} hand an array to one other device each",
}
_LEFT_UNDONE = {
    "all_gather": "Some device would still have only its own piece of an array, where the plan uses more of it.",
    "all_reduce": "Some device would be left with its own part of a sum, or of another reduction.",
    "reduce_scatter": "Some device would be left with its own part of a sum, where it needs a piece of the total.",
    "all_to_all": "Some array would stay split along one dimension, where the plan needs it split along another.",
    "collective_permute": "Some device would lack data that just one other device holds.",
}


class _Guess(NamedTuple):
    kind: str
    axes: tuple[str, ...] | None

    def __str__(self) -> str:
        return f"{self.kind} over {format_axes(self.axes)}" if self.axes else self.kind


def listed(collectives: Iterable[Collective]) -> str:
    """In words that `check` takes as an answer."""
    counts = Counter(map(action, collectives))
    return ", ".join(f"{times} × {name}" if times > 1 else name for name, times in counts.items()) or "no communication"


def check_collectives(answer: object, truth: Any) -> Feedback:
    """`truth` is some collectives, or anything that has them."""
    real: Collectives = getattr(truth, "collectives", truth)
    statement = truth._statement if isinstance(truth, Explanation) else None
    mesh = statement.mesh if statement else next((dict(c._mesh.shape) for c in real if c._mesh), {})
    guesses = _read(answer, mesh)
    if not any(c.axes for c in real):  # Nothing says which axes they cross.
        guesses = [guess._replace(axes=None) if guess.kind in real.counts() else guess for guess in guesses]
    if _matches(guesses, real):
        return right(listed(real))
    mistake = _mistake(guesses, real, statement)
    for whose, other in _other_stages(truth):
        if _matches(guesses, other):
            return wrong(f"That is what {whose}. But the question is what XLA's partitioner writes. {mistake}")
    return wrong(mistake)


def _other_stages(truth: Any) -> Iterable[tuple[str, Sequence[Collective]]]:
    plan = getattr(truth, "plan", truth)
    if isinstance(plan, Plan):
        yield "an accelerator runs, once its later passes have rewritten the plan", plan.optimized().collectives
    if isinstance(truth, Explanation):
        yield "textbooks teach, and it would work", [step.collective for step in truth._textbook if step.collective]


def _unmatched(guesses: Sequence[_Guess], real: Sequence[Collective]) -> tuple[list[_Guess], list[Collective]]:
    """The guesses that are not in the plan, and what the plan has besides. Those that name axes choose first."""
    extra, left = [], list(real)
    for guess in sorted(guesses, key=lambda guess: guess.axes is None):
        fits = (i for i, c in enumerate(left) if c.kind == guess.kind and set(guess.axes or c.axes) == set(c.axes))
        if (index := next(fits, None)) is None:
            extra.append(guess)
        else:
            del left[index]
    return extra, left


def _matches(guesses: Sequence[_Guess], real: Sequence[Collective]) -> bool:
    return not any(_unmatched(guesses, real))


def _mistake(guesses: Sequence[_Guess], real: Collectives, statement: Statement | None) -> str:
    extra, missing = _unmatched(guesses, real)
    guessed, counts = Counter(guess.kind for guess in guesses), real.counts()
    once = " Count each once, however often a loop runs it." if any(c.count != 1 for c in real) else ""
    if absent := [guess for guess in extra if guess.kind not in counts]:
        return f"{_would(absent[0], statement)} There is no {absent[0].kind} here."
    if lacking := [c.kind for c in missing if c.kind not in guessed]:
        return f"Something is missing. {'' if extra else _LEFT_UNDONE.get(lacking[0], '')}".strip()
    for kind, count in counts.items():
        if guessed[kind] != count:
            return (
                f"The kinds are right, but you have too {'few' if guessed[kind] < count else 'many'} of {kind}.{once}"
            )
    return f"The kinds are right. {_would(extra[0], statement)} Look again at the axes: which devices must talk?"


def _would(guess: _Guess, statement: Statement | None) -> str:
    """What the collective does: to the line's own arrays if there is a line, and otherwise in general."""
    kind, axes = guess
    subject = f"{'An' if kind.startswith('a') else 'A'} {guess}"
    general = _DOES.get(kind, "would move data between devices").format(
        along=f" along {format_axes(axes)}" if axes else ""
    )
    if not statement or kind not in _DOES or kind == "collective_permute" or len(statement.operands) > 2:
        return f"{subject} {general}."
    over = f" over {format_axes(axes)}" if axes else ""
    if kind in moves.SUMS:
        parts = partial_axes(statement.operands, statement.result.names)
        if not parts or not set(axes or ()) <= set(parts):
            return f"{subject} {general}. But as the operands lie, nothing is a partial sum{over}."
        left = "split" if kind in moves.SPLITS else "the same on all devices"
        return (
            f"{subject} would add up the partial sums, and leave the total {left} along {format_axes(axes or parts)}."
        )
    for term in statement.operands:
        on = axes or moves.movable(kind, term)
        if on and set(on) <= set(moves.movable(kind, term)):
            if kind in moves.SPLITS:
                return f"{subject} would move {format_axes(on)} to another dimension of {term}."
            return f"{subject} would turn {term} into {moves.after(kind, on, term)}."
    return f"{subject} {general}. But no operand is split{over}."


def _read(answer: object, mesh: Mapping[str, int]) -> list[_Guess]:
    if answer is None:
        return []
    if isinstance(answer, list | tuple) and all(isinstance(part, str) for part in answer):
        answer = ", ".join(answer)
    if not isinstance(answer, str) or len(answer) > 2000:
        raise InputError(f"Write the collectives as a short text, such as {_EXAMPLE}.")
    text = " ".join(re.sub("['\"]", "", answer).split()).rstrip(".")
    if text.lower() in _NOTHING:
        return []
    counted: list[tuple[_Guess, int]] = []
    for part in re.split(r"(?i)(?: ?(?:[,;+]|\band\b|\bthen\b) ?)+(?![^(){}]*[)}])", text):
        if counted and (before := counted[-1][0].axes) and (more := spelled_axes(part, mesh)):  # as in "over x, y"
            counted[-1] = counted[-1][0]._replace(axes=(*before, *more)), counted[-1][1]
        elif part.lower().partition(" over ")[0] in _NOTHING and part:  # as in "none over x, all_gather over y"
            continue
        elif found := _GUESS.fullmatch(part):
            words = re.findall(r"[\w.-]+", found["axes"] or "")
            axes = axes_of(words, mesh, "Your answer") if mesh else tuple(words)
            times = (found["times"] or "1").lower()
            counted.append((_Guess(_kind(found["kind"]), axes or None), _NUMBERS.get(times) or int(times)))
        else:
            raise InputError(f"Cannot read {part!r}. Write the collectives as in {_EXAMPLE}.")
    return [guess for guess, times in counted for _ in range(times)]


def _kind(written: str) -> str:
    """`all-gather`, `AllGather` and `all_gathers` are all the same."""
    known = {name.replace("_", ""): kind for name, kind in (*zip(KINDS, KINDS), *_NICKNAMES.items())}
    letters = re.sub(r"[_ -]", "", written.lower()).removesuffix("s")
    if letters not in known:
        close = difflib.get_close_matches(letters, known, n=1)
        advice = f"Did you mean {known[close[0]]}?" if close else f"Write them as in {_EXAMPLE}."
        raise InputError(f"No collective is called {written!r}. {advice}")
    return known[letters]
