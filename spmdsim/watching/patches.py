"""Changes to other people's modules, each of which is undone on exit.

    with Patches() as patches:

        @patches.around(pxla, "shard_args")
        def shard_args(original, *args): ...

A name is looked up before it is replaced. So a release that has renamed it gets a message, and not a patch that
nobody calls.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from spmdsim.errors import UnsupportedError
from spmdsim.frontend import startup

Wrapper = Callable[..., Any]


class Patches(contextlib.ExitStack):
    def replace(self, owner: Any, name: str, new: Any) -> None:
        try:
            old = inspect.getattr_static(owner, name)
        except AttributeError:
            raise _lacking(owner, name) from None
        if name in vars(owner):
            self.callback(setattr, owner, name, old)
        else:  # It is inherited.
            self.callback(delattr, owner, name)
        setattr(owner, name, new)

    def around(self, owner: Any, *names: str) -> Callable[[Wrapper], Wrapper]:
        """For a function that is called in place of each of these, with the original as its first argument.

        Whoever has imported the replacement by name still holds it after the exit. It then calls only the original.
        """

        def wrap_each(wrapper: Wrapper) -> Wrapper:
            for name in names:
                self.replace(owner, name, self._wrapped(getattr(owner, name, None), wrapper))
            return wrapper

        return wrap_each

    def _wrapped(self, original: Any, wrapper: Wrapper) -> Wrapper:
        current = [functools.partial(wrapper, original)] if original else []
        self.callback(current.append, original)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return current[-1](*args, **kwargs)

        return wrapped

    def silence(self, owner: Any, *names: str) -> None:
        """These functions now do nothing."""
        self.around(owner, *names)(lambda *args, **kwargs: None)

    def add(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value

    def of_module(self, name: str) -> Callable[[Callable[[Any], object]], None]:
        """For a function that patches a module, as soon as somebody has imported that. Nobody may ever do so."""

        def wait(patch: Callable[[Any], object]) -> None:
            self.callback(startup.after_importing(name, lambda: patch(sys.modules[name])))

        return wait


def _lacking(owner: Any, name: str) -> UnsupportedError:
    module = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
    package = module.partition(".")[0]
    return UnsupportedError(
        f"This release of {package} lacks something that spmdsim uses ({name}, in {module}). "
        f"Run `pip install --upgrade spmdsim`, or install an earlier {package}."
    )
