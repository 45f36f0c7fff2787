import io
import json
import os
import subprocess
import sys

import pytest
from plan_kit import X, put

import spmdsim
from spmdsim.cli.main import COMMANDS, main

SCRIPT = """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=12"
import jax, jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

print("setting up")
ring = NamedSharding(Mesh(jax.devices()[:12], ("ring",)), PartitionSpec("ring"))

@jax.jit
def roll(x):
    return jnp.roll(jax.lax.with_sharding_constraint(x, ring), 1)

def lowered():
    return roll.lower(jnp.arange(24))

def pair():
    return roll, [jnp.arange(24)]

def chatty():
    return lambda x: print("tracing") or roll(x), [jnp.arange(24)]

def broken():
    return roll.lower(jnp.arange(24), 1)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ring.py").write_text(SCRIPT)


def in_new_process(*argv):
    return subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=300)


def test_the_demo_needs_no_set_up():
    child = in_new_process("-m", "spmdsim", "demo")
    assert child.returncode == 0, child.stderr
    assert "collective_permute" in child.stdout and "all_reduce" in child.stdout
    assert str([23, *range(23)]) in child.stdout


def test_help_does_not_import_jax_and_prediction_does_not_import_matplotlib():
    program = """
import sys, contextlib
from spmdsim.cli.main import COMMANDS, main
for argv in (["--help"], *([name, "--help"] for name in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main(argv)
assert "jax" not in sys.modules
import spmdsim
spmdsim.predict("func.func @main() { return }")
assert not {"matplotlib", "networkx"} & set(sys.modules)
spmdsim.force_host_devices(3)  # too late if a back end has started
"""
    child = in_new_process("-c", program)
    assert child.returncode == 0, child.stderr
    assert all(f"usage: spmdsim {name}" in child.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", ["lowered", "pair"])
def test_predict_points_at_the_line_of_a_script(script, name, capsys):
    assert main(["predict", f"ring.py:{name}"]) == 0
    out = capsys.readouterr().out
    assert "collective_permute" in out and "ring.py:12" in out and "setting up" not in out


def test_a_saved_stage_can_be_piped_back_in(script, capsys, monkeypatch):
    assert main(["predict", "ring.py:lowered", "--save", "stages"]) == 0
    capsys.readouterr()
    with open("stages/0-input.mlir", "rb") as stage:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stage))
        assert main(["predict", "-", "--json"]) == 0
    assert [c["kind"] for c in json.loads(capsys.readouterr().out)["collectives"]] == ["collective_permute"]
    assert main(["verify", "stages/0-input.mlir"]) == 0


@pytest.mark.parametrize("command", ["predict", "verify"])
@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("missing.mlir", "There is no file missing.mlir"),
        ("ring.py", "ring.py:lowered"),
        ("ring.py:nothing", "does not define nothing"),
        ("ring.py:broken", "ring.py:24 raised TypeError"),
        ("ring.py:roll", "no arguments"),
        ("ring.py:ring", "not a program"),
        (".", "is a folder"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(script, command, program, message, capsys):
    assert main([command, program]) == 2
    out, err = capsys.readouterr()
    assert message in err and "Traceback" not in err and not out


def test_json_is_filtered_and_free_of_the_scripts_prints(script, capsys):
    for kind, count in (("collective_permute", 1), ("all_gather", 0)):
        assert main(["predict", "ring.py:chatty", "--json", "--kind", kind]) == 0
        assert len(json.loads(capsys.readouterr().out)["collectives"]) == count


@pytest.mark.parametrize(
    ("program", "hint"), [("A[I@x] -> A[I]", "needs a mesh"), ("ring.py::pair", "ring.py:lowered")]
)
def test_a_slip_in_the_program_gets_a_hint(program, hint, capsys):
    assert main(["explain", program]) == 2
    assert hint in capsys.readouterr().err


def test_one_script_does_not_reach_into_the_next(script, tmp_path, capsys):
    for folder, size in (("old", 24), ("new", 48)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ring_size.py").write_text(f"SIZE = {size}")
        (tmp_path / folder / "ring.py").write_text(SCRIPT.replace("24", "SIZE") + "from ring_size import SIZE")
    assert main(["diff", "old/ring.py:pair", "new/ring.py:pair", "--json"]) == 0
    assert not json.loads(capsys.readouterr().out)["same_program"]
    (tmp_path / "wide.py").write_text(SCRIPT + 'jax.config.update("jax_enable_x64", True); jax.set_mesh(ring.mesh)')
    assert main(["diff", "wide.py:pair", "ring.py:pair"]) == 1
    assert "i64[1]" in capsys.readouterr().out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_not_a_failed_check(monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["explain", "A[I@x] -> A[I]", "--mesh", "x=2"]) == 2
    assert "incomplete" in capsys.readouterr().err


def test_a_partitioned_stage_with_results_is_listed(tmp_path, capsys):
    spmdsim.predict(lambda x: x.T @ x, put(X, "y")).save(tmp_path)
    assert main(["predict", str(tmp_path / "2-partitioned.mlir")]) == 0 and "all_reduce" in capsys.readouterr().out
