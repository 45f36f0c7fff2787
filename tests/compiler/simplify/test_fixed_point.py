"""The algebraic simplifier visits only the ops around which something has changed. That must be all that matter."""

import dataclasses

import pytest
from programs import written
from programs.generate import drawn

import spmdsim
from spmdsim.compiler import pipelines
from spmdsim.compiler.passes import Compilation, GraphPass
from spmdsim.compiler.simplify.algebraic import simplify_algebra


@pytest.mark.parametrize("case", [*written("models", "science"), *drawn(range(5))], ids=lambda case: case.name)
def test_one_more_sweep_over_every_op_finds_nothing(case, monkeypatch):
    missed = []

    def sweep_everything(graph, compilation):
        before = len(graph.journal)
        simplify_algebra.run(graph, Compilation(compilation.options))  # A new one has seen no op yet.
        missed.append(graph.journal[before:])

    check, gpu = GraphPass("check", "", sweep_everything), pipelines.GPU
    first, simplify, *rest = gpu.after_partitioning
    checked = dataclasses.replace(
        gpu, before_propagation=(*gpu.before_propagation, check), after_partitioning=(first, simplify, check, *rest)
    )
    monkeypatch.setitem(pipelines.PIPELINES, "gpu", checked)
    spmdsim.predict(case.lower("gpu")[0]).optimized()
    assert missed == [[], []]
