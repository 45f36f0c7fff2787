"""A wrong rule covers many arrays, and one fix mends them all. No fix gains by leaving work to the caller."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jax import lax

import spmdsim
from spmdsim.search.findings.trials import Saving, Trials

on = On(tp=8)
BF16 = jnp.bfloat16
HEADS = (None, "tp")


def decoder(cache=HEADS, weights=HEADS, pinned=True):
    def decode(params, caches, x, t):
        new = []
        for old, w in zip(caches, params):
            q, *rows = (jnp.einsum("bd,dhk->bhk", x, w[name]) for name in "qkv")
            k, v = (lax.dynamic_update_slice(old[n], row[:, :, None], (0, 0, t, 0)) for n, row in zip("kv", rows))
            p = jax.nn.softmax(jnp.einsum("bhk,bhsk->bhs", q, k))
            x += jnp.einsum("bhk,hkd->bd", jnp.einsum("bhs,bhsk->bhk", p, v), w["o"])
            new.append({"k": k, "v": v})
        return x, new

    w = {name: on.arg((8192, 64, 128), *weights, dtype=BF16) for name in "qkv"}
    w["o"], half = on.arg((64, 128, 8192), "tp", dtype=BF16), on.arg((8, 64, 1024, 128), *cache, dtype=BF16)
    step = jax.jit(decode, donate_argnums=1, out_shardings=(on.named(), on.named(*cache)) if pinned else None)
    args = [w] * 3, [{"k": half, "v": half}] * 3, on.arg((8, 8192), dtype=BF16), on.arg((), dtype=jnp.int32)
    return spmdsim.predict(step, *args, platform="gpu")


def saved(wrong, right):
    return pytest.approx(wrong.cost("h100").step_seconds - right.cost("h100").step_seconds, rel=0.01)


@pytest.mark.parametrize(
    "mistake",
    [{"cache": ()}, {"cache": (), "pinned": False}, {"cache": ("tp",)}, {"weights": ("tp",)}],
    ids=str,
)
def test_keys_and_values_are_mended_together(mistake):
    wrong, right = decoder(**mistake), decoder()
    (finding,) = wrong.findings
    assert finding.specs[0][:2] == HEADS
    assert finding.seconds_saved == saved(wrong, right)
    assert not right.findings


def trainer(sharded):
    grid = On(fsdp=8, tp=2)

    def loss(params, x):
        for up, down in params.values():
            x = grid.pin(x + grid.pin(jnp.tanh(x @ up), "fsdp", "tp") @ down, "fsdp")
        return jnp.mean(x**2)

    def step(params, moments, x):
        moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, jax.grad(loss)(params, x))
        return jax.tree.map(jnp.subtract, params, moments), moments

    sizes = {"first": 8192, "second": 12288, "third": 16384}
    params = {k: (grid.arg((4096, n), "fsdp", "tp"), grid.arg((n, 4096), "tp", "fsdp")) for k, n in sizes.items()}
    moments = params if sharded else jax.tree.map(lambda w: grid.arg(w.shape), params)
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=jax.tree.map(lambda a: a.sharding, (params, moments)))
    return spmdsim.predict(jitted, params, moments, grid.arg((32768, 4096), "fsdp"), platform="gpu")


def test_replicated_moments_of_every_shape_follow_their_weights():
    wrong, right = trainer(sharded=False), trainer(sharded=True)
    (finding,) = wrong.findings.allow("exposed-collective")
    assert finding.memory_saved > 0.9 * (wrong.cost("h100").peak_memory - right.cost("h100").peak_memory)


def test_a_sum_is_not_left_to_the_caller():
    def block(x, up, down):
        return jax.nn.gelu(x @ up) @ down

    grid = On(data=2, tp=4)
    weights = grid.arg((4096, 16384), None, "tp", dtype=BF16), grid.arg((16384, 4096), "tp", dtype=BF16)
    for f in (block, jax.jit(block, out_shardings=grid.named("data"))):
        plan = spmdsim.predict(f, grid.arg((16384, 4096), "data", dtype=BF16), *weights, platform="gpu")
        assert all(finding.argument for finding in plan.findings)


def test_state_may_be_passed_as_it_comes_back():
    def write(cache, x, w):
        return lax.dynamic_update_slice(cache, x @ w, (0, 0))

    args = on.arg((64, 64)), on.arg((1, 16)), on.arg((16, 64), None, "tp")
    (finding,) = spmdsim.predict(write, *args, platform="gpu").findings.only("changed-state")
    assert (finding.argument, finding.specs) == ("cache", ((None, "tp"),))
    assert finding.seconds_saved >= 0


def test_a_little_memory_is_not_bought_with_time():
    plan = trainer(sharded=True)
    weighing = Trials(plan._prediction, plan.cost("h100").placement)
    weighing.cost = SimpleNamespace(fits=True, is_close_call=False, memory_limit=60e9, peak_memory=10e9, step_seconds=1)
    assert weighing._is_worth_the_time(Saving(-0.02, -0.02, 3e9))
    assert not weighing._is_worth_the_time(Saving(-0.02, -0.02, 0.7e9))
