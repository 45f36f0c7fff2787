import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from xla_kit import arg

import spmdsim
from spmdsim.xla import child

PLUGIN = ("-p", "spmdsim.pytest_plugin")
MODEL = """
import jax, numpy as np

def test_mlp(spmd):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("model",))
    def on(*spec):
        return jax.NamedSharding(mesh, jax.P(*spec))
    def mlp(x, w):
        x = jax.lax.with_sharding_constraint(x, on())
        return x @ w
    x = jax.ShapeDtypeStruct((4, 16), "float32", sharding=on(None, "model"))
    spmd.assert_snapshot(mlp, x, jax.ShapeDtypeStruct((16, 64), "float32"))
"""
CONSTRAINT = "        x = jax.lax.with_sharding_constraint(x, on())\n"


@pytest.fixture(autouse=True)
def one_child(pool, monkeypatch):
    """For the pytest sessions inside these tests too."""

    class Borrowed:
        in_use = pool.in_use

        def close(self):
            pass

    monkeypatch.setattr(child, "Pool", Borrowed)


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(spmdsim.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a test file is rewritten within the second
    # A session in this process forgets the modules that it imported, which JAX's cannot survive.
    spmdsim.predict(jnp.sum, arg((8,), "x"))
    return pytester


def test_a_snapshot_fails_readably_when_a_constraint_is_removed(project):
    project.makepyfile(test_model=MODEL)
    snapshot = project.path / "__spmd__" / "test_model" / "test_mlp.spmd"
    project.runpytest(*PLUGIN).stdout.fnmatch_lines(["*There is no snapshot*test_mlp.spmd yet*", "*--spmd-update*"])
    assert not snapshot.exists()
    project.runpytest(*PLUGIN, "--spmd-update").stdout.fnmatch_lines(["*spmdsim wrote 1 snapshot*", "*1 passed*"])
    assert f"of: xla\nstage: partitioned\njax: {jax.__version__}\n" in snapshot.read_text()

    recorded = snapshot.read_text().replace(jax.__version__, "0.9.0").replace("\n", "\r\n").encode("utf-8-sig")
    snapshot.write_bytes(recorded)
    project.makepyfile(
        test_model="# The code moves.\n" + MODEL.replace("def mlp", "def block").replace("(mlp", "(block")
    )
    project.runpytest(*PLUGIN).assert_outcomes(passed=1)

    project.makepyfile(test_model=MODEL.replace(CONSTRAINT, ""))
    result = project.runpytest(*PLUGIN)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "*The collectives differ from the snapshot*test_mlp.spmd",
            "*--- recorded: XLA's partitioned program (jax 0.9.0)",
            "*- all_gather f32[[]4,16[]] over model*-192 B",
            "*+ all_reduce f32[[]4,64[]] over model*+1.5 KiB*test_model.py:8",
            "*dot_general*",
            "*1 added, 1 removed. Each device sends 1.5 KiB instead of 192 B*",
        ]
    )
    assert snapshot.read_bytes() == recorded


@pytest.mark.parametrize(("text", "message"), [("format: 9\n", "*Upgrade spmdsim*"), ("format: 1\nof", "*damaged*")])
def test_an_unreadable_snapshot_is_never_overwritten(project, text, message):
    project.makepyfile(test_model=MODEL)
    (snapshot := project.path / "__spmd__" / "test_model" / "test_mlp.spmd").parent.mkdir(parents=True)
    snapshot.write_text(text)
    result = project.runpytest(*PLUGIN, "--spmd-update")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"E *test_mlp.spmd{message}"])
    assert snapshot.read_text() == text


