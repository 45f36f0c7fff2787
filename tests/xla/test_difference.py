import pickle
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from test_hlo_reader import loop
from xla_kit import XY, arg, gathers, named, pin

import spmdsim
from spmdsim.cli.main import main


def test_order_lines_and_reshapes_are_no_change():
    found = spmdsim.diff(gathers("f32[16,8]", "s32[4]"), gathers("s32[4]", "f32[128]", groups="{{7,6,5,4},{0,1,2,3}}"))
    assert not found
    assert "The collectives are the same." in str(found)


def test_added_removed_and_resized():
    found = spmdsim.diff(gathers("f32[16,8]", "f32[8]"), gathers("bf16[16,8]", "f32[8]", "f32[8]"))
    assert [(pair.before.dtype, pair.after.dtype) for pair in found.resized] == [("float32", "bfloat16")]
    assert [c.source.line for c in found.added] == [3]
    assert (found.bytes_before, found.bytes_after, found.bytes_change) == (408, 240, -168)
    assert re.search(r"~ all_gather bf16\[16,8\] over y \(was f32\[16,8\]\) +-192 B +a.py:1", str(found))

    moved = spmdsim.diff(gathers("f32[8]"), gathers("f32[8]", groups="[4,2]<=[2,4]T(1,0)"))
    assert ([c.axes for c in moved.removed], [c.axes for c in moved.added], moved.resized) == ([("y",)], [("x",)], [])


def test_observations_and_diffs_can_be_pickled():
    seen, found = pickle.loads(pickle.dumps((gathers("f32[8]"), spmdsim.diff(gathers(), gathers("f32[8]")))))
    assert spmdsim.diff(seen, gathers("f32[8]")).same_program
    assert found.added == seen.collectives


def test_a_longer_loop_is_a_resize():
    ((before, after),) = spmdsim.diff(loop(), loop(start=-2), mesh=XY).resized
    assert (before.count, after.count) == (10, 12)


def test_variants_side_by_side():
    def iterate(step):
        return spmdsim.predict(lambda x: lax.scan(lambda c, _: (step(c), None), x, length=5)[0], arg((8, 8), "x"))

    plans = {"divide": iterate(lambda c: 1 / c), "reciprocal": iterate(lax.reciprocal), "two": iterate(lambda c: 2 / c)}
    plans["centred"] = iterate(lambda c: c - c.sum(0))
    assert spmdsim.diff(plans["divide"], plans["reciprocal"]).same_program
    assert spmdsim.diff(plans["divide"], plans["two"]).same_program is False
    text = str(spmdsim.diff(plans))
    assert "divide and reciprocal are the same program" in text
    assert re.search(r"collectives +0 +0 +0 +1\n", text)
    assert re.search(r"  subtract +0 +0 +0 +1\n", text)
    assert text.count("5 iterations of") == 4
    assert "+ all_reduce f32[8] over x, 5 times" in text


def test_a_diff_folds_layers_and_keeps_the_costliest_rows():
    def model(xs, last):
        return [jax.named_call(lambda x: pin(2 * x), name=f"layer{i}")(x) for i, x in enumerate(xs)], last.sum(0)

    layers = [arg((8,), "x")] * 3 + [arg((2 * n,), "x") for n in range(5, 50)]
    found = spmdsim.diff(spmdsim.predict(model, layers, arg((8, 8))), spmdsim.predict(model, [], arg((8, 999), "x")))
    assert "+ all_reduce f32[999]" in str(found) and "... and" in str(found)
    found = spmdsim.diff(spmdsim.predict(model, layers[:3], arg((8, 8))), spmdsim.predict(model, [], arg((8, 8), "x")))
    assert re.search(r"- 3 × all_gather f32\[8\] over x +-48 B .*\(layer\{0..2\}\)", str(found))


def test_a_diff_names_the_caller_of_a_constraint():
    def whole(x):
        return pin(x)

    found = spmdsim.diff(spmdsim.predict(jnp.negative, arg((8,), "x")), spmdsim.predict(whole, arg((8,), "x")))
    assert f"called from test_difference.py:{whole.__code__.co_firstlineno + 1}" in str(found)
    assert "sharding constraint needs" in str(found)


