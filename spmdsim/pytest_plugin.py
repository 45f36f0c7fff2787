"""The pytest plugin: forced host devices, the `spmd` fixture, `--spmd-update`, and snapshots that no test uses.

pytest loads this file for every run in an environment that has spmdsim, so it imports neither jax nor the rest of
spmdsim until a test asks for the fixture. The assertions themselves are in `spmdsim.testing`.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from spmdsim.records.units import counted

if TYPE_CHECKING:
    from spmdsim.testing import Checks

_WRITTEN = "spmd_snapshot_written"
_FOLDER = "__spmd__"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("spmdsim", "checks of the collectives in JAX programs")
    group.addoption("--spmd-update", action="store_true", help="write new and changed snapshots, remove unused ones")
    group.addoption("--spmd-devices", metavar="N", help="make JAX see the CPU as N devices")
    parser.addini("spmd_devices", "make JAX see the CPU as this many devices")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py can start JAX."""
    _force_devices(early_config, early_config.known_args_namespace.spmd_devices)


def pytest_configure(config: pytest.Config) -> None:
    """Again, for when a conftest.py is what loaded this plugin."""
    _force_devices(config, config.getoption("spmd_devices"))
    if hasattr(pytest, "version_tuple"):  # It came with pytest 7, as did the hooks' `pathlib` arguments.
        config.pluginmanager.register(_UnusedSnapshots(config))


def _force_devices(config: pytest.Config, option: str | None) -> None:
    from spmdsim._util import limits
    from spmdsim.errors import Error

    try:
        given = option or config.getini("spmd_devices")
    except TypeError:  # TOML has a number where pytest expected text
        raise pytest.UsageError('Write the setting in quotes, as in spmd_devices = "8".') from None
    if not (count := str(given)):
        return
    if not count.isdecimal() or not 0 < int(count) <= limits.HOST_DEVICES:
        raise pytest.UsageError(f"spmd_devices must be a number from 1 to {limits.HOST_DEVICES}, not {count!r}.")
    environment = pytest.MonkeyPatch()
    environment.setenv("JAX_NUM_CPU_DEVICES", count)  # JAX reads it when it is imported, if it ever is
    config.add_cleanup(environment.undo)
    if "jax" in sys.modules:
        from spmdsim.runtime.host_devices import force_host_devices

        try:
            force_host_devices(int(count))
        except Error as error:
            raise pytest.UsageError(str(error)) from None


@pytest.fixture(scope="session")
def _spmd_children() -> Iterator[Any]:
    from spmdsim.xla.child import Pool

    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def spmd(request: pytest.FixtureRequest, _spmd_children: Any) -> Iterator[Checks]:
    """Assertions and snapshots of a program's collectives. Tests that use it share one XLA child process."""
    from spmdsim._util.settings import project_at
    from spmdsim.testing import Checks

    node = request.node
    checks = Checks(
        *_snapshots_of(node),
        update=request.config.getoption("spmd_update"),
        on_write=lambda path: node.user_properties.append((_WRITTEN, str(path))),  # these reach xdist's controller
    )
    with _spmd_children.in_use(), project_at(node.path.parent):
        yield checks


def _snapshots_of(test: pytest.Item) -> tuple[Path, str]:
    """Their folder, and the name that theirs begin with."""
    classes = [parent.name for parent in test.listchain() if isinstance(parent, pytest.Class)]
    return _folder_for(test.path), ".".join([*classes, test.name])


def _folder_for(file: Path) -> Path:
    return file.parent / _FOLDER / file.stem


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not config.getoption("spmd_update"):
        return
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    written = {value for report in reports for key, value in getattr(report, "user_properties", ()) if key == _WRITTEN}
    terminalreporter.write_sep("-", f"spmdsim wrote {counted(len(written), 'snapshot')}")
    for path in sorted(written):
        terminalreporter.write_line(os.path.relpath(path, config.rootpath))


