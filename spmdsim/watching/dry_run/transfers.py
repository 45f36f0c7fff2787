"""Makes `VirtualArray` the class of JAX's arrays, and moves them between devices, which copies nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import ad_util, array, core, dispatch, dtypes, sharding_impls
from jax._src.interpreters import mlir, pxla
from jax._src.layout import Format
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo
from jax._src.random.prng import PRNGKeyArray

from spmdsim.watching.dry_run.arrays import Contents, VirtualArray, assembled, contents_of, lineage_of, placed
from spmdsim.watching.dry_run.placeholders import placeholder
from spmdsim.watching.patches import Patches

_LARGE_SHARD = 1 << 22  # elements
_COPY = xla_client.ArrayCopySemantics


def take_over(patches: Patches, on_transfer: Callable[[VirtualArray], None]) -> None:
    real: Any = xla_client.ArrayImpl
    patches.replace(array, "ArrayImpl", VirtualArray)
    for table in (core.pytype_aval_mappings, pxla.shard_arg_handlers, ad_util.raw_jaxval_adders):
        patches.add(table, VirtualArray, table[real])
    patches.add(mlir._constant_handlers, VirtualArray, _constant)
    patches.add(pxla.global_result_handlers, core.ShapedArray, _from_shards_later)
    dtypes.register_canonicalize_value_handler(VirtualArray, None)
    if real in core.literalable_types:
        core.literalable_types.add(VirtualArray)
        patches.callback(core.literalable_types.discard, VirtualArray)
    patches.silence(xla_client, "batched_block_until_ready")
    if hasattr(_jax, "batched_copy_to_host_async"):
        patches.silence(_jax, "batched_copy_to_host_async")

    @patches.around(pxla, "shard_args")
    def shard_args(_: Any, shardings: Any, layouts: Any, copies: Any, xs: Any, canonicalize: bool = True) -> list[Any]:
        return [moved(x, sharding) for x, sharding in zip(xs, shardings)]

    @patches.around(pxla, "batched_device_put")
    def from_shards(_: Any, aval: Any, sharding: Any, xs: Any, devices: Any, committed: bool = True, **__: Any) -> Any:
        return assembled(aval, sharding, xs, devices, committed)

    @patches.around(dispatch, "_device_put_impl")
    def device_put(original: Any, x: Any, *, device: Any, src: Any, copy: Any, aval: Any) -> Any:
        """It allows what a cluster would refuse, such as spreading a committed array over other hosts."""
        device = device.sharding if isinstance(device, Format) else device
        if isinstance(device, core.MemorySpace) or _is_unreduced(device) or _is_unreduced(getattr(x, "sharding", None)):
            return original(x, device=device, src=src, copy=copy, aval=aval)
        is_committed = device is not None or getattr(x, "_committed", False)
        if not isinstance(device, jax.sharding.Sharding):
            own = getattr(x, "sharding", None) if device is None else None
            device = own or sharding_impls.make_single_device_sharding(device or pxla.get_default_device())
        if type(x) is VirtualArray and (x.sharding, x._committed, copy) == (device, is_committed, _COPY.REUSE_INPUT):
            return x
        made = moved(x, device, is_committed)
        if copy == _COPY.DONATE_INPUT and type(x) is VirtualArray:
            x.delete()
        on_transfer(physical(made))
        return made

    @patches.around(jax, "make_array_from_callback")
    @patches.around(array, "make_array_from_callback")
    def from_callback(original: Any, shape: Any, sharding: Any, data_callback: Any, dtype: Any = None) -> Any:
        """Large shards are not made. The callback is asked for one element, to learn its type."""
        sharding = sharding.sharding if isinstance(sharding, Format) else sharding
        if not isinstance(sharding, jax.sharding.Sharding) or math.prod(sharding.shard_shape(shape)) < _LARGE_SHARD:
            return original(shape, sharding, data_callback, dtype)
        index: Any = next(iter(sharding.addressable_devices_indices_map(tuple(shape)).values()))
        dtype = dtypes.canonicalize_dtype(dtype or _sample(data_callback, index).dtype)
        on_transfer(made := unknown(shape, dtype, sharding))
        return made


def unknown(shape: Sequence[int], dtype: Any, sharding: Any) -> VirtualArray:
    return placed(core.ShapedArray(shape, dtype), sharding, Contents(placeholder(tuple(shape), dtype), False))


def _from_shards_later(aval: Any, sharding: Any, committed: bool) -> Callable[[Sequence[Any]], VirtualArray]:
    return lambda shards: VirtualArray(aval, sharding, shards, committed)


def _sample(callback: Callable[[Any], Any], index: Sequence[slice]) -> Any:
    try:
        return callback(tuple(slice(part.start or 0, (part.start or 0) + 1) for part in index))
    except Exception:  # It may look its shards up by their true indices.
        return callback(index)


def _is_unreduced(sharding: Any) -> bool:
    return isinstance(sharding, jax.NamedSharding) and bool(sharding.spec.unreduced)


def physical(x: Any) -> Any:
    """The plain array inside a mutable array, an array of keys or a token."""
    if type(x) is VirtualArray:
        return x
    if isinstance(x, core.Ref):
        return physical(x._refs._buf)
    return x._buf if isinstance(x, core.Token) else getattr(x, "_base_array", x)


def logical(aval: Any, base: VirtualArray) -> Any:
    """The value of this type whose plain array that is."""
    if aval is core.abstract_token:
        return core.Token(base)
    if aval.dtype == dtypes.float0:
        return np.zeros(aval.shape, dtypes.float0)
    if dtypes.issubdtype(aval.dtype, dtypes.prng_key):
        return PRNGKeyArray(aval.dtype._impl, base)
    return base


def as_stored(aval: Any, sharding: Any) -> tuple[Any, Any]:
    """The type and the sharding of a value's plain array."""
    if aval is core.abstract_token:
        return core.get_token_aval(), sharding
    if dtypes.issubdtype(aval.dtype, dtypes.extended):
        return core.physical_aval(aval), sharding and sharding_impls.physical_sharding(aval, sharding)
    return aval, sharding


def moved(x: Any, sharding: Any, committed: bool = True) -> Any:
    aval, base = core.shaped_abstractify(x), physical(x)
    return logical(aval, placed(*as_stored(aval, sharding), contents_of(base), committed, lineage_of([base])))


def _constant(x: VirtualArray, aval: Any) -> Any:
    """A placeholder that a jit closes over is elided. As one repeated number it would be simplified away."""
    if x.contents.is_known or x.size < _LARGE_SHARD:
        return mlir.ir_constant(np.array(x.contents.array))
    type = ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype))
    return hlo.constant(ir.Attribute.parse(f"dense_resource<__elided__> : {type}"))
