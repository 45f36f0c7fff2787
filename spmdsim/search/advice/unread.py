"""Shardings for the arrays that a function is given but never reads, as an evaluation step is its optimizer's moments.

They are not in the module, yet they lie on the devices. Each is sharded like an array of its shape and its last key in
the same argument, which for a moment is its weight. Any other is replicated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax

from spmdsim.frontend.program import Program
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec, shard_count, spec_axes


def positions(program: Program) -> list[int | None]:
    """For each leaf of the arguments: its place among the module's, or else that of the array that it is like."""
    paths, args = _paths(program), program.module.main.body.args
    read = {slot.leaf: index for index, slot in enumerate(program.convention.slots) if slot.leaf is not None}
    shapes = {each.name: each.type[each.type.index("[") + 1 : -1] for each in program.unread}
    models = {(paths[leaf][:2], paths[leaf][-1], ",".join(map(str, args[i].shape))): i for leaf, i in read.items()}
    like = (models.get((path[:2], path[-1], shapes.get(_name(path), "?"))) for path in paths)
    return [read.get(leaf, model) for leaf, model in enumerate(like)]


def with_unread(program: Program, arguments: Sequence[Spec], mesh: Mesh) -> Program:
    """With the unread arrays in as many shards as they have beside arguments with these specs."""
    specs = {_name(path): () if at is None else arguments[at] for path, at in zip(_paths(program), positions(program))}
    unread = (
        each._replace(shards=shard_count([axis for axes in spec_axes(specs[each.name]) for axis in axes], mesh))
        for each in program.unread
    )
    return dataclasses.replace(program, unread=tuple(unread))


def _paths(program: Program) -> list[tuple]:
    tree = program.convention.in_tree
    return [path for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))]


def _name(path: tuple) -> str:
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
