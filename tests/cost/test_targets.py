import random
import re
from importlib import resources

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On

import spmdsim
from spmdsim.cost import targets

OWN = """\
name = "ring of eight"

[chip]
memory = 4e9
memory_bandwidth = 1e11
flops = 1e13

[links]
kind = "torus"
shape = [8]
wraparound = "always"
bandwidth = 1e9
latency = 0
"""


@pytest.fixture(scope="module")
def plan():
    on = On(x=8)
    return spmdsim.predict(lambda a: on.pin(a @ a.T), on.arg((1000, 1000), "x"))


def write(tmp_path, data):
    path = tmp_path / "mine.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize("name", targets.names())
def test_every_figure_of_a_built_in_target_has_a_source(name):
    cited = {key.strip() for keys, _ in targets.load(name).sources for key in keys.split(",")}
    assert {"chip", "links.shape", "links.bandwidth", "links.latency", "network.bandwidth", "network.latency"} <= cited


@pytest.mark.parametrize(
    "saved",
    [OWN, OWN.replace("\n", "\r\n"), OWN.encode("utf-8-sig"), OWN.encode("utf-16")],
    ids=["plain", "crlf", "bom", "utf-16"],
)
def test_a_users_own_file(tmp_path, saved):
    on = On(x=8)
    cost = spmdsim.predict(lambda a: on.pin(a), on.arg((1000, 1000), "x")).cost(write(tmp_path, saved))
    assert cost.communication_seconds == pytest.approx(4e6 / 2e9)
    assert "ring of eight, 1 slice of 8 (wraparound on X)" in str(cost)


def test_a_file_changes_only_what_it_names(tmp_path):
    mine, base = targets.load(write(tmp_path, 'base = "h100"\n[network]\nbandwidth = 1e9')), targets.load("h100")
    assert (mine.name, mine.network.bandwidth) == ("mine", 1e9)
    assert (mine.network.latency, mine.link, mine.flops) == (base.network.latency, base.link, base.flops)


@pytest.mark.parametrize(
    ("name", "element", "rate"),
    [
        ("H100", "f16", 9.9e14),
        ("h100", "f8E4M3FN", 2e15),
        ("h100", "ui8", 2e15),
        ("h100", "complex<f32>", 5e14),
        ("h100", "complex<f64>", 6.7e13),
        ("h100", "i32", 3.3e13),  # on the vector units
        ("b200", "f64", 3.7e13),  # likewise
        ("a100", "f8E5M2", 3.1e14),  # widened
        ("tpu-v5e", "f32", 1.97e14),  # rounded
    ],
)
def test_rates_follow_the_element_type(name, element, rate):
    assert targets.load(name).matmul_rate(element) == rate


def test_a_gpu_has_the_measured_kernels_unless_its_file_says_otherwise(tmp_path):
    mine = targets.load(write(tmp_path, f'platform = "gpu"\n{OWN}[compute]\nstartup = 1e-5'))
    assert (mine.compute.startup, mine.compute.solvers) == (1e-5, targets.load("h100").compute.solvers)
    assert mine.measured == ()


def test_a_fit_of_format_1_that_beat_the_peak_still_opens(tmp_path):
    old = 'base = "a100"\n[network.efficiency]\nall_reduce = 3.6\n[sources]\nnetwork = "Fitted to nccl-tests: a.txt"'
    network = targets.load(write(tmp_path, old)).network
    assert network.bandwidth * dict(network.efficiency)["all_reduce"] == pytest.approx(3.6 * 2.5e10)


