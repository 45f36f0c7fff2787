"""What the commands share: naming a program, the compiler that is simulated, and the stage that is shown."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spmdsim._util import files
from spmdsim._util.settings import PLATFORMS, settings
from spmdsim.errors import InputError
from spmdsim.frontend.script import DEFAULT_DEVICES, Script
from spmdsim.records.units import parse_bytes

if TYPE_CHECKING:
    from spmdsim.plan import Plan

PROGRAM_HELP = (
    "StableHLO, HLO from before partitioning, a folder of dumps, - for standard input, "
    "or file.py:name for a function that returns a Lowered"
)


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", help=PROGRAM_HELP)
    add_lowering_arguments(parser)


def add_lowering_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help=f"host devices to force for file.py:name (default: as the file or XLA_FLAGS says, or {DEFAULT_DEVICES})",
    )
    add_compiler_arguments(parser)


def add_compiler_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", help="whose compiler: cpu, gpu or tpu (default: the target's, or the program's)")
    add_flag_argument(parser)


def add_flag_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--flag",
        action="append",
        default=[],
        type=_flag,
        metavar="NAME=VALUE",
        help="one of XLA's flags, added to those in XLA_FLAGS",
    )


def check_platform(options: argparse.Namespace) -> None:
    """For a command that would find out only after a long wait."""
    if options.platform is not None and options.platform.lower() not in (*PLATFORMS, "cuda", "rocm"):
        raise InputError(f"There is no platform {options.platform!r}. Choose from {', '.join(PLATFORMS)}.")


def _flag(text: str) -> str:
    if not text.lstrip("-").startswith(("xla_", "exec_time_", "memory_fitting_", "optimization_")):
        raise argparse.ArgumentTypeError(
            f"{text} is no flag of XLA's. Write one such as xla_gpu_threshold_for_windowed_einsum_mib=0."
        )
    return text


def compiler_options(options: argparse.Namespace) -> dict[str, str]:
    from spmdsim.compiler.flags import flags_in

    return flags_in(options.flag)


def add_memory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory", metavar="SIZE", help="each device's limit, such as 12GB (default: what a job gets)")


def memory_limit(options: argparse.Namespace) -> float | None:
    if options.memory is None:
        return None
    if (size := parse_bytes(options.memory)) is None:
        raise InputError(f"--memory {options.memory} is not a size. Write it as 12GB, 500MiB or a number of bytes.")
    return size


def add_final_arguments(parser: argparse.ArgumentParser) -> None:
    stage = parser.add_mutually_exclusive_group()
    stage.add_argument("--optimized", action="store_true", help="show the finished program (default for gpu and tpu)")
    stage.add_argument("--partitioned", action="store_true", help="show it right after partitioning (default for cpu)")


def at_chosen_stage(plan: Plan, options: argparse.Namespace) -> Plan:
    is_accelerator = plan._prediction.options.platform != "cpu"
    return plan.optimized() if options.optimized or (is_accelerator and not options.partitioned) else plan


def target_of(options: argparse.Namespace) -> str | None:
    """`--target`, or else the project's, unless `--platform` asks for another compiler than that one's."""
    from spmdsim.cost import targets

    if options.target or not (target := settings().target):
        return options.target
    named = {"cuda": "gpu", "rocm": "gpu"}.get(platform := (options.platform or "").lower(), platform)
    return target if named in ("", targets.load(target).platform) else None


def load_plan(options: argparse.Namespace) -> Plan:
    """Right after partitioning."""
    subject, args = load_subject(options.program, options.devices, options.platform, getattr(options, "target", None))
    return predict_subject(subject, args, options)


def predict_subject(subject: Any, args: tuple[Any, ...], options: argparse.Namespace) -> Plan:
    """For the compiler that `--platform`, `--target` and `--flag` ask for."""
    from spmdsim.frontend.load import load
    from spmdsim.plan import implied_platform, predict

    program = load(subject, args, None, options.platform, implied_platform(getattr(options, "target", None)))
    return predict(program, platform=options.platform, compiler_options=compiler_options(options))


def load_subject(
    text: str, devices: int | None = None, platform: str | None = None, target: str | None = None
) -> tuple[Any, tuple[Any, ...]]:
    """What to pass to `predict`, and its arguments."""
    if text == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("- reads a module from standard input, but nothing is piped in. Pipe one, or name a file.")
        return files.read_stream(sys.stdin.buffer, "standard input"), ()
    if script := Script.named_by(text):
        return _from_script(script, devices, platform, target)
    return Path(text), ()


def _from_script(
    script: Script, devices: int | None, platform: str | None, target: str | None
) -> tuple[Any, tuple[Any, ...]]:
    made = script.call(devices)  # before jax is imported, since the script may set its variables
    import jax

    from spmdsim.frontend.load import load, with_arguments
    from spmdsim.plan import Plan, implied_platform

    function, args = with_arguments(made)
    if function is not made:
        with script.running():  # tracing runs the script's code too
            return load(function, args, None, platform, implied_platform(target)), args
    if isinstance(made, Plan):
        return made._prediction.program, ()
    if made is None or (callable(made) and not isinstance(made, jax.stages.Traced)):
        raise InputError(
            f"{script.path}:{script.name} must return a Lowered, as `jax.jit(f).lower(*args)` is, or (f, args)."
        )
    return made, ()
