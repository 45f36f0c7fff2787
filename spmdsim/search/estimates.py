"""Ranks edits of an unrolled model without predicting all its layers.

Layers that are alike, and that an edit treats alike, each add the same to the step. So the edit is tried on the model
with one such layer and with three, and the difference is extrapolated to the rest:

    step(32 layers) = step(1 layer) + 31 × (step(3 layers) − step(1 layer)) / 2

That is not exact. XLA batches collectives across layers and overlaps one layer with the next, and a deeper model may
have its peak elsewhere. So an estimate only picks the edits that are worth `predict_with`, and is never reported.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from spmdsim._util.gc_pause import gc_paused
from spmdsim.compiler.driver import predict_annotated
from spmdsim.compiler.lineage import Lineage
from spmdsim.compiler.prediction import Prediction
from spmdsim.compiler.propagation import Annotated, propagate, repropagate
from spmdsim.cost.estimate import Cost
from spmdsim.ir import Module, Op, Value
from spmdsim.ir.dataflow import blocks_in
from spmdsim.ir.ops import WITH_BODY
from spmdsim.ir.repeats import Layers, Node, Shortened, find_layers
from spmdsim.search.editor import Editor, Places
from spmdsim.search.edits import Edit, as_written

_MORE_LAYERS = 2  # With one, the chance effects of a schedule are multiplied too much.
_LARGEST_SHARE = 0.4  # Of the program's ops, in a short model. With more, little time is saved.


class Estimate(NamedTuple):
    step_seconds: float
    peak_memory: float
    bytes_sent: float


class Estimator:
    """For edits of one prediction. The layers are found when the first edit is estimated."""

    def __init__(self, prediction: Prediction, price: Callable[[Prediction], Cost]) -> None:
        self._prediction, self._price = prediction, price
        self._problem = prediction.annotated.problem
        self._short = lru_cache(maxsize=16)(self._shortened)
        self._per_layer: dict[Hashable, list[float]] = {}  # Edits that differ only in a few layers share this.
        self._propagated = WeakKeyDictionary[Module, Annotated]()  # By short model, for the sake of its network.

    @cached_property
    def layers(self) -> Layers | None:
        return find_layers(self._problem.module)

    def estimate(self, edit: Edit) -> Estimate | None:
        """None if too little of the edited program repeats. Then it is as quick to predict it whole."""
        with gc_paused():
            dropped, usual = self._alike(edit, self.layers) if self.layers else ((), None)
            if len(dropped) <= _MORE_LAYERS or not (fewest := self._short(dropped)):
                return None
            few = self._priced(edit, fewest)
            if usual not in self._per_layer:
                if not (longer := self._short(dropped[_MORE_LAYERS:])):
                    return None
                self._per_layer[usual] = [max(b - a, 0) / _MORE_LAYERS for a, b in zip(few, self._priced(edit, longer))]
        return Estimate(*(a + each * len(dropped) for a, each in zip(few, self._per_layer[usual])))

    def _shortened(self, dropped: tuple[int, ...]) -> Shortened | None:
        short = self.layers and self.layers.shortened(dropped)
        most = _LARGEST_SHARE * len(self._problem.module.main.body.ops)
        return short if short and len(short.module.main.body.ops) <= most else None

    def _priced(self, edit: Edit, model: Shortened) -> Estimate:
        whole, module, problem = self._prediction, model.module, self._problem
        editor = Editor(edit, whole, module)
        if editor.only_at_entry and module in self._propagated:
            args = [editor.at_entry(i, edit.arguments, problem.args) for i in model.arguments]
            results = [editor.at_entry(i, edit.results, problem.results) for i in model.results]
            annotated = repropagate(self._propagated[module], args, results)
        else:
            module = editor.module(model.arguments, model.results)
            annotated = propagate(module, whole.options.behaviours)
            if editor.only_at_entry:
                self._propagated[model.module] = annotated
        cost = self._price(predict_annotated(whole.program.with_module(module), annotated, whole, Lineage()))
        return Estimate(cost.step_seconds, cost.peak_memory, cost.bytes_sent)

    def _alike(self, edit: Edit, layers: Layers) -> tuple[tuple[int, ...], Hashable]:
        """The layers to leave out, and what is said of them and of all outside the layers.

        They are the layers that are annotated as most are. Each stretch of regular layers keeps at least one layer.
        """
        said: dict[int | None, set[Hashable]] = defaultdict(set)
        for place, what in self._annotations(edit):
            role, layer = self._members.get(place, (place, None))
            said[layer].add((role, what))
        marks = {layer: frozenset(said[layer]) for layer in layers.regular}
        ((usual, _),) = Counter(marks.values()).most_common(1)
        dropped: list[int] = []
        for stretch in layers.stretches:
            alike = [layer for layer in stretch if marks[layer] == usual]
            dropped += alike[1:] if alike == stretch else alike
        return tuple(dropped), (usual, frozenset(said[None]), edit.mesh)

    def _annotations(self, edit: Edit) -> Iterator[tuple[Hashable, Hashable]]:
        """What is said of each place, once the edit is made. An argument's place is its position."""
        main, named = self._problem.module.main, self._named
        editor = Editor(edit, self._prediction, self._problem.module)
        for i in range(len(main.body.args)):
            yield i, (editor.at_entry(i, edit.arguments, self._problem.args), edit.donated.get(i))
        for i, place in enumerate(self._returned):
            yield place, ("result", editor.at_entry(i, edit.results, self._problem.results))
        tables: tuple[Mapping[Hashable, Any], ...] = editor.changed, editor.added, editor.narrowed
        for kind, table in enumerate(tables):
            yield from ((place, (kind, what)) for place, what in table.items())
        for (op, value), specs in edit.before.items():
            yield named.of(op.result if op.results else as_written(value)), ("before", value.type, specs)

    @cached_property
    def _named(self) -> Places:
        return Places(self._problem.module)

    @cached_property
    def _returned(self) -> list[Hashable]:
        return list(map(self._named.of, self._problem.module.main.body.returns))

    @cached_property
    def _members(self) -> dict[Hashable, tuple[Hashable, int]]:
        """For the place of each value in a layer: what it has in common with its counterparts, and its layer."""
        assert self.layers
        return {
            self._named.of(value): ((family, n), layer)
            for node, (family, layer) in self.layers.member.items()
            for n, value in enumerate(_values_in(node))
        }


def _values_in(node: Node) -> Iterator[Value]:
    yield from node.results if isinstance(node, Op) else (node,)
    for region in node.regions if isinstance(node, Op) and node.name in WITH_BODY else ():
        for block in blocks_in(region):
            yield from (*block.args, *(value for op in block.ops for value in op.results))
