"""The pictures say what the plan says, and can be read."""

import itertools
import re
from collections import Counter
from types import SimpleNamespace

import jax
import matplotlib
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import picture_cases as cases
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import spmdsim
from spmdsim import plots
from spmdsim.records.trace import Span
from spmdsim.report import traffic
from spmdsim.report.flow import flow_graph, spec_label
from spmdsim.report.pictures import exchange, palette, ring
from spmdsim.teach import explain

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error:.*(Glyph|layout)")
MESH = cases.mesh_of(x=2, y=4)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts(ax):
    return [text.get_text() for text in ax.texts]


def rows_of(ax):
    """The texts of a diagram, line by line from the top and from left to right."""
    placed = sorted((round(text.get_position()[1], 1), text.get_position()[0], text.get_text()) for text in ax.texts)
    return [[text for *_, text in row] for _, row in itertools.groupby(placed, key=lambda item: item[0])]


def assert_readable(ax):
    """No text is cut off by the figure's edge, and none runs into another."""
    ax.figure.draw_without_rendering()
    labels = [*ax.texts, *(ax.get_legend().get_texts() if ax.get_legend() else ())]
    boxes = [(label.get_text(), label.get_window_extent().padded(-1)) for label in labels if label.get_text()]
    page = ax.figure.bbox
    assert [text for text, box in boxes if not (page.contains(*box.min) and page.contains(*box.max))] == []
    assert [(a, b) for (a, one), (b, other) in itertools.combinations(boxes, 2) if one.overlaps(other)] == []
    assert page.width < 1700


PICTURES = {
    "scalar": lambda: plots.shards("f32[]", MESH),
    "empty": lambda: plots.shards("f32[3@(x,y)]", MESH),
    "no elements": lambda: plots.shards(np.zeros((0, 4)), NamedSharding(MESH, P("x", "y"))),
    "one device": lambda: plots.shards(jax.numpy.ones((2, 2), jax.numpy.bfloat16) / 3),
    "complex": lambda: plots.shards(np.arange(4) * (0.5 + 1j), NamedSharding(MESH, P("y"))),
    "rank 5": lambda: plots.shards("f32[4@a,3,5@b,6@c,7@d]{U:e}", "a=2,b=2,c=2,d=2,e=2"),
    "narrow partial results": lambda: plots.shards("f32[1]{U:y}", MESH),
    "8,192 devices": lambda: plots.shards("bf16[8192@data,4096@model]", "data=256,model=32"),
    "a sharding alone": lambda: plots.shards(NamedSharding(MESH, P(("y", "x")))),
    "roll": lambda: plots.collective(cases.roll()),
    "halo": lambda: plots.collective(cases.stencil(), 2),
    "wide gather": lambda: plots.collective(cases.model(2, 256, 32)),
    "stencil graph": lambda: plots.dataflow(cases.stencil()),
    "folded graph": lambda: plots.dataflow(cases.model()),
    "awkward graph": lambda: plots.dataflow(cases.awkward()),
    "hostile graph": lambda: plots.dataflow(cases.hostile()),
    "empty graph": lambda: plots.dataflow(cases.unsharded()),
    "traffic": lambda: plots.traffic(cases.roll()),
    "folded traffic": lambda: plots.traffic(cases.model(2, 256, 32)),
    "no traffic": lambda: plots.traffic(cases.unsharded()),
    "timeline": lambda: plots.timeline(cases.stencil()),
    "empty timeline": lambda: plots.timeline(cases.unsharded()),
    "memory": lambda: plots.memory(cases.hostile(), target="h100"),
    "scaling": lambda: plots.scaling([cases.model(2), cases.model(2, 256, 32)], target="h100"),
    "rivals": lambda: plots.scaling({"$a": [cases.roll()], "_b$": [cases.unsharded(), cases.stencil()]}),
}


@pytest.mark.parametrize("name", PICTURES)
def test_every_picture_can_be_read(name):
    assert_readable(PICTURES[name]())


