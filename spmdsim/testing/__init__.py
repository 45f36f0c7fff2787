"""Assertions about a program's communication, time and memory. pytest users get them from the `spmd` fixture.

Each takes a function and its arguments, or anything else that `observe` or `predict` takes, or a plan or observation.
It judges what XLA decides, since a prediction would not notice an upgrade of JAX. Give `of="prediction"`, or a plan,
to judge the prediction instead, which needs no compiler and works for any number of devices.

A check that could not have failed does not pass quietly: it fails as inconclusive, or at least it warns.
"""

from spmdsim.testing.assertions import (
    assert_agrees_with_xla,
    assert_bytes_at_most,
    assert_collectives,
    assert_memory_at_most,
    assert_no_collectives,
    assert_no_last_resort,
)
from spmdsim.testing.snapshot import Checks, assert_snapshot

__all__ = [
    "Checks",
    "assert_agrees_with_xla",
    "assert_bytes_at_most",
    "assert_collectives",
    "assert_memory_at_most",
    "assert_no_collectives",
    "assert_no_last_resort",
    "assert_snapshot",
]
