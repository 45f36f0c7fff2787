"""In newer XLAs a sharding has two forms, and a reshard from one to the other misses its all-to-all.

The partitioner is handed shardings that are *named*: they list mesh axes. Some rules turn them into device arrays,
which are *unnamed*, and that of a dot does so for good, to its operands as well as its result. The test for an
all-to-all compares ranks, and only a device array has a dimension for copies. So on a mesh x=2, y=4, with
a: f32[16@x,8],

    a to f32[16,8@x]                  is an all-to-all
    a @ b, then a to f32[16,8@x]      is an all-gather and a slice

`TwoForms` keeps track of that from the hooks. A rule needs this file only if XLA works out its tilings as device
arrays: then it calls `reshard_unnamed`. For older XLAs, the functions here add nothing.

This holds since jax 0.11.2. The tiling that a reshape or a windowed op asks for is unnamed too. A sharding constraint
gives a value its names back.

XLA: the calls of V3ToV2Sharding in HandleDotHelper and HandleReshape, and GetReshardAllToAllSourceTargetDims.
"""

from __future__ import annotations

from collections.abc import Sequence

from spmdsim.compiler.partition.context import Context, Hooks, Resharder, Rungs
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.ir import Op
from spmdsim.ir.ops import ALL_ELEMENTWISE
from spmdsim.sharding.tiling import Tiling

_DOTS = frozenset({"dot_general", "dot", "convolution"})


class TwoForms(Hooks):
    """Which values of one block have lost their names. All arrive in a block with them.

    `across_forms` and `without_trades` are how XLA reshards when it misses an all-to-all.
    """

    def __init__(self, across_forms: Resharder, without_trades: Rungs) -> None:
        self.across_forms = across_forms
        self.without_trades = without_trades
        self.unnamed: set[object] = set()
        self._unnamed_by_dots: set[object] = set()
        self._inside_dots = _InsideDot(self.unnamed)

    def is_named(self, x: Sharded) -> bool:
        return x.key not in self.unnamed

    def for_block(self) -> Hooks:
        return TwoForms(self.across_forms, self.without_trades)

    def for_op(self, op: Op) -> Hooks:
        return self._inside_dots if op.name in _DOTS else self

    def computed(self, ctx: Context, op: Op, args: Sequence[Sharded], results: Sequence[Sharded]) -> None:
        if op.name in _DOTS:
            keys = args[0].key, args[1].key, results[0].key
            self._unnamed_by_dots.update(keys)
            self.unnamed.update(keys)
        elif op.name in ALL_ELEMENTWISE:
            # Computed where its operands agree, it takes the form of the first.
            if args[0].key in self._unnamed_by_dots and all(arg.tiling is results[0].tiling for arg in args):
                self.unnamed.add(results[0].key)
        elif op.name == "reduce":
            # It has the form of its operand, unless it is already cut as it is wanted.
            is_as_wanted = results[0].tiling is ctx.tiling_of(op.results[0])
            if not (is_as_wanted or is_named(ctx, args[0])):
                self.unnamed.update(result.key for result in results)

    def resharder(self, ctx: Context, x: Sharded, target: Tiling) -> Resharder:
        """Targets are named, unless the rule calls `reshard_unnamed`."""
        if target.copies > 1 and not self.is_named(x) and _sees_both_forms(ctx):
            return self.across_forms
        return ctx.job.reshard

    def waypoint(self, ctx: Context, x: Sharded, between: Tiling) -> Sharded:
        """A new waypoint has the form of `x`. One that an earlier op left behind may have the other."""
        is_new = not ctx.has_resharded(x, between)
        waypoint = ctx.reshard(x, between)
        if not is_new and ctx.behaviours.reshards_remember_their_form and self.is_named(x) != self.is_named(waypoint):
            ctx.forget_reshard(x, between)
            return self.waypoint(ctx, x, between)
        if is_new and not self.is_named(x):
            self.unnamed.add(waypoint.key)
        return waypoint

    def rungs_onward(self, rungs: Rungs, x: Sharded, waypoint: Sharded, target: Tiling) -> Rungs:
        forms_differ = self.is_named(x) != self.is_named(waypoint)
        return self.without_trades if forms_differ and target.copies > 1 else rungs


class _InsideDot(Hooks):
    """A dot has only device arrays. So it misses no all-to-all, and the reshards that it leaves behind are unnamed."""

    def __init__(self, unnamed: set[object]) -> None:
        self._unnamed = unnamed

    def resharded(self, result: Sharded) -> None:
        self._unnamed.add(result.key)


def is_named(ctx: Context, x: Sharded) -> bool:
    """Whether XLA knows the tiling of `x` by the names of axes."""
    forms = ctx.hooks
    return isinstance(forms, TwoForms) and _sees_both_forms(ctx) and forms.is_named(x)


def unnamed(ctx: Context, x: Sharded) -> Sharded:
    """`x`, of which XLA has only the device array from now on."""
    if isinstance(ctx.hooks, TwoForms):
        ctx.hooks.unnamed.add(x.key)
    return x


def reshard_unnamed(ctx: Context, x: Sharded, target: Tiling) -> Sharded:
    """`ctx.reshard`, to a tiling that XLA has worked out as a device array."""
    forms = ctx.hooks
    if x.tiling is target or not (isinstance(forms, TwoForms) and _sees_both_forms(ctx)):
        return ctx.reshard(x, target)
    misses_trades = target.copies > 1 and forms.is_named(x)
    resharder = forms.across_forms if misses_trades else ctx.job.reshard
    return unnamed(ctx, ctx.reshard_by(resharder, x, target))


def reshard_like(ctx: Context, x: Sharded, model: Sharded) -> Sharded:
    """`ctx.reshard`, to the tiling of `model` in the form that it has."""
    return ctx.reshard(x, model.tiling) if is_named(ctx, model) else reshard_unnamed(ctx, x, model.tiling)


def _sees_both_forms(ctx: Context) -> bool:
    """Groups, and the steps that a reshard takes, know only device arrays."""
    return ctx.size == ctx.groups.size and not ctx.is_resharding
