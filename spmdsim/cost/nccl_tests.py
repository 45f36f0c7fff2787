"""Reads what nccl-tests and rccl-tests print. Other lines, such as NCCL's own log, are passed over.

    # Collective test starting: all_reduce_perf
    #  Rank  0 Group  0 Pid 4321 on node1 device  0 [0x07] NVIDIA H100
    #    size     count    type  redop  root    time  algbw  busbw #wrong ...
      8388608   2097152   float    sum    -1   91.10  92.08 161.14      0 ...

The ranks say how many GPUs a host has. Under NCCL_TESTS_SPLIT they form several groups, which run side by side.
Older releases do not name the collective, and then the file's name must.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spmdsim._util import files
from spmdsim.cost import hosts
from spmdsim.cost.fit import Timing, ratios
from spmdsim.cost.targets.target import MEASURED_KINDS, Target
from spmdsim.errors import InputError
from spmdsim.sharding.arithmetic import divisors

_KINDS = {kind.replace("_", ""): kind for kind in MEASURED_KINDS}
_PROGRAM = re.compile(r"(\w+)_perf\b")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)")
_ROW = re.compile(
    r"(\d+)\s+\d+\s+[a-z]\w+\s+(?:[a-z]+\s+)?(?:-1\s+)?"  # size, count, type, and in most releases redop and root
    r"(\d+(?:\.\d+)?(?:e\+\d+)?)\s+\d+\.\d+\s+\d+\.\d+\s"  # microseconds, and two bandwidths
)


class Row(NamedTuple):
    """One size of a run on so many `hosts`. `group` has the host of each member of the first group, by its number."""

    kind: str
    hosts: int
    per_host: int
    group: tuple[int, ...]
    bytes: float
    seconds: float

    def timing(self, switch: int) -> Timing:
        """If a switch joins as many whole hosts as have so many GPUs, and at least one."""
        joined = max(each for each in divisors(self.hosts) if each == 1 or each * self.per_host <= switch)
        together = Counter(host // joined for host in self.group)
        return Timing(self.kind, len(self.group), math.gcd(*together.values()), self.bytes, self.seconds)


def machine_of(start: Target, rows: Sequence[Row]) -> tuple[Target, list[Timing]]:
    """The target with the switch that these runs show, and their timings.

    A log does not say whether a rack's switch joins its hosts. It does if that explains the largest size better.
    """
    (switch, *_), per_host = start.largest_slice, max(row.per_host for row in rows)
    spanning = [row for row in rows if len(set(row.group)) > 1]
    if per_host > switch or any(row.hosts > 1 for row in rows):
        has_racks = start.kind == "switch" and hosts.devices_per_host(start, switch) < switch
        if not has_racks or (spanning and not _is_on_a_switch(start, max(spanning, key=lambda row: row.bytes))):
            switch = per_host
    sized = dataclasses.replace(start, largest_slice=(switch,)) if start.kind == "switch" else start
    return sized, [row.timing(switch if switch > per_host else 0) for row in rows]


def _is_on_a_switch(start: Target, row: Row) -> bool:
    in_a_rack, apart = ratios(start, [row.timing(start.largest_slice[0]), row.timing(0)])
    return abs(math.log(in_a_rack)) <= abs(math.log(apart))


def rows_of(path: Path) -> list[Row]:
    """Of every run in the file, leaving out collectives that XLA does not use."""
    kind, found = _kind_in(path.name), list[Row]()
    ranks: dict[tuple[int, int], str] = {}
    for line in files.decode(files.read_bytes(path)).splitlines():
        if program := _PROGRAM.search(line):
            kind = _kind_in(program[1]) or "another"
        elif rank := _RANK.search(line):
            key = int(rank[2] or 0), int(rank[1])
            ranks = {} if key in ranks else ranks
            ranks[key] = rank[3]
        elif (row := _ROW.search(line)) and kind != "another":
            if kind is None:
                raise InputError(f"{path} does not name its collective. Put that in its name, as in all_reduce.txt.")
            run = _run(ranks, path)
            if float(row[1]) and float(row[2]):
                found.append(Row(kind, *run, float(row[1]), float(row[2]) / 1e6))
    if not found:
        raise InputError(f"{path} has no times for {', '.join(MEASURED_KINDS)}. Give what all_reduce_perf prints.")
    return found


def _run(ranks: dict[tuple[int, int], str], path: Path) -> tuple[int, int, tuple[int, ...]]:
    """`ranks` has the host of each group and rank."""
    on_host, first = Counter(ranks.values()), min(ranks, default=(0, 0))[0]
    numbers = {host: number for number, host in enumerate(on_host)}
    group = tuple(numbers[host] for (each, _), host in ranks.items() if each == first)
    if len(group) < 2 or len(set(on_host.values())) > 1:
        raise InputError(
            f"{path} must list two or more ranks in a group, and as many on each node. Give all that such a run prints."
        )
    return len(on_host), len(ranks) // len(on_host), group


def _kind_in(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((kind for spelled, kind in _KINDS.items() if spelled in letters), None)
