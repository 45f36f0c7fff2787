"""A pytree of specs as Python to paste. Repeats are folded, since `jax.jit` takes a prefix of the pytree:

({'layers': [{'up': P(None, 'model'), 'down': P('model', None)}] * 32, 'norms': P()}, P('data', None))
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from spmdsim._util.terminal import one_line
from spmdsim.sharding.spec import Spec, format_spec

_WIDTH = 100


Known = Mapping[tuple[Any, tuple[Spec, ...]], str]


def literal(
    tree: Any, specs: Sequence[Spec], name: str | Sequence[str], known: Known | None = None, indent: int = 0
) -> str:
    """`tree` is a PyTreeDef with a spec for each leaf. `name` is how the code calls it, or each of its children.

    `known` has the expressions for parts that are already written out.
    """
    texts = list(map(format_spec, specs))
    if len(set(texts)) <= 1:
        return texts[0] if texts else "None"
    if known and (tree, tuple(specs)) in known:
        return known[tree, tuple(specs)]
    kind, keys = tree.node_data()
    method, fields = _replaceable(kind, len(tree.children()))
    if not method and kind not in (dict, list, tuple):
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(len(texts))))]
        return f"jax.tree.structure({name}).unflatten({_bracketed('[]', texts, indent, paths)})"
    keys = keys if kind is dict else range(len(tree.children()))
    steps = [f".{field}" for field in fields] or [f"[{key!r}]" for key in keys]
    names = [name + step for step in steps] if isinstance(name, str) else name
    parts = [
        literal(child, own, called, known, indent + 4) for (child, own), called in zip(_children(tree, specs), names)
    ]
    if method:
        return f"{name}.{method}" + _bracketed("()", [f"{field}={part}" for field, part in zip(fields, parts)], indent)
    if kind is dict:
        return _bracketed("{}", [f"{key!r}: {part}" for key, part in zip(keys, parts)], indent)
    brackets = "[]" if kind is list else "()"
    if len(parts) > 1 and len(set(parts)) == 1:
        return f"{_bracketed(brackets, parts[:1], indent)} * {len(parts)}"
    return _bracketed(brackets, parts, indent, () if isinstance(name, str) else name)


def _replaceable(kind: type, children: int) -> tuple[str, Sequence[str]]:
    """For a named tuple, as in Optax, or a dataclass of Flax's: the method that copies it, and its fields."""
    if fields := getattr(kind, "_fields", ()):
        return "_replace", fields
    if dataclasses.is_dataclass(kind) and hasattr(kind, "replace"):
        fields = [field.name for field in dataclasses.fields(kind) if field.metadata.get("pytree_node", True)]
    return ("replace", fields) if len(fields) == children else ("", ())


def known_parts(tree: Any, specs: Sequence[Spec], name: str) -> Known:
    """The children of a tuple that has been written out as `name`. A step's new state is laid out like its old."""
    return {child: f"{name}[{index}]" for index, child in enumerate(_children(tree, specs))}


def _children(tree: Any, specs: Sequence[Spec]) -> Iterator[tuple[Any, tuple[Spec, ...]]]:
    rest = iter(specs)
    return ((child, tuple(itertools.islice(rest, child.num_leaves))) for child in tree.children())


def _bracketed(brackets: str, parts: Sequence[str], indent: int, names: Sequence[str] = ()) -> str:
    """Parts that take a line each are followed by their `names`, where the code itself would not say which is which."""
    opening, closing = brackets[0], brackets[1]
    comma = "," if opening == "(" and len(parts) == 1 else ""
    line = f"{opening}{', '.join(parts)}{comma}{closing}"
    if "\n" not in line and indent + len(line) <= _WIDTH:
        return line
    comments = [f"  # {one_line(name)}" for name in names] or [""] * len(parts)
    lines = (f"\n{' ' * (indent + 4)}{part},{comment}" for part, comment in zip(parts, comments))
    return opening + "".join(lines) + f"\n{' ' * indent}{closing}"
