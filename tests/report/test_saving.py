"""Saving loses nothing of the user's."""

import os

import pytest
from plan_kit import JSON_1, SNAPSHOT_1, STAGE_1, summing_plan
from xla_kit import arg, gathers

import spmdsim


@pytest.fixture
def plan():
    return summing_plan()


@pytest.mark.parametrize("path", [None, 3, "", "a\0.json", "a" * 300])
def test_saving_to_what_is_no_path(plan, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(spmdsim.InputError):
        plan.save(path)
    assert not os.listdir()


def test_saving_respects_permissions(plan, tmp_path):
    path = tmp_path / "plan.json"
    path.touch()
    path.chmod(0o400)
    with pytest.raises(spmdsim.InputError, match="read-only"):
        plan.save(path)
    assert not path.read_text()
    path.chmod(0o600)
    plan.save(path)
    assert path.stat().st_mode & 0o777 == 0o600 and "all_reduce" in path.read_text()
    plan.save(f"{tmp_path}/stages.new/")
    assert len(os.listdir(tmp_path / "stages.new")) == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"learning_rate": 0.1}', "did not write it"),
        ("a.json", JSON_1.replace('"version": 1', '"version": 2'), "Upgrade spmdsim"),
        ("a.json", JSON_1[:-20], "damaged"),
        ("a.spmd", "my notes", "did not write it"),
        ("a.spmd", SNAPSHOT_1.replace("format: 1", "format: 3"), "Upgrade spmdsim"),
        ("a.spmd", SNAPSHOT_1[:-9], "damaged"),
        ("a.html", "<h1>My page</h1>", "did not write it"),
        ("2-partitioned.mlir", STAGE_1.partition("\n")[2], "did not write it"),
        ("2-partitioned.mlir", STAGE_1.replace("format 1", "format 2"), "Upgrade spmdsim"),
        ("2-partitioned.mlir", STAGE_1[:-40], "Correct it"),
    ],
    ids=lambda value: value[:20],
)
def test_saving_leaves_alone_what_it_did_not_write_or_cannot_read(name, text, message, tmp_path):
    (path := tmp_path / name).write_text(text)
    record = gathers() if name.endswith(".spmd") else spmdsim.predict(STAGE_1)
    with pytest.raises(spmdsim.InputError, match=f"(?s){name}.*{message}.*delete it first"):
        record.save(tmp_path if name.endswith(".mlir") else path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]


def test_saving_replaces_its_own_files(tmp_path):
    (tmp_path / "a.json").write_text(JSON_1)
    (tmp_path / "a.spmd").write_text(SNAPSHOT_1)
    (tmp_path / "2-partitioned.mlir").write_text(STAGE_1)
    plan = spmdsim.predict(lambda x: x.sum(), arg((8,), "x"))
    plan.save(tmp_path / "a.json")
    plan.save(tmp_path)
    gathers().save(tmp_path / "a.spmd")
    assert not spmdsim.diff(plan, tmp_path / "a.json") and not spmdsim.diff(gathers(), tmp_path / "a.spmd")
    assert spmdsim.predict(tmp_path / "2-partitioned.mlir").collectives == plan.collectives
