"""`spmdsim verify`: runs the per-device program and checks it against the unpartitioned one."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys

from spmdsim.cli import common
from spmdsim.errors import InputError
from spmdsim.runtime.host_devices import force_host_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_program_arguments(parser)
    parser.add_argument("--optimized", action="store_true", help="apply an accelerator's later rewrites first")
    parser.add_argument("--engine", choices=["threads", "pjrt"], default="threads", help="NumPy threads, or XLA")
    parser.add_argument("--seed", type=int, default=0, help="for the random inputs (default: 0)")
    parser.add_argument("--rtol", type=float, help="a relative tolerance, in place of the one that is worked out")
    parser.add_argument("--atol", type=float, help="an absolute tolerance, likewise")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="give up after this long")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")


def run(options: argparse.Namespace) -> int:
    subject, args = common.load_subject(options.program, options.devices, options.platform)
    import jax  # Only now, since a script must be the first to import it.

    plan = common.predict_subject(subject, args, options)
    if options.optimized:
        plan = plan.optimized()
    if options.engine == "pjrt":
        module = plan._prediction.partitioned.module
        with contextlib.suppress(InputError):  # JAX has started. If it has too few devices, the run will say so.
            force_host_devices(module.replicas * module.partitions)
    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args))
    settings = {name: getattr(options, name) for name in ("engine", "seed", "rtol", "atol", "timeout")}
    with contextlib.redirect_stdout(sys.stderr):  # The program's own prints stay out of the verdict.
        verdict = plan.verify(*(() if abstract else args), **settings)
    print(json.dumps(verdict.to_json(), indent=2) if options.json else verdict)
    return 0 if verdict else 1
