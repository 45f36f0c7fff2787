"""`diff`: what changed between two programs, or how variants of one differ. `analysis.diff` does the matching."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from spmdsim._util.notebook import Displayable
from spmdsim._util.terminal import printable
from spmdsim.analysis.diff import Decisions, Resized, changes
from spmdsim.analysis.usage import TOLERANCE, checked_tolerance
from spmdsim.cost.targets import Target
from spmdsim.errors import InputError
from spmdsim.plan import Plan
from spmdsim.records.collective import Collectives
from spmdsim.records.gaps import gaps_in, is_cut_short
from spmdsim.report import diffs, stored
from spmdsim.xla import subjects
from spmdsim.xla.jobs import back_end, check_options, plan_for
from spmdsim.xla.observation import is_compiled, observe, observed
from spmdsim.xla.pricing import chip_for, priced

FORMAT_VERSION = 1


class Diff(Displayable):
    """True if a collective was added, removed or resized, if the step or the peak moved, or if a side is cut short.

    Each variant after the first is set against the first.
    """

    def __init__(
        self, names: Sequence[str], variants: Sequence[Decisions], *, counts: bool = True, tolerance: float = TOLERANCE
    ) -> None:
        self._names, self._variants = list(names), list(variants)
        self._changes = [changes(variants[0], other, counts=counts, tolerance=tolerance) for other in variants[1:]]

    @property
    def added(self) -> Collectives:
        return Collectives(c for each in self._changes for c in each.added)

    @property
    def removed(self) -> Collectives:
        return Collectives(c for each in self._changes for c in each.removed)

    @property
    def resized(self) -> Sequence[Resized]:
        """Pairs, `before` and `after`, that run over the same axes but move other amounts or run more or less often."""
        return [pair for each in self._changes for pair in each.resized]

    @property
    def bytes_before(self) -> int:
        """What each device sends in the first variant."""
        return self._changes[-1].bytes_before

    @property
    def bytes_after(self) -> int:
        """What each device sends in the last variant."""
        return self._changes[-1].bytes_after

    @property
    def bytes_change(self) -> int:
        return self.bytes_after - self.bytes_before

    @property
    def seconds_change(self) -> float | None:
        """What the step gains from the first variant to the last. None unless both were priced on one target."""
        step = self._changes[-1].step
        return None if step is None else step.change

    @property
    def memory_change(self) -> int | None:
        """The bytes that the peak gains. None unless both peaks are estimates for one target, or both are XLA's."""
        peak = self._changes[-1].peak
        return None if peak is None else int(peak.change)

    @property
    def same_program(self) -> bool | None:
        """Whether all are one program op for op. None if one is a snapshot, or if predictions are mixed with XLA's."""
        outlines = [variant.outline for variant in self._variants]
        if not all(outlines) or len({variant.of for variant in self._variants}) > 1:
            return None
        return len({outline.fingerprint for outline in outlines if outline}) == 1

    def side_by_side(self) -> str:
        """A column for each variant, with its communication, its op counts and its loops."""
        return diffs.side_by_side(self._names, self._variants)

    def to_json(self) -> dict[str, Any]:
        variants = [
            {"name": name} | {key: value for key, value in stored.decisions_to_json(v).items() if key in _SUMMARY}
            for name, v in zip(self._names, self._variants)
        ]
        each = [{"name": name} | stored.changes_to_json(c) for name, c in zip(self._names[1:], self._changes)]
        verdicts = {"differs": bool(self), "same_program": self.same_program}
        return {"format": "spmdsim.diff", "version": FORMAT_VERSION, **verdicts, "variants": variants, "changes": each}

    def _repr_html_(self) -> str | None:
        return super()._repr_html_() if self and len(self._changes) == 1 and self.memory_change is None else None

    def __bool__(self) -> bool:
        return any(self._changes) or any(is_cut_short(variant.notes) for variant in self._variants)

    def __repr__(self) -> str:
        (first, *names), (base, *others) = self._names, self._variants
        parts = [self.side_by_side()] if len(others) > 1 else []
        for name, other, changed in zip(names, others, self._changes):
            if changed or len(others) == 1:
                heading = f"--- {first}: {diffs.title(base)}\n+++ {name}: {diffs.title(other)}"
                parts.append(f"{heading}\n{diffs.changed(changed)}")
        if not self and len(others) > 1:
            parts.append("All have the same collectives." if base.collectives else "None of them communicates.")
        elif not self and (same := self.same_program) is not None:
            parts[-1] += "\nThe programs are the same, op for op." if same else "\nThe programs differ in other ops."
        if self and len({variant.stage for variant in self._variants}) > 1:
            parts.append("Note: these are different stages. A back end widens, combines and rewrites collectives.")
        for what in ("step", "peak"):
            has_one = any(getattr(variant.usage, what) for variant in self._variants)
            is_fair = len({variant.platform for variant in self._variants}) == 1
            if has_one and is_fair and any(getattr(each, what) is None for each in self._changes):
                parts.append(f"Note: the {what} was not compared, since the sides do not have it on the same basis.")
        for name, variant in zip(self._names, self._variants):
            parts += [f"Note, of {name}: {gap}" for gap in gaps_in(variant.notes)]
        return printable("\n\n".join(parts))


