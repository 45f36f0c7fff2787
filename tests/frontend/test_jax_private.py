"""JAX's private names are in one file, and a jax that will not do is told so."""

import ast
import io
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import spmdsim
from spmdsim._util import jax_version
from spmdsim.cli.main import main

PACKAGE = Path(spmdsim.__file__).parent
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
TREES = {file: tree for file, tree in TREES.items() if not file.startswith("watching/")}  # It patches JAX.
EXEMPT = {"frontend/jax_private.py", "frontend/startup.py", "frontend/unpack.py", "xla/worker.py"}
ALLOWED = {("runtime/pjrt.py", "jaxlib.xla_client.DeviceList")}
PYTHONS_OWN = {"_asdict", "_fields", "_getframe", "_is_owned", "_make", "_replace", "_run_exitfuncs", "_shutdown"}


def lowered():
    return jax.jit(lambda x: x + 1).lower(1.0)


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def foreign_names(tree, ours):
    """Attributes with an underscore that the package never defines, and imports of JAX's insides."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                if re.match("_[a-z]", name) and name not in ours:
                    yield name
            case ast.Import() | ast.ImportFrom():
                paths = (".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names)
                yield from (path for path in paths if re.match(r"jax(lib)?\b.*\._|jaxlib\.(?!mlir\b)", path))


def test_private_names_are_in_one_file():
    ours = PYTHONS_OWN.union(*map(defined, TREES.values()))
    found = {(file, name) for file, tree in TREES.items() for name in foreign_names(tree, ours)}
    assert {("frontend/jax_private.py", "_lowering"), ("frontend/unpack.py", "jaxlib._jax")} <= found
    assert {(file, name) for file, name in found if file not in EXEMPT} == ALLOWED


@pytest.mark.parametrize("name", ["_platforms", "kept_var_idx"])
def test_a_jax_that_lacks_a_name(name):
    program = lowered()
    del (vars(program._lowering) if name[0] == "_" else program._lowering.compile_args)[name]
    with pytest.raises(spmdsim.UnsupportedError, match=f"jax {jax.__version__} lacks .*{name}.*upgrade spmdsim"):
        spmdsim.predict(program)


def test_bytecode_is_not_blamed_for_a_jaxlib_that_lacks_a_name(tmp_path, monkeypatch):
    bytecode = io.BytesIO()
    lowered().compiler_ir().operation.write_bytecode(bytecode)
    (tmp_path / "jaxlib.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(spmdsim.UnsupportedError, match=r"lacks .*'_jax'.*upgrade spmdsim"):
        spmdsim.predict(bytecode.getvalue())


@pytest.mark.parametrize("version", ["0.4.30", "0.9.11", "0.10.1.dev20260101"])
def test_a_jax_that_is_too_old(version, monkeypatch, capsys):
    text = lowered().as_text()
    monkeypatch.setattr(jax, "__version__", version)
    message = f"needs jax {jax_version.OLDEST} or later, and this is jax {version}. Run `pip install --upgrade jax`"
    for call in (lambda: spmdsim.predict(text), lambda: spmdsim.execute(text), lambda: spmdsim.force_host_devices(2)):
        with pytest.raises(spmdsim.UnsupportedError, match=message):
            call()
    assert main(["demo"]) == 2 and message in capsys.readouterr().err


def test_a_jax_so_old_that_an_import_fails():
    script = """
import sys, jax, jaxlib.mlir.dialects
jax.__version__ = "0.4.30"
del jax.sharding.AxisType, jax.sharding.AbstractMesh, jaxlib.mlir.dialects.sdy
sys.modules["jaxlib.mlir.dialects.sdy"] = None
from spmdsim.cli.main import main
sys.exit(main(["predict", "model.mlir"]))
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert child.returncode == 2 and child.stderr.startswith("spmdsim predict: spmdsim needs jax")


def test_the_oldest_jax_is_the_one_that_pip_is_told():
    assert f'"jax>={jax_version.OLDEST}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8")
