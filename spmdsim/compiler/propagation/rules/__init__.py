"""A sharding rule declares an op's factors and decides nothing. An op without one is a wall that nothing crosses.

A rule that an op carries as `sdy.sharding_rule` is used as written, which covers LAPACK and `custom_partitioning`.
"""

from __future__ import annotations

from spmdsim.compiler.propagation.factors import FactorRule
from spmdsim.compiler.propagation.rounds import ORDINARY, PASSES_THROUGH, Direction, always
from spmdsim.compiler.propagation.rules import contractions, libraries, shapes  # noqa: F401  (they fill the table)
from spmdsim.compiler.propagation.rules.table import RULES, key_of
from spmdsim.compiler.propagation.step import Link, link
from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import Op
from spmdsim.ir.ops import ELEMENTWISE, WITH_BODY

__all__ = ["is_elementwise", "is_guess", "link_of", "ops_with_rule", "rule_of"]

EDGES = WITH_BODY | {"optimization_barrier"}
"""Ops that hand values on unchanged. Each value that passes is linked on its own."""
_WALLS = ("batch_norm_grad", "batch_norm_training", "map", "outfeed", "rng", "sdy.reshard", "send")


def ops_with_rule() -> tuple[str, ...]:
    """The names of the ops that shardings cross, sorted. `@Qr` stands for the custom call with that target."""
    return tuple(sorted({*RULES, *EDGES}))


def is_elementwise(op: Op) -> bool:
    return op.name in ELEMENTWISE or (op.name == "bitcast_convert" and op.operands[0].shape == op.result.shape)


def is_guess(op: Op) -> bool:
    """Whether XLA may treat the op otherwise. Like us, it has no rule for an unknown custom call or for `_WALLS`."""
    if op.name == "custom_call":
        return key_of(op) == "@ApproxTopK"
    return op.name not in RULES and op.name not in _WALLS and "sdy.sharding_rule" not in op.attrs


def rule_of(op: Op, behaviours: Behaviours) -> FactorRule | None:
    if (written := op.attrs.get("sdy.sharding_rule")) is not None:
        return libraries.parse_rule(written.text)
    key = key_of(op)
    if key not in RULES or key in behaviours.ops_without_rule:
        return None
    declare, _, option = RULES[key]
    return declare(op, getattr(behaviours, option)) if option else declare(op)


def link_of(op: Op, behaviours: Behaviours) -> Link | None:
    """How shardings cross `op`. None if they do not, or if no factor is in two places."""
    rule = rule_of(op, behaviours)
    if rule is None or len(rule.factors) == sum(len(dim) for tensor in rule.tensors for dim in tensor):
        return None
    if op.name == "sdy.propagation_barrier":
        return link(rule, always(Direction(int(op.attrs.allowed_direction.text[0]))), True)
    if is_elementwise(op) or op.name == "sdy.sharding_constraint":
        return link(rule, PASSES_THROUGH, True)
    return link(rule, RULES[key_of(op)].schedule if key_of(op) in RULES else ORDINARY, False)
