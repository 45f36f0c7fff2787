"""What changed between two sets of collectives, matched by meaning rather than by line or order.

    before                                   after
    all_reduce f32[8,8] over y               all_reduce f32[64] over y          the same: XLA reshapes freely
    all_gather f32[16,8] over x              all_gather bf16[16,8] over x       resized
                                             all_to_all f32[4,4,2] over y       added

Matching goes in rounds, from the strictest likeness to the loosest. Source lines only break ties, so that of ten
equal gathers it is the new one that is reported, and moving code changes nothing. Two that move different amounts are
paired only if something shows that they are one array: their shapes or their lines.

XLA for GPU flattens what it batches. So a finished program is matched with a prediction, or with the CPU's program, by
the elements that move:

    all_reduce f32[8] over y, twice          all_reduce f32[16] over y          the same
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.outline import Outline, outline
from spmdsim.analysis.routes import route
from spmdsim.analysis.usage import TOLERANCE, Move, Usage
from spmdsim.compiler.prediction import Prediction
from spmdsim.records.collective import Collective, Collectives
from spmdsim.sharding.mesh import Mesh


@dataclass(frozen=True, eq=False)
class Decisions:
    """What a prediction, an observation and a stored file have in common.

    `of` is "prediction" or "xla". `stage` is "partitioned", or "final" once the back end has had its turn. `jax` is
    the version and `platform` the back end, if they are known. `notes` are the caveats and XLA's own warnings.
    `devices` is how many the program is for, or 0 if that is not known. `module` is the one chosen from a dump folder.
    """

    collectives: Collectives
    mesh: Mesh | None
    of: str
    stage: str = "partitioned"
    jax: str = ""
    notes: tuple[str, ...] = ()
    make_outline: Callable[[], Outline | None] = lambda: None
    platform: str = ""
    devices: int = 0
    module: str = ""
    usage: Usage = Usage()  # noqa: RUF009 (it is immutable)

    @staticmethod
    def predicted(prediction: Prediction) -> Decisions:
        import jax

        return Decisions(
            collectives(prediction.partitioned.module, prediction.mesh),
            prediction.mesh,
            "prediction",
            "final" if prediction.is_optimized else "partitioned",
            jax=jax.__version__,
            notes=tuple(map(str, prediction.caveats)),
            make_outline=lambda: outline(prediction.partitioned.module),
            platform=prediction.options.platform,
            devices=prediction.program.module.replicas * prediction.program.module.partitions,
        )

    @cached_property
    def outline(self) -> Outline | None:
        return self.make_outline()

    def __getstate__(self) -> dict[str, object]:
        """The outline is made now, because the function that makes it cannot be pickled."""
        return vars(self) | {"outline": self.outline, "make_outline": partial(_given, self.outline)}

    def on(self, mesh: Mesh | None) -> Decisions:
        """The same, with groups named by another mesh's axes."""
        return replace(self, mesh=mesh, collectives=Collectives(replace(c, _mesh=mesh) for c in self.collectives))


def _given(outline: Outline | None) -> Outline | None:
    return outline


class Resized(NamedTuple):
    """A collective that still runs over the same axes, but moves another amount or runs another number of times."""

    before: Collective
    after: Collective


@dataclass(frozen=True)
class Changes:
    """True if there are any. `step` and `peak` are None unless both sides have them, on the same basis."""

    added: Collectives
    removed: Collectives
    resized: tuple[Resized, ...]
    bytes_before: int
    bytes_after: int
    step: Move | None = None
    peak: Move | None = None

    @property
    def in_collectives(self) -> bool:
        return bool(self.added or self.removed or self.resized)

    def __bool__(self) -> bool:
        return bool(self.in_collectives or self.step or self.peak)


class _Entry(NamedTuple):
    position: int
    collective: Collective
    role: Hashable  # what it does, and between whom
    amount: Hashable


class _Round(NamedTuple):
    """Pairs those with the same role and `likeness`, unless that is None. If `loose`, only where there are two."""

    likeness: Callable[[_Entry], Hashable]
    loose: bool = False


def _line(entry: _Entry) -> Hashable:
    return entry.collective.source.line


def _op(entry: _Entry) -> Hashable:
    """Whatever the jitted function is called."""
    return entry.collective.source.path.partition("/")[2]


_SAME_ARRAY = (
    _Round(lambda e: (e.amount, _op(e), _line(e))),
    _Round(lambda e: (e.amount, _op(e))),
    _Round(lambda e: (e.amount, _line(e))),
    _Round(lambda e: e.amount),
    _Round(lambda e: (e.collective.shape, _op(e), _line(e))),
    _Round(lambda e: (e.collective.shape, _op(e))),
    _Round(lambda e: (e.collective.shape, _line(e))),
)