def test_forced_devices_and_snapshots_under_xdist(project):
    project.makeini("[pytest]\nspmd_devices = 6")
    project.makeconftest("import os\nassert os.environ['JAX_NUM_CPU_DEVICES'] == '6'")
    project.makepyfile(
        test_ring="""
        import jax, pytest

        @pytest.mark.parametrize("label", ["a/b", "a:b"])
        def test_sum(spmd, label):
            mesh = jax.sharding.Mesh(jax.devices(), ("a",))
            x = jax.ShapeDtypeStruct((6,), "int32", sharding=jax.NamedSharding(mesh, jax.P("a")))
            spmd.assert_snapshot(lambda x: x.sum(), x, of="prediction")
        """
    )
    (unused := project.path / "__spmd__/test_ring/test_gone.spmd").parent.mkdir(parents=True)
    unused.write_text("format: 1\nof: xla\nstage: final\njax: unknown\ncollectives: 0\n")
    result = project.runpytest_subprocess(*PLUGIN, "-p", "xdist.plugin", "-n", "2", "--spmd-update", timeout=600)
    result.stdout.fnmatch_lines(["*spmdsim wrote 2 snapshots*", "*2 passed*"])
    result.stdout.fnmatch_lines(["*test_gone.spmd (removed)"])
    texts = [path.read_text() for path in (project.path / "__spmd__" / "test_ring").iterdir()]
    assert ["of: prediction" in text and "mesh: a=6" in text for text in texts] == [True, True]


def test_the_plugin_imports_nothing_heavy_until_it_is_used(project):
    project.makepyfile(
        """
        import os, sys

        def test_light():
            assert not {"jax", "numpy", "rich", "spmdsim.testing"} & set(sys.modules)
            assert os.environ["JAX_NUM_CPU_DEVICES"] == "3"
        """
    )
    project.runpytest_subprocess(*PLUGIN, "--spmd-devices", "3", timeout=600).assert_outcomes(passed=1)


@pytest.mark.parametrize(("count", "message"), [("many", "*must be a number*"), ("64", "*too late*")])
def test_devices_that_cannot_be_forced(project, count, message):
    project.runpytest(*PLUGIN, "--spmd-devices", count).stderr.fnmatch_lines([message])


SUMS = """
import jax, pytest
from xla_kit import arg

PLAN = __import__("spmdsim").predict(jax.numpy.sum, arg((8,), "x"))

def test_kept(spmd): spmd.assert_snapshot(PLAN)
def test_gone(spmd): spmd.assert_snapshot(PLAN)
def test_skipped(spmd): spmd.assert_snapshot(PLAN, name="first")
def test_changed(spmd): spmd.assert_snapshot(PLAN, name="old")
"""


def test_unused_snapshots_are_listed_and_removed_but_not_those_of_tests_that_did_not_run(project):
    def left():
        return sorted(str(path.relative_to(project.path / "__spmd__")) for path in project.path.rglob("*.spmd"))

    project.makepyfile(test_a=SUMS, test_b=SUMS)
    project.runpytest(*PLUGIN, "--spmd-update").stdout.no_fnmatch_line("*unused snapshot*")
    (project.path / "test_b.py").unlink()
    (project.path / "__spmd__/test_a/test_newer.spmd").write_text("format: 9\n")
    edited = SUMS.replace("def test_gone", "def gone").replace("old", "new")
    project.makepyfile(test_a=edited.replace("def test_skipped", "@pytest.mark.skip\ndef test_skipped"))
    everything = left()
    project.runpytest(*PLUGIN, "--spmd-update", "test_a.py::test_kept")
    project.runpytest(*PLUGIN, "-k", "kept").stdout.fnmatch_lines(["*found 2 unused*", "*test_gone.spmd"])
    assert left() == everything
    project.runpytest(*PLUGIN, "--spmd-update").stdout.fnmatch_lines(["*found 7 unused*", "*test_newer.spmd (left*"])
    assert left() == [f"test_a/test_{name}.spmd" for name in ("changed.new", "kept", "newer", "skipped.first")]


def test_the_settings_of_the_tests_project_apply_wherever_it_runs(project):
    project.makepyprojecttoml('[tool.spmdsim]\nplatform = "gpu"')
    project.makepyfile(
        test_sum="""
        import jax
        from xla_kit import arg

        def test_sum(spmd, monkeypatch):
            monkeypatch.chdir("/")
            spmd.assert_snapshot(jax.numpy.sum, arg((8,), "x"), of="prediction")
        """
    )
    project.runpytest(*PLUGIN, "--spmd-update").assert_outcomes(passed=1)
    assert "platform: gpu" in (project.path / "__spmd__/test_sum/test_sum.spmd").read_text()