def test_the_corrections_of_format_1_are_taken_out(tmp_path):
    old = 'base = "h100"\n[compute]\nstartup = 6.3e-6\nfusion_efficiency = 0.74\nmemory_efficiency = 0.8'
    compute = targets.load(write(tmp_path, old)).compute
    assert (compute.startup, compute.memory_efficiency) == pytest.approx((3e-6, 0.8))
    with pytest.raises(spmdsim.Error, match="Upgrade spmdsim"):
        targets.load(write(tmp_path, f"format = 3\n{old}"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bandwidth = 1e9", "bandwith = 1e9", "unknown field `bandwith`"),
        ("memory = 4e9", 'memory = "4 GB"', "Expected `float`.* at `..chip.memory`"),
        ("memory = 4e9", "memory = nan", "Expected `float`.* at `..chip.memory`"),
        ("memory = 4e9", "memory = 4 GB", "not valid TOML"),
        ("memory = 4e9", "memory = 80", "in bytes, seconds"),
        ("latency = 0", "latency = 5", "in bytes, seconds"),
        ("latency = 0", "latency = 0\nefficiency = 80", "a share is as in"),
        ("latency = 0", "latency = 0\n[compute]\nmatmul_efficiency = 80", "a share is as in"),
        ("latency = 0", "latency = 0\n[compute]\nstartup = 5", "in bytes, seconds"),
        ("latency = 0", "", "missing required field `latency`"),
        ("[8]", "[0]", "not the shape"),
        ("[8]", "[4]", "no network between slices"),
        ('"torus"', '"tree"', "'tree' - at `..links.kind`"),
        ('name = "ring of eight"', 'base = "h1000"', "base is 'h1000'"),
    ],
)
def test_a_bad_file_names_the_cause(plan, tmp_path, old, new, message):
    with pytest.raises(spmdsim.Error, match=message):
        plan.cost(write(tmp_path, OWN.replace(old, new)))


@pytest.mark.parametrize(("target", "message"), [("v7", "tpu-v5e"), ("gone.toml", "Cannot read"), (8, "not int")])
def test_an_unknown_target(plan, target, message):
    with pytest.raises(spmdsim.Error, match=message):
        plan.cost(target)


def test_mutated_files_give_a_cost_or_an_error(plan, tmp_path):
    rng = random.Random(0)
    odd = ["0", "-1", "1e999", "1e-300", "true", '""', "[]", "[[1]]", "{}", "[1,2,3,4]", "1979-05-27", "9" * 5000]
    odd += [
        "[" * 5000,
        '"switch"',
        '"cubes"',
        "[2, 2, 2]",
        "[99999999]",
        "1e30",
        "1e-15",
        "{ bf16 = [] }",
        "{ f99 = 1 }",
    ]
    texts = [OWN, *(resources.files(targets).joinpath(f"{n}.toml").read_text() for n in ("h100", "tpu-v4"))]
    outcomes = set()
    for _ in range(400):
        text = rng.choice(texts)
        for _ in range(rng.randint(1, 2)):
            value = rng.choice(list(re.finditer(r"(?<== ).*|^.*", text, re.MULTILINE)))
            text = text[: value.start()] + rng.choice([*odd, "", "chip = 1", "base = []"]) + text[value.end() :]
        data = bytearray(text.encode())
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            cost = plan.cost(write(tmp_path, bytes(data)))
            assert cost.seconds > 0
            outcomes.add(str(cost).split()[0])
        except spmdsim.Error:
            outcomes.add("Error")
    assert outcomes == {"Estimate", "Error"}


@pytest.mark.parametrize(
    ("text", "platform"), [(OWN, "tpu"), ('base = "a100"', "gpu"), ('platform = "gpu"\n' + OWN, "gpu")]
)
def test_a_target_brings_its_platform(tmp_path, text, platform):
    assert targets.load(write(tmp_path, text)).platform == platform


def seconds_on(target, f, dtype, count=1):
    with jax.enable_x64():
        plan = spmdsim.predict(f, *[jax.ShapeDtypeStruct((8192, 8192), dtype)] * count, platform="gpu")
    return plan.cost(target).step_seconds


@pytest.mark.parametrize(
    "f", [jnp.linalg.cholesky, jnp.fft.fft2, lambda x: jnp.polyval(jnp.arange(16, dtype=x.dtype), x)]
)
def test_a_chip_with_few_units_for_f64_is_slow_at_all_of_it(f):
    assert seconds_on("gb300", f, "float32") == pytest.approx(seconds_on("gb200", f, "float32"))
    assert seconds_on("gb300", f, "float64") > 4 * seconds_on("gb200", f, "float64")


def test_fp8_is_quicker_than_bf16_only_where_the_chip_has_it():
    def gain(target):
        return seconds_on(target, jnp.inner, "bfloat16", 2) / seconds_on(target, jnp.inner, "float8_e4m3fn", 2)

    assert gain("a100") == pytest.approx(1, rel=0.05) and 1.4 < gain("h100") < 1.9
