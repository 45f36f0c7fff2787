"""XLA in a child process, because it aborts on some valid programs and hangs on others.

A `Child` starts `worker.py` on first use and again after each death. XLA has no option that stops it once it has
partitioned, which is a small part of compiling, so we watch its dump folder and stop waiting when the file is whole:

    start ── compile ──► partitioned dump ─────────────────────────► executable
                         ▲ a child for one program is killed here

Starting a child takes longer than compiling a small program. Inside `reusing()` children are kept, and one that is
still compiling is given as long as a new one would take to start. One child serves the CPU and the GPU.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from spmdsim._util import limits
from spmdsim.analysis.usage import Amount
from spmdsim.compiler.flags import checked_flags, flags_in, flags_of_environment, flags_of_jax, words_of_xla_flags
from spmdsim.errors import Error, InputError, LimitError
from spmdsim.frontend import script
from spmdsim.frontend.jax_private import PartitionCallback
from spmdsim.ir.ops import CUSTOM_PARTITIONING
from spmdsim.xla import buffers, dumps, gpu_compiler, worker

DEFAULT_DEVICES = 16
DEFAULT_TIMEOUT = 600.0

_START_TIMEOUT = 120.0
_POLL = 0.01
_BAD_FLAG = re.compile(r"(?:No such compile option|While setting option).*")

Python = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Outcome:
    """`status` is `ok`, `refused` (XLA raised), `aborted` or `timeout`, and `failure` says more.

    `seconds` is how long XLA took to get to `hlo`, and `log` is what it printed meanwhile.
    """

    status: str
    failure: str = ""
    hlo: str = ""
    outputs: list[Any] | None = None
    seconds: float = 0.0
    log: str = ""
    peak: Amount | None = None


class Lowering(NamedTuple):
    """StableHLO, the `platform` that it was lowered for, the `flags` that its script sets, and arrays to run on."""

    text: str
    platform: str
    flags: dict[str, Any]
    inputs: list[np.ndarray]
    saved: str | bytes | None
    """In place of the text, a module or a path that the script returned."""


class _Lost(Exception):
    """The child died or overran its time. The arguments are a status and a description."""


class Child:
    """One environment's XLA, with that many host `devices`.

    One that is `for_a_script` leaves it to the script to import JAX, and with 0 `devices` to say how many there are.
    """

    def __init__(self, python: Python = None, devices: int = DEFAULT_DEVICES, *, for_a_script: bool = False) -> None:
        self.python, self.devices, self.jax_version = _interpreter(python), devices, ""
        self._for_a_script = for_a_script
        self._process: subprocess.Popen[bytes] | None = None
        self._busy = False
        self._settings = _settings()
        self._callbacks: Mapping[str, PartitionCallback] = {}
        self._host_callbacks: Sequence[Callable[..., Any]] = ()

    def lower(self, path: str, name: str, timeout: float, inputs: str = "", platform: str | None = None) -> Lowering:
        """What the function `name` in a file gives there, and the arrays that `inputs` gives."""
        try:
            self._send("lower", {"path": path, "name": name, "inputs": inputs, "platform": platform})
            verdict, answer = self._wait(timeout)
        except _Lost as lost:
            raise InputError(f"Lowering {path}:{name} with {self.python} {lost.args[1]}") from None
        if verdict == "raised":
            raise InputError(f"{path}:{name} could not be lowered under jax {self.jax_version}. {answer}")
        self.devices = answer["devices"]
        set_by_script = dict(flags_in(words_of_xla_flags(answer["xla_flags"])).items() - flags_of_environment().items())
        set_by_script.pop("xla_force_host_platform_device_count", None)
        flags = set_by_script | flags_of_jax(answer["config"]) | checked_flags(answer["flags"])
        return Lowering(
            answer["module"], answer["platform"], flags, [*map(worker.unpack, answer["inputs"])], answer["saved"]
        )

    def compile(
        self,
        module: str,
        timeout: float,
        *,
        final: bool = False,
        platform: str = "cpu",
        flags: Mapping[str, Any] | None = None,
        inputs: Sequence[np.ndarray | None] | None = None,
        callbacks: Sequence[Callable[..., Any]] = (),
        unsharded: bool = False,
        quick: bool = False,
        memory: bool = False,
        partition_callbacks: Sequence[PartitionCallback] = (),
    ) -> Outcome:
        """The program right after partitioning, or the `final` one, and on the CPU its results if there are `inputs`.

        A token is None. The `callbacks` that return arrays are called here; those that only print are not called.
        `quick` spares LLVM its optimisations, which come after all that XLA itself decides. The
        `partition_callbacks` answer, here in the parent, what XLA asks about each `custom_partitioning`.
        For the `memory` that it assigns, XLA goes on until it would generate code.
        """
        partitions, on_gpu = 1 if unsharded else partitions_of(module), platform == "gpu"
        self.start(0 if on_gpu else partitions)
        if on_gpu:
            self.require_gpu_compiler()
        final = final or partitions == 1  # XLA does not run the partitioner for one device
        dumped = dumps.BEFORE_SCHEDULING if final and on_gpu else None if final else dumps.PARTITIONED
        stops_early = dumped is not None and inputs is None
        folder = self.folder / "dump"
        shutil.rmtree(folder, ignore_errors=True)
        options = _as_options(flags or {})
        if on_gpu:
            options |= _without_kernels(options, folder, final, memory)
        elif quick or stops_early or memory:
            options |= {"xla_backend_optimization_level": 0}
        if dumped or memory:
            options |= {"xla_dump_to": str(folder)} | ({"xla_dump_hlo_pass_re": dumped.passes} if dumped else {})
        self._callbacks = {callback.key: callback for callback in partition_callbacks}
        self._host_callbacks = callbacks
        if partition_callbacks:
            module = module.replace(f"custom_call @{CUSTOM_PARTITIONING}(", f"custom_call @{worker.RELAYED}(")
        request = {
            "module": module,
            "options": options,
            "inputs": None if inputs is None else [worker.pack(x) for x in inputs],
            "unsharded": unsharded,
            "topology": gpu_compiler.topology(partitions) if on_gpu else None,
        }

        def find_dump() -> tuple[str, float] | None:
            return dumps.written(folder, dumped) if dumped else None

        def has_all_dumps() -> bool:
            return bool(dumps.assigned(folder) if memory else find_dump())

        status, failure, began = "ok", "", time.time()
        try:
            self._send("compile", request)
            verdict, answer = self._wait(timeout)
            if verdict == "compiling":
                began = answer
                verdict, answer = self._wait(timeout, has_all_dumps if stops_early else None)
            if verdict == "raised":
                status, failure, answer = "refused", f"refused the program. {answer}", {}
        except _Lost as lost:
            (status, failure), answer = lost.args, {}
        if bad_flag := _BAD_FLAG.search(failure):
            raise InputError(f"XLA (jax {self.jax_version}) refuses a flag. {bad_flag[0].rstrip('.')}. Correct it.")
        hlo, ended = find_dump() or ("" if dumped else answer.get("hlo", ""), time.time())
        if stops_early and hlo:
            status, failure = "ok", ""  # whatever went wrong came after the stage that was asked for
        elif dumped and not (hlo or failure):
            status, failure = "refused", f"did not dump the program at {dumped.passes}. Is that pass disabled?"
        outputs = None if answer.get("outputs") is None else [worker.unpack(x) for x in answer["outputs"]]
        failure = failure and f"XLA{' for GPU' * on_gpu} (jax {self.jax_version}) {failure}"
        assigned = dumps.assigned(folder) if memory else None
        peak = buffers.peak_beside(assigned, platform) if assigned else None
        return Outcome(status, failure, hlo, outputs, max(ended - began, 0.0), self._log(), peak)

    def require_gpu_compiler(self) -> None:
        self.start()
        gpu_compiler.require(self.plugin, None if self.python == sys.executable else self.python)

    def close(self) -> None:
        if self._process:
            self._finalizer()
        self._process, self._busy = None, False

    def start(self, devices: int = 0) -> None:
        """Leaves a live, idle child with enough devices."""
        if max(devices, self.devices) > limits.HOST_DEVICES:
            raise LimitError(
                f"XLA needs a host device for each of the {max(devices, self.devices):,} partitions, and the limit is "
                f"{limits.HOST_DEVICES:,}. Observe the program on a smaller mesh, or predict it."
            )
        if self._busy:
            with contextlib.suppress(_Lost):
                self._wait(self._start_seconds)
        is_alive = self._process and self._process.poll() is None
        if not is_alive or devices > self.devices or self._settings != _settings():
            self.close()
            self.devices = max(self.devices, devices)
            self._start()

    def _start(self) -> None:
        began, self._settings = time.monotonic(), _settings()
        self.folder, self._log_start = Path(tempfile.mkdtemp(prefix="spmdsim-xla-")), 0
        try:
            with open(self.folder / "log", "ab") as log:
                command, pipe = [self.python, worker.__file__, str(self.folder)], subprocess.PIPE
                command += [str(self.devices), str(script.DEFAULT_DEVICES)] * self._for_a_script
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=_environment(self.devices))
        except OSError as error:
            shutil.rmtree(self.folder)
            raise InputError(f"{self.python} cannot be run: {error.strerror}. Name a Python that has jax.") from None
        self._process, self._finalizer = process, weakref.finalize(self, _end, process, self.folder)
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(process.stdout, self._replies), daemon=True).start()
        try:
            _, ready = self._wait(_START_TIMEOUT)
        except _Lost as lost:
            self.close()
            raise InputError(f"{self.python} {lost.args[1]}\nName a Python that has jax installed.") from None
        self.jax_version, self.plugin = ready["jax"], gpu_compiler.Plugin(*ready["plugin"])
        self._start_seconds = time.monotonic() - began

    def _send(self, action: str, details: dict[str, Any]) -> None:
        self.start()
        self._busy, self._log_start = True, (self.folder / "log").stat().st_size
        self._write((action, details))

    def _write(self, message: tuple[str, Any]) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):  # a child that has just died is noticed when we wait for it
            pickle.dump(message, self._process.stdin, protocol=4)
            self._process.stdin.flush()

    def _partition(self, key: str, operands: Sequence[Any], results: Sequence[Any]) -> tuple[str, Any]:
        try:
            return "done", self._callbacks[key].partition(operands, results)
        except Exception as error:
            return "raised", f"A partition function failed. {type(error).__name__}: {error}"

    def _call_back(self, index: int, operands: Sequence[worker.Packed]) -> tuple[str, Any]:
        try:
            results = self._host_callbacks[index](*map(worker.unpack, operands))
            return "done", [worker.pack(x if x is None else np.asarray(x)) for x in results]
        except Exception as error:
            return "raised", f"A callback failed. {type(error).__name__}: {error}"

    def _wait(self, timeout: float, find_dump: Callable[[], object] | None = None) -> tuple[str, Any]:
        """The next reply, unless the dump is found first."""
        assert self._process
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                verdict, answer = self._replies.get(timeout=min(left, _POLL if find_dump else 60))
            except queue.Empty:
                if find_dump and find_dump():
                    return "dumped", {}
                continue
            if verdict in ("partition", "callback"):
                self._write(
                    ("answer", self._partition(*answer) if verdict == "partition" else self._call_back(*answer))
                )
                continue
            self._busy = verdict == "compiling"
            if verdict == "closed":
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
                self._process.kill()
                raise _Lost("aborted", f"{_cause_of_death(self._process.wait())}. {_last_words(self._log())}".strip())
            return verdict, answer
        self._busy = False
        self._process.kill()
        self._process.wait()
        raise _Lost("timeout", f"was still at work after {timeout:g} s, and was stopped. Allow it more time.")

    def _log(self) -> str:
        with open(self.folder / "log", "rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")


def partitions_of(module: str) -> int:
    found = re.search(r"mhlo\.num_partitions = (\d+)", module)
    return int(found[1]) if found else 1


def _interpreter(python: Python) -> str:
    """An interpreter given by its path, its name or its environment's folder. Links are kept: they pick the venv."""
    if python is None:
        return sys.executable
    if not isinstance(python, str | os.PathLike):
        raise InputError(f"python is {python!r}. Give the path of an interpreter or of an environment.")
    given = os.path.expanduser(python)
    for candidate in (given, os.path.join(given, "bin", "python"), os.path.join(given, "Scripts", "python.exe")):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise InputError(f"There is no Python at {given}. Name an interpreter, or the folder of an environment with jax.")


