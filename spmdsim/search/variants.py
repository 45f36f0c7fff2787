"""`Plan.with_shardings`: reads the user's pytrees of specs as an `Edit`, and tries it."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from spmdsim.compiler.driver import predict_program
from spmdsim.compiler.prediction import Prediction
from spmdsim.errors import InputError
from spmdsim.frontend import checks, named
from spmdsim.frontend.program import Program
from spmdsim.ir import Module
from spmdsim.records.source import Caveat
from spmdsim.search.edits import Edit
from spmdsim.search.trying import edited_program, predict_with
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.parse import parse_sizes
from spmdsim.sharding.sharding import Sharding


def variant(prediction: Prediction, in_shardings: Any, out_shardings: Any, mesh: Any) -> Prediction:
    program = prediction.program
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
    edit = Edit(arguments, results, mesh=new_mesh)
    changed = edited_program(edit, prediction)
    checks.check_devices(changed.module)
    if module.mesh and new_mesh is not module.mesh:
        changed = dataclasses.replace(changed, caveats=(*changed.caveats, *_idle_axes(module.mesh, changed.module)))
    if isinstance(mesh, jax.sharding.Mesh) and not new_mesh.device_ids:
        changed = dataclasses.replace(changed, devices=tuple(mesh.devices.flat), jax_meshes=(mesh, *program.jax_meshes))
    gains_results = any(module.main.result_shardings) != any(changed.module.main.result_shardings)
    if module.mesh is None or (gains_results and len(module.functions) == 1):
        return predict_program(changed, prediction.options)  # It is simplified otherwise: see `keep_dead_ends`.
    return predict_with(edit, prediction, changed)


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
                some = ", ".join(list(names.values())[:6]) + (", ..." if len(names) > 6 else "")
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
