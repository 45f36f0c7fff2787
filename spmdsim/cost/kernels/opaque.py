"""Custom calls: the annotations among them, which do no work, and kernels that cannot be seen into."""

from __future__ import annotations

import re

from spmdsim.ir import Op

PLACEMENT = "annotate_device_placement"
_ANNOTATIONS = re.compile(rf"Sharding|LayoutConstraint|{PLACEMENT}|MoveTo\w+|xla\.sdy\..*")
_ALIAS = re.compile(r"output_tuple_indices = \[(\d*)\],\s*operand_index = (\d+)")


def target_of(op: Op) -> str | None:
    """What a custom call calls. None for any other op."""
    return str(op.attrs.call_target_name) if op.name == "custom_call" else None


def is_annotation(op: Op) -> bool:
    """Whether it gives back its one operand, and only says something about it."""
    target = target_of(op)
    return target is not None and len(op.operands) == len(op.results) == 1 and bool(_ANNOTATIONS.fullmatch(target))


def opaque_name(op: Op) -> str | None:
    """The name of a kernel that cannot be seen into, such as a LAPACK or Pallas call."""
    target = target_of(op)
    if target is None or target == "AllocateBuffer" or _ANNOTATIONS.fullmatch(target):
        return None
    return str(op.attrs.get("kernel_name") or target)


def aliases(op: Op) -> list[tuple[int, int]]:
    """The results that a kernel writes over its operands, as (result, operand)."""
    declared = op.attrs.get("output_operand_aliases")
    return [(int(result or 0), int(operand)) for result, operand in _ALIAS.findall(declared.text)] if declared else []
