"""`plan.run` and `plan.trace` end to end, with both engines."""

import itertools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from runtime_kit import module, sample

import spmdsim
from spmdsim.analysis.collectives import collectives
from spmdsim.ir.read import parse
from spmdsim.records.reason import WRITTEN_BY_USER


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("x", "y"))


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


@pytest.fixture
def busy(mesh):
    """A function that needs every kind of collective that XLA has on CPU, and its arguments."""

    def f(a, b):
        def scatter(block):
            return lax.psum_scatter(block, "y", scatter_dimension=1, tiled=True)

        def step(c, _):
            return lax.with_sharding_constraint(jnp.roll(c, 1, 0), NamedSharding(mesh, P("x", "y"))), None

        turned = lax.with_sharding_constraint(b, NamedSharding(mesh, P(None, "y")))
        whole = lax.with_sharding_constraint(a, NamedSharding(mesh, P()))
        scattered = jax.shard_map(scatter, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"))(a)
        return {"product": a @ b, "others": (turned, whole, scattered, lax.scan(step, a, length=3)[0])}

    return f, (put(mesh, sample((8, 16)), "x", "y"), put(mesh, sample((16, 8), seed=1), "y"))


@pytest.mark.parametrize("engine", ["threads", "pjrt"])
def test_results_are_left_on_their_devices(busy, engine):
    f, args = busy
    plan = spmdsim.predict(f, *args)
    got = plan.run(*args, engine=engine)
    same(got, jax.jit(f)(*args))
    assert jax.tree.map(lambda x: x.sharding, got) == plan.out_shardings
    assert plan.verify(engine=engine)


def test_arguments_may_lie_anywhere(busy, mesh):
    f, (a, b) = busy
    plan = spmdsim.predict(f, a, b)
    same(plan.run(np.asarray(a), put(mesh, b, None, "x")), plan.run(a, b))


def test_the_partitioned_text_stands_alone(busy, mesh):
    f, args = busy
    plan = spmdsim.predict(f, *args)

    def shards(arrays):
        by_device = [{shard.device: np.asarray(shard.data) for shard in x.addressable_shards} for x in arrays]
        return [[own[device] for own in by_device] for device in mesh.devices.flat]

    np.testing.assert_equal(spmdsim.execute(plan.partitioned, shards(args)), shards(jax.tree.leaves(plan.run(*args))))
    assert collectives(parse(plan.partitioned), None) == plan.collectives
    assert len(plan.collectives.counts()) == 5

    options = jax.extend.backend.get_compile_options(
        1, 8, np.arange(8).reshape(1, 8), env_options_overrides={"xla_disable_hlo_passes": "spmd-partitioner"}
    )
    program = mesh.devices.flat[0].client.compile_and_load(plan.partitioned, list(mesh.devices.flat), options)
    by_xla = program.execute_sharded(list(args)).disassemble_into_single_device_arrays()
    same([[np.asarray(x) for x in own] for own in zip(*by_xla)], shards(jax.tree.leaves(plan.run(*args))))


def test_our_channel_ids_are_not_the_programs_own(busy):
    f, args = busy
    ids = {True: set(), False: set()}
    for c in spmdsim.predict(f, *args).collectives:
        ids[c.why.rule == WRITTEN_BY_USER].add(c._op.attrs.channel_handle.handle)
    assert ids[True] == {1}
    assert min(ids[False]) > 1


def test_the_trace_is_what_the_collectives_say(busy):
    f, args = busy
    plan = spmdsim.predict(f, *args)
    trace = plan.trace(*args, keep_arrays=True)
    for device, transfers in enumerate(trace.transfers):
        expected = []
        for c in plan.collectives:
            if c.kind == "collective_permute":
                receivers = tuple(to for source, to in c.groups if source == device != to)
            else:
                receivers = tuple(d for group in c.groups if device in group for d in group if d != device)
            expected += [(c.kind, receivers, c.bytes, c.source)] * c.count * bool(receivers)
        assert sorted(((t.kind, t.receivers, t.bytes, t.source) for t in transfers), key=str) == sorted(
            expected, key=str
        )
    assert trace.traffic().sum(1).tolist() == pytest.approx(trace.bytes_sent)
    for spans in trace.spans:
        assert all(a.start <= a.start + a.waited <= a.end <= b.start for a, b in itertools.pairwise(spans))
        assert all(span.op in trace.exchanges for span in spans if span.waited)
    gather = next(by_device for op, by_device in trace.exchanges.items() if op.name == "all_gather")
    assert all(np.isin(exchange.operands[0], exchange.results[0]).all() for exchange in gather.values())


def test_without_devices_the_threads_run_all_the_same():
    sharding = NamedSharding(AbstractMesh((40,), ("x",), axis_types=(AxisType.Auto,)), P("x"))
    plan = spmdsim.predict(lambda x: jnp.roll(x, 1), jax.ShapeDtypeStruct((80,), np.int32, sharding=sharding))
    got = plan.run(np.arange(80))
    assert isinstance(got, np.ndarray)
    assert got.tolist() == np.roll(np.arange(80), 1).tolist()
    with pytest.raises(spmdsim.InputError, match="needs 40 devices"):
        plan.run(np.arange(80), engine="pjrt")
    with pytest.raises(spmdsim.InputError, match="no engine 'gpu'"):
        plan.run(np.arange(80), engine="gpu")


def test_a_mesh_in_an_unusual_order():
    mesh = Mesh(np.array(jax.devices())[[9, 2, 7, 4]], "x")
    x = put(mesh, np.arange(8, dtype=np.int32), "x")
    plan = spmdsim.predict(lambda x: jnp.roll(x, 3), x)
    for engine in ("threads", "pjrt"):
        same(plan.run(x, engine=engine), jnp.roll(x, 3))


@pytest.mark.parametrize("engine", ["threads", "pjrt"])
def test_a_program_with_replicas_and_partitions(engine):
    sharded = '{sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}'
    body = """%r = stablehlo.reverse %x, dims = [0] : <4xi32>
      %0 = "stablehlo.all_reduce"(%r) ({ ^bb0(%a: <i32>, %b: <i32>):
          %s = stablehlo.add %a, %b : <i32>
          stablehlo.return %s : <i32>
        }) {replica_groups = dense<[[0, 2], [1, -1]]> : <2x2xi64>} : (<4xi32>) -> <4xi32>
      %z = stablehlo.constant dense<0> : <i32>
      %1 = stablehlo.reduce(%0 init: %z) applies stablehlo.add across dimensions = [0] : (<4xi32>, <i32>) -> <i32>
      return %0, %1 : <4xi32>, <i32>"""
    text = module(f"%x: <4xi32> {sharded}", body, 'sdy.mesh @mesh = <["x"=2]>')
    plan = spmdsim.predict(text.replace("module", "module attributes {mhlo.num_replicas = 3, mhlo.num_partitions = 2}"))
    x = sample((3, 4), np.int32)
    expected = np.stack([x[0] + x[2], x[1], x[0] + x[2]])[:, ::-1]
    same(plan.run(x, engine=engine), (expected, expected.sum(1, np.int32)))
    assert plan.verify(engine=engine)
    with pytest.raises(spmdsim.InputError, match="leading axis"):
        plan.run(x[0])


def test_pmap():
    f, x = jax.pmap(lambda v: v / lax.psum(v, "i") + lax.axis_index("i"), "i"), sample((4, 3))
    plan = spmdsim.predict(f, x)
    same(plan.run(x), f(x))
    assert plan.verify()


def test_partly_manual_and_nested_regions(mesh):
    def inner(block):
        return block + lax.ppermute(block, "y", [(0, 1), (1, 2)]) * lax.axis_index("y")

    def outer(block):
        nested = jax.shard_map(inner, in_specs=P(None, "y"), out_specs=P(None, "y"), axis_names={"y"})(block)
        return lax.psum(nested - block.sum(1, keepdims=True), "x")

    f = jax.jit(jax.shard_map(outer, mesh=mesh, in_specs=P("x"), out_specs=P(), axis_names={"x"}))
    x = put(mesh, sample((4, 8)), "x", "y")
    plan, blocks = spmdsim.predict(f, x), np.asarray(x).reshape(2, 2, 4, 2)
    moved = np.roll(blocks, 1, 2) * np.float32([0, 1, 2, 0])[:, None]
    same(plan.run(x), (blocks + moved - blocks.sum((2, 3), keepdims=True)).sum(0).reshape(2, 8))
    assert plan.verify()


def test_a_manual_region_over_an_axis_of_size_one():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(4, 1), ("x", "y"))
    f = jax.shard_map(
        lambda v: lax.ppermute(v, "y", [(0, 0)]), mesh=mesh, in_specs=P("y"), out_specs=P("y"), axis_names={"y"}
    )
    assert spmdsim.predict(f, put(mesh, sample(8), "x")).verify()


