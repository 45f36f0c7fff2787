"""Trying a program under each of several configurations, with a new trace for each.

    ranked = spmdsim.sweep(build, spmdsim.mesh_shapes(64, "fsdp", "tensor"), target="tpu-v5p")
    ranked[0].choice        # {"fsdp": 16, "tensor": 4}

`advise` edits one module, and so cannot change a `shard_map`'s shapes, a batch size or a checkpoint. `build` can.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from typing import Any

from spmdsim._util import limits
from spmdsim.compiler.flags import checked_flags
from spmdsim.cost import targets
from spmdsim.cost.limit import memory_limit
from spmdsim.errors import InputError
from spmdsim.records.failure import failure_of
from spmdsim.records.units import format_bytes
from spmdsim.search.arguments import check_positive
from spmdsim.search.progress import progress_bar
from spmdsim.search.sweep.ranking import Candidate, Choice, Planned, Ranking
from spmdsim.sharding.arithmetic import factorizations

_MOST_CHOICES = 100_000


def mesh_shapes(devices: int, *axis_names: str) -> list[dict[str, int]]:
    """Every way to spread that many devices over those axes. The first has them all on the first axis."""
    check_positive("devices", devices, whole=True)
    are_names = all(isinstance(name, str) and name for name in axis_names)
    if not axis_names or not are_names or len(set(axis_names)) < len(axis_names):
        raise InputError(f"{axis_names!r} are not distinct names of axes. Write mesh_shapes(64, 'data', 'model').")
    if devices > limits.DEVICES:
        raise InputError(f"{devices:,} devices are more than the limit of {limits.DEVICES:,}. Give fewer.")
    return [dict(zip(axis_names, sizes)) for sizes in reversed(_listed(factorizations(devices, len(axis_names))))]


@dataclass(frozen=True)
class Sweep:
    build: Callable[..., Any]
    choices: Sequence[Choice]
    chip: targets.Target
    per: str | None
    flags: Mapping[str, Any]
    plan_of: Callable[[Any, str, Mapping[str, Any]], Planned]
    """Takes what `build` returned, a platform and the compiler's flags."""

    @staticmethod
    def of(
        build: Any, choices: Any, target: Any, memory_limit: Any, per: str | None, flags: Any, plan_of: Callable
    ) -> Sweep:
        """Whatever would fail for every choice fails here, before the first trace."""
        if not callable(build):
            raise InputError(f"This {type(build).__name__} cannot be called. Give a function that takes a choice.")
        check_positive("memory_limit", memory_limit, optional=True)
        chip = targets.load(target).limited_to(memory_limit)
        listed = _checked(choices)
        for choice in listed:
            if per is not None and not (isinstance(amount := choice.get(per), Real) and float(amount) > 0):
                raise InputError(f"per is {per!r}, but {choice} has no positive number of that name. Name a size.")
        return Sweep(build, listed, chip, per, checked_flags(flags), plan_of)

    def run(self, progress: bool | None, jobs: int = 1) -> Iterator[Candidate]:
        """In order. Several `jobs` are for a `build` that waits for another process."""
        with progress_bar("Sweeping", progress) as report, contextlib.ExitStack() as afterwards:
            tried: Iterator[Candidate] = map(self._tried, self.choices)
            if jobs > 1:
                pool = ThreadPoolExecutor(jobs)
                afterwards.callback(pool.shutdown, wait=False, cancel_futures=True)
                tried = pool.map(self._tried, self.choices)
            for done, choice in enumerate(self.choices):
                report(done / len(self.choices), f"{done + 1} of {len(self.choices)}: {Candidate(choice).label}")
                yield next(tried)

    def ranking(self, tried: Sequence[Candidate]) -> Ranking:
        """Of the first choices, or all of them."""
        untried: list[Candidate] = [Candidate(choice, reason="was not tried") for choice in self.choices[len(tried) :]]
        limits = [each.cost.memory_limit for each in tried if each.cost]  # A script may set its own memory fraction.
        return Ranking.of([*tried, *untried], self.chip, max(limits or [memory_limit(self.chip).bytes]), self.per)

    def _tried(self, choice: Choice) -> Candidate:
        try:
            plan = self.plan_of(self.build(**choice), self.chip.platform, self.flags)
            cost = plan.cost(self.chip)
        except (Exception, SystemExit) as error:  # A config's own checks may exit.
            return Candidate(choice, reason=failure_of(error))
        if cost.fits:
            return Candidate(choice, plan, cost)
        remedy = f", or a memory fraction of {cost.fitting_fraction:g}" if cost.fitting_fraction else ""
        return Candidate(choice, plan, cost, f"needs {format_bytes(-cost.margin)} more memory{remedy}")


def _checked(choices: Any) -> list[Choice]:
    if isinstance(choices, Mapping):
        names, options = list(choices), [each if _is_many(each) else [each] for each in choices.values()]
        choices = (dict(zip(names, values)) for values in itertools.product(*options))
    listed = _listed(choices) if _is_many(choices) else []
    if not listed or not all(isinstance(c, Mapping) and all(isinstance(key, str) for key in c) for c in listed):
        raise InputError(
            "There are no choices to try. Give a list of dicts of keyword arguments, as in "
            "[{'batch': 8}, {'batch': 16}], or a dict of lists, as in {'batch': [8, 16]}."
        )
    return [dict(choice) for choice in listed]


def _is_many(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)


def _listed(choices: Iterable[Any]) -> list[Any]:
    listed = list(itertools.islice(choices, _MOST_CHOICES + 1))
    if len(listed) > _MOST_CHOICES:
        raise InputError(f"There are more than {_MOST_CHOICES:,} choices, and each needs a trace. Vary fewer things.")
    return listed
