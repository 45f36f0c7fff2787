"""Why a collective is exposed, and the flag that hides it. Each fix is made as a user would, and predicted afresh."""

import re

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jax import lax

import spmdsim
from spmdsim.cost.exposure import Cause
from spmdsim.search.findings import findings, overlap

BF16, WIDTH = jnp.bfloat16, 8192
on = On(x=8)
ROWS, WEIGHT = on.arg((32768, WIDTH), "x", dtype=BF16), on.arg((WIDTH, WIDTH), "x", dtype=BF16)
WHOLE = on.arg((WIDTH, WIDTH), dtype=BF16)


def layer(h, w):
    return on.pin(jnp.tanh(h @ on.pin(w)), "x")


def layers(h, ws):
    for w in ws:
        h = layer(h, w)
    return h


def gradients(h, ws):
    return [on.pin(each) for each in jax.grad(lambda ws: layers(h, ws).astype("float32").sum())(ws)]


def tensor_parallel(h, up, down):
    return jnp.tanh(on.pin(jnp.tanh(h @ up) @ down)) @ up


FSDP = layers, ROWS, [WEIGHT] * 8
DATA_PARALLEL = gradients, ROWS, [WHOLE] * 8
STACK = on.arg((16, WIDTH, WIDTH), None, "x", dtype=BF16)
SCANNED = lambda h, ws: lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0], ROWS, STACK
SUMS_IN_A_SCAN = (
    lambda hs: lax.map(lambda h: on.pin(h.T @ h, "x"), hs),
    on.arg((8, 65536, WIDTH), None, "x", dtype=BF16),
)
SMALL_SUMS = on.manual(lambda xs: [lax.psum(x, "x") for x in xs], ("x",), ()), [on.arg((8, 128), "x")] * 20
SPLIT = on.arg((WIDTH, 4 * WIDTH), None, "x", dtype=BF16), on.arg((4 * WIDTH, WIDTH), "x", dtype=BF16)


def predicted(program, target, flags):
    return spmdsim.predict(*program, platform="tpu" if "tpu" in target else "gpu", compiler_options=flags)


def flags_in(fix):
    level = {"optimization_level": "O1"} if 'jax_optimization_level to "O1"' in fix else {}
    return level | dict(re.findall(r"(xla_\w+)=(\w+)", fix))


@pytest.mark.parametrize(
    ("program", "target", "flags", "cause", "words"),
    [
        (FSDP, "a100", {}, Cause.NO_SCHEDULER, "Add --xla_gpu_enable_latency_hiding_scheduler=true to XLA_FLAGS."),
        (FSDP, "h100", {"xla_gpu_disable_async_collectives": "ALLGATHER"}, Cause.SYNCHRONOUS, "in compiler_options"),
        (FSDP, "h100", {"xla_gpu_all_gather_combine_threshold_bytes": 2 << 30}, Cause.COMBINED, "all_gather_combine"),
        (FSDP, "h100", {"xla_gpu_memory_limit_slop_factor": 0}, Cause.MEMORY, "slop_factor"),
        (DATA_PARALLEL, "h100", {"xla_gpu_all_reduce_combine_threshold_bytes": 2 << 30}, Cause.COMBINED, "all_reduce"),
        (FSDP, "tpu-v5e", {"xla_enable_async_all_gather": False}, Cause.SYNCHRONOUS, "async_all_gather=true"),
        (SMALL_SUMS, "h100", {"xla_gpu_all_reduce_combine_threshold_bytes": 256}, Cause.SMALL, "all_reduce_combine"),
        (SCANNED, "h100", {}, Cause.OPENS_ITERATION, 'Set jax_optimization_level to "O1".'),
        (SCANNED, "a100", {}, Cause.NO_SCHEDULER, 'Set jax_optimization_level to "O1".'),
        (SUMS_IN_A_SCAN, "h100", {}, Cause.CLOSES_ITERATION, "O1"),
    ],
)
def test_the_fix_saves_what_the_finding_says(program, target, flags, cause, words):
    plan = predicted(program, target, flags)
    before, (finding,) = plan.cost(target), findings(plan._prediction, target=target)
    assert before.exposures[0].cause is cause and cause.value in finding.message and cause.value in str(before)
    assert finding.name == "exposed-collective" and finding.tried and words in finding.fix
    assert finding.source.file == __file__ and len(str(finding).splitlines()) <= 10
    after = predicted(program, target, flags | flags_in(finding.fix)).cost(target)
    assert before.step_seconds - after.step_seconds == pytest.approx(finding.seconds_saved)
    assert before.peak_memory - after.peak_memory == finding.memory_saved


@pytest.mark.parametrize(
    ("program", "flags", "causes"),
    [
        (FSDP, {}, []),
        (SCANNED, {"optimization_level": "O1"}, []),
        ((tensor_parallel, WHOLE, *SPLIT), {}, [Cause.DEPENDENT]),
        ((layers, on.arg((4096, WIDTH), "x", dtype=BF16), [WEIGHT] * 8), {}, [Cause.CROWDED]),
    ],
)
def test_nothing_is_tried_for_what_is_hidden_or_cannot_be(monkeypatch, program, flags, causes):
    monkeypatch.delattr(overlap, "_cost_under")
    plan = predicted(program, "h100", flags)
    assert [each.cause for each in plan.cost("h100").exposures] == causes
    assert not plan.findings.only("exposed-collective")


def test_a_tpus_own_synchronous_sums_are_explained_and_no_finding():
    plan = predicted(DATA_PARALLEL, "tpu-v5e", {})
    assert plan.cost("tpu-v5e").exposures[0].cause is Cause.SYNCHRONOUS
    assert not plan.findings.only("exposed-collective")


def test_a_flag_is_not_offered_if_the_step_would_no_longer_fit():
    plan = predicted(SCANNED, "h100", {})
    cost = plan.cost("h100")
    assert plan.findings and not findings(plan._prediction, target=cost.target.limited_to(cost.peak_memory))
