"""The one-line notation: reading it, and what it is predicted to do."""

import json
import random
import re
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdsim
from spmdsim.cli.main import main
from spmdsim.teach import explain
from spmdsim.teach.notation import is_notation, read

MESH = "x=2,y=4"
MATMUL = "A[I@x,J@y] * B[J@y,K] -> C[I@x,K]"
CASES = {
    MATMUL: ["all_reduce over y"],
    "A[I@x,J] * B[J,K@y] -> C[I@x,K@y]": [],
    "A[I@y,J] * B[J@y,K] -> C[I@y,K]": ["all_gather over y"],
    "A[I@y,J] * B[J,K@y] -> C[K,I@y]": ["all_gather over y"],
    "Q[B@x,H@y,S,D] * K[B@x,H@y,T,D] -> O[B@x,H@y,S,T]": [],
    "A[I@x,J] -> A[I,J@x]": ["all_to_all over x"],
    "A[I@x,J@y] -> S[J@y]": ["all_reduce over x"],
    "A[I@(x,y)] * B[I@(x,y)] -> S[]": ["all_reduce over x,y"],
    "A[I@x] * B[K@y] -> C[K@y,I@x]": [],
}
COPIED = [r"$\text{A}[I_{XY}] \cdot_I B[I_X] \to C[]$", "ReduceScatter_{X,I}(A[I, J<sub>Y</sub>] {U_X})"]


def named(explanation):
    return [f"{c.kind} over {','.join(c.axes)}" for c in explanation.collectives]


def small(text):
    return {dim.label: 8 for term in read(text, MESH).operands for dim in term.dims}


