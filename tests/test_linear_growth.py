"""What follows a prediction does no more for one more layer of a deep model than of a shallow one.

Function calls are counted, since times are too noisy to test.
"""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from plan_kit import MESH

import spmdsim

PACKAGE = spmdsim.__path__[0]


def array(*spec):
    return jax.ShapeDtypeStruct((2048, 2048), jnp.float32, sharding=NamedSharding(MESH, P(*spec)))


def layer(x, w):
    return lax.with_sharding_constraint(jnp.tanh(x @ w), NamedSharding(MESH, P("x")))


def loss(weights, x):
    for w in weights:
        x = layer(x, w)
    return x.sum()


def gradients(weights, x):
    """Each result is matched with its argument."""
    return jax.grad(loss)(weights, x)


def tied_weights(weights, x):
    """Every layer has the same finding, whose fix changes a line that every layer runs."""
    return jax.grad(lambda w: loss([w] * len(weights), x))(weights[0])


def a_loop_in_each_layer(weights, x):
    for w in weights:
        x = lax.fori_loop(0, 3, lambda _, x, w=w: layer(x, w), x)
    return x


def flattened_weights(weights, x):
    """One op needs a collective for each of its operands."""
    return jnp.concatenate([w.ravel() for w in weights])


def microbatches(weights, x):
    """A loop with a carry and a collective for each layer."""
    return lax.fori_loop(0, 4, lambda i, sums: jax.tree.map(jnp.add, sums, gradients(weights, x * i)), weights)


def calls(program, layers, spec, report):
    plan = spmdsim.predict(program, [array(*spec)] * layers, array("x"), platform="gpu")
    with cProfile.Profile() as profile:
        plan.save(report)
    return sum(row[1] for (file, *_), row in pstats.Stats(profile).stats.items() if file.startswith(PACKAGE))


@pytest.mark.parametrize(
    ("program", "spec"),
    [
        (gradients, ("x",)),
        (tied_weights, ("x",)),
        (a_loop_in_each_layer, ("x",)),
        (flattened_weights, ("x", "y")),
        (microbatches, ()),
    ],
)
def test_the_report_with_its_findings_and_costs_grows_linearly(program, spec, tmp_path):
    """At these depths each program has the same findings. The first call warms the caches."""
    _, few, more, most = (calls(program, layers, spec, tmp_path / f"{layers}.html") for layers in (24, 24, 36, 48))
    assert most - more < 1.02 * (more - few)
