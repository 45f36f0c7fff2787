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
from spmdsim.compiler.propagation import Annotated, propagate, repropagate
from spmdsim.compiler.simplify import gspmd
from spmdsim.frontend.program import Program
from spmdsim.search.editor import Editor
from spmdsim.search.edits import Edit


def edited_program(edit: Edit, prediction: Prediction) -> Program:
    """The program as the user wrote it, with the edit made. A value in a function is edited for all its calls."""
    program = prediction.program
    module = Editor(edit, prediction, prediction.lineage.written or program.module, inlined=False).module()
    if gspmd.CAVEAT in prediction.guesses:  # The module has Shardy's annotations by now, and would not get it again.
        program = dataclasses.replace(program, caveats=(*program.caveats, gspmd.CAVEAT))
    return program.with_module(module)


def propagated_with(edit: Edit, prediction: Prediction) -> Annotated:
    """Only the shardings that an edit leads to."""
    module = Editor(edit, prediction, prediction.annotated.problem.module).module()
    return propagate(module, prediction.options.behaviours)


def predict_with(edit: Edit, prediction: Prediction, program: Program | None = None) -> Prediction:
    """The new prediction's program is the edited simplified module, unless the `edited_program` is given."""
    with gc_paused():
        editor = Editor(edit, prediction, prediction.annotated.problem.module)
        module, lineage = program.module if program else None, prediction.lineage
        if module is None or not editor.only_at_entry:
            module, steps = editor.module(), [*lineage.replacements, editor.copies]
            lineage = dataclasses.replace(lineage, replacements=steps) if program else Lineage()
        if editor.only_at_entry:  # Even propagation's network is used again.
            args = [arg.sharding for arg in module.main.body.args]
            annotated = repropagate(prediction.annotated, args, module.main.result_shardings)
        else:
            annotated = propagate(module, prediction.options.behaviours)
        return predict_annotated(program or prediction.program.with_module(module), annotated, prediction, lineage)