@pytest.mark.parametrize("text", CASES)
def test_a_line_means_what_the_same_einsum_means_in_jax(text):
    explanation, statement = explain(text, MESH, sizes=small(text)), read(text, MESH, small(text))
    assert named(explanation) == CASES[text]
    mesh = AbstractMesh((2, 4), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    terms = (*statement.operands, statement.result)
    *inputs, output = ("".join(term.names) for term in terms)
    *given, wanted = (NamedSharding(mesh, P(*(dim.axes or None for dim in term.dims))) for term in terms)
    subscripts = f"{','.join(inputs)}->{output}"
    structs = [jax.ShapeDtypeStruct(t.shape, jnp.float32, sharding=s) for t, s in zip(terms, given)]
    in_jax = spmdsim.predict(jax.jit(lambda *arrays: jnp.einsum(subscripts, *arrays), out_shardings=wanted), *structs)
    assert not spmdsim.diff(explanation.plan, in_jax)
    arrays = [np.random.default_rng(0).integers(-3, 4, t.shape).astype(np.float32) for t in statement.operands]
    np.testing.assert_array_equal(jax.tree.leaves(explanation.plan.run(*arrays))[0], np.einsum(subscripts, *arrays))


def test_a_chain_is_multiplied_from_the_left():
    chain = explain("X[B,D] * U[D,F@y] * V[F@y,E] -> Y[E,B]", MESH, sizes="B=2,D=3,F=4,E=5", dtype="i32")
    x, u, v = (np.arange(a * b, dtype=np.int32).reshape(a, b) for a, b in [(2, 3), (3, 4), (4, 5)])
    assert named(chain) == ["all_reduce over y"]
    np.testing.assert_array_equal(jax.tree.leaves(chain.plan.run(x, u, v))[0], (x @ u @ v).T)


@pytest.mark.parametrize(
    ("text", "subscripts"),
    [
        ("X[B,D] * U[D,F@y] * V[F@y,D] -> Y[B,D]", "bd,df,fe->be"),
        ("X[B,D] * U[D,F] * V[F,D] * W[D,F] * Z[F,D] -> Y[B,D]", "bd,df,fe,eg,gh->bh"),
        ("X[B,D] * U[D,F] * V[F,G] * W[G,D] -> Y[B,D]", "bd,df,fg,ge->be"),
        ("X[E,B,D] * U[E,D,F] * V[E,F,D] -> Y[E,B,D]", "ebd,edf,efg->ebg"),
        ("Q[B,T,H] * K[B,S,H] * V[B,S,H] -> O[B,T,H]", "bth,bsh,bsg->btg"),
        ("A[B,N,H] *_{N,H} U[N,H,D] *_D V[D,N,H] -> C[B,N,H]", "bnh,nhd,dmg->bmg"),
        ("X[B,D] * G[D] * W[D,F] -> Y[B,F]", "bd,d,df->bf"),
        ("X[B,D] * W[D,F] * G[D] -> Y[B,F]", "bd,df,d->bf"),
        ("X[B,D] * U[D,F] * V[F,D]", "bd,df,fe->be"),
        ("int32[4,4@y] @ int32[4@y,4] @ int32[4,2] -> int32[4,2]", "ab,bc,cd->ad"),
    ],
)
def test_a_chain_of_matmuls_is_a_chain_and_prints_as_it_is_read(text, subscripts):
    labels = {dim.label for term in read(text, MESH).operands for dim in term.dims}
    sizes = {label: 4 for label in labels if not label.isdigit()}
    statement, rng = read(text, MESH, sizes), np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, term.shape, np.int32) for term in statement.operands]
    line = explain(text, MESH, sizes=sizes, dtype="i32")
    np.testing.assert_array_equal(line.plan.run(*arrays), np.einsum(subscripts, *arrays))
    assert not sizes or read(str(statement), MESH, sizes).terms == statement.terms


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("M[P_XY, Q] ·_Q N[Q, R] → O[P_XY, R]", "M[P@(x,y),Q] * N[Q,R] -> O[P@(x,y),R]"),
        (
            r"$$\mathbf{M}[P, Q_{YX}] \cdot_\text{LOCAL} N_\text{up}[Q_{YX}] \to O[P] \{\ U_{XY} \}$$",
            "M[P,Q@(y,x)] * N_up[Q@(y,x)] -> O[P]{U:(x,y)}",
        ),
        ("M[P_X] \to M[P]", "M[P@x] -> M[P]"),
        (r"\[ \text{int8[P_{X,Y}]} \rightarrow \text{int8[P]} \]", "int8[P@(x,y)] -> int8[P]"),
        (
            r"3. O\[P<sub>X</sub>\] {U.Y} = M[P<sub>X</sub>, Q<sub>Y</sub>] \*<sub>Q</sub> N[Q_Y] *(wait for it)*",
            "M[P@x,Q@y] * N[Q@y] -> O[P@x]{U:y}",
        ),
        ("O[PX] {UY} = M[PX, QY] *Q N[QY]", "M[P@x,Q@y] * N[Q@y] -> O[P@x]{U:y}"),
        ("𝐌[Pₓ,\u00a0Qᵧ] ⟶ 𝐌[P, Q].", "M[P@x,Q@y] -> M[P,Q]"),
        ("**AllGather**<sub>Y</sub>([P<sub>XY</sub>, Q])", "A[P@(x,y),Q] -> A[P@x,Q]"),
        ("M[P_X, Q] = AllGather(M[P_X, Q_Y])", "M[P@x,Q@y] -> M[P@x,Q]"),
        ("ReduceScatter_{Y,Q} : M[P, Q] {U_Y}", "M[P,Q]{U:y} -> M[P,Q@y]"),
        ("AllToAllY->P(M[P, QY])", "M[P,Q@y] -> M[P@y,Q]"),
        ("AllToAll<sub>Y</sub>->P(M[P, Q_Y])", "M[P,Q@y] -> M[P@y,Q]"),
        ("M[P, Q] @ N[Q] = O[P]", "M[P,Q] * N[Q] -> O[P]"),
        ("all_reduce M[P]{U_X, U_Y}", "M[P]{U:(x,y)} -> M[P]"),
        ("M[P_X, Q_Y] * N[Q_Y, R_X]", "M[P@x,Q@y] * N[Q@y,R@x] -> Out[P@x,R]"),
        ("M[batch_X, d_ff, ...]", "M[batch@x,d_ff]"),
        ("U[NX@x,NY] -> U[NX,NY]", "U[NX@x,NY] -> U[NX,NY]"),
        ("ShapedArray(float32[8@x,4]{R:y})", "float32[8@x,4]"),
    ],
)
def test_a_line_is_read_as_it_is_typed_or_copied(typed, ours):
    assert is_notation(typed)
    assert str(read(typed, MESH)) == ours


