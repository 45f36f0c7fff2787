"""Why a collective is there, or why a value is sharded as it is, in a few plain sentences.

Nothing is worked out here. The partitioner recorded its rule with each collective, and propagation the way by which
each axis reached each value; this puts the two side by side, in the user's names and lines:

    all_gather f32[32,16] over y at mlp.py:7 sends 1.5 KiB from each device.
    The dot_general needs operand 1 (w) as f32[32,16], but it is f32[32@y,16].
    What meets there:
      operand 0  f32[8@y,32]   @y from argument x
      operand 1  f32[32@y,16]  @y from argument w
      result     f32[8@y,16]   @y from argument x
    Rule: one operand fits the result > replicate.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.explain.arrays import ArrayNames
from spmdsim.analysis.explain.origins import Origins
from spmdsim.analysis.explain.reshards import is_from_autodiff, reason_of
from spmdsim.analysis.names import (
    argument_names,
    code_at,
    folded,
    helpers,
    path_pattern,
    place,
    place_key,
    result_names,
)
from spmdsim.analysis.op_names import CALLBACK, called
from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.columns import aligned
from spmdsim.records.finding import Finding
from spmdsim.records.reason import WRITTEN_BY_USER, Reason
from spmdsim.records.source import Source
from spmdsim.records.units import counted, format_bytes
from spmdsim.sharding.notation import format_axes, format_type

_SHOWN = 5
_TELLING = MATMULS | {"sdy.reshard"}  # Of a line's values, theirs are shown first.
_PHASES = {
    "backward": " It is in the backward pass, made by differentiating that line.",
    "recomputed": " It is in the forward pass that jax.checkpoint repeats.",
}
_IN_A_BRANCH = " It is in a branch, and is counted as if that were always taken."
_SUBJECTS = (
    'a collective or its number, an argument or result such as "params[\'up\']", or a line such as "model.py:41"'
)


class Explainer:
    """Keep one to explain many things about one plan.

    `search` finds the plan's findings, which is dear, so it is called only when one is needed. `skip` names helper
    files or functions to look past.
    """

    def __init__(
        self, prediction: Prediction, search: Callable[..., Iterable[Finding]], skip: str | Iterable[object] = ()
    ) -> None:
        self._prediction, self._search, self._skip = prediction, search, helpers(prediction, skip)
        self._main, self._causes = prediction.annotated.module.main, prediction.annotated.causes
        self._array_names, self._origins = ArrayNames(prediction), Origins(prediction, self._skip)
        self._arguments, self._results = argument_names(prediction), result_names(prediction)
        self._meetings: dict[object, list[str]] = {}  # A concatenation has a collective for each of its many operands.

    @cached_property
    def _collectives(self) -> Collectives:
        return collectives(self._prediction.partitioned.module, self._prediction.mesh)

    @cached_property
    def _ops(self) -> set[Op]:
        """The annotated ops, and those that the partitioner wrote in their place."""
        made_for = (op.origin for op in self._prediction.partitioned.module.walk() if op.origin)
        return {*self._prediction.annotated.module.walk(), *made_for}

    @cached_property
    def _findings(self) -> dict[Op, Finding]:
        found = self._search(self._prediction, skip=self._skip)
        return {c._op: finding for finding in found for c in finding.collectives}

    def about(self, subject: Any) -> str:
        """With no subject, explains the largest collectives."""
        if subject is None:
            return self._several(self._collectives) or "There are no collectives: every device works on its own shards."
        if isinstance(subject, Collective):
            return self.collective([self._own(subject)])
        if isinstance(subject, Finding):
            return "\n\n".join(filter(None, [repr(subject), self._several(subject.collectives)]))
        if isinstance(subject, Collectives | list | tuple) and all(isinstance(c, Collective) for c in subject):
            return self._several(Collectives(map(self._own, subject))) or "There are no such collectives."
        if isinstance(subject, Value):
            return self._origins.story(f"The result of the {called(subject.op)}" if subject.op else "It", subject)
        if isinstance(subject, Source) and subject.frame:
            return self._line(subject.frame.file, subject.frame.line)
        if isinstance(subject, Integral) or (isinstance(subject, str) and re.fullmatch(r"-?[0-9]{1,9}", subject)):
            return self.collective([self._numbered(int(subject))])
        if not isinstance(subject, str):
            raise InputError(f"Cannot explain a {type(subject).__name__}. Give {_SUBJECTS}.")
        if line := re.fullmatch(r"(.*):([0-9]{1,9})", subject):
            return self._line(line[1], int(line[2]))
        return self._named(subject)

    # Finding the subject

    def _own(self, collective: Collective) -> Collective:
        """One from another plan, or from `observe`, is explained by the one here that equals it."""
        if collective._op is not None and (collective._op.origin is None or collective._op.origin in self._ops):
            return collective
        equal = [c for c in self._collectives if c == collective]
        if not equal:
            raise InputError(f"This plan has no {collective!r}. Choose one from plan.collectives.")
        return next((c for c in equal if c.source.frame == collective.source.frame), equal[0])

    def _numbered(self, index: int) -> Collective:
        count = len(self._collectives)
        if not -count <= index < count:
            hint = f"Give a number from 0 to {count - 1}." if count else "Explain an argument or a line instead."
            raise InputError(f"There is no collective {index}: the plan has {count}. {hint}")
        return self._collectives[index]

    def _named(self, path: str) -> str:
        pattern = path_pattern(path)
        named = [*zip(self._arguments, self._main.body.args), *zip(self._results, self._causes.results)]
        alike: dict[str, tuple[Value, list[str]]] = {}
        for name, value in named:
            if pattern.fullmatch(name):
                alike.setdefault(repr(value) + re.sub(r"\d+", "", name), (value, []))[1].append(name)
        if not alike:
            names = [name for name, _ in named]
            near = difflib.get_close_matches(path[:200], names, 3) or [n for n in names if path in n][:3] or names[:3]
            raise InputError(
                f"No argument or result is called {path!r}. Give {_SUBJECTS}. The nearest: {', '.join(near)}."
            )
        parts = [self._origins.story(folded(names), value) for value, names in list(alike.values())[: 4 * _SHOWN]]
        parts += _more(len(alike) - len(parts), "more array")
        moved = self._collectives.filter(lambda c: bool(pattern.fullmatch(self._array_names.of(c) or "")))
        return "\n".join(parts) + "\n\n" + (self._several(moved) or "No collective moves it.")

    def _line(self, file: str, line: int) -> str:
        """A line is found anywhere in an op's stack, so a call's line covers all that is inside the call."""

        def here(source: Source) -> bool:
            return any(
                f.line == line and (not file or f"{os.sep}{f.file}".endswith(os.sep + file) or f.file == file)
                for f in source.stack
            )

        ops = [op for op in self._prediction.annotated.module.walk() if op.results and here(op.loc.source)]
        if not ops:
            raise InputError(f"No op of the program comes from {file}:{line}. {self._lines_near(file, line)}")
        values: dict[tuple[str, str], list[Op]] = {}
        for op in sorted(ops, key=lambda op: (op.loc.source.phase != "forward", op.name not in _TELLING)):
            if op.result.type.rank and op.name not in ("broadcast_in_dim", "constant", "iota"):
                values.setdefault((op.loc.source.phase, repr(op.result)), []).append(op)
        parts = [self._origins.story(_makers(alike), alike[0].result) for alike in list(values.values())[:_SHOWN]]
        frame = next(f for f in ops[0].loc.source.stack if here(Source((f,))))
        head = [f"{Source((frame,))} makes {counted(len(ops), 'op')}.", *_quoted(Source((frame,)))]
        moved = self._collectives.filter(lambda c: here(c.source))
        body = "\n".join([*head, *parts, *_more(len(values) - len(parts), "more value")])
        return f"{body}\n\n{self._several(moved) or 'It needs no collective.'}"

    def _lines_near(self, file: str, line: int) -> str:
        frames = {frame for op in self._prediction.annotated.module.walk() for frame in op.loc.source.stack}
        if not frames:
            return "The module has no source locations: save it with as_text(debug_info=True)."
        near = sorted(frames, key=lambda f: (os.path.basename(f.file) != os.path.basename(file), abs(f.line - line), f))
        return f"Try {', '.join(list(dict.fromkeys(str(Source((frame,))) for frame in near))[:3])}."

    # Collectives

    def _several(self, listed: Collectives) -> str:
        """The largest, with each layer's copies told once."""
        groups = list(
            listed.by(
                lambda c: (place_key(self._seen(c.source)), c.source.phase, c.kind, c.axes, c.shape, c.why)
            ).values()
        )
        return "\n\n".join([*map(self.collective, groups[:_SHOWN]), *_more(len(groups) - _SHOWN, "smaller collective")])

    def collective(self, copies: Sequence[Collective]) -> str:
        """One collective, or the copies of one in several layers."""
        c = copies[0]
        origin, why, source = c._op.origin, reason_of(c), self._seen(c.source)
        over = f" over {format_axes(c.axes)}" if c.axes else ""
        at = f" at {place([self._seen(each.source) for each in copies])}" if source.stack else ""
        lines = [
            f"{c.kind} {format_type(c.dtype, c.shape)}{over}{at} sends {format_bytes(c.bytes)} from each device"
            f"{_how_often(copies)}.{_PHASES.get(source.phase, '')}{_IN_A_BRANCH if c._in_branch else ''}",
            *_quoted(source),
        ]
        if is_from_autodiff(c):
            lines.append(_from_autodiff(c))
        elif WRITTEN_BY_USER in (why.rule, *why.within):
            lines.append("The program asks for it by name, so the partitioner had no choice.")
        else:
            lines += [
                self._need(copies, why),
                *self._meeting(origin, why),
                f"Rule: {' > '.join((*why.within, why.rule))}.",
            ]
        if why.passes:
            lines.append(why.later)
        if finding := self._findings.get(c._op):
            lines.append(f"This is avoidable ({finding.name}). {finding.fix}".replace("\n", "\n    "))
        return "\n".join(lines)

    def _need(self, copies: Sequence[Collective], why: Reason) -> str:
        c, user = copies[0], f"The {why.op_called}"
        names = [name for each in copies if (name := self._array_names.argument_behind(each._op.operands[0]))]
        known_as = f" ({folded(names)})" if names else ""
        if not (why.before and why.after):
            return _purpose(c, user)
        if why.op == "return":
            what, returned = "A result of the loop or branch", self._returned(c._op.origin, why)
            if returned is not None and repr(self._main.body.returns[returned]) == why.before:
                what = self._results[returned]
            return f"{what}{known_as} must leave as {why.after}, but it is made as {why.before}."
        if why.called == CALLBACK:
            return f"JAX runs a callback on one device, so the array{known_as} goes from {why.before} to {why.after}."
        if why.op == "sdy.reshard":
            return f"{user} asks for {why.after}, but its input{known_as} is {why.before}."
        if why.operand is not None:
            return f"{user} needs operand {why.operand}{known_as} as {why.after}, but it is {why.before}."
        return f"{user} works out {why.before}, which is then needed as {why.after}."

    def _returned(self, op: Op | None, why: Reason) -> int | None:
        """Which of the function's own results a `return` reshards, if `op` makes that result."""
        returns, index = self._main.body.returns, why.operand
        return (
            index
            if why.op == "return" and index is not None and index < len(returns) and returns[index].op is op
            else None
        )

    def _meeting(self, op: Op | None, why: Reason) -> list[str]:
        """Each array at the op, with its sharding and the annotations that it came from."""
        key = op, self._returned(op, why), why.before, why.after
        if key not in self._meetings:
            arrays = [(role, value) for role, value in self._arrays(op, why) if value.shape]
            if len(arrays) > 2 * _SHOWN:
                arrays = [(role, value) for role, value in arrays if repr(value) in (why.before, why.after)]
            rows = [(role, repr(value), self._origins.of(value)) for role, value in arrays[: 2 * _SHOWN]]
            self._meetings[key] = ["What meets there:", *(f"  {line}" for line in aligned(rows, gap=2))] if rows else []
        return self._meetings[key]

    def _arrays(self, op: Op | None, why: Reason) -> list[tuple[str, Value]]:
        if (index := self._returned(op, why)) is not None:
            return [("made as", self._main.body.returns[index]), ("returned as", self._causes.results[index])]
        if op is None:
            return []
        operands = [(f"operand {index}", value) for index, value in enumerate(op.operands)]
        results = [(f"result {index}", value) for index, value in enumerate(op.results)]
        return operands + (results if len(results) != 1 else [("result", op.result)])

    def _seen(self, source: Source) -> Source:
        return source.skipping(self._skip)


