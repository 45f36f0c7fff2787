"""`spmdsim sweep`: try a script or a function for each choice of mesh, batch size or anything else, and rank them."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from spmdsim._util import files
from spmdsim.cli import common
from spmdsim.errors import InputError
from spmdsim.frontend.script import Script

if TYPE_CHECKING:
    from spmdsim.search.sweep.ranking import Candidate, Ranking

_PICTURES = (".png", ".svg", ".pdf")
_JOBS = 8  # Each takes some hundreds of megabytes.
_CREATOR = "spmdsim sweep"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "spmdsim sweep [flags] script.py [its arguments]\n       spmdsim sweep file.py:name [flags]"
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script to dry-run, with fields such as {fsdp} in its arguments; or file.py:name, "
        "a function of keyword arguments that returns a Lowered or (function, arguments)",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module in place of a script")
    _add_flags(parser)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, metavar="N", help="how many devices there are, to spread over --axes")
    parser.add_argument("--axes", metavar="NAME,...", help="try every mesh of these axes, such as fsdp,tensor")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="NAME=VALUE,...", help="try each value, as in batch=8,16"
    )
    parser.add_argument("--per", metavar="NAME", help="rank by the time for each unit of this, such as batch")
    parser.add_argument(
        "--tokens", metavar="N", help="in one step, as in 4194304 or {batch}*4096: adds tokens a second"
    )
    parser.add_argument("--until", metavar="NAME|FILE:LINE", help="the script's step, if it is not found by itself")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="dry runs at a time (default: one for each core, up to 8)"
    )
    parser.add_argument("--target", help="such as tpu-v5e (the default), h100, or a .toml file")
    common.add_memory_argument(parser)
    common.add_flag_argument(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw time against memory, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if nothing fits. After Ctrl-C, what has been tried is still printed."""
    is_function = bool(options.program) and re.fullmatch(r".+\.py:[^/]*", options.program[0]) is not None
    if is_function:  # What follows it is ours.
        _add_flags(again := argparse.ArgumentParser(prog="spmdsim sweep"))
        again.parse_args(options.program[1:], options)
    limit = common.memory_limit(options)
    if options.plot:
        _check_replaceable(options.plot)
    build, plan_of, running, jobs = (_of_function if is_function else _of_script)(options)
    from spmdsim.search.sweep.sweeping import Sweep

    choices, flags = _choices(options), common.compiler_options(options)
    work = Sweep.of(build, choices, options.target, limit, options.per, flags, plan_of)
    tokens = [_tokens(options.tokens, choice) for choice in choices]
    tried: list[Candidate] = []
    with contextlib.suppress(KeyboardInterrupt), running:
        for candidate, count in zip(work.run(progress=None, jobs=jobs), tokens):
            tried.append(dataclasses.replace(candidate, tokens=count))
    ranked = work.ranking(tried)
    print(json.dumps(ranked.to_json(), indent=2) if options.json else ranked)
    if options.plot and any(candidate.cost for candidate in tried):
        _plot(ranked, options.plot)
    return 130 if len(tried) < len(work.choices) else 0 if ranked else 1


class _Subject(NamedTuple):
    build: Any
    plan_of: Callable[..., Any]
    running: contextlib.AbstractContextManager[None]
    jobs: int


def _of_function(options: argparse.Namespace) -> _Subject:
    script = Script.named_by(options.program[0])
    assert script
    build = script.find(options.devices)
    from spmdsim.choosing import plan_of  # It imports jax, which the script must be the first to do.

    return _Subject(build, plan_of, script.running(), 1)


def _of_script(options: argparse.Namespace) -> _Subject:
    from spmdsim.cli.sweep_script import DryRuns
    from spmdsim.cli.watch import main_of
    from spmdsim.watching.machine import checked_machine

    words, is_module = [*(options.module or ()), *options.program], options.module is not None
    if not words or not (is_module or words[0].endswith(".py") or words[0] == "--" or os.path.isdir(words[0])):
        raise InputError(
            f"{words[0] if words else 'Nothing'} cannot be lowered again. "
            "Name a script, as in train.py --tp {tp}, or a function, as in model.py:build."
        )
    main_of(words, is_module)  # It must be there.
    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"--jobs {options.jobs} would run nothing. Give a positive number.")
    options.target = checked_machine(options.target, None, options.devices)
    given = {"--target": options.target, "--devices": options.devices, "--until": options.until}
    given["--memory"] = options.memory
    flags = [f"{name}={value}" for name, value in (*given.items(), *(("--flag", f) for f in options.flag)) if value]
    runs = DryRuns([*flags, "-m"] if is_module else flags, words, _choices(options))
    jobs = options.jobs or min(os.cpu_count() or 1, _JOBS)
    return _Subject(runs, lambda reported, *_: reported, runs.running(), jobs)


def _tokens(text: str | None, choice: dict[str, Any]) -> float | None:
    """A product of numbers and of the choice's fields."""
    if text is None:
        return None
    with contextlib.suppress(ValueError, TypeError):
        factors = (factor.strip().strip("{}") for factor in text.split("*"))
        if 0 < (count := math.prod(float(choice.get(factor, factor)) for factor in factors)) < math.inf:
            return count
    raise InputError(f"--tokens {text} is not a number of tokens. Write it as 4194304, or as {{batch}}*4096.")


def _choices(options: argparse.Namespace) -> list[dict[str, Any]]:
    from spmdsim.search.sweep.sweeping import mesh_shapes

    if not options.axes and not options.vary:
        raise InputError("There is nothing to vary. Give --devices 64 --axes fsdp,tensor, or --vary batch=8,16.")
    if options.axes and options.devices is None:
        raise InputError("--axes needs the number of devices to spread over them. Add --devices N.")
    meshes = mesh_shapes(options.devices, *map(str.strip, options.axes.split(","))) if options.axes else [{}]
    varied: dict[str, list[Any]] = {}
    for text in options.vary:
        name, _, values = map(str.strip, text.partition("="))
        if not name or not values or name in varied or name in meshes[0]:
            raise InputError(f"Cannot vary {text}. Give each name once, with its values, as in --vary batch=8,16.")
        varied[name] = _values(values)
    return [mesh | dict(zip(varied, values)) for mesh in meshes for values in itertools.product(*varied.values())]


def _values(text: str) -> list[Any]:
    """Python's literals, such as `8`, `None` or `(2,4)`. Any other word is a string."""
    with contextlib.suppress(ValueError, SyntaxError):
        return list(ast.literal_eval(f"[{text}]"))
    return [value for word in text.split(",") for value in _values(word)] if "," in text else [text.strip()]


def _check_replaceable(path: Path) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise InputError(f"Cannot draw {path}. Name a file that ends in {', '.join(_PICTURES)}.")
    if os.path.exists(path) and _CREATOR.encode() not in files.read_bytes(path):
        raise InputError(f"{path} exists, and spmdsim did not draw it. To draw there, delete it first.")


def _plot(ranked: Ranking, path: Path) -> None:
    from matplotlib.figure import Figure

    from spmdsim import plots
    from spmdsim.report.pictures.canvas import new_axes

    figure, picture = plots.sweep(ranked, ax=new_axes(pyplot=False)).figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=200, metadata={"Creator": _CREATOR})
    files.write(path, picture.getvalue())
