"""Gives every value of a program the sharding that Shardy would give it, and keeps the reason.

rules/        which dimensions of each op are the same factor
network       a slot for each sharding, a node for each op, an edge through each loop and branch
constraints   what annotations do before propagation starts
rounds        which ops take part, and in which direction, each time that propagation runs
step, solve   what one op's tensors take from each other, and in which order the ops get their turn
export        the annotated module
reshards      the conflicts that Shardy settles itself
unreduced     where partial results are summed, which partial_sums writes out
causes        from any axis of any value back to an annotation

Besides what JAX writes, a module may have priorities, sub-axes, replicated axes and `sdy.propagation_barrier`.
`tools/shardy_check.py` compares every value's sharding with the one in Shardy's own dumps.
"""

from spmdsim.compiler.propagation.causes import Causes
from spmdsim.compiler.propagation.driver import Annotated, propagate, repropagate
from spmdsim.compiler.propagation.factors import Factor, FactorRule
from spmdsim.compiler.propagation.rules import ops_with_rule, rule_of

__all__ = ["Annotated", "Causes", "Factor", "FactorRule", "ops_with_rule", "propagate", "repropagate", "rule_of"]
