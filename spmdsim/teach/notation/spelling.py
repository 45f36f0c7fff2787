r"""One plain spelling for a line that was typed, or copied from LaTeX, Markdown or a web page.

    $\mathbf{A}[I_X] \cdot_I W_\text{in}[I] \to C[]$         A[I_X] ·_I W_{in}[I] -> C[]
    A[I<sub>XY</sub>] = **AllGather**(A[Iₓ])                 A[I_{XY}] = AllGather(A[I_{x}])

Only markup that is known to mean nothing is dropped. The rest stays, for the grammar to refuse.
"""

from __future__ import annotations

import html
import re
import unicodedata
from typing import Any

_FONTS = r"\\(?:text(?:bf|rm|it|tt|sf)?|math(?:bf|rm|it|tt|sf)|operatorname|boldsymbol|bm|red|blue|green)\s*"
_INNERMOST_BRACES = re.compile(rf"(_\s*)?({_FONTS})?\{{([^{{}}]*)\}}")
_REWRITES = (
    (r"\t(?=o\b|ext|imes)", r"\\t"),  # What Python makes of LaTeX in a string that is not raw.
    (r"\r(?=ight)", r"\\r"),
    (r"^\s*\\\[(?=.*[^\\]\[)(.*)\\\]\s*$", r"\1"),
    (r"\\(?:begin|end)\{(?:equation|align)\*?\}|\\[()]|\\(?:left|right)(?![a-z])|\\\\\s*$", ""),
    (r"<sub>(.*?)</sub>", r"_{\1}"),
    (r"</?(?:b|i|em|strong|code)>|(?<!\\)\*\*|[$`\u200b-\u200d\u2060-\u2063\ufeff]", ""),
    (r"\\+\{", "⦃"),
    (r"\\+\}", "⦄"),
    (r"\\([*_\[\]>-])", r"\1"),
    (r"\\[ ,;:!]|\\q?quad|[&~]", " "),
    (r"\\(?:to|(?:long)?[rR]ightarrow)(?![a-z])|[→⟶⇒➔]|(?:--|[=–—−])>", "->"),
    (r"\\(?:cdot|times)(?![a-z])|[⋅∙•×]", "·"),
    (r"\\ast(?![a-z])|∗", "*"),
    (r"\\[lc]?dots(?![a-z])|⋯", "..."),
    (r"[’′]", "'"),
)


def plain(text: str) -> str:
    text = re.sub(r"[ₐ-ₜᵢ-ᵥ₀-₉ⱼ]+", r"_{\g<0>}", html.unescape(text).replace("ᵧ", "_{y}"))
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL)
    while (shorter := _INNERMOST_BRACES.sub(_without_font, text)) != text:
        text = shorter
    return " ".join(text.replace("⦃", "{").replace("⦄", "}").replace("}_{", "").split())


def _without_font(match: re.Match[str]) -> str:
    subscript, font, inside = match.groups()
    return f"_⦃{inside}⦄" if subscript else inside if font else f"⦃{inside}⦄"


def pairs(given: Any) -> Any:
    """`Mesh({'X': 4, 'Y': 8})`, and what JAX prints for a mesh, as `X=4, Y=8`; and `$F=8,192$` as `F=8192`."""
    if not isinstance(given, str):
        return given
    given = re.sub(r"(?<=\d),(?=\d{3}\s*(?:[,$]|$))|\$", "", given)
    if not re.match(r"[\s`]*(\w*Mesh\(|\{)[^=]*:", given):
        return given
    listed = re.fullmatch(r"[\s`]*(?:\w*Mesh\()?\{?(.*?)\}?(?:, axis_types=.*)?\)?[\s`]*", given, re.DOTALL)
    return re.sub(r"""['"‘’“”]""", "", listed[1]).replace(":", "=") if listed else given
