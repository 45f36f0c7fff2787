"""`spmdsim sweep`: lower a program for each choice of mesh, batch size or anything else, and rank them."""

from __future__ import annotations

import argparse
import ast
import contextlib
import io
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spmdsim._util import files
from spmdsim.cli import common
from spmdsim.errors import InputError
from spmdsim.frontend.script import Script

if TYPE_CHECKING:
    from spmdsim.search.sweep.ranking import Candidate, Ranking

_PICTURES = (".png", ".svg", ".pdf")
_CREATOR = "spmdsim sweep"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program", help="file.py:name, a function of keyword arguments that returns a Lowered or (function, arguments)"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="host devices to force, and to spread over --axes")
    parser.add_argument("--axes", metavar="NAME,...", help="try every mesh of these axes, such as fsdp,tensor")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="NAME=VALUE,...", help="try each value, as in batch=8,16"
    )
    parser.add_argument("--per", metavar="NAME", help="rank by the time for each unit of this, such as batch")
    parser.add_argument("--target", help="such as tpu-v5e (the default), h100, or a .toml file")
    common.add_memory_argument(parser)
    common.add_flag_argument(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw time against memory, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if nothing fits. After Ctrl-C, what has been tried is still printed."""
    script = Script.named_by(options.program)
    if script is None:
        raise InputError(f"{options.program} cannot be lowered again. Name a function, as in model.py:build.")
    limit = common.memory_limit(options)
    if options.plot:
        _check_replaceable(options.plot)
    build = script.find(options.devices)
    from spmdsim.choosing import plan_of  # It imports jax, which the script must be the first to do.
    from spmdsim.search.sweep.sweeping import Sweep

    flags = common.compiler_options(options)
    work = Sweep.of(build, _choices(options), options.target, limit, options.per, flags, plan_of)
    tried: list[Candidate] = []
    with contextlib.suppress(KeyboardInterrupt), script.running():
        for candidate in work.run(progress=None):
            tried.append(candidate)
    ranked = work.ranking(tried)
    print(json.dumps(ranked.to_json(), indent=2) if options.json else ranked)
    if options.plot and any(candidate.cost for candidate in tried):
        _plot(ranked, options.plot)
    return 130 if len(tried) < len(work.choices) else 0 if ranked else 1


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
