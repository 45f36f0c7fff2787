"""What the checks look at, and what they report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from spmdsim._util.positions import first_positions
from spmdsim.analysis.collectives import collectives
from spmdsim.analysis.explain.arrays import ArrayNames
from spmdsim.analysis.explain.reshards import Reshard
from spmdsim.analysis.names import argument_names, at_line, axes_of, constraints
from spmdsim.analysis.op_names import CALLBACK, called
from spmdsim.compiler.driver import optimized
from spmdsim.compiler.prediction import Prediction
from spmdsim.cost.kernels.graph import Kernels, kernels_of
from spmdsim.cost.kernels.kernel import Kernel
from spmdsim.cost.targets import Target
from spmdsim.ir import Op, Type, Value
from spmdsim.ir.dataflow import Users, handed_over, users
from spmdsim.ir.evaluate import Scalars
from spmdsim.records.collective import Collective
from spmdsim.records.source import Source
from spmdsim.search.annotations import Annotations
from spmdsim.search.dimensions import Dimensions, ops_with_runs
from spmdsim.search.edits import Edit, is_from_type
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.spec import Spec

COSTLY_SHARDING = "costly-sharding"
"""The name of a finding that has no more particular one."""
_SMALL = 64  # Ops in the expression for an index.


class Fix(NamedTuple):
    """In `text`, `<argument>` stands for `argument`, so that the same fix for many layers can name them all.

    One without an `edit` needs a new trace, and so cannot be tried.
    """

    text: str
    specs: tuple[Spec, ...] = ()
    argument: str | None = None
    edit: Edit | None = None


class Occurrence(NamedTuple):
    """One place that may be wasteful. In `message`, `<subject>` stands for `subject`, which may differ by layer.

    The waste is at most the `needless` share of its `collectives`, and the bytes `held`, the `flops` and the bytes
    `written` to memory by one device, or the `seconds` of its kernels. A fix that cannot be tried would take `price`
    more bytes of memory, and if `needless` is -1 it would do the collectives twice.
    `fixes` gives the likeliest first, and is called only if the waste is large enough to matter.
    Occurrences that name the same `cause`, such as a setting, are one finding wherever they are.
    """

    name: str
    source: Source
    message: str
    subject: str
    fixes: Callable[[], Iterable[Fix]]
    collectives: Sequence[Collective] = ()
    held: int = 0
    flops: float = 0
    written: int = 0
    needless: float = 1
    price: int = 0
    cause: str = ""
    seconds: float = 0
    is_a_guess: bool = False
    """Such a one is often meant, and its fixes often fail."""
    is_a_fault: bool = False
    """Such a one is reported whatever it costs."""


def only(fix: Fix) -> Callable[[], Iterable[Fix]]:
    return lambda: [fix]


class CheckContext:
    """A prediction, with the indexes that several checks need."""

    def __init__(self, prediction: Prediction, skip: frozenset[str], chip: Target) -> None:
        self.prediction, self.skip, self.chip = prediction, skip, chip
        self.module = prediction.partitioned.module
        self.mesh = prediction.mesh or Mesh({})
        self.collectives = collectives(self.module)
        self.array_names = ArrayNames(prediction)
        self.dimensions = Dimensions(prediction)
        self.scalars = Scalars(self.module.partitions)
        self.claimed: set[Op] = set()  # The per-device collectives that a check has reported.
        self.changes: dict[tuple[Op, Spec], Edit] = {}  # By the first constraint of a line, and its new spec.

    def unclaimed(self, inside: Op | None = None) -> list[Collective]:
        """All of them, or those in one per-device loop."""
        listed = self.collectives if inside is None else self._in_loops[inside]
        return [c for c in listed if c._op not in self.claimed and c._op.origin not in self.guessed]

    @cached_property
    def _in_loops(self) -> dict[Op, list[Collective]]:
        made_by = self.collectives.by(lambda c: c._op)
        return {
            loop: [c for region in loop.regions for op in region.walk() for c in made_by.get(op, ())]
            for loop in self.loops
        }

    @cached_property
    def argument_numbers(self) -> dict[str, int]:
        return first_positions(argument_names(self.prediction))

    @cached_property
    def result_numbers(self) -> dict[Value, int]:
        """Where each annotated value that the function returns first stands among its results."""
        return first_positions(self.prediction.annotated.module.main.body.returns)

    @cached_property
    def guessed(self) -> set[Op]:
        """The annotated ops that have a caveat, and those that have no sharding only because they follow one."""
        doubted = {caveat.source for caveat in self.prediction.caveats}
        guessed: set[Op] = set()
        for op, _ in self.automatic if doubted else ():
            is_known = called(op) == CALLBACK or not (op.loc.source.stack or op.name == "custom_call")
            follows = any(value.op in guessed and not axes_of(value) for value in op.operands)
            if follows or (op.loc.source in doubted and not is_known):
                guessed.add(op)
        return guessed

    @cached_property
    def users(self) -> Users:
        """Those of the per-device values."""
        return users(self.module.main.body)

    @cached_property
    def automatic(self) -> list[tuple[Op, int]]:
        """The annotated ops outside manual regions, each with the number of times that it runs."""
        return list(self.dimensions.runs.items())

    @cached_property
    def loops(self) -> list[Op]:
        """The per-device loops, outer ones first."""
        return [op for op in self.module.walk() if op.name == "while"]

    @cached_property
    def times(self) -> dict[Op, int]:
        """How often each per-device op runs."""
        return dict(ops_with_runs(self.module.main.body))

    @cached_property
    def kernels(self) -> Kernels:
        """Those of the finished program."""
        return kernels_of(optimized(self.prediction))

    @cached_property
    def launched(self) -> list[tuple[Kernel, int]]:
        """A GPU's kernels, and how often each runs. Too little is known of other chips' to blame any."""
        return list(self.kernels.launched()) if self.prediction.options.platform == "gpu" else []

    @cached_property
    def handed_over(self) -> dict[Value, Sequence[Value]]:
        """Among the values of the `kernels`."""
        return handed_over(self.kernels.module.walk())

    @cached_property
    def stacks(self) -> set[Type]:
        """The types of the arrays that a loop fills or reads a row at a time, as a scan does."""
        rows = {
            op: op.result if op.name == "dynamic_slice" else op.operands[1]
            for op, times in self.automatic
            if times > 1 and op.name in ("dynamic_slice", "dynamic_update_slice")
        }
        return {op.operands[0].type for op, row in rows.items() if row.shape == (1, *op.operands[0].shape[1:])}

    @cached_property
    def constraints(self) -> dict[Value, Op]:
        """Those that the user wrote, by the values whose shardings they fix."""
        return {v: op for v, op in constraints(self.prediction.annotated.module).items() if not is_from_type(op)}

    @cached_property
    def annotations(self) -> Annotations:
        return Annotations(self.prediction, self.dimensions, self.skip)

    @property
    def is_explicit(self) -> bool:
        return self.annotations.is_explicit

    def copies_of(self, constraint: Op) -> list[Op]:
        """All that one line of the source wrote: in each layer, and in the recomputed and the backward pass."""
        return self._constraints_by_line[self._line_of(constraint)]

    @cached_property
    def _constraints_by_line(self) -> dict[object, list[Op]]:
        lines: dict[object, list[Op]] = defaultdict(list)
        for op in dict.fromkeys(self.constraints.values()):
            lines[self._line_of(op)].append(op)
        return lines

    def _line_of(self, constraint: Op) -> object:
        written = constraint.result
        return constraint.loc.source.skipping(self.skip).shown_frames, written.shape, written.sharding

    def line(self, source: Source) -> str:
        """`model.py:12`."""
        return str(Source(source.skipping(self.skip).stack))

    def at(self, source: Source) -> str:
        return at_line(source, self.skip)

    def moved(self, reshard: Reshard) -> str:
        """What to call the array that is moved: by its argument, or else by the op that made it."""
        maker, is_operand = reshard.input.op, reshard.why.operand is not None
        while is_operand and maker is not None and maker.origin is reshard.origin and maker.operands:
            maker = maker.operands[0].op
        made = f"the result of the {called(maker.origin)}" if maker and maker.origin else "an array"
        return self.array_names.argument_behind(reshard.input) or made

    def is_constant(self, value: Value) -> bool:
        """Whether a small value depends on no argument."""
        values = [value]
        for value in values:
            if value.op is None or value.op.regions or len(values) > _SMALL:
                return False
            values += value.op.operands
        return True
