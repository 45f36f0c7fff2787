"""Runs the manual's examples, and brings the outputs that it shows up to date.

    python tools/manual.py [PAGE...]

A page's Python blocks are one script, model.py. A text block right after a Python or a shell block shows what that
prints, and a line of `...` in it stands for any lines. An empty one is filled in. Shell blocks run only if they have
an output. The tests let figures differ, since they move with the version of jax, and let nothing else differ.
"""

from __future__ import annotations

import contextlib
import io
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_CODE = r"(?:(?!```).*\n)*"
_EXAMPLE = re.compile(rf"^```(?P<kind>python|sh)\n(?P<code>{_CODE})```\n(?:\n```text\n(?P<shown>{_CODE})```\n)?", re.M)
_FIGURE = r"\d(?:[\d,.]*\d)?(?: (?:[nµm]?s|[KMGTP]i?B|B)\b)?"


def outputs(text: str, folder: Path) -> Iterator[tuple[re.Match[str], str]]:
    """Runs the examples in `folder`, and gives each that shows an output with what it really printed."""
    examples, script = list(_EXAMPLE.finditer(text)), folder / "model.py"
    script.write_text("".join(each["code"] for each in examples if each["kind"] == "python"), encoding="utf-8")
    shutil.copytree(ROOT / "examples", folder / "examples")
    names, lines = {"__name__": "__main__", "__file__": str(script)}, 0
    for example in examples:
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            if example["kind"] == "python":
                exec(compile("\n" * lines + example["code"], script, "exec"), names)
                lines += example["code"].count("\n")
            elif example["shown"] is not None:
                _run_commands(example["code"])
        if example["shown"] is not None:
            yield example, printed.getvalue()


def _run_commands(code: str) -> None:
    for line in code.replace("\\\n", " ").splitlines():
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
        print(done.stdout, end="")


def refreshed(shown: str, printed: str) -> str | None:
    """The lines of `printed` that `shown` stands for, or None if it has other words."""
    if not shown:
        return printed
    parts, start = [], 0
    for part in re.split(r"(?m)^\.\.\.\n", shown):
        words = (r"\s+".join(map(re.escape, re.split(r"\s+", each))) for each in re.split(_FIGURE, part.strip()))
        found = re.compile(rf"(?m)^ *{_FIGURE.join(words)}\n" if part.strip() else "").search(printed, start)
        if not found:
            return None
        parts.append(found[0])
        start = found.end()
    return "...\n".join(parts)


def main(pages: list[Path]) -> int:
    status = 0
    for page in pages or PAGES:
        text = page.read_text("utf-8")
        with tempfile.TemporaryDirectory() as folder:
            for example, printed in reversed(list(outputs(text, Path(folder)))):
                if (fresh := refreshed(example["shown"], printed)) is None:
                    print(f"{page.name} shows other words than this example prints:\n{example['code']}\n{printed}")
                    status = 1
                else:
                    text = text[: example.start("shown")] + fresh + text[example.end("shown") :]
        page.write_text(text, encoding="utf-8")
    return status


if __name__ == "__main__":
    import spmdsim

    spmdsim.force_host_devices(12)
    sys.exit(main([Path(page).resolve() for page in sys.argv[1:]]))
