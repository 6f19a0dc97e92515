"""Choosing the object that each array is counted under: the one that a user would let go of.

Variables and attributes are told apart, and the first container on a path takes all below it.
But a short container that only wraps or labels its items, such as {"history": [...], "model": m},
leaves each long container in it a row of its own.

Only the top of the walk's tree is looked at, object by object. The rest follows in NumPy.
"""

import functools
import gc
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from memotable.diagnostics.search import frames
from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.paths import WRAPPER_PACKAGES
from memotable.diagnostics.search.tree import Tree
from memotable.diagnostics.search.walk import CALL_TYPES, ROOT, Walk
from memotable.libraries import peek

_MAX_SHORT_ITEMS = 8
_CONTAINERS: tuple[Any, ...] = list, dict, tuple, deque, set, frozenset
_INDIVISIBLE = threading.local, memoryview, functools._lru_cache_wrapper


class Attribution(NamedTuple):
    """Where each array is counted. Each field is indexed by an array's node."""

    holder: Integers  # The node of its holder.
    outermost: Integers  # The array that it is a part of, as a base is of a view, or itself.
    in_graph: Any  # Whether an autograd graph keeps it.


class Grouping:
    """The part of the walk's tree that leads to `arrays`. `namespaces` are root dicts' ids."""

    def __init__(self, walk: Walk, arrays: Integers, namespaces: Collection[int]) -> None:
        self._walk, self._namespaces = walk, namespaces
        self.tree = Tree(walk, arrays)

    def attribute(self, group_of: Callable[[int], int | None]) -> Attribution:
        """Find each array's holder. For a root with no name, `group_of` gives the holder."""
        visited, holders = self._choose_holders(group_of)
        if self._return_items_to_containers(visited):
            self.tree.index_children()
            _, holders = self._choose_holders(group_of)
        holder = np.full(len(self.tree.parents), ROOT)
        holder[list(holders)] = list(holders.values())
        saved = np.zeros(len(self.tree.parents), bool)
        saved[list(self._walk.saved)] = True
        below_array = self.tree.nearest_marked(self.tree.is_array)[self.tree.parents] != ROOT
        return Attribution(
            holder[self.tree.nearest_marked(holder != ROOT)],
            self.tree.nearest_marked(saved | (self.tree.is_array & ~below_array)),
            self.tree.nearest_marked(saved) != ROOT,
        )

    def is_indivisible(self, node: int) -> bool:
        """Whether a user drops this object whole, so that no holder or member is a part of it."""
        obj = self._walk.nodes[node]
        if self.tree.is_array[node] or peek.is_a(obj, _INDIVISIBLE) or self._walk.library_of(obj):
            return True
        if self._is_container(node) or peek.is_a(obj, (BaseException, *CALL_TYPES)):
            return False
        # Three objects of one class in a row are a linked list or a tree.
        is_linked = any(True for link in self._links(node) for _ in self._links(link))
        return is_linked or peek.class_package(type(obj)) in WRAPPER_PACKAGES

    def _choose_holders(
        self, group_of: Callable[[int], int | None]
    ) -> tuple[list[int], dict[int, int]]:
        """Descend from the roots. Returns the nodes visited, and the holder at each stop."""
        visited, settled, pending = [], {}, []
        for root in self.tree.children(ROOT).tolist():
            if (group := group_of(root)) is None:
                pending.append((root, ROOT))
            else:
                settled[root] = group
        while pending:
            node, candidate = pending.pop()
            visited.append(node)
            candidate, is_settled = self._visit(node, candidate)
            if is_settled:
                settled[node] = candidate
            else:
                pending += [(child, candidate) for child in self.tree.children(node).tolist()]
        return visited, settled

    def _visit(self, node: int, candidate: int) -> tuple[int, bool]:
        """The holder so far, and whether nothing further down can take its place."""
        obj, holder = self._walk.nodes[node], node if candidate == ROOT else candidate
        if self.is_indivisible(node):
            return holder, True
        if type(obj) is TracebackType:  # Each variable of a failed call is a holder of its own.
            return ROOT, False
        if self._is_container(node):
            base = next(cls for cls in _CONTAINERS if peek.is_a(obj, cls))
            if base.__len__(obj) > _MAX_SHORT_ITEMS:
                return node, True
            return holder, base is not dict and len(self.tree.children(node)) > 1
        return candidate, False

    def _is_container(self, node: int) -> bool:
        """Whether a node is a user's container, and not a `__dict__` or a closure's cells."""
        obj = self._walk.nodes[node]
        if not peek.is_a(obj, _CONTAINERS) or id(obj) in self._namespaces:
            return False
        if (parent := self._walk.parents[node]) == ROOT:
            return True
        above = self._walk.nodes[parent]
        if type(obj) is dict:
            return not (peek.is_a(above, type) or obj is _variables_of(above))
        return not (type(above) is FunctionType and obj is above.__closure__)

    def _links(self, node: int) -> Iterator[int]:
        """The nodes of the same class that are this one's attributes."""
        nodes, cls = self._walk.nodes, type(self._walk.nodes[node])
        for child in self.tree.children(node).tolist() if cls is not dict else ():
            is_table = type(nodes[child]) is dict and not self._is_container(child)
            links = self.tree.children(child).tolist() if is_table else [child]
            yield from (link for link in links if type(nodes[link]) is cls)

    def _return_items_to_containers(self, visited: list[int]) -> bool:
        """Count a container's item under the container, though a variable names it too.

        After `for x in batches`, `x` is the shortest path to the last batch, and would get a row of
        its own. Returns whether any container took items back.
        """
        nodes, changed = self._walk.nodes, False
        containers = set(filter(self._is_container, visited))
        named = {id(nodes[n]): n for n in visited if self.tree.parents[n] not in containers}
        for container in sorted(containers):
            items = self.tree.children(container)
            shared = named.keys() & map(id, gc.get_referents(nodes[container]))
            alike = {
                named[key] for key in shared if type(nodes[named[key]]) is type(nodes[items[0]])
            }
            if 0 < len(alike) <= len(items):
                self.tree.parents[list(alike - set(self.tree.ancestors(container)))] = container
                changed = True
        return changed


def _variables_of(obj: object) -> object:
    return frames.namespace(obj) if type(obj) is FrameType else peek.instance_dict(obj)
