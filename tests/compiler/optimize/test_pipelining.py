"""The collective pipeliner and double buffering, against the finished program of XLA's GPU compiler."""

import collections
import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec as P
from partition_kit import BEHAVIOURS
from passes_kit import listed, planned
from programs.kit import On

import spmdsim
from spmdsim.compiler.optimize import pipeliner
from spmdsim.ir.ops import LAUNCH

pytestmark = pytest.mark.needs_gpu_compiler

X = On(x=2)
pin, arg = X.pin, X.arg
O1 = {"optimization_level": "O1"}
NOT_UNROLLED = O1 | {"xla_gpu_enable_while_loop_unrolling": "WHILE_LOOP_UNROLLING_NO_UNROLL"}


def by_runs(found):
    """The elements of each kind that move so many times, which is the same however XLA flattens its batches."""
    elements = collections.Counter()
    for c in found:
        elements[c.kind, c.count] += math.prod(c.shape)
    return elements


def moves(f, *args, **flags):
    plan = planned(f, *args, final=True, **flags)
    assert by_runs(plan.collectives) == by_runs(spmdsim.observe(plan).collectives)
    assert (verdict := plan.verify()), str(verdict)
    assert not plan.caveats
    return listed(plan)


def counts(f, *args, **flags):
    return [int(line.partition("×")[2] or 1) for line in moves(f, *args, **flags)]


def layer(h, w):
    return pin(jnp.tanh(h @ pin(w)), "x"), None


def layers(h, stack):
    return lax.scan(layer, h, stack)[0]


def sums(stack):
    return lax.map(lambda rows: pin(jnp.sin(rows).sum(0)), stack)


def scatters(stack):
    body = lambda rows: lax.map(lambda row: lax.psum_scatter(row, "x", tiled=True), rows)  # noqa: E731
    return X.manual(body, P(None, "x"), P(None, "x"))(stack)


H, WEIGHTS, ROWS = arg((4, 8), "x"), arg((6, 8, 8), None, "x"), arg((6, 4, 512), None, "x")


def test_a_gather_moves_to_the_previous_iteration_and_keeps_its_line_and_reason():
    assert moves(layers, H, WEIGHTS, **NOT_UNROLLED) == ["all_gather f32[1,8,8] x", "all_gather f32[1,8,8] x ×5"]
    (before,) = planned(layers, H, WEIGHTS, final=True).collectives
    for c in planned(layers, H, WEIGHTS, final=True, **NOT_UNROLLED).collectives:
        assert c.source == before.source and str(c.why) == f"{before.why} Later passes: move to the previous iteration."


def test_a_gather_of_what_the_last_iteration_made_stays():
    def f(h):
        return lax.fori_loop(0, 6, lambda _, h: pin(jnp.tanh(h @ pin(h).T @ pin(h)), "x"), h)

    assert counts(f, H, **NOT_UNROLLED) == [6]


def test_what_both_a_moved_gather_and_its_own_iteration_need_is_computed_twice():
    def f(h, stack):
        def step(h, w):
            total = pin((w * w).sum(0))
            return pin(jnp.tanh(h @ pin(pin(w * total, "x"))) + total, "x"), None

        return lax.scan(step, h, stack)[0]

    found = collections.Counter(moves(f, H, WEIGHTS, **NOT_UNROLLED))
    assert found["all_reduce f32[8] x"] == found["all_reduce f32[8] x ×5"] == 2


def test_a_moved_gather_reads_the_next_value_of_a_scalar_carry():
    def f(h, stack):
        def step(carry, w):
            h, scale = carry
            return (layer(h, pin(w * scale, "x"))[0], jnp.cos(scale)), None

        return lax.scan(step, (h, 0.5), stack, reverse=True)[0][0]

    assert counts(f, H, WEIGHTS, **NOT_UNROLLED) == [1, 5]


def test_a_sum_that_is_only_stored_moves_to_the_next_iteration():
    assert moves(sums, ROWS, **NOT_UNROLLED) == ["all_reduce f32[512] x ×5", "all_reduce f32[512] x"]


def test_a_moved_sum_takes_its_formatting_along_and_is_still_scattered():
    def f(stack, scales):
        return lax.scan(lambda _, x: (None, pin(x[0].sum(0), "x") * x[1]), None, (stack, scales), reverse=True)[1]

    found = moves(f, ROWS, arg((6,)), **NOT_UNROLLED)
    assert found == ["reduce_scatter f32[256] x ×5", "reduce_scatter f32[256] x"]


