"""Predicts each program that JAX is about to compile for several devices, once.

The code that is watched must go as it would have gone, so a prediction that fails is reported and never raised.
A watch may start in the middle of any import that imports jax, one of spmdsim's too, so this file imports little.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from spmdsim.errors import Error
from spmdsim.watching.compiles import Call, Compile, listening
from spmdsim.watching.patches import Patches
from spmdsim.watching.questions import Questions
from spmdsim.watching.until import Until

if TYPE_CHECKING:
    from spmdsim.frontend.program import Program
    from spmdsim.plan import Plan

predicting = threading.RLock()
"""Held for each prediction, since a script may compile on several threads."""


class Simulated(NamedTuple):
    """Whose compiler a watch simulates."""

    platform: str | None = None
    target: Any = None
    compiler_options: Mapping[str, Any] | None = None

    def load(self, compile: Compile) -> Program:
        from spmdsim.frontend.load import load
        from spmdsim.plan import implied_platform

        program = load(compile.lowered(), platform=self.platform, implied=implied_platform(self.target))
        return dataclasses.replace(program, compiler_options=compile.flags)

    def predict(self, program: Program) -> Plan:
        from spmdsim.plan import predict

        return predict(program, platform=self.platform, compiler_options=self.compiler_options)


class Watched(NamedTuple):
    """A program with its plan. An eager op is one of JAX's own functions, so nobody can act on its findings."""

    call: Call
    plan: Plan
    is_eager: bool
    is_wanted: bool
    """Whether the watch was to go on until this one."""


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{error!r}, a fault in spmdsim."


@dataclasses.dataclass(eq=False)
class Watcher:
    on_plan: Callable[[Watched], None]
    on_failure: Callable[[Call, str], None]
    until: Until
    simulated: Simulated
    questions: Questions = dataclasses.field(default_factory=Questions)
    predicted: set[tuple[bytes, str]] = dataclasses.field(default_factory=set)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with listening(self._see), Patches() as patches:
            self.questions.listen(patches)
            yield

    def _see(self, compile: Compile) -> None:
        self.until.stay_stopped()
        with predicting:
            is_wanted = self.until.is_met_by(compile)
            if compile.devices > 1 and compile.identity not in self.predicted:
                self.predicted.add(compile.identity)
                call = compile.call
                try:
                    plan = self.simulated.predict(self.simulated.load(compile))
                    self.on_plan(Watched(call, plan, compile.is_eager, is_wanted))
                except BrokenPipeError:
                    raise
                except Exception as error:
                    self.on_failure(call, reason_of(error))
        if is_wanted:
            self.until.stop_before(compile.name)
