"""The `jax.Array`s of a dry run, which lie on no device.

Each holds its whole contents as one NumPy array. For a *placeholder*, whose contents are not known, that is a single
number seen through strides of zero, which takes no memory at any size.

Most of JAX's array class is written in Python, over a few members in C++. This class has those members, and borrows
the rest, so that JAX's own code for shards, `pmap` and several hosts runs unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from jax._src import core, dtypes
from jax._src.layout import Format
from jax._src.lib import xla_client
from jax._src.sharding_impls import make_single_device_sharding

from spmdsim.watching.dry_run.ledger import Buffers, Ledger, room_for
from spmdsim.watching.dry_run.placeholders import is_large_placeholder, placeholder

_COPIED = 1 << 22  # bytes


class Contents(NamedTuple):
    array: np.ndarray
    is_known: bool
    """Whether these are the numbers that a real run would have."""


class Owner(Protocol):
    """The dry run, as an array sees it."""

    ledger: Ledger
    is_running: bool

    def affords(self, shape: Sequence[int]) -> bool:
        """Whether the contents of an array of this shape may be kept."""

    def on_read(self, array: VirtualArray) -> None: ...


class VirtualArray(jax.Array):
    owner: ClassVar[Owner]
    aval: Any
    contents: Contents
    buffers: Buffers
    _sharding: Any
    _committed: bool

    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 100
    traceback = None

    def __init__(self, aval: Any, sharding: Any, arrays: Sequence[Any], committed: bool, _skip_checks: bool = False):
        """As JAX makes an array out of one for each local device. Their memory becomes the new one's."""
        arrays = arrays if _skip_checks else self._check_and_rearrange(arrays, sharding, aval)  # type: ignore[attr-defined]
        made = assembled(aval, sharding, arrays, [next(iter(x.devices())) for x in arrays], committed)
        vars(self).update(vars(made))

    @staticmethod
    def of(aval: Any, sharding: Any, contents: Contents, buffers: Buffers, committed: bool = True) -> VirtualArray:
        self = object.__new__(VirtualArray)
        self.aval, self._sharding, self._committed = aval, sharding, committed
        self.contents, self.buffers = contents, buffers
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that it passes for JAX's own class in `isinstance`. C++ looks at the real type, and leaves it alone."""
        return xla_client.ArrayImpl

    @property
    def _arrays(self) -> list[VirtualArray]:
        """This host's shards."""
        return [self._shard(*each) for each in self._sharding.addressable_devices_indices_map(self.shape).items()]

    def _fully_replicated_shard(self) -> VirtualArray:
        return self._shard(next(iter(self._sharding._addressable_device_assignment)), ())

    def _shard(self, device: Any, index: Any) -> VirtualArray:
        part = self.contents.array[(*index, ...)]
        aval = core.ShapedArray(part.shape, self.dtype, self.aval.weak_type)
        sharding = make_single_device_sharding(device, memory_kind=self._sharding.memory_kind)
        return VirtualArray.of(aval, sharding, self.contents._replace(array=part), self.buffers, self._committed)

    def _rewrap_with_aval_and_sharding(self, aval: Any, sharding: Any) -> VirtualArray:
        """The same shards as part of a larger or a smaller array, as `pmap` passes them."""
        own = self._sharding.addressable_devices_indices_map(self.shape)
        shards = {device: self.contents.array[(*index, ...)] for device, index in own.items()}
        contents = _joined(aval, sharding, shards, None if self.contents.is_known else self.contents)
        return VirtualArray.of(aval, sharding, contents, self.buffers)

    def _replace_with(self, other: VirtualArray) -> None:
        vars(self).update(vars(other))

    @property
    def _value(self) -> np.ndarray:
        self._check_if_deleted()  # type: ignore[attr-defined]
        self.owner.on_read(self)
        view = self.contents.array.view()
        view.flags.writeable = False
        return view

    def __array__(self, dtype: Any = None, context: Any = None, copy: bool | None = None) -> np.ndarray:
        """A very large placeholder is not copied, whatever is asked."""
        value = self._value
        if is_large_placeholder(value) and (not copy or value.nbytes > _COPIED):
            return placeholder(value.shape, dtype or value.dtype, value.flat[0])
        return np.array(value, dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return jax.device_put, (self._value,)

    def __dlpack__(self, **options: Any) -> Any:
        return np.array(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:  # type: ignore[override]
        return np.empty(0).__dlpack_device__()

    @property
    def format(self) -> Format:
        return Format(None, self._sharding)

    def delete(self) -> None:
        self.buffers.is_deleted = True
        self.buffers.release()

    def is_deleted(self) -> bool:
        return self.buffers.is_deleted

    def block_until_ready(self) -> VirtualArray:
        self._check_if_deleted()  # type: ignore[attr-defined]
        return self

    def copy_to_host_async(self) -> None:
        pass

    def is_ready(self) -> bool:
        return True

    def clone(self) -> VirtualArray:
        return VirtualArray.of(self.aval, self._sharding, self.contents, self.buffers, self._committed)

    def platform(self) -> str:
        return next(iter(self._sharding.device_set)).platform

    def on_device_size_in_bytes(self) -> int:
        return room_for(self.shape, self.dtype, self._sharding).bytes * self._sharding.num_devices

    def unsafe_buffer_pointer(self) -> int:
        return id(self.buffers)


def _borrow_the_rest() -> None:
    for name, member in vars(xla_client.ArrayImpl).items():
        written_in = getattr(getattr(member, "fget", member), "__module__", None) or ""
        if written_in.startswith("jax.") and name not in vars(VirtualArray):
            setattr(VirtualArray, name, member)


_borrow_the_rest()


def contents_of(x: Any) -> Contents:
    """Of any array or number. What is not ours already is copied, or given up if it is too large."""
    if type(x) is VirtualArray:
        x._check_if_deleted()  # type: ignore[attr-defined]
        return x.contents
    aval = core.shaped_abstractify(x)
    dtype = np.dtype(bool) if aval.dtype == dtypes.float0 else aval.dtype
    if aval.dtype != dtypes.float0 and VirtualArray.owner.affords(aval.shape):
        return Contents(np.array(x, dtype), True)
    return Contents(placeholder(aval.shape, dtype), False)


def placed(aval: Any, sharding: Any, contents: Contents, committed: bool = True, lineage: int = 0) -> VirtualArray:
    """An array with memory of its own."""
    buffers = Buffers(VirtualArray.owner.ledger, room_for(aval.shape, aval.dtype, sharding), lineage)
    return VirtualArray.of(core.update_aval_with_sharding(aval, sharding), sharding, contents, buffers, committed)


def assembled(aval: Any, sharding: Any, shards: Sequence[Any], devices: Sequence[Any], committed: bool) -> VirtualArray:
    """An array from this host's shards of it. Those that are on their devices already are not counted twice."""
    ours = [x for x in shards if type(x) is VirtualArray]
    unknown = next((x.contents for x in ours if not x.contents.is_known), None)
    arrays = {device: x.contents.array if type(x) is VirtualArray else x for device, x in zip(devices, shards)}
    made = placed(aval, sharding, _joined(aval, sharding, arrays, unknown), committed, lineage_of(ours))
    for x, device in zip(shards, devices):
        if type(x) is VirtualArray and x.devices() == {device} and x.buffers.room.devices <= {*devices}:
            x.buffers.release()
    return made


def _joined(aval: Any, sharding: Any, shards: dict[Any, Any], unknown: Contents | None) -> Contents:
    """Every other host is taken to hold the same shards as this one. If any shard is `unknown`, so is the whole."""
    if unknown or not shards or not VirtualArray.owner.affords(aval.shape):
        fill = unknown.array.flat[0] if unknown and unknown.array.size else None
        return Contents(placeholder(aval.shape, aval.dtype, fill), False)
    indices = sharding.devices_indices_map(aval.shape)
    own = {_start(indices[device]): shard for device, shard in shards.items() if device in indices}
    starts = [sorted(set(dim)) for dim in zip(*own)]
    whole, shape = np.empty(aval.shape, aval.dtype), sharding.shard_shape(aval.shape)
    for start, index in {_start(index): index for index in indices.values()}.items():
        alike = tuple(ours[at // max(size, 1) % len(ours)] for at, size, ours in zip(start, shape, starts))
        whole[index] = own[start] if start in own else own.get(alike, next(iter(own.values())))
    return Contents(whole, True)


def _start(index: Sequence[slice]) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)


def lineage_of(arrays: Sequence[Any]) -> int:
    lineage = 0
    for x in arrays:
        if type(x) is VirtualArray:
            lineage |= x.buffers.lineage
    return lineage
