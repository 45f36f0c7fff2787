"""A collective's devices in words that do not depend on how they were spelled, and back. On the mesh `x=2, y=4`:

over y               the groups 0,1,2,3 and 4,5,6,7
over y:(2)2          the minor half of y: 0,1 and 2,3 and ...
over y: ring +1      each device sends to the next along y, and the last to the first
over y: shift -1     the same backwards, without wrapping round
over x: 0>1          any other permute, by positions along the axes
among 0,3 1,2        groups that no axes describe; `pairs 0>1 1>0` is a permute without a mesh
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from spmdsim.records.collective import PAIRWISE, Collective
from spmdsim.sharding.groups import Groups, Rows, axes_crossed
from spmdsim.sharding.mesh import Axis, Mesh
from spmdsim.sharding.notation import format_axes

_AXIS = re.compile(r"([\w.\-]+)(?::\((\d+)\)(\d+))?")


def can_name(mesh: Mesh | None) -> bool:
    """Whether the mesh has axes whose names can be read back."""
    return bool(mesh and mesh.shape and all(re.fullmatch(r"[\w.\-]+", name) for name in mesh.shape))


def route(collective: Collective, mesh: Mesh | None) -> str:
    return _route(collective._members, collective.kind in PAIRWISE, mesh if can_name(mesh) else None)


@lru_cache(maxsize=1024)
def _route(groups: Groups, pairwise: bool, mesh: Mesh | None) -> str:
    rows = _sorted_pairs(groups.rows) if pairwise else _sorted_groups(groups.rows)
    if mesh and (names := axes_crossed(rows, mesh)):
        if pairwise:
            return _permute(rows, mesh, names) or _permute(rows, mesh, tuple(mesh.shape))
        axes = _axes_of(rows[0], mesh)
        if axes and _sorted_groups(Groups.along(mesh, axes).rows) == rows:
            return f"over {format_axes(axes)}"
    return f"pairs {_arrows(rows)}" if pairwise else "among " + " ".join(",".join(map(str, row)) for row in rows)


def _sorted_groups(rows: Iterable[Sequence[int]]) -> Rows:
    return tuple(sorted(tuple(sorted(row)) for row in rows if len(row) > 1))


def _sorted_pairs(rows: Iterable[Sequence[int]]) -> Rows:
    return tuple(sorted({(source, target) for source, target in rows if source != target}))


def _arrows(pairs: Rows) -> str:
    return " ".join(f"{source}>{target}" for source, target in pairs)


def _axes_of(group: Sequence[int], mesh: Mesh) -> list[Axis]:
    """The axes or parts of axes that one group seems to span. The caller checks them against all groups."""
    positions = np.argsort(mesh.device_ids)[list(group)] if mesh.device_ids else np.array(group)
    axes = []
    for (name, full), coordinates in zip(mesh.shape.items(), np.unravel_index(positions, tuple(mesh.shape.values()))):
        seen = np.unique(coordinates).tolist()
        if len(seen) > 1:
            span = (seen[1] - seen[0]) * len(seen)
            if full % span:
                return []
            axes.append(Axis(name, len(seen), full // span, full))
    return axes


def _patterns(n: int, step: int) -> dict[str, Rows]:
    turn = (step + (n - 1) // 2) % n - (n - 1) // 2  # the shorter way round
    return {
        f"ring {turn:+}": _sorted_pairs((i, (i + step) % n) for i in range(n)),
        f"shift {step:+}": _sorted_pairs((i, i + step) for i in range(n) if 0 <= i + step < n),
    }


def _permute(pairs: Rows, mesh: Mesh, names: Sequence[str]) -> str:
    """Describes pairs that are the same on every line of devices along the named axes. Empty if they are not."""
    lines = Groups.along(mesh, [mesh.axes[name] for name in names])
    place = {device: i for line in lines.rows for i, device in enumerate(line)}
    moves = _sorted_pairs((place[source], place[target]) for source, target in pairs)
    if len(moves) * len(lines.rows) != len(pairs):
        return ""
    known = _patterns(lines.size, moves[0][1] - moves[0][0])
    return f"over {format_axes(names)}: {next((name for name in known if known[name] == moves), _arrows(moves))}"


@lru_cache(maxsize=256)
def parse_route(text: str, pairwise: bool, mesh: Mesh | None) -> Groups:
    """The inverse of `route`. Raises ValueError for anything that it could not have written."""
    word, _, rest = text.partition(" ")
    if word == ("pairs" if pairwise else "among"):
        return Groups.of(_listed(rest, pairwise))
    if word != "over" or mesh is None:
        raise ValueError(f"{text!r} does not name devices")
    names, _, pattern = rest.partition(": ")
    axes = [_axis(match, mesh) for match in _AXIS.finditer(names)]
    if not axes or format_axes(axes) != names or len({axis.name for axis in axes}) < len(axes):
        raise ValueError(f"{names!r} does not name axes")
    if pairwise != bool(pattern):
        raise ValueError(f"{text!r} does not suit this kind of collective")
    lines, n = Groups.along(mesh, axes), math.prod(axis.size for axis in axes)
    if not pairwise:
        return lines
    step = re.fullmatch(r"(?:ring|shift) ([+-]\d+)", pattern)
    moves = _patterns(n, int(step[1])).get(pattern) if step else _listed(pattern, True)
    if not moves or max(map(max, moves)) >= n:
        raise ValueError(f"{pattern!r} does not fit {names}")
    return Groups.of((line[source], line[target]) for line in lines.rows for source, target in moves)


def _listed(text: str, pairwise: bool) -> Rows:
    row = r"\d{1,9}>\d{1,9}" if pairwise else r"\d{1,9}(,\d{1,9})+"
    if not re.fullmatch(rf"{row}( {row})*", text):
        raise ValueError(f"{text[:40]!r} is not a list of devices")
    return tuple(tuple(map(int, re.split("[>,]", each))) for each in text.split())


def _axis(match: re.Match[str], mesh: Mesh) -> Axis:
    name, pre, size = match.groups()
    if name not in mesh.shape:
        raise ValueError(f"the mesh has no axis {name!r}")
    axis = Axis(name, int(size or mesh.shape[name]), int(pre or 1), mesh.shape[name])
    if not axis.pre * axis.size or axis.full % (axis.pre * axis.size):
        raise ValueError(f"{match[0]} is not a part of the axis {name}")
    return axis
