"""Users, edges, dead code and twins in ordinary blocks."""

from spmdsim.ir.dataflow import edges, has_effect, remove_dead_code, users
from spmdsim.ir.read import parse
from spmdsim.ir.twins import meaning

LOOP = """func.func @main(%a: tensor<i32>, %b: tensor<i32>) -> tensor<i32> {
  %0 = stablehlo.add %a, %b : tensor<i32>
  %1 = stablehlo.add %b, %a : tensor<i32>
  %2 = stablehlo.subtract %b, %a : tensor<i32>
  %3 = stablehlo.subtract %a, %b : tensor<i32>
  %4 = stablehlo.while(%i = %a) : tensor<i32> cond {
    %p = stablehlo.compare LT, %i, %0 : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %p : tensor<i1>
  } do {
    %dead = stablehlo.negate %1 : tensor<i32>
    stablehlo.custom_call @log(%2) {has_side_effect = true} : (tensor<i32>) -> ()
    %next = stablehlo.multiply %i, %i : tensor<i32>
    stablehlo.return %next : tensor<i32>
  }
  return %b : tensor<i32>
}"""


def test_users_are_listed_for_each_operand_inside_loops_too():
    body = parse(LOOP).main.body
    (condition, step), found = body.ops[-1].regions, users(body)
    assert found[body.ops[0].result] == condition.ops
    assert found[step.args[0]] == [step.ops[-1]] * 2
    assert found[step.ops[-1].result] == [None]


def test_a_carry_is_one_edge():
    loop = parse(LOOP).main.body.ops[-1]
    condition, step = loop.regions
    assert list(edges(loop)) == [((loop.operands[0], *step.returns), (loop.result, *condition.args, *step.args))]


def test_an_unused_loop_stays_for_its_effect_and_what_only_its_dead_code_read_goes():
    body = parse(LOOP).main.body
    assert has_effect(body.ops[-1])
    remove_dead_code(body)
    assert [op.name for op in body.walk()] == ["add", "subtract", "while", "compare", "custom_call", "multiply"]


def test_only_commutative_ops_are_twins_with_their_operands_swapped():
    keys = [meaning(op, op.operands) for op in parse(LOOP).main.body.ops]
    assert keys[0] == keys[1]
    assert keys[2] != keys[3]
