"""Something avoidable in a plan, with its line, its cost and a fix."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from spmdsim._util.terminal import printable
from spmdsim.errors import InputError
from spmdsim.records.collective import Collectives
from spmdsim.records.source import Source
from spmdsim.sharding.spec import Spec

NAMES = (
    "last-resort",
    "gather-then-slice",
    "round-trip",
    "loop-invariant",
    "replicated-compute",
    "replicated-value",
    "padding",
    "replicated-output",
    "dropped-axis",
    "moved-weights",
    "late-cast",
    "kept-gather",
    "sum-in-loop",
    "random-bits",
    "gathered-vmap",
    "indexed-write",
    "callback",
    "f32-matmul",
    "misaligned-matmul",
    "copied-cache",
    "exposed-collective",
    "costly-sharding",
    "changed-state",
    "not-donated",
    "no-rule",
    "cut-across-shards",
    "one-by-one",
)
_SPEC, _GLUE = re.compile(r"\bP\((?:[^()]|\([^()]*\))*\)"), "\N{NO-BREAK SPACE}"


@dataclass(frozen=True, eq=False, repr=False)
class Finding:
    """`name` is one of `NAMES`, and `cost` says in words what `bytes` counts: bytes sent or held by one device.

    `specs` are the PartitionSpecs that `fix` mentions, in order. If the fix is to pass an argument with another
    sharding, `argument` is its path. `places` counts the repeats, such as layers, that were folded into this one.

    A fix that was `tried` was predicted, and `seconds_saved` and `memory_saved` are what the step and the peak lose by
    it. One of them may be negative. For a fix that needs a new trace they are bounds. `saving` says so in words.
    """

    name: str
    source: Source
    message: str
    cost: str
    fix: str
    bytes: int = 0
    collectives: Collectives = field(default_factory=Collectives)
    specs: tuple[Spec, ...] = ()
    argument: str | None = None
    places: int = 1
    _where: str = ""
    _inner_lines: tuple[str, ...] = ()  # Those of the wrappers and libraries that its own line calls.
    tried: bool = False
    seconds_saved: float = 0.0
    memory_saved: int = 0
    saving: str = ""
    _cures: tuple[str, ...] = ()  # The names of the findings that were left out because its fix removes them too.

    @property
    def id(self) -> str:
        """What to allow to hide just this one: `padding@model.py:12`."""
        if self.source.file is None:
            return f"{self.name}@{self.argument}" if self.argument else self.name
        return f"{self.name}@{os.path.basename(self.source.file)}:{self.source.line}"

    def matches(self, pattern: str) -> bool:
        """A pattern is an id, a name, or a name and a file: `padding@model.py`."""
        ids = (self.id, *(f"{self.name}@{line}" for line in self._inner_lines))
        return pattern in ("any", self.name, *ids) or any(each.startswith(f"{pattern}:") for each in ids)

    def to_json(self) -> dict[str, Any]:
        plain = ("name", "id", "message", "cost", "bytes", "fix", "specs", "argument", "places")
        outcome = ("tried", "seconds_saved", "memory_saved", "saving")
        place = {"file": self.source.file, "line": self.source.line, "scope": self.source.scope}
        return {key: getattr(self, key) for key in (*plain, *outcome)} | place

    def __repr__(self) -> str:
        where = self._where or (str(self.source) if self.source.stack else "")
        paragraphs = (self.message, f"Cost: {self.cost}.", f"Fix: {self.fix}", self.saving)
        lines = [line for paragraph in paragraphs for line in _wrapped(paragraph)]
        return printable("\n".join([f"{self.name} at {where}" if where else self.name, *lines]))


class Findings(tuple[Finding, ...]):
    """Findings, worst first. `needs` has a line on each other part that is a tenth of the step or of the peak."""

    needs: tuple[str, ...] = ()
    _chip = ""

    def with_needs(self, needs: Iterable[str], chip: str) -> Findings:
        copy = Findings(self)
        copy.needs, copy._chip = tuple(needs), chip
        return copy

    def allow(self, *patterns: str) -> Findings:
        """Without those that match: `findings.allow("padding", "round-trip@model.py:12")`."""
        check_patterns(patterns)
        return Findings(f for f in self if not any(map(f.matches, patterns))).with_needs(self.needs, self._chip)

    def only(self, *patterns: str) -> Findings:
        """Just those that match, or whose fix removes waste of such a name."""
        check_patterns(patterns)
        return Findings(f for f in self if any(f.matches(pattern) or pattern in f._cures for pattern in patterns))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        told = "\n\n".join(map(repr, self)) or "No findings."
        rest = "".join(f"\n{line}" for need in self.needs for line in _wrapped(need, "  "))
        return printable(f"{told}\n\nWhat else is large on {self._chip}:{rest}") if rest else told


def check_patterns(patterns: Iterable[str]) -> None:
    """A misspelt name would silently match nothing."""
    for pattern in patterns:
        if not isinstance(pattern, str) or pattern.partition("@")[0] not in (*NAMES, "any"):
            raise InputError(f"No finding is called {pattern!r}. Choose from {', '.join(NAMES)} or any.")


def rows(prose: str, width: int, hanging: str = "") -> list[str]:
    """No PartitionSpec is broken, so that each can be copied."""
    words = _SPEC.sub(lambda spec: spec[0].replace(" ", _GLUE), prose)
    lines = textwrap.wrap(words, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
    return [line.replace(_GLUE, " ") for line in lines]


def _wrapped(paragraph: str, hanging: str = "") -> list[str]:
    """Prose is wrapped. Lines after the first are code, and are left whole."""
    prose, *code = paragraph.split("\n")
    return [*(f"  {line}" for line in rows(prose, 96, hanging)), *(f"      {line}" for line in code)]
