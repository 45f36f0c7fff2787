"""Takes a program through a pipeline, and keeps what each stage made."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from spmdsim._util.gc_pause import gc_paused
from spmdsim.compiler import versions
from spmdsim.compiler.flags import checked_flags, flags_of_environment, flags_of_jax
from spmdsim.compiler.lineage import Lineage
from spmdsim.compiler.options import PLATFORMS, Options
from spmdsim.compiler.partition import Partitioned, partition
from spmdsim.compiler.passes import Compilation
from spmdsim.compiler.pipelines import PIPELINES
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation import Annotated, propagate
from spmdsim.compiler.remembered import remembered
from spmdsim.frontend.program import Program
from spmdsim.ir import Module, Op
from spmdsim.ir.attr_text import ragged_groups
from spmdsim.records.source import Caveat

_KERNELS = {"cpu": ("lapack_",), "gpu": ("cusolver", "cublas", "cu_", "hip", "__cudnn"), "tpu": ("tpu_custom_call",)}


def options_for(program: Program, platform: str | None = None, flags: Mapping[str, Any] | None = None) -> Options:
    """The installed jax's XLA for that platform, or else for the one that the program was lowered for."""
    given = flags_of_jax() | checked_flags(dict(program.compiler_options)) | checked_flags(flags)
    behaviours, _ = versions.for_version(jax.__version__)
    pipeline = PLATFORMS.get((platform or program.platform).lower(), "cpu")
    environment = {each: flags_of_environment(each) for each in PIPELINES}
    return Options(behaviours, given=given, environment=environment).on(pipeline)


def predict_program(program: Program, options: Options | None = None) -> Prediction:
    compilation = Compilation(options or options_for(program))
    with gc_paused():
        annotated = annotate(program.module, compilation)
        partitioned = split(annotated.module, compilation)
    guesses = dict.fromkeys((*_doubts(program, compilation.options), *compilation.caveats))
    return Prediction(program, annotated, partitioned, compilation.options, compilation.lineage, tuple(guesses))


def predict_annotated(program: Program, annotated: Annotated, earlier: Prediction, lineage: Lineage) -> Prediction:
    """For a changed form of the program of an `earlier` prediction, which has been propagated already."""
    partitioned = split(annotated.module, Compilation(earlier.options))
    return Prediction(program, annotated, partitioned, earlier.options, lineage, earlier.guesses)


def on_platform(prediction: Prediction, platform: str, nvlink_domain: int | None = None) -> Prediction:
    """What another back end makes of the same program, or the same one where NVLink joins another number of GPUs."""
    options = prediction.options
    domain = nvlink_domain if nvlink_domain and platform == "gpu" else options.nvlink_domain
    is_same = domain == options.nvlink_domain or not options.flags.has_windowed_einsums
    return prediction if platform == options.platform and is_same else _on_platform(prediction, platform, domain)


@remembered
def _on_platform(prediction: Prediction, platform: str, nvlink_domain: int) -> Prediction:
    options = dataclasses.replace(prediction.options.on(platform), nvlink_domain=nvlink_domain)
    return predict_program(prediction.program, options)


def annotate(module: Module, compilation: Compilation) -> Annotated:
    """Simplifies, and propagates. A module that is already partitioned stays as it is."""
    passes = () if module.per_device else PIPELINES[compilation.options.platform].before_propagation
    return propagate(compilation.run(passes, module), compilation.behaviours)


def split(annotated: Module, compilation: Compilation) -> Partitioned:
    """Prepares an annotated module for the partitioner, and partitions it."""
    passes = () if annotated.per_device else PIPELINES[compilation.options.platform].before_partitioning
    return partition(compilation.run(passes, annotated), compilation.options)


def optimized(prediction: Prediction) -> Prediction:
    """The same prediction after the back end's later passes."""
    return prediction if prediction.is_optimized else _optimized(prediction)


@remembered
def _optimized(prediction: Prediction) -> Prediction:
    compilation, partitioned = Compilation(prediction.options), prediction.partitioned
    with gc_paused():
        module = compilation.run(PIPELINES[prediction.options.platform].after_partitioning, partitioned.module)
    finished = partitioned.rewritten(module, compilation.copies)
    return dataclasses.replace(prediction, partitioned=finished, is_optimized=True, later_lineage=compilation.lineage)


def unoptimized(prediction: Prediction) -> Prediction:
    """The same prediction right after partitioning. An optimized one does not keep that, so it is made again."""
    return _unoptimized(prediction) if prediction.is_optimized else prediction


@remembered
def _unoptimized(prediction: Prediction) -> Prediction:
    partitioned = split(prediction.annotated.module, Compilation(prediction.options))
    return dataclasses.replace(prediction, partitioned=partitioned, is_optimized=False, later_lineage=Lineage())


def _doubts(program: Program, options: Options) -> Iterator[Caveat]:
    """What is uncertain about the compiler itself."""
    version, measured = versions.for_version(jax.__version__)
    if not measured:
        yield Caveat(f"jax {jax.__version__} has not been measured. This is what {version.version} decides.")
    if options.platform == "tpu":
        yield Caveat(
            "XLA for TPU is closed, and has not been measured. This is what its partitioner decides, "
            "with the passes that the GPU's compiler shares with it."
        )
    calls = [op for op in program.module.walk() if op.name == "custom_call"]
    if targets := _kernels_of_other_platforms(calls, options.platform):
        yield Caveat(
            f"The program was not lowered for {options.platform}: it calls {', '.join(targets)}. "
            "Pass the function itself with platform=, or name the platform that it was lowered for."
        )
    yield from map(Caveat, options.flags.unmodelled(options.platform, PIPELINES[options.platform].optional))
    yield from map(Caveat, options.refused())
    if options.platform == "gpu" and program.module.partitions > options.nvlink_domain:
        for op in calls:
            if op.attrs.call_target_name == "ragged_all_to_all" and _leaves_a_node(op, options.nvlink_domain):
                yield Caveat(
                    "This ragged all-to-all crosses nodes. Newer releases of XLA split it into an all-gather between "
                    "the nodes and a ragged all-to-all within each, which is not simulated.",
                    op.loc.source,
                )


def _leaves_a_node(op: Op, size: int) -> bool:
    return any(len({device // size for device in row}) > 1 for row in ragged_groups(op).rows)


def _kernels_of_other_platforms(calls: list[Op], platform: str) -> list[str]:
    targets = {op.attrs.call_target_name for op in calls}
    foreign = tuple(prefix for other, prefixes in _KERNELS.items() if other != platform for prefix in prefixes)
    return sorted(target for target in targets if target.startswith(foreign))
