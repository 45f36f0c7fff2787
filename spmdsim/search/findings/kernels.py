"""Checks for kernels that are dear on a GPU whatever the sharding. They read the finished program's kernels.

x @ w                   x is f32, so the bf16 weights are widened, and the tensor cores are half as fast or less
h @ embedding.T         rows of 50,257 numbers are no multiple of 16 bytes, so a far slower kernel runs
cache.at[:, t].set(k)   writes one token, but the whole cache is copied or transposed on its way to the matmul
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from spmdsim.analysis.names import argument_names
from spmdsim.cost.kernels.accesses import UPDATES, stored_bytes, update_of
from spmdsim.cost.kernels.graph import Kernels
from spmdsim.cost.kernels.in_place import IN_PLACE
from spmdsim.cost.kernels.kernel import Kernel
from spmdsim.cost.kernels.matmul_shapes import is_dot
from spmdsim.cost.kernels.models.fusions import Loop, Transpose
from spmdsim.cost.kernels.models.matmuls import ALIGNMENT, Matmul
from spmdsim.cost.kernels.models.work import Traffic
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.units import format_bytes
from spmdsim.search.edits import Edit
from spmdsim.search.findings.context import CheckContext, Fix, Occurrence, only

_NARROW = {"bf16": "jnp.bfloat16", "f16": "jnp.float16"}
_VIEWS = frozenset({"reshape", "transpose", "copy", "convert", "broadcast_in_dim", "slice", "dynamic_slice"})
_VIEWS |= {"all_gather", "all_to_all", "collective_permute"}
_TILE = 128
_MOST_FORMS = 32  # A value that one loop after another carries would be followed through all of them.
_SHARE_OF_A_TOKEN = 1 / 16  # Of a cache, at most.
_REMEDIES = _UNSTACK, _REORDER, _OVERWRITE = (
    "Give each layer a cache of its own, and loop over the layers in Python.",
    "Store it with the dimensions that the dot is batched over first, as in [batch, heads, time, width].",
    "Read only the updated cache, and only in dots, so that the old one can be overwritten.",
)


def wide_matmuls(ctx: CheckContext) -> Iterator[Occurrence]:
    """Lines that multiply a weight in f32 though one operand has 16 bits. Their gradients' matmuls count too."""
    wide = [each for each in _matmuls(ctx) if each[2].dtype == "f32" and not each[2].is_exact]
    narrow_by_line = {
        op.loc.source.stack: narrow
        for op, _, _ in wide
        if op.loc.source.phase != "backward" and (narrow := _narrow_beside_a_weight(ctx, op))
    }
    for op, runs, work in wide:
        if narrow := narrow_by_line.get(op.loc.source.stack):
            halved = Traffic(work.traffic.bytes / 2, work.traffic.cold / 2)
            saved = work.seconds(ctx.chip) - dataclasses.replace(work, dtype=narrow, traffic=halved).seconds(ctx.chip)
            message = f"This matmul is done in f32, though an operand has only the precision of {narrow}."
            fix = Fix(
                f"Give it both operands with .astype({_NARROW[narrow]}), and preferred_element_type if the result must "
                "be f32. If no f32 was meant, look for the scale, bias or table that promoted it."
            )
            yield Occurrence("f32-matmul", op.loc.source, message, "", only(fix), seconds=saved * runs, cause="f32")


def misaligned_matmuls(ctx: CheckContext) -> Iterator[Occurrence]:
    for op, runs, work in _matmuls(ctx):
        if size := work.misaligned:
            saved = work.seconds(ctx.chip) - work.aligned().seconds(ctx.chip)
            message = (
                f"On each device this matmul has an array with rows of {size:,} numbers. Tensor cores load "
                f"{ALIGNMENT} bytes at a time, so a far slower kernel runs."
            )
            padded = size + -size % (_TILE if size > 8 * _TILE else ALIGNMENT)
            fix = Fix(f"Pad that dimension to {padded:,} on each device, and mask or ignore the rest.")
            yield Occurrence(
                "misaligned-matmul", op.loc.source, message, "", only(fix), seconds=saved * runs, cause=f"{size} a row"
            )


