"""What a user would call an op, where its name in the module says too little or the wrong thing.

Every `custom_call` has the same name, and JAX writes sharding constraints of its own around a callback and on each op
under Explicit axes. The primitive at the end of the op's path tells them apart:

    custom_call   jit(f)/jit(qr)/geqrf          QR
    sdy.reshard   jit(f)/pure_callback          callback
    sdy.reshard   jit(f)/dot_general            explicit sharding of the dot_general
"""

from __future__ import annotations

import re

from spmdsim.ir import Op
from spmdsim.records.reason import op_name
from spmdsim.records.source import Source

CALLBACK = "callback"
CONSTRAINT = "constraint"
_KERNELS = {
    CALLBACK: r"callback|debug_print",
    "QR": r"geqrf|geqp3|(or|un)[gm]qr|householder|^qr$",
    "LU": r"getrf|lu_pivots|^lu",
    "Cholesky": r"potrf|cholesky",
    "SVD": r"gesdd|svd",
    "eigendecomposition": r"(sy|he|ge)ev|^eigh?$",
    "Schur decomposition": r"gees|schur",
    "Hessenberg reduction": r"gehrd|hessenberg",
    "tridiagonal reduction": r"(sy|he)trd",
    "tridiagonal solve": r"gtsv",
    "triangular solve": r"trsm",
    "top-k": r"top_?k",
    "cuDNN attention": r"cudnn\$fmha",
    "Pallas kernel": r"tpu_custom_call|mosaic|triton",
    "custom_partitioning": r"CustomSPMDPartitioning",
}
_WRITTEN_AS_CONSTRAINTS = ("sharding_constraint", "reshard", "device_put", "")


def called(op: Op) -> str:
    if op.name == "custom_call":
        target = op.attrs.call_target_name
        return next((name for name, known in _KERNELS.items() if re.search(known, target, re.IGNORECASE)), target)
    if op.name == "sdy.reshard" and (name := constraint_called(op.loc.source)) != CONSTRAINT:
        return name
    return op_name(op.name)


def constraint_called(source: Source) -> str:
    """`constraint` only if the user wrote it, or if nothing says otherwise."""
    primitive = source.path.rpartition("/")[2] if source.path.startswith("jit(") else ""
    if primitive in _WRITTEN_AS_CONSTRAINTS:
        return CONSTRAINT
    return CALLBACK if re.search(_KERNELS[CALLBACK], primitive) else f"explicit sharding of the {primitive}"
