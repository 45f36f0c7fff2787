import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On, training_step
from jax import lax
from jax.sharding import PartitionSpec as P

import spmdsim

line, grid = On(a=4), On(x=2, y=4)


def only(name, f, *args):
    (finding,) = spmdsim.predict(f, *args).findings
    assert finding.name == name
    return finding


def sent_by_xla(f, *args):
    """From XLA's own program, right after it is partitioned."""
    with tempfile.TemporaryDirectory() as folder:
        jax.jit(f).lower(*args).compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        (dump,) = Path(folder).glob("*after_*spmd-partitioning.*.txt")
        return spmdsim.observe(dump.read_text()).collectives.total_bytes


WELL_SHARDED = {
    "data parallel": ({"data": 8}, {"batch": "data"}),
    "fsdp": ({"data": 8}, {"batch": "data", "fsdp": "data"}),
    "tensor parallel": ({"model": 8}, {"tensor": "model"}),
    "fsdp and tensor parallel": ({"data": 2, "model": 4}, {"batch": "data", "fsdp": "data", "tensor": "model"}),
    "sequence parallel": ({"data": 2, "model": 4}, {"batch": "data", "tensor": "model", "sequence": "model"}),
    "fsdp with checkpoints": ({"data": 8}, {"batch": "data", "fsdp": "data", "checkpoint": True}),
}


@pytest.mark.parametrize("scale", [1, 64], ids=["small", "large"])
@pytest.mark.parametrize("name", WELL_SHARDED)
def test_a_well_sharded_model_has_none(name, scale):
    axes, layout = WELL_SHARDED[name]
    step, args = training_step(On(**axes), scale=scale, **layout)
    plan = spmdsim.predict(step, *args)
    assert plan.collectives
    assert plan.findings == []


# Situations that users have reported. Each test applies the fix as it is given, and XLA confirms the saving.


def test_the_best_of_each_row_is_found_shard_by_shard():
    scores = line.arg((16, 64), "a")

    def best(scores):
        return lax.top_k(scores, 2)

    def pinned(f):
        return lambda scores: [line.pin(part, "a") for part in f(scores)]

    finding = only("gather-then-slice", pinned(best), scores)
    mapped = eval(finding.fix.splitlines()[-1], {"jax": jax, "P": P, "mesh": line.mesh, "f": best})
    assert sent_by_xla(pinned(mapped), scores) == 0 < sent_by_xla(pinned(best), scores) == finding.bytes


def test_a_grouped_convolution_is_mapped_over_the_batch():
    args = line.arg((4, 4, 6, 6), "a"), line.arg((6, 2, 3, 3))

    def convolve(images, kernel):
        return lax.conv_general_dilated(images, kernel, (1, 1), "SAME", feature_group_count=2)

    finding = only("gather-then-slice", convolve, *args)
    mapped = eval(finding.fix.splitlines()[-1], {"jax": jax, "P": P, "mesh": line.mesh, "f": convolve})
    assert sent_by_xla(mapped, *args) < sent_by_xla(convolve, *args)


def test_an_argument_that_is_rematerialized_is_passed_as_it_is_wanted(capfd):
    def merge(cube):
        return grid.pin(jnp.sin(cube), None, None, ("x", "y"))

    cube = grid.arg((4, 6, 32), "y", "x")
    finding = only("last-resort", merge, cube)
    assert (finding.argument, finding.source.file) == ("cube", __file__)
    before = sent_by_xla(merge, cube)
    assert "Involuntary full rematerialization" in capfd.readouterr().err
    assert sent_by_xla(merge, grid.arg(cube.shape, *finding.specs[0])) < before


def test_an_inner_value_that_is_rematerialized_goes_in_steps(capfd):
    def merge(a, b, steps=(("y", "x"),)):
        x = a * b
        for spec in steps:
            x = grid.pin(x, *spec)
        return grid.pin(x, None, None, ("x", "y"))

    args = [grid.arg((4, 6, 32), "y", "x")] * 2
    finding = only("last-resort", merge, *args)
    after = sent_by_xla(lambda a, b: merge(a, b, finding.specs), *args)
    assert "rematerialization" not in capfd.readouterr().err
    assert after < sent_by_xla(merge, *args)


