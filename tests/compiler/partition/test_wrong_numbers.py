"""A plan warns of wrong numbers, at the line, just when the installed XLA computes them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from partition_kit import On, without_xla
from test_convolution_channels import conv
from test_dots import einsum
from test_windows import gradient, max_pool, sum_pool

import spmdsim

pytestmark = without_xla("It is XLA's numbers that are compared, and its collectives may differ with them.")

ring, grid, cube = On(a=4), On(x=2, y=4), On(x=2, y=2, z=2)


def depthwise(x, k):
    return lax.conv_general_dilated(x, ring.pin(k, None, "a"), (1,), "VALID", feature_group_count=4)


def two_pools(x):
    return sum_pool(x := x - 9), max_pool(x)


def lookup_in_groups():
    on, numbers = On(x=4, y=2, z=2), lax.GatherDimensionNumbers((1,), (0, 1), (0, 1))

    def f(t, i):
        return on.pin(lax.gather(t, i, numbers, (1, 1, 16), mode="promise_in_bounds"), ("z", "x"), "y")

    ids = np.array([[2 * n + 1, n] for n in range(8)], "int32")
    return f, on.arg((16, 8, 16), "x", None, "z"), jax.device_put(ids, on.named(("y", "z")))


def uneven_scatter(t, i, u):
    return grid.pin(t.at[grid.pin(i, "y")].add(grid.pin(grid.pin(u, "y") + 1, "y"), mode="promise_in_bounds"))


def explicit(f, *shapes_and_specs, **axes):
    devices = np.array(jax.devices()[: np.prod([*axes.values()])]).reshape(*axes.values())
    mesh = Mesh(devices, tuple(axes), (AxisType.Explicit,) * len(axes))
    with jax.set_mesh(mesh):
        args = [jax.ShapeDtypeStruct(*type, sharding=NamedSharding(mesh, spec)) for *type, spec in shapes_and_specs]
        return (jax.jit(f).lower(*args),)


def reshard_parts(a, b):
    parts = jnp.einsum("ik,kj->ij", a, b, out_sharding=P("x", None, unreduced={"u"}))
    return jax.sharding.reshard(jax.sharding.reshard(parts, P("y", None, unreduced={"u"})), P("y"))


def embedding_loss(table, ids, weights):
    table = jax.sharding.reshard(table, P("model", None, reduced={"data"}))
    return (table.at[ids].get(out_sharding=P("data", "model", None)) * weights).sum()


SQUARE, BATCH = ((8, 8), "float32"), P("data", "model")
CASES = {
    "an unaligned operand": lambda: einsum(On(x=3, y=2, z=2), "b k@y i@z, b@x k j@z -> b i@y j@z", b=6),
    "a sum's tiles": lambda: einsum(cube, "i@xz k@y, k@y j@z -> i@xz j@y"),
    "an output head's gradient": lambda: einsum(On(x=2, y=2, z=2, t=2), "i@xyz k@t, j@z k@t -> i@xyz j@t"),
    "a sum's batch": lambda: einsum(On(x=4, y=2), "b@y i k@x, b@y k@x j -> b@x i j", b=8),
    "an ordinary sum": lambda: einsum(grid, "i@x k@y, k@y j -> i@x j@y"),
    "feature groups": lambda: (conv(ring, None, "a", groups=2), ring.arg((2, 8, 16)), ring.arg((8, 4, 1), "a")),
    "batch groups": lambda: (gradient(depthwise, 1), ring.arg((1, 4, 8)), ring.arg((4, 1, 3))),
    "copies of an image": lambda: (
        gradient(conv(grid, None, None, "y"), 1),
        grid.arg((2, 2, 16), None, None, "y"),
        grid.arg((4, 2, 3)),
    ),
    "a pool's gradient": lambda: (gradient(max_pool), ring.arg((16,), "a")),
    "a pool's gradient without overlap": lambda: (gradient(lambda x: max_pool(x, 2, 2)), ring.arg((16,), "a")),
    "two pools": lambda: (two_pools, ring.arg((16,), "a")),
    "an initial value": lambda: (lambda x: lax.reduce(x, 5.0, lax.add, (0,)), ring.arg((16,), "a")),
    "an ordinary total": lambda: explicit(jnp.sum, (*SQUARE, P("x")), x=4),
    "a start to clamp": lambda: (
        lambda x, u: lax.dynamic_update_slice(ring.pin(x, "a"), u, [12]),
        ring.arg((14,)),
        ring.arg((3,)),
    ),
    "a start beyond the end": lambda: (
        lambda x, u: lax.dynamic_update_slice(x, u, [16]),
        ring.arg((16,), "a"),
        ring.arg((1,)),
    ),
    "masks of a lookup": lookup_in_groups,
    "a scatter's padding": lambda: (uneven_scatter, grid.arg((12, 8)), np.arange(7, dtype="int32"), grid.arg((7, 8))),
    "padding between elements": lambda: (
        lambda x: ring.pin(lax.pad(ring.pin(x, "a"), 0.0, [(3, 12, 1)]), "a"),
        ring.arg((2,)),
    ),
    "unreduced parts": lambda: explicit(reshard_parts, (*SQUARE, P("x", "u")), (*SQUARE, P("u")), x=2, u=2, y=2),
    "an unreduced table": lambda: explicit(
        jax.grad(embedding_loss),
        ((16, 8), "float32", P("model")),
        ((4, 8), "int32", BATCH),
        ((4, 8, 8), "float32", BATCH),
        data=2,
        model=4,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_plan_warns_just_when_xla_is_wrong(name):
    program, *args = CASES[name]()
    comparison = spmdsim.compare(program, *args)
    warnings = [caveat for caveat in comparison.plan.caveats if "wrong numbers" in caveat.message]
    assert comparison.blame in (None, "xla") and not comparison.failure, comparison
    assert bool(warnings) == (comparison.blame == "xla"), (comparison, warnings)
    assert all(caveat.source.file.endswith(".py") for caveat in warnings)
