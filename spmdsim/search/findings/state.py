"""Checks for state: what a step returns, only to be given it again.

    state = step(state, batch)

Unless it is donated, the old state and the new are both held. Unless it comes back sharded as it went in, the next
call must compile again or reshard it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from spmdsim.analysis.names import argument_names, axes_of
from spmdsim.ir import Value
from spmdsim.ir.ops import is_donated
from spmdsim.records.source import Source
from spmdsim.search.annotations import has_a_spec
from spmdsim.search.edits import Edit
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence, only
from spmdsim.search.findings.instructions import by_path
from spmdsim.search.findings.layout import shard_bytes
from spmdsim.search.paths import keys_of
from spmdsim.search.state import State, state_of
from spmdsim.sharding.spec import Spec, format_spec, spec_axes, spec_of

_LARGE, _HUGE, _MANY = 16 << 20, 1 << 30, 4


def changed_state(ctx: CheckContext) -> Iterator[Occurrence]:
    """It is a finding however small the arrays are. All are one occurrence, which is told by the largest."""
    main = ctx.prediction.annotated.module.main
    changed: dict[int, tuple[Value, Spec, Spec]] = {}
    for result, state in state_of(ctx.prediction).items() if not ctx.prediction.annotated.module.per_device else ():
        argument, made = main.body.args[state.argument], main.body.returns[result]
        old, new = (spec_of(each, argument.type.rank) for each in (argument.sharding, main.result_shardings[result]))
        if old != new and _is_certain(ctx, state) and has_a_spec(argument.sharding) and made.op not in ctx.guessed:
            changed[result] = argument, old, new
    if not changed:
        return
    first = max(changed, key=lambda result: changed[result][0].type.bytes)
    argument, old, new = changed[first]
    message = (
        f"{ctx.array_names.argument_behind(argument)} goes in as {format_spec(old)} and comes back as "
        f"{format_spec(new)}, so the next call must compile again or reshard it."
    )
    subject = by_path(argument_names(ctx.prediction), [state_of(ctx.prediction)[i].argument for i in changed])
    held = sum(shard_bytes(argument) for argument, _, _ in changed.values())
    fixes = partial(_agreeing, ctx, subject, {first: changed[first], **changed})
    yield Occurrence("changed-state", _source(ctx, first), message, subject, fixes, held=held, is_a_fault=True)


def _agreeing(ctx: CheckContext, subject: str, changed: dict[int, tuple[Value, Spec, Spec]]) -> Iterator[Fix]:
    """Either side may give way, but the state is never to be held in more copies than now."""
    results = {result: old for result, (_, old, _) in changed.items()}
    text = f"Give jax.jit out_shardings that are the state's own shardings. Those that differ now are of {subject}."
    yield Fix(text, tuple(dict.fromkeys(results.values())), edit=Edit(results=results))
    returned = ctx.prediction.annotated.module.main.result_shardings
    if all(
        has_a_spec(returned[i]) and axes_of(v) <= set().union(*spec_axes(new)) for i, (v, _, new) in changed.items()
    ):
        arguments = {state_of(ctx.prediction)[result].argument: new for result, (_, _, new) in changed.items()}
        specs = tuple(dict.fromkeys(arguments.values()))
        text = f"Pass {subject} sharded as in the result: {', '.join(map(format_spec, specs))}."
        yield Fix(text, specs, argument_names(ctx.prediction)[next(iter(arguments))], Edit(arguments=arguments))


def undonated_state(ctx: CheckContext) -> Iterator[Occurrence]:
    """What only looks like state, as `x + mlp(x)` does, must be huge, or else be large and of many arrays."""
    arguments, names = ctx.prediction.annotated.module.main.body.args, argument_names(ctx.prediction)
    kept = {result: each for result, each in state_of(ctx.prediction).items() if not _is_donated(ctx, each)}
    sizes = {result: shard_bytes(arguments[each.argument]) for result, each in kept.items()}
    doubtful = {result for result, each in kept.items() if not _is_certain(ctx, each)}
    if sum(sizes[result] for result in doubtful) < (_HUGE if len(doubtful) < _MANY else _HUGE / _MANY):
        sizes = {result: size for result, size in sizes.items() if result not in doubtful}
    if (held := sum(sizes.values())) < _LARGE:
        return
    chosen = [kept[result].argument for result in sizes]
    roots = " and ".join(dict.fromkeys(keys_of(names[index])[0] for index in chosen))
    message = "The step returns the next value of <subject>, but may not overwrite the old one, so both are held."
    text = f"Donate {roots}, with donate_argnums or donate_argnames. The old arrays cannot be used after the call."
    fix = Fix(text, argument=names[chosen[0]], edit=Edit(donated=dict.fromkeys(chosen, True)))
    source = _source(ctx, max(sizes, key=sizes.__getitem__))
    yield Occurrence("not-donated", source, message, roots, only(fix), held=held)


def _is_certain(ctx: CheckContext, state: State) -> bool:
    return state.is_written_in_part or ctx.dimensions.trains or _is_donated(ctx, state)


def _is_donated(ctx: CheckContext, state: State) -> bool:
    attrs = ctx.prediction.program.module.main.arg_attrs
    return bool(attrs) and is_donated(attrs[state.argument])


def _source(ctx: CheckContext, result: int) -> Source:
    maker = ctx.prediction.annotated.module.main.body.returns[result].op
    return maker.loc.source if maker else Source()
