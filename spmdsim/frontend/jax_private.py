"""Every private name of JAX that spmdsim uses. When a release renames one, this is the file to change.

JAX's public `Lowered` gives the module, but not how to call it: which arguments were dropped as unused, or the values
of the constants that were hoisted. Those are copied into records of our own. A jax that lacks a name gets a message.

Four kinds of code cannot come through here, and `tests/frontend/test_jax_private.py` lists them:

- `watching/` replaces parts of JAX while it follows a script.
- `frontend/startup.py`, `frontend/unpack.py` and `xla/worker.py` run in a child process, without the rest of spmdsim.
- `ir/` is built on `jaxlib.mlir`, the bindings of MLIR itself.
- `runtime/pjrt.py`, which lies below this folder, takes `DeviceList` from `jaxlib.xla_client`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from spmdsim._util.jax_version import lacking, relying_on_jax
from spmdsim.errors import InputError


class HighTypes(NamedTuple):
    """JAX hands a program some values, such as 0.12's unreduced arrays, as a list of plain arrays.

    `tree` and `types` are the user's view, in which each of those is one leaf.
    """

    tree: Any
    types: Sequence[Any]

    @relying_on_jax()
    def parts(self, leaves: Sequence[Any]) -> list[Any]:
        for leaf, type in zip(leaves, self.types):
            if type.is_high and getattr(leaf, "aval", None) != type:
                raise InputError(f"An argument must be {type}. Pass that, or predict again for this one.")
        return [x for leaf, type in zip(leaves, self.types) for x in (type.lower_val(leaf) if type.is_high else [leaf])]

    @relying_on_jax()
    def joined(self, parts: Sequence[Any], join: Callable[[Any, list[Any]], Any]) -> Any:
        rest = iter(parts)
        return self.tree.unflatten(
            [join(type, [*islice(rest, len(type.lo_ty()))]) if type.is_high else next(rest) for type in self.types]
        )

    def whole(self, parts: Sequence[Any]) -> Any:
        return self.joined(parts, lambda type, own: type.raise_val(*own))


class ShardedShape(NamedTuple):
    """An array as XLA describes it to a partition function. `sharding` is in HLO's spelling."""

    dtype: str
    shape: tuple[int, ...]
    sharding: str


class PartitionCallback(NamedTuple):
    """What JAX keeps alive for one `custom_partitioning`. Its custom call has `key` as its `backend_config`."""

    key: str
    info: Any

    def partition(
        self, operands: Sequence[ShardedShape], results: Sequence[ShardedShape]
    ) -> tuple[bytes, list[str], list[str]]:
        """JAX's answer to XLA: MLIR for one device, and the shardings of its operands and of its results."""
        with relying_on_jax():
            from jax._src.custom_partitioning import _custom_partitioning_partition as partition
            from jaxlib.xla_client import HloSharding, Shape

        def described(arrays: Sequence[ShardedShape]) -> tuple[list[Any], list[Any]]:
            shapes = [Shape.array_shape(np.dtype(dtype), shape) for dtype, shape, _ in arrays]
            return shapes, [HloSharding.from_string(sharding) for *_, sharding in arrays]

        shapes, shardings = described(results)
        shape = shapes[0] if len(results) == 1 else Shape.tuple_shape(shapes)
        sharding = shardings[0] if len(results) == 1 else HloSharding.tuple_sharding(shape, shardings)
        code, ins, outs = partition(*described(operands), shape, sharding, self.key.encode())
        return code, [*map(str, ins)], [*map(str, [outs] if len(results) == 1 else outs.tuple_elements())]

    def lower_whole(self) -> Any:
        """The MLIR of the function itself. Only JAX's cache of what it has lowered still has its jaxpr."""
        import jax

        with relying_on_jax():
            from jax._src.interpreters.mlir import build_mlir_module_helper
            from jax._src.sharding_impls import ShardingContext

            context, tree = self.info.module_context, self.info.in_tree
            cached = (dict(key.params) for key in context.lowering_cache if key.primitive.name == "custom_partitioning")
            jaxpr = next((params["call"] for params in cached if params["in_tree"] is tree), None)
        if jaxpr is None:
            raise lacking("the jaxpr of a custom_partitioning")
        one_device = ShardingContext(1, (jax.devices()[0],))
        return build_mlir_module_helper(
            jaxpr, name="whole", platforms=context.platforms, backend=context.backend, axis_context=one_device
        )


class Lowering(NamedTuple):
    """What JAX knows of a `Lowered`, and does not tell."""

    platform: str
    devices: tuple[Any, ...]
    has_symbolic_shapes: bool
    tokens: int
    """One for each ordered effect. They are the first arguments and the first results."""
    constants: Sequence[Any]
    """Closed-over arrays that have become arguments."""
    kept: set[int]
    """The places, among the constants and then the user's leaves, of those that the module takes."""
    refs: Sequence[Any] | None
    """Closed-over mutable arrays, which are the last arguments. None if no array at all is mutable."""
    results: dict[int, Any]
    """The type of each result that the user gets, by its place after the tokens."""
    high_in: HighTypes | None
    high_out: HighTypes | None
    shardings: Sequence[Any]
    """Of the arguments, the results and the constraints."""
    context_mesh: Any
    callbacks: tuple[Any, ...]
    compiler_options: tuple[tuple[str, Any], ...]
    """Those that were given to `jax.jit`."""
    partition_callbacks: tuple[PartitionCallback, ...]


