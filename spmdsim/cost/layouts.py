"""The arguments that a GPU copies for the sake of their layout. XLA: `gpu/transforms/layout_assignment.cc`.

An all-gather joins whole buffers, so the dimension that it gathers must be outermost in memory. That wish travels
back from the all-gather through a scan's slice to the stack of all layers' weights. An argument's layout is fixed, so
the whole stack is copied before the loop:

    w: f32[32, 11008, 256@fsdp]      each slice is gathered along its last dimension: a second w
    w: f32[32, 256@fsdp, 11008]      along its first: no copy

An argument that is transposed on its way to the loop, as when the layers are its second dimension, is copied likewise.
Later releases make neither copy: see `versions.py`.
"""

from __future__ import annotations

import math

from spmdsim.compiler.versions import Behaviours
from spmdsim.cost.fusion import carried, is_relabelling
from spmdsim.ir import Block, Module, Op, Value
from spmdsim.ir.ops import POINTWISE


def copied_for_loops(module: Module, behaviours: Behaviours) -> set[Value]:
    main = module.main.body
    outside: dict[Value, Value] = {}
    copied: set[Value] = set()

    def look_inside(block: Block) -> None:
        for op in block.ops:
            if op.name == "while":
                body = op.regions[1]
                outside.update((a, b) for a, b, changes in zip(body.args, op.operands, carried(op)) if not changes)
                look_inside(body)
            elif block is main:
                continue
            elif op.name == "all_gather" and not behaviours.gathers_leave_stacks_in_place:
                outermost = math.prod(op.operands[0].shape[: op.attrs.all_gather_dim]) == 1
                stack, transposed = _stack_of(op.operands[0], outside)
                copied.update([stack] if transposed or not outermost else [])
            elif op.name == "dynamic_slice" and not behaviours.loops_take_any_layout:
                stack, transposed = _stack_of(op.result, outside)
                copied.update([stack] if transposed else [])

    look_inside(main)
    return copied.intersection(main.args)


def _stack_of(value: Value, outside: dict[Value, Value]) -> tuple[Value, bool]:
    """What a value is a piece of, and whether it was transposed on the way. It stops at what is computed whole."""
    transposed, sliced = False, False
    while (op := value.op) or value in outside:
        if op is None:
            value = outside[value]
        elif op.name == "optimization_barrier":
            value = op.operands[op.results.index(value)]
        elif op.name == "dynamic_slice" or is_relabelling(op) or (not sliced and _is_unary(op)):
            transposed |= op.name == "transpose"
            sliced |= op.name == "dynamic_slice"
            value = op.operands[0]
        else:
            break
    return value, transposed and sliced


def _is_unary(op: Op) -> bool:
    return op.name in POINTWISE and len(op.operands) == 1