def test_pictures_go_on_the_axes_given_and_leave_the_figure_its_size():
    figure = Figure(figsize=(6, 3))
    left, right = figure.subplots(1, 2)
    assert plots.collective(cases.roll(), ax=left) is left
    assert plots.traffic(cases.stencil(), ax=right) is right
    assert tuple(figure.get_size_inches()) == (6, 3)
    assert_readable(left)


def test_shards_are_under_the_devices_that_jax_gives_them_to():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("x", "y"))
    sharded = jax.device_put(np.arange(100, 108), NamedSharding(mesh, P(("y", "x"))))
    *_, devices, values = rows_of(plots.shards(sharded))
    assert dict(zip(devices, values)) == {str(s.device.id): str(s.data[0]) for s in sharded.addressable_shards}


def test_copies_and_padding_are_shown():
    ax = plots.shards(np.arange(10, 20), NamedSharding(MESH, P("y")))
    *_, devices, values = rows_of(ax)
    assert devices == ["0", "4", "1", "5", "2", "6", "3", "7"]
    assert values == [str(n) for n in range(10, 20)]
    assert "2 copies of each shard, along x" in texts(ax)
    assert sum(bool(patch.get_hatch()) for patch in ax.patches) == 1


def test_an_unreduced_array_shows_its_real_parts():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        a = jax.device_put(np.array([[10.0, 20.0]], np.float32), P(None, "x"))
        b = jax.device_put(np.array([[3.0], [4.0]], np.float32), P("x"))
        parts = jax.jit(lambda a, b: jax.numpy.dot(a, b, out_sharding=P(unreduced={"x"})))(a, b)
    assert {"30", "+", "80", "partial 2 of 2"} <= set(texts(plots.shards(parts)))


def test_a_collective_shows_the_numbers_that_really_moved():
    ax = plots.collective(cases.roll(), args=[np.arange(100, 124, dtype=np.int32)])
    before, after = (row for row in rows_of(ax) if row[-1].isdigit() and int(row[-1]) >= 100)
    assert before == [str(n) for n in range(101, 124, 2)]
    assert after == [before[-1], *before[:-1]]


@pytest.mark.parametrize(
    ("line", "last_row"),
    [
        ("A[I@x,J] -> A[I,J]", "12 13 12 13"),
        ("A[I@x,J] -> A[I,J@x]", "12 13"),
        ("A[I@x,J] -> S[J]", "24 24"),
        ("A[I@x,J] -> S[J@x]", "22 24"),
    ],
)
def test_each_kind_ends_with_its_result(line, last_row):
    plan = explain(line, "x=2", sizes="I=2,J=2", dtype="i32").plan.optimized()
    ax = plots.collective(plan, args=[np.array([[10, 11], [12, 13]], np.int32)])
    numbers = [row for row in rows_of(ax) if row[-1].isdigit()]
    assert " ".join(numbers[-1]) == last_row


def test_an_observed_collective_is_drawn_without_its_op():
    c = cases.model(2).collectives.filter(kind="all_gather")[0]
    observed = spmdsim.Collective(c.kind, c.dtype, c.shape, c._members)
    assert "all_gather" in texts(plots.collective(observed))
    assert "hop by hop" in observed._repr_html_()


@pytest.mark.parametrize("boxes", [3, 8, 20, 1000])
@pytest.mark.parametrize("case", [cases.stencil, cases.model, cases.awkward])
def test_however_a_graph_is_folded_it_has_every_collective_once(case, boxes):
    plan = case()
    graph, _ = flow_graph(plan._prediction, plan.collectives, boxes)
    assert nx.is_directed_acyclic_graph(graph)
    assert sum(not node.collectives for node in graph) <= boxes
    assert Counter(id(c) for node in graph for c in node.collectives) == Counter(map(id, plan.collectives))


