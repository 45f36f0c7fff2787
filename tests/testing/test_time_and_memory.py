"""A step that gets slower, or a peak that grows, fails a check even if the collectives are the same."""

import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from xla_kit import arg, pin

import spmdsim
from spmdsim import testing
from spmdsim.cli.main import main

MIB = 1 << 20
PLATFORMS = ["cpu", pytest.param("gpu", marks=pytest.mark.needs_gpu_compiler)]


def matmul(dtype, rows=16384):
    def step(x, w):
        return (x.astype(dtype) @ w.astype(dtype)).astype("bfloat16")

    return step, arg((rows, 4096), "x", dtype="bfloat16"), arg((4096, 4096), dtype="bfloat16")


LINE = f"test_time_and_memory.py:{matmul.__code__.co_firstlineno + 2}"


def write(**options):
    def step(cache, row, t):
        return lax.dynamic_update_slice(cache, row, (t, 0))

    return jax.jit(step, **options), arg((4096, 1024), None, "y"), arg((1, 1024), None, "y"), arg((), dtype="int32")


def test_a_diff_names_the_line_and_the_type_that_slowed_the_step():
    before, after, longer = (spmdsim.predict(*matmul(*how)) for how in (["bfloat16"], ["float32"], ["bfloat16", 16640]))
    assert not spmdsim.diff(before, after) and spmdsim.diff(before, after).seconds_change is None
    found = spmdsim.diff(before, after, target="h100")
    assert found.seconds_change == after.cost("h100").step_seconds - before.cost("h100").step_seconds
    assert found and re.search(rf"beyond the tolerance of 5%\)\.\n  f32 \+.*\n.*{LINE} .* in f32", str(found))
    assert LINE in json.loads(json.dumps(found.to_json()))["changes"][0]["step"]["by_place"]
    assert spmdsim.diff(after, before, target="h100").seconds_change < 0
    assert not spmdsim.diff(before, longer, target="h100") and spmdsim.diff(before, longer, target="h100", tolerance=0)


def test_the_command_prices_programs_and_records_or_refuses(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for dtype in "bfloat16", "float32":
        step, *args = matmul(dtype)
        (tmp_path / dtype).write_text(jax.jit(step).lower(*args).as_text(debug_info=True))
    assert main(["predict", "bfloat16", "--target=h100", "--save=priced.json"]) == 0
    assert main(["predict", "bfloat16", "--platform=gpu", "--save=bare.json"]) == 0
    assert main(["diff", "priced.json", "bfloat16", "--target=h100"]) == main(["diff", "bfloat16", "float32"]) == 0
    assert main(["diff", "priced.json", "float32", "--target=h100"]) == 1 and LINE in capsys.readouterr().out
    assert main(["diff", "bare.json", "float32", "--target=h100"]) == 2
    (tmp_path / "pyproject.toml").write_text('[tool.spmdsim]\ntarget = "h100"')
    assert main(["diff", "bfloat16", "float32"]) == 1


def test_a_snapshot_on_a_target_keeps_the_step_and_no_lines(tmp_path):
    options = {"path": tmp_path / "a.spmd", "of": "prediction"}
    testing.assert_snapshot(*matmul("bfloat16"), target="h100", update=True, **options)
    assert "format: 2" in (text := options["path"].read_text()) and ".py" not in text
    assert not testing.assert_snapshot(*matmul("bfloat16", 16640), target="h100", update=True, **options)
    with pytest.raises(AssertionError, match=rf"(?s)cost differs.*f32 \+.*now at +{LINE}"):
        testing.assert_snapshot(*matmul("float32"), target="h100", **options)
    for other in {"platform": "gpu"}, {"target": "a100"}:
        with pytest.raises(AssertionError, match="something else"):
            testing.assert_snapshot(*matmul("bfloat16"), **other, **options)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_xlas_own_peak_shows_a_lost_donation(platform, tmp_path):
    kept, lost = (spmdsim.observe(*write(donate_argnums=n), platform=platform, stage="final") for n in (0, ()))
    assert (kept.peak_memory, lost.peak_memory) == pytest.approx((4 * MIB, 8 * MIB), rel=0.01)
    kept.save(tmp_path / "kept.json")
    found = spmdsim.diff(tmp_path / "kept.json", lost)
    assert found and found.memory_change == pytest.approx(4 * MIB, rel=0.01) and "f32 +4 MiB" in str(found)


def test_a_compiled_and_a_dump_have_the_peak_too(tmp_path):
    step, *args = write()
    compiled = step.lower(*args).compile({"xla_dump_to": str(tmp_path)})
    peaks = [spmdsim.observe(*each, stage="final").peak_memory for each in ([compiled], [tmp_path], write())]
    assert peaks[0] == peaks[1] == peaks[2] and spmdsim.observe(compiled.as_text()).peak_memory is None
    with pytest.raises(AssertionError, match="Inconclusive"):
        testing.assert_memory_at_most(compiled.as_text(), budget="1 TiB")


@pytest.mark.needs_gpu_compiler
def test_a_snapshot_of_xla_has_xlas_peak(tmp_path):
    options = {"path": tmp_path / "a.spmd", "target": "h100"}
    testing.assert_snapshot(*write(donate_argnums=0), update=True, **options)
    with pytest.raises(AssertionError, match=r"The peak, as XLA assigns it on gpu, is 8 MiB instead of 4 MiB"):
        testing.assert_snapshot(*write(), **options)


@pytest.mark.parametrize("options", [{}, {"of": "prediction"}, {"of": "prediction", "target": "tpu-v5e"}], ids=str)
def test_a_budget_of_memory(options):
    testing.assert_memory_at_most(*write(donate_argnums=0), budget="5 MiB", **options)
    with pytest.raises(AssertionError, match=r"(?s)3 MiB more than the budget.*4 MiB +f32 +argument cache"):
        testing.assert_memory_at_most(*write(), budget="5 MiB", **options)


def test_a_cpus_peak_does_not_pass_for_a_tpus():
    with pytest.raises(spmdsim.InputError, match="of='prediction'"):
        testing.assert_memory_at_most(*write(), budget="1 TiB", target="tpu-v5e")


def test_a_snapshot_counts_the_known_loops_around_one_of_unknown_length(tmp_path):
    def plan(length):
        def inner(x, n):
            return lax.fori_loop(0, n, lambda _, x: pin(jnp.roll(x, 1), "y"), x)

        def step(x, n):
            return lax.scan(lambda x, _: (inner(x, n), None), x, length=length)[0]

        return spmdsim.predict(step, arg((8,), "y"), arg((), dtype="int32"))

    testing.assert_snapshot(plan(2), path=tmp_path / "a.spmd", update=True)
    testing.assert_snapshot(plan(2), path=tmp_path / "a.spmd")
    with pytest.raises(AssertionError, match=r"50 x \? times \(was 2 x \? times\)"):
        testing.assert_snapshot(plan(50), path=tmp_path / "a.spmd")


def test_a_scope_is_shown_as_text():
    plan = spmdsim.predict(jax.named_call(lambda x: jnp.tanh(x).T @ x, name="\x1b[31m"), arg((8, 8), "x"))
    assert "\x1b" not in f"{plan.cost('h100')} {spmdsim.diff({chr(27): plan, 'b': plan}, target='h100')}"
