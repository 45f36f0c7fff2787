"""HLO from before partitioning, and folders of dumps."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from cli_kit import python
from jax import lax
from jax.sharding import PartitionSpec as P

import spmdsim

grid = On(x=2, y=4)


def step(x, layers):
    def layer(h, w):
        return grid.pin(jnp.tanh(h @ w), "x", "y"), None

    h = lax.scan(layer, x, layers)[0]
    turned = jax.shard_map(lambda a: lax.psum(a, "y"), mesh=grid.mesh, in_specs=P("x", "y"), out_specs=P("x"))(h)
    return lax.top_k(turned, 2)[0], (h * jnp.array([*range(32)], "float32")).sum(0)


LOWERED = jax.jit(step).lower(grid.arg((8, 32), "x"), grid.arg((3, 32, 32), None, "y"))


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    LOWERED.compile({"xla_dump_to": str(folder), "xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True})
    return folder


@pytest.fixture(scope="module")
def text(dump):
    return next(dump.glob("*before_optimizations.txt")).read_text()


def moved(program):
    return [(c.kind, c.shape, c.groups, c.count) for c in spmdsim.predict(program).collectives]


@pytest.mark.parametrize("name", ["*before_optimizations.txt", "*before_optimizations.hlo.pb", "the folder"])
def test_a_dump_gives_the_collectives_of_its_lowered(dump, name):
    assert moved(next(dump.glob(name), dump)) == moved(LOWERED) != []


def test_one_in_a_log_keeps_the_users_lines_and_axes(text):
    plan = spmdsim.predict("".join(f"[rank0]: {line}\n" for line in text.splitlines()))
    lines = [[(c.source.file, c.source.line, c.axes) for c in p.collectives] for p in (plan, spmdsim.predict(LOWERED))]
    assert lines[0] == lines[1]


def test_one_that_is_cut_short_has_a_caveat(text):
    plan = spmdsim.predict(text[: re.search(r" while\(.*\n.{20}", text).end()])
    assert plan.collectives
    assert "cut short" in str(plan.caveats)


def test_shardings_that_only_count_devices():
    """As PyTorch/XLA writes them, with no mesh and no number of partitions."""
    plan = spmdsim.predict(
        """HloModule SyncTensorsGraph.4
        ENTRY %SyncTensorsGraph.4 (p0.1: f32[8,16], p1.2: f32[16,4]) -> (f32[8,4]) {
          %p0.1 = f32[8,16]{1,0} parameter(0), sharding={devices=[1,4]0,1,2,3}
          %p1.2 = f32[16,4]{1,0} parameter(1), sharding={devices=[4,1]0,1,2,3}
          %dot.3 = f32[8,4]{1,0} dot(%p0.1, %p1.2), lhs_contracting_dims={1}, rhs_contracting_dims={0}
          ROOT %tuple.4 = (f32[8,4]{1,0}) tuple(%dot.3)
        }"""
    )
    assert [(c.kind, c.group_size) for c in plan.collectives] == [("all_reduce", 4)]
    assert plan.verify()


def test_bad_hlo_names_the_cause(dump, text):
    with pytest.raises(spmdsim.Error, match="already partitioned"):
        spmdsim.predict(next(dump.glob("*after_optimizations.txt")))
    with pytest.raises(spmdsim.Error, match=r"damaged or from a newer XLA: line \d+"):
        spmdsim.predict(text.replace(" tanh(", " tanh_of_the_future("))


SCRIPT = """
import sys, jax, jax.numpy as jnp
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("a",)), jax.P("a"))
x = jax.device_put(jnp.ones((8, 4)), rows)
def total(x): return x.sum(0)
def turn(x): return jnp.roll(x, 1, 0)
for name in sys.argv[1:]:
    jax.jit(globals()[name])(x)
