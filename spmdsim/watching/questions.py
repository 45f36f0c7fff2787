"""What a script that really runs asks about its machine.

    attention = "cudnn" if jax.default_backend() == "gpu" else "xla"
    batch = args.batch_per_host * jax.process_count()

If the target would have answered otherwise, the script may have built another program than it would there. Only its
own code counts: libraries ask all the time, to choose how to save a file or to word a warning.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from spmdsim._util.settings import settings
from spmdsim.records.source import Frame, Source
from spmdsim.watching.patches import Patches

_PLATFORM, _HOSTS = "its platform", "its number of hosts"


class Questions:
    def __init__(self) -> None:
        self._asked: dict[str, Source] = {}
        self._packages = settings().packages

    def listen(self, patches: Patches) -> None:
        import jax
        from jaxlib.xla_client import Client

        about_hosts = "process_count", "local_device_count", "local_devices", "make_array_from_process_local_data"
        for topic, names in {_PLATFORM: ("default_backend",), _HOSTS: about_hosts}.items():
            for name in names:
                patches.replace(jax, name, self._noting(topic, getattr(jax, name)))
        for owner, name in ((jax.Device, "platform"), (jax.Device, "device_kind"), (Client, "platform")):
            patches.replace(owner, name, property(self._noting(_PLATFORM, getattr(owner, name).__get__)))

    def _noting(self, topic: str, answer: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_answer(*args: Any, **kwargs: Any) -> Any:
            if topic not in self._asked:
                caller = sys._getframe(1)
                source = Source((Frame(caller.f_code.co_filename, caller.f_lineno).claimed_by(self._packages),))
                if source.own_frames:
                    self._asked[topic] = source
            return answer(*args, **kwargs)

        return note_and_answer

    def warning(self, target: Any) -> str | None:
        """If the script has been told something that is not so on the target."""
        if not self._asked or target is None:
            return None
        import jax

        from spmdsim.cost import targets
        from spmdsim.cost.hosts import devices_per_host

        chip, devices = targets.load(target), jax.device_count()
        told = {_PLATFORM: jax.default_backend(), _HOSTS: jax.process_count()}
        there = {_PLATFORM: chip.platform, _HOSTS: -(-devices // devices_per_host(chip, devices))}
        wrong = [
            f"At {source} the script asked for {topic}, which is {told[topic]} here and {there[topic]} on {chip.name}."
            for topic, source in self._asked.items()
            if told[topic] != there[topic]
        ]
        advice = "So this may be the price of the wrong program. With --dry-run the script sees the target."
        return " ".join([*wrong, advice]) if wrong else None
