"""Keeps Python's cycle collector from scanning a program that has just been built.

A prediction for 20,000 ops makes 300,000 objects, all of which the plan keeps. The collector would scan them again and
again while they are made and once more afterwards, and find nothing to free.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_MANY = 50_000
_MOST_UNSCANNED = 1_500_000
_STAGES = 3  # A plan, its finished program and its kernels.
_FROZEN_BY_PYTHON = 2_000  # The interpreter freezes a few hundred objects of its own. More are the user's choice.


class _Pause:
    """`with gc_paused():` may nest, and may be entered from several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._was_enabled = False
        self._unscanned: list[int] = []  # How many objects each pause has aged since the last full scan.

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._was_enabled = gc.isenabled()
                gc.disable()
        try:
            self._free_dropped_plans()
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth and self._was_enabled:
                    self._age_new_objects()
                    gc.enable()

    def _age_new_objects(self) -> None:
        """Freezing and thawing moves every object to the oldest generation, without looking at any."""
        new = gc.get_count()[0]
        if new > _MANY and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()
            self._unscanned.append(new)

    def _free_dropped_plans(self) -> None:
        """The collector does not count what was aged behind its back, so we must say when a full scan is due.

        The stages of one plan, however large, are no sign that any was dropped.
        """
        if sum(self._unscanned) - _STAGES * max(self._unscanned, default=0) > _MOST_UNSCANNED:
            self._unscanned = []
            gc.collect()


gc_paused = _Pause()
