"""The same program under other shardings or axis sizes, with no new trace."""

from __future__ import annotations

import dataclasses
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax

from spmdsim.errors import InputError, UnsupportedError
from spmdsim.frontend import checks, named
from spmdsim.frontend.program import Program
from spmdsim.ir import Block, Function, Module, Op, Value
from spmdsim.ir.ops import partitioner_of
from spmdsim.records.source import Caveat
from spmdsim.sharding.mesh import Axis, Mesh
from spmdsim.sharding.parse import parse_sizes
from spmdsim.sharding.sharding import Sharding

_Changes = Mapping[int, Sharding | None]


def variant(program: Program, in_shardings: Any, out_shardings: Any, mesh: Any) -> Program:
    """See `Plan.with_shardings`."""
    module, convention = program.module, program.convention
    if module.per_device:
        raise InputError("This program is already partitioned. Change the shardings of the one it was made from.")
    specs = jax.tree.leaves((in_shardings, out_shardings))
    if mesh is None:
        mesh = next((spec.mesh for spec in specs if isinstance(spec, jax.sharding.NamedSharding)), {})
    new_mesh = _mesh(mesh, module.mesh)
    body = module.main.body
    arguments = {}
    for i, spec in _argument_specs(program, in_shardings).items():
        arguments[i] = named.sharding_for(spec, new_mesh, body.args[i].type, convention.name(module.main, i))
    results = {}
    for n, (i, spec) in enumerate(
        zip(convention.results, _spread(out_shardings, convention.out_tree, "out_shardings"))
    ):
        if spec is not None:
            results[i] = named.sharding_for(spec, new_mesh, body.returns[i].type, f"result {n}")
    if not _is_whole(mesh) and module.mesh:
        _check_new_axes_are_used(module.mesh, new_mesh, [*arguments.values(), *results.values()])
    changed = program.with_module(resharded(module, new_mesh, arguments, results))
    checks.check_devices(changed.module)
    if module.mesh and new_mesh is not module.mesh:
        changed = dataclasses.replace(changed, caveats=(*changed.caveats, *_idle_axes(module.mesh, changed.module)))
    if isinstance(mesh, jax.sharding.Mesh) and not new_mesh.device_ids:
        return dataclasses.replace(changed, devices=tuple(mesh.devices.flat), jax_meshes=(mesh, *program.jax_meshes))
    return changed


def _is_whole(mesh: Any) -> bool:
    return isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh)


def _mesh(given: Any, old: Mesh | None) -> Mesh:
    """A JAX mesh replaces the old one. Sizes by name change or add axes, and leave the others."""
    sizes = parse_sizes(given)
    if old is None and not sizes:
        raise InputError("The program has no mesh. Give one, such as mesh={'data': 8}.")
    shape = (old.shape if old and not _is_whole(given) else {}) | sizes
    return old if old and [*shape.items()] == [*old.shape.items()] else Mesh(shape)


def _check_new_axes_are_used(old: Mesh, new: Mesh, shardings: Sequence[Sharding]) -> None:
    """One that nothing is sharded over is a slip of the pen, and would multiply the devices unnoticed."""
    used = {axis.name for sharding in shardings for dim in sharding.dims for axis in dim.axes}
    for name in new.shape.keys() - old.shape.keys() - used:
        raise InputError(
            f"The mesh {old} has no axis {name!r}. Name one of its axes, or shard something over the new one too."
        )


def _idle_axes(old: Mesh, module: Module) -> Iterator[Caveat]:
    """A code base may leave an axis of size 1 out of its specs, and then a larger one only adds copies."""
    grown = [name for name, size in (module.mesh or old).shape.items() if size > 1 and old.shape.get(name) == 1]
    if not grown:
        return
    main = module.main
    values = (*main.body.args, *(value for op in module.walk() for value in op.results))
    stated = {*(value.sharding for value in values), *main.result_shardings}
    used = {axis.name for sharding in stated if sharding for dim in sharding.dims for axis in dim.axes}
    for name in grown:
        if name not in used:
            yield Caveat(
                f"No sharding names the axis {name}, which had size 1, so its devices all do the same work. "
                "Lower the program again on the new mesh, as spmdsim.sweep does."
            )


