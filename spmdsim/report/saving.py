"""Writes plans and observations. A file is replaced only if it is empty, or is ours and we can still read it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spmdsim._util import files
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.estimate import cost
from spmdsim.cost.targets import TargetLike
from spmdsim.cost.usage import usage_of
from spmdsim.errors import InputError
from spmdsim.frontend import saved, stages
from spmdsim.ir import write
from spmdsim.report import snapshots, stored

HTML = (".html", ".htm")
_GENERATOR = 'name="generator" content="spmdsim"'


def save_plan(prediction: Prediction, given: str | os.PathLike[str], target: TargetLike | None, **beside: Any) -> None:
    """What is given `beside` it, an earlier plan or a profile, is for a report."""
    path = files.as_path(given)
    suffix = "" if os.fsdecode(given).endswith(("/", os.sep)) else path.suffix.lower()
    if suffix not in HTML and (given_too := [name for name, value in beside.items() if value is not None]):
        raise InputError(f"Only a report shows {given_too[0]}= beside the plan. Name an .html file, or leave that out.")
    if suffix == ".json":
        usage = None if target is None else usage_of(cost(prediction, target))
        save({path: stored.dumps(stored.prediction_to_json(prediction, usage))})
    elif suffix in HTML:
        from spmdsim.report import page

        check_replaceable(path)  # A large report takes seconds to make.
        save({path: page.render(prediction, target=target, **beside)})
    elif os.path.isdir(path) or not (os.path.exists(path) or suffix[1:].isalpha()):
        save(_stages(prediction, path))
    else:
        raise InputError(f"Cannot save a plan as {path}. Name a .json file, an .html file or a folder.")


def _stages(prediction: Prediction, folder: Path) -> dict[Path, str]:
    modules = prediction.program.module, prediction.annotated.module, prediction.partitioned.module
    return {
        folder / f"{name}.mlir": f"{stages.heading(name, prediction.xla)}\n{write.to_text(module, locations=True)}"
        for name, module in zip(stages.NAMES, modules, strict=True)
    }


def save(texts: Mapping[Path, str]) -> None:
    """Writes none of the files if any may not be replaced."""
    for path in texts:
        check_replaceable(path)
    for path, text in texts.items():
        files.write_text(path, text)


def check_replaceable(path: Path) -> None:
    if not os.path.isfile(path) or not (text := files.decode(files.read_bytes(path))).strip():
        return
    try:
        if not _is_ours(text, path):
            raise InputError(f"{path} exists, and spmdsim did not write it.")
    except InputError as error:
        raise InputError(f"{error} It is left as it is: to save there, delete it first.") from None


def _is_ours(text: str, path: Path) -> bool:
    """Raises if it is ours, but damaged or from a newer release."""
    suffix = path.suffix.lower()
    if suffix in HTML:
        return _GENERATOR in text[:400]
    if suffix == ".mlir":
        return stages.is_stage(text, str(path)) and bool(saved.parse(text, str(path)))
    if suffix == snapshots.SUFFIX:
        return snapshots.looks_like_snapshot(text) and bool(snapshots.from_text(text, str(path)))
    return f'"{stored.FORMAT}"' in text and bool(stored.record_in(text, str(path)))
