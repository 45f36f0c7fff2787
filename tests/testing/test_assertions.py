import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from xla_kit import hlo

import spmdsim
from spmdsim import testing


def on(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("x", "y")), jax.P(*spec))


def arg(shape, *spec):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=on(*spec))


def reductions(x):
    return x.sum(0), x.max(1), x.min(1)


@pytest.mark.parametrize("of", ["xla", "prediction"])
def test_counts_and_budgets(of):
    x = arg((8, 8), "x", "y")
    testing.assert_no_collectives(jnp.sin, x, of=of)
    testing.assert_collectives(reductions, x, counts={("all_reduce", "y"): 2, "all-reduce": 1}, of=of)
    testing.assert_bytes_at_most(reductions, x, budget=56, of=of)
    with pytest.raises(AssertionError, match=r"(?s)Expected no collectives.*test_assertions.py:\d+\n +reduce"):
        testing.assert_no_collectives(reductions, x, of=of)
    with pytest.raises(AssertionError, match="Expected 0 all_reduce over x, found 1"):
        testing.assert_collectives(reductions, x, counts={("all_reduce", "y"): 2}, of=of)
    with pytest.raises(AssertionError, match="sends 6 B more than the budget of 50 B"):
        testing.assert_bytes_at_most(reductions, x, budget="0.05 kB", of=of)


@pytest.mark.parametrize("of", ["xla", "prediction"])
def test_last_resort(of):
    def move(*spec):
        return lambda x: jax.lax.with_sharding_constraint(x + 1, on(*spec))

    testing.assert_no_last_resort(move(), arg((16, 16), "x"), of=of)
    with pytest.raises(AssertionError, match=r"(?s)last resort.*all_gather f32\[16,16\] over x"):
        testing.assert_no_last_resort(move(None, "y"), arg((16, 16), "x"), of=of)


def test_agreement_with_xla():
    write = jax.jit(lambda x, i: jax.lax.dynamic_update_slice(x, jnp.ones(1), (i,)), in_shardings=(on("y"), None))
    testing.assert_agrees_with_xla(write, np.zeros(16, np.float32), 15)
    with pytest.raises(AssertionError, match="XLA computes wrong numbers"):
        testing.assert_agrees_with_xla(write, np.zeros(16, np.float32), 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": {"allgather": 1}}, "No collective is called"),
        ({"counts": {("all_gather", "data"): 0}}, "no axis 'data'"),
        ({"counts": {}, "python": "python3"}, "for observing XLA"),
        ({"counts": {}, "axis": 0}, "no option 'axis'"),
    ],
)
def test_a_mistaken_assertion_does_not_pass(options, message):
    with pytest.raises(spmdsim.Error, match=message):
        testing.assert_collectives(spmdsim.predict(jnp.sin, arg((8,), "x")), **options)


def test_two_snapshots_of_one_test_need_names(tmp_path):
    checks, plan = testing.Checks(tmp_path, "test_a", update=True), spmdsim.predict(jnp.sum, arg((8,), "x"))
    checks.assert_snapshot(plan)
    checks.assert_snapshot(plan, name="again")
    with pytest.raises(spmdsim.Error, match="own name"):
        checks.assert_snapshot(plan)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["test_a.again.spmd", "test_a.spmd"]


def test_a_mesh_of_the_only_device_proves_nothing(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    x = jax.device_put(np.ones(8), jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P("x")))
    for of in ("xla", "prediction"):
        with pytest.raises(spmdsim.InputError, match="--spmd-devices"):
            testing.assert_no_collectives(jnp.sum, x, of=of)


BOTH = pytest.mark.parametrize("of", ["xla", "prediction"])


@BOTH
def test_a_program_on_one_device_gets_a_warning(of):
    with pytest.warns(UserWarning, match="one device") as warned:
        testing.assert_no_collectives(jnp.sum, np.ones(8), of=of)
    assert warned[0].filename == __file__


@BOTH
def test_captured_arrays_count(of):
    x = jax.device_put(np.ones(8), on("x"))
    testing.assert_collectives(functools.partial(jax.jit(jnp.sum), x), counts={"all_reduce": 1}, of=of)
    with pytest.raises(spmdsim.InputError, match="Pass it as an argument"):
        testing.assert_no_collectives(jax.jit(lambda: x.sum()), of=of)


@BOTH
def test_arguments_are_not_ignored(of):
    lowered = jax.jit(jnp.sum).lower(arg((8,)))
    for program in lowered, spmdsim.predict(lowered):
        with pytest.raises(spmdsim.InputError, match="other shardings than you gave"):
            testing.assert_no_collectives(program, arg((8,), "x"), of=of)
        with pytest.raises(spmdsim.InputError, match="has shape"):
            testing.assert_no_collectives(program, arg((16,)), of=of)


@pytest.mark.parametrize("options", [{}, {"of": "prediction"}, {"of": "prediction", "stage": "final"}], ids=str)
def test_a_budget_counts_the_trips_that_an_argument_fixes(options):
    def turns(a, n):
        return jax.lax.fori_loop(0, 2 * n, lambda _, a: jnp.roll(a, 1), a)

    with pytest.raises(AssertionError, match="sends 1 B more than the budget of 399 B"):
        testing.assert_bytes_at_most(turns, arg((8,), "y"), 50, budget=399, **options)
    n = jax.ShapeDtypeStruct((), "int32")
    unknown = functools.partial(testing.assert_bytes_at_most, turns, arg((8,), "y"), n, budget=40, **options)
    line = f"test_assertions.py:{turns.__code__.co_firstlineno + 1}"
    for trips in None, {"elsewhere.py:1": 1}:
        with pytest.raises(AssertionError, match=f'(?s)Inconclusive.*trips={{"{line}"'):
            unknown(trips=trips)
    unknown(trips=10)
    with pytest.raises(AssertionError, match="sends 4 B more"):
        unknown(trips={line: 11})
    with pytest.raises(spmdsim.InputError, match="from 1 up"):
        unknown(trips=0)


def test_what_could_not_decide_does_not_pass():
    testing.assert_no_collectives(hlo(""))
    with pytest.raises(AssertionError, match=r"Inconclusive.*cut short"):
        testing.assert_no_collectives(hlo("")[:-2])
    with pytest.raises(AssertionError, match=r"Inconclusive.*excerpt"):
        testing.assert_no_collectives("%n = f32[4,8] negate(%p)")
    with pytest.raises(AssertionError, match="inconclusive"):
        testing.assert_agrees_with_xla(lambda x: x * np.nan, arg((8,), "x"))


def test_a_snapshot_records_its_platform_and_an_older_one_passes(tmp_path):
    check = functools.partial(testing.assert_snapshot, jnp.sum, arg((8,), "x"), path=tmp_path / "a", of="prediction")
    check(platform="gpu", update=True)
    text = (tmp_path / "a").read_text()
    assert "platform: gpu\n" in text
    with pytest.raises(AssertionError, match="something else"):
        check()
    (tmp_path / "a").write_text(text.replace("platform: gpu\n", ""))
    assert check(update=True) is False
    with pytest.raises(AssertionError, match="something else"):
        check(platform="gpu")
