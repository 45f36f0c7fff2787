"""The progress bar of a search."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, shown: bool | None) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that takes the share that is done, and a few words. By default it shows on a terminal."""
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda share, words: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = title, BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=1)
        yield lambda share, words: bar.update(task, completed=share, description=words)
        bar.update(task, completed=1)
