"""State that is not treated as state, and waste that only another way to write the function removes."""

import jax
import jax.numpy as jnp
from analysis_kit import On
from jax import lax
from jax.sharding import PartitionSpec as P

import spmdsim

on = On(a=8)
BF16 = jnp.bfloat16


def found(name, f, *args):
    return spmdsim.predict(f, *args, platform="gpu").findings.only(name)


def test_state_that_comes_back_with_another_sharding():
    def step(state, x):
        moment = 0.9 * state["moment"] + jax.grad(lambda w: jnp.tanh(x @ w).sum())(state["w"])
        return {"w": state["w"] - moment, "moment": moment}

    state, x = {"w": on.arg((64, 64)), "moment": on.arg((64, 64), "a")}, on.arg((32, 64), "a")
    (finding,) = found("changed-state", step, state, x)
    assert finding.message.startswith("state['w'] goes in as P() and comes back as P('a', None)")
    kept = jax.jit(step, out_shardings=jax.tree.map(lambda each: each.sharding, state))
    assert not found("changed-state", kept, state, x)


def test_a_cache_that_is_not_donated():
    def write(cache, row, t):
        return lax.dynamic_update_slice(cache, row, (t, 0))

    args = on.arg((1 << 18, 4096), None, "a"), on.arg((1, 4096), None, "a"), on.arg((), dtype=jnp.int32)
    (finding,) = found("not-donated", write, *args)
    assert (finding.argument, finding.tried, finding.memory_saved) == ("cache", True, 512 << 20)
    assert not found("not-donated", jax.jit(write, donate_argnums=0), *args)


def test_a_layers_output_and_a_gradient_are_not_state():
    x, w = on.arg((16384, 4096), "a"), on.arg((4096, 4096))
    assert not found("not-donated", lambda x, w: x + x @ w, x, w)
    assert not found("not-donated", jax.grad(lambda w, x: (x @ w).sum() + (w * w).sum()), w, x)


def test_a_kernel_with_no_rule_gets_a_shard_map_that_spares_the_gather():
    def kernel(q):
        return jax.ffi.ffi_call("attention", jax.ShapeDtypeStruct(q.shape, q.dtype))(q)

    def model(kernel):
        return lambda x, w: on.pin(kernel(x @ w), "a") @ w

    args = on.arg((64, 4096, 2048), "a", dtype=BF16), on.arg((2048, 2048), dtype=BF16)
    (finding,) = found("no-rule", model(kernel), *args)
    mapped = eval(finding.fix.splitlines()[-1], {"jax": jax, "P": P, "mesh": on.mesh, "f": kernel})
    assert not spmdsim.predict(model(mapped), *args).collectives


def test_fused_halves_get_a_dimension_of_their_own():
    x, down = on.arg((8192, 4096), dtype=BF16), on.arg((14336, 4096), "a", dtype=BF16)
    wide, paired = on.arg((4096, 28672), None, "a", dtype=BF16), on.arg((4096, 2, 14336), None, None, "a", dtype=BF16)
    (finding,) = found("cut-across-shards", lambda x, w, d: jnp.multiply(*jnp.split(x @ w, 2, 1)) @ d, x, wide, down)
    assert "[2, 14336]" in finding.fix and not finding.tried
    apart = lambda x, w, d: jnp.multiply(*jnp.einsum("td,dgf->gtf", x, w)) @ d  # noqa: E731
    assert not found("cut-across-shards", apart, x, paired, down)


def test_a_reshape_across_shards_is_named_as_such():
    def heads(x):
        return on.pin(jnp.sin(x.reshape(8192, 12, 1024)), None, None, "a")

    (finding,) = found("cut-across-shards", heads, on.arg((8192, 12288), None, "a"))
    assert finding.message.startswith("This reshape of f32[8192,12288@a] to [8192, 12, 1024] cuts across its shards")


def test_small_matrices_are_to_be_stacked():
    def orthogonal(x):
        for _ in range(3):
            x = 1.5 * x - 0.5 * (x @ x.T) @ x
        return x

    matrices = [on.arg((2048, 8192), None, "a")] * 8
    (finding,) = found("one-by-one", lambda xs: [orthogonal(x) for x in xs], matrices)
    assert "jnp.stack" in finding.fix and finding.specs == (("a", None, None),)
    assert not found("one-by-one", orthogonal, matrices[0])
