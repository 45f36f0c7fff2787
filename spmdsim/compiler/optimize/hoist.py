"""An all-reduce whose result a loop only accumulates is done once, after the loop.

    for batch in batches:                              for batch in batches:
        total += all_reduce(grad(batch))    becomes        partial += grad(batch)
                                                       total += all_reduce(partial)

That is gradient accumulation under data parallelism. Under FSDP a slice lies between the two, so the all-reduce stays
in the loop, and later becomes a reduce-scatter there. XLA: `while_loop_all_reduce_code_motion.cc`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from spmdsim.compiler.optimize.collectives import has_global_ids, is_plain, reduction_of, remade
from spmdsim.compiler.passes import Compilation, graph_pass
from spmdsim.compiler.simplify.algebraic.table import filling
from spmdsim.ir import Block, Op, Value
from spmdsim.ir.evaluate import Scalars
from spmdsim.ir.graph import Graph, made_by
from spmdsim.ir.loops import counter_of, trip_count
from spmdsim.ir.ops import combining_op, splat_of
from spmdsim.records.reason import WRITTEN_BY_USER

_REARRANGING = frozenset({"convert", "reshape", "transpose"})
_LARGEST_STACK = 10240


@graph_pass("hoist out of the loop", xla="while-loop-all-reduce-code-motion")
def hoist_all_reduces(graph: Graph, compilation: Compilation) -> None:
    """Inner loops come first, so that an all-reduce can leave several."""
    kinds = ["all_reduce"]
    if compilation.options.flags.xla_gpu_enable_while_loop_reduce_scatter_code_motion:
        kinds.append("reduce_scatter")
    for loop in reversed(graph.named("while")):
        for op in graph.named(*kinds):
            if op.block is loop.regions[1] and is_plain(op) and reduction_of(op):
                _Hoist(graph, loop, op, compilation.redefined).run()


class _Hoist:
    """One try at taking `collective` out of `loop`."""

    def __init__(self, graph: Graph, loop: Op, collective: Op, redefined: set[Value]) -> None:
        self.g, self.loop, self.collective, self.redefined = graph, loop, collective, redefined
        self.body: Block = loop.regions[1]
        self.groups, self.scalars = collective.attrs.replica_groups, Scalars(graph.partitions)

    def run(self) -> None:
        is_sum = reduction_of(self.collective) == "add" and self.collective.result.type.dtype != "i1"
        if self.collective.name == "reduce_scatter":
            if is_sum:
                self.scatter_afterwards()
        elif (stack := self.stack()) is not None:
            self.leave([stack], adds=False)
        elif is_sum and (carries := self.scattered_into() or self.accumulators()):
            self.leave(carries, adds=True)

    # Where the result goes

    def accumulators(self) -> list[int] | None:
        """The carries to which the result is added, if nothing else becomes of it."""
        carries: list[int] = []
        pending = [self.collective.result]
        for value in pending:
            for user in self.g.users(value):
                if user.name in _REARRANGING or user.name in ("slice", "broadcast_in_dim") or self.masks(user, value):
                    pending.append(user.result)
                elif user.name == "add" and (carry := self.added_to(user, value)) is not None:
                    carries.append(carry)
                else:
                    return None
        return carries

    def masks(self, op: Op, value: Value) -> bool:
        """Whether the op keeps the value or zero, by a choice on which all the devices of a group agree."""
        if op.name != "select" or op.operands[0] is value or all(filling(x) != 0 for x in op.operands[1:]):
            return False
        return self.is_uniform(op.operands[0])

    def added_to(self, add: Op, value: Value) -> int | None:
        other = add.operands[1] if add.operands[0] is value else add.operands[0]
        carry, row = self.source(other)
        if carry is None or other is value:
            return None
        written = self.destination(add.result, carry, row)
        return carry if written and self.is_only_read_by(carry, {add, *filter(None, [row, written[-1]])}) else None

    def scattered_into(self) -> list[int] | None:
        """The carry that is the table of a scatter-add. Only one device of a group kept it, before it was summed."""
        scatter = self.g.private(self.collective.operands[0], "scatter")
        if scatter is None or len(scatter.results) > 1 or combining_op(scatter.regions[0]) != "add":
            return None
        mask = self.g.private(scatter.operands[0], "select")
        table = next((x for x in mask.operands[1:] if filling(x) != 0), None) if mask else None
        carry, row = self.source(table) if table else (None, None)
        if mask is None or table is None or carry is None or row or not self.is_only_read_by(carry, {mask}):
            return None
        if not self.destination(self.collective.result, carry, None):
            return None
        self.g.reroute(mask.result, table, [scatter])
        return [carry]

    def stack(self) -> int | None:
        """The carry of which each iteration fills one row with the result, as a scan's outputs, if it is small."""
        value, trips = self.collective.result, trip_count(self.loop)
        while (user := self.g.only_user(value)) and user.name == "reshape":
            value = user.result
        if not trips or user is None or user.name != "dynamic_update_slice" or user.operands[1] is not value:
            return None
        stack, _, row, *others = user.operands
        if stack not in self.body.args or stack.shape != (trips, *value.shape[1:]) or any(map(splat_of, others)):
            return None
        carry = self.body.args.index(stack)
        if self.g.only_user(stack) is not user or not self.destination(user.result, carry, None):
            return None
        backwards = made_by(row, "subtract")
        if backwards and splat_of(backwards.operands[0]) == trips - 1:
            row = backwards.operands[1]
        fits = stack.type.bytes <= _LARGEST_STACK
        return carry if fits and row is counter_of(self.loop) and self.is_only_read_by(carry, {user}) else None

    # Carries

    def source(self, value: Value) -> tuple[int | None, Op | None]:
        """The carry that a value is a rearrangement of, and the dynamic slice if it is only a part."""
        row = None
        while value.op and (value.op.name in _REARRANGING or (value.op.name == "dynamic_slice" and row is None)):
            row = value.op if value.op.name == "dynamic_slice" else row
            value = value.op.operands[0]
        return (self.body.args.index(value) if value.op is None else None), row

    def destination(self, value: Value, carry: int, row: Op | None) -> list[Op] | None:
        """The `return`, and then the update that writes the `row` back, if the value becomes that carry and no more."""
        update = None
        while user := self.g.only_user(value):
            if user.name == "return":
                is_home = [i for i, x in enumerate(user.operands) if x is value] == [carry]
                return [user, *filter(None, [update])] if is_home and bool(update) == bool(row) else None
            if user.name == "dynamic_update_slice" and row and not update:
                starts = list(user.operands[2:])
                if starts != list(row.operands[1:]) or not all(map(self.is_uniform, starts)):
                    return None
                update = user
            elif user.name not in _REARRANGING:
                return None
            value = user.result
        return None

    def is_only_read_by(self, carry: int, readers: set[Op]) -> bool:
        """While the loop runs, the carry will hold a partial sum, which nothing else may see."""
        if self.loop.regions[0].args[carry].uses:
            return False
        pending = [self.body.args[carry]]
        for value in pending:
            for user in self.g.users(value):
                if user.name in _REARRANGING or (user.name == "dynamic_slice" and user in readers):
                    pending.append(user.result)
                elif user not in readers or user.name == "return":
                    return False
        return True

    def is_uniform(self, value: Value) -> bool:
        """Whether the devices of a group agree on a value. In a `shard_map` we know that only of the loop's counter."""
        why = self.collective.why
        is_users, counter = why is None or why.rule == WRITTEN_BY_USER, counter_of(self.loop)
        for source in _sources(value, self.is_same_in_group):
            name = source.op.name if source.op else "argument"
            if name == "partition_id" or (is_users and name in ("argument", "capture") and source is not counter):
                return False
        return True

    def is_same_in_group(self, value: Value) -> bool:
        """For an offset that is worked out from the device's id, such as its stage of a pipeline."""
        numbers = self.scalars.of(value) if has_global_ids(self.collective) else None
        if numbers is None:
            return False
        return all(len({numbers[device % len(numbers)] for device in group}) == 1 for group in self.groups.rows)

    # Rewriting

    def leave(self, carries: list[int], *, adds: bool) -> None:
        g, collective = self.g, self.collective
        for carry in dict.fromkeys(carries):
            self.finish(carry, adds, self.reduced)
        _add_what_follows(g, collective.result, self.redefined)
        g.reroute(collective.result, collective.operands[0], g.users(collective.result))

    def reduced(self, partial: Value) -> Value:
        """In the element type of the all-reduce that it stands for."""
        narrow = self.g.convert(partial, self.collective.result.type.dtype)
        return self.g.convert(remade(self.g, self.collective, narrow, hoist_all_reduces.name), partial.type.dtype)

    def finish(self, carry: int, adds: bool, complete: Callable[[Value], Value]) -> None:
        """Has the carry start from zero if the loop `adds` to it, and completes its result after the loop."""
        g, loop = self.g.at(self.loop), self.loop
        start, result = loop.operands[carry], loop.results[carry]
        partial = g.new_value(g.returns(self.body)[carry].type, loop)
        loop.results = (*loop.results[:carry], partial, *loop.results[carry + 1 :])
        for region in loop.regions:
            self.redefined.add(region.args[carry])
        total = g.binary("add", start, complete(partial)) if adds else complete(partial)
        zero = g.full(partial.type, 0) if adds else start
        g.replace_uses(result, total)
        g.set_operands(loop, (*loop.operands[:carry], zero, *loop.operands[carry + 1 :]))

    def scatter_afterwards(self) -> None:
        """The carry grows to the size of the operand, which is why XLA does this only if it is asked to."""
        g, collective = self.g, self.collective
        add = g.only_user(collective.result)
        carry = self.added_to(add, collective.result) if add and add.name == "add" else None
        if add is None or carry is None or self.body.args[carry] not in add.operands:
            return
        if g.returns(self.body)[carry] is not add.result:
            return
        whole = collective.operands[0]
        for region in self.loop.regions:
            region.args = [*region.args[:carry], g.new_value(whole.type), *region.args[carry + 1 :]]
        g.reroute(add.result, g.at(add).binary("add", self.body.args[carry], whole), [g.end[self.body]])
        by, shape = hoist_all_reduces.name, collective.result.shape
        self.finish(carry, True, lambda partial: remade(g, collective, partial, by, shape))


def _sources(value: Value, is_settled: Callable[[Value], bool]) -> Iterator[Value]:
    """The value, and all in its block that it is computed from, but for what `is_settled` and lies behind that."""
    found = {value: None}
    pending = [value]
    for each in pending:
        if is_settled(each):
            continue
        yield each
        operands = each.op.operands if each.op and each.op.name != "capture" else ()
        pending += [x for x in operands if x not in found]
        found.update(dict.fromkeys(operands))


def _add_what_follows(g: Graph, value: Value, redefined: set[Value]) -> None:
    """All that the block computes from the value holds partial sums now."""
    pending = [value]
    for each in pending:
        redefined.add(each)
        pending += [x for user in g.users(each) for x in user.results if x not in redefined]
