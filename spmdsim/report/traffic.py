"""Who sends how much to whom.

This is the logical traffic, whatever the wiring: a device's bytes in a collective are shared equally among the others
of its group. Beyond 64 devices, a row or column stands for a run of consecutive ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from spmdsim.records.collective import PAIRWISE, Collective
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.groups import Groups

_MOST_ROWS = 64


def in_blocks(collectives: Iterable[Collective], devices: int) -> tuple[int, np.ndarray]:
    """How many devices a row stands for, and the matrix."""
    run = ceil_div(devices, _MOST_ROWS)
    return run, matrix(collectives, devices, run)


def matrix(collectives: Iterable[Collective], devices: int, run: int = 1) -> np.ndarray:
    """Bytes from each run of devices to each other. A loop of unknown length counts as one iteration."""
    sent: Counter[tuple[str, Groups]] = Counter()
    for c in collectives:
        sent[c.kind, c._members] += c.bytes * c.runs
    total = np.zeros((ceil_div(devices, run),) * 2)
    for (kind, members), size in sent.items():
        for group in members.rows:
            if kind in PAIRWISE or kind == "collective_broadcast":
                for target in group[1:]:
                    total[group[0] // run, target // run] += size * (target != group[0])
            elif len(group) > 1:
                rows, counts = np.unique(np.array(group) // run, return_counts=True)
                total[np.ix_(rows, rows)] += (np.outer(counts, counts) - np.diag(counts)) * size / (len(group) - 1)
    return total
