"""Running things, in the user's terms: any module on a process grid, and a prediction on pytrees of arguments."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.frontend import named
from spmdsim.frontend.load import load_module
from spmdsim.ir import Module
from spmdsim.records.gaps import CUT_SHORT, is_cut_short
from spmdsim.records.trace import Trace
from spmdsim.runtime import pjrt
from spmdsim.runtime.grid import Grid, Host
from spmdsim.runtime.launch import Launch
from spmdsim.runtime.layout import TiledArray
from spmdsim.runtime.memory import check_fits
from spmdsim.runtime.recorder import Recorder
from spmdsim.runtime.run import run_module
from spmdsim.runtime.threads import Deadline, check_size
from spmdsim.runtime.values import accept, release
from spmdsim.verify import Verdict, check
from spmdsim.verify.compare import Tolerance
from spmdsim.verify.inputs import seeded_inputs

Keywords = Mapping[str, Any] | None


def execute(
    text: Any,
    inputs: Sequence[Sequence[Any]] = (),
    *,
    replicas: int | None = None,
    partitions: int | None = None,
    infeed: Sequence[Any] = (),
    outfeed: Sequence[Any] = (),
    channels: Mapping[int, Any] | None = None,
    timeout: float | None = None,
    memory_limit: int | None = None,
) -> list[list[Any]]:
    """Runs any StableHLO module on a grid of replicas × partitions, with a thread for each process.

    `inputs` and the result hold one list of arrays for each process, numbered replica × partitions + partition. A token
    is None and a tuple is a tuple. The grid defaults to the module's `mhlo.num_replicas` and `mhlo.num_partitions`.

    `infeed` and `outfeed` hold a `queue.Queue` for each process, and `channels` one for each channel id on which the
    program sends to or receives from the host. `timeout` is in seconds and `memory_limit` in bytes.
    """
    module, deadline = load_module(text), _deadline(timeout)
    grid = Grid(_count("replicas", replicas) or module.replicas, _count("partitions", partitions) or module.partitions)
    check_size(grid)
    check_fits(module, grid.size, _count("memory_limit", memory_limit))
    host = Host(_queues("infeed", infeed), _queues("outfeed", outfeed), _channels(channels))
    given = _process_inputs(module, grid, inputs)
    results = run_module(module, grid, given.__getitem__, host, deadline=deadline, as_specified=not module.per_device)
    return [[release(x) for x in own] for own in results]


def run(
    prediction: Prediction,
    args: Sequence[Any] = (),
    kwargs: Keywords = None,
    *,
    engine: str = "threads",
    timeout: float | None = None,
    memory_limit: int | None = None,
) -> Any:
    """The function's own pytree of results, computed by the per-device program.

    They are `jax.Array`s on the plan's devices if it has any, and NumPy arrays otherwise. In a program with several
    replicas, every argument and result has a leading axis of replicas.
    """
    _check_global(prediction)
    launch = _launch(prediction, engine, timeout, memory_limit)
    shards = launch(_flat_inputs(prediction, args, kwargs))
    flat = [_result(prediction, launch, place, shards) for place in range(len(launch.outs))]
    return prediction.program.convention.outputs(flat)


def trace(
    prediction: Prediction,
    args: Sequence[Any] = (),
    kwargs: Keywords = None,
    *,
    keep_arrays: bool = False,
    timeout: float | None = None,
    memory_limit: int | None = None,
) -> Trace:
    """What each device does and sends in one run, on seeded inputs if none are given."""
    launch = _launch(prediction, "threads", timeout, memory_limit)
    recorder = Recorder(launch.grid.size, keep_arrays=keep_arrays)
    program, given = prediction.program, args or kwargs
    launch(_flat_inputs(prediction, args, kwargs) if given else seeded_inputs(program, gentle=True), recorder=recorder)
    return recorder.trace()


def verify(
    prediction: Prediction,
    args: Sequence[Any] = (),
    kwargs: Keywords = None,
    *,
    engine: str = "threads",
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    memory_limit: int | None = None,
) -> Verdict:
    """Checks the per-device program against the unpartitioned one, on seeded inputs if none are given.

    `rtol` and `atol` are the tolerance of each floating-point result, and the least that any op is allowed.
    """
    _check_global(prediction)
    launch = _launch(prediction, engine, timeout, memory_limit)
    check_fits(prediction.program.module, launch.grid.replicas, memory_limit)
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"seed is {seed!r}. Give a whole number from 0 up.")
    fixed = None if rtol is None and atol is None else Tolerance(_amount("rtol", rtol), _amount("atol", atol))
    inputs = _flat_inputs(prediction, args, kwargs) if args or kwargs else None
    verdict = check(prediction, launch, inputs, seed=seed, fixed=fixed)
    if is_cut_short(prediction.program.caveats):
        return dataclasses.replace(verdict, why=f"{CUT_SHORT}, and only the part that is there ran. Give all of it.")
    return verdict


def _launch(prediction: Prediction, engine: str, timeout: float | None, memory_limit: int | None) -> Launch:
    program, main, partitioned = prediction.program, prediction.annotated.module.main, prediction.partitioned
    shardings = main.result_shardings or [None] * len(main.body.returns)
    ins = [TiledArray(arg.type, tiling, arg.sharding) for arg, tiling in zip(main.body.args, partitioned.in_tilings)]
    outs = [
        TiledArray(x.type, tiling, s) for x, tiling, s in zip(main.body.returns, partitioned.out_tilings, shardings)
    ]
    host = Host(callbacks=program.callbacks, devices=program.devices)
    launch = Launch(partitioned.module, ins, outs, host, engine, _deadline(timeout))
    launch.check(_count("memory_limit", memory_limit))
    return launch


def _flat_inputs(prediction: Prediction, args: Sequence[Any], kwargs: Keywords) -> list[list[Any]]:
    """The entry's arguments, for each replica."""
    module, convention = prediction.program.module, prediction.program.convention
    if module.replicas == 1:
        return [convention.inputs(module.main, args, kwargs)]
    if any(np.shape(leaf)[:1] != (module.replicas,) for leaf in jax.tree.leaves((args, kwargs))):
        raise InputError(f"The program has {module.replicas} replicas. Give each argument a leading axis of that size.")
    each = (jax.tree.map(partial(np.take, indices=i, axis=0), (args, kwargs)) for i in range(module.replicas))
    return [convention.inputs(module.main, *own) for own in each]


