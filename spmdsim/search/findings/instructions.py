"""Words for an edit that a search has found. The first sentence is an instruction that can stand alone.

Pass 'mlp/wi_*' sharded as P('fsdp', 'tensor'), in out_shardings too.
Change the constraint at model.py:41 to P('fsdp', None, 'tensor').
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from spmdsim.analysis.names import argument_names, result_names
from spmdsim.records.finding import rows
from spmdsim.records.units import counted
from spmdsim.search.annotations import ARGUMENTS, CONSTRAINT, RESULTS
from spmdsim.search.findings.context import CheckContext, Fix
from spmdsim.search.findings.fixes import constraint, listing
from spmdsim.search.paths import keys_of, rules_for
from spmdsim.sharding.spec import Spec, format_spec

_NAMED, _WIDTH = 7, 90


def instruction(ctx: CheckContext, changes: Mapping[int, Spec | None]) -> Fix:
    alike: dict[tuple[str, Spec], list[int]] = defaultdict(list)
    for index, spec in changes.items():
        assert spec is not None
        kind = ctx.annotations[index].kind
        alike[kind, ctx.annotations[index].as_held(spec)].append(index)
    steps = [_step(ctx, indices, spec) for (_, spec), indices in alike.items()]
    if len(steps) == 1:
        text = "".join(steps[0])
    else:
        text = f"Change {len(steps)} shardings together, starting with {subject_of(ctx, [*changes][:1])}:"
        text += listing("\n".join(rows(first, _WIDTH, "  ")) for first, _ in steps)
    arguments = [i for index in changes for i in ctx.annotations[index].arguments]
    argument = argument_names(ctx.prediction)[arguments[0]] if arguments else None
    return Fix(text, tuple(dict.fromkeys(spec for _, spec in alike)), argument, ctx.annotations.edit(changes))


def _step(ctx: CheckContext, indices: Sequence[int], spec: Spec) -> tuple[str, str]:
    """A sentence, and what may follow it."""
    chosen, subject, new = [ctx.annotations[i] for i in indices], subject_of(ctx, indices), format_spec(spec)
    if chosen[0].kind == ARGUMENTS:
        count = sum(len(each.arguments) for each in chosen)
        where = ", in out_shardings too" if any(each.results for each in chosen) else ""
        shapes = {each.shape for each in chosen}
        which = f" of shape {list(*shapes)}" if len(shapes) == 1 else ""
        rules = f" That is {counted(count, 'argument')}{which}, by the ends of their paths." if count > 1 else ""
        return f"Pass {subject} sharded as {new}{where}.", rules
    if chosen[0].kind == RESULTS:
        return f"Give {subject} the sharding {new} in out_shardings.", ""
    if chosen[0].kind == CONSTRAINT:
        return f"Change {subject} to {new}.", ""
    return f"Constrain {subject} to {new}.", constraint(ctx, spec)


def subject_of(ctx: CheckContext, indices: Sequence[int]) -> str:
    """For annotations of one kind."""
    chosen = [ctx.annotations[index] for index in indices]
    if chosen[0].kind == ARGUMENTS:
        return by_path(argument_names(ctx.prediction), [i for each in chosen for i in each.arguments])
    if chosen[0].kind == RESULTS:
        return by_path(result_names(ctx.prediction), [i for each in chosen for i in each.results])
    sources = [each.source for each in chosen if each.source.stack]
    lines = list(dict.fromkeys(map(ctx.line, sources)))
    where = f" at {_together(list(_by_file(lines)))}" if lines else ""
    if chosen[0].kind == CONSTRAINT:
        others = (each for each in ctx.annotations if each.kind == CONSTRAINT and each not in chosen)
        is_one_of_several = not lines or any(ctx.line(each.source) in lines for each in others)
        which = f" on the {chosen[0].type}" if is_one_of_several else ""
        return f"the constraint{'s' if len(lines) > 1 else ''}{which}{where}"
    return f"the {chosen[0].type} that is made{where}"


def by_path(names: Sequence[str], chosen: Sequence[int]) -> str:
    """Some of the arguments or results: one by its name, and several by rules for the ends of their paths."""
    if len(chosen) == 1:
        return names[chosen[0]]
    wanted = set(chosen)
    rules = rules_for({"/".join(keys_of(name)): () if i in wanted else None for i, name in enumerate(names)})
    named = [repr(rule) for rule, spec in rules.items() if spec is not None]
    return _together(named if len(named) <= _NAMED + 1 else [*named[:_NAMED], f"{len(named) - _NAMED} more"])


def _by_file(lines: Sequence[str]) -> Iterator[str]:
    """`model.py:12`, `40`, `layers.py:7`."""
    for _, alike in itertools.groupby(sorted(lines, key=_file_and_number), key=lambda line: line.rpartition(":")[0]):
        first, *rest = alike
        yield from (first, *(line.rpartition(":")[2] for line in rest))


def _file_and_number(line: str) -> tuple[str, str]:
    file, _, number = line.rpartition(":")
    return file, number.zfill(9)


def _together(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