@relying_on_jax()
def lowering_of(lowered: Any) -> Lowering:
    lowering = lowered._lowering
    facts = lowering.compile_args
    symbols, mutation = facts["shape_poly_state"], facts["mut"]
    results = enumerate(facts["global_out_avals"])
    return Lowering(
        platform=lowering._platforms[0],
        devices=tuple(lowering._device_list or ()),
        has_symbolic_shapes=symbols is not None and symbols.uses_dim_vars,
        tokens=len(facts["ordered_effects"]),
        constants=lowering.const_args,
        kept=facts["kept_var_idx"],
        refs=mutation.in_mut if mutation else None,
        results={i: aval for i, aval in results if not mutation or mutation.out_mut[i] is None},
        high_in=_high_types(lowered._in_types, lowered.in_tree),
        high_out=_high_types(lowered._out_types, lowered.out_tree),
        shardings=[*facts["in_shardings"], *facts["out_shardings"], *(facts["intermediate_shardings"] or ())],
        context_mesh=facts["context_mesh"],
        callbacks=tuple(facts["host_callbacks"]),
        compiler_options=tuple(lowering._compiler_options_kvs),
        partition_callbacks=tuple(
            PartitionCallback(str(id(info)), info) for info in facts["keepalive"] if hasattr(info, "partition")
        ),
    )


def _high_types(described: Any, plain_tree: Any) -> HighTypes | None:
    return HighTypes(*described) if isinstance(described, tuple) and described[0] != plain_tree else None


@relying_on_jax()
def static_parameters(jitted: Any) -> tuple[Sequence[int], Sequence[str]]:
    """The positions and the names of a jitted function's static arguments."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


@relying_on_jax()
def argument_types(lowered: Any) -> list[Any]:
    """The abstract value of each of the user's arguments, read or not."""
    import jax

    return [info._aval for info in jax.tree.leaves(lowered.args_info)]


@relying_on_jax()
def given_shardings(traced: Any) -> list[Any]:
    """For each of the user's arguments, read or not, its sharding or `jax.jit`'s. A NumPy array has "host"."""
    import jax

    def either(given: Any, asked: Any) -> Any:
        return "host" if given.is_np_array else asked if isinstance(asked, jax.sharding.Sharding) else given.sharding

    pairs = [*zip(traced._meta_tys_flat, traced._params["in_shardings"])]
    return [either(*pair) for pair in pairs[len(pairs) - traced.in_tree.num_leaves :]]


@relying_on_jax()
def argument_shardings(exported: Any) -> Any:
    """The NamedSharding, or None, with which each argument was exported."""
    return exported._in_named_shardings


@contextlib.contextmanager
def partitioning_without_devices(traced: Any) -> Iterator[None]:
    """JAX refuses a `custom_partitioning`, such as cuDNN's attention, on an `AbstractMesh`.

    Yet it wants the devices only to make a `Mesh` for the partition function, and the abstract one does as well.
    """
    from unittest import mock

    with relying_on_jax():
        from jax._src import core, custom_partitioning, dispatch, mesh
        from jax._src.interpreters.mlir import _lowerings
        from jax._src.sharding_impls import ShardingContext

        primitive = custom_partitioning.custom_partitioning_p
        entry, wanting = _lowerings[primitive], dispatch.prim_requires_devices_during_lowering

    def calls_the_host(jaxpr: Any) -> bool:
        names = (eqn.primitive.name for eqn in jaxpr.eqns if eqn.primitive in wanting)
        return any(name.endswith(("callback", "inspect_sharding")) for name in names) or any(
            map(calls_the_host, core.subjaxprs(jaxpr))
        )

    def lower(ctx: Any, *values: Any, **params: Any) -> Any:
        axes = ctx.module_context.axis_context
        if not isinstance(axes, ShardingContext):
            if set(axes.manual_axes) != set(axes.mesh.axis_names):
                raise ValueError("In a shard_map over only some axes, a custom_partitioning needs a Mesh of devices.")
            return entry.rule(ctx, *values, **params)
        avals = *ctx.avals_in, *traced.jaxpr.in_avals
        meshes = (aval.sharding.mesh for aval in avals if isinstance(aval, core.ShapedArray))
        abstract = next((each for each in meshes if each.size == axes.num_devices), None)
        if abstract is None:
            raise ValueError("A custom_partitioning needs to know the mesh. Give an argument a sharding on it.")
        numbered = ShardingContext(abstract.size, tuple(range(abstract.size)), abstract)
        library = SimpleNamespace(Mesh=lambda *_: abstract, thread_resources=mesh.thread_resources)
        with mock.patch.object(custom_partitioning, "mesh_lib", library):
            inner = ctx.replace(module_context=ctx.module_context.replace(axis_context=numbered))
            return entry.rule(inner, *values, **params)

    with (
        mock.patch.object(dispatch, "jaxpr_has_prim_requiring_devices", calls_the_host),
        mock.patch.dict(_lowerings, {primitive: dataclasses.replace(entry, rule=lower)}),
    ):
        yield


@contextlib.contextmanager
def cudnn_of_an_h100() -> Iterator[None]:
    """While JAX traces cuDNN's attention, it asks the library and the card for their versions."""
    from unittest import mock

    with contextlib.ExitStack() as stack:
        with relying_on_jax():
            from jax._src.cudnn import fused_attention_stablehlo as attention

            stack.enter_context(mock.patch.object(attention, "check_cudnn_version", lambda: 91000))
            stack.enter_context(
                mock.patch.object(attention, "check_compute_capability", lambda least: float(least) <= 9)
            )
        yield
