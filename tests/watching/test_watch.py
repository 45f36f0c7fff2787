"""Code that knows nothing of spmdsim goes as it would have gone, and each of its programs is predicted once."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cli_kit import command

import spmdsim
from spmdsim.cli.main import main

MESH = jax.sharding.Mesh(jax.devices()[:4], ("a",))
ROWS = jax.NamedSharding(MESH, jax.P("a"))
X = jax.device_put(np.ones((8, 6), "f"), ROWS)
SCRIPT = """\
from spmdsim import predict  # which is what imports jax
import sys, jax
x = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=jax.NamedSharding(jax.make_mesh((8,), "a"), jax.P("a")))
def wasteful(x):
    return jax.reshard(jax.reshard(x, x_whole) * 2, x_rows)
x_rows, x_whole = x.sharding, x.sharding.update(spec=jax.P())
print(__name__, sys.argv[1:])
jax.jit(wasteful).lower(x).compile()
raise OSError("the end")
"""


def test_a_flax_training_script(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # A new jax can be ahead of Flax.
    script = Path(__file__).with_name("nnx_training.py")
    line = 1 + script.read_text().splitlines().index("        x = nnx.relu(self.hidden(x))")
    done = command("watch", "--save", "plans", script, "--steps", 2, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    plan, steps = done.stdout.split("step 0: loss 2.08")
    assert "train_step, called at nnx_training.py:" in plan and "on 4 devices (fsdp=4)" in plan
    assert any("all_gather over fsdp" in row and f"nnx_training.py:{line}" in row for row in plan.splitlines())
    assert "step 1: loss" in steps
    assert spmdsim.predict(tmp_path / "plans/train_step/0-input.mlir").collectives.counts()["all_gather"] >= 2


def test_a_module_keeps_its_arguments_and_its_failure(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = command("watch", "--devices", 8, "--json", "-m", "job", "--json", "--f", "--", "-h", folder=tmp_path)
    assert done.returncode == 1 and "__main__ ['--json', '--f', '--', '-h']" in done.stderr
    assert done.stderr.rstrip().endswith("OSError: the end") and "as_main.py" not in done.stderr
    (program,) = json.loads(done.stdout)["programs"]
    assert (program["name"], program["called_at"]["line"], len(program["collectives"])) == ("wasteful", 8, 1)


def test_a_script_is_stopped_and_its_findings_fail(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    flags = "--devices", 8, "--until", "wasteful", "--fail-on", "any", "--save", "plan.json"
    done = command("watch", *flags, "job.py", folder=tmp_path)
    assert "Stopped before compiling wasteful" in done.stdout and "Fix:" in done.stdout and "the end" not in done.stderr
    assert done.returncode == 1 and "--fail-on met" in done.stderr
    assert len(json.loads((tmp_path / "plan.json").read_text())["collectives"]) == 1


@pytest.mark.parametrize("flags", [[], ["--dry-run", "--devices", 64]])
def test_an_exit_status_is_the_scripts_and_jax_is_not_imported_for_it(tmp_path, flags):
    (tmp_path / "job.py").write_text("import sys; sys.exit(7 + ('jax' in sys.modules))")
    assert command("watch", *flags, "--target", "tpu-v5e", "job.py", folder=tmp_path).returncode == 7


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Name the script"),
        (["absent.py"], "There is no file"),
        (["python", "train.py"], "`spmdsim watch train.py`"),
        (["-m", "absent.module"], "There is no module"),
        (["--save", "plan.txt", __file__], "Name a folder"),
        (["--platform", "abacus", __file__], "There is no platform"),
    ],
)
def test_bad_flags_are_refused_before_the_script_runs(words, said, capsys):
    assert main(["watch", *words]) == 2 and said in capsys.readouterr().err


def test_a_block_gets_one_plan_for_each_program_with_its_pytrees(capsys):
    def total(params):
        return {"sum": params["w"].sum(0)}

    double = jax.jit(lambda x: 2 * x)
    double(X)  # It has been compiled before the block.
    with spmdsim.watch() as plans:
        for _ in range(2):
            result = jax.jit(lambda params: total(params))({"w": X})
            double(X), double(np.float32(1))
    jax.jit(total)({"w": X})
    assert [plan.collectives.counts() for plan in plans] == [{"all_reduce": 1}, {}]
    np.testing.assert_array_equal(plans[0].run({"w": X})["sum"], result["sum"])
    said = capsys.readouterr().out
    assert said.count("all_reduce") == 1 and "No collectives in 1 other program: <lambda>." in said


def test_eager_ops_get_no_findings(capsys):
    x = jax.device_put(np.ones((32, 1 << 18), "f"), ROWS)
    with spmdsim.watch(target="h100") as plans:
        jax.lax.dynamic_slice_in_dim(x, jnp.int32(1), 2), jnp.cumsum(x, 0)
        jax.shard_map(lambda x: jax.lax.psum(x, "a"), mesh=MESH, in_specs=jax.P("a"), out_specs=jax.P())(x)
    assert any(plan.findings for plan in plans) and "Fix:" not in capsys.readouterr().out


def test_a_program_under_a_transformation_takes_flat_arrays():
    with spmdsim.watch(quiet=True) as plans:
        jax.vmap(jax.jit(lambda pair: pair[0].sum() * pair[1]), (1,))((X, np.ones((1, 6), "f")))
    (plan,) = (plan for plan in plans if plan.collectives)
    np.testing.assert_array_equal(plan.run(X, np.ones((1, 6), "f"))[0], np.full((6, 1), 8))


def test_until_ends_the_block_for_the_targets_compiler(capsys):
    @jax.jit
    def step(x):
        return jnp.sum(x, 0)

    with spmdsim.watch(until=step, target="h100") as plans:
        step(X)
        pytest.fail("It went on.")
    assert [plan.name for plan in plans] == ["step"] and "GPU" in plans[0].xla and "µs" in capsys.readouterr().out
    with pytest.raises(spmdsim.InputError, match=r"No program called stp .* step"), spmdsim.watch(until="stp"):
        step(X)


def test_a_prediction_that_fails_does_not_stop_the_code(monkeypatch, capsys):
    monkeypatch.setattr("spmdsim._util.limits.OPS", 0)
    with spmdsim.watch(quiet=True) as plans:
        total = jnp.sum(X, 0)
    assert np.asarray(total)[0] == 8 and not plans and "Not predicted: The program has over" in capsys.readouterr().err
