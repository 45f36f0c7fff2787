"""The kinds of waste that people meet. Each program is written with its mistake, and with the remedy that is given."""

import functools

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jax import lax
from jax.sharding import PartitionSpec as P

import spmdsim

on, grid = On(a=8), On(pod=2, data=4)
BF16 = jnp.bfloat16


def loss(weights, x, layer=lambda h, w: on.pin(jnp.tanh(h @ w), "a")):
    for w in weights:
        x = layer(x, w)
    return jnp.mean(x**2)


def whole_gradients(mended):
    step = jax.jit(jax.grad(loss), out_shardings=on.named("a") if mended else None)
    return step, [on.arg((4096, 4096), "a")] * 2, on.arg((16384, 4096), "a")


def dropped_axis(mended):
    rows = ("pod", "data") if mended else "data"

    def f(x, up, down):
        return grid.pin(jnp.tanh(grid.pin(x, rows) @ up) @ down, rows).sum()

    return f, grid.arg((65536, 1024), ("pod", "data")), grid.arg((1024, 4096)), grid.arg((4096, 1024))


def moved_weights(mended):
    spec = ("a",) if mended else (None, "a")

    def f(tokens, experts):
        return on.pin(on.pin(jnp.einsum("ebm,emh->ebh", on.pin(tokens, *spec), experts), *spec), None, "a")

    return f, on.arg((8, 1024, 4096), None, "a"), on.arg((8, 4096, 8192), "a")


def late_cast(mended):
    def f(x, w):
        gather = functools.partial(lax.all_gather, axis_name="a", tiled=True)
        return x @ (gather(w.astype(BF16)) if mended else gather(w).astype(BF16))

    return on.manual(f, P("a"), P("a")), on.arg((8192, 4096), "a", dtype=BF16), on.arg((4096, 8192), "a")


def kept_gather(mended):
    def layer(h, w):
        return on.pin(jnp.tanh(h @ on.pin(w)), "a")

    layer = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable) if mended else layer
    step = jax.jit(jax.grad(lambda weights, x: loss(weights, x, layer)), out_shardings=on.named("a"))
    return step, [on.arg((16384, 16384), "a")] * 16, on.arg((32768, 16384), "a")


def sum_in_loop(mended):
    def scattered(x):
        return lax.psum_scatter(x, "a", tiled=True)

    def inside(xs):
        def add(total, x):
            return total + (x.T @ x if mended else scattered(x.T @ x)), None

        total = lax.scan(add, jnp.zeros((512 if mended else 64, 512)), xs)[0]
        return scattered(total) if mended else total

    f = jax.shard_map(inside, mesh=on.mesh, in_specs=P(None, "a"), out_specs=P("a"), check_vma=False)
    return f, on.arg((32, 1024, 512), None, "a")


def random_bits(mended):
    def draw(seed):
        return on.pin(
            jax.random.uniform(jax.random.key(seed, impl="threefry2x32" if mended else "rbg"), (8192, 8192)), "a"
        )

    return draw, on.arg((), dtype=jnp.int32)


def gathered_vmap(mended):
    square = jax.shard_map(lambda x: x @ x.T @ x, mesh=grid.mesh, in_specs=P("data"), out_specs=P("data"))
    return jax.vmap(square, spmd_axis_name="pod" if mended else None), grid.arg((16, 4096, 1024), "pod", "data")


def indexed_write(mended):
    def f(table, slots, values):
        if mended:
            return on.pin(jax.vmap(lambda row, i, v: row.at[i].set(v))(table, slots, values), "a")
        return on.pin(table.at[jnp.arange(64)[:, None], slots].set(values), "a")

    return f, on.arg((64, 8192, 8), "a"), on.arg((64, 4096), "a", dtype=jnp.int32), on.arg((64, 4096, 8), "a")


def callback(mended):
    def f(x):
        jax.debug.callback(print, x.max() if mended else x)
        return x * 2

    return f, on.arg((8192, 8192), "a")


@pytest.mark.parametrize(
    ("name", "program", "remedy", "tried"),
    [
        ("replicated-output", whole_gradients, "out_shardings", True),
        ("dropped-axis", dropped_axis, "P(('pod', 'data'), None)", True),
        ("moved-weights", moved_weights, "P('a', None, None)", True),
        ("late-cast", late_cast, "astype(jnp.bfloat16)", True),
        ("kept-gather", kept_gather, "jax.checkpoint", False),
        ("sum-in-loop", sum_in_loop, "once, after it", False),
        ("random-bits", random_bits, "threefry2x32", False),
        ("gathered-vmap", gathered_vmap, "spmd_axis_name='pod'", False),
        ("indexed-write", indexed_write, "jax.vmap", False),
        ("callback", callback, "only what it needs", False),
    ],
)
def test_a_mistake_is_found_once_and_its_remedy_removes_it(name, program, remedy, tried):
    wrong, right = (spmdsim.predict(*program(mended)) for mended in (False, True))
    (finding,) = wrong.findings
    assert (finding.name, finding.tried) == (name, tried)
    assert remedy in finding.fix
    assert finding.saving.startswith("Tried" if tried else "Not tried")
    assert right.findings == []
    assert right.collectives.total_bytes < wrong.collectives.total_bytes or right.memory.peak < wrong.memory.peak


def test_what_the_targets_compiler_removes_is_not_reported():
    assert spmdsim.predict(*late_cast(False), platform="gpu").findings == []


def test_a_sum_is_still_in_its_loop_once_that_is_unrolled():
    plan = spmdsim.predict(*sum_in_loop(False), platform="gpu", compiler_options={"optimization_level": "O1"})
    assert [finding.name for finding in plan.findings] == ["sum-in-loop"]
    assert str(plan.optimized().findings) == str(plan.findings)


def test_what_is_too_small_to_matter_is_not_reported():
    def f(small, large):
        return on.pin(jnp.exp(on.pin(small, None, "a")), "a"), large @ large.T @ large

    small = on.arg((512, 512), "a")
    assert spmdsim.predict(f, small, on.arg((8, 8))).findings.only("round-trip")
    assert not spmdsim.predict(f, small, on.arg((8192, 8192))).findings.only("round-trip")


def test_a_generator_is_one_finding_however_many_lines_draw_from_it():
    def draw(seed):
        first, second = jax.random.split(jax.random.key(seed, impl="rbg"))
        square = on.pin(jax.random.uniform(first, (8192, 8192)), "a")
        return square, on.pin(jax.random.uniform(second, (16384, 4096)), "a")

    (finding,) = spmdsim.predict(draw, on.arg((), dtype=jnp.int32)).findings
    assert (finding.name, finding.places) == ("random-bits", 2)
