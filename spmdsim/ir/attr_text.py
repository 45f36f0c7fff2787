"""Attributes from their MLIR text to Python values, and back. `attrs.py` has the table of what becomes what.

Going through text keeps this the same for every jaxlib. It is slow, but a module has few distinct attributes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from spmdsim.ir.attrs import Attrs, Channel, ConvDims, DotDims, GatherDims, RaggedDotDims, Raw, ScatterDims
from spmdsim.ir.literal import Literal, parse_dense
from spmdsim.ir.syntax import STRING, SYMBOL, integers, name_text, parse_type, quote, split_list, unquote
from spmdsim.ir.types import tensor
from spmdsim.sharding.groups import Groups
from spmdsim.sharding.mesh import Mesh

_ENUMS = {
    "comparison_direction": "comparison_direction",
    "compare_type": "comparison_type",
    "fft_type": "fft_type",
    "transpose_a": "transpose",
    "rng_algorithm": "rng_algorithm",
    "rng_distribution": "rng_distribution",
}
_STRUCTS: dict[str, Any] = {
    "#stablehlo.dot": DotDims,
    "#stablehlo.gather": GatherDims,
    "#stablehlo.scatter": ScatterDims,
    "#stablehlo.channel_handle": Channel,
    "#chlo.ragged_dot": RaggedDotDims,
}
_STRUCT_NAMES = {struct: name for name, struct in _STRUCTS.items()}
_I32 = {"api_version", "exponent_bits", "mantissa_bits", "index", "version", "mhlo.num_partitions", "mhlo.num_replicas",
        "tf.aliasing_output"}  # fmt: skip
_CONV_LETTERS = (("b", "f"), ("i", "o"), ("b", "f"))  # of the input, the kernel and the result
_UNITS = {"use_global_device_ids", "spmdsim.per_device"}
_SYMBOLS = {"callee", "decomposition"}
_GROUPS = {"replica_groups", "source_target_pairs"}


def parse_attr(name: str, text: str, meshes: Mapping[str, Mesh]) -> Any:
    """`name` is empty for an entry of a dictionary, where names mean nothing special."""
    if text in ("true", "false"):
        return text == "true"
    if text.startswith('"') and text.endswith('"'):
        return unquote(text)
    if number := re.fullmatch(rf"(-?\d+) : {'i32' if name in _I32 else 'i64'}", text):
        return int(number[1])
    if text.startswith("array<i64"):
        return integers(text[len("array<i64") :])
    if text.startswith("{"):
        entries = (re.fullmatch(rf"({STRING}|[^ ]+)(?: = (.*))?", entry, re.DOTALL) for entry in split_list(text[1:-1]))
        return Attrs(**{unquote(e[1]): parse_attr("", e[2] or "unit", meshes) for e in entries if e})
    if (struct := _STRUCTS.get(text.partition("<")[0])) is not None:
        fields = re.findall(r"(\w+) = (\[[^]]*]|-?\d+)", text)
        return struct(**{key: integers(value) if value[0] == "[" else int(value) for key, value in fields})
    if text.startswith("#stablehlo.conv<"):
        return _parse_conv(text)
    return _parse_by_name(name, text, meshes)


def ragged_groups(op: Any) -> Groups:
    """A ragged all-to-all is a custom call, which keeps its groups in its configuration."""
    config = op.attrs.get("mhlo.backend_config") or op.attrs.backend_config
    return parse_attr("replica_groups", config.replica_groups.text, {})


def _parse_by_name(name: str, text: str, meshes: Mapping[str, Mesh]) -> Any:
    if name in _ENUMS and (enum := re.fullmatch(r"#stablehlo[<.]\w+[ <](\w+)>", text)):
        return enum[1]
    if name in _UNITS:
        return True
    if name in _SYMBOLS:
        return unquote(text)
    if name == "window_reversal":
        return tuple(word == "true" for word in re.findall("true|false", text))
    if name == "epsilon" and text.endswith(": f32"):
        return float(parse_dense(f"dense<{text.split()[0]}> : ", tensor((), "f32"))[0])
    if name == "manual_axes":
        return tuple(map(unquote, re.findall(STRING, text)))
    if name == "padding" and text.startswith("dense<"):
        return tuple(map(tuple, _parse_table(text).tolist()))
    if name in _GROUPS and text.startswith("dense<"):
        return Groups.of([id for id in row if id >= 0] for row in _parse_table(text).tolist())
    if name == "replica_groups":
        return _parse_mesh_groups(text, meshes)
    return Raw(text)


def _parse_table(text: str) -> np.ndarray:
    type = parse_type(text.rpartition(" : ")[2])
    flat = parse_dense(text, type)
    return flat.reshape(type.shape) if flat.size == type.size else np.broadcast_to(flat, type.shape)


def _parse_mesh_groups(text: str, meshes: Mapping[str, Mesh]) -> Groups:
    """From `#stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [#stablehlo.axis_ref<name = "x">]>`."""
    home, over = split_list(text[text.index("<") + 1 : -1])
    if symbol := re.fullmatch(rf"mesh = ({SYMBOL})", home):
        mesh = meshes[unquote(symbol[1])]
    else:
        shape = [(unquote(name), int(size)) for name, size in re.findall(rf"name = ({STRING}), size = (\d+)", home)]
        ids = re.search(r"dense<.*?> : tensor<\w+>", home)
        mesh = Mesh(shape, _parse_table(ids[0]).tolist() if ids else None)
    axes = []
    for name, pre, size in re.findall(rf"name = ({STRING})(?:, sub_axis_info = [^(]*\((\d+)\)(\d+))?", over):
        axis = mesh.axes[unquote(name)]
        axes.append(axis._replace(pre=int(pre), size=int(size)) if pre else axis)
    return Groups.along(mesh, axes)


def _parse_conv(text: str) -> ConvDims:
    """From `#stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>`."""
    fields: list[Any] = []
    for layout, (first, second) in zip(re.findall(r"\[([^]]*)]", text), _CONV_LETTERS):
        labels = layout.split(", ")
        spatial = tuple(labels.index(str(d)) for d in range(len(labels) - 2))
        fields += [labels.index(first), labels.index(second), spatial]
    return ConvDims(*fields)


def attr_text(name: str, value: Any) -> str:
    if isinstance(value, Raw):
        return value.text
    if isinstance(value, Literal):
        return value.text()
    if isinstance(value, Attrs):
        return "{" + ", ".join(f"{name_text(key)} = {attr_text('', entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, Groups):
        width = 2 if name == "source_target_pairs" else value.size
        return _table_text([[*row, *[-1] * (width - len(row))] for row in value.rows], width)
    if isinstance(value, bool):
        return "unit" if name in _UNITS else str(value).lower()
    if isinstance(value, str):
        if name in _ENUMS:
            return f"#stablehlo<{_ENUMS[name]} {value}>"
        return f"@{name_text(value)}" if name in _SYMBOLS else quote(value)
    if isinstance(value, float):
        return f"0x{int(np.float32(value).view(np.uint32)):08X} : f32"
    if isinstance(value, tuple):
        return _tuple_text(name, value)
    return f"{int(value)} : {'i32' if name in _I32 else 'i64'}"


def entries_text(attrs: Attrs) -> list[str]:
    """Each attribute as `name = value`."""
    present = ((name, value) for name, value in attrs.items() if not (name in _UNITS and value is False))
    return [f"{name_text(name)} = {attr_text(name, value)}" for name, value in present]


def _tuple_text(name: str, value: Any) -> str:
    if isinstance(value, ConvDims):
        return _conv_text(value)
    if struct := _STRUCT_NAMES.get(type(value)):
        fields = (f"{k} = {list(map(int, v)) if isinstance(v, tuple) else v}" for k, v in value._asdict().items())
        return f"{struct}<{', '.join(fields)}>"
    if name == "padding":
        return _table_text([[int(low), int(high)] for low, high in value], 2)
    if name == "manual_axes":
        return f"#sdy<manual_axes{{{', '.join(map(quote, value))}}}>"
    element = "i1" if name == "window_reversal" else "i64"
    return f"array<{element}: {', '.join(map(str, value)).lower()}>" if value else f"array<{element}>"


def _table_text(rows: list[list[int]], width: int) -> str:
    return f"dense<{rows if rows and width else ''}> : tensor<{len(rows)}x{width}xi64>"


def _conv_text(dims: Any) -> str:
    layouts = []
    for start, (first, second) in zip((0, 3, 6), _CONV_LETTERS):
        labels = {dims[start]: first, dims[start + 1]: second} | {at: str(d) for d, at in enumerate(dims[start + 2])}
        layouts.append(f"[{', '.join(labels[at] for at in sorted(labels))}]")
    return f"#stablehlo.conv<{layouts[0]}x{layouts[1]}->{layouts[2]}>"