def test_unreduced_results_and_arguments():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    a, b = put(mesh, sample((4, 6)), "x", "y"), put(mesh, sample((6, 4)), "y")
    with jax.set_mesh(mesh):
        product = spmdsim.predict(lambda a, b: jnp.dot(a, b, out_sharding=P("x", None, unreduced={"y"})), a, b)
        parts = product.run(a, b)
        total = spmdsim.predict(lambda c: jax.reshard(c + c, P("x")), parts)
    assert not product.collectives
    same(total.run(parts), 2 * np.asarray(a) @ np.asarray(b))
    assert all([product.verify(), total.verify(), total.verify(parts)])


def test_ragged_all_to_all():
    def exchange(x):
        me = lax.axis_index("x")
        sizes = jnp.array([1, 2])
        return lax.ragged_all_to_all(
            x, -jnp.ones(4, int), jnp.array([0, 1]), sizes, sizes * me, sizes[me].repeat(2), axis_name="x"
        )

    mesh = Mesh(jax.devices()[:2], "x")
    x = put(mesh, np.arange(6, dtype=np.int32), "x")
    plan = spmdsim.predict(jax.shard_map(exchange, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False), x)
    assert plan.run(x).tolist() == [0, 3, -1, -1, 1, 2, 4, 5]
    assert plan.trace(x).bytes_sent == (8, 4)
    assert plan.verify()


