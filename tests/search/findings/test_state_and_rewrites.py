"""State that is not treated as state, and waste that only another way to write the function removes."""

import jax
import jax.numpy as jnp
from analysis_kit import On
from jax import lax
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.records.finding import Finding
from spmdsim.records.source import Source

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


def test_a_remedy_is_told_beside_another_scheme_that_would_do():
    def gated(x, w, down):
        gate, up = jnp.split(x @ w, 2, -1)
        return (gate * up) @ down

    weights = on.arg((1024, 8192), None, "a", dtype=BF16), on.arg((4096, 1024), "a", dtype=BF16)
    (finding,) = found("cut-across-shards", gated, on.arg((65536, 1024), dtype=BF16), *weights)
    assert finding.tried and "[2, 4096]" in finding.fix


def test_a_stack_that_is_taken_apart_has_no_fused_parts():
    unstack = jax.jit(lambda stack: list(stack * 2), out_shardings=on.named("a"))
    assert not found("cut-across-shards", unstack, on.arg((16, 2048, 2048), "a"))


def test_matrices_are_known_through_a_reshape():
    def grams(gs):
        return [g.reshape(512, 2048) @ g.reshape(512, 2048).T for g in gs]

    assert found("one-by-one", grams, [on.arg((512, 8, 256), None, "a")] * 8)


def test_the_bound_of_a_remedy_counts_the_work_on_whole_arrays():
    def kernel(x):
        return jax.ffi.ffi_call("norm", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    bare, mapped = (
        spmdsim.predict(jax.jit(f, out_shardings=on.named("a")), on.arg((65536, 4096), "a"), platform="gpu")
        for f in (kernel, on.manual(kernel, ("a",), ("a",)))
    )
    (finding,) = bare.findings.only("no-rule")
    assert finding.seconds_saved >= bare.cost("h100").step_seconds - mapped.cost("h100").step_seconds


def test_what_is_said_of_the_rest_is_so():
    def needs(f, *args):
        return " ".join(spmdsim.predict(f, *args, platform="gpu").findings.needs)

    said = needs(lambda x, w: lax.top_k(x @ w, 40), on.arg((1024, 256), "a"), on.arg((256, 262144)))
    assert "The top_k at" in said and "matmuls are" not in said and "u8" not in said


def test_gathers_are_not_repeated_to_save_memory_that_is_plentiful():
    def loss(weights, x):
        for w in weights:
            x = on.pin(jnp.tanh(x @ on.pin(w)), "a")
        return jnp.mean(x**2)

    step = jax.jit(jax.grad(loss), out_shardings=on.named("a"))
    assert not found("kept-gather", step, [on.arg((4096, 4096), "a")] * 16, on.arg((8192, 4096), "a"))


def test_a_kernels_other_results_are_split_like_its_operand():
    def attend(q):
        shapes = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct(q.shape[:2], q.dtype)
        return jax.ffi.ffi_call("attention", shapes)(q)

    (finding,) = found("no-rule", attend, on.arg((4096, 32, 128), None, "a"))
    assert "out_specs=(P(None, 'a', None), P(None, 'a'))" in finding.fix


def test_an_optimizers_own_step_is_donated():
    def update(state, gradients):
        return {"moments": jax.tree.map(lambda m, g: g + 0.9 * m, state["moments"], gradients)}

    arrays = [on.arg((8192, 16384), "a")] * 6
    (finding,) = found("not-donated", update, {"moments": arrays}, arrays)
    assert finding.fix.startswith("Donate state,")


def test_no_spec_is_broken_over_lines():
    spec = "P(None, ('fsdp', 'replica'), None)"
    for before in range(60, 96):
        assert spec in str(Finding("padding", Source(), f"{'x' * before} {spec}.", "", ""))
