"""What kernels cost when they cannot be seen into."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jax import lax
from jax._src.mesh import AbstractDevice
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import spmdsim

BF16 = jnp.bfloat16


def on_a_tpu(f, *shapes):
    """The cost of `f` on each of two chips, which both have arrays of these shapes."""
    chip = {"device_kind": "TPU v5 lite", "num_cores": 1, "platform": "tpu"}
    device = AbstractDevice(**{field.name: chip[field.name] for field in dataclasses.fields(AbstractDevice)})
    mesh = AbstractMesh((2,), ("x",), (AxisType.Auto,), abstract_device=device)
    args = [jax.ShapeDtypeStruct(shape, BF16, sharding=jax.NamedSharding(mesh, P())) for shape in shapes]
    with jax.sharding.use_abstract_mesh(mesh):
        return spmdsim.predict(jax.shard_map(f, in_specs=P(), out_specs=P(), check_vma=False), *args, platform="tpu")


def doubling(**options):
    def kernel(x, out):
        out[...] = 2 * x[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((128, 128), BF16), name="doubling", **options)


def test_a_pallas_kernel_costs_what_it_declares():
    declared = pl.CostEstimate(flops=10**12, transcendentals=0, bytes_accessed=10**6)
    cost = on_a_tpu(doubling(cost_estimate=declared), (128, 128)).cost("tpu-v5e")
    assert (cost.flops, cost.unpriced) == (1e12, ())
    assert cost.step_seconds == pytest.approx(1e12 / 1.97e14, rel=0.15)


def test_any_other_is_priced_by_its_name():
    plan = on_a_tpu(doubling(), (128, 128))
    assert "doubling" in plan.cost("tpu-v5e").unpriced[0]
    cost = plan.cost("tpu-v5e", kernels={"doubl*": 0.25, "misspelt": 1})
    assert cost.step_seconds == pytest.approx(0.25)
    assert ["misspelt" in note for note in cost.unpriced] == [True]
    assert plan.cost("tpu-v5e", kernels={"doubling": lambda x: {"flops": x.size}}).flops == 128 * 128


@pytest.mark.parametrize(("mask", "blocks"), [(splash.CausalMask, 10), (splash.FullMask, 16)])
def test_splash_attention_costs_the_blocks_that_its_mask_leaves(mask, blocks):
    heads, length, width = 2, 512, 128

    def attend(q, k, v):
        masks = splash.MultiHeadMask([mask((length, length))] * heads)
        return splash.make_splash_mha(masks, head_shards=1, q_seq_shards=1)(q, k, v)

    cost = on_a_tpu(attend, *[(heads, length, width)] * 3).cost("tpu-v5e")
    assert cost.flops == pytest.approx(4 * heads * blocks * 128 * 128 * width, rel=0.01)


@pytest.mark.parametrize("is_causal", [False, True])
def test_cudnn_attention_costs_its_shapes(is_causal):
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, is_causal=is_causal, implementation="cudnn")

    cost = spmdsim.predict(attend, On(x=2).arg((4, 1024, 8, 64), "x", dtype=BF16), platform="gpu").cost("h100")
    assert cost.flops == pytest.approx(4 * 2 * 8 * 1024 * 1024 * 64 / (1 + is_causal), rel=0.01)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_a_ragged_dot_costs_one_product_however_it_was_lowered(platform):
    on = On(x=2)
    args = on.arg((4096, 512)), on.arg((8, 512, 256)), on.arg((8,), dtype=jnp.int32)
    cost = spmdsim.predict(lax.ragged_dot, *args, platform=platform).cost("tpu-v5e")
    assert cost.flops == pytest.approx(2 * 4096 * 512 * 256, rel=0.1)
