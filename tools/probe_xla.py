"""Asks the installed jax's XLA which behaviours it has, and prints its row.

    python tools/probe_xla.py

It exits with 1 if `spmdsim/compiler/versions.py` says otherwise, or if a probe cannot tell. To follow a new release,
add it to `MEASURED` there, and give each behaviour that is marked its `since` or `until`.
"""

import argparse
import dataclasses
import re
import sys
import time
from unittest import mock

import jax
from programs.kit import DEVICES, On
from programs.probes import PROBES

import spmdsim
from spmdsim.compiler.driver import predict_program
from spmdsim.compiler.versions import Behaviours, for_version
from spmdsim.xla.child import borrow
from spmdsim.xla.gpu_compiler import KERNEL_CHOOSERS


class Undecided(Exception):
    """The probe does not show whether XLA has the behaviour."""


def has(behaviours: Behaviours, name: str) -> bool:
    field, _, op = name.partition(":")
    return op in getattr(behaviours, field) if op else getattr(behaviours, field)


def flipped(behaviours: Behaviours, name: str) -> Behaviours:
    field, _, op = name.partition(":")
    value = getattr(behaviours, field)
    return dataclasses.replace(behaviours, **{field: value ^ {op} if op else not value})


def gpu_buffer_assignment(module: str, flags: dict | None = None, timeout: float = 60) -> str:
    """The child answers, and would stop, when the collectives are final. We let it go on, and wait for this dump."""
    go_on = {"xla_disable_hlo_passes": ",".join(KERNEL_CHOOSERS)}
    with borrow() as child, mock.patch("spmdsim.xla.child._without_kernels", return_value=go_on):
        failure = child.compile(module, timeout, final=True, platform="gpu", flags=flags).failure
        deadline = time.monotonic() + timeout
        while not failure and time.monotonic() < deadline:
            if any(child.folder.glob("dump/*memory-usage-report.txt")):  # It is written next.
                return next(child.folder.glob("dump/*buffer-assignment.txt")).read_text()
            time.sleep(0.05)
    raise Undecided(failure or "XLA dumped no buffer assignment.")


def takes_its_flags(plan: spmdsim.Plan) -> bool:
    try:
        seen = spmdsim.observe(plan)
    except spmdsim.InputError as error:
        if "No such compile option" in str(error):
            return False
        raise
    if not seen:
        raise Undecided(seen.failure)
    return True


def xla_has(name: str) -> bool:
    """Whether the installed XLA has the behaviour. The others are taken to be as versions.py says."""
    probe = PROBES[name]
    program, args = probe.build(On(**probe.axes))
    if probe.stage == "buffers":
        lowered = jax.jit(program).trace(*args).lower(lowering_platforms=("cuda",))
        return bool(re.search(probe.sign, gpu_buffer_assignment(lowered.as_text(), probe.flags)))
    plan = spmdsim.predict(program, *args, platform=probe.platform, compiler_options=probe.flags)
    if probe.stage == "options":
        return takes_its_flags(plan)
    seen = spmdsim.observe(plan, stage=probe.stage)
    if not seen:
        raise Undecided(seen.failure)
    if probe.sign:
        return bool(re.search(probe.sign, seen.hlo))

    options = plan._prediction.options
    other = dataclasses.replace(options, behaviours=flipped(options.behaviours, name))
    plans = plan, spmdsim.Plan(predict_program(plan._prediction.program, other))
    as_stated, otherwise = (spmdsim.compare(each, dump=seen) for each in plans)
    if as_stated.collectives_agree and otherwise.collectives_agree:
        raise Undecided("The behaviour makes no difference to this program.")
    if not (as_stated.collectives_agree or otherwise.collectives_agree):
        raise Undecided(f"XLA does something new. {as_stated}")
    return has(options.behaviours, name) == as_stated.collectives_agree


def main() -> int:
    platforms = sorted({probe.platform for probe in PROBES.values()})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--platform", choices=platforms, default="cpu", help="the back end whose probes are run")
    platform = parser.parse_args().platform
    spmdsim.force_host_devices(DEVICES)
    stated, measured = for_version(jax.__version__)
    print(f"jax {jax.__version__}" + ("" if measured else f", not yet measured, against {stated.version}"))
    surprises = 0
    with spmdsim.xla.reusing():
        for name in (name for name, probe in PROBES.items() if probe.platform == platform):
            try:
                found = xla_has(name)
                answer, remark = "yes" if found else "no", "" if found == has(stated, name) else "versions.py differs"
            except Undecided as reason:
                answer, remark = "?", reason
            print(f"  {name:40} {answer:4} {remark}".rstrip(), flush=True)
            surprises += bool(remark)
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
