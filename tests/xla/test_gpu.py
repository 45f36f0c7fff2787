"""XLA's GPU compiler, on a machine with no GPU."""

import json

import jax
import jax.numpy as jnp
import pytest
from xla_kit import abstract_mesh, arg, brief, pin

import spmdsim
from spmdsim import testing
from spmdsim.cli.main import main
from spmdsim.xla.child import borrow
from spmdsim.xla.fuzzing import Bench, generate

pytestmark = pytest.mark.needs_gpu_compiler

NO_SCATTER = {"xla_disable_hlo_passes": "reduce-scatter-creator"}


def gradient(x):
    return pin(x.sum(0), "y")


def two_sums(a, b):
    return a.sum(0), b.sum(0)


X = arg((8, 16), "y")


def test_both_stages_are_observed():
    first, last = (spmdsim.observe(gradient, X, platform="gpu", stage=stage) for stage in (None, "final"))
    assert (first.platform, first.stage, first.collectives.counts()) == ("gpu", "partitioned", {"all_reduce": 1})
    assert (last.stage, brief(last.collectives)) == ("final", [("reduce_scatter", "float32", (4,), ("y",), 1)])
    assert last.collectives[0].source.file == __file__
    assert not spmdsim.observe(jnp.sum, jnp.ones(8), platform="gpu").collectives


def test_any_number_of_devices():
    x = jax.ShapeDtypeStruct((8200,), "float32", sharding=jax.NamedSharding(abstract_mesh(4100), jax.P("a")))
    result = spmdsim.compare(jnp.sum, x, platform="gpu", stage="final")
    assert result and result.observation.collectives[0].group_size == 4100


def test_a_batch_is_compared_by_the_elements_that_it_moves():
    result = spmdsim.compare(two_sums, X, arg((8, 4), "y"), platform="gpu", stage="final")
    assert [c.shape for c in result.observation.collectives] == [(20,)]
    assert (len(result.plan.collectives), bool(result), result.numbers_agree) == (2, True, None)
    assert not spmdsim.compare(two_sums, X, arg((8, 8), "y"), dump=result.observation)


def test_a_plan_and_a_lowered_bring_their_platform_and_flags():
    plan = spmdsim.predict(gradient, X, platform="gpu", compiler_options=NO_SCATTER)
    lowered = jax.jit(gradient, compiler_options=NO_SCATTER).trace(X).lower(lowering_platforms=("cuda",))
    for result in spmdsim.compare(plan.optimized()), spmdsim.compare(lowered, stage="final"):
        seen = result.observation
        assert result and (seen.platform, seen.stage, seen.collectives.counts()) == ("gpu", "final", {"all_reduce": 1})
    assert spmdsim.compare(plan, platform="cpu", numbers=False).plan.xla.startswith("XLA for CPU")


def test_a_kept_child_follows_xla_flags(monkeypatch):
    assert "reduce_scatter" in spmdsim.observe(gradient, X, platform="gpu", stage="final").collectives.counts()
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=reduce-scatter-creator")
    assert "all_reduce" in spmdsim.observe(gradient, X, platform="gpu", stage="final").collectives.counts()


def test_flags_as_text_and_flags_that_xla_lacks():
    flags = {"xla_gpu_enable_latency_hiding_scheduler": "true", "--xla_gpu_all_reduce_combine_threshold_bytes": "1"}
    seen = spmdsim.observe(two_sums, X, arg((8, 4), "y"), platform="gpu", stage="final", compiler_options=flags)
    assert len(seen.collectives) == 2
    with pytest.raises(spmdsim.InputError, match=r"refuses a flag.*xla_gpu_nothing"):
        spmdsim.observe(gradient, X, platform="gpu", compiler_options={"xla_gpu_nothing": 1})


def test_a_plan_hands_xla_the_flags_that_are_not_simulated():
    with pytest.raises(spmdsim.InputError, match="xla_gpu_nothing"):
        spmdsim.observe(spmdsim.predict(gradient, X, platform="gpu", compiler_options={"xla_gpu_nothing": 1}))


def test_a_snapshot_notices_that_a_batch_falls_apart(tmp_path):
    options = {"platform": "gpu", "stage": "final", "path": tmp_path / "sums.spmd"}
    testing.assert_snapshot(two_sums, X, arg((8, 4), "y"), **options, update=True)
    flags = {"xla_gpu_all_reduce_combine_threshold_bytes": 1}
    with pytest.raises(AssertionError, match=r"(?s)final program for GPU.*2 added, 1 removed"):
        testing.assert_snapshot(two_sums, X, arg((8, 4), "y"), **options, compiler_options=flags)


def test_the_commands(tmp_path, capsys):
    (path := tmp_path / "gradient.mlir").write_text(jax.jit(gradient).lower(X).as_text())
    flag = "--flag=xla_disable_hlo_passes=reduce-scatter-creator"
    assert main(["compare", str(path), "--target", "h100", "--stage", "final", flag, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["platform"] == "gpu"
    assert main(["diff", str(path), "--xla", "--platform", "gpu"]) == 1
    assert "+ reduce_scatter f32[4] over y" in capsys.readouterr().out
    assert main(["fuzz", "--platform", "gpu", "--find", "wrong-numbers"]) == 2


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_are_predicted_down_to_the_finished_one(seed):
    with borrow() as child:
        assert Bench(child, platform="gpu", stage="final").symptoms(generate(seed), ["mispredicted", "crash"]) == []
