"""One choice of a sweep over a script: a dry run in a process of its own, with the choice in its arguments.

train.py --fsdp {fsdp} --tp {tp}      for fsdp=32, tp=8      train.py --fsdp 32 --tp 8
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from spmdsim.errors import InputError, RunError
from spmdsim.records.source import Caveat
from spmdsim.records.units import format_bytes

_FIELD = re.compile(r"\{([A-Za-z_][\w.-]*)}")


class _Figures(msgspec.Struct):
    """As much of a `Cost` as a ranking shows."""

    step_seconds: float
    compute_seconds: float
    communication_seconds: float
    peak_memory: int
    bytes_sent: int
    placement: str
    unpriced: list[str]
    fits: bool
    margin: int
    memory_limit: int
    fitting_fraction: float | None


class _Program(msgspec.Struct):
    name: str
    cost: _Figures
    caveats: list[str]


class _Failure(msgspec.Struct):
    name: str
    reason: str


class Reported(msgspec.Struct):
    """What `spmdsim watch --dry-run --json` printed. It stands for the plan of the step, which comes first."""

    programs: list[_Program]
    unpredicted: list[_Failure]
    step: str | None
    ending: str

    @property
    def caveats(self) -> list[Caveat]:
        step, *others = self.programs
        peaks = {each.name: format_bytes(each.cost.peak_memory) for each in others if not each.cost.fits}
        return [
            *map(Caveat, step.caveats),
            *(Caveat(f"{name} does not fit, at {peak}.") for name, peak in peaks.items()),
        ]

    def cost(self, target: Any) -> Any:
        return self.programs[0].cost


class DryRuns:
    """`flags` are those of `spmdsim watch`, and `words` the script with its arguments."""

    def __init__(self, flags: Sequence[str], words: Sequence[str], choices: Sequence[Mapping[str, Any]]) -> None:
        self._flags, self._words = flags, words
        self._children: list[subprocess.Popen[bytes]] = []
        self._folder: str | None = None
        fields = {name for word in words for name in _FIELD.findall(word)}
        if unknown := sorted(fields - choices[0].keys()):
            raise InputError(
                f"Nothing gives {{{unknown[0]}}} a value. Name it in --axes, or add --vary {unknown[0]}=1,2."
            )
        if len({tuple(self._filled(choice)) for choice in choices}) < len(choices):
            name = next((name for name in choices[0] if name not in fields), None)
            advice = (
                f"Put {{{name}}} among its arguments, as in --{name} {{{name}}}." if name else "Give each value once."
            )
            raise InputError(f"The script would get the same arguments for different choices. {advice}")

    def _filled(self, choice: Mapping[str, Any]) -> list[str]:
        return [_FIELD.sub(lambda field: str(choice[field[1]]), word) for word in self._words]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """No child outlives it, and nor does a child's scratch folder."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as self._folder:
            try:
                yield
            finally:
                self._folder = None
                for child in self._children:
                    child.kill()
                    child.wait()

    def __call__(self, /, **choice: Any) -> Reported:
        if self._folder is None:
            raise RunError("was not tried")
        command = [sys.executable, "-m", "spmdsim", "watch", "--dry-run", "--json", "--allow", "any", *self._flags]
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        child = subprocess.Popen(command + self._filled(choice), env=os.environ | {"TMPDIR": self._folder}, **pipes)
        self._children.append(child)
        out, errors = child.communicate()
        last = (errors.decode(errors="replace").strip().splitlines() or [f"ended with status {child.returncode}"])[-1]
        try:
            reported = msgspec.json.decode(out, type=Reported)
        except msgspec.DecodeError:
            raise RunError(last) from None
        if child.returncode:
            said = reported.ending.removeprefix("The script ")
            raise RunError(said.rstrip(".") if said.startswith("raised") else last)
        if reported.step is None:
            raise RunError(reported.unpredicted[0].reason if reported.unpredicted else "compiled no step")
        return reported
