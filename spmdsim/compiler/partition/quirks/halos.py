"""When two equal windows over one operand share a halo exchange.

An exchange leaves garbage outside the array, and each op then fills that in for itself. So a max-pool and a sum-pool
could always share one, and in older XLAs they do. Newer ones exchange anew for each value that is filled in, and keep
the exchanges of `pad` apart from the others.

XLA: the cache of PartitionedHlo::ReshardAsWindowedInput.
"""

from __future__ import annotations

from typing import Any

from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import Value
from spmdsim.ir.ops import ALL_ELEMENTWISE, splat_of


def purpose_of_halos(behaviours: Behaviours, fill: Any, for_pad: bool) -> object:
    """What two windows must agree on, besides their geometry, to share an exchange."""
    return (meaning_of(fill), for_pad) if behaviours.halos_cached_by_fill else None


def meaning_of(fill: Any) -> Any:
    """The number that `fill` is, or else how it is computed: each `jnp.pad` converts a zero of its own."""
    if not isinstance(fill, Value) or fill.op is None:
        return fill
    if fill.op.name in ALL_ELEMENTWISE and not fill.op.regions:
        return fill.op.name, fill.op.attrs, *(_number(operand) for operand in fill.op.operands)
    return _number(fill)


def _number(value: Value) -> Any:
    number = splat_of(value)
    return value if number is None else number
