"""A lesson as a Jupyter notebook, in version 4.5 of its format."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from spmdsim.teach.course.running import Output
from spmdsim.teach.course.source import Lesson

SUFFIX = ".ipynb"
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def render(lesson: Lesson, outputs: Sequence[list[Output]]) -> str:
    cells: list[dict[str, Any]] = []
    for i, (cell, shown) in enumerate(zip(lesson.cells, outputs)):
        cells.append({"id": f"cell-{i}", "metadata": {}})
        if cell.is_code:
            cells[-1] |= {"cell_type": "code", "source": cell.text, "execution_count": None, "outputs": shown}
        else:
            cells[-1] |= {"cell_type": "markdown", "source": cell.markdown(SUFFIX)}
    notebook = {"cells": cells, "metadata": _METADATA, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
