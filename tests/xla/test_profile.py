"""A real profile from the CPU, and made-up ones in the forms that a GPU and a TPU write."""

import json
import random

import jax
import jax.numpy as jnp
import pytest
from analysis_kit import On
from jaxlib import _hlo

import spmdsim
from spmdsim.cli.main import main
from spmdsim.cost import targets
from spmdsim.xla.profile import xplane

on = On(x=4)


@jax.jit
def step(x, w):
    def layer(h, _):
        with jax.named_scope("mlp"):
            return jnp.tanh(h @ w), None

    return jnp.sort(jax.lax.scan(layer, x, length=3)[0]).sum(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, args = (
        tmp_path_factory.mktemp("profile"),
        (jnp.ones((512, 128), device=on.named("x")), jnp.ones((128, 128))),
    )
    jax.block_until_ready((step(*args), jnp.negative(args[1])))
    with jax.profiler.trace(folder):
        for _ in range(2):
            step(*args).block_until_ready()
        jnp.negative(args[1]).block_until_ready()
    return folder


def test_a_profile_of_the_cpu(folder):
    profile = spmdsim.read_profile(folder)
    assert (profile.name, profile.platform, profile.steps) == ("jit_step", "cpu", 2)
    first = step.__wrapped__.__code__.co_firstlineno
    assert {f"test_profile.py:{first + 4}", f"test_profile.py:{first + 6}"} <= set(profile.by("line"))
    assert 0 < profile.by("scope")["mlp"] < sum(profile.by("op").values())
    assert {kernel.runs for kernel in profile.kernels if kernel.scope == "mlp"} == {3}
    assert [(c.kind, c.shape) for c in profile.collectives] == [("all_reduce", (128,))]
    assert "jit_negative" in str(profile)
    assert spmdsim.read_profile(next(folder.rglob("*.pb")), module="negative").name == "jit_negative"


def test_a_profile_stands_in_for_a_dump(folder):
    assert spmdsim.observe(folder).collectives.counts() == {"all_reduce": 1}
    assert spmdsim.compare(step, on.arg((512, 128), "x"), on.arg((128, 128)), dump=folder)
    assert not spmdsim.compare(step, on.arg((512, 128)), on.arg((128, 128)), dump=folder)


def test_what_is_no_profile_is_refused(folder, tmp_path):
    whole = next(folder.rglob("*.pb")).read_bytes()
    for data, problem in (whole[: len(whole) // 2], "damaged"), (b"hello", "not a profile"), (b"", "No program"):
        (tmp_path / "a.xplane.pb").write_bytes(data)
        with pytest.raises(spmdsim.InputError, match=f"a.xplane.pb.*{problem}|{problem}.*a.xplane.pb"):
            spmdsim.read_profile(tmp_path)
    with pytest.raises(spmdsim.InputError, match="beside it"):
        spmdsim.read_profile(next(folder.rglob("*.json.gz")))
    with pytest.raises(spmdsim.InputError, match="Choose from jit_step"):
        spmdsim.read_profile(folder, module="other")
    with pytest.raises(spmdsim.InputError, match="no target for a CPU"):
        spmdsim.read_profile(folder).against("h100")


SQUARE = "bf16[8192,8192]{1,0}"
GEMM = '{"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}}}'  # noqa: E501
HLO = f"""HloModule jit_f, is_scheduled=true
one {{
  p = {SQUARE} parameter(0)
  ROOT t = {SQUARE} tanh(p)
}}
two {{
  q = {SQUARE} parameter(0)
  ROOT u = {SQUARE} tanh(q)
}}
ENTRY main {{
  x = {SQUARE} parameter(0)
  tanh.1 = {SQUARE} fusion(x), kind=kLoop, calls=one, metadata={{op_name="jit(f)/before/tanh"}}
  gemm = {SQUARE} custom-call(tanh.1, x), custom_call_target="__cublas$gemm", metadata={{op_name="jit(f)/mlp/dot"}}, backend_config={GEMM}
  copy.3 = {SQUARE} copy(gemm), metadata={{op_name="jit(f)/saved/copy"}}
  ROOT tanh.2 = {SQUARE} fusion(copy.3), kind=kLoop, calls=two, metadata={{op_name="jit(f)/after/tanh"}}
}}"""  # noqa: E501
KERNELS = [("tanh_1", 200), ("Memset 0", 1), ("nvjet_tst_256x128", 2999), ("memcpy128", 201), ("tanh_1", 202)]
SECONDS = {"before": 200e-6, "mlp": 3000e-6, "saved": 201e-6, "after": 202e-6}


def written(path, device, lines):
    """`lines` has each line's events: a name, its start and length in microseconds, and its stats."""
    space = xplane._classes()["spmdsim.Space"]()
    hlo = xplane._classes()["spmdsim.Stat"](data=_hlo.hlo_module_from_text(HLO).as_serialized_hlo_module_proto())
    metadata = space.planes.add(name="/host:metadata")
    metadata.stat_metadata.add(key=1, value={"name": "Hlo Proto"})
    metadata.event_metadata.add(key=1, value={"name": "jit_f(7)", "stats": [{"metadata_id": 1, "data": hlo.data}]})
    plane, keys = space.planes.add(name=device), {}
    for name, events in lines.items():
        line = plane.lines.add(name=name)
        for kernel, start, length, stats in events:
            plane.event_metadata.add(key=len(plane.event_metadata), value={"name": kernel})
            listed = [{"metadata_id": keys.setdefault(k, len(keys)), "text": str(v)} for k, v in stats.items()]
            times = {"offset_ps": start * 10**6, "duration_ps": length * 10**6}
            line.events.add(metadata_id=len(plane.event_metadata) - 1, stats=listed, **times)
    for name, key in keys.items():
        plane.stat_metadata.add(key=key, value={"name": name})
    path.write_bytes(space.SerializeToString())
    return path


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """Three calls of one command buffer, and a fourth that the trace cut short."""
    events = []
    for call in range(4):
        now, stats = 10_000 * call, {"hlo_op": "command_buffer", "hlo_module": "jit_f", "program_id": 7}
        for name, length in KERNELS[: 3 if call == 3 else None]:
            events.append((name, now, length, stats | {"correlation_id": call}))
            now += length + 1
    return written(tmp_path_factory.mktemp("gpu") / "a.xplane.pb", "/device:GPU:0", {"Stream #1": events})


def test_the_kernels_of_a_command_buffer_are_known_by_their_order(gpu):
    profile = spmdsim.read_profile(gpu)
    assert (profile.steps, profile.step_seconds) == (3, pytest.approx(3607e-6))
    assert profile.by("scope") == pytest.approx(SECONDS)
    (key, measured, estimated), *_ = profile.against("h100", "family")
    assert (key, measured, estimated) == ("matmuls", pytest.approx(3e-3), pytest.approx(2 * 8192**3 / 8.2e14, rel=0.1))


def test_a_report_takes_a_profile_of_its_own_function_and_chip(gpu, tmp_path, capsys):
    def f(x):
        return jnp.tanh(x) @ x

    plan = spmdsim.predict(f, jax.ShapeDtypeStruct((8192, 8192), "bfloat16"), platform="gpu")
    plan.save(tmp_path)
    words = ["report", str(tmp_path / "0-input.mlir"), "--profile", str(gpu), "-o", str(tmp_path / "f.html")]
    assert main([*words, "--target=h100"]) == 0 and "jit_f took 3.61 ms a step" in (tmp_path / "f.html").read_text(
        "utf-8"
    )
    assert main([*words, "--target=tpu-v5e"]) == 2 and "The profile is from a GPU" in capsys.readouterr().err
    with pytest.raises(spmdsim.InputError, match="read_profile"):
        plan.save(tmp_path / "f.html", profile=str(gpu))


def test_a_tpu_lists_its_calls_and_its_ops(tmp_path):
    names = {"tanh.1": 200, "gemm": 3000, "copy.3": 201, "tanh.2": 202}
    starts = [(call, call * 10_000 + 3000 * i, *op) for call in (0, 2) for i, op in enumerate(names.items())]
    ops = [(f"%{name} = {SQUARE} fusion()", start, length, {}) for _, start, name, length in starts]
    calls = [("jit_f(7)", start, 9999, {}) for start in (0, 20_000)]
    path = written(tmp_path / "a.xplane.pb", "/device:TPU:0", {"XLA Modules": calls, "XLA Ops": ops})
    profile = spmdsim.read_profile(path)
    assert (profile.platform, profile.steps, profile.by("scope")) == ("tpu", 2, pytest.approx(SECONDS))


def test_the_command_puts_the_largest_difference_first(gpu, capsys):
    assert main(["profile", str(gpu), "--target=h100", "--by=scope"]) == 0
    rows = capsys.readouterr().out.partition("estimated   scope\n")[2].splitlines()
    assert rows[0].split()[:2] + rows[0].split()[-1:] == ["3", "ms", "mlp"]
    assert main(["profile", str(gpu), "--target=h100", "--json"]) == 0
    assert all(kernel["estimated_seconds"] > 0 for kernel in json.loads(capsys.readouterr().out)["kernels"])


def test_a_target_is_fitted_to_a_profile(gpu, tmp_path, capsys):
    assert main(["fit-target", "h200", str(gpu)]) == 0
    (tmp_path / "ours.toml").write_text(capsys.readouterr().out)
    profile = spmdsim.read_profile(gpu)
    assert all(row.estimated < 0.6 * row.measured for row in profile.against("h200", "scope"))
    assert all(e == pytest.approx(m, rel=0.05) for _, m, e in profile.against(tmp_path / "ours.toml", "scope"))
    assert targets.load(tmp_path / "ours.toml").compute.solvers == targets.load("h200").compute.solvers


def test_a_damaged_profile_is_read_or_refused(gpu, tmp_path):
    rng, whole, refused = random.Random(0), gpu.read_bytes(), 0
    for _ in range(12):
        data = bytearray(whole)
        for _ in range(2):
            data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "a.xplane.pb").write_bytes(data)
        try:
            assert spmdsim.read_profile(tmp_path).summary(target="h100")
        except spmdsim.Error:
            refused += 1
    assert refused
