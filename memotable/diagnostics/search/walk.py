"""A breadth-first walk of the heap, in batches that C code processes.

Each object gets a number, its *node*, and records the node that first led to it as its parent. So
the walk's result is a tree of shortest paths.
"""

import gc
import sys
import time
from array import array
from collections import deque
from collections.abc import Collection, Sequence
from itertools import chain
from types import FrameType, ModuleType, TracebackType
from typing import Any

import numpy as np

from memotable.diagnostics.search.addresses import (
    AddressSet,
    IntegerMap,
    Integers,
    Objects,
    addresses,
    object_array,
)
from memotable.diagnostics.search.references import References
from memotable.libraries import peek
from memotable.libraries.memory import LibraryMemory

ROOT = -1  # The parent of a node that starts a path.

# What the walk does with an object depends on its type's traits. An object with none is skipped.
#   CONTAINER               the collector can list its referents
#   OWNER                   it may be one of the host objects that are searched for
#   ARRAY, INNER, BORROWER  see `array_types`, `inner_types` and `borrower_types` in LibraryMemory
#   OURS                    its class is memotable's
#   TRACEBACK               it leads to a failed call's variables
#   BOUNDARY                it has names of its own, so what refers to it is not another holder
CONTAINER, OWNER, ARRAY, INNER, BORROWER, OURS, TRACEBACK, BOUNDARY = (1 << n for n in range(8))

CALL_TYPES = TracebackType, FrameType
_SHELL_CLASSES = (
    ("IPython.core.interactiveshell", "InteractiveShell"),
    ("IPython.core.interactiveshell", "ExecutionResult"),
    ("IPython.core.displayhook", "DisplayHook"),
    ("IPython.core.history", "HistoryManager"),
)

_HAVE_GC = 1 << 14
_PARENTS_PER_BATCH = 2048  # Few enough that their children stay in the CPU's cache.
_MAX_EAGER_ITEMS = 250_000  # A larger container could use up all the time, so it waits.
_MIN_VECTORIZED_ITEMS = 48  # For fewer, as on a linked list, a Python loop beats NumPy.
_MAX_ORDERED_TRACEBACKS = 64  # More are followed all at once, which is quicker.


class OutOfTimeError(Exception):
    """The deadline has passed."""