def test_a_collective_sits_on_the_edge_of_the_array_that_it_moves():
    plan = explain("A[I@y,J] * B[J@y,K] -> C[I,K]", MESH).plan
    graph, _ = flow_graph(plan._prediction, plan.collectives, 10)
    assert all(graph.in_degree(node) == graph.out_degree(node) == 1 for node in graph if node.collectives)
    assert any(re.match(r"\d+ × all_gather over data", text) for text in texts(plots.dataflow(cases.model(), boxes=8)))
    plan = explain("A[I@y,J] * B[J@y,K] -> C[I@y,K]", MESH).plan
    graph, _ = flow_graph(plan._prediction, plan.collectives, 10)
    (gather,) = (node for node in graph if node.collectives)
    assert [node.title for node in nx.all_neighbors(graph, gather)] == ["B", "dot_general"]


def test_in_a_folded_graph_weights_are_gathered_on_their_own_way_and_not_on_the_activations():
    plan = cases.model(3, 8, 1)
    graph, folding = flow_graph(plan._prediction, plan.collectives, 8)
    gathers = [node for node in graph if any(c.kind == "all_gather" for c in node.collectives)]
    assert folding and gathers
    assert {earlier.title for node in gathers for earlier in graph.pred[node]} == {"weights"}


def test_a_product_is_unreduced_until_its_all_reduce():
    plan = explain("A[I@x,J@y] * B[J@y,K] -> C[I@x,K]", MESH).plan
    graph, _ = flow_graph(plan._prediction, plan.collectives, 10)
    specs = {node.title: spec_label(node.value) for node in graph}
    assert (specs["dot_general"], specs["C"]) == ("P(x, unreduced=y)", "P(x)")


def test_an_all_reduce_has_no_hub():
    drawing = exchange.diagram(explain("A[I@y,J] -> S[J]", "y=4").collectives[0])
    assert len({label.x for label in drawing.labels if label.text == "sum"}) == 4


@pytest.mark.parametrize("n", [2, 3, 4])
@pytest.mark.parametrize("result", ["A[I,J]", "A[I,J@x]", "S[J]", "S[J@x]"])
def test_hop_by_hop_a_ring_ends_with_the_real_result_and_the_captions_bytes(result, n):
    plan = explain(f"A[I@x,J] -> {result}", {"x": n}, sizes={"I": n, "J": n}, dtype="i32").plan.optimized()
    args = [np.random.default_rng(0).integers(1, 99, (n, n), np.int32)]
    c, before, after = plots._with_buffers(plan, 0, args)
    states, hops = ring.states(c, range(n), before), ring.hops(c, range(n))
    for device in range(n):
        held = [piece.values.ravel() for place, piece in sorted(states[-1].items()) if place.device == device]
        np.testing.assert_array_equal(np.concatenate(held), after[device].ravel())
        sent = [state[place] for state, hop in zip(states, hops) for place in hop.moves if place.device == device]
        assert sum(piece.values.nbytes for piece in sent) == c.bytes
    labels = [label.text for label in ring.scenes(c, before)[-1].still.labels]
    assert f"{c.bytes} B sent" in labels and any(text.endswith(f"= {c.bytes} B sent by a device") for text in labels)
    assert plots.hops(plan, args=args)._repr_html_().count("<img") == len(hops) + 2


@pytest.mark.parametrize("case", [cases.stencil, lambda: cases.model(1)])
def test_predicted_traffic_is_what_the_threads_send(case):
    sent = case().trace().traffic()
    np.testing.assert_allclose(traffic.matrix(case().collectives, 8), sent)
    np.testing.assert_allclose(traffic.matrix(case().collectives, 8, run=4), sent.reshape(2, 4, 2, 4).sum((1, 3)))


