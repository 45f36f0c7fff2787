"""A block sees the target's cluster, and its arrays behave as they would there."""

import contextlib
import copy
import itertools
import pickle
import queue
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import mesh_utils, multihost_utils
from jax.experimental import pallas as pl

import spmdsim

AUTO = jax.sharding.AxisType.Auto
HUGE = 1 << 18  # A square of f32 with this side has 256 GiB.
GIB = 1 << 30


def dry(devices=32, target="h100", quiet=True, **options):
    return spmdsim.watch(dry_run=True, target=target, devices=devices, quiet=quiet, **options)


def on(*spec, **axes):
    axes = axes or {"a": jax.device_count()}
    return jax.NamedSharding(jax.make_mesh(tuple(axes.values()), tuple(axes), (AUTO,) * len(axes)), P(*spec))


def huge(*spec, dtype=jnp.float32):
    return jnp.ones((HUGE, HUGE), dtype, device=on(*spec))


@pytest.mark.parametrize(
    ("target", "devices", "platform", "kind", "hosts"),
    [
        ("h100", 256, "gpu", "NVIDIA H100 80GB HBM3", 32),
        ("gb200", 144, "gpu", "NVIDIA GB200", 36),
        ("mi350", 16, "gpu", "AMD Instinct MI350X", 2),
        ("tpu-v5e", 8, "tpu", "TPU v5 lite", 1),
        ("tpu-v5e", 64, "tpu", "TPU v5 lite", 16),
        ("tpu-v5p", 128, "tpu", "TPU v5p", 32),
        ("tpu-7x", 128, "tpu", "TPU7x", 16),
    ],
)
def test_the_block_sees_the_target(target, devices, platform, kind, hosts):
    with dry(devices, target):
        jax.distributed.initialize("nowhere.invalid:1", hosts, 0, cluster_detection_method="deactivate")
        assert (jax.default_backend(), jax.devices(platform)[-1].device_kind) == (platform, kind)
        assert (jax.device_count(), jax.process_count(), jax.process_index()) == (devices, hosts, 0)
        assert jax.local_devices() == jax.devices()[: devices // hosts] and isinstance(jax.devices()[0], jax.Device)
        assert (
            len(set(mesh_utils.create_device_mesh((devices // 4, 4), allow_split_physical_axes=True).flat)) == devices
        )
        assert jax.devices("cpu")[0].platform == "cpu"
        if platform == "tpu" and hosts > 1:
            assert {tuple(device.coords) for device in jax.local_devices()} == {
                (0, 0, 0),
                (1, 0, 0),
                (0, 1, 0),
                (1, 1, 0),
            }
    assert (jax.default_backend(), jax.device_count(), jax.process_count()) == ("cpu", 16, 1)


def test_nothing_stays_patched():
    import builtins
    import os
    import sys

    def state():
        modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "jax"]
        owners = [*modules, builtins, os, np.lib.format, jax.Device, jax._src.interpreters.pxla.MeshComputation]
        return {(id(o), name): value for o in owners for name, value in vars(o).items() if callable(value)}

    x = jax.device_put(np.arange(16.0), on("a"))
    with dry():  # It imports what the next one will.
        jnp.ones(3) + 1
    before, finders, environment = state(), list(sys.meta_path), dict(os.environ)
    with dry():
        jax.set_mesh(on().mesh)
        assert float(jax.jit(jnp.sum)(np.ones(3))) == 3
    after = state()
    assert [key for key, value in before.items() if after[key] is not value] == []
    assert set(os.environ.items()) == set(environment.items())
    assert sys.meta_path == finders and jax.sharding.get_mesh().empty
    assert float(jnp.sum(x)) == 120 and type(x + 1) is type(x)


def test_a_jax_that_lacks_a_name_is_refused_and_left_as_it_was(monkeypatch):
    monkeypatch.delattr(jax._src.interpreters.pxla, "_cached_compilation")
    with pytest.raises(spmdsim.UnsupportedError, match=r"jax lacks .*_cached_compilation"), dry():
        pytest.fail("It went on.")
    assert jax.default_backend() == "cpu"


def test_batches_and_messages_between_hosts():
    with dry(32):
        rows = on("a")
        batch = jax.make_array_from_process_local_data(rows, np.arange(16).reshape(8, 2))
        assert batch.shape == (32, 2) and not batch.is_fully_addressable and int(batch.sum()) == 4 * 120
        assert [shard.data.tolist() for shard in batch.addressable_shards] == [[[i, i + 1]] for i in range(0, 16, 2)]
        pieces = [jax.device_put(np.full((1, 2), i), device) for i, device in enumerate(jax.local_devices())]
        assert int(jax.make_array_from_single_device_arrays((32, 2), rows, pieces).max()) == 7
        keys = jax.make_array_from_callback((32,), rows, lambda index: jax.random.split(jax.random.key(0), 32)[index])
        assert keys.sharding == rows
        multihost_utils.sync_global_devices("here")
        assert multihost_utils.broadcast_one_to_all(7) == 7
        assert multihost_utils.process_allgather(np.arange(2)).tolist() == [[0, 1]] * 4
        spread = multihost_utils.host_local_array_to_global_array(np.arange(8), rows.mesh, P("a"))
        back = multihost_utils.global_array_to_host_local_array(2 * spread, rows.mesh, P("a"))
        assert spread.shape == (32,) and back.tolist() == [*range(0, 16, 2)]
        sums = jax.pmap(lambda x: lax.psum(x, "i") + lax.axis_index("i"), "i")(np.ones(8, "int32"))
        assert sums.tolist() == [*range(32, 40)]


def test_what_only_a_cluster_refuses_passes_and_is_named(capsys):
    with dry(64, "tpu-v5p", quiet=False):
        rows = on("a", a=8, b=8)
        assert np.asarray(jax.jit(lambda x: x + 1, in_shardings=rows)(np.ones(8))).sum() == 16
    said = [line for line in capsys.readouterr().out.splitlines() if "would fail at test_dry_run.py:" in line]
    assert ["torus" in said[0], "NumPy array" in said[1], "other hosts hold" in said[2]] == [True] * 3


def small_things():
    key = jax.random.fold_in(jax.random.key(3), 1)
    x = jax.device_put(jax.random.normal(key, (16, 16)), on("a"))
    counter = jax.new_ref(jnp.zeros(()))
    jax.jit(lambda: jax.ref.set(counter, ..., counter[...] + 2))()
    halves = jax.shard_map(lambda x: lax.pmean(x, "a"), mesh=on().mesh, in_specs=P("a"), out_specs=P())(x)
    loop = lax.while_loop(lambda n: n < 100, lambda n: 3 * n, 1)
    gradient = jax.grad(lambda x: jnp.tanh(x @ x.T).sum())(x)
    inverse = jnp.linalg.inv(np.array([[2.0, 1.0], [1.0, 3.0]]))
    others = jax.random.permutation(key, 9), pickle.loads(pickle.dumps(x[0])), copy.deepcopy(x)[1], counter[...]
    return [np.asarray(each) for each in (x, halves, loop, gradient, inverse, *others)]


@pytest.mark.parametrize("target", ["h100", "tpu-v5e"])
def test_small_computations_give_the_real_numbers(target):
    with dry(16, target):
        found = small_things()
    for ours, real in zip(found, small_things(), strict=True):
        np.testing.assert_allclose(ours, real, rtol=1e-3, atol=1e-4)


def test_callbacks_of_a_small_program_run(capsys):
    with dry():
        jax.jit(lambda x: jax.debug.print("x is {}", x, ordered=True))(5)
        assert jax.pure_callback(np.square, jax.ShapeDtypeStruct((), "float32"), 3.0) == 9
    assert "x is 5" in capsys.readouterr().out


def test_results_have_the_shardings_that_xla_gives():
    def results():
        x = jax.device_put(np.ones((2048, 2048), "f"), on("x", "y", x=4, y=4))
        keys = jax.device_put(jax.random.split(jax.random.key(0), 4), on("x", x=4, y=4))
        step = jax.jit(lambda x, w, keys: (x.T, x.sum(0), x @ w, x.sum(), jax.vmap(jax.random.split)(keys)))
        return [(each.sharding.spec, each.committed) for each in (*step(x, np.ones((2048, 8), "f"), keys), x + 1, x[1])]

    with dry(16):
        ours = results()
    assert ours == results()


def test_placeholders_go_through_eager_ops_transfers_and_donation():
    with dry(256) as plans:
        x = jax.random.normal(jax.random.key(0), (HUGE, HUGE), jnp.bfloat16)
        x = jax.device_put(x.astype(jnp.int4).astype(jnp.float32), on("a"))
        assert (x.T * 2).sharding.spec == P(None, "a") and x.addressable_data(0).shape == (HUGE // 256, HUGE)

        @partial(jax.jit, donate_argnums=0)
        def step(x, count):
            return x * x.mean(), count + 1, x.var()

        assert step.lower(x, 0).cost_analysis()["flops"] > HUGE**2
        compiled = step.lower(x, 0).compile()
        y, count, loss = compiled(x, 41)
        assert x.is_deleted() and (int(count), float(loss), f"{loss:.1f}", loss.item()) == (42, 1, "1.0", 1)
        with pytest.raises(RuntimeError, match="deleted"):
            x + 1
        stats = compiled.memory_analysis()
        assert (stats.alias_size_in_bytes, compiled.output_shardings[0].spec) == (GIB, P("a"))
        assert compiled.cost_analysis()["flops"] > HUGE**2 / 256 and np.array(y, "float64").shape == y.shape
    assert stats.peak_memory_in_bytes == plans[0].cost("h100").peak_memory and plans[0].name == "step"
    with pytest.raises(spmdsim.UnsupportedError, match="placeholder"):
        np.asarray(y)


def test_checks_on_placeholders_let_the_script_go_on():
    with dry():
        x = huge("a")
        assert jnp.isfinite(x).all() and not jnp.isnan(x).any() and not jnp.isinf(x).any() and jnp.isnan(x).sum() == 0
        is_finite, tokens = jax.jit(lambda x: (jnp.isfinite(x @ x).all(), x.argmax(0)[:4]))(x)
        assert is_finite and not any((tokens == end).any() for end in (0, 1, 2))
        assert np.isfinite(float(1 / x[0, :4].std()))


def test_a_flag_of_finiteness_holds_through_stacks_loops_and_branches():
    @jax.jit
    def checks(x):
        stacked = jnp.stack([jnp.isfinite(x).all(), jnp.isfinite(x @ x).all()]).all()
        carried = lax.fori_loop(0, 4, lambda i, ok: ok & jnp.isfinite(x * i).all(), True)
        return stacked, carried, lax.cond(stacked, lambda: 0, lambda: 1), lax.switch(stacked + 1, [lambda: 7] * 3)

    with dry():
        assert [each.item() for each in checks(huge("a"))] == [True, True, 0, 7]


def test_a_compiled_program_can_be_exported_printed_and_serialized():
    from jax.experimental.serialize_executable import serialize

    with dry():
        step, x = jax.jit(lambda x: x.sum(0)), huge("a")
        compiled = step.lower(x).compile()
        assert "all_reduce" in compiled.runtime_executable().hlo_modules()[0].to_string()
        assert serialize(compiled)[1] == compiled.in_tree and jax.export.export(step)(x).platforms == ("cuda",)


def test_a_callback_is_not_asked_for_large_shards():
    asked = []

    def read(index):
        asked.append(index)
        return np.broadcast_to(np.float16(0), (HUGE, HUGE))[index] + 1

    with dry():
        assert jax.make_array_from_callback((HUGE, HUGE), on("a"), read).dtype == np.float16
    assert asked == [(slice(0, 1), slice(0, 1))]


@pytest.mark.filterwarnings("ignore:A large amount of constants")
def test_weights_that_a_jit_closes_over_are_priced():
    with dry(1) as plans:
        w = jnp.ones((1 << 15, 1 << 15))
        jax.jit(lambda x: x @ w)(np.ones((8, 1 << 15), "f"))
    assert plans[0].cost("h100").flops == pytest.approx(2 * 8 * (1 << 30), rel=0.01)


def test_kernels_are_lowered_for_the_target():
    def double(x, out):
        out[...] = 2 * x[...]

    with dry(8) as plans:
        q = jnp.ones((8, 8192, 32, 128), jnp.bfloat16, device=on("a"))
        jax.jit(partial(jax.nn.dot_product_attention, implementation="cudnn"))(q, q, q)
    assert "__cudnn$fmha" in plans[0].partitioned
    with dry(1, "tpu-v5e") as plans:
        x = jnp.ones((1024, 1024))
        assert jax.jit(lambda x: pl.pallas_call(double, x)(x))(x).shape == x.shape
    assert "tpu_custom_call" in plans[0].partitioned


def test_memory_counts_what_is_kept_alive_and_the_answer_comes_first(capsys):
    def peak(keep):
        with dry(64, quiet=False) as plans:
            whole = jax.jit(lambda: jnp.ones((HUGE, HUGE)))()
            x, average = jax.device_put(whole, on("a")), huge("a") if keep else None
            parked = jax.device_put(x, on("a").with_memory_kind("pinned_host"))
            del whole

            @partial(jax.jit, donate_argnums=0)
            def step(x):
                return x - x.mean(0)

            step(x), average, parked
        return plans[0].cost("h100").peak_memory

    assert peak(keep=True) - peak(keep=False) == 4 * GIB
    lines = capsys.readouterr().out.strip().splitlines()
    assert "64 × h100 in 8 hosts" in lines[0] and lines[1].startswith("The step is step, called at test_dry_run.py")
    assert "% the script's other arrays" in " ".join(" ".join(lines[4:6]).split())
    other = lines[lines.index("Other programs:") + 1]
    assert "<lambda>" in other and "DOES NOT FIT" in other


def test_a_mesh_is_priced_where_its_devices_are():
    def placement(order):
        with dry(16) as plans:
            mesh = jax.sharding.Mesh(order(np.array(jax.devices())), ("data", "model"))
            jax.jit(lambda x: x.sum(0))(jnp.ones((8, 1 << 26), device=jax.NamedSharding(mesh, P("model"))))
        return str(plans[0].cost("h100").placement)

    assert placement(lambda _: mesh_utils.create_hybrid_device_mesh((1, 8), (2, 1))).endswith("model=8 on node")
    assert "model=8 on network and " in placement(lambda devices: devices.reshape(8, 2).T)


def test_it_ends_in_the_last_loop_and_not_in_those_before(capsys):
    @jax.jit
    def evaluate(w):
        return w.sum()

    @jax.jit
    def accumulate(total, w):
        return total + w

    @jax.jit
    def update(w, total):
        return w - total / 300

    with dry(quiet=False) as plans:
        w = huge("a")
        for _ in range(1200):
            evaluate(w)
        while True:
            total = jnp.zeros_like(w)
            for _ in range(300):
                total = accumulate(total, w)
            w = update(w, total)
    assert [plan.name for plan in plans] == ["accumulate", "update", "evaluate"]
    said = capsys.readouterr().out
    assert "settled into a loop" in said and "updates no state" not in said


def test_an_evaluation_is_not_the_step_however_long_it_takes(monkeypatch, capsys):
    from spmdsim.watching.dry_run import settling

    monkeypatch.setattr(settling, "_PATIENCE", [settling.Patience(0, 20, 20, 60)])
    evaluate, train = jax.jit(lambda w: w.sum()), jax.jit(lambda w, momentum: (w - momentum, momentum + w))
    with dry(quiet=False) as plans:
        w, moments = huge("a"), [huge("a") for _ in range(2)]
        for _ in range(3):
            for _ in range(25):  # The moments say that training is to come.
                evaluate(w)
            w, moments[0] = train(w, moments[0])
    assert [len(plan.collectives) for plan in plans] == [0, 1] and ", 25 times a step: " in capsys.readouterr().out
    with dry(quiet=False):
        w = huge("a")
        while True:
            evaluate(w)
    assert capsys.readouterr().out.count("That loop updates no state") == 1


def test_what_is_no_step_does_not_pass_for_one(capsys):
    def opening(body):
        with contextlib.suppress(ZeroDivisionError), dry(quiet=False):
            body(jax.jit(lambda key: jax.random.normal(key, (HUGE, 4096)), out_shardings=on("a"))(jax.random.key(0)))
        return " ".join(capsys.readouterr().out.strip().splitlines()[1:3])

    assert opening(lambda w: None).startswith("The script reached no step.")
    assert opening(lambda w: w.T @ w).startswith("No step is under jax.jit")
    assert opening(lambda w: (jax.jit(lambda w: w.T @ w)(w), 1 / 0)).startswith("The script failed, perhaps before")
    assert "only 1 of the devices" in opening(lambda w: jax.jit(lambda x: x @ x)(jnp.ones((1 << 15, 1 << 15))))


def test_a_script_that_waits_or_spells_out_placeholders_is_stopped(monkeypatch, capsys):
    from spmdsim.watching.dry_run import stalls

    with monkeypatch.context() as patch:
        patch.setattr(stalls, "_SECONDS", 0.5)
        patch.setattr(stalls, "_BUSY", 0.3)
        patch.setattr(stalls.Stalls, "_has_help", lambda self: False)  # Other tests may have left a process.
        with dry(quiet=False):
            threading.Event().wait(30)
    assert "which had done nothing but wait" in capsys.readouterr().out
    assert stalls._filled() > 1 << 20
    monkeypatch.setattr(stalls, "_filled", partial(next, itertools.count(step=GIB)))
    with dry(quiet=False):
        np.asarray(huge("a"))
        threading.Event().wait(30)
    assert "which was copying 256 GiB of placeholders" in capsys.readouterr().out


def test_a_loop_that_fills_the_memory_or_leaves_it_alone_is_waited_for(monkeypatch):
    from spmdsim.watching.dry_run import settling

    monkeypatch.setattr(settling, "_PATIENCE", [settling.Patience(0, 20, 20, 60)])
    make, tick = jax.jit(lambda like: like + 1), jax.jit(lambda count: count + 1)
    with dry() as plans:
        layers = [jnp.ones((1024, 1024))]
        layers += [make(layers[0]) for _ in range(60)]
        ticks = [tick(0) for _ in range(60)]
    assert (len(layers), len(ticks)) == (61, 60) and plans[0].memory.argument_bytes == 4 << 20


@pytest.mark.parametrize("is_dry", [False, True])
def test_until_ends_a_block_that_waits_for_another_thread(is_dry):
    results, step = queue.Queue(), jax.jit(lambda x: x.sum())
    with dry(until="<lambda>") if is_dry else spmdsim.watch(until="<lambda>", quiet=True) as plans:

        def work():
            with contextlib.suppress(SystemExit):
                results.put(step(jax.device_put(np.ones(32), on("a"))))

        threading.Thread(target=work).start()
        results.get(timeout=30)
    assert plans[0].collectives.counts() == {"all_reduce": 1}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"devices": 8}, "dry_run=True"),
        ({"dry_run": True, "devices": 0}, "positive whole number"),
        ({"dry_run": True, "devices": 1 << 30}, "limit"),
        ({"dry_run": True, "target": "h100", "platform": "tpu"}, "Leave out the platform"),
        ({"dry_run": True, "target": "tpu-v5e:4x4", "devices": 24}, "whole slices"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(spmdsim.Error, match=said), spmdsim.watch(**options):
        pytest.fail("It went on.")
