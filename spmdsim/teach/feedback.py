"""What a learner is told about an answer."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape

from spmdsim.plan import Plan


@dataclass(frozen=True, repr=False)
class Feedback:
    """True if the answer is right. `correct` is None for an exercise that has not been tried.

    `plan` is what a puzzle's answer compiles to, if it got so far.
    """

    correct: bool | None
    message: str
    plan: Plan | None = None

    def __bool__(self) -> bool:
        return bool(self.correct)

    def __repr__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        mark, colour = {True: ("✓", "#009E73"), False: ("✗", "#D55E00"), None: ("?", "#0072B2")}[self.correct]
        first, _, details = self.message.partition("\n")
        more = (
            f'<pre style="margin:6px 0 0;background:none;white-space:pre-wrap">{escape(details)}</pre>'
            if details
            else ""
        )
        style = f"padding:6px 12px;border-left:4px solid {colour};background:{colour}18"
        return f'<div style="{style}"><b>{mark}</b>&ensp;{escape(first)}{more}</div>'


def right(what: object) -> Feedback:
    return Feedback(True, f"Right: {what}.")


def wrong(why: str) -> Feedback:
    return Feedback(False, f"Not yet. {why}")
