"""Reads the annotations that came before Shardy's: `mhlo.sharding` strings and `@Sharding` custom calls.

Those name no mesh. `{devices=[4,2]<=[2,4]T(1,0)}` lists the 8 devices as a 2 × 4 grid, transposes it, and cuts the
tensor 4 × 2. So we make up a mesh fine enough for all such grids in the module, here `_0=2, _1=4`, and the
sharding is `[{_1}, {_0}]`. XLA: `stablehlo_import.cc`.

jaxlib's `HloSharding.from_string` is of no use here: it aborts the process on a string that names a device twice.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from spmdsim._util import limits
from spmdsim.compiler.passes import Compilation, module_pass
from spmdsim.errors import InputError, LimitError, UnsupportedError
from spmdsim.ir import NO_ATTRS, Attrs, Block, Function, Module, Op, Value
from spmdsim.ir.copier import Copier
from spmdsim.ir.syntax import split_hlo_sharding
from spmdsim.records.source import Caveat
from spmdsim.sharding.axes import Axes, merged
from spmdsim.sharding.devices import DeviceArray, Digit
from spmdsim.sharding.mesh import Mesh
from spmdsim.sharding.placement import axes_of_digit
from spmdsim.sharding.sharding import Dim, Sharding

KEY = "mhlo.sharding"
CAVEAT = Caveat(
    "The module has GSPMD's annotations (mhlo.sharding). They were propagated as Shardy would, and GSPMD's own "
    "propagation, which XLA uses for such a module, may choose otherwise."
)


@module_pass("import GSPMD's annotations", xla="stablehlo-import")
def import_gspmd(module: Module, compilation: Compilation) -> Module:
    if not _has_gspmd_annotations(module):
        return module
    compilation.caveats.append(CAVEAT)
    return modernised(module)


def _has_gspmd_annotations(module: Module) -> bool:
    main = module.main
    if any(KEY in attrs for attrs in (*main.arg_attrs, *main.result_attrs)):
        return True
    return not module.meshes and any(KEY in op.attrs for op in module.walk())


def modernised(module: Module) -> Module:
    """A copy with the same annotations in Shardy's terms."""
    attrs = [a for f in module.functions.values() for a in (*f.arg_attrs, *f.result_attrs)]
    attrs += [op.attrs for op in module.walk()]
    texts = dict.fromkeys(text for a in attrs for text in _texts(a))
    reader = _Reader([grid for text in texts if (grid := _grid(text))], module.partitions)
    functions = {name: _Moderniser(reader).function(function) for name, function in module.functions.items()}
    meshes = tuple(dict.fromkeys([*module.meshes, *reader.meshes]))
    return dataclasses.replace(module, functions=functions, meshes=meshes, partitions=reader.mesh.size)


def shardings_of(value: Value, texts: Sequence[str], mesh: Mesh | None = None) -> list[Sharding | None]:
    """Some shardings of one array, on a `mesh` that is given or made up."""
    reader = _Reader([grid for text in texts if (grid := _grid(text))], mesh.size if mesh else 1)
    reader.mesh = mesh or reader.mesh
    return [reader.read(text, value)[0] for text in texts]


def _texts(attrs: Attrs) -> list[str]:
    """One for each result, if there is an annotation."""
    return split_hlo_sharding(text) if (text := attrs.get(KEY)) else []


def _ints(text: str | None) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text or "")]


class _Grid(NamedTuple):
    """For each dimension of the array of devices, the digits that it is made of. The last may be of other `kinds`."""

    dims: list[list[Digit]]
    kinds: list[str]
    size: int
    order: tuple[int, ...] | None


