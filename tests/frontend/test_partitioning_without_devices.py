"""cuDNN's attention is a `custom_partitioning`, which JAX itself does not lower on an `AbstractMesh`."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from programs.kit import On

import spmdsim

pytestmark = pytest.mark.needs_gpu_compiler

XY = On(x=2, y=4)


def sends(plan):
    assert not plan.caveats
    return sorted((c.kind, c.shape, c.axes) for c in plan.collectives)


def attention(q):
    return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")


def abstract_queries(x, y):
    mesh = AbstractMesh((x, y), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    return jax.ShapeDtypeStruct((2 * x, 128, 8, 64), jnp.bfloat16, sharding=NamedSharding(mesh, P("x", None, "y")))


def test_cudnn_attention_needs_no_devices():
    gradient = jax.grad(lambda q: attention(q).astype("float32").sum() ** 2)
    real = spmdsim.predict(gradient, XY.arg((4, 128, 8, 64), "x", None, "y", dtype=jnp.bfloat16), platform="gpu")
    small, large = (spmdsim.predict(gradient, abstract_queries(x, 4), platform="gpu") for x in (2, 256))
    assert sends(small) == sends(large) == sends(real) and spmdsim.compare(small, numbers=False).collectives_agree
    assert large.cost("h100").flops == real.cost("h100").flops > 0


def test_cudnn_attention_needs_no_devices_in_a_shard_map_over_every_axis():
    q = abstract_queries(64, 4)
    mesh, spec = q.sharding.mesh, q.sharding.spec
    whole = jax.shard_map(attention, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    assert sends(spmdsim.predict(whole, q, platform="gpu")) == []
    part = jax.shard_map(attention, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}, check_vma=False)
    with pytest.raises(spmdsim.InputError, match="needs a Mesh of devices"):
        spmdsim.predict(part, q, platform="gpu")


def test_cudnn_attention_for_a_cpu_asks_for_the_platform():
    with pytest.raises(spmdsim.InputError, match='platform="gpu"'):
        spmdsim.predict(attention, abstract_queries(3, 4))  # A shape that JAX has not traced for a GPU.


def test_a_callback_beside_cudnn_attention_still_needs_devices():
    with pytest.raises(spmdsim.InputError, match="AbstractMesh cannot be used"):
        spmdsim.predict(lambda q: jax.pure_callback(abs, q, attention(q)), abstract_queries(2, 4), platform="gpu")


def test_jax_is_left_as_it_was():
    q = abstract_queries(2, 4)
    spmdsim.predict(f := jax.jit(attention), q, platform="gpu")
    with pytest.raises(ValueError, match="AbstractMesh cannot be used"):
        f.trace(q).lower(lowering_platforms=("cuda",))
