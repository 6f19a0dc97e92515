"""Who keeps device memory alive: totals by holder, and shortest paths in the user's terms."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from memotable.concurrency.interrupts import always, atomic
from memotable.diagnostics import collector
from memotable.diagnostics.search import paths
from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.allocations import Allocations, KnownBlock
from memotable.diagnostics.search.grouping import Grouping
from memotable.diagnostics.search.members import Members
from memotable.diagnostics.search.opening import Contents, Opener
from memotable.diagnostics.search.roots import Root, Roots
from memotable.diagnostics.search.sharing import Sharing
from memotable.diagnostics.search.steps import Steps
from memotable.diagnostics.search.totals import Total, totals_by_holder
from memotable.diagnostics.search.unreached import held_from_outside, in_naming_order, unreached
from memotable.diagnostics.search.views import NUMPY, base_of
from memotable.diagnostics.search.walk import OutOfTimeError, Walk
from memotable.host.memory import address
from memotable.host.tokens import Token
from memotable.libraries import peek
from memotable.libraries.memory import Segment, of_all_libraries

_WALK_TIME_FRACTION = 0.8  # Adding up and naming take the rest of the time limit.
# The largest holders are named even after the deadline, since the answer is worth a short delay.
_MIN_NAMED, _MAX_NAMED = 20, 1000
_MAX_OPENED = 100  # This many get their members, and the other holders of their memory.
_NOTEBOOK_OUTPUT = re.compile(r"Out\[\d+\]")

# One search at a time: two would walk each other's records. Taken with no other lock of ours held,
# and never waited for past the time limit.
_searching = threading.RLock()


@dataclass(frozen=True)
class Holder:
    """What keeps an array alive.

    `kind` is "global", "local", "closure", "traceback", "notebook", "cycle" (unreachable, so
    `reclaim()` would free it) or "other".
    """

    kind: str
    path: str


@dataclass(frozen=True)
class Stray:
    """A device allocation that memotable did not make.

    `nbytes` is the allocation's. `shape` and `dtype` are those of the array that `holder` names.
    """

    library: str
    device: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    holder: Holder


@dataclass
class HolderRow:
    """One holder and all that it keeps."""

    path: str
    total: Total
    largest: Holder  # The holder of its largest array.
    contents: Contents = field(default_factory=Contents)


@dataclass(frozen=True)
class HolderQuery:
    """What to search for: the holder of each of `hosts`, and of an array at each of `pointers`."""

    hosts: Sequence[Callable[[], object]] = ()  # Weak references to host arrays.
    pointers: Sequence[int] = ()  # Device addresses, each in `claims` or in a library's array.
    claims: Sequence[KnownBlock] = ()
    segments: Sequence[Segment] = ()
    strays: int = 10  # How many of the largest to report.


@dataclass
class SearchResult:
    """What was found. `hosts` and `pointers` match those asked for, with None for no holder."""

    hosts: list[Holder | None]
    pointers: list[Holder | None]
    strays: list[Stray] = field(default_factory=list)
    rows: list[HolderRow] = field(default_factory=list)  # Largest first.
    unnamed: list[Total] = field(default_factory=list)  # Past `_MAX_NAMED` or the deadline.
    held: set[int] = field(default_factory=set)  # Start addresses of allocations that arrays use.
    in_notebook: bool = False
    complete: bool = False
    seconds: float = 0.0


def find_holders(question: HolderQuery, seconds: float = 5.0) -> SearchResult:
    """Search the heap for holders. After `seconds`, return what has been found so far.

    The search runs no code of the objects that it meets, collects no garbage and keeps nothing
    alive.
    """
    start = time.monotonic()
    found = SearchResult([None] * len(question.hosts), [None] * len(question.pointers))
    if atomic(_searching.acquire, True, min(max(seconds, 0), threading.TIMEOUT_MAX)):
        try:
            with collector.paused():
                _Search(question, start + seconds * _WALK_TIME_FRACTION).run(found, start + seconds)
        finally:
            _searching.release()
    found.seconds = time.monotonic() - start
    return found


def _identify(owner: object) -> tuple[int, int]:
    """The ids of the object that the program knows as the owner, and of its type."""
    return (owner.array_id, owner.type_id) if type(owner) is Token else (id(owner), id(type(owner)))


class _Search:
    def __init__(self, question: HolderQuery, deadline: float) -> None:
        self._libraries = [each for each in (*of_all_libraries(), NUMPY) if each.array_types()]
        self._question = question
        self._owners = [*question.hosts, *(c.host for c in question.claims if c.host is not None)]
        types = dict(_identify(owner) for ref in self._owners if (owner := ref()) is not None)
        self._walk = Walk(self._libraries, types, {*types.values()}, deadline)
        self._steps = Steps()
        self._labels: dict[int, Root] = {}
        self._groups: dict[tuple[bool, int], int] = {}
        # Nodes come in three runs: reached from a variable, held only by C code, and garbage.
        self._first_held_by_c = self._first_garbage = float("inf")

    def run(self, found: SearchResult, deadline: float) -> None:
        work: Callable[[], None] = partial(self._find, found, deadline)
        for library in self._libraries:
            work = partial(library.run_without_user_hooks, work)
        with always(self._walk.close):
            work()

    def _find(self, found: SearchResult, deadline: float) -> None:
        roots = Roots()
        found.in_notebook = roots.in_notebook
        try:
            self._explore_from(roots)
            self._explore_unreached()
            found.complete = True
        except OutOfTimeError:
            pass
        question, walk = self._question, self._walk
        allocations = Allocations(walk, question.claims)
        owners = dict(zip(map(id, self._owners), self._owner_nodes(allocations), strict=True))
        blamed_nodes = self._blamed_nodes(allocations, owners)
        namespaces = {key for key, root in self._labels.items() if root.is_namespace}
        arrays = np.concatenate([allocations.array_nodes, blamed_nodes[blamed_nodes >= 0]])
        grouping = Grouping(walk, arrays, namespaces)
        attribution = grouping.attribute(self._group_of)
        totals, weights = totals_by_holder(
            allocations, blamed_nodes, attribution, question.segments
        )

        found.held = set(allocations.starts[allocations.nearest >= 0].tolist())
        found.hosts = [self._holder(owners[id(ref)]) for ref in question.hosts]
        found.pointers = [
            None if number is None else self._holder(allocations.nearest[number])
            for number in map(allocations.at, question.pointers)
        ]
        found.strays = list(self._strays(allocations))
        nodes_by_path = self._name_totals(totals, found, deadline)
        # What no variable leads to is grouped by class, and has no members that could be named.
        opened = [
            (row.path, nodes, row.contents)
            for row in found.rows[:_MAX_OPENED]
            if (nodes := nodes_by_path[row.path])[0] < self._first_held_by_c
        ]
        if opened:
            members = Members(walk, grouping, attribution, weights, totals)
            sharing = Sharing(walk, roots, self._steps, lambda n: self._spell(n).path, deadline)
            opener = Opener(members, sharing, allocations, blamed_nodes, attribution)
            found.complete &= opener.open(
                opened, lambda node: self._name(node).path, _MIN_NAMED, deadline
            )

    def _explore_from(self, roots: Roots) -> None:
        walk = self._walk
        self._labels = roots.labels
        for ours in roots.ours:
            walk.seen.add(id(ours))
        walk.held_by_us += roots.ours + roots.our_variables
        walk.explore(roots.namespaces, roots.values)

    def _explore_unreached(self) -> None:
        walk = self._walk
        walk.references.is_recording = False
        walk.skip_ours()
        rest = unreached(walk)
        self._first_held_by_c = len(walk.nodes)
        for group in in_naming_order(walk, held_from_outside(walk, rest)):
            walk.explore(group)
        walk.skip_ours()
        self._first_garbage = len(walk.nodes)
        for group in in_naming_order(walk, rest):
            walk.explore(group)

    def _owner_nodes(self, allocations: Allocations) -> list[int]:
        """The node to name for each owner, or -1.

        A CPU tensor's reference to its ndarray or storage is invisible to the collector, so a
        tensor is matched to an owner by the memory that they share.
        """
        walk, nodes, starts, sizes = self._walk, [], [], []
        for owner in (ref() for ref in self._owners):
            # An owner that died before the walk met it may have passed its address on.
            nodes.append(-1 if owner is None else walk.owner_nodes.get(_identify(owner)[0], -1))
            start, nbytes = self._host_memory(owner)
            starts.append(start)
            sizes.append(nbytes)
        pairs = zip(nodes, allocations.nearest_on_host(starts, sizes), strict=True)
        return [
            own if other < 0 or self._prefers_own(other, own) else other for own, other in pairs
        ]

    def _prefers_own(self, other: int, own: int) -> bool:
        """Whether to name the owner's own node, and not that of another array over its memory."""
        return own >= 0 and (own <= other or peek.is_a(self._walk.nodes[other], np.ndarray))

    def _host_memory(self, owner: Any) -> tuple[int, int]:
        if type(owner) is Token:
            return owner.start, owner.nbytes
        if peek.is_a(owner, np.ndarray):
            owns = base_of(owner) is None
            return address(owner), peek.field(owner, np.ndarray, "nbytes") * owns
        library = self._walk.library_of(owner)
        return next((m[1:] for m in (library.memory_of(owner) if library else ())), (0, 0))

    def _blamed_nodes(self, allocations: Allocations, owners: dict[int, int]) -> Integers:
        """For each allocation, its nearest array, or the host array of an idle entry."""
        blamed_nodes = allocations.nearest.copy()
        for number, claim in zip(allocations.of_claims, self._question.claims, strict=True):
            if claim.is_cache:
                blamed_nodes[number] = -1
            elif claim.host is not None and blamed_nodes[number] < 0:
                blamed_nodes[number] = owners[id(claim.host)]
        return blamed_nodes

    def _strays(self, allocations: Allocations) -> Iterable[Stray]:
        numbers = np.setdiff1d(np.flatnonzero(allocations.nearest >= 0), allocations.of_claims)
        order = np.lexsort((allocations.nearest[numbers], -allocations.sizes[numbers]))
        for number in numbers[order[: self._question.strays]]:
            node = int(allocations.nearest[number])
            array = self._walk.nodes[node]
            if library := self._walk.library_of(array):
                device, nbytes = int(allocations.devices[number]), int(allocations.sizes[number])
                yield Stray(
                    library.name, device, nbytes, *library.describe(array), self._name(node)
                )

    def _name_totals(
        self, totals: dict[int, Total], found: SearchResult, deadline: float
    ) -> dict[str, list[int]]:
        """Name the largest holders, and return each row's nodes by its path.

        Holders with equal paths share a row, as do all `Out[n]`.
        """
        named: list[tuple[str, int]] = []
        for rank, (node, total) in enumerate(sorted(totals.items(), key=_largest_first)):
            in_time = rank < _MIN_NAMED or time.monotonic() < deadline
            if in_time and rank < _MAX_NAMED:
                named.append((self._name(node).path, node))
            else:
                found.unnamed.append(total)
        outputs = {path for path, _ in named if _NOTEBOOK_OUTPUT.match(path)}
        rows: dict[str, Total] = {}
        nodes: dict[str, list[int]] = {}
        for path, node in named:
            path = "Out" if path in outputs and len(outputs) > 1 else path
            rows.setdefault(path, Total()).add(totals[node])
            nodes.setdefault(path, []).append(node)
        found.rows = [
            HolderRow(path, total, self._name(total.largest_node))
            for path, total in sorted(rows.items(), key=_largest_first)
        ]
        return nodes

    def _group_of(self, root: int) -> int | None:
        """For a root that no variable leads to, the first such root of its class. Else None."""
        if root < self._first_held_by_c:
            return None
        key = root >= self._first_garbage, id(type(self._walk.nodes[root]))
        return self._groups.setdefault(key, root)

    def _holder(self, node: int) -> Holder | None:
        return None if node < 0 else self._name(int(node))

    def _name(self, node: int) -> Holder:
        return self._spell(self._walk.path_to(node))

    def _spell(self, nodes: list[int]) -> Holder:
        return Holder(*paths.describe(self._root(nodes[0]), nodes, self._walk, self._steps))

    def _root(self, node: int) -> Root:
        name = f"<{peek.class_name(type(self._walk.nodes[node]))}>"
        if node >= self._first_garbage:
            return Root("cycle", name, " in an unreachable cycle")
        if node >= self._first_held_by_c:
            return Root("other", name, " held by the interpreter or an extension")
        return self._labels[id(self._walk.nodes[node])]


def _largest_first(item: tuple[object, Total]) -> tuple[int, int]:
    return -item[1].nbytes, item[1].idle
