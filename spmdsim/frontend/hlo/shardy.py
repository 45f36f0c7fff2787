"""Puts back Shardy's annotations, which HLO has no ops for.

    in HLO                                                    as JAX lowered it
    a Sharding custom call                                    sdy.sharding_constraint
    xla.sdy.GlobalToLocalShape, a call, LocalToGlobalShape    sdy.manual_computation
    xla.sdy.FuncResultSharding                                the sharding of a function's result
    xla.sdy.ShardingGroup, xla.sdy.PropagationBarrier         sdy.sharding_group, sdy.propagation_barrier

A sharding is Shardy's own text in a frontend attribute, or in newer releases HLO's `sharding=` with named axes.
XLA: `sdy_round_trip/import_shardy_attrs.cc` and `shard_map_import.cc`.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir

from spmdsim._util import limits
from spmdsim.frontend.hlo import named
from spmdsim.frontend.hlo.ops import replace_uses, target_of
from spmdsim.frontend.hlo.text import Header
from spmdsim.ir import NO_ATTRS, Attrs, Block, Function, Module, Op, Raw, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.dataflow import blocks_in
from spmdsim.ir.ops import callee
from spmdsim.ir.sdy_attrs import holds_shardings, read_mesh, read_shardings
from spmdsim.ir.syntax import STRING, integers, split_hlo_sharding, unquote
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding

_HLO, _FRONTEND = "mhlo.sharding", "mhlo.frontend_attributes"
_ENTER, _LEAVE = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
_KEEP_THEIR_SHARDINGS = re.compile(r"send|recv|after_all|xla_(ffi_)?python_\w+_callback")


def restored(module: Module, header: Header, context: Any) -> Module:
    """`context` is MLIR's, for parsing. Raises a LookupError or a ValueError if the annotations are damaged."""
    texts = {attrs.get(_HLO) for attrs in _all_attrs(module)} - {None, "{replicated}"}
    if texts and not any(map(named.is_named, texts)) and not hides_meshes(module):
        tiled = (math.prod(integers(counts)) for text in texts for counts in re.findall(r"devices=\[(.*?)\]", text))
        _fix_what_xla_may_not_choose(module.main, header)
        return dataclasses.replace(module, attrs=NO_ATTRS, partitions=max([header.partitions, *tiled]))
    restorer = _Restorer(module, context)
    for function in module.functions.values():  # XLA lists each before its callers.
        restorer.function(function)
    meshes = tuple(dict.fromkeys([*restorer.meshes.values(), *module.meshes, *restorer.used]))
    partitions = max([header.partitions, *(mesh.size for mesh in meshes)])
    return dataclasses.replace(module, attrs=NO_ATTRS, meshes=meshes, partitions=partitions)


def hides_meshes(module: Module) -> bool:
    return bool(_hidden(module.attrs, "meshes"))


def _all_attrs(module: Module) -> Iterator[Attrs]:
    yield from (*module.main.arg_attrs, *module.main.result_attrs)
    yield from (op.attrs for op in module.walk())


def _fix_what_xla_may_not_choose(main: Function, header: Header) -> None:
    """For GSPMD it is the header that tells a replicated array from one whose sharding is left to propagation."""

    def marked(given: Sequence[Attrs], count: int, free: tuple[bool, ...]) -> Sequence[Attrs]:
        if len(free) not in (1, count):
            return given
        changed = []
        for attrs, is_free in zip(given or [NO_ATTRS] * count, free * count):
            text = attrs.get(_HLO, "{replicated}")
            changed.append(attrs.replace(**{_HLO: None if is_free and text == "{replicated}" else text}))
        return changed

    main.arg_attrs = marked(main.arg_attrs, len(main.body.args), header.free_parameters)
    main.result_attrs = marked(main.result_attrs, len(main.body.returns), header.free_results)
    main.result_shardings = [None] * len(main.result_attrs)


def _hidden(attrs: Attrs, name: str) -> str:
    return str(attrs.get(_FRONTEND, NO_ATTRS).get(f"xla.sdy.{name}", ""))


def _plain(attrs: Attrs) -> Attrs:
    if _HLO not in attrs and _FRONTEND not in attrs:
        return attrs
    others = {name: value for name, value in attrs.get(_FRONTEND, NO_ATTRS).items() if not name.startswith("xla.sdy.")}
    return attrs.replace(**{_HLO: None, _FRONTEND: Attrs(**others) if others else None})


