"""Who sends what to whom in a halo exchange. This is arithmetic only: `exchange` writes the ops.

All devices run one program, so in one permute every sender sends the same range of its shard: a
*message*. There are two ways to choose messages. With 16 elements in 4 shards:

    by neighbour    shard i wants [4i - 1, 4i + 5). Every shard sends [3, 4) one place up and
                    [0, 1) one place down: a message for each side and each distance.

    compact         shard i wants [i, i + 1), as for x[:4]. Only shard 0 has anything to send, so
                    it sends [1, 2) to shard 1, then [2, 3) to shard 2, then [3, 4) to shard 3.

The first sends everyone as much as the neediest shard wants; the second lists senders and receivers
one by one, and pays off when shards want a little from far away.

XLA: ExchangeHalo, ExchangeHaloCompact and the choice in ExchangeHaloAndGetValidData.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from spmdsim.compiler.partition.halo.reach import Reach
from spmdsim.sharding.devices import memoised


class Shift(NamedTuple):
    """Each of the first `shards` sends `distance` places up. Off the end is nowhere, unless they form a `ring`."""

    distance: int
    shards: int
    ring: bool = False

    @property
    def links(self) -> tuple[tuple[int, int], ...]:
        if self.ring:
            return tuple((i, (i + self.distance) % self.shards) for i in range(self.shards))
        return tuple((i, i + self.distance) for i in range(self.shards) if 0 <= i + self.distance < self.shards)


@dataclass(frozen=True, eq=False)
class Listed:
    """Pairs of ordinals: sender, receiver. It may be long, so it compares by identity."""

    links: tuple[tuple[int, int], ...]


class Message(NamedTuple):
    """The elements `[start, limit)` of each sender's shard."""

    start: int
    limit: int
    moves: Shift | Listed


class NeighbourRoute(NamedTuple):
    """Messages that, joined in order, make one run. It begins `first` elements after the receiver's own shard does."""

    messages: tuple[Message, ...]
    first: int


class CompactRoute(NamedTuple):
    """Messages from anywhere, each with its own list of senders and receivers."""

    messages: tuple[Message, ...]


Route = NeighbourRoute | CompactRoute


@memoised
def choose_route(reach: Reach, shard_size: int, extent: int, may_be_compact: bool = True) -> Route | None:
    """XLA's route for an array of `extent` elements, or None where it would rather gather them all.

    It is compact if some halo is more than twice as long as what a shard wants in all.
    """
    everyone, size = range(reach.shards), reach.size
    longest = max(reach.left_halo(shard_size).max(everyone), reach.right_halo(shard_size).max(everyone))
    if not may_be_compact or longest <= 2 * size:
        return by_neighbour(reach, shard_size)
    return None if 2 * size >= reach.shards * shard_size else compact(reach, shard_size, extent)


@memoised
def by_neighbour(reach: Reach, shard_size: int) -> NeighbourRoute | None:
    """One message for each neighbour that any shard reaches, or None if that is as much as the whole array."""
    n = reach.shards
    left, right = reach.left_halo(shard_size), reach.right_halo(shard_size)
    # What the end shards want from beyond the array is padding, which nobody sends.
    sent_left, sent_right = left.max(range(1, n)), right.max(range(n - 1))
    if max(sent_left, sent_right) > shard_size and sent_left + sent_right >= (n - 1) * shard_size:
        return None
    first, limit = -left.max(range(n)), shard_size + right.max(range(n))
    if first >= limit:
        return None
    first, limit = max(first, min(-sent_left, 0)), min(limit, shard_size + max(sent_right, 0))
    messages = [Message(lo, hi, Shift(-owner, n)) for owner, lo, hi in split_at_shards(first, limit, shard_size)]
    return NeighbourRoute(tuple(messages), first)


class _Request(NamedTuple):
    """`receiver` wants `[start, limit)` of some shard, as the elements from `place` on of its own reach."""

    place: int
    receiver: int
    start: int
    limit: int


@memoised
def compact(reach: Reach, shard_size: int, extent: int) -> CompactRoute:
    """Each sender works through the requests made of it, at most one in each permute.

    This is planned shard by shard, once for each distinct window, so it takes longer on a larger mesh. Halos by
    neighbour come from formulas and do not. Even `jnp.pad(u, 1)` comes here once a dimension has more than about twice
    as many shards as a shard has elements.
    """
    requests: dict[int, list[_Request]] = {}
    for i in range(reach.shards):
        start = reach.start(i)
        for owner, lo, hi in split_at_shards(max(start, 0), reach.limit(i), shard_size):
            position = owner * shard_size + lo
            if position >= extent:
                break
            if owner != i:
                requests.setdefault(owner, []).append(_Request(position - start, i, lo, hi))
    waiting = {owner: deque(sorted(requests[owner])) for owner in sorted(requests)}
    messages = []
    while waiting:
        messages.append(_next_message(waiting, shard_size))
        waiting = {owner: queue for owner, queue in waiting.items() if queue}
    return CompactRoute(tuple(messages))


def _next_message(waiting: dict[int, deque[_Request]], shard_size: int) -> Message:
    """Takes every sender's next request that can share a permute with those taken so far.

    The message spans all of them. So a request waits if its receiver is busy, and also if it is for one end
    of a shard while the others are for the far end, since the whole middle would travel too.
    """
    senders: dict[int, int] = {}
    start, limit = shard_size, 0
    for sender, queue in waiting.items():
        request = queue[0]
        head_after_tails = request.start == 0 and limit == shard_size and request.limit < start
        tail_after_heads = request.limit == shard_size and start == 0 and request.start > limit
        if request.receiver not in senders and not (head_after_tails or tail_after_heads):
            senders[queue.popleft().receiver] = sender
            start, limit = min(start, request.start), max(limit, request.limit)
    return Message(start, limit, Listed(tuple(zip(senders.values(), senders))))


@memoised
def around_ring(amount: int, shard_size: int, shards: int) -> NeighbourRoute:
    """The route on which each shard of a ring gets the elements that lie `amount` before its own."""
    pieces = split_at_shards(-amount, shard_size - amount, shard_size)
    messages = [Message(lo, hi, Shift(-owner % shards, shards, ring=True)) for owner, lo, hi in pieces]
    return NeighbourRoute(tuple(messages), -amount)


def split_at_shards(start: int, limit: int, shard_size: int) -> Iterator[tuple[int, int, int]]:
    """`[start, limit)` as a range within each shard: `[-1, 5)` by 4 is (-1, 3, 4), (0, 0, 4), (1, 0, 1)."""
    while start < limit:
        shard, lo = divmod(start, shard_size)
        hi = min(shard_size, lo + limit - start)
        yield shard, lo, hi
        start += hi - lo
