"""Shardings as Python to paste. It needs nothing but the function's arguments, whatever pytrees those are.

rules = {'up': P('fsdp', 'tp'), 'down': P('tp', 'fsdp')}
in_specs = (by_path('state', state), P('fsdp', None))
out_specs = (in_specs[0], P())
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from spmdsim.analysis.names import argument_names, result_names
from spmdsim.compiler.prediction import Prediction
from spmdsim.search.advice import unread
from spmdsim.search.paths import keys_of, rules_for
from spmdsim.sharding.spec import Spec, format_spec

_WIDTH = 110
_BY_PATH = """\
def by_path(name, tree):
    def spec(path, _):
        path = f"/{name}/{jax.tree_util.keystr(path, simple=True, separator='/')}"
        return next((spec for rule, spec in rules.items() if fnmatch.fnmatchcase(path, f"*/{rule}")), P())
    return jax.tree.map_with_path(spec, tree)"""


class Part(NamedTuple):
    """A pytree's structure, with the position of each leaf among the module's arguments or results, if it has one."""

    tree: Any
    positions: tuple[int | None, ...]

    @staticmethod
    def of(nested: Any) -> Part:
        leaves, tree = jax.tree.flatten(nested)
        return Part(tree, tuple(leaves))

    def children(self) -> list[Part]:
        rest = iter(self.positions)
        return [Part(child, tuple(itertools.islice(rest, child.num_leaves))) for child in self.tree.children()]

    def paths(self) -> list[Any]:
        return [path for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(range(len(self.positions))))]

    def specs(self, specs: Sequence[Spec]) -> tuple[Spec, ...]:
        return tuple(() if at is None or not any(specs[at]) else specs[at] for at in self.positions)


class Code:
    """`left_open` are the results for which it can only say None: those in a pytree that it has no way to build."""

    def __init__(self, prediction: Prediction, arguments: Sequence[Spec], results: Sequence[Spec]) -> None:
        self._arguments, self._results = arguments, results
        self.left_open: set[int | None] = set()
        self._by_path: dict[str, Spec | None] = {}
        self._known: dict[tuple[Any, tuple[Spec, ...]], str] = {}
        positional, keywords, returned = _parts(prediction)
        texts = [self._argument(name, part, f"in_specs[{index}]") for index, (name, part) in enumerate(positional)]
        self._lines = [_filled("in_specs = ", _bracketed("()", texts))]
        if keywords:
            texts = [f"{name!r}: {self._argument(name, part, f'kwarg_specs[{name!r}]')}" for name, part in keywords]
            self._lines.append(_filled("kwarg_specs = ", _bracketed("{}", texts)) + "  # for jax.device_put")
        self._lines.append(_filled("out_specs = ", self._result(returned)))

    def lines(self) -> Iterator[str]:
        if self._by_path:
            yield "import fnmatch"
            yield "rules = {  # The first that matches the end of an array's path counts. Other arrays are replicated."
            yield from (f"    {rule!r}: {format_spec(spec or ())}," for rule, spec in rules_for(self._by_path).items())
            yield "}"
            yield _BY_PATH
        yield from self._lines

    def _argument(self, name: str, part: Part, written_as: str) -> str:
        specs = part.specs(self._arguments)
        if len(set(specs)) <= 1:
            return format_spec(specs[0]) if specs else "None"
        label = "/".join(keys_of(name))
        for path, spec in zip(part.paths(), specs):
            self._by_path[f"{label}/{jax.tree_util.keystr(path, simple=True, separator='/')}"] = spec or None
        self._note(part, written_as)
        return f"by_path({label!r}, {name})"

    def _note(self, part: Part, written_as: str) -> None:
        """A step's new state is laid out like its old, and a gradient like the weights inside that."""
        self._known.setdefault((part.tree, part.specs(self._arguments)), written_as)
        paths, start = part.paths(), 0
        for child in part.children():
            if len(set(child.specs(self._arguments))) > 1 and not isinstance(paths[start][0], _FLAT):
                self._note(child, written_as + jax.tree_util.keystr(paths[start][:1]))
            start += len(child.positions)

    def _result(self, part: Part) -> str:
        specs = part.specs(self._results)
        if len(set(specs)) <= 1:
            return format_spec(specs[0]) if specs else "None"
        if (part.tree, specs) in self._known:
            return self._known[part.tree, specs]
        kind, keys = part.tree.node_data()
        if kind not in (dict, list, tuple):
            self.left_open.update(part.positions)
            return "None"
        texts = list(map(self._result, part.children()))
        if kind is dict:
            return _bracketed("{}", [f"{key!r}: {text}" for key, text in zip(keys, texts)])
        brackets = "[]" if kind is list else "()"
        return (
            f"{_bracketed(brackets, texts[:1])} * {len(texts)}"
            if len(texts) > 2 and len(set(texts)) == 1
            else _bracketed(brackets, texts)
        )


_FLAT = jax.tree_util.FlattenedIndexKey


def _parts(prediction: Prediction) -> tuple[list[tuple[str, Part]], list[tuple[str, Part]], Part]:
    """The positional and the keyword arguments with their names, and the result.

    A saved module has no pytrees, but it has the path of each array.
    """
    convention, names = prediction.program.convention, argument_names(prediction)
    args, kwargs = Part(convention.in_tree, tuple(unread.positions(prediction.program))).children()
    is_flat = not convention.out_dtypes and all(jax.tree_util.treedef_is_leaf(each.tree) for each in args.children())
    given = {at: keys_of(names[at]) for at in args.positions if at is not None}
    if is_flat and any(len(keys) > 1 for keys in given.values()):
        returned = {at: keys_of(result_names(prediction)[at])[1:] for at in convention.results}
        roots = itertools.groupby(given, key=lambda at: given[at][0])
        positional = [(root, Part.of(_nested({at: given[at][1:] for at in group}))) for root, group in roots]
        return positional, [], Part.of(_nested(returned))
    positional = [(_name(part, names) or f"args[{index}]", part) for index, part in enumerate(args.children())]
    return (
        positional,
        list(zip(kwargs.tree.node_data()[1], kwargs.children())),
        Part(convention.out_tree, convention.results),
    )


def _name(part: Part, names: Sequence[str]) -> str:
    """What the function calls an argument, from the name of any of its leaves."""
    for path, at in zip(part.paths(), part.positions):
        if at is not None and not names[at].startswith("argument "):
            name, end = (re.sub(r"<flat index (\d+)>", r"\1", each) for each in (names[at], jax.tree_util.keystr(path)))
            if name.endswith(end):
                return name.removesuffix(end)
    return ""


def _nested(keys: dict[int, list[str]]) -> Any:
    """Tuples and dicts in which each position lies at its keys."""
    if not all(keys.values()):
        return next(iter(keys)) if len(keys) == 1 else tuple(keys)
    groups = itertools.groupby(keys, key=lambda at: keys[at][0])
    children = {key: _nested({at: keys[at][1:] for at in group}) for key, group in groups}
    return tuple(children.values()) if list(children) == list(map(str, range(len(children)))) else children


def _bracketed(brackets: str, parts: Sequence[str]) -> str:
    return f"{brackets[0]}{', '.join(parts)}{',' if brackets == '()' and len(parts) == 1 else ''}{brackets[1]}"


def _filled(start: str, text: str) -> str:
    """Broken only between the items of brackets."""
    words = re.sub(r"(?<!\),) ", "\0", start + text)
    lines = textwrap.wrap(words, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")