@pytest.mark.parametrize("engine", ["threads", "pjrt"])
def test_callbacks_run_once_or_once_for_each_device_of_a_manual_region(mesh, engine, capsys):
    seen = []

    def f(x):
        jax.debug.print("total {}", x.sum())
        jax.shard_map(
            lambda v: jax.debug.callback(seen.append, v.sum()), mesh=mesh, in_specs=P(("x", "y")), out_specs=None
        )(x)
        return jax.pure_callback(np.flip, x, x) + io_callback(lambda: np.int32(100), jax.ShapeDtypeStruct((), np.int32))

    x = put(mesh, np.arange(8, dtype=np.int32), "y")
    plan = spmdsim.predict(f, x)
    assert plan.run(x, engine=engine).tolist() == list(range(107, 99, -1))
    assert (capsys.readouterr().out, sorted(map(int, seen))) == ("total 28\n", list(range(8)))
    assert plan.verify(x, engine=engine)
    assert capsys.readouterr().out == "total 28\n"


@pytest.mark.parametrize("engine", ["threads", "pjrt"])
def test_ordered_effects(engine, capsys):
    def f(x):
        jax.debug.print("first {}", x, ordered=True)
        jax.debug.print("second", ordered=True)
        return -x

    assert spmdsim.predict(f, 3).run(3, engine=engine) == -3
    assert capsys.readouterr().out == "first 3\nsecond\n"


def test_a_saved_module_skips_prints_and_refuses_callbacks_with_results():
    printing = spmdsim.predict(jax.jit(lambda x: (jax.debug.print("{}", x), -x)[1]).lower(1).as_text())
    assert printing.run(4) == -4
    with pytest.raises(spmdsim.UnsupportedError, match="does not hold Python functions"):
        spmdsim.predict(jax.jit(lambda x: jax.pure_callback(abs, x, x)).lower(1).as_text()).run(1)
    with pytest.raises(spmdsim.RunError, match="failed on device 0: ZeroDivisionError"):
        spmdsim.predict(lambda x: jax.pure_callback(lambda _: 1 // 0, x, x), 1).run(1)


def test_lapack_runs_on_each_threads_own_device(mesh):
    root = sample((2, 3, 3))
    x = put(mesh, root @ root.mT + np.eye(3, dtype=np.float32), "x")
    same(spmdsim.predict(jnp.linalg.cholesky, x).run(x), np.linalg.cholesky(np.asarray(x)))


WORKER = """
import sys, jax, numpy as np, spmdsim
from jax.sharding import Mesh, NamedSharding, PartitionSpec
spmdsim.force_host_devices(2)
address, me = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address)
whole = np.arange(8, dtype=np.int32)
x = jax.make_array_from_callback((8,), NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x")), whole.__getitem__)
got = spmdsim.predict(lambda x: jax.numpy.roll(x, 1) + x.sum(), x).run(x, engine="pjrt")
print("shards", [shard.data.tolist() for shard in got.addressable_shards])
"""


def test_pjrt_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = ([sys.executable, "-c", WORKER, address, str(i)] for i in range(2))
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert "shards [[35, 28], [29, 30]]" in outputs[0]
    assert "shards [[31, 32], [33, 34]]" in outputs[1]
