"""What a dry run hands JAX in place of XLA's executable.

JAX asks an executable which shardings it chose, and is given the predicted ones. From there on it is JAX's own code
that checks arguments, names the results' shardings and decides what to compile again, just as on the cluster.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax._src import core, sharding_impls
from jax._src.interpreters import mlir, pxla
from jax._src.lib import xla_client

from spmdsim.cost.estimate import Cost
from spmdsim.errors import Error
from spmdsim.frontend import named
from spmdsim.frontend.load import load
from spmdsim.frontend.program import Program
from spmdsim.ir import read
from spmdsim.ir.ops import is_donated
from spmdsim.plan import Plan
from spmdsim.watching.compiles import Compile
from spmdsim.watching.dry_run.arrays import Contents, VirtualArray, contents_of, lineage_of, placed
from spmdsim.watching.dry_run.cluster import Cluster, Device
from spmdsim.watching.dry_run.ledger import room_for
from spmdsim.watching.dry_run.placeholders import placeholder
from spmdsim.watching.dry_run.small import TRIVIAL, Allowance, Evaluation
from spmdsim.watching.dry_run.transfers import as_stored, logical, physical
from spmdsim.watching.patches import Patches
from spmdsim.watching.watcher import Simulated, predicting, reason_of

_lowering_again: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()
_next = threading.local()


class Executable:
    """One distinct program, and how the script has used it. The methods called `get_...` are those of XLA's."""

    def __init__(self, compile: Compile, number: int, simulated: Simulated, cluster: Cluster) -> None:
        self.call, self.is_eager, self.bit = compile.call, compile.is_eager, 1 << number
        self.calls: list[int] = []
        """The place of each among the calls of all programs."""
        self.kept_alive = 0
        self.is_fed_back = False
        """Whether it has been given state that came from its own results."""
        self.failure: str | None = None
        self._computation, self._simulated, self._cluster = compile.computation, simulated, cluster
        self._facts = compile.computation.compile_args
        self.program: Program | None = None
        with self._reporting():
            program = simulated.load(compile)
            on_target = all(type(device) is Device and device.client is cluster.client for device in program.devices)
            placement = cluster.placement if on_target else None
            self.program = dataclasses.replace(program, cluster=placement, environment=cluster.environment)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """The script goes on with what cannot be predicted."""
        try:
            with predicting:
                yield
        except Exception as error:
            self.failure = reason_of(error)

    @property
    def is_on_the_host(self) -> bool:
        return self._facts["num_devices"] == 1 and self._facts["backend"].platform == "cpu"

    @property
    def is_large(self) -> bool:
        return self.evaluation is None or self.evaluation.work > TRIVIAL

    @functools.cached_property
    def _plan(self) -> Plan | None:
        with self._reporting():
            return self._simulated.predict(self.program) if self.program else None
        return None

    def plan(self) -> Plan | None:
        """With what the script has kept alive beside it so far. That includes the arguments that it does not read."""
        if self._plan is None or not self.calls:
            return self._plan
        prediction = self._plan._prediction
        program = dataclasses.replace(prediction.program, kept_alive=self.kept_alive, unread=())
        return Plan(dataclasses.replace(prediction, program=program))

    @functools.cached_property
    def evaluation(self) -> Evaluation | None:
        return Evaluation(self.program, self._lowered_for_gpu) if self.program else None

    def _lowered_for_gpu(self) -> Program | None:
        """The runtime has a GPU's solvers, and not a TPU's or a CPU's."""
        assert self.program
        calls = (op.attrs.get("call_target_name") for op in self.program.module.walk())
        if self.program.platform == "cuda" or "tpu_custom_call" in calls:
            return None
        with contextlib.suppress(Exception):  # Not all that is written for a TPU can be lowered for a GPU.
            mlir_module = _lowering_again[self._computation](lowering_platforms=("cuda",)).stablehlo()
            return self.program.with_module(read.read(mlir_module))
        return None

    def get_parameter_shardings(self) -> list[Any]:
        return self._shardings("in", lambda main: [arg.sharding for arg in main.body.args])

    def get_output_shardings(self) -> list[Any]:
        return self._shardings("out", lambda main: main.result_shardings)

    def _shardings(self, side: str, predicted: Callable[[Any], Sequence[Any]]) -> list[Any]:
        """Those that the script gave, and the predicted ones where it left the choice to XLA."""
        tokens, found = len(self._facts["ordered_effects"]), []
        given, types = self._facts[f"{side}_shardings"], self._facts[f"global_{side}_avals"]
        is_open = [isinstance(s, sharding_impls.UnspecifiedValue) or mlir.contains_unconstrained(s) for s in given]
        plan = self._plan if any(is_open) else None
        ours = predicted(plan._prediction.annotated.module.main)[tokens:] if plan else ()
        for i, (sharding, aval) in enumerate(zip(given, types)):
            if is_open[i]:
                sharding = plan and ours and ours[i] and named.named_sharding(plan._prediction.program, ours[i])
                aval = as_stored(aval, None)[0]
            else:
                aval, sharding = as_stored(aval, sharding)
            hlo = sharding._to_xla_hlo_sharding(aval.ndim) if sharding else xla_client.HloSharding.replicate()
            found.append(hlo.to_proto())
        return [xla_client.HloSharding.replicate().to_proto()] * tokens + found

    def get_output_memory_kinds(self) -> list[list[str | None]]:
        pairs = zip(self._facts["out_shardings"], self._facts["global_out_avals"])
        spaces = ((s, getattr(aval, "memory_space", core.MemorySpace.Device)) for s, aval in pairs)
        kinds = [getattr(s, "memory_kind", None) or core.mem_space_to_kind(space) for s, space in spaces]
        return [[None] * len(self._facts["ordered_effects"]) + kinds]

    def _cost(self) -> Cost:
        if self._plan is None:
            raise NotImplementedError(self.failure)  # JAX then answers None.
        with predicting:
            return self._plan.cost(self._cluster.target)

    def get_compiled_memory_stats(self) -> Any:
        memory = self._cost().memory
        sizes = {
            "argument": memory.argument_bytes,
            "output": memory.output_bytes,
            "alias": memory.donated_bytes,
            "temp": memory.temporary_bytes,
            "generated_code": 0,
        }
        on_device = {f"{name}_size_in_bytes": size for name, size in sizes.items()}
        on_host = {f"host_{name}": 0 for name in on_device}
        return EstimatedMemoryStats(**on_device, peak_memory_in_bytes=memory.peak, **on_host)

    def cost_analysis(self) -> dict[str, float]:
        return _analysis(self._cost())

    def get_hlo_text(self) -> str:
        if self._plan is None:
            raise NotImplementedError(self.failure)
        return self._plan.optimized().partitioned

    def hlo_modules(self) -> list[Any]:
        return [SimpleNamespace(name=self.call.name, to_string=self.get_hlo_text)]

    @functools.cached_property
    def donated(self) -> list[int]:
        """The places of the arguments that a call deletes. JAX keeps those that no result can take."""
        attrs = self.program.module.main.arg_attrs[len(self._facts["ordered_effects"]) :] if self.program else ()
        return [i for i, own in enumerate(attrs) if is_donated(own)]


