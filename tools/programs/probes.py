"""For each behaviour in `spmdsim/compiler/versions.py`, the smallest program that shows whether an XLA has it.

A probe is named after its behaviour, and needs no expected answer. It is predicted with the behaviour and without,
and XLA agrees with one of the two:

    @probe(a=4)
    def fft_keeps_batch_tiles(m):
        return jnp.fft.fft, [m.arg((8, 6), "a", dtype=jnp.complex64)]

A behaviour of another back end adds `platform="gpu"`, and one of a pass after partitioning `stage="final"`. One that
changes no collective gives the `sign` that it leaves in XLA's HLO, or with `stage="buffers"` in its buffer assignment.
With `stage="options"`, XLA has the behaviour if it takes the `flags`.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from programs.kit import On


@dataclasses.dataclass(frozen=True)
class Probe:
    """`build` takes an `On` with these `axes`, and returns a function or StableHLO text, and its arguments."""

    build: Callable
    axes: dict
    platform: str
    stage: str
    sign: str | None
    flags: dict | None


PROBES: dict[str, Probe] = {}
"""By the name of a field of `Behaviours`, or by `field:op` if the field is a set of ops."""


def probe(*, name=None, platform="cpu", stage="partitioned", sign=None, flags=None, **axes):
    def enter(build):
        PROBES[name or build.__name__] = Probe(build, axes, platform, stage, sign, flags)
        return build

    return enter


# On the way to Shardy

for op in ("acos", "asin", "cosh", "sinh"):

    @probe(x=2, name=f"real_ops_kept_whole:chlo.{op}", sign=rf" {op}\(")
    def _(m, op=op):
        return getattr(lax, op), [m.arg((8,), "x")]


@probe(x=2, y=4)
def drops_priorities(m):
    text = jax.jit(jnp.add).lower(m.arg((16, 16), "x"), m.arg((16, 16), "y")).as_text()
    return text.replace('{"x"}', '{"x"}p1'), []


@probe(x=2, y=4)
def lone_result_takes_root_sharding(m):
    return lambda a: m.pin(a, "y"), [m.free((6,))]


@probe(x=2, y=4)
def all_to_all_reshapes_first(m):
    trade = m.manual(lambda a: lax.all_to_all(a, "x", 1, 0, tiled=True), jax.P("x"), jax.P("x"), {"x"})
    return trade, [m.arg((4, 8), "x", "y")]


# Propagation


@probe(x=2, name="ops_without_rule:chlo.erf")
def _(m):
    return lax.erf, [m.arg((16,), "x")]


@probe(x=2)
def reshape_links_unaligned_dims(m):
    return lambda a: a.reshape(3, 8) * 2, [m.arg((8, 3), "x")]


@probe(x=2)
def pad_rule_sees_shifts(m):
    return lambda a: m.pin(lax.pad(a, 0.0, [(-1, 1, 0), (0, 0, 0)])[1:], None, "x"), [m.arg((8, 8), "x")]


@probe(x=2)
def convolution_rule_sees_windows(m):
    def f(image, kernel):
        return m.pin(lax.conv(image, kernel, (1,), "VALID")[1:], None, "x")

    return f, [m.arg((3, 2, 16), None, None, "x"), m.free((4, 2, 1))]


@probe(x=2, y=4)
def update_slice_is_permutation(m):
    def f(a, row):
        return m.pin(a[4:], "y"), m.pin(lax.dynamic_update_slice(a, row, (0, 0)), "x")

    return f, [m.free((8, 4)), m.arg((1, 4))]


@probe(x=2)
def stamps_over_open_shardings(m):
    def f(a, b):
        left_open = m.pin(a, jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED)
        return left_open + b, m.pin(left_open, None, None)

    return f, [m.free((4, 4)), m.arg((4, 4), "x")]


@probe(x=2, y=3)
def changes_mesh_by_replicating(m):
    other = On(p=3, q=2)
    return lambda a: other.pin(a, "q"), [m.arg((12,), "x")]


@probe(x=2, sign=r"(?s) copy\(.* copy\(")
def single_device_ops_go_by_replicated(m):
    return lambda a: jax.pure_callback(jnp.sin, a, a) + a, [m.arg((8,), "x")]


@probe(x=2)
def single_device_results_are_shared(m):
    return lambda a: jax.pure_callback(jnp.cos, a, jax.pure_callback(jnp.sin, a, a)) + a, [m.arg((8,), "x")]


@probe(x=2, stage="final", sign="all-gather")
def late_calls_are_opaque(m):
    text = jax.jit(lambda a: jax.jit(jnp.sin)(a) * 2).lower(m.arg((8,), "x")).as_text()
    return text.replace("(%arg0) :", '(%arg0) {mhlo.frontend_attributes = {inlineable = "xla_late"}} :'), []


# Partitioning


@probe(x=2, y=4)
def named_shardings(m):
    return lambda a, b: (a @ b, m.pin(a, None, "x")), [m.arg((16, 8), "x"), m.arg((8, 8))]


@probe(a=4)
def fft_keeps_batch_tiles(m):
    return jnp.fft.fft, [m.arg((8, 6), "a", dtype=jnp.complex64)]


@probe(x=2)
def layout_constraint_keeps_tiles(m):
    return lambda a: with_layout_constraint(a * 2, Layout((1, 0))) + a, [m.arg((16, 8), "x")]


@probe(a=4)
def halos_cached_by_fill(m):
    def pools(a):
        kinds = (0.0, lax.add), (-jnp.inf, lax.max)
        return [lax.reduce_window(a, fill, op, (3,), (1,), "SAME") for fill, op in kinds]

    return pools, [m.arg((16,), "a")]


@probe(x=2, y=4)
def convolution_sums_by_dimension(m):
    gradient = jax.grad(lambda image, kernel: jnp.sum(lax.conv(image, kernel, (1,), "SAME") ** 2), 1)
    return gradient, [m.arg((2, 2, 16), None, None, "y"), m.arg((4, 2, 3))]


def _look_up_rows(table, indices):
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(table, indices, numbers, (1, table.shape[1]), mode="promise_in_bounds")


def _add_rows(table, indices, rows):
    return lax.scatter_add(table, indices, rows, lax.ScatterDimensionNumbers((1,), (0,), (0,)))


@probe(x=2, y=2, z=2)
def indexing_merges_outside_groups(m):
    args = [m.arg((8, 8), None, "x"), m.arg((8, 1), "y", dtype=jnp.int32)]
    return lambda *args: m.pin(_look_up_rows(*args), "z", "y"), args


@probe(x=2, y=4)
def scatter_gathers_clashing_updates(m):
    args = [m.arg((8, 8), "x"), m.arg((512, 1), "y", dtype=jnp.int32), m.arg((512, 8), "x")]
    return lambda *args: m.pin(_add_rows(*args), "x"), args


@probe(x=2, y=4)
def scatter_reshards_indices_anew(m):
    def f(table, indices, rows):
        return m.pin(_look_up_rows(table, indices), "x"), m.pin(_add_rows(table, indices, rows), "y")

    return f, [m.arg((1024, 2), "y"), m.arg((8, 1), ("x", "y"), dtype=jnp.int32), m.arg((8, 2), "x")]


@probe(x=2, y=4)
def reshards_remember_their_form(m):
    def f(table, indices, rows):
        return m.pin(_add_rows(table, indices, rows), "y"), m.pin(indices, "x")

    return f, [m.arg((1024, 2), "y"), m.arg((8, 1), ("x", "y"), dtype=jnp.int32), m.arg((8, 2), "x")]


@probe(x=2, name="ops_without_rule:if")
def _(m):
    text = """sdy.mesh @mesh = <["x"=2]>
    func.func @main(%p: tensor<i1>, %a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<8xf32> {
      %0 = "stablehlo.if"(%p) ({ %1 = stablehlo.sine %a : tensor<8xf32>  stablehlo.return %1 : tensor<8xf32> },
                               { %1 = stablehlo.cosine %a : tensor<8xf32>  stablehlo.return %1 : tensor<8xf32> })
           : (tensor<i1>) -> tensor<8xf32>
      return %0 : tensor<8xf32>
    }"""
    return f"module attributes {{mhlo.num_partitions = 2 : i32}} {{ {text} }}", []


# The GPU's simplifier


@probe(x=2, platform="gpu", sign=r"f32\[1,3,4\]\S* slice\(")
def slices_pass_reshapes(m):
    return lambda a: a.reshape(6, 8)[3:], [m.arg((2, 3, 8), None, None, "x")]


@probe(x=2, platform="gpu")
def slices_pass_reductions(m):
    return lambda a: a.sum(0)[:3], [m.arg((4, 8), "x")]


@probe(x=2, platform="gpu", sign=r"(?s) multiply\(.* multiply\(")
def float_constants_stay_apart(m):
    return lambda a: a * 3 * 5, [m.arg((8,), "x")]


@probe(x=2, platform="gpu", sign=r" gather\(")
def one_hot_sums_are_gathers(m):
    def f(logits, labels):
        return (logits * jax.nn.one_hot(labels, 16)).sum(1)

    return f, [m.arg((8, 16), "x"), m.arg((8,), "x", dtype=jnp.int32)]


@probe(x=2, platform="gpu")
def one_hot_gathers_are_flat(m):
    def f(logits, labels):
        return (logits * jax.nn.one_hot(labels, 16)).sum(2)

    return f, [m.arg((4, 2, 16), "x"), m.arg((4, 2), "x", dtype=jnp.int32)]


@probe(x=2, platform="gpu", sign=r" concatenate\(")
def updates_of_padding_are_concatenations(m):
    def f(a, b):
        return lax.dynamic_update_slice(jnp.pad(a, ((0, 2), (0, 0))), b, (6, 0))

    return f, [m.arg((6, 8), None, "x"), m.arg((2, 8), None, "x")]


@probe(x=2, platform="gpu")
def top_k_packs_bf16(m):
    return lambda a: lax.top_k(a, 2)[0], [m.arg((3, 16), None, "x", dtype=jnp.bfloat16)]


@probe(x=2, platform="gpu")
def top_k_kernel_has_rule(m):
    return lambda a: lax.top_k(a, 2)[0], [m.arg((8, 16), "x")]


@probe(x=2, platform="gpu", flags={"xla_gpu_threshold_for_windowed_einsum_mib": 0})
def windowed_einsums_need_no_card(m):
    return jnp.dot, [m.arg((4, 4), "x")] * 2


@probe(x=2, platform="gpu", stage="final")
def reduce_scatters_pass_elementwise_ops(m):
    return lambda a: m.pin(m.pin(m.pin(a.sum(0)) * 3), "x"), [m.arg((4, 8), "x")]


@probe(x=2, y=4, platform="gpu", stage="final")
def any_all_reduce_is_split(m):
    def f(a, b):
        return m.pin(a.sum(0), "x"), m.pin(b.sum(0))

    return f, [m.arg((8, 16), ("x", "y")), m.arg((2, 4), "x")]


@probe(x=2, platform="gpu", stage="options", flags={"xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON"})
def pipelining_has_modes(m):
    return jnp.negative, [m.arg((8,), "x")]


@probe(x=2, platform="gpu", stage="options", flags={"exec_time_optimization_effort": 0.2})
def has_effort_option(m):
    return jnp.negative, [m.arg((8,), "x")]


@probe(x=2, platform="gpu", stage="final", flags={"optimization_level": "O1"}, sign='"n":"7"')
def o1_pipelines_offloading(m):
    def f(stack):
        away = lax.map(lambda row: jax.device_put(jnp.sin(row), jax.memory.Space.Host), stack)
        return jax.device_put(away, jax.memory.Space.Device)

    return f, [m.arg((8, 16), None, "x")]


@probe(x=2, platform="gpu", stage="final", sign=r"f32\[3,16,8\]\{2,0,1\}.* while\(")
def loops_take_any_layout(m):
    def f(h, stack):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w) @ w.T, None), h, stack.swapaxes(0, 1))[0]

    return f, [m.arg((4, 16), "x"), m.arg((16, 3, 8))]


@probe(x=2, platform="gpu", stage="final", sign=r"f32\[3,16,4\]\{2,1,0\}.* while\(")
def gathers_leave_stacks_in_place(m):
    def f(h, stack):
        return lax.scan(lambda h, w: (jnp.tanh(h @ m.pin(w)) @ m.pin(w).T, None), h, stack)[0]

    return f, [m.arg((4, 16), "x"), m.arg((3, 16, 8), None, None, "x")]


@probe(
    x=2,
    platform="gpu",
    stage="buffers",
    flags={"xla_gpu_enable_latency_hiding_scheduler": False},
    sign=r"size 6\d{8}, preallocated-temp",  # Both gathered arrays at once.
)
def latency_hiding_ignores_false(m):
    return lambda h, a, b: jnp.tanh(h @ m.pin(a)) @ m.pin(b), [m.arg((8192, 8192), "x")] * 3


@probe(x=2, platform="gpu", stage="buffers", sign=r"maybe-live-out:(\n value: .*){2}")
def results_hold_temporaries(m):
    return lambda h, w: h @ w @ w @ w @ w, [m.arg((512, 256), "x"), m.arg((256, 256))]
