"""spmdsim fuzz: seeded random sharded programs against the installed XLA. It exits with 1 if it finds anything."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from spmdsim.cli.observe import add_compiler_arguments, compiler_of
from spmdsim.errors import InputError

if TYPE_CHECKING:
    from spmdsim.xla.fuzzing import Campaign

FORMAT_VERSION = 1
DEFAULT_COUNT = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--count", type=int, metavar="N", help=f"programs to try (default: {DEFAULT_COUNT})")
    parser.add_argument("--minutes", type=float, metavar="M", help="stop after this long instead")
    parser.add_argument(
        "--find",
        metavar="KINDS",
        help="any of wrong-numbers, crash, changed, mispredicted and spmdsim-fault, with commas, or all "
        "(default: the first three, and on a gpu, which runs nothing, mispredicted in place of wrong-numbers)",
    )
    parser.add_argument("--python", metavar="PATH", help="another environment, to look for changed decisions")
    parser.add_argument("--out", type=Path, default="spmdsim-finds", metavar="FOLDER", help="default: spmdsim-finds")
    parser.add_argument("--timeout", type=float, default=60, metavar="S", help="seconds after which XLA has hung")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_compiler_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from spmdsim.compiler.flags import Flags
    from spmdsim.plan import implied_platform
    from spmdsim.report import stored
    from spmdsim.xla.child import Child
    from spmdsim.xla.fuzzing import Bench, Campaign
    from spmdsim.xla.jobs import back_end

    for name in ("count", "minutes", "timeout"):
        if (value := getattr(options, name)) is not None and not value > 0:
            raise InputError(f"--{name} is {value:g}. Give a positive number.")
    if options.out.exists() and not options.out.is_dir():
        raise InputError(f"{options.out} is a file. Give --out a folder.")
    named, flags, stage = compiler_of(options).values()
    if back_end(named) == "tpu":
        raise InputError("XLA for TPU cannot be run here. Choose the platform cpu or gpu.")
    platform = "gpu" if back_end(named or implied_platform()) == "gpu" else "cpu"
    Flags.of(flags)
    other = Child(options.python) if options.python else None
    bench = Bench(Child(), other, options.timeout, platform, flags, stage or "partitioned")
    campaign = Campaign(bench, _kinds(options, platform), options.out)
    with contextlib.closing(bench), contextlib.suppress(KeyboardInterrupt):  # what was found so far is still reported
        _fuzz(campaign, options)
    if options.json:
        versions = [child.jax_version for child in (bench.child, bench.other) if child]
        head = {"format": "spmdsim.fuzz", "version": FORMAT_VERSION, "jax": versions, "seed": options.seed}
        head |= {"platform": bench.platform, "stage": bench.stage}
        tally = {"tried": campaign.tried, "skipped": campaign.skipped, "counts": dict(campaign.counts)}
        print(stored.dumps(head | tally | {"finds": [find.to_json() for find in campaign.finds.values()]}), end="")
    else:
        print(_summary(campaign))
    return int(bool(campaign.finds))


def _kinds(options: argparse.Namespace, platform: str) -> list[str]:
    from spmdsim.xla.fuzzing import KINDS

    if options.find in (None, "all"):
        first = int(platform == "gpu")
        kinds = list(KINDS)[first : None if options.find else first + 3]
        return [kind for kind in kinds if kind != "changed" or options.python]
    kinds = [kind.strip() for kind in options.find.split(",")]
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise InputError(f"There is no kind of find called {unknown[0]!r}. Choose from {', '.join(KINDS)}.")
    if "wrong-numbers" in kinds and platform == "gpu":
        raise InputError("Without a card, XLA for GPU runs nothing. Look for wrong-numbers on the platform cpu.")
    if "changed" in kinds and not options.python:
        raise InputError("Changed decisions are between two environments. Name the other with --python.")
    return kinds


def _fuzz(campaign: Campaign, options: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    count = options.count or (None if options.minutes else DEFAULT_COUNT)
    began, seconds = time.monotonic(), 60 * (options.minutes or math.inf)
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console, transient=True) as progress:
        task = progress.add_task("starting XLA", total=1)
        for done, seed in enumerate(itertools.islice(itertools.count(options.seed), count), 1):
            for find in campaign.try_seed(seed, began + seconds):
                console.print(f"{find.symptom.kind}: {', '.join(find.recipe.ops)} -> {find.path}")
            share = max(done / (count or math.inf), (time.monotonic() - began) / seconds)
            progress.update(task, completed=share, description=f"{done} programs, {len(campaign.finds)} finds")
            if share >= 1:
                break


def _summary(campaign: Campaign) -> str:
    from spmdsim.records.units import counted
    from spmdsim.xla.fuzzing import KINDS

    skipped = f", besides {campaign.skipped} that JAX would not lower" if campaign.skipped else ""
    xla = f"jax {campaign.bench.child.jax_version}" + (" for GPU" if campaign.bench.platform == "gpu" else "")
    lines = [f"Tried {counted(campaign.tried, 'program')} on {xla}{skipped}."]
    for kind in campaign.kinds:
        lines.append(f"{kind}: {campaign.counts[kind]} in which {KINDS[kind]}")
        for find in (find for find in campaign.finds.values() if find.symptom.kind == kind):
            lines.append(f"  {find.path}   {', '.join(find.recipe.ops)}   ({counted(len(find.seeds), 'seed')})")
    return "\n".join(lines)
