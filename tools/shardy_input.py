"""Reads Shardy's dump 00, which is HLO written as MLIR, into the module that its propagation starts from.

Only the packaging for the way through HLO is undone: shardings kept as strings, custom calls that stand for Shardy's
ops, tuples, and loop carries that stand for captured values. Nothing is folded and nothing is reordered, so the result
can be compared with what `compiler/simplify/to_hlo` makes of JAX's module.
"""

from __future__ import annotations

import dataclasses
import re

from jax.interpreters.mlir import ir, make_ir_context

from spmdsim.ir import NO_ATTRS, Attrs, Block, DotDims, Function, Module, Op, Raw, Value
from spmdsim.ir.dataflow import remove_dead_code
from spmdsim.ir.ops import TOP_K_KERNEL
from spmdsim.ir.read import parse
from spmdsim.ir.sdy_attrs import read_mesh, read_shardings
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Dim, Sharding

_CONTEXT = make_ir_context()
_FRONTEND = "mhlo.frontend_attributes"
_NAMED = r"\{(?:[^{}]|\{[^{}]*\})*\}"


def read_input_dump(text: str) -> Module:
    module = parse(text)
    importer = _Importer(module)
    main = module.main
    body = importer.block(main.body)
    for arg, attrs in zip(body.args, main.arg_attrs):
        (arg.sharding,) = importer.shardings(attrs, [arg])
    results = [importer.result_shardings.get(importer.before_reshape(value)) for value in main.body.returns]
    for i, attrs in enumerate(main.result_attrs):
        results[i] = results[i] or importer.shardings(attrs, [body.returns[i]])[0]
    remove_dead_code(body)
    meshes = tuple(dict.fromkeys(importer.meshes.values()))
    return dataclasses.replace(module, functions={"main": Function("main", body, results)}, meshes=meshes)


def _attribute(text: str) -> ir.Attribute:
    return ir.Attribute.parse(text, _CONTEXT)


def _shardings(text: str, meshes: dict[str, Mesh]) -> tuple[Sharding, ...]:
    return read_shardings(_attribute(text), meshes)


def _target(op: Op | None) -> str:
    return op.attrs.get("call_target_name", "").removeprefix("xla.sdy.") if op else ""


