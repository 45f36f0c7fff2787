"""A lesson as a web page that needs no Python and no network."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from importlib import resources

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from spmdsim.report import display
from spmdsim.report.pictures.diagram import Image
from spmdsim.teach.course.running import Output
from spmdsim.teach.course.source import Lesson, lessons

SUFFIX = ".html"
_COLOURS = HtmlFormatter(nowrap=True, style="friendly")


def render(lesson: Lesson, outputs: Sequence[list[Output]]) -> str:
    markdown = MarkdownIt("commonmark", {"highlight": _coloured}).enable("table")
    parts = []
    for cell, shown in zip(lesson.cells, outputs):
        parts.append(markdown.render(f"```python\n{cell.text}\n```" if cell.is_code else cell.markdown(SUFFIX)))
        parts += [f'<div class="output">{_output(output)}</div>' for output in shown]
    style = (resources.files(__package__) / "page.css").read_text("utf-8") + _COLOURS.get_style_defs("pre code")
    links = _navigation(lesson)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(lesson.title)}</title><style>{style}</style></head>\n"
        f"<body>{links}<main>{''.join(parts)}</main>{links}</body></html>\n"
    )


def _coloured(code: str, language: str, attributes: str) -> str:
    return highlight(code, PythonLexer(), _COLOURS) if language in ("python", "py") else ""


def _output(output: Output) -> str:
    data = output.get("data", {})
    if png := data.get("image/png"):
        width = output["metadata"]["image/png"]["width"]
        return display.picture(Image(f"data:image/png;base64,{png}", data["text/plain"], width))
    text = data.get("text/plain") or output.get("text") or "".join(output.get("traceback", ()))
    return data.get("text/html") or f"<pre>{escape(text)}</pre>"


def _navigation(lesson: Lesson) -> str:
    course = lessons()
    at = [each.name for each in course].index(lesson.name)
    near = [("← {}", course[1:at][-1:]), ("Contents", course[:at][:1]), ("{} →", course[at + 1 :][:1])]
    links = (
        "".join(f'<a href="{other.name}{SUFFIX}">{escape(label.format(other.title))}</a>' for other in found)
        for label, found in near
    )
    return f"<nav>{''.join(f'<span>{link}</span>' for link in links)}</nav>"
