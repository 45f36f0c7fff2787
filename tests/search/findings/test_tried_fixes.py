"""Every fix that is called tried is applied, and the real XLA confirms it."""

import jax
import jax.extend.backend
import numpy as np
import pytest
from jax.interpreters import mlir
from jaxlib import xla_client
from programs import SMALL, written

import spmdsim
from spmdsim.ir import write
from spmdsim.search.findings import machine
from spmdsim.search.findings.context import CheckContext
from spmdsim.search.findings.trials import Trials
from spmdsim.search.findings.verdicts import verdicts
from spmdsim.xla.worker import _left_open


def memory_in_xla(text, count):
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text)
        main = next(op for op in module.body if op.operation.name == "func.func")
        options = jax.extend.backend.get_compile_options(1, count, np.arange(count)[None])
        build = options.executable_build_options
        build.allow_spmd_sharding_propagation_to_parameters = _left_open(main, "arg_attrs", len(main.type.inputs))
        build.allow_spmd_sharding_propagation_to_output = _left_open(main, "res_attrs", len(main.type.results))
        devices = xla_client.DeviceList(tuple(jax.devices()[:count]))
        used = devices[0].client.compile_and_load(module, devices, options).get_compiled_memory_stats()
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def confirm(plan, fixed, arrays):
    texts = [write.to_text(each.program.module) for each in (plan._prediction, fixed)]
    old, new = (spmdsim.observe(text).collectives for text in texts)
    before, after = old.total_bytes, new.total_bytes
    assert after == spmdsim.Plan(fixed).collectives.total_bytes
    if after >= before:  # A small collective takes as long whatever its size.
        before, after = (sum(c.runs for c in each) for each in (old, new))
    if after >= before:
        before, after = (memory_in_xla(text, fixed.program.module.partitions) for text in texts)
    assert after < before
    flat = [arrays[slot.leaf] for slot in fixed.program.convention.slots]
    assert spmdsim.compare(texts[1], *flat)
    old, new = (jax.tree.leaves(spmdsim.predict(text).run(*flat)) for text in texts)
    for right, got in zip(old, new, strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("family", "least"), [*zip(SMALL, (1, 2, 0, 5), strict=True)])
def test_xla_confirms_the_saving_and_gives_the_same_numbers(family, least):
    confirmed = 0
    for case in written(family):
        lowered, arrays = case.lower()
        plan = spmdsim.predict(lowered)
        given, (_, placement) = plan._prediction, machine(plan._prediction)
        for verdict in verdicts(CheckContext(given, frozenset(), placement.target), Trials(given, placement)):
            if verdict.outcome.after:
                confirm(plan, verdict.outcome.after, jax.tree.leaves(arrays()))
                confirmed += 1
    assert confirmed >= least
