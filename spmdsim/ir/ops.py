"""What every stage needs to know about ops: which belong together, and what one refers to.

A set that records a choice of XLA's, such as the ops that it has a rule for, stays with the stage that simulates it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from spmdsim.ir.attrs import NO_ATTRS, Attrs
from spmdsim.ir.nodes import Block, Module, Op, Partitioner, Value
from spmdsim.ir.syntax import SYMBOL, unquote
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.modes import Mode

_STABLEHLO_ELEMENTWISE = """
    abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide exp2 exponential
    exponential_minus_one floor fma imag is_finite log log2 log_plus_one logistic maximum minimum multiply negate not or
    popcnt power real reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left
    shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh xor"""
_CHLO_ELEMENTWISE = "acos acosh asin asinh atanh cosh erf mulhi sinh"

ELEMENTWISE = frozenset(_STABLEHLO_ELEMENTWISE.split()) | {f"chlo.{name}" for name in _CHLO_ELEMENTWISE.split()}
"""Each element of the result comes from the same one of each operand. Other chlo ops become formulas of these."""

POINTWISE = ELEMENTWISE | {"bitcast_convert"}
"""Also the bitcast, which may change the shape, but moves no byte."""

_CHLO_FORMULAS = """
    atan bessel_i1e conj digamma erf_inv erfc is_inf is_neg_inf is_pos_inf lgamma next_after polygamma square tan
    zeta"""

ALL_ELEMENTWISE = ELEMENTWISE.union(
    ("map", "uniform_quantize", "uniform_dequantize"), (f"chlo.{name}" for name in _CHLO_FORMULAS.split())
)
"""Also those that have no sharding rule."""

MATMULS = frozenset({"dot_general", "dot", "convolution", "chlo.ragged_dot"})
CALLS = frozenset({"func.call", "composite"})
CONTROL_FLOW = frozenset({"while", "case", "if"})

WITH_BODY = CONTROL_FLOW | {"sdy.named_computation", "sdy.manual_computation"}
"""The ops whose regions are programs on arrays. Those of others, such as `reduce`, are formulas on scalars."""

WITH_SCALAR_REGIONS = frozenset(
    {"reduce", "reduce_window", "all_reduce", "reduce_scatter", "scatter", "select_and_scatter"}
    | {"chlo.scan", "map", "sort"}
)

ROTATE = "spmdsim.rotate"
"""Moves every element `amount` places up along `dimension`. Those that fall off the end come in at the start."""

LAUNCH = "spmdsim.launch"
"""The attribute in which collectives that are launched together have the same number."""

TOP_K_KERNEL = "spmdsim.top_k_kernel"
"""The attribute of a `chlo.top_k` that stands for the GPU's kernel, which is sharded by rules of its own."""

CUSTOM_PARTITIONING = "CustomSPMDPartitioning"
"""The target of the custom call that stands for a function under JAX's `custom_partitioning`."""

HOST_MEMORIES = ("pinned_host", "unpinned_host")

EFFECTS = frozenset({"infeed", "outfeed", "recv", "send", "sdy.sharding_group"})
"""The ops that do more than compute their results, without an attribute that says so."""


def callee(op: Op) -> str | None:
    """The name of the function that runs in the op's place, if it is a call."""
    return (op.attrs.get("callee") or op.attrs.decomposition) if op.name in CALLS else None


def partitioner_of(op: Op, module: Module) -> Partitioner | None:
    """The Python behind a `custom_partitioning`. None for any other op, and in a saved module."""
    is_custom = op.attrs.get("call_target_name") == CUSTOM_PARTITIONING
    return module.partitioners.get(op.attrs.get("backend_config")) if is_custom else None


def placement_of(op: Op) -> str | None:
    """The memory to which an op moves its operand, such as `pinned_host` or `device`. None for any other op."""
    if op.name != "custom_call" or op.attrs.call_target_name != "annotate_device_placement":
        return None
    return op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("_xla_buffer_placement")