@pytest.mark.parametrize(
    "step",
    [
        lambda h, total: (jnp.tanh(h + total), total),
        lambda h, total: (h, (total, -total)),
        lambda h, total: (h, jnp.sort(total)),
    ],
    ids=["carried on", "stored twice", "sorted"],
)
def test_a_sum_with_another_use_stays(step):
    def f(h, stack):
        return lax.scan(lambda h, rows: step(h, pin(jnp.sin(rows).sum(0))), h, stack)

    assert counts(f, arg((512,)), ROWS, **NOT_UNROLLED) == [6]


@pytest.mark.parametrize(("row", "expected"), [(lambda i: 2 * i + 1, [5, 1]), (lambda i: i % 3, [6])])
def test_the_row_must_be_linear_in_the_counter(row, expected):
    def f(table, stack):
        def step(carry):
            i, table = carry
            return i + 1, lax.dynamic_update_index_in_dim(table, pin(jnp.sin(stack[i]).sum(0)), row(i), 0)

        return lax.while_loop(lambda carry: carry[0] < 6, step, (0, table))[1]

    assert counts(f, arg((12, 512)), ROWS, **NOT_UNROLLED) == expected


def test_a_written_reduce_scatter_is_pipelined_by_default():
    rows = arg((6, 8), None, "x")
    assert counts(scatters, rows) == [5, 1]
    assert counts(scatters, rows, xla_disable_hlo_passes="collective-pipeliner-forward") == [6]


@pytest.mark.parametrize(("trips", "expected"), [(2, [1, 1]), (5, [1, 2, 2]), (6, [1, 1, 2, 2])])
def test_double_buffering_does_two_iterations_at_a_time(trips, expected):
    assert counts(layers, H, arg((trips, 8, 8), None, "x"), **O1) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"xla_gpu_enable_while_loop_double_buffering": True}, [3, 3]),
        ({"xla_gpu_enable_while_loop_unrolling": "WHILE_LOOP_UNROLLING_FULL_UNROLL"}, [1] * 6),
        (O1 | {"xla_disable_hlo_passes": "collective-pipeliner-backward"}, [3, 3]),
        (O1 | {"xla_disable_hlo_passes": "loop-double-buffer-transformer"}, [1, 5]),
    ],
)
def test_each_pass_has_flags_of_its_own(flags, expected):
    assert counts(layers, H, WEIGHTS, **flags) == expected


def test_the_older_switches_work_in_xla_flags_in_every_release(monkeypatch):
    monkeypatch.setenv(
        "XLA_FLAGS", "--xla_gpu_enable_pipelined_all_gather=true --xla_gpu_enable_pipelined_reduce_scatter=false"
    )
    args = H, WEIGHTS, ROWS, arg((4, 8), None, "x")
    found = counts(lambda h, w, rows, few: (layers(h, w), sums(rows), scatters(few)), *args)
    assert sorted(found) == [1, 4, 5, 6]


def test_a_mode_overrides_the_level_or_picks_the_marked():
    def gathers(rows):
        with set_xla_metadata(is_pipelineable=True):
            marked = lax.map(lambda row: lax.all_gather(row, "x"), rows)
        return marked, lax.map(lambda row: lax.all_gather(row, "x"), rows[:4])

    f, rows = X.manual(gathers, P(None, "x"), P()), arg((6, 8), None, "x")
    off, explicit = ({"xla_gpu_pipeline_all_gather": f"COLLECTIVE_PIPELINING_MODE_{m}"} for m in ("OFF", "EXPLICIT"))
    if BEHAVIOURS.pipelining_has_modes:
        assert counts(f, rows, **NOT_UNROLLED, **off) == [6, 4]
        assert counts(f, rows, **explicit) == [1, 5, 4]
    else:
        assert "xla_gpu_enable_pipelined_all_gather" in str(planned(f, rows, final=True, **off).caveats[0])


def test_an_effort_counts_as_o1_in_the_releases_that_have_one():
    effort = {"exec_time_optimization_effort": 0.2}
    if BEHAVIOURS.has_effort_option:
        assert counts(layers, H, WEIGHTS, **effort) == [1, 1, 2, 2]
    else:
        assert "Use optimization_level" in str(planned(layers, H, WEIGHTS, final=True, **effort).caveats[0])


