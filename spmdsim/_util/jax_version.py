"""A message in place of a traceback, when the installed jax is too old or lacks a name that we use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from spmdsim.errors import UnsupportedError

OLDEST = "0.10.2"


def check() -> None:
    """Refuses a jax from before the `OLDEST`, which pip installs only if it is told to ignore our requirements."""
    import jax

    if parsed(jax.__version__).release < Version(OLDEST).release:
        raise UnsupportedError(
            f"spmdsim needs jax {OLDEST} or later, and this is jax {jax.__version__}. Run `pip install --upgrade jax`."
        )


def lacking(detail: object) -> UnsupportedError:
    import jax

    return UnsupportedError(
        f"jax {jax.__version__} lacks something that spmdsim uses ({detail}). Run `pip install --upgrade spmdsim`, "
        "or install a jax that is listed in its docs/limits.md."
    )


@contextlib.contextmanager
def relying_on_jax() -> Iterator[None]:
    """For a block or a function that does nothing but look up names which some jax may lack."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        check()
        raise lacking(f"{type(error).__name__}: {error}") from None


def parsed(version: str) -> Version:
    """Text that is not a version counts as later than any."""
    try:
        return Version(version)
    except InvalidVersion:
        return Version("9999")
