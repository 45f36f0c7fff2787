"""Marking a learner's code. The course's own puzzles are tried in `test_course.py`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.teach import Puzzle

MESH = AbstractMesh((4,), ("x",), axis_types=(AxisType.Explicit,))
on_shards = jax.shard_map(in_specs=P("x"), out_specs=P())


def mean(a):
    return a.mean(axis=0)


def puzzle(**options):
    return Puzzle(mean, ["f32[64@x,16]"], "f32[16]", MESH, **options)


def right(a):
    return jax.lax.pmean(a.mean(axis=0), "x")


def misspelled(a):
    return a.maen(axis=0)


@pytest.mark.parametrize(
    ("budget", "enough", "too_little"),
    [
        ("max_sent", 96, "95 B"),
        ("max_stored", "1 KiB", 1023),
        ("max_peak", "1 MiB", 1023),
        ("max_collectives", 1, 0),
        ("max_time", 3.0, 0.1),
        ("max_exposed", 1.1, 0.5),
        ("only", "all_reduce", "all_gather"),
    ],
)
def test_each_budget_holds_to_its_limit(budget, enough, too_little):
    assert puzzle(**{budget: enough}).check(on_shards(right))
    marked = puzzle(**{budget: too_little}).check(on_shards(right))
    assert marked.correct is False
    assert "numbers are right" in marked.message and "1 × all_reduce over x" in marked.message


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (on_shards(lambda a: jax.lax.psum(a.mean(axis=0), "x")), "The numbers are wrong: 16 of 16"),
        (lambda a: mean(a) * jnp.nan, "The numbers are wrong"),
        (lambda a: mean(a) * 1.001, "The numbers are wrong"),
        (lambda a: a.mean(axis=1), "The whole result is f32[64], and must be f32[16]"),
        (lambda a: mean(a).astype(jnp.bfloat16), "is bf16[16], and must be f32[16]"),
        (lambda a: jax.reshard(mean(a), P("x")), "sharded as f32[16@x], and must be f32[16]"),
        (lambda a: [mean(a)], "returns a list"),
        (lambda a: None, "returns nothing"),
        (misspelled, "at `return a.maen(axis=0)`.\nAttributeError"),
        (lambda a: mean(a)[::-1], "right numbers, but in the wrong places"),
        (on_shards(mean), "out_specs promises the same result"),
        (lambda a: mean(a) if a.sum() > 0 else 0, "Use jnp.where"),
        (lambda a: [mean(a)][a.sum().astype(int)], "cannot index a Python list"),
        (lambda a: mean(a)[: a.sum().astype(int)], "dynamic_slice_in_dim"),
        (on_shards(lambda a: jax.reshard(a, P("x"))), "inside a shard_map a collective"),
        (lambda a: mean(np.asarray(a)), "Use jnp in place of np"),
        (on_shards(lambda a: jax.lax.fori_loop(0, 2, lambda _, m: m + a[0], jnp.zeros(16))), "Do the first turn"),
    ],
)
def test_a_wrong_answer_is_told_what_it_did(answer, told):
    marked = puzzle().check(answer)
    assert marked.correct is False
    assert told in marked.message
    assert "check_vma" not in marked.message
    assert ("wrong places" in marked.message) == ("wrong places" in told)


@pytest.mark.parametrize("missed", [0, 3, 15, 16, 63])
def test_an_answer_that_is_wrong_for_one_index_at_an_edge_is_wrong(missed):
    def mark(a, at):
        return jnp.where(jnp.arange(64) == at, 0, a)

    marking = Puzzle(mark, ["f32[64@x]", "i32[]"], "f32[64@x]", MESH)
    assert f"wrong for at = {missed}:" in marking.check(lambda a, at: jnp.where(at == missed, a, mark(a, at))).message


def test_large_numbers_catch_an_answer_that_overflows():
    def overflowing(a):
        return mean(jnp.log(jnp.exp(a)))

    assert puzzle().check(overflowing)
    assert not puzzle(scale=100).check(overflowing)


def test_a_slow_answer_is_told_how_long_it_waits():
    assert re.search(r"Yours takes .* waits for .*\nThe plain version takes", puzzle(max_time=0.1).check(mean).message)


@pytest.mark.parametrize(
    ("spec", "told"),
    [
        (P("x", "x"), "uses x twice"),
        (P("xy"), "the mesh has only x"),
        (P(None, None, "x"), "is for 3 dimensions, but the array has 2"),
        (P(None, "x"), "6 does not divide by 4"),
    ],
)
def test_a_spec_that_does_not_fit_is_told_why(spec, told):
    assert told in Puzzle(mean, ["f32[64,6]"], "f32[6]", MESH, choose=["a"]).check(a=spec).message


def test_a_result_that_is_right_on_only_some_devices_is_wrong():
    def first_only(a):
        return jnp.where(jax.lax.axis_index("x") == 0, right(a), 0)

    assert not puzzle().check(jax.shard_map(first_only, in_specs=P("x"), out_specs=P(), check_vma=False))


def test_a_loop_of_unknown_length_cannot_hide_what_it_sends():
    def repeated(a):
        return jax.lax.fori_loop(0, 9 + (right(a)[0] > 9), lambda _, m: jax.lax.pmean(m + 0 * a[0], "x"), right(a))

    assert "unknown length" in puzzle(max_collectives=3).check(on_shards(repeated)).message


def test_dots_are_an_answer_not_yet_tried():
    assert puzzle().check(...).correct is None
    assert puzzle().check(on_shards(lambda a: ...)).correct is None
    assert puzzle(choose=["a"]).check(a=...).correct is None


def test_budgets_are_for_the_full_size_and_numbers_for_the_small_one():
    shrunk = puzzle(shrink={64: 8}, max_stored="1 KiB")
    assert "1 KiB" in shrunk.check(mean).message.splitlines()[2].split("   ")[-2]
    assert "on smaller arrays, f32[8,16]" in shrunk.check(lambda a: a.sum(axis=0) / 64).message


def test_specs_and_meshes_can_be_the_answer():
    assert puzzle(choose=["a"], max_sent=0, max_stored=1024).check(a=P(None, "x"))
    assert "4 devices" in puzzle(choose=["mesh"]).check(mesh={"x": 2}).message
    assert "(a: f32[64,16]) -> f32[16]\n  bytes sent: 0 B" in repr(puzzle(choose=["a"], max_sent=0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: puzzle().check(a=P()), r"puzzle.check\(your_function\)"),
        (lambda: puzzle(choose=["a"]).check(mean), r"puzzle.check\(a=...\)"),
        (lambda: puzzle(choose=["a"]).check(a="x"), "as a spec"),
        (lambda: puzzle().check(np.ones(16)), "Give the function itself"),
        (lambda: puzzle(choose=["b"]), "no argument b"),
        (lambda: puzzle(max_sent="lots"), "not a budget"),
        (lambda: Puzzle(mean, ["A[8@x]"], "f32[]", MESH), "no element type"),
        (lambda: Puzzle(mean, ["f32[8@x]"], "f32[]", "x=4"), "one of JAX's meshes"),
        (lambda: Puzzle(mean, ["f32[8@x]"], "f32[8]", MESH).check(lambda a: jax.reshard(a, P())), "plain function"),
    ],
)
def test_a_puzzle_that_is_set_or_answered_amiss_is_an_error(call, message):
    with pytest.raises(spmdsim.InputError, match=message):
        call()
