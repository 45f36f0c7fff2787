"""A dry run loses nothing, and leaves nothing behind."""

import contextlib
import gzip
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from os import remove as remove_by_name
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import spmdsim
from spmdsim.watching.dry_run import sandbox


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.read_bytes() if path.is_file() else None, path.lstat().st_mode)
        for path in sorted(folder.rglob("*"))
    }


def fill(folder):
    (folder / "run/old").mkdir(parents=True)
    for name in ("log.txt", "run/latest.pkl", "run/old/weights"):
        (folder / name).write_text(name)
    (folder / "shortcut").symlink_to("run")
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "real"))
    before = contents(Path.cwd())
    yield Path.cwd()
    assert contents(tmp_path / "real") == before


def dry(**options):
    return spmdsim.watch(dry_run=True, target="h100", devices=16, **options)


def large():
    return jnp.ones((1 << 18, 1 << 18), device=jax.NamedSharding(jax.make_mesh((16,), "a"), jax.P("a")))


def busy_with_files():
    """Everything that it sees on the way."""
    with open("log.txt", "a") as log:
        log.write(" and more")
    os.makedirs("run/new/deep")
    with tempfile.NamedTemporaryFile("w", dir="run", delete=False) as file:
        file.write("fresh")
    os.replace(file.name, "shortcut/latest.pkl")
    shutil.copy2("log.txt", "run/new/deep/copy")
    os.rename("run/old", "run/older")
    os.symlink("new", "run/newest")
    Path("run/newest/note").write_text("through a link")
    os.chmod("log.txt", 0o600)
    with open("run/older/weights") as moved, contextlib.chdir("run/new/deep"):
        assert os.getcwd().endswith(("real/run/new/deep", "other/run/new/deep")) and moved.read()
        assert "shortcut" in [entry.name for entry in os.scandir("../../..")] and os.path.islink("../../../shortcut")
    with gzip.open("run/new/packed.gz", "wt") as packed, tarfile.open("run/all.tar", "w") as archive:
        packed.write("packed")
        archive.add("log.txt")
    with contextlib.closing(sqlite3.connect("run/metrics.db")) as database:
        database.execute("create table losses (step)")
    seen = [sorted((root, sorted(names), sorted(files)) for root, names, files in os.walk("run"))]
    seen += [Path(name).read_text() for name in ("log.txt", "run/latest.pkl", "run/older/weights", "run/new/note")]
    shutil.rmtree("run/older")
    os.remove("log.txt")
    for wrong in (
        lambda: os.remove("log.txt"),
        lambda: os.rmdir("run"),
        lambda: os.mkdir("run"),
        lambda: Path("no/file").touch(),
    ):
        with pytest.raises(OSError) as caught:
            wrong()
        seen.append(caught.value.errno)
    return [*seen, sorted(os.listdir()), sorted(map(str, Path("run").glob("*"))), os.path.exists("run/old/weights")]


def test_the_script_sees_what_a_real_run_would(folder, tmp_path, capsys):
    with dry():
        seen = busy_with_files()
    with contextlib.chdir(fill(tmp_path / "other")):
        assert seen == busy_with_files()
    said = capsys.readouterr().out
    assert "run/latest.pkl" in said and "Held back removing run/old, log.txt." in said


def test_placeholders_are_saved_in_no_room(folder):
    with dry(quiet=True):
        x = large()
        with open("run/latest.pkl", "wb") as file:
            pickle.dump([x, jax.device_get(x), np.asarray(x, "float64")], file, protocol=5)
        np.savez("run/all.npz", x=x, shard=x.addressable_data(0))
        jnp.save("run/one.npy", x)
        assert max(path.stat().st_size for path in Path("run").iterdir()) < 10_000
        assert [each.shape for each in pickle.loads(Path("run/latest.pkl").read_bytes())] == [x.shape] * 3
        with np.load("run/all.npz") as saved:
            assert {saved["x"].shape, jnp.load("run/one.npy").shape, np.load("run/one.npy", "r").shape} == {x.shape}


