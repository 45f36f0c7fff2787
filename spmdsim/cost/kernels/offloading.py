"""Which values lie in the host's memory. XLA: `host_offloader.cc`.

JAX marks only the moves, as `annotate_device_placement` calls. Whatever merely passes such a value along stays on the
host too. So a scan that offloads a residual has its whole stack there:

    h = annotate_device_placement(x, "pinned_host")     a transfer
    stack = dynamic_update_slice(stack, reshape(h), i)  on the host, and so is the loop's carry
"""

from __future__ import annotations

from spmdsim.cost.kernels.fusion import is_relabelling
from spmdsim.cost.kernels.opaque import PLACEMENT, target_of
from spmdsim.ir import NO_ATTRS, Block, Module, Op, Value
from spmdsim.ir.dataflow import edges
from spmdsim.ir.ops import CONTROL_FLOW

_HOST = ("pinned_host", "unpinned_host")
_PASSING = frozenset({"slice", "dynamic_slice", "dynamic_update_slice", "concatenate"})


def on_host(module: Module) -> set[Value]:
    main = module.main
    away = {value for value, attrs in zip(main.body.args, main.arg_attrs) if attrs.get("mhlo.memory_kind") in _HOST}
    _follow(main.body, away)
    return away


def is_transfer(op: Op, away: set[Value]) -> bool:
    return target_of(op) == PLACEMENT and (op.result in away) != (op.operands[0] in away)


def _follow(block: Block, away: set[Value]) -> None:
    for op in block.ops:
        if op.name == "custom_call" and target_of(op) == PLACEMENT:
            if op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("_xla_buffer_placement") in _HOST:
                away.add(op.result)
        elif op.name in CONTROL_FLOW or op.name == "optimization_barrier":
            _hand_on(op, away)
            for region in op.regions:
                _follow(region, away)
                _hand_on(op, away)
        elif not away:
            continue
        elif (op.name in _PASSING or is_relabelling(op)) and not away.isdisjoint(op.operands[:2]):
            away.add(op.result)


def _hand_on(op: Op, away: set[Value]) -> None:
    away.update(target for sources, targets in edges(op) if not away.isdisjoint(sources) for target in targets)
