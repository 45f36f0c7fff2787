"""Why a value has the sharding that it has.

`value`, `giver` and `op` are nodes of the annotated module. They are typed loosely because records come before the IR.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from spmdsim.records.source import Source
from spmdsim.sharding.mesh import Axis
from spmdsim.sharding.notation import format_axes
from spmdsim.sharding.sharding import Sharding

Kind = Literal["argument", "result", "constraint", "shard_map", "annotation", "forward", "backward", "across", "tied"]
ANNOTATIONS = ("argument", "result", "constraint", "shard_map", "annotation")


class Cause(NamedTuple):
    """One link of a chain: dimension `dim` of `value` got `axis` from `giver`, through `op`.

    The `kind` is `forward` from an operand to a result, `backward` from a result to an operand, `across` between two
    operands or two results, and `tied` for a loop's carry or a `shard_alike` group. The last link of a chain has no
    giver, and one of the `ANNOTATIONS` as its kind; `index` says which argument or result that is.
    """

    kind: Kind
    value: Any
    dim: int
    axis: Axis
    op: Any = None
    giver: Any = None
    source: Source = Source()
    round: str = ""
    index: int | None = None  # type: ignore[assignment]  # It hides a tuple's method.
    name: str = ""

    @property
    def is_annotation(self) -> bool:
        return self.kind in ANNOTATIONS

    def __str__(self) -> str:
        has, where = f"{self.value!r} has {self.axis} on dimension {self.dim}", _place(self.op, self.source)
        if self.kind in ("argument", "result"):
            return f"{has} because {self.kind} {self.name or self.index} is given so"
        if self.is_annotation:
            return f"{has} because the {where} says so"
        if self.kind == "tied":
            return f"{has} because it is tied to {self.giver!r}"
        return f"{has} from {self.giver!r}, {self.kind} through {where}"


class Conflict(NamedTuple):
    """At `op`, `giver` has `axes` on a dimension that is `dim` of `value`, which did not take them for a `reason`."""

    value: Any
    dim: int
    axes: tuple[Axis, ...]
    giver: Any
    op: Any
    source: Source
    reason: str

    def __str__(self) -> str:
        offer = f"{format_axes(self.axes)} from {self.giver!r}"
        where = _place(self.op, self.source)
        return f"{offer} did not reach dimension {self.dim} of {self.value!r} through {where}: {self.reason}"


class Step(NamedTuple):
    """`value` came to have `sharding`, from the `givers` and through `op`. The user's own annotation has neither.

    A step that crosses the function's return has a giver and no op. Dimensions may still be open at this point.
    """

    value: Any
    sharding: Sharding
    op: Any
    givers: tuple[Any, ...]
    round: str


def _place(op: Any, source: Source) -> str:
    name = op.name.removeprefix("sdy.") if op else "return"
    return ("constraint" if name == "reshard" else name) + (f" at {source}" if source.stack else "")