class _Restorer:
    def __init__(self, module: Module, context: Any) -> None:
        self.module, self.context = module, context
        text = _hidden(module.attrs, "meshes")
        self.meshes = {entry.name: read_mesh(entry.attr) for entry in self.parsed(text)} if text else {}
        self.used: dict[Mesh, None] = {}
        self.known: dict[str, tuple[Sharding, ...]] = {}

    def parsed(self, text: str) -> Any:
        if sum(map(text.count, "([{<")) > limits.BRACKET_DEPTH and not text.startswith("#sdy.sharding"):
            raise ValueError("an attribute is nested too deeply")
        try:
            return ir.Attribute.parse(text, self.context)
        except ir.MLIRError:
            raise ValueError(f"{text[:80]} cannot be read") from None

    def shardings(self, attrs: Attrs, values: Sequence[Value], name: str = "sharding") -> Sequence[Sharding | None]:
        found: Sequence[Sharding | None]
        if text := _hidden(attrs, name):
            if text not in self.known:
                if not holds_shardings(attribute := self.parsed(text)):
                    raise ValueError(f"{text[:80]} is no sharding")
                self.known[text] = read_shardings(attribute, self.meshes)
            found = self.known[text]
        else:
            texts = split_hlo_sharding(attrs.get(_HLO, ""))
            read = [named.read(text, value.type.rank) for text, value in zip(texts * len(values), values)]
            found = [each and each.sharding for each in read]
        self.used.update((sharding.mesh, None) for sharding in found if sharding)
        return found

    def function(self, function: Function) -> None:
        body = function.body
        for arg, attrs in zip(body.args, function.arg_attrs):
            (arg.sharding,) = self.shardings(attrs, [arg])
        results = list(function.result_shardings) or [None] * len(body.returns)
        for place, attrs in enumerate(function.result_attrs):
            (results[place],) = self.shardings(attrs, [body.returns[place]])
        for place, value in enumerate(body.returns):
            if value.op and target_of(value.op) == "xla.sdy.FuncResultSharding":
                (results[place],) = self.shardings(value.op.attrs, [value])
        if function is self.module.main:  # With very many arguments, XLA takes them as one tuple.
            for arg, sharding in zip(body.args, self.shardings(self.module.attrs, (), "tuple_args_shardings")):
                arg.sharding = sharding
            results = [*self.shardings(self.module.attrs, (), "tuple_results_shardings")] or results
        function.result_shardings = results
        function.arg_attrs = [*map(_plain, function.arg_attrs)]
        function.result_attrs = [*map(_plain, function.result_attrs)]
        new: dict[Value, Value] = {}
        for block in [*blocks_in(body)]:
            self.shard_maps(block, new)
            block.ops = [op for op in block.ops if self.restore(op, new)]
        replace_uses(body, new)

    def restore(self, op: Op, new: dict[Value, Value]) -> bool:
        """False if the op is to go."""
        target, attrs = target_of(op), op.attrs
        op.attrs = _plain(attrs)
        if target == "Sharding" or _KEEP_THEIR_SHARDINGS.fullmatch(target or op.name):
            for value, sharding in zip(op.results, self.shardings(attrs, op.results)):
                value.sharding = sharding
        if target == "xla.sdy.FuncResultSharding" or (target == "Sharding" and not op.result.sharding):
            new[op.result] = op.operands[0]
            return False
        if target == "Sharding":
            op.name, op.attrs = "sdy.sharding_constraint", NO_ATTRS
        elif target == "xla.sdy.ShardingGroup":
            op.name, op.results = "sdy.sharding_group", ()
            op.attrs = Attrs(group_id=integers(_hidden(attrs, "sharding_group_id"))[0])
        elif target == "xla.sdy.PropagationBarrier":
            op.name = "sdy.propagation_barrier"
            op.attrs = Attrs(allowed_direction=Raw(_hidden(attrs, "allowed_direction")))
        elif rule := _hidden(attrs, "sharding_rule"):
            op.attrs = op.attrs.replace(**{"sdy.sharding_rule": Raw(str(self.parsed(rule)))})
        return True

    def shard_maps(self, block: Block, new: dict[Value, Value]) -> None:
        leaving = {value.op: op for op in block.ops if target_of(op) == _LEAVE for value in op.operands}
        markers: set[Op | None] = {op for op in block.ops if target_of(op) in (_ENTER, _LEAVE)}
        for call in block.ops:
            if "manual_computation_body" in (callee(call) or ""):
                enter = next((value.op for value in call.operands if target_of(value.op) == _ENTER), None)
                if call.results and call not in leaving:  # They have no elements, and constants took their place.
                    markers.add(call)
                else:
                    markers.update(self.shard_map(enter, call, leaving.get(call), new))
        block.ops = [op for op in block.ops if op not in markers]

    def shard_map(self, enter: Op | None, call: Op, leave: Op | None, new: dict[Value, Value]) -> list[Op | None]:
        """Turns the `call` into one. Gives the constraints that only stated its `in_shardings`."""
        operands = enter.operands if enter else ()
        edges = [op.attrs for op in (enter, leave) if op]
        stating: list[Op | None] = []
        if spelled := next(filter(None, (_hidden(attrs, "manual_axes") for attrs in edges)), ""):
            axes = tuple(map(unquote, re.findall(STRING, spelled)))
            ins = self.shardings(enter.attrs, operands, "in_shardings") if enter else ()
        else:
            text = split_hlo_sharding((enter or call).attrs.get(_HLO, ""))[0]
            axes = local.manual if (local := named.read(text, 0)) else ()
            stating = [value.op for value in operands]
            if any(target_of(op) != "Sharding" for op in stating):
                raise ValueError(f"the shard_map at {call.loc.source} has no in_specs")
            ins = [self.shardings(op.attrs, op.results)[0] for op in stating if op]
            operands = [op.operands[0] for op in stating if op]
        results = leave.results if leave else ()
        outs = self.shardings(leave.attrs, results, "out_shardings") if leave else ()
        if not all((*ins, *outs)):
            raise ValueError(f"the shard_map at {call.loc.source} lacks a spec")
        call.regions = (Copier().block(self.module.functions[call.attrs.callee].body),)
        call.name, call.operands = "sdy.manual_computation", operands
        call.attrs = Attrs(in_shardings=tuple(ins), manual_axes=axes)
        call.results = tuple(Value(value.type, call, sharding) for value, sharding in zip(results, outs, strict=True))
        new.update(zip(results, call.results))
        for op in call.regions[0].walk():
            op.loc = op.loc.called_from(call.loc)
        return stating