def test_a_block_written_across_shards_is_masked_in():
    args = line.arg((32, 8), "a"), line.arg((12, 5))

    def assign(x, block):
        return x.at[4:16, 2:7].set(block)

    def masked(x, block):
        names = {"jnp": jnp, "x": x, "block": block, "widths": ((4, 16), (2, 1))}
        exec(only("gather-then-slice", assign, *args).fix.splitlines()[-1], names)
        return names["x"]

    assert sent_by_xla(masked, *args) < sent_by_xla(assign, *args)
    x, block = jnp.zeros((32, 8)), jnp.arange(60.0).reshape(12, 5)
    assert (masked(x, block) == assign(x, block)).all()


def test_a_running_sum_moves_its_sharding_to_the_batch():
    def positions(mask):
        return jnp.cumsum(mask, 1)

    mask = line.arg((8, 32), None, "a", dtype=jnp.int32)
    finding = only("gather-then-slice", positions, mask)
    assert (finding.argument, finding.specs) == ("mask", (("a", None),))
    assert sent_by_xla(positions, line.arg(mask.shape, *finding.specs[0], dtype=jnp.int32)) < sent_by_xla(
        positions, mask
    )


def test_layers_sharded_along_a_scan_are_gathered_once():
    args = line.arg((4, 8), "a"), line.arg((8, 8, 8), "a")

    def run(h, layers):
        return lax.scan(lambda h, w: (jnp.sin(h @ w), None), h, layers)[0]

    finding = only("loop-invariant", run, *args)
    assert "layers" in finding.message
    after = sent_by_xla(lambda h, layers: run(h, line.pin(layers, *finding.specs[0])), *args)
    assert sent_by_xla(run, *args) == finding.bytes == 8 * after


# The other findings.


def test_a_fix_within_device_groups_names_all_of_the_arrays_axes():
    def accumulate(w, batches):
        return lax.map(lambda batch: grid.pin(batch @ w, "x", "y"), batches)

    finding = only("loop-invariant", accumulate, grid.arg((8, 16), "x", "y"), grid.arg((5, 64, 8), None, "x"))
    assert "from f32[8@x,16@y] to f32[8,16@y]" in finding.message
    assert finding.specs == ((None, "y"),)


def test_a_collective_that_changes_with_the_loop_is_no_finding():
    def run(h, layers):
        return lax.scan(lambda h, w: (line.pin(h @ w, "a"), None), h, layers)[0]

    plan = spmdsim.predict(run, line.arg((64, 8), "a"), line.arg((3, 8, 8), None, "a"))
    assert plan.collectives[0].count == 3
    assert plan.findings == []


def test_there_and_back():
    def detour(a):
        return line.pin(jnp.exp(line.pin(a, None, "a")), "a")

    finding = only("round-trip", detour, line.arg((8, 8), "a"))
    assert [c.kind for c in finding.collectives] == ["all_to_all"] * 2
    assert finding.specs == (("a", None),)


def test_there_and_back_for_an_op_that_needs_it_is_no_finding():
    plan = spmdsim.predict(lambda a: line.pin(jnp.sort(line.pin(a, None, "a"), 0), "a"), line.arg((8, 8), "a"))
    assert len(plan.collectives) == 2
    assert plan.findings == []


def test_a_constraint_that_gathers_for_nothing():
    finding = only("gather-then-slice", lambda a: line.pin(line.pin(a) * 2, "a"), line.arg((8, 8), "a"))
    assert "change the constraint at test_findings.py" in finding.fix


def test_a_constraint_that_is_stamped_on_an_op_is_the_one_to_change():
    def gated(a, b):
        return lax.with_sharding_constraint(a * a, grid.named("x")) * b

    plan = spmdsim.predict(gated, *[grid.arg((8, 8), "x", "y")] * 2)
    written = f"the constraint at test_findings.py:{gated.__code__.co_firstlineno + 1}"
    assert plan.findings[0].fix == f"Keep it split: change {written} to P('x', 'y')."
    assert f"{written} leaves out @y" in plan.explain(0)


def test_a_matmul_that_an_axis_has_no_part_in():
    finding = only("replicated-compute", jnp.dot, grid.arg((1024, 512), "x"), grid.arg((512, 512)))
    assert "4 devices each do the same work" in finding.message
    assert finding.specs == (("x", "y"),)