def copied_caches(ctx: CheckContext) -> Iterator[Occurrence]:
    """The kernels that write an array like a cache, shared out among the updates of all such caches."""
    updates, lost = _cache_updates(ctx), defaultdict[Op, dict[str, float]](lambda: defaultdict(float))
    for kernel, runs in ctx.launched if updates else ():
        if type(kernel.work) in (Loop, Transpose) and kernel.work and not kernel.bodies:
            moved = update_of(kernel.op) if kernel.op.name in UPDATES else kernel.op.results[0]
            for update in (alike := updates.get((moved.type.dtype, moved.type.size), ())):
                lost[update][_remedy(kernel)] += kernel.work.seconds(ctx.chip) * runs / len(alike)
    for update, seconds in lost.items():
        *_, origin = _behind(ctx, update.operands[0])
        number = _argument_number(ctx.kernels, origin)
        name = "a cache" if number is None else argument_names(ctx.prediction)[number]
        fix = Fix(" ".join(remedy for remedy in _REMEDIES if remedy in seconds))
        if number is not None and origin not in ctx.kernels.donated and seconds.keys() == {_OVERWRITE}:
            fix = Fix("Donate <argument>, with donate_argnums.", argument=name, edit=Edit(donated={number: True}))
        size, how = format_bytes(stored_bytes(origin.type)), "transposed" if _REORDER in seconds else "copied"
        message = f"This writes a small part of <subject>, but all its {size} are {how} for every token."
        total = sum(seconds.values())
        yield Occurrence("copied-cache", update.loc.source, message, name, only(fix), seconds=total, cause=fix.text)


def _cache_updates(ctx: CheckContext) -> dict[tuple[str, int], dict[Op, None]]:
    """A cache outlives its update, and a dot reads it. These go by the type and size of each form that it takes."""
    updates: dict[tuple[str, int], dict[Op, None]] = defaultdict(dict)
    for dot in (op for kernel, _ in ctx.launched for op in kernel.computed if is_dot(op)):
        for operand in dot.operands:
            forms = list(_behind(ctx, operand))
            update = next((form.op for form in forms if form.op and _writes_a_token(form.op, operand)), None)
            if update and any(form.op is None for form in forms):
                for type in (form.type for form in forms if 2 * form.type.size > operand.type.size):
                    updates[type.dtype, type.size][update] = None
    return updates


def _remedy(kernel: Kernel) -> str:
    copy = next((op for op in kernel.computed if op.name == "copy"), None)
    return _UNSTACK if copy is None else _OVERWRITE if IN_PLACE in copy.attrs else _REORDER


def _matmuls(ctx: CheckContext) -> Iterator[tuple[Op, int, Matmul]]:
    for kernel, runs in ctx.launched:
        if isinstance(kernel.work, Matmul) and kernel.op.name in MATMULS:
            yield kernel.op, runs, kernel.work


def _narrow_beside_a_weight(ctx: CheckContext, matmul: Op) -> str | None:
    """The type of 16 bits that an operand was widened from, if either is an argument."""
    forms = [form for operand in matmul.operands[:2] for form in _behind(ctx, operand)]
    is_given = any(_argument_number(ctx.kernels, form) is not None for form in forms)
    return next((form.type.dtype for form in forms if is_given and form.type.dtype in _NARROW), None)


def _behind(ctx: CheckContext, value: Value) -> Iterator[Value]:
    """The value, and then each of which it is a cast, a view, a part or an update, back to where a loop started."""
    for _ in range(_MOST_FORMS):
        yield value
        if value in ctx.handed_over:
            value = ctx.handed_over[value][0]
        elif value.op and (value.op.name in _VIEWS or value.op.name in UPDATES):
            value = value.op.operands[0]
        else:
            return


def _argument_number(kernels: Kernels, value: Value) -> int | None:
    arguments = kernels.module.main.body.args
    return arguments.index(value) if value.op is None and value in arguments else None


def _writes_a_token(op: Op, read: Value) -> bool:
    return op.name in UPDATES and update_of(op).type.size <= _SHARE_OF_A_TOKEN * read.type.size
