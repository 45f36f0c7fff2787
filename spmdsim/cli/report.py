"""`spmdsim report model.py:step -o step.html`: the plan as one HTML file."""

from __future__ import annotations

import argparse
import json
import webbrowser
from pathlib import Path
from typing import Any

from spmdsim.cli import common
from spmdsim.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_program_arguments(parser)
    parser.add_argument(
        "-o", "--output", default="plan.html", metavar="FILE", help="the .html file to write (default: plan.html)"
    )
    parser.add_argument("--target", help="the hardware to estimate for (default: h100 for a GPU's plan, else tpu-v5e)")
    common.add_final_arguments(parser)
    parser.add_argument("--before", metavar="PROGRAM", help="an earlier version of the program, to show what changed")
    parser.add_argument("--profile", metavar="FOLDER", help="what jax.profiler wrote, to set beside the estimate")
    parser.add_argument("--title", help="the heading (default: the function's name)")
    parser.add_argument("--open", action="store_true", help="open the report in a browser")
    parser.add_argument("--json", action="store_true", help="print the file's path and size as JSON")


def run(options: argparse.Namespace) -> int:
    path = Path(options.output)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"A report is an HTML file, and {path} is not named like one. Try -o {path.stem or 'plan'}.html."
        )
    plan = common.load_plan(options)
    earlier = options.before and common.load_plan(argparse.Namespace(**vars(options) | {"program": options.before}))
    from spmdsim.report import page, saving  # These import jax, which a script must be the first to do.

    saving.check_replaceable(path)
    is_early = options.partitioned or (options.platform == "cpu" and not options.optimized)
    stage, target = "partitioned" if is_early else "finished", common.target_of(options)
    beside: dict[str, Any] = {"before": earlier._prediction if earlier else None}
    if options.profile is not None:
        from spmdsim.xla import read_profile

        beside["profile"] = read_profile(options.profile, module=plan.name)
    saving.save({path: page.render(plan._prediction, title=options.title, target=target, stage=stage, **beside)})
    written = {"path": str(path), "bytes": path.stat().st_size}
    print(json.dumps(written) if options.json else f"Wrote {path}.")
    if options.open:
        webbrowser.open(path.resolve().as_uri())
    return 0
