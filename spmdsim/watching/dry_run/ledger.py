"""How many bytes the script's arrays would take on each of its devices, from moment to moment."""

from __future__ import annotations

import functools
import math
import threading
from collections import Counter
from typing import Any, NamedTuple

from jax import dtypes


class Room(NamedTuple):
    """So many `bytes` on each of these local `devices`."""

    devices: frozenset[Any]
    bytes: int


@functools.lru_cache(maxsize=4096)
def room_for(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Room:
    if sharding.memory_kind not in (None, "device"):
        return Room(frozenset(), 0)
    bits = math.prod(sharding.shard_shape(shape)) * dtypes.itemsize_bits(dtype)
    return Room(frozenset(sharding.addressable_devices), -(-bits // 8))


class Ledger:
    def __init__(self) -> None:
        self._bytes: Counter[frozenset[Any]] = Counter()
        self._lock = threading.RLock()  # An array may be collected on any thread, in the middle of anything.

    def add(self, devices: frozenset[Any], size: int) -> None:
        with self._lock:
            self._bytes[devices] += size

    def on(self, device: Any) -> int:
        return sum(size for devices, size in list(self._bytes.items()) if device in devices)


class Buffers:
    """The memory of one array, which its shards share. It is in the ledger until it is deleted or collected.

    `lineage` has a bit for each program that its contents have come through.
    """

    __slots__ = ("_ledger", "is_deleted", "lineage", "room")

    def __init__(self, ledger: Ledger, room: Room, lineage: int = 0) -> None:
        self._ledger, self.room, self.lineage, self.is_deleted = ledger, room, lineage, False
        ledger.add(*room)

    def release(self) -> None:
        room, self.room = self.room, self.room._replace(bytes=0)
        if room.bytes:
            self._ledger.add(room.devices, -room.bytes)

    __del__ = release
