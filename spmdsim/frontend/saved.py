"""Modules as people save them: in any encoding, inside a Markdown fence or a log, as bytecode or HLO, or not at all.

jaxlib's parser trusts its input. Corrupt bytecode can crash it, so a child process turns bytecode into text first.
Deep nesting overflows its stack, so we measure that before it sees the text.
"""

from __future__ import annotations

import ast
import re
from typing import Any

import numpy as np

from spmdsim._util import files, limits, logs
from spmdsim.errors import Error, InputError, LimitError, UnsupportedError
from spmdsim.frontend import child, hlo, stages
from spmdsim.frontend.hlo.ops import respell_ragged_dot
from spmdsim.ir import Module, bindings, hlo_text, read
from spmdsim.ir.syntax import QUANTIZED, STRING
from spmdsim.records.source import Caveat

JAXPR_ADVICE = "This is a jaxpr, not StableHLO. Pass the function, or save `jax.jit(f).lower(*args).as_text()`."
_START = re.compile(r'(?:(?<![\w"])module\b(?: @\S+)?(?: attributes)? \{|"builtin\.module"\(|func\.func |sdy\.mesh @)')
_ALIAS = re.compile(r"^[ \t]*[#!][\w.$]+ = .*", re.MULTILINE)
_ANGLE = re.compile(rf"{STRING}|->|[<>]")
_OPAQUE = re.compile(rf"{STRING}|//[^\n]*|->")


def parse(data: str | bytes, name: str = "") -> tuple[Module, tuple[Caveat, ...]]:
    """`name` is the file that the data came from, if any."""
    try:
        if isinstance(data, bytes) and data.startswith(bindings.BYTECODE_MAGIC):
            return _from_mlir(child.bytecode_to_text(data), ""), ()
        if isinstance(data, bytes) and data.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ")):
            raise InputError("This is a compressed archive. Unpack it, and pass the module inside.")
        if isinstance(data, bytes) and hlo.module_proto(data):
            return hlo.from_proto(data), ()
        text = _unescaped(logs.without_colours(files.decode(data) if isinstance(data, bytes) else files.plain(data)))
        return hlo.from_text(text, name) if _is_hlo(text) else (_from_mlir(text, name), ())
    except Error as error:
        raise type(error)(f"{name}: {error}" if name else str(error)) from None


def _is_hlo(text: str) -> bool:
    """HLO may hold MLIR, as a kernel's configuration."""
    if "func.func" not in text and "vhlo.func" not in text:
        return hlo_text.looks_like_hlo(hlo_text.out_of_log(text))
    return "HloModule " in text[: max(text.find("func.func"), 0)] and not _START.match(text.lstrip())


def exported(data: bytes) -> Any:
    """The Exported that `Exported.serialize()` wrote as `data`, or None if it is something else."""
    if data.startswith(bindings.BYTECODE_MAGIC) or b"\0" not in data[:4] or bindings.BYTECODE_MAGIC not in data:
        return None
    import jax

    try:
        return jax.export.deserialize(bytearray(data))
    except ImportError:
        raise InputError("Reading a serialized Exported needs flatbuffers. Run `pip install flatbuffers`.") from None
    except Exception as error:
        raise InputError(f"This serialized Exported cannot be read ({str(error)[:200]}). Export it again.") from None


def _from_mlir(text: str, name: str) -> Module:
    module = _parse_mlir(text, name)
    for op in module.walk() if "mhlo.ragged_dot" in text else ():
        if op.name == "mhlo.ragged_dot":
            respell_ragged_dot(op)
    return module


def _parse_mlir(text: str, name: str) -> Module:
    stages.is_stage(text, "This stage")
    _refuse_other_languages(text, name)
    _check_nesting(text)
    try:
        parsed = _parsed(text)
    except InputError:
        text = _without_surroundings(logs.without_prefixes(text, _START))
        _check_nesting(text)
        try:
            parsed = _parsed(text)
        except InputError as error:
            raise _advised(error, text) from None
    if not any(op.operation.name == "func.func" for op in parsed.body.operations):
        _without_surroundings(text)  # MLIR reads several modules as one that holds them: this says so
    return hlo.as_lowered(read.read(parsed, name), parsed.context)


def _parsed(text: str) -> Any:
    """Another vendor's compiler leaves attributes in its own dialect, which mean nothing to XLA. They are blanked."""
    while True:
        try:
            return bindings.parse(text)
        except InputError as error:
            dialect = re.search(r'\d: `?[#!]"(\w+)"<', str(error))  # as MLIR quotes one of a dialect that it lacks
            if not dialect or text == (text := _without_dialect(text, dialect[1])):
                raise


