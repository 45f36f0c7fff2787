"""`spmdsim fit-target`, on made-up times in the layouts of several releases of nccl-tests."""

import jax.numpy as jnp
import pytest
from analysis_kit import On

import spmdsim
from spmdsim.cli.main import main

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
