"""One annotation of a well-sharded model is spoiled, and the search finds the way back."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.search.findings import trials

on = On(data=4, model=2)
RIGHT = {"up": ("data", "model"), "down": ("model", "data"), "stream": ("data",), "hidden": ("data", None, "model")}


def trainer(tokens=1024, **spoiled):
    specs = RIGHT | spoiled

    def loss(layers, x):
        for i, w in enumerate(layers):
            with jax.named_scope(f"layer{i}"):
                h = on.pin(jnp.tanh(x @ w["up"].astype(x.dtype)), *specs["hidden"])
                x = on.pin(x + h @ w["down"].astype(x.dtype), *specs["stream"])
        return jnp.mean(x.astype("float32") ** 2)

    def step(state, x):
        moments = jax.tree.map(lambda m, g: 0.9 * m + g, state["moments"], jax.grad(loss)(state["weights"], x))
        return {"weights": jax.tree.map(jnp.subtract, state["weights"], moments), "moments": moments}

    layers = [{"up": on.arg((4096, 16384), *specs["up"]), "down": on.arg((16384, 4096), *specs["down"])}] * 3
    state = {"weights": layers, "moments": layers}
    jitted = jax.jit(step, out_shardings=jax.tree.map(lambda each: each.sharding, state), donate_argnums=0)
    return spmdsim.predict(jitted, state, on.arg((16, tokens, 4096), "data", dtype=jnp.bfloat16), platform="gpu")


def of_shardings(plan):
    return plan.findings.allow("exposed-collective")


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("hidden", (None, None, "model")), ("hidden", (None, "model", "data")), ("stream", ()), ("up", ()), ("down", ())],
)
def test_the_fix_wins_the_loss_back_and_a_new_trace_bears_it_out(name, wrong):
    right, plan = trainer().cost("h100"), trainer(**{name: wrong})
    before, (finding, *_) = plan.cost("h100"), of_shardings(plan)
    after = trainer(**{name: finding.specs[0]}).cost("h100")
    assert before.step_seconds > 1.15 * right.step_seconds or before.peak_memory > 1.25 * right.peak_memory
    assert after.step_seconds < 1.05 * right.step_seconds and after.peak_memory < 1.1 * right.peak_memory
    assert finding.seconds_saved == pytest.approx(before.step_seconds - after.step_seconds, abs=1e-5)
    assert len(str(finding).splitlines()) <= 10


def test_a_weight_changes_with_its_moments_and_its_result_in_every_layer():
    (finding,) = of_shardings(trainer(up=()))
    assert finding.fix.startswith("Pass 'up' sharded as P(")
    assert "in out_shardings too. That is 6 arguments" in finding.fix


def test_a_well_sharded_model_is_told_what_it_needs_and_pays_for_no_trial(monkeypatch):
    monkeypatch.setattr(trials, "predict_with", None)
    found = of_shardings(trainer())
    assert found == []
    assert found.needs[0].endswith("of the step: the matmuls are already shared out over all 8 devices.")
    assert any(need.startswith("arguments") and "split over all 8 devices" in need for need in found.needs)
    assert str(found).startswith("No findings.\n\nWhat else is large on h100:\n  computation")
    assert pickle.loads(pickle.dumps(found)).needs == found.needs


def test_a_large_wait_that_no_edit_removes_has_its_reason():
    line = On(model=8)
    x, up, down = (line.arg((8192, 8192), *spec, dtype=jnp.bfloat16) for spec in [(), (None, "model"), ("model",)])
    plan = spmdsim.predict(lambda x, up, down: jnp.tanh(x @ up) @ down, x, up, down, platform="gpu")
    needs = plan.findings.needs
    (need,) = [need for need in needs if need.startswith("all_reduce over model")]
    assert "partial sums must be added up" in need


def test_what_a_fix_removes_is_not_called_needed():
    plan = trainer(hidden=(None, None, "model"))
    waits = plan.cost("h100").exposed_seconds
    assert waits > 0.2 * plan.cost("h100").step_seconds
    assert not [need for need in plan.findings.needs if need.startswith("all_gather over data")]


def test_plain_data_parallelism_is_no_mistake_while_memory_is_plentiful():
    assert not of_shardings(trainer(4096, up=(None, "model"), down=("model",)))


def test_asking_for_a_name_finds_the_fix_that_removes_such_waste():
    line = On(a=8)
    args = line.arg((8192, 4096), "a", dtype=jnp.bfloat16), line.arg((4096, 8192), "a")
    found = spmdsim.predict(lambda x, w: x @ line.pin(w).astype(x.dtype), *args).findings
    assert [finding.name for finding in found] == ["replicated-value"]
    assert found.only("late-cast") == found.allow("late-cast") == found
    assert not found.only("padding")


def test_axes_in_the_wrong_order_are_offered_the_other_order():
    nodes = On(replica=2, fsdp=8)
    both = ("replica", "fsdp")

    def step(w, x):
        return w - jax.grad(lambda w: nodes.pin(jnp.tanh(x @ nodes.pin(w.astype(x.dtype), "fsdp")), both).sum())(w)

    args = nodes.arg((8192, 8192), both), nodes.arg((16384, 8192), both, dtype=jnp.bfloat16)
    found = spmdsim.predict(jax.jit(step, out_shardings=nodes.named(both)), *args, platform="gpu").findings
    assert (("fsdp", "replica"), None) in found[0].specs


def test_under_explicit_axes_the_types_follow_as_in_a_new_trace():
    def plan(up=(), down=()):
        def mlp(x, up, down):
            return jnp.dot(jax.nn.gelu(x @ up), down, out_sharding=P("data"))

        arrays = ((8, 8192), ("data",)), ((8192, 32768), up), ((32768, 8192), down)
        args = [jax.ShapeDtypeStruct(shape, "bfloat16", sharding=P(*spec)) for shape, spec in arrays]
        return spmdsim.predict(jax.jit(mlp, out_shardings=P("data")), *args, platform="gpu")

    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)):
        finding = plan().findings[0]
        assert "out_sharding" in finding.fix and "P('data', 'model') for the bf16[8,32768]" in finding.fix
        assert set(finding.specs) == {(None, "model"), ("model", None)}
        before, after = (each.cost("h100") for each in (plan(), plan(up=(None, "model"), down=("model",))))
    assert finding.seconds_saved == pytest.approx(before.step_seconds - after.step_seconds)
    assert finding.seconds_saved > 0.3 * before.step_seconds


def test_memory_that_is_plentiful_is_not_bought_with_time():
    line = On(a=4)
    ids = line.arg((64,), "a", dtype=jnp.int32)
    assert not spmdsim.predict(lambda table, ids: table[ids], line.arg((1 << 16, 256)), ids).findings


def test_a_constraint_that_no_one_spec_suits_is_removed():
    line = On(a=8)

    def f(rows, columns):
        return [line.pin(jnp.tanh(x)) * x for x in (rows, columns)]

    pair = line.arg((8192, 8192), "a"), line.arg((8192, 8192), None, "a")
    (finding,) = spmdsim.predict(f, *pair, platform="gpu").findings
    assert finding.fix.startswith("Remove the constraint at test_searched.py")
