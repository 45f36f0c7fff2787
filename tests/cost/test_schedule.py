import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On, training_step
from jax import lax

import spmdsim
from spmdsim import plots
from spmdsim.cli.main import main
from spmdsim.testing import assert_snapshot

BF16 = jnp.bfloat16
on = On(x=8)
ROWS, WEIGHT = on.arg((1 << 18, 4096), "x", dtype=BF16), on.arg((4096, 4096), "x", dtype=BF16)


def layer(h, w):
    return on.pin(h @ on.pin(w), "x")


def test_a_gather_hides_behind_the_layer_before_but_the_first_cannot():
    wide = on.arg((4096, 8192), "x", dtype=BF16)
    cost = spmdsim.predict(lambda h, a, b: layer(layer(h, a), b), ROWS, WEIGHT, wide).cost("tpu-v5e")
    first, second = sorted(cost.collectives, key=lambda c: c.bytes)
    assert cost.exposed_of(first) == pytest.approx(cost.seconds_of(first))
    assert cost.exposed_of(second) == 0 < cost.seconds_of(second)
    assert cost.step_seconds == pytest.approx(cost.compute_seconds + cost.seconds_of(first))
    assert cost.seconds_overlapped < cost.step_seconds < cost.seconds


@pytest.mark.parametrize("target", ["h100", "tpu-v5e"])
def test_the_events_make_up_the_step(target):
    step, args = training_step(On(data=2, model=4), batch="data", fsdp="data", tensor="model")
    plan = spmdsim.predict(step, *args)
    cost = plan.cost(target)
    events = cost.schedule.events
    for stream in ("compute", "links"):
        own = [event for event in events if event.stream == stream]
        assert all(a.start + a.seconds <= b.start + 1e-12 for a, b in itertools.pairwise(own))
    assert max(event.start + event.seconds for event in events) == pytest.approx(cost.step_seconds)
    assert sum(event.exposed for event in events) == pytest.approx(cost.exposed_seconds)
    assert sum(map(cost.exposed_of, cost.collectives)) == pytest.approx(cost.exposed_seconds)
    assert sum(map(cost.exposed_of, plan.collectives)) == pytest.approx(cost.exposed_seconds, rel=0.1)
    assert sum(map(cost.seconds_of, cost.collectives)) == pytest.approx(cost.communication_seconds)


def test_a_loop_is_listed_once_and_counted_each_time():
    stack = on.arg((6, 4096, 4096), None, "x", dtype=BF16)
    cost = spmdsim.predict(lambda h, ws: lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0], ROWS, stack).cost("h100")
    (loop,), (gather,) = cost.schedule.loops, [event for event in cost.schedule.events if event.collectives]
    assert loop.iterations == gather.runs == 6
    assert 6 * loop.seconds == pytest.approx(cost.step_seconds, rel=0.03)


def test_what_a_scan_offloads_takes_time():
    def step(h, ws):
        return lax.scan(lambda h, w: (h @ w, jax.device_put(h, jax.memory.Space.Host)), h, ws)

    args = on.arg((8192, 1024), "x", dtype=BF16), on.arg((6, 1024, 1024), dtype=BF16)
    cost = spmdsim.predict(step, *args, platform="tpu").cost("tpu-v5e")
    assert cost.host_seconds == pytest.approx(6 * (2 << 20) / cost.target.host.bandwidth, rel=0.01)
    assert cost.host_seconds <= cost.step_seconds <= cost.seconds
    assert "to and from the host" in str(cost)


def test_a_batch_of_collectives_pays_one_launch():
    def seconds(count):
        plan = spmdsim.predict(lambda xs: [x.sum(0) for x in xs], [on.arg((8, 64), "x")] * count, platform="gpu")
        return plan.cost("h100").communication_seconds

    assert seconds(1) <= seconds(20) < 1.1 * seconds(1)


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.5, "to spare\n"), (0.97, "to spare, a close call"), (1.03, "a close call"), (2, "iB\n")]
)
def test_the_margin_stands_beside_the_verdict(share, verdict):
    room = spmdsim.predict(jnp.sum, ROWS).cost("tpu-v5e").target.memory
    cost = spmdsim.predict(jnp.sum, on.arg((int(share * room) >> 20, 1 << 18))).cost("tpu-v5e")
    assert cost.margin == pytest.approx((1 - share) * room, rel=0.01)
    assert cost.fits == (share < 1) and cost.is_close_call == ("close" in verdict)
    assert verdict in str(cost)


