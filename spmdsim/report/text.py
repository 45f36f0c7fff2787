"""A plan as text. A few collectives get a row each; many are folded into a summary that fits one screen.

The summary has a row for each source line, scope, kind and set of axes, with all layers in one:

        sent  runs  collective             array              where
    forward: 3 GiB
     1.5 GiB    32  all_reduce over model  bf16[2,2048,4096]  model.py:68 (layer{0..31}/mlp)
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import jax

from spmdsim._util.terminal import printable
from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.explain.arrays import ArrayNames
from spmdsim.analysis.explain.reshards import is_from_autodiff, reason_of
from spmdsim.analysis.names import fold_numbers, folded, helpers, place, place_key
from spmdsim.compiler import versions
from spmdsim.compiler.driver import optimized
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import Cost, cost
from spmdsim.cost.targets import TargetLike
from spmdsim.errors import InputError
from spmdsim.records.collective import Collective, Collectives
from spmdsim.records.columns import aligned
from spmdsim.records.finding import Findings
from spmdsim.records.reason import WRITTEN_BY_USER
from spmdsim.records.source import PHASES
from spmdsim.records.units import counted, format_bytes, format_seconds
from spmdsim.records.wording import action, format_runs
from spmdsim.search.findings import findings
from spmdsim.sharding.notation import format_axes, format_type

ROWS = 12
_CAVEATS = 3
_LONGEST_PATH = 36
_Row = Sequence[str] | str  # Cells, or a line that runs across the columns.


def table(prediction: Prediction, *, alone: bool = True) -> str:
    """A row for each collective, or the summary if they are many. If it stands `alone`, it says where to look next."""
    listed = collectives(prediction.partitioned.module)
    if len(listed) > ROWS:
        return summary(prediction, alone=alone)
    found = findings(prediction)
    flagged, skip = _flagged(found), helpers(prediction)
    rows: list[_Row] = [("", "#", "sent", "runs", "collective", "array", "where", "why")]
    for index, c in enumerate(listed):
        where = str(c.source.skipping(skip)) + (f", {c.source.phase}" if c.source.phase != "forward" else "")
        where += _branch([c])
        cells = (str(index), format_bytes(c.bytes * c.runs), format_runs([c]), action(c), _array(c), where, _cause(c))
        rows.append(("!" if c._op in flagged else "", *cells))
    body = _table(rows, numeric=4) if listed else []
    return _sections([_headline(prediction, listed)], body, _footer(prediction, found, alone))


def summary(
    prediction: Prediction,
    *,
    kind: str | None = None,
    axis: str | None = None,
    scope: str | None = None,
    argument: str | None = None,
    phase: str | None = None,
    skip: str | Iterable[object] = (),
    allow: str | Iterable[str] = (),
    rows: int | None = ROWS,
    target: TargetLike | Cost | None = None,
    alone: bool = True,
) -> str:
    """The `rows` largest groups of the collectives that pass the filters. With a `target`, the most exposed."""
    if rows is not None and (not isinstance(rows, int) or rows < 1):
        raise InputError(f"A summary cannot have {rows!r} rows. Give a positive number, or None for all.")
    everything = collectives(prediction.partitioned.module)
    chosen = select(prediction, everything, kind=kind, axis=axis, scope=scope, argument=argument, phase=phase)
    priced = target if target is None or isinstance(target, Cost) else cost(prediction, target)
    found, skipped = findings(prediction, allow=allow, skip=skip, target=priced), helpers(prediction, skip)
    head = [_headline(prediction, everything)]
    if len(chosen) < len(everything):
        head.append(f"{len(chosen):,} of them pass the filter, and send {format_bytes(chosen.total_bytes)}.")
    if priced:
        head.append(f"Times are estimates for {priced.placement}{priced.target.doubt}.")
    if not chosen:
        if scope is not None and not everything.filter(scope=scope):
            head += _choices("scopes", (c.source.scope for c in everything))
        if argument is not None and not select(prediction, everything, argument=argument):
            head += _choices("arrays that move", map(ArrayNames(prediction).of, everything))
        return _sections(head, _footer(prediction, found, alone))
    groups = _Groups(chosen, ArrayNames(prediction), skipped, priced)
    return _sections(head, groups.lines(rows, _flagged(found)), _totals(chosen), _footer(prediction, found, alone))


def select(
    prediction: Prediction,
    listed: Collectives,
    *,
    kind: str | None = None,
    axis: str | None = None,
    scope: str | None = None,
    argument: str | None = None,
    phase: str | None = None,
) -> Collectives:
    """`argument` is any part of the path of what is moved. In it and in `scope`, `*` is any number."""
    axes = list(prediction.mesh.shape) if prediction.mesh else []
    if axis is not None and axis not in axes:
        raise InputError(f"The mesh has no axis {axis!r}. Its axes are: {', '.join(axes) or 'none'}.")
    listed = listed.filter(kind=kind, axis=axis, scope=scope, phase=phase)
    if argument is not None:
        array_names = ArrayNames(prediction)
        listed = listed.filter(lambda c: _mentions(array_names.of(c) or "", str(argument).replace('"', "'")))
    return listed


def _choices(what: str, names: Iterable[str | None]) -> list[str]:
    """For a filter that may be misspelt."""
    known = list(dict.fromkeys(fold_numbers(name) for name in names if name))
    return [f"The {what} are: {', '.join(known[:ROWS])}{', ...' * (len(known) > ROWS)}."] if known else []


def _mentions(text: str, pattern: str) -> bool:
    return re.search(re.escape(pattern).replace(r"\*", r"\d+"), text) is not None


class _Groups:
    """Collectives that differ only in their layer or their array, gathered into rows."""

    def __init__(
        self,
        listed: Collectives,
        array_names: ArrayNames,
        skip: frozenset[str],
        priced: Cost | None,
    ) -> None:
        self.listed, self.array_names, self.skip, self.priced = listed, array_names, skip, priced
        groups = listed.by(lambda c: (c.source.phase, place_key(c.source.skipping(skip)), c.kind, c.axes, c._in_branch))
        self.groups = sorted(groups.values(), key=self._times, reverse=True)

    def lines(self, limit: int | None, flagged: set[object]) -> list[str]:
        """A row with a finding is shown however small it is: that is the surprise that somebody is looking for."""
        marked = [any(c._op in flagged for c in group) for group in self.groups]
        largest = (limit or 0) // 4  # Findings do not crowd these out.
        shown = sorted(sorted(range(len(marked)), key=lambda index: index >= largest and not marked[index])[:limit])
        timed = ["exposed", "time"] if self.priced else []
        rows: list[_Row] = [("", *timed, "sent", "runs", "collective", "array", "where", "moves")]
        phases = self.listed.by(lambda c: c.source.phase)
        for phase in (phase for phase in PHASES if phase in phases):
            if len(phases) > 1 or phase != "forward":
                rows.append(f"{phase}: {format_bytes(phases[phase].total_bytes)}")
            rows += [
                ("!" * marked[i], *self._cells(self.groups[i]))
                for i in shown
                if self.groups[i][0].source.phase == phase
            ]
        if hidden := [self.groups[index] for index in set(range(len(marked))).difference(shown)]:
            sent = format_bytes(sum(group.total_bytes for group in hidden))
            rows.append(f"... and {counted(len(hidden), 'smaller row')}, {sent} in all. Filter, or ask for more rows.")
        return _table(rows, numeric=3 + len(timed))

    def _times(self, group: Collectives) -> tuple[float, ...]:
        """How long computation waits for them, and how long they take."""
        if self.priced is None:
            return ()
        seconds = sum(self.priced.seconds_of(c) * c.runs for c in group)
        return min(sum(map(self.priced.exposed_of, group)), seconds), seconds

    def _cells(self, group: Collectives) -> list[str]:
        arrays = list(group.by(_array))
        moved = [name for c in group if (name := self.array_names.of(c))]
        return [
            *(format_seconds(round(seconds, 9)) for seconds in self._times(group)),
            format_bytes(group.total_bytes),
            format_runs(group),
            action(group[0]),
            arrays[0] + (f" +{len(arrays) - 1}" if len(arrays) > 1 else ""),
            place([c.source.skipping(self.skip) for c in group]) + _branch(group),
            _shortened(folded(moved)) if moved else "",
        ]


def devices_of(prediction: Prediction) -> str:
    """`16 devices (fsdp=4,tensor=4)`. Axes of size 1 split nothing, and some meshes have ten of them."""
    module, sizes = prediction.partitioned.module, prediction.mesh.shape if prediction.mesh else {}
    axes = ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
    return counted(module.partitions * module.replicas, "device") + (f" ({axes})" if axes else "")


def _headline(prediction: Prediction, listed: Collectives) -> str:
    devices = devices_of(prediction)
    if not listed:
        return f"No collectives on {devices}."
    least = "at least " if any(c.count is None for c in listed) else ""
    sent = least + format_bytes(listed.total_bytes)
    return f"{counted(len(listed), 'collective')} on {devices}. Each device sends {sent}."


def _totals(listed: Collectives) -> list[str]:
    def line(parts: dict[str, Collectives]) -> str:
        return ", ".join(f"{name} {format_bytes(part.total_bytes)} ({len(part):,})" for name, part in parts.items())

    by_axis = listed.by(lambda c: format_axes(c.axes) if c.axes else "no named axis")
    return [f"by kind: {line(listed.by('kind'))}", f"by axis: {line(by_axis)}"]


def _footer(prediction: Prediction, found: Findings, alone: bool) -> list[str]:
    lines = []
    before, after = (collectives(p.partitioned.module).total_bytes for p in (prediction, optimized(prediction)))
    if after < before:
        whose = "an accelerator's" if prediction.options.platform == "cpu" else "the later"
        hint = ": see plan.optimized()" * alone
        lines.append(f"After {whose} rewrites, such as reduce-scatters, it sends {format_bytes(after)}{hint}.")
    if found and alone:
        names = ", ".join(dict.fromkeys(finding.name for finding in found))
        lines.append(f"! {counted(len(found), 'finding')} ({names}): see plan.findings, or spmdsim explain.")
    caveats = prediction.caveats
    lines += [f"Caveat: {caveat}" for caveat in caveats[:_CAVEATS]]
    if len(caveats) > _CAVEATS:
        lines.append(f"... and {counted(len(caveats) - _CAVEATS, 'more caveat')} in plan.caveats.")
    return lines + [simulated(prediction)] * alone


def simulated(prediction: Prediction) -> str:
    """Which compiler, whether spmdsim was measured against it, and how far through it the program is."""
    platform = prediction.options.platform
    is_measured = platform != "tpu" and versions.for_version(jax.__version__)[1]
    compiler = prediction.xla.removesuffix(" (not measured)")
    if not prediction.is_optimized:
        stage = "right after partitioning"
    elif platform == "cpu":
        stage, is_measured = "with an accelerator's later rewrites", False
    else:
        stage = "down to the finished program"
    return f"Simulating {compiler}, {stage} ({'measured against XLA' if is_measured else 'not measured'})."


def _flagged(found: Findings) -> set[object]:
    return {c._op for finding in found for c in finding.collectives}


def _shortened(path: str) -> str:
    """Keeps the start of a path, which tells an argument from a result, and as much of its end as fits."""
    root, *keys = re.split(r"(?=\[|\.[^\d.])", path)
    while len(keys) > 2 and len(root) + sum(map(len, keys)) > _LONGEST_PATH:
        del keys[0]
    short = f"{root}…{''.join(keys).removeprefix('.')}"
    return short if len(short) < len(path) - 3 else path


def _array(c: Collective) -> str:
    return format_type(c.dtype, c.shape)


def _branch(alike: Sequence[Collective]) -> str:
    return ", in a branch" if alike[0]._in_branch else ""


def _cause(c: Collective) -> str:
    why = reason_of(c)
    if is_from_autodiff(c):
        return "made by autodiff"
    if why.rule == WRITTEN_BY_USER or not why.op:
        return why.rule
    return f"{why.op_called}: " + (f"{why.before} -> {why.after}" if why.before and why.after else why.rule)


def _table(rows: Sequence[_Row], *, numeric: int) -> list[str]:
    """The first `numeric` columns go to the right. A column with only its heading is left out."""
    head, *body = (row for row in rows if not isinstance(row, str))
    kept = [index for index in range(len(head)) if any(row[index] for row in body)]
    sides = ">" * sum(index < numeric for index in kept)
    lines = iter(aligned([[row[index] for index in kept] for row in (head, *body)], sides, gap=2))
    return [row if isinstance(row, str) else next(lines) for row in rows]


def _sections(*sections: list[str]) -> str:
    return "\n\n".join("\n".join(map(printable, section)) for section in sections if section)
