"""Makes HLO text fit for XLA's parser, which wants one whole module and nothing around it.

    [rank0]: ENTRY main {                         ENTRY main {
    [rank0]:   c = f32[99] constant({...})   ->     c = f32[99] custom-call(), custom_call_target="spmdsim.elided"
    [rank0]:   d = f32[99] negate(c)                d = f32[99] negate(c)
    [rank0]:   e = f32[99] ad                       ROOT spmdsim.rest = (f32[99]) tuple(d) }

The parser would make up numbers for a constant that was left out. Each instruction stays on its line, so that the
parser's messages point into the user's file. Releases of XLA spell source lines in different ways, so we read those
ourselves, and leave only the instruction's line number in its metadata.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from spmdsim._util.settings import settings
from spmdsim.errors import InputError
from spmdsim.ir import hlo_text
from spmdsim.ir.hlo_text import Computation, HloModule, Instruction
from spmdsim.ir.syntax import STRING
from spmdsim.records.source import Frame, Source

ELIDED = "spmdsim.elided"
_BRACES = rf'\{{(?:[^{{}}"]|{STRING}|\{{[^{{}}]*+\}})*+\}}'
_METADATA = re.compile(rf"({STRING})|,\s*metadata={_BRACES}|//.*")
_BEFORE = "To predict, give the dump's `before_optimizations.txt`, or save `jax.jit(f).lower(*args).as_text()`."


class Header(NamedTuple):
    """The `HloModule` line: the devices, the parameters and results that XLA may shard, and those it may reuse."""

    partitions: int = 1
    replicas: int = 1
    free_parameters: tuple[bool, ...] = ()
    free_results: tuple[bool, ...] = ()
    donated: frozenset[int] = frozenset()


class Tidy(NamedTuple):
    text: str
    header: Header
    is_cut: bool
    source_at: Callable[[int], Source]


def tidied(given: str, name: str) -> Tidy:
    module = hlo_text.parse(hlo_text.out_of_log(given))
    entry = _entry_of(module)
    if module.is_cut:
        _end_early(entry)
    header = Header(
        module.setting("num_partitions") or 1,
        module.setting("replica_count") or 1,
        () if module.is_cut else _flags(module, "parameters"),
        () if module.is_cut else _flags(module, "output"),
        frozenset() if module.is_cut else donated_in(module.header),
    )
    return Tidy(_written(module), header, module.is_cut, _sources(module, name))


def donated_in(header: str) -> frozenset[int]:
    """From `input_output_alias={ {0}: (3, {}, may-alias) }` and `buffer_donor={ (3, {}) }`.

    With very many arguments XLA takes them as one tuple, and the same one is `(0, {3})`.
    """
    settings = " ".join(re.findall(rf"\b(?:input_output_alias|buffer_donor)={_BRACES}", header))
    return frozenset(int(element or number) for number, element in re.findall(r"\((\d{1,9}), ?\{(\d{0,9})\}", settings))


def _sources(module: HloModule, file: str) -> Callable[[int], Source]:
    """By an instruction's line. Where the dump has no lines of source, those of its own `file` stand in."""
    at = {each.line: each for c in module.computations.values() for each in c.instructions.values()}
    has_lines = module.tables["StackFrames"] or any("source_file=" in text for text in module.texts())
    packages = settings().packages

    @cache
    def source_at(line: int) -> Source:
        source = module.source(at[line]) if line in at else Source()
        stack = source.stack if has_lines or not file else (Frame(file, line),)
        return Source(tuple(frame.claimed_by(packages) for frame in stack if not frame.is_spmdsim), source.path)

    return source_at


def _entry_of(module: HloModule) -> Computation:
    entry = module.entry
    if "is_scheduled=true" in module.header or (entry and re.search(r"_spmd\b", entry.name)):
        raise InputError(f"This HLO is already partitioned: `spmdsim observe` lists its collectives. {_BEFORE}")
    if entry is None and module.is_cut:
        raise InputError("The HLO stops before its ENTRY computation, which has the arguments. Give the whole dump.")
    if entry is None:
        raise InputError(f"This is a part of some HLO: `spmdsim observe` lists any collectives in it. {_BEFORE}")
    return entry


def _flags(module: HloModule, of: str) -> tuple[bool, ...]:
    found = re.search(rf"allow_spmd_sharding_propagation_to_{of}=\{{([a-z,]+)\}}", module.header)
    return tuple(word == "true" for word in found[1].split(",")) if found else ()


def _end_early(entry: Computation) -> None:
    """The parameters so far are the arguments, and all that nothing has used yet are the results."""
    kept = list(entry.instructions.values())
    targets = [each.string("custom_call_target") for each in kept]
    for place in reversed(range(len(kept))):  # A shard_map that has begun must end.
        if targets[place].endswith(("LocalToGlobalShape", "ShardToFullShape")):
            break
        if targets[place].endswith(("GlobalToLocalShape", "FullToShardShape")):
            del kept[place:]
    if not kept:
        raise InputError("The HLO stops at the start of its ENTRY computation. Give the whole dump.")
    parameters = sorted((each for each in kept if each.opcode == "parameter"), key=lambda p: p.literal.zfill(9))
    for number, parameter in enumerate(parameters):
        parameter.text = re.sub(r" parameter\(\d+\)", f" parameter({number})", parameter.text, count=1)
    if not entry.marked_root or entry.marked_root != kept[-1].name:
        used = {operand.partition("#")[0] for each in kept for operand in each.operands}
        ends = [each for each in kept if each.name not in used and each.shape_text != "()"]
        shapes, names = (", ".join(row) for row in zip(*((each.shape_text, f"%{each.name}") for each in ends or kept)))
        kept.append(Instruction("spmdsim.rest", f"({shapes}) tuple({names})", kept[-1].line))
    entry.instructions, entry.marked_root = {each.name: each for each in kept}, kept[-1].name


def _written(module: HloModule) -> str:
    lines: dict[int, list[str]] = defaultdict(list)
    lines[1].append(_opening(module))
    for computation in module.computations.values():
        if instructions := list(computation.instructions.values()):
            lines[instructions[0].line].append(f"{'ENTRY ' * (computation is module.entry)}%{computation.name} {{")
            for each in instructions:
                root = "ROOT " if each.name == computation.marked_root else ""
                lines[each.line].append(f"{root}%{each.name} = {_spelled(each)}")
            lines[instructions[-1].line].append("}")
    return "\n".join(" ".join(lines.get(number, ())) for number in range(1, max(lines) + 1))


def _opening(module: HloModule) -> str:
    """Of all the settings only the meshes matter, and another release of XLA may not know the others."""
    name = re.search(r"HloModule %?([\w.\-]+)", module.header)
    meshes = re.search(rf", frontend_attributes={_BRACES}", module.header)
    return f"HloModule {name[1] if name else 'main'}{meshes[0] if meshes else ''}"


def _spelled(instruction: Instruction) -> str:
    text = _METADATA.sub(r"\1", instruction.text)
    if "..." in text and instruction.opcode == "constant":
        text = re.sub(r" constant\([{} ]*\.\.\.[{} ]*\)", f' custom-call(), custom_call_target="{ELIDED}"', text)
    label = str(instruction.line)
    if instruction.opcode == "parameter":  # JAX gives the argument's name there.
        label = instruction.string("op_name") or instruction.name
    escaped = "".join(f"\\{byte:03o}" for byte in label.encode(errors="replace"))
    return f'{text}, metadata={{op_name="{escaped}"}}'
