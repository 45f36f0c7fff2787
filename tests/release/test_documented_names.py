"""What the manual shows is the public interface: its names, keywords, commands and flags exist, and no others are
exported. `tests/test_manual.py` runs its examples."""

import inspect
import re
from pathlib import Path

import pytest
from plan_kit import summing_plan

import spmdsim
from spmdsim.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]
MANUAL = "\n".join(page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))))
CODE = [line for span in re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL) for line in span.strip("`").splitlines()]
MODULES = {"spmdsim": spmdsim} | {name: getattr(spmdsim, name) for name in ("plots", "teach", "testing", "xla")}
MEMBERS = [name for name in dir(spmdsim.Plan) if not name.startswith("_")]


def shown(pattern):
    found = sorted({match for line in CODE for match in re.findall(pattern, line)})
    assert found
    return found


def test_all_that_is_exported_is_shown():
    for name in (*MEMBERS, *(name for module in MODULES.values() for name in module.__all__)):
        assert re.search(rf"`(\w+\.)*{name}[`(]", MANUAL), name


def test_names_that_are_shown_exist():
    owners = MODULES | {"plan": spmdsim.Plan, "spmd": spmdsim.testing.Checks}
    for owner, name in shown(
        rf"(?<![\w./\"])(?:spmdsim\.)?({'|'.join(owners)})\.(?!(?:json|html|megascale|py|sdy)\b)(\w+)"
    ):
        assert hasattr(owners[owner], name), f"{owner}.{name}"


def test_the_fields_of_a_collective_exist():
    collectives = summing_plan().collectives
    section = MANUAL.partition("\n## Collective\n")[2].partition("\n## ")[0]
    names = re.findall(r"`(\w+)", " ".join(re.findall(r"^\| ([^|]+) \|", section, re.MULTILINE)))
    assert names and [name for name in names if not (hasattr(collectives, name) or hasattr(collectives[0], name))] == []


def test_keywords_that_are_shown_are_taken():
    functions = [getattr(module, name) for module in MODULES.values() for name in module.__all__]
    functions += [getattr(spmdsim.Plan, name) for name in MEMBERS]
    for name, arguments in shown(r"(\w+)\(([^()]*=[^()]*)\)"):
        namesakes = [inspect.signature(f).parameters for f in functions if inspect.isfunction(f) and f.__name__ == name]
        taken = {key: p.kind for parameters in namesakes for key, p in parameters.items()}
        if taken and inspect.Parameter.VAR_KEYWORD not in taken.values():
            assert set(re.findall(r"(\w+)=", re.sub(r'"[^"]*"', "", arguments))) <= set(taken), f"{name}({arguments})"


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_take_the_flags_that_are_shown(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    for words in shown(rf"(?:^|spmdsim ){command}(?![\w(])([^#]*)"):
        if command in ("watch", "sweep"):  # What follows a script is the script's.
            words = words.partition(".py ")[0]
        assert set(re.findall(r"--[\w-]+", words)) <= offered, f"spmdsim {command}{words}"
