"""What things are called in the user's terms: arguments by their path, places by their line, layers folded.

folded(["layer0/mlp", "layer1/mlp", "layer2/mlp"])  ==  "layer{0..2}/mlp"
"""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterable, Sequence

from spmdsim._util.settings import settings
from spmdsim._util.terminal import one_line, printable
from spmdsim.analysis.wrappers import is_constraint, wrappers
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Module, Op, Value
from spmdsim.records.source import Frame, Source

REF = "the ref in"
_NUMBER = re.compile(r"(\d{1,9})")
_WORD = re.compile(r"(\d{1,9}|[^\W\d]+)")


def argument_names(prediction: Prediction) -> list[str]:
    main = prediction.program.module.main
    names = main.arg_names or [""] * len(main.body.args)
    return [name or f"argument {index}" for index, name in enumerate(names)]


def result_names(prediction: Prediction) -> list[str]:
    main = prediction.program.module.main
    paths = [attrs.get("jax.result_info") for attrs in main.result_attrs] or [None] * len(main.body.returns)
    aliases = zip((attrs.get("tf.aliasing_output") for attrs in main.arg_attrs), argument_names(prediction))
    # JAX also returns the last value of each ref that it was given. Its older releases give that an empty path.
    returned = {index for index in prediction.program.convention.results if paths[index] != ""}
    refs = {index: f"{REF} {name}" for index, name in aliases if index is not None and index not in returned}
    return [refs.get(index) or path or f"result {index}" for index, path in enumerate(paths)]


def fold_numbers(name: str) -> str:
    """The same for every layer's version of a name."""
    return _NUMBER.sub("*", name)


def folded(names: Iterable[str]) -> str:
    """One name for several that differ only in some words or numbers; for any others, the first and how many more."""
    distinct = [_WORD.split(name) for name in dict.fromkeys(names)]
    alike = [pieces for pieces in distinct if pieces[::2] == distinct[0][::2]]
    label = "".join(_any_of(list(dict.fromkeys(choices))) for choices in zip(*alike))
    return label + (f" and {len(distinct) - len(alike)} more" if len(alike) < len(distinct) else "")


def _any_of(words: list[str]) -> str:
    if len(words) == 1:
        return words[0]
    if not all(map(_NUMBER.fullmatch, words)):
        return f"{{{','.join(sorted(words))}}}" if len(words) <= 3 else "*"
    numbers = sorted(set(map(int, words)))
    if len(numbers) > 2 and numbers[-1] - numbers[0] + 1 == len(numbers):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(map(str, numbers))}}}" if len(numbers) <= 3 else "*"


def path_pattern(path: str) -> re.Pattern[str]:
    """Matches that path and all inside it. `*` is any key or number, and either kind of quote will do."""
    pieces = re.split(r"\*+", path.replace('"', "'"))
    return re.compile("[^]]*".join(map(re.escape, pieces)) + r"([\[.].*)?")


def place_key(source: Source) -> tuple[tuple[Frame, ...], str]:
    """Equal for one line in every layer."""
    return source.shown_frames, fold_numbers(source.scope)


def place(sources: Sequence[Source]) -> str:
    """`model.py:12 (layer{0..31}/mlp)`, for sources that share a `place_key`."""
    line, scope = str(Source(sources[0].stack)), folded(source.scope for source in sources)
    return f"{line} ({one_line(scope)})" if scope else line


def any_layer(source: Source) -> str:
    """`model.py:12 (layer*/mlp)`."""
    return str(Source(source.stack)) + (f" ({one_line(fold_numbers(source.scope))})" if source.scope else "")


def helpers(prediction: Prediction, skip: str | Iterable[object] = ()) -> frozenset[str]:
    """What to look past: wrappers, the project's helpers, and the names, paths, modules or functions in `skip`."""

    def name(helper: object) -> str:
        return str(getattr(helper, "__file__", None) or getattr(helper, "__name__", helper))

    named = skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    return wrappers(prediction).union(map(name, named), settings().skip)


def lines_of(file: str) -> list[str]:
    """A saved module can name any path, so only Python files and a notebook's cells are read."""
    if file.endswith(".py") and os.path.isfile(file):
        linecache.checkcache(file)
        return linecache.getlines(file)
    is_cell = file in linecache.cache and (file.endswith(".py") or file.startswith("<"))
    return linecache.getlines(file) if is_cell else []


def code_at(source: Source) -> str:
    """The line itself, if it is at hand."""
    if source.frame is None:
        return ""
    lines, number = lines_of(source.frame.file), source.frame.line
    return printable(lines[number - 1].strip()) if 0 < number <= len(lines) else ""


def at_line(source: Source, skip: Iterable[str]) -> str:
    """` at model.py:12`, seen from outside the helpers in `skip`. Empty if the line is unknown."""
    return f" at {Source(source.skipping(skip).stack)}" if source.stack else ""


def constraints(annotated: Module) -> dict[Value, Op]:
    """The user's constraint that fixes each value's sharding: its own result, and an operand that it was stamped on."""
    found = {}
    for op in annotated.walk():
        if is_constraint(op):
            found[op.result] = op
            if op.operands[0].op is not None and op.operands[0].sharding is op.result.sharding:
                found.setdefault(op.operands[0], op)
    return found


def axes_of(value: Value) -> set[str]:
    """The mesh axes that split a value, or along which it is unreduced."""
    sharding = value.sharding
    if sharding is None:
        return set()
    return {axis.name for axes in (*(dim.axes for dim in sharding.dims), sharding.unreduced) for axis in axes}
