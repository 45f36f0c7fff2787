"""Rows of text, padded into columns."""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim._util.terminal import one_line


def aligned(rows: Sequence[Sequence[str]], sides: str = "", gap: int = 3) -> list[str]:
    """A line for each row. `sides` has `<` or `>` for each of the first columns, and the rest go to the left."""
    from tabulate import simple_separated_format, tabulate  # Slow to import, and a prediction needs no table.

    if not rows:
        return []
    where = ["right" if side == ">" else "left" for side in sides.ljust(len(rows[0]))[: len(rows[0])]]
    cells, style = [list(map(one_line, row)) for row in rows], simple_separated_format(" " * gap)
    return tabulate(cells, tablefmt=style, colalign=where, disable_numparse=True, preserve_whitespace=True).split("\n")
