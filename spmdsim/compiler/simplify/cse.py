"""Computes once what is written twice, and forgets what nothing reads.

`ir/twins.py` says which ops are equal. XLA: `hlo_cse.cc` and `hlo_dce.cc`.
"""

from __future__ import annotations

from collections.abc import Hashable

from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.ir import Op
from spmdsim.ir.graph import ONLY_USER, Graph, in_program_order
from spmdsim.ir.twins import meaning


@graph_pass("merge equal ops", xla="cse")
def merge_equal_ops(graph: Graph, compilation: Compilation) -> None:
    graph.remove_dead_ends()
    compilation.state(_Merger, graph).run()


class _Merger:
    """Looks at each op once, and again whenever it gets other operands."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.read = 0  # Entries of the journal.
        self.seen: dict[Hashable, Op] = {}

    def run(self) -> None:
        graph, seen = self.graph, self.seen
        while self.read < len(graph.journal):
            changed = {op: None for op, change in graph.journal[self.read :] if op.block and change is not ONLY_USER}
            self.read = len(graph.journal)
            for op in sorted(changed, key=in_program_order):
                if op.block is None:
                    continue
                twin = seen.setdefault(key := meaning(op, op.operands, op.block), op)
                if twin is op:
                    continue
                if twin.block is None or meaning(twin, twin.operands, twin.block) != key:
                    seen[key] = op
                    continue
                if op.position < twin.position:
                    seen[key], op, twin = op, twin, op
                graph.replace_op(op, twin.results)


@graph_pass("remove dead code", xla="dce")
def remove_dead_code(graph: Graph, compilation: Compilation) -> None:
    graph.remove_dead_ends()
