"""Every example in the README and the docs runs and prints what is shown, and every link leads somewhere."""

import re

import matplotlib
import pytest
from manual import PAGES, outputs, refreshed


def test_an_output_may_differ_in_its_figures_and_gaps_only():
    printed = "step  1,200 µs on\n  8 devices\nmore\nend\n"
    assert refreshed("step 1.5 ms on 4 devices\n...\nend\n", printed) == printed.replace("more", "...")
    for shown in ("step 1.5 ms on 4 hosts\n", "step 1.5 ms on 4 devices\nend\n", "end\n...\nmore\n", "step 1 s\n"):
        assert refreshed(shown, printed) is None


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text("utf-8")], ids=lambda p: p.name)
def test_the_examples_of_a_page_print_what_it_shows(page, tmp_path):
    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    text = page.read_text("utf-8")
    assert not re.search("^ +```python", text, re.MULTILINE)  # which would not be run
    try:
        for example, printed in outputs(text, tmp_path):
            assert example["shown"] and refreshed(example["shown"], printed), printed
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
