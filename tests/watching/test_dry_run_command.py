"""`spmdsim watch` ends a script when it should, and `spmdsim sweep` tries one for each choice."""

import json
import textwrap
from pathlib import Path

import pytest
from cli_kit import command

from spmdsim.cli.main import main

LLAMA = Path(__file__).parents[2] / "examples/llama.py"
START = """\
import sys, jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("a",)), jax.P("a"))
x = jax.device_put(np.ones((64, 8), "f"), rows)
jit = lambda f: jax.jit(lambda x: f(x))
"""


def watch(folder, body, *flags):
    (folder / "job.py").write_text(START + textwrap.dedent(body).lstrip())
    return command("watch", *flags, "job.py", folder=folder)


def test_the_readmes_example_gives_its_answer_and_keeps_the_checkpoint(tmp_path):
    (tmp_path / "checkpoint-0.pkl").write_text("trained")
    flags = "--dry-run", "--target", "h100", "--devices", 256, "--json", "--save", "step.json"
    done = command("watch", *flags, LLAMA, folder=tmp_path, TMPDIR=str(tmp_path))
    answer = json.loads(done.stdout)
    step = answer["programs"][0]
    assert (
        done.returncode == 0 and (answer["step"], step["name"]) == ("train_step", "train_step") and step["cost"]["fits"]
    )
    assert 256 * step["cost"]["flops"] == pytest.approx(8 * 70e9 * 256 * 4096, rel=0.1)  # with one recomputation
    assert "settled" in answer["ending"] and answer["held_back"] == {"writing": ["checkpoint-0.pkl"]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-0.pkl", "step.json"]
    assert (tmp_path / "checkpoint-0.pkl").read_text() == "trained"


def test_a_dry_run_guards_threads_exit_handlers_and_native_code_and_reports_a_failure(tmp_path):
    (tmp_path / "kept").write_text("trained")
    body = """
    import atexit, ctypes
    atexit.register(lambda: print("at exit", open("kept", "w").write("lost")))
    jit(jnp.sum)(x)
    print("native", ctypes.CDLL(None).unlink(b"kept") if sys.platform == "linux" else -1)
    raise ValueError("no data")
    """
    done = watch(tmp_path, body, "--dry-run", "--target", "h100")
    assert done.returncode == 1 and "at exit 4" in done.stdout and "Dry run on 4 × h100" in done.stdout
    assert "The script raised ValueError at job.py:10: no data." in done.stdout
    if "native -1" not in done.stdout:
        pytest.skip("this system has no Landlock")
    assert (tmp_path / "kept").read_text() == "trained"


def test_a_check_on_made_up_numbers_is_explained_and_no_step_is_no_pass(tmp_path):
    done = watch(tmp_path, "assert jnp.ones((1 << 16, 1 << 16)).std() < 0.5", "--dry-run", "--fail-on", "any")
    assert "It had read placeholders" in done.stdout and "--fail-on could not check a step" in done.stderr


def test_the_main_thread_goes_no_further_once_another_has_ended_the_run(tmp_path):
    body = """
    import os, threading, time
    threading.Thread(target=jit(jnp.sum), args=(x,)).start()
    out = os.dup(1)
    while not os.path.samestat(os.fstat(1), os.stat(os.devnull)):
        time.sleep(0.001)
    for _ in range(20):
        time.sleep(0.001)
    os.write(out, b"went on")
    """
    done = watch(tmp_path, body, "--dry-run", "--until", "<lambda>")
    assert "The step is <lambda>" in done.stdout and "went on" not in done.stdout


def test_a_line_tells_two_programs_of_one_name_apart_and_nothing_runs_afterwards(tmp_path):
    body = """
    import atexit, threading
    atexit.register(print, "at exit")
    def work():
        jit(jnp.max)(x)
        try:
            jit(lambda x: x.T @ x)(
                x + 1)
        finally:
            print("finally")
    threading.Thread(target=work).start()
    """
    done = watch(tmp_path, body, "--until", "job.py:12", "--save", "step.json")
    assert done.returncode == 0 and done.stdout.count("<lambda>, called at") == 2, done.stderr
    assert "finally" not in done.stdout and "at exit" not in done.stdout
    assert (
        "f32[8,8]" in (tmp_path / "step.json").read_text() or '"shape": [8, 8]' in (tmp_path / "step.json").read_text()
    )


@pytest.mark.parametrize(
    ("until", "last"), [("job.py:7", "step"), ("job.py:8", "step"), ("job.py:9", None), ("step", "step")]
)
def test_until_a_pmap_by_its_name_its_def_or_its_body_or_a_line_that_compiles_nothing(tmp_path, until, last):
    body = """
    import functools
    def step(a, scale):
        return jax.lax.psum(a, "i") * scale
    print("before")
    jax.pmap(functools.partial(step, scale=2), "i")(np.ones((4, 3)))
    print("after")
    """
    done = watch(tmp_path, body, "--until", until, "--json")
    assert [each["name"] for each in json.loads(done.stdout)["programs"]] == ([last] if last else [])
    assert done.returncode == 0 and "before" in done.stderr and "after" not in done.stderr


def test_a_real_run_that_asked_about_its_machine_is_told_of_the_dry_run(tmp_path):
    done = watch(
        tmp_path, "jit(jnp.sum)(x), jax.process_count(), x.device.mesh.devices[0].platform", "--target", "h100"
    )
    assert "At job.py:6 the script asked for its platform, which is cpu here and gpu on h100." in done.stdout
    assert "--dry-run" in done.stdout and "hosts" not in done.stdout


def test_a_sweep_over_a_script(tmp_path):
    flags = "--target", "h100", "--devices", 16, "--vary", "batch=16,64,3,5", "--tokens", "{batch}*128"
    sizes = "--layers", 2, "--width", 2048, "--length", 128, "--steps", 2
    done = command("sweep", *flags, LLAMA, *sizes, "--batch={batch}", folder=tmp_path)
    head, _, columns, first, second, _, failed, *_ = done.stdout.splitlines()
    assert done.returncode == 0 and "2 of 4 choices" in head and "tokens/s" in columns
    assert (first.split()[:2], second.split()[:2]) == (["1.", "64"], ["2.", "16"])
    assert failed.startswith("batch=3 (also batch=5): raised ") and " at llama.py:" in failed


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["sweep", "--vary", "tp=1,2", LLAMA, "--tp", "{tensor}"], "Nothing gives {tensor} a value"),
        (["sweep", "--vary", "tp=1,2", LLAMA], "Put {tp} among its arguments"),
        (["sweep", "--vary", "tp=1,2", "--tokens", "many", LLAMA, "--tp", "{tp}"], "not a number of tokens"),
        (["watch", "--dry-run", "--devices", "0", LLAMA], "positive whole number"),
        (["watch", Path(__file__).with_name("nnx_training.py"), "--dry-run"], "Put --dry-run before"),
        (["watch", "--until", f"{LLAMA}:100000", LLAMA], "There is no code at"),
    ],
)
def test_bad_flags_are_refused_before_the_script_runs(words, said, capsys):
    assert main([*map(str, words)]) == 2 and said in capsys.readouterr().err
