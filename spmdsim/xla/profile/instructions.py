"""The kernels of XLA's own final HLO, described as ours are, so that the same models price both.

An instruction becomes an `Op` with the few attributes that the models read. A library's call becomes the op that it
stands for: cuBLAS's a `dot_general`, cuDNN's a `convolution`, and CUB's a `sort`.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from spmdsim.cost.kernels.accesses import UPDATES, accesses, stored_bytes
from spmdsim.cost.kernels.graph import FEWEST_IN_A_COMMAND_BUFFER
from spmdsim.cost.kernels.layouts import Layout, ordered
from spmdsim.cost.kernels.models import work_of
from spmdsim.cost.kernels.models.work import Body, Traffic, Work, are_cold
from spmdsim.ir import Attrs, Op, Type, Value
from spmdsim.ir.attrs import ConvDims, DotDims, Raw, ScatterDims
from spmdsim.ir.hlo_text import Computation, HloModule, Instruction, arrays, numbers
from spmdsim.ir.types import mlir_dtype, tensor

_NAMES = {
    "dot": "dot_general",
    "broadcast": "broadcast_in_dim",
    "bitcast": "reshape",
    "get-tuple-element": "reshape",
    "erf": "chlo.erf",
    "topk": "chlo.top_k",
}
_LIBRARIES = {
    r"__cublas\$(gemm|lt\$matmul).*": "dot_general",
    r"__cublas\$triangularSolve": "triangular_solve",
    r"__cudnn\$conv.*": "convolution",
    r".*cub_sort.*|__cub\$DeviceRadixSort": "sort",
    r"__gpu\$TopK|TopK": "chlo.top_k",
}
_DOT_DIMS = ("lhs_batch", "rhs_batch", "lhs_contracting", "rhs_contracting")
_ON_CHIP = "S(1)"  # A TPU's vector memory.


def is_fusion(instruction: Instruction) -> bool:
    return instruction.opcode in ("fusion", "fusion-start")


def fused(module: HloModule, instruction: Instruction) -> list[Instruction]:
    """The instructions inside a fusion. Any other has none."""
    inside = module.computations.get(instruction.attribute("calls") or "") if is_fusion(instruction) else None
    return list(inside.instructions.values()) if inside else []


class Describer:
    def __init__(self, module: HloModule, platform: str) -> None:
        self._module, self._platform = module, platform
        self._layouts: dict[Value, Layout] = {}
        self._cold: dict[Computation, set[str]] = {}

    def work(self, instruction: Instruction, computation: Computation) -> Work | None:
        """None for the end of an asynchronous op, whose start has its work."""
        if instruction.opcode.endswith("-done"):
            return None
        given = [computation.instructions[name.partition("#")[0]] for name in instruction.operands]
        operands = [self._value(each) for each in given]
        roots = self._roots(instruction, operands)
        if not roots:
            return None
        inside = accesses(roots, lambda value: value.op is not None)
        is_library = not is_fusion(instruction)
        reads = {value: stored_bytes(value.type) for value in operands} if is_library else inside.reads
        sizes = [0 if _ON_CHIP in each.shape_text else reads.get(value, 0) for each, value in zip(given, operands)]
        cold = sum(size for each, size in zip(given, sizes) if each.name in self._cold_in(computation))
        written = 0 if _ON_CHIP in instruction.shape_text else sum(map(_written, roots))
        launches = sum(map(is_fusion, computation.instructions.values())) if is_library else 0
        traffic, in_buffer = Traffic(sum(sizes) + written, cold), launches >= FEWEST_IN_A_COMMAND_BUFFER
        return work_of(Body(roots, inside.ops, traffic, inside.instructions, self._layouts, self._platform, in_buffer))

    def _cold_in(self, computation: Computation) -> set[str]:
        """The names of its inputs, if they are too large for a cache."""
        if computation not in self._cold:
            inputs: dict[str, Instruction] = {}
            for each in computation.instructions.values():
                is_passed_on = each.opcode in ("get-tuple-element", "bitcast") and each.operands[0] in inputs
                if each.opcode == "parameter" or is_passed_on:
                    inputs[each.name] = each
            values = [Value(type) for each in inputs.values() if each.opcode == "parameter" for type in _types(each)]
            self._cold[computation] = set(inputs) if are_cold(values) else set()
        return self._cold[computation]

    def _value(self, instruction: Instruction) -> Value:
        value = Value(next(iter(_types(instruction)), tensor((0,), "i8")))
        self._note_layouts([value], instruction)
        return value

    def _note_layouts(self, values: Sequence[Value], instruction: Instruction) -> None:
        for value, listed in zip(values, re.findall(r"\]\{([\d,]*)", instruction.shape_text)):
            if sorted(dims := numbers(listed)) == list(range(value.type.rank)):
                self._layouts[value] = ordered(value.type, reversed(dims))

    def _roots(self, instruction: Instruction, operands: Sequence[Value]) -> list[Op]:
        """The ops that it ends in, less those that only relabel or list their operands."""
        if not is_fusion(instruction):
            return [self._op(instruction, operands)]
        inside = self._module.computations[instruction.attribute("calls") or ""]
        values: dict[str, Value] = {}
        results: list[Value] = []
        for each in inside.instructions.values():
            given = [values[name.partition("#")[0]] for name in each.operands]
            if each.opcode == "parameter":
                results = [operands[int(each.literal)]]
            else:
                results = given if each.opcode == "tuple" else [op.result for op in self._roots(each, given)]
            values[each.name] = results[0]
            if each.name == inside.root:
                break
        ends = (_before_relabelling(value) for value in results)
        return list(dict.fromkeys(op for op in ends if op))

    def _op(self, instruction: Instruction, operands: Sequence[Value]) -> Op:
        opcode, target = instruction.opcode.removesuffix("-start"), instruction.string("custom_call_target")
        name = _NAMES.get(opcode) or opcode.replace("-", "_")
        name = next((op for pattern, op in _LIBRARIES.items() if re.fullmatch(pattern, target)), name)
        types = _types(instruction) or [tensor((0,), "i8")]
        if name in ("dot_general", "convolution", "triangular_solve", "copy"):
            operands, types = operands[:2], types[:1]
        elif name == "sort":
            types = types[: len(operands)]
        op = Op(name, operands, types, Attrs(**_attributes(name, instruction, target, types[0])))
        self._note_layouts(op.results, instruction)
        return op


def _types(instruction: Instruction) -> list[Type]:
    return [tensor(array.shape, mlir_dtype(jnp.dtype(array.dtype))) for array in arrays(instruction.shape)]


def _before_relabelling(value: Value) -> Op | None:
    while value.op and value.op.name == "reshape" and value.op.operands[0].op:
        value = value.op.operands[0]
    return value.op


def _written(root: Op) -> int:
    if root.name in UPDATES:
        return stored_bytes(root.operands[1 if root.name == "dynamic_update_slice" else -1].type)
    return sum(stored_bytes(value.type) for value in root.results if value.type.dtype != "ui8" or value is root.result)


def _attributes(name: str, instruction: Instruction, target: str, result: Type) -> dict[str, Any]:
    def dims(attribute: str) -> tuple[int, ...]:
        return tuple(numbers(instruction.attribute(attribute) or ""))

    config = instruction.text.partition("backend_config=")[2]
    precision = Raw(" ".join(re.findall(r"operand_precision[^\]}]*", instruction.text)).upper())
    match name:
        case "dot_general":
            listed = (re.search(rf'{group}_dim\w*"?[=:]([\[{{][^\]}}]*)', instruction.text) for group in _DOT_DIMS)
            groups = DotDims(*(tuple(numbers(found[1])) if found else () for found in listed))
            return {"dot_dimension_numbers": groups, "precision_config": precision}
        case "convolution":
            return _convolution(instruction, target) | {"precision_config": precision}
        case "reduce" | "transpose":
            return {"dimensions": dims("dimensions"), "permutation": dims("dimensions")}
        case "reduce_window":
            size = re.search(r"window=\{size=([\dx]+)", instruction.attributes)
            return {"window_dimensions": tuple(numbers(size[1] if size else ""))}
        case "gather":
            return {"slice_sizes": dims("slice_sizes")}
        case "scatter":
            return {"scatter_dimension_numbers": ScatterDims(dims("update_window_dims"))}
        case "sort":
            return {"dimension": next(iter(dims("dimensions")), -1)}
        case "chlo.top_k":
            return {"k": result.shape[-1]}
        case "fft":
            return {"fft_type": instruction.attribute("fft_type"), "fft_length": dims("fft_length")}
        case "custom_call":
            with contextlib.suppress(ValueError):
                config = json.dumps(json.JSONDecoder().raw_decode(config)[0])
            return {"call_target_name": target, "backend_config": config}
    return {}


def _convolution(instruction: Instruction, target: str) -> dict[str, Any]:
    """cuDNN's gradients keep the labels of the forward convolution, and take its result as an operand."""
    labels = re.search(r"dim_labels=(\w+)_(\w+)->(\w+)", instruction.attributes)
    if labels is None:
        raise instruction.error("is a convolution with no dim_labels")
    image, filter, result = labels.groups()
    groups = int(instruction.attribute("feature_group_count") or 1)
    strides = re.search(r"stride=([\dx]+)", instruction.attributes)
    holes = re.search(r"lhs_dilate=([\dx]+)", instruction.attributes)
    counts: dict[str, Any] = {
        "feature_group_count": groups,
        "batch_group_count": int(instruction.attribute("batch_group_count") or 1),
    }
    if target.endswith("BackwardInput"):
        image, filter, result, holes = result, filter.translate(str.maketrans("io", "oi")), image, strides
    elif target.endswith("BackwardFilter"):
        image = image.translate(str.maketrans("bf", "fb"))
        filter, result = result.translate(str.maketrans("bf", "io")), filter.translate(str.maketrans("io", "bf"))
        counts = {"batch_group_count": groups}

    def places(label: str, letters: str) -> tuple[Any, ...]:
        return *map(label.index, letters), tuple(label.index(str(dim)) for dim in range(len(label) - 2))

    dims = ConvDims(*places(image, "bf"), *places(filter, "io"), *places(result, "bf"))
    steps = (math.prod(numbers(strides[1])) if strides and holes is not strides else 1,)
    counts |= {"rhs_dilation" if target.endswith("BackwardFilter") else "window_strides": steps}
    return counts | {"dimension_numbers": dims, "lhs_dilation": (math.prod(numbers(holes[1])) if holes else 1,)}
