"""The child process in which XLA runs. It is a script, and imports nothing of spmdsim: any Python with jax will do.

Requests and replies are pickled tuples of plain values, on standard input and on a copy of standard output:

    ("lower", {...})     ->  ("done", {"module": text, ...})
    ("compile", {...})   ->  ("compiling", time), then ("done", {"hlo": text, "outputs": [...]})

Either may end in ("raised", message) instead. The first reply is ("ready", {...}). While XLA compiles, the child may
ask ("partition", ...), since the function of a `custom_partitioning` lives in the parent. So do the functions that a
running program calls, for which it asks ("callback", ...). Each gets an ("answer", ...). When its parent closes the
pipe, or dies, the child removes its folder and leaves.

    python worker.py FOLDER                   imports jax at once
    python worker.py FOLDER WANTED DEFAULT    leaves that to a user's script, and gives it that many host devices
"""

from __future__ import annotations

import functools
import importlib.metadata
import operator
import os
import pathlib
import pickle
import queue
import runpy
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

Packed = tuple[str, tuple[int, ...], bytes] | None
"""An array as its element type, shape and bytes, which any version of NumPy can read. A token is None."""

RELAYED = "SpmdsimRelayedPartitioning"
"""The target that the parent gives a `custom_partitioning` whose partition function it holds."""

_LOWERED: list[Any] = []  # A script's own partition functions live as long as its Lowered.
_LEVELS = {"optimization_level": "UNKNOWN", "memory_fitting_level": "O2"}
_IDENTITIES = ("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier")


def pack(array: Any) -> Packed:
    return None if array is None else (array.dtype.name, tuple(array.shape), array.tobytes())


def unpack(packed: Packed) -> Any:
    import ml_dtypes
    import numpy as np

    if packed is None:
        return None
    name, shape, data = packed
    return np.frombuffer(data, getattr(ml_dtypes, name, name)).reshape(shape)


def find_gpu_plugin() -> tuple[str, str, bool]:
    """Lets JAX find the plugin that suits jaxlib. Returns its version, our folder for it, and whether there is one."""
    version = importlib.metadata.version("jaxlib")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(cache, "spmdsim", f"gpu-compiler-{version}-{sys.implementation.cache_tag}")

    def is_among(paths: list[str]) -> bool:
        names = ("jax-cuda12-pjrt", "jax-cuda13-pjrt")
        found = (each for name in names for each in importlib.metadata.distributions(name=name, path=paths))
        return any(each.version == version for each in found)

    if not is_among(sys.path) and is_among([folder]):
        sys.path.insert(0, folder)
    return version, folder, is_among(sys.path)


def lower(path: str, name: str, inputs: str = "", platform: str | None = None) -> dict[str, Any]:
    """Calls the function `name` of a file for a Lowered, and the function `inputs` for its arguments."""
    sys.argv = [path]
    if (folder := os.path.dirname(os.path.abspath(path))) not in sys.path:
        sys.path.insert(0, folder)
    script = sys.modules["__spmdsim_script__"] = types.ModuleType("__spmdsim_script__")
    script.__file__ = path
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(script))
    found = operator.attrgetter(name)(script)
    program = found() if callable(found) else found
    import jax  # Not before the script, which may set variables that jax reads when it is imported.

    if isinstance(program, tuple) and len(program) == 2 and callable(program[0]):
        program = _staged(*program)
    program = getattr(program, "lowered", None) or getattr(program, "traced", program)  # Flax's and Equinox's own
    if isinstance(program, jax.stages.Traced):
        program = program.lower(lowering_platforms=(platform or "cpu",))
    saved: str | bytes | None = None
    text, platforms, flags = "", [platform or "cpu"], list[tuple[str, Any]]()
    if isinstance(program, jax.stages.Lowered):
        _LOWERED.append(program)
        lowering: Any = program._lowering
        text, platforms, flags = program.as_text(debug_info=True), lowering._platforms, lowering._compiler_options_kvs
    elif isinstance(program, jax.export.Exported):
        text, platforms = program.mlir_module(), [*program.platforms]
    elif isinstance(program, str | bytes | os.PathLike):
        saved = os.fspath(program)
    elif type(program).__name__ == "Plan":
        with tempfile.TemporaryDirectory() as stages:
            program.save(os.path.join(stages, ""))
            saved = pathlib.Path(stages, "0-input.mlir").read_bytes()
    else:
        raise TypeError(f"{name} gave a {type(program).__name__}; it should return `jax.jit(f).lower(*args)`")
    return {
        "module": text,
        "saved": saved,
        "platform": min(platforms),
        "flags": {name: getattr(value, "name", value) for name, value in flags},
        "config": {name: value for name, value in jax.config.values.items() if name.endswith(("_level", "_effort"))},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "inputs": [pack(x) for x in getattr(script, inputs)()] if inputs else [],
        "devices": len(jax.devices()),
    }


