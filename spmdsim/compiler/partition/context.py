"""What a partition rule works with: a set of devices, and the block that they all run.

A rule writes local ops as on any `Builder`. The context adds what involves other devices: where
this device is in a tiling, the collectives, and `reshard`. A rule that sums a row-sharded array:

    x = ctx.mask(x, 0)                          # padding must not count
    partial = ctx.emit("reduce", ...)
    total = ctx.combine(partial, x.tiling, [0])  # an all-reduce

`ctx.within(groups)` is a context for the members of one group. Code written for it runs in every
group at once, so a rule can split off some dimensions and call itself on the rest.

XLA: PartitionedHlo::PartitioningState and SPMDCollectiveOpsCreator.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from spmdsim.compiler.options import Options
from spmdsim.compiler.partition.reasons import COMBINE, ReasonTracker, Reshard, name_of
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import NOWHERE, Attrs, Block, Channel, Literal, Module, Op, Type, Value, tensor
from spmdsim.ir.builder import Builder, Draft, Index, combiner, index_dtype, replaced
from spmdsim.ir.dataflow import Users, users
from spmdsim.ir.ops import unused_channel_id
from spmdsim.records.source import Caveat
from spmdsim.sharding.devices import DeviceArray, Digit, memoised
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.placement import tiling_of
from spmdsim.sharding.tiling import Tiling

T = TypeVar("T")

Pairs = Callable[[NDArray[np.int64]], Any]
"""Given a tiling's device array, lists (source, target) pairs. It is called only if somebody looks."""

Resharder = Callable[["Context", Sharded, Tiling], Sharded]
"""Writes the ops of a reshard that has not been made before."""

Rungs = tuple[Callable[["Context", Sharded, Tiling], Sharded | None], ...]
"""Ways to reshard, in the order that they are tried. Each may decline."""


@dataclass(eq=False)
class Job:
    """What all contexts share while one module is partitioned."""

    module: Module
    options: Options
    reasons: ReasonTracker
    reshard: Resharder
    """For `Context.reshard`. It is handed in, since it is itself written on a context."""
    replicate: Resharder
    """Likewise for `Context.replicate`."""
    shards: dict[Value, Sharded] = field(default_factory=dict)
    """What has become of each value of the annotated program."""
    caveats: list[Caveat] = field(default_factory=list)
    local_ops: dict[object, Any] = field(default_factory=dict)
    """The walk's cache of ops that needed no communication."""

    @cached_property
    def channel(self) -> Channel:
        """What marks our collectives as being across partitions."""
        return Channel(unused_channel_id(self.module.walk()))

    @cached_property
    def users(self) -> Users:
        return users(self.module.main.body)


class Hooks:
    """The points at which one of XLA's oddities can step into the walk or a reshard.

    As written here they change nothing: this is the textbook partitioner. `quirks/named_shardings.py` overrides them.
    """

    def for_block(self) -> Hooks:
        """The hooks inside a loop's body, a branch or a callee."""
        return self

    def for_op(self, op: Op) -> Hooks:
        """The hooks while the rule for `op` runs."""
        return self

    def computed(self, ctx: Context, op: Op, args: Sequence[Sharded], results: Sequence[Sharded]) -> None:
        """An op with several operands has been written. Its results are not yet resharded as they are wanted."""

    def resharder(self, ctx: Context, x: Sharded, target: Tiling) -> Resharder:
        """What is to take `x` to `target`."""
        return ctx.job.reshard

    def resharded(self, result: Sharded) -> None:
        """A new reshard has been written."""

    def waypoint(self, ctx: Context, x: Sharded, between: Tiling) -> Sharded:
        """`x` cut by `between`, on its way to another tiling."""
        return ctx.reshard(x, between)

    def rungs_onward(self, rungs: Rungs, x: Sharded, waypoint: Sharded, target: Tiling) -> Rungs:
        """Which of `rungs` are tried for the rest of that way."""
        return rungs


