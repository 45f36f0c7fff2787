"""Says in a line why each large part of the step and of the peak is there, if no finding's fix takes it away.

all_gather over fsdp, 18% of the step: the weights are stored split, and are gathered to be used.
saved for backward, 41% of the peak: more jax.checkpoint would trade time for up to 5.2 GiB.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from spmdsim.analysis.op_names import called
from spmdsim.cost import memory
from spmdsim.cost.estimate import Cost
from spmdsim.cost.flops import flops
from spmdsim.cost.kernels.kernel import COMPUTE
from spmdsim.ir import Op, Value
from spmdsim.ir.ops import MATMULS
from spmdsim.records.collective import Collective
from spmdsim.records.reason import WRITTEN_BY_USER
from spmdsim.records.units import format_bytes, format_seconds
from spmdsim.records.wording import action
from spmdsim.search.findings.context import CheckContext
from spmdsim.search.findings.layout import shard_bytes, unused_axes
from spmdsim.search.findings.trials import is_an_example, purpose
from spmdsim.search.findings.verdicts import Verdict
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.spec import shard_count

_LARGE = 0.1  # Of the step or of the peak.
_LEFT = 0.6  # A part that a fix brings below this share of itself is that finding's business.
_COMPUTATION, _RECOMPUTATION, _HOST = "computation", "recomputation", "waiting for the host"
_VIEWS = frozenset({"sdy.reshard", "convert", "reshape", "transpose", "slice", "dynamic_slice"})
_NAMES = {memory.ARGUMENT: "arguments", memory.RESULT: "results", memory.TEMPORARY: "temporaries"}


def needs(ctx: CheckContext, cost: Cost, verdicts: Sequence[Verdict]) -> list[str]:
    """Those of the peak come first if the step does not fit."""
    if is_an_example(cost):
        return []
    mended = [each.outcome.cost for each in verdicts if each.outcome.cost]
    untried = [each for each in verdicts if not each.outcome.cost]
    step, peak = (list(part(ctx, cost, mended, untried)) for part in (_of_the_step, _of_the_peak))
    return step + peak if cost.fits else peak + step


def _of_the_step(ctx: CheckContext, cost: Cost, mended: Sequence[Cost], untried: Sequence[Verdict]) -> Iterator[str]:
    blamed = {purpose(c) for each in untried for found in each.suspect.group for c in found.collectives}
    free, later = [c for c in cost.collectives if purpose(c) not in blamed], list(map(_step_parts, mended))
    for part, seconds in _step_parts(cost).most_common():
        if seconds < _LARGE * cost.step_seconds or any(each[part] < _LEFT * seconds for each in later):
            continue
        if why := _why_the_time(ctx, cost, part, seconds, [c for c in free if action(c) == part]):
            yield f"{part}, {seconds / cost.step_seconds:.0%} of the step: {why}."


def _of_the_peak(ctx: CheckContext, cost: Cost, mended: Sequence[Cost], untried: Sequence[Verdict]) -> Iterator[str]:
    promised = max((each.outcome.saving.memory for each in untried), default=0)
    for role, size in cost.memory.by("role").items():
        left = min((each.memory.by("role").get(role, 0) for each in mended), default=size)
        left = left if role in (memory.ARGUMENT, memory.RESULT) else min(left, size - promised)
        if size >= _LARGE * cost.peak_memory and left >= _LEFT * size:
            share = f"{size / cost.peak_memory:.0%} of the peak"
            yield f"{_NAMES.get(role, role)}, {share}: {_why_the_memory(ctx, cost, role, size)}."


def _step_parts(cost: Cost) -> Counter[str]:
    parts: Counter[str] = Counter()
    for event in cost.schedule.events:
        own = _COMPUTATION if event.stream == COMPUTE else _HOST
        parts[action(event.collectives[0]) if event.collectives else own] += event.delay  # type: ignore[assignment]
        if event.stream == COMPUTE and event.source.phase == "recomputed":
            parts[_RECOMPUTATION] += event.delay  # type: ignore[assignment]
    return parts


def _why_the_time(ctx: CheckContext, cost: Cost, part: str, seconds: float, moved: Sequence[Collective]) -> str | None:
    if part == _COMPUTATION:
        return _why_the_computation(ctx, cost)
    if part == _RECOMPUTATION:
        return f"less jax.checkpoint would trade memory for up to {format_seconds(seconds)}"
    if part == _HOST:
        return f"offloading less would trade memory for up to {format_seconds(seconds)}"
    if sum(map(cost.exposed_of, moved)) < _LEFT * seconds:
        return None
    reasons: Counter[str] = Counter()
    for c in moved:
        reasons[_reason(ctx, c)] += cost.exposed_of(c)  # type: ignore[assignment]
    return reasons.most_common(1)[0][0]


def _why_the_computation(ctx: CheckContext, cost: Cost) -> str:
    """How well the matmuls are shared out, unless other ops take most of the time."""
    others: Counter[str] = Counter()
    for op, seconds in cost.schedule.computing():
        if op.name not in MATMULS:
            others[f"{called(op.origin or op)}{ctx.at(op.loc.source)}"] += seconds  # type: ignore[assignment]
    if others.total() > cost.compute_seconds / 2:
        ((dearest, seconds),) = others.most_common(1)
        return f"most of it is not in matmuls. The {dearest} takes the longest, {format_seconds(seconds)}"
    if ctx.mesh.size == 1:
        return "one device does all of it"
    runs = ctx.dimensions.runs
    own = sum(flops(op) * runs[op.origin] for op in ctx.module.walk() if op.name in MATMULS and op.origin in runs)
    whole = sum(flops(op) * runs[op] for op in ctx.dimensions.matmuls)
    if not own or not whole:
        return "it is each device's own part of the program"
    ways = min(whole / own, ctx.mesh.size)
    if ways > (1 - _LARGE) * ctx.mesh.size:
        return f"the matmuls are already shared out over all {ctx.mesh.size} devices"
    return f"the matmuls are split only {ways:.3g} ways on {ctx.mesh.size} devices. spmdsim advise tries other layouts"


def _reason(ctx: CheckContext, c: Collective) -> str:
    op, why = c._op.origin, c.why
    if op not in ctx.dimensions.runs or why is None or WRITTEN_BY_USER in (why.rule, *why.within):
        return f"the program asks for it{ctx.at(c.source)}"
    array = op.operands[why.operand] if why.operand is not None and why.op != "return" else op.results[0]
    is_a_weight = bool(ctx.dimensions.batches) and ctx.dimensions.batches.isdisjoint(ctx.dimensions.of(array))
    if c.kind in ("all_reduce", "reduce_scatter"):
        if is_a_weight and c.source.phase == "backward":
            return "each device has a part of the batch, so the gradients must be added up"
        return "a dimension that is summed over is split, so the devices' partial sums must be added up"
    if c.kind == "all_gather" and is_a_weight and _leads_to_a_matmul(ctx, op):
        return "the weights are stored split, and are gathered to be used"
    if c.kind == "all_gather":
        return f"an array is split, and the {called(op)}{ctx.at(c.source)} needs it whole"
    if why.before and why.after:
        return f"an array goes from {why.before} to {why.after}{ctx.at(c.source)}"
    return f"the {called(op)}{ctx.at(c.source)} reads elements that other devices hold"


def _leads_to_a_matmul(ctx: CheckContext, op: Op) -> bool:
    """Or to a lookup. An optimizer's moments look like weights, but meet neither."""
    users = (user for value in op.results for user in ctx.dimensions.users(value)) if op.name in _VIEWS else ()
    return op.name in (*MATMULS, "gather") or any(_leads_to_a_matmul(ctx, user) for user in users)