def _purpose(c: Collective, user: str) -> str:
    """For a collective that is part of how an op is computed, not a reshard."""
    along = f"along {format_axes(c.axes)}" if c.axes else "in its group"
    if c.kind == "all_reduce":
        return f"{user} leaves each device with a partial result, and those {along} must be combined."
    if c.kind == "reduce_scatter":
        return f"{user} leaves each device with a partial result. Those {along} are combined, and each keeps one part."
    return f"{user} needs elements that other devices {along} hold."


def _from_autodiff(c: Collective) -> str:
    opening = "Unless a custom_vjp rule asks for it, autodiff added it"
    if c.kind != "all_reduce":
        return f"{opening}, as the transpose of a collective in the forward pass."
    axes = c.axes[0] if len(c.axes) == 1 else c.axes or "axis"
    shared = f"{opening}: the gradient of a value that devices share is the sum of all theirs."
    if not c.source.path.endswith("psum_invariant"):  # With check_vma=False there is no pcast.
        return shared
    return f"{shared} For each device's own, differentiate jax.lax.pcast(value, {axes!r}, to='varying') instead."


def _how_often(copies: Sequence[Collective]) -> str:
    count = copies[0].count
    looped = (
        ""
        if count == 1
        else ", in every iteration of a loop"
        if count is None
        else f", {counted(count, 'time')} in a loop"
    )
    return looped + (f", in each of {len(copies)} places" if len(copies) > 1 else "")


def _quoted(source: Source) -> list[str]:
    return [f"    {code}" for frame in source.shown_frames if (code := code_at(Source((frame,))))]


def _makers(ops: Sequence[Op]) -> str:
    """`The result of dot_general, tanh (backward)`."""
    names = list(dict.fromkeys(map(called, ops)))
    phase = ops[0].loc.source.phase
    return f"The result of {', '.join(names[:3])}{', ...' * (len(names) > 3)}{f' ({phase})' * (phase != 'forward')}"


def _more(count: int, noun: str) -> list[str]:
    return [f"... and {counted(count, noun)}."] if count > 0 else []
