"""The layers of an unrolled model are found, and an edit is priced on a few of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.cost.estimate import cost
from spmdsim.ir import write
from spmdsim.ir.repeats import find_layers
from spmdsim.search import estimates
from spmdsim.search.edits import Edit
from spmdsim.search.estimates import Estimator
from spmdsim.search.trying import edited_program, predict_with

MESH = AbstractMesh((4, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
LAYERS = 24


def array(shape, *spec):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(MESH, P(*spec)))


def layer(h, w):
    hidden = jax.lax.with_sharding_constraint(h @ w["up"], NamedSharding(MESH, P("data", "model")))
    return h + jnp.tanh(hidden) @ w["down"]


def training(layers=LAYERS, wide=(), block=layer, width=1024):
    """The layers are keyed as Flax keys them, so the optimizer takes layer 10 before layer 2."""

    def loss(weights, h):
        for i in range(layers):
            h = block(h, weights[f"layer_{i}"])
        return jnp.sum(h * h)

    def step(weights, x):
        grads = jax.grad(loss)(weights, x)
        norm = sum(jnp.sum(g * g) for g in jax.tree.leaves(grads))
        return jax.tree.map(lambda w, g: w - g / norm, weights, grads)

    def weights(hidden):
        return {"up": array((width, hidden), "data", "model"), "down": array((hidden, width), "model", "data")}

    params = {f"layer_{i}": weights(width * (8 if i in wide else 4)) for i in range(layers)}
    return spmdsim.predict(step, params, array((8 * width, width), "data"), platform="gpu")._prediction


def price(prediction):
    return cost(prediction, "h100")


def named(prediction, text):
    return [i for i, name in enumerate(prediction.program.module.main.arg_names) if text in name]


def constraints(prediction):
    return [op.result for op in prediction.annotated.module.walk() if op.name == "sdy.reshard"]


EDITS = {
    "nothing": lambda p: Edit(),
    "a weight of each layer": lambda p: Edit(dict.fromkeys(named(p, "up"), ("model", None))),
    "a weight of one layer": lambda p: Edit(dict.fromkeys(named(p, "_11']['up"), (None, "data"))),
    "that of another layer": lambda p: Edit(dict.fromkeys(named(p, "_5']['up"), (None, None))),
    "each constraint": lambda p: Edit(changed=dict.fromkeys(constraints(p), (None, "model"))),
    "one constraint": lambda p: Edit(changed={constraints(p)[9]: (None, None)}),
    "the mesh": lambda p: Edit(mesh=type(p.mesh)({"data": 2, "model": 8})),
}


@pytest.mark.parametrize("block", [layer, jax.checkpoint(layer)], ids=["plain", "checkpointed"])
def test_an_estimate_sends_what_the_whole_model_sends_and_takes_about_as_long(block):
    prediction = training(block=block)
    estimator, sent = Estimator(prediction, price), set()
    for name, make in EDITS.items():
        estimate, whole = estimator.estimate(make(prediction)), price(predict_with(make(prediction), prediction))
        assert estimate.bytes_sent == pytest.approx(whole.bytes_sent, rel=1e-5), name
        assert estimate.step_seconds == pytest.approx(whole.step_seconds, rel=0.15), name
        sent.add(whole.bytes_sent)
    assert len(sent) == len(EDITS)


def test_a_layer_that_differs_is_kept():
    layers = find_layers(training(wide=[10]).annotated.problem.module)
    short = layers.shortened([i for stretch in layers.stretches for i in stretch[1:]])
    assert sum("layer_10" in name for name in short.module.main.arg_names) == 2
    assert len(short.arguments) < LAYERS
    assert spmdsim.predict(write.to_text(short.module)).collectives


def test_a_shortened_chain_computes_what_a_shorter_one_does():
    def chain(x, weights):
        for w in weights:
            x = jnp.tanh(x @ w) + x
        return x

    x, *weights = np.random.default_rng(0).normal(size=(11, 4, 4)).astype("float32")
    layers = find_layers(spmdsim.predict(chain, x, weights)._prediction.annotated.problem.module)
    short = layers.shortened(range(3, 8))
    kept = [*weights[:3], *weights[8:]]
    np.testing.assert_allclose(spmdsim.predict(write.to_text(short.module)).run(x, *kept), chain(x, kept), atol=1e-4)


def test_a_few_layers_are_not_estimated():
    assert Estimator(training(4), price).estimate(Edit()) is None


def test_advice_from_estimates_is_as_good_and_is_priced_whole(monkeypatch):
    plan, whole = spmdsim.Plan(training(16)), []
    options = {"target": "h100", "mesh": dict(MESH.shape), "top": 1, "budget": 1e4}
    monkeypatch.setattr("spmdsim.search.advice.search.predict_with", lambda *a: whole.append(a) or predict_with(*a))
    advice = spmdsim.advise(plan, **options)
    assert len(whole) < advice.tried / 2
    assert advice[0].cost.step_seconds == advice[0].plan.cost("h100").step_seconds
    monkeypatch.setattr(estimates, "_LARGEST_SHARE", 0)
    assert advice[0].cost.step_seconds <= 1.03 * spmdsim.advise(plan, **options)[0].cost.step_seconds


def test_a_donation_is_an_edit():
    prediction = training(2)
    edit = Edit(donated=dict.fromkeys(named(prediction, "layer"), True))
    after = price(predict_with(edit, prediction))
    assert after.memory.donated_bytes > 0 == price(prediction).memory.donated_bytes
    assert write.to_text(edited_program(edit, prediction).module).count("jax.buffer_donor") == 4
