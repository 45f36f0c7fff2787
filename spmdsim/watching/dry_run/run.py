"""A dry run, from the first question that the script asks JAX to the list of its programs."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from spmdsim._util.jax_version import relying_on_jax
from spmdsim.cost import targets
from spmdsim.errors import UnsupportedError
from spmdsim.records.source import Source
from spmdsim.records.units import counted
from spmdsim.watching.compiles import Compile, listening, source_of
from spmdsim.watching.patches import Patches
from spmdsim.watching.until import Until
from spmdsim.watching.watcher import Simulated, predicting

with relying_on_jax():
    from spmdsim.watching.dry_run import executables, transfers
    from spmdsim.watching.dry_run.arrays import VirtualArray
    from spmdsim.watching.dry_run.cluster import Cluster
    from spmdsim.watching.dry_run.executables import Executable, Launcher
    from spmdsim.watching.dry_run.ledger import Ledger
    from spmdsim.watching.dry_run.leniency import Leniency
    from spmdsim.watching.dry_run.placeholders import is_large_placeholder
    from spmdsim.watching.dry_run.settling import LEAST_STATE, Settling
    from spmdsim.watching.dry_run.small import Allowance
    from spmdsim.watching.dry_run.stalls import Stalls

_WHEN_ASKED_TO_GO_ON = 20  # With `until`, a loop gets so many times longer to reach it.


class DryRun:
    def __init__(self, simulated: Simulated, devices: int | None, until: Until) -> None:
        self.ledger, self.until, self._simulated = Ledger(), until, simulated
        self.cluster = Cluster(targets.load(simulated.target), devices, self.ledger)
        self.folder = os.getcwd()
        self.programs: dict[Any, Executable] = {}
        self.wanted: Executable | None = None
        """The one that `until` names."""
        self.loop: set[Any] = set()
        """The programs of the loop that the script has settled into."""
        self.fullest = 0, Source()
        """The most that moving arrays has put on one device, and where."""
        self.leniency = Leniency()
        self._allowance, self.is_running = Allowance(), False
        self.has_made_up_numbers = False
        """Whether the script has read a placeholder."""
        patience = 1 if until.wanted is None else _WHEN_ASKED_TO_GO_ON
        self._settling, self.stalls, self._calls = Settling(patience), Stalls(until, patience), itertools.count()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if hasattr(VirtualArray, "owner") and VirtualArray.owner.is_running:
            raise UnsupportedError("A dry run is going on already. Leave out the inner one.")
        with listening(self._on_compile), Patches() as patches:
            patches.callback(jax.clear_caches)  # They hold JAX's devices, and what was compiled for them.
            patches.callback(jax.set_mesh, jax.sharding.get_mesh())
            with relying_on_jax():
                self.cluster.stand_in(patches)
                self.leniency.allow(patches)
                transfers.take_over(patches, self._on_transfer)
                executables.take_over(
                    patches, self._simulated, lambda facts: Launcher(facts, self._allowance, self._on_call)
                )
            jax.clear_caches()
            VirtualArray.owner, self.is_running = self, True
            patches.callback(setattr, self, "is_running", False)
            self.stalls.start()
            patches.callback(self.stalls.close)
            yield

    def affords(self, shape: Sequence[int]) -> bool:
        return self._allowance.affords(shape)

    def _on_compile(self, compile: Compile) -> None:
        self.until.stay_stopped()
        self.stalls.on_program(compile.is_eager)
        with predicting:
            key = compile.identity, compile.computation._device_list
            if key not in self.programs:
                number = sum(not each.is_eager for each in self.programs.values())
                self.programs[key] = Executable(compile, number, self._simulated, self.cluster)
                self._settling.start_clock() if compile.is_eager else self._settling.start_again()
            executables.compile_next(executable := self.programs[key])
            if self.until.is_met_by(compile):
                self.wanted = executable
        if self.wanted is executable and compile.is_ahead_of_time:
            self.until.stop_before(compile.name)

    def _on_call(self, executable: Executable, device: Any, resident: Sequence[VirtualArray]) -> None:
        """`resident` are the arguments that lie where the program needs them, of which `device` has its share."""
        self.until.stay_stopped()
        self.stalls.on_program(executable.is_eager)
        buffers = {x.buffers for x in resident}
        arguments, alive = sum(each.room.bytes for each in buffers), self.ledger.on(device)
        fed_back = sum(each.room.bytes for each in buffers if each.lineage & executable.bit)
        fed_back = fed_back if fed_back >= LEAST_STATE else 0
        executable.calls.append(next(self._calls))
        executable.is_fed_back |= bool(fed_back)
        if alive - arguments > executable.kept_alive:
            executable.kept_alive = alive - arguments
            if executable.is_eager:
                executable.call = executable.call._replace(source=source_of())
        if executable is self.wanted:
            self.until.stop_before(executable.call.name)
        if self._settling.is_settled_after(executable, executable.is_eager, arguments, fed_back, alive):
            self.loop = {*self._settling.loop, *self._settling.eager}
            calls = "" if executable.is_eager else f" in {counted(self._settling.loop[executable], 'call')}"
            self.until.stop(f"Stopped the script, which had settled into a loop that brought no new program{calls}.")

    def _on_transfer(self, made: VirtualArray) -> None:
        device = next((each for each in made.buffers.room.devices if each.platform != "cpu"), None)
        if (alive := self.ledger.on(device)) > max(self.fullest[0], self.cluster.memory_limit):
            self.fullest = alive, source_of()

    def on_read(self, x: VirtualArray) -> None:
        if is_large_placeholder(x.contents.array):
            if not self.is_running:
                raise UnsupportedError("This array is a placeholder from a dry run, with no contents to read or save.")
            self.stalls.on_placeholder(x.contents.array.nbytes)
        self.has_made_up_numbers |= not x.contents.is_known
        self.leniency.on_read(x)
