"""A `custom_partitioning` in bf16 is held to what rounding can do, whatever formula its partition function has."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from xla_kit import arg, named

import spmdsim


def rms_norm(x, mean=lambda x: x):
    return x * lax.rsqrt(mean(jnp.mean(x * x, -1, keepdims=True)) + 1e-6)


def softmax(x):
    return jax.nn.softmax(x * 1.3)


def over_y(combine):
    return lambda x: combine(x, "y")


def by_log_sum(x):
    """In bf16 the logarithm of the sum rounds by 3%."""
    own = jax.nn.logsumexp(x * 1.3, -1, keepdims=True)
    return jnp.exp(x * 1.3 - jax.nn.logsumexp(lax.all_gather(own, "y"), 0))


def in_f32(x, scale=1.0):
    powers = jnp.exp((wide := x.astype("float32") * 1.3) - lax.pmax(wide.max(-1, keepdims=True), "y"))
    return (scale * powers / lax.psum(powers.sum(-1, keepdims=True), "y")).astype(x.dtype)


CASES = {
    "norm": (rms_norm, lambda x: rms_norm(x, over_y(lax.pmean)), "agrees"),
    "norm of each shard": (rms_norm, rms_norm, "differs"),
    "softmax by a log-sum": (softmax, by_log_sum, "agrees"),
    "softmax in f32": (softmax, in_f32, "agrees"),
    "softmax of each shard": (softmax, lambda x: softmax(x) / 4, "differs"),
    "softmax 5% too large": (softmax, lambda x: in_f32(x, 1.05), "differs"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_few_percent_are_not_taken_for_rounding(name):
    whole, local, status = CASES[name]
    f, columns = custom_partitioning(lambda x: whole(x)), named(None, "y")
    f.def_partition(partition=lambda mesh, *_: (mesh, local, columns, (columns,)), sharding_rule="i k -> i k")

    def step(x):
        return lax.scan(lambda x, _: (x, f(x + x)), x / 2, length=2)[1]

    x = jax.random.normal(jax.random.key(0), (8, 4096), "bfloat16")
    plan = spmdsim.predict(step, arg(x.shape, None, "y", dtype="bfloat16"))
    verdict = plan.verify(x)
    assert verdict.status == status, verdict
    if "norm" in name:
        assert spmdsim.compare(plan, x).status == status
