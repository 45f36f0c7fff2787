"""Propagation runs five times over, and each round lets shardings cross more ops than the last.

Ops that pass a sharding on unchanged go first, since they leave no doubt. So in `a @ w + c` the add gives the product
the sharding of `c` in the first round, and the matmul, which waits for the third, finds it settled.

The pass-through ops are the elementwise ones, reshapes and transposes. The edges of loops and branches also take part
from the first round. Shardings cross dynamic slices and updates forwards from the first, and backwards from the third.

Shardy: `op_priority_propagation.cc`.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

ROUNDS = (
    "pass-through ops with unshared operands",
    "all pass-through ops",
    "factors that need no communication",
    "all factors",
    "broadcasts forwards too",
)
FIRST_ROUND = 0
FREE_FACTORS_ROUND = 2
LAST_ROUND = 4
NEVER = len(ROUNDS)


class Direction(IntEnum):
    """Forward is from operands to results. The numbers are those of Shardy's `PropagationDirection`."""

    NONE = 0
    FORWARD = 1
    BACKWARD = 2
    BOTH = 3


class Schedule(NamedTuple):
    """The round from which shardings may cross an op in each direction."""

    forward: int
    backward: int
    waits_for_shared_operands: bool = True
    """Whether the op sits out the first round if one of its operands has another use."""

    def direction(self, round: int, is_free: bool) -> Direction:
        """Which way a sharding may go along a factor. One that `is_free` can be sharded with no communication."""
        if round == FREE_FACTORS_ROUND and not is_free:
            round -= 1  # This round has nothing new for it.
        if round >= self.forward:
            return Direction.BOTH if round >= self.backward else Direction.FORWARD
        return Direction.BACKWARD if round >= self.backward else Direction.NONE


PASSES_THROUGH = Schedule(forward=FIRST_ROUND, backward=FIRST_ROUND)
ORDINARY = Schedule(forward=FREE_FACTORS_ROUND, backward=FREE_FACTORS_ROUND)
FORWARD_FIRST = Schedule(forward=FIRST_ROUND, backward=FREE_FACTORS_ROUND)
BACKWARD_FIRST = Schedule(forward=LAST_ROUND, backward=FREE_FACTORS_ROUND)


def always(direction: Direction) -> Schedule:
    """The same direction in every round, whatever else uses the operands."""
    forward = FIRST_ROUND if direction in (Direction.FORWARD, Direction.BOTH) else NEVER
    backward = FIRST_ROUND if direction in (Direction.BACKWARD, Direction.BOTH) else NEVER
    return Schedule(forward, backward, waits_for_shared_operands=False)


EDGE = always(Direction.BOTH)
