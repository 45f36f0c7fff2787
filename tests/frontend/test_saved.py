"""Modules as people save them, and files that are not what they should be."""

import io
import random
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plan_kit import X, summing_plan

import spmdsim
from spmdsim._util import limits

MESH = Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("x", "y"))


def model(x):
    with jax.named_scope("café"):
        return jax.lax.fori_loop(0, 3, lambda _, a: jnp.roll(a @ a, 1, 1), x + np.arange(128.0).reshape(16, 8)[:8]).sum(
            0
        )


LOWERED = jax.jit(model).lower(jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(MESH, P("x", "y"))))
TEXT = LOWERED.as_text(debug_info=True)
ASM = LOWERED.compiler_ir().operation.get_asm


def bytecode():
    data = io.BytesIO()
    LOWERED.compiler_ir().operation.write_bytecode(data)
    return data.getvalue()


SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "windows-1252": f"// café\n{TEXT}".encode("cp1252"),
    "markdown": f"It's this module (I think):\n\n```mlir\n{TEXT}\n```\nThanks :)\n".encode(),
    "log": f"I0101 train.py:9] starting {{\nI0101 train.py:10] lowered: {TEXT}I0101 train.py:11] done\n".encode(),
    "prefixed log": "".join(f"[2026-01-01 10:00:{i % 60:02}] {s}\n" for i, s in enumerate(TEXT.splitlines())).encode(),
    "quoted mail": "".join(f"> {line}\n" for line in LOWERED.as_text().splitlines()).encode(),
    "notebook": repr(TEXT).encode(),
    "generic": ASM(print_generic_op_form=True).encode(),
    "no locations": LOWERED.as_text().encode(),
    "other entry": TEXT.replace("@main", "@step").encode(),
    "elided": ASM(large_elements_limit=16).encode(),
    "bytecode": bytecode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_module_gives_the_clean_prediction(form, tmp_path):
    (tmp_path / "saved").write_bytes(SAVED[form])
    collectives = spmdsim.predict(tmp_path / "saved").collectives
    assert collectives == spmdsim.predict(LOWERED).collectives
    assert {c.count for c in collectives} == {1, 3}


def test_without_locations_a_line_is_the_files_own(tmp_path):
    (tmp_path / "a.mlir").write_text(f"```\n{LOWERED.as_text()}```")
    source = spmdsim.predict(tmp_path / "a.mlir").collectives[-1].source
    assert "stablehlo.reduce" in (tmp_path / "a.mlir").read_text().splitlines()[source.line - 1]


def test_an_elided_constant_cannot_be_run():
    with pytest.raises(spmdsim.Error, match="predicted but not run"):
        spmdsim.predict(SAVED["elided"]).run(np.ones((8, 8), np.float32))


