"""Write the course into a folder, without ever replacing a file."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

from spmdsim._util import files
from spmdsim.errors import InputError
from spmdsim.records.units import counted
from spmdsim.teach.course.running import outputs_of
from spmdsim.teach.course.source import Lesson

_MOST_PROCESSES = 4


def write(course: Sequence[Lesson], folder: Path, forms: Sequence[ModuleType]) -> list[Lesson]:
    """Each form is `notebook` or `page`. Prints its progress, and returns the lessons in which a cell failed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another place.") from None
    paths = {(lesson, form): folder / f"{lesson.name}{form.SUFFIX}" for lesson in course for form in forms}
    if kept := sum(map(os.path.lexists, paths.values())):
        print(f"Kept {counted(kept, 'file')} that {folder} already had. Delete one to get a fresh copy.")
    missing = list(dict.fromkeys(lesson for (lesson, _), path in paths.items() if not os.path.lexists(path)))
    if not missing:
        return []
    print("Running the lessons, so that each comes with its output.", flush=True)
    failed = []
    # Other processes, because the lessons choose JAX's devices.
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES), multiprocessing.get_context("spawn")) as pool:
        for lesson, outputs in zip(missing, pool.map(outputs_of, missing)):
            for form in forms:
                if not os.path.lexists(paths[lesson, form]):
                    files.write_text(paths[lesson, form], form.render(lesson, outputs))
            if any(output["output_type"] == "error" for shown in outputs for output in shown):
                failed.append(lesson)
            print(f"  {lesson.title}", flush=True)
    return failed
