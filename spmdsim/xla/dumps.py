"""Finds a program's HLO in a folder that `--xla_dump_to` filled.

    module_0007.jit_step.before_optimizations.txt                                     names the mesh
    module_0007.jit_step.0004.spmd-partitioning.after_spmd-partitioning.before_….txt  stage "partitioned"
    module_0007.jit_step.sm_9.0_gpu_after_optimizations.txt                           stage "final"

The second is there only if `--xla_dump_hlo_pass_re` asked for it. JAX compiles many small modules besides the
user's, so of several we take the one that communicates, and ask if that leaves a choice.

XLA does not empty the folder, and each run numbers its modules from the start. So a file that is older than its
module's `before_optimizations` is an earlier run's, and so is every module from before the numbers last started again.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from spmdsim._util import files
from spmdsim.errors import InputError
from spmdsim.frontend.folders import dumps_in

_MODULE = re.compile(r"(?:\d+\.)?(module_\d+\.[^.]+)\.")
_STAGES = {
    "partitioned": re.compile(r"\.after_[\w-]*spmd[-_]partition(?:ing|er)\.before_.*\.txt$"),
    "final": re.compile(r"after_optimizations\.txt$"),
}
_COMMUNICATES = re.compile(r"replica_groups=|source_target_pairs=")
_SEVERAL_DEVICES = re.compile(r"(?:num_partitions|replica_count)=(?!1\b)|\{devices=")
_LAST = "-memory-usage-report.txt"
_SAME_RUN = 0.2  # Seconds. No process starts as quickly, and a copy of the folder may write its files in any order.


class Point(NamedTuple):
    """A place in XLA's pipeline: the `passes` to have it dump, and the `files` that then hold the program there."""

    passes: str
    files: str


PARTITIONED = Point("spmd-partitioning", "*after_*spmd-partitioning.*.txt")
BEFORE_SCHEDULING = Point("async-collective-creator", "*before_async-collective-creator.txt")
"""On a GPU the collectives are final here. What follows splits each into a start and a done, and orders them."""


def written(folder: Path, point: Point) -> tuple[str, float] | None:
    """The program that XLA is compiling into an empty `folder`, and when it was written. None until it is whole.

    XLA may compile a callee as a module of its own, and finish that sooner. The program's has the lowest number.
    """
    first = min(map(_module_number, folder.glob("*module_*.txt")), default=None)
    for path in sorted(path for path in folder.glob(point.files) if _module_number(path) == first):
        if _is_whole(text := path.read_text(encoding="utf-8", errors="replace")):
            return text, path.stat().st_mtime
    return None


def assigned(folder: Path) -> Path | None:
    """The final program that XLA is compiling into an empty `folder`, once all about its buffers is written too."""
    first = min(map(_module_number, folder.glob("*module_*.txt")), default=None)
    reports = (path for path in folder.glob(f"*after_optimizations{_LAST}") if _module_number(path) == first)
    return next((path.with_name(path.name.replace(_LAST, ".txt")) for path in reports), None)


def _module_number(path: Path) -> int:
    return int(path.name.partition("module_")[2].partition(".")[0])


def _is_whole(text: str) -> bool:
    """The entry comes last."""
    return "\nENTRY " in text and text.rstrip().endswith("\n}")


class Dump(NamedTuple):
    """`original` is the same `module` as XLA received it, or empty. `platform` is empty if the folder does not say."""

    path: Path
    module: str
    stage: str
    original: str
    platform: str
    final: Path | None


@dataclass(eq=False)
class _Module:
    """The files of one compilation, with when each was written. `name` is like `module_0007.jit_step`,
    after its subfolder if it lies in one.
    """

    name: str
    written: dict[Path, float] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return _module_number(Path(self.name))

    @property
    def function(self) -> str:
        return Path(self.name).name.partition(".")[2]

    @cached_property
    def original(self) -> Path | None:
        originals = (path for path in self.written if path.name.endswith("before_optimizations.txt"))
        return max(originals, key=self.written.__getitem__, default=None)

    @property
    def began(self) -> float:
        return self.written[self.original] if self.original else max(self.written.values())

    def file(self, stage: str, *, of_any_run: bool = False) -> Path | None:
        since = self.began - _SAME_RUN if self.original and not of_any_run else 0
        found = [path for path, time in self.written.items() if time >= since and _STAGES[stage].search(path.name)]
        return found[-1] if found else None

    @property
    def stages(self) -> dict[str, Path]:
        return {stage: path for stage in _STAGES if (path := self.file(stage))}

    @cached_property
    def _text(self) -> str:
        return _read(next(iter(self.stages.values()), self.original or next(iter(self.written))))

    @property
    def contents(self) -> tuple[str, str]:
        return Path(self.name).name, self._text

    @property
    def has_several_devices(self) -> bool:
        return bool(_SEVERAL_DEVICES.search(self._text))

    @property
    def may_communicate(self) -> bool:
        """One whose compilation was cut short may have been about to."""
        if self.stages and _is_whole(self._text):
            return bool(_COMMUNICATES.search(self._text))
        return self.has_several_devices or bool(_COMMUNICATES.search(self._text))


