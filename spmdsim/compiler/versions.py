"""How XLA's releases differ: each behaviour, with the release of jax that brought it.

A rule never tests a version number. It reads a named field of `Behaviours`:

    behaviours, measured = for_version("0.11.2")
    behaviours.named_shardings          # True, since this release
    behaviours.fft_keeps_batch_tiles    # False, since that came with 0.12.0

Each behaviour has a probe program in `tools/programs/probes.py`, and `tools/probe_xla.py` runs them on the installed
XLA. To follow a new release, add it to `MEASURED`, and write here what the probes say.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from spmdsim._util.jax_version import parsed

__all__ = ["MEASURED", "Behaviours", "for_version"]

MEASURED = ("0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2")
"""The releases that the probes were run on, oldest first."""


class _Releases(NamedTuple):
    """From one measured release up to, but not including, another."""

    since: str = MEASURED[0]
    until: str | None = None

    def include(self, release: str) -> bool:
        end = MEASURED.index(self.until) if self.until else None
        return release in MEASURED[MEASURED.index(self.since) : end]


def _since(release: str, *, until: str | None = None) -> Any:
    """A field that is true in those releases."""
    return dataclasses.field(metadata={"value_in": _Releases(release, until).include})


def _ops(members: Mapping[str, _Releases]) -> Any:
    """A field that is a set, which has each op in its own releases."""

    def value_in(release: str) -> frozenset[str]:
        return frozenset(op for op, releases in members.items() if releases.include(release))

    return dataclasses.field(metadata={"value_in": value_in})


@dataclasses.dataclass(frozen=True)
class Behaviours:
    """What the XLA inside one release of jaxlib does, where releases differ."""

    version: str
    """The release of jax that these behaviours were measured on."""

    ops_without_rule: frozenset[str] = _ops({"chlo.erf": _Releases(until="0.12.0"), "if": _Releases(until="0.12.0")})
    """Ops that Shardy has no rule for in this release, so that no sharding crosses them."""

    real_ops_kept_whole: frozenset[str] = _ops(
        dict.fromkeys(["chlo.acos", "chlo.asin", "chlo.cosh", "chlo.sinh"], _Releases(since="0.12.1"))
    )
    """The chlo ops that reach Shardy as they are when their operand is real. The others arrive as formulas."""

    named_shardings: bool = _since("0.11.2")
    """Whether the partitioner is handed shardings by axis name, rather than as device arrays."""

    indexing_merges_outside_groups: bool = _since("0.12.0")
    """Whether a gather's or scatter's slices keep their other cuts even if the grouped dimensions conflict."""

    scatter_gathers_clashing_updates: bool = _since("0.11.1")
    """Whether a scatter that splits its indices first gathers updates that share an axis with the table's rows."""

    scatter_reshards_indices_anew: bool = _since("0.12.1")
    """Whether a scatter that splits the table's rows reshards its indices even if an earlier op has done so."""

    reshards_remember_their_form: bool = _since("0.12.2")
    """Whether a reshard that lost its axis names, as a scatter's indices do, is made again for an op that has them."""

    convolution_sums_by_dimension: bool = _since("0.12.1")
    """Whether a convolution's partial sums get an all-reduce for each cut dimension, not one over all devices."""

    halos_cached_by_fill: bool = _since("0.12.0")
    """Whether windows share a halo exchange only if they also pad with the same value."""

    fft_keeps_batch_tiles: bool = _since("0.12.0")
    """Whether an FFT whose result is cut only along batch dimensions runs on shards. Otherwise it gathers them."""

    layout_constraint_keeps_tiles: bool = _since("0.11.0")
    """Whether a layout constraint works on shards. Otherwise it gathers its operand."""

    lone_result_takes_root_sharding: bool = _since("0.11.2")
    """Whether a function's only result, if it has no sharding, is given that of the constraint that makes it."""

    stamps_over_open_shardings: bool = _since("0.12.0")
    """Whether a closed constraint is stamped on an input whose own sharding is empty and open, as if it had none."""

    drops_priorities: bool = _since("0.11.2")
    """Whether the priorities of shardings are lost on the way to Shardy, so that all count as the highest."""

    changes_mesh_by_replicating: bool = _since("0.12.1", until="0.12.2")
    """Whether Shardy itself replicates a value that an op needs on a mesh of another shape."""

    all_to_all_reshapes_first: bool = _since("0.12.1")
    """Whether an all-to-all between two dimensions sets its pieces apart before the exchange, rather than after."""

    single_device_ops_go_by_replicated: bool = _since("0.11.2")
    """Whether Shardy itself replicates what goes to an op on one device, such as a callback."""

    single_device_results_are_shared: bool = _since("0.11.2", until="0.12.0")
    """Whether such an op's results go to every device at once, even if only the next callback reads them."""

    late_calls_are_opaque: bool = _since("0.11.1")
    """Whether XLA for CPU compiles a call marked `Inline.XLA_LATE` as a program of its own, which we do not model."""

    reshape_links_unaligned_dims: bool = _since("0.12.0")
    """Whether a sharding crosses a reshape between major dimensions with no common factor, as in 3 × 2 to 2 × 3."""

    convolution_rule_sees_windows: bool = _since("0.12.1")
    """Whether a convolution's rule has all of the kernel, and lets a dimension with no window pass early."""

    pad_rule_sees_shifts: bool = _since("0.12.0")
    """Whether a padded dimension counts as needing a permute even if its size stays the same."""

    update_slice_is_permutation: bool = _since("0.11.2")
    """Whether the dimensions that a dynamic update does not fill count as needing a permute."""

    slices_pass_reshapes: bool = _since("0.12.1")
    """Whether the GPU's simplifier takes any run of rows before a reshape, and not only the first rows."""

    slices_pass_reductions: bool = _since("0.12.1")
    """Whether it computes only the parts of a reduction that are read."""

    float_constants_stay_apart: bool = _since("0.12.1")
    """Whether it leaves `x * 2 * 3` as two products."""

    one_hot_sums_are_gathers: bool = _since("0.12.1")
    """Whether it makes a gather of a sum over a one-hot mask."""

    one_hot_gathers_are_flat: bool = _since("0.12.2")
    """Whether that gather has one list of indices for all batch dimensions, which hides that they are iotas."""

    updates_of_padding_are_concatenations: bool = _since("0.12.1")
    """Whether it makes a concatenation of an update that fills an array's padding."""

    top_k_packs_bf16: bool = _since("0.12.1", until="0.12.2")
    """Whether the GPU's top-k of bf16 is a sort of integers that hold both a number and its position."""

    top_k_kernel_has_rule: bool = _since("0.12.1")
    """Whether a batch's sharding crosses the GPU's kernel for top-k."""

    windowed_einsums_need_no_card: bool = _since("0.12.1")
    """Whether they are formed when compiling without GPUs. Earlier, only real devices said how long a ring may be."""

    any_all_reduce_is_split: bool = _since("0.12.1")
    """Whether one over some of the devices can be split. Otherwise only one over all, into groups of neighbours."""

    reduce_scatters_pass_elementwise_ops: bool = _since("0.12.2")
    """Whether one is formed even if the sum is scaled, cast or the like before each device keeps its part."""

    pipelining_has_modes: bool = _since("0.11.1")
    """Whether XLA knows the flags `xla_gpu_pipeline_*`. Otherwise it knows only `xla_gpu_enable_pipelined_*`."""

    has_effort_option: bool = _since("0.10.2", until="0.11.1")
    """Whether it knows `exec_time_optimization_effort`, which from 0.2 up does what the level O1 does."""

    o1_pipelines_offloading: bool = _since("0.11.0")
    """Whether the level O1 pipelines moves to and from the host, as well as collectives."""

    latency_hiding_ignores_false: bool = _since("0.10.2", until="0.11.2")
    """Whether `xla_gpu_enable_latency_hiding_scheduler=false` leaves that scheduler on, where it is on anyway."""

    loops_take_any_layout: bool = _since("0.12.1")
    """Whether a GPU's loop reads a transposed argument where it lies. Otherwise it reads a copy, which takes memory."""

    gathers_leave_stacks_in_place: bool = _since("0.12.2")
    """Whether it does so even if it gathers each slice along an inner dimension."""

    results_hold_temporaries: bool = _since("0.10.2", until="0.12.2")
    """Whether a GPU's temporaries may lie in the buffer of a result that is not made yet."""


def for_version(version: str) -> tuple[Behaviours, bool]:
    """The behaviours of the latest measured release that is not after `version`, and whether it is that release.

    A version before them all gets the oldest, and text that is not a version gets the newest.
    """
    release = next((known for known in reversed(MEASURED) if parsed(known) <= parsed(version)), MEASURED[0])
    return _behaviours_of(release), release == version


@functools.cache
def _behaviours_of(release: str) -> Behaviours:
    _version, *fields = dataclasses.fields(Behaviours)
    return Behaviours(release, *(field.metadata["value_in"](release) for field in fields))
