"""One array moved between devices, and a sequence of them."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, overload

import ml_dtypes  # noqa: F401  (teaches np.dtype the names bfloat16, float8_e4m3fn, ...)
import numpy as np

from spmdsim._util.notebook import Displayable
from spmdsim._util.terminal import one_line
from spmdsim.errors import InputError
from spmdsim.records import format_1, reason
from spmdsim.records.runs import Runs
from spmdsim.records.source import PHASES, Source
from spmdsim.sharding.arithmetic import ceil_div
from spmdsim.sharding.groups import Groups, Rows
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_axes, format_type

KINDS = (
    "all_gather",
    "all_reduce",
    "reduce_scatter",
    "all_to_all",
    "collective_permute",
    "collective_broadcast",
    "ragged_all_to_all",
    "send",
)
PAIRWISE = ("collective_permute", "send")
_FIELDS = ("kind", "dtype", "shape", "bytes", "result_bytes", "groups", "group_size", "axes", "count", "source", "why")
_SOURCE_FIELDS = ("file", "line", "scope", "phase")
Reason = format_1.PickledReason  # Format 1's pickles look for it here.


@dataclass(frozen=True, eq=False)
class Collective(Displayable):
    """`dtype` and `shape` are those of one device's result.

    Two are equal when they move the same data between the same devices equally often, wherever they come from.
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    _members: Groups
    _runs: Runs = field(default_factory=Runs)
    source: Source = field(default_factory=Source)
    why: reason.Reason | None = None
    _mesh: Mesh | None = None
    _op: Any = None  # the op of the per-device program, if this is a prediction
    _in_branch: bool = False
    _sent_shape: tuple[int, ...] | None = None  # of a ragged all-to-all's operand, if its result has room to spare

    def sent_from(self, operand: tuple[int, ...] | None) -> Collective:
        """A ragged all-to-all's sizes are known only when it runs. It moves no more than its smaller buffer holds."""
        is_smaller = operand is not None and math.prod(operand) < math.prod(self.shape)
        return replace(self, _sent_shape=operand) if is_smaller and self.kind == "ragged_all_to_all" else self

    @property
    def count(self) -> int | None:
        """How often it runs, or None under a loop of unknown length."""
        return None if self._runs.unknown else self._runs.times

    @property
    def runs(self) -> int:
        """The `count`, with a loop of unknown length as one iteration, and those around or inside it in full."""
        return self._runs.times

    @property
    def groups(self) -> Rows:
        """Ordered groups of partition ids, or source-target pairs."""
        return self._members.rows

    @property
    def group_size(self) -> int:
        return self._members.size

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that the data crosses, in the mesh's order. Empty if no mesh is known."""
        return self._members.axes(self._mesh) if self._mesh else ()

    @property
    def result_bytes(self) -> int:
        return packed_bytes(math.prod(self.shape), np.dtype(self.dtype))

    @property
    def filled_bytes(self) -> int:
        """As much of the result as it can write."""
        return packed_bytes(math.prod(self._sent_shape or self.shape), np.dtype(self.dtype))

    @property
    def bytes(self) -> int:
        """What one device sends each time it runs, by the usual ring algorithms."""
        return bytes_sent(self.kind, self.filled_bytes, self.group_size)

    def _key(self) -> tuple[object, ...]:
        return self.kind, self.dtype, self.shape, self._sent_shape, self.count, self.runs, self.groups

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Collective) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash((self.kind, self.dtype, self.shape, self.count))

    def __deepcopy__(self, memo: object) -> Collective:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickled one leaves its program behind, like one that was read from a file."""
        return self.__dict__ | {"_op": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(format_1.collective(state) if "count" in state else state)

    def __repr__(self) -> str:
        over = f" over {format_axes(self.axes)}" if self.axes else ""
        times = "" if self.count == 1 else f" ×{'?' if self.count is None else self.count}"
        at = f" at {self.source}" if self.source.stack else ""
        return one_line(f"{self.kind} {format_type(self.dtype, self.shape)}{over}{times}{at}")


def packed_bytes(size: int, dtype: np.dtype[Any]) -> int:
    """What XLA takes for `size` elements. It packs those of 1, 2 or 4 bits, to which NumPy gives a byte each."""
    return ceil_div(size * _bits(dtype), 8)


@cache
def _bits(dtype: np.dtype[Any]) -> int:
    narrow = re.fullmatch(r"(?:u?int|float)([124])(_.*)?", dtype.name)
    return int(narrow[1]) if narrow else 8 * dtype.itemsize


def bytes_sent(kind: str, result_bytes: int, group_size: int) -> int:
    """What one of `group_size` devices sends for a result of the given size.

    In a ring of n, a gather forwards n - 1 of the result's n pieces. A reduce-scatter forwards n - 1 pieces as large
    as its result, and an all-reduce is one of each. An all-to-all keeps one piece and sends the rest.
    """
    n = max(group_size, 1)
    if kind in ("all_gather", "all_to_all", "ragged_all_to_all"):
        return result_bytes * (n - 1) // n
    if kind == "all_reduce":
        return 2 * result_bytes * (n - 1) // n
    if kind == "reduce_scatter":
        return result_bytes * (n - 1)
    return result_bytes


class Collectives(Sequence[Collective], Displayable):
    """Collectives in program order. A sequence that can also be filtered and totalled."""

    def __init__(self, items: Iterable[Collective] = ()) -> None:
        self._items = tuple(items)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Collective]:
        return iter(self._items)

    @overload
    def __getitem__(self, index: int) -> Collective: ...
    @overload
    def __getitem__(self, index: slice) -> Collectives: ...
    def __getitem__(self, index: int | slice) -> Collective | Collectives:
        return Collectives(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collectives | list | tuple) and self._items == tuple(other)

    def __repr__(self) -> str:
        return "[" + ",\n ".join(map(repr, self._items)) + "]"

    def filter(
        self,
        test: Callable[[Collective], bool] | None = None,
        *,
        kind: str | None = None,
        axis: str | None = None,
        scope: str | None = None,
        phase: str | None = None,
    ) -> Collectives:
        """Those that pass every given test.

        `scope` matches whole names anywhere in the scope, as `mlp` or `layer*/mlp`, where `*` is any number.
        """
        if test is not None and not callable(test):
            raise InputError(f"filter takes a function, not {test!r}. Name the filter, as in kind='all_gather'.")
        kind = kind.replace("-", "_") if isinstance(kind, str) else kind
        if kind is not None and kind not in KINDS:
            raise InputError(f"No collective is called {kind!r}. Choose from {', '.join(KINDS)}.")
        if phase is not None and phase not in PHASES:
            raise InputError(f"There is no phase {phase!r}. Choose from {', '.join(PHASES)}.")
        axes = list(dict.fromkeys(name for c in self._items if c._mesh for name in c._mesh.shape))
        if axis is not None and axes and axis not in axes:
            raise InputError(f"The mesh has no axis {axis!r}. Its axes are: {', '.join(axes)}.")
        in_scope = re.compile(re.escape(f"/{scope}/").replace(r"\*", r"\d+")).search
        return Collectives(
            c
            for c in self._items
            if (kind is None or c.kind == kind)
            and (axis is None or axis in c.axes)
            and (scope is None or in_scope(f"/{c.source.scope}/"))
            and (phase is None or c.source.phase == phase)
            and (test is None or test(c))
        )

    @property
    def total_bytes(self) -> int:
        """What one device sends in all. A loop of unknown length counts as one iteration."""
        return sum(c.bytes * c.runs for c in self._items)

    def counts(self) -> dict[str, int]:
        """How many there are of each kind, however often each runs."""
        return dict(Counter(c.kind for c in self._items))

    def by(self, key: str | Callable[[Collective], Hashable]) -> dict[Any, Collectives]:
        """Splits them by a field, such as `"axes"` or the source's `"scope"`, or by a function. Most bytes first."""
        if not callable(key):
            if key not in (*_FIELDS, *_SOURCE_FIELDS):
                fields = ", ".join((*_FIELDS, *_SOURCE_FIELDS))
                raise InputError(f"A collective has no field {key!r}. Give a function, or one of {fields}.")
            key = operator.attrgetter(f"source.{key}" if key in _SOURCE_FIELDS else key)
        parts: dict[Any, list[Collective]] = {}
        for c in self._items:
            parts.setdefault(key(c), []).append(c)
        return dict(sorted(((k, Collectives(v)) for k, v in parts.items()), key=lambda item: -item[1].total_bytes))