def holds_output(folder: Path) -> bool:
    return any(stage.search(path.name) for path in dumps_in(folder, "*.txt") for stage in _STAGES.values())


def find(folder: Path, stage: str | None, wanted: str | None) -> Dump:
    """With no `stage` asked for, the partitioned program if it was dumped, or else the final one."""
    module = _choose(_modules_in(folder), wanted, folder)
    stages = module.stages
    stage = stage or next(iter(stages), "final")
    if stage not in stages:
        advice = "add --xla_dump_hlo_pass_re=spmd-partitioning" if stage == "partitioned" else "let the compiler finish"
        stale = ", but for one that an earlier run left" if module.file(stage, of_any_run=True) else ""
        advice = f"Ask for the other stage, or {advice}" if stages else "Its compilation was cut short: run it again"
        raise InputError(f"{folder} has no {stage} program for {module.name}{stale}. {advice}.")
    platform = re.search(r"(cpu|gpu|tpu)_after_optimizations", stages.get("final", Path()).name)
    original = _read(module.original) if module.original else ""
    return Dump(stages[stage], module.name, stage, original, platform[1] if platform else "", stages.get("final"))


def _modules_in(folder: Path) -> list[_Module]:
    modules: dict[str, _Module] = {}
    for path in dumps_in(folder, "*.txt"):
        if found := _MODULE.match(path.name):
            name = path.with_name(found[1]).relative_to(folder).as_posix()
            modules.setdefault(name, _Module(name)).written[path] = path.stat().st_mtime
    if not modules:
        raise InputError(
            f"{folder} holds no HLO that XLA dumped. Run the program with XLA_FLAGS='--xla_dump_to={folder} "
            "--xla_dump_hlo_pass_re=spmd-partitioning', and without JAX's compilation cache."
        )
    return list(modules.values())


def _of_the_last_run(modules: list[_Module]) -> list[_Module]:
    """A module with no `before_optimizations` was picked out by somebody, and its time says nothing."""
    run: list[_Module] = []
    for module in sorted((module for module in modules if module.original), key=lambda module: module.began):
        is_restart = run and module.number <= run[-1].number and module.began > run[-1].began + _SAME_RUN
        run = [module] if is_restart else [*run, module]
    return [module for module in modules if module in run or not module.original]


def _choose(modules: list[_Module], wanted: str | None, folder: Path) -> _Module:
    if named_in_full := [module for module in modules if module.name == wanted]:
        return named_in_full[0]
    subfolders = {Path(module.name).parent for module in modules}
    current = [m for each in subfolders for m in _of_the_last_run([m for m in modules if Path(m.name).parent == each])]
    if wanted:
        exact = [module for module in modules if {wanted, f"jit_{wanted}"} & {*Path(module.name).name.split(".")}]
        if not (fitting := exact or [module for module in modules if wanted in module.name]):
            raise InputError(f"{folder} has no module called {wanted}. Choose from {_listed(modules)}.")
    else:
        fitting = [module for module in modules if module.has_several_devices or module.may_communicate] or modules
    if not (chosen := [module for module in fitting if module in current]):
        raise InputError(
            f"In {folder}, an earlier run left {_listed(fitting)}. Empty the folder and run the program again, "
            "or give that whole name with module= or --module."
        )
    if not wanted and (functions := {module.function for module in chosen if module.may_communicate}):
        chosen = [module for module in chosen if module.function in functions]
    chosen = list({module.contents: module for module in chosen}.values())  # Each host dumps the same.
    if len(chosen) > 1:
        raise InputError(f"{folder} holds several programs: {_listed(chosen)}. Name one with module= or --module.")
    return chosen[0]


def _listed(modules: list[_Module]) -> str:
    names = [module.name for module in modules]
    return ", ".join(names[-12:]) + (f" and {len(names) - 12} earlier ones" if len(names) > 12 else "")


def _read(path: Path) -> str:
    return files.decode(files.read_bytes(path))
