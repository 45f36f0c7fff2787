"""Checks the package's shape: imports point down the table of rooms, and no modules import each other in a circle.

Imports inside functions and under TYPE_CHECKING count too. The package's `__init__` is the front door, and may import
anything; rooms take nothing from it but the version. The public face is the only loose files at the top.
"""

import ast
import graphlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "spmdsim"
PUBLIC_FACE = ["__init__", "__main__", "choosing", "errors", "plan", "plots", "pytest_plugin"]
ROWS = [
    ["__init__", "__main__"],
    ["cli", "pytest_plugin"],
    ["testing"],
    ["plots"],
    ["choosing", "xla", "teach", "watching"],
    ["plan"],
    ["report"],
    ["search"],
    ["cost"],
    ["analysis", "verify"],
    ["compiler"],
    ["frontend"],
    ["runtime"],
    ["ir"],
    ["records"],
    ["sharding"],
    ["_util"],
    ["errors"],
]
ROW_OF = {room: number for number, row in enumerate(ROWS) for room in row}

Name = tuple[str, ...]
"""A module by its path in the package, such as `("ir", "read")` or `("ir", "__init__")`."""


def imports(tree: ast.AST, importer: Name) -> Iterator[tuple[int, Name]]:
    """The line and the path of each module, or name in a module, that is imported from the package."""
    package = ("spmdsim", *importer[:-1])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            names = [[*base, *(node.module.split(".") if node.module else []), alias.name] for alias in node.names]
        else:
            continue
        for parts in names:
            if parts[0] == "spmdsim" and parts[1:] != ["__version__"]:
                yield node.lineno, tuple(parts[1:])


def home_of(imported: Name, modules: Collection[Name]) -> Name:
    """The module that is imported, or that holds the imported name."""
    for candidate in (imported, (*imported, "__init__"), imported[:-1]):
        if candidate in modules:
            return candidate
    return (*imported[:-1], "__init__")


def circle(needs: dict[Name, list[Name]]) -> Iterator[str]:
    """The first that is found, if there is any."""
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        yield "a circle of imports: " + " -> ".join("/".join(module) for module in reversed(error.args[1]))


def violations(root: Path) -> Iterator[str]:
    modules = {path.relative_to(root).with_suffix("").parts: path for path in sorted(root.rglob("*.py"))}
    needs: dict[Name, list[Name]] = {module: [] for module in modules}
    for module, path in modules.items():
        room = module[0]
        if len(module) == 1 and room not in PUBLIC_FACE:
            yield f"{path}: {room} is a loose file, and belongs in a folder"
            continue
        if room not in ROW_OF:
            yield f"{path}: {room} is in no row of the table"
            continue
        for line, imported in imports(ast.parse(path.read_bytes()), module):
            other = imported[0] if imported and imported[0] in ROW_OF else "__init__"
            if other == room:
                needs[module].append(home_of(imported, modules))
            elif ROW_OF[other] <= ROW_OF[room]:
                yield f"{path}:{line}: {room} may not import {other}"
    yield from circle(needs)


if __name__ == "__main__":
    found = list(violations(Path(sys.argv[1]) if len(sys.argv) > 1 else PACKAGE))
    print("\n".join(found) or "Every import points down, and none goes in a circle.")
    sys.exit(bool(found))
