"""The course, as it is installed: its lessons run and are true, and `spmdsim learn` hands them out."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from spmdsim.cli import learn
from spmdsim.cli.main import main
from spmdsim.teach.course.source import CLAIM, lessons

ROOT = Path(__file__).parents[2]
CONTENTS, *LESSONS = COURSE = lessons()
BROKEN = """# Broken
```python
from spmdsim.teach import check
check(..., 4)
```
::: Answer
`3`
:::
It is [twice]{{3 / 2}} as much, or [about 2 KiB]{{2000}}.
```python
1 / 0
```
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs Python with the package from a wheel, away from the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target"]
    subprocess.run([*pip, folder / "site", *folder.glob("*.whl")], check=True)

    def python(*args):
        environment = os.environ | {"PYTHONPATH": str(folder / "site"), "PYTHONUTF8": "1"}
        done = subprocess.run([sys.executable, *args], cwd=folder, env=environment, capture_output=True, timeout=900)
        assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
        return done.stdout.decode()

    return python


def test_every_lesson_runs_and_all_that_it_says_holds_but_a_broken_one_is_caught(installed, tmp_path):
    """One child runs them all, since starting it costs more than any lesson."""
    (tmp_path / "broken.md").write_text(BROKEN)
    said = installed(Path(__file__).with_name("check_lessons.py"), tmp_path, tmp_path / "broken.md")
    ours, _, broken = said.partition("FAULT in broken")
    assert "FAULT" not in ours, ours
    assert re.findall(r"ran (\S+) from \S*installed\S*site", ours) == [lesson.name for lesson in COURSE]
    assert all(fault in broken for fault in ("Answer is marked Not yet", "it says 'twice'", "ZeroDivisionError"))
    assert "about 2 KiB" not in broken
    for page in tmp_path.glob("*.html"):
        text = page.read_text("utf-8")
        assert "]{{" not in text and not re.search(r'(src|href)="(?!data:|[\w-]+\.html")', text)
        assert all((tmp_path / link).exists() for link in re.findall(r'href="([^"]+)"', text))
    assert (tmp_path / "02-collectives.html").read_text("utf-8").count("One step at a time</summary>") == 5


def prose(lesson):
    """What the reader is told, less code and headings."""
    text = "\n\n".join(cell.text for cell in lesson.cells if not cell.is_code)
    return re.sub(r"(?ms)^```.*?^```|^#[^\n]*", "", text)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_every_number_in_the_prose_is_a_claim(lesson):
    names = r"(?:lesson|case|device|dimension)\s+\d+|four\s+cases|\b[a-z]+\d\w*|\]\([^)]*\)|`[^`]*`"
    plain = re.sub(names, "", CLAIM.sub("", prose(lesson)), flags=re.IGNORECASE)
    numbers = r"\d+|\b(?:three|four|five|six|seven|eight|nine|ten|twelve|twice|half|third|quarter|eighth)\b"
    assert re.findall(rf"(?i).{{0,30}}(?:{numbers}).{{0,30}}", plain) == []


def test_a_term_is_explained_before_it_is_used():
    """A term is in bold where it is explained. It may be used earlier in that same paragraph."""
    everyday = {"step", "value", "link", "bound", "group", "axes"}
    paragraphs = [" ".join(CLAIM.sub(r"\1", p).split()) for lesson in LESSONS for p in prose(lesson).split("\n\n")]
    paragraphs = [re.sub(r"`[^`]*`|\]\([^)]*\)", "", paragraph) for paragraph in paragraphs]
    early = [
        (term, before)
        for i, paragraph in enumerate(paragraphs)
        for term in set(re.findall(r"\*\*(.+?)\*\*", paragraph)) - everyday
        for before in paragraphs[:i]
        if re.search(rf"(?i)\b{term.removesuffix('s')}s?\b", before)
    ]
    assert early == []


def test_every_task_has_its_answers_and_the_manual_counts_them():
    puzzles = 0
    for lesson in LESSONS:
        assert f"({lesson.name}.md)" in CONTENTS.cells[0].text
        for i, cell in enumerate(lesson.cells):
            following = [other.title for other in lesson.cells[i + 1 : i + 4]]
            if cell.is_code and "check(..." in cell.text:
                assert following[0] == "Answer"
            elif cell.is_code and "puzzle.check(" in cell.text:
                assert following == ["Hint", "A near miss", "Solution"]
                puzzles += 1
    manual = " ".join((ROOT / "docs/teaching.md").read_text("utf-8").split())
    assert f"The {len(LESSONS)} lessons" in manual and f"In {puzzles} puzzles" in manual


IN_IPYTHON = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
import matplotlib

matplotlib.use("agg")
shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
for cell in json.load(open(sys.argv[1], encoding="utf-8"))["cells"]:
    assert cell["cell_type"] != "code" or shell.run_cell(cell["source"]).success
assert "<img" in shell.display_formatter.format(shell.user_ns["a"].sharding)[0]["text/html"]
"""


def all_but_the_first_lesson(folder, suffix):
    work = [folder / f"{lesson.name}{suffix}" for lesson in (CONTENTS, *LESSONS[1:])]
    for path in work:
        path.write_text("my work")
    return work


def test_learn_adds_a_notebook_that_has_its_output_and_runs_and_keeps_a_learners_work(installed, tmp_path):
    work = all_but_the_first_lesson(tmp_path, ".ipynb")
    assert f"Kept {len(work)} files" in installed("-m", "spmdsim", "learn", tmp_path, "--no-open")
    assert {path.read_text() for path in work} == {"my work"}
    (fresh,) = set(tmp_path.iterdir()) - set(work)
    cells = json.loads(fresh.read_text("utf-8"))["cells"]
    assert any("image/png" in output.get("data", ()) for cell in cells for output in cell.get("outputs", ()))
    assert "](02-collectives.ipynb)" in cells[-1]["source"]
    installed("-c", IN_IPYTHON, fresh)


@pytest.mark.parametrize(
    ("flags", "has_jupyter", "opened"), [([], True, "jupyterlab"), ([], False, ".html"), (["--html"], True, ".html")]
)
def test_learn_opens_what_can_be_opened(flags, has_jupyter, opened, tmp_path, monkeypatch):
    for lesson in COURSE:
        (tmp_path / f"{lesson.name}.html").touch()
        (tmp_path / f"{lesson.name}.ipynb").symlink_to("nowhere")
    calls = []
    monkeypatch.setattr(learn, "_has_jupyter", lambda: has_jupyter)
    monkeypatch.setattr(learn.webbrowser, "open", calls.append)
    monkeypatch.setattr(learn.subprocess, "call", lambda command, cwd: calls.append(" ".join(command)) or 0)
    assert main(["learn", str(tmp_path), *flags]) == 0
    assert len(calls) == 1 and opened in calls[0] and CONTENTS.name in calls[0]
    assert not (tmp_path / "nowhere").exists()


def test_learn_names_a_folder_that_cannot_be_made(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["learn", str(tmp_path / "file")]) == 2
    assert "Cannot make the folder" in capsys.readouterr().err
