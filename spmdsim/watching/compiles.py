"""The moment at which JAX hands a lowered program to XLA, which every watch listens for.

A watch may start in the middle of any import that imports jax, one of spmdsim's too, so this file imports little.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from spmdsim._util import jax_version
from spmdsim._util.jax_version import relying_on_jax
from spmdsim._util.settings import settings
from spmdsim._util.terminal import one_line
from spmdsim.records.source import Frame, Source
from spmdsim.watching.patches import Patches

_CONSTANTS = 1 << 16  # The elements of a larger one do not tell two programs apart.
_CONTROL_FLOW = ("scan", "while", "cond")


class Call(NamedTuple):
    """Where a program was called."""

    name: str
    source: Source

    def __str__(self) -> str:
        return one_line(self.name) + (f", called at {self.source}" if self.source.stack else "")


def source_of(frame: FrameType | None = None) -> Source:
    """The place in the watched code that has led to this frame, or to the present one."""
    packages = settings().packages
    walk = traceback.walk_stack(frame or sys._getframe())
    frames = (Frame(each.f_code.co_filename, line, each.f_code.co_qualname) for each, line in walk)
    return Source(tuple(each.claimed_by(packages) for each in frames if not each.is_spmdsim))


class Compile(NamedTuple):
    """A program that JAX is about to compile, or to take from its caches."""

    computation: Any
    """The same object each time that the program comes by."""
    options: Mapping[str, Any]
    """Those that were given to `Lowered.compile`."""
    caller: FrameType

    @property
    @relying_on_jax()
    def name(self) -> str:
        return str(self.computation._name).removeprefix("jit(").removesuffix(")")

    @property
    def call(self) -> Call:
        return Call(self.name, source_of(self.caller))

    @property
    @relying_on_jax()
    def devices(self) -> int:
        return int(self.computation.compile_args["num_devices"])

    @property
    @relying_on_jax()
    def flags(self) -> tuple[tuple[str, Any], ...]:
        """The `options`, after those that were given to `jax.jit`."""
        return *self.computation._compiler_options_kvs, *self.options.items()

    @property
    @relying_on_jax()
    def is_eager(self) -> bool:
        """Whether it is one of JAX's own functions, called outside any jit. A loop holds the user's code."""
        import jax

        if self.name == "<unnamed function>":  # A `shard_map` outside any jit makes one of those for each op.
            return any(frame.f_code.co_name == "_shard_map_impl" for frame, _ in traceback.walk_stack(self.caller))
        file = self.computation.compile_args["all_args_info"].debug_info.func_filename or ""
        return file.startswith(os.path.dirname(jax.__file__) + os.sep) and self.name not in _CONTROL_FLOW

    @property
    def is_ahead_of_time(self) -> bool:
        """Whether `Lowered.compile` asks for it, so that no call follows at once."""
        return self.caller.f_code.co_qualname == "Lowered.compile"

    @property
    def identity(self) -> tuple[bytes, str]:
        """A function that is jitted anew on each call is compiled each time, but it is one program."""
        if self.computation not in _fingerprints:
            text = self.computation.stablehlo().operation.get_asm(binary=True, large_elements_limit=_CONSTANTS)
            _fingerprints[self.computation] = hashlib.sha256(text).digest()
        return _fingerprints[self.computation], repr(self.flags)

    @relying_on_jax()
    def lowered(self) -> Any:
        """A call makes no `Lowered`, but its frame has the pytrees. Under a transformation the arrays are flat."""
        import jax
        from jax._src.stages import make_args_info

        if self.is_ahead_of_time:
            return self.caller.f_locals["self"]
        facts, call = self.computation.compile_args, self.caller.f_back
        if call and call.f_code.co_name == "_run_python_pjit" and not call.f_locals["p"].consts:
            in_tree, out_tree = call.f_locals["p"].in_tree, call.f_locals["p"].out_tree
        else:
            written = sum(place is not None for place in facts["mut"].out_mut) if facts["mut"] else 0
            in_tree = jax.tree.structure(((0,) * len(self.caller.f_locals["args"]), {}))
            out_tree = jax.tree.structure((0,) * (len(facts["global_out_avals"]) - written))
        types = map(jax.typeof, self.caller.f_locals["args"])
        return jax.stages.Lowered(self.computation, make_args_info(in_tree, [*types], ()), out_tree)


_fingerprints: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_listeners: list[Callable[[Compile], None]] = []
_hook, _lock = Patches(), threading.Lock()


@contextlib.contextmanager
def listening(listener: Callable[[Compile], None]) -> Iterator[None]:
    """Calls it before each compile. All listeners share one patch, so that each sees JAX's own frame as the caller."""
    jax_version.check()
    with _lock, relying_on_jax():
        if not _listeners:
            _step_in(_hook)
        _listeners.append(listener)
    try:
        with relying_on_jax():
            from jaxlib import _jax

            _jax.PjitFunctionCache.clear_all()  # So each jitted function's next call goes through Python.
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _hook.close()


def _step_in(patches: Patches) -> None:
    from jax._src import pmap
    from jax._src.interpreters.pxla import MeshComputation

    compile = MeshComputation.compile

    def tell_and_compile(self: Any, compiler_options: Any = None, **others: Any) -> Any:
        for listener in tuple(_listeners):
            listener(Compile(self, compiler_options or {}, sys._getframe(1)))
        return compile(self, compiler_options, **others)

    patches.replace(MeshComputation, "compile", tell_and_compile)

    @patches.around(pmap, "shard_map")
    def named_after_the_users_function(shard_map: Any, wrapper: Any, **options: Any) -> Any:
        """JAX calls every pmap `_fun`."""
        with relying_on_jax():
            function = inspect.getclosurevars(wrapper).nonlocals["fun"]
            function = getattr(function, "f", function) if hasattr(function, "call_wrapped") else function
        while hasattr(function, "func"):  # a partial
            function = function.func
        wrapper.__name__ = getattr(function, "__name__", "pmap")
        wrapper.__wrapped__, wrapper.__signature__ = function, inspect.signature(wrapper)
        return shard_map(wrapper, **options)

    pmap._cached_shard_map.cache_clear()
