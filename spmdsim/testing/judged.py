"""The collectives that an assertion is about, XLA's or the prediction's, and whether it could fail on them at all."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax

from spmdsim.analysis.diff import Decisions, with_reasons
from spmdsim.cost.targets import Target
from spmdsim.errors import Error, InputError
from spmdsim.frontend.program import Program
from spmdsim.frontend.script import Script
from spmdsim.plan import Plan
from spmdsim.records.gaps import CUT_SHORT, gaps_in, is_cut_short
from spmdsim.xla import Observation, subjects
from spmdsim.xla.jobs import CPU_FOR_TPU, check_options, plan_for
from spmdsim.xla.observation import is_compiled, observed
from spmdsim.xla.pricing import priced
from spmdsim.xla.trips import with_stated_trips, with_trips

_OF_BOTH = ("platform", "compiler_options", "stage")
_OPTIONS = {"kwargs", "of", *_OF_BOTH, "mesh", "python", "module", "devices", "timeout"}


class Judged:
    """`options` are `of` and those of `observe`. If XLA fails, so does the test.

    With a `chip` the decisions have its step and peak. For a GPU's, and for a check of `memory` alone, XLA goes on to
    assign its buffers.
    """

    def __init__(
        self,
        program: Any,
        args: Sequence[Any],
        options: Mapping[str, Any],
        *,
        chip: Target | None = None,
        memory: bool = False,
    ) -> None:
        __tracebackhide__ = True
        if unknown := sorted(set(options) - _OPTIONS):
            raise InputError(f"There is no option {unknown[0]!r}. Put the function's own keywords in kwargs={{...}}.")
        of = options.get("of") or ("prediction" if isinstance(program, Plan) else "xla")
        if of not in ("xla", "prediction"):
            raise InputError(f"of must be 'xla' or 'prediction', not {of!r}.")
        self._options = {key: value for key, value in options.items() if key not in ("of", "kwargs")}
        self._subject, self._program = subjects.identify(program, as_program=of == "prediction"), None
        self._args, self._kwargs = args, options.get("kwargs")
        is_open = not (options.get("platform") or is_compiled(self._subject) or isinstance(program, Plan))
        if chip and is_open and (of, chip.platform) != ("xla", "tpu"):
            self._options["platform"] = chip.platform
        if is_compiled(self._subject) or isinstance(self._subject, Script):
            if args or self._kwargs:
                raise InputError("This has its arguments already, so those that are given have no use. Leave them out.")
        else:
            self._program = self._loaded()
        self.observation: Observation | None = None
        if of == "prediction":
            self.decisions = self._predicted()
        else:
            memory_too = memory or (chip is not None and chip.platform == "gpu")
            self.observation = observed(self._subject, **self._options, memory=memory_too)
            if not self.observation:
                raise AssertionError(f"Inconclusive. {self.observation.failure}")
            self.decisions = self.observation._decisions
        if chip and not is_compiled(self._subject):
            self.decisions = priced(self.decisions, self.plan, chip)
        if not memory:
            check_can_fail(self.decisions, has_usage=chip is not None)
        elif is_cut_short(self.decisions.notes):
            raise AssertionError(f"Inconclusive. {CUT_SHORT}. Check the whole program.")

    @cached_property
    def plan(self) -> Plan:
        return plan_for(self._subject, **{key: self._options[key] for key in self._options.keys() - {"mesh", "module"}})

    def _loaded(self) -> Program:
        program = subjects.program_of(self._subject, self._args, self._kwargs, self._options.get("platform"))
        if unheeded := subjects.unheeded(self._subject, program, self._args, self._kwargs):
            raise InputError(f"The check would be of other shardings than you gave. {unheeded[0]}")
        self._subject = self._subject if isinstance(self._subject, Plan) else program
        return program

    def _predicted(self) -> Decisions:
        if is_compiled(self._subject):
            raise InputError("This is what XLA made, and cannot be predicted. Leave out of='prediction'.")
        allowed = {*_OF_BOTH, *(["devices", "timeout"] if isinstance(self._subject, Script) else [])}
        if extra := sorted(set(self._options) - allowed):
            raise InputError(f"{extra[0]}= is for observing XLA. Leave it out, or give of='xla'.")
        check_options(self._options.get("stage"))
        return Decisions.predicted(self.plan._prediction)

    def count_trips(self, stated: int | Mapping[str, int] | None) -> None:
        """From now on a loop has the length that the integers among the arguments give it, or else that is `stated`."""
        if self._program and any(c.count is None for c in self.decisions.collectives):
            side = self.observation or self.plan
            self.decisions = with_trips(self.decisions, side, self._program, self._args, self._kwargs or {})
        if stated is not None:
            self.decisions = with_stated_trips(self.decisions, stated)

    def explained(self) -> Decisions:
        """For a failure's message. XLA gives no reasons, so each collective that we also predict borrows ours."""
        if self.observation is None or self._program is None:
            return self.decisions
        seen, flags = self.observation, self._options.get("compiler_options")
        try:
            plan = plan_for(self._subject, platform=seen.platform, stage=seen.stage, compiler_options=flags)
        except Error:
            return self.decisions
        return with_reasons(self.decisions, Decisions.predicted(plan._prediction))


def check_can_fail(decisions: Decisions, *, has_usage: bool = False) -> None:
    """A mesh of `jax.devices()` has one device on a machine that forces none, and then every check would pass."""
    __tracebackhide__ = True
    if decisions.mesh and decisions.mesh.size == 1 and jax.device_count() == 1:
        raise InputError(
            f"The mesh {decisions.mesh} has one device, which is all that JAX sees, so nothing can communicate. "
            'Run pytest --spmd-devices 8, set spmd_devices = "8" among its settings, or call force_host_devices.'
        )
    if gaps := gaps_in(decisions.notes):
        raise AssertionError(f"Inconclusive. {gaps[0]} Check the whole program.")
    if decisions.devices == 1 and not has_usage:
        warn(
            "The program runs on one device, so nothing can communicate and this check proves little. "
            "Give arguments that are sharded over a mesh of several."
        )
    if CPU_FOR_TPU in decisions.notes:
        warn(CPU_FOR_TPU)


def warn(message: str) -> None:
    """On the line of the user's test."""
    frame, level = sys._getframe(), 1
    while frame.f_back and os.path.dirname(frame.f_code.co_filename) == os.path.dirname(__file__):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