def _grid(text: str) -> _Grid | None:
    found = re.search(r"devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))", text)
    if found is None:
        if not re.match(r"\{(\}|replicated|manual|unknown|maximal device=\d)", text):
            raise InputError(f"Cannot read the sharding {text[:80]}. Write it as XLA does: {{devices=[2,4]<=[8]}}.")
        return None
    counts, shape, permutation, ids = map(_ints, found.groups())
    size = math.prod(counts)
    order = ids or permutation or list(range(len(shape)))
    if not size or size != (len(ids) or math.prod(shape)) or sorted(order) != list(range(len(ids or shape))):
        raise InputError(f"The sharding {text[:80]} does not name each of its {size} devices once. Correct it.")
    if size > limits.DEVICES:
        raise LimitError(f"The sharding {text[:80]} is over the limit of {limits.DEVICES:,} devices. Use fewer.")
    digits = DeviceArray.of(ids).digits if ids else tuple((shape[d], math.prod(shape[d + 1 :])) for d in order)
    dims = _deal(digits, counts) if digits else None
    kinds = re.search(r"last_tile_dims=\{([^}]*)\}", text)
    names = re.findall(r"\w+", kinds[1]) if kinds else ["replicated"] if "last_tile_dim_replicate" in text else []
    if dims:
        return _Grid(dims, names, size, None)
    ids = ids or DeviceArray.counted((size,), digits or ()).to_numpy().tolist()
    return _Grid(_deal([(size, 1)], counts) or [], names, size, tuple(ids))


