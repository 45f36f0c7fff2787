"""Loops, branches, manual regions and unreduced values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from partition_kit import On, before, predict, without_xla

import spmdsim
from spmdsim.records.reason import WRITTEN_BY_USER

XY = On(x=2, y=4)


def shard_map(f, ins, outs, axes=("x", "y")):
    return jax.shard_map(f, mesh=XY.mesh, in_specs=ins, out_specs=outs, axis_names=set(axes))


def test_a_reshard_in_a_loop_runs_on_every_trip():
    plan = XY.plan(lambda a: lax.fori_loop(0, 3, lambda _, c: XY.pin(XY.pin(c, "x").T, "x"), a), XY.arg((8, 8), "x"))
    assert [(c.kind, c.count) for c in plan.collectives] == [("all_to_all", 3)]


def test_a_body_shares_no_reshard_with_the_code_around_it():
    def f(a, w):
        return lax.fori_loop(0, 2, lambda _, c: c @ w, a @ w @ w)

    plan = XY.plan(f, XY.arg((64, 8), ("x", "y")), XY.arg((8, 8), ("x", "y")))
    assert [(c.kind, c.count) for c in plan.collectives] == [("all_gather", 1), ("all_gather", 2)]


def test_all_devices_agree_on_a_branch_and_on_when_to_stop():
    a = XY.arg((8,), "y")
    assert XY.moves(lambda a: lax.cond(a.sum() > 0, jnp.sin, jnp.cos, a), a) == ["all_reduce f32[] y"]
    assert XY.moves(lambda a: lax.while_loop(lambda c: c.max() < 9, lambda c: c + 4, a), a) == ["all_reduce f32[] y"]


def test_a_manual_region_reshards_its_operands_and_keeps_the_users_collectives():
    f = shard_map(lambda a: lax.psum(a, "x"), P(None, "x"), P())
    moved, summed = XY.plan(f, XY.arg((8, 8), "x")).collectives
    assert (moved.kind, moved.why.op) == ("all_to_all", "sdy.manual_computation")
    assert (summed.kind, summed.axes, summed.why.rule) == ("all_reduce", ("x",), WRITTEN_BY_USER)


def test_the_other_axes_of_a_partly_manual_region_are_partitioned():
    f = shard_map(lambda a: lax.psum(a, "x") - lax.pmax(a.sum(1, keepdims=True), "x"), P("x"), P(), ["x"])
    moves = XY.moves(f, XY.arg((8, 8), "x", "y"))
    assert sorted(moves) == ["all_reduce f32[4,1] x", "all_reduce f32[4,2] x", "all_reduce f32[4] y"]


def test_manual_regions_nest():
    inner = jax.shard_map(lambda a: lax.psum(a, "y"), in_specs=P(None, "y"), out_specs=P(), axis_names={"y"})
    f = shard_map(lambda a: inner(a * 2), P("x"), P("x"), ["x"])
    assert XY.moves(f, XY.arg((8, 8), "x", "y")) == ["all_reduce f32[4,2] y"]


def test_the_users_equal_collectives_are_merged_but_not_the_partitioners():
    twice = shard_map(lambda a: lax.psum(a * 2, "x") + lax.psum(2 * a, "x") + lax.pmax(a * 2, "x"), P("x"), P())
    assert XY.moves(twice, XY.arg((8,), "x")) == ["all_reduce f32[4] x"] * 2
    assert XY.moves(lambda a: a.sum() + a.sum(), XY.arg((8,), "x")) == ["all_reduce f32[] x"] * 2


def explicit(**axes):
    sizes = tuple(axes.values())
    return Mesh(np.array(jax.devices()[: np.prod(sizes)]).reshape(sizes), tuple(axes), (AxisType.Explicit,) * len(axes))


@without_xla("XLA permutes across the unreduced axis.", when=before("0.12.1"))
def test_resharding_an_unreduced_value_keeps_its_parts_apart():
    mesh = explicit(x=2, u=2, y=2)
    a, b = (jax.ShapeDtypeStruct((8, 8), np.float32, sharding=NamedSharding(mesh, s)) for s in (P("x", "u"), P("u")))

    def f(a, b):
        parts = jnp.einsum("ik,kj->ij", a, b, out_sharding=P("x", None, unreduced={"u"}))
        return jax.sharding.reshard(jax.sharding.reshard(parts, P("y", None, unreduced={"u"})), P("y"))

    with jax.set_mesh(mesh):
        assert [c.kind for c in XY.plan(f, a, b).collectives] == ["collective_permute", "all_reduce"]


def test_an_unreduced_product_is_summed_only_where_that_is_asked_for():
    mesh = explicit(x=4)
    a, b = (jax.ShapeDtypeStruct((8, 8), np.float32, sharding=NamedSharding(mesh, s)) for s in (P(None, "x"), P("x")))

    def f(a, b):
        first, second = (jnp.einsum("ik,kj->ij", a * n, b, out_sharding=P(unreduced={"x"})) for n in (1, 2))
        return jax.sharding.reshard(first + second, P())

    with jax.set_mesh(mesh):
        assert XY.moves(f, a, b) == ["all_reduce f32[8,8] x"]


@without_xla("XLA's numbers are wrong.", when=before("0.12.1"))
def test_the_parts_of_a_table_gradient_left_unreduced_add_up():
    mesh = explicit(data=2, model=4)

    def loss(table, ids, weights):
        table = jax.sharding.reshard(table, P("model", None, reduced={"data"}))
        return (table.at[ids].get(out_sharding=P("data", "model", None)) * weights).sum()

    ids, weights = np.arange(32, dtype=np.int32).reshape(4, 8) % 16, np.ones((4, 8, 8), "f")
    with jax.set_mesh(mesh):
        args = jax.device_put((np.zeros((16, 8), "f"), ids, weights), (P("model"), *[P("data", "model")] * 2))
        plan = predict(jax.grad(loss), *args)
    assert (np.asarray(plan.run(*args)) == 2).all()


@without_xla("XLA's numbers are wrong.")
@pytest.mark.parametrize(("rows", "summed"), [('{"x"}', "{}"), ("{}", '{"x"}')], ids=["no sum is cut", "another axis"])
def test_a_product_is_unreduced_even_along_an_axis_that_does_not_cut_its_sum(rows, summed):
    plan = predict(f"""
    sdy.mesh @m = <["x"=2, "u"=2]>
    func.func @main(%a: tensor<4x4xf32> {{sdy.sharding = #sdy.sharding<@m, [{rows}, {summed}]>}},
                    %b: tensor<4x4xf32> {{sdy.sharding = #sdy.sharding<@m, [{summed}, {{}}]>}}) -> tensor<4x4xf32> {{
      %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]
          : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
      %1 = sdy.sharding_constraint %0 <@m, [{{"x"}}, {{}}], unreduced={{"u"}}> : tensor<4x4xf32>
      %2 = sdy.sharding_constraint %1 <@m, [{{"x"}}, {{}}]> : tensor<4x4xf32>
      return %2 : tensor<4x4xf32>
    }}""")
    a = np.arange(16, dtype="f").reshape(4, 4)
    assert np.array_equal(plan.run(a, a), a @ a)
    assert "wrong numbers" in str(plan.caveats) and not spmdsim.compare(plan)  # jax 0.12.2 aborts.


@pytest.mark.parametrize(("second", "gathers"), [(P(("y", "z"), None, None), 1), (P("z", "y", None), 2)])
def test_partly_manual_ops_share_a_reshard_only_if_their_results_list_the_devices_alike(second, gathers):
    on = On(x=2, y=2, z=2)

    def body(a):
        wide, tall = lax.broadcast(a, (4, 6)), lax.broadcast(a, (8, 2))
        return lax.with_sharding_constraint(wide, P("y", "z", None)), lax.with_sharding_constraint(tall, second)

    f = jax.shard_map(body, mesh=on.mesh, in_specs=P("x"), out_specs=P(None, None, "x"), axis_names={"x"})
    assert on.moves(f, on.arg((16,), ("x", "y"))) == ["all_gather f32[8] y"] * gathers


def test_a_sort_in_a_partly_manual_region_moves_no_operand_that_nothing_reads():
    f = shard_map(lambda keys, unread: lax.sort((keys, unread), num_keys=1)[0], P("x"), P("x"), axes=("x",))
    moves = XY.moves(f, XY.arg((8, 8), "x", "y"), XY.arg((8, 8), "x", "y", dtype=np.int32))
    assert moves == ["all_to_all f32[1,8] y", "all_to_all f32[4,2] y"]


def test_the_gradient_of_a_max_pool_stays_cut_in_a_partly_manual_region():
    f = shard_map(lambda a: lax.reduce_window(a, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID"), P("x"), P("x"), ("x",))
    assert XY.moves(jax.grad(lambda a: jnp.sum(f(a) ** 2)), XY.arg((4, 16), "x", "y")) == []


def test_the_gradient_of_a_max_pool_stays_cut_on_explicit_axes():
    mesh = Mesh(XY.mesh.devices, ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    a = jax.ShapeDtypeStruct((4, 16), np.float32, sharding=NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        f = jax.grad(lambda a: jnp.sum(lax.reduce_window(a, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID") ** 2))
        assert XY.moves(f, a) == []


def test_a_sum_counts_its_initial_value_once_in_a_partly_manual_region():
    f = shard_map(lambda a: lax.reduce(a, 5.0, lambda p, q: p + q, (1,)), P("x"), P("x"), ("x",))
    values = np.ones((4, 16), np.float32)
    np.testing.assert_array_equal(predict(f, XY.arg((4, 16), "x", "y")).run(values), [21] * 4)
