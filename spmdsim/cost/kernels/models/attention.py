"""The work inside kernels that cannot be seen into, where the program tells: by a declaration, or by its shapes.

Attention is a few matmuls for each pair of a query and a key that its mask leaves. With heads of `d` numbers, each
takes `2d` operations a pair: two going forward, and five going backward, where the scores are computed again.
"""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from spmdsim.cost.kernels.accesses import stored_bytes
from spmdsim.cost.kernels.models.matmuls import Matmul
from spmdsim.cost.kernels.models.work import Body, Traffic, Work, together, widest_operand
from spmdsim.cost.kernels.opaque import opaque_name, target_of
from spmdsim.cost.targets import Target
from spmdsim.ir import NO_ATTRS, Attrs, Op, Value

_SPLASH = re.compile(r"splash_m[hq]a_(fwd|dq|dkv)")
_PASSING = frozenset({"reshape", "broadcast_in_dim", "slice", "dynamic_slice", "convert", "transpose"})


@dataclass(frozen=True, slots=True)
class Declared(Matmul):
    """A kernel that says how much it multiplies and moves, or whose user does."""

    family: ClassVar[str] = Work.family

    @property
    def workspace(self) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class Attention(Work):
    """`guess` says what had to be assumed, if anything."""

    family: ClassVar[str] = "attention"
    flops: float
    guess: str = ""

    def peak(self, chip: Target) -> float:
        return chip.matmul_rate(self.dtype)

    def seconds(self, chip: Target) -> float:
        arithmetic = self.flops / (self.peak(chip) * chip.compute.attention_efficiency)
        return chip.compute.matmul_startup + max(arithmetic, self.traffic.seconds(chip))


@dataclass(frozen=True, slots=True)
class CudnnAttention(Attention):
    """Each of its `pairs` also pays for a softmax, and each query for a tile's worth of pairs that are wasted."""

    pairs: float = 0.0
    keys: float = 1.0
    """That a query sees, on average."""
    is_backward: bool = False
    scratch: int = 0
    beside: int = 0
    """The bytes that its smaller kernels move: sums of the gradient before it, a cast after it, and clearing."""

    def seconds(self, chip: Target) -> float:
        figures = chip.compute
        efficiency = figures.attention_backward_efficiency if self.is_backward else figures.attention_efficiency
        arithmetic = self.flops / (self.peak(chip) * efficiency)
        arithmetic += self.pairs * figures.softmax_instructions / chip.vector_flops
        arithmetic *= 1 + figures.attention_wasted_keys / self.keys
        main = together(arithmetic, self.traffic.seconds(chip))
        return figures.matmul_startup + main + chip.memory_seconds(self.beside)

    @property
    def workspace(self) -> int:
        return self.scratch


def custom_kernel(op: Op, body: Body) -> Attention | Declared | None:
    if splash := _SPLASH.match(opaque_name(op) or ""):
        return _splash(op, splash[1], body) or _declared(op, body)
    return _cudnn_attention(op, body) if str(target_of(op)).startswith("__cudnn$fmha") else _declared(op, body)


def _declared(op: Op, body: Body) -> Declared | None:
    """Pallas's `cost_estimate`, in the configuration of a Mosaic kernel for a TPU or a GPU."""
    config = op.attrs.get("mhlo.backend_config") or op.attrs.get("backend_config")
    if isinstance(config, Attrs):
        estimate = _json(config.get("cost_estimate_json"))
    else:
        estimate = _json(config, "custom_call_config", "cost_estimate")
    flops, accessed = (_number(estimate, key) for key in ("flops", "bytes_accessed"))
    return Declared(widest_operand(op), Traffic(accessed or body.traffic.bytes), flops) if flops or accessed else None