PRELUDE = """
import os, unittest, jax, pytest, spmdsim
from xla_kit import arg

PLAN = spmdsim.predict(jax.numpy.sum, arg((8,), "x"))
LATER = "LATER" in os.environ
"""
SUBTESTS = """
def test_a(spmd, subtests):
    for name in "xy":
        with subtests.test(name):
            if LATER and name == "y": TROUBLE
            spmd.assert_snapshot(PLAN, name=name)
"""
DOCTEST = """
def step():
    '''
    >>> getfixture("spmd").assert_snapshot(PLAN)
    >>> getfixture("spmd").assert_snapshot(PLAN, name="gpu")
    '''
"""
STILL_IN_USE = {
    "skipped subtest": SUBTESTS.replace("TROUBLE", "pytest.skip()"),
    "failed subtest": SUBTESTS.replace("TROUBLE", "1 / 0"),
    "unittest's subtest": """
class TestA(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def checks(self, spmd): self.spmd = spmd
    def test_a(self):
        with self.subTest():
            if LATER: self.skipTest("no GPU")
            self.spmd.assert_snapshot(PLAN)
""",
    "failed teardown": """
@pytest.fixture
def afterwards(spmd):
    yield
    assert not LATER
    spmd.assert_snapshot(PLAN)
def test_a(afterwards): pass
""",
    "no parameters": """
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("platform", [] if LATER else ["gpu"])
def test_a(spmd, size, platform): spmd.assert_snapshot(PLAN)
""",
    "defined on some machines": """
if not LATER:
    def test_a(spmd): spmd.assert_snapshot(PLAN)
class TestB:
    __test__ = not LATER
    def test_b(self, spmd): spmd.assert_snapshot(PLAN)
""",
    "its own path": """
@pytest.mark.skipif(LATER, reason="no GPU")
def test_a(): spmdsim.testing.assert_snapshot(PLAN, path="__spmd__/test_model/mlp.spmd", update=True)
""",
}


def snapshots_after(project, *options):
    project.runpytest(*PLUGIN, "--spmd-update", *options)
    return sorted(path.stem for path in project.path.rglob("*.spmd"))


@pytest.mark.parametrize("case", STILL_IN_USE)
def test_update_keeps_the_snapshots_of_a_test_that_did_not_run_whole(project, monkeypatch, case):
    if "subtest" in case and not hasattr(pytest, "Subtests"):
        pytest.skip("needs pytest 9")
    project.makepyfile(test_model=PRELUDE + STILL_IN_USE[case])
    before = snapshots_after(project)
    monkeypatch.setenv("LATER", "1")
    assert snapshots_after(project) == before != []


def test_doctests_and_functions_of_one_file_do_not_remove_each_others_snapshots(project):
    function = "def test_a(spmd): spmd.assert_snapshot(PLAN)\n"
    project.makepyfile(test_model=PRELUDE + DOCTEST + function)
    project.maketxtfile(test_model=">>> 1\n1\n")
    everything = ["test_a", "test_model.step", "test_model.step.gpu"]
    assert snapshots_after(project, "--doctest-modules") == everything
    assert snapshots_after(project) == snapshots_after(project, "test_model.txt") == everything
    project.makepyfile(test_model=PRELUDE + DOCTEST.replace('"gpu")', '"gpu")  # doctest: +SKIP') + function)
    assert snapshots_after(project, "--doctest-modules") == everything
    project.makepyfile(test_model=PRELUDE + DOCTEST.replace("step", "walk") + function)
    assert snapshots_after(project, "--doctest-modules") == [name.replace("step", "walk") for name in everything]


def test_the_snapshots_of_a_dropped_parameter_and_a_moved_method_are_removed(project):
    tests = """
@pytest.mark.parametrize("size", [1, 2])
def test_a(spmd, size): spmd.assert_snapshot(PLAN)
class TestB:
    def test_b(self, spmd): spmd.assert_snapshot(PLAN)
"""
    project.makepyfile(test_model=PRELUDE + tests)
    assert snapshots_after(project) == ["TestB.test_b", "test_a[1]", "test_a[2]"]
    project.makepyfile(test_model=PRELUDE + tests.replace("1, 2", "1").replace("TestB", "TestC"))
    assert snapshots_after(project) == ["TestC.test_b", "test_a[1]"]
