"""From JAX's own objects to a `Program`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from spmdsim.errors import Error, InputError
from spmdsim.frontend import captures, checks, jax_private, libraries, saved, unread
from spmdsim.frontend.convention import Convention, Slot
from spmdsim.frontend.custom_partitioning import LivePartitioner
from spmdsim.frontend.jax_private import HighTypes
from spmdsim.frontend.program import Program
from spmdsim.ir import TOKEN, bindings, read
from spmdsim.records.source import Caveat
from spmdsim.sharding.notation import format_type

_PLATFORMS = {"cpu": "cpu", "tpu": "tpu", "gpu": "cuda", "cuda": "cuda", "rocm": "rocm"}
_REFS_ARE_NOT_WRITTEN = Caveat("A run reads the function's mutable arrays (jax.Ref) but does not write to them.")


def platform_name(platform: str | None) -> str | None:
    if platform is not None and str(platform).lower() not in _PLATFORMS:
        raise InputError(f"There is no platform {platform!r}. Choose from {', '.join(_PLATFORMS)}.")
    return platform and _PLATFORMS[platform.lower()]


def from_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None) -> Program:
    if libraries.is_library_jit(function):
        return _from_library(function, args, kwargs, platform)
    program = _with_captures(function, args, kwargs, platform)
    if not libraries.is_jax_jit(function):
        return program
    positions, names = jax_private.static_parameters(function)
    static: dict[int | str, Any] = {i % len(args): args[i] for i in positions if -len(args) <= i < len(args)}
    static |= {name: kwargs[name] for name in names if name in kwargs}
    return dataclasses.replace(program, convention=dataclasses.replace(program.convention, static=static))


def _with_captures(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None) -> Program:
    traced = _trace(function, args, kwargs, platform)
    program = from_traced(traced, platform)
    if not libraries.is_jax_jit(function) and captures.copied(traced.jaxpr.consts, program):
        lifted, arrays = captures.as_arguments(function, traced)
        traced = _trace(lifted, (arrays, *args), kwargs, platform)
        program = from_traced(traced, platform)
        convention = dataclasses.replace(program.convention, bound=((arrays,), {}))
        caveats = (*program.caveats, captures.taken_as_arguments(arrays))
        program = dataclasses.replace(program, convention=convention, caveats=caveats)
    if arrays := captures.copied(list(captures.all_constants(traced.jaxpr)), program):
        return dataclasses.replace(program, caveats=(*program.caveats, captures.copied_whole(arrays)))
    return program


def _from_library(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None) -> Program:
    """What a partial has bound is passed as arguments, since a trace must not update the user's own objects.

    Python numbers are traced if the function allows it, so that a run may pass others.
    """
    bound = functools.partial(function)  # which flattens a partial of a partial
    call, fixes = libraries.traceable(bound.func), False
    args, kwargs = (*bound.args, *args), {**bound.keywords, **kwargs}
    try:
        program = from_traced(_trace(call, args, kwargs, platform), platform)
    except InputError:
        fixes = True
        program = from_traced(_trace(call, libraries.fixing(args), libraries.fixing(kwargs), platform), platform)
    convention, high = program.convention, program.convention.high_out
    returned = convention.out_tree.children()[0]
    if high:
        high = HighTypes(high.tree.children()[0], high.types[: high.tree.children()[0].num_leaves])
    convention = dataclasses.replace(
        convention,
        out_tree=returned,
        results=convention.results[: returned.num_leaves],
        bound=(bound.args, bound.keywords),
        fixes=fixes,
        high_out=high,
    )
    return dataclasses.replace(program, convention=convention)


def lower(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None) -> jax.stages.Lowered:
    return lower_traced(_trace(function, args, kwargs, platform), platform)


def _trace(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None) -> jax.stages.Traced:
    lacks_the_card = platform == "cuda" and jax.default_backend() != "gpu"
    with (
        _blaming_the_function(function),
        jax_private.cudnn_of_an_h100() if lacks_the_card else contextlib.nullcontext(),
    ):
        jitted = function if libraries.is_jax_jit(function) else jax.jit(function)
        return jitted.trace(*args, **kwargs)


def lower_traced(traced: jax.stages.Traced, platform: str | None) -> jax.stages.Lowered:
    """With no platform named, lowers for the arguments' devices, or for the CPU if the mesh is abstract."""
    with _blaming_the_function(traced):
        if platform is None:
            try:
                return traced.lower()
            except (RuntimeError, ValueError) as error:
                if "lowering_platforms" not in str(error):
                    raise
        try:
            return traced.lower(lowering_platforms=(platform or "cpu",))
        except ValueError as error:
            if "AbstractMesh cannot be used" not in str(error):
                raise
        with jax_private.partitioning_without_devices(traced):
            return traced.lower(lowering_platforms=(platform or "cpu",))


@contextlib.contextmanager
def _blaming_the_function(function: Any) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        name = getattr(function, "__name__", None) or getattr(function, "fun_name", "the function")
        cause = f"{type(error).__name__}: {str(error).strip()[:1500]}"
        advice = ' Predict with platform="gpu", which needs no card.' if "cuDNN is not detected" in cause else ""
        raise InputError(f"JAX could not lower {name} with these arguments. {cause}{advice}") from error


def from_traced(traced: jax.stages.Traced, platform: str | None) -> Program:
    return from_lowered(lower_traced(traced, platform), traced)


