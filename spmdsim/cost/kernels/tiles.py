"""The room that an array takes on a TPU, which stores two of its dimensions in tiles of 8 rows and 128 columns.

    f32[1000,1000]       1000 x 1024       2% more
    f32[3,4096]             4 x 4096       few rows get a lower tile
    f32[4096,3]             4 x 4096       since the compiler is free to store it turned
    f32[64,64,64]     64 x 64 x 128        twice as much, whichever way it lies

The compiler is taken to choose the two dimensions that waste least. That is so for 363 of the 397 distinct arrays in
published dumps for a v5p and a v6e, and the others take up to four times as much. XLA: `docs/tiled_layout.md`.
"""

from __future__ import annotations

import functools
import itertools

from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.ir import Type
from spmdsim.records.collective import packed_bytes
from spmdsim.sharding.arithmetic import ceil_div

_LANES, _ROWS, _WORD = 128, 8, 4
_NOTICED = 1 << 20  # Anything smaller is left as it is written, so that a small example adds up.


@functools.lru_cache(maxsize=4096)
def tiled_bytes(type: Type) -> int:
    if not type.is_tensor or type.rank < 2 or not type.size:
        return stored_bytes(type)
    packed = ceil_div(_WORD * _LANES, packed_bytes(_LANES, type.numpy))  # So many rows share the bits of one.

    def padded(rows: int, columns: int) -> int:
        tile = max(min(1 << (rows - 1).bit_length(), _ROWS), packed)
        return type.size // (rows * columns) * ceil_div(rows, tile) * tile * ceil_div(columns, _LANES) * _LANES

    size = packed_bytes(min(itertools.starmap(padded, itertools.permutations(type.shape, 2))), type.numpy)
    return size if size >= _NOTICED else stored_bytes(type)
