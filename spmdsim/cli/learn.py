"""`spmdsim learn`: run the lessons, write them into a folder, and open the first."""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import webbrowser
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

from spmdsim._util import files
from spmdsim.errors import InputError
from spmdsim.records.units import counted
from spmdsim.teach.course import notebook, page
from spmdsim.teach.course.running import outputs_of
from spmdsim.teach.course.source import Lesson, lessons

_MOST_PROCESSES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="spmdsim-course", help="where to put it (default %(default)s)")
    parser.add_argument("--html", action="store_true", help="write web pages, which need no Python, not notebooks")
    parser.add_argument("--no-open", action="store_true", help="only write the files")


def run(options: argparse.Namespace) -> int:
    folder, course = files.as_path(options.folder), lessons()
    has_jupyter = _has_jupyter()
    opened = notebook if has_jupyter and not options.html else page
    forms = [page] if options.html else [notebook] if options.no_open or has_jupyter else [notebook, page]
    failed = _write(course, folder, forms)
    for lesson in failed:
        print(f"A cell of {lesson.name} failed, and shows why. To try again, delete that lesson's file first.")
    if not has_jupyter and not options.html:
        print(f"To do the exercises: pip install jupyterlab, and then spmdsim learn {folder}")
    first = folder / f"{course[0].name}{(forms[0] if options.no_open else opened).SUFFIX}"
    print(f"Start with {first}", flush=True)
    if options.no_open:
        return int(bool(failed))
    if opened is notebook:
        return _serve(first)
    webbrowser.open(first.resolve().as_uri())
    return int(bool(failed))


def _has_jupyter() -> bool:
    return importlib.util.find_spec("jupyterlab") is not None


def _serve(first: Path) -> int:
    """Ctrl-C is left to JupyterLab, which asks before it stops."""
    ours = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call([sys.executable, "-m", "jupyterlab", first.name], cwd=first.parent)
    finally:
        signal.signal(signal.SIGINT, ours)


def _write(course: Sequence[Lesson], folder: Path, forms: Sequence[ModuleType]) -> list[Lesson]:
    """Writes the files that are not there yet. Returns the lessons in which a cell failed."""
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
    print(f"Running {counted(len(missing), 'lesson')}, so that each comes with its output.", flush=True)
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
