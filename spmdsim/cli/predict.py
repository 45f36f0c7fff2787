"""`spmdsim predict`: the collectives of a program."""

from __future__ import annotations

import argparse
import sys

from spmdsim.cli import colour, common, review
from spmdsim.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_program_arguments(parser)
    parser.add_argument(
        "--save", metavar="PATH", help="also write a .json record, an .html report or a folder of stages"
    )
    parser.add_argument("--trace", metavar="PATH", help="write the schedule on --target as a trace for ui.perfetto.dev")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--json", action="store_true", help="print the plan as JSON")
    shown.add_argument("--stage", choices=["annotated", "partitioned"], help="print that stage's module")
    review.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    review.check(options)
    if options.trace and not common.target_of(options):
        raise InputError("--trace writes the schedule on a target. Name one too, as in --target h100.")
    plan = common.load_plan(options)
    seen = review.Review(plan, options)
    staged = seen.plan if options.optimized else plan  # A module that is called partitioned is that, unless asked.
    if options.json:
        from spmdsim.report import stored

        text = stored.dumps(seen.to_json())
    elif options.stage:
        text = getattr(staged, options.stage)
    elif seen.cost:
        from spmdsim.report.text import simulated

        text = f"{seen.answer(seen.findings())}\n{simulated(seen.plan._prediction)}"
    else:
        text = seen.summary()
    if options.save is not None:
        is_record = options.save.lower().endswith((".json", ".html", ".htm"))
        (seen.plan if is_record else staged).save(options.save, target=seen.target)
    if seen.cost and options.trace:
        seen.cost.schedule.save(options.trace)
    if options.json or options.stage:
        print(text.rstrip())
    else:
        colour.show(f"{text}\n", sys.stdout)
    if failures := seen.failures():
        print(f"\n{failures}", file=sys.stderr if options.json or options.stage else sys.stdout)
    return int(bool(failures))
