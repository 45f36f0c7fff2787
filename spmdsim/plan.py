"""`predict`, and the plan that it returns.

What only some users need (the runtime, costs, pictures) is imported by the method that needs it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from spmdsim._util.gc_pause import gc_paused
from spmdsim._util.notebook import Displayable
from spmdsim._util.settings import settings
from spmdsim._util.terminal import printable
from spmdsim.analysis.collectives import collectives
from spmdsim.compiler.driver import optimized, options_for, predict_program
from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.frontend import named
from spmdsim.frontend.load import load
from spmdsim.ir import write
from spmdsim.ir.nodes import Uncopied
from spmdsim.records.collective import Collectives
from spmdsim.records.source import Caveat

if TYPE_CHECKING:
    from spmdsim.cost.estimate import Cost
    from spmdsim.cost.memory import Memory
    from spmdsim.records.finding import Findings
    from spmdsim.records.trace import Trace
    from spmdsim.verify import Verdict


def predict(
    program: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Plan:
    """Decides what XLA's partitioner would decide, without compiling.

    `program` is a function or jitted function followed by its arguments, as arrays or ShapeDtypeStructs. It may also
    be a Lowered, an Exported, StableHLO text or bytecode, or the path of a file. `kwargs` are the function's own
    keyword arguments. `platform` is "cpu", "gpu" or "tpu": a function is lowered for it, and its compiler is the one
    that is simulated. `compiler_options` are XLA's flags, which are added to those in XLA_FLAGS.
    """
    loaded = load(program, args, kwargs, platform, implied_platform())
    return Plan(predict_program(loaded, options_for(loaded, platform, compiler_options)))


def implied_platform(target: Any = None) -> str | None:
    """Where none is named: that of the `target`, else the project's, else that of the project's target."""
    project = settings()
    if target is None and not project.platform:
        target = project.target
    if target is None:
        return project.platform
    from spmdsim.cost import targets

    return targets.load(target).platform


def as_plan(given: object) -> Plan:
    plan = getattr(given, "plan", given)  # as an explanation has
    if not isinstance(plan, Plan):
        raise InputError(f"Expected a plan, not a {type(given).__name__}. Make one with spmdsim.predict(f, *args).")
    return plan


class Plan(Displayable, Uncopied):
    """A program as it would be partitioned. `predict` makes one, and nothing changes it afterwards."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction

    @property
    def name(self) -> str:
        """That of the jitted function, or of a saved module."""
        return self._prediction.program.module.name.removeprefix("jit_")

    @cached_property
    def collectives(self) -> Collectives:
        """Every array that moves between devices, in program order."""
        with gc_paused():
            return collectives(self._prediction.partitioned.module, self._prediction.mesh)

    @property
    def caveats(self) -> Sequence[Caveat]:
        """What was guessed, with source lines. Empty when nothing was."""
        return list(self._prediction.caveats)

    @property
    def xla(self) -> str:
        """Which XLA was simulated."""
        return self._prediction.xla

    @cached_property
    def annotated(self) -> str:
        """The module after propagation, with a sharding on every result."""
        return write.to_text(self._prediction.annotated.module)

    @cached_property
    def partitioned(self) -> str:
        """The program that each device runs, in plain StableHLO."""
        return write.to_text(self._prediction.partitioned.module)

    @cached_property
    def in_shardings(self) -> Any:
        """NamedShardings in a tuple like the positional arguments, then a dict of any keyword arguments.

        An argument that the program never reads has None.
        """
        return named.in_shardings(self._prediction.program, self._prediction.annotated.module)

    @cached_property
    def out_shardings(self) -> Any:
        """NamedShardings in the pytree of the function's results."""
        return named.out_shardings(self._prediction.program, self._prediction.annotated.module)

    def run(
        self,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        engine: str = "threads",
        timeout: float | None = None,
        memory_limit: int | None = None,
    ) -> Any:
        """Runs the per-device program, and returns the function's own pytree of results.

        `engine` is "threads", for one thread of NumPy for each device, or "pjrt", for XLA on JAX's devices.
        `timeout` is in seconds. `memory_limit` is in bytes, and defaults to the machine's memory.
        """
        from spmdsim.verify import running

        return running.run(self._prediction, args, kwargs, engine=engine, timeout=timeout, memory_limit=memory_limit)

    def trace(
        self,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        keep_arrays: bool = False,
        timeout: float | None = None,
        memory_limit: int | None = None,
    ) -> Trace:
        """Runs the per-device program, on seeded inputs if none are given, and says what each device did and sent.

        With `keep_arrays` the trace also holds what each device brought to each collective and took from it.
        """
        from spmdsim.verify import running

        limits: dict[str, Any] = {"timeout": timeout, "memory_limit": memory_limit}
        return running.trace(self._prediction, args, kwargs, keep_arrays=keep_arrays, **limits)

    def verify(
        self,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        engine: str = "threads",
        seed: int = 0,
        rtol: float | None = None,
        atol: float | None = None,
        timeout: float | None = None,
        memory_limit: int | None = None,
    ) -> Verdict:
        """Runs the partitioned and the unpartitioned program, on seeded inputs if none are given.

        The verdict is true when they agree. Otherwise it names the first op, device and index that differ.
        `rtol` and `atol` replace the tolerance that would be worked out. The other options are those of `run`.
        """
        from spmdsim.verify import running

        limits: dict[str, Any] = {"timeout": timeout, "memory_limit": memory_limit}
        return running.verify(self._prediction, args, kwargs, engine=engine, seed=seed, rtol=rtol, atol=atol, **limits)

    def with_shardings(self, in_shardings: Any = None, out_shardings: Any = None, *, mesh: Any = None) -> Plan:
        """The plan for other shardings or axis sizes, with no new trace.

        The shardings are PartitionSpecs or NamedShardings, in pytree prefixes as for `jax.jit`; None keeps what was
        there. `in_shardings` may also be a dict by argument name, where `*` matches anything and a name covers all
        that is inside it: `{"params['layers'][*]['up']": P(None, "model")}`. `mesh` is a new JAX mesh,
        or sizes by axis name.
        """
        from spmdsim.search.variants import variant

        with gc_paused():
            return Plan(variant(self._prediction, in_shardings, out_shardings, mesh))

    def optimized(self) -> Plan:
        """The plan after an accelerator's later rewrites, such as forming reduce-scatters."""
        with gc_paused():
            return Plan(optimized(self._prediction))

    def explain(self, subject: Any = None, *, skip: Iterable[Any] = ()) -> str:
        """Why a collective is there, or how an argument or the values of a line such as "model.py:41" are sharded.

        `skip` names helper files or functions, so that lines are those of their callers.
        """
        from spmdsim.analysis.explain.sentences import Explainer
        from spmdsim.search.findings import findings

        with gc_paused():
            return printable(Explainer(self._prediction, findings, skip).about(subject))

    def summary(
        self,
        *,
        kind: str | None = None,
        axis: str | None = None,
        scope: str | None = None,
        argument: str | None = None,
        phase: str | None = None,
        skip: Iterable[Any] = (),
        allow: Iterable[str] = (),
        rows: int | None = 12,
        target: Any = None,
    ) -> str:
        """The collectives grouped by source line, with repeated layers folded, largest first.

        The first five options are filters. `skip` is as for `explain`, `allow` hides findings, `target` adds times.
        """
        from spmdsim.report.text import summary

        filters = {"kind": kind, "axis": axis, "scope": scope, "argument": argument, "phase": phase}
        with gc_paused():
            return summary(self._prediction, **filters, skip=skip, allow=allow, rows=rows, target=target, alone=True)

    def overview(self, target: Any = None, *, skip: Iterable[Any] = (), full: bool = False) -> str:
        """One screen: the step's time on `target`, whether it fits, what to change, and the dearest lines of code.

        `skip` is as for `explain`. `full` lists every line and finding.
        """
        from spmdsim.analysis.names import helpers
        from spmdsim.report.screen import screen
        from spmdsim.search.findings import findings

        with gc_paused():
            priced = self.cost(target)
            found = findings(self._prediction, skip=skip, target=priced)
            return screen(priced, found, helpers(self._prediction, skip), full=full)

    @cached_property
    def findings(self) -> Findings:
        """Avoidable communication and waste, worst first."""
        from spmdsim.search.findings import findings

        with gc_paused():
            return findings(self._prediction)

    def cost(
        self,
        target: Any = None,
        *,
        slice_shape: str | Sequence[int] | None = None,
        placement: Mapping[str, str | Sequence[str]] | None = None,
        kernels: Mapping[str, Any] | None = None,
        model_flops: float | None = None,
    ) -> Cost:
        """Estimated time, traffic and memory for each device of a target, such as "tpu-v5e", "h100" or a TOML file.

        `placement` says which physical axes some mesh axes lie on, as in `{"data": "network", "model": ("X", "Y")}`.
        `kernels` prices opaque kernels by name, as in `{"flash_*": 2e-3}`. `model_flops`, for one step on all devices,
        gives the MFU.
        """
        from spmdsim.cost.estimate import cost

        with gc_paused():
            machine: dict[str, Any] = {"slice_shape": slice_shape, "placement": placement}
            return cost(self._prediction, target, **machine, kernels=kernels, model_flops=model_flops)

    @cached_property
    def memory(self) -> Memory:
        """Estimated memory of one device, with the largest values that are live at the peak."""
        from spmdsim.cost.memory import memory

        with gc_paused():
            return memory(self._prediction)

    def save(
        self, path: str | os.PathLike[str], *, target: Any = None, before: Plan | None = None, profile: Any = None
    ) -> None:
        """Writes a `.json` record, an `.html` report, or a folder with every stage as a numbered module.

        `target` is the hardware to estimate for. A report also shows what has changed since the plan `before`, and a
        measured `profile` beside the estimate. A file that spmdsim did not write, or cannot read, is never replaced.
        """
        from spmdsim.report.saving import save_plan

        with gc_paused():
            save_plan(self._prediction, path, target, before=before and as_plan(before)._prediction, profile=profile)

    def __repr__(self) -> str:
        from spmdsim.report.text import table

        with gc_paused():
            return table(self._prediction)
