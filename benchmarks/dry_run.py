"""A dry run of a 70B model on 256 H100s, against the time that JAX takes to trace and lower the same programs.

    python benchmarks/dry_run.py

The layers are unrolled, each with weights of its own, which is the dearer way to write a model. Both times are those of
a whole process, and the first includes the findings.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

LAYERS, WIDTH, DEVICES = 80, 8192, 256


def train(only_lower):
    import jax
    import jax.numpy as jnp
    import numpy as np

    sizes, names, auto = (DEVICES // 8, 8), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.sharding.AbstractMesh(sizes, names, auto) if only_lower else jax.make_mesh(sizes, names, auto)
    columns, rows, batch = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in (names, names[::-1], names[:1]))
    wide = WIDTH * 7 // 2
    shapes = dict.fromkeys("qo", (WIDTH, WIDTH)) | dict.fromkeys("kv", (WIDTH, WIDTH // 8))
    shapes |= {"gate": (WIDTH, wide), "up": (WIDTH, wide), "down": (wide, WIDTH)}
    shardings = [[{name: rows if name in ("o", "down") else columns for name in shapes}] * LAYERS] * 3

    def init(key):
        keys = iter(jax.random.split(key, LAYERS * len(shapes)))
        layers = [{name: jax.random.normal(next(keys), shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
        return [layers, *(jax.tree.map(jnp.zeros_like, layers) for _ in range(2))]

    def layer(x, w):
        h = jax.nn.standardize(x)
        q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, 128) for name in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        h = jax.nn.standardize(jax.lax.with_sharding_constraint(x, batch))
        return jax.lax.with_sharding_constraint(x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], batch)

    def loss(layers, scale):
        x = jnp.broadcast_to(scale[..., None].astype(jnp.bfloat16), (*scale.shape, WIDTH))
        for w in jax.tree.map(lambda w: w.astype(jnp.bfloat16), layers):
            x = jax.checkpoint(layer)(x, w)
        return jnp.square(x.astype(jnp.float32)).mean()

    def step(state, scale):
        value, grads = jax.value_and_grad(loss)(state[0], scale)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[1], grads)
        square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state[2], grads)
        return [jax.tree.map(lambda w, m, s: w - m * jax.lax.rsqrt(s), state[0], mean, square), mean, square], value

    init, step = (
        jax.jit(init, out_shardings=shardings),
        jax.jit(step, donate_argnums=0, out_shardings=(shardings, None)),
    )
    if only_lower:
        made = init.trace(jax.random.key(0)).lower(lowering_platforms=("cuda",))
        scale = jax.ShapeDtypeStruct((64, 4096), "float32", sharding=batch)
        step.trace(made.out_info, scale).lower(lowering_platforms=("cuda",))
        return
    state = init(jax.random.key(0))
    while True:
        state, value = step(state, jax.device_put(np.ones((64, 4096), "float32"), batch))
        assert np.isfinite(value)


def measured(*words):
    """Seconds of the processor and of the clock, and the peak in bytes."""
    start = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    assert status == 0
    return used.ru_utime + used.ru_stime, time.monotonic() - start, used.ru_maxrss * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["train", "lower"], help=argparse.SUPPRESS)
    part = parser.parse_args().part
    if part:
        train(part == "lower")
    else:
        dry_run = "-m", "spmdsim", "watch", "--dry-run", "--target", "h100", "--devices", DEVICES
        runs = {
            "tracing and lowering": measured(__file__, "--part", "lower"),
            "its dry run": measured(*dry_run, __file__, "--part", "train"),
            "a dry run of examples/llama.py": measured(*dry_run, Path(__file__).parents[1] / "examples/llama.py"),
        }
        for name, (busy, seconds, peak) in runs.items():
            print(f"{name:32}{busy:6.1f} s busy {seconds:6.1f} s in all {peak / 1e9:5.2f} GB")
        print(f"ratio {runs['its dry run'][0] / runs['tracing and lowering'][0]:.1f}")
