"""Has `unpack.py` turn what could crash jaxlib into MLIR text, in a process of its own."""

from __future__ import annotations

import re
import subprocess
import sys

from spmdsim._util import jax_version
from spmdsim.errors import InputError
from spmdsim.frontend import unpack
from spmdsim.ir import bindings


def bytecode_to_text(data: bytes) -> str:
    advice = "Save it again, or save `lowered.as_text()`."
    return _unpacked(data, "bytecode", "This MLIR bytecode is damaged or from a newer JAX", advice)


def hlo_to_text(data: bytes, form: str) -> str:
    """`form` is `hlo-text` or `hlo-proto`, which give MLIR, or `compiled`, which gives HLO."""
    advice = "Give it as XLA wrote it, and use a jax at least as new as the one that ran."
    return _unpacked(data, form, "This HLO is damaged or from a newer XLA", advice)


def _unpacked(data: bytes, form: str, problem: str, advice: str) -> str:
    seconds = 20 + len(data) // (10_000_000 if form == "bytecode" else 100_000)
    command = [sys.executable, "-P", unpack.__file__, form, *sys.path]
    try:
        child = subprocess.run(command, input=data, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        cause = f"jaxlib was still reading it after {seconds} s"
    else:
        if child.returncode == 0:
            return child.stdout.decode(errors="replace")
        said = child.stderr.decode(errors="replace")
        if child.returncode == unpack.LACKS_A_NAME:
            raise jax_version.lacking(bindings.first_diagnostic(said))
        cause = _first_error(said) if child.returncode == 1 else "it crashes jaxlib's reader"
    raise InputError(f"{problem}: {cause.rstrip('.')}. {advice}")


def _first_error(said: str) -> str:
    in_hlo = re.search(r"was parsing (\d+):\d+: error: (.*)", said)
    return f"line {in_hlo[1]}: {in_hlo[2][:300]}" if in_hlo else bindings.first_diagnostic(said)
