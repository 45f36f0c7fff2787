import dataclasses
import functools
import itertools
import json
import math
import operator
from collections import Counter

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from analysis_kit import On, training_step
from jax import lax

import spmdsim
from spmdsim.cost import targets
from spmdsim.cost.targets.target import Compute
from spmdsim.cost.topology import place
from spmdsim.cost.traffic import Traffic
from spmdsim.ir.loops import trips_while

BF16 = jnp.bfloat16
LINK = 4.5e10


def gather(on, shape, before, after):
    return spmdsim.predict(lambda a: on.pin(a, *after), on.arg(shape, *before, dtype=BF16))


def manual(on, f, elements):
    """`f` runs on `elements` float32 numbers on every device."""
    everything = (on.mesh.axis_names,)
    return spmdsim.predict(on.manual(f, everything, everything), on.arg((elements * on.mesh.size,), *everything))


def shift(on, axis, by):
    n = on.mesh.shape[axis]
    return manual(on, lambda a: lax.ppermute(a, axis, [(i, (i + by) % n) for i in range(n)]), 1 << 20)


@functools.cache
def at_peak(name):
    """A target whose links reach their peaks, and where nothing pays to start."""
    real = targets.load(name)
    link, network = (targets.Link(link.bandwidth, 0.0) for link in (real.link, real.network))
    return dataclasses.replace(real, link=link, network=network, startup=0.0, compute=Compute(), vector_flops=math.inf)


# The worked times in sharding.md of jax-ml/scaling-book at 1f004d57.


@pytest.mark.parametrize(("shape", "worked", "measured"), [((2048, 8192), 560, 680), ((256, 256), 2.2, 8)])
def test_gather_on_a_v5e_line(shape, worked, measured):
    plan = gather(On(x=8, y=4), shape, ["y"], [])
    assert plan.cost(at_peak("tpu-v5e")).communication_seconds == pytest.approx(worked * 1e-6, rel=0.02)
    assert plan.cost("tpu-v5e").communication_seconds == pytest.approx(measured * 1e-6, rel=0.02)


@pytest.mark.parametrize(
    ("before", "after", "microseconds", "hops"), [(["x", "y"], [None, "y"], 23, 2), ([("x", "y")], [], 46, 4)]
)
def test_gather_on_a_v4_torus(before, after, microseconds, hops):
    cost = gather(On(x=4, y=4, z=4), (1024, 4096), before, after).cost(at_peak("tpu-v4"))
    assert cost.communication_seconds == pytest.approx(microseconds * 1e-6, rel=0.02)
    assert cost.hops_of(cost.collectives[0]) == hops


def test_all_reduce_on_a_v4_torus():
    on = On(x=4, y=4, z=4)
    total = on.manual(lambda a: lax.psum(a, "z"), ["x", "y"], ["x", "y"])
    cost = spmdsim.predict(total, on.arg((1024, 4096), "x", "y", dtype=BF16)).cost(at_peak("tpu-v4"))
    assert cost.communication_seconds == pytest.approx(11.6e-6, rel=0.02)


def test_all_to_all_on_a_ring_costs_a_quarter_of_a_gather():
    on = On(x=16, y=16)
    plans = [gather(on, (8192, 8192), ["y"], after) for after in ([None, "y"], [])]
    seconds = [plan.cost(at_peak("tpu-v5e")).communication_seconds for plan in plans]
    assert seconds[0] == pytest.approx(seconds[1] / 4)


@pytest.mark.parametrize(
    ("target", "axes", "placed"),
    [
        ("tpu-v5e", {"x": 8, "y": 16}, "1 slice of 8x16 (wraparound on Y): x=8 on X; y=16 on Y"),
        ("tpu-v5e:4x2", {"x": 4, "y": 8}, "4 slices of 4x2 (no wraparound): x=4 on network; y=8 on X and Y"),
        ("tpu-v6e", {"x": 2, "y": 256}, "2 slices of 16x16 (wraparound on X, Y): x=2 on network; y=256 on X and Y"),
        ("tpu-v5p", {"x": 8, "y": 4}, "1 slice of 2x4x4 (no wraparound): x=8 on X and Z; y=4 on Y"),
        ("tpu-v5p", {"x": 8, "y": 16}, "1 slice of 4x4x8 (wraparound on X, Y, Z): x=8 on Z; y=16 on X and Y"),
        ("a100", {"x": 8, "y": 4}, "4 nodes of 8: x=8 on network and 2 of node's 8; y=4 on 4 of node's 8"),
    ],
)
def test_the_placement_is_chosen_and_printed(target, axes, placed):
    assert placed in str(gather(On(**axes), (1024,), ["y"], []).cost(target)).splitlines()[0]


