"""What the stages produced, in one record. Everything above this file reads it, and nothing changes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spmdsim.compiler.lineage import Lineage
from spmdsim.ir.nodes import Uncopied

if TYPE_CHECKING:
    from spmdsim.compiler.options import Options
    from spmdsim.compiler.partition import Partitioned
    from spmdsim.compiler.propagation import Annotated
    from spmdsim.frontend.program import Program
    from spmdsim.records.source import Caveat
    from spmdsim.sharding.mesh import Mesh


@dataclass(frozen=True, eq=False)
class Prediction(Uncopied):
    """`program.module` is the input, `annotated.module` has every sharding, and `partitioned.module` is per device.

    `guesses` are the caveats about the compiler, and those of its passes. It `is_optimized` after the later passes.
    """

    program: Program
    annotated: Annotated
    partitioned: Partitioned
    options: Options
    lineage: Lineage
    guesses: tuple[Caveat, ...] = ()
    is_optimized: bool = False
    later_lineage: Lineage = field(default_factory=Lineage)
    """What the later passes made of the values of the per-device program."""

    @property
    def xla(self) -> str:
        """Which XLA was simulated."""
        platform = self.options.platform
        name = f"XLA for {platform.upper()} in jax {self.options.behaviours.version}"
        return f"{name} (not measured)" if platform == "tpu" else name

    @property
    def mesh(self) -> Mesh | None:
        return self.annotated.module.mesh

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        return tuple(
            dict.fromkeys([*self.program.caveats, *self.guesses, *self.annotated.caveats, *self.partitioned.caveats])
        )
