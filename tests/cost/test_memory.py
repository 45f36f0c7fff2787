import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On, training_step
from jax import lax

import spmdsim

KIB = 1024
on = On(x=4)
ROWS = on.arg((64, 16), "x")  # 1 KiB on each device
WIDE, BACK = on.arg((16, 64)), on.arg((64, 16))  # 4 KiB each, as is a device's part of ROWS @ WIDE


def peak(f, *args, **jit):
    return spmdsim.predict(jax.jit(f, **jit), *args).cost().peak_memory


def test_a_chain_of_elementwise_ops_needs_only_its_argument_and_result():
    assert peak(lambda a: jnp.exp(jnp.tanh(a) * 2 + 1), ROWS) == 2 * KIB


def test_a_donated_argument_is_overwritten():
    assert peak(lambda a: jnp.exp(jnp.tanh(a) * 2 + 1), ROWS, donate_argnums=0) == 1 * KIB


def test_an_mlp_holds_one_hidden_layer():
    """Arguments 1 + 4 + 4; the hidden layer 4, activated in place; the result 1."""
    assert peak(lambda a, up, down: jnp.tanh(a @ up) @ down, ROWS, WIDE, BACK) == 14 * KIB


def test_a_dead_value_makes_room():
    """Arguments 9; then 4, 4 + 1, 1 + 4 and 4 + 1: never both hidden layers."""
    assert peak(lambda a, up, down: jnp.tanh(jnp.tanh(a @ up) @ down @ up) @ down, ROWS, WIDE, BACK) == 14 * KIB


def test_a_gathered_weight_is_whole_while_it_is_used():
    """Arguments 1 + 1; the gathered weight 4; the result 4."""
    plan = spmdsim.predict(lambda a, w: on.pin(a @ on.pin(w), "x"), ROWS, on.arg((16, 64), "x"))
    assert plan.memory.peak == 10 * KIB
    assert [(live.name, live.bytes, live.kind) for live in plan.memory.largest] == [
        ("all_gather", 4 * KIB, "temporary"),
        ("dot_general", 4 * KIB, "result"),
        ("a", KIB, "argument"),
        ("w", KIB, "argument"),
    ]


def test_a_loop_holds_its_carry_and_one_trips_values():
    """Arguments 9; the hidden layer 4 and the carry 1, which the next takes over; a counter of 4 bytes."""

    def repeat(a, up, down):
        return lax.fori_loop(0, 9, lambda _, h: jnp.tanh(h @ up) @ down, a)

    assert peak(repeat, ROWS, WIDE, BACK) == 14 * KIB + 4


def test_a_carry_takes_no_room_between_its_last_use_and_its_next_value():
    """Arguments 9; the hidden layer 4 with its operand 1, or with its product 1; a counter. The wide carry is dead."""

    def repeat(a, up, down):
        def step(_, wide):
            return jnp.tanh(jnp.tanh(wide @ down) @ up) @ down @ up

        return lax.fori_loop(0, 9, step, a @ up).max(1)

    assert peak(repeat, ROWS, WIDE, BACK) < 15 * KIB


def test_a_returned_argument_is_copied_unless_donated():
    assert [peak(lambda a: a, ROWS, donate_argnums=donated) for donated in ((), 0)] == [2 * KIB, KIB]


def test_checkpointing_lowers_the_peak_and_the_values_named_add_up():
    saved, recomputed = (
        spmdsim.predict(step, *args).memory
        for step, args in (training_step(on, batch="x", layers=6, checkpoint=c) for c in (False, True))
    )
    assert recomputed.peak < 0.6 * saved.peak
    for memory in saved, recomputed:
        assert sum(live.bytes for live in memory.largest) + 8 * 12 == memory.peak == max(n for _, n in memory.timeline)


@pytest.mark.parametrize(
    "program",
    [
        training_step(On(data=2, model=4), batch="data", fsdp="data", tensor="model", layers=1),
        (jax.jit(lambda a, unused, flags: a.sum(0) * flags), (ROWS, WIDE, on.arg((16,), "x", dtype=bool))),
    ],
    ids=["several results", "one result"],
)
def test_argument_and_output_bytes_equal_xlas(program):
    lowered = program[0].lower(*program[1])
    ours, xla = spmdsim.predict(lowered).memory, lowered.compile().memory_analysis()
    assert (ours.argument_bytes, ours.output_bytes) == (xla.argument_size_in_bytes, xla.output_size_in_bytes)
    assert ours.donated_bytes == xla.alias_size_in_bytes


def test_a_model_that_does_not_fit_says_so():
    cost = spmdsim.predict(lambda w: w + 1, on.arg((1 << 16, 1 << 16))).cost("tpu-v5e")
    assert not cost.fits
    assert "DOES NOT FIT" in str(cost)


