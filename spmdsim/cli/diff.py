"""spmdsim diff: what changed between programs, dumps, saved files, platforms or environments.

It exits with 1 if a collective did, or the step or the peak beyond the tolerance, or if that cannot be told.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from spmdsim.cli import common
from spmdsim.cli.observe import add_compiler_arguments, add_mesh_argument, add_xla_arguments, compiler_of, subject_of
from spmdsim.errors import InputError
from spmdsim.frontend.script import Script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "programs", nargs="+", metavar="PROGRAM", help="programs, HLO files, dump folders, saved .json or snapshots"
    )
    parser.add_argument("--xla", action="store_true", help="observe XLA on the programs instead of predicting them")
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="PATH",
        help="observe this environment's XLA; given once with one program, it is set against the current environment's",
    )
    parser.add_argument(
        "--tolerance", type=float, default=0.05, metavar="SHARE", help="how far the step or the peak may move (0.05)"
    )
    parser.add_argument("--ops", action="store_true", help="set op counts and loops side by side, as for three or more")
    add_xla_arguments(parser)
    add_compiler_arguments(parser)
    add_mesh_argument(parser)
    parser.add_argument("--partitioned", action="store_true", help="predict a gpu's program right after partitioning")
    parser.epilog = "With one program, --platform gpu sets the GPU against the CPU, and --flag a flag against none."


class _Side(NamedTuple):
    """`subject` is what `subjects.identify` gave. The rest are options of `observe`."""

    subject: Any
    python: str | None
    platform: str | None
    compiler_options: dict[str, str]
    stage: str | None


def run(options: argparse.Namespace) -> int:
    from spmdsim.report import stored
    from spmdsim.xla import Observation, diff
    from spmdsim.xla.observation import is_compiled

    names, sides = zip(*_sides(options))
    target = common.target_of(options) if len({side.platform for side in sides}) == 1 else None
    variants = [_variant(side, options, target) for side in sides]
    for name, variant in zip(names, variants):
        if isinstance(variant, Observation) and not variant:
            print(stored.dumps(variant.to_json() | {"name": name}).rstrip() if options.json else f"{name}: {variant}")
            return 1
    found = diff(
        *variants, names=names, mesh=options.mesh, target=options.target and target, tolerance=options.tolerance
    )
    if options.json:
        print(stored.dumps(found.to_json()), end="")
    else:
        print(f"{found.side_by_side()}\n\n{found}" if options.ops and len(variants) == 2 else found)
    if options.python and found.memory_change is None and not any(is_compiled(side.subject) for side in sides):
        print("XLA did not get as far as its buffers, so the peaks could not be compared.", file=sys.stderr)
        return 1
    return int(bool(found))


def _sides(options: argparse.Namespace) -> list[tuple[str, _Side]]:
    """They differ in one thing, which names them: the program, the environment, the platform or the flags."""
    from spmdsim.analysis.diff import Decisions
    from spmdsim.xla import subjects
    from spmdsim.xla.difference import platforms_for, usual_stage
    from spmdsim.xla.observation import is_compiled

    found = [subjects.identify(subject_of(text)) for text in options.programs]
    platform, flags, stage = compiler_of(options).values()
    stage = stage or ("partitioned" if options.partitioned else None)
    saved = next((each for each in found if isinstance(each, Decisions) and each.platform == "gpu"), None)
    if saved and not platform:
        platform, stage = saved.platform, stage or saved.stage
    if (options.platform or flags) and all(map(is_compiled, found)):
        raise InputError("These are compiled already, so --platform and --flag have no use. Leave them out.")
    named, pythons = platform.split(",") if platform else [None], options.python or [None]

    def side(subject: Any, python: str | None, platform: str | None, flags: dict[str, str]) -> _Side:
        return _Side(subject, python, platform, flags, stage or usual_stage(platform))

    if sum(len(several) > 1 for several in (found, pythons, named)) > 1:
        raise InputError("Give several programs, several environments or several platforms, but only one of those.")
    platforms = platforms_for(len(found), named)
    if len(found) > 1:
        names = _shortened(options.programs)
        return [(name, side(subject, pythons[0], platforms[0], flags)) for name, subject in zip(names, found)]
    if options.python and len(named) == 1:
        pythons = [None, *pythons] if len(pythons) == 1 else pythons
        return [(python or "this environment", side(found[0], python, platforms[-1], flags)) for python in pythons]
    if flags and len(named) == 1:
        choices = {"without the flags": {}, "with them": flags}
        return [(name, side(found[0], None, platforms[-1], each)) for name, each in choices.items()]
    if len(platforms) == 1:
        raise InputError("There is nothing to set it against. Give a second program, --platform gpu, or --python.")
    return [(str(each), side(found[0], pythons[0], each, flags)) for each in platforms]


def _variant(side: _Side, options: argparse.Namespace, target: str | None) -> Any:
    from spmdsim.analysis.diff import Decisions
    from spmdsim.cost import targets
    from spmdsim.xla import observe, subjects
    from spmdsim.xla.jobs import plan_for
    from spmdsim.xla.observation import observed
    from spmdsim.xla.pricing import priced

    subject, python, platform, flags, stage = side
    compiler: dict[str, Any] = {"platform": platform, "compiler_options": flags, "stage": stage}
    if isinstance(subject, Decisions):
        return subject
    if isinstance(subject, subjects.Hlo):
        return observe(subject, mesh=options.mesh)
    if isinstance(subject, subjects.Folder):
        return observe(subject, stage=stage, mesh=options.mesh, module=options.module)
    if options.xla or options.python or options.stage:
        devices = options.devices if isinstance(subject, Script) else None
        compiler |= {"python": python, "devices": devices, "timeout": options.timeout}
        seen = observed(subject, **compiler, mesh=options.mesh, memory=True if options.python or target else None)
        return priced(seen._decisions, plan_for(subject, **compiler), targets.load(target)) if seen and target else seen
    return (
        _predicted_apart(side, options.devices, target)
        if isinstance(subject, Script)
        else plan_for(subject, **compiler)
    )


def _predicted_apart(side: _Side, devices: int | None, target: str | None) -> Any:
    """By `spmdsim predict` in a process of its own, since a script may configure JAX, which starts only once."""
    from spmdsim.xla import subjects

    words = [f"--flag={name}={value}" for name, value in side.compiler_options.items()]
    given = {"platform": side.platform, "devices": devices, "target": target}
    words += [f"--{name}={value}" for name, value in given.items() if value is not None]
    words.append("--optimized" if side.stage == "final" else "--partitioned")
    with tempfile.TemporaryDirectory(prefix="spmdsim-diff-") as folder:
        record, script = Path(folder, "plan.json"), f"{side.subject.path}:{side.subject.name}"
        command = [sys.executable, "-m", "spmdsim", "predict", *words, "--json", f"--save={record}", "--", script]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
        printed, _, error = done.stderr.partition("spmdsim predict: ")
        print(printed, end="", file=sys.stderr)
        if not record.exists():
            raise InputError(error.strip() or f"{script} ended with status {done.returncode}. Run it to see why.")
        return subjects.identify(record)


def _shortened(names: list[str]) -> list[str]:
    """Functions of one file go by their own names."""
    files = {name.rpartition(".py:")[0] for name in names}
    return [name.rpartition(".py:")[2] for name in names] if len(files) == 1 else names
