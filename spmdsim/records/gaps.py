"""The caveats that say that part of a program was not seen. No check passes on such a program.

Caveats are stored as sentences, so these are known by their words, which files of every format hold.
"""

from __future__ import annotations

from collections.abc import Iterable

CUT_SHORT = "The HLO is cut short"
EXCERPT = "This is an excerpt of a module"
INCOMPLETE = "so collectives may be missing"


def is_cut_short(caveats: Iterable[object]) -> bool:
    return any(CUT_SHORT in str(caveat) for caveat in caveats)


def gaps_in(caveats: Iterable[object]) -> list[str]:
    """The reasons why the program may have more collectives than are listed."""
    return [text for text in map(str, caveats) if any(sign in text for sign in (CUT_SHORT, EXCERPT, INCOMPLETE))]
