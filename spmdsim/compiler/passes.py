"""A pass rewrites a module. It has a name, and the name of the pass of XLA's that it answers to.

    @graph_pass("fold all-reduces", xla="all-reduce-folder")
    def fold_all_reduces(graph: Graph, compilation: Compilation) -> None: ...

A `module_pass` is a function from a module to a new one. A `graph_pass` edits the entry function, loops and all, as a
`Graph` that neighbouring passes share. The module that it edits is always a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from spmdsim.compiler.lineage import Lineage
from spmdsim.compiler.options import Options
from spmdsim.compiler.versions import Behaviours
from spmdsim.ir import Module, Op, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.graph import Graph
from spmdsim.records.source import Caveat

T = TypeVar("T")
_MOST_ROUNDS = 25  # XLA too gives up on a fixed point.


@dataclass(frozen=True)
class ModulePass:
    name: str
    xla: str
    run: Callable[[Module, Compilation], Module]


@dataclass(frozen=True)
class GraphPass:
    name: str
    xla: str
    run: Callable[[Graph, Compilation], None]
    parts: tuple[GraphPass, ...] = ()


Pass = ModulePass | GraphPass


def module_pass(name: str, *, xla: str) -> Callable[[Callable[[Module, Compilation], Module]], ModulePass]:
    return lambda run: ModulePass(name, xla, run)


def graph_pass(name: str, *, xla: str) -> Callable[[Callable[[Graph, Compilation], None]], GraphPass]:
    return lambda run: GraphPass(name, xla, run)


def until_stable(*passes: GraphPass, xla: str) -> GraphPass:
    """Repeats the passes until none changes anything. XLA: `HloPassFix`."""

    def run(graph: Graph, compilation: Compilation) -> None:
        for _ in range(_MOST_ROUNDS):
            before = graph.edits
            for each in passes:
                compilation.edit(each, graph)
            if graph.edits == before:
                return

    return GraphPass("simplify", xla, run, passes)


@dataclass(eq=False)
class Compilation:
    """What passes are told, and where they note what they had to guess."""

    options: Options
    caveats: list[Caveat] = field(default_factory=list)
    copies: dict[Value, Value] = field(default_factory=dict)
    """What has become of each value of a module that graph passes had to copy."""
    lineage: Lineage = field(default_factory=Lineage)
    redefined: set[Value] = field(default_factory=set)
    """The values to which a pass has given another meaning, so that they are no longer copies of anything."""
    batches: dict[Op, Sequence[Op]] = field(default_factory=dict)
    """For a collective that is launched together with others, all of them."""
    _states: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def state(self, make: Callable[..., T], *key: Any) -> T:
        """`make(*key)`, made once. A pass keeps here what it needs when it runs again on the same graph."""
        if (make, *key) not in self._states:
            self._states[make, *key] = make(*key)
        return self._states[make, *key]

    @property
    def behaviours(self) -> Behaviours:
        return self.options.behaviours

    def run(self, passes: Iterable[Pass], module: Module) -> Module:
        """The module after the passes. The one that is given stays as it is."""
        given, graph = module, None
        for each in passes:
            if isinstance(each, ModulePass):
                module, graph = each.run(self._closed(graph, module), self), None
                continue
            if graph is None:
                module = self._copied(module) if module is given else module
                graph = Graph(module.main.body, module.partitions)
            self.edit(each, graph)
        return self._closed(graph, module)

    def edit(self, each: GraphPass, graph: Graph) -> None:
        if each.xla not in self.options.flags.xla_disable_hlo_passes:
            each.run(graph, self)

    def _copied(self, module: Module) -> Module:
        copier = Copier()
        self.copies = copier.copies
        return module.with_main(body=copier.block(module.main.body))

    def _closed(self, graph: Graph | None, module: Module) -> Module:
        if graph is not None:
            graph.close(self.batches)
            self.lineage.replacements.append(graph.replaced)
            changed = self.redefined.union(graph.replaced)
            self.copies |= {old: self._latest(graph, new) for old, new in self.copies.items() if new in changed}
        return module

    def _latest(self, graph: Graph, value: Value) -> Value:
        """What has taken the place of a value. If nothing equals it any more, a value that is in no block."""
        while value not in self.redefined and value in graph.replaced:
            value = graph.replaced[value]
        return Value(value.type) if value in self.redefined else value