def _splash(op: Op, phase: str, body: Body) -> Attention | None:
    """The mask's tables of blocks come first, and then q, k and v. A block is computed whole, or not at all."""
    floats = [i for i, value in enumerate(op.operands) if value.type.dtype.startswith(("f", "bf"))]
    if len(floats) < 3 or min(op.operands[i].type.rank for i in floats[:3]) < 2:
        return None
    q, k, v = (op.operands[i].type for i in floats[:3])
    metadata = op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("kernel_metadata")
    settings = _json(_json(metadata).get("xprof_metadata"))
    is_turned = [_number(settings, f"{name}_layout") == 2 for name in "qkv"]  # With the sequence last.
    (queries, width), (keys, _), (_, value_width) = (
        t.shape[-2:][:: -1 if turned else 1] for t, turned in zip((q, k, v), is_turned)
    )
    suffix = "" if phase == "fwd" else f"_{phase}"
    block = _number(settings, f"block_q{suffix}") * _number(settings, f"block_kv{suffix}")
    pairs, guess = queries * keys / 2, "has a mask that is not a constant, which is taken to be causal"
    if floats[0] > 1 and block and (filled := _share_filled(op.operands[1])) is not None:
        pairs, guess = min(filled * math.prod(op.operands[1].shape[-2:]) * block, queries * keys), ""
    also_dq = phase == "dkv" and len(op.results) > 2
    on_keys, on_values = {"fwd": (1, 1), "dq": (2, 1), "dkv": (2 + also_dq, 2)}[phase]
    flops = 2 * math.prod(q.shape[:-2]) * pairs * (on_keys * width + on_values * value_width)
    return Attention(q.dtype, body.traffic, flops, guess)


def _share_filled(mask: Value) -> float | None:
    """How much of a constant is not zero. A device's part of it is taken to be like the whole."""
    while mask.op and mask.op.name in _PASSING:
        mask = mask.op.operands[0]
    if mask.op is None or mask.op.name != "constant" or not mask.type.size:
        return None
    return int(np.count_nonzero(mask.op.attrs.value.array())) / mask.type.size


def _cudnn_attention(op: Op, body: Body) -> Attention | None:
    """Its operands start with q, k and v: a batch, then heads and a sequence in either order, then a head's numbers."""
    config = _json(op.attrs.get("backend_config"), "cudnn_fmha_backend_config")
    if len(op.operands) < 3 or any(value.type.rank != 4 for value in op.operands[:3]):
        return None
    q, k, v = (value.type for value in op.operands[:3])
    product = config.get("bmm1_dot_dimension_numbers") or config.get("bmm2_grad_gemm2_dot_dimension_numbers")
    heads_first = _json(product).get("rhs_batch_dimensions") == ["0", "1"]
    queries, keys = (t.shape[2 if heads_first else 1] for t in (q, k))
    seen = float(keys)  # By a query, on average.
    if "CAUSAL" in str(config.get("mask_type")):
        reach = min(_number(config, "sliding_window_length") or keys, keys, queries)
        seen = reach - reach * reach / (2 * max(queries, 1))
    is_backward, pairs = "Backward" in op.attrs.call_target_name, math.prod(q.shape[:-1]) * seen
    on_keys, on_values = (3, 2) if is_backward else (1, 1)
    flops = 2 * pairs * (on_keys * q.shape[-1] + on_values * v.shape[-1])
    # Going backward it sums q's gradient in f32, and if heads share keys, those of k and v for each head.
    scratch = (4 * q.size + (2 * stored_bytes(q) if k.size < q.size else 0)) if is_backward else 0
    beside = 3 * stored_bytes(q) + scratch if is_backward else 0
    if not body.in_command_buffer:
        beside += scratch + sum(stored_bytes(result.type) for result in op.results)
    return CudnnAttention(q.dtype, body.traffic, flops, "", pairs, max(seen, 1), is_backward, scratch, beside)


def _json(given: Any, *path: str) -> dict[str, Any]:
    """The object at `path` in a kernel's own JSON. Empty if that is not there."""
    try:
        found = json.loads(given) if isinstance(given, str | bytes) else given
    except (ValueError, RecursionError):
        return {}
    for key in path:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def _number(table: dict[str, Any], key: str) -> float:
    value = table.get(key)
    return float(value) if isinstance(value, int | float) and 0 < value < 1e30 else 0.0
