"""What the terminal says when there is a target."""

import io
import re

import jax
import picture_cases as cases
import pytest

import spmdsim
from spmdsim._util.terminal import Printable
from spmdsim.cli import colour
from spmdsim.cli.main import main
from spmdsim.records.units import format_bytes, format_seconds


def many_mistakes():
    """Nine lines with a finding each, in a scope with a long name."""
    mesh = cases.mesh_of(x=8)
    names = {"jax": jax, "rows": jax.NamedSharding(mesh, jax.P("x"))}
    line = "    x = jax.debug.callback(print, x) or jax.lax.with_sharding_constraint(x @ w, rows)\n"
    head = "@jax.named_scope('a_long_name/' * 9)\ndef f(w, x):\n"
    exec(compile(f"{head}{line * 9}    return x", "model.py", "exec"), names)
    return spmdsim.predict(names["f"], cases.array(mesh, (4096, 4096)), cases.array(mesh, (65536, 4096), "x"))


@pytest.mark.parametrize("case", [cases.wasteful, cases.wrapped, cases.model, cases.unsharded, many_mistakes])
def test_the_answer_comes_first_and_fits_one_screen(case):
    plan = case()
    lines, cost = plan.overview("h100").splitlines(), plan.cost("h100")
    labels = [line.split()[0] for line in lines[: lines.index("")] if not line.startswith(" ")]
    assert labels == ["step", "memory", "bound", "change"]
    assert lines[0].startswith(f"step    {format_seconds(cost.step_seconds)}")
    assert ("DOES NOT FIT" in lines[1]) != cost.fits
    assert format_bytes(cost.peak_memory) in " ".join(lines[1:3])
    assert max(map(len, lines)) <= 100
    assert len(lines) <= 42


def test_a_line_has_its_computation_and_its_waiting_and_the_finding_is_told():
    told, cost = cases.wasteful().overview("h100"), cases.wasteful().cost("h100")
    assert re.search(r"^bound   waiting for collectives \d+%, mostly all_gather over x; computation", told, re.M)
    assert re.search(rf"{format_seconds(cost.exposed_seconds)}  picture_cases.py:\d+ +all_gather over x", told)
    assert "bf16" not in told and "f32 dot_general" in told
    assert f"! {cases.wasteful().findings[0]}" in told


def test_full_leaves_out_no_line_and_no_finding():
    plan = many_mistakes()
    brief, full = plan.overview("h100"), plan.overview("h100", full=True)
    assert brief.count("Fix: ") < full.count("Fix: ") == 9
    assert "more findings" in brief and "cheaper lines" in brief
    assert len(re.findall(r"^ *\S+ \w?s +\d+% .* model.py:\d+", full, re.M)) == 9


@pytest.mark.parametrize(("flags", "has_table"), [([], False), (["--full"], True), (["--kind", "all_gather"], True)])
def test_the_command_lists_collectives_only_when_asked(flags, has_table, tmp_path, capsys):
    cases.wasteful().save(tmp_path)
    assert main(["predict", str(tmp_path / "0-input.mlir"), "--target", "h100", *flags]) == 0
    told = capsys.readouterr().out
    assert told.startswith("step    ") and "Fix: " in told
    assert ("by kind: all_gather" in told) == has_table == ("--full adds" not in told)


def test_a_terminal_gets_colour_and_the_same_words(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    terminal, pipe, told = Terminal(), io.StringIO(), cases.wrapped().overview("h100") + "[bold]\x1b[2J\n"
    for stream in (terminal, pipe):
        colour.show(told, Printable(stream))
    assert "\x1b[1;31mDOES NOT FIT" in terminal.getvalue()
    assert re.sub("\x1b\\[[\\d;]+m", "", terminal.getvalue()) == pipe.getvalue()
    assert "\x1b" not in pipe.getvalue()


@pytest.mark.parametrize(("rows", "waits"), [(8, True), (8192, False)])
def test_a_matmul_of_few_rows_is_bound_by_memory(rows, waits):
    x, w = (jax.ShapeDtypeStruct((n, 8192), "bfloat16") for n in (rows, 8192))
    told = spmdsim.predict(jax.numpy.dot, x, w).overview("h100")
    assert "mostly matmuls" in told and ("matmuls that wait for the chip's memory" in told) == waits


def test_a_step_that_does_not_fit_is_told_about_memory_first():
    x = jax.ShapeDtypeStruct((1 << 17, 1 << 17), "float32")
    told = spmdsim.predict(lambda x: x @ x, x).overview("h100")
    assert "change  To fit, use more devices" in told
    assert re.search(r"What else is large:\n  \w+, \d+% of the peak", told)
