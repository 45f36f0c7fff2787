"""Copies the entry function op by op, folding as it goes, with each call replaced by a copy of its callee.

XLA folds each function on its own and inlines afterwards. So in `jnp.where(p, x, 0.0).T.T` the transposes cancel,
while a transpose inside a jitted helper never cancels one outside it. We inline at once, and keep folds from seeing
across the boundary by passing arguments and results through aliases.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from spmdsim._util import limits
from spmdsim.compiler.lineage import Calls
from spmdsim.compiler.simplify.to_hlo import expansions, folds
from spmdsim.compiler.simplify.to_hlo.builder import Builder
from spmdsim.compiler.versions import Behaviours
from spmdsim.errors import LimitError, UnsupportedError
from spmdsim.ir import NO_ATTRS, Attrs, Block, Location, Module, Op, Value
from spmdsim.ir.dataflow import has_effect, needed
from spmdsim.ir.nodes import computed
from spmdsim.ir.ops import (
    EFFECTS,
    ELEMENTWISE,
    TOP_K_KERNEL,
    called_computations,
    callee,
    has_plain_regions,
    mapped,
)

Args = Sequence[Value]
T = TypeVar("T")
_CHLO_BY_TARGET = {"mhlo.topk": "chlo.top_k", "mhlo.erf": "chlo.erf"}
_CHLO_COMPOSITES = frozenset({"chlo.top_k", "chlo.erf"})
_KEEP_LAYOUT = ELEMENTWISE - {"select", "clamp"}


class Simplifier:
    """`values` maps the input's values to the copy's, within one call. `caller` is where that call was made.

    `copies` keeps the `values` of every call, under the `calls` that led to it.
    """

    def __init__(self, module: Module, behaviours: Behaviours) -> None:
        self.module, self.behaviours = module, behaviours
        self.builder = Builder(module.main.body, behaviours)
        self.values: dict[Value, Value] = {}
        self.calls: Calls = ()
        self.copies: dict[Calls, dict[Value, Value]] = {self.calls: self.values}
        self.caller: Location | None = None
        self.callees: list[str] = []
        self.named: list[str] = []
        self.copied = 0
        self.has_inlined = False
        self.tuples: list[tuple[Op, Args]] = []

    def entry(self) -> Block:
        body = self.region(self.module.main.body)
        if not self.has_inlined:
            self.keep_dead_ends(body)
        if self.builder.has_nested_concatenations:
            folds.splice_concatenations(body, self.builder)
        return body

    def keep_dead_ends(self, body: Block) -> None:
        """XLA removes dead code only if it inlined a call. Otherwise two kinds of dead end stay, and are ordered first.

        One is the unused result of an op with several. The other is a reshape to the usual layout, which is made for
        each of several results if any has a sharding, and is used only if that result is laid out otherwise.
        """
        b = self.builder
        for op, sources in self.tuples:
            if 0 < sum(b.uses(value) > 0 for value in sources) < len(sources):
                b.effects[op] = True
        if len(body.returns) > 1 and any(self.module.main.result_shardings):
            b.early_results = [value for value in body.returns if not _is_laid_out_transposed(value)]

    def region(self, source: Block, args: Sequence[Value] | None = None) -> Block:
        """A copy of a block. Given `args`, those stand for its arguments and the copy has none yet."""
        b = self.builder
        block = Block(tuple(Value(v.type, None, v.sharding) for v in source.args) if args is None else ())
        outer, b.ops = (b.ops, b.source, b.loc), block.ops
        block.returns = self.splice(source, block.args if args is None else args)
        b.ops, b.source, b.loc = outer
        return block

    def splice(self, source: Block, args: Args) -> list[Value]:
        """Copies a block's ops to where we are, and gives what it returns."""
        b, values, caller = self.builder, self.values, self.caller
        values.update(zip(source.args, args))
        self.copied += len(source.ops)
        literals, unfolded = b.literals, folds.ONLY_WITH_CONSTANTS
        for op in source.ops:
            b.source = op
            b.loc = loc = op.loc.called_from(caller) if caller else op.loc
            name, results, operands = op.name, op.results, mapped(op.operands, values)
            if name in _SPECIAL or len(results) != 1 or op.regions or results[0].sharding is not None:
                values.update(zip(results, _SPECIAL.get(name, Simplifier.keep)(self, op, operands)))
            elif name == "constant":
                values[results[0]] = b.constant(op.attrs.value)
            elif name in unfolded and operands[0] not in literals and operands[-1] not in literals:
                values[results[0]] = computed(name, operands, results[0].type, op.attrs, loc, op, b.ops)
            else:
                values[results[0]] = b.make(name, operands, results[0].type, op.attrs)
        return [values[v] for v in source.returns]

    def keep(self, op: Op, args: Args) -> Args:
        """The op as it is, with its regions simplified."""
        before = len(self.builder.effects)
        shared = has_plain_regions(op) and not any(inner.name in _SPECIAL for r in op.regions for inner in r.ops)
        regions = op.regions if shared else [self.region(region) for region in op.regions]
        return self.emit(op, op.name, args, op.results, op.attrs, regions, before)

    def emit(
        self, op: Op, name: str, args: Args, like: Args, attrs: Attrs, regions: Sequence[Block], effects_before: int
    ) -> Args:
        """Appends an op with results like `like`. It has an effect if one was met in its regions."""
        b = self.builder
        made = Op(name, args, [v.type for v in like], attrs, regions, b.loc, op)
        b.ops.append(made)
        for value, source in zip(made.results, like):
            value.sharding = source.sharding
        if len(b.effects) > effects_before or has_effect(made):
            b.effects[made] = not self.callees and not (like and any(map(b.uses, like)))
        if len(like) > 1:
            self.tuples.append((made, like))
        return [v if v.type.size else b.splat(v.type, 0) for v in made.results]

    def inside(self, call: Op, body: Block, copy: Callable[..., T], *args: Args) -> T:
        """`copy(body, *args)`, for a callee, whose values are its own on each call."""
        b = self.builder
        outer = self.values, self.calls, self.caller, b.function
        self.values, self.calls, self.caller, b.function = {}, (*self.calls, call), b.loc, body
        self.copies[self.calls] = self.values
        copied = copy(body, *args)
        self.values, self.calls, self.caller, b.function = outer
        return copied

    def call(self, op: Op, args: Args) -> Args:
        b, name = self.builder, str(callee(op))
        if op.name == "composite" and op.attrs.name in _CHLO_COMPOSITES | self.behaviours.real_ops_kept_whole:
            attrs = op.attrs.get("composite_attributes", NO_ATTRS)
            return self.emit(op, op.attrs.name, args, op.results, attrs, (), len(b.effects))
        body = self._callee(name, op)
        self.callees.append(name)
        if op.attrs.get("mhlo.frontend_attributes", NO_ATTRS).get("inlineable") in (False, "false", "xla_late"):
            before = len(b.effects)
            region = self.inside(op, body, self.region)
            self.callees.pop()
            return self.emit(op, "sdy.named_computation", args, op.results, Attrs(name=name), [region], before)
        self.has_inlined = True
        b.ops.append(Op("func.call", args, ()))  # Dead, but a loop captures values in the order that it names them.
        returned = self.inside(op, body, self.splice, [b.hidden(arg) for arg in args])
        self.callees.pop()
        return self.unpacked(returned, op)

    def unpacked(self, returned: Args, op: Op) -> Args:
        """Several results leave a call in a tuple, so whoever needs one of them waits for all."""
        b = self.builder
        results = [b.hidden(value) for value in returned]
        if len(results) > 1:
            together = tuple(value for value, source in zip(returned, op.results) if b.uses(source))
            b.returned_together.update(dict.fromkeys(results, together))
        return results

    def _callee(self, name: str, call: Op) -> Block:
        """The front end has checked calls, but not the functions that custom calls name."""
        if name not in self.module.functions:
            raise UnsupportedError(
                f"The function @{name}, called at {call.loc.source}, has no body. Add its definition."
            )
        if name in self.callees:
            raise UnsupportedError(f"The function @{name} calls itself at {call.loc.source}. Use a loop instead.")
        if self.copied > limits.OPS or len(self.callees) > limits.NESTING_DEPTH:
            raise LimitError(
                f"With its calls inlined, the program has more than {limits.OPS:,} ops or nests more than "
                f"{limits.NESTING_DEPTH} calls. Predict a part of it, or write repeated layers as a scan."
            )
        return self.module.functions[name].body

    def expand(self, op: Op, args: Args) -> Args:
        b, formula = self.builder, expansions.expansion(op, self.behaviours)
        if formula is None:
            return self.keep(op, args) if op.result.sharding else [b.make(op.name, args, op.result.type, op.attrs)]
        values = dict(zip(formula.args, args))
        for part in formula.ops:
            type, operands = part.result.type, [values[v] for v in part.operands]
            is_constant = part.name == "constant"
            values[part.result] = (
                b.constant(part.attrs.value) if is_constant else b.make(part.name, operands, type, part.attrs)
            )
        return [values[v] for v in formula.returns]

    def constant(self, op: Op, args: Args) -> Args:
        if op.result.sharding is None:
            return [self.builder.constant(op.attrs.value)]
        return self.emit(op, "constant", args, op.results, op.attrs, (), len(self.builder.effects))

    def custom_call(self, op: Op, args: Args) -> Args:
        target = op.attrs.call_target_name
        if target in _CHLO_BY_TARGET:
            attrs = Attrs(k=op.result.shape[-1]) if target == "mhlo.topk" else NO_ATTRS
            return self.emit(op, _CHLO_BY_TARGET[target], args, op.results, attrs, (), len(self.builder.effects))
        if target == "ApproxTopK" and (dimension := _exact_top_k_dimension(op)) is not None:
            return self.exact_top_k(op, args, dimension)
        if target == "TopK":
            return self.top_k_kernel(op, args)
        self.named += called_computations(op)
        if len(op.results) > 1 and _loses_its_shardings(op):
            bare = [Value(result.type) for result in op.results]
            return self.emit(op, op.name, args, bare, op.attrs, op.regions, len(self.builder.effects))
        return self.keep(op, args)

    def top_k_kernel(self, op: Op, args: Args) -> Args:
        """As XLA's own passes write it, with its two results perhaps in a tuple."""
        b, packed = self.builder, op.result.type.elements
        like = [Value(type) for type in packed] if packed else op.results
        attrs = Attrs(k=like[0].shape[-1], **{TOP_K_KERNEL: True})
        results = self.emit(op, "chlo.top_k", args, like, attrs, (), len(b.effects))
        return [b.make("tuple", tuple(results), op.result.type)] if packed else results

    def exact_top_k(self, op: Op, args: Args, d: int) -> Args:
        """A sort and a slice, or for the single best element a reduction. XLA: `ApproxTopKFallback`."""
        b, count, shape = self.builder, len(op.results), op.result.shape
        before, compare = len(b.effects), self.region(self._callee(called_computations(op)[0], op))
        if shape[d] > 1:
            attrs = Attrs(dimension=d, is_stable=False)
            ordered = self.emit(
                op, "sort", args[:count], [Value(v.type) for v in args[:count]], attrs, [compare], before
            )
            attrs = Attrs(start_indices=(0,) * len(shape), limit_indices=shape, strides=(1,) * len(shape))
            results = [b.make("slice", (value,), v.type, attrs) for value, v in zip(ordered, op.results)]
        else:
            firsts, seconds = compare.args[::2], compare.args[1::2]
            picks = [Op("select", (compare.returns[0], *pair), (pair[0].type,)) for pair in zip(firsts, seconds)]
            reducer = Block((*firsts, *seconds), compare.ops + picks, [pick.result for pick in picks])
            like = [Value(v.type.with_shape(shape[:d] + shape[d + 1 :])) for v in op.results]
            best = self.emit(op, "reduce", args, like, Attrs(dimensions=(d,)), [reducer], before)
            results = [b.make("reshape", (value,), v.type) for value, v in zip(best, op.results)]
        del self.tuples[-1:]
        return self.unpacked(results, op)

    def while_(self, op: Op, args: Args) -> Args:
        """A carry that the body hands back unchanged is no carry: the loop uses the initial value itself."""
        b, before = self.builder, len(self.builder.effects)
        source = op.regions[1]
        same = [new is old or new is first for new, old, first in zip(source.returns, source.args, op.operands)]
        inside = [[arg if fixed else Value(arg.type) for arg, fixed in zip(args, same)] for _ in op.regions]
        cond, body = (self.region(region, own) for region, own in zip(op.regions, inside))
        carried = []
        for i, arg in enumerate(args):
            if b.resolved(body.returns[i]) not in (inside[1][i], b.resolved(arg)) and arg.type.size:
                carried.append(i)
            elif not same[i]:
                b.aliases[inside[0][i]] = b.aliases[inside[1][i]] = arg
        cond.args, body.args, body.returns = ([row[i] for i in carried] for row in (*inside, body.returns))
        operands, like = ([row[i] for i in carried] for row in (args, op.results))
        results = dict(zip(carried, self.emit(op, "while", operands, like, op.attrs, (cond, body), before)))
        return [results.get(i) or (arg if same[i] else b.hidden(arg)) for i, arg in enumerate(args)]

    def case(self, op: Op, args: Args) -> Args:
        index = self.builder.element(args[0])
        if index is None:
            return self.keep(op, args)
        return self.splice(op.regions[index if 0 <= index < len(op.regions) else -1], ())

    def manual_computation(self, op: Op, args: Args) -> Args:
        """One that is manual over no more than one device is ordinary code."""
        shardings = [s for s in (*op.attrs.get("in_shardings", ()), *(v.sharding for v in op.results)) if s]
        sizes = [s.mesh.shape.get(name, 1) for s in shardings for name in op.attrs.get("manual_axes", ())]
        return self.splice(op.regions[0], args) if shardings and set(sizes) <= {1} else self.keep(op, args)

    def reduce(self, op: Op, args: Args) -> Args:
        b, count = self.builder, len(op.results)
        if not op.attrs.dimensions and all(v.type is arg.type for v, arg in zip(op.results, args)):
            return args[:count]
        if args[0].type.size == 0:
            nowhere = folds.attrs_of(broadcast_dimensions=())
            return [b.make("broadcast_in_dim", (init,), v.type, nowhere) for v, init in zip(op.results, args[count:])]
        if count == 1:
            elements, logic = [b.element(arg) for arg in args], [inner.name for inner in op.regions[0].ops]
            if logic not in (["and"], ["or"]) or any(element is None for element in elements):
                return self.keep(op, args)
            return [
                b.splat(op.result.type, elements[0] & elements[1] if logic == ["and"] else elements[0] | elements[1])
            ]
        used = [i for i, v in enumerate(op.results) if b.uses(v)]
        body = op.regions[0]
        read = _arguments_read(body, [body.returns[i] for i in used])
        if len(used) in (0, count) or {i % count for i in read} != set(used):
            return self.keep(op, args)
        pairs = [*used, *(count + i for i in used)]
        return self._narrowed(op, [args[i] for i in pairs], used, pairs, used)

    def sort(self, op: Op, args: Args) -> Args:
        """An operand that is neither compared nor wanted afterwards is not sorted."""
        read = {i // 2 for i in _arguments_read(op.regions[0], op.regions[0].returns)}
        used = [i for i, v in enumerate(op.results) if i in read or self.builder.is_wanted(v)]
        if len(used) in (0, len(args)):
            return self.keep(op, args)
        return self._narrowed(op, [args[i] for i in used], used, [2 * i + side for i in used for side in (0, 1)], [0])

    def _narrowed(self, op: Op, args: Args, results: list[int], region_args: list[int], returns: list[int]) -> Args:
        """The op with only some of its results, and of its region's arguments and returned values."""
        region = self.region(op.regions[0])
        region.args, region.returns = [region.args[i] for i in region_args], [region.returns[i] for i in returns]
        like = [op.results[i] for i in results]
        made = dict(zip(results, self.emit(op, op.name, args, like, op.attrs, [region], len(self.builder.effects))))
        return [made.get(i, value) for i, value in enumerate(op.results)]


_SPECIAL: dict[str, Callable[[Simplifier, Op, Args], Args]] = {
    **dict.fromkeys(expansions.MAY_EXPAND, Simplifier.expand),
    **dict.fromkeys(EFFECTS, Simplifier.keep),
    "case": Simplifier.case,
    "chlo.constant": Simplifier.constant,
    "composite": Simplifier.call,
    "custom_call": Simplifier.custom_call,
    "func.call": Simplifier.call,
    "reduce": Simplifier.reduce,
    "sdy.constant": Simplifier.constant,
    "sdy.manual_computation": Simplifier.manual_computation,
    "sort": Simplifier.sort,
    "while": Simplifier.while_,
}


def _is_laid_out_transposed(value: Value) -> bool:
    """In HLO a transpose only changes the layout, and an elementwise op keeps that of its first operand."""
    while value.op and value.op.name in _KEEP_LAYOUT and value.op.operands[0].shape:
        value = value.op.operands[0]
    return value.op is not None and value.op.name == "transpose"


def _loses_its_shardings(call: Op) -> bool:
    """Of the custom calls with a tuple of results, only callbacks bring theirs through HLO."""
    stated = [result.sharding for result in call.results if result.sharding]
    is_placed = "callback" in call.attrs.call_target_name or any(s.mesh.single_device is not None for s in stated)
    return bool(stated) and not is_placed


def _exact_top_k_dimension(op: Op) -> int | None:
    """Only a TPU approximates, and only along a dimension that is longer than its tiles."""
    config = op.attrs.get("mhlo.backend_config") or op.attrs.backend_config
    d, shape = config.reduction_dim, op.operands[0].shape
    is_short = shape[d] <= (1024 if len(shape) == 1 else 128) and config.aggregate_to_topk
    return d if config.get("is_fallback") or is_short else None


def _arguments_read(body: Block, wanted: Args) -> list[int]:
    live = set(wanted)
    needed(body.ops, live)
    return [i for i, arg in enumerate(body.args) if arg in live]
