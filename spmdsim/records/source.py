"""Where in the user's code something comes from.

A place is the user's own line. If that calls a model in an installed package, the model's line follows it:

    train.py:15 → qwen3/model.py:563 (layer3/mlp)

Frameworks such as Flax are not models: `nnx.Linear` is on the line that calls it, as `jnp.dot` is.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import NamedTuple

from spmdsim._util.terminal import one_line, printable

PHASES = ("forward", "recomputed", "backward")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep  # its standard library
_DEMO = os.path.join(_PACKAGE, "cli", "demo.py")  # which plays the user
_LIBRARY = re.compile(r"(?:.*[/\\])?(?:site|dist)-packages[/\\](.*)", re.DOTALL)
_FRAMEWORKS = frozenset(
    {"jax", "jaxlib", "flax", "equinox", "haiku", "keras", "optax", "chex", "einops", "aqt", "qwix"}
    | {"jaxtyping", "beartype", "typeguard", "_pytest", "pluggy", "IPython", "ipykernel", "absl"}
)
_COMMAND = os.path.join("", "bin", "spmdsim")
_TRANSFORM = re.compile(r"(?:jvp|transpose|vmap|pmap|xla_pmap|linearize)\((.*)\)", re.DOTALL)
_MACHINERY = re.compile(
    r"|p?jit(\(.*\))?|while|body(_pred)?|cond|branch_\d+_fun|scan|checkpoint|remat\d?|rematted_computation|closed_call"
    r"|call_exported|core_call|eval_jaxpr|shard_map|custom_[jv]{2}p_call\w*|[\w., ]*->[\w. ]*",
    re.DOTALL,
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""

    @property
    def is_spmdsim(self) -> bool:
        """Whether it is one of those through which `predict` traced the user's function."""
        return (self.file.startswith(_PACKAGE) and self.file != _DEMO) or self.file.endswith(_COMMAND)

    def claimed_by(self, packages: Sequence[str]) -> Frame:
        """The same frame, which counts as the user's own if it is in one of these installed packages."""
        inside = _in_library(self.file) if packages else ()
        return _OwnFrame(*self) if any(inside[: len(p.split("."))] == tuple(p.split(".")) for p in packages) else self

    def __str__(self) -> str:
        inside = _in_library(self.file)
        folder = f"{inside[-2]}/" if len(inside) > 1 and not isinstance(self, _OwnFrame) else ""
        return f"{folder}{file_label(self.file)}:{self.line}"


class _OwnFrame(Frame):
    __slots__ = ()


@dataclass(frozen=True)
class Source:
    """A Python call `stack`, innermost first, and JAX's name `path`, such as `jit(f)/transpose(jvp(mlp))/mul`."""

    stack: tuple[Frame, ...] = ()
    path: str = ""

    @cached_property
    def own_frames(self) -> tuple[Frame, ...]:
        """The frames that are in neither an installed library nor spmdsim."""
        return tuple(frame for frame in self.stack if _is_own(frame.file) or isinstance(frame, _OwnFrame))

    @property
    def frame(self) -> Frame | None:
        """The innermost of the user's own frames. Failing that, the innermost."""
        return next(iter(self.own_frames or self.stack), None)

    @cached_property
    def shown_frames(self) -> tuple[Frame, ...]:
        """The user's own frame, then the innermost that it reaches in an installed model. Either may be missing."""
        own = self.own_frames[:1]
        inside = takewhile(lambda frame: frame not in own, self.stack)
        model = next(((frame,) for frame in inside if _is_model(frame.file)), ())
        return own + model or self.stack[:1]

    @property
    def file(self) -> str | None:
        return self.frame.file if self.frame else None

    @property
    def line(self) -> int | None:
        return self.frame.line if self.frame else None

    @property
    def scope(self) -> str:
        """The user's own named scopes, such as `layer3/mlp`."""
        return _scope(self.path)

    @property
    def phase(self) -> str:
        """`forward`, `backward`, or `recomputed` for a forward pass that `jax.checkpoint` repeats."""
        if "rematted_computation" in self.path:
            return "recomputed"
        return "backward" if "transpose(" in self.path else "forward"

    def skipping(self, helpers: Iterable[str]) -> Source:
        """The same place as seen from outside the given files, lines or functions, unless nothing would be left."""
        if not (names := frozenset(helpers)):
            return self
        outside = Source(tuple(frame for frame in self.stack if names.isdisjoint(_names_of(frame))), self.path)
        return outside if outside.own_frames or (outside.stack and not self.own_frames) else self

    def __str__(self) -> str:
        place = " → ".join(map(str, self.shown_frames)) or "an unknown line"
        return one_line(f"{place} ({self.scope})" if self.scope else place)


