"""The load on every link of a machine, kept in two arrays for each physical axis, with an entry for each device.

Along a ring or a line, `forward[d]` is the load on the link from `d` to the next device, and `backward[d]` that on its
way back. For a switch they are the loads from `d` to the switch, and from the switch to `d`.
"""

from __future__ import annotations

import itertools

import numpy as np

from spmdsim.cost.device_order import PhysicalAxis
from spmdsim.cost.topology import Edge, Placement


class Traffic:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.loads = np.zeros((len(placement.axes), 2, *placement.shape))

    def route(self, sources: np.ndarray, destinations: np.ndarray, loads: np.ndarray) -> np.ndarray:
        """Adds flows that go by the network between slices, and else along one axis after another, the short way.

        Gives each flow's hops along each axis.
        """
        hops, at = np.zeros(sources.shape, int), sources.copy()
        for index, axis in enumerate(self._placement.axes):
            moving = np.flatnonzero(at[:, index] != destinations[:, index])
            starts, ends = at[moving], at[moving]
            ends[:, index] = destinations[moving, index]
            ends = ends if index else destinations[moving]  # The network reaches any chip of another slice.
            if axis.wiring == "switch":
                self.through_switch(index, starts, ends, loads[moving])
                hops[moving, index] = 1
            else:
                ahead = (ends[:, index] - starts[:, index]) % axis.size
                forward = 2 * ahead <= axis.size if axis.wiring == "ring" else ends[:, index] > starts[:, index]
                self.along(index, 0, starts[forward], ahead[forward], loads[moving][forward])
                self.along(index, 1, ends[~forward], axis.size - ahead[~forward], loads[moving][~forward])
                hops[moving, index] = np.where(forward, ahead, axis.size - ahead)
            at[moving] = ends
        return hops

    def through_switch(self, index: int, starts: np.ndarray, ends: np.ndarray, loads: np.ndarray | float) -> None:
        np.add.at(self.loads[index, 0], tuple(starts.T), loads)
        np.add.at(self.loads[index, 1], tuple(ends.T), loads)

    def along(self, index: int, direction: int, firsts: np.ndarray, lengths: np.ndarray, loads: np.ndarray) -> None:
        """Loads `lengths` links from each of `firsts` upward. Only the ends are marked, and a running sum fills in."""
        shape, lasts = list(self._placement.shape), firsts.copy()
        shape[index] *= 2
        lasts[:, index] += lengths
        changes = np.zeros(shape)
        np.add.at(changes, tuple(firsts.T), loads)
        np.add.at(changes, tuple(lasts.T), -loads)
        filled = sum(np.split(changes.cumsum(index), 2, index))
        self.loads[index, direction] += np.where(filled > 1e-9 * loads.max(initial=0), filled, 0)

    def busiest(self) -> dict[PhysicalAxis, float]:
        """The load on the busiest link of each physical axis that is used."""
        return {axis: float(loads.max()) for axis, loads in zip(self._placement.axes, self.loads) if loads.any()}

    def by_edge(self) -> dict[Edge, float]:
        placement, found = self._placement, {}
        devices = list(itertools.product(*map(range, placement.shape)))
        numbers = np.arange(len(devices)).reshape(placement.shape)
        for index, axis in enumerate(placement.axes):
            if not self.loads[index].any():
                continue
            if axis.wiring == "switch":
                others = [placement.moved(device, index, "switch") for device in devices]
            else:
                others = [devices[number] for number in np.roll(numbers, -1, index).ravel().tolist()]
            for edges, loads in zip((zip(devices, others), zip(others, devices)), self.loads[index]):
                found.update({edge: load for edge, load in zip(edges, loads.ravel().tolist()) if load})
        return found
