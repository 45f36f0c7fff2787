"""What a line is made of: dimensions, arrays, and the statement about them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from spmdsim.errors import InputError
from spmdsim.records.collective import packed_bytes
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_axes, format_type, short_dtype
from spmdsim.sharding.sharding import Sharding

_NUMPY_NAMES = (
    "bfloat16 float16 float32 float64 int4 int8 int16 int32 int64 uint4 uint8 uint16 uint32 uint64 bool complex64 "
    "complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float4_e2m1fn"
)
DTYPES: dict[str, np.dtype] = {short_dtype(name): jnp.dtype(name) for name in _NUMPY_NAMES.split()}
_NICKNAMES = {"f8": "f8_e4m3fn", "f4": "f4_e2m1fn", "pred": "bool"}
_LIKE_A_TYPE = re.compile(
    r"(b?float|u?int|complex|double|half|long)(\d\w*)?|(bf|fp|tf|nf|[mn].fp)\d\w*|(f\d+_?)?e\dm\d\w*|[fiu]\d\d+"
)


def element_type(word: str, *, required: bool = False) -> str:
    """`bfloat16`, `BF16` and `bf16` are all `bf16`. A word that is no element type, such as `W`, gives ""."""
    short = re.sub(r"^s(?=\d)", "i", short_dtype(word.lower()).replace("fp", "f"))
    short = _NICKNAMES.get(short) or re.sub(r"(?<=\d)(?=e\dm)", "_", short)
    if short in DTYPES:
        return short
    if required or _LIKE_A_TYPE.fullmatch(word.lower()):
        raise InputError(f"The notation has no element type {word!r}. Choose from {', '.join(DTYPES)}.")
    return ""


@dataclass(frozen=True)
class Dim:
    """One dimension, the axes that split it, and its size once that is known.

    Dimensions with the same `name` are the same. Two that only look alike are told apart, as `D` and `D#2`.
    """

    name: str
    axes: tuple[str, ...] = ()
    size: int = 0

    @property
    def label(self) -> str:
        return self.name.partition("#")[0]

    def shards(self, mesh: Mapping[str, int]) -> int:
        return math.prod(mesh[axis] for axis in self.axes)

    def __str__(self) -> str:
        return f"{self.label}@{format_axes(self.axes)}" if self.axes else self.label


@dataclass(frozen=True)
class Shard:
    """One device's part of an array."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return packed_bytes(math.prod(self.shape), DTYPES[self.dtype])

    def __str__(self) -> str:
        return format_type(self.dtype, self.shape)


@dataclass(frozen=True)
class Term:
    """One array of a statement."""

    name: str
    dims: tuple[Dim, ...]
    unreduced: tuple[str, ...] = ()
    dtype: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dim.name for dim in self.dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def splits(self) -> dict[str, tuple[str, ...]]:
        return {dim.name: dim.axes for dim in self.dims}

    @property
    def axes(self) -> tuple[str, ...]:
        """Every mesh axis along which devices hold different data."""
        return (*(axis for dim in self.dims for axis in dim.axes), *self.unreduced)

    def split(self, splits: Mapping[str, Sequence[str]]) -> Term:
        """The array with other axes on the dimensions that are named."""
        return replace(self, dims=tuple(replace(d, axes=tuple(splits.get(d.name, d.axes))) for d in self.dims))

    def shard(self, mesh: Mapping[str, int]) -> Shard:
        return Shard(self.dtype, tuple(ceil_div(dim.size, dim.shards(mesh)) for dim in self.dims))

    def sharding(self, axes: Mapping[str, int]) -> Sharding:
        mesh = Mesh(dict(axes))
        dims = Sharding.of(mesh, *(dim.axes for dim in self.dims)).dims
        return Sharding(mesh, dims, (), tuple(mesh.axes[axis] for axis in self.unreduced))

    def __str__(self) -> str:
        unreduced = f"{{U:{format_axes(self.unreduced)}}}" if self.unreduced else ""
        return f"{self.name}[{','.join(map(str, self.dims))}]{unreduced}"


@dataclass(frozen=True)
class Statement:
    """A product of arrays, from left to right, summed over the dimensions that its result lacks.

    One operand makes it a reshard. `notes` say what was assumed in reading it.
    """

    operands: tuple[Term, ...]
    result: Term
    mesh: Mapping[str, int]
    is_lone_array: bool = False
    notes: tuple[str, ...] = ()

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.operands if self.is_lone_array else (*self.operands, self.result)

    def needed_after(self, index: int) -> set[str]:
        """The dimensions of the later operands and of the result."""
        return {name for term in (*self.operands[index + 1 :], self.result) for name in term.names}

    def __str__(self) -> str:
        """In a chain, each product says what it sums over."""
        text, seen = str(self.operands[0]), set(self.operands[0].names)
        for i, term in enumerate(self.operands[1:], start=1):
            summed = [dim.label for dim in term.dims if dim.name in seen - self.needed_after(i)]
            over = summed[0] if len(summed) == 1 else f"{{{','.join(summed)}}}"
            is_told = len(self.operands) > 2 and summed and not any(map(str.isdigit, summed))
            text += f" *_{over} {term}" if is_told else f" * {term}"
            seen.update(term.names)
        return text if self.is_lone_array else f"{text} -> {self.result}"