def from_lowered(lowered: jax.stages.Lowered, traced: jax.stages.Traced | None = None) -> Program:
    lowering = jax_private.lowering_of(lowered)
    mlir = lowered.compiler_ir("stablehlo")
    module = read.read(_refined(mlir) if lowering.has_symbolic_shapes else mlir)
    module.partitioners = {callback.key: LivePartitioner(callback) for callback in lowering.partition_callbacks}
    mended = checks.count_partitions(module)

    in_tree: Any = lowered.in_tree
    given = [*map(_constant, lowering.constants), *map(Slot, range(in_tree.num_leaves))]
    slots = [Slot()] * lowering.tokens + [slot for i, slot in enumerate(given) if i in lowering.kept]
    slots += map(_constant, lowering.refs or ())
    slots = [Slot() if arg.type is TOKEN else slot for slot, arg in zip(slots, module.main.body.args)]
    convention = Convention(
        lowered.in_tree,
        tuple(slots),
        lowered.out_tree,
        tuple(lowering.tokens + i for i in lowering.results),
        tuple(getattr(aval, "dtype", None) for aval in lowering.results.values()),
        high_in=lowering.high_in,
        high_out=lowering.high_out,
    )

    meshes = {id(s.mesh): s.mesh for s in lowering.shardings if isinstance(s, jax.sharding.NamedSharding)}
    return Program(
        module,
        convention,
        platform=lowering.platform,
        devices=lowering.devices if len(lowering.devices) == module.replicas * module.partitions else (),
        jax_meshes=(*meshes.values(), *filter(None, [lowering.context_mesh])),
        callbacks=lowering.callbacks,
        lowered=None if mended else lowered,
        keepalive=lowered,
        compiler_options=lowering.compiler_options,
        partition_callbacks=lowering.partition_callbacks,
        unread=unread.of_lowered(lowered, traced, slots),
        caveats=(
            *([_REFS_ARE_NOT_WRITTEN] if lowering.refs is not None else []),
            *_unread_mesh(lowered, module.partitions),
        ),
    )


def _unread_mesh(lowered: jax.stages.Lowered, partitions: int) -> Iterator[Caveat]:
    """JAX drops the arguments that are never read, and their mesh with them."""
    for aval in jax_private.argument_types(lowered) if partitions == 1 else ():
        if (sharding := getattr(aval, "sharding", None)) and sharding.mesh.size > 1:
            yield Caveat(
                f"The {format_type(aval.dtype.name, aval.shape)} on {sharding.mesh.size} devices is never read, so JAX "
                "leaves it out and compiles for one device. Give out_shardings if the results are to be sharded."
            )
            return


def _constant(value: Any) -> Slot:
    return Slot(constant=value)


def _refined(mlir: Any) -> Any:
    """A copy in which every shape that depends on a symbolic dimension is known."""
    from jax.extend.mlir import refine_polymorphic_shapes

    bytecode = io.BytesIO()
    mlir.operation.write_bytecode(bytecode)
    try:
        return bindings.parse(
            refine_polymorphic_shapes(
                bytecode.getvalue(), enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=True
            )
        )
    except RuntimeError as error:
        raise InputError(
            f"The arguments do not fit the exported function's symbolic shapes: {str(error)[:600]}"
        ) from None


def from_exported(
    exported: jax.export.Exported, args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None
) -> Program:
    platform = platform or ("cpu" if "cpu" in exported.platforms else exported.platforms[0])
    if platform not in exported.platforms:
        raise InputError(f"This was exported for {', '.join(exported.platforms)}. Export it for {platform} too.")
    symbols = sorted({str(size) for aval in exported.in_avals for size in aval.shape if not isinstance(size, int)})
    if symbols and not (args or kwargs):
        raise InputError(
            f"The exported function needs the size of dimension {', '.join(map(repr, symbols))}. "
            "Pass its arguments, as arrays or ShapeDtypeStructs."
        )
    if symbols:
        args, kwargs = _sharded_as_exported(exported, args, kwargs)
        return from_lowered(lower(exported.call, args, kwargs, platform))

    module, _ = saved.parse(bytes(exported.mlir_module_serialized))
    checks.count_partitions(module)
    tokens = len(exported.ordered_effects)
    chooser = [_constant(np.int32(exported.platforms.index(platform)))] if len(exported.platforms) > 1 else []
    slots = (*chooser, *[Slot()] * tokens, *map(Slot, exported.module_kept_var_idx))
    results = tuple(range(tokens, tokens + len(exported.out_avals)))
    dtypes = tuple(aval.dtype for aval in exported.out_avals)
    convention = Convention(exported.in_tree, slots, exported.out_tree, results, dtypes)
    return Program(module, convention, platform, unread=unread.of_exported(exported, slots))


def _sharded_as_exported(exported: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The arguments' shapes, with the shardings that were fixed at export."""
    tree: Any
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    if tree != exported.in_tree:
        raise InputError(f"The exported function takes {exported.in_tree}, not {tree}. Pass arguments laid out so.")
    with _blaming_the_function(exported):
        structs = [
            jax.ShapeDtypeStruct(np.shape(leaf), aval.dtype, sharding=sharding)
            for leaf, aval, sharding in zip(leaves, exported.in_avals, jax_private.argument_shardings(exported))
        ]
    return tree.unflatten(structs)
