"""Patterns for which XLA is known to compute wrong numbers. The plan computes the right ones, and says so at the line.

A rule that departs from XLA calls `warn`. `tests/compiler/partition/test_wrong_numbers.py` runs XLA, and checks
that a warning comes with just those releases that have the fault. `docs/xla-faults.md` lists them for users.

Where local ops can mend the fault, the plan keeps XLA's collectives: for an initial value, a dropped row, copies that
are counted, both faults of pools, and interior padding. Elsewhere its collectives can differ.
"""

from __future__ import annotations

from typing import NamedTuple

from spmdsim.compiler.partition.context import Context
from spmdsim.compiler.versions import MEASURED


class Fault(NamedTuple):
    """What XLA `does`, and how the user can `avoid` that. `until` is the first release that was seen without it."""

    does: str
    avoid: str
    until: str | None = None


_LINE_UP = "cut each dimension by the same axes in the operands and the result"
UNALIGNED_OPERAND = Fault("multiplies by a gathered operand that is out of line with the result", _LINE_UP, "0.12.2")
"""The operand has copies, and its other cut lies across the groups. The plan permutes it first."""
SHUFFLED_SUM = Fault("puts the tiles of this sum together in the wrong order", _LINE_UP, "0.12.2")
"""XLA does so in four ways, and the plan's collectives can differ in each. It numbers the tiles in the order of the
groups, if a sum is wanted cut along the contraction's axis on devices in another order. It permutes the rows of
`[b@(x,y,z),v@t] × [e@z,v@t] -> [b@(x,y,z),e@t]`, an output head's gradient, and never back. It slices before it gathers
a cut batch that is wanted on the contraction's axis. And it interleaves a windowed einsum's sums that are scattered
along the windows, which the plan adds up after the loop."""
MIXED_FEATURE_GROUPS = Fault("pairs features with the wrong groups", "keep the output features whole", "0.12.2")
"""A grouped convolution ends at the last resort with its output features cut. The plan keeps them whole."""
MIXED_BATCH_GROUPS = Fault("mixes up the groups of this kernel's gradient", "keep its input features whole", "0.12.2")
"""A convolution with batch groups has its result cut along the batch. The plan gathers."""
COPIES_COUNTED = Fault("counts each copy of a shard in this sum", "cut the image over all axes", "0.12.1")
"""With x=3, y=4, a strided convolution of `f32[2,24@y,4]` by `f32[6,24,4@y]` comes out 3 times too large."""
SHIFTED_POOL_GRADIENT = Fault("misplaces the first shard's gradient", "keep the pooled dimensions whole", "0.12.2")
"""The windows of a max pool overlap, as when they are 3 wide at stride 1."""
SHARED_PADDING = Fault("pads this window with an earlier one's value", "pad the operand yourself", "0.12.0")
MISPLACED_HOLES = Fault("misplaces the elements between which it inserts padding", "keep that dimension whole")
"""Interior padding, as in a strided slice's gradient, where halos do not pay. XLA may also fail on it."""
UNCLAMPED_START = Fault("does not clamp this update's start", "give a start that is within bounds")
"""XLA drops the write of one row. If clamping moves a longer update across a shard's border, XLA writes to the wrong
place, and the plan gathers. A start that is not a constant gets no warning."""
INITIAL_VALUE_REPEATED = Fault("applies the initial value once on each device", "start from the identity")
MIXED_MASKS = Fault("keeps the wrong rows of this gather", "cut the indices as the result is cut", "0.12.2")
PADDING_SCATTERED = Fault("applies the indices' padding as updates", "cut the indices evenly", "0.12.1")
POSITIONS_LOST = Fault("gives zeros for positions that are returned as they are", "keep the rows whole", "0.12.1")
OFFSETS_WRAP = Fault("counts each shard's offset in 32 bits", "count in two shorter dimensions", "0.12.1")
PARTS_MIXED = Fault("mixes up the parts of this unreduced value", "reduce it before it is resharded", "0.12.1")
COPIES_AS_PARTS = Fault("takes copies of this result for its parts", "leave unreduced only the axes that cut its sum")
SUM_LEFT_OUT = Fault("leaves out an all-reduce that this unreduced result needs", "cut its sum by just those axes")


def warn(ctx: Context, fault: Fault) -> None:
    release = ctx.behaviours.version
    if fault.until is None or MEASURED.index(release) < MEASURED.index(fault.until):
        upgrade = f", or upgrade to jax {fault.until}" if fault.until else ""
        ctx.caveat(
            f"XLA in jax {release} is known to compute wrong numbers for this pattern: it {fault.does}. "
            f"The plan computes the right ones. To avoid it, {fault.avoid}{upgrade}."
        )