def _why_the_memory(ctx: CheckContext, cost: Cost, role: str, size: int) -> str:
    body = ctx.prediction.annotated.module.main.body
    if role in (memory.ARGUMENT, memory.RESULT):
        return _copies(ctx, body.args if role == memory.ARGUMENT else body.returns)
    if role == memory.SAVED:
        return f"more jax.checkpoint would trade time for up to {format_bytes(size)}"
    if role == memory.GATHERED:
        return "arrays that are stored split are held whole while they are used"
    if role == memory.KEPT_ALIVE:
        return f"deleting the script's other arrays before the step would free up to {format_bytes(size)}"
    largest, *others = (live for live in cost.memory.largest if live.role == role)
    if largest.name.startswith("copy"):
        return f"the largest is a {largest.name}, which takes {format_bytes(largest.bytes)}"
    if largest.name.startswith("workspace"):
        return f"the kernel{ctx.at(largest.source)} needs {format_bytes(largest.bytes)} to work in"
    spared = largest.bytes + sum(live.bytes for live in others if live.source.stack == largest.source.stack)
    return f"making the {largest.type}{ctx.at(largest.source)} in chunks would save up to {format_bytes(spared)}"


def _copies(ctx: CheckContext, values: Sequence[Value]) -> str:
    """Whether devices hold the same data, along the axes that most of it leaves unused."""
    held: Counter[tuple[str, ...]] = Counter()
    for value in values:
        held[tuple(unused_axes(ctx, [value]))] += shard_bytes(value) if value.type.is_tensor else 0
    if not held or ctx.mesh.size == 1:
        return "only fewer or narrower arrays would need less"
    ((axes, size),) = held.most_common(1)
    if not axes:
        return f"they are already split over all {ctx.mesh.size} devices"
    spared = format_bytes(size - size // shard_count(axes, ctx.mesh))
    return f"they are copied along {format_axes(axes)}. Splitting them would trade collectives for up to {spared}"