def test_a_large_argument_that_every_device_holds():
    def lookup(table, ids):
        return table[ids]

    table, ids = line.arg((1 << 24, 256)), line.arg((64,), "a", dtype=jnp.int32)
    finding = only("replicated-value", lookup, table, ids)
    assert (finding.argument, finding.bytes) == ("table", 12 << 30)
    assert (
        spmdsim.predict(lookup, line.arg(table.shape, *finding.specs[0]), ids).findings.only("replicated-value") == []
    )


def test_padding():
    def heads(h):
        return jnp.tanh(line.pin(h, None, "a")).sum()

    finding = only("padding", heads, line.arg((1024, 5, 4096)))
    assert "4 does not divide 5" in finding.message
    assert "38%" in finding.message
    assert finding.specs == (("a", None, None),)


def test_an_output_that_no_sharding_reaches():
    def initialize(w):
        return {"w": w * 2, "moment": jnp.zeros_like(w)}

    w = grid.arg((4, 8), "x", "y")
    finding = only("replicated-output", initialize, w)
    assert "result['moment']" in finding.message
    for spec in finding.specs[0], ():
        shardings = {"w": None, "moment": grid.named(*spec)}
        assert spmdsim.predict(jax.jit(initialize, out_shardings=shardings), w).findings == []


def test_an_output_that_a_conflict_leaves_replicated_but_not_one_that_is_summed():
    only("replicated-output", jnp.add, grid.arg((8, 8), "x"), grid.arg((8, 8), "y"))
    assert spmdsim.predict(jnp.dot, grid.arg((8, 8), None, "y"), grid.arg((8, 8), "y")).findings == []


@pytest.fixture(scope="module")
def two_mistakes():
    def model(small, large):
        for i in range(3):
            with jax.named_scope(f"layer{i}"):
                small = line.pin(jnp.exp(line.pin(small, None, "a")), "a")
        return small, line.pin(jnp.cumsum(large, 0), "a")

    return spmdsim.predict(model, line.arg((512, 512), "a"), line.arg((4096, 1024), "a"))


def test_worst_first_with_layers_folded(two_mistakes):
    worst, *rest = two_mistakes.findings
    assert worst.name == "gather-then-slice"
    assert {f.name for f in rest} == {"round-trip"}
    assert len(rest) < sum(f.places for f in rest)
    assert json.loads(json.dumps(worst.to_json()))["line"] == worst.source.line


def test_allowing(two_mistakes):
    findings = two_mistakes.findings
    assert findings.allow("round-trip") == findings[:1] == findings.only("gather-then-slice@test_findings.py")
    assert findings.allow(findings[0].id) == findings[1:]
    assert findings.allow("gather-then-slice@other.py:1") == findings
    with pytest.raises(spmdsim.Error, match="Choose from last-resort"):
        findings.allow("roundtrip")


def test_allowing_by_a_comment():
    def running_sum(a):
        return line.pin(jnp.cumsum(a, 0), "a")  # spmdsim: allow gather-then-slice

    plan = spmdsim.predict(running_sum, line.arg((8, 8), "a"))
    assert plan.collectives
    assert plan.findings == []


def test_what_a_scan_stacks_is_one_finding_whose_fix_is_in_the_body():
    def stack(x, *spec):
        return lax.scan(lambda h, _: (jnp.sin(h), grid.pin(h, *spec)), x, length=64)[1].sum(0)

    x = grid.arg((1024, 1024), "x")
    (finding,) = spmdsim.predict(lambda x: stack(x, "x"), x).findings
    assert (finding.name, finding.specs) == ("replicated-value", ((("x", "y"), None),))
    assert not spmdsim.predict(lambda x: stack(x, *finding.specs[0]), x).findings


@pytest.mark.parametrize("axis", ["a:b", "a,b"])
def test_a_fix_names_an_axis_that_has_the_notations_punctuation(axis):
    on = On(**{axis: 2, "y": 4})
    finding = only("last-resort", lambda a: on.pin(a, None, "y") * 2, on.arg((16, 16), axis))
    assert finding.specs == ((None, "y"),)
