"""Sets of numbers that can be joined. Those of networkx and SciPy take longer to import than a search takes."""

from __future__ import annotations


class DisjointSets:
    def __init__(self) -> None:
        self._parents: list[int] = []

    def new(self) -> int:
        """The next number, in a set of its own."""
        self._parents.append(len(self._parents))
        return len(self._parents) - 1

    def find(self, member: int) -> int:
        """The least number of its set."""
        parents = self._parents
        while (parent := parents[member]) != member:
            parents[member] = member = parents[parent]
        return member

    def union(self, a: int, b: int) -> None:
        a, b = self.find(a), self.find(b)
        self._parents[max(a, b)] = min(a, b)