@pytest.mark.parametrize(
    "dtype", ["int8", "bfloat16", "float16", "uint32", "bool", "complex64", "float8_e4m3fn", "int4"]
)
def test_a_type_is_read_as_jax_prints_it(dtype):
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    split, whole = (jnp.zeros((16, 6), dtype, device=NamedSharding(mesh, spec)) for spec in (P(("x", "y")), P()))
    line = explain(f"{jax.typeof(split)!r} -> {jax.typeof(whole)}", str(mesh))
    assert line.collectives == spmdsim.predict(jax.jit(lambda a: a, out_shardings=whole.sharding), split).collectives
    assert line.to_json()["arrays"][1]["shard_bytes"] == line.collectives[0].result_bytes


def test_a_lone_array_has_sizes_and_no_steps():
    line = explain("W: bf16[D_X, F]", "Mesh({‘X': 2, 'Y': 3})", sizes="D = 8, F = 4")
    assert [(a["shard_bytes"], a["copies"], a["total_bytes"]) for a in line.to_json()["arrays"]] == [(32, 3, 192)]
    assert "XLA" not in str(line)


def test_what_may_be_a_slip_is_pointed_out():
    assert "Only W has F" in str(explain("X[B,D] * W[D,F] -> Y[B,D]", MESH))
    assert "with X sums over nothing" in str(explain("V[D,F] * U[F,D] * X[D,B] -> Y[D,B]", MESH))
    assert read("A[I,J]", MESH, "$I=16,384$, J=100").result.shape == (16384, 100)


def test_operands_keep_their_own_element_types():
    line = explain("bf16[B,D] * int8[D@x,F] -> f32[B,F]", MESH, sizes="B=2,D=4,F=8")
    assert [array["shard_bytes"] for array in line.to_json()["arrays"]] == [16, 16, 64]
    assert line.to_json()["textbook"][0]["collective"]["bytes"] == 16
    assert line.plan.verify()


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("A[I,J] * B[J,K] -> C[I@x,K]", ["keep own slice", "multiply"]),
        ("A[I,J@x] * B[J@y,K] -> C[I,K]", ["all_gather over x", "all_gather over y", "multiply"]),
        ("A[I@x,J] * B[J,K@x] -> C[I,K@x]", ["all_gather over x", "multiply"]),
        ("A[I,J@(x,y)] * B[J@(x,y),K] -> C[I,K@y]", ["multiply", "reduce_scatter over y", "all_reduce over x"]),
        ("A[I@(x,y)] -> A[I@y]", ["all_gather over x"]),
        ("A[I@(x,y)] -> A[I@(y,x)]", ["collective_permute over (x,y)"]),
        ("A[I@x,J@y] -> S[J@(y,x)]", ["sum", "reduce_scatter over x"]),
        (
            "X[B,D@y] * U[D,F@y] * V[F@y,D] -> Y[B,D@y]",
            ["all_gather over y", *["multiply"] * 2, "reduce_scatter over y"],
        ),
        (
            "X[B,D@y] * U[D@y,F] * V[F@y,E] -> Y[B,E]",
            ["multiply", "reduce_scatter over y", "multiply", "all_reduce over y"],
        ),
    ],
)
def test_the_textbooks_steps(text, steps):
    assert [step["action"] for step in explain(text, MESH).to_json()["textbook"]] == steps


