"""What happens to a program, from top to bottom.

           simplify             propagate               partition              optimize
    module ──► what Shardy sees ──► every value sharded ──► plan.collectives ──► plan.optimized()

Propagation and partitioning are the same for every back end. The passes around them are not.
XLA: `cpu_compiler.cc`.
"""

from __future__ import annotations

from dataclasses import dataclass

from spmdsim.compiler.optimize.all_gathers import cancel_all_gathers, gather_before_broadcasting, permute_instead
from spmdsim.compiler.optimize.batch import batch_all_gathers, batch_all_reduces, batch_permutes, batch_reduce_scatters
from spmdsim.compiler.optimize.fold import fold_all_reduces
from spmdsim.compiler.optimize.hoist import hoist_all_reduces
from spmdsim.compiler.optimize.narrow import move_conversions, narrow_collectives, widen_all_reduces
from spmdsim.compiler.optimize.pipeliner import (
    pipeline_all_gathers,
    pipeline_all_reduces,
    pipeline_fetches,
    pipeline_offloads,
    pipeline_reduce_scatters,
)
from spmdsim.compiler.optimize.reassociate import (
    reassociate_all_gathers,
    reassociate_all_reduces,
    reassociate_reduce_scatters,
)
from spmdsim.compiler.optimize.reduce_scatter import form_reduce_scatters, split_all_reduces
from spmdsim.compiler.optimize.unroll import unroll_loops
from spmdsim.compiler.optimize.windowed_einsums import reuse_windows, send_both_ways
from spmdsim.compiler.passes import GraphPass, Pass, until_stable
from spmdsim.compiler.simplify.algebraic import simplify_algebra
from spmdsim.compiler.simplify.constant_folding import fold_constants
from spmdsim.compiler.simplify.control_flow import simplify_branches, simplify_loops, sink_constants
from spmdsim.compiler.simplify.cse import merge_equal_ops, remove_dead_code
from spmdsim.compiler.simplify.gspmd import import_gspmd
from spmdsim.compiler.simplify.inner_products import expand_inner_products
from spmdsim.compiler.simplify.reshape_mover import move_reshapes
from spmdsim.compiler.simplify.simple_indexing import expand_simple_gathers, expand_simple_scatters
from spmdsim.compiler.simplify.slice_patterns import merge_slice_patterns
from spmdsim.compiler.simplify.to_hlo import convert_to_hlo
from spmdsim.compiler.simplify.top_k import call_top_k_kernel, sort_for_top_k


@dataclass(frozen=True)
class Pipeline:
    before_propagation: tuple[Pass, ...]
    before_partitioning: tuple[Pass, ...]
    after_partitioning: tuple[Pass, ...]

    @property
    def optional(self) -> frozenset[str]:
        """XLA's names of the passes that `xla_disable_hlo_passes` can leave out."""
        edits = [each for each in (*self.before_propagation, *self.after_partitioning) if isinstance(each, GraphPass)]
        return frozenset(part.xla for each in edits for part in (each, *each.parts))


_SIMPLIFY = until_stable(
    simplify_algebra,
    expand_simple_scatters,
    expand_simple_gathers,
    sink_constants,
    simplify_loops,
    move_reshapes,
    simplify_algebra,
    fold_constants,
    simplify_branches,
    xla="spmd-simplify",
)

_SIMPLIFY_AGAIN = until_stable(
    expand_simple_gathers,
    expand_simple_scatters,
    expand_inner_products,
    simplify_algebra,
    sink_constants,
    simplify_loops,
    move_reshapes,
    fold_constants,
    simplify_branches,
    merge_equal_ops,
    xla="simplification",
)

_OPTIMIZE = (
    reuse_windows,
    _SIMPLIFY_AGAIN,
    until_stable(move_conversions, simplify_algebra, remove_dead_code, xla="simplification-2"),
    fold_all_reduces,
    split_all_reduces,
    reassociate_all_gathers,
    cancel_all_gathers,
    permute_instead,
    reassociate_all_reduces,
    reassociate_reduce_scatters,
    hoist_all_reduces,
    narrow_collectives,
    pipeline_all_reduces,
    pipeline_all_gathers,
    pipeline_reduce_scatters,
    pipeline_offloads,
    pipeline_fetches,
    simplify_algebra,
    remove_dead_code,
    form_reduce_scatters,
    gather_before_broadcasting,
    widen_all_reduces,
    merge_equal_ops,
    batch_all_gathers,
    batch_all_reduces,
    batch_reduce_scatters,
    batch_permutes,
    send_both_ways,
    unroll_loops,
)

CPU = Pipeline(
    before_propagation=(import_gspmd, convert_to_hlo),
    before_partitioning=(merge_slice_patterns,),
    after_partitioning=_OPTIMIZE,
)

GPU = Pipeline(
    before_propagation=(import_gspmd, convert_to_hlo, sort_for_top_k, call_top_k_kernel, _SIMPLIFY),
    before_partitioning=(merge_slice_patterns,),
    after_partitioning=_OPTIMIZE,
)

PIPELINES = {"cpu": CPU, "gpu": GPU, "tpu": GPU}
