"""The report: one HTML file that needs nothing else.

`data` gathers what it shows, and the scripts beside this file build the page from that. Users' text reaches the page
only as JSON, and the page's content security policy lets it run its own script and load nothing.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from spmdsim.compiler.prediction import Prediction
from spmdsim.cost import targets
from spmdsim.report.page.data import gather
from spmdsim.report.page.opening import Profile

_SCRIPTS = [
    f"{name}.js" for name in ("widgets", "state", "filter", "table", "views", "overview", "replay", "step", "frame")
]


def render(
    prediction: Prediction,
    *,
    title: str | None = None,
    target: targets.TargetLike | None = None,
    stage: str = "finished",
    before: Prediction | None = None,
    profile: Profile | None = None,
) -> str:
    """Times are estimated for `target`. The `title` is the function's name unless given. It opens at `stage`.

    Its first view also shows what has changed since the plan `before`, and a measured `profile` beside the estimate.
    """
    style = _asset("page.css")
    script = '"use strict";\n{\n' + "\n".join(map(_asset, _SCRIPTS)) + "}\n"
    gathered = gather(prediction, target, before, profile) | {"opening": stage}
    data = json.dumps(gathered, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(title or prediction.program.module.name.removeprefix("jit_") or "program"),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        data=_inert(data),
    )


def _inert(data: str) -> str:
    """The same JSON, without all that can end a script element or delay its end."""
    return data.replace("</", "<\\/").replace("<!", "\\u003c!")


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
