"""`with_shardings` gives what a new trace would."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plan_kit import DEVICES, X, summing_plan

import spmdsim


def predict(x=(), up=(), down=(), out=None, data=2, model=4):
    mesh = AbstractMesh((data, model), ("data", "model"), axis_types=(AxisType.Auto,) * 2)

    def array(shape, spec):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))

    def mlp(params, x):
        hidden = jax.lax.with_sharding_constraint(x @ params["up"], NamedSharding(mesh, P("data", P.UNCONSTRAINED)))
        return jax.nn.relu(hidden) @ params["down"]

    jitted = jax.jit(mlp, out_shardings=None if out is None else NamedSharding(mesh, P(*out)))
    return spmdsim.predict(jitted, {"up": array((16, 32), up), "down": array((32, 16), down)}, array((8, 16), x))


def test_a_pytree_prefix_or_names_change_arguments():
    plan, want = predict(), predict(x=("data",), up=(None, "model"), down=("model",))
    assert want.collectives.counts() == {"all_reduce": 1}
    by_tree = plan.with_shardings(({"up": P(None, "model"), "down": P("model")}, P("data")))
    by_name = plan.with_shardings({"params": P("model"), "*['up']": P(None, "model"), "x": P("data")})
    for changed in (by_tree, by_name):
        assert changed.collectives == want.collectives
        assert changed.in_shardings == want.in_shardings
    assert by_name.verify()
    assert plan.collectives == predict().collectives


def test_results_and_axis_sizes_change():
    specs = {"x": ("data",), "up": (None, "model"), "down": ("model",)}
    changed = predict(**specs).with_shardings(out_shardings=P(), mesh={"data": 4, "model": 8})
    assert changed.collectives == predict(**specs, out=(), data=4, model=8).collectives
    assert changed.collectives.counts() == {"all_reduce": 1, "all_gather": 1}
    assert changed.verify()


def test_a_function_with_no_mesh_can_be_given_one():
    x = np.ones((8, 8), np.float32)
    plan = spmdsim.predict(lambda a: a.sum(0), x).with_shardings(P("rows"), mesh={"rows": 4})
    assert [(c.kind, c.axes) for c in plan.collectives] == [("all_reduce", ("rows",))]
    np.testing.assert_array_equal(plan.run(x), x.sum(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in_shardings": {"x": P("batch")}}, "no axis of the mesh data=2,model=4"),
        ({"in_shardings": {"x": P("data", "data")}}, "twice"),
        ({"in_shardings": {"x": P(None, None, "data")}}, "more entries"),
        ({"in_shardings": {"y": P()}}, "No argument is called y"),
        ({"in_shardings": {"x": "data"}}, "Give a PartitionSpec"),
        ({"in_shardings": (P(),)}, "does not fit"),
        ({"mesh": {"data": 3}}, "3 shards do not divide"),
        ({"mesh": {"data": 0}}, "positive whole number"),
    ],
)
def test_a_bad_change_names_the_cause(change, message):
    with pytest.raises(spmdsim.InputError, match=message):
        predict(x=("data",)).with_shardings(**change)


def test_a_long_chain_of_variants_still_verifies():
    plan = predict()
    for step in range(400):
        plan = plan.with_shardings({"x": P("data") if step % 2 else P()})
    assert plan.in_shardings[1].spec == P("data")
    assert plan.verify()


@pytest.fixture
def plan():
    return summing_plan()


def test_a_jax_mesh_replaces_the_old_one(plan):
    line = NamedSharding(Mesh(DEVICES[::-1], ("a",)), P("a"))
    changed = plan.with_shardings((line,))
    assert changed.in_shardings == (line,) and changed.collectives[0].groups == (tuple(range(8)),)
    np.testing.assert_array_equal(changed.run(X), X.sum(0))
    swapped = plan.with_shardings(mesh=Mesh(DEVICES.reshape(4, 2), ("y", "x")))
    assert swapped.collectives[0].groups == ((0, 1), (2, 3), (4, 5), (6, 7))
    assert plan.with_shardings(mesh={"x": np.int64(4)}).collectives[0].group_size == 4


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": {"X": 4}},
        {"mesh": {"x": True}},
        {"mesh": Mesh(DEVICES, ("a",))},
        {"in_shardings": (P(3),)},
        {"out_shardings": P(unreduced={"x"})},
    ],
)
def test_changes_that_cannot_be_meant(plan, options):
    with pytest.raises(spmdsim.Error):
        plan.with_shardings(**options)


def test_growing_an_axis_that_no_sharding_names_has_a_caveat():
    mesh = jax.sharding.AbstractMesh((4, 1), ("data", "model"))
    plan = spmdsim.predict(
        jax.numpy.sum, jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, P("data")))
    )
    assert "axis model" in str(plan.with_shardings(mesh={"model": 2}).caveats)
    assert not plan.with_shardings(P("data", "model"), mesh={"model": 2}).caveats
