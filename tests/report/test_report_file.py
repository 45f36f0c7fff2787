"""The report's data and its command, without a browser."""

import base64
import functools
import json
import re

import picture_cases as cases
import pytest

import spmdsim
from spmdsim.cli.main import main
from spmdsim.report.page.data import gather

MODULE = """
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%a: tensor<4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<4xf32> {
    %0 = stablehlo.reverse %a, dims = [0] : tensor<4xf32> loc("f"("FILE":1:1))
    return %0 : tensor<4xf32>
  }
}
"""


def printed_lines(program):
    return [head + program["tails"][tail] for head, tail in zip(program["head"], program["tail"])]


@functools.cache
def data_of(case):
    return gather(case()._prediction, None)


@pytest.mark.parametrize("case", [cases.stencil, cases.model, cases.awkward, cases.unsharded])
def test_the_replay_ends_with_the_annotated_programs_shardings(case):
    for stage in data_of(case)["stages"].values():
        replay = data_of(case)["propagation"]
        now = dict(enumerate(replay["values"]["type"])) | {value: type for value, type, *_ in replay["steps"]}
        replayed = {text.split()[0]: now[i] for i, text in enumerate(replay["values"]["text"]) if text[0] == "%"}
        lines = zip(printed_lines(replay["annotated"]), replay["annotated"]["type"])
        printed = {name[1]: type for text, type in lines if (name := re.match(r"  (%\w+) = ", text))}
        assert printed.items() <= replayed.items()
        assert bool(printed) == (case is not cases.unsharded)
        for c in stage["collectives"]:
            assert c["kind"] in printed_lines(stage["device"])[c["row"]]


@pytest.mark.parametrize("case", [cases.model, cases.awkward, cases.wrapped])
def test_a_value_gives_a_sharding_only_after_it_has_one(case):
    reached = set()
    for step in case()._prediction.annotated.causes.steps():
        assert reached.issuperset(step.givers)
        reached.add(step.value)


def test_values_inside_a_shard_map_are_not_called_replicated():
    data = data_of(cases.awkward)
    program = data["propagation"]["annotated"]
    (inside,) = {type for line, type in zip(printed_lines(program), program["type"]) if "all_reduce" in line}
    text, hue = data["types"][inside]
    assert text == "f32[2,4] manual (x,y)"
    assert hue
    picture = base64.b64decode(data["stages"]["finished"]["dataflow"]["src"].partition(",")[2]).decode()
    assert "in a shard_map" in picture


def test_an_optimized_plan_has_both_stages_and_a_gpus_plan_is_priced_on_a_gpu():
    plan = cases.wrapped()
    data = gather(plan.optimized()._prediction, None)
    kinds = {name: [c["kind"] for c in stage["collectives"]] for name, stage in data["stages"].items()}
    assert kinds["partitioned"] == [c.kind for c in plan.collectives] != kinds["finished"]
    assert kinds["finished"] == [c.kind for c in plan.optimized().collectives]
    assert data["chip"]["name"] == "h100"


def test_a_file_that_a_module_names_is_shown_only_if_it_is_python(tmp_path):
    for name, shown in (("notes.txt", False), ("model.py", True)):
        (tmp_path / name).write_text("private words\n")
        plan = spmdsim.predict(MODULE.replace("FILE", (tmp_path / name).as_posix()))
        (file,) = gather(plan._prediction, None)["files"]
        assert ("private words" in json.dumps(file)) == shown


def test_the_script_that_traced_the_function_is_left_out():
    files = data_of(cases.stencil)["files"]
    starts = [text.strip().partition(" ")[0] for file in files for _, text, _ in file["lines"]]
    assert starts == ["def", "vertical", "horizontal", "return"]


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(MODULE)
    for _ in range(2):
        assert main(["report", "f.mlir", "--target", "h100", "--title", "a < b", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["path"] == "plan.html"
    page = (tmp_path / "plan.html").read_text("utf-8")
    assert "<h1>a &lt; b</h1>" in page
    assert "Step on h100" in page
    assert '"opening":"finished"' in page
    assert main(["report", "f.mlir", "--partitioned"]) == 0
    assert '"opening":"partitioned"' in (tmp_path / "plan.html").read_text("utf-8")
    (tmp_path / "old.mlir").write_text(MODULE.replace('[{"x"}]', "[{}]"))
    assert main(["report", "f.mlir", "--before", "old.mlir"]) == 0
    assert '["Sent by each device","0 B","8 B",null]' in (tmp_path / "plan.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["f.mlir", "-o", "f.mlir"], "Try -o f.html"),
        (["f.mlir"], "spmdsim did not write it"),
        (["f.mlir", "-o", "plan.html"], "spmdsim did not write it"),
        (["f.mlir", "-o", "new.html", "--target", "abacus"], "abacus"),
        (["missing.mlir", "-o", "new.html"], "missing.mlir"),
    ],
)
def test_a_mistake_overwrites_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {"f.mlir": MODULE, "plan.html": "my own page"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