def scanned():
    return spmdsim.predict(
        lambda h, ws: lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0],
        ROWS,
        on.arg((5, 4096, 4096), None, "x", dtype=BF16),
    )


def test_the_summary_is_ordered_by_what_is_exposed():
    wide = on.arg((4096, 8192), "x", dtype=BF16)

    def two_layers(h, first, hidden):
        h = on.pin(h @ on.pin(first), "x")
        return on.pin(h @ on.pin(hidden), "x")

    plan = spmdsim.predict(two_layers, ROWS, WEIGHT, wide)
    by_size, by_wait = plan.summary(), plan.summary(target="tpu-v5e")
    assert by_size.index("hidden") < by_size.index("first")
    assert by_wait.index("exposed") < by_wait.index("first") < by_wait.index("hidden")


def test_the_picture_has_every_iteration():
    cost = scanned().cost("tpu-v5e")
    *_, exposed = plots.schedule(cost).collections
    spans = [path.get_extents().width for path in exposed.get_paths()]
    assert (len(spans), sum(spans)) == (5, pytest.approx(cost.exposed_seconds))


def test_the_command_writes_a_chrome_trace_over_nothing_else(tmp_path, capsys):
    plan, trace = scanned(), tmp_path / "trace.json"
    plan.save(tmp_path / "stages")
    words = ["predict", str(tmp_path / "stages/0-input.mlir"), "--target=h100", "--model-flops=4e13"]
    assert main([*words, f"--trace={trace}"]) == main([*words, f"--trace={trace}"]) == 0
    assert "MFU" in capsys.readouterr().out
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {"5 iterations", "all_gather over x"} <= {span["name"] for span in spans}
    end = max(span["ts"] + span["dur"] for span in spans)
    assert end == pytest.approx(plan.cost("h100").step_seconds * 1e6, rel=0.01)
    trace.write_text('{"traceEvents": []}')
    assert main([*words, f"--trace={trace}"]) == 2
    assert trace.read_text() == '{"traceEvents": []}'


def test_a_loop_of_unknown_length_keeps_the_trips_of_a_scan_inside_it(tmp_path):
    def decode(h, layers):
        return lax.while_loop(
            lambda h: h[0, 0] < 1, lambda h: lax.scan(lambda h, w: (layer(h, w), None), h, layers)[0], h
        )

    lowered = jax.jit(decode).lower(on.arg((8, 64), "x"), on.arg((5, 64, 64), None, "x"))
    plan = spmdsim.predict(lowered)
    gathers = plan.collectives.filter(kind="all_gather")
    assert [c.count for c in gathers] == [None]
    assert gathers.total_bytes == 5 * gathers[0].bytes
    plan.save(tmp_path / "plan.json")
    for other in (spmdsim.observe(lowered), tmp_path / "plan.json"):
        changes = spmdsim.diff(other, plan)
        assert changes.bytes_before == changes.bytes_after == plan.collectives.total_bytes
    snapshot = tmp_path / "decode.spmd"
    assert_snapshot(plan, path=snapshot, update=True)
    changes = spmdsim.diff(snapshot, plan)
    assert not changes and changes.bytes_before == changes.bytes_after


def layers(h, weights):
    for w in weights:
        h = layer(h, w)
    return h


def fsdp(target, **flags):
    rows = on.arg((1 << 15, 4096), "x", dtype=BF16)
    platform = "tpu" if "tpu" in target else "gpu"
    return spmdsim.predict(layers, rows, [WEIGHT] * 8, platform=platform, compiler_options=flags).cost(target)


@pytest.mark.parametrize(
    ("target", "flags", "overlaps"),
    [
        ("a100", {}, False),
        ("a100", {"xla_gpu_enable_latency_hiding_scheduler": True}, True),
        ("a100", {"optimization_level": "O1"}, True),
        ("h100", {}, True),
        ("h100", {"xla_gpu_disable_async_collectives": "allreduce"}, True),
        ("h100", {"xla_gpu_disable_async_collectives": "ALLREDUCE,ALLGATHER"}, False),
        ("h100", {"xla_gpu_disable_async_collectives": "ALLCOLLECTIVES"}, False),
        ("h100", {"xla_gpu_enable_analytical_sol_latency_estimator": False}, False),
        ("h100", {"xla_disable_hlo_passes": "latency-hiding-scheduler"}, False),
        ("tpu-v5p", {}, True),
        ("tpu-v5p", {"xla_tpu_enable_async_collective_fusion_fuse_all_gather": "false"}, False),
    ],
)
def test_gathers_overlap_where_that_compiler_lets_them(target, flags, overlaps):
    cost = fsdp(target, **flags)
    share = (cost.exposed_seconds - cost.slowdown_seconds) / cost.communication_seconds
    assert share < 0.6 if overlaps else share == pytest.approx(1)