def _without_dialect(text: str, dialect: str) -> str:
    """A tensor's encoding goes, and any other attribute becomes `unit`. Lines keep their numbers."""
    kept, place = [], 0
    for found in re.finditer(rf"{STRING}|(, *|= *)?([#!]){dialect}(?:\.[\w.$]+|(?=<))", text):
        if found.start() < place or not found[2] or (found[2] == "!" and "=" not in (found[1] or "")):
            continue
        end = _end_of_angles(text, found.end())
        is_encoding = "," in (found[1] or "") and text.startswith(">", end)
        blank = "" if is_encoding else f"{found[1] or ''}unit"
        kept += [text[place : found.start()], blank.ljust(len(blank) + text.count("\n", found.start(), end), "\n")]
        place = end
    return "".join([*kept, text[place:]])


def _end_of_angles(text: str, start: int) -> int:
    depth = 0
    for mark in _ANGLE.finditer(text, start) if text.startswith("<", start) else ():
        if not (depth := depth + (mark[0] == "<") - (mark[0] == ">")):
            return mark.end()
    return start


def _unescaped(text: str) -> str:
    """A notebook shows `lowered.as_text()` as a quoted Python string."""
    stripped = text.strip()
    if stripped[:1] in ("'", '"') and "\n" not in stripped and "\\n" in stripped and stripped[-1] == stripped[0]:
        try:
            return str(ast.literal_eval(stripped))
        except (SyntaxError, ValueError):
            pass
    return text


def _refuse_other_languages(text: str, name: str) -> None:
    if not text.strip():
        raise InputError("The input is empty. Save `lowered.as_text()` in it.")
    if "func.func" in text or "vhlo.func" in text:
        return
    if re.search(r"\{ (\S*lambda\S*) .*;.*\. \S*let", text, re.DOTALL if len(text) < 10_000 else 0):
        raise InputError(JAXPR_ADVICE)
    if '"spmdsim.decisions"' in text or text.lstrip().startswith("# spmdsim snapshot"):
        raise InputError("This is a record of collectives, not a program. `spmdsim diff` sets it against another.")
    if not _START.search(text):
        raise InputError(
            "This is not MLIR or HLO: it has no module. Save `jax.jit(f).lower(*args).as_text()`."
            + " If it is a log, it has no warning that `spmdsim explain` knows."
            * name.endswith((".log", ".out", ".err"))
        )


def _advised(error: InputError, text: str) -> Error:
    if "!quant." in text:
        return UnsupportedError(QUANTIZED)
    advice = "Correct it there, or save `lowered.as_text()` again, whole."
    return InputError(f"{str(error).rstrip('.')}. {advice}")


def _depths(text: str) -> np.ndarray:
    """The nesting depth after each bracket outside strings and comments."""
    opening, closing = b"([{<", b")]}>"
    others = bytes(set(range(256)) - set(opening + closing))
    brackets = np.frombuffer(_OPAQUE.sub("", text).encode(errors="replace").translate(None, others), np.uint8)
    return np.cumsum(np.where(np.isin(brackets, list(opening)), np.int8(1), np.int8(-1)), dtype=np.int32)


def _check_nesting(text: str) -> None:
    """An alias nests too, when it is defined by others, and can stand for far more text than the file holds."""
    depths = _depths(text)
    deepest = int((depths - np.minimum.accumulate(np.minimum(depths, 0))).max(initial=0))
    aliases: dict[str, tuple[int, int]] = {}  # the depth and length of each, once expanded
    for definition in _ALIAS.findall(text):
        name, *names = re.findall(r"[#!][\w.$]+", definition)
        used = [aliases[other] for other in names if other in aliases]
        own = 1 if name.startswith("#loc") and "[" not in definition else int(_depths(definition).max(initial=1))
        depth, length = own + max((d for d, _ in used), default=0), len(definition) + sum(n for _, n in used)
        aliases[name] = depth, length
        if length > len(text) + (1 << 24):
            raise LimitError(f"The alias {name} expands to {length} characters. Check that this is the right file.")
        deepest = max(deepest, depth)
    if deepest > limits.BRACKET_DEPTH:
        raise LimitError(
            f"The module nests brackets over {limits.BRACKET_DEPTH} deep, which could crash MLIR's parser. "
            "Check that this is the right file."
        )


def _without_surroundings(text: str) -> str:
    """Blanks every line but the module's and its aliases, so that line numbers stay true."""
    kept, depth, modules = [], 0, 0
    for line in text.replace("\xa0", " ").split("\n"):
        start = _START.search(line) if depth <= 0 else None
        if start:
            line, depth = line[start.start() :], 0
            modules += "module" in start[0]
        if start or depth > 0:
            bare = _OPAQUE.sub("", line)
            depth += bare.count("{") - bare.count("}")
        else:
            alias = re.search(r"#loc\d* = loc\(.*", line) or _ALIAS.match(line)
            line = alias[0] if alias else ""
        kept.append(line)
    if modules > 1:
        raise InputError(f"There are {modules} modules here, where one is expected. Save each in its own file.")
    return "\n".join(kept)
