"""The file that `jax.profiler` writes: a protocol buffer of planes, their lines, and each line's events.

A plane is a device or the host, and a line is one of its streams or threads. An event's name and the names of its
stats are kept once for each plane. Only the fields that we read are declared. XLA: `xplane.proto`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message, message_factory

from spmdsim.errors import InputError

_Field = descriptor_pb2.FieldDescriptorProto
_MESSAGES = {
    "Space": {1: "repeated Plane planes"},
    "Plane": {
        2: "string name",
        3: "repeated Line lines",
        4: "repeated Entry event_metadata",
        5: "repeated Entry stat_metadata",
        6: "repeated Stat stats",
    },
    "Entry": {1: "int64 key", 2: "Metadata value"},
    "Metadata": {2: "string name", 5: "repeated Stat stats"},
    "Line": {2: "string name", 3: "int64 timestamp_ns", 4: "repeated Event events"},
    "Event": {1: "int64 metadata_id", 2: "int64 offset_ps", 3: "int64 duration_ps", 4: "repeated Stat stats"},
    "Stat": {
        1: "int64 metadata_id",
        3: "uint64 unsigned",
        4: "int64 signed",
        5: "string text",
        6: "bytes data",
        7: "uint64 reference",
    },
}


class Span(NamedTuple):
    """One event, in seconds."""

    name: str
    start: float
    seconds: float
    stats: dict[str, Any]

    @property
    def end(self) -> float:
        return self.start + self.seconds


class Plane:
    def __init__(self, plane: Any) -> None:
        self._plane = plane
        self._stat_names = {entry.key: str(entry.value.name) for entry in plane.stat_metadata}
        self.name = str(plane.name)
        self.stats = self._stats(plane)

    @functools.cached_property
    def kinds(self) -> dict[int, tuple[str, dict[str, Any]]]:
        """The name of each kind of event, and the stats that all its events share."""
        return {entry.key: (str(entry.value.name), self._stats(entry.value)) for entry in self._plane.event_metadata}

    def spans(self, line_prefix: str = "") -> Iterator[Span]:
        for line in self._plane.lines:
            for event in line.events if str(line.name).startswith(line_prefix) else ():
                name, shared = self.kinds.get(event.metadata_id, ("", {}))
                start = line.timestamp_ns / 1e9 + event.offset_ps / 1e12
                yield Span(name, start, event.duration_ps / 1e12, shared | self._stats(event))

    def _stats(self, holder: Any) -> dict[str, Any]:
        names = self._stat_names
        return {
            names.get(s.metadata_id, ""): names.get(s.reference, "") if s.reference else _value(s) for s in holder.stats
        }


def _value(stat: Any) -> Any:
    return stat.text or stat.data or stat.unsigned or stat.signed


def planes(data: bytes) -> list[Plane]:
    try:
        return [Plane(plane) for plane in _classes()["spmdsim.Space"].FromString(data).planes]
    except message.DecodeError:
        raise InputError("It is damaged, cut short or not a profile. Give the .xplane.pb of jax.profiler.") from None


@functools.cache
def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="spmdsim/xplane.proto", package="spmdsim", syntax="proto3")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field = declaration.split()
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            typed: dict[str, Any] = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            declared.field.add(name=field, number=number, label=label, **typed)
    return dict(message_factory.GetMessages([file]))