@pytest.mark.parametrize("dtype", ["int4", "uint2", "float4_e2m1fn", "bool"])
def test_narrow_elements_are_packed_as_xla_packs_them(dtype):
    lowered = jax.jit(lambda x: on.pin(x)).lower(on.arg((64, 64), "x", dtype=getattr(jnp, dtype)))
    plan, xla = spmdsim.predict(lowered), lowered.compile().memory_analysis()
    assert plan.memory.argument_bytes == xla.argument_size_in_bytes
    assert plan.collectives[0].result_bytes == xla.output_size_in_bytes
    assert plan.trace().bytes_sent[0] == plan.collectives.total_bytes


def test_the_timeline_goes_inside_a_loop():
    memory = spmdsim.predict(lambda x: lax.fori_loop(0, 3, lambda _, y: y @ x @ x, x), on.arg((64, 64))).memory
    assert [op.name for op, _ in memory.timeline].count("dot_general") == 2
    assert max(size for _, size in memory.timeline) == memory.peak


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_what_is_offloaded_takes_no_room(platform):
    host = on.named("x").with_memory_kind("pinned_host")
    step = jax.jit(lambda w, m: w + jax.device_put(m, on.named("x")), out_shardings=host)
    plan = spmdsim.predict(step, ROWS, jax.ShapeDtypeStruct(ROWS.shape, ROWS.dtype, sharding=host), platform=platform)
    cost = plan.cost()
    assert (cost.memory.argument_bytes, cost.memory.output_bytes) == (KIB, 0)
    assert cost.peak_memory <= 2 * KIB and cost.host_seconds > 0
    assert plan.run(jnp.ones(ROWS.shape), jnp.ones(ROWS.shape)).sharding.memory_kind == "pinned_host"


def test_the_peak_is_told_by_role_and_line():
    on = On(x=4)

    def loss(weights, h):
        for w in weights:
            h = on.pin(jnp.tanh(h @ on.pin(w)), "x")
        return h.sum()

    used = spmdsim.predict(jax.grad(loss), [on.arg((256, 256), "x")] * 4, on.arg((8192, 256), "x")).memory
    roles = used.by("role")
    assert {"argument", "saved for backward"} <= set(roles)
    assert "gathered" in spmdsim.predict(lambda w: on.pin(w) @ w, on.arg((256, 256), "x")).memory.by("role")
    assert sum(roles.values()) == pytest.approx(used.peak, rel=0.01)
    assert next(iter(used.by("line"))) == f"test_memory.py:{loss.__code__.co_firstlineno + 2}"


def test_overlap_takes_memory_only_where_the_chip_has_it(tmp_path):
    on = On(x=8)

    def layers(h, weights):
        for w in weights:
            h = on.pin(h @ on.pin(w), "x")
        return h

    plan = spmdsim.predict(layers, on.arg((8192, 4096), "x"), [on.arg((4096, 4096), "x")] * 4, platform="gpu")
    least, roomy = plan.optimized().memory.peak, plan.cost("h100").peak_memory
    (tmp_path / "small.toml").write_text(f'base = "h100"\n[chip]\nmemory = {least}')
    assert plan.cost(tmp_path / "small.toml").peak_memory == least < roomy


def test_a_loop_may_read_a_copy_of_a_transposed_argument():
    def f(h, stack):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w) @ w.T, None), h, stack.swapaxes(0, 1))[0]

    on = On(x=2)
    plan = spmdsim.predict(f, on.arg((4, 256), "x"), on.arg((256, 32, 128)), platform="gpu")
    is_copied = any("another layout" in live.name for live in plan.cost("h100").memory.largest)
    assert is_copied == (jax.__version_info__ < (0, 12, 1))


def test_a_loop_may_read_a_copy_of_a_stack_that_it_gathers_along_an_inner_dimension():
    on = On(x=2)

    def f(h, stack):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ on.pin(w)) @ on.pin(w).T, None), h, stack)[0]

    plan = spmdsim.predict(f, on.arg((4, 256), "x"), on.arg((32, 256, 128), None, None, "x"), platform="gpu")
    is_copied = any("another layout" in live.name for live in plan.cost("h100").memory.largest)
    assert is_copied == (jax.__version_info__ < (0, 12, 2))


def test_a_temporary_may_lie_in_the_buffer_of_a_result_that_is_not_made_yet():
    """Arguments 2 and the result 1. One temporary is alive at a time, and two while a product is made."""
    plan = spmdsim.predict(lambda h, w: h @ w @ w @ w, ROWS, on.arg((16, 16)), platform="gpu")
    assert plan.optimized().memory.peak == (4 if jax.__version_info__ < (0, 12, 2) else 5) * KIB
