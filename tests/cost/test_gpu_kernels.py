"""The kernels that XLA makes for a GPU, and their times. A time in microseconds here was measured on an H100."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import spmdsim

BF16, F32 = "bfloat16", "float32"
MIB = 1 << 20


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def cost(f, *args, target="h100", **jit):
    return spmdsim.predict(jax.jit(f, **jit), *args, platform="gpu").cost(target)


def kernels(*args, **options):
    """The names of those that take longer than a launch."""
    return [event.name for event in cost(*args, **options).schedule.events if event.seconds > 1e-5]


def transposed(a, b, **options):
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), **options)


@pytest.mark.parametrize(
    ("f", "args", "microseconds"),
    [
        (transposed, [array(BF16, 11136, 8576), array(BF16, 1664, 8576)], 401),
        (jnp.matmul, [array(BF16, 18519, 5314), array(BF16, 5314, 2453)], 2424),
        (jnp.matmul, [array(BF16, 64, 4, 1024), array(BF16, 64, 1024, 1024)], 46),
        (transposed, [array(F32, 1152, 3584), array(F32, 6528, 3584)], 163),
        (lambda a, b: transposed(a, b, precision="highest"), [array(F32, 1920, 4736), array(F32, 8192, 4736)], 3090),
        (jnp.fft.fftn, [array("complex64", 512, 512, 512)], 2428),
        (jnp.sort, [array(F32, 1723, 3430)], 420),
        (jnp.sort, [array(F32, 74, 65604)], 524),
        (lambda x: lax.top_k(x, 2), [array(F32, 38, 155921)], 33),
        (lambda x: x.cumsum(1), [array(F32, 205817, 109)], 158),
        (jnp.linalg.cholesky, [array(F32, 2048, 2048)], 717),
        (jax.nn.softmax, [array(BF16, 9348, 2880)], 40),
        (jax.nn.softmax, [array(F32, 11, 4918629)], 414),
    ],
    ids=lambda given: str(given) if isinstance(given, int) else "",
)
def test_each_family_takes_about_as_long_as_on_the_chip(f, args, microseconds):
    assert cost(f, *args).step_seconds == pytest.approx(microseconds * 1e-6, rel=0.25)


def test_the_models_follow_another_chips_peaks():
    def ratio(f, *args):
        return cost(f, *args, target="a100").step_seconds / cost(f, *args).step_seconds

    large = array(BF16, 8192, 8192)
    assert ratio(jnp.negative, large) == pytest.approx(3.35 / 2.04, rel=0.03)
    assert ratio(jnp.matmul, large, large) == pytest.approx(9.9 / 3.1, rel=0.05)


def attend(order):
    def step(cache, new, q, t):
        cache = lax.dynamic_update_slice(cache, new, [t if letter == "s" else 0 for letter in order])
        return cache, jnp.einsum(f"bhgd,{order}->bhgs", q, cache)

    cache, new = (array(BF16, *({"b": 32, "h": 8, "d": 128, "s": s}[c] for c in order)) for s in (4096, 1))
    return step, cache, new, array(BF16, 32, 8, 4, 128), array("int32")


def test_a_cache_is_transposed_there_and_back_unless_its_batch_lies_together():
    assert kernels(*attend("bshd"), donate_argnums=0).count("copy") == 3
    for order in ("bhds", "bhsd"):
        assert kernels(*attend(order), donate_argnums=0) == ["dot_general"]


def test_an_update_copies_what_was_not_donated():
    def write(cache, t):
        return cache.at[t].set(1, mode="promise_in_bounds")

    args = array(F32, 4096, 4096), array("int32")
    assert (kernels(write, *args), kernels(write, *args, donate_argnums=0)) == (["copy"], [])


def test_a_stencil_cannot_be_done_in_place():
    grid = array(F32, 8192, 8192)

    def loop(step):
        return kernels(lambda u: lax.fori_loop(0, 9, lambda _, u: step(u), u), grid, donate_argnums=0)

    assert loop(jnp.tanh) == ["tanh"]
    assert loop(lambda u: u + jnp.roll(u, 1, 0)) == ["add", "copy"]
    assert loop(lambda u: u.at[1:-1].add(u[2:] - u[:-2])) == ["subtract", "dynamic_update_slice"]


def test_carries_that_change_places_are_copied():
    def leapfrog(before, now):
        return lax.fori_loop(0, 9, lambda _, u: (u[1], u[0] + u[1]), (before, now))

    assert "copy" in kernels(leapfrog, *[array(F32, 8192, 8192)] * 2, donate_argnums=(0, 1))


def test_a_sum_joins_the_kernel_of_its_rows_only_in_a_diamond():
    rows = [array(F32, 8192, 4096)] * 2
    assert kernels(lambda x, y: (x - x.sum(1, keepdims=True)) * y, *rows) == ["multiply"]
    assert kernels(lambda x, y: x - (x * y).sum(1, keepdims=True), *rows) == ["reduce", "subtract"]


def test_random_bits_are_not_stored():
    def dropout(key, x):
        return jnp.where(lax.rng_bit_generator(key, x.shape)[1] > 1 << 30, x, 0)

    assert kernels(dropout, array("uint32", 4), array(F32, 8192, 4096)) == ["select"]


def test_a_library_reads_a_copy_of_what_a_scan_slices():
    def layers(h, stack):
        return lax.scan(lambda h, w: (h @ w, None), h, stack)[0]

    assert "dynamic_slice" in kernels(layers, array(BF16, 4096, 4096), array(BF16, 8, 4096, 4096))


def test_a_thin_matmul_widens_its_weights_as_it_loads_them():
    def quantized(x, w):
        return x @ w.astype(BF16)

    weights = array("int8", 8192, 8192)
    assert kernels(quantized, array(BF16, 16, 8192), weights) == ["dot_general"]
    assert kernels(quantized, array(BF16, 8192, 8192), weights) == ["convert", "dot_general"]


def test_small_matmuls_of_one_operand_are_one_kernel():
    found = cost(lambda x, ws: [x @ w for w in ws], array(BF16, 64, 512), [array(BF16, 512, 512)] * 4)
    assert len(found.schedule.events) == 1


def test_a_short_loop_waits_for_its_launches():
    def iteration(kernels):
        def body(_, x):
            for _ in range(kernels):
                x = lax.optimization_barrier(jnp.tanh(x))
            return x

        return cost(lambda x: lax.fori_loop(0, 1000, body, x), array(F32, 8)).step_seconds / 1000

    figures = cost(jnp.sin, array(F32)).target.compute
    assert iteration(2) == pytest.approx(3 * figures.launch, rel=0.01)  # The counter is a kernel too.
    assert iteration(4) == pytest.approx(figures.command_buffer_launch, rel=0.01)


def test_a_sort_needs_a_workspace():
    found = cost(lambda x: lax.top_k(x, 100), array(F32, 64, 1 << 20))
    assert found.peak_memory == pytest.approx(6 * 256 * MIB, rel=0.01)  # Keys and positions, three times.
    assert found.memory.largest[0].name == "workspace"


def test_an_estimate_says_how_much_of_it_was_measured():
    def f(x):
        return jax.ffi.ffi_call("mystery", x)(jnp.negative(x))

    x = array(F32, 8192, 8192)
    found = cost(f, x)
    assert (list(found.unmeasured), found.measured_share) == (["opaque kernels"], pytest.approx(0.5, rel=0.02))
    assert "not measured: opaque kernels 50%" in str(found)
    assert (cost(jnp.negative, x).measured_share, cost(jnp.negative, x, target="a100").measured_share) == (1, 0)


def test_only_a_long_and_dense_run_of_matmuls_lowers_the_clock():
    def each(count, between=lambda x: x):
        def chain(x, w):
            return lax.scan(lambda x, _: (between(x @ w), None), x, length=count)[0]

        cost = spmdsim.predict(chain, *[jax.ShapeDtypeStruct((8192, 8192), "bfloat16")] * 2, platform="gpu").cost(
            "h100"
        )
        return cost.by("family")["matmuls"] / count

    assert 1.1 < each(1000) / each(2) < 1.25
    assert each(1000, jnp.sort) < each(2)
