"""HLO from before partitioning, which is what one can get from a job that is running.

    text or proto ──► StableHLO, by jaxlib ──► the module as it was lowered

`text.py` makes the text fit for XLA's parser, `ops.py` gives the ops their usual spelling, and `shardy.py` puts back
the meshes, shardings and `shard_map`s that HLO carries in attributes and custom calls. A module with no mesh, as from
PyTorch/XLA, keeps its `mhlo.sharding` strings for `compiler/simplify/gspmd.py`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from spmdsim.errors import InputError
from spmdsim.frontend import child
from spmdsim.frontend.hlo import ops, shardy, text
from spmdsim.ir import NO_ATTRS, Function, Location, Module, bindings, read, write
from spmdsim.records import gaps
from spmdsim.records.source import Caveat, Source

_CUT_SHORT = Caveat(
    f"{gaps.CUT_SHORT}, and only the part that is there was predicted. "
    "The rest has collectives of its own, and could change these."
)


def from_text(given: str, name: str = "") -> tuple[Module, tuple[Caveat, ...]]:
    """`name` is the file that it came from, if any."""
    tidy = text.tidied(given, name)
    parsed = bindings.parse(child.hlo_to_text(tidy.text.encode(errors="replace"), "hlo-text"))
    module = read.read(parsed)

    def source_of(numbered: Location) -> Source:
        return tidy.source_at(int(numbered.source.path)) if numbered.source.path.isdecimal() else Source()

    for op in module.walk():
        op.loc = Location(source_of, op.loc)
    return _restored(module, tidy.header, parsed.context), (_CUT_SHORT,) if tidy.is_cut else ()


def from_proto(data: bytes) -> Module:
    converted = child.hlo_to_text(module_proto(data), "hlo-proto")
    parsed, header = bindings.parse(converted), text.Header(donated=text.donated_in(converted.partition("\n")[0]))
    return _restored(read.read(parsed), header, parsed.context)


def as_lowered(module: Module, context: Any) -> Module:
    """StableHLO that is ready for XLA, as PyTorch/XLA writes it, hides Shardy's annotations just as HLO does."""
    if not shardy.hides_meshes(module):
        return module
    callees_first = dict(reversed(ops.called_functions(module).items()))
    return _restored(
        dataclasses.replace(module, functions=callees_first), text.Header(module.partitions, module.replicas), context
    )


def module_proto(data: bytes) -> bytes:
    """The `HloModuleProto` that `data` is or holds. Empty if it is something else.

    A module's first field is its name. That of a dump's `HloProto` is the module, and a snapshot's is an `HloProto`.
    """
    for _ in range(3):
        field, rest = _first_field(data)
        if 0 < len(field) < 1000 and field.decode(errors="replace").isprintable():
            return data if rest.startswith(b"\x12") else b""  # the name of its entry computation
        data = field
    return b""


def _first_field(message: bytes) -> tuple[bytes, bytes]:
    """The bytes of field 1, which follow their count in base 128, and the byte after them."""
    size = 0
    for place, byte in enumerate(message[1:6] if message.startswith(b"\n") else b""):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            end = place + 2 + size
            return message[place + 2 : end], message[end : end + 1]
    return b"", b""


def _restored(module: Module, header: text.Header, context: Any) -> Module:
    ops.respell(module)
    try:
        module = shardy.restored(module, header, context)
    except (LookupError, ValueError) as error:
        raise InputError(f"The HLO's shardings do not fit together ({error}). Give it as XLA wrote it.") from None
    module = dataclasses.replace(module, functions=ops.called_functions(module), replicas=header.replicas)
    _mark_donated(module.main, header.donated)
    write.to_mlir(module)  # HLO's parser has not looked inside the shardings.
    return module


def _mark_donated(main: Function, donated: frozenset[int]) -> None:
    given = enumerate(main.arg_attrs or [NO_ATTRS] * len(main.body.args))
    main.arg_attrs = [attrs.replace(**{"jax.buffer_donor": True}) if i in donated else attrs for i, attrs in given]