def test_a_collective_that_xlas_estimator_does_not_know_ends_all_overlap():
    def shuffled(h, weights, sizes):
        exchange = lambda h, i: lax.ragged_all_to_all(h, h, i, i, i, i, axis_name="x")  # noqa: E731
        return on.manual(exchange, jax.P("x"), jax.P("x"))(layers(h, weights), sizes)

    cost = spmdsim.predict(shuffled, ROWS, [WEIGHT] * 3, on.arg((64,), "x", dtype="int32"), platform="gpu").cost("h100")
    assert cost.step_seconds == pytest.approx(cost.seconds)


@pytest.mark.parametrize(
    ("target", "flags", "is_hidden"),
    [
        ("tpu-v5e", {}, False),
        ("tpu-v5e", {"xla_tpu_enable_async_collective_fusion_fuse_all_reduce": True}, True),
        ("tpu-7x", {}, True),
    ],
)
def test_a_tpu_stops_for_a_sum(target, flags, is_hidden):
    def apart(x, h, w):
        return on.pin(x.sum(0)), h @ w

    args = on.arg((8, 1 << 20), "x"), ROWS, on.arg((4096, 4096), dtype=BF16)
    cost = spmdsim.predict(apart, *args, platform="tpu", compiler_options=flags).cost(target)
    assert cost.exposed_seconds == pytest.approx(0 if is_hidden else cost.communication_seconds)


def test_a_gpus_kernel_is_slower_beside_a_collective():
    cost = fsdp("h100")
    beside = cost.communication_seconds - sum(event.waited for event in cost.schedule.events)
    assert cost.slowdown_seconds == pytest.approx(cost.target.slowdown * beside) and beside > 0
    assert cost.compute_seconds == pytest.approx(
        fsdp("h100", xla_gpu_disable_async_collectives="ALLGATHER").compute_seconds
    )
    assert cost.compute_seconds + sum(map(cost.exposed_of, cost.collectives)) == pytest.approx(cost.step_seconds)
    assert sum(event.delay for event in cost.schedule.events) == pytest.approx(cost.step_seconds)
    assert cost.step_seconds < cost.seconds


def test_o1_hides_a_gather_behind_the_iteration_before():
    def waited(**flags):
        scan = lambda h, ws: lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0]  # noqa: E731
        stack = on.arg((16, 4096, 4096), None, "x", dtype=BF16)
        cost = spmdsim.predict(scan, ROWS, stack, platform="gpu", compiler_options=flags).cost("h100")
        return (cost.exposed_seconds - cost.slowdown_seconds) / cost.communication_seconds

    assert waited() > 0.9 and waited(optimization_level="O1") < 0.1


def test_overlap_is_given_up_for_memory_and_the_step_pays_for_it():
    args = on.arg((1 << 14, 8192), "x", dtype=BF16), [on.arg((8192, 8192), "x", dtype=BF16)] * 8
    plan = spmdsim.predict(layers, *args, platform="gpu").optimized()
    roomy = plan.cost("h100")
    tight = plan.cost(roomy.target.limited_to(plan.memory.peak))
    assert tight.fits and tight.peak_memory < roomy.peak_memory
    assert tight.step_seconds > 1.1 * roomy.step_seconds


def test_the_peak_does_not_depend_on_how_much_a_collective_slows_a_kernel():
    args = on.arg((1 << 16, 4096), "x", dtype=BF16), [WEIGHT] * 8
    plan = spmdsim.predict(jax.grad(lambda h, ws: layers(h, ws).astype("float32").sum(), 1), *args, platform="gpu")
    slowed = plan.cost("h100")
    free = plan.cost(dataclasses.replace(slowed.target, slowdown=0.0))
    assert slowed.step_seconds > free.step_seconds and slowed.memory.timeline == free.memory.timeline
