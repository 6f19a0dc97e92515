"""The part of the walk's tree that leads to arrays, with operations on all its nodes at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.walk import ROOT, Walk


class Tree:
    """`parents` and `is_array` are indexed by node. `nodes` are those that lead to an array."""

    def __init__(self, walk: Walk, arrays: Integers) -> None:
        # One more node is the parent of the roots and of itself, so that ROOT is an index too.
        self.parents = np.append(np.array(walk.parents, np.intp), ROOT)
        self.is_array = np.zeros(len(self.parents), bool)
        self.is_array[arrays] = True
        self.index_children()

    def index_children(self) -> None:
        """Call this after a change to `parents`."""
        on_path, above = self.is_array.copy(), self.parents
        while not on_path[ancestors := above[on_path]].all():  # Each round doubles the reach.
            on_path[ancestors] = True
            above = above[above]
        self.nodes = np.flatnonzero(on_path[:-1])
        self._by_parent = self.nodes[self.parents[self.nodes].argsort(kind="stable")]
        self._sorted_parents = self.parents[self._by_parent]

    def children(self, node: int) -> Integers:
        low, high = self._sorted_parents.searchsorted([node, node + 1])
        return self._by_parent[low:high]

    def ancestors(self, node: int) -> Iterator[int]:
        """The node itself, its parent, and so on."""
        while node != ROOT:
            yield node
            node = int(self.parents[node])

    def nearest_marked(self, marked: Any) -> Integers:
        """For each node on a path: itself if it is marked, or its nearest marked ancestor."""
        nodes, links = self.nodes, np.full(len(marked), ROOT)
        links[nodes] = np.where(marked[nodes], nodes, self.parents[nodes])
        while (links[nodes] != (further := links[links[nodes]])).any():
            links[nodes] = further
        return links

    def sums_below(self, values: Integers, is_cut: Any) -> Integers:
        """For each node, its value plus its descendants'. A cut node adds nothing to its parent."""
        sums, above = values.copy(), np.where(is_cut, ROOT, self.parents)
        nodes = self.nodes
        while len(nodes := nodes[above[nodes] != ROOT]):  # Each round doubles the reach.
            np.add.at(sums, above[nodes], sums[nodes])
            above[nodes] = above[above[nodes]]
        return sums