def _staged(function: Any, args: Any) -> Any:
    """A plain wrapper or a bound method has the attributes of the jit inside it, but is not that jit."""
    import jax

    if isinstance(function, types.FunctionType | types.MethodType) or not hasattr(function, "lower"):
        function = jax.jit(function)
    return function.trace(*args) if hasattr(function, "trace") else function.lower(*args)


def compile_(
    reply: Callable[..., None],
    call_back: Callable[..., Any],
    module: str,
    options: dict[str, Any],
    inputs: list[Packed] | None = None,
    unsharded: bool = False,
    topology: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Compiles as `Lowered.compile` does, for the first host devices, and runs the result if there are `inputs`.

    A `topology` describes GPUs to compile for instead. All that comes of that is what the `options` have XLA dump.
    """
    import jax
    import jax.extend.backend
    import numpy as np
    from jax.experimental import topologies
    from jax.interpreters import mlir
    from jaxlib import xla_client

    for name, usual in _LEVELS.items():  # Every release of JAX reads a level's name from its own settings.
        jax.config.update(f"jax_{name}", options.pop(name, usual))
    if "lapack_" in module:  # lowering any factorisation loads LAPACK, without which its calls segfault
        jax.jit(jax.numpy.linalg.qr).lower(np.eye(2, dtype=np.float32))
    with mlir.make_ir_context():
        parsed = mlir.ir.Module.parse(module)
        if unsharded:
            _drop_shardings(parsed)
        attributes = parsed.operation.attributes
        partitions = attributes["mhlo.num_partitions"].value if "mhlo.num_partitions" in attributes else 1
        devices = (topologies.get_topology_desc(**topology).devices if topology else jax.devices())[:partitions]
        settings = jax.extend.backend.get_compile_options(
            1, partitions, np.array([[device.id for device in devices]]), env_options_overrides=options
        )
        main = next(op for op in parsed.body if op.operation.name == "func.func" and op.sym_name.value == "main")
        build = settings.executable_build_options
        build.allow_spmd_sharding_propagation_to_parameters = _left_open(main, "arg_attrs", len(main.type.inputs))
        build.allow_spmd_sharding_propagation_to_output = _left_open(main, "res_attrs", len(main.type.results))
        reply("compiling", time.time())
        client, device_list = devices[0].client, xla_client.DeviceList(tuple(devices))
        if topology:
            client.compile(parsed, device_list, settings)
            return {}
        tokens = ["token" in str(type) for type in main.type.results]
        callbacks = [] if inputs is None else _callbacks(parsed, call_back)
        executable = client.compile_and_load(parsed, device_list, settings, host_callbacks=callbacks)
    outputs = None if inputs is None else [*map(pack, _run(executable, devices, [*map(unpack, inputs)], tokens))]
    return {"hlo": "" if unsharded else executable.hlo_modules()[0].to_string(), "outputs": outputs}


def _relay_partitioning(ask: Callable[..., Any]) -> None:
    """Has XLA, and the GPU's plugin when that is loaded, put each `RELAYED` call's shardings to `ask`."""
    from jax._src.xla_bridge import register_plugin_callbacks
    from jaxlib import xla_client

    def described(shapes: Any, shardings: Any) -> list[tuple[str, tuple[int, ...], str]]:
        tiled = (xla_client.HloSharding.from_proto(sharding.to_proto()) for sharding in shardings)
        return [(shape.numpy_dtype().name, shape.dimensions(), str(each)) for shape, each in zip(shapes, tiled)]

    def partition(shapes: Any, shardings: Any, shape: Any, sharding: Any, key: bytes) -> Any:
        results = (shape.tuple_shapes(), sharding.tuple_elements()) if shape.is_tuple() else ([shape], [sharding])
        code, *texts = ask(key.decode(), described(shapes, shardings), described(*results))
        ins, outs = ([*map(xla_client.HloSharding.from_string, side)] for side in texts)
        return code, ins, xla_client.HloSharding.tuple_sharding(shape, outs) if shape.is_tuple() else outs[0]

    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=RELAYED,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=partition,
        infer_sharding_from_operands=lambda *_: None,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    register_plugin_callbacks(register)


def _left_open(main: Any, attribute: str, count: int) -> list[bool]:
    """For each argument or result, whether propagation may choose its sharding."""
    given = main.attributes[attribute] if attribute in main.attributes else [{}] * count
    names = ("sdy.sharding", "mhlo.sharding")
    return [all("?" in str(attrs[name]) for name in names if name in attrs) for attrs in given]


def _ops(module: Any) -> list[Any]:
    from jax.interpreters.mlir import ir

    ops: list[Any] = []

    def collect(op: Any) -> Any:
        ops.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    return ops


def _callbacks(module: Any, call_back: Callable[..., Any]) -> list[Callable[..., Any]]:
    """What stands in for each Python function that the module calls by its index. A print only hands on its token."""
    stand_ins: dict[int, Callable[..., Any]] = {}

    def silent(*operands: Any) -> tuple[Any, ...]:
        return tuple(token for token in operands[:1] if token is None)

    for op in _ops(module):
        if op.name == "stablehlo.custom_call" and "_python_cpu_callback" in str(op.attributes["call_target_name"]):
            index = op.attributes["mhlo.backend_config"]["index"].value
            returns_arrays = any("tensor" in str(result.type) for result in op.results)
            stand_ins[index] = functools.partial(call_back, index) if returns_arrays else silent
    return [stand_ins.get(index, silent) for index in range(max(stand_ins, default=-1) + 1)]


def _drop_shardings(module: Any) -> None:
    """Leaves the program that one device would run."""
    from jax.interpreters.mlir import ir

    for op in _ops(module):
        if op.name in _IDENTITIES:
            op.results[0].replace_all_uses_with(op.operands[0])
        if op.name in (*_IDENTITIES, "sdy.sharding_group", "sdy.mesh"):
            op.erase()
            continue
        for name in ("sdy.sharding", "mhlo.sharding", "mhlo.num_partitions"):
            if name in op.attributes:
                del op.attributes[name]
        for name in ("arg_attrs", "res_attrs"):
            if name in op.attributes:
                kept = [
                    {a.name: a.attr for a in each if not a.name.endswith(".sharding")} for each in op.attributes[name]
                ]
                op.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in kept])


class _Place(NamedTuple):
    """Which `tile` of an array a device has, which `part` of it if it is unreduced, and which `copy` of that."""

    tile: tuple[int, ...]
    part: int = 0
    copy: int = 0

    def window(self, shard_shape: Any) -> tuple[slice, ...]:
        return tuple(slice(i * size, (i + 1) * size) for i, size in zip(self.tile, shard_shape))


def _places(sharding: Any, devices: int, rank: int) -> tuple[list[int], list[_Place]]:
    """The number of tiles along each dimension, and each device's place, from XLA's OpSharding."""
    import numpy as np
    from jaxlib import xla_client

    if sharding is None or sharding.type.name != "OTHER":
        grid = np.arange(devices).reshape(*[1] * rank, devices)
        kinds = [sharding.type.name if sharding else "REPLICATED"]
    else:
        tiled = xla_client.HloSharding.from_proto(sharding)
        grid = np.reshape(tiled.tile_assignment_devices(), tiled.tile_assignment_dimensions())
        kinds = [kind.name for kind in tiled.subgroup_types()]
    places = {}
    for index, device in np.ndenumerate(grid):
        part = index[rank + kinds.index("UNREDUCED")] if "UNREDUCED" in kinds else 0
        places[int(device)] = _Place(index[:rank], part, sum(index[rank:]) - part)
    return list(grid.shape[:rank]), [places[device] for device in range(devices)]


def _run(executable: Any, devices: list[Any], inputs: list[Any], tokens: list[bool]) -> list[Any]:
    """Splits whole arrays as the executable wants them, runs it, and puts together its results but for the `tokens`."""
    import jax
    import numpy as np

    with jax.enable_x64():
        shardings = executable.get_parameter_shardings() or [None] * len(inputs)
        arguments = [
            _split(np.zeros(0, bool), None, devices) if array is None else _split(array, sharding, devices)
            for array, sharding in zip(inputs, shardings)
        ]
        results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    shardings = executable.get_output_shardings() or [None] * len(results)
    return [None if token else _join(*each) for token, *each in zip(tokens, results, shardings)]


def _split(array: Any, sharding: Any, devices: list[Any]) -> Any:
    """The executable takes each device's buffer as it comes, so the array may claim to be replicated."""
    import jax
    import numpy as np

    counts, places = _places(sharding, len(devices), array.ndim)
    shape = tuple(size // count for size, count in zip(array.shape, counts))
    shards = [np.zeros(shape, array.dtype) if place.part else array[place.window(shape)].copy() for place in places]
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("all",)), jax.P())
    return jax.make_array_from_single_device_arrays(shape, everywhere, list(map(jax.device_put, shards, devices)))


