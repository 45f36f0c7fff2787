"""Windowed einsums, or collective matmuls: a loop in which devices multiply one piece while the next is on its way.

On a ring of four devices, each passing to the one before it:

    [16@a, 8] @ [8, 32@a] -> [16@a, 32]     the right operand's shards go round, in place of an all-gather
    [16, 8@a] @ [8@a, 32] -> [16@a, 32]     partial sums go round, in place of a reduce-scatter

A *window* is the piece that one turn works on. XLA for GPU does this only from a size that a flag sets. With an even
number of devices it takes two turns in each iteration, and then sends once more than it needs to. By its published
flags, XLA for TPU does it from 256 MiB, and sends half of the windows each way round the ring.

XLA: GetWindowedEinsumConfiguration and EmitWindowedDotGeneral, in dot_handler.cc.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spmdsim.compiler.flags import Flags
from spmdsim.compiler.partition.context import Context, Pairs
from spmdsim.compiler.partition.dot.contraction import LHS, OUT, RHS, Contraction, Multiply
from spmdsim.compiler.partition.reasons import Reshard
from spmdsim.compiler.partition.sharded import Sharded
from spmdsim.compiler.partition.sides import Dims, on
from spmdsim.ir import NO_ATTRS, Attrs, Op, Value
from spmdsim.ir.builder import Index
from spmdsim.sharding.devices import memoised
from spmdsim.sharding.tiling import Tiling

WINDOWED = "windowed_einsum"
"""The frontend attribute of a loop that takes two turns at a time. It says what goes round: "lhs", "rhs" or "sums"."""
BOTH_WAYS = "both ways"
"""What it says instead if the two turns go in opposite directions."""
_LONGEST_RING_OF_A_TPU = 32
_FLOPS_FOR_A_BYTE = 5000  # What a v4, v5e or v5p multiplies while a byte crosses a link. XLA's own figures are closed.


class Ring(NamedTuple):
    """What goes round, and between which devices."""

    side: int
    """An operand, or `OUT` for partial sums. Its shards are the windows."""
    dims: Dims
    """The dimensions in which one window differs from the next."""
    order: Tiling
    """Devices pass to the holder of the tile before theirs. It has one dimension."""
    weighed: int
    """The side whose size is held against the threshold."""


# Whether to loop


def ring_for(ctx: Context, op: Op, c: Contraction) -> Ring | None:
    """The first ring that fits, of those that move enough. No ring is formed among more devices than NVLink joins."""
    options = ctx.job.options
    longest = {"gpu": options.nvlink_domain, "tpu": _LONGEST_RING_OF_A_TPU}.get(options.platform, 0)
    if c.want.size > longest or not (rings := _rings(c)):
        return None
    ring = next((ring for ring in rings if _is_large(ctx, op, c, ring)), None)
    if ring and options.platform == "gpu" and not ctx.behaviours.windowed_einsums_need_no_card:
        ctx.caveat(
            f"On real GPUs this may be a windowed einsum. jax {ctx.behaviours.version} forms none when it compiles "
            "without them, and that is what is predicted. The latest jax forms them either way."
        )
        return None
    return ring


def _is_large(ctx: Context, op: Op, c: Contraction, ring: Ring) -> bool:
    flags, size = ctx.job.options.flags, c.types[ring.weighed].bytes
    if op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("_xla_collective_matmul") == "none":
        return False
    if ctx.job.options.platform == "tpu":
        kind = "reduce_scatter" if ring.side == OUT else "all_gather"
        mib = flags.xla_jf_spmd_threshold_for_windowed_einsum_mib
        is_asked_for = mib < Flags.xla_jf_spmd_threshold_for_windowed_einsum_mib
        is_on = getattr(flags, f"xla_tpu_enable_windowed_einsum_for_{kind}")
        return is_on and size >= mib << 20 and (is_asked_for or _pays(c, ring))
    if (least := flags.xla_gpu_operand_bytes_threshold_for_windowed_einsum) >= 0:
        return sum(operand.type.bytes for operand in op.operands) >= least
    return size >= flags.xla_gpu_threshold_for_windowed_einsum_mib << 20


def _pays(c: Contraction, ring: Ring) -> bool:
    """Whether the time that is hidden is more than that of the one permute before or after the loop."""
    contracted = math.prod(c.types[LHS].shape[dim] for dim in on(LHS, c.roles.contracting))
    multiplying = 2 * c.types[OUT].size * contracted / c.want.size
    sending = c.types[ring.side].bytes * _FLOPS_FOR_A_BYTE / 2
    return min(multiplying, sending) > 2 * sending / ring.order.tiles


@memoised
def _rings(c: Contraction) -> tuple[Ring, ...]:
    """An operand that fits the result stays put, and the other goes round. If neither fits, the sums may."""
    roles, everyone = c.roles, Tiling.in_order((c.want.size,))
    if roles.has_groups:
        return ()
    rings = []
    for side in LHS, RHS:
        other, free = 1 - side, roles.free[side]
        if not c.spans(OUT, free):
            continue
        if c.carry(OUT, side, free) is c.tilings[side]:
            cuts = (roles.contracting, roles.free[other], roles.batch)
            rings += [Ring(other, dims, everyone, other) for dims in cuts if c.spans(other, dims)]
        elif c.spans(LHS, roles.contracting) and c.spans(RHS, roles.contracting):
            rings.append(Ring(OUT, free, everyone, OUT))
    return (*rings, *_rings_side_by_side(c))


def _rings_side_by_side(c: Contraction) -> list[Ring]:
    """Data and sequence parallelism at once: `[b@x, s@y, e] @ [e, h@y] -> [b@x, s, h@y]` has a ring for each x.

    XLA compares the three tilings dimension by dimension, whatever their roles, so the ranks must suit.
    """
    lhs, rhs, want = c.tilings
    cut = [dim for dim in c.roles.free[LHS] if c.tiles(LHS, (dim,)) > 1]
    whole = tuple(dim for dim in cut if c.tiles(OUT, (dim,)) == 1)
    ranks_suit = rhs.rank <= lhs.rank == want.rank
    if not (len(cut) == 2 and len(whole) == 1 and c.spans(LHS, c.roles.free[LHS]) and ranks_suit):
        return []
    (along,) = on(LHS, whole)
    rest, order = lhs.replicate([along]), lhs.project([along])
    fits = c.carry(OUT, LHS, c.roles.free[LHS]) is rest and c.carry(OUT, RHS, c.roles.free[RHS]) is rhs
    lined_up = rest.merge(rhs.project([*[None] * (lhs.rank - rhs.rank), *range(rhs.rank)])) is want
    later = lhs.devices.rows(along).to_numpy()[:, 1:].ravel()
    ascending = (np.diff(later) > 0).all()
    return [Ring(LHS, whole, order, RHS)] if fits and lined_up and want.copies == 1 and ascending else []


def shares_an_operand(ctx: Context, args: Sequence[Sharded]) -> bool:
    """Whether an operand was on the left in an earlier loop over shards. XLA hopes to reuse what that moved."""
    for arg in args:
        made = arg.value.op if arg.key is arg.value and arg.value not in ctx.draft.captured else None
        key = made.operands[0] if made and made.name in ("reshape", "transpose") else arg.key
        if (WINDOWED, key) in ctx.draft.known:
            return True
    return False


# The loops


def multiply_in_turns(ctx: Context, c: Contraction, ring: Ring, args: Sequence[Sharded], multiply: Multiply) -> Value:
    """One device's tile of the result. Costs a permute of one window in each turn."""
    loop = _Loop(ctx, c, ring, multiply)
    with ctx.strategy("windowed einsum"):
        return loop.pass_sums(args) if ring.side == OUT else loop.pass_shards(args)


