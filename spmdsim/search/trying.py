"""The one way to try a change: make an `Edit`, and predict again with no new trace.

    after = predict_with(Edit(arguments={0: ("data", None)}), prediction)

The program has been read and simplified, and that is not done again. Only propagation and what follows it are.
"""

from __future__ import annotations

import dataclasses

from spmdsim._util.gc_pause import gc_paused
from spmdsim.compiler.driver import predict_annotated
from spmdsim.compiler.lineage import Lineage
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation import propagate, repropagate
from spmdsim.compiler.simplify import gspmd
from spmdsim.frontend.program import Program
from spmdsim.ir import Module
from spmdsim.search.editor import Editor
from spmdsim.search.edits import Edit


def edited_program(edit: Edit, prediction: Prediction) -> Program:
    """The program as the user wrote it, with the edit made. A value in a function is edited for all its calls."""
    program = prediction.program
    module = Editor(edit, prediction, prediction.lineage.written or program.module, inlined=False).module()
    if gspmd.CAVEAT in prediction.guesses:  # The module has Shardy's annotations by now, and would not get it again.
        program = dataclasses.replace(program, caveats=(*program.caveats, gspmd.CAVEAT))
    return program.with_module(module)


def predict_with(edit: Edit, prediction: Prediction, program: Program | None = None) -> Prediction:
    """The new prediction's program is the edited simplified module, unless the `edited_program` is given."""
    with gc_paused():
        editor = Editor(edit, prediction, prediction.annotated.problem.module)
        if program and not (edit.touches_the_body or edit.donated or editor.is_moving):
            return _predicted(edit, program.module, prediction, program, prediction.lineage)
        module, old = editor.module(), prediction.lineage
        lineage = Lineage(old.written, old.copies, [*old.replacements, editor.copies]) if program else Lineage()
        return _predicted(edit, module, prediction, program or prediction.program.with_module(module), lineage)


def _predicted(edit: Edit, module: Module, earlier: Prediction, program: Program, lineage: Lineage) -> Prediction:
    """Where only the entry's shardings are new, even propagation's network is used again."""
    if edit.touches_the_body or edit.donated or module.mesh is not earlier.annotated.problem.module.mesh:
        annotated = propagate(module, earlier.options.behaviours)
    else:
        args = [arg.sharding for arg in module.main.body.args]
        annotated = repropagate(earlier.annotated, args, module.main.result_shardings)
    return predict_annotated(program, annotated, earlier, lineage)