class EstimatedMemoryStats(SimpleNamespace):
    """What `memory_analysis()` gives in a dry run, with the fields of XLA's."""


@dataclasses.dataclass(eq=False)
class Launcher:
    """Calls an executable, as JAX's `ExecuteReplicated` does. `facts` are JAX's, with every sharding settled."""

    facts: Any
    allowance: Allowance
    on_call: Callable[[Executable, Any, Sequence[VirtualArray]], None]
    """Is given one of its devices, and the arguments that are already where it needs them."""

    def __post_init__(self) -> None:
        facts = self.facts
        self._rooms = [_room(*each) for each in zip(facts.input_avals, facts.input_shardings)]
        self._results = [as_stored(*each) for each in zip(facts.output_avals, facts.output_shardings)]
        self._device = next(iter(facts.device_list.addressable_device_list), None)

    def __call__(self, *args: Any) -> list[Any]:
        facts, executable = self.facts, self.facts.xla_executable
        kept = [x for i, x in enumerate(args) if i in facts.kept_var_idx] + list(facts.mut.in_mut if facts.mut else ())
        arrays = [*map(physical, kept)]
        resident = [x for x, room in zip(arrays, self._rooms) if type(x) is VirtualArray and x.buffers.room == room]
        self.on_call(executable, self._device, resident)

        tokens = len(facts.ordered_effects)
        found: Sequence[Contents | None] = [None] * len(self._results)
        if executable.evaluation:
            given = [None if isinstance(x, core.Token) else contents_of(base) for x, base in zip(kept, arrays)]
            found = executable.evaluation([None] * tokens + given, self.allowance)[tokens:]
        lineage = lineage_of(arrays) | (0 if executable.is_eager else executable.bit)
        for place in executable.donated:
            if type(arrays[place]) is VirtualArray and not isinstance(kept[place], core.Ref):
                arrays[place].delete()
        results = []
        for i, (contents, (aval, sharding)) in enumerate(zip(found, self._results)):
            contents = contents or Contents(placeholder(aval.shape, aval.dtype), False)
            made = placed(aval, sharding, contents, facts.committed, lineage)
            if not facts.mut or (written := facts.mut.out_mut[i]) is None:
                results.append(logical(facts.output_avals[i], made))
            elif type(arrays[written]) is VirtualArray:
                arrays[written]._replace_with(made)
        return results


def _room(aval: Any, sharding: Any) -> Any:
    aval, sharding = as_stored(aval, sharding)
    return room_for(aval.shape, aval.dtype, sharding)


def compile_next(executable: Executable) -> None:
    """The compile that JAX is about to ask for on this thread gives this."""
    _next.executable = executable


def take_over(patches: Patches, simulated: Simulated, launcher_of: Callable[[Any], Launcher]) -> None:
    patches.replace(pxla, "_cached_compilation", lambda *_: _next.executable)
    patches.replace(pxla.UnloadedMeshExecutable, "build_unsafe_call", launcher_of)

    @patches.around(pxla, "lower_sharding_computation")
    def lower(original: Any, *args: Any, **options: Any) -> Any:
        computation = original(*args, **options)
        _lowering_again[computation] = functools.partial(original, *args, **options)
        return computation

    patches.callback(_lowering_again.clear)

    @patches.of_module("jax.experimental.serialize_executable")
    def with_nothing_compiled(module: Any) -> None:
        patches.silence(module._JaxPjrtPickler, "dump")

    @patches.around(jax.stages.Lowered, "cost_analysis")
    def before_partitioning(_: Any, lowered: Any) -> dict[str, float] | None:
        """Of all devices together."""
        with predicting, contextlib.suppress(Error):
            cost = simulated.predict(load(lowered)).cost(simulated.target)
            return {name: figure * len(cost.placement.coordinates) for name, figure in _analysis(cost).items()}
        return None


def _analysis(cost: Cost) -> dict[str, float]:
    moved = cost.memory.argument_bytes + cost.memory.output_bytes
    return {"flops": float(cost.flops), "bytes accessed": float(moved)}