class Context(Builder):
    """Writes one block for `size` devices: all of them, or the members of each row of `groups`."""

    def __init__(self, job: Job, draft: Draft, groups: DeviceArray, hooks: Hooks, manual: tuple[str, ...] = ()) -> None:
        super().__init__(draft)
        self.job = job
        self.groups = groups
        self.size = groups.shape[1]
        self.hooks = hooks
        self.manual = manual
        self._reshards: dict[tuple[object, Tiling, Tiling], Sharded] = {}  # By key, source and target.
        self.memo: dict[object, Any] = {}  # For a rule's own results that later ops may share.
        self._inner: dict[DeviceArray, Context] = {}

    @property
    def behaviours(self) -> Behaviours:
        return self.job.options.behaviours

    def within(self, groups: DeviceArray) -> Context:
        """The context of one row of `groups`. Later ops get the same one, with its reshards.

        A known gap: where the groups lie along parts of an axis, XLA can list the same groups in two ways. Two dots
        that need one operand then gather it twice, and here they gather it once.
        """
        if groups not in self._inner:
            everyone = groups.in_each(self.groups)
            rows = everyone.reshape(everyone.size // groups.shape[1], groups.shape[1])
            self._inner[groups] = Context(self.job, self.draft, rows, self.hooks, self.manual)
        return self._inner[groups].with_hooks(self.hooks)

    def with_hooks(self, hooks: Hooks) -> Context:
        """This context, with its draft and all that it remembers, but under other hooks."""
        if hooks is self.hooks:
            return self
        view = object.__new__(type(self))  # Every dot comes here, and copy.copy is slow.
        vars(view).update(vars(self), hooks=hooks)
        return view

    def aside(self) -> Context:
        """A context with an empty draft: for a region's body, or a trial that is thrown away."""
        return Context(self.job, Draft(self.draft.origin), self.groups, self.hooks, self.manual)

    def caveat(self, message: str) -> None:
        """Tells the user that something about the current op is a guess."""
        origin = self.draft.origin
        self.job.caveats.append(Caveat(message, (origin.loc if origin else NOWHERE).source))

    # Strategies

    def strategy(self, name: str) -> ReasonTracker:
        """`with ctx.strategy(name):` puts the name in the reason of each collective inside."""
        return self.job.reasons.under(name)

    def first(self, strategies: Iterable[Callable[..., T | None]], *args: Any) -> T | None:
        """Calls each `strategy(ctx, *args)` under its own name, until one does not decline."""
        for strategy in strategies:
            with self.strategy(name_of(strategy)):
                result = strategy(self, *args)
            if result is not None:
                return result
        return None

    def explained(self, value: Value) -> Value:
        """Gives the op that made `value` the reason that holds now."""
        assert value.op is not None
        value.op.why = self.job.reasons.reason(self.draft.origin, value.op.name)
        return value

    # Tilings and sharded values

    def tiling_of(self, value: Value) -> Tiling:
        """The tiling that propagation chose for a value of the annotated program."""
        return tiling_of(value.sharding, value.type.rank, self.size, self.manual)

    def replicated(self, rank: int) -> Tiling:
        return Tiling.replicated(rank, self.size)

    def reshard(self, x: Sharded, target: Tiling) -> Sharded:
        """`x` cut by `target`. Each reshard is made once in a block, and the way back is free.

        That memory does not reach past a sharding constraint, into a loop's or a branch's body or a manual region, or
        to a function's lone result. Nor is there a free way back for the results of an op that has several, or for a
        dot's sum that was sliced after its all-reduce.
        """
        if x.tiling is target:
            return x
        return self.reshard_by(self.hooks.resharder(self, x, target), x, target)

    def replicate(self, x: Sharded) -> Sharded:
        """`x` on every device. Unlike `reshard`, it gathers even a broadcast scalar. XLA: Replicate."""
        if x.tiling.is_replicated:
            return x
        return self.reshard_by(self.job.replicate, x, self.replicated(x.rank))

    def reshard_by(self, resharder: Resharder, x: Sharded, target: Tiling) -> Sharded:
        """The earlier reshard of `x` to `target` if there is one, or else a new one that `resharder` writes."""
        if not x.value.type.is_tensor:
            return x
        reasons, reshard = self.job.reasons, Reshard(x, target, self.groups)
        reasons.start(reshard)
        result = self._reshards.get((x.key, x.tiling, target))
        if result is None or result.shape != x.shape:
            result = resharder(self, x, target)
            if result.value is x.value:
                result = result.copy()
            self.hooks.resharded(result)
            self.remember_reshard(result, x)
            self.remember_reshard(x, result)
        reasons.finish(result.value)
        return result

    @property
    def is_resharding(self) -> bool:
        """Whether what is being written is a step of some reshard."""
        return bool(self.job.reasons.open_reshards)

    def remember_reshard(self, x: Sharded, result: Sharded) -> None:
        """Gives `result` to the next op that needs `x` cut like it."""
        self._reshards[x.key, x.tiling, result.tiling] = result

    def has_resharded(self, x: Sharded, target: Tiling) -> bool:
        return (x.key, x.tiling, target) in self._reshards

    def forget_reshard(self, x: Sharded, target: Tiling) -> None:
        """Makes the next op that needs `x` cut by `target` pay for it, even if that is only the way back."""
        self._reshards.pop((x.key, x.tiling, target), None)

    def per_device(self, op: Op, args: Iterable[Sharded], tiling: Tiling, attributes: Attrs | None = None) -> Sharded:
        """Runs `op` on the shards as they are. Its one result is then cut by `tiling`."""
        whole = op.results[0].type
        operands = [arg.value for arg in args]
        local = shard_type(whole, tiling)
        value = self.emit(op.name, operands, local, attributes or op.attrs, op.regions)
        return Sharded(value, whole.shape, tiling)

    def per_device_all(self, op: Op, args: Iterable[Sharded], tilings: Sequence[Tiling]) -> list[Sharded]:
        """`per_device` for an op with any number of results."""
        pairs = list(zip(op.results, tilings))
        types = [shard_type(result.type, tiling) for result, tiling in pairs]
        local = self.emit_op(op.name, [arg.value for arg in args], types, op.attrs, op.regions)
        return [Sharded(v, r.shape, t) for v, (r, t) in zip(local.results, pairs)]

    def mask(self, x: Sharded, fill: Any, dims: Iterable[int] | None = None, left: Iterable[int] = ()) -> Sharded:
        """Puts `fill` in the padding of `dims`, or of all. Along `left` the padding comes first."""
        valid = None
        for dim in range(x.rank) if dims is None else dims:
            padding = -x.shape[dim] % x.tiling.counts[dim]
            if not padding:
                continue
            start = self.offset(x.tiling, dim, x.value.shape[dim])
            index = self.add(self.iota(x.value.shape, dim), start)
            direction, bound = ("GE", padding) if dim in left else ("LT", x.shape[dim])
            inside = self.compare(index, direction, bound)
            valid = inside if valid is None else self.binary("and", valid, inside)
        return x if valid is None else Sharded(self.select(valid, x.value, fill), x.shape, x.tiling)

    # Where this device is

    def ordinal(self, tiling: Tiling, dim: int) -> Value:
        """Which tile this device holds along `dim`, as an i32 scalar. Dimension `rank`: which copy."""
        return self.coordinate(tiling.devices, dim)

    def offset(self, tiling: Tiling, dim: int, shard_size: int) -> Value:
        """Where this device's shard starts along `dim`."""
        ordinal = self.ordinal(tiling, dim)
        if tiling.devices.shape[dim] == 1:
            return ordinal
        dtype = index_dtype(tiling.devices.shape[dim] * shard_size)
        return self._once((ordinal, shard_size), lambda: self.mul(self.convert(ordinal, dtype), shard_size))

    def coordinate(self, devices: DeviceArray, dim: int) -> Value:
        """This device's index along `dim` of an array of the context's devices."""
        everyone = devices.in_each(self.groups)
        by_dim = everyone.digits_by_dim()
        if devices.shape[dim] == 1:
            return self.scalar(0)
        if by_dim is not None:
            return self._once(by_dim[dim + 1], lambda: self._read(by_dim[dim + 1]))
        table = Literal(tensor((everyone.size,), "i32"), lambda: everyone.coordinates(dim + 1))
        return self._once((everyone, dim), lambda: self.lookup(table, self.partition_id()))

    def _read(self, digits: Sequence[Digit]) -> Value:
        """The number that some digits of this device's id make: (4, 2) gives `id / 2 % 4`."""
        number: Index = 0
        for size, stride in digits:
            digit = self.div(self.partition_id(), stride)
            if size * stride < self.groups.size:
                digit = self.binary("remainder", digit, size)
            number = self.add(self.mul(number, size), digit) if isinstance(number, Value) else digit
        return self.scalar(number)

    def partition_id(self) -> Value:
        """This device among all of the program's, as an i32 scalar."""

        def write() -> Value:
            return self.convert(self.emit("partition_id", (), tensor((), "ui32")), "i32")

        return self._once("partition_id", write)

    def _once(self, meaning: object, write: Callable[[], Value]) -> Value:
        known = self.draft.known
        if meaning not in known:
            known[meaning] = write()
        return known[meaning]

    # Collectives. `rows` has a row of this context's devices for each group, and None means all.

    def all_gather(self, x: Value, rows: DeviceArray | None, dim: int) -> Value:
        """Concatenates the values of each row's devices along `dim`."""
        members = self._members(rows)
        type = x.type.with_shape(replaced(x.shape, dim, x.shape[dim] * members.shape[-1]))
        attributes = _global_ids(members, self.job.module.replicas, self.job.channel, all_gather_dim=dim)
        return self.explained(self.emit("all_gather", (x,), type, attributes))

    def all_reduce(self, x: Value, rows: DeviceArray | None = None, by: str | Block = "add") -> Value:
        """Combines the values of each row's devices, by a binary op's name or by a region."""
        region = combiner(by, x.type.dtype) if isinstance(by, str) else by
        attributes = _global_ids(self._members(rows), self.job.module.replicas, self.job.channel)
        return self.explained(self.emit("all_reduce", (x,), x.type, attributes, (region,)))

    def all_to_all(self, x: Value, rows: DeviceArray | None, split: int, join: int) -> Value:
        """Sends the i-th piece along `split` to a row's i-th device, and concatenates what arrives along `join`."""
        members = self._members(rows)
        shape = list(x.shape)
        shape[split] //= members.shape[-1]
        shape[join] *= members.shape[-1]
        type = x.type.with_shape(tuple(shape))
        return self.explained(self.emit("all_to_all", (x,), type, _exchange(members, self.job.channel, split, join)))

    def permute(self, x: Value, tiling: Tiling, pairs: Pairs) -> Value:
        """Sends `x` along the pairs that `pairs(device array)` lists. The others receive zeros."""
        attributes = _routes(self.groups, self.job.channel, tiling.devices, pairs)
        return self.explained(self.emit("collective_permute", (x,), x.type, attributes))

    def combine(self, partial: Value, tiling: Tiling, dims: Iterable[int], by: str | Block = "add") -> Value:
        """Finishes a reduction over `dims` of `tiling`: an all-reduce for each, the last first.

        XLA: AllReduceAlongShardingDims.
        """
        for dim in reversed(tuple(dims)):
            if tiling.devices.shape[dim] > 1:
                with self.strategy(COMBINE):
                    partial = self.all_reduce(partial, tiling.devices.rows(dim), by)
        return partial

    def _members(self, rows: DeviceArray | None) -> DeviceArray:
        return self.groups if rows is None else rows.in_each(self.groups)


def shard_type(whole: Type, tiling: Tiling) -> Type:
    """The type of one device's part."""
    return whole.with_shape(tiling.shard_shape(whole.shape)) if tiling.tiles > 1 else whole


@memoised
def _listed(members: DeviceArray, replicas: int) -> Groups:
    """The groups in every replica, by global id: replica * partitions + partition."""
    width = members.shape[-1]
    starts = range(0, replicas * members.size, members.size)
    return Groups(width, lambda: np.add.outer(starts, members.to_numpy()).reshape(-1, width))


@memoised
def _global_ids(members: DeviceArray, replicas: int, channel: Channel, **more: int) -> Attrs:
    return Attrs(
        replica_groups=_listed(members, replicas),
        channel_handle=channel,
        use_global_device_ids=True,
        **more,
    )


@memoised
def _exchange(members: DeviceArray, channel: Channel, split: int, join: int) -> Attrs:
    return Attrs(
        replica_groups=_listed(members, 1),
        channel_handle=channel,
        split_dimension=split,
        concat_dimension=join,
        split_count=members.shape[-1],
    )


@memoised
def _routes(groups: DeviceArray, channel: Channel, devices: DeviceArray, pairs: Pairs) -> Attrs:
    def build() -> NDArray[np.int64]:
        in_group = np.asarray(pairs(devices.to_numpy()), np.int64).reshape(-1, 2)
        return groups.to_numpy()[:, in_group].reshape(-1, 2)

    return Attrs(source_target_pairs=Groups(2, build), channel_handle=channel)
