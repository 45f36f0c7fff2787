"""The programs in a profile, with what the first device launched for each. Every back end writes that differently.

GPU    a line for each stream. A kernel names its program, but not which call of it
TPU    the line "XLA Modules" has a span for each call, and "XLA Ops" has the ops within them
CPU    ops lie on the host's threads, and each names its program, its call and its device
"""

from __future__ import annotations

import bisect
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from spmdsim._util import files
from spmdsim.errors import Error, InputError
from spmdsim.frontend import child
from spmdsim.frontend.hlo import module_proto
from spmdsim.xla.profile import xplane
from spmdsim.xla.profile.xplane import Plane, Span

_SUFFIX = ".xplane.pb"
_PLACES = (f"*{_SUFFIX}", f"*/*{_SUFFIX}", f"profile/*/*{_SUFFIX}", f"plugins/profile/*/*{_SUFFIX}")


@dataclass
class Program:
    """`spans` are in order of their start. Their stats have `hlo_op` and, except on a GPU, `run_id`."""

    path: Path
    name: str
    platform: str
    chip: str
    hlo_proto: bytes
    spans: list[Span]
    others: Sequence[str] = ()
    """The names of the other programs that ran."""

    @functools.cached_property
    def hlo(self) -> str:
        if not (proto := module_proto(self.hlo_proto)):
            advice = "Profile again, and leave the option enable_hlo_proto on."
            raise InputError(f"{self.path} does not hold the HLO of {self.name}, or it is damaged. {advice}")
        try:
            return child.hlo_to_text(proto, "compiled")
        except Error as error:
            raise type(error)(f"{self.path}: {error}") from None


def holds_profile(path: Path) -> bool:
    """By its name. A folder that also has XLA's dumps counts as one of dumps."""
    if os.path.isdir(path):
        return bool(_newest(path)) and not any(path.glob("module_*"))
    return path.name.endswith((_SUFFIX, ".trace.json.gz"))


def program_in(path: Path, name: str | None = None) -> Program:
    """The one with that name, or else the one that took longest."""
    if os.path.isdir(path):
        if not (newest := _newest(path)):
            raise InputError(
                f"There is no {_SUFFIX} file in {path}. Give the folder that jax.profiler.trace was given."
            )
        path = newest
    elif path.name.endswith((".json", ".json.gz")):
        raise InputError(f"{path} is a trace for viewing, with no HLO. Give the {_SUFFIX} file beside it.")
    data = files.read_bytes(path)
    try:
        found = _programs(path, xplane.planes(data))
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None
    names = list(dict.fromkeys(program.name for program in found))
    if not found:
        advice = "If the file is whole, call block_until_ready() on a jitted function's result before the trace ends."
        raise InputError(f"No program of XLA's runs in {path}. {advice}")
    for program in found:
        if name is None or program.name in (name, f"jit_{name}"):
            program.others = [other for other in names if other != program.name]
            return program
    raise InputError(f"No program called {name} runs in {path}. Choose from {', '.join(names)}.")


def _newest(folder: Path) -> Path | None:
    """The first host's file of the last trace. Each trace has a folder that is named by its time."""
    found = next(filter(None, (sorted(folder.glob(place)) for place in _PLACES)), [])
    return max(found, key=lambda path: path.parent, default=None)


def _programs(path: Path, planes: Sequence[Plane]) -> list[Program]:
    """The one that took longest comes first."""
    protos = {
        name: stats["Hlo Proto"]
        for plane in planes
        if plane.name == "/host:metadata"
        for name, stats in plane.kinds.values()
        if isinstance(stats.get("Hlo Proto"), bytes)
    }
    devices = [plane for plane in planes if re.fullmatch(r"/device:[GT]PU:\d+", plane.name)]
    for plane in [*devices, *(plane for plane in planes if plane.name == "/host:CPU")]:
        platform = plane.name.split(":")[1].lower()
        chip = str(plane.stats.get("gpu_device_name") or plane.stats.get("device_type_string") or platform.upper())
        found: dict[str, list[Span]] = defaultdict(list)
        for program, span in _on_a_tpu(plane) if platform == "tpu" else _named_by_stats(plane):
            found[program].append(span)
        if found:
            longest = sorted(found.items(), key=lambda item: -sum(span.seconds for span in item[1]))
            return [
                Program(path, name.rpartition("(")[0], platform, chip, protos.get(name, b""), sorted(spans, key=_start))
                for name, spans in longest
            ]
    return []


def _named_by_stats(plane: Plane) -> Iterator[tuple[str, Span]]:
    spans = [span for span in plane.spans("Stream" if "GPU" in plane.name else "") if "hlo_op" in span.stats]
    first = min((str(span.stats.get("device_ordinal")) for span in spans), default="")
    for span in spans:
        if str(span.stats.get("device_ordinal")) == first:
            yield f"{span.stats.get('hlo_module')}({span.stats.get('program_id')})", span


def _on_a_tpu(plane: Plane) -> Iterator[tuple[str, Span]]:
    calls = sorted(plane.spans("XLA Modules"), key=_start)
    for span in plane.spans("XLA Ops") if calls else ():
        number = max(bisect.bisect(calls, span.start, key=_start) - 1, 0)
        if calls[number].start <= span.start <= calls[number].end:
            span.stats.update(hlo_op=span.name.partition(" ")[0].lstrip("%"), run_id=number)
            yield calls[number].name, span


def _start(span: Span) -> float:
    return span.start