class _UnusedSnapshots:
    """Gathers what `spmdsim.testing.unused` decides by: what was collected, how each test ended, and what it asked for.

    A test may run in another process, so what it asked for travels on its reports. Under xdist it is the workers that
    collect, and each sends its `_facts` to the controller.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._reported = config, len(_consulted())
        self._items: list[pytest.Item] = []
        self._facts: dict[str, set[Any]] = defaultdict(set)
        self._lines: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> None:
        if collection_path.name == _FOLDER:
            self._facts["walked"].add(str(collection_path))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        outcome = yield
        if isinstance(collector, pytest.Session | pytest.Package):
            return
        folder = str(_folder_for(collector.path))
        if outcome.excinfo or not outcome.get_result().passed:
            self._facts["partial"].add(folder)
        elif isinstance(collector, pytest.Module) and collector.path.suffix == ".py":
            self._facts["whole"].add((folder, "doctest" if "Doctest" in type(collector).__name__ else "python"))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_deselected(self) -> None:
        self._facts["walked"].clear()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Any:
        outcome = yield
        if (asked := self._newly_asked()) and not outcome.excinfo:
            outcome.get_result().spmd_asked = asked

    def _newly_asked(self) -> list[str]:
        asked = _consulted()[self._reported :]
        self._reported += len(asked)
        self._facts["asked"].update(asked)
        return asked

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A subtest reports under its test's id, with a `context`."""
        self._facts["asked"].update(getattr(report, "spmd_asked", ()))
        if not report.passed:
            self._facts["troubled"].add(report.nodeid)
        elif report.when == "call" and not hasattr(report, "context"):
            self._facts["passed"].add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for kind, facts in getattr(node, "workeroutput", {}).get("spmd", {"crashed": [True]}).items():
            self._facts[kind].update(facts)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        config, facts = self._config, self._facts
        self._newly_asked()
        with_snapshots = {path for path in {item.path for item in self._items} if os.path.isdir(_folder_for(path))}
        for item in (item for item in self._items if item.path in with_snapshots):
            facts["tests"].add((item.nodeid, *map(str, _snapshots_of(item))))
            if _skips_an_example(item):
                facts["troubled"].add(item.nodeid)
        if hasattr(config, "workeroutput"):
            config.workeroutput["spmd"] = {kind: list(each) for kind, each in facts.items()}
            return
        is_cut = exitstatus not in (0, 1, pytest.ExitCode.NO_TESTS_COLLECTED) or facts["crashed"]
        if not (is_cut or config.getoption("lf", False) or config.getoption("collectonly")):
            asked = set(map(_identity, facts["asked"]))
            for folder in sorted(self._folders_seen_whole()):
                if unasked := [path for path in sorted(folder.glob("*.spmd")) if _identity(path) not in asked]:
                    self._review(folder, unasked)

    def _folders_seen_whole(self) -> set[Path]:
        """Those whose file of tests was collected whole, or is gone."""
        facts, start = self._facts, self._config.invocation_params.dir
        given = {str(arg): Path(os.path.abspath(start / str(arg).partition("::")[0])) for arg in self._config.args}
        if not all(map(os.path.exists, given.values())):  # With --pyargs we cannot tell what was chosen.
            return set()
        folders = {Path(folder) for folder, _ in facts["whole"] if folder not in facts["partial"]}
        folders -= {_folder_for(path) for arg, path in given.items() if "::" in arg}
        for walked in map(Path, facts["walked"]):
            if any(walked.parent.is_relative_to(path) for path in given.values()):
                files = {file.stem for file in walked.parent.glob("*")}
                folders |= {folder for folder in walked.glob("*") if folder.name not in files}
        return folders

    def _review(self, folder: Path, unasked: list[Path]) -> None:
        from spmdsim.testing import unused

        facts, config = self._facts, self._config
        tests = [
            unused.Collected(name, id in facts["passed"] and id not in facts["troubled"])
            for id, place, name in facts["tests"]
            if place == str(folder)
        ]
        kinds = {kind for place, kind in facts["whole"] if place == str(folder)}
        judge = unused.SnapshotFolder(folder, tests, kinds, config.getini("python_functions"))
        for path in [path for path in unasked if judge.is_unused(path)]:
            update = config.getoption("spmd_update")
            fate = "" if not update else " (removed)" if unused.remove(path) else " (left: it cannot be read)"
            self._lines.append(os.path.relpath(path, config.rootpath) + fate)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            advice = "" if self._config.getoption("spmd_update") else ", which --spmd-update removes"
            terminalreporter.write_sep("-", f"spmdsim found {counted(len(self._lines), 'unused snapshot')}{advice}")
            terminalreporter.write_line("\n".join(self._lines))


def _identity(path: str | Path) -> object:
    """The same under every name of a file: through links, and in either case where the file system ignores that."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _skips_an_example(item: pytest.Item) -> bool:
    """A doctest passes even so."""
    examples = getattr(getattr(item, "dtest", None), "examples", ())
    return any(example.options.get(sys.modules["doctest"].SKIP) for example in examples)


def _consulted() -> list[str]:
    return getattr(sys.modules.get("spmdsim.testing.snapshot"), "CONSULTED", [])
