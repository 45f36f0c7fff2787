"""When a script has settled into a loop that brings no new program.

Not every loop is the last. A script may initialise its layers one by one, evaluate before it trains, or add up
gradients before it applies them. So how long to wait depends on how much of the loop's data comes from its own
earlier turns:

    training     the whole state     little can follow that has not been seen
    decoding     a cache, or a sum   an update may follow
    evaluating   next to nothing     it may well come before the real work

A loop that fills the memory is still building something, and is waited for. So is one that leaves nearly all of the
script's arrays alone, such as a timer's while the data loader starts, and an evaluation that leaves most of them alone:
those are an optimiser's, and training is still to come.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple


class Patience(NamedTuple):
    """For a loop that feeds back this `share` of its data. It gets `most` calls, or `least` and some `seconds`."""

    share: float
    most: float
    least: int
    seconds: float


_PATIENCE = (Patience(0.9, 200, 3, 2), Patience(0.01, 1000, 10, 5), Patience(0, 5000, 50, 20))
_ASIDE = Patience(0, math.inf, 100, 60)
MINOR = 0.01
"""A program that touches less than this share of the script's arrays is not its work."""
LEAST_STATE = 1 << 20
"""Fewer bytes are a counter or a key."""
_GROWTH = 1.25
_MOST = 0.5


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
        """The sizes are in bytes, and `fed_back` is 0 for less than `LEAST_STATE`.

        The loop is judged by its program with the largest arguments.
        """
        if alive > _GROWTH * self._most_alive + LEAST_STATE:
            self._most_alive = alive
            self.start_again()
        calls = self.eager if is_eager else self.loop
        calls[program] += 1
        if not is_eager:
            self._largest = max(self._largest, arguments)
        if arguments < self._largest and (not is_eager or self._largest >= MINOR * alive):
            return False
        if is_eager:  # One turn of a loop may call an op thousands of times, so only the clock counts.
            patience = _PATIENCE[-1]._replace(most=math.inf) if arguments >= MINOR * alive else _ASIDE
        elif arguments < (MINOR if fed_back else _MOST) * alive:
            patience = _ASIDE
        else:
            share = fed_back / max(arguments, alive) if fed_back else 0
            patience = next(each for each in _PATIENCE if share >= each.share)
        made, waited = calls[program] / self._factor, (time.monotonic() - self._since) / self._factor
        return made >= patience.most or (made >= patience.least and waited > patience.seconds)
