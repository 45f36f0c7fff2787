"""`spmdsim advise`: search for better shardings."""

from __future__ import annotations

import argparse
import json
import math

from spmdsim._util import limits
from spmdsim.cli import common
from spmdsim.frontend.script import DEFAULT_DEVICES
from spmdsim.sharding.parse import parse_mesh


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help=f"{common.PROGRAM_HELP} or (function, arguments); it need have no shardings")
    parser.add_argument("--target", help="such as tpu-v5e (the default), h100, or a .toml file")
    parser.add_argument(
        "--devices", type=int, metavar="N", help="devices to spread over (default: the program's, else 8)"
    )
    parser.add_argument("--mesh", help="try only this mesh, such as data=8,model=4")
    common.add_memory_argument(parser)
    parser.add_argument("--budget", type=float, default=30, metavar="SECONDS", help="how long to search (default 30)")
    parser.add_argument("--top", type=int, default=3, metavar="N", help="how many suggestions (default 3)")
    common.add_compiler_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    mesh = None if options.mesh is None else parse_mesh(options.mesh).shape
    limit = common.memory_limit(options)
    wanted = options.devices or (mesh and math.prod(mesh.values()))
    given = wanted if wanted and DEFAULT_DEVICES < wanted <= limits.HOST_DEVICES else None
    subject, args = common.load_subject(options.program, given, options.platform, options.target)
    plan = common.predict_subject(subject, args, options)
    from spmdsim.choosing import advise  # It imports jax, which a script must be the first to do.

    own = plan._prediction.program.module.partitions
    devices = 8 if options.devices is None and mesh is None and own == 1 else options.devices
    advice = advise(
        plan,
        target=common.target_of(options),
        devices=devices,
        mesh=mesh,
        memory_limit=limit,
        budget=options.budget,
        top=options.top,
    )
    print(json.dumps(advice.to_json(), indent=2) if options.json else advice)
    return 0