class _Importer:
    """`values` maps the dump's values to ours, and a tuple to a list of ours."""

    def __init__(self, module: Module) -> None:
        self.module, self.values, self.result_shardings, self.entries = module, {}, {}, {}
        listed = module.attrs.get(_FRONTEND, NO_ATTRS).get("xla.sdy.meshes", "")
        self.meshes = {
            name: read_mesh(_attribute(mesh)) for name, mesh in re.findall(r"(\w+) = (#sdy.mesh<[^>]*>)", listed)
        }

    def shardings(self, attrs: Attrs, values: list[Value]) -> list[Sharding | None]:
        """jax 0.10 keeps Shardy's own text in a frontend attribute. jax 0.12 writes HLO shardings that name axes."""
        if text := attrs.get(_FRONTEND, NO_ATTRS).get("xla.sdy.sharding"):
            return list(_shardings(text, self.meshes))
        text = attrs.get("mhlo.sharding", "")
        texts = re.findall(_NAMED, text[1:-1]) if text.startswith("{{") else [text] * len(values)
        return [self.named(text, value) for text, value in zip(texts, values)]

    def named(self, text: str, value: Value) -> Sharding | None:
        if device := re.match(r"\{(?:single_device|maximal_mesh)\[device_id=(\d+)", text):
            return Sharding(self.meshes.setdefault(text, Mesh({}, [int(device[1])])), ())
        found = re.fullmatch(
            r"\{mesh(\[.*?\])(?:, device_ids=\((.*?)\))?, (.*?)(, manual=\{.*?\})?\}", text.replace("'", '"')
        )
        if found is None:
            return None
        ids = found[2] and [int(n) for n in re.findall(r"\d+", found[2])]
        mesh = Mesh([(name, int(size)) for name, size in re.findall(r'"(.*?)"=(\d+)', found[1])], ids)
        self.meshes[repr(mesh)] = mesh
        if not found[3].startswith("["):
            unreduced = tuple(mesh.axes.values()) if found[3] == "unreduced" else ()
            return Sharding(mesh, (Dim(),) * value.type.rank, (), unreduced)
        return _shardings(f"#sdy.sharding<@m, {found[3]}>", {"m": mesh})[0]

    def before_reshape(self, value: Value) -> Value:
        return value.op.operands[0] if value.op and value.op.name == "reshape" else value

    def block(self, source: Block, args: list[Value] | None = None) -> Block:
        block = Block([Value(arg.type) for arg in source.args] if args is None else args)
        self.values.update(zip(source.args, block.args))
        for op in source.ops:
            results = self.op(op, [self.values[value] for value in op.operands], block.ops)
            is_tuple = len(op.results) == 1 and op.result.type.text.startswith("tuple")
            self.values.update(zip(op.results, [list(results)] if is_tuple else results))
        block.returns = [self.values[value] for value in source.returns]
        return block

    def op(self, op: Op, args: list, ops: list[Op]) -> list:
        target, frontend = _target(op), op.attrs.get(_FRONTEND, NO_ATTRS)
        if op.name == "get_tuple_element":
            return [args[0][op.attrs.index]]
        if op.name == "tuple" or (op.name == "reshape" and args[0].type is op.result.type):
            return args
        if target == "FuncResultSharding":
            (self.result_shardings[op.result],) = self.shardings(op.attrs, args)
            return args
        if target == "GlobalToLocalShape" or (target == "Sharding" and self.only_declares(op)):
            return args
        if op.name == "func.call" and "manual_computation_body" in op.attrs.callee:
            return self.manual_computation(op, args, ops)
        if target == "LocalToGlobalShape":
            return self.leave_manual(op, args)
        if op.name == "while":
            return self.loop(op, args, ops)
        name, attrs = op.name.replace("mhlo.topk", "chlo.top_k").replace("mhlo.", "chlo."), op.attrs
        types = [
            t for value in op.results for t in (value.type.elements if "tuple" in value.type.text else [value.type])
        ]
        if name == "dot":
            name, attrs = "dot_general", Attrs(dot_dimension_numbers=DotDims((), (), (args[0].type.rank - 1,), (0,)))
        elif target == "TopK":
            name, attrs = "chlo.top_k", Attrs(k=types[0].shape[-1], **{TOP_K_KERNEL: True})
        elif target == "Sharding":
            name, attrs = "sdy.sharding_constraint", NO_ATTRS
        elif target == "ShardingGroup":
            name, attrs = (
                "sdy.sharding_group",
                Attrs(group_id=int(frontend.get("xla.sdy.sharding_group_id").split()[0])),
            )
        elif target == "PropagationBarrier":
            direction = Raw(frontend.get("xla.sdy.allowed_direction"))
            name, attrs = "sdy.propagation_barrier", Attrs(allowed_direction=direction)
        elif rule := frontend.get("xla.sdy.sharding_rule"):
            attrs = attrs.replace(**{"sdy.sharding_rule": Raw(rule)})
        ops.append(Op(name, args, types, attrs, [self.block(region) for region in op.regions]))
        if target == "Sharding" or "callback" in target:
            for value, sharding in zip(ops[-1].results, self.shardings(op.attrs, list(ops[-1].results))):
                value.sharding = sharding
        return list(ops[-1].results)

    def only_declares(self, op: Op) -> bool:
        """From jax 0.11.2, a `shard_map`'s operand shardings are written as constraints, not as an attribute."""
        if not self.entries:
            users = [user for user in self.module.walk() if _target(user) == "GlobalToLocalShape"]
            bare = [user for user in users if "xla.sdy.in_shardings" not in user.attrs.get(_FRONTEND, NO_ATTRS)]
            self.entries = {value: 1 for user in bare for value in user.operands}
        return op.result in self.entries

    def manual_computation(self, call: Op, args: list[Value], ops: list[Op]) -> list[Value]:
        entry = next((v.op.operands[0].op if v.op.name == "get_tuple_element" else v.op for v in call.operands), None)
        frontend = entry.attrs.get(_FRONTEND, NO_ATTRS) if entry else NO_ATTRS
        if "xla.sdy.in_shardings" in frontend:
            declared = _shardings(frontend.get("xla.sdy.in_shardings"), self.meshes)
        else:
            declared = [self.shardings(v.op.attrs, [v])[0] for v in (entry.operands if entry else ())]
        body = self.block(self.module.functions[call.attrs.callee].body)
        attrs = Attrs(in_shardings=tuple(declared), manual_axes=self.manual_axes(entry, call))
        ops.append(Op("sdy.manual_computation", args, [value.type for value in call.results], attrs, [body]))
        return list(ops[-1].results)

    def manual_axes(self, *ops: Op | None) -> tuple[str, ...]:
        for op in filter(None, ops):
            text = op.attrs.get("mhlo.sharding", "").replace("'", '"')
            listed = op.attrs.get(_FRONTEND, NO_ATTRS).get("xla.sdy.manual_axes")
            if found := listed or re.search(r"manual=\{.*?\}|mesh\[[^\]]*\](?=[^{]*, manual\})", text):
                return tuple(re.findall(r'"(.*?)"', found if listed else found[0]))
        return ()

    def leave_manual(self, op: Op, args: list[Value]) -> list[Value]:
        for value, type in zip(args, op.result.type.elements or [op.result.type]):
            value.type = type
        text = op.attrs.get(_FRONTEND, NO_ATTRS).get("xla.sdy.out_shardings")
        for value, sharding in zip(args, _shardings(text, self.meshes) if text else self.shardings(op.attrs, args)):
            value.sharding = sharding
        holder = args[0].op
        holder.attrs = holder.attrs.replace(manual_axes=holder.attrs.manual_axes or self.manual_axes(op))
        return args

    def loop(self, op: Op, args: list[Value], ops: list[Op]) -> list[Value]:
        source = op.regions[1]
        carried = [i for i, arg in enumerate(source.args) if _forwarded(source.returns[i]) is not arg]
        regions = []
        for region in op.regions:
            block = self.block(region, [Value(arg.type) if i in carried else arg for i, arg in enumerate(args)])
            block.args = [block.args[i] for i in carried]
            regions.append(block)
        regions[1].returns = [regions[1].returns[i] for i in carried]
        ops.append(Op("while", [args[i] for i in carried], [args[i].type for i in carried], NO_ATTRS, regions))
        results = dict(zip(carried, ops[-1].results))
        return [results.get(i, arg) for i, arg in enumerate(args)]


def _forwarded(value: Value) -> Value:
    """The value itself, or what an inner loop was given if it only hands that back."""
    if value.op and value.op.name == "while":
        i, body = value.op.results.index(value), value.op.regions[1]
        if _forwarded(body.returns[i]) is body.args[i]:
            return _forwarded(value.op.operands[i])
    return value
