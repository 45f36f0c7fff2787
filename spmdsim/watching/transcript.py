"""What a watch prints: each program as it comes, and at the end one line for all those that send nothing."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable

from spmdsim._util.terminal import printable
from spmdsim.plan import Plan
from spmdsim.records.finding import Findings
from spmdsim.records.units import counted, listed_names
from spmdsim.report import text
from spmdsim.watching.compiles import Call


class Transcript:
    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._silent: Counter[str] = Counter()
        self._simulated: dict[str, None] = {}
        self._shown = 0

    def program(self, call: Call, plan: Plan, found: Findings, told: Callable[[], str]) -> None:
        prediction = plan._prediction
        self._simulated[text.simulated(prediction)] = None
        if plan.collectives or found or prediction.annotated.caveats or prediction.partitioned.caveats:
            self._program(call, told())
        else:
            self._silent[call.name] += 1

    def step(self, plan: Plan, told: str) -> None:
        """That of a dry run, whose opening has named it."""
        self._simulated[text.simulated(plan._prediction)] = None
        self.paragraph(told)

    def failure(self, call: Call, reason: str) -> None:
        self._program(call, f"Not predicted: {reason}")

    def _program(self, call: Call, told: str) -> None:
        self.paragraph(str(call), textwrap.indent(told, "  "))

    def paragraph(self, *lines: str) -> None:
        self._lines(*lines, "")
        self._shown += 1

    def close(self, *endings: str | None, if_none: str | None = None) -> None:
        """`if_none` is the advice for one who compiled nothing for several devices. A dry run has said that already."""
        lines = []
        if if_none and (count := self._silent.total()):
            names = listed_names([f"{name} ×{times}" if times > 1 else name for name, times in self._silent.items()])
            lines.append(f"No collectives in {counted(count, 'other program' if self._shown else 'program')}: {names}.")
        elif if_none and not self._shown:
            lines.append(f"No program was compiled for several devices. {if_none}")
        self._lines(*lines, *filter(None, endings), *self._simulated)

    def _lines(self, *lines: str) -> None:
        """The first stand apart from what the script has printed."""
        self._write(printable("".join(f"{line}\n" for line in (lines if self._shown else ("", *lines)))))
