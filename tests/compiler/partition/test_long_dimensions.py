"""Offsets along a dimension of billions of elements, which no i32 holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from xla_kit import arg, pin

import spmdsim
from spmdsim.ir.evaluate import Scalars

pytestmark = pytest.mark.without_xla("the arrays are too large to run, and jax 0.10.2's own offsets wrap", True)

PROGRAMS = {
    "iota": lambda x, i: pin(jnp.arange(x.size) + i, "y").min(),
    "own part": lambda x, i: pin(pin(x * x) + 1, "y"),
    "padding": lambda x, i: pin(x[:-1], "y").max(),
    "update": lambda x, i: lax.dynamic_update_slice(x, jnp.ones(1, x.dtype), (i,)),
    "lookup": lambda x, i: x[i + jnp.arange(8)],
    "roll": lambda x, i: pin(jnp.roll(pin(x[:-1], "y"), 3), "y").max(),
    "wrap": lambda x, i: pin(jnp.concatenate([x[-2:], x, x[:2]]), "y"),
    "window": lambda x, i: lax.reduce_window(x, np.int8(0), lax.add, (3,), (1,), "SAME"),
}


@pytest.mark.parametrize("size", [2**32, 2**33 + 4])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_offset_wraps(name, size):
    with jax.enable_x64():
        plan = spmdsim.predict(PROGRAMS[name], arg((size,), "y", dtype="int8"), arg((), dtype="int64"), platform="gpu")
    assert plan.optimized().partitioned
    products = [op.result for op in plan._prediction.partitioned.module.walk() if op.name == "multiply"]
    offsets = [found for value in products if (found := Scalars(8).of(value)) is not None]
    assert max(map(max, offsets)) == pytest.approx(3 * size // 4, abs=3)
