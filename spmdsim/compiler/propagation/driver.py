"""The stages of propagation in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from spmdsim.compiler.propagation import constraints, network, partial_sums, reshards, unreduced
from spmdsim.compiler.propagation.build import build
from spmdsim.compiler.propagation.causes import Causes
from spmdsim.compiler.propagation.export import Exporter
from spmdsim.compiler.propagation.meshes import Meshes
from spmdsim.compiler.propagation.network import Network
from spmdsim.compiler.propagation.solve import solve
from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import Block, Function, Module, Op
from spmdsim.ir.dataflow import remove_dead_code
from spmdsim.records.source import Caveat
from spmdsim.sharding.sharding import Sharding

Given = Sequence[Sharding | None]
_GUESSES = {
    "custom_call": "An approximate top-k was kept as one op. For a TPU, XLA splits it into several.",
    "sdy.named_computation": "Shardings crossed a call that is not inlined. On CPU, XLA compiles it apart.",
}


@dataclass(frozen=True, eq=False)
class Problem:
    """What Shardy receives, and its network for the shardings `args` and `results`."""

    module: Module
    behaviours: Behaviours
    args: Given
    results: Given
    meshes: Meshes
    net: Network


@dataclass(frozen=True, eq=False)
class Annotated:
    """`module` is what XLA's partitioner receives: one function, where every value's sharding is closed or None."""

    module: Module
    caveats: tuple[Caveat, ...]
    causes: Causes = field(repr=False)
    problem: Problem = field(repr=False)


def propagate(module: Module, behaviours: Behaviours) -> Annotated:
    """Gives every value the sharding that Shardy would. The module has been simplified, and is not changed."""
    if module.per_device:  # It has been partitioned, so there is nothing to propagate.
        nothing = dataclasses.replace(module, functions={module.entry: Function(module.entry, Block(()))})
        return dataclasses.replace(annotate(pose(nothing, behaviours)), module=module)
    return _finish(annotate(pose(module, behaviours, share=True)))


def repropagate(annotated: Annotated, args: Given, results: Given) -> Annotated:
    """The same program with other shardings for all of its entry's arguments and results."""
    old = annotated.problem
    if list(map(_freedom, args)) != list(map(_freedom, old.args)) or old.net.groups:
        new = pose(old.module, old.behaviours, args, results, share=bool(old.net.shared))
    else:
        new = dataclasses.replace(old, args=args, results=results)
    return _finish(annotate(new))


def _freedom(sharding: Sharding | None) -> object:
    """All that the network's shape depends on."""
    return sharding and (sharding.mesh, sharding is network.fully_open(sharding, len(sharding.dims)))


def pose(
    module: Module,
    behaviours: Behaviours,
    args: Given | None = None,
    results: Given | None = None,
    *,
    share: bool = False,
) -> Problem:
    """Shardy's import, for a module that has been through HLO. For `share`, see `build`."""
    main, meshes = module.main, Meshes(module.meshes, keep_priorities=not behaviours.drops_priorities)
    args = [arg.sharding for arg in main.body.args] if args is None else args
    results = (main.result_shardings or [None] * len(main.body.returns)) if results is None else results
    net = build(main.body, args, meshes, behaviours, share)
    constraints.apply(net, behaviours)
    net.number()
    return Problem(module, behaviours, args, results, meshes, net)


def annotate(problem: Problem) -> Annotated:
    """Shardy's propagation and export, short of the explicit reshards."""
    net, module = problem.net, problem.module
    seeds = list(net.seeds)
    for slot, sharding in zip(net.main.args, problem.args):
        if sharding and slot not in net.copied and slot not in net.stamped:
            seeds[slot] = problem.meshes.normal(sharding)
    for edge, sharding in zip(net.results, _results(module.main, problem.args, problem.results, problem.behaviours)):
        seeds[edge.slots[-1]] = sharding and problem.meshes.normal(sharding)
    solution = solve(net, seeds)
    if any(solution.shardings[slot] for slot in net.shared):
        return annotate(pose(module, problem.behaviours, problem.args, problem.results))
    exporter = Exporter(net, solution.shardings)
    body, results = exporter.entry()
    module = dataclasses.replace(module.with_main(body=body, result_shardings=results), meshes=problem.meshes.kept)
    return Annotated(
        module, tuple(dict.fromkeys(map(_guessed, net.guessed))), Causes(module.main, exporter, solution), problem
    )


def _results(main: Function, args: Given, results: Given, behaviours: Behaviours) -> Given:
    if not behaviours.lone_result_takes_root_sharding or list(results) != [None]:
        return results
    (value,) = main.body.returns
    if value.op is None:
        return [args[list(main.body.args).index(value)]]
    return [value.sharding if len(value.op.results) == 1 and value.op.name != "while" else None]


def settle(annotated: Annotated) -> None:
    """Shardy's explicit reshards and reductions, added to a module that `annotate` has just made."""
    main, problem = annotated.module.main, annotated.problem
    if problem.net.groups:
        remove_dead_code(main.body)
    reshards.insert(main.body, problem.behaviours, annotated.causes.settled)
    mesh = annotated.module.mesh
    if mesh and any(each.single_device is not None for each in annotated.module.meshes):
        reshards.around_single_devices(main.body, mesh, problem.behaviours)
    if _has_unreduced(problem):
        unreduced.insert(main, problem.behaviours)
        remove_dead_code(main.body)


def _finish(annotated: Annotated) -> Annotated:
    settle(annotated)
    if _has_unreduced(annotated.problem):
        partial_sums.spell_out(annotated.module.main.body)
    return annotated


def _guessed(op: Op) -> Caveat:
    unknown = f"spmdsim has no sharding rule for {op.name}, so no sharding crosses it. XLA may have one."
    return Caveat(_GUESSES.get(op.name, unknown), op.loc.source)


def _has_unreduced(problem: Problem) -> bool:
    return any(sharding and sharding.unreduced for sharding in {*problem.net.seeds, *problem.args, *problem.results})
