"""Predict, explain and verify the collectives that XLA's SPMD partitioner inserts, without compiling.

    plan = spmdsim.predict(f, *args)
    print(plan)

The names in `__all__` are the public interface. Each is imported on first use, so `import spmdsim` is instant.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from spmdsim._util.notebook import Displayable
from spmdsim.errors import DeadlockError, Error, InputError, LimitError, RunError, UnsupportedError

if TYPE_CHECKING:
    from spmdsim import plots, teach, testing
    from spmdsim.choosing import advise, sweep
    from spmdsim.plan import Plan, predict
    from spmdsim.records.collective import Collective
    from spmdsim.records.trace import Trace
    from spmdsim.runtime.host_devices import force_host_devices
    from spmdsim.search.sweep.sweeping import mesh_shapes
    from spmdsim.verify import Verdict
    from spmdsim.verify.running import execute
    from spmdsim.watching.block import watch
    from spmdsim.xla import compare, diff, observe, read_profile

__version__ = "0.1.0"
__all__ = [
    "Collective",
    "DeadlockError",
    "Error",
    "InputError",
    "LimitError",
    "Plan",
    "RunError",
    "Trace",
    "UnsupportedError",
    "Verdict",
    "advise",
    "compare",
    "diff",
    "execute",
    "force_host_devices",
    "mesh_shapes",
    "observe",
    "plots",
    "predict",
    "read_profile",
    "sweep",
    "teach",
    "testing",
    "watch",
]

_HOMES = {
    "Collective": "records.collective",
    "Plan": "plan",
    "Trace": "records.trace",
    "Verdict": "verify",
    "advise": "choosing",
    "compare": "xla",
    "diff": "xla",
    "execute": "verify.running",
    "force_host_devices": "runtime.host_devices",
    "mesh_shapes": "search.sweep.sweeping",
    "observe": "xla",
    "predict": "plan",
    "read_profile": "xla",
    "sweep": "choosing",
    "watch": "watching.block",
}


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "xla"):
        raise AttributeError(f"module 'spmdsim' has no attribute {name!r}")
    module = importlib.import_module(f"spmdsim.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _render(record: object) -> str | None:
    from spmdsim.report import display

    return display.html(record)


Displayable._renderer = _render
if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):  # a plan's shardings are JAX's own
    _html = _shell.display_formatter.formatters["text/html"]
    _html.deferred_printers.setdefault(("jax.sharding", "NamedSharding"), _render)