def test_an_axis_across_slices_pays_the_networks_rate():
    plan = gather(On(x=4, y=8), (4096, 4096), ["x"], [])
    across = plan.cost(at_peak("tpu-v5e"), placement={"x": "network"})
    assert across.placement.slices == 4
    assert across.communication_seconds == pytest.approx(2 * 4096 * 4096 * 3 / 4 / 3.125e9)


def test_gpus_gather_within_a_node_and_across_nodes():
    size = 2 * 1024 * 16384
    inside, across = (gather(On(x=n), (1024, 16384), ["x"], []).cost(at_peak("h100")) for n in (8, 256))
    assert inside.communication_seconds == pytest.approx(size * 7 / 8 / 450e9)
    assert across.communication_seconds == pytest.approx(size * 255 / 256 / 400e9)


def test_interleaved_groups_share_their_links():
    plan = gather(On(x=4, y=2), (4096, 4096), ["x"], [])
    alone, sharing = (
        plan.cost(at_peak("tpu-v5e"), slice_shape=s, placement={"y": on}) for s, on in [("4x2", "Y"), ((8, 1), "X")]
    )
    assert sharing.communication_seconds == pytest.approx(2 * alone.communication_seconds)


@pytest.mark.parametrize(("size", "by", "hops", "load"), [(16, 1, 1, 1), (16, 3, 3, 3), (16, 15, 1, 1), (8, 1, 7, 1)])
def test_a_permute_counts_hops_and_contention(size, by, hops, load):
    cost = shift(On(x=size), "x", by).cost(at_peak("tpu-v5e"), slice_shape=(size, 1), placement={"x": "X"})
    assert cost.hops_of(cost.collectives[0]) == hops
    assert cost.communication_seconds == pytest.approx(load * (4 << 20) / LINK)
    assert max(cost.link_bytes.values()) == load * (4 << 20)


def test_groups_that_are_no_grid_are_routed():
    on = On(x=4)
    plan = manual(on, lambda a: lax.psum(a, "x", axis_index_groups=[[0, 3], [1, 2]]), 1 << 20)
    cost = plan.cost("tpu-v5e", slice_shape=(4, 1), placement={"x": "X"})
    assert cost.link_bytes[(0, 1, 0), (0, 2, 0)] == 2 * cost.link_bytes[(0, 0, 0), (0, 1, 0)] == 2 * (4 << 20)


@pytest.mark.parametrize("target", ["tpu-v5e", "tpu-v5e:16x1", "tpu-v5e:2x2", "tpu-v4", "h100"])
@pytest.mark.parametrize("after", [[], [None, ("x", "y")]], ids=["gather", "all-to-all"])
def test_bytes_on_links_lie_on_the_graph_and_explain_the_time(target, after):
    cost = gather(On(x=2, y=8), (8192, 8192), [("x", "y")], after).cost(at_peak(target))
    graph = cost.placement.graph
    assert nx.is_strongly_connected(graph)
    slowest = max(size / graph.edges[edge]["bandwidth"] for edge, size in cost.link_bytes.items())
    assert slowest == pytest.approx(cost.communication_seconds)


def test_flops_and_the_roofline_range():
    on = On(x=4)
    plan = spmdsim.predict(jnp.dot, on.arg((8192, 4096), None, "x", dtype=BF16), on.arg((4096, 2048), "x", dtype=BF16))
    cost = plan.cost(at_peak("tpu-v5e"))
    assert cost.flops == 2 * 8192 * 1024 * 2048
    assert cost.compute_seconds == pytest.approx(cost.flops / 1.97e14, rel=0.01)
    assert cost.seconds == cost.compute_seconds + cost.communication_seconds
    assert cost.seconds_overlapped == cost.communication_seconds > cost.compute_seconds
    assert cost.bytes_sent == 2 * (2 * 8192 * 2048) * 3 // 4


def test_fused_elementwise_ops_cross_memory_once():
    cost = spmdsim.predict(lambda a: jnp.tanh(a * 2 + 1), On(x=4).arg((1 << 22,), "x")).cost(at_peak("tpu-v5e"))
    assert cost.compute_seconds == pytest.approx(2 * (4 << 20) / cost.target.memory_bandwidth)


def test_utilization_counts_replicated_work_and_mfu_does_not():
    square = On(x=4).arg((8192, 8192), dtype=BF16)
    plan = spmdsim.predict(jnp.dot, square, square)
    cost = plan.cost(at_peak("tpu-v5e"), model_flops=2 * 8192**3)
    assert (cost.utilization, cost.mfu) == pytest.approx((1, 1 / 4), rel=0.001)
    assert "100% of the peak bf16 FLOP/s; MFU 25%" in str(cost)
    assert plan.cost().mfu is None and plan.cost().utilization < 1


