import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.cli.main import main


def build(data=1, model=8, batch=8):
    mesh = AbstractMesh((data, model), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    if batch % data:
        raise ValueError(f"a batch of {batch} does not divide")
    arrays = {(batch, 4096): P("data"), (4096, 16384): P(None, "model"), (16384, 4096): P("model")}
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, s)) for shape, s in arrays.items()]
    return lambda x, up, down: jax.nn.relu(x @ up) @ down, args


MESHES = spmdsim.mesh_shapes(8, "data", "model")


def test_the_meshes_of_a_device_count():
    assert [tuple(mesh.values()) for mesh in MESHES] == [(8, 1), (4, 2), (2, 4), (1, 8)]
    assert len(spmdsim.mesh_shapes(12, "a", "b", "c")) == 18


def test_those_that_fit_are_ranked_and_the_rest_say_why_not():
    ranked = spmdsim.sweep(build, [mesh | {"batch": 4} for mesh in MESHES], target="h100", memory_limit=100 << 20)
    assert [each.choice["model"] for each in ranked] == [8, 4]
    assert ranked[0].cost.step_seconds == spmdsim.predict(*flat(build(batch=4))).cost("h100").step_seconds
    too_large, failed = ranked.rest
    assert too_large.choice["model"] == 2 and "more memory" in too_large.reason
    assert failed.plan is None and "ValueError at test_sweep.py:" in failed.reason and "does not divide" in str(ranked)
    assert json.loads(json.dumps(ranked.to_json()))["rest"][1] == {"choice": failed.choice, "reason": failed.reason}
    ax = spmdsim.plots.sweep(ranked)
    assert [len(line.get_xdata()) for line in ax.lines if "fit" in line.get_label()] == [2, 1]


def flat(made):
    return made[0], *made[1]


def test_steps_of_different_sizes_compare_by_their_time_for_each_example():
    choices = {"batch": [8, 4096]}
    assert spmdsim.sweep(build, choices)[0].choice == {"batch": 8}
    assert spmdsim.sweep(build, choices, per="batch")[0].choice == {"batch": 4096}


@pytest.mark.parametrize(
    "options, words",
    [
        ({"choices": []}, "no choices"),
        ({"choices": [8, 16]}, "list of dicts"),
        ({"per": "tokens"}, "no positive number"),
        ({"target": "h1000"}, "h1000"),
        ({"memory_limit": -1}, "memory_limit"),
    ],
)
def test_what_would_fail_for_every_choice_fails_before_the_first(options, words):
    with pytest.raises(spmdsim.Error, match=words):
        spmdsim.sweep(lambda **_: pytest.fail("it was built"), **{"choices": MESHES} | options)


def test_the_command_ranks_draws_and_overwrites_only_its_own_picture(tmp_path, capsys):
    picture = tmp_path / "sweep.svg"
    command = ["sweep", f"{__file__}:build", "--vary", "model=2,8", "--vary", "batch=8", "--plot", str(picture)]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ranked"][0]["choice"] == {"model": 8, "batch": 8}
    assert main([*command, "--memory", "1MB"]) == 1
    picture.write_text("mine")
    assert main(command) == 2 and picture.read_text() == "mine"
