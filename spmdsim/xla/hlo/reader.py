"""One record for each array that an HLO module moves between devices.

Back ends dress the same collective in several ways, and each is counted once:

    all-gather-start, all-gather-done         the start counts, with the shape of the done
    async-start(...), calls=%wrapped          what is in %wrapped counts
    (f32[4], f32[8]) all-reduce(%a, %b)       a combined collective is one for each array
    (f32[4], f32[4]) all-to-all(%a, %b)       these are the pieces of one array
    fusion(...), calls=%all-reduce-scatter    TPU's reduce-scatter, written as an all-reduce and a slice
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache

from spmdsim.errors import InputError, UnsupportedError
from spmdsim.ir.hlo_text import Array, Computation, HloModule, Instruction, arrays
from spmdsim.records.collective import KINDS, PAIRWISE, Collective, Collectives
from spmdsim.records.gaps import CUT_SHORT, EXCERPT, INCOMPLETE
from spmdsim.records.source import Caveat
from spmdsim.sharding.groups import Groups, Rows
from spmdsim.sharding.mesh import Mesh
from spmdsim.xla.hlo.calls import Visit, callees, walk
from spmdsim.xla.hlo.groups import find_groups, within_limit
from spmdsim.xla.hlo.sources import Sources

_EXCERPT = f"{EXCERPT}: loops around it and calls from it are unknown."
_CUT_SHORT = f"{CUT_SHORT}, {INCOMPLETE}, and so may the loops around those that are listed."
_NAMES_DEVICES = re.compile(r"\b(?:replica_groups|source_target_pairs|channel_id)=")
_KERNEL_THAT_COMMUNICATES = re.compile("all.?(gather|reduce|to.?all)|reduce.?scatter|nccl|nvshmem", re.IGNORECASE)
_CONFIGURED_TO_COMMUNICATE = re.compile(r'replica_groups|has_communication\\?": ?true')
_NAMED_AS_COLLECTIVE = re.compile("all-(gather|reduce|to-all)|reduce-scatter|collective")
_SPAN_PARTITIONS = ("all_reduce", "all_gather", "reduce_scatter")


def read_collectives(
    module: HloModule, mesh: Mesh | None = None, arguments: Sequence[int | None] = ()
) -> tuple[Collectives, list[Caveat]]:
    """The collectives in program order, with their axes named by `mesh`, and whatever is in doubt about them.

    `arguments` has the value of each parameter that is a known integer.
    """
    reader = Reader(module, mesh)
    found = Collectives(c for visit in walk(module, arguments) for c in reader.read(visit))
    if module.is_cut or not module.entry:
        reader.caveats.insert(0, Caveat(_CUT_SHORT if module.is_cut else _EXCERPT))
    return found, list(dict.fromkeys(reader.caveats))


class Reader:
    def __init__(self, module: HloModule, mesh: Mesh | None) -> None:
        self.module, self.mesh = module, mesh
        self.caveats: list[Caveat] = []
        self.replicas = module.setting("replica_count") or 1
        self.partitions = module.partitions or 0
        stated = within_limit(self.replicas * self.partitions)
        if mesh and stated and mesh.size not in (stated, self.partitions):
            raise InputError(
                f"The HLO is for {stated} devices, but the mesh {mesh} has {mesh.size}. Give its own mesh."
            )
        self._shared: dict[Rows, Groups] = {}
        self._dones, self._continues = cache(_dones), cache(_continues_a_collective)
        self._sources = Sources(module)

    def read(self, visit: Visit) -> list[Collective]:
        instruction, computation = visit.instruction, visit.computation
        kind = instruction.opcode.removesuffix("-start").replace("-", "_")
        if kind not in KINDS:
            if not kind.endswith(("_done", "_update")) and kind != "recv":
                self._check_is_local(instruction)
            return []
        if instruction.attribute("is_host_transfer") == "true" or self._continues(computation):
            return []
        rows, moved = self._rows(kind, instruction), self._moved(kind, instruction, computation)
        if kind == "all_reduce" and computation.name.startswith("all-reduce-scatter"):
            kind, moved = "reduce_scatter", arrays(computation.instructions[computation.root].shape)
        if not any(len(set(row)) > 1 for row in rows):
            return []
        groups = self._shared.get(rows) or self._shared.setdefault(rows, self._checked(rows, instruction))
        buffer = self._operand_shape(instruction, computation) if kind == "ragged_all_to_all" else None
        return [
            Collective(kind, array.dtype, array.shape, groups, visit.runs, source, None, self.mesh).sent_from(buffer)
            for array, source in zip(moved, self._sources.of(visit, len(moved)))
            if math.prod(array.shape)
        ]

    def _operand_shape(self, instruction: Instruction, computation: Computation) -> tuple[int, ...] | None:
        operand = computation.instructions.get(next(iter(instruction.operands), ""))
        return operand.shape.shape if operand and isinstance(operand.shape, Array) else None

    def _check_is_local(self, instruction: Instruction) -> None:
        """What communicates and cannot be listed must not pass for silence."""
        name, opcode, doubt = instruction.name, instruction.opcode, ""
        if opcode.startswith("custom-call"):
            target, config = instruction.string("custom_call_target"), instruction.text.partition("backend_config=")[2]
            if _KERNEL_THAT_COMMUNICATES.search(target) or _CONFIGURED_TO_COMMUNICATE.search(config):
                doubt = f"%{name} calls {target}, a kernel that communicates by itself, {INCOMPLETE}."
            elif _NAMES_DEVICES.search(instruction.attributes):
                doubt = f"%{name} calls {target} with devices to communicate with, {INCOMPLETE}."
        elif _NAMED_AS_COLLECTIVE.search(opcode) or (
            _NAMES_DEVICES.search(instruction.attributes) and not callees(instruction)
        ):
            raise UnsupportedError(
                f"Line {instruction.line} of the HLO (%{name}) communicates by {opcode}, which spmdsim does not know, "
                "so it cannot list the collectives. Upgrade spmdsim, or report the op."
            )
        elif any(callee not in self.module.computations for callee in _collective_callees(instruction)):
            doubt = f"%{name} is a collective whose computation is not there, {INCOMPLETE}. Add that computation."
        if doubt:
            self.caveats.append(Caveat(doubt, self.module.source(instruction)))

    def _checked(self, rows: Rows, instruction: Instruction) -> Groups:
        highest = max(map(max, rows))
        if self.mesh and self.replicas == 1 and highest >= self.mesh.size:
            raise InputError(
                f"%{instruction.name} involves device {highest}, but the mesh {self.mesh} has {self.mesh.size}. "
                "Give the mesh that the program was compiled for."
            )
        return Groups.of(rows)

    def _moved(self, kind: str, instruction: Instruction, computation: Computation) -> list[Array]:
        """One device's results. A start's own shape is (operands, results, context), or just the results."""
        shape = instruction.shape
        if kind == "send":
            shape = shape[:1] if isinstance(shape, list) else shape
        elif instruction.opcode.endswith("-start"):
            if done := self._dones(computation).get(instruction.name):
                shape = done.shape
            elif isinstance(shape, list) and (kind != "all_reduce" or len(shape) != len(instruction.operands)):
                shape = shape[1:2]
        found = arrays(shape)
        if kind == "all_to_all" and len(found) > 1 and not instruction.attribute("dimensions"):
            return [Array(found[0].element, (len(found), *found[0].shape))]
        return found

    def _rows(self, kind: str, instruction: Instruction) -> Rows:
        try:
            if kind in PAIRWISE:
                rows = find_groups(instruction.text, "source_target_pairs")
                if (rows is None and kind != "send") or any(len(pair) != 2 for pair in rows or ()):
                    raise InputError("does not list pairs of a source and a target")
                return self._flattened(rows or (), between_replicas=not instruction.attribute("channel_id"))
            rows = find_groups(instruction.attributes, "replica_groups")
        except InputError as error:
            raise instruction.error(str(error)) from None
        if rows and instruction.attribute("use_global_device_ids") == "true":
            return rows
        channel = bool(instruction.attribute("channel_id"))
        if channel and kind in _SPAN_PARTITIONS:  # the ids are of replicas, and each brings all its partitions
            n = self._partitions(instruction)
            listed = rows or (tuple(range(self.replicas)),)
            within_limit(n * sum(map(len, listed)))
            return tuple(tuple(r * n + p for r in row for p in range(n)) for row in listed)
        everyone = self.replicas if self.replicas > 1 and not channel else 0
        return self._flattened(rows or (tuple(range(everyone or self._partitions(instruction))),), not channel)

    def _flattened(self, rows: Rows, between_replicas: bool) -> Rows:
        """Ids of replicas or of partitions, as ids of devices: replica × partitions + partition.

        These are the groups of `sharding.modes`, but HLO lists them in another order than StableHLO does.
        """
        n = self.partitions or 1
        if self.replicas == 1 or n == 1:
            return rows
        within_limit((n if between_replicas else self.replicas) * sum(map(len, rows)) // 2)
        if between_replicas:
            return tuple(tuple(r * n + p for r in row) for p in range(n) for row in rows)
        return tuple(tuple(r * n + p for p in row) for r in range(self.replicas) for row in rows)

    def _partitions(self, instruction: Instruction) -> int:
        if self.partitions or self.replicas > 1:
            return self.partitions or 1
        if self.mesh:
            return self.mesh.size
        raise InputError(
            f"%{instruction.name} runs over all devices, but the HLO does not say how many there are. Give the mesh."
        )


def _collective_callees(instruction: Instruction) -> list[str]:
    """What a fusion or an async op calls, if its name or theirs says that it communicates."""
    return [name for name in callees(instruction) if _NAMED_AS_COLLECTIVE.search(f"{instruction.name} {name}")]


def _dones(computation: Computation) -> dict[str, Instruction]:
    """The instruction that waits for each start, by the start's name."""
    return {i.operands[0]: i for i in computation.instructions.values() if i.opcode.endswith("-done") and i.operands}


def _continues_a_collective(computation: Computation) -> bool:
    """TPU repeats an overlapped collective in each fusion that it runs beside. The fusion that starts it counts."""
    calls = {i.string("custom_call_target") for i in computation.instructions.values() if i.opcode == "custom-call"}
    later = "AsyncCollectiveDone" in calls or computation.name.startswith("async_collective_fusion")
    return later and "AsyncCollectiveStart" not in calls
