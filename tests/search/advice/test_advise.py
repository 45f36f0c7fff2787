import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.cli.main import main
from spmdsim.compiler.driver import predict_program
from spmdsim.search.advice import paste
from spmdsim.search.advice.layouts import Space
from spmdsim.search.trying import edited_program, predict_with

AMPLE = 1000  # Seconds: these searches end long before, so none depends on the clock.


def array(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)


def mlp(x, w1, w2):
    return jax.nn.relu(x @ w1) @ w2


def advise(f, *args, **options):
    return spmdsim.advise(f, *args, **{"target": "tpu-v5e", "devices": 8, "budget": AMPLE, "top": 1} | options)


def pasted(suggestion, **names):
    names |= {"jax": jax, "P": P, "NamedSharding": NamedSharding}
    exec(suggestion.code, names)
    return names


def auto_mesh(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def test_a_large_batch_of_small_weights_is_data_parallel():
    best = advise(mlp, array(65536, 256), array(256, 1024), array(1024, 256))[0]
    assert best.mesh == {"data": 8}
    assert best.in_specs == (P("data", None), P(), P())
    assert not best.plan.collectives


@pytest.mark.parametrize("hidden", [32768, 8192], ids=["wide", "square"])
def test_a_small_batch_of_large_weights_is_split_by_columns_then_rows(hidden):
    args = array(8, 8192), array(8192, hidden), array(hidden, 8192)
    advice = advise(mlp, *args, top=3)
    best = advice[0]
    assert best.in_specs == (P(), P(None, "model"), P("model", None))
    assert [c.kind for c in best.plan.collectives] == ["all_reduce"]
    assert [s.cost.step_seconds for s in advice] == sorted(s.cost.step_seconds for s in advice)
    for suggestion in advice:
        code = pasted(suggestion)
        again = spmdsim.predict(
            jax.jit(mlp, in_shardings=code["in_shardings"], out_shardings=code["out_shardings"]), *args
        )
        assert again.cost("tpu-v5e").step_seconds == suggestion.cost.step_seconds
        assert suggestion.saving == advice.baseline.step_seconds - suggestion.cost.step_seconds


class Layer(NamedTuple):
    up: object
    down: object


def train(layers, x):
    def loss(layers):
        h = x
        for i, layer in enumerate(layers):
            with jax.named_scope(f"layer{i}"):
                h = h + jnp.tanh(h @ layer.up) @ layer.down
        return jnp.sum(h * h)

    return jax.tree.map(lambda w, g: w - g, layers, jax.grad(loss)(layers))


def test_a_memory_limit_shards_the_weights_and_layers_are_treated_alike():
    layers, x = [Layer(array(4096, 2048), array(2048, 4096))] * 3, array(4096, 4096)
    free = advise(train, layers, x, mesh={"data": 8}, target="h100")[0]
    limit = free.cost.peak_memory - 1
    with pytest.raises(spmdsim.Error, match="the smallest needs"):
        advise(train, layers, x, mesh={"data": 8}, memory_limit=1e6)
    tight = advise(train, layers, x, mesh={"data": 8}, target="h100", memory_limit=limit)[0]
    assert tight.cost.peak_memory <= limit
    assert (
        tight.cost.step_seconds >= 0.9 * free.cost.step_seconds
    )  # The search is local, so the free one may end near the best.
    weights = tight.in_specs[0]
    assert weights == [weights[0]] * 3 == tight.out_specs
    assert "data" in (*weights[0].up, *weights[0].down)
    assert pasted(tight, layers=layers)["in_specs"][0] == weights


def test_scanned_layers():
    def run(x, ups, downs):
        return lax.scan(lambda h, w: (h + jnp.tanh(h @ w[0]) @ w[1], None), x, (ups, downs))[0]

    best = advise(run, array(8, 8192), array(4, 8192, 32768), array(4, 32768, 8192))[0]
    assert best.in_specs == (P(), P(None, None, "model"), P(None, "model", None))


def test_a_program_with_no_matmul():
    best = advise(lambda u: u + jnp.roll(u, 1, 0), array(4096, 4096), devices=4)[0]
    assert best.in_specs == (P(None, "x"),)


def test_it_does_at_least_as_well_as_what_is_written():
    mesh = auto_mesh(model=8)
    specs = P(), P(None, "model"), P("model")
    shapes = (8, 8192), (8192, 32768), (32768, 8192)
    plan = spmdsim.predict(mlp, *(array(*shape, sharding=NamedSharding(mesh, s)) for shape, s in zip(shapes, specs)))
    advice = spmdsim.advise(plan, budget=AMPLE)
    assert [(s.is_as_written, s.cost.step_seconds) for s in advice] == [(True, plan.cost().step_seconds)]
    assert "as written" in str(advice)


def test_a_harmful_constraint_is_removed():
    mesh = auto_mesh(data=8)

    def pinned(x, w):
        return lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P())) @ w

    best = advise(pinned, array(65536, 256, sharding=NamedSharding(mesh, P("data"))), array(256, 256))[0]
    assert [source.line for source in best.removed] == [pinned.__code__.co_firstlineno + 1]
    assert "Remove the constraint at test_advise.py" in best.code
    assert not best.plan.collectives