def _join(shards: list[Any], sharding: Any) -> Any:
    import numpy as np

    shards = [np.asarray(shard) for shard in shards]  # a faulty program's can have another shape than it declares
    counts, places = _places(sharding, len(shards), shards[0].ndim)
    whole = np.zeros([count * size for count, size in zip(counts, shards[0].shape)], shards[0].dtype)
    for place, shard in sorted(zip(places, shards), key=lambda pair: pair[0]):
        if not place.copy:
            window = place.window(shard.shape)
            whole[window] = whole[window] + shard if place.part else shard
    return whole


def _describe(error: BaseException, path: str | None) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    message = str(error).replace("module '__spmdsim_script__' has no attribute", "it does not define")
    return f"{type(error).__name__}: {message.strip()[:1500]}" + (f" (line {lines[-1]})" if lines else "")


def main(folder: str, *script_devices: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # One for the whole process group ends the parent, and so the pipe.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the user's file may read and print
    os.dup2(2, 1)
    pending: queue.SimpleQueue[tuple[str, dict[str, Any]]] = queue.SimpleQueue()
    answers: queue.SimpleQueue[tuple[str, tuple[str, Any]]] = queue.SimpleQueue()
    one_at_a_time = threading.Lock()

    def leave() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    def listen() -> None:
        try:
            while True:
                request = pickle.load(requests)
                (answers if request[0] == "answer" else pending).put(request)
        finally:
            leave()

    def reply(*message: Any) -> None:
        try:
            pickle.dump(message, replies, protocol=4)
            replies.flush()
        except BrokenPipeError:
            leave()

    def ask(topic: str, *question: Any) -> Any:
        with one_at_a_time:
            reply(topic, question)
            _, (verdict, answer) = answers.get()
        if verdict == "raised":
            raise RuntimeError(answer)
        return answer

    def call_back(index: int, *operands: Any) -> tuple[Any, ...]:
        return tuple(map(unpack, ask("callback", index, list(map(pack, operands)))))

    threading.Thread(target=listen, daemon=True).start()
    plugin = find_gpu_plugin()
    if script_devices:
        startup = os.path.join(os.path.dirname(os.path.realpath(__file__)), os.pardir, "frontend", "startup.py")
        runpy.run_path(startup)["choose_devices"](*map(int, script_devices))
        version = importlib.metadata.version("jax")
    else:
        version = importlib.import_module("jax").__version__
        _relay_partitioning(functools.partial(ask, "partition"))
    reply("ready", {"jax": version, "plugin": plugin})
    while True:
        action, details = pending.get()
        try:
            reply("done", lower(**details) if action == "lower" else compile_(reply, call_back, **details))
        except (Exception, SystemExit) as error:
            reply("raised", _describe(error, details.get("path")))


if __name__ == "__main__":
    if sys.path and sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # this folder's modules must not hide the user's
    main(*sys.argv[1:])