"""


def test_a_folder_that_jax_dumped(tmp_path):
    for folder, names in {"one": ["total"], "two": ["total", "turn"]}.items():
        python("-c", SCRIPT, *names, folder=tmp_path, JAX_DUMP_IR_TO=folder, JAX_NUM_CPU_DEVICES="4")
    assert spmdsim.predict(tmp_path / "one").collectives.counts() == {"all_reduce": 1}
    with pytest.raises(spmdsim.Error, match=r"(?s)holds 2 programs.*jit_turn"):
        spmdsim.predict(tmp_path / "two")
    with pytest.raises(spmdsim.Error, match="JAX_DUMP_IR_TO"):
        spmdsim.predict(Path(__file__).parent)


def test_a_step_with_a_private_name_or_in_a_subfolder_is_not_passed_over(tmp_path):
    script = SCRIPT.replace("def turn", "def _normal").replace(
        "for name", "x.sum(0)\nfor name"
    )  # JAX has a _normal too.
    flags = "--xla_dump_to=hlo --xla_dump_hlo_to_subfolder"
    python("-c", script, "_normal", folder=tmp_path, JAX_DUMP_IR_TO="ir", XLA_FLAGS=flags, JAX_NUM_CPU_DEVICES="4")
    assert spmdsim.predict(tmp_path / "ir").name == spmdsim.predict(tmp_path / "hlo").name == "_normal"
    assert spmdsim.observe(tmp_path / "ir").collectives.counts() == {"collective_permute": 1}
    assert spmdsim.observe(tmp_path / "hlo", module="_normal").collectives.counts() == {"collective_permute": 1}
    with pytest.raises(spmdsim.InputError, match="several programs"):
        spmdsim.observe(tmp_path / "hlo")


@pytest.mark.parametrize("out", [None, grid.named("x")], ids=["a donor", "an alias"])
def test_donation_survives_in_text_and_in_a_proto(out):
    state = [grid.arg((64, 64), "x")] * 3
    lowered = jax.jit(lambda ws, b: [w + b for w in ws], donate_argnums=0, out_shardings=out).lower(state, state[0])
    for hlo in lowered.as_text("hlo"), lowered.compiler_ir("hlo").as_serialized_hlo_module_proto():
        assert spmdsim.predict(hlo).memory.donated_bytes == spmdsim.predict(lowered).memory.donated_bytes > 0


@pytest.mark.parametrize("name", ["*before_optimizations.txt", "*before_optimizations.hlo.pb", "the folder"])
def test_what_is_predicted_can_be_compared_and_diffed(dump, name):
    program = next(dump.glob(name), dump)
    assert spmdsim.compare(program, numbers=False).collectives_agree
    if program != dump:
        assert not spmdsim.diff(program, LOWERED)


def test_no_check_passes_on_a_module_that_is_cut_short(text, tmp_path):
    plan = spmdsim.predict(cut := text[: re.search(r"(?s)ENTRY .*?parameter\(1\)[^\n]*\n", text).end()])
    plan.save(tmp_path / "plan.json")
    assert not plan.collectives and spmdsim.diff(plan, plan) and spmdsim.diff(tmp_path / "plan.json", plan)
    assert plan.verify().status == spmdsim.compare(cut).status == "inconclusive"
    for of in "xla", "prediction":
        with pytest.raises(AssertionError, match="cut short"):
            spmdsim.testing.assert_no_collectives(cut, of=of)


def test_a_broadcast_that_expands_a_dimension_is_not_folded_twice(tmp_path):
    lowered = jax.jit(lambda ids: grid.pin(jax.nn.one_hot(ids, 8), None, "x")).lower(
        grid.arg((8, 4), "x", dtype="int32")
    )
    lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_text": True})

    def layout_ops(program):
        return re.findall(r"stablehlo\.(reshape|broadcast_in_dim).*-> (\S+)", spmdsim.predict(program).annotated)

    assert layout_ops(next(tmp_path.glob("*before_optimizations.txt"))) == layout_ops(lowered) != []
