"""Reads what nccl-tests and rccl-tests print. Other lines, such as NCCL's own log, are passed over.

    # Collective test starting: all_reduce_perf
    #  Rank  0 Group  0 Pid 4321 on node1 device  0 [0x07] NVIDIA H100
    #    size     count    type  redop  root    time  algbw  busbw #wrong ...
      8388608   2097152   float    sum    -1   91.10  92.08 161.14      0 ...

Older releases do not name the collective, and then the file's name must.
"""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from spmdsim._util import files
from spmdsim.cost.fit import Timing
from spmdsim.cost.targets.target import MEASURED_KINDS
from spmdsim.errors import InputError

_KINDS = {kind.replace("_", ""): kind for kind in MEASURED_KINDS}
_PROGRAM = re.compile(r"(\w+)_perf\b")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+\d+\s+)?Pid\s+\d+\s+on\s+(\S+)")
_ROW = re.compile(
    r"(\d+)\s+\d+\s+[a-z]\w+\s+(?:[a-z]+\s+)?(?:-1\s+)?"  # size, count, type, and in most releases redop and root
    r"(\d+(?:\.\d+)?(?:e\+\d+)?)\s+\d+\.\d+\s+\d+\.\d+\s"  # microseconds, and two bandwidths
)


def timings(path: Path) -> list[Timing]:
    """Of every run in the file, leaving out collectives that XLA does not use."""
    kind, found = _kind_in(path.name), list[Timing]()
    hosts: dict[int, str] = {}
    for line in files.decode(files.read_bytes(path)).splitlines():
        if program := _PROGRAM.search(line):
            kind = _kind_in(program[1]) or "another"
        elif rank := _RANK.search(line):
            hosts = {} if rank[1] == "0" else hosts
            hosts[int(rank[1])] = rank[2]
        elif (row := _ROW.search(line)) and kind != "another":
            if kind is None:
                raise InputError(f"{path} does not name its collective. Put that in its name, as in all_reduce.txt.")
            per_node = set(Counter(hosts.values()).values())
            if len(hosts) < 2 or len(per_node) > 1:
                raise InputError(
                    f"{path} must list two or more ranks, and as many on each node. Give all that such a run prints."
                )
            if float(row[1]) and float(row[2]):
                found.append(Timing(kind, len(hosts), per_node.pop(), float(row[1]), float(row[2]) / 1e6))
    if not found:
        raise InputError(f"{path} has no times for {', '.join(MEASURED_KINDS)}. Give what all_reduce_perf prints.")
    return found


def _kind_in(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((kind for spelled, kind in _KINDS.items() if spelled in letters), None)
