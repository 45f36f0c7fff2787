"""Peaks that depend on how XLA for GPU rewrites a program, against the buffers that it assigns."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from programs.kit import On

import spmdsim

pytestmark = pytest.mark.needs_gpu_compiler

XY = On(x=2, y=4)


def test_a_ragged_dots_gradient_needs_xlas_memory_however_it_was_lowered():
    gradient = jax.grad(lambda x, w, sizes: (lax.ragged_dot(x, w, sizes).astype("float32") ** 2).sum(), (0, 1))
    f = jax.jit(XY.manual(gradient, P("x"), P("x")))
    shapes = {(2 * 16384, 2048): jnp.bfloat16, (2 * 32, 2048, 256): jnp.bfloat16, (2 * 32,): jnp.int32}
    args = [XY.arg(shape, "x", dtype=dtype) for shape, dtype in shapes.items()]
    for_gpu, for_cpu = spmdsim.predict(f, *args, platform="gpu"), spmdsim.predict(f.lower(*args), platform="gpu")
    assert for_gpu.cost("h100").peak_memory == pytest.approx(for_cpu.cost("h100").peak_memory, rel=0.01)
    assert for_gpu.cost("h100").peak_memory == pytest.approx(
        spmdsim.observe(for_gpu, stage="final").peak_memory, rel=0.1
    )
    assert for_gpu.cost("h100").by("family") == pytest.approx(for_cpu.cost("h100").by("family"), rel=0.01, abs=1e-5)
    assert next(iter(for_gpu.cost("h100").by("family"))) == "ragged dots"
    assert for_gpu.cost("h100").flops == pytest.approx(3 * 2 * 16384 * 2048 * 256, rel=0.1)


def test_peeled_iterations_of_gradient_accumulation_hold_one_set_of_residuals():
    def layer(h, w):
        return XY.pin(jnp.sin(jnp.tanh(h @ XY.pin(w))), "y"), None

    def f(stack, batches):
        def step(total, h):
            gradient = jax.grad(lambda stack: lax.scan(layer, h, stack)[0].sum())(stack)
            return total + XY.pin(gradient, None, "y"), None

        return lax.scan(step, jnp.zeros_like(stack), batches)[0]

    args = XY.arg((16, 512, 512), None, "y"), XY.arg((4, 32768, 512), None, "y")
    plan = spmdsim.predict(f, *args, platform="gpu", compiler_options={"optimization_level": "O1"})
    assert plan.cost("h100").peak_memory == pytest.approx(spmdsim.observe(plan, stage="final").peak_memory, rel=0.1)


def test_results_that_cannot_be_written_in_place_are_copied_home_one_by_one():
    f = jax.jit(lambda xs: [jnp.flip(x, 1) for x in xs], donate_argnums=0)
    plan = spmdsim.predict(f, [XY.arg((8192, 4096), "x")] * 8, platform="gpu")
    assert plan.cost("h100").peak_memory == pytest.approx(spmdsim.observe(plan, stage="final").peak_memory, rel=0.1)


def test_data_parallel_gradients_wait_for_their_sums_and_keep_their_operands_alive():
    @jax.checkpoint
    def block(w, x):
        return x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]

    def loss(layers, x):
        for w in layers:
            x = block(w, x)
        return (x**2).sum()

    layer = XY.arg((512, 1536)), XY.arg((512, 1536)), XY.arg((1536, 512))
    plan = spmdsim.predict(jax.grad(loss), [layer] * 12, XY.arg((65536, 512), ("x", "y")), platform="gpu")
    assert (
        plan.cost("h100").peak_memory > 0.9 * spmdsim.observe(plan, stage="final").peak_memory > 1.3 * plan.memory.peak
    )


def test_a_softmaxs_gradient_is_not_written_in_place():
    def loss(q, k, v):
        return (jax.nn.dot_product_attention(q, k, v, is_causal=True).astype("float32") ** 2).sum()

    plan = spmdsim.predict(
        jax.grad(loss, (0, 1)), *[XY.arg((8, 1024, 16, 128), "x", dtype=jnp.bfloat16)] * 3, platform="gpu"
    )
    assert plan.cost("h100").peak_memory == pytest.approx(spmdsim.observe(plan, stage="final").peak_memory, rel=0.08)
