"""`spmdsim fit-target`, on made-up times in the layouts of several releases of nccl-tests."""

import jax.numpy as jnp
import pytest
from analysis_kit import On

import spmdsim
from spmdsim.cli.main import main
from spmdsim.cost import targets
from spmdsim.cost.timing import pattern
from spmdsim.cost.topology import place

ROWS = {
    "new": "{size:12} {count:13}     float     sum      -1  {time:7.2f}  11.00  19.25      0  1.00  1.00  1.00  0",
    "old": "{size:12} {count:13}   float     sum  {time:7.1f}  11.00  19.25  2e-07  1.00  1.00  1.00  2e-07",
    "no redop": "{size:12} {count:13}   float    {time:7.0f}  11.00  19.25  0e+00  1.00  1.00  1.00  0e+00",
}


def seconds(size, nodes):
    return 30e-6 + size / (4e10 if nodes > 1 else 1e11)


def printed(nodes, row="new", heading="# Collective test starting: all_reduce_perf"):
    ranks = [f"#  Rank {i:2} Group  0 Pid  7 on  n{i // 8} device  {i % 8} [0x07] A GPU" for i in range(8 * nodes)]
    sizes = [0, *(1 << power for power in range(10, 33, 2))]
    rows = [ROWS[row].format(size=size, count=size // 4, time=seconds(size, nodes) * 1e6) for size in sizes]
    return "\n".join([heading, *ranks, "n0:7:7 [0] NCCL INFO Connected all rings", *rows, "# Avg bus bandwidth : 1"])


@pytest.mark.parametrize("row", ROWS)
def test_the_fitted_target_gives_the_measured_times(tmp_path, capsys, row):
    (tmp_path / "runs.txt").write_text(f"{printed(1, row)}\n{printed(1, row, '# broadcast_perf')}")
    (tmp_path / "AllReduce-2.log").write_text(printed(2, row, heading=""), "utf-16")
    assert main(["fit-target", "h100", str(tmp_path / "runs.txt"), str(tmp_path / "AllReduce-2.log")]) == 0
    (tmp_path / "ours.toml").write_text(capsys.readouterr().out)
    for nodes in (1, 2):
        plan = spmdsim.predict(lambda x: jnp.sum(x, 0), On(a=8 * nodes).arg((8 * nodes, 1 << 26), "a"))
        ours, built_in = (plan.cost(target).communication_seconds for target in (tmp_path / "ours.toml", "h100"))
        assert ours == pytest.approx(seconds(1 << 28, nodes), rel=0.05) != built_in


@pytest.mark.parametrize(
    ("base", "text", "problem"),
    [
        ("h100", printed(1, heading=""), "does not name its collective"),
        ("h100", printed(0), "two or more ranks"),
        ("h100", "Segmentation fault", "has no times"),
        ("tpu-v5e", printed(1), "Start from a GPU"),
        ("h1000", printed(1), "Choose from"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_fitted_says_why(tmp_path, capsys, base, text, problem):
    (tmp_path / "run.txt").write_text(text)
    assert main(["fit-target", base, str(tmp_path / "run.txt")]) == 2
    assert problem in capsys.readouterr().err


def sweep(hosts, per_host, bus_bandwidth, kind="all_reduce", group_of=lambda rank: 0):
    """The usual one, from 8 B to 8 GiB, and its time for each size."""
    ranks = range(hosts * per_host)
    n = sum(group_of(rank) == 0 for rank in ranks)
    times = {1 << p: 4e-5 + (1 << p) * (1 + (kind == "all_reduce")) * (1 - 1 / n) / bus_bandwidth for p in range(3, 34)}
    lines = [
        f"#  Rank {r} Group {group_of(r)} Pid 7 on n{r // per_host} device {r % per_host} [0x07] GPU" for r in ranks
    ]
    lines += [ROWS["new"].format(size=size, count=size // 4, time=1e6 * time) for size, time in times.items()]
    return "\n".join([f"# Collective test starting: {kind}_perf", *lines]), times


@pytest.fixture
def fitted(tmp_path, capsys):
    def fit(base, text):
        (tmp_path / "run.txt").write_text(text)
        assert main(["fit-target", base, str(tmp_path / "run.txt")]) == 0
        said = capsys.readouterr()
        assert "The worst is" in said.err
        (tmp_path / "ours.toml").write_text(said.out)
        return targets.load(tmp_path / "ours.toml")

    return fit


def priced(target, kind, devices, size, **machine):
    return pattern(kind, [range(devices)], place([("a", devices)], target, **machine)).seconds(size)


@pytest.mark.parametrize(
    ("base", "hosts", "per_host", "bus_bandwidth", "kind", "switch"),
    [
        ("h100", 2, 8, 180e9, "all_reduce", 8),
        ("h100", 2, 8, 480e9, "all_reduce", 8),  # More than a ring could carry.
        ("h100", 4, 8, 520e9, "all_reduce", 8),  # More than the base's nodes could.
        ("a100", 4, 8, 600e9, "all_gather", 8),
        ("h100", 2, 4, 20e9, "all_reduce", 4),
        ("h100", 1, 16, 200e9, "reduce_scatter", 16),
        ("h100", 1, 4, 20e9, "all_reduce", 8),  # Some of a node.
        ("gb200", 8, 4, 850e9, "all_reduce", 72),
        ("gb200", 8, 4, 170e9, "all_reduce", 4),
        ("gb200", 32, 4, 700e9, "all_reduce", 72),  # Two racks, of which it uses 64 GPUs each.
    ],
)
def test_the_usual_sweep_is_fitted_at_its_large_end(fitted, base, hosts, per_host, bus_bandwidth, kind, switch):
    text, times = sweep(hosts, per_host, bus_bandwidth, kind)
    target = fitted(base, text)
    assert target.largest_slice == (switch,)
    for size, error in (1 << 28, 0.25), (1 << 33, 0.05):
        assert priced(target, kind, hosts * per_host, size) == pytest.approx(times[size], rel=error)


@pytest.mark.parametrize(("hosts", "kind"), [(1, "all_gather"), (2, "all_reduce")])
def test_times_that_no_links_could_give_are_refused(tmp_path, capsys, hosts, kind):
    (tmp_path / "run.txt").write_text(sweep(hosts, 8, 400e12, kind)[0])
    assert main(["fit-target", "h100", str(tmp_path / "run.txt")]) == 2
    said = capsys.readouterr()
    assert "in microseconds" in said.err and not said.out


def test_a_slow_network_is_slow_for_other_kinds_and_more_nodes(fitted):
    target = fitted("h100", sweep(2, 8, 90e9)[0])
    assert priced(target, "all_gather", 128, 8e9) == pytest.approx(8e9 / 90e9, rel=0.06)
    assert target.link == targets.load("h100").link


def test_a_split_run_is_of_its_groups(fitted):
    text, times = sweep(2, 8, 20e9, group_of=lambda rank: rank % 8)
    target = fitted("h100", text)
    assert target.largest_slice == (8,)
    assert priced(target, "all_reduce", 2, 1 << 33, placement={"a": "network"}) == pytest.approx(
        times[1 << 33], rel=0.05
    )
