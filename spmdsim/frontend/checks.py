"""What a module must satisfy before any stage sees it, so that no stage has to defend itself."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from spmdsim._util import limits
from spmdsim.errors import InputError, LimitError, UnsupportedError
from spmdsim.ir import Block, Module
from spmdsim.ir.ops import CALLS, callee, group_mode, written_groups
from spmdsim.ir.syntax import integers
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.modes import id_space


class _Size(NamedTuple):
    ops: int
    depth: int


def check_devices(module: Module) -> None:
    devices = max([module.replicas * module.partitions, *(mesh.size for mesh in module.meshes)])
    if devices > limits.DEVICES:
        raise LimitError(
            f"The program is for {devices} devices, over the limit of {limits.DEVICES}. Use a smaller mesh."
        )


def check_size(module: Module) -> None:
    """Refuses recursion, and more devices, nesting or ops than the limits allow."""
    check_devices(module)
    if _Sizer(module).function(module.entry, 0).ops > limits.OPS:
        raise LimitError(
            f"The program has over {limits.OPS} ops once each call has its own copy of the callee. "
            "Roll repeated layers into a jax.lax.scan."
        )


class _Sizer:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.known: dict[str, _Size | None] = {}  # None while the function is being measured

    def function(self, name: str, depth: int) -> _Size:
        if name not in self.module.functions:
            raise InputError(f"The module calls {name}, which has no body. Save the module that defines it too.")
        if name not in self.known:
            self.known[name] = None
            self.known[name] = self.block(self.module.functions[name].body, depth)
        if (size := self.known[name]) is None:
            raise UnsupportedError(f"The function {name} is recursive, which XLA does not allow. Use a while loop.")
        _check_depth(depth + size.depth)
        return size

    def block(self, block: Block, depth: int) -> _Size:
        _check_depth(depth)
        inner = []
        for op in block.ops:
            if op.regions:
                inner += [self.block(region, depth + 1) for region in op.regions]
            if op.name in CALLS:
                inner.append(self.function(str(callee(op)), depth + 1))
        return _Size(
            len(block.ops) + sum(size.ops for size in inner), max((size.depth + 1 for size in inner), default=0)
        )


def _check_depth(depth: int) -> None:
    if depth > limits.NESTING_DEPTH:
        raise LimitError(
            f"The program nests calls and regions over {limits.NESTING_DEPTH} deep. Flatten some inner functions."
        )


def count_partitions(module: Module) -> bool:
    """Gives a module that states one partition, or none, as many as its shardings have. True if that mends it.

    JAX writes one if no argument is on the abstract mesh that constraints use, and PyTorch/XLA writes none.
    """
    size = max(_device_counts(module), default=1) if module.partitions == 1 else 1
    if mended := module.partitions == 1 < size:
        module.partitions = size
    return mended


def _device_counts(module: Module) -> Iterator[int]:
    if module.meshes:
        yield from (mesh.size for mesh in module.meshes)
        return
    main, ops = module.main, list(module.walk())
    inline = [*main.result_shardings, *(v.sharding for v in (*main.body.args, *(r for op in ops for r in op.results)))]
    yield from (sharding.mesh.size for sharding in inline if sharding)
    for attrs in {*main.arg_attrs, *main.result_attrs, *(op.attrs for op in ops)}:
        grids = re.findall(r"devices=\[([\d,]{1,200})\]", str(attrs.get("mhlo.sharding", "")))
        yield from (math.prod(integers(counts)) for counts in grids)


def check_static(module: Module) -> None:
    """Shardings are decided for known shapes, on one set of devices."""
    main = module.main
    for i, value in enumerate([*main.body.args, *main.body.returns]):
        if not value.type.is_static:
            which = f"Argument {i}" if i < len(main.body.args) else f"Result {i - len(main.body.args)}"
            raise InputError(
                f"{which} is {value!r}, and prediction needs the size of its dimension {value.shape.index(-1)}. "
                "Lower the function for fixed shapes, or pass its Exported together with arguments."
            )
    for mesh in module.meshes:
        if mesh.size not in (1, module.partitions):
            raise InputError(
                f"The mesh {mesh} has {mesh.size} devices, but the module has {module.partitions} partitions. "
                "Correct mhlo.num_partitions."
            )


def check_ids(module: Module) -> None:
    """The collectives of a module that JAX may not have written must stay within its grid."""
    for op in module.walk():
        if (groups := written_groups(op)) and isinstance(groups, Groups):
            unit, everyone = id_space(group_mode(op), module.replicas, module.partitions)
            outside = next((i for row in groups.rows for i in row if i != -1 and i not in everyone), None)  # -1 pads
            if outside is not None:
                raise InputError(
                    f"The {op.name} at {op.loc.source} names {unit} {outside}, but the module has {len(everyone)}. "
                    "Correct mhlo.num_replicas and mhlo.num_partitions, or the op's ids or channel."
                )
