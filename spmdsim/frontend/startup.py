"""Steps in while a user's script starts JAX, without changing the order in which it does so.

    import os
    os.environ["JAX_ENABLE_X64"] = "1"                    # heeded only if jax is not imported yet
    import jax
    jax.config.update("jax_num_cpu_devices", 8)           # heeded only if no back end has started yet

So we neither import jax nor ask for a device before the script does. We wait for each of the two moments instead.
This file imports nothing of spmdsim, so that a child process with another jax can run it too.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

_COUNT_FLAG = "--xla_force_host_platform_device_count"


def choose_devices(wanted: int | None, default: int | None = None) -> None:
    """JAX will start with the `wanted` host devices; else with as many as are asked for by then; else the `default`.

    Where there is any such number, they are its default devices, and it leaves a GPU alone.
    """

    def choose() -> None:
        import jax

        is_chosen = jax.config.values["jax_num_cpu_devices"] >= 0 or _COUNT_FLAG in os.environ.get("XLA_FLAGS", "")
        if count := wanted or (None if is_chosen else default):
            jax.config.update("jax_num_cpu_devices", count)
        if count or is_chosen:
            jax.config.update("jax_platforms", "cpu")

    after_importing("jax", lambda: _before_back_ends_start(choose))


def has_started() -> bool:
    return "jax" in sys.modules and bool(sys.modules["jax._src.xla_bridge"].backends_are_initialized())


def _before_back_ends_start(action: Callable[[], None]) -> None:
    """Looking for plugins is the first thing that JAX does then."""
    from jax._src import xla_bridge

    discover = xla_bridge._discover_and_register_pjrt_plugins

    def act_and_discover() -> None:
        xla_bridge._discover_and_register_pjrt_plugins = discover
        if not has_started():
            action()
        discover()

    xla_bridge._discover_and_register_pjrt_plugins = act_and_discover


def after_importing(module: str, action: Callable[[], object]) -> Callable[[], None]:
    """Calls `action` as soon as somebody has imported the module, which may be now. Returns what calls that off."""
    finder = _Finder(module, action)
    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
    return finder.leave


class _Finder:
    """Finds a module as the other finders would, and adds `action` to its loading."""

    def __init__(self, module: str, action: Callable[[], object]) -> None:
        self._module, self._action, self._is_finding = module, action, False

    def leave(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._module or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if self in sys.meta_path:
                    self.leave()
                    self._action()

            spec.loader.exec_module = execute_and_act
        return spec
