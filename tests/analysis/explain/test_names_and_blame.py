"""Rows name the model's lines and the ops as users know them, and blame nobody for what JAX wrote."""

import importlib
import sys

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.cli.main import main

on = On(fsdp=4, unused=1)
LAYERS = """\
def _product(x, w):
    return x @ w
def dense(x, w):
    return _product(x, w.astype(x.dtype))
"""
MODEL = """\
from .layers import dense
def mlp(x, up, down):
    h = dense(x, up)
    return dense(h, down)
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The plan of a call to a model in an installed package."""
    (package := tmp_path / "site-packages" / "zoo").mkdir(parents=True)
    (package / "layers.py").write_text(LAYERS)
    (package / "net.py").write_text(MODEL)
    monkeypatch.syspath_prepend(package.parent)
    net, weight = importlib.import_module("zoo.net"), on.arg((64, 64), "fsdp")
    yield lambda: spmdsim.predict(lambda *a: on.pin(net.mlp(*a), "fsdp"), on.arg((4096, 64), "fsdp"), weight, weight)
    for name in ("zoo", "zoo.net", "zoo.layers"):
        del sys.modules[name]


def test_a_row_has_the_users_line_then_the_models_past_its_wrappers(installed):
    plan = installed()
    for line in (3, 4):
        assert f"→ zoo/net.py:{line}" in str(plan)
    assert "test_names_and_blame.py:" in str(plan) and "layers.py" not in str(plan)
    assert "h = dense(x, up)" in plan.explain(0)


def test_a_package_that_the_project_calls_its_own_needs_no_caller(installed, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.spmdsim]\npackages = ["zoo"]\n')
    monkeypatch.chdir(tmp_path)
    summary = str(installed())
    assert "net.py:3" in summary and "→" not in summary


def test_an_axis_of_size_one_stays_out_of_the_header():
    assert "on 4 devices (fsdp=4)." in str(spmdsim.predict(jnp.sum, on.arg((8,), "fsdp")))


def test_a_custom_call_has_its_own_name():
    plan = spmdsim.predict(lambda a: jnp.linalg.qr(a)[1], on.arg((64, 8), "fsdp"))
    assert "The QR needs" in plan.explain(0) and "custom_call" not in repr(plan)


def test_a_callback_in_a_branch_is_blamed_on_no_constraint():
    def checked(x):
        return jax.lax.cond((x > 9).any(), lambda: jax.pure_callback(lambda a: a, x, x), lambda: x) * 2

    plan = spmdsim.predict(checked, on.arg((1024,), "fsdp"))
    assert ["in a branch" in plan.explain(c) for c in plan.collectives[:2]] == [False, True]
    assert "in a branch" in str(plan) and "callback" in plan.explain() and "constraint" not in plan.explain()


def test_a_sum_that_autodiff_adds_is_not_the_users():
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    f = jax.shard_map(gradient, mesh=on.mesh, in_specs=(P(), P("fsdp")), out_specs=P())
    plan = spmdsim.predict(f, on.arg((6,)), on.arg((8, 6), "fsdp"))
    assert "autodiff" in repr(plan) and "pcast" in plan.explain(0) and "by name" not in plan.explain(0)


def test_an_escape_in_a_scopes_name_is_shown_and_not_obeyed(tmp_path, capsys):
    def f(x):
        with jax.named_scope("\x1b[2Jlayer\x9b"):
            return on.pin(on.pin(x * 2), "fsdp")

    plan = spmdsim.predict(f, on.arg((4096, 4096), "fsdp"))
    texts = [str(plan), repr(plan), plan.explain(), str(plan.collectives[0]), str(plan.findings[0])]
    (saved := tmp_path / "f.mlir").write_text(jax.jit(f).lower(on.arg((64, 64), "fsdp")).as_text(debug_info=True))
    for command in ("predict", "explain"):
        assert main([command, str(saved)]) == 0
        texts.append(capsys.readouterr().out)
    for text in texts:
        assert r"\x1b[2Jlayer" in text and "\x1b" not in text and "\x9b" not in text


def test_under_explicit_axes_only_out_shardings_that_were_given_are_blamed():
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))
    whole, rows = (jax.ShapeDtypeStruct((8, 8), "float32", sharding=jax.NamedSharding(mesh, P(a))) for a in (None, "a"))

    def step(w, moment):
        looped = jax.lax.fori_loop(0, 2, lambda _, m: m * 2, moment)
        return w - jax.nn.relu(moment), looped, w * 2, jax.sharding.reshard(w, P(None, "a")), w + 1

    with jax.set_mesh(mesh):
        plan = spmdsim.predict(jax.jit(step, out_shardings=(None, None, None, None, P("a"))), whole, rows)
    told = [plan.explain(f"result[{i}]").partition("\n")[0].partition(": ")[2] for i in range(5)]
    assert told[:3] == ["@a from argument moment.", "@a from argument moment.", "replicated, like argument w."]
    assert told[3].startswith("@a from the constraint at") and told[4] == "@a from the out_shardings of result[4]."


def test_what_is_written_to_a_ref_is_blamed_on_the_ref():
    def write(new, ref):
        ref[...] = new

    on = On(i=2, j=2)
    new, old = (jax.device_put(jnp.ones((4, 4)), on.named(*spec)) for spec in ("ji", "ij"))
    said = spmdsim.predict(write, new, jax.new_ref(old)).explain()
    assert "from the ref in argument" in said and "out_shardings" not in said
