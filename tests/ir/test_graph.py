"""Editing a function as a graph."""

import numpy as np

import spmdsim
from spmdsim.ir.copier import Copier
from spmdsim.ir.evaluate import Scalars
from spmdsim.ir.graph import Graph, made_by
from spmdsim.ir.read import parse
from spmdsim.ir.write import to_text

LOOP = """func.func @main(%a: tensor<i32>) -> tensor<i32> {
  %0 = stablehlo.negate %a : tensor<i32>
  %1 = stablehlo.negate %0 : tensor<i32>
  %2 = stablehlo.while(%i = %a) : tensor<i32> cond {
    %c = stablehlo.constant dense<20> : tensor<i32>
    %p = stablehlo.compare LT, %i, %c : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %p : tensor<i1>
  } do {
    %n = stablehlo.negate %1 : tensor<i32>
    %s = stablehlo.subtract %i, %n : tensor<i32>
    stablehlo.return %s : tensor<i32>
  }
  return %2 : tensor<i32>
}"""


def cancel_negations(body):
    graph = Graph(body)
    for op in graph.named("negate"):
        if op in graph and (inner := made_by(op.operands[0], "negate")):
            graph.replace(op.result, inner.operands[0])
    graph.close()


def test_a_replacement_reaches_into_loops_and_takes_dead_ops_with_it_but_no_pattern_crosses_one():
    module = parse(LOOP)
    cancel_negations(module.main.body)
    assert [op.name for op in module.walk()] == ["while", "constant", "compare", "negate", "subtract"]
    assert spmdsim.execute(to_text(module), [[np.int32(3)]]) == [[21]]


def test_editing_a_copy_leaves_the_original():
    module = parse(LOOP)
    before = to_text(module)
    cancel_negations(Copier().block(module.main.body))
    assert to_text(module) == before


def test_an_index_is_evaluated_for_every_device():
    module = parse("""func.func @main(%a: tensor<ui32>) -> (tensor<ui32>, tensor<ui32>, tensor<ui32>) {
      %id = stablehlo.partition_id : tensor<ui32>
      %c = stablehlo.constant dense<3> : tensor<ui32>
      %0 = stablehlo.remainder %id, %c : tensor<ui32>
      %1 = stablehlo.multiply %c, %c : tensor<ui32>
      %2 = stablehlo.add %0, %a : tensor<ui32>
      return %0, %1, %2 : tensor<ui32>, tensor<ui32>, tensor<ui32>
    }""")
    scalars, (varying, fixed, data) = Scalars(5), module.main.body.returns
    assert scalars.of(varying).tolist() == [0, 1, 2, 0, 1]
    assert (scalars.constant(varying), scalars.constant(fixed), scalars.of(data)) == (None, 9, None)