def _argument_specs(program: Program, given: Any) -> dict[int, Any]:
    """The spec for each argument of the entry function that gets a new one."""
    convention, main = program.convention, program.module.main
    places = {i: slot.leaf for i, slot in enumerate(convention.slots) if slot.leaf is not None}
    if isinstance(given, Mapping):
        names = {i: convention.name(main, i) for i in places}
        inside: dict[str, list[int]] = defaultdict(list)
        for i, name in names.items():
            for end in re.finditer(r"(?=[\[.])|\Z", name):
                inside[name[: end.start()]].append(i)
        specs: dict[int, Any] = {}
        for pattern, spec in given.items():
            if not (matched := _called(str(pattern).replace('"', "'"), inside)):
                some = ", ".join(list(names.values())[:6]) + ", ..." * (len(names) > 6)
                raise InputError(f"No argument is called {pattern}. The program uses {some}.")
            specs |= dict.fromkeys(matched, spec)
        return {i: spec for i, spec in specs.items() if spec is not None}
    args, kwargs = convention.in_tree.unflatten([0] * convention.in_tree.num_leaves)
    if isinstance(given, list | tuple) and not isinstance(given, jax.sharding.PartitionSpec):
        given = (*given, None) if kwargs and len(given) == len(args) else tuple(given)
    leaves = _spread(given, jax.tree.structure((*args, kwargs) if kwargs else args), "in_shardings")
    return {i: leaves[leaf] for i, leaf in places.items() if leaves[leaf] is not None}


def _called(pattern: str, inside: Mapping[str, list[int]]) -> list[int]:
    """`inside` has the arguments under each path. Only a pattern with a `*` has to look at all of them."""
    if "*" not in pattern:
        return inside.get(pattern, [])
    wanted = re.compile(re.escape(pattern).replace(r"\*", ".*"))
    return [i for path in filter(wanted.fullmatch, inside) for i in inside[path]]


def _spread(prefix: Any, tree: Any, what: str) -> list[Any]:
    """One entry for each leaf of `tree`, from a pytree prefix of it."""
    outline: Any
    specs, outline = jax.tree.flatten(prefix, lambda x: x is None or isinstance(x, jax.sharding.PartitionSpec))
    try:
        parts = outline.flatten_up_to(tree.unflatten([0] * tree.num_leaves))
    except ValueError as error:
        raise InputError(f"{what} does not fit the function's pytree: {str(error)[:300]}") from None
    return [spec for spec, part in zip(specs, parts) for _ in jax.tree.leaves(part)]


def resharded(
    module: Module,
    mesh: Mesh,
    arguments: _Changes,
    results: _Changes,
    constraints: Mapping[Value, Sharding] | None = None,
) -> Module:
    """A copy on `mesh`, in which the given entry arguments and results have new shardings.

    None leaves one to propagation. `constraints` are put on the given results of ops, and all their users read them.
    """
    copier = _Copier(module, mesh, constraints or {})
    functions = {
        name: copier.function(f, arguments, results) if name == module.entry else copier.function(f, {}, {})
        for name, f in module.functions.items()
    }
    main = functions[module.entry]
    for i, arg in enumerate(main.body.args):
        for size, dim in zip(arg.shape, arg.sharding.dims if arg.sharding else ()):
            named.check_divides(
                size, dim, main.arg_names[i] if main.arg_names and main.arg_names[i] else f"argument {i}"
            )
    meshes = (mesh, *(other for other in module.meshes if other is not module.mesh))
    return dataclasses.replace(module, functions=functions, meshes=meshes, partitions=mesh.size)