def _check_global(prediction: Prediction) -> None:
    if prediction.program.module.per_device:
        raise InputError(
            "This module is already partitioned, so it has no whole arguments or results. "
            "Use the module that it was made from, or give each device's shards to spmdsim.execute."
        )


def _result(prediction: Prediction, launch: Launch, place: int, results: Mapping[int, Sequence[Any]]) -> Any:
    """One result, left on the devices that computed it wherever JAX can describe that."""
    layout, grid, devices = launch.outs[place], launch.grid, launch.host.devices
    shards = {process: own[place] for process, own in results.items()}
    if not layout.type.is_tensor:
        return None
    fits_jax = layout.tiling.owner is None and layout.tiling.divides(layout.type.shape)
    if devices and grid.replicas == 1 and fits_jax:
        if grid.size == 1 and not prediction.mesh:
            return pjrt.put(release(shards[0]), devices[0])
        sharding = named.named_sharding(prediction.program, layout.sharding)
        if isinstance(sharding.mesh, jax.sharding.Mesh) and sharding.mesh.size == grid.size:
            local = {devices[id]: release(x) for id, x in shards.items() if pjrt.is_local(devices[id])}
            array = pjrt.gathered(local, layout.type.shape, sharding)
            attrs = prediction.program.module.main.result_attrs
            kind = attrs[place].get("mhlo.memory_kind", "device") if attrs else "device"
            return array if kind == "device" else jax.device_put(array, sharding.with_memory_kind(kind))
    if len(shards) < grid.size:
        raise InputError("This plan has no mesh of devices to leave its results on. Predict it from a concrete Mesh.")
    starts = range(0, grid.size, grid.partitions)
    whole = [layout.join([shards[start + partition] for partition in range(grid.partitions)]) for start in starts]
    return np.stack(whole) if grid.replicas > 1 else whole[0]


def _process_inputs(module: Module, grid: Grid, inputs: Any) -> list[list[Any]]:
    types = [arg.type for arg in module.main.body.args]
    if not isinstance(inputs, list | tuple) or not all(isinstance(own, list | tuple) for own in inputs):
        raise InputError("inputs must hold one list of arrays for each process, such as [[x, y]] for one process.")
    if not inputs and not any(type.is_tensor or type.elements for type in types):
        return [[None] * len(types)] * grid.size
    if len(inputs) != grid.size:
        raise InputError(f"The grid is {grid}, but inputs are given for {len(inputs)}. Give a list for each process.")
    for process, own in enumerate(inputs):
        if len(own) != len(types):
            raise InputError(f"Process {process} is given {len(own)} inputs. Give it {len(types)}: {types}.")
    return [
        [accept(x, type, f"Input {i} of process {process}") for i, (x, type) in enumerate(zip(own, types))]
        for process, own in enumerate(inputs)
    ]


def _count(name: str, value: Any) -> int | None:
    if value is not None and not (isinstance(value, numbers.Real) and 1 <= float(value) < np.inf and value % 1 == 0):
        raise InputError(f"{name} is {value!r}. Give a positive whole number.")
    return None if value is None else int(float(value))


def _amount(name: str, value: Any) -> float:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InputError(f"{name} is {value!r}. Give a number from 0 up.")
    return float(value or 0)


def _deadline(timeout: float | None) -> Deadline | None:
    return None if timeout is None else Deadline.after(_amount("timeout", timeout))


def _queues(name: str, queues: Any) -> Sequence[Any]:
    if not isinstance(queues, list | tuple) or not all(hasattr(each, "put") for each in queues):
        raise InputError(f"{name} must be a list of queue.Queue, one for each process.")
    return queues


def _channels(channels: Any) -> Mapping[int, Any]:
    if channels is not None and not (
        isinstance(channels, Mapping) and all(hasattr(q, "put") for q in channels.values())
    ):
        raise InputError("channels must be a dict from channel ids to queue.Queue.")
    return channels or {}
