"""What holds for every program, on seeded random ones."""

import functools
import itertools
from collections import Counter

import pytest
from propagation_kit import INSTALLED, annotate, ops, propagate, shardy_programs, values

from spmdsim.compiler.propagation import repropagate
from spmdsim.ir.read import parse
from spmdsim.ir.write import generic_text, to_text
from spmdsim.sharding.axes import is_prefix, overlap

CASES = [f"language {seed}" for seed in range(40)] + [f"tangle {seed}" for seed in range(12)]


@functools.cache
def text_of(case):
    kind, seed = case.split()
    program = getattr(shardy_programs, kind)(int(seed))
    return program if isinstance(program, str) else program.as_text()


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def annotated(case):
    return annotate(text_of(case))


def axes_of(sharding):
    return {d: dim.axes for d, dim in enumerate(sharding.dims if sharding else ()) if dim.axes}


def split_values(annotated):
    split = (value for value in values(annotated) if axes_of(value.sharding))
    return Counter((v.op and v.op.name, v.type, v.sharding) for v in split)


def test_propagating_twice_changes_nothing(case, annotated):
    again = annotate(to_text(annotated.module))
    assert not split_values(annotated) - split_values(again)
    if "barrier" not in text_of(case) and "}p" not in text_of(case):  # The annotated module has neither any more.
        assert split_values(again) == split_values(annotated)
        assert list(again.module.main.result_shardings) == list(annotated.module.main.result_shardings)


def test_shardings_only_grow_and_a_closed_dimension_never_changes(annotated):
    solution = annotated.causes._solution
    for seed, final in zip(solution.seeds, solution.shardings):
        for given, dim in zip(seed.dims, final.dims) if seed else ():
            assert dim.axes == given.axes if given.closed else is_prefix(given.axes, dim.axes)


def test_every_sharding_is_closed_and_uses_no_axis_twice(annotated):
    for sharding in filter(None, (value.sharding for value in values(annotated))):
        used = [axis for dim in sharding.dims for axis in dim.axes] + list(sharding.unreduced)
        assert not any(overlap(a, b) for a, b in itertools.combinations(used, 2))
        assert all(dim.closed and dim.priority is None for dim in sharding.dims)


def test_every_axis_leads_back_to_an_annotation(annotated):
    given = {step.value for step in annotated.causes.steps() if step.round == "given"}
    for value in values(annotated):
        for axis, ends in annotated.causes.ends(value).items():
            chain = annotated.causes.chain(value, axis)
            assert ends == (chain[0], chain[-1])
            assert chain[0].value is value
            assert [cause.giver for cause in chain[:-1]] == [cause.value for cause in chain[1:]]
            assert chain[-1].is_annotation
            assert chain[-1].value in given
            assert all(map(str, (*chain, *annotated.causes.conflicts(value))))


def test_replaying_the_steps_gives_each_result_its_sharding(case, annotated):
    replayed = {step.value: step.sharding for step in annotated.causes.steps()}
    skipped = {*annotated.causes.settled, *(op.result for op in ops(annotated, "sdy.manual_computation"))}
    for value in (v for op in ops(annotated) for v in op.results if v not in skipped):
        assert axes_of(replayed.get(value)) == axes_of(value.sharding)


def test_the_input_is_not_changed_and_a_second_solve_agrees(case):
    module = parse(text_of(case))
    before = generic_text(module)
    first = propagate(module, INSTALLED)
    written = generic_text(first.module)
    assert (
        generic_text(repropagate(first, first.problem.args, first.problem.results).module)
        == written
        == generic_text(first.module)
    )
    assert generic_text(module) == before
