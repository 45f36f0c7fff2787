"""Collective matmuls on a GPU. Each program holds several dots, since compiling is what takes the time."""

import jax.numpy as jnp
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from partition_kit import BEHAVIOURS, On, predict, without_xla

import spmdsim

pytestmark = pytest.mark.needs_gpu_compiler

X, XY = On(x=4), On(x=2, y=2)
ALWAYS = {"xla_gpu_threshold_for_windowed_einsum_mib": 0}


def plan(on, f, *args, **flags):
    if not BEHAVIOURS.windowed_einsums_need_no_card:
        pytest.skip("This release forms windowed einsums only on real GPUs.")
    return on.plan(f, *args, platform="gpu", compiler_options=ALWAYS | flags)


def sends(plan):
    return sorted((c.kind, c.shape, c.count) for c in plan.collectives)


def test_shards_of_any_role_go_round_even_with_padding():
    def f(a, b, c, d, e):
        a, b, c = X.pin(a[:, :7], "x"), X.pin(b[:7], "x"), X.pin(c[:, :11], None, "x")
        return X.pin(a @ b, "x"), X.pin(-d[0] @ c, "x"), X.pin(d @ e, None, "x")

    shapes = X.arg((8, 8), "x"), X.arg((8, 5), "x"), X.arg((6, 12), None, "x")
    found = plan(X, f, *shapes, X.arg((4, 8, 6), None, "x"), X.arg((4, 6, 7), "x"))
    assert sends(found) == sorted(("collective_permute", shape, 2) for shape in [(2, 5), (6, 3), (1, 6, 7)] * 2)
    assert str(found.collectives[0].why) == (
        "dot_general needs operand 1 as f32[7,5], but it is f32[7@x,5] (windowed einsum > pass shards round a ring)."
    )


@pytest.mark.parametrize(("in_pairs", "counts"), [(True, [1, 2, 2]), (False, [4])])
def test_partial_sums_go_round(in_pairs, counts):
    args = X.arg((7, 8), None, "x"), X.arg((8, 5), "x")
    found = plan(X, lambda a, b: X.pin(a @ b, "x"), *args, xla_gpu_multi_streamed_windowed_einsum=in_pairs)
    returning = ("all_gather", (8, 5), 1)  # Seven rows cannot leave in four shards.
    assert sends(found) == [returning, *(("collective_permute", (2, 5), count) for count in counts)]


def test_the_operands_bytes_overrule_the_other_threshold_and_a_dot_can_opt_out():
    def f(a, b, c, w):
        with set_xla_metadata(_xla_collective_matmul="none"):
            declined = c @ -w
        return X.pin(a @ w, "x"), X.pin(b @ w, "x"), X.pin(declined, "x")

    args = X.arg((8, 8), "x"), X.arg((4, 8), "x"), X.arg((8, 8), "x"), X.arg((8, 8), "x")
    found = plan(X, f, *args, xla_gpu_operand_bytes_threshold_for_windowed_einsum=512)
    assert found.collectives.counts() == {"collective_permute": 2, "all_gather": 2}


def test_with_data_parallelism_each_group_has_a_ring_of_its_own():
    args = XY.arg((2, 8, 6), "x", "y"), XY.arg((6, 4), None, "y")
    (send,) = plan(XY, lambda x, w: XY.pin(x @ w, "x", None, "y"), *args).collectives
    assert (send.kind, send.axes, send.count) == ("collective_permute", ("y",), 2)


def test_a_second_dot_of_an_operand_reads_what_the_loop_has_kept():
    two = On(x=2)  # So the loop runs once, and must stay a loop.
    args = two.arg((2, 8, 6), None, "x"), *[two.arg((6, 4), None, "x")] * 2
    found = plan(two, lambda x, a, b: [two.pin(x @ w, None, None, "x") for w in (a, b)], *args)
    assert found.collectives.counts() == {"collective_permute": 2, "all_gather": 1}
    final = found.optimized()
    assert final.collectives.counts() == {"collective_permute": 2}
    assert final.collectives[0].why.passes == ("reuse windows",)
    assert final.verify()
    assert spmdsim.compare(final).collectives_agree


@without_xla("It is the absence of a loop that is tested.")
@pytest.mark.parametrize(("platform", "flags"), [("cpu", ALWAYS), ("gpu", {})])
def test_only_a_gpu_loops_and_only_when_told(platform, flags):
    args = X.arg((8, 8), "x"), X.arg((8, 8), "x")
    assert X.moves(jnp.dot, *args, platform=platform, compiler_options=flags) == ["all_gather f32[8,8] x"]


def test_a_release_that_loops_only_on_real_gpus_gets_a_caveat():
    found = predict(jnp.dot, *[X.arg((8, 8), "x")] * 2, platform="gpu", compiler_options=ALWAYS)
    assert ("On real GPUs" in str(found.caveats)) != BEHAVIOURS.windowed_einsums_need_no_card


def test_no_ring_is_formed_among_more_gpus_than_a_node_has():
    two_nodes = On(x=16)
    made = plan(
        two_nodes, lambda a, b: two_nodes.pin(a @ b, "x"), two_nodes.arg((32, 16), "x"), two_nodes.arg((16, 8), "x")
    )
    assert made.collectives.counts() == {"all_gather": 1}
    assert "collective_permute" in made.cost("gb200").collectives.counts()
