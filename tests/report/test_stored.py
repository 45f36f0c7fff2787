"""Snapshots, JSON records and stages: written, read back, and damaged."""

import json
import random
import re

import jax
import jax.numpy as jnp
import pytest
from plan_kit import JSON_1, SNAPSHOT_1, STAGE_1, STAGES_1
from test_hlo_reader import GATHER, TABLES, loop
from xla_kit import XY, abstract_mesh, arg, brief, gathers, hlo, pin

import spmdsim
from spmdsim.analysis.routes import parse_route, route
from spmdsim.report import stored
from spmdsim.sharding.mesh import Mesh


@pytest.mark.parametrize(
    "words",
    [
        "over y",
        "over (x,y:(2)2)",
        "among 0,3 1,2",
        "over y: ring -1",
        "over y: ring +2",
        "over x: shift +1",
        "over (x,y): 0>5 3>0",
    ],
)
def test_routes_read_back(words):
    mesh, pairwise = Mesh(XY), ": " in words
    kind = "collective_permute" if pairwise else "all_gather"
    assert route(spmdsim.Collective(kind, "float32", (1,), parse_route(words, pairwise, mesh)), mesh) == words


@pytest.fixture(scope="module")
def plan():
    return spmdsim.predict(lambda a, b: jnp.roll(pin(a @ b, None, "y"), 1, 1), arg((8, 8), "x", "y"), arg((8, 8), "y"))


def test_a_saved_plan_keeps_collectives_lines_and_reasons(plan, tmp_path):
    plan.save(path := tmp_path / "plan.json")
    back = stored.from_json(path.read_text(), "plan.json").collectives
    assert brief(back) == brief(plan.collectives) != []
    assert [(c.source, c.why, c.bytes) for c in back] == [(c.source, c.why, c.bytes) for c in plan.collectives]
    found = spmdsim.diff(path, plan)
    assert not found and found.same_program


def test_a_plan_for_many_devices_is_saved_small(tmp_path):
    sharding = jax.NamedSharding(abstract_mesh(8192), jax.P("a"))
    spmdsim.predict(lambda x: jnp.roll(x, 1), jax.ShapeDtypeStruct((16384,), "int32", sharding=sharding)).save(
        path := tmp_path / "plan.json"
    )
    assert [c["devices"] for c in json.loads(path.read_text())["collectives"]] == ["over a: ring +1"]


def test_a_stage_in_a_newer_format_is_refused():
    with pytest.raises(spmdsim.InputError, match=r"in format 2.*Upgrade spmdsim"):
        spmdsim.predict(STAGE_1.replace("format 1", "format 2"))


def test_a_snapshot_does_not_depend_on_order_or_lines(tmp_path):
    gathers("f32[8]", "s32[4]", "f32[8]").save(tmp_path / "a.spmd")
    gathers("s32[4]", "f32[8]", "f32[8]").save(tmp_path / "b.spmd")
    assert (tmp_path / "a.spmd").read_bytes() == (tmp_path / "b.spmd").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.spmd", SNAPSHOT_1), ("a.json", JSON_1)])
def test_files_saved_on_windows_read_the_same(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert not spmdsim.diff(tmp_path / name, text)
    assert spmdsim.diff(tmp_path / name, gathers()).removed


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.spmd", SNAPSHOT_1.replace("format: 1", "format: 3\nnew: thing"), "Upgrade spmdsim"),
        ("a.spmd", SNAPSHOT_1[: SNAPSHOT_1.index("1 x")], "should list 3 collectives, and lists 2"),
        ("a.spmd", SNAPSHOT_1.replace("over y", "over z"), "line 9: the mesh has no axis 'z'"),
        ("a.spmd", SNAPSHOT_1 + "<<<<<<< HEAD\n", "merge conflict"),
        ("a.spmd", "", "which format"),
        ("a.json", JSON_1.replace('"version": 1', '"version": 2'), "Upgrade spmdsim"),
        ("a.json", JSON_1[:-20], "damaged"),
        ("a.json", JSON_1.replace("[16, 8]", '["16"]'), r"Expected `int`.*shape"),
        ("a.json", '{"name": "something else"}', "not a saved plan"),
    ],
)
def test_a_bad_file_is_named(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(spmdsim.Error, match=f"{name}.*{message}"):
        spmdsim.diff(tmp_path / name, gathers())


def mutated(text, draw):
    parts = re.findall(r"\w+|\s+|.", text)
    odd = ["0", "-1", "9" * 30, "1e999", "null", "[]", "{", "}", "(", ")", '"', "\\", "\n", "\0", "²", "#", ""]
    for _ in range(draw.choice([1, 1, 2, 4])):
        i = draw.randrange(len(parts))
        parts[i : i + draw.choice([0, 1, 1, 1, 5])] = [draw.choice(draw.choice([odd, parts]))]
    return "".join(parts)


MESH_GROUPS = "mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'y':(1)2}, metadata={stack_frame_id=2}"


SAMPLES = {
    "a.spmd": SNAPSHOT_1,
    "a.json": JSON_1,
    "loop.hlo": loop(),
    "groups.hlo": hlo(GATHER.replace("[2,4]<=[8]", MESH_GROUPS), TABLES),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_gives_a_result_or_an_error(name, tmp_path):
    draw, path, outcomes = random.Random(name), tmp_path / name, set()
    for _ in range(200):
        path.write_text(mutated(SAMPLES[name], draw), encoding="utf-8")
        try:
            found = spmdsim.diff(path, SAMPLES[name])
        except spmdsim.Error:
            outcomes.add("error")
        else:
            outcomes.add("result")
            assert str(found) and found.side_by_side() and json.dumps(found.to_json())
    assert outcomes == {"result", "error"}


def test_a_record_or_a_folder_of_stages_is_told_from_a_program():
    for record in (JSON_1, SNAPSHOT_1):
        with pytest.raises(spmdsim.InputError, match="spmdsim diff"):
            spmdsim.predict(record)
    with pytest.raises(spmdsim.InputError, match="folder of stages"):
        spmdsim.observe(STAGES_1)
