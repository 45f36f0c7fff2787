"""spmdsim profile: where a real step's time went, and with a target, where it differs from the estimate."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    keys = ("line", "scope", "dtype", "family", "op")
    parser.add_argument("profile", type=Path, help="the folder that jax.profiler wrote, or an .xplane.pb in it")
    parser.add_argument("--target", help="set estimates for this chip beside the times, such as h100")
    parser.add_argument("--by", choices=keys, default="line", help="what to add the times up by (default: line)")
    parser.add_argument("--module", metavar="NAME", help="which jitted function (default: the one that took longest)")
    parser.add_argument("--all", action="store_true", help="list every row, and then the collectives")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    from spmdsim.report import stored
    from spmdsim.xla import observe, read_profile

    profile = read_profile(options.profile, module=options.module)
    if options.json:
        listed = {"collectives": observe(profile).to_json()["collectives"]}
        print(stored.dumps(profile.to_json(target=options.target) | listed).rstrip())
        return 0
    print(profile.summary(target=options.target, by=options.by, rows=None if options.all else 12))
    if options.all:
        print(f"\n{observe(profile)}")
    return 0
