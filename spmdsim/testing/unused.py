"""Which of the snapshots that nobody asked for in a run of pytest are of no more use.

One is unused if its own test ran to the end, with no part skipped or failed, or if that test no longer exists. A test
that pytest did not collect may exist all the same: behind an `if`, as a doctest, or with no parameters on this machine.
"""

from __future__ import annotations

import ast
import contextlib
import fnmatch
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from spmdsim._util import files
from spmdsim.errors import InputError
from spmdsim.report import snapshots
from spmdsim.testing.snapshot import may_be_of


class Collected(NamedTuple):
    """A test, by the `name` that its snapshots begin with, such as `TestModel.test_step[gpu]`."""

    name: str
    finished: bool

    @property
    def function(self) -> str:
        return self.name.partition("[")[0]


@dataclass(frozen=True)
class SnapshotFolder:
    """`tests/__spmd__/test_model`, which serves `tests/test_model.py` and any other file there with that stem.

    `collected_for` holds "python" and "doctest" if pytest read those files for such tests. `test_names` are the
    prefixes or patterns by which it knows a test function.
    """

    path: Path
    tests: Sequence[Collected]
    collected_for: Collection[str]
    test_names: Sequence[str]

    def is_unused(self, snapshot: Path) -> bool:
        own = [test for test in self.tests if may_be_of(snapshot, test.name)]
        cases = own or [test for test in self.tests if may_be_of(snapshot, test.function, any_case=True)]
        if any(may_be_of(snapshot, name, any_case=True) for name in self._passed_over):
            return False
        if cases:
            return all(test.finished for test in cases)
        if "doctest" in self.collected_for and any(may_be_of(snapshot, module) for module in self._module_names):
            return True
        return self._is_named_after_a_test(snapshot) and ("python" in self.collected_for or not self._code)

    @cached_property
    def _sources(self) -> list[Path]:
        return [file for file in self.path.parent.parent.iterdir() if file.stem == self.path.name]

    @cached_property
    def _code(self) -> bytes:
        return next((files.read_bytes(file) for file in self._sources if file.suffix == ".py"), b"")

    @cached_property
    def _module_names(self) -> list[str]:
        """A doctest's name begins with its module's, which depends on how pytest imports it."""
        parts = [part for part in (*self.path.parent.parent.parts, self.path.name) if part != "__init__"]
        return [".".join(parts[start:]) for start in range(1, len(parts))]

    @cached_property
    def _passed_over(self) -> set[str]:
        """The names of what is there, could be a test, and was not collected."""
        names = {file.name for file in self._sources}  # A file of text is one doctest.
        with contextlib.suppress(SyntaxError, ValueError):  # Then pytest has not collected its functions either.
            names.update(_defined_in(ast.parse(self._code)))
        collected = [f"{test.function}." for test in self.tests]
        names = {name for name in names if not any(each.startswith(f"{name}.") for each in collected)}
        return (
            names.union(self._module_names) if b">>>" in self._code and "doctest" not in self.collected_for else names
        )

    def _is_named_after_a_test(self, snapshot: Path) -> bool:
        """Any other was put there with `path=`, by a test that we cannot name."""
        patterns = [f"{name}*" for name in ("test", *self.test_names)]
        return any(fnmatch.filter(snapshot.name.replace("[", ".").split("."), pattern) for pattern in patterns)


def _defined_in(node: ast.AST, prefix: str = "") -> Iterator[str]:
    """Functions, classes and their methods, under whatever conditions they are defined, imported or assigned."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + child.name
            if isinstance(child, ast.ClassDef):
                yield from _defined_in(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.alias) and isinstance(node, ast.ImportFrom):
            yield prefix + (child.asname or child.name)
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield prefix + child.id
        else:
            yield from _defined_in(child, prefix)


def remove(path: Path) -> bool:
    """Unless it is damaged, newer or not ours, since then it may hold what cannot be made again."""
    try:
        snapshots.from_text(files.decode(files.read_bytes(path)), str(path))
        path.unlink()
    except (InputError, OSError):
        return False
    with contextlib.suppress(OSError):  # Only empty folders go.
        path.parent.rmdir()
        path.parent.parent.rmdir()
    return True