def test_where_xla_departs_from_the_textbook_both_are_shown_and_timed():
    text = str(explain("A[I@x,J@y] -> A[I,J]", "x=4,y=4,z=4", target="tpu-v4"))
    xla, textbook = text.split("What textbooks teach instead")
    assert (xla.count("all_gather"), "1. all_gather over (x,y)" in textbook) == (2, True)
    assert "x is a ring of 4" in textbook
    assert re.search("textbook ideal +XLA's steps, ideal +our estimate", textbook)


@pytest.mark.parametrize(("size", "bound"), [(256, "communication"), (131072, "computation")])
def test_ideal_times_are_the_textbooks_formulas(size, bound):
    sizes = {"I": 4096, "J": size, "K": 4096}
    line = explain("A[I,J@x] * B[J@x,K] -> C[I,K]", "x=16,y=16", sizes=sizes, dtype="bf16", target="tpu-v5e")
    cost, seconds = line.plan.cost("tpu-v5e"), line.to_json()["seconds"]
    chip, result = cost.target, 2 * 4096**2
    arithmetic = 2 * 4096**2 * size / 16 / chip.matmul_rate("bf16")
    memory = (result + 2 * 2 * 4096 * size / 16) / chip.memory_bandwidth
    assert seconds["ideal"]["computation"] == pytest.approx(max(arithmetic, memory))
    assert seconds["ideal"]["communication"] == pytest.approx(2 * result / (2 * chip.link.bandwidth))
    assert seconds["estimate"]["step"] == cost.step_seconds > seconds["ideal"]["step"]
    assert seconds["ideal"]["bound"] == bound
    assert f"bound by {bound}" in str(line)


def test_an_all_reduce_and_slice_is_also_shown_as_a_reduce_scatter():
    text = str(explain("A[I,J@y] * B[J@y,K] -> C[I,K@y]", MESH, target="tpu-v5e"))
    xla, textbook = text.split("What textbooks teach")
    assert re.search(r"2\. all_reduce over y .* sends 6 MiB, about [\d.]+ µs", xla)
    assert "3. keep own slice" in xla
    assert re.search(r"2\. reduce_scatter over y .* sends 3 MiB", textbook)
    assert "What textbooks" not in str(explain(MATMUL, MESH))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A[I,J@y] * B[J@y,K] -> C[I,K]{U:y}", []),
        ("A[I,J@y] * B[J@y,K] -> C[K,I]{U:y}", []),
        ("A[I,J@(x,y)] * B[J@(x,y),K] -> C[I,K]{U:y}", ["all_reduce over x"]),
        ("A[I@y,J] -> S[J]{U:y}", []),
        ("C[I,K]{U:y} -> C[I,K]", ["all_reduce over y"]),
        ("C[I,K]{U:(x,y)} -> C[I,K]{U:x}", ["all_reduce over y"]),
    ],
)
def test_unreduced_axes(text, expected):
    explanation = explain(text, MESH, sizes=small(text))
    assert named(explanation) == expected
    assert explanation.plan.verify()