def calls(count, width=1):
    """A chain of functions, each of which calls the next `width` times."""
    body = lambda i: "".join(f"  call @f{i + 1}() : () -> ()\n" for _ in range(width * (i < count)))  # noqa: E731
    return "".join(f"func.func {'private' * (i > 0)} @f{i}() {{\n{body(i)}  return\n}}\n" for i in range(count + 1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"Dear all,\nsee attached.", "not MLIR"),
        (bytes(range(256)), "not MLIR"),
        (b"\x1f\x8b\x08", "compressed"),
        (str(jax.make_jaxpr(model)(np.ones((8, 8)))), "jaxpr"),
        (TEXT[: len(TEXT) // 3], r"line \d+"),
        (TEXT.replace('[{"x"}, {"y"}]', '[{"x"}, {"z"}]'), 'unknown axis name: "z"'),
        (LOWERED.as_text() * 2, "2 modules"),
        ("module {\n}", "no function"),
        ("func.func @a() { return }\nfunc.func @b() { return }", "no function named main"),
        ("func.func @main() {\n call @main() : () -> ()\n return }", "recursive"),
        ("func.func @main(%a: tensor<4x?xf32>) {\n return }", "size of its dimension 1"),
        ("func.func @main(%a: tensor<4x!quant.uniform<i8:f32, 0.5>>) {\n return }", "quantized"),
        ('sdy.mesh @m = <["x"=65536, "y"=65536]>\nfunc.func @main() { return }', "over the limit"),
        (calls(limits.NESTING_DEPTH + 1), "nests calls and regions"),
        (calls(40, width=2), "Roll repeated layers"),
        (bytecode()[:200], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_names_the_cause(data, message):
    with pytest.raises(spmdsim.Error, match=message):
        spmdsim.predict(data)


def test_nesting_up_to_the_limit_works():
    assert spmdsim.predict(calls(limits.NESTING_DEPTH)).verify()


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(spmdsim.InputError, match="There is no file"):
        spmdsim.predict(str(tmp_path / "missing.mlir"))
    with pytest.raises(spmdsim.InputError, match="is a folder"):
        spmdsim.predict(tmp_path)


UNDER_A_CAP = """
import resource, sys, spmdsim
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
for path in sys.argv[1:]:
    try:
        spmdsim.predict(path)
    except spmdsim.LimitError:
        print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_input_past_the_limits_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    deep = 50_000
    texts = {
        "brackets": f"func.func @main() attributes {{a = {'[' * deep}{']' * deep}}} {{ return }}",
        "regions": "module {" * deep + "func.func @main() { return }" + "}" * deep,
        "aliases": "#a0 = []\n" + "".join(f"#a{i + 1} = [#a{i}]\n" for i in range(deep))
        + f"func.func @main() attributes {{a = #a{deep}}} {{ return }}",
        "doubling aliases": "#a0 = []\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(60))
        + "func.func @main() attributes {a = #a60} { return }",
        "calls": calls(3000),
    }  # fmt: skip
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with open(tmp_path / "huge", "wb") as sparse:
        sparse.truncate(8 * limits.FILE_BYTES)
    paths = [str(path) for path in tmp_path.iterdir()]
    child = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, timeout=120)
    assert child.stdout.split() == ["refused"] * len(paths), child.stderr[-500:]


GROWTH = """
import resource, sys
from spmdsim import predict
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
predict(sys.argv[1]).annotated
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("around", ["{}", "It is:\n```\n{}\n```"], ids=["bare", "in a fence"])
def test_a_dense_constant_takes_a_small_multiple_of_its_text(tmp_path, around):
    type, digits = "tensor<5000000xf32>", np.arange(5_000_000, dtype="f").tobytes().hex()
    constant = f'%0 = stablehlo.constant dense<"0x{digits}"> : {type}'
    text = f"func.func @main() -> {type} {{\n{constant}\nreturn %0 : {type}\n}}"
    (path := tmp_path / "dense.mlir").write_text(around.replace("{}", text))
    child = subprocess.run([sys.executable, "-c", GROWTH, path], capture_output=True, text=True, timeout=120)
    assert 0 < int(child.stdout or 0) < 10 * len(text), child.stderr[-500:]


def mutated(text, rng):
    """One word or number replaced by another from the same text, or one line dropped."""
    if rng.random() < 0.1:
        lines = text.splitlines()
        del lines[rng.randrange(len(lines))]
        return "\n".join(lines)
    words = list(re.finditer(rng.choice([r"\d+", r"%\w+", r'"\w"', r"stablehlo\.\w+", r"\w+"]), text))
    word = rng.choice(words)
    return text[: word.start()] + rng.choice(words)[0] + text[word.end() :]


def test_a_mutated_module_gives_a_plan_or_an_error():
    rng, plans = random.Random(0), 0
    for _ in range(300):
        try:
            plan = spmdsim.predict(mutated(LOWERED.as_text(), rng))
        except spmdsim.Error:
            continue
        plans += "func.func" in plan.partitioned
    assert 30 < plans < 270


def test_corrupt_bytecode_gives_a_plan_or_an_error():
    rng, refused = random.Random(1), 0
    for _ in range(5):
        data = bytearray(bytecode())
        data[rng.randrange(4, len(data) // 4)] ^= 1 << rng.randrange(8)
        try:
            spmdsim.predict(data)
        except spmdsim.Error:
            refused += 1
    assert refused


@pytest.fixture
def plan():
    return summing_plan()


def test_a_saved_callback_has_a_caveat():
    lowered = jax.jit(lambda x: jax.debug.print("{}", x)).lower(X)
    assert not spmdsim.predict(lowered).caveats
    assert "skips this callback" in spmdsim.predict(lowered.as_text()).caveats[0].message


def test_a_saved_collective_must_stay_within_its_grid(plan):
    with pytest.raises(spmdsim.InputError, match="names process 4, but the module has 2"):
        spmdsim.predict(plan.partitioned.replace("num_partitions = 8", "num_partitions = 2"))


def test_a_module_copied_from_a_terminal(plan):
    coloured = plan.annotated.replace("stablehlo.reduce", "\x1b[1;32mstablehlo.reduce\x1b[0m")
    assert coloured != plan.annotated and spmdsim.predict(coloured).collectives == plan.collectives


GATHERS = """module attributes {MODULE} {
  MESH
  func.func @main(%x: tensor<64xf32> {ARGUMENT}) -> (tensor<64xf32> {RESULT}) {
    %0 = stablehlo.negate %x {OP} : tensor<64xf32>
    return %0 : tensor<64xf32>
  }
}"""
SHARDY = {
    "MESH": 'sdy.mesh @mesh = <["a"=8]>',
    "ARGUMENT": 'sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>',
    "RESULT": "sdy.sharding = #sdy.sharding<@mesh, [{}]>",
}


def gathering(**parts):
    return re.sub("MODULE|MESH|ARGUMENT|RESULT|OP", lambda part: parts.get(part[0], ""), GATHERS)


def hidden(name, text):
    escaped = text.replace('"', r"\22")
    return f'mhlo.frontend_attributes = {{xla.sdy.{name} = "{escaped}"}}'


@pytest.mark.parametrize(
    "text",
    [
        gathering(**SHARDY, MODULE="mhlo.num_partitions = 1 : i32"),
        gathering(**{part: SHARDY[part].replace("@mesh", 'mesh<["a"=8]>') for part in ("ARGUMENT", "RESULT")}),
        gathering(ARGUMENT='mhlo.sharding = "{devices=[8]<=[8]}"', RESULT='mhlo.sharding = "{replicated}"'),
        gathering(
            MODULE=hidden("meshes", '{mesh = #sdy.mesh<["a"=8]>}'),
            **{part: hidden("sharding", SHARDY[part].partition(" = ")[2]) for part in ("ARGUMENT", "RESULT")},
        ),
    ],
    ids=["one partition", "inline mesh", "GSPMD", "PyTorch/XLA"],
)
def test_a_module_has_the_devices_of_its_shardings(text):
    for found in spmdsim.predict(text), spmdsim.observe(text):
        assert [(c.kind, c.group_size) for c in found.collectives] == [("all_gather", 8)]


def test_another_vendors_attributes_mean_nothing(monkeypatch):
    notes = 'npu.role = #npu.role<input, "a>b", (d0) -> (d0)>, npu.t = !npu.tile<8>, '
    notes += "npu.all = [#npu<tile 8>, #other.flag]"
    text = gathering(**SHARDY | {"ARGUMENT": f"{SHARDY['ARGUMENT']}, {notes}"}, OP=notes, MODULE="npu.chip = #chip")
    text = "#chip = #npu.chip<\n[8, 8]>\n" + text.replace("64xf32>", "64xf32, #npu.layout<row>>")
    for found in spmdsim.predict(text), spmdsim.observe(text):
        assert found.collectives.counts() == {"all_gather": 1}
    with mlir.make_ir_context() as context, monkeypatch.context() as patch:
        patch.setattr(context, "allow_unregistered_dialects", True)
        module = mlir.ir.Module.parse(f"func.func @main(%x: tensor<4xf32> {{{notes}}}) {{ return }}")
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
    assert spmdsim.predict(module).partitioned == spmdsim.predict(bytecode.getvalue()).partitioned
