"""Makes an `Edit` to a copy of a module.

An edit names values of the annotated module, but is made to an earlier form of the program: the simplified module, or
the module as it was written. Each op remembers its place in the source, and that is how a value is found again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, cached_property

from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import UnsupportedError
from spmdsim.frontend.named import check_divides
from spmdsim.ir import NO_ATTRS, Block, Module, Op, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.dataflow import remove_dead_code
from spmdsim.ir.ops import MATMULS, WITH_BODY, inputs, partitioner_of
from spmdsim.search.edits import Edit, as_written, is_from_type
from spmdsim.sharding.mesh import Axis, Mesh
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec

_CONSTRAINT = "sdy.sharding_constraint"
_CARRYING = frozenset({_CONSTRAINT, "reshape", "transpose", "slice", "dynamic_slice", "all_gather", "all_to_all"})


class Places:
    """Names a value alike in each form of a program: by its op's place, or by its position in a region.

    Where calls are `inlined`, each copy of a callee has places of its own.
    """

    def __init__(self, module: Module, inlined: bool = True) -> None:
        self._module, self._inlined = module, inlined

    @cached_property
    def _arguments(self) -> dict[Value, Hashable]:
        found: dict[Value, Hashable] = {arg: i for i, arg in enumerate(self._module.main.body.args)}
        for op in self._module.walk():
            for number, region in enumerate(op.regions if op.name in WITH_BODY else ()):
                found.update((arg, (self.of_op(op), number, i)) for i, arg in enumerate(region.args))
        return found

    def of_op(self, op: Op) -> Hashable:
        name = _CONSTRAINT if op.name == "sdy.reshard" else op.name
        return (op.loc, op.origin) if self._inlined else op.origin or op, name, op.results and op.result.type

    def of(self, value: Value) -> Hashable:
        op = value.op
        return self._arguments.get(value) if op is None else (self.of_op(op), op.results.index(value))


class Editor(Copier):
    """Makes an edit of a `prediction` to one `form` of its program. `twins` are the narrow forms of the copies."""

    def __init__(self, edit: Edit, prediction: Prediction, form: Module, inlined: bool = True) -> None:
        super().__init__()
        self.edit, self.problem, self.form = edit, prediction.annotated.problem, form
        self.mesh = edit.mesh or self.problem.module.mesh or Mesh({})
        self.mesh_of_specs = edit.mesh or prediction.mesh or self.mesh
        self.entry = set(form.main.body.args)
        self.is_moving = self.mesh is not (form.mesh or Mesh({}))
        self.only_at_entry = not (edit.touches_the_body or edit.donated or self.is_moving)
        self.moved, self.sharding = cache(self._moved), cache(self._sharding)
        self.places, named = Places(form, inlined), Places(prediction.annotated.module, inlined)
        self.changed = {named.of(value): spec for value, spec in edit.changed.items()}
        self.added = {named.of(as_written(value)): specs for value, specs in edit.added.items()}
        self.narrowed = {named.of(as_written(value)): how for value, how in edit.narrowed.items()}
        self.before: dict[Hashable, dict[Hashable, Sequence[Spec]]] = {}
        for (op, value), specs in edit.before.items():
            self.before.setdefault(named.of_op(op), {})[named.of(as_written(value))] = specs
        makers = [value.op for value in (*edit.changed, *map(as_written, (*edit.added, *edit.narrowed)))]
        self.edits_arguments = None in makers
        self.origins = {op.origin for op in (*makers, *(op for op, _ in edit.before)) if op}
        self.changes_types = any(spec is not None for spec in edit.changed.values())
        self.twins: dict[Value, Value] = {}
        self.retyped: set[Value] = set()  # Copies to which a new trace would give another type.

    def module(self, arguments: Sequence[int] = (), results: Sequence[int] = ()) -> Module:
        """The edited copy. If the form has only some of the program's `arguments` and `results`, those say which."""
        form, edit = self.form, self.edit
        functions = {name: dataclasses.replace(f, body=self.block(f.body)) for name, f in form.functions.items()}
        for name in functions.keys() - {form.entry}:
            functions[name].result_shardings = list(map(self.moved, functions[name].result_shardings))
        main = functions[form.entry]
        arguments, results = arguments or range(len(main.body.args)), results or range(len(main.body.returns))
        main.result_shardings = [self.at_entry(i, edit.results, self.problem.results) for i in results]
        for i, arg, name in zip(arguments, main.body.args, main.arg_names or [""] * len(arguments)):
            arg.sharding = self.at_entry(i, edit.arguments, self.problem.args)
            for size, dim in zip(arg.shape, arg.sharding.dims if arg.sharding and edit.mesh else ()):
                check_divides(size, dim, name or f"argument {i}")
        if edit.donated:
            main.arg_attrs = [
                attrs.replace(**{"jax.buffer_donor": edit.donated[i] or None, "tf.aliasing_output": None})
                if i in edit.donated
                else attrs
                for i, attrs in zip(arguments, main.arg_attrs or [NO_ATTRS] * len(arguments))
            ]
        if edit.narrowed:
            remove_dead_code(main.body)
        if not self.is_moving:
            return dataclasses.replace(form, functions=functions)
        meshes = (self.mesh, *(other for other in form.meshes if other is not form.mesh))
        return dataclasses.replace(form, functions=functions, meshes=meshes, partitions=self.mesh.size)

    def at_entry(
        self, i: int, new: Mapping[int, Spec | Sharding | None], old: Sequence[Sharding | None]
    ) -> Sharding | None:
        return self.sharding(new[i]) if i in new else self.moved(old[i])

    def _sharding(self, spec: Spec | Sharding | None) -> Sharding | None:
        return Sharding.of(self.mesh_of_specs, *spec) if isinstance(spec, tuple) else spec

    # Constraints and casts

    def splice(self, block: Block, args: Sequence[Value], into: list[Op]) -> Sequence[Value]:
        if self.edits_arguments:
            args = [self.edited(old, new, into, None) for old, new in zip(block.args, args)]
        return super().splice(block, args, into)

    def op(self, op: Op, into: list[Op]) -> None:
        is_named = op.origin in self.origins or op in self.origins
        if not (is_named or self.retyped or self.twins or self.changes_types):  # Only quicker.
            self.append(op, into)
        elif stand_in := self.stand_in(op):
            self.copies[op.result] = stand_in
        else:
            outer = self.constrain_inputs(op, into) if is_named and self.before else {}
            copy = self.append(op, into)
            self.copies.update(outer)
            self.follow(copy, into)
            for old, new in zip(op.results, copy.results) if is_named else ():
                self.copies[old] = self.edited(old, new, into, op)

    def constrain_inputs(self, op: Op, into: list[Op]) -> dict[Value, Value]:
        """Gives the copies that are to be put back once the op has been written."""
        wanted, outer = self.before.get(self.places.of_op(op), {}), {}
        for value in dict.fromkeys(inputs(op)):
            if specs := wanted.get(self.places.of(value)):
                outer[value] = self.copies[value]
                self.copies[value] = self.constrained(outer[value], specs, into, op)
        return outer

    def stand_in(self, op: Op) -> Value | None:
        """For a cast that was done earlier, a constraint that is removed, and one that states an outdated type."""
        if op.name not in ("convert", "sdy.reshard", _CONSTRAINT):
            return None
        operand = self.copies[op.operands[0]]
        if op.name == "convert":
            return twin if (twin := self.twins.get(operand)) and twin.type is op.result.type else None
        if self.changed.get(self.places.of(op.result), ()) is None:
            return operand
        is_outdated = op.name == _CONSTRAINT and operand in self.retyped and is_from_type(op)
        return operand if is_outdated and not (op.result.sharding and op.result.sharding.unreduced) else None

    def follow(self, op: Op, into: list[Op]) -> None:
        """Carries the changes to the operands of a new op on to its results."""
        if op.name == _CONSTRAINT:
            if self.changes_types and (stated := op.result.sharding) and is_from_type(op):
                op.result.sharding = stated.with_dims(tuple(dim._replace(closed=False) for dim in stated.dims))
        elif op.name == "optimization_barrier":
            self.retyped.update(new for old, new in zip(op.operands, op.results) if old in self.retyped)
        elif op.name not in MATMULS and not op.regions and not self.retyped.isdisjoint(op.operands):
            self.retyped.update(op.results)
        if op.name in _CARRYING and (twin := self.twins.get(op.operands[0])):
            narrow = op.result.type.with_dtype(twin.type.dtype)
            into.append(Op(op.name, [twin, *op.operands[1:]], (narrow,), op.attrs, (), op.loc, op.origin))
            self.twins[op.result], into[-1].result.sharding = into[-1].result, op.result.sharding

    def edited(self, old: Value, new: Value, into: list[Op], like: Op | None) -> Value:
        place = self.places.of(old)
        if place in self.changed:
            new.sharding = self.sharding(self.changed[place])
            self.retyped.add(new)
        if place in self.narrowed:
            dtype, spec = self.narrowed[place]
            narrow = _appended("convert", new, into, like, dtype)
            self.twins[new] = self.constrained(narrow, [] if spec is None else [spec], into, like)
        return self.constrained(new, self.added.get(place, ()), into, like)

    def constrained(self, value: Value, specs: Sequence[Spec], into: list[Op], like: Op | None) -> Value:
        for spec in specs:
            value = _appended(_CONSTRAINT, value, into, like, value.type.dtype)
            value.sharding = self.sharding(spec)
            self.retyped.add(value)
        return value

    # Another mesh

    def argument(self, arg: Value) -> Value:
        return Value(arg.type, None, None if arg in self.entry else self.moved(arg.sharding))

    def append(self, op: Op, into: list[Op]) -> Op:
        copy = super().append(op, into)
        if not self.is_moving:
            return copy
        if op.name == "sdy.manual_computation" or (op.name == "custom_call" and partitioner_of(op, self.form)):
            raise UnsupportedError(
                f"The {'shard_map' if op.regions else 'custom_partitioning'} at {op.loc.source} was traced for the "
                f"mesh {self.form.mesh}, and its shapes are fixed. Call predict again on the new mesh."
            )
        for old, new in zip(op.results, copy.results):
            if old.sharding and self.places.of(old) not in self.changed:
                new.sharding = self.moved(old.sharding)
        return copy

    def _moved(self, sharding: Sharding | None) -> Sharding | None:
        if sharding is None or not sharding.mesh.shape or sharding.mesh is self.mesh:
            return sharding
        if sharding.mesh in (self.form.mesh, self.problem.module.mesh):
            dims = tuple(dim._replace(axes=self.axes(dim.axes)) for dim in sharding.dims)
            return Sharding(
                self.mesh, dims, self.axes(sharding.replicated), self.axes(sharding.unreduced), sharding.reduction
            )
        if self.is_moving:
            raise UnsupportedError("The program uses several meshes. Call predict again on the new ones.")
        return sharding

    def axes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        for axis in axes:
            if axis.name not in self.mesh.axes or not axis.whole:
                raise UnsupportedError(
                    f"The program uses axis {axis}, which the mesh {self.mesh} lacks. "
                    "Keep that axis, or replace every sharding that has it."
                )
        return tuple(self.mesh.axes[axis.name] for axis in axes)


def _appended(name: str, operand: Value, into: list[Op], like: Op | None, dtype: str) -> Value:
    into.append(Op(name, (operand,), (operand.type.with_dtype(dtype),)))
    if like:
        into[-1].loc = like.loc
    return into[-1].result