def test_an_open_file_keeps_its_mode(folder):
    with dry(quiet=True), open("log.txt") as file:
        os.fchmod(file.fileno(), 0o600)


def test_flax_and_orbax_neither_save_nor_remove(tmp_path, capsys):
    ocp, flax = (pytest.importorskip(name, exc_type=ImportError) for name in ("orbax.checkpoint", "flax.serialization"))
    options, state = ocp.CheckpointManagerOptions(max_to_keep=1), {"step": jnp.array(7), "w": jnp.zeros((512, 512))}
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(7, args=ocp.args.StandardSave(state))
    before = contents(tmp_path)
    with dry(), ocp.CheckpointManager(tmp_path, options=options) as manager:
        shapes = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), jax.devices()[0]), state)
        restored = manager.restore(7, args=ocp.args.StandardRestore(shapes))
        assert int(restored["step"]) == 7 and restored["w"].shape == (512, 512)
        assert manager.save(8, args=ocp.args.StandardSave({"w": large()}))
        ocp.StandardCheckpointer().save(tmp_path / "7", {"w": large()}, force=True)
        packed = flax.to_bytes({"w": large()})
        assert len(packed) < 1000 and flax.from_bytes({"w": None}, packed)["w"].shape == large().shape
    assert contents(tmp_path) == before and f"{tmp_path / '8'}" in capsys.readouterr().out


def test_orbax_restores_what_the_script_has_saved(folder):
    ocp = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    with dry(quiet=True), ocp.CheckpointManager(folder / "new") as manager:
        state, device = {"step": jnp.array(7), "key": jax.random.key(0), "w": large()}, jax.devices()[0]
        used = device.memory_stats()["bytes_in_use"]
        manager.save(7, args=ocp.args.Composite(state=ocp.args.StandardSave(state), data=ocp.args.JsonSave({"at": 5})))
        ocp.StandardCheckpointer().save(folder / "next", state)
        (folder / "next").rename(folder / "best")
        (folder / "best/config.json").write_text("{}")
        assert device.memory_stats()["bytes_in_use"] == used
        columns = state["w"].sharding.update(spec=jax.P(None, "a"))
        shapes = state | {"step": jnp.array(0), "w": jax.ShapeDtypeStruct(state["w"].shape, "f", sharding=columns)}
        state["w"].delete()
        best, last = ocp.StandardCheckpointer().restore(folder / "best", shapes), manager.restore(7)
        assert (int(best["step"]), best["w"].sharding, last.data) == (7, columns, {"at": 5})
        assert last.state["w"].sharding.spec == jax.P("a") and last.state["key"].dtype == state["key"].dtype


def test_flax_restores_what_the_script_has_saved(folder):
    checkpoints = pytest.importorskip("flax.training.checkpoints", exc_type=ImportError)
    with spmdsim.watch(dry_run=True, target="h100", devices=1, quiet=True):
        checkpoints.save_checkpoint(folder / "new", {"w": jnp.ones((1 << 15, 1 << 15)), "step": 5}, 5)
        restored = checkpoints.restore_checkpoint(folder / "new", None)
        assert (restored["w"].shape, restored["step"]) == ((1 << 15, 1 << 15), 5)


def test_what_passes_by_the_overlay_is_refused(folder):
    with dry(quiet=True), pytest.raises(PermissionError, match="dry run"):
        remove_by_name("log.txt")


def test_other_programs_can_change_nothing(folder):
    if not sandbox.Worker().do(lambda: sandbox.bind_this_thread(tempfile.gettempdir())):
        pytest.skip("this system has no Landlock")
    with dry(quiet=True):
        assert os.system("echo lost > log.txt") != 0
        assert subprocess.run(["rm", "-r", "run"], capture_output=True).returncode != 0
        assert subprocess.check_output([sys.executable, "-c", "print(open('log.txt').read())"]).strip() == b"log.txt"