_SUMMARY = ("of", "stage", "jax", "platform", "mesh", "bytes_sent", "program")


def diff(
    *variants: Any,
    names: Sequence[str] | None = None,
    mesh: Any = None,
    platform: str | Sequence[str] | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    stage: str | None = None,
    target: Any = None,
    tolerance: float = TOLERANCE,
) -> Diff:
    """What was added, removed or resized from the first variant to the others, given one by one or as a dict by name.

    Each is a plan, an observation, a saved `.json` or snapshot, or anything compiled that `observe` reads. A Lowered or
    a StableHLO module is predicted. `mesh` names the groups of HLO that does not name its own.

    `platform`, `compiler_options` and `stage` apply to those that are not compiled yet. One program alone is set
    against itself on several platforms, or on the CPU and on the one that is named.

    On a `target`, the step and the peak are compared too, and may move by the share `tolerance`. XLA's own peaks are
    compared wherever both sides have them.
    """
    check_options(stage)
    tolerance = checked_tolerance(tolerance)
    if len(variants) == 1 and isinstance(variants[0], Mapping):
        names, variants = list(map(str, variants[0])), tuple(variants[0].values())
    platforms = platforms_for(len(variants), [*platform] if isinstance(platform, list | tuple) else [platform])
    if len(platforms) > len(variants):
        names, variants = names or list(map(str, platforms)), variants * len(platforms)
    if len(variants) < 2:
        raise InputError("diff needs at least two things to set side by side. Pass them one by one, or as a dict.")
    if names is None:
        plain = ("before", "after") if len(variants) == 2 else [f"variant {i + 1}" for i in range(len(variants))]
        names = [str(v) if _is_file(v) else name for v, name in zip(variants, plain)]
    if not isinstance(names, list | tuple) or len(names) != len(variants):
        raise InputError(f"names is {names!r}. Give a list with a name for each of the {len(variants)} variants.")
    found = [subjects.identify(variant) for variant in variants]
    if (platform or compiler_options or stage) and all(map(is_compiled, found)):
        raise InputError("These are compiled already, so platform=, compiler_options= and stage= have no use.")
    chip = chip_for(target, platforms[0]) if target is not None or len(set(platforms)) == 1 else None
    sides = [
        _decisions_of(subject, mesh, chip, each, compiler_options=compiler_options, stage=stage or usual_stage(each))
        for subject, each in zip(found, platforms)
    ]
    result = Diff(list(map(str, names)), sides, tolerance=tolerance)
    for name, each in zip(names[1:], result._changes) if target is not None else ():
        if each.step is None and each.peak is None:
            raise InputError(
                f"Neither the step nor the peak of {names[0]} can be set against that of {name}. Give programs, "
                "plans that were saved for this target, or two of XLA's final programs."
            )
    return result


def platforms_for(programs: int, named: Sequence[Any]) -> list[str | None]:
    """The platform of each side."""
    platforms = [back_end(platform) for platform in named] or [None]
    if len(platforms) > 1 and programs > 1:
        raise InputError("Give several programs or several platforms, not both.")
    if programs == 1 and platforms in (["gpu"], ["tpu"]):
        return ["cpu", *platforms]
    return platforms * programs


def usual_stage(named_platform: str | None) -> str | None:
    """Of an accelerator, people ask what it runs."""
    return "final" if named_platform in ("gpu", "tpu") else None


def _is_file(subject: Any) -> bool:
    return isinstance(subject, os.PathLike) or (isinstance(subject, str) and os.path.exists(subject))


def _decisions_of(subject: Any, mesh: Any, chip: Target | None, platform: str | None, **compiler: Any) -> Decisions:
    if isinstance(subject, Decisions):
        return subject if subject.mesh or mesh is None else subject.on(subjects.as_mesh(mesh))
    if is_compiled(subject):
        return observe(subject, mesh=mesh)._decisions
    if callable(subject) and not isinstance(subject, jax.stages.Traced):
        raise InputError("diff has no arguments to call a function with. Pass `spmdsim.predict(f, *args)`.")
    compiler["platform"] = platform or (chip.platform if chip and not isinstance(subject, Plan) else None)
    if isinstance(subject, subjects.Script):
        where = compiler | {"platform": platform} if compiler["platform"] == "tpu" else compiler
        seen = observed(subject, mesh=mesh, memory=True if chip else None, **where)._decisions
        return priced(seen, plan_for(subject, **compiler), chip) if chip else seen
    plan = plan_for(subject, **compiler)
    return priced(Decisions.predicted(plan._prediction), plan, chip) if chip else Decisions.predicted(plan._prediction)
