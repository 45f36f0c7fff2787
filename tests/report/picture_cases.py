"""The plans that the tests of pictures and reports share."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim

HOSTILE = "</script><b>"


def mesh_of(**axes):
    return AbstractMesh(tuple(axes.values()), tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def array(mesh, shape, *spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


@functools.cache
def roll():
    return spmdsim.predict(lambda x: jnp.roll(x, 1), array(mesh_of(x=12), (24,), "x", dtype=jnp.int32))


@functools.cache
def stencil():
    def heat(u):
        vertical = jnp.roll(u, 1, axis=0) + jnp.roll(u, -1, axis=0)
        horizontal = jnp.roll(u, 1, axis=1) + jnp.roll(u, -1, axis=1)
        return u + 0.2 * (vertical + horizontal - 4 * u)

    return spmdsim.predict(heat, array(mesh_of(x=2, y=4), (8, 8), "x", "y"))


@functools.cache
def model(layers=12, data=2, tensor=4):
    """The gradient of a stack of MLPs, with FSDP and tensor parallelism."""
    mesh = mesh_of(data=data, model=tensor)

    def loss(weights, x):
        for i, w in enumerate(weights):
            with jax.named_scope(f"layer{i}"):
                hidden = jnp.tanh(x @ w["up"])
                x = jax.lax.with_sharding_constraint(x + hidden @ w["down"], NamedSharding(mesh, P("data")))
        return jnp.sum(x * x)

    layer = {"up": array(mesh, (256, 1024), "data", "model"), "down": array(mesh, (1024, 256), "model", "data")}
    return spmdsim.predict(jax.grad(loss), [layer] * layers, array(mesh, (4096, 256), "data"))


@functools.cache
def wrapped():
    """A scanned step for a GPU, too large for one, whose constraints are made by a helper."""
    mesh = mesh_of(data=2, model=4)

    def pin(x, *spec):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    def layer(x, w):
        with jax.named_scope("mlp"):
            hidden = pin(x @ w["up"], "data", "model")
            return x + jnp.tanh(hidden) @ w["down"], None

    def loss(weights, x):
        return jnp.sum(jax.lax.scan(layer, x, weights)[0] ** 2)

    weights = {"up": array(mesh, (6, 4096, 32768), None, "data", "model")}
    weights["down"] = array(mesh, (6, 32768, 4096), None, "model", "data")
    step = jax.jit(jax.grad(loss), out_shardings=jax.tree.map(lambda w: w.sharding, weights))
    return spmdsim.predict(step, weights, array(mesh, (2**20, 4096), "data"), platform="gpu")


@functools.cache
def rewritten():
    """The GPU's later passes merge two all-reduces, make a reduce-scatter of one, and remove one."""
    mesh = mesh_of(x=4)

    def f(a, b, c, d):
        total = a @ b + c @ d
        scattered = jax.lax.with_sharding_constraint(a @ d, NamedSharding(mesh, P("x")))
        add = functools.partial(jax.lax.psum, axis_name="x")
        ones = jax.shard_map(add, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(jnp.ones(8))
        return jnp.tanh(total), scattered, ones

    left, right = array(mesh, (64, 4096), None, "x"), array(mesh, (4096, 64), "x")
    return spmdsim.predict(f, left, right, left, right, platform="gpu")


@functools.cache
def wasteful(pinned=True):
    """For a GPU, with a constraint that is a mistake."""
    mesh = mesh_of(x=8)

    def f(w, x):
        hidden = jnp.tanh(x @ w)
        if pinned:
            hidden = jax.lax.with_sharding_constraint(hidden, NamedSharding(mesh, P()))
        return jax.lax.with_sharding_constraint(hidden @ w, NamedSharding(mesh, P("x")))

    return spmdsim.predict(f, array(mesh, (4096, 4096)), array(mesh, (65536, 4096), "x"), platform="gpu")


@functools.cache
def many():
    """More collectives than the report's table has on a page."""

    def shifts(x):
        for _ in range(330):
            x = jax.lax.ppermute(x, "x", [(0, 1), (1, 0)])
        return x

    mesh = mesh_of(x=2)
    return spmdsim.predict(jax.shard_map(shifts, mesh=mesh, in_specs=P("x"), out_specs=P("x")), array(mesh, (4,), "x"))


@functools.cache
def awkward():
    """A loop, a branch, a shard_map, an unused argument, a constant result and a result that must be resharded."""
    mesh = mesh_of(x=2, y=2)

    def f(a, unused):
        a = jax.lax.fori_loop(0, 3, lambda _, a: a + a.T, a)
        a = jax.lax.cond(a.sum() > 0, lambda a: jnp.roll(a, 1, 0), lambda a: a, a)
        total = jax.shard_map(lambda s: jax.lax.psum(s, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())(a)
        return total, a * 2, jnp.ones(3)

    whole = NamedSharding(mesh, P())
    return spmdsim.predict(jax.jit(f, out_shardings=whole, keep_unused=True), *[array(mesh, (4, 4), "x")] * 2)


@functools.cache
def hostile():
    """Markup wherever a user can put text, and a finding."""
    mesh = mesh_of(x=2, y=4)

    def f(params):
        with jax.named_scope(HOSTILE):
            moved = params["<img src=x onerror=alert(1)>$\\frac$"] * 2  # </script><b><!--<script>
            return jax.lax.with_sharding_constraint(moved, NamedSharding(mesh, P(None, "y")))

    f.__name__ = "<b>title"
    return spmdsim.predict(f, {"<img src=x onerror=alert(1)>$\\frac$": array(mesh, (2048, 2048), "x")})


@functools.cache
def unsharded():
    return spmdsim.predict(lambda x: x, jax.ShapeDtypeStruct((), jnp.float32))
