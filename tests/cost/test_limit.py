"""A step fits if it fits in what the job gets, with all that the job holds."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from analysis_kit import On
from jaxlib import xla_client

import spmdsim

GIB = 1 << 30
H100 = 85.02e9
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
on = On(x=8)


def gibs(count, *spec):
    """So many on each device, if it is sharded."""
    return on.arg((8 * count, 1 << 14, 1 << 14), *spec)


def holding(count):
    return spmdsim.predict(lambda x: x.sum(), gibs(count, "x"))


def test_the_default_is_that_of_the_installed_jax():
    grows = xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction_policy") == "0.75+"
    cost = holding(71).cost("h100")
    assert cost.fits == grows
    assert grows or cost.memory_limit == pytest.approx(63_763_906_560, rel=1e-4)  # As a real card gave it.


@pytest.mark.parametrize(
    ("environment", "share"),
    [
        ({FRACTION: ".5"}, 0.5),
        ({"XLA_CLIENT_MEM_FRACTION": "0.9"}, 0.9),
        ({FRACTION: "1"}, 0.98),
        ({FRACTION: "4", "TF_FORCE_UNIFIED_MEMORY": "1"}, 0.98),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0.75),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, 0.98),
        ({FRACTION: ".5", "XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.75-0.85"}, 0.85),
    ],
)
def test_the_environment_sets_a_gpus_limit_and_not_a_tpus(monkeypatch, environment, share):
    plan = holding(1)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert plan.cost("h100").memory_limit == pytest.approx(share * H100)
    assert plan.cost("tpu-v5e").memory_limit == pytest.approx(15.75 * GIB, rel=1e-4)


@pytest.mark.parametrize("value", ["90", "0", "most", "nan"])
def test_a_fraction_that_cannot_be_right_is_refused(monkeypatch, value):
    monkeypatch.setenv(FRACTION, value)
    with pytest.raises(spmdsim.InputError, match="share of the card"):
        holding(1).cost("h100")


def test_a_target_may_name_the_fraction_that_its_jobs_use(tmp_path):
    (tmp_path / "ours.toml").write_text('base = "h100"\n[chip]\nmemory_fraction = 0.6')
    assert holding(1).cost(tmp_path / "ours.toml").memory_limit == pytest.approx(0.6 * H100)


def test_a_step_that_fits_only_under_its_targets_fraction_says_so(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The pool then stops at 75% in every release.
    assert f"given {FRACTION}=0.975" in str(holding(250).cost("mi350")) and "given" not in str(
        holding(200).cost("mi350")
    )
    monkeypatch.setenv(FRACTION, "0.75")
    assert not holding(250).cost("mi350").fits


def test_the_fraction_that_is_suggested_fits(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
    cost = holding(71).cost("h100")
    assert "DOES NOT FIT in 59.4 GiB" in str(cost) and "fit with XLA_CLIENT_MEM_FRACTION=0.92" in str(cost)
    assert holding(79).cost("h100").fitting_fraction is None
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", str(cost.fitting_fraction))
    assert holding(71).cost("h100").fits


def test_xla_rematerializes_above_its_own_limit(monkeypatch):
    """That is 80% of the card, whatever the allocator has."""
    monkeypatch.setenv(FRACTION, "0.95")

    def cost(count, **flags):
        def twice(x, w):
            first = jnp.tanh(x @ w)
            return (first * jnp.tanh(first @ w)).sum()

        args = gibs(count, "x"), on.arg((1 << 14, 1 << 14))
        return spmdsim.predict(twice, *args, platform="gpu", compiler_options=flags).cost("h100")

    tight = cost(22)
    assert tight.fits and tight.rematerializes and "will rematerialize" in str(tight)
    assert not cost(18).rematerializes and not holding(70).cost("h100").rematerializes
    assert not cost(22, xla_disable_hlo_passes="rematerialization").rematerializes
    assert cost(18, xla_gpu_memory_limit_slop_factor=50).rematerializes


def reads_one(state):
    return state["read"] * 2


def test_an_unread_argument_takes_its_shard():
    def beside(unread, given=lambda state: (reads_one, state)):
        plan = spmdsim.predict(*given({"read": on.arg((8,), "x"), "unread": unread}))
        return plan.cost("h100").peak_memory // GIB

    assert (beside(gibs(3, "x")), beside(gibs(3))) == (3, 24)
    assert beside(gibs(3), lambda state: [jax.jit(reads_one).trace(state)]) == 24
    assert beside(gibs(3, "x"), lambda state: [jax.export.export(jax.jit(reads_one), platforms=["cpu"])(state)]) == 3
    lowered = lambda state: [jax.jit(reads_one).trace(state).lower(lowering_platforms=("cpu",))]  # noqa: E731
    assert beside(gibs(3, "x"), lowered) == 3
    assert beside(np.broadcast_to(np.float32(0), (8, GIB))) == 0  # It is never moved to a device.


def test_a_memory_limit_is_all_that_a_sweep_gets(monkeypatch):
    monkeypatch.setenv(FRACTION, "0.75")

    def swept(**limit):
        return spmdsim.sweep(lambda size: holding(size), {"size": [50, 70, 90]}, target="h100", **limit)

    assert [each.choice["size"] for each in swept()] == [50] and "fraction of 0.91" in swept().rest[0].reason
    assert [each.cost.fits for each in swept(memory_limit=91 * GIB)] == [True, True, True]


def test_a_dry_run_has_the_fraction_with_which_the_script_starts_jax(monkeypatch):
    monkeypatch.setenv(FRACTION, "0.1")
    with spmdsim.watch(dry_run=True, target="h100", devices=8, quiet=True) as plans:
        os.environ[FRACTION] = "0.5"
        limit = jax.devices()[0].memory_stats()["bytes_limit"]
        os.environ[FRACTION] = "0.9"  # Too late.
        rows = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
        read, unread = (jnp.ones((8 * count, 1 << 14, 1 << 14), device=rows) for count in (1, 45))
        jax.jit(reads_one)({"read": read, "unread": unread})
    cost = plans[0].cost("h100")
    assert cost.memory_limit == limit == pytest.approx(0.5 * H100)
    assert cost.peak_memory // GIB == 47 and not cost.fits


def test_a_cost_that_is_in_use_is_not_priced_again_unless_the_limit_has_changed(monkeypatch):
    plan = holding(50)
    cost = plan.cost("h100")
    assert plan.cost("h100") is cost and cost.fits
    monkeypatch.setenv(FRACTION, "0.5")
    assert not plan.cost("h100").fits
