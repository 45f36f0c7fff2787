"""Gives the ops that come back from HLO the spelling that JAX lowers them in.

    mhlo.topk, mhlo.erf                          chlo.top_k, chlo.erf
    a custom call and its get_tuple_elements     a custom call with several results
    broadcast, reshape, broadcast                a broadcast that expands dimensions of size 1

The module was just read, so it is edited in place.
"""

from __future__ import annotations

import re

from spmdsim.errors import UnsupportedError
from spmdsim.frontend.hlo.text import ELIDED
from spmdsim.ir import NO_ATTRS, Attrs, Block, Function, Literal, Module, Op, Type, Value
from spmdsim.ir.attr_text import parse_attr
from spmdsim.ir.dataflow import blocks_in, users
from spmdsim.ir.literal import parse_dense
from spmdsim.ir.ops import ELEMENTWISE, called_computations, callee

_HLO_ONLY = dict.fromkeys(("xla_shape", "result_layout", "source_layout"))


def respell(module: Module) -> None:
    for function in module.functions.values():
        _without_tuples(function.body)
        _join_broadcasts(function.body)
    for op in module.walk():
        op.attrs = op.attrs.replace(**_HLO_ONLY)
        chlo_name = op.name.replace("mhlo.", "chlo.")
        if target_of(op) == ELIDED:
            op.name, op.attrs = "constant", Attrs(value=_elided(op.result.type))
        elif op.name == "mhlo.topk":
            if op.attrs.get("largest") is False:
                raise UnsupportedError(f"The top-k at {op.loc.source} takes the smallest. Negate its input instead.")
            op.name, op.attrs = "chlo.top_k", Attrs(k=op.attrs.k)
        elif op.name == "mhlo.ragged_dot":
            respell_ragged_dot(op)
        elif chlo_name in ELEMENTWISE and chlo_name != op.name:
            op.name, op.attrs = chlo_name, NO_ATTRS


def respell_ragged_dot(op: Op) -> None:
    """CHLO lists flatly the dimensions that MHLO nests."""
    fields = ", ".join(re.findall(r"\w+ = \[[^]]*]", op.attrs.ragged_dot_dimension_numbers.text))
    op.name = "chlo.ragged_dot"
    op.attrs = Attrs(ragged_dot_dimension_numbers=parse_attr("", f"#chlo.ragged_dot<{fields}>", {}))


def target_of(op: Op | None) -> str:
    return op.attrs.call_target_name if op and op.name == "custom_call" else ""


def replace_uses(body: Block, new: dict[Value, Value]) -> None:
    def latest(value: Value) -> Value:
        while value in new:
            value = new[value]
        return value

    for block in blocks_in(body) if new else ():
        block.returns = tuple(map(latest, block.returns))
        for op in block.ops:
            op.operands = tuple(map(latest, op.operands))


def called_functions(module: Module) -> dict[str, Function]:
    """Every computation has become a function, those that were copied into a loop or a reduction too."""
    names = [module.entry]
    found = set(names)
    for name in names:
        for op in module.functions[name].body.walk():
            fresh = {*called_computations(op), callee(op) or ""} & module.functions.keys() - found
            names += sorted(fresh)
            found |= fresh
    return {name: module.functions[name] for name in names}


def _elided(type: Type) -> Literal:
    text = f"dense_resource<__elided__> : {type.text}"
    return Literal(type, lambda: parse_dense(text, type), spell=lambda: text)


def _without_tuples(body: Block) -> None:
    uses = users(body)
    new: dict[Value, Value] = {}
    for op in body.walk():
        if op.name == "custom_call" and len(op.results) == 1 and op.result.type.text.startswith("tuple<"):
            parts = [user for user in uses[op.result] if user and user.name == "get_tuple_element"]
            if parts == uses[op.result]:
                op.results = tuple(Value(type, op) for type in op.result.type.elements)
                new |= {part.result: op.results[part.attrs.index] for part in parts}
    for block in blocks_in(body):
        block.ops = [op for op in block.ops if op.name != "get_tuple_element" or op.result not in new]
    replace_uses(body, new)


def _join_broadcasts(body: Block) -> None:
    """HLO expands a dimension of size 1 by dropping it first. Left apart, those three ops would be folded anew."""
    uses, gone = users(body), set[Op]()
    for last in (op for op in body.walk() if op.name == "broadcast_in_dim"):
        drop = last.operands[0].op
        first = drop.operands[0].op if drop and drop.name == "reshape" else None
        if not (drop and first and first.name == "broadcast_in_dim"):
            continue
        kept, shape = last.attrs.broadcast_dimensions, last.result.shape
        narrow = tuple(size if d in kept else 1 for d, size in enumerate(shape))
        is_private = all(len(uses[op.result]) == 1 and op.result.sharding is None for op in (first, drop))
        if (
            is_private
            and first.result.shape == narrow
            and not any(op.attrs.get("mhlo.sharding") for op in (first, drop))
        ):
            last.operands = first.operands
            last.attrs = last.attrs.replace(broadcast_dimensions=first.attrs.broadcast_dimensions)
            gone |= {first, drop}
    for block in blocks_in(body):
        block.ops = [op for op in block.ops if op not in gone]
