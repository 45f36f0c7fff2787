"""A table that is broadcast in several places is built once, unless a sharding reaches it."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from propagation_kit import INSTALLED, annotate, made

from spmdsim import LimitError
from spmdsim._util import limits
from spmdsim.compiler.propagation import repropagate
from spmdsim.compiler.propagation.driver import annotate as solve
from spmdsim.compiler.propagation.driver import pose

MESH = AbstractMesh((2, 4), ("x", "y"), axis_types=(AxisType.Auto,) * 2)


def scaled_by_one_table(*specs):
    def f(a, b):
        table = jnp.sin(jnp.arange(8.0))
        return a * table, b * table

    args = [jax.ShapeDtypeStruct((16, 8), "float32", sharding=NamedSharding(MESH, PartitionSpec(*s))) for s in specs]
    return annotate(jax.jit(f).trace(*args).lower(lowering_platforms=("cpu",)))


def test_a_table_that_no_sharding_reaches_is_built_once():
    shared = scaled_by_one_table(["x"], ["y"])
    apart = solve(pose(shared.problem.module, INSTALLED))
    assert (made(shared, "sine"), made(apart, "sine")) == (["f32[8]"], ["f32[8]"] * 2)
    assert made(shared, "multiply") == made(apart, "multiply") == ["f32[16@x,8]", "f32[16@y,8]"]


@pytest.mark.parametrize("first", [True, False])
def test_a_table_carries_no_sharding_between_its_users(first):
    specs, sines = [[None, "y"], ["x"]], ["f32[8@y]", "f32[8]"]
    annotated = scaled_by_one_table(*specs[:: 1 if first else -1])
    assert made(annotated, "sine") == sines[:: 1 if first else -1]
    assert "f32[16@x,8]" in made(annotated, "multiply")


def test_nor_does_it_under_new_shardings():
    wanted = scaled_by_one_table([None, "y"], ["x"])
    shardings = [arg.sharding for arg in wanted.problem.module.main.body.args]
    changed = repropagate(scaled_by_one_table(["x"], ["x"]), shardings, wanted.problem.results)
    assert made(changed, "multiply") == made(wanted, "multiply") == ["f32[16,8@y]", "f32[16@x,8]"]


def test_copies_of_constants_count_against_the_limit_on_ops(monkeypatch):
    def f(a):
        wave = jnp.arange(8.0)
        for _ in range(50):
            wave = jnp.sin(wave)
            a += wave
        return a

    monkeypatch.setattr(limits, "OPS", 1000)
    with pytest.raises(LimitError, match=r"test_shared_constants.py:\d+ that makes over 1,000 ops"):
        annotate(jax.jit(f).lower(jax.ShapeDtypeStruct((8,), "float32")))
