"""A lesson is a Markdown file in `lessons/`, with three additions.

```python               a cell that is run; a ```py block is only shown
::: Answer ... :::      folded away until the reader opens it
[3 MiB]{{c.bytes}}      a claim: the reader sees "3 MiB", and the tests compare that with the expression
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

CLAIM = re.compile(r"\[([^\[\]]+)\]\{\{(.+?)\}\}(?!\})", re.DOTALL)
_BLOCK = re.compile(r"^```python\n(?P<code>.*?)\n```$|^::: (?P<title>[^\n]+)\n(?P<folded>.*?)\n:::$", re.M | re.S)


class Cell(NamedTuple):
    """Code, or else Markdown. With a `title` it is folded."""

    text: str
    is_code: bool = False
    title: str = ""

    def markdown(self, suffix: str) -> str:
        """As the reader sees it. Links to other lessons get the `suffix`."""
        text = re.sub(r"(?<=\]\()([\w-]+)\.md\)", rf"\1{suffix})", CLAIM.sub(r"\1", self.text))
        return f"<details><summary>{self.title}</summary>\n\n{text}\n\n</details>" if self.title else text


@dataclass(frozen=True)
class Lesson:
    name: str
    cells: tuple[Cell, ...]

    @property
    def title(self) -> str:
        return self.cells[0].text.partition("\n")[0].removeprefix("# ")


def lessons() -> list[Lesson]:
    """In order. The first is the table of contents."""
    files = sorted((resources.files(__package__) / "lessons").iterdir(), key=lambda file: file.name)
    return [parse(f.name.removesuffix(".md"), f.read_text("utf-8")) for f in files if f.name.endswith(".md")]


def parse(name: str, text: str) -> Lesson:
    return Lesson(name, tuple(cell for cell in _cells(text) if cell.text))


def _cells(text: str) -> Iterator[Cell]:
    end = 0
    for block in _BLOCK.finditer(text):
        yield Cell(text[end : block.start()].strip())
        yield Cell(block["code"], is_code=True) if block["code"] else Cell(block["folded"], title=block["title"])
        end = block.end()
    yield Cell(text[end:].strip())
