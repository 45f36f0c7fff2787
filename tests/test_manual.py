"""Every example in the README and the docs runs, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if page.exists()]
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def examples_of(text):
    """A page's Python blocks as one script, each line on the line that it has in the page."""
    lines = [""] * text.count("\n")
    for block in EXAMPLE.finditer(text):
        first, code = text.count("\n", 0, block.start(2)), block[2].splitlines()
        lines[first : first + len(code)] = [line.removeprefix(block[1]) for line in code]
    return "\n".join(lines)


def test_examples_keep_their_line_numbers():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert {i: line for i, line in enumerate(examples_of(page).split("\n"), 1) if line} == {3: "a = 1", 10: "b = 2"}


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda path: path.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    text = page.read_text("utf-8")
    assert len(EXAMPLE.findall(text)) == text.count("```python")
    script = tmp_path / f"{page.stem.lower().replace('-', '_')}_md.py"
    script.write_text(examples_of(text), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
