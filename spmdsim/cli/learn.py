"""`spmdsim learn`: run the lessons, write them into a folder, and open the first."""

from __future__ import annotations

import argparse
import importlib.util
import signal
import subprocess
import sys
import webbrowser
from pathlib import Path

from spmdsim._util import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="spmdsim-course", help="where to put it (default %(default)s)")
    parser.add_argument("--html", action="store_true", help="write web pages, which need no Python, not notebooks")
    parser.add_argument("--no-open", action="store_true", help="only write the files")


def run(options: argparse.Namespace) -> int:
    from spmdsim.teach.course import notebook, page
    from spmdsim.teach.course.folder import write
    from spmdsim.teach.course.source import lessons

    folder, course = files.as_path(options.folder), lessons()
    has_jupyter = _has_jupyter()
    opened = notebook if has_jupyter and not options.html else page
    forms = [page] if options.html else [notebook] if options.no_open or has_jupyter else [notebook, page]
    failed = write(course, folder, forms)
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
