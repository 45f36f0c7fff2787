"""[tool.spmdsim] in a project's pyproject.toml."""

import jax
import pytest
from plan_kit import MESH, X, put, sums

import spmdsim
from spmdsim._util.settings import Settings, settings


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the table, and works in a folder below it that has another tool's file."""
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/pyproject.toml").write_text("[tool.other\n")
    monkeypatch.chdir(tmp_path / "inner")
    return lambda text: (tmp_path / "pyproject.toml").write_text(f"[tool.spmdsim]\n{text}\n")


def test_the_nearest_table_is_read_as_it_is_now(project, tmp_path):
    assert settings() == Settings()
    project('target = "chips/ours.toml"\nskip = "pin"')
    assert (settings().target, settings().skip) == (str(tmp_path / "chips/ours.toml"), ("pin",))
    project('platform = "GPU"')
    assert (settings().platform, settings().target) == ("gpu", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('platfrom = "gpu"', "unknown field `platfrom`"),
        ('platform = "h100"', "Choose from cpu, gpu, tpu"),
        ("skip = [1]", "list of names"),
        ("target = 8", "a name in quotes"),
        ("target = h100", "not valid TOML"),
        ('allow = ["pading"]', "No finding is called 'pading'"),
    ],
)
def test_a_slip_is_named_with_its_file(project, text, message):
    project(text)
    with pytest.raises(spmdsim.InputError, match=rf"pyproject\.toml.*{message}"):
        str(spmdsim.predict(sums, put(X, "x")))


def test_the_platform_stands_in_for_the_cpu(project):
    x, jitted = put(X, "x"), jax.jit(sums)
    project('target = "h100"')
    for program in (jitted.lower(x), jitted.lower(x).as_text(), jax.export.export(jitted)(x)):
        assert "GPU" in spmdsim.predict(program).xla
    assert "CPU" in spmdsim.predict(sums, x, platform="cpu").xla
    assert "TPU" in spmdsim.predict(jitted.trace(x).lower(lowering_platforms=("tpu",))).xla
    project('target = "h100"\nplatform = "tpu"')
    assert "TPU" in spmdsim.predict(sums, x).xla


def test_helpers_are_skipped_and_findings_allowed(project):
    def turn(x):
        return jax.lax.with_sharding_constraint(x * 2, jax.NamedSharding(MESH, jax.P("y")))

    def model(x):
        return turn(x)

    plan = spmdsim.predict(model, put(X, None, "x"))
    inner, outer = (f"test_settings.py:{f.__code__.co_firstlineno + 1}" for f in (turn, model))
    assert inner in str(plan) and "last-resort" in str(plan)
    project('skip = ["turn"]\nallow = ["last-resort"]')
    assert outer in str(plan) and "last-resort" not in str(plan) and not plan.findings


def test_the_target_stands_in_for_the_default(project):
    project('target = "h200"')
    plan = spmdsim.predict(sums, put(X, "x", "y"))
    assert (plan.cost().target.name, plan.cost("tpu-v5e").target.name) == ("h200", "tpu-v5e")
