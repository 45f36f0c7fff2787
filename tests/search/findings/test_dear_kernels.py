"""Each test makes the fix that the finding gives, and sees the finding go and the step fall."""

import jax
import jax.numpy as jnp
from analysis_kit import On
from jax import lax

import spmdsim

BF16, F32 = "bfloat16", "float32"


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def plan(f, *args, **jit):
    return spmdsim.predict(jax.jit(f, **jit), *args, platform="gpu")


def mended(name, before, after):
    (finding,) = before.findings
    assert finding.name == name and not after.findings
    saved = before.cost("h100").step_seconds - after.cost("h100").step_seconds
    assert 0.6 * finding.seconds_saved < saved < 1.5 * finding.seconds_saved
    return finding


def layers(weights, scale, x):
    def layer(x, w):
        return jnp.tanh((x * scale) @ w).astype(BF16), None

    return lax.scan(layer, x, weights)[0].astype(F32).sum()


def test_a_scale_in_f32_promotes_the_matmuls_of_a_scan_and_of_its_gradient():
    def with_scale(dtype):
        return plan(jax.grad(layers), array(BF16, 4, 4096, 4096), array(dtype, 4096), array(BF16, 8192, 4096))

    finding = mended("f32-matmul", with_scale(F32), with_scale(BF16))
    assert finding.places == 3 and ".astype(jnp.bfloat16)" in finding.fix
    assert finding.source.line == layers.__code__.co_firstlineno + 2


def test_f32_that_was_chosen_is_no_finding():
    def logits(x, w):
        return jnp.matmul(x, w, preferred_element_type=F32).sum()

    narrow, wide = array(BF16, 4096, 4096), array(F32, 4096, 4096)
    assert plan(jnp.matmul, wide, narrow).findings and plan(jnp.matmul, narrow, wide).findings
    assert plan(lambda x, w: jnp.tanh(x).astype(F32) @ w, narrow, narrow).findings
    assert not plan(jnp.matmul, wide, wide).findings
    assert not plan(lambda x, w: jnp.matmul(x, w, precision="highest"), wide, narrow).findings
    assert not plan(jax.grad(logits, 1), narrow, narrow).findings
    assert not spmdsim.predict(jnp.matmul, wide, narrow, platform="tpu").findings


def test_a_vocabulary_that_misses_the_tensor_cores():
    def with_vocabulary(size):
        return plan(jnp.matmul, array(BF16, 8192, 768), array(BF16, 768, size))

    finding = mended("misaligned-matmul", with_vocabulary(50257), with_vocabulary(50304))
    assert "50,257" in finding.message and "50,304" in finding.fix


def test_it_is_the_shard_that_has_to_be_aligned():
    line = On(a=8)

    def with_vocabulary(size):
        return plan(jnp.matmul, line.arg((8192, 768), dtype=BF16), line.arg((768, size), None, "a", dtype=BF16))

    assert "6,433" in mended("misaligned-matmul", with_vocabulary(8 * 6433), with_vocabulary(8 * 6528)).message


def attend(cache, q, k, t, order):
    """`order` names the cache's dimensions: batch, heads, time and width."""
    cache = lax.dynamic_update_slice_in_dim(cache, jnp.expand_dims(k, order.index("t")), t, order.index("t"))
    return cache, jnp.einsum(f"bhgw,{order}->bhgt", q, cache)


def decoding(order, step=attend, stack=(), **jit):
    cache = array(BF16, *stack, *({"b": 32, "h": 8, "t": 4096, "w": 128}[name] for name in order))
    args = cache, array(BF16, 32, 8, 4, 128), array(BF16, 32, 8, 128), array("int32")
    return plan(lambda cache, q, k, t: step(cache, q, k, t, order), *args, **jit)


def test_a_cache_that_is_not_donated():
    finding = mended("copied-cache", decoding("bhtw"), decoding("bhtw", donate_argnums=0))
    assert finding.tried and finding.argument == "cache" and "donate_argnums" in finding.fix


def test_a_cache_with_time_before_its_heads():
    finding = mended("copied-cache", decoding("bthw", donate_argnums=0), decoding("bhtw", donate_argnums=0))
    assert "256 MiB are transposed" in finding.message and "[batch, heads, time, width]" in finding.fix


def test_caches_that_are_stacked_for_a_scan():
    def scanned(caches, q, k, t, order):
        return lax.scan(lambda _, cache: (None, attend(cache, q, k, t, order)), None, caches)[1]

    (finding,) = decoding("bhtw", scanned, (4,), donate_argnums=0).findings
    assert "a cache of its own" in finding.fix


def test_the_gradient_of_picked_logits_is_no_cache():
    def loss(w, x, labels):
        return jnp.take_along_axis(x @ w, labels[:, None], 1).astype(F32).sum()

    args = array(BF16, 512, 32768), array(BF16, 8192, 512), array("int32", 8192)
    assert not plan(jax.grad(loss), *args).findings