def test_a_constraint_is_placed_where_no_argument_reaches():
    """The outer product's inputs are too short to split, so only a constraint can share out the work."""

    def outer(a, b):
        return jnp.tanh(jnp.tile(a, (4096, 1)) @ jnp.tile(b, (1, 1024))).sum()

    best = advise(outer, array(3, 1023), array(1023, 3))[0]
    ((source, type, spec),) = best.constraints
    assert (source.line, type) == (outer.__code__.co_firstlineno + 1, "bf16[12288,3072]")
    assert any(spec)
    assert best.saving > best.cost.step_seconds


def test_an_added_constraint_is_predicted_as_jax_would_trace_it():
    """JAX constrains the value's gradient as well."""
    mesh = auto_mesh(data=2, model=4)

    def gradient(w1, w2, x, pin=lambda h: h):
        return jax.grad(lambda w1, w2: jnp.sum(jnp.tanh(pin(x @ w1)) @ w2 * x), (0, 1))(w1, w2)

    specs = P("data", "model"), P("model", "data"), P("data")
    args = [array(*shape, sharding=NamedSharding(mesh, s)) for shape, s in zip([(8, 16), (16, 8), (32, 8)], specs)]
    space = Space(spmdsim.predict(gradient, *args)._prediction)
    (site,) = [index for index, site in enumerate(space.sites) if site.example.shape == (32, 16)]
    assert space.sites[site].backward
    edit = space.edit(space.as_written._replace(added=((site, ("model", "data")),)))
    added = spmdsim.Plan(predict_with(edit, space.given))
    assert added.collectives == spmdsim.Plan(predict_program(edited_program(edit, space.given))).collectives
    pinned = functools.partial(
        gradient, pin=lambda h: lax.with_sharding_constraint(h, NamedSharding(mesh, P("model", "data")))
    )
    traced = spmdsim.predict(jax.jit(pinned, out_shardings=added.out_shardings), *args)
    assert added.collectives == traced.collectives != spmdsim.predict(gradient, *args).collectives


def test_a_spent_budget_still_gives_an_answer(capsys):
    advice = advise(mlp, array(64, 8), array(8, 8), array(8, 8), budget=1e-9, progress=True)
    assert (len(advice), advice.tried, advice.finished) == (1, 1, False)
    assert "1 layout" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{"devices": 0}, {"devices": 2.5}, {"budget": -1}, {"top": 0}, {"mesh": {"x": 3}}, {"mesh": "x"}, {"target": "v9"}],
)
def test_bad_options(options):
    with pytest.raises(spmdsim.Error):
        advise(mlp, array(8, 8), array(8, 8), array(8, 8), **options)


def test_the_command(tmp_path, capsys):
    path = tmp_path / "mlp.mlir"
    path.write_text(jax.jit(mlp).lower(array(65536, 64), array(64, 64), array(64, 64)).as_text(debug_info=True))
    assert main(["advise", str(path), "--devices", "4", "--memory", "1GB", "--top", "1", "--json"]) == 0
    (best,) = json.loads(capsys.readouterr().out)["suggestions"]
    assert (best["mesh"], best["arguments"]["x"]) == ({"data": 4}, ["data", None])
    assert main(["advise", str(path), "--memory", "plenty"]) == 2
    assert main(["advise", str(path), "--mesh", "x=2,x=2"]) == 2


def test_an_optimizers_state_is_pasted_by_its_fields():
    optax, train_state = pytest.importorskip("optax"), pytest.importorskip("flax.training.train_state")
    params = {"layers": [{"up": jnp.ones((2, 2)), "bias": jnp.ones(2)}] * 9}
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    leaves, tree = jax.tree.flatten(state)
    specs = [("x", None) if jnp.ndim(leaf) == 2 else () for leaf in leaves]
    code = paste.literal(tree, specs, "state")
    assert "mu={" in code and code.count("P(") < 10
    pasted = eval(code, {"P": P, "state": state, "jax": jax})
    whole = jax.tree.broadcast(pasted.opt_state[0], state.opt_state[0])
    assert (whole.count, whole.nu["layers"][8]["up"]) == (P(), P("x", None))
    jax.jit(lambda state: state, in_shardings=(jax.tree.map(lambda _: None, pasted),)).trace(state)