def test_charts_plot_the_plans_own_figures():
    plans = [cases.model(2, 256, 32), cases.model(2)]
    step = plots.scaling(plans, target="h100").lines[0]
    assert step.get_xydata().tolist() == [[n, plans[i].cost("h100").step_seconds] for n, i in ((8, 1), (8192, 0))]
    peak = plots.memory(plans[1]).lines[-1]
    assert peak.get_ydata()[0] * 2**20 == plans[1].memory.peak


def test_communication_is_drawn_exposed_just_where_nothing_is_computed():
    cost = cases.model(2).cost("h100")
    bars = plots.schedule(cost).collections
    computing, _, exposed = ([path.get_extents().intervalx for path in each.get_paths()] for each in bars)
    assert not any(low < (start + end) / 2 < high for low, high in computing for start, end in exposed)
    assert np.diff(exposed).sum() == pytest.approx(cost.exposed_seconds - cost.slowdown_seconds)


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISIONS = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("vision", VISIONS)
def test_sixteen_devices_can_be_told_apart_by_colour(vision):
    srgb = np.array([to_rgb(palette.device_colour(device)) for device in range(16)])
    seen = np.clip(((srgb + 0.055) / 1.055) ** 2.4 @ np.transpose(VISIONS[vision]), 0, 1)
    x, y, z = np.cbrt([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]] @ seen.T)
    lab = np.stack([116 * y, 500 * (x - y), 200 * (y - z)], axis=1)
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2)) > 12
    assert len({palette.device_colour(32 * i) for i in range(8)}) == 8


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.shards(np.ones(4)), "no NamedSharding"),
        (lambda: plots.shards([1, 2]), "Give an array"),
        (lambda: plots.shards("f32[8@x]"), "needs a mesh"),
        (lambda: plots.shards("A[I@x]", MESH), "as numbers"),
        (lambda: plots.shards(np.ones(4), NamedSharding(MESH, P("x", "y"))), "more entries"),
        (lambda: plots.shards(NamedSharding(MESH, P(P.UNCONSTRAINED))), "open"),
        (lambda: plots.collective(cases.unsharded()), "no collectives"),
        (lambda: plots.collective(cases.roll(), 1), "0 to 0"),
        (lambda: plots.collective(cases.roll(), args=[np.ones(3)]), "24"),
        (lambda: plots.hops(cases.roll()), "2 to 8 devices"),
        (lambda: plots.dataflow("model.mlir"), "Expected a plan"),
        (lambda: plots.dataflow(cases.roll(), boxes=0), "3 or more"),
        (lambda: plots.scaling(cases.roll()), "list of plans"),
        (lambda: plots.traffic(cases.roll(), ax=Figure()), "one matplotlib Axes"),
    ],
)
def test_bad_input_is_named(draw, message):
    with pytest.raises(spmdsim.Error, match=message):
        draw()


def test_a_crowded_timeline_shows_shares_of_time():
    """Each second is a quarter computing, then an exchange that is nearly all waiting."""
    add, gather = (SimpleNamespace(name=name) for name in ("add", "all_gather"))
    pairs = [(Span(add, t, t + 0.25), Span(gather, t + 0.25, t + 1, 0.749)) for t in range(1000)]
    ax = plots.timeline(spmdsim.Trace((sum(pairs, ()),), ((),)))
    assert_readable(ax)
    computing = np.isclose(ax.images[0].get_array(), to_rgb(palette.device_colour(0))).all(-1)
    assert set(np.asarray(computing).mean(0)) == {0.25}


def test_a_folded_graph_keeps_what_comes_after_the_layers_after_them():
    def model(x):
        x = jax.numpy.exp(x)
        x = jax.numpy.tanh(x)
        for i in range(3):
            with jax.named_scope(f"layer{i}"):
                x = jax.numpy.sin(x)
                x = jax.numpy.cos(x)
        return x.sum()

    plan = spmdsim.predict(model, np.ones(4))
    graph, _ = flow_graph(plan._prediction, plan.collectives, 5)
    assert [node.title for node in nx.dag_longest_path(graph)] == ["x", "model", "layer*", "model", "result"]
