"""What is published about XLA for TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from analysis_kit import On

import spmdsim

BF16 = jnp.bfloat16
THRESHOLD = "xla_jf_spmd_threshold_for_windowed_einsum_mib"


@pytest.mark.parametrize("devices", [4, 6, 8])
@pytest.mark.parametrize(
    ("formula", "left", "right", "result"),
    [
        ("ik,kj->ij", ("x",), (None, "x"), ("x",)),
        ("ik,kj->ij", ("x",), ("x",), ("x",)),
        ("ikl,klj->ij", (None, None, "x"), (None, None, "x"), (None, "x")),
        ("ik,kj->ij", (None, "x"), ("x",), ("x",)),
        ("ik,kj->ij", (None, "x"), ("x",), (None, "x")),
    ],
)
def test_a_windowed_einsum_computes_the_product(devices, formula, left, right, result):
    """The sizes need padding."""
    on, rng = On(x=devices), np.random.default_rng(0)
    args = [rng.integers(-3, 4, (23,) * len(dims)).astype("f") for dims in formula.split("->")[0].split(",")]

    def f(a, b):
        return on.pin(jnp.einsum(formula, on.pin(a, *left), on.pin(b, *right)), *result) + 1

    plan = spmdsim.predict(f, *args, platform="tpu", compiler_options={THRESHOLD: 0}).optimized()
    assert "collective_permute" in plan.collectives.counts()
    np.testing.assert_array_equal(plan.run(*args), np.einsum(formula, *args) + 1)


def scattered(rows, hidden=1 << 16, **flags):
    on = On(x=16)
    args = on.arg((rows, hidden), None, "x", dtype=BF16), on.arg((hidden, 8192), "x", dtype=BF16)
    return spmdsim.predict(lambda h, w: on.pin(h @ w, "x"), *args, platform="tpu", compiler_options=flags)


def test_a_large_dot_hides_its_sum_by_sending_both_ways():
    plans = scattered(1 << 15), scattered(1 << 15, **{THRESHOLD: 10**6})
    windowed, plain = (plan.cost("tpu-v5e:16x1") for plan in plans)
    assert set(windowed.collectives.counts()) == {"collective_permute"}
    assert plain.collectives.counts() == {"reduce_scatter": 1}
    assert windowed.communication_seconds == pytest.approx(plain.communication_seconds, rel=0.2)
    assert windowed.exposed_seconds < plain.exposed_seconds / 5


def test_a_small_dot_or_a_short_one_is_not_windowed():
    for plan in scattered(1 << 13), scattered(1 << 15, 256):
        assert plan.collectives.counts() == {"all_reduce": 1}


@pytest.mark.parametrize(
    ("shape", "spec", "kind"),
    [
        ((512, 4096), ("x",), "reduce_scatter"),
        ((4096, 1024), (None, "x"), "reduce_scatter"),
        ((4096, 256), (None, "x"), "all_reduce"),
        ((64, 151936), ("x",), "all_reduce"),
    ],
)
def test_a_reduce_scatter_needs_rows_that_suit(shape, spec, kind):
    on = On(x=4)
    for platform, wanted in ("tpu", kind), ("gpu", "reduce_scatter"):
        plan = spmdsim.predict(
            lambda a: on.pin(a.sum(0), *spec), on.arg((4, *shape), "x", dtype=BF16), platform=platform
        )
        assert plan.optimized().collectives.counts() == {wanted: 1}


@pytest.mark.parametrize(
    ("shape", "dtype", "times"),
    [
        ((64, 64, 64), "float32", 2),
        ((1 << 20, 3), "float32", 4 / 3),
        ((1, 1 << 20), BF16, 2),
        ((9, 1 << 20), "int8", 16 / 9),
    ],
)
def test_arrays_are_padded_to_tiles(shape, dtype, times):
    plan = spmdsim.predict(jnp.negative, jax.ShapeDtypeStruct(shape, dtype))
    assert plan.cost("tpu-v5e").peak_memory == pytest.approx(times * plan.cost("h100").peak_memory)


def test_weights_are_read_ahead_while_a_sum_stops_the_chip():
    on = On(x=16)

    def decode(h, layers):
        for up, down in layers:
            h = on.pin(jnp.tanh(h @ up) @ down)
        return h

    layers = [(on.arg((8192, 32768), None, "x", dtype=BF16), on.arg((32768, 8192), "x", dtype=BF16))] * 8
    cost = spmdsim.predict(decode, on.arg((8, 8192), dtype=BF16), layers, platform="tpu").cost("tpu-v5e")
    reading = cost.target.memory_seconds(cost.memory.argument_bytes)
    assert (
        cost.communication_seconds > 0.15 * reading
        and reading < cost.step_seconds < reading + cost.communication_seconds / 2
    )


def test_every_figure_says_that_it_was_not_measured():
    on = On(x=4)

    def build():
        return lambda x, w: on.pin(x @ w), (on.arg((1024, 512), "x"), on.arg((512, 512)))

    plan = spmdsim.predict(build()[0], *build()[1])
    for target, is_said in ("tpu-v5e", True), ("h100", False):
        swept, advised = spmdsim.sweep(build, [{}], target=target), spmdsim.advise(plan, target=target, budget=1)
        texts = [str(each) for each in (plan.cost(target), plan.summary(target=target), swept, advised)]
        assert ["(not measured)" in text for text in texts] == 4 * [is_said]
