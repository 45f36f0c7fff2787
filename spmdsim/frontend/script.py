"""`model.py:step` names a function in a user's file, which makes a program. This module does not import jax."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spmdsim._util import files
from spmdsim.errors import Error, InputError
from spmdsim.frontend import startup
from spmdsim.runtime.host_devices import check_device_count, force_host_devices

DEFAULT_DEVICES = 64


def give_devices(wanted: int | None, default: int | None = None) -> None:
    """For a script that is about to run in this process. Unless a number is `wanted`, what it sets stands."""
    if wanted is not None:
        check_device_count(wanted)
    if not startup.has_started():
        startup.choose_devices(wanted, default)
    elif wanted:  # Python is the caller.
        force_host_devices(wanted)


class Script(NamedTuple):
    path: Path
    name: str

    @staticmethod
    def named_by(text: str) -> Script | None:
        """None if `text` is some other kind of program."""
        if parts := re.fullmatch(r"(.+\.py):([\w.]+)", text):
            return Script(Path(parts[1]), parts[2])
        if parts := re.fullmatch(r"(.+\.py)(:[^/]*)?", text):
            raise InputError(f"Name a function in the file that returns a Lowered, as in {parts[1]}:lowered.")
        return None

    def call(self, devices: int | None) -> Any:
        """Runs the file in this process, and returns what the function makes."""
        found = self.find(devices)
        with self.running():
            return found() if callable(found) else found

    def find(self, devices: int | None) -> Any:
        """Runs the file in this process, and returns what has the name."""
        give_devices(devices, DEFAULT_DEVICES)
        module = sys.modules["__spmdsim_script__"] = types.ModuleType("__spmdsim_script__")
        module.__file__ = str(self.path.resolve())
        sys.path.insert(0, str(self.path.resolve().parent))
        with self.running():
            exec(compile(files.read_bytes(self.path), module.__file__, "exec"), module.__dict__)
        found: Any = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
                has = ", ".join(own[:8]) or "no functions"
                raise InputError(f"{self.path} does not define {self.name}. It has {has}.")
            found = getattr(found, part)
        return found

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Its prints stay out of our output, its parser does not see our flags, and its failure is one message."""
        path = self.path
        argv, sys.argv = sys.argv, [str(path)]
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except Error:
            raise
        except (Exception, SystemExit) as error:
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path.resolve())]
            place = f"{path}:{lines[-1]}" if lines else str(path)
            advice = "Fix it there; if it needs another number of devices, pass --devices."
            if not lines and isinstance(error, TypeError):
                advice = "Name a function of no arguments that returns a Lowered."
            raise InputError(
                f"{place} raised {type(error).__name__}: {str(error).strip()[:600].rstrip('.')}. {advice}"
            ) from None
        finally:
            sys.argv = argv