def _as_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """XLA reads numbers from text, but not `true` and `false`. Where it dumps is for us to say."""
    truths = {"true": True, "false": False}
    options = {name: truths.get(str(value), value) for name, value in flags.items() if not name.startswith("xla_dump_")}
    return options | {name: float(value) for name, value in options.items() if name.endswith("_effort")}


def _without_kernels(options: Mapping[str, Any], folder: Path, final: bool, memory: bool) -> dict[str, Any]:
    """Options that keep the GPU's compiler from choosing and generating kernels, which is most of its work.

    It can be told to stop once it has layouts. After the last of its HLO passes it can only be made to fail, by having
    it save its choices of kernels to a path that is a folder.
    """
    disabled = {**flags_of_environment(), **options}.get("xla_disable_hlo_passes")
    stop = {"xla_gpu_dump_autotune_results_to": str(folder)} if final else {"xla_early_exit_with_layouts": True}
    remat = None if jax.config.values.get("jax_compiler_enable_remat_pass", True) else "rematerialization"
    passes = {"xla_disable_hlo_passes": ",".join(filter(None, [disabled, remat, *gpu_compiler.KERNEL_CHOOSERS]))}
    return passes if memory else passes | stop


def _settings() -> dict[str, str]:
    """A child that was started under other settings than these would answer for another XLA."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(("XLA_", "JAX_"))}
    return variables | {"XLA_FLAGS": " ".join(words_of_xla_flags())}


def _environment(devices: int) -> dict[str, str]:
    """The user's own XLA flags carry over, since they can change its decisions."""
    return {
        **os.environ,
        **({"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {}),
        "XLA_FLAGS": " ".join(_quoted(word) for word in words_of_xla_flags() if not word.startswith("--xla_dump_")),
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TF_CPP_MIN_LOG_LEVEL": "1",
    }


def _quoted(flag: str) -> str:
    name, _, value = flag.partition("=")
    return f"{name}={json.dumps(value, ensure_ascii=False)}" if re.search(r"""[\s'"]""", value) else flag


def _relay(pipe: IO[bytes], replies: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with pipe, contextlib.suppress(Exception):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(("closed", None))


def _end(process: subprocess.Popen[bytes], folder: Path) -> None:
    process.kill()
    process.wait()
    with contextlib.suppress(OSError):
        assert process.stdin
        process.stdin.close()
    shutil.rmtree(folder, ignore_errors=True)


def _cause_of_death(code: int) -> str:
    names = {-int(number): number.name for number in signal.Signals}
    return f"was killed by {names[code]}" if code in names else f"exited with status {code}"


def _last_words(log: str) -> str:
    """The failed check, if there was one: it is followed by a long trace of addresses."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    fatal = [found[1] for line in lines if (found := re.match(r"F\d{4} [\d:.]+ +\d+ (.*)", line))]
    return (fatal[0] if fatal else lines[-1] if lines else "")[:500]


class Pool:
    """Children that outlive one use: one for each interpreter."""

    def __init__(self) -> None:
        self.children: dict[str, Child] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _POOL.set(self)
        try:
            yield
        finally:
            _POOL.reset(token)

    def close(self) -> None:
        while self.children:
            self.children.popitem()[1].close()


_POOL: ContextVar[Pool | None] = ContextVar("spmdsim_xla_pool", default=None)


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """Within this block, `observe` and `compare` keep their child process from one program to the next."""
    with contextlib.closing(Pool()) as own, (_POOL.get() or own).in_use():
        yield


@contextlib.contextmanager
def borrow(python: Python = None) -> Iterator[Child]:
    """The pool's child if there is a pool."""
    child, pool = Child(python), _POOL.get()
    child = pool.children.pop(child.python, child) if pool else child
    try:
        yield child
    except BaseException as error:
        pool = pool if isinstance(error, Error) else None  # any other may have come in the middle of a request
        raise
    finally:
        if not pool or pool.children.setdefault(child.python, child) is not child:
            child.close()
