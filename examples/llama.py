"""Trains a Llama of 70 billion weights with FSDP and tensor parallelism. It knows nothing of spmdsim.

spmdsim watch --dry-run --target h100 --devices 256 examples/llama.py
spmdsim sweep --target h100 --devices 256 --vary tp=1,2,4,8 --tokens 1048576 examples/llama.py --tp {tp}
"""

import argparse
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

parser = argparse.ArgumentParser()
sizes = {"tp": 2, "layers": 80, "width": 8192, "vocab": 128256, "batch": 256, "length": 4096, "steps": 100_000}
for flag, default in sizes.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
args = parser.parse_args()

jax.distributed.initialize()
auto = (jax.sharding.AxisType.Auto,) * 2
jax.set_mesh(jax.make_mesh((jax.device_count() // args.tp, args.tp), ("fsdp", "tp"), axis_types=auto))
ATTENTION = "cudnn" if jax.default_backend() == "gpu" else "xla"
L, D, F, KV = args.layers, args.width, args.width * 7 // 2, args.width // 8
COLUMNS, ROWS = jax.P(None, "fsdp", "tp"), jax.P(None, "tp", "fsdp")
WEIGHTS = {
    "embed": ((args.vocab, D), jax.P("tp", "fsdp")),
    "head": ((D, args.vocab), jax.P("fsdp", "tp")),
    "q": ((L, D, D), COLUMNS),
    "k": ((L, D, KV), COLUMNS),
    "v": ((L, D, KV), COLUMNS),
    "o": ((L, D, D), ROWS),
    "gate": ((L, D, F), COLUMNS),
    "up": ((L, D, F), COLUMNS),
    "down": ((L, F, D), ROWS),
}
SPECS = {name: spec for name, (_, spec) in WEIGHTS.items()}


def pin(x, *spec):
    return jax.lax.with_sharding_constraint(x, jax.P("fsdp", *spec))


@partial(jax.jit, out_shardings=(SPECS, SPECS, SPECS))
def init(key):
    keys = dict(zip(WEIGHTS, jax.random.split(key, len(WEIGHTS))))
    params = {name: 0.02 * jax.random.normal(keys[name], shape) for name, (shape, _) in WEIGHTS.items()}
    return params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2))


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True) + 1e-6).astype(x.dtype)


@jax.checkpoint
def layer(x, w):
    h = norm(x)
    q, k, v = (pin((h @ w[name]).reshape(*x.shape[:2], -1, 128), None, "tp") for name in "qkv")
    h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=ATTENTION)
    x = pin(x + h.reshape(x.shape) @ w["o"], "tp")
    h = norm(x)
    h = pin(jax.nn.silu(h @ w["gate"]) * (h @ w["up"]), None, "tp")
    return pin(x + h @ w["down"], "tp"), None


def loss(params, tokens):
    layers = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
    embed, head = layers.pop("embed"), layers.pop("head")
    x, _ = jax.lax.scan(layer, pin(embed[tokens[:, :-1]], "tp"), layers)
    logits = pin(norm(x) @ head, None, "tp").astype(jnp.float32)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens[:, 1:], args.vocab)).sum(-1).mean()


@partial(jax.jit, donate_argnums=0, out_shardings=((SPECS, SPECS, SPECS), None))
def train_step(state, tokens):
    params, mean, square = state
    value, grads = jax.value_and_grad(loss)(params, tokens)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, grads)
    params = jax.tree.map(lambda w, m, s: w - 3e-4 * m * jax.lax.rsqrt(s + 1e-16), params, mean, square)
    return (params, mean, square), value


state, rng = init(jax.random.key(0)), np.random.default_rng(jax.process_index())
for step in range(args.steps):
    if step % 1000 == 0:
        with open(f"checkpoint-{jax.process_index()}.pkl", "wb") as file:
            pickle.dump(jax.tree.map(lambda x: [np.asarray(shard.data) for shard in x.addressable_shards], state), file)
    tokens = rng.integers(args.vocab, size=(args.batch // jax.process_count(), args.length + 1), dtype=np.int32)
    state, value = train_step(state, jax.make_array_from_process_local_data(jax.P("fsdp"), tokens))
    if step % 1000 == 0:
        print(f"step {step}: loss {value:.3f}")
