"""Runs a user's script or module in this process, as `python script.py` and `python -m module` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spmdsim._util import files
from spmdsim.errors import InputError
from spmdsim.records.source import Frame


class Main(NamedTuple):
    argv: Sequence[str]
    folder: str
    """Where it looks for modules first."""
    execute: Callable[[], object]

    @staticmethod
    def of_script(path: str, args: Sequence[str]) -> Main:
        if os.path.isfile(os.path.join(path, "__main__.py")):
            return Main.of_script(os.path.join(path, "__main__.py"), args)
        if not os.path.exists(path) and os.path.basename(path).startswith("python"):
            raise InputError(f"Leave out `{path}`, as in `spmdsim watch {' '.join(args) or 'train.py'}`.")
        if path.endswith((".ipynb", ".mlir")):
            raise InputError(
                f"{path} is not a Python script. "
                "In a notebook, write `with spmdsim.watch():`. For a saved module, run `spmdsim predict`."
            )
        source, file = files.read_bytes(path), os.path.abspath(path)

        def execute() -> None:
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            loader = importlib.machinery.SourceFileLoader("__main__", file)
            vars(module).update(__file__=file, __loader__=loader, __builtins__=builtins, __cached__=None)
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))

        return Main([path, *args], os.path.dirname(os.path.realpath(path)), execute)

    @staticmethod
    def of_module(name: str, args: Sequence[str]) -> Main:
        """Only the outermost package is looked for now, since finding the rest runs that."""
        package = name.partition(".")[0]
        if not package or not (
            importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(package)
        ):
            raise InputError(f"There is no module {name}. Name it as for `python -m`, or leave out -m for a file.")
        return Main(["-m", *args], os.getcwd(), lambda: runpy.run_module(name, run_name="__main__", alter_sys=True))

    def run(self) -> int:
        """Returns its exit status, once its threads have ended too. Its exit handlers still find it afterwards."""
        others = set(threading.enumerate())
        status = self._run_main_thread()
        if not status and any(not thread.daemon for thread in set(threading.enumerate()) - others):
            threading._shutdown()  # type: ignore[attr-defined]  # As Python does, it first tells idle pools to end.
        return status

    def _run_main_thread(self) -> int:
        sys.argv = list(self.argv)
        if not sys.flags.safe_path:
            sys.path[0] = self.folder
        try:
            self.execute()
        except SystemExit as exit:
            if exit.code is None or isinstance(exit.code, int):
                return int(exit.code or 0)
            sys.last_value = exit
            print(exit.code, file=sys.stderr)
            return 1
        except BaseException as error:
            sys.last_value = error
            sys.excepthook(type(error), error.with_traceback(own := _from_its_first_line(error.__traceback__)), own)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0


def _from_its_first_line(traceback: types.TracebackType | None) -> types.TracebackType | None:
    while traceback and Frame(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno, "").is_spmdsim:
        traceback = traceback.tb_next
    return traceback
