"""Gives what a check is about its step and its peak on a target."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from spmdsim._util.settings import settings
from spmdsim.analysis.diff import Decisions
from spmdsim.cost import targets
from spmdsim.cost.usage import usage_of
from spmdsim.errors import InputError
from spmdsim.plan import Plan
from spmdsim.xla.jobs import back_end


def chip_for(target: Any, platform: str | None) -> targets.Target | None:
    """The `target` that is named, else the project's, unless the `platform` asks for another compiler than its own."""
    if target is None and not settings().target:
        return None
    chip = targets.load(target)
    if back_end(platform) in (None, chip.platform):
        return chip
    if target is None:
        return None
    raise InputError(
        f"The target {chip.name} is a {chip.platform}, but the platform is {platform}. Leave one of them out."
    )


def priced(decisions: Decisions, plan: Plan, chip: targets.Target) -> Decisions:
    """Only we estimate a step. XLA's own peak stands, if it is for such a chip, since an upgrade changes that one."""
    usage, own = usage_of(plan.cost(chip)), decisions.usage.peak
    return replace(decisions, usage=replace(usage, peak=own) if own and decisions.platform == chip.platform else usage)
