"""A reason holds the shardings of its reshard, and those that users have pickled still open."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest

from spmdsim.records.reason import Reason
from spmdsim.records.sharded_type import tiled_type
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.tiling import Tiling

PICKLED = Path(__file__).parent / "pickled"
MODEL = runpy.run_path(str(PICKLED / "model.py"))


@pytest.fixture(scope="module")
def plan():
    return MODEL["predicted"]()


@pytest.fixture
def why(plan):
    return next(c.why for c in plan.collectives if c.why.last_resort)


@pytest.mark.parametrize("protocol", [0, 4])
def test_what_the_first_release_pickled_opens_whole(protocol, plan):
    collectives, findings = pickle.loads((PICKLED / f"protocol-{protocol}.pickle").read_bytes())
    assert MODEL["printed"](collectives, findings).split() == (PICKLED / "expected.txt").read_text().split()
    assert collectives == plan.collectives
    assert [c.why for c in collectives] == [c.why for c in plan.collectives]
    assert plan.explain(collectives[0]) == plan.explain(plan.collectives[0])


def test_a_reason_holds_the_shardings_that_it_prints(why):
    mesh = Mesh({"x": 2, "y": 4})
    assert [end.sharding for end in why.ends] == [Sharding.of(mesh, "x", None), Sharding.of(mesh, None, "y")]
    assert (why.before, why.after) == ("f32[16@x,16]", "f32[16,16@y]")
    assert type(why.before) is str


def test_a_reason_that_was_pickled_alone_opens():
    pickled = b"\x80\x02cspmdsim.records.collective\nReason\nU\x06gatherU\x03add\x86\x81}U\x06passesU\x05hoist\x85sb."
    assert pickle.loads(pickled) == Reason("gather", "add", passes=("hoist",))


def test_later_passes_are_named_once_and_in_order(why):
    later = why.after_pass("hoist").after_pass("combine").after_pass("hoist")
    assert str(later) == f"{why} Later passes: hoist, combine."
    assert later != why and why.passes == ()
    for same in (copy.deepcopy(later), *(pickle.loads(pickle.dumps(later, protocol)) for protocol in (0, 5))):
        assert (same, same.ends, same.passes) == (later, why.ends, ("hoist", "combine"))


def test_tiles_are_told_by_their_axes_or_else_counted():
    mesh = Mesh({"y": 4})
    halves = tiled_type("f32", (2, 8), Tiling.in_order((2, 2)), mesh)
    backwards = tiled_type("f32", (8,), Tiling.in_order((4,)).reverse([0]), mesh)
    alone = tiled_type("f32", (8,), Tiling.on_device(1, 1, 4), mesh)
    assert list(map(str, (halves, backwards, alone))) == ["f32[2@y:(1)2,8@y:(2)2]", "f32[8/4]", "f32[8] on device 1"]
    assert halves.axes and backwards.axes is None and alone.axes is None
