"""Opening a holder to its largest members.

The members are a holder's items or attributes. One that is most of the holder is opened in turn, so
the answer is `layers[3].cache` and not `layers[3]`. A closure's variable is always a member of its
own, since a hook's list is no part of the layer that the hook is on.
"""

from collections import deque
from collections.abc import Collection, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.grouping import Attribution, Grouping
from memotable.diagnostics.search.totals import Weights
from memotable.diagnostics.search.walk import ROOT, Walk
from memotable.libraries import peek

MAX_MEMBERS = 8
_MAX_OPENED = 200  # Objects opened for one holder.
_MAX_ATTRIBUTES = 1000  # A larger dict is no PyTorch module's, and is not read.
_CONTAINERS, _MIN_CONTAINER_ITEMS = (list, deque, set, dict), 4
_TORCH_MODULE_DICTS = "_modules", "_parameters", "_buffers"


class Member(NamedTuple):
    node: int
    nbytes: int
    arrays: int


class Members:
    """The sizes of everything under `holders`, which are nodes."""

    def __init__(
        self,
        walk: Walk,
        grouping: Grouping,
        attribution: Attribution,
        weights: Weights,
        holders: Collection[int],
    ) -> None:
        self._walk, self._grouping, self._tree = walk, grouping, grouping.tree
        tree = self._tree
        is_holder = np.zeros(len(tree.parents), bool)
        is_holder[list(holders)] = True
        inner = tree.nodes[~is_holder[tree.nodes] & ~attribution.in_graph[tree.nodes]]
        cells = [n for n in inner[~tree.is_array[inner]].tolist() if self._is_closure_cell(n)]
        self._captured = inner[np.isin(tree.parents[inner], cells)]
        self._holder_of_captured = tree.nearest_marked(is_holder)[self._captured]
        self._is_cut = is_holder
        self._is_cut[self._captured] = True
        self._nbytes, self._arrays = (tree.sums_below(each, self._is_cut) for each in weights)

    def largest(self, holders: Sequence[int]) -> list[Member]:
        """The largest members of one row, which may stand for several holders. None overlap."""
        captured = self._captured[np.isin(self._holder_of_captured, holders)]
        total = self._nbytes[holders].sum() + self._nbytes[captured].sum()
        members = self._heaviest(captured)
        pending = self._heaviest(np.array(holders))
        for _ in range(_MAX_OPENED):
            if not pending:
                break
            children = self._heaviest(self._children(node := pending.pop()))
            if children and (
                (len(holders) == 1 and node == holders[0])
                or self._nbytes[children[0]] * 2 > total
                or self._is_attribute_table(node)
            ):
                pending += children
            else:
                members.append(node)
        members.sort(key=lambda node: (-self._nbytes[node], node))
        return [
            Member(n, int(self._nbytes[n]), int(self._arrays[n])) for n in members[:MAX_MEMBERS]
        ]

    def length(self, node: int) -> int:
        """The items of a list, deque, set or dict that many arrays hang from, or else 0."""
        obj = self._walk.nodes[node]
        cls: Any = next((cls for cls in _CONTAINERS if peek.is_a(obj, cls)), None)
        if cls is None or self._is_attribute_table(node):
            return 0
        if cls is dict and self._walk.library_of(next(iter(dict.keys(obj)), None)):
            return 0  # It has a record for each of some arrays, as an optimizer's state does.
        return cls.__len__(obj) if len(self._tree.children(node)) >= _MIN_CONTAINER_ITEMS else 0

    def contains(self, member: int, nodes: Integers) -> NDArray[np.bool_]:
        """For each array's node, whether it is counted in this member."""
        marked = self._is_cut.copy()
        marked[member] = True
        inside: NDArray[np.bool_] = self._tree.nearest_marked(marked)[nodes] == member
        return inside

    def _heaviest(self, nodes: Integers) -> list[int]:
        nodes = nodes[self._nbytes[nodes] > 0]
        order = (-self._nbytes[nodes]).argsort(kind="stable")
        heaviest: list[int] = nodes[order[:MAX_MEMBERS]].tolist()
        return heaviest

    def _children(self, node: int) -> Integers:
        children = self._tree.children(node)
        if self._grouping.is_indivisible(node):
            return children[:0]
        uncut: Integers = children[~self._is_cut[children]]
        return uncut

    def _is_closure_cell(self, node: int) -> bool:
        nodes, parent = self._walk.nodes, self._walk.parents[node]
        return type(nodes[node]) is CellType and parent != ROOT and type(nodes[parent]) is tuple

    def _is_attribute_table(self, node: int) -> bool:
        """Whether a node is a dict whose items the user knows as its owner's attributes."""
        obj, parent = self._walk.nodes[node], self._walk.parents[node]
        if not peek.is_a(obj, dict) or parent == ROOT:
            return False
        above = self._walk.nodes[parent]
        table = above if type(above) is dict else peek.instance_dict(above)
        if table is None or obj is table or dict.__len__(table) > _MAX_ATTRIBUTES:
            return obj is table
        return any(
            value is obj and type(name) is str and name in _TORCH_MODULE_DICTS
            for name, value in peek.items(table)
        )