def test_computation_is_told_by_line_scope_and_element_type():
    def f(x, w):
        with jax.named_scope("narrow"):
            h = x @ w
        with jax.named_scope("wide"):
            return h.astype(jnp.float32) @ jnp.exp(w.astype(jnp.float32))

    cost = spmdsim.predict(f, *[On(x=2).arg((8192, 8192), dtype=BF16)] * 2, platform="gpu").cost("h100")
    assert list(cost.by("scope")) == ["wide", "narrow"] and list(cost.by("dtype")) == ["f32", "bf16"]
    assert next(iter(cost.by("line"))) == f"test_cost.py:{f.__code__.co_firstlineno + 4}"
    assert sum(cost.by("line").values()) == pytest.approx(cost.compute_seconds)
    with pytest.raises(spmdsim.InputError, match="Choose line"):
        cost.by("colour")


def test_convolution_flops():
    on = On(x=4)
    plan = spmdsim.predict(
        lambda a, k: lax.conv(a, k, (1, 1), "SAME"), on.arg((8, 3, 10, 10), "x"), on.arg((5, 3, 3, 3))
    )
    assert plan.cost().flops == 2 * (2 * 5 * 10 * 10) * (3 * 3 * 3)


def test_a_loop_multiplies_its_body():
    on = On(x=4)
    args = on.arg((64, 64), None, "x"), on.arg((64, 64), "x")
    once, ten = (
        spmdsim.predict(lambda h, w, n=n: lax.fori_loop(0, n, lambda _, h: on.pin(h @ w, None, "x"), h), *args).cost()
        for n in (2, 20)
    )
    assert ten.communication_seconds == pytest.approx(10 * once.communication_seconds) != 0
    assert ten.flops == pytest.approx(10 * once.flops, rel=1e-4)


def test_what_cannot_be_priced_is_named():
    def solve(a):
        return lax.while_loop(lambda a: a.sum() < 9, lambda a: a + 1, jax.scipy.linalg.hessenberg(a))

    cost = spmdsim.predict(solve, On(x=4).arg((8, 4, 4), "x")).cost()
    assert "lapack_sgehrd" in cost.unpriced[0]
    assert "unknown number of times" in cost.unpriced[1]
    assert all("test_cost.py:" in line and line in str(cost) for line in cost.unpriced)


def test_cost_is_taken_on_the_optimized_plan_and_says_that_it_is_an_estimate():
    step, args = training_step(On(data=8), batch="data", fsdp="data")
    plan = spmdsim.predict(step, *args)
    cost = plan.cost("b200")
    assert cost.bytes_sent == plan.optimized().collectives.total_bytes < plan.collectives.total_bytes
    assert str(cost).startswith("Estimate for each device on b200")
    assert json.loads(json.dumps(cost.to_json()))["seconds"] == cost.seconds


def test_one_device_and_no_ops():
    cost = spmdsim.predict(lambda a: a, jax.ShapeDtypeStruct((0, 4), jnp.float32)).cost("h100")
    assert (cost.seconds, cost.bytes_sent, cost.peak_memory, cost.link_bytes) == (0, 0, 0, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slice_shape": "3x3"}, "do not fill whole slices"),
        ({"slice_shape": "2x2x2"}, "no slice of 2x2x2"),
        ({"slice_shape": "big"}, "not the shape of a slice"),
        ({"placement": {"z": "X"}}, "the mesh has only x, y"),
        ({"placement": {"x": "W"}}, "no physical axis 'w'"),
        ({"placement": {"y": "X"}}, "y=4 does not fit"),
        ({"placement": ["x"]}, "maps mesh axes"),
        ({"model_flops": "7B"}, "FLOPs of one step"),
        ({"kernels": ["flash"]}, "maps the names of kernels"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(spmdsim.Error, match=message):
        gather(On(x=2, y=4), (8,), ["y"], []).cost("tpu-v5e", **options)


@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "NE"])
def test_trips_are_what_counting_gives(direction):
    holds = getattr(operator, direction.lower())
    for gap, step in itertools.product(range(-7, 8), range(-3, 4)):
        counted = next((n for n in range(20) if not holds(gap + n * step, 0)), None)
        assert trips_while(gap, direction, step) == counted


@pytest.mark.parametrize(("target", "shape"), [("tpu-v4", (4, 4, 4)), ("tpu-v5e", (2, 16)), ("h100", None)])
def test_flows_take_a_shortest_path_and_are_conserved(target, shape):
    placement = place([("x", 128)], targets.load(target), slice_shape=shape)
    for ends in placement.coordinates[np.random.default_rng(0).integers(128, size=(40, 2))]:
        traffic, (source, destination) = Traffic(placement), map(tuple, ends.tolist())
        traffic.route(ends[:1], ends[1:], np.ones(1))
        loads = traffic.by_edge()
        assert all(edge in placement.graph.edges for edge in loads)
        usable = nx.restricted_view(placement.graph, ["network"] * (source[0] == destination[0]), [])
        assert sum(loads.values()) == nx.shortest_path_length(usable, source, destination)
        assert Counter([source, *(end for _, end in loads)]) == Counter([destination, *(start for start, _ in loads)])
