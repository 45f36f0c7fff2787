"""Run a lesson's cells as a notebook's kernel would, and keep what they show, in the form that a notebook stores."""

from __future__ import annotations

import ast
import base64
import contextlib
import io
import linecache
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import matplotlib.pyplot as plt

from spmdsim.report import display
from spmdsim.teach.course.source import Lesson
from spmdsim.teach.feedback import Feedback

Output = dict[str, Any]
_SHARPNESS = 1.5


class Kernel:
    """One lesson's variables. `value` is that of the last cell's last expression."""

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {"__name__": "__main__"}
        self.value: Any = None
        self._count = 0

    def run(self, code: str) -> list[Output]:
        printed, shown = io.StringIO(), []
        try:
            with contextlib.redirect_stdout(printed):
                self.value = self._evaluate(code)
                shown = [*_figures()] if code.endswith(";") else [*_value(self.value), *_figures()]
        except Exception as error:
            facts = {"ename": type(error).__name__, "evalue": str(error)}
            shown = [{"output_type": "error", **facts, "traceback": traceback.format_exception(error)}]
        plt.close("all")
        text = printed.getvalue()
        return [{"output_type": "stream", "name": "stdout", "text": text}, *shown] if text else shown

    def _evaluate(self, code: str) -> Any:
        self._count += 1
        name, tree = f"<cell {self._count}>", ast.parse(code)
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, name, "exec"), self.variables)
        return (
            eval(compile(ast.Expression(last.value), name, "eval"), self.variables)
            if isinstance(last, ast.Expr)
            else None
        )


@contextlib.contextmanager
def fresh_kernel() -> Iterator[Kernel]:
    """The mesh that a lesson sets is unset again afterwards, so that one process can run several."""
    plt.switch_backend("agg")
    with jax.set_mesh(None):
        yield Kernel()


def outputs_of(lesson: Lesson) -> list[list[Output]]:
    """A list for each cell."""
    with fresh_kernel() as kernel:
        return [kernel.run(cell.text) if cell.is_code else [] for cell in lesson.cells]


def _value(value: Any) -> Iterator[Output]:
    if value is None or (isinstance(value, Feedback) and value.correct is None):
        return
    html = value._repr_html_() if hasattr(value, "_repr_html_") else display.html(value)
    data = {"text/plain": repr(value)} | ({"text/html": html} if html else {})
    yield {"output_type": "display_data", "data": data, "metadata": {}}


def _figures() -> Iterator[Output]:
    for figure in map(plt.figure, plt.get_fignums()):
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=_SHARPNESS * figure.dpi)
        data = {
            "image/png": base64.b64encode(png.getvalue()).decode(),
            "text/plain": "A picture of what the cell computes",
        }
        size = {"width": round(figure.get_figwidth() * figure.dpi)}
        yield {"output_type": "display_data", "data": data, "metadata": {"image/png": size}}
