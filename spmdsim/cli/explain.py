"""`spmdsim explain`: a summary with findings, the reason for one thing, XLA's warnings, or a line of notation."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from spmdsim._util import files
from spmdsim.cli import colour, common, review
from spmdsim.errors import InputError
from spmdsim.frontend.script import Script

_FEW = 3  # So few collectives are explained without being asked.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        help=f'{common.PROGRAM_HELP}; a log of XLA\'s; or notation such as "A[I@x,J] * B[J,K@y] -> C[I@x,K]"',
    )
    parser.add_argument(
        "subject", nargs="?", help="a collective's number, an argument's path, or a line such as model.py:41"
    )
    common.add_lowering_arguments(parser)
    parser.add_argument("--why", action="store_true", help="also explain the largest of the chosen collectives")
    parser.add_argument("--json", action="store_true", help="print JSON")
    review.add_arguments(parser)
    notation = parser.add_argument_group("notation")
    notation.add_argument("--mesh", help="such as x=2,y=4; it also names the axes in a log")
    notation.add_argument("--sizes", help="such as I=1024,J=512")
    notation.add_argument("--dtype", help="such as bf16 (default f32)")


def run(options: argparse.Namespace) -> int:
    review.check(options)
    given = [name for name in ("mesh", "sizes", "dtype") if getattr(options, name) is not None]
    if _is_notation(options.program):
        from spmdsim import teach

        if options.place:
            raise InputError("--place is for a program. For a line, choose the machine's shape, as in tpu-v5e:8x4.")
        lesson = teach.explain(
            options.program, options.mesh, sizes=options.sizes, dtype=options.dtype, target=options.target
        )
        print(json.dumps(lesson.to_json(), indent=2) if options.json else lesson)
        return int(bool(review.Review(lesson.plan, options).failures()))
    subject, args = common.load_subject(options.program, options.devices, options.platform, options.target)
    if log := _log_in(subject):
        return _explain_log(log, options)
    if given:
        raise InputError(f"--{given[0]} is for a line of notation. A program brings its own, so leave it out.")
    seen = review.Review(common.predict_subject(subject, args, options), options)
    parts = _parts(seen, options)
    if options.json:
        print(json.dumps(_as_json(parts), indent=2))
    else:
        hidden = ["collectives"] + (["findings"] if options.subject is not None and not options.fail_on else [])
        shown = [str(part) for name, part in parts.items() if name not in hidden]
        if seen.cost and options.subject is None:
            from spmdsim.report.screen import opening

            shown.insert(0, opening(seen.cost, parts["findings"]))
        colour.show("\n\n".join(shown) + "\n", sys.stdout)
    return int(bool(seen.failures()))


def _is_notation(text: str) -> bool:
    if os.path.exists(text) or Script.named_by(text):  # A script must be the first to import jax.
        return False
    from spmdsim.teach.notation import is_notation

    return is_notation(text)


def _log_in(subject: Any) -> str:
    """The text of a file or of standard input, if it has one of XLA's warnings."""
    data = files.read_bytes(subject) if isinstance(subject, Path) and subject.is_file() else subject
    words = b"Involuntary full remat"
    return files.decode(data) if isinstance(data, bytes) and words in data.replace(b"\0", b"") else ""


def _explain_log(log: str, options: argparse.Namespace) -> int:
    from spmdsim.xla.rematerializations import explained

    found = explained(log, options.mesh, options.platform).allow(*review.split(options.allow))
    print(json.dumps({"findings": [finding.to_json() for finding in found]}, indent=2) if options.json else found)
    return int(bool(options.fail_on and found.only(*review.split(options.fail_on))))


def _parts(seen: review.Review, options: argparse.Namespace) -> dict[str, Any]:
    plan = seen.plan
    parts: dict[str, Any] = {}
    if options.subject is not None:
        parts["explanation"] = plan.explain(options.subject, skip=options.skip)
    else:
        chosen = seen.chosen()
        numbers = {id(c): index for index, c in enumerate(plan.collectives)}
        parts["summary"] = seen.summary()
        parts["collectives"] = [{"index": numbers[id(c)], "collective": repr(c), "why": str(c.why)} for c in chosen]
        if chosen and (options.why or len(chosen) <= _FEW):
            parts["explanation"] = plan.explain(chosen, skip=options.skip)
    return parts | ({"cost": seen.cost} if seen.cost else {}) | {"findings": seen.findings()}


def _as_json(parts: dict[str, Any]) -> dict[str, Any]:
    plain = {name: part.to_json() if name == "cost" else part for name, part in parts.items()}
    return plain | {"findings": [finding.to_json() for finding in parts["findings"]]}
