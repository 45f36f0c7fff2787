"""Results that come back with fewer axes than the arguments that they belong to.

Nothing ties a gradient to its weight. Under FSDP it is a sum over the batch's axis, so unless `out_shardings` says
otherwise it is all-reduced, and every device keeps all of it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from spmdsim.analysis.names import argument_names, axes_of, folded, result_names
from spmdsim.ir import Value
from spmdsim.ir.ops import MATMULS, inputs
from spmdsim.records.source import Source
from spmdsim.search.edits import Edit
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence, only
from spmdsim.search.findings.fixes import listing, named
from spmdsim.search.findings.layout import shard_bytes
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.spec import Spec, spec_of

_SUMMING = MATMULS | {"reduce", "gather", "scatter", "while"}
_FURTHEST = 64


def replicated_outputs(ctx: CheckContext) -> Iterator[Occurrence]:
    """All such results are one occurrence, since one `out_shardings` mends them. It is told by the largest."""
    main, names = ctx.prediction.annotated.module.main, result_names(ctx.prediction)
    if ctx.prediction.annotated.module.per_device:  # Nothing was propagated to its results.
        return
    left = {
        index: Value(value.type, None, main.result_shardings[index] if main.result_shardings else None)
        for index, value in enumerate(main.body.returns)
        if value.shape and not ctx.prediction.annotated.problem.results[index] and value.op not in ctx.guessed
    }
    models = {
        index: model
        for index, model in _arguments_for(ctx, left).items()
        if axes_of(left[index]) < axes_of(model) and not _is_meant(main.body.returns[index], model)
    }
    saved = {index: shard_bytes(left[index]) - shard_bytes(left[index], model) for index, model in models.items()}
    if not saved:
        return
    first = max(saved, key=saved.__getitem__)
    lost = [axis for axis in ctx.mesh.shape if axis in axes_of(models[first]) - axes_of(left[first])]
    message = (
        f"Nothing gives <subject> a sharding. {names[first]} comes back as {left[first]!r}, the same all along "
        f"{format_axes(lost)}, though the argument {ctx.array_names.argument_behind(models[first])} is "
        f"{models[first]!r}."
    )
    specs = {index: spec_of(models[index].sharding, left[index].type.rank) for index in (first, *models)}
    maker = main.body.returns[first].op
    source, subject = maker.loc.source if maker else Source(), folded(names[index] for index in models)
    yield Occurrence("replicated-output", source, message, subject, only(_fix(specs, names)), held=sum(saved.values()))


def _fix(specs: dict[int, Spec], names: list[str]) -> Fix:
    alike: dict[Spec, list[str]] = defaultdict(list)
    for index, spec in specs.items():
        alike[spec].append(names[index])
    lines = listing(f"{named(spec)}  # {folded(results)}" for spec, results in alike.items())
    text = f"Give jax.jit out_shardings, with each of them sharded like its argument:{lines}"
    return Fix(text, tuple(alike), edit=Edit(results=specs))


def _arguments_for(ctx: CheckContext, results: dict[int, Value]) -> dict[int, Value]:
    """The argument of each result's shape whose path ends most like its own. Among equals, they are taken in turn."""
    alike: dict[object, list[Value]] = defaultdict(list)  # By shape, and by each ending of the path.
    splits: dict[tuple[int, ...], set[frozenset[str]]] = defaultdict(set)
    for name, argument in zip(argument_names(ctx.prediction), ctx.prediction.annotated.module.main.body.args):
        splits[argument.shape].add(frozenset(axes_of(argument)))
        for ending in _endings(name):
            alike[argument.shape, ending].append(argument)
    names, models = result_names(ctx.prediction), {}
    turns: Counter[object] = Counter()
    for index, value in results.items():
        if not any(axes_of(value) < axes for axes in splits[value.shape]):
            continue
        best = next(found for ending in _endings(names[index]) if (found := alike.get((value.shape, ending))))
        equals = best[0], len(best)  # Several endings may lead to the same arguments.
        models[index] = best[turns[equals] % len(best)]
        turns[equals] += 1
    return models


def _endings(path: str) -> list[tuple[str, ...]]:
    """All the keys of a path, then all but the first, and so on to none."""
    keys = tuple(re.split(r"(?=[\[.])", path))
    return [keys[start:] for start in range(len(keys) + 1)]


def _is_meant(result: Value, model: Value) -> bool:
    """Whether a constraint or a sum over a split dimension takes the axes off a result that is no gradient."""
    values, is_meant = [result], False
    for value in values:
        op = value.op
        if op is None or axes_of(model) <= axes_of(value):
            continue
        if op.loc.source.phase == "backward":
            return False
        sums = op.name in _SUMMING and any(map(axes_of, inputs(op)))
        if op.name.startswith("sdy.") or sums:
            is_meant = is_meant or not (sums and _may_be_backward(value))
        elif len(values) < _FURTHEST:
            values += [v for v in dict.fromkeys(inputs(op)) if v not in values]
    return is_meant


def _may_be_backward(value: Value) -> bool:
    """A module without locations does not say."""
    return value.op is not None and not value.op.loc.source.path
