"""One small program for each decision, with the answer written out. None of these compiles anything."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from propagation_kit import NEW, OLD, annotate, made, module, names, ops, propagate, shardy_programs

import spmdsim
from spmdsim.compiler.propagation import ops_with_rule, repropagate, rule_of
from spmdsim.ir import Value
from spmdsim.ir.read import parse
from spmdsim.ir.write import generic_text, to_text

lower, free = shardy_programs.lower, shardy_programs.free
X, Y, XY = '[{"x"}, {}]', '[{"y"}, {}]', '[{"x"}, {"y"}]'
ADD = "%0 = stablehlo.add %a, %b : $T\nreturn %0 : $T"


@pytest.fixture(scope="module")
def m():
    return shardy_programs.On(x=2, y=4)


def results(annotated):
    main = annotated.module.main
    return [repr(Value(v.type, None, sharding)) for v, sharding in zip(main.body.returns, main.result_shardings)]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (X, '[{}, {"y"}]', "f32[16@x,16@y]"),
        (X, Y, "f32[16,16]"),
        (X, '[{"x", "y"}, {}]', "f32[16@(x,y),16]"),
        ('[{"y":(1)2}, {}]', Y, "f32[16@y,16]"),
        (X, '[{}, {"x"}]', "f32[16@x,16]"),
        (Y, '[{}, {"x", "y"}]', "f32[16,16@(x,y)]"),
        ('[{"x"}p1, {}]', '[{}, {"x"}p0]', "f32[16,16@x]"),
        ('[{"x"}p1, {}]', '[{"y"}p2, {}]', "f32[16@x,16]"),
    ],
)
def test_what_a_sum_takes_from_its_operands(a, b, expected):
    assert made(annotate(module([a, b], ADD), OLD), "add") == [expected]


def test_an_axis_marked_replicated_is_never_added():
    annotated = annotate(module([XY, '[{?}, {?}], replicated={"y"}'], ADD))
    assert repr(annotated.module.main.body.args[1]) == "f32[16@x,16]"


@pytest.mark.parametrize(("way", "forward", "backward"), [("FORWARD", 1, 0), ("BACKWARD", 0, 1), ("NONE", 0, 0)])
def test_a_barrier_lets_shardings_through_one_way(way, forward, backward):
    body = f"""%0 = stablehlo.sine %a : $T
        %1 = sdy.propagation_barrier %0 allowed_direction={way} : $T
        %2 = stablehlo.cosine %1 : $T
        return %2 : $T"""
    annotated = annotate(module(['[{"x"}, {?}]'], body, ['[{?}, {"y"}]']))
    assert made(annotated, "sine") == [f"f32[16@x,16{'@y' * backward}]"]
    assert made(annotated, "cosine") == [f"f32[16{'@x' * forward},16@y]"]


def test_a_group_shards_values_that_no_op_links():
    body = """%0 = stablehlo.sine %a : $T
        %1 = stablehlo.constant dense<1.0> : $T
        sdy.sharding_group %0 group_id=7 : $T
        sdy.sharding_group %1 group_id=7 : $T
        return %1 : $T"""
    annotated = annotate(module([XY], body))
    assert results(annotated) == ["f32[16@x,16@y]"]
    assert names(annotated) == ["constant", "broadcast_in_dim"]
    assert "tied" in [cause.kind for cause in annotated.causes.chain(annotated.module.main.body.returns[0], "y")]


def test_a_bias_decides_a_matmul_before_its_operand_does_and_the_causes_say_so(m):
    annotated = annotate(lower(lambda a, w, c: a @ w + c, m.arg((16, 8), "x"), free(8, 16), m.arg((16, 16), None, "x")))
    (dot,) = ops(annotated, "dot_general")
    assert repr(dot.result) == "f32[16,16@x]"
    through, origin = annotated.causes.chain(dot.result, "x")
    assert (through.kind, through.op.name, origin.kind, origin.index, origin.name) == (
        "across",
        "add",
        "argument",
        2,
        "c",
    )
    (lost,) = annotated.causes.conflicts(dot.result)
    assert (lost.op, lost.dim, lost.reason) == (dot, 0, "the axis already splits another dimension")
    assert annotated.causes.chain(dot.result, "y") == ()


def test_a_constraint_is_the_cause_at_its_own_line(m):
    def f(a):
        return jnp.sin(m.pin(a.T, "y"))

    annotated = annotate(lower(f, free(8, 16)))
    *_, origin = annotated.causes.chain(annotated.module.main.body.args[0], "y")
    assert origin.kind == "constraint"
    assert f.__code__.co_firstlineno + 1 in [frame.line for frame in origin.source.stack]


def test_a_constant_carries_no_sharding_between_its_users_unless_it_is_transposed(m):
    def use(change):
        def f(a, b):
            mask = change(lax.broadcasted_iota(jnp.float32, (16, 16), 0))
            return a * mask, b * mask

        return results(annotate(lower(f, m.arg((16, 16), "x"), free(16, 16))))[1]

    assert (use(lambda v: v), use(jnp.transpose)) == ("f32[16,16]", "f32[16@x,16]")


def test_a_callee_is_sharded_apart_at_each_call(m):
    helper = jax.jit(jnp.sin)
    annotated = annotate(lower(lambda a, b: (helper(a), helper(b)), m.arg((16, 8), "x"), m.arg((16, 8), "y")))
    assert made(annotated, "sine") == ["f32[16@x,8]", "f32[16@y,8]"]


def test_a_call_that_is_not_inlined_gets_its_operands_resharded():
    call = '%0 = func.call @f(%a) {mhlo.frontend_attributes = {inlineable = "false"}} : ($T) -> $T\nreturn %0 : $T'
    callee = """func.func private @f(%v: tensor<16x16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y"}, {}]>})
        -> tensor<16x16xf32> { %0 = stablehlo.sine %v : tensor<16x16xf32>  return %0 : tensor<16x16xf32> }"""
    text = module([X], call)[:-1] + callee + "}"
    annotated = annotate(text, OLD)
    assert names(annotated) == ["sdy.reshard", "sdy.named_computation"]
    assert (made(annotated, "sdy.reshard"), results(annotated)) == (["f32[16@y,16]"], ["f32[16@y,16]"])
    assert "sdy.named_computation" in to_text(annotated.module)
    assert not annotated.caveats
    assert "not inlined" in annotate(text, NEW).caveats[0].message


def test_folds_stop_at_a_call(m):
    assert names(annotate(lower(lambda a: a.T.T + a, m.arg((16, 8), "x")))) == ["add"]
    assert names(annotate(lower(lambda a: jax.jit(jnp.transpose)(a.T), m.arg((16, 8), "x")))) == ["transpose"] * 2


def test_folded_constants_have_the_right_numbers(m):
    table = np.arange(-64, 64, dtype=np.int32)

    def f(a):
        with jax.ensure_compile_time_eval():
            big, small = jnp.asarray(table), jnp.asarray(table[:4])
        half = lax.div(lax.rev(lax.mul(big, big), [0]), lax.full_like(big, -2))
        return a + lax.reshape(half, (16, 8)), lax.rem(lax.sub(small, lax.full_like(small, 1)), lax.full_like(small, 7))

    annotated = annotate(lower(f, m.arg((16, 8), "x", dtype=jnp.int32)))
    assert names(annotated) == ["constant", "add", "constant"]
    big, small = (op.attrs.value.array() for op in ops(annotated, "constant"))
    np.testing.assert_array_equal(big, -(table[::-1] ** 2 // 2).reshape(16, 8))
    np.testing.assert_array_equal(small, [-2, -1, 0, -6])


def test_a_result_drops_the_sub_axes_that_values_inside_keep(m):
    annotated = annotate(lower(lambda a: a.reshape(2, 8), m.arg((16,), "y")))
    assert (made(annotated, "reshape"), results(annotated)) == (["f32[2@y:(1)2,8@y:(2)2]"], ["f32[2,8]"])


def test_a_concatenation_along_a_sharded_dimension_is_settled_on_another(m):
    annotated = annotate(lower(lambda a, b: jnp.concatenate([a, b]), m.arg((16, 8), "y"), m.arg((16, 8), "y", "x")))
    (joined,) = ops(annotated, "concatenate")
    assert repr(joined.result) == "f32[32,8@(x,y)]"
    assert annotated.causes.chain(joined.result, "y")[-1].kind == "argument"


def test_a_dot_keeps_its_operands_rows_and_is_resharded_after(m):
    annotated = annotate(lower(lambda a, b: m.pin(a @ b, "y"), m.arg((16, 16), "x", "y"), m.arg((16, 4), "y")))
    assert made(annotated, "dot_general") == ["f32[16@x,4]"]
    assert made(annotated, "sdy.reshard") == ["f32[16@y,4]"] * 2


def test_where_the_releases_differ(m):
    def both(f, name, arg):
        return [made(annotate(lower(f, arg), known), name)[0] for known in (OLD, NEW)]

    assert both(lax.erf, "chlo.erf", m.arg((16,), "x")) == ["f32[16]", "f32[16@x]"]
    assert both(lambda a: a.reshape(3, 8), "reshape", m.arg((8, 3), "x")) == ["f32[3,8]", "f32[3@x,8]"]
    ranked = module(['[{"x"}p1, {}]', '[{}, {"x"}p0]'], ADD)
    assert [made(annotate(ranked, known), "add") for known in (OLD, NEW)] == [["f32[16,16@x]"], ["f32[16@x,16]"]]
    shift = lower(lambda a: m.pin(lax.pad(a, 0.0, [(-1, 1, 0), (0, 0, 0)])[1:], None, "x"), m.arg((8, 8), "x"))
    assert [made(annotate(shift, known), "pad") for known in (OLD, NEW)] == [["f32[8@x,8]"], ["f32[8,8@x]"]]
    uneven = lower(lambda a: m.pin(a, "y"), free(6))
    assert [results(annotate(uneven, known)) for known in (OLD, NEW)] == [["f32[6]"], ["f32[6@y:(1)2]"]]


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_programs_for_accelerators_propagate(m, platform):
    def f(a, key):
        noise = jax.random.normal(key, a.shape)
        return jnp.cumsum(a + noise, 1), jnp.linalg.cholesky(a), jnp.linalg.qr(a)[0], lax.approx_max_k(a, 2)[0]

    traced = jax.jit(f).trace(m.arg((8, 8, 8), "y"), jax.eval_shape(jax.random.key, 0))
    annotated = annotate(traced.lower(lowering_platforms=(platform,)))
    assert results(annotated) == ["f32[8@y,8,8]"] * 3 + ["f32[8@y,8,2]"]
    assert not annotated.caveats
    assert to_text(annotated.module)


def test_a_rule_written_on_an_op_is_honoured_and_an_op_without_one_is_a_wall():
    call = "%0 = stablehlo.custom_call @mine(%a) {} : ($T) -> $T\nreturn %0 : $T"
    rule = (
        "{sdy.sharding_rule = #sdy.op_sharding_rule<([i, j])->([j, i]) {i=16, j=16} blocked_propagation={j}, custom>}"
    )
    assert results(annotate(module([XY], call))) == ["f32[16,16]"]
    annotated = annotate(module([XY], call.replace("{}", rule)))
    assert results(annotated) == ["f32[16,16@x]"]
    assert str(rule_of(ops(annotated)[0], OLD)) == "[i, j] -> [j, i]"


def test_an_op_that_we_do_not_know_is_a_caveat():
    annotated = annotate(module([XY, XY], "%0 = chlo.broadcast_add %a, %b : ($T, $T) -> $T\nreturn %0 : $T"))
    assert "no sharding rule for chlo.broadcast_add" in annotated.caveats[0].message
    assert {"dot_general", "while", "@Qr", "chlo.top_k"} <= set(ops_with_rule())


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(spmdsim.Error, match="calls itself"):
        annotate(module([X], "%0 = func.call @main(%a) : ($T) -> $T\nreturn %0 : $T"))


def test_a_long_chain_needs_no_deep_recursion():
    chain = "\n".join(f"%{i + 1} = stablehlo.sine %{i} : $T" for i in range(3000))
    body = f"%0 = stablehlo.iota dim = 0 : $T\n{chain}\n%r = stablehlo.add %a, %3000 : $T\nreturn %r : $T"
    assert set(made(annotate(module([XY], body)), "sine")) == {"f32[16@x,16@y]"}


@pytest.mark.parametrize("given", [[Y, ""], ["", XY], ["[{?}, {?}]", X], ["", ""]])
def test_solving_again_with_other_shardings_equals_starting_with_them(given):
    body = f"%0 = sdy.sharding_constraint %b <@mesh, {Y}> : $T\n%1 = stablehlo.add %a, %0 : $T\nreturn %1 : $T"
    fresh = parse(module(given, body))
    again = repropagate(annotate(module([X, ""], body), NEW), [v.sharding for v in fresh.main.body.args], [None])
    assert generic_text(again.module) == generic_text(propagate(fresh, NEW).module)


@pytest.mark.parametrize(("before", "after"), [("[{}, {}]", "y"), (XY, "y"), ('[{"y"}, {"x"}]', "y")])
def test_a_value_made_unreduced_still_adds_up(before, after):
    body = f"""%0 = sdy.sharding_constraint %a <@mesh, [{{"x"}}, {{}}], unreduced={{"{after}"}}> : $T
        %1 = stablehlo.add %0, %0 : $T
        %2 = sdy.sharding_constraint %1 <@mesh, [{{"x"}}, {{}}], unreduced={{"{after}"}}> : $T
        return %2 : $T"""
    plan, a = spmdsim.predict(module([before], body, [X])), np.arange(256, dtype=np.float32).reshape(16, 16)
    np.testing.assert_array_equal(jax.tree.leaves(plan.run(a))[0], 2 * a)
    assert plan.collectives[-1].kind == "all_reduce"


def test_a_sum_that_is_left_partly_unreduced_is_finished_over_the_other_axes():
    body = """%0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ($T, $T) -> $T
        %1 = sdy.sharding_constraint %0 <@mesh, [{}, {}], unreduced={"x"}> : $T
        return %1 : $T"""
    plan = spmdsim.predict(module(['[{}, {"x", "y"}]', '[{"x", "y"}, {}]'], body, ["[{}, {}]"]))
    a = np.arange(256, dtype=np.float32).reshape(16, 16) % 5
    assert [c.axes for c in plan.collectives] == [("y",), ("x",)]
    np.testing.assert_array_equal(jax.tree.leaves(plan.run(a, a))[0], a @ a)
