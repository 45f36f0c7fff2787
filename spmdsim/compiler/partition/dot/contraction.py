"""What a dot or a convolution is to the partitioner, and the steps by which one is computed.

Each dimension has one of four *roles*. In `bik,bkj->bij`:

    b    batch          in both operands and the result: cutting it needs no communication
    i j  free           in one operand and the result: the other operand must then be whole
    k    contracting    in both operands: cutting it leaves partial sums

A convolution adds *spatial* dimensions, along which a window slides. The steps are chosen from
types and tilings alone, so they are cached, and the thousandth dot of a model costs one look-up.

XLA: DotConvolutionDimsInfo, in xla/service/dot_as_convolution_util.h.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol

from spmdsim.compiler.partition.quirks import wrong_numbers
from spmdsim.compiler.partition.sides import Dims, carried_over, on, within_groups
from spmdsim.ir import Type, Value
from spmdsim.sharding.devices import DeviceArray
from spmdsim.sharding.grouping import Grouped
from spmdsim.sharding.tiling import Tiling

LHS, RHS, OUT = range(3)
"""The *sides* of a contraction. If `side` is an operand, `1 - side` is the other one."""


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """The dimensions of a contraction, by role. The functions that make these are cached."""

    batch: Dims
    contracting: Dims
    free: tuple[Dims, Dims]
    """Those of the left operand and those of the right."""
    spatial: Dims = ()
    feature_groups: int = 1
    batch_groups: int = 1

    @property
    def has_groups(self) -> bool:
        return self.feature_groups > 1 or self.batch_groups > 1

    @property
    def kept(self) -> Dims:
        """The dimensions that an operand passes on to the result unchanged."""
        return self.batch + self.free[LHS] + self.free[RHS]


class Contraction(NamedTuple):
    """The problem: the operands' types and tilings, then the result's type and wanted tiling."""

    roles: Roles
    types: tuple[Type, ...]
    tilings: tuple[Tiling, ...]
    strict: bool = False
    """Whether groups may only be formed where that moves no operand to other devices."""

    @property
    def want(self) -> Tiling:
        return self.tilings[OUT]

    def tiles(self, side: int, dims: Dims) -> int:
        """How many tiles one side has along `dims` together."""
        return self.tilings[side].count(on(side, dims))

    def spans(self, side: int, dims: Dims) -> bool:
        """Whether every device has a different tile along `dims`."""
        return self.tiles(side, dims) == self.want.size

    def shard(self, side: int) -> Type:
        """The type of one device's part of a side."""
        return self.types[side].with_shape(self.tilings[side].shard_shape(self.types[side].shape))

    def carry(self, source: int, target: int, dims: Dims, tiling: Tiling | None = None) -> Tiling:
        """The tiling of `target` that is cut along `dims` as `source` is, and whole elsewhere."""
        return carried_over(tiling or self.tilings[source], source, target, dims, self.types[target].rank)

    def within(self, *sides: Grouped) -> Contraction:
        """The smaller contraction that each group of devices solves."""
        return Contraction(self.roles, *within_groups(self.types, sides))


class Multiply(Protocol):
    """Writes one device's product of two shards. `changes` replace attributes of the op."""

    def __call__(self, lhs: Value, rhs: Value, /, **changes: Any) -> Value: ...


class PartialSums(NamedTuple):
    """How products over parts of the contracting dimensions are added up."""

    contracted: Dims
    """The dimensions that are cut. Their padding must be zero."""
    tiling: Tiling
    dims: tuple[int, ...]
    """There is an all-reduce along each of these dimensions of `tiling`."""
    scattered: bool = False
    """Whether `tiling` is the result's, so that each device then keeps only its tile along `dims`."""


Route = tuple[Tiling | None, ...]
"""The tilings that an operand is resharded to, one after another."""

GATHERED: Route = (None,)
"""The route that replicates an operand outright, looking for no cheaper way."""


class DotSteps(NamedTuple):
    """Reshard the operands, multiply them, add up any partial sums, and reshard the result.

    The product is either one op on each device or, given `groups`, the contraction `inner`.
    """

    routes: tuple[Route, Route]
    result: Tiling
    """How the product is tiled before it is resharded as wanted."""
    groups: DeviceArray | None = None
    inner: Contraction | None = None
    sums: PartialSums | None = None
    sliced: tuple[int, ...] = ()
    """The replicated operands that are cut up anew, even if an equal shard was at hand earlier."""
    fault: wrong_numbers.Fault | None = None
    """What goes wrong in XLA, if these steps depart from its own."""


def by_side(side: int, this: Route, other: Route) -> tuple[Route, Route]:
    """The routes of the operand `side` and of the other one, left first."""
    return (this, other) if side == LHS else (other, this)
