"""spmdsim observe: what XLA really inserts, from compiling a program or from HLO that is already there."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from spmdsim.cli import common
from spmdsim.errors import InputError

HLO_HELP = "a file of HLO, a folder that --xla_dump_to filled, or a profile"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help=f"{common.PROGRAM_HELP}; or {HLO_HELP}")
    add_xla_arguments(parser)
    add_compiler_arguments(parser)
    add_mesh_argument(parser)
    parser.add_argument("--python", metavar="PATH", help="use the XLA of this interpreter or environment")
    parser.add_argument("--save", metavar="FILE", help="also write a .json record or a .spmd snapshot")


def add_xla_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--devices", type=int, metavar="N", help="host devices to force for file.py:name")
    parser.add_argument(
        "--module", metavar="NAME", help="which module of a dump folder or profile, such as jit_train_step"
    )
    parser.add_argument("--timeout", type=float, default=600, metavar="S", help="seconds that XLA gets (default: 600)")


def add_compiler_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_compiler_arguments(parser)
    parser.add_argument(
        "--target", help="a chip, such as h100, which implies the platform; diff prices each side on it"
    )
    parser.add_argument(
        "--stage", choices=("partitioned", "final"), help="right after partitioning, or the final program"
    )


def add_mesh_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mesh", metavar="AXES", help="name the groups of HLO by this mesh, such as data=2,model=4")


def compiler_of(options: argparse.Namespace) -> dict[str, Any]:
    """What those flags ask for, as options of `observe`."""
    from spmdsim.plan import implied_platform

    platform = options.platform or (implied_platform(options.target) if options.target else None)
    return {"platform": platform, "compiler_options": common.compiler_options(options), "stage": options.stage}


def subject_of(text: str) -> Any:
    """A file.py:name stays a name, because it is the child process that runs it."""
    return common.load_subject(text)[0] if text == "-" else Path(text)


def run(options: argparse.Namespace) -> int:
    from spmdsim.report import stored
    from spmdsim.xla import observe

    if options.save and not options.save.lower().endswith((".json", ".spmd")):
        raise InputError(f"Cannot save an observation as {options.save}. Name a .json or a .spmd file.")
    chosen = {name: getattr(options, name) for name in ("mesh", "python", "module", "devices", "timeout")}
    seen = observe(subject_of(options.program), **chosen, **compiler_of(options))
    print(stored.dumps(seen.to_json()).rstrip() if options.json else seen)
    if options.save and seen:
        seen.save(options.save)
    return 0 if seen else 1
