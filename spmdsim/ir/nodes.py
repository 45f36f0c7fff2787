"""Values, ops, blocks, functions and modules.

    %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<2x4xf32>) -> tensor<4x2xf32>

is `Op("transpose", (v0,), (tensor((4, 2), "f32"),), Attrs(permutation=(1, 0)))`. StableHLO's own ops drop their
prefix; the others keep it: `func.call`, `chlo.erf`, `sdy.sharding_constraint`.

A module is immutable once the stage that built it has returned it. A stage edits only the nodes that it made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, NoReturn, Protocol, Self

from spmdsim.errors import UnsupportedError
from spmdsim.ir.attrs import NO_ATTRS, Attrs
from spmdsim.ir.location import NOWHERE, Location
from spmdsim.ir.types import Type
from spmdsim.records.reason import Reason
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.notation import format_type
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.tiling import Tiling

_new = object.__new__


class Uncopied:
    """Part of a program, which is immutable and holds jaxlib's objects. A copy is the same object."""

    __slots__ = ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "A plan, a cost, a memory estimate and a trace hold a whole program, which cannot be pickled. "
            "Pickle their collectives, findings or figures, or use plan.save."
        )


class Value(Uncopied):
    """The result of `op`, or a block's argument if `op` is None. Values hash by identity.

    Wherever MLIR keeps a value's sharding, it is in `sharding` here: an op's or an argument's `sdy.sharding`, the
    target of a constraint or reshard, the `out_shardings` of a region, a named computation's `in_shardings`.
    Only a manual computation's `in_shardings` stay in its `attrs`, since they describe the global operands.
    """

    __slots__ = ("op", "sharding", "type", "uses")
    uses: list[Op]
    """Only in an open `Graph`. An op is listed once for each of its operands."""

    def __init__(self, type: Type, op: Op | None = None, sharding: Sharding | None = None) -> None:
        self.type = type
        self.op = op
        self.sharding = sharding

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    def __repr__(self) -> str:
        return format_type(self.type.dtype, self.shape, self.sharding) if self.type.is_tensor else self.type.text


class Op(Uncopied):
    """One operation, which makes a fresh value for each of `types`.

    `origin` is the op of the previous stage that this one was made for, and `why` is a collective's reason.
    """

    __slots__ = ("attrs", "block", "loc", "name", "operands", "origin", "position", "regions", "results", "why")
    block: Block | None
    """Only in an open `Graph`. None once the op is removed."""
    position: int
    """Likewise. It is roughly in program order: a new op has that of the one it stands for."""

    def __init__(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        attrs: Attrs = NO_ATTRS,
        regions: Sequence[Block] = (),
        loc: Location = NOWHERE,
        origin: Op | None = None,
        why: Reason | None = None,
    ) -> None:
        self.name = name
        self.operands = operands
        self.results = (Value(types[0], self),) if len(types) == 1 else tuple([Value(t, self) for t in types])
        self.attrs = attrs
        self.regions = regions
        self.loc = loc
        self.origin = origin
        self.why = why

    @property
    def result(self) -> Value:
        return self.results[0]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.operands))}) -> {', '.join(map(repr, self.results))}"


class StandIn(Op):
    """An op that does the work of its `origin` in a later form of the same module, and may share its results."""

    __slots__ = ()


def computed(
    name: str, operands: Sequence[Value], type: Type, attrs: Attrs, loc: Location, origin: Op | None, into: list[Op]
) -> Value:
    """Appends an op with one result and no regions to a list, and gives the result.

    Every stage does this for nearly every op, and it takes a third longer through the two constructors.
    """
    op, value = _new(Op), _new(Value)
    value.type, value.op, value.sharding = type, op, None
    op.name, op.operands, op.results = name, operands, (value,)
    op.attrs, op.loc, op.origin = attrs, loc, origin
    op.regions, op.why = (), None
    into.append(op)
    return value


class Block:
    """The body of a function or region. Its terminator is not among `ops`: `returns` holds what that yields.

    The ops may use values of enclosing blocks. An op's first region may list in `closure` the order in which HLO
    passes those to the op.
    """

    __slots__ = ("args", "closure", "ops", "returns")

    def __init__(self, args: Sequence[Value], ops: list[Op] | None = None, returns: Sequence[Value] = ()) -> None:
        self.args = args
        self.ops = [] if ops is None else ops
        self.returns = returns
        self.closure: Sequence[Value] = ()

    def walk(self) -> Iterator[Op]:
        """Every op, nested ones too, each before those inside it."""
        for op in self.ops:
            yield op
            if op.regions:
                for region in op.regions:
                    yield from region.walk()

    def captures(self) -> list[Value]:
        """The values of enclosing blocks that are used in here, in order of first use."""
        inside, used = set(self.args), list(self.returns)
        operands: list[Value] = []
        for op in self.walk():
            operands += op.operands
            inside.update(op.results)
            for region in op.regions:
                inside.update(region.args)
                used += region.returns
        return [value for value in dict.fromkeys(operands + used) if value not in inside]


@dataclass(eq=False)
class Function:
    """The per-argument and per-result sequences are each either empty or complete.

    `arg_names` are the pytree paths that JAX gave, such as `params['up']`, or empty strings. `arg_attrs` hold the rest
    of what MLIR has there, such as `jax.buffer_donor` and `tf.aliasing_output`.
    """

    name: str
    body: Block
    result_shardings: Sequence[Sharding | None] = ()
    arg_names: Sequence[str] = ()
    arg_attrs: Sequence[Attrs] = ()
    result_attrs: Sequence[Attrs] = ()
    attrs: Attrs = NO_ATTRS
    loc: Location = NOWHERE


class PerDevice(NamedTuple):
    """A program for one device, and the tilings in which it takes its operands and gives its results."""

    module: Module
    operands: tuple[Tiling, ...]
    results: tuple[Tiling, ...]


class Partitioner(Protocol):
    """The user's Python behind one `custom_partitioning`."""

    @property
    def per_device(self) -> Callable[..., PerDevice]:
        """What `partition` makes of the operands and the results, each given as a tuple of (type, tiling)."""

    @property
    def whole(self) -> Module:
        """The function itself, on whole arrays."""


@dataclass(eq=False)
class Module(Uncopied):
    """`entry` names the function that runs. `per_device` marks a program that is already partitioned.

    `partitioners` has one for each `custom_partitioning`, by the call's `backend_config`. A saved module has none.
    """

    functions: dict[str, Function]
    entry: str = "main"
    name: str = ""
    replicas: int = 1
    partitions: int = 1
    meshes: tuple[Mesh, ...] = ()
    per_device: bool = False
    attrs: Attrs = field(default=NO_ATTRS)
    partitioners: Mapping[str, Partitioner] = field(default_factory=dict)

    @property
    def main(self) -> Function:
        return self.functions[self.entry]

    @property
    def mesh(self) -> Mesh | None:
        """The first mesh that spans all partitions: the one by whose axes collectives are named."""
        return next((mesh for mesh in self.meshes if mesh.shape and mesh.size == self.partitions), None)

    def with_main(self, **changes: Any) -> Module:
        """This module with some fields of its entry function changed, such as `body`."""
        return replace(self, functions=self.functions | {self.entry: replace(self.main, **changes)})

    def walk(self) -> Iterator[Op]:
        return chain.from_iterable(function.body.walk() for function in self.functions.values())