class Walk:
    """`owners` has the ids of the host objects to look for, and `owner_types` their types'."""

    def __init__(
        self,
        libraries: Sequence[LibraryMemory],
        owners: Collection[int],
        owner_types: Collection[int],
        deadline: float,
    ) -> None:
        self.deadline = deadline
        self.seen = AddressSet()
        self.nodes: list[Any] = []
        self.parents = array("q")
        self.memory = array("q")  # Rows of an array's node and a `MemoryRange`, flattened.
        self.owner_nodes: dict[int, int] = {}  # By the owner's id.
        self.saved: set[int] = set()  # These nodes are kept by their parent's autograd graph.
        self.held_by_us: list[object] = []  # Reachable, but by no path that a user should see.
        self.references = References()
        self.boundaries: list[int] = []
        # These are the parts of IPython that keep cells' outputs.
        self.shell_types = [cls for name in _SHELL_CLASSES for cls in peek.imported_classes(*name)]
        self._library_types = [
            (library, trait, cls)
            for library in libraries
            for trait, classes in (
                (ARRAY, library.array_types()),
                (ARRAY | INNER, library.inner_types()),
                (BORROWER, library.borrower_types()),
            )
            for cls in classes
        ]
        self._owners, self._owner_types = owners, owner_types
        self._is_skipping = False
        self._expanded = 0  # The first node whose children have not been listed.
        self._traits = IntegerMap()  # By a type's address, less the low bits that are all zero.
        self._classes: list[type] = []  # Pins the addresses that are the keys of `_traits`.
        self._library_by_type: dict[int, LibraryMemory] = {}  # By the id of an array's type.
        self._special: deque[tuple[int, int]] = deque()  # Nodes that `gc.get_referents` misreads.
        self._borrowers: list[int] = []
        self._tracebacks: list[int] = []
        self._huge: list[int] = []
        self._new_arrays: dict[LibraryMemory, list[int]] = {library: [] for library in libraries}
        self._graph_nodes: dict[int, object] = {}
        self.seen.add(id(self.nodes))
        # Up to Python 3.12.4, this module's referents include objects that it has freed. Taking
        # them frees them twice, and the next collection never ends (CPython's gh-122695).
        self.seen.add(id(sys.modules.get("_asyncio")))

    def close(self) -> None:
        """Drop all references. The walk finds its own objects, which puts them in a cycle."""
        for objects in self.nodes, self.held_by_us, self._classes, self._graph_nodes:
            objects.clear()

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError

    def explore(self, roots: Sequence[object], deeper_roots: Sequence[object] = ()) -> None:
        """Walk all that is new under the roots.

        `deeper_roots` count as one step away, and come before the children of `roots`. An optimizer
        and an autograd graph refer to a model's weights too, so they come after other objects.
        So do a failed call's frames, outermost first, which are thus blamed only for what nothing
        else holds. Huge containers come last of all.
        """
        self._admit([roots, deeper_roots], [ROOT, ROOT])
        while (
            self._expand_batch()
            or self._expand_postponed(self._borrowers)
            or self._expand_tracebacks()
            or self._expand_graphs()
            or self._expand_postponed(self._huge)
        ):
            pass

    def skip_ours(self) -> None:
        """Mark all that only this package holds as seen, so that it is not taken for garbage."""
        held, self.held_by_us = self.held_by_us, []
        self._is_skipping = True
        self.explore(gc.get_referents(*held) + held)
        self._is_skipping = False

    def path_to(self, node: int) -> list[int]:
        """The nodes from a root to this one."""
        path = [node]
        while (node := self.parents[node]) != ROOT:
            path.append(node)
        return path[::-1]

    def library_of(self, obj: object) -> LibraryMemory | None:
        """The library whose array this is."""
        self._traits_of_class(type(obj))
        return self._library_by_type.get(id(type(obj)))

    def traits_of(self, objects: Objects) -> Integers:
        classes = object_array(map(type, objects), len(objects))
        return self._traits.find(addresses(classes) >> 3, lambda at: self._classify(classes[at]))

    def _traits_of_class(self, cls: type) -> int:
        traits = self._traits.known.get(id(cls) >> 3)
        return self._classify(cls) if traits is None else traits

    def _classify(self, cls: type) -> int:
        traits = CONTAINER * bool(peek.field(cls, type, "__flags__") & _HAVE_GC)
        traits |= OWNER * (id(cls) in self._owner_types)
        for library, trait, base in self._library_types:
            if type.__subclasscheck__(base, cls):
                traits |= trait
                if trait & ARRAY:
                    self._library_by_type.setdefault(id(cls), library)
        # Our exceptions hold the user's frames, as any other does.
        if traits == CONTAINER and not issubclass(cls, BaseException):
            traits |= OURS * (peek.class_package(cls) == peek.PACKAGE)
        traits |= TRACEBACK * (cls is TracebackType)
        named = type, ModuleType, FrameType, *self.shell_types
        if traits == CONTAINER and any(type.__subclasscheck__(base, cls) for base in named):
            traits |= BOUNDARY
        self._classes.append(cls)
        self._traits.known[id(cls) >> 3] = traits
        return traits

    def _admit(self, child_lists: Sequence[Sequence[object]], parents: Sequence[int]) -> None:
        """Number the new objects among each parent's children."""
        self.check_time()
        total = sum(map(len, child_lists))
        if total < _MIN_VECTORIZED_ITEMS:
            for children, parent in zip(child_lists, parents, strict=True):
                self._admit_few(children, parent)
            return
        ends = np.fromiter(map(len, child_lists), np.intp, len(child_lists)).cumsum()
        numbers, remaining = np.array(parents, np.int64), chain.from_iterable(child_lists)
        for done in range(0, total, AddressSet.MAX_BATCH):
            self.check_time()
            batch = object_array(remaining, min(total - done, AddressSet.MAX_BATCH))
            traits = self.traits_of(batch)
            at = np.flatnonzero(traits)
            batch, traits = batch[at], traits[at]
            ids, their_parents = addresses(batch), numbers[ends.searchsorted(at + done, "right")]
            followed = (traits & BOUNDARY == 0) & (their_parents != ROOT)
            self.references.add_all(their_parents[followed], ids[followed])
            new = self.seen.add_all(ids)
            first, traits = len(self.nodes), traits[new]
            self.nodes += batch[new].tolist()
            self.parents.frombytes(their_parents[new].tobytes())
            notable = np.flatnonzero(traits > CONTAINER)
            self._examine((notable + first).tolist(), traits[notable].tolist())

    def _admit_few(self, children: Sequence[object], parent: int) -> None:
        for child in children:
            traits = self._traits_of_class(type(child))
            if traits and not traits & BOUNDARY and parent != ROOT:
                self.references.add(parent, id(child))
            if traits and self.seen.add(id(child)):
                self.nodes.append(child)
                self.parents.append(parent)
                if traits > CONTAINER:
                    self._examine([len(self.nodes) - 1], [traits])

    def _examine(self, nodes: list[int], their_traits: list[int]) -> None:
        """Note the owners and the arrays' memory, and which nodes need special expansion."""
        for node, traits in () if self._is_skipping else zip(nodes, their_traits, strict=True):
            obj = self.nodes[node]
            if traits & OWNER and id(obj) in self._owners:
                self.owner_nodes[id(obj)] = node
            if traits & INNER and self._is_array(self.parents[node]):
                continue  # The array that it is part of has been read already.
            if traits & ARRAY:
                library = self._library_by_type[id(type(obj))]
                self._new_arrays[library].append(node)
                for memory in library.memory_of(obj):
                    self.memory.append(node)
                    self.memory.extend(memory)
            if traits & BOUNDARY:
                self.boundaries.append(node)
            if traits & (ARRAY | BORROWER | OURS | TRACEBACK):
                self._special.append((node, traits))

    def _is_array(self, node: int) -> bool:
        return node != ROOT and id(type(self.nodes[node])) in self._library_by_type

    def _expand_batch(self) -> bool:
        """Expand the next batch of nodes, and say whether there was any."""
        start = self._expanded
        child_lists = list(map(gc.get_referents, self.nodes[start : start + _PARENTS_PER_BATCH]))
        self._expanded = stop = start + len(child_lists)
        if max(map(len, child_lists), default=0) > _MAX_EAGER_ITEMS:
            self._huge += [
                n for n, each in enumerate(child_lists, start) if len(each) > _MAX_EAGER_ITEMS
            ]
            child_lists = [[] if len(each) > _MAX_EAGER_ITEMS else each for each in child_lists]
        while self._special and self._special[0][0] < stop:
            node, traits = self._special.popleft()
            obj = self.nodes[node]
            if library := self._library_by_type.get(id(type(obj))):
                child_lists[node - start] += library.hidden_referents(obj)
            elif traits & OURS:
                self.held_by_us.append(obj)
                child_lists[node - start] = self._arrays_in(obj)
            else:
                (self._tracebacks if traits & TRACEBACK else self._borrowers).append(node)
                child_lists[node - start] = []
        self._admit(child_lists, range(start, stop))
        return stop > start

    def _arrays_in(self, ours: object) -> list[object]:
        """The children to follow from one of memotable's own objects: little but its arrays.

        A user who holds a buffer holds its array, but one who holds a table is not to blame for all
        that the table's internals reach.
        """
        values = gc.get_referents(ours)
        for attributes in [value for value in values if type(value) is dict]:
            if attributes is peek.instance_dict(ours):
                values += gc.get_referents(attributes)
        return [v for v in values if peek.is_a(v, (memoryview, tuple)) or self.library_of(v)]

    def _expand_postponed(self, queue: list[int]) -> bool:
        nodes, queue[:] = list(queue), []
        self._admit([gc.get_referents(self.nodes[node]) for node in nodes], nodes)
        return bool(nodes)

    def _expand_tracebacks(self) -> bool:
        """Follow one traceback to its end before the next, such as that of its cause."""
        if not 0 < len(self._tracebacks) <= _MAX_ORDERED_TRACEBACKS:
            return self._expand_postponed(self._tracebacks)
        newest = self._tracebacks[-1]
        parent = self.parents[newest]
        is_begun = parent != ROOT and type(self.nodes[parent]) is TracebackType
        return self._expand_postponed([self._tracebacks.pop(-1 if is_begun else 0)])

    def _expand_graphs(self) -> bool:
        first = len(self.nodes)
        for library, nodes in list(self._new_arrays.items()):
            self._new_arrays[library] = []
            arrays = [self.nodes[node] for node in nodes]
            links = self.references.in_graphs
            for position, objects in library.saved_by_autograd(arrays, self._graph_nodes, links):
                before = len(self.nodes)
                self._admit([objects], [nodes[position]])
                self.saved.update(range(before, len(self.nodes)))
        return len(self.nodes) > first
