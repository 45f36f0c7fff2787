"""A fix as a change to the module, so that it can be predicted.

    Edit(results={0: P("a")})           is      out_shardings for the first result
    Edit(changed={y: P("a")})           is      another spec in the constraint that gives y
    Edit(added={h: (P("a"), P())})      is      two new constraints on h

An edit names values of the annotated module, which the checks read. It is made to the module that propagation was
given, where calls are inlined and each op still has its place in the source.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from spmdsim.analysis.op_names import CONSTRAINT, constraint_called
from spmdsim.analysis.wrappers import is_constraint
from spmdsim.compiler.driver import predict_edited
from spmdsim.compiler.prediction import Prediction
from spmdsim.ir import Block, Module, Op, Value
from spmdsim.ir.dataflow import remove_dead_code
from spmdsim.ir.ops import MATMULS, WITH_BODY
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec

_CONSTRAINT_OP = "sdy.sharding_constraint"
_CARRYING = frozenset({_CONSTRAINT_OP, "reshape", "transpose", "slice", "dynamic_slice", "all_gather", "all_to_all"})


class Edit(NamedTuple):
    arguments: Mapping[int, Spec] = {}
    results: Mapping[int, Spec] = {}
    changed: Mapping[Value, Spec] = {}
    """New specs for the constraints that have these results."""
    added: Mapping[Value, Sequence[Spec]] = {}
    """New constraints, which all the users of a value read."""
    before: Mapping[tuple[Op, Value], Sequence[Spec]] = {}
    """New constraints that only one op reads. If that is a loop, they stand before it."""
    narrowed: Mapping[Value, tuple[str, Spec | None]] = {}
    """Values whose later casts to a type are done at once, with a constraint on what the cast gives."""


def merged(edits: Iterable[Edit]) -> Edit:
    """A later edit overrides an earlier one. The same edit may come once for each layer, and is read once."""
    distinct = [*{id(edit): edit for edit in reversed([*edits])}.values()][::-1]
    fields: Any = ({key: new for part in parts for key, new in part.items()} for parts in zip(*distinct))
    return Edit(*fields)


def is_from_type(constraint: Op) -> bool:
    """On explicit axes JAX follows each op with a constraint that states its type. The user wrote none of those."""
    return constraint_called(constraint.loc.source) != CONSTRAINT


def predict_with(edit: Edit, prediction: Prediction) -> Prediction:
    problem = prediction.annotated.problem
    editor = _Editor(edit, prediction.annotated.module, problem.module)
    args = [editor.sharding(edit.arguments.get(i)) or old for i, old in enumerate(problem.args)]
    results = [editor.sharding(edit.results.get(i)) or old for i, old in enumerate(problem.results)]
    main = problem.module.main
    main = dataclasses.replace(main, body=editor.block(main.body), result_shardings=results)
    if edit.narrowed:
        remove_dead_code(main.body)
    for arg, sharding in zip(main.body.args, args):
        arg.sharding = sharding
    functions = problem.module.functions | {problem.module.entry: main}
    return predict_edited(dataclasses.replace(problem.module, functions=functions), prediction)


class _Places:
    """Names a value alike before propagation and after it: by its op's place, or by its position in a region."""

    def __init__(self, module: Module) -> None:
        self._arguments: dict[Value, Hashable] = {arg: i for i, arg in enumerate(module.main.body.args)}
        for op in module.main.body.walk():
            for number, region in enumerate(op.regions if op.name in WITH_BODY else ()):
                self._arguments.update((arg, (self.of_op(op), number, i)) for i, arg in enumerate(region.args))

    def of_op(self, op: Op) -> Hashable:
        name = _CONSTRAINT_OP if op.name == "sdy.reshard" else op.name
        return op.loc, op.origin, name, op.results and op.result.type

    def of(self, value: Value) -> Hashable:
        op = value.op
        return self._arguments.get(value) if op is None else (self.of_op(op), op.results.index(value))


def as_written(value: Value) -> Value:
    """An annotated value, or the one behind it if propagation added the reshard that gives it."""
    while (op := value.op) and op.name == "sdy.reshard" and not is_constraint(op):
        value = op.operands[0]
    return value