def test_sizes_and_types():
    statement = read("A[I@x,J] -> A[I,J@y]", {"x": 3, "y": 4}, "J=8", jnp.bfloat16)
    assert (statement.result.shape, statement.result.dtype) == ((1026, 8), "bf16")
    (gather,) = explain("i8[8,8@x] → i8[8,8]", " x = 2 ").collectives
    assert (gather.dtype, gather.shape, gather.bytes) == ("int8", (8, 8), 32)
    assert str(read("\ufeffA[ I @ x , J ] · B[J,K]->C[I,K]\r\n", MESH)) == "A[I@x,J] * B[J,K] -> C[I,K]"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("A[I@x,J -> A[I,J]", {}, "expected ',' or ']'.\n  A[I@x,J -> A[I,J]\n          ^"),
        ("A[I@x,J] B[J]", {}, "'->' and the result"),
        ("A[I@z] -> A[I]", {}, "the mesh has only x, y"),
        ("A[I@x,y] -> A[I]", {}, "y is a mesh axis used as a dimension"),
        ("A[I_Z,J] -> A[I,J]", {}, "the mesh has only x, y"),
        ("A[I,J_xq] * B[J,K] -> C[I,K]", {}, "uses the axis xq"),
        ("A[IZ,J]", {}, "uses the axis Z"),
        ("A[I_x@y]", {}, "both a subscript and an @"),
        ("A[B,d_model]", {"mesh": "data=2,model=4"}, "could be a name"),
        ("A[I_x_y]", {}, "axes in two places"),
        ("A[I_x] (with I over y too)", {}, "Cannot read"),
        ("A[I,J] * AllGather_x[J_x,K] -> C[I,K]", {}, "a line of its own"),
        ("e4m3[8]", {}, "no element type"),
        ("A[x,y]", {}, "x is a mesh axis used as a dimension"),
        ("bf16[65,536, 128]", {}, "comma for thousands"),
        ("float7[8@x] -> float7[8]", {}, "no element type 'float7'"),
        ("float32[4,2]{V:x}", {}, "inside a shard_map"),
        ("A[I,J] (unreduced over x)", {}, "Cannot read"),
        ("A[I,J][0] * B[J,K] -> C[I,K]", {}, "Cannot read"),
        (r"A[I,J] \otimes B[J,K] -> C[I,K]", {}, "Cannot read"),
        ("B[I] = Softmax(A[I])", {}, "Softmax is not one of"),
        ("A[I,J] *_K B[J,K] -> C[I,K]", {}, "cannot sum over K"),
        ("A[I,J] *_J B[J,K] -> C[I,J]", {}, "J, which is summed over"),
        ("A[N,I,J] *_J B[N,J,K] -> C[I,K]", {}, "keeps N"),
        ("Q[B,S,H] * K[B,T,H]", {}, "could sum over B or H"),
        ("A[B,N,H] * U[N,H,D] * V[D,N,H] -> C[B,N,H]", {}, "could sum over N or H"),
        ("A[I,J_x] *_LOCAL B[J_x,K] -> C[I,K]", {}, "A local product gives C[I,K]{U:x}"),
        ("AllGather_y A[I_x,J] -> A[I,J]", {}, "needs an array that is split over y"),
        ("AllGather A[I_x,J] -> A[I,J_x]", {}, "turns A[I@x,J] into A[I,J], not A[I,J@x]"),
        ("AllReduce_x(A[I,J])", {}, "needs an array that is unreduced over x"),
        ("ReduceScatter_{x,I} A[I,J]{U_x} -> A[I,J_x]", {}, "into A[I@x,J], not"),
        ("AllToAll_x(A[I_x,J,K])", {}, "Say which dimension"),
        ("f32[8,4] @ f32[4,2] -> f32[8,4]", {}, "The product has the shape [8,2]"),
        ("A[I@x,J@x] -> A[I,J]", {}, "uses the axis x twice"),
        ("A[I,I] -> A[I]", {}, "has the dimension I twice"),
        ("A[I] -> A[K]", {}, "which no operand has"),
        ("A[I,J@y] * B[J,K] -> C[I,K]{U:y}", {}, "cannot be unreduced over y"),
        ("f32[8] -> f32[4]", {}, "keeps the shape"),
        ("f32[8,8] * f32[8,8] -> f32[8,8]", {}, "needs named dimensions"),
        ("f32[8] -> bf16[8]", {}, "does not convert"),
        ("f32[8] -> f32[8]", {"dtype": "bf16"}, "does not convert"),
        ("A[I@y] -> A[I]", {"sizes": "I=10"}, "choose a multiple of 4"),
        ("A[I] -> A[I]", {"sizes": "Q=10"}, "size for Q"),
        ("A[I] -> A[I]", {"sizes": "I=0"}, "positive whole number"),
        ("A[I] -> A[I]", {"dtype": "quaternion"}, "Choose from"),
        ("A[I] -> A[I]", {"mesh": None}, "needs a mesh"),
        ("A[I] -> A[I]", {"mesh": ""}, "is not a mesh"),
        ("A[I] -> A[I]", {"mesh": "x=2,x=2"}, "appears twice"),
        ("A[I] -> A[I]", {"mesh": "x=100000,y=100000"}, "limit"),
        ("A[I,J,K,L,M,N,O] -> A[I]", {}, "too large"),
        ("A[" + "I," * 5000, {}, "at most 2000 characters"),
    ],
)
def test_a_mistake_is_named(text, options, message):
    with pytest.raises(spmdsim.Error, match=re.escape(message)):
        explain(text, **{"mesh": MESH, **options})


