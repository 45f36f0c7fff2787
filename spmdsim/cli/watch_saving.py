"""`spmdsim watch --save`: a folder for every program, or one file for the one that matters most."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path

from spmdsim._util import files
from spmdsim.cli import review
from spmdsim.errors import Error, InputError
from spmdsim.watching.watcher import Watched

_RECORDS = (".json", ".html", ".htm")


class Saving:
    """Each program is written as it comes, so that it is there even if the script never ends."""

    def __init__(self, path: str, has_wanted: bool) -> None:
        """With `has_wanted`, a file is for the program that `add` is told is wanted."""
        self._path, self._has_wanted = files.as_path(path).absolute(), has_wanted
        self._is_file = path.lower().endswith(_RECORDS)
        if not self._is_file and (
            self._path.is_file() or (self._path.suffix[1:].isalpha() and not self._path.exists())
        ):
            raise InputError(f"Cannot save plans as {path}. Name a folder, a .json file or an .html file.")
        self._names: Counter[str] = Counter()
        self._most, self._problems = -1, dict[str, None]()

    def add(self, watched: Watched, seen: review.Review) -> None:
        call, plan, _, is_named = watched
        try:
            if not self._is_file and (plan.collectives or is_named):
                place = self._path / self._unique(call.name)
                plan.save(f"{place}{os.sep}")
                seen.plan.save(Path(f"{place}.json"))
            elif self._is_file and (is_named if self._has_wanted else plan.collectives.total_bytes > self._most):
                self._most = plan.collectives.total_bytes
                seen.plan.save(self._path, target=seen.target)
        except Error as error:
            self._problems[str(error)] = None

    def _unique(self, name: str) -> str:
        """`step`, then `step-2` for another program of that name."""
        plain = re.sub(r"\W+", "_", name)[:100]
        self._names[plain.lower()] += 1
        return f"{plain}-{count}" if (count := self._names[plain.lower()]) > 1 else plain

    def end(self) -> list[str]:
        is_empty = self._most < 0 and not self._names
        return [*self._problems, *([f"There was no program to save in {self._path}."] if is_empty else [])]
