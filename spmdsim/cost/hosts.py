"""Which devices of a machine belong to one host, and so to one process of JAX.

A GPU node is one host, and a rack of 72 has a host for every four GPUs. A TPU's host has 2x2 chips.
"""

from __future__ import annotations

import math

import numpy as np

from spmdsim.cost.targets import Target
from spmdsim.cost.topology import Placement, machine

_NODE = 8  # The most devices that one host holds.


def devices_per_host(target: Target, devices: int) -> int:
    if target.kind == "switch":
        node = (target.slice_shape or target.largest_slice)[0]
        return min(devices, node if node <= 2 * _NODE else 4)
    if len(target.largest_slice) == 2 and devices <= _NODE:  # A small slice of a flat torus is one host.
        return devices
    return min(devices, _NODE if target.cores else 4)


def numbered(target: Target, devices: int) -> Placement:
    """A whole machine, with its devices in the order of their ids: slice by slice, and then host by host."""
    axes = machine(target, devices, target.slice_shape)
    sites = np.indices([axis.size for axis in axes]).reshape(len(axes), -1)
    if target.kind == "torus":
        slices, x, y, z = [*sites[: 1 + len(target.largest_slice)], 0 * sites[0], 0 * sites[0]][:4]
        side = math.inf if devices_per_host(target, devices) == devices else 2
        sites = sites[:, np.lexsort([x, y, x // side, y // side, z, slices])]
    return Placement(target, axes, (("devices", devices),), sites.T)
