"""Converting to HLO and back: Shardy does not see the module that JAX lowered, but what XLA makes of it.

    simplifier folds each function on its own, and copies each callee into its caller
    arrange    puts the ops in HLO's order and spelling, and drops the dead ones

Order and use counts settle conflicts in propagation, so these passes fold what XLA folds and no more.
XLA: `MlirToXlaComputation`, the `spmd-partitioner` pipeline up to `ShardyXLA`, and `ConvertHloToStablehlo`.

One difference is deliberate. XLA drops an `sdy.sharding` that is written on an ordinary op. We keep it, so that
`plan.annotated` can be read back, unless the op is a custom call with several results.
"""

from __future__ import annotations

import dataclasses
from operator import attrgetter

from spmdsim.compiler.lineage import Lineage
from spmdsim.compiler.passes import Compilation, module_pass
from spmdsim.compiler.simplify.to_hlo.arrange import arrange
from spmdsim.compiler.simplify.to_hlo.simplifier import Simplifier
from spmdsim.ir import Block, Module


@module_pass("convert to HLO", xla="MlirToXlaComputation")
def convert_to_hlo(module: Module, compilation: Compilation) -> Module:
    """A copy of `module` as Shardy receives it: the entry function, and any that a custom call names."""
    simplifier = Simplifier(module, compilation.behaviours)
    body = simplifier.entry()
    arrange(body, simplifier.builder, simplifier.builder.early_results)
    compilation.lineage = Lineage(module, simplifier.copies, [simplifier.builder.aliases])
    if any(map(attrgetter("origin"), module.main.body.ops)):
        _skip_a_stage_of_origins(body)
    functions = {module.entry: dataclasses.replace(module.main, body=body)}
    functions.update((name, module.functions[name]) for name in simplifier.named if name in module.functions)
    return dataclasses.replace(module, functions=functions)


def _skip_a_stage_of_origins(block: Block) -> None:
    """An earlier pass made a copy too. An op's origin is to be in the module that the user gave."""
    for op in block.ops:
        for region in op.regions if op.origin is None or op.regions is not op.origin.regions else ():
            _skip_a_stage_of_origins(region)
        op.origin = op.origin and op.origin.origin
