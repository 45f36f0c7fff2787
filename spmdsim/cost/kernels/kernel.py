"""One launch on one of a device's streams."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from spmdsim.cost.kernels.models.work import Work
from spmdsim.ir import Block, Op, Value

COMPUTE, LINKS, HOST = "compute", "links", "host"


@dataclass(eq=False, slots=True)
class Kernel:
    """`ops` end in it, and the rest are fused into them. A value stands for the buffer that holds it."""

    ops: list[Op]
    stream: str
    reads: dict[Value, int]
    """The bytes that it reads of each."""
    needs: list[Kernel]
    index: float
    """Greater than that of any kernel that it needs."""
    writes: list[Value] = field(default_factory=list)
    written: int = 0
    may_overwrite: dict[Value, Sequence[Value]] = field(default_factory=dict)
    """For a value that it writes, the operands whose buffer it can take if nothing else needs them."""
    bodies: Sequence[Block] = ()
    elements: int = 0
    """How many elements an elementwise kernel or a reduction goes over. Zero for any other."""
    computed: list[Op] = field(default_factory=list)
    """Its `ops`, and those that are fused into them."""
    instructions: float = 0.0
    work: Work | None = None
    """None if it computes nothing."""

    @property
    def op(self) -> Op:
        return self.ops[0]

    @property
    def traffic(self) -> int:
        return sum(self.reads.values()) + self.written

    def waits_for(self, other: Kernel) -> bool:
        """Whether it needs the other kernel, directly or through others."""
        pending, seen = [self], {self}
        while pending:
            for need in pending.pop().needs:
                if need is other:
                    return True
                if need.index > other.index and need not in seen:
                    seen.add(need)
                    pending.append(need)
        return False
