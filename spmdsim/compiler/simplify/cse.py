"""Computes once what is written twice, and forgets what nothing reads.

Two dots of the same operands become one. Their all-reduces stay two, since the partitioner gave each a channel of its
own, whereas two equal `psum`s are merged. XLA: `hlo_cse.cc` and `hlo_dce.cc`.
"""

from __future__ import annotations

from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.ir import Block, Op
from spmdsim.ir.graph import Graph, in_program_order
from spmdsim.ir.ops import WITH_BODY, combining_op
from spmdsim.records.reason import WRITTEN_BY_USER

_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
_NEVER = WITH_BODY | {"return", "rng", "capture"}


@graph_pass("merge equal ops", xla="cse")
def merge_equal_ops(graph: Graph, compilation: Compilation) -> None:
    graph.remove_dead_ends()
    seen = graph.by_meaning
    while graph.rewired:
        for op in sorted(graph.rewired, key=in_program_order):
            del graph.rewired[op]
            if op.block is None or op.name in _NEVER or not op.results or (op.why and _has_its_own_channel(op)):
                continue
            twin = seen.setdefault(key := _key(op), op)
            if twin is op:
                continue
            if twin.block is None or _key(twin) != key:
                seen[key] = op
            elif not graph.has_effect(op):
                if op.position < twin.position:
                    seen[key], op, twin = op, twin, op
                graph.replace_op(op, twin.results)


def _has_its_own_channel(op: Op) -> bool:
    return op.why is not None and op.why.rule != WRITTEN_BY_USER and "channel_handle" in op.attrs


def _key(op: Op) -> object:
    if op.name == "constant" and (literal := op.attrs.value).is_splat:
        return op.block, literal.type, literal.splat.tobytes()
    operands = frozenset(op.operands) if op.name in _COMMUTATIVE else tuple(op.operands) or op.block
    if op.regions:
        return op.name, op.attrs, op.results[0].type, operands, *map(_formula, op.regions)
    return op.name, op.attrs, op.results[0].type, operands


def _formula(region: Block) -> object:
    return combining_op(region) or region


@graph_pass("remove dead code", xla="dce")
def remove_dead_code(graph: Graph, compilation: Compilation) -> None:
    graph.remove_dead_ends()
