"""Which compiler is simulated, and what a plan says of the flags that it cannot follow."""

import jax
import pytest
from passes_kit import XY

import spmdsim

NO_SCATTER = {"xla_disable_hlo_passes": "reduce-scatter-creator"}
X = XY.arg((8, 16), "y")


def gradient(x):
    return XY.pin(x.sum(0), "y")


def finished(f=gradient, **options):
    return [c.kind for c in spmdsim.predict(f, X, platform="gpu", **options).optimized().collectives]


def caveats(platform="gpu", **flags):
    return " ".join(map(str, spmdsim.predict(gradient, X, platform=platform, compiler_options=flags).caveats))


def test_flags_come_from_the_environment_then_jit_then_the_call(monkeypatch):
    everything = {"xla_disable_hlo_passes": ""}
    assert finished(jax.jit(gradient, compiler_options=NO_SCATTER)) == ["all_reduce"]
    assert finished(jax.jit(gradient, compiler_options=NO_SCATTER), compiler_options=everything) == ["reduce_scatter"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=x --xla_disable_hlo_passes=reduce-scatter-creator")
    assert finished() == ["all_reduce"]
    assert finished(jax.jit(gradient, compiler_options=everything)) == ["reduce_scatter"]


def test_a_flag_that_bears_on_collectives_and_is_not_modelled_is_named():
    assert "xla_gpu_enable_pipelined_p2p" in caveats(xla_gpu_enable_pipelined_p2p=True)
    assert "all-reduce-simplifier" in caveats(xla_disable_hlo_passes="all-reduce-simplifier")
    assert not caveats(xla_dump_to="x", xla_gpu_autotune_level=0, xla_gpu_all_reduce_combine_threshold_bytes=1)
    assert not caveats("cpu", xla_gpu_enable_pipelined_p2p=True)


def test_a_tpu_gets_the_shared_passes_and_a_caveat():
    assert "has not been measured" in caveats("tpu")
    plan = spmdsim.predict(gradient, X, platform="tpu")
    assert [c.kind for c in plan.optimized().collectives] == ["reduce_scatter"]


@pytest.mark.parametrize(
    "flags",
    [
        "--xla_a",
        {1: 2},
        {"xla_gpu_all_reduce_combine_threshold_bytes": "much"},
        {"xla_gpu_pipeline_all_gather": True},
        {"xla_gpu_enable_pipelined_all_gather": "on"},
        {"exec_time_optimization_effort": "high"},
    ],
)
def test_bad_flags(flags):
    with pytest.raises(spmdsim.InputError, match="Give"):
        spmdsim.predict(gradient, X, compiler_options=flags)


@pytest.mark.parametrize(
    "text",
    [
        "--xla_disable_hlo_passes=reduce-scatter-creator --xla_disable_hlo_passes=all-reduce-folder",
        """--xla_disable_hlo_passes='reduce-scatter-creator' --xla_dump_to="it's \\"here\\"" """,
        "--xla_dump_to=it's\n--xla_disable_hlo_passes=reduce-scatter-creator # --xla_gpu_pipeline_all_gather=on",
    ],
)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_xla_flags_are_read_as_xla_reads_them(text, in_a_file, monkeypatch, tmp_path):
    (tmp_path / "flags").write_text(text)
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_a_file else text)
    assert finished() == ["all_reduce"] and not caveats()


def test_a_setting_with_no_bearing_is_left_in_peace():
    assert not caveats(
        xla_disable_hlo_passes="rematerialization",
        xla_gpu_enable_pipelined_all_gather=False,
        xla_gpu_enable_while_loop_double_buffering="false",
        xla_gpu_enable_latency_hiding_scheduler=True,
        xla_gpu_enable_command_buffer="",
        optimization_level="O0",
    )
    assert not caveats("cpu", optimization_level="O1")


@pytest.fixture
def level_o1():
    jax.config.update("jax_optimization_level", "O1")
    yield
    jax.config.update("jax_optimization_level", "UNKNOWN")


def rolls(x):
    return jax.lax.fori_loop(0, 4, lambda _, x: jax.numpy.roll(x, 1, 0), x)


def test_jaxs_optimization_level_counts_however_it_is_given(level_o1):
    def counts(platform="gpu", **flags):
        plan = spmdsim.predict(rolls, X, platform=platform, compiler_options=flags)
        return [c.count for c in plan.optimized().collectives]

    assert counts() == counts(optimization_level=19) == counts(optimization_level="o2") == [2, 2] and not caveats()
    assert counts(optimization_level="UNKNOWN") == counts("cpu") == counts("tpu") == [4]
    assert "optimization level" in caveats("tpu")


@pytest.mark.needs_gpu_compiler
def test_xla_is_observed_at_jaxs_optimization_level(level_o1):
    levels = {}, {"optimization_level": "UNKNOWN"}
    unrolled, plain = (spmdsim.observe(rolls, X, platform="gpu", stage="final", compiler_options=o) for o in levels)
    assert ([c.count for c in unrolled.collectives], [c.count for c in plain.collectives]) == ([2, 2], [4])


def test_libtpu_init_args_are_for_a_tpu_alone(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_disable_hlo_passes=reduce-scatter-creator --xla_tpu_spmd_x=false")
    plan = spmdsim.predict(gradient, X, platform="gpu")
    assert not plan.caveats and "xla_tpu_spmd_x" in caveats("tpu")
    assert [plan.cost(chip).collectives[0].kind for chip in ("h100", "tpu-v5e")] == ["reduce_scatter", "all_reduce"]
