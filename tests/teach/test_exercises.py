"""Marking a learner's answers."""

import random

import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.teach import check, explain


@pytest.fixture(scope="module")
def two_gathers():
    return explain("A[I@x,J@y] -> A[I,J]", "x=2,y=4")


@pytest.mark.parametrize(
    "answer",
    [
        "2 all_gather",
        "all-gather over y, AllGather over (x)",
        "2 x all gathers",
        "all_gather over x and all_gather",
        "Two all-gathers.",
        "AllGather_Y, then AllGather_{X}",
        "ALL_GATHER OVER X + an all_gather along y",
        ["all_gather over x", "all_gather over 'y'"],
    ],
)
def test_right_collectives_in_any_spelling(two_gathers, answer):
    assert check(answer, two_gathers)
    assert check(answer, two_gathers.plan.collectives)


@pytest.mark.parametrize(
    ("answer", "hint"),
    [
        ("none", "Something is missing"),
        ("all_gather", "too few"),
        ("3 all_gather", "too many"),
        ("2 all_gather, permute", "no collective_permute"),
        ("2 all_gather over x", "Look again at the axes"),
        ("all_gather over (x,y), all_gather", "Look again at the axes"),
    ],
)
def test_wrong_collectives_get_a_hint(two_gathers, answer, hint):
    feedback = check(answer, two_gathers)
    assert feedback.correct is False
    assert hint in str(feedback)


def test_an_axis_may_be_said_to_need_nothing():
    assert check("none over x, all_gather over y", explain("A[I@x,J@y] -> A[I@x,J]", "x=2,y=4"))


def test_the_textbook_answer_is_told_apart():
    scatter = explain("A[I@x,J] -> S[J@x]", "x=4").plan
    assert "what an accelerator runs" in str(check("reduce_scatter", scatter))
    assert check("reduce_scatter over x", scatter.optimized())
    assert "textbooks teach" in str(check("all_gather over x,y", explain("A[I@x,J@y] -> A[I,J]", "x=2,y=4")))


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ("all_gather over x", "would turn A[I@x,J@y] into A[I,J@y]. There is no all_gather"),
        ("all_to_all over y", "would move y to another dimension of A[I@x,J@y]"),
        ("reduce_scatter over y", "leave the total split along y. There is no reduce_scatter"),
        ("all_reduce over x", "nothing is a partial sum over x"),
        ("none", "left with its own part of a sum"),
    ],
)
def test_a_wrong_answer_is_told_what_it_would_have_done(answer, told):
    assert told in check(answer, explain("A[I@x,J@y] * B[J@y,K] -> C[I@x,K]", "x=2,y=4")).message


def test_feedback_on_random_answers_is_true_and_its_own_wording_is_accepted():
    rng, kinds = random.Random(0), ["all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter"]
    lines = ["X[B@x,D] * U[D@x,F@y] * V[F@y,E@x] -> Y[B@x,E]", "A[I@(x,y)] -> A[I@y]", "A[I@(x,y)] -> A[I]", "A[I]"]
    for truth in (explain(line, "x=2,y=4") for line in lines):
        real = truth.collectives.counts()
        said = check(", ".join(c.kind for c in truth.collectives), truth)
        assert said and check(said.message, truth) and check(said.message.upper()[7:], truth)
        for _ in range(60):
            guessed = rng.choices([*kinds, *real, *real], k=rng.randint(0, 4))
            answer = ", ".join(kind + rng.choice(["", " over x", " over y", " over x,y"]) for kind in guessed)
            message = check(answer, truth).message
            assert "kinds are right" not in message or set(guessed) == set(real)
            assert "is missing" not in message or set(real) - set(guessed)
            assert not any(f"There is no {kind} " in message for kind in real)


def test_an_exercise_not_yet_tried_gives_nothing_away(two_gathers):
    feedback = check(..., two_gathers)
    assert (bool(feedback), feedback.correct) == (False, None)
    assert "gather" not in feedback._repr_html_()


def test_specs_are_compared_by_meaning():
    truth = NamedSharding(AbstractMesh((2, 4), ("x", "y")), P("x"))
    assert check(P(("x",), None), truth)
    assert "dimension 1" in str(check(P("x", "y"), truth))
    assert "order matters" in str(check(P(("y", "x")), P(("x", "y"))))
    assert "split dimension 0 over y into 4 pieces" in str(check(P("y"), truth))
    assert not check(P(), P(unreduced={"x"}))


@pytest.mark.parametrize(
    "truth", [P("x", None), P(("x", "y")), P(unreduced={"x"}), (4, 8), 2.5, 3, True, "Strips", [1, 2]]
)
def test_what_is_called_right_can_be_given_as_the_answer(truth):
    assert check(check(truth, truth).message, truth)


def test_values():
    assert check((4, 8), (4, 8))
    assert check(0.333, 1 / 3)
    assert check("Strips", "strips")
    assert check("yes", True)
    assert not check(2e-9, 1e-9)
    assert "too" not in str(check(float("nan"), 1.0))
    assert "no units" in str(check("4 MiB", 4))
    assert not check(1001, 1000)
    assert not check("4", 5)
    assert "too small" in str(check(1, 2.0))
    assert "at [1]" in str(check([1, 5, 3], np.arange(1, 4)))
    assert "3 values" in str(check(1, [1, 1, 1]))
    assert not check([[1], [1, 2]], [1, 2])


def test_an_answer_that_cannot_be_read_is_an_error(two_gathers):
    with pytest.raises(spmdsim.Error, match="Did you mean all_gather"):
        check("all_gahter", two_gathers)
    with pytest.raises(spmdsim.Error, match="PartitionSpec"):
        check("x", P("x"))
    rng = random.Random(0)
    words = ["2", "x", "all", "_gather", "over", " ", " ", "(", ")", ",", "and", "²", "\n", "none", "*"]
    outcomes = set()
    for _ in range(2000):
        try:
            outcomes.add(check("".join(rng.choices(words, k=rng.randint(0, 8))), two_gathers).correct)
        except spmdsim.Error:
            outcomes.add("error")
    assert {False, "error"} <= outcomes