def test_one_program_is_set_against_itself_on_two_platforms_or_with_a_flag(tmp_path, capsys):
    lowered = jax.jit(lambda x: pin(x.sum(0), "y")).lower(arg((8, 16), "y"))
    found = spmdsim.diff(lowered, platform="gpu")
    assert (found.removed.counts(), found.added.counts()) == ({"all_reduce": 1}, {"reduce_scatter": 1})
    assert not spmdsim.diff(lowered, platform=("cpu", "gpu"), stage="partitioned")

    (path := tmp_path / "sum.mlir").write_text(lowered.as_text(debug_info=True))
    assert main(["diff", str(path), "--platform", "cpu,gpu"]) == 1
    assert capsys.readouterr().out == f"{found}\n"
    assert main(["diff", str(path), "--platform=gpu", "--flag=xla_disable_hlo_passes=reduce-scatter-creator"]) == 1
    assert "- reduce_scatter" in capsys.readouterr().out
    spmdsim.predict(lowered, platform="gpu").optimized().save(saved := tmp_path / "gpu.json")
    assert main(["diff", str(saved), str(path)]) == 0
    assert main(["diff", str(path), str(path), "--platform", "cpu,gpu"]) == 2


def test_only_arrays_that_belong_together_are_paired(tmp_path):
    def pairs(before, after):
        return sorted((old.shape, new.shape) for old, new in spmdsim.diff(before, after).resized)

    before = gathers("f32[16,8]", "f32[64,32]", "f32[4,4]")
    before.save(snapshot := tmp_path / "a.spmd")
    after = gathers("bf16[64,32]", "bf16[16,8]", "s32[0]", "f32[24,24]")
    assert pairs(before, after) == pairs(snapshot, after) == [((16, 8), (16, 8)), ((64, 32), (64, 32))]
    assert pairs(snapshot, gathers("f32[128,32]", "f32[32,8]")) == [((16, 8), (32, 8)), ((64, 32), (128, 32))]


@pytest.mark.needs_gpu_compiler
def test_each_array_of_a_combined_collective_has_its_own_line():
    def step(a, b):
        first = pin(jnp.sin(a).sum(0), "y")
        return first, pin(jnp.cos(b).sum(0), "y")

    def layers(x, v, w):
        x = pin(x @ v, "y")
        return pin(x @ w, "y")

    for f, shapes in (step, [(8, 16), (8, 32)]), (layers, [(512, 16), (16, 32), (32, 8)]):
        seen = spmdsim.observe(f, *(arg(shape, "y") for shape in shapes), platform="gpu", stage="final")
        assert len(re.findall(r" (?:all-gather|reduce-scatter)\(", seen.hlo)) == 1
        assert sorted(c.source.line - f.__code__.co_firstlineno for c in seen.collectives) == [1, 2]


@pytest.mark.needs_gpu_compiler
def test_a_ragged_all_to_all_sends_no_more_than_it_is_given(tmp_path):
    def dispatch(x):
        starts = jnp.arange(4, dtype="int32") * 2
        return lax.ragged_all_to_all(x, jnp.zeros((64, 8)), starts, *[jnp.full(4, 2, "int32")] * 3, axis_name="y")

    f = jax.shard_map(dispatch, mesh=named().mesh, in_specs=jax.P("y"), out_specs=jax.P("y"), check_vma=False)
    plan, seen = (how(f, arg((32, 8), "y"), platform="gpu") for how in (spmdsim.predict, spmdsim.observe))
    assert plan.collectives.total_bytes == seen.collectives.total_bytes == 8 * 8 * 4 * 3 // 4
    for name in "a.json", "a.spmd":
        seen.save(tmp_path / name)
        assert not spmdsim.diff(tmp_path / name, plan)
        assert spmdsim.diff(tmp_path / name, spmdsim.predict(f, arg((64, 8), "y"), platform="gpu")).resized