def called_computations(custom_call: Op) -> list[str]:
    """The names of the functions that a custom call is handed, such as a comparator."""
    listed = custom_call.attrs.get("called_computations")
    return list(map(unquote, re.findall(SYMBOL, listed.text))) if listed else []


def manual_mesh(region: Op, module: Module) -> Mesh | None:
    """The mesh whose axes a `shard_map` makes manual. None if it does not span all the partitions."""
    shardings = (*region.attrs.in_shardings, *(result.sharding for result in region.results))
    mesh = next((sharding.mesh for sharding in shardings if sharding and sharding.mesh.shape), module.mesh)
    return mesh if mesh and mesh.size == module.partitions else None


def inputs(op: Op) -> list[Value]:
    """The op's operands, then the outer values that its regions use."""
    return [*op.operands, *(value for region in op.regions for value in region.captures())]


def has_plain_regions(op: Op) -> bool:
    """Whether its reducers or comparators are mere arithmetic on their arguments, which all stages share as it is."""
    return op.name in WITH_SCALAR_REGIONS and all(map(_is_arithmetic, op.regions))


def _is_arithmetic(region: Block) -> bool:
    known = set(region.args)
    for op in region.ops:
        if "." in op.name or op.name in _NOT_ARITHMETIC or op.regions or not known.issuperset(op.operands):
            return False
        known.update(op.results)
    return known.issuperset(region.returns)


_NOT_ARITHMETIC = EFFECTS | CALLS | {"custom_call"}


def mapped(keys: Sequence[Any], table: Any) -> tuple[Any, ...]:
    """Each key's entry in a dict or a list. Nearly every op has at most three values, and those need no loop."""
    count = len(keys)
    if count == 2:
        return table[keys[0]], table[keys[1]]
    if count == 3:
        return table[keys[0]], table[keys[1]], table[keys[2]]
    return (table[keys[0]],) if count == 1 else tuple([table[keys[i]] for i in range(count)])


def combining_op(reducer: Block) -> str | None:
    """The name of the one op that a reducer applies to its arguments, such as `add`. None if it does anything else."""
    if len(reducer.ops) != 1:
        return None
    (op,) = reducer.ops
    return op.name if set(op.operands) == set(reducer.args) and reducer.returns[0].op is op else None


def contracted_dims(dot: Op) -> Sequence[int]:
    """The dimensions of its left operand that a `dot`, a `dot_general` or a ragged dot sums over."""
    numbers = dot.attrs.get("dot_dimension_numbers") or dot.attrs.get("ragged_dot_dimension_numbers")
    return numbers.lhs_contracting_dimensions if numbers else (dot.operands[0].type.rank - 1,)


def splat_of(value: Value) -> Any:
    """The one number that fills a constant. None for any other value."""
    return value.op.attrs.value.splat if value.op and value.op.name == "constant" else None


def written_groups(op: Op) -> Groups | None:
    """A collective's groups or pairs, in the ids of its `group_mode`. None for any other op."""
    return op.attrs.get("replica_groups") or op.attrs.get("source_target_pairs")


def channel_id(op: Op) -> int:
    """Zero for an op with no channel."""
    channel = op.attrs.get("channel_handle")
    return int(channel.handle) if channel else 0


def unused_channel_id(ops: Iterable[Op]) -> int:
    """Neither this id nor any above it is used by these ops, or by JAX, which keeps 1 for itself."""
    distinct = {op.attrs for op in ops}
    return 1 + max([1, *(attrs.channel_handle.handle for attrs in distinct if "channel_handle" in attrs)])


def group_mode(collective: Op) -> Mode:
    """What the ids in a collective's groups or pairs stand for."""
    if channel_id(collective) <= 0:
        return "cross_replica"
    if collective.name not in ("all_gather", "all_reduce", "reduce_scatter"):
        return "cross_partition"
    return "flattened_ids" if collective.attrs.get("use_global_device_ids") else "cross_replica_and_partition"


def is_donated(attrs: Attrs) -> bool:
    """For the attributes of an entry function's argument."""
    return bool(attrs.get("jax.buffer_donor")) or "tf.aliasing_output" in attrs
