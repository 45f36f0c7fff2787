"""Snapshots of a program's collectives, and where a test keeps them. `report.snapshots` has the format."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from spmdsim._util import files
from spmdsim.analysis.diff import Decisions, changes
from spmdsim.analysis.usage import TOLERANCE, checked_tolerance
from spmdsim.errors import InputError
from spmdsim.report import diffs, snapshots
from spmdsim.testing import assertions
from spmdsim.testing.judged import Judged
from spmdsim.xla.pricing import chip_for

_ACCEPT = "If that is intended, accept it with pytest --spmd-update, or update=True."
_LONGEST_NAME = 120

CONSULTED: list[str] = []
"""The path of every snapshot that this process has been asked about, from which the plugin tells the unused ones."""


def assert_snapshot(
    program: Any,
    /,
    *args: Any,
    path: str | os.PathLike[str],
    update: bool = False,
    target: Any = None,
    tolerance: float = TOLERANCE,
    **options: Any,
) -> bool:
    """The collectives are those in the file. With `update`, writes them there instead, and returns whether it had to.

    On a `target` the file has the step and the peak too, which may move by the share `tolerance`, either way. A file
    that is damaged, or from a newer spmdsim, raises and is left as it is, even with `update`.
    """
    __tracebackhide__ = True
    CONSULTED.append(os.path.abspath(files.as_path(path)))
    tolerance = checked_tolerance(tolerance)
    recorded = snapshots.from_text(files.decode(files.read_bytes(path)), str(path)) if os.path.exists(path) else None
    keeps_to_collectives = target is None and recorded is not None and not recorded.usage.target
    judged = Judged(
        program, args, options, chip=None if keeps_to_collectives else chip_for(target, options.get("platform"))
    )
    now = judged.decisions
    if target is not None and not now.usage.target:
        raise InputError("This is what XLA made, and cannot be priced on a target. Give the function or the Lowered.")
    if recorded and not recorded.platform and options.get("platform") and now.jax:
        recorded = replace(recorded, platform="cpu")  # It was written when a test could ask for no other.
    if recorded and _same_basis(recorded, now) and not changes(recorded, now, tolerance=tolerance):
        return False
    if not update:
        raise AssertionError(_mismatch(path, recorded, judged.explained(), tolerance))
    files.write_text(path, snapshots.to_text(now))
    return True


def _same_basis(recorded: Decisions, now: Decisions) -> bool:
    """An older snapshot, and one of bare HLO, names no platform."""
    same_platform = recorded.platform == now.platform or not (recorded.platform and now.platform)
    return same_platform and (recorded.of, recorded.stage, _priced_on(recorded)) == (now.of, now.stage, _priced_on(now))


def _priced_on(decisions: Decisions) -> str:
    usage = decisions.usage
    return f", with the step {usage.step.basis} and the peak {usage.peak.basis}" if usage.step and usage.peak else ""


def _mismatch(path: str | os.PathLike[str], recorded: Decisions | None, now: Decisions, tolerance: float) -> str:
    if recorded is None:
        found = filter(None, [diffs.listing(now.collectives), diffs.totals(now.collectives)])
        return "\n".join([f"There is no snapshot {path} yet. In {diffs.title(now)}:", *found, _ACCEPT])
    changed = changes(recorded, now, tolerance=tolerance)
    lines = [f"The {'collectives differ' if changed.in_collectives else 'cost differs'} from the snapshot {path}"]
    if not _same_basis(recorded, now):
        lines = [f"The snapshot {path} is of something else than this test now checks."]
    lines += [
        f"--- recorded: {diffs.title(recorded)}{_priced_on(recorded)}",
        f"+++ now: {diffs.title(now)}{_priced_on(now)}",
    ]
    if recorded.mesh is not now.mesh and recorded.mesh and now.mesh:
        lines.append(f"The mesh was {recorded.mesh} and is {now.mesh}.")
    return "\n".join([*lines, diffs.changed(changed), _ACCEPT])


class Checks:
    """What the `spmd` fixture gives: the assertions, and snapshots that are named after the `test`, in `folder`."""

    assert_no_collectives = staticmethod(assertions.assert_no_collectives)
    assert_collectives = staticmethod(assertions.assert_collectives)
    assert_bytes_at_most = staticmethod(assertions.assert_bytes_at_most)
    assert_memory_at_most = staticmethod(assertions.assert_memory_at_most)
    assert_no_last_resort = staticmethod(assertions.assert_no_last_resort)
    assert_agrees_with_xla = staticmethod(assertions.assert_agrees_with_xla)

    def __init__(
        self, folder: Path, test: str, *, update: bool = False, on_write: Callable[[Path], None] = lambda path: None
    ) -> None:
        self._folder, self._test, self._update, self._on_write = folder, test, update, on_write
        self._taken: set[str | None] = set()

    def assert_snapshot(self, program: Any, /, *args: Any, name: str | None = None, **options: Any) -> None:
        """The collectives are those recorded for this test. A test with several snapshots gives each a `name`."""
        __tracebackhide__ = True
        if name in self._taken:
            raise InputError("This test has taken that snapshot already. Give each of its snapshots its own name=.")
        self._taken.add(name)
        path = self._folder / (_file_name(self._test if name is None else f"{self._test}.{name}") + snapshots.SUFFIX)
        if assert_snapshot(program, *args, path=path, update=self._update, **options):
            self._on_write(path)


def _file_name(name: str) -> str:
    """Safe on every file system. If that loses anything, a digest keeps two tests apart."""
    safe = _safe(name)
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.,=+\-\[\]]", "_", name)[:_LONGEST_NAME]


def may_be_of(path: Path, test: str, *, any_case: bool = False) -> bool:
    """Whether `Checks` gives this file name to a snapshot of that test, or of `any_case` of its parameters."""
    start, marks = _safe(test), ".-[" if any_case else ".-"
    return path.name.startswith(start if len(start) >= _LONGEST_NAME - 1 else tuple(start + mark for mark in marks))
