"""What becomes of collectives after partitioning, against the finished program of XLA's GPU compiler."""

import functools

import jax
import jax.numpy as jnp
import passes_kit
import pytest
from jax import lax
from partition_kit import BEHAVIOURS
from passes_kit import XY, planned

import spmdsim
from spmdsim.ir.ops import LAUNCH

pytestmark = pytest.mark.needs_gpu_compiler

moves = functools.partial(passes_kit.moves, final=True)
pin, arg = XY.pin, XY.arg


def test_a_sum_of_which_each_keeps_its_part_is_scattered():
    def f(x):
        return pin(x.sum(0), "y")

    assert moves(f, arg((8, 16), "y"), needs="reduce-scatter-creator") == ["reduce_scatter f32[4] y"]
    (scatter,) = planned(f, arg((8, 16), "y"), final=True).collectives
    assert scatter.source.line == f.__code__.co_firstlineno + 1
    assert "form reduce-scatters" in str(scatter.why)


def test_no_reduce_scatter_is_formed_if_the_sum_is_also_used_whole_or_needs_padding():
    def f(x, odd):
        return pin(x.sum(0), "y"), pin(jnp.sin(pin(x.sum(0)))), pin(odd.max(0), "y").prod()

    found = moves(f, arg((8, 16), "y"), arg((8, 14), "y"))
    assert "all_reduce f32[14] y" in found and "all_reduce f32[16] y" in found


@pytest.mark.parametrize(
    ("between", "is_passed"),
    [
        (lambda total, scale: jnp.tanh(scale / total + 1), True),
        (lambda total, scale: total > scale, True),
        (lambda total, scale: total * total, False),
        (lambda total, scale: total * jnp.arange(4), False),
        (lambda total, scale: (total * scale).reshape(16, 2, 2), False),
    ],
)
def test_later_releases_scatter_a_sum_that_first_meets_scalars(between, is_passed):
    def f(x, scale):
        return pin(pin(between(pin(x.sum(0)), scale)), "y")

    (found,) = moves(f, arg((8, 16, 4), "y"), arg(()))
    assert found.startswith("reduce_scatter") == (is_passed and BEHAVIOURS.reduce_scatters_pass_elementwise_ops)


def test_two_sums_in_a_row_are_one():
    assert moves(lambda x: x.sum(), arg((8, 16), "x", "y"), needs="all-reduce-folder") == ["all_reduce f32[] x,y"]


def test_sums_are_added_before_they_travel():
    def f(a, b, c):
        return pin(a.T @ b + c.T @ a)

    found = moves(f, *[arg((8, 16), "y")] * 3, needs="all-reduce-reassociate")
    assert found == ["all_reduce f32[16,16] y"]


def test_shards_are_multiplied_before_they_are_gathered():
    found = moves(lambda a, b: pin(pin(a) * pin(b)) @ jnp.ones((4, 4)), *[arg((8, 4), "y")] * 2)
    assert found == ["all_gather f32[8,4] y"]


def accumulate(*total):
    def f(xs):
        def add(so_far, x):
            return pin(so_far + x.T @ x, *total), None

        return lax.scan(add, jnp.zeros((16, 16)), xs)[0]

    return f


def test_an_accumulated_sum_leaves_its_loop():
    found = moves(accumulate(), arg((5, 8, 16), None, "y"), needs="while-loop-all-reduce-code-motion")
    assert found == ["all_reduce f32[16,16] y"]


def test_a_scattered_sum_leaves_its_loop_only_under_a_flag():
    def f(xs):
        def inside(xs):
            def add(so_far, x):
                return so_far + lax.psum_scatter(x.T @ x, "y", tiled=True), None

            return lax.scan(add, lax.pcast(jnp.zeros((4, 16)), "y", to="varying"), xs)[0]

        return jax.shard_map(inside, mesh=XY.mesh, in_specs=jax.P(None, "y"), out_specs=jax.P("y"))(xs)

    xs = arg((5, 8, 16), None, "y")
    assert moves(accumulate("y"), xs) == ["reduce_scatter f32[4,16] y ×5"]
    assert moves(f, xs, xla_gpu_enable_while_loop_reduce_scatter_code_motion=True) == ["reduce_scatter f32[4,16] y"]


def test_a_weight_is_cast_before_it_is_gathered():
    def f(w):
        return pin(pin(w).astype(jnp.bfloat16))

    assert moves(f, arg((8, 16), "y"), needs="collective-quantizer") == ["all_gather bf16[8,16] y"]


def test_a_gather_of_which_each_keeps_its_own_part_is_dropped():
    found = moves(lambda x: pin(pin(x), "y") * 2, arg((8, 16), "y"), needs="all-gather-dynamic-slice-simplifier")
    assert found == []


def test_short_integers_are_summed_as_long_ones():
    found = moves(lambda x: x.max(0), arg((8, 4), "y", dtype=jnp.int16), needs="all-reduce-promotion")
    assert found == ["all_reduce i32[4] y"]


@pytest.mark.parametrize(("threshold", "launches"), [(1 << 20, 1), (128, 2), (0, 4)])
def test_small_sums_are_launched_together_up_to_a_threshold(threshold, launches):
    def f(*xs):
        return [x.sum(0) for x in xs]

    plan = planned(f, *[arg((8, 16), "y")] * 4, final=True, xla_gpu_all_reduce_combine_threshold_bytes=threshold)
    comparison = spmdsim.compare(plan, numbers=False)
    ours = {c._op.attrs.get(LAUNCH, c._op) for c in plan.collectives}
    assert comparison.collectives_agree
    assert len(ours) == len(comparison.observation.collectives) == launches


def test_a_sum_that_only_some_stages_keep_leaves_its_loop():
    def f(xs):
        def add(i, total):
            is_kept = pin(jnp.arange(2) <= i, "x")[:, None, None]
            return pin(total + jnp.where(is_kept, jnp.einsum("sbi,sbj->sij", xs[i], xs[i]), 0), "x")

        return lax.fori_loop(0, 5, add, jnp.zeros((2, 16, 16)))

    assert moves(f, arg((5, 2, 8, 16), None, "x", "y")) == ["all_reduce f32[1,16,16] y"]


def test_a_loop_with_two_counters_stops_with_the_first():
    def f(x):
        def body(state):
            i, j, total = state
            return i + 1, j + 1, pin(jnp.sin(total + pin(x * total).sum(0)))

        return lax.while_loop(lambda state: (state[0] < 3) & (state[1] < 7), body, (0, 0, jnp.ones(16)))[2]

    assert {c.count for c in planned(f, arg((8, 16), "y"), final=True).collectives} == {3}


def test_xla_does_not_see_that_a_slice_at_axis_index_is_the_devices_own():
    def f(x):
        whole = lax.psum(x, "y"), lax.all_gather(x[:2], "y", tiled=True)
        return [lax.dynamic_slice_in_dim(each, lax.axis_index("y") * 2, 2) for each in whole]

    by_hand = jax.shard_map(f, mesh=XY.mesh, in_specs=jax.P("y"), out_specs=jax.P("y"), check_vma=False)
    assert sorted(moves(by_hand, arg((32, 16), "y"))) == ["all_gather f32[8,16] y", "all_reduce f32[8,16] y"]
