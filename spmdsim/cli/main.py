"""Chooses the command and turns its outcome into an exit status: 0 for success, 1 for a failed check, 2 for bad input.

Each command is a module beside this one, with `add_arguments(parser)` and `run(options)`.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from spmdsim import __version__
from spmdsim._util.sigterm import Terminated, unwinding_on_sigterm
from spmdsim._util.terminal import Printable, printable
from spmdsim.errors import Error

COMMANDS = {
    "demo": "show a roll and a tensor-parallel MLP, with no set-up",
    "learn": "copy the course on sharding into a folder, and open it",
    "watch": "run a script as it is, and list the collectives of each program that it compiles",
    "predict": "list the collectives of a program, without compiling it",
    "explain": "say why a collective or a sharding is there",
    "verify": "run the per-device program and check it against the unpartitioned one",
    "advise": "search for better shardings",
    "sweep": "lower a program for each choice of mesh or batch size, and rank those that fit",
    "report": "write a self-contained HTML report",
    "observe": "list the collectives that XLA really inserts",
    "compare": "check a prediction against XLA, in collectives and in numbers",
    "diff": "show what changed between two programs, dumps or saved plans",
    "fuzz": "look for XLA's wrong numbers, crashes and changed decisions",
    "profile": "put the time in a profile on its lines, beside the estimate",
    "fit-target": "fit a target to profiles and to the output of nccl-tests",
    "install-gpu-compiler": "fetch XLA's GPU compiler, which needs no GPU, for --platform gpu",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.argv[1:2] != ["watch"]:
        _spare_the_collector()
    argv = sys.argv[1:] if argv is None else list(argv)
    if not argv:
        _parser(None).print_help(sys.stderr)
        return 2
    try:
        options = _parser(argv[0]).parse_args(argv)  # Importing the command may find that jax will not do.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a console that lacks × or µ
        with contextlib.ExitStack() as ours:
            if argv[0] != "watch":  # A watched script keeps its own output and signals.
                ours.enter_context(contextlib.redirect_stdout(Printable(sys.stdout)))
                ours.enter_context(unwinding_on_sigterm())
            status: int = options.run(options)
        sys.stdout.flush()
    except Error as error:
        print(printable(f"spmdsim {argv[0]}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Terminated:
        return 143
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk behind `>`
        print(f"spmdsim {argv[0]}: {error}. The output is incomplete.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    return status


def _spare_the_collector() -> None:
    """Scanning jax's objects for cycles, as they are imported and again on exit, is a third of a short command."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen command's module is imported."""
    parser = argparse.ArgumentParser(
        prog="spmdsim",
        description="Predict, explain and verify the collectives that XLA's SPMD partitioner inserts.",
        epilog="Start with `spmdsim demo`. The exit status is 0 for success, 1 for a failed check and 2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=f"spmdsim {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == chosen:
            module = importlib.import_module(f"spmdsim.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
