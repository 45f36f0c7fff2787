"""When a script has settled into a loop that brings no new program.

Not every loop is the last. A script may initialise its layers one by one, evaluate before it trains, or add up
gradients before it applies them. So how long to wait depends on how much of the loop's data comes from its own
earlier turns:

    training     the whole state     little can follow that has not been seen
    decoding     a cache, or a sum   an update may follow
    evaluating   next to nothing     it may well come before the real work

A loop that fills the memory is still building something, and is waited for.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple


class Patience(NamedTuple):
    """For a loop that feeds back this `share` of its data. It ends with the `calls` or the `seconds`."""

    share: float
    calls: int
    seconds: float


_PATIENCE = (Patience(0.9, 200, 3), Patience(0.01, 1000, 5), Patience(0, 5000, 20))
_LEAST_CALLS = 3
_LEAST_STATE = 1 << 20  # Fewer bytes are a counter or a key.
_GROWTH = 1.25


class Settling:
    """`factor` makes it wait so many times longer."""

    def __init__(self, factor: int = 1) -> None:
        self._factor = factor
        self.loop: Counter[Hashable] = Counter()
        """The calls of each jitted program since the last new one."""
        self.eager: Counter[Hashable] = Counter()
        self._largest = self._most_alive = 0
        self._since = time.monotonic()

    def start_again(self) -> None:
        self.loop.clear()
        self._largest = 0
        self.start_clock()

    def start_clock(self) -> None:
        self.eager.clear()
        self._since = time.monotonic()

    def is_settled_after(self, program: Hashable, is_eager: bool, arguments: int, fed_back: int, alive: int) -> bool:
        """The sizes are in bytes. The loop is judged by its program with the largest arguments."""
        if alive > _GROWTH * self._most_alive + _LEAST_STATE:
            self._most_alive = alive
            self.start_again()
        waited = (time.monotonic() - self._since) / self._factor
        if is_eager:  # One turn of a loop may call an op thousands of times, so only the clock counts.
            self.eager[program] += 1
            return self.eager[program] >= _LEAST_CALLS and waited > _PATIENCE[-1].seconds
        self.loop[program] += 1
        self._largest = max(self._largest, arguments)
        if arguments < self._largest or self.loop[program] < _LEAST_CALLS:
            return False
        share = fed_back / max(arguments, alive) if fed_back >= _LEAST_STATE else 0
        patience = next(each for each in _PATIENCE if share >= each.share)
        return self.loop[program] >= patience.calls * self._factor or waited > patience.seconds