def test_a_loop_with_two_counters_is_unrolled():
    def f(h):
        def step(carry):
            return carry[0] + 1, carry[1] + 1, jnp.roll(carry[2], 1, 0)

        return lax.while_loop(lambda carry: (carry[0] < 4) & (carry[1] < 4), step, (0, 0, h))[2]

    assert counts(f, H, **O1) == [2, 2]


def test_a_loop_of_unknown_length_is_left_alone():
    def f(h, stack, steps):
        return lax.fori_loop(0, steps, lambda i, h: layer(h, stack[i])[0], h)

    plan = planned(f, H, WEIGHTS, arg((), dtype=jnp.int32), final=True, **O1)
    assert [c.count for c in plan.collectives] == [None] and spmdsim.compare(plan, numbers=False).collectives_agree


gradient = jax.grad(lambda stack, h: lax.scan(jax.checkpoint(layer, prevent_cse=False), h, stack)[0].sum())


def test_a_scanned_gradient_gathers_early_and_scatters_late():
    found = moves(lambda stack, h: pin(gradient(stack, h), None, "x"), arg((8, 8, 8), None, "x"), H, **O1)
    assert sum(line.startswith("reduce_scatter") for line in found) == 4


def test_accumulation_runs_as_often_as_before_though_xla_no_longer_unrolls_it():
    def f(stack, batches):
        def step(total, h):
            return total + pin(gradient(stack, h), None, "x"), None

        return lax.scan(step, jnp.zeros_like(stack), batches)[0]

    args = WEIGHTS, arg((8, 4, 8), None, "x")
    assert set(counts(f, *args, **O1)) == {1, 2, 7, 14}
    plain, o1 = (planned(f, *args, final=True, **flags).collectives for flags in ({}, O1))
    assert o1.total_bytes == plain.total_bytes


def test_offloading_is_pipelined_too():
    def shifted(row):
        return lax.ppermute(row, "x", [(0, 1), (1, 0)])

    def f(rows):
        away = lax.map(lambda row: jax.device_put(shifted(row), jax.memory.Space.Host), rows)
        return lax.map(lambda row: shifted(jax.device_put(row, jax.memory.Space.Device)), away)

    f, rows = X.manual(f, P(None, "x"), P(None, "x")), arg((6, 8), None, "x")
    assert counts(f, rows, xla_gpu_enable_pipelined_host_offloading=True) == [1, 5, 5, 1]


def test_each_copy_of_a_batch_is_a_launch_of_its_own_and_moved_gathers_keep_apart():
    def f(h, first, second):
        def step(h, ws):
            return pin(jnp.tanh(h @ pin(h).T @ pin(h) @ pin(ws[0]) @ pin(ws[1])), "x"), None

        return lax.scan(step, h, (first, second))[0]

    plan = planned(f, H, *[arg((7, 8, 8), None, "x")] * 2, final=True, **O1)
    launches = collections.Counter(c._op.attrs.get(LAUNCH) for c in plan.collectives)
    assert launches.pop(None) == 3 and list(launches.values()) == [2, 2, 2]


def test_effects_happen_once_and_in_order():
    seen = []

    def f(h, stack):
        def step(h, given):
            jax.debug.callback(lambda i: seen.append(int(i)), given[1])
            return layer(h, given[0])

        return lax.scan(step, h, (stack, jnp.arange(6)))[0]

    plan = planned(jax.jit(f).lower(H, WEIGHTS), final=True, **O1)
    plan.run(*X.values([H, WEIGHTS]))
    assert len(plan.collectives) == 4 and seen == list(range(6))


def test_verify_names_the_op_and_the_iteration_in_which_a_pipelined_loop_goes_wrong(monkeypatch):
    class StaleInTheEnd(pipeliner.Rewrite):
        def iteration(self, state, trips, label="", known={}, also=()):  # noqa: B006
            if label:
                known = {old: self.builder.add(new, 1.0) for old, new in known.items()}
            return super().iteration(state, trips, label, known, also)

    monkeypatch.setattr(pipeliner, "Rewrite", StaleInTheEnd)
    verdict = planned(layers, H, WEIGHTS, final=True, **O1).verify()
    assert not verdict and (verdict.first.what, verdict.first.execution) == ("reshape", 5)