def _rounds(entries: Sequence[_Entry], have_lines: bool) -> Iterator[_Round]:
    """Unless both sides `have_lines`, as when one is a snapshot, there are only shapes to go by."""

    def resized_along(dim: int, entry: _Entry) -> Hashable:
        c, line = entry.collective, _line(entry) if have_lines else 0
        return None if dim >= len(c.shape) or line is None else (c.dtype, c.shape[:dim], c.shape[dim + 1 :], line)

    yield from _SAME_ARRAY
    if not have_lines:
        yield _Round(lambda e: e.collective.shape)
    for dim in range(max((len(entry.collective.shape) for entry in entries), default=0)):
        yield _Round(partial(resized_along, dim), loose=True)
    if have_lines:
        yield _Round(
            lambda e: _line(e) and (_line(e), _op(e), e.collective.why and e.collective.why.operand), loose=True
        )


def changes(before: Decisions, after: Decisions, *, counts: bool = True, tolerance: float = TOLERANCE) -> Changes:
    """Without `counts`, how often a collective runs is no part of what it is. A side with no mesh borrows one."""
    before, after = _with_mesh(before, after.mesh), _with_mesh(after, before.mesh)
    pairs, old, new = _match(before, after, counts)
    are_unalike = before.of != after.of or {before.platform, after.platform} == {"cpu", "gpu"}
    if are_unalike and "final" in (before.stage, after.stage):
        pairs, old, new = _without_rebatched(pairs, old, new)
    resized = tuple(Resized(a.collective, b.collective) for a, b in pairs if a.amount != b.amount)
    added, removed = (Collectives(entry.collective for entry in left) for left in (new, old))
    step = Move.between(before.usage.step, after.usage.step, tolerance)
    peak = Move.between(before.usage.peak, after.usage.peak, tolerance)
    return Changes(added, removed, resized, before.collectives.total_bytes, after.collectives.total_bytes, step, peak)


_Matching = tuple[list[tuple[_Entry, _Entry]], list[_Entry], list[_Entry]]
"""The pairs, and what is left over on each side."""


def _without_rebatched(pairs: list[tuple[_Entry, _Entry]], old: list[_Entry], new: list[_Entry]) -> _Matching:
    """Leaves out each kind, element type and set of groups of which both sides move as many elements."""

    def flow(entry: _Entry) -> Hashable:
        return entry.role, entry.collective.dtype, entry.collective.count is None

    surplus: Counter[Hashable] = Counter()
    for sign, side in (-1, [*old, *(a for a, _ in pairs)]), (1, [*new, *(b for _, b in pairs)]):
        for entry in side:
            surplus[flow(entry)] += sign * math.prod(entry.collective.shape) * entry.collective.runs
    kept, old, new = [], list(old), list(new)
    for a, b in pairs:
        if surplus[flow(a)] and surplus[flow(b)]:
            kept.append((a, b))
        else:
            old.append(a)
            new.append(b)
    return kept, sorted(e for e in old if surplus[flow(e)]), sorted(e for e in new if surplus[flow(e)])


def _match(before: Decisions, after: Decisions, counts: bool) -> _Matching:
    pairs, old, new = [], _entries(before, counts), _entries(after, counts)
    for likeness, is_loose in _rounds(new, all(any(map(_line, side)) for side in (old, new))):
        if not (old and new):
            break
        alike: dict[Hashable, tuple[list[_Entry], list[_Entry]]] = defaultdict(lambda: ([], []))
        for side, entries in enumerate((old, new)):
            for entry in entries:
                if (key := likeness(entry)) is not None:
                    alike[entry.role, key][side].append(entry)
        found = [pair for a, b in alike.values() if not is_loose or len(a) == len(b) == 1 for pair in zip(a, b)]
        taken = {id(entry) for pair in found for entry in pair}
        old, new = ([entry for entry in side if id(entry) not in taken] for side in (old, new))
        pairs += found
    return pairs, old, new


def _with_mesh(decisions: Decisions, other: Mesh | None) -> Decisions:
    return decisions.on(other) if other and not decisions.mesh else decisions


def _entries(decisions: Decisions, counts: bool) -> list[_Entry]:
    def amount(c: Collective) -> Hashable:
        return c.dtype, math.prod(c.shape), c.filled_bytes, c.group_size, counts and (c.count, c.runs)

    return [_Entry(i, c, (c.kind, route(c, decisions.mesh)), amount(c)) for i, c in enumerate(decisions.collectives)]


def with_reasons(observed: Decisions, predicted: Decisions) -> Decisions:
    """Gives each observed collective the reason of the predicted one that is the same, if there is one."""
    pairs, _, _ = _match(_with_mesh(predicted, observed.mesh), _with_mesh(observed, predicted.mesh), counts=False)
    reasons = {new.position: old.collective.why for old, new in pairs if old.amount == new.amount}
    explained = (replace(c, why=reasons.get(i)) for i, c in enumerate(observed.collectives))
    return replace(observed, collectives=Collectives(explained))