def test_notation_is_told_from_programs():
    assert all(map(is_notation, [MATMUL, "A[I@x", "f32[8@x] -> f32[8]"]))
    assert not any(map(is_notation, ["model.mlir", "run[3].mlir", "a[0].py:step", "-", "module {\n}", "runs/a[1]"]))


def random_line(rng):
    def term(names):
        axes = rng.sample(["x", "y", "(x,y)", "(y,x)", "", "", "", ""], 4)
        dims = ",".join(name + f"@{axis}" * bool(axis) for name, axis in zip(names, axes))
        return f"A[{dims}]" + rng.choice([""] * 6 + ["{U:x}", "{U:y}"])

    return " * ".join(term(rng.sample("IJK", rng.randint(0, 3))) for _ in range(rng.randint(1, 3))) + (
        f" -> {term(rng.sample('IJK', rng.randint(0, 3)))}"
    )


def mutated(rng, text):
    pieces = ["->", "{U:", "99999999999999999999", "\0", "٣", "²", "é", "\ud800", '"', *"[](){}@,*=", *string.printable]
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        text = (
            text[:at]
            + rng.choice(["", rng.choice(pieces), text[rng.randint(0, at) : at]])
            + text[at + rng.randint(0, 2) :]
        )
    return text


def test_fuzzed_lines_give_an_explanation_or_an_error():
    rng, explained = random.Random(0), 0
    for _ in range(3000):
        given = [rng.choice([*CASES, "f32[8@x,4] -> f32[8,4@x]", *COPIED]), MESH, rng.choice(["", "I=8"])]
        which = rng.choice([0, 0, 0, 1, 2])
        given[which] = mutated(rng, given[which])
        try:
            explained += bool(str(explain(given[0], given[1], sizes=given[2])))
        except spmdsim.Error as error:
            assert "stablehlo" not in str(error), given
    assert 50 < explained < 1500


def test_random_lines_that_are_accepted_compute_the_right_numbers():
    rng, verified = random.Random(1), 0
    while verified < 40:
        text = random_line(rng)
        try:
            sizes = small(text)
        except spmdsim.Error:
            continue
        line = explain(text, MESH, sizes=sizes, dtype="i32")
        assert line.plan.verify(), text
        for last in line._textbook[-1:]:
            assert sorted(last.result.shape) == sorted(line.to_json()["arrays"][-1]["shard_shape"]), text
        verified += 1


def test_the_command(capsys):
    assert main(["explain", MATMUL, "--mesh", MESH, "--sizes", "I=8,K=4", "--dtype", "bf16", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert [step["action"] for step in told["xla"]] == ["multiply", "all_reduce over y"]
    assert told["xla"][1]["collective"]["bytes"] == 48
    assert [array["copies"] for array in told["arrays"]] == [1, 2, 4]
    assert main(["explain", "A[I@q] -> A[I]", "--mesh", MESH]) == 2
    assert "the mesh has only x, y" in capsys.readouterr().err