class _Loop:
    """Writes one windowed einsum. Windows are numbered by the place in the ring of the device that they belong to."""

    def __init__(self, ctx: Context, c: Contraction, ring: Ring, multiply: Multiply) -> None:
        self.ctx, self.c, self.ring, self.multiply = ctx, c, ring, multiply
        self.turns = ring.order.tiles
        options = ctx.job.options
        self.both_ways = options.platform == "tpu" and self.turns == ctx.size and self.turns % 4 == 0
        in_pairs = options.platform == "tpu" or options.flags.xla_gpu_multi_streamed_windowed_einsum
        self.in_pairs = in_pairs and self.turns == ctx.size and self.turns % 2 == 0

    def pass_shards(self, args: Sequence[Sharded]) -> Value:
        """Each shard in turn meets the other operand. The products are added up, or else laid side by side."""
        ctx, c, side, dims = self.ctx, self.c, self.ring.side, self.ring.dims
        moving = ctx.mask(args[side], 0, on(side, c.roles.contracting))
        ctx.draft.known[WINDOWED, (moving if side == LHS else args[LHS]).key] = moving.value
        shared = dims if dims in (c.roles.contracting, c.roles.batch) else ()
        other, result = self._in_windows(1 - side, shared), self._in_windows(OUT, dims)
        fixed = ctx.resize(args[1 - side].value, other.padded_shape(args[1 - side].value.shape))

        def times(window: Value, part: Value) -> Value:
            return self.multiply(window, part) if side == LHS else self.multiply(part, window)

        def turn(window: Value, number: Value, total: Value) -> Value:
            product = times(window, self._window(fixed, other, number))
            if not result.is_tiled:
                return ctx.add(total, product)
            return ctx.dynamic_update_slice(total, product, self._starts(result, product.shape, number))

        def send(window: Value, places: int = -1) -> Value:
            ctx.job.reasons.start(Reshard(args[side], args[side].tiling.replicate(on(side, dims)), ctx.groups))
            arrived = self._send(window, places, "pass shards round a ring")
            ctx.job.reasons.finish(args[side].value)
            return arrived

        def body(more: Value, window: Value, number: Value, total: Value) -> list[Value]:
            for _ in range(1 + self.in_pairs):
                arrived = send(window) if self.in_pairs else self._unless_last(more, send, window)
                window, number, total = arrived, self._after(number, 1), turn(window, number, total)
            return [window, number, total]

        def both_ways(_: Value, ahead: Value, behind: Value, up: Value, down: Value, total: Value) -> list[Value]:
            carries = [send(ahead), send(behind, 1), self._after(up, 1), self._after(down, -1)]
            if dims is not c.roles.contracting:
                return [*carries, turn(behind, down, turn(ahead, up, total))]
            parts = [self._window(fixed, other, number) for number in (up, down)]  # One longer dot, and one sum.
            both = ctx.concatenate([ahead, behind], on(side, dims)[0]), ctx.concatenate(parts, on(1 - side, dims)[0])
            return [*carries, ctx.add(total, times(*both))]

        zeros = ctx.full(c.shard(OUT).with_shape(result.padded_shape(c.shard(OUT).shape)), 0)
        own = ctx.ordinal(self.ring.order, 0)
        if self.both_ways:
            *_, total = self._repeat(both_ways, moving.value, send(moving.value, 1), own, self._after(own, -1), zeros)
        else:
            *_, total = self._repeat(body, moving.value, own, zeros)
        return ctx.resize(total, c.shard(OUT).shape)

    def pass_sums(self, args: Sequence[Sharded]) -> Value:
        """The sum for each tile of the result visits every device, and its own last."""
        ctx, c = self.ctx, self.c
        side = LHS if self.ring.dims is c.roles.free[LHS] else RHS
        operands = [ctx.mask(arg, 0).value for arg in self._contracted_alike(args)]
        rows = self._in_windows(side, self.ring.dims)
        operands[side] = ctx.resize(operands[side], rows.padded_shape(operands[side].shape))

        def product(number: Value) -> Value:
            return self.multiply(*(self._window(x, rows, number) if i == side else x for i, x in enumerate(operands)))

        def added(total: Value, number: Value) -> Value:
            return ctx.add(total, product(number))

        def send(total: Value, places: int = -1) -> Value:
            return self._send(total, places, "pass partial sums round a ring")

        def one_turn(more: Value, total: Value, number: Value) -> list[Value]:
            number = self._after(number, 1)
            return [self._unless_last(more, send, added(total, number)), number]

        def two_turns(_: Value, odd: Value, even: Value, number: Value) -> list[Value]:
            """Two sums, each of which visits every other device. One ends at its own, and one just before."""
            odd, even = send(odd, -2), send(added(even, number), -2)
            return [added(odd, self._after(number, 3)), even, self._after(number, 2)]

        def both_ways(_: Value, ahead: Value, behind: Value, up: Value, down: Value) -> list[Value]:
            """Two sums, each of which visits half of the devices. One ends at its own, and one just before."""
            sent, made = (send(ahead), send(behind, 1)), [product(up), product(down)]
            apart = ctx.emit_op("optimization_barrier", made, [each.type for each in made])  # The dots need not wait.
            return [*map(ctx.add, sent, apart.results), self._after(up, 1), self._after(down, -1)]

        zeros, own = ctx.full(c.shard(OUT), 0), ctx.ordinal(self.ring.order, 0)
        if self.both_ways:
            numbers = self._after(own, 1 - self.turns // 2), self._after(own, self.turns // 2)
            ahead, behind, *_ = self._repeat(both_ways, zeros, zeros, *numbers)
            return ctx.add(ahead, send(behind, 1))
        if not self.in_pairs:
            return self._repeat(one_turn, zeros, own)[0]
        odd, even, _ = self._repeat(two_turns, zeros, zeros, own)
        return ctx.add(send(odd, 1), even)

    def _contracted_alike(self, args: Sequence[Sharded]) -> list[Sharded]:
        """The operands, once the one with the smaller shard is cut as the other is."""
        c = self.c
        light = LHS if c.shard(LHS).bytes < c.shard(RHS).bytes else RHS
        tiling = c.carry(1 - light, light, c.roles.contracting)
        return [self.ctx.reshard(arg, tiling) if side == light else arg for side, arg in enumerate(args)]

    # Windows

    def _in_windows(self, side: int, dims: Dims) -> Tiling:
        """How one device's part of a side is cut into windows, as if each lay on the device that it belongs to."""
        return self.c.carry(self.ring.side, side, dims)

    def _window(self, x: Value, windows: Tiling, number: Value) -> Value:
        shape = windows.shard_shape(x.shape)
        return self.ctx.dynamic_slice(x, self._starts(windows, shape, number), shape)

    def _starts(self, windows: Tiling, shape: Sequence[int], number: Value) -> list[Index]:
        starts: list[Index] = [0] * len(shape)
        for dim in windows.cut_dims:
            in_order = windows.project([dim]) is self.ring.order
            place = number if in_order else self.ctx.lookup(windows.devices.coordinates(dim), number)
            starts[dim] = self.ctx.mul(place, shape[dim])
        return starts

    def _after(self, number: Value, places: int) -> Value:
        return self.ctx.binary("remainder", self.ctx.add(number, places % self.turns), self.turns)

    # Control

    def _send(self, x: Value, places: int, why: str) -> Value:
        tiling, dim = self.ring.order, 0
        if tiling.is_partial:
            tiling, (dim,) = self.c.tilings[LHS], on(LHS, self.ring.dims)
        with self.ctx.strategy(why):
            return self.ctx.permute(x, tiling, _shift(dim, places))

    def _unless_last(self, more: Value, send: Callable[[Value], Value], x: Value) -> Value:
        with self.ctx.draft.region() as sending:
            sending.returns = [send(x)]
        with self.ctx.draft.region() as keeping:
            keeping.returns = [x]
        return self.ctx.emit("if", (more,), x.type, NO_ATTRS, (sending, keeping))

    def _repeat(self, body: Callable[..., list[Value]], *carries: Value) -> Sequence[Value]:
        """The carries after all turns. `body` is told whether more will follow, and gives the next carries."""
        ctx = self.ctx
        initial = [*carries, ctx.scalar(0)]
        types = [value.type for value in initial]
        with ctx.draft.region(*types) as condition:
            condition.returns = [ctx.compare(condition.args[-1], "LT", self.turns)]
        with ctx.draft.region(*types) as block:
            done = ctx.add(block.args[-1], 1 + self.in_pairs)
            block.returns = [*body(ctx.compare(done, "LT", self.turns), *block.args[:-1]), done]
        mark = Attrs(**{WINDOWED: BOTH_WAYS if self.both_ways else ("lhs", "rhs", "sums")[self.ring.side]})
        attrs = Attrs(**{"mhlo.frontend_attributes": mark}) if self.in_pairs else NO_ATTRS
        return ctx.emit_op("while", initial, types, attrs, (condition, block)).results[:-1]


@memoised
def _shift(dim: int, places: int) -> Pairs:
    return lambda ids: np.stack([ids, np.roll(ids, -places, dim)], axis=-1)
