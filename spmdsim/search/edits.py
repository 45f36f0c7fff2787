"""A change to a program that needs no new trace. `trying.py` predicts and prices it.

    Edit(arguments={3: ("a", None)})     is      in_shardings for one argument
    Edit(changed={y: ("a",)})            is      another spec in the constraint that gives y
    Edit(added={h: [("a",), (None,)]})   is      two new constraints on h

Arguments and results go by their positions in the entry function. Other values and ops are those of the annotated
module, since that is what a search reads.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from spmdsim.analysis.op_names import CONSTRAINT, constraint_called
from spmdsim.analysis.wrappers import is_constraint
from spmdsim.ir import Op, Value
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.sharding import Sharding
from spmdsim.sharding.spec import Spec


class Edit(NamedTuple):
    arguments: Mapping[int, Spec | Sharding | None] = {}
    """None leaves an argument to propagation, and likewise a result."""
    results: Mapping[int, Spec | Sharding | None] = {}
    donated: Mapping[int, bool] = {}
    changed: Mapping[Value, Spec | None] = {}
    """New specs for the constraints that have these results. None removes the constraint."""
    added: Mapping[Value, Sequence[Spec]] = {}
    """New constraints, which all the users of a value read."""
    before: Mapping[tuple[Op, Value], Sequence[Spec]] = {}
    """New constraints that only one op reads. If that is a loop, they stand before it."""
    narrowed: Mapping[Value, tuple[str, Spec | None]] = {}
    """Values whose later casts to a type are done at once, with a constraint on what the cast gives."""
    mesh: Mesh | None = None
    """A new mesh. Each sharding that the edit leaves alone keeps the names of its axes."""

    @property
    def key(self) -> Hashable:
        """Equal for equal edits."""
        parts: Any = self[:-1]
        return self.mesh, *(frozenset(part.items()) for part in parts)

    @property
    def touches_the_body(self) -> bool:
        return bool(self.changed or self.added or self.before or self.narrowed)


def merged(edits: Iterable[Edit]) -> Edit:
    """A later edit overrides an earlier one. The same edit may come once for each layer, and is read once."""
    distinct = [*{id(edit): edit for edit in reversed([*edits])}.values()][::-1]
    rows: Any = (edit[:-1] for edit in distinct)
    fields: Any = ({key: new for part in parts for key, new in part.items()} for parts in zip(*rows))
    return Edit(*fields)._replace(mesh=next((edit.mesh for edit in reversed(distinct) if edit.mesh), None))


def is_from_type(constraint: Op) -> bool:
    """On explicit axes JAX follows each op with a constraint that states its type. The user wrote none of those."""
    return constraint_called(constraint.loc.source) != CONSTRAINT


def as_written(value: Value) -> Value:
    """An annotated value, or the value behind it if propagation added the reshard that gives it."""
    while (op := value.op) and op.name == "sdy.reshard" and not is_constraint(op):
        value = op.operands[0]
    return value
