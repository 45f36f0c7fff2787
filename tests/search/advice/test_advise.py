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
from spmdsim.search.annotations import SITE, Annotations
from spmdsim.search.dimensions import Dimensions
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
    given = spmdsim.predict(gradient, *args)._prediction
    annotations = Annotations(given, Dimensions(given), ())
    (site,) = [index for index in annotations.of_kind(SITE) if annotations[index].shape == (32, 16)]
    assert len(annotations[site].values) == 2
    edit = annotations.edit({site: ("model", "data")})
    added = spmdsim.Plan(predict_with(edit, given))
    assert added.collectives == spmdsim.Plan(predict_program(edited_program(edit, given))).collectives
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


def test_one_rule_covers_a_weight_in_every_layer_and_its_moments():
    optax, train_state = pytest.importorskip("optax"), pytest.importorskip("flax.training.train_state")
    params = {"layers": [{"up": array(2048, 8192), "down": array(8192, 2048), "bias": array(2048)}] * 9}
    state = jax.eval_shape(lambda p: train_state.TrainState.create(apply_fn=None, params=p, tx=optax.adam(0.1)), params)

    def step(state, x):
        def loss(params):
            h = x
            for layer in params["layers"]:
                h = h + jnp.tanh(h @ layer["up"]) @ layer["down"] + layer["bias"]
            return jnp.sum(h * h)

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    best = advise(step, state, array(64, 2048))[0]
    code = pasted(best, state=state)
    assert code["rules"] == {"down": P("model", None), "up": P(None, "model")}
    assert code["in_specs"][0].opt_state[0].nu["layers"][8]["up"] == P(None, "model")
    jitted = jax.jit(step, in_shardings=code["in_shardings"], out_shardings=code["out_shardings"])
    assert spmdsim.predict(jitted, state, array(64, 2048)).cost().step_seconds == best.cost.step_seconds


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, *leaves):
        self.leaves = leaves

    def tree_flatten(self):
        return self.leaves, None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_code_for_a_pytree_without_keys_needs_only_the_arguments():
    def gradients(model, x):
        return jax.grad(lambda model: mlp(x, *model.leaves).sum())(model)

    model = Unnamed(array(8192, 32768), array(32768, 8192))
    code = pasted(advise(gradients, model, array(8, 8192))[0], model=model)
    assert code["in_specs"][0].leaves == code["out_specs"].leaves == (P(None, "model"), P("model", None))


def test_explicit_axes_get_specs_that_a_new_trace_bears_out():
    def explicit(x, w1, w2):
        return jnp.dot(jax.nn.relu(x @ w1), w2, out_sharding=P())

    shapes = (8, 8192), (8192, 32768), (32768, 8192)
    with jax.set_mesh(jax.make_mesh((8,), ("model",), axis_types=(AxisType.Explicit,))):
        best = advise(explicit, *(array(*shape, sharding=P()) for shape in shapes))[0]
        again = spmdsim.predict(explicit, *(array(*shape, sharding=s) for shape, s in zip(shapes, best.in_specs)))
    assert "AxisType.Explicit" in best.code and best.in_specs[1] == P(None, "model")
    assert again.cost("tpu-v5e").step_seconds == pytest.approx(best.cost.step_seconds)


def test_a_shard_map_stays_and_the_rest_is_searched():
    mesh = auto_mesh(model=8)

    def mapped(x, w1, w2):
        return mlp(jax.shard_map(jnp.sin, mesh=mesh, in_specs=P(), out_specs=P())(x), w1, w2)

    whole = NamedSharding(mesh, P())
    advice = advise(mapped, *(array(*shape, sharding=whole) for shape in [(8, 8192), (8192, 32768), (32768, 8192)]))
    assert advice[0].in_specs[1:] == (P(None, "model"), P("model", None))
    assert "Left as it is: the specs of the shard_map at test_advise.py" in str(advice)


def test_one_long_sequence_is_split_along_its_length():
    def attention(x, q, k):
        return jax.nn.softmax(jnp.einsum("btk,bsk->bts", x @ q, x @ k)) @ x

    best = advise(attention, array(1, 32768, 128), array(128, 128), array(128, 128), target="h100")[0]
    assert best.in_specs[0][1] and best.cost.step_seconds < 0.2 * (best.cost.step_seconds + best.saving)


def test_large_experts_stay_where_they_are():
    def experts(x, gate, up, down):
        shares = jax.nn.softmax(jnp.einsum("gsd,dec->gsec", x, gate))
        hidden = jax.nn.relu(jnp.einsum("egcd,edf->egcf", jnp.einsum("gsd,gsec->egcd", x, shares), up))
        return jnp.einsum("egcd,gsec->gsd", jnp.einsum("egcf,efd->egcd", hidden, down), shares)

    args = array(16, 1024, 4096), array(4096, 16, 64), array(16, 4096, 14336), array(16, 14336, 4096)
    _, _, up, down = advise(experts, *args, target="h100")[0].in_specs
    assert up[0] and up[0] == down[0]


def test_code_for_a_function_of_star_args_has_a_spec_for_each():
    args = array(8, 4096), array(4096, 16384), array(16384, 4096)
    best = advise(lambda *args: mlp(*args), *args)[0]
    assert pasted(best, args=args)["in_specs"] == best.in_specs


def test_a_program_that_does_no_work_gets_advice():
    assert advise(lambda x: x, array(64, 64))


def test_arrays_that_are_not_read_are_sharded_like_their_weights_and_counted_so():
    def evaluate(state, x):
        return mlp(x, **state["params"])

    weights = {"w1": array(4096, 16384), "w2": array(16384, 4096)}
    state, x = {"params": weights, "moments": weights, "other": array(2048, 2048)}, array(8, 4096)
    best = advise(evaluate, state, x, target="h100")[0]
    names = pasted(best, state=state, x=x)
    assert names["in_specs"][0]["moments"] == best.in_specs[0]["params"] != {"w1": P(), "w2": P()}
    shardings = jax.tree.broadcast(names["in_shardings"], (state, x))
    args = jax.tree.map(lambda a, sharding: array(*a.shape, sharding=sharding), (state, x), shardings)
    traced = spmdsim.predict(jax.jit(evaluate, out_shardings=names["out_shardings"]), *args, platform="gpu")
    assert traced.cost("h100").peak_memory == best.cost.peak_memory