class _Postponed(Block):
    """A copy of `source` with other `args`, whose `ops` and `returns` are made when one of them is first read."""

    def __init__(self, args: Sequence[Value], source: Block, copy: Callable[[Block, Sequence[Value]], Block]) -> None:
        self.args, self.closure = args, ()
        self.source: Block = source.source if isinstance(source, _Postponed) else source
        self._make, self._lock = cache(partial(copy, self.source, args)), threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if name not in ("ops", "returns"):
            raise AttributeError(name)
        with self._lock:
            return getattr(self._make(), name)


class _Copier:
    def __init__(self, module: Module, mesh: Mesh, constraints: Mapping[Value, Sharding]) -> None:
        self.module, self.old, self.new, self.constraints = module, module.mesh, mesh, constraints
        self.copies: dict[Value, Value] = {}
        self.moved = cache(self._moved)

    def function(self, f: Function, arguments: _Changes, results: _Changes) -> Function:
        old = f.result_shardings or [None] * len(f.body.returns)
        shardings = [results[i] if i in results else self.moved(sharding) for i, sharding in enumerate(old)]
        args = self.arguments(f.body, arguments)
        if self.new is self.old and not self.constraints:  # Nothing can be refused, and a prediction reads only `args`.
            body: Block = _Postponed(args, f.body, self.block)
        else:
            body = self.block(f.body, args)
        return dataclasses.replace(f, body=body, result_shardings=shardings)

    def arguments(self, block: Block, changes: _Changes) -> tuple[Value, ...]:
        return tuple(
            Value(arg.type, None, changes[i] if i in changes else self.moved(arg.sharding))
            for i, arg in enumerate(block.args)
        )

    def block(self, block: Block, args: Sequence[Value]) -> Block:
        copies, copy_of, ops = self.copies, self.copies.__getitem__, []
        copies.update(zip(block.args, args))
        for op in block.ops:
            if op.name == "sdy.manual_computation" and self.new is not self.old:
                raise UnsupportedError(
                    f"The shard_map at {op.loc.source} was traced for the mesh {self.old}, and its shapes are fixed. "
                    "Call predict again on the new mesh."
                )
            if self.new is not self.old and partitioner_of(op, self.module):
                raise UnsupportedError(
                    f"The custom_partitioning at {op.loc.source} was lowered for the mesh {self.old}. "
                    "Call predict again on the new mesh."
                )
            regions = [self.block(region, self.arguments(region, {})) for region in op.regions] if op.regions else ()
            copy = Op(op.name, [*map(copy_of, op.operands)], [r.type for r in op.results], op.attrs, regions, op.loc)
            ops.append(copy)
            for old, new in zip(op.results, copy.results):
                new.sharding = old.sharding and self.moved(old.sharding)
                if old in self.constraints:
                    ops.append(Op("sdy.sharding_constraint", (new,), (new.type,), loc=op.loc))
                    new = ops[-1].result
                    new.sharding = self.constraints[old]
                copies[old] = new
        return Block(args, ops, tuple(map(copy_of, block.returns)))

    def _moved(self, sharding: Sharding | None) -> Sharding | None:
        if sharding is None or self.new is self.old or not sharding.mesh.shape:
            return sharding
        if sharding.mesh is not self.old:
            raise UnsupportedError("The program uses several meshes. Call predict again on the new ones.")
        dims = tuple(dim._replace(axes=self._axes(dim.axes)) for dim in sharding.dims)
        return Sharding(
            self.new, dims, self._axes(sharding.replicated), self._axes(sharding.unreduced), sharding.reduction
        )

    def _axes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        for axis in axes:
            if axis.name not in self.new.axes or not axis.whole:
                raise UnsupportedError(
                    f"The program uses axis {axis}, which the mesh {self.new} lacks. "
                    "Keep that axis, or replace every sharding that has it."
                )
        return tuple(self.new.axes[axis.name] for axis in axes)
