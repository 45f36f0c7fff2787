"""XLA's algebraic simplifier, as far as it can change a sharding or a collective.

It matters because it moves the places at which shardings meet. In

    y = x[:, None] * w                    broadcast, reshape, broadcast, multiply
    z = concatenate([zeros, y])[1:]       a concatenate and a slice, each with a reshard

the three steps of the broadcast become one, and the rest becomes a pad or vanishes. Each rule looks at one op and the
ops that make its operands, and gives an equal value or declines.
XLA: `algebraic_simplifier.cc`, with the options that `gpu_compiler.cc` gives it.
"""

from __future__ import annotations

import bisect

from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.algebraic import (  # noqa: F401  (each adds its rules to the table)
    arithmetic,
    collectives,
    contractions,
    dynamic_slices,
    one_hot,
    reductions,
    shapes,
    slices,
)
from spmdsim.compiler.simplify.algebraic.table import rules_of
from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import Op, Value
from spmdsim.ir.graph import WRITTEN, Graph, in_program_order

_MOST_SWEEPS = 50


@graph_pass("algebraic simplifier", xla="gpu-algebraic-simplifier")
def simplify_algebra(graph: Graph, compilation: Compilation) -> None:
    """Sweeps over the ops around which something has changed, until there are none."""
    sweeper = compilation.state(_Sweeper, graph, compilation.behaviours)
    for _ in range(_MOST_SWEEPS):
        if not sweeper.sweep():
            return


class _Sweeper:
    def __init__(self, graph: Graph, behaviours: Behaviours) -> None:
        self.graph, self.rules = graph, rules_of(behaviours)
        self.read = 0  # Entries of the journal.
        self.later: dict[Op, None] = {}  # The ops that wait for the next sweep.

    def sweep(self) -> bool:
        """Visits the touched ops in order, if there are any. One that a rule writes waits, as does one behind us."""
        graph, journal, rules_for = self.graph, self.graph.journal, self.rules.of
        queued, self.later, written = self.later | self.touched(), {}, set[Op]()
        ordered = sorted(queued, key=in_program_order)
        for op in ordered:
            if not (op.block and (worth_trying := rules_for(op)) and op.results) or op.results[0].sharding is not None:
                continue
            graph.at(op)
            for rule in worth_trying:
                if op.block is None or op in graph.dead_ends:
                    break
                if (result := rule(graph, op)) is not None:
                    graph.replace_op(op, (result,) if isinstance(result, Value) else result)
                    break
            if self.read == len(journal):
                continue
            written |= {new for new, change in journal[self.read :] if change is WRITTEN}
            for other in self.touched():
                if other.position <= op.position or other in written:
                    self.later[other] = None
                elif other not in queued:
                    queued[other] = None
                    bisect.insort(ordered, other, key=in_program_order)
        return bool(ordered)

    def touched(self) -> dict[Op, None]:
        """The ops for which a rule may answer otherwise than when this was last asked.

        A rule looks at an op's operands and at theirs, and one step further behind a broadcast or a comparison.
        """
        found: dict[Op, None] = {}
        followed: set[Op] = set()
        for op, change in self.graph.journal[self.read :]:
            if op.block is None:
                continue
            found[op] = None
            if change is WRITTEN or op in followed:
                continue
            followed.add(op)
            for value in op.results:
                for user in value.uses:
                    found[user] = None
            if op.name in ("broadcast_in_dim", "compare"):
                found |= {far: None for user in op.result.uses for value in user.results for far in value.uses}
        self.read = len(self.graph.journal)
        return found