@lru_cache(maxsize=1024)
def _is_own(file: str) -> bool:
    return file == _DEMO or not (_in_library(file) or file.startswith((_PACKAGE, _PYTHON, "<frozen ")))


@lru_cache(maxsize=1024)
def _in_library(file: str) -> tuple[str, ...]:
    """The parts of an installed module's name. Empty for any other file."""
    found = _LIBRARY.fullmatch(file)
    return tuple(re.split(r"[/\\]", found[1].removesuffix(".py"))) if found else ()


def is_installed(file: str) -> bool:
    return bool(_in_library(file))


def _is_model(file: str) -> bool:
    return bool(inside := _in_library(file)) and inside[0] not in _FRAMEWORKS


@lru_cache(maxsize=4096)
def _names_of(frame: Frame) -> tuple[str, ...]:
    """All by which it can be skipped: its line, its function or class, any end of its path, and its package."""
    parts, inside = frame.file.split(os.sep), _in_library(frame.file)
    ends = (os.sep.join(parts[start:]) for start in range(len(parts)))
    packages = (".".join(inside[: end + 1]) for end in range(len(inside)))
    function = frame.function.rpartition("<locals>.")[2]
    return f"{frame.file}:{frame.line}", frame.function, function, *function.split("."), *ends, *packages


def file_label(file: str) -> str:
    """A file's short name, or `In[4]` for a notebook's cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell else None
    return cell[1] if cell else os.path.basename(file)


@lru_cache(maxsize=1 << 16)
def _scope(path: str) -> str:
    """Drops the primitive at the end and all that JAX added: `jit(f)/jvp(a/b)/while/body/c/mul` is `a/b/c`."""
    names: list[str] = []
    transposed = None  # How many names came before the backward pass.
    pending = _split(path)[-2::-1]
    repeats = []
    while pending:
        part = pending.pop()
        if wrapped := _TRANSFORM.fullmatch(part):
            if part.startswith("transpose("):
                transposed = len(names)
            elif part.startswith("jvp(") and transposed is not None and len(names) > transposed:
                repeats.append((transposed, len(names) - transposed))
                transposed = len(names)
            pending += reversed(_split(wrapped[1]))
        elif not _MACHINERY.fullmatch(part):
            names.append(part)
    for latest, length in reversed(repeats):
        names = _said_once(names, latest, length)
    return "/".join(names)


def _said_once(names: list[str], latest: int, length: int) -> list[str]:
    """A checkpoint's backward pass repeats its scopes: `a/transpose(jvp(b))/a/jvp(b)/checkpoint/c` is `a/b/c`."""
    for start in range(latest + 1):
        if names[start : start + length] == names[start + length : start + 2 * length]:
            return names[:start] + names[start + length :]
    return names


def _split(path: str) -> list[str]:
    """Splits at the slashes that are outside parentheses."""
    parts: list[str] = []
    for piece in path.split("/"):
        if parts and parts[-1].count("(") > parts[-1].count(")"):
            parts[-1] += "/" + piece
        else:
            parts.append(piece)
    return parts


@dataclass(frozen=True)
class Caveat:
    """Something that was guessed or left out, and where."""

    message: str
    source: Source = Source()

    def __str__(self) -> str:
        return printable(f"{self.source}: {self.message}" if self.source.stack else self.message)