class _Editor:
    """Copies the module that propagation was given. `twins` are the narrow forms of the copies."""

    def __init__(self, edit: Edit, annotated: Module, given: Module) -> None:
        self.mesh, self.places = annotated.mesh or Mesh({}), _Places(given)
        named = _Places(annotated)
        self.changed = {named.of(value): spec for value, spec in edit.changed.items()}
        self.added = {named.of(as_written(value)): specs for value, specs in edit.added.items()}
        self.narrowed = {named.of(as_written(value)): how for value, how in edit.narrowed.items()}
        self.before: dict[Hashable, dict[Hashable, Sequence[Spec]]] = {}
        for (op, value), specs in edit.before.items():
            self.before.setdefault(named.of_op(op), {})[named.of(as_written(value))] = specs
        self.locations = {value.op.loc for value in (*edit.changed, *edit.added, *edit.narrowed) if value.op}
        self.locations |= {maker.loc for value in (*edit.added, *edit.narrowed) if (maker := as_written(value).op)}
        self.locations |= {op.loc for op, _ in edit.before}
        self.copies: dict[Value, Value] = {}
        self.twins: dict[Value, Value] = {}
        self.retyped: set[Value] = set()  # Copies to which a new trace would give another type.

    def sharding(self, spec: Spec | None) -> Sharding | None:
        return None if spec is None else Sharding.of(self.mesh, *spec)

    def block(self, block: Block) -> Block:
        copy = Block([Value(arg.type, None, arg.sharding) for arg in block.args])
        for old, new in zip(block.args, copy.args):
            self.copies[old] = self.edited(old, new, copy.ops, None)
        for op in block.ops:
            self.op(op, copy.ops)
        copy.returns = [self.copies[value] for value in block.returns]
        copy.closure = [self.copies[value] for value in block.closure if value in self.copies]
        return copy

    def op(self, op: Op, ops: list[Op]) -> None:
        copies, is_named = self.copies, op.loc in self.locations
        outer = self.constrain_inputs(op, ops) if is_named else {}
        operands = [copies[value] for value in op.operands]
        regions = [self.block(region) for region in op.regions] if op.name in WITH_BODY else op.regions
        copies.update(outer)
        if stand_in := self.made_already(op, operands):
            copies[op.result] = stand_in
            return
        copy = Op(op.name, operands, [value.type for value in op.results], op.attrs, regions, op.loc, op.origin)
        ops.append(copy)
        for old, new in zip(op.results, copy.results):
            new.sharding = old.sharding
        self.follow(copy, ops)
        for old, new in zip(op.results, copy.results):
            copies[old] = self.edited(old, new, ops, op) if is_named else new

    def constrain_inputs(self, op: Op, ops: list[Op]) -> dict[Value, Value]:
        """Gives the copies that are to be put back once the op has been written."""
        wanted, outer = self.before.get(self.places.of_op(op), {}), {}
        for value in dict.fromkeys([*op.operands, *(v for region in op.regions for v in region.captures())]):
            if specs := wanted.get(self.places.of(value)):
                outer[value] = self.copies[value]
                self.copies[value] = self.constrained(outer[value], specs, ops, op)
        return outer

    def made_already(self, op: Op, operands: Sequence[Value]) -> Value | None:
        """For a cast that was done earlier, and for a constraint that states a type which has changed."""
        if op.name == "convert" and (twin := self.twins.get(operands[0])) and twin.type is op.result.type:
            return twin
        if op.name == _CONSTRAINT_OP and operands[0] in self.retyped and is_from_type(op):
            return None if op.result.sharding and op.result.sharding.unreduced else operands[0]
        return None

    def follow(self, op: Op, ops: list[Op]) -> None:
        """Carries the changes to the operands of a new op on to its results."""
        if op.name == _CONSTRAINT_OP:
            if self.changed and (stated := op.result.sharding) and is_from_type(op):
                op.result.sharding = stated.with_dims(tuple(dim._replace(closed=False) for dim in stated.dims))
        elif op.name == "optimization_barrier":
            self.retyped.update(new for old, new in zip(op.operands, op.results) if old in self.retyped)
        elif op.name not in MATMULS and not op.regions and not self.retyped.isdisjoint(op.operands):
            self.retyped.update(op.results)
        if op.name in _CARRYING and (twin := self.twins.get(op.operands[0])):
            narrow = op.result.type.with_dtype(twin.type.dtype)
            ops.append(Op(op.name, [twin, *op.operands[1:]], (narrow,), op.attrs, (), op.loc, op.origin))
            self.twins[op.result], ops[-1].result.sharding = ops[-1].result, op.result.sharding

    def edited(self, old: Value, new: Value, ops: list[Op], like: Op | None) -> Value:
        place = self.places.of(old)
        if place in self.changed:
            new.sharding = self.sharding(self.changed[place])
            self.retyped.add(new)
        if place in self.narrowed:
            dtype, spec = self.narrowed[place]
            narrow = _appended("convert", new, ops, like, dtype)
            self.twins[new] = self.constrained(narrow, [] if spec is None else [spec], ops, like)
        return self.constrained(new, self.added.get(place, ()), ops, like)

    def constrained(self, value: Value, specs: Sequence[Spec], ops: list[Op], like: Op | None) -> Value:
        for spec in specs:
            value = _appended(_CONSTRAINT_OP, value, ops, like, value.type.dtype)
            value.sharding = self.sharding(spec)
            self.retyped.add(value)
        return value


def _appended(name: str, operand: Value, ops: list[Op], like: Op | None, dtype: str) -> Value:
    ops.append(Op(name, (operand,), (operand.type.with_dtype(dtype),)))
    if like:
        ops[-1].loc = like.loc
    return ops[-1].result