def _deal(digits: Sequence[Digit], counts: Sequence[int]) -> list[list[Digit]] | None:
    pending = [digit for digit in digits if digit[0] > 1]
    dims: list[list[Digit]] = []
    for count in counts:
        dims.append([])
        while count > 1:
            size, stride = pending.pop(0)
            part = min(size, count)
            if max(size, count) % part:
                return None
            dims[-1].append((part, stride * size // part))
            if size > part:
                pending.insert(0, (size // part, stride))
            count //= part
    return dims


def _mesh_for(grids: Sequence[_Grid], size: int) -> Mesh | None:
    cuts = sorted({1, size} | {stride for grid in grids for dim in grid.dims for _, stride in dim}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None
    sizes = [outer // inner for outer, inner in itertools.pairwise(cuts)] or [1]
    return Mesh({f"_{i}": size for i, size in enumerate(sizes)}, grids[0].order if grids else None)


class _Reader:
    def __init__(self, grids: Sequence[_Grid], partitions: int) -> None:
        size = max([partitions, *(grid.size for grid in grids)])
        fitting: list[_Grid] = []
        self.mesh = Mesh({"_0": size})
        for grid in grids:
            if grid.size != size:
                raise InputError(
                    f"The module has {size} partitions and a sharding over {grid.size} devices. Make them equal."
                )
            if grid.order is None and (finer := _mesh_for([*fitting, grid], size)):
                self.mesh, fitting = finer, [*fitting, grid]
        self.fitting, self.meshes = fitting, [self.mesh]

    def read(self, text: str | None, value: Value) -> tuple[Sharding | None, Axes]:
        """The sharding, and the axes that it marks as manual."""
        if not text or "unknown" in text or not value.type.is_tensor:
            return None, ()
        if device := re.search(r"maximal device=(\d+)", text):
            self.meshes.append(Mesh({}, [int(device[1])]))
            return Sharding(self.meshes[-1], ()), ()
        grid = _grid(text)
        if grid is None:
            manual = tuple(self.mesh.axes.values()) if "manual" in text else ()
            return Sharding(self.mesh, (Dim(),) * value.type.rank), manual
        if len(grid.dims) - len(grid.kinds) != value.type.rank:
            raise InputError(f"The sharding {text[:80]} does not fit {value!r}. Give one count for each dimension.")
        mesh = self.mesh if grid in self.fitting else _mesh_for([grid], grid.size) or self.mesh
        self.meshes.append(mesh)
        axes = [merged(axis for digit in dim for axis in axes_of_digit(digit, mesh)) for dim in grid.dims]
        manual = dict(zip(grid.kinds, axes[value.type.rank :])).get("manual", ())
        return Sharding(mesh, tuple(map(Dim, axes[: value.type.rank]))), manual

    def annotation(self, attrs: Attrs, value: Value, index: int = 0) -> Sharding | None:
        """A `{manual}` one says nothing of the value, and the dimensions that a constraint leaves out are open."""
        texts = _texts(attrs)
        sharding, manual = self.read(texts[min(index, len(texts) - 1)] if texts else None, value)
        if sharding is None or (manual and len(manual) == len(sharding.mesh.shape)):
            return value.sharding
        unspecified = re.search(r"unspecified_dims=\[([\d,]*)\]", str(attrs.get("backend_config")))
        opened = _ints(unspecified and unspecified[1])
        return sharding.with_dims(tuple(Dim(dim.axes, d not in opened) for d, dim in enumerate(sharding.dims)))


class _Moderniser(Copier):
    """Copies one function. `exits` has the custom calls by which values leave a manual region."""

    def __init__(self, reader: _Reader) -> None:
        super().__init__()
        self.reader, self.annotation = reader, reader.annotation
        self.exits: dict[Value | None, Op] = {}

    def function(self, function: Function) -> Function:
        self.exits = {
            _unwrapped(op.operands[0]): op for op in function.body.walk() if _target(op) == "SPMDShardToFullShape"
        }
        try:
            body = self.block(function.body)
        except KeyError as stray:  # A value of a manual region that is used in some other way.
            raise _unknown_manual_region(stray.args[0].op) from None
        for arg, attrs in zip(body.args, function.arg_attrs):
            arg.sharding = self.annotation(attrs, arg)
        given = zip(function.result_attrs, function.body.returns, function.result_shardings)
        results = [self.annotation(attrs, Value(value.type, None, sharding)) for attrs, value, sharding in given]
        arg_attrs, result_attrs = (list(map(_plain, row)) for row in (function.arg_attrs, function.result_attrs))
        return dataclasses.replace(
            function, body=body, result_shardings=results, arg_attrs=arg_attrs, result_attrs=result_attrs
        )

    def op(self, op: Op, into: list[Op]) -> None:
        is_constraint = _target(op) == "Sharding"
        if (is_constraint and op.operands[0] in self.exits) or _target(op) in (
            "SPMDFullToShardShape",
            "SPMDShardToFullShape",
        ):
            return
        if any(v in self.exits for v in op.results) or any(
            _target(v.op) == "SPMDFullToShardShape" for v in op.operands
        ):
            into.append(self.shard_map(op))
        elif is_constraint and self.annotation(op.attrs, op.result) is None:
            self.copies[op.result] = self.copies[op.operands[0]]
        else:
            copy = self.append(op, into)
            copy.origin = op
            copy.name, copy.attrs = (
                ("sdy.sharding_constraint", NO_ATTRS) if is_constraint else (op.name, _plain(op.attrs))
            )
            for i, value in enumerate(copy.results):
                value.sharding = self.annotation(op.attrs, value, i)

    def shard_map(self, call: Op) -> Op:
        """JAX wrote a call, with a custom call to change the shape of each operand and of each result."""
        entries = [value.op for value in call.operands if value.op and _target(value.op) == "SPMDFullToShardShape"]
        leaving = [self.exits[value] for value in call.results if value in self.exits]
        if call.name != "func.call" or len(entries) != len(call.operands):
            raise _unknown_manual_region(call)
        marked = entries[0] if entries else leaving[0].operands[0].op or call
        _, manual = self.reader.read(marked.attrs.get(KEY, "{manual}"), marked.result)
        args = [Value(value.type) for value in call.operands]
        inner = Op(call.name, args, [value.type for value in call.results], _plain(call.attrs), (), call.loc)
        body = Block(args, [inner], [new for new, old in zip(inner.results, call.results) if old in self.exits])
        operands = [self.copies[entry.operands[0]] for entry in entries]
        replicated = [Sharding(self.reader.mesh, (Dim(),) * value.type.rank) for value in operands]
        declared = tuple(value.sharding or default for value, default in zip(operands, replicated))
        operands = [v.op.operands[0] if v.op and v.op.name == "sdy.sharding_constraint" else v for v in operands]
        attrs = Attrs(in_shardings=declared, manual_axes=tuple(axis.name for axis in manual))
        made = Op("sdy.manual_computation", operands, [op.result.type for op in leaving], attrs, [body], call.loc)
        made.origin = inner.origin = call
        for op, value in zip(leaving, made.results):
            self.copies[op.result], value.sharding = value, self.annotation(op.attrs, op.result)
        return made


def _target(op: Op | None) -> str | None:
    return op.attrs.call_target_name if op and op.name == "custom_call" else None


def _unwrapped(value: Value | None) -> Value | None:
    return value.op.operands[0] if value and value.op and _target(value.op) == "Sharding" else value


def _plain(attrs: Attrs) -> Attrs:
    return attrs.replace(**{KEY: None}) if KEY in attrs else attrs


def _unknown_manual_region(op: Op | None) -> UnsupportedError:
    return UnsupportedError(
        f"The manual region at {op.loc.source if op else 'an unknown line'} is not one call between "
        "SPMDFullToShardShape and SPMDShardToFullShape, as JAX writes it. Lower the program again with Shardy."
    )
