"""Filling in the largest rows: each one's members, and the other holders of its memory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.allocations import Allocations
from memotable.diagnostics.search.grouping import Attribution
from memotable.diagnostics.search.members import Member, Members
from memotable.diagnostics.search.sharing import Sharing
from memotable.diagnostics.search.walk import OutOfTimeError


@dataclass
class Contents:
    parts: list[tuple[str, int, int]] = field(default_factory=list)  # Path, bytes and arrays.
    also_held_by: list[str] = field(default_factory=list)
    # Of a holder that has others, the large members that none of them holds.
    unshared_parts: list[str] = field(default_factory=list)
    # The lengths of the holder and of those members that are plain containers of many arrays.
    containers: dict[str, int] = field(default_factory=dict)


class Opener:
    """`blamed_nodes` has, for each allocation, the node that it is counted at, or -1."""

    def __init__(
        self,
        members: Members,
        sharing: Sharing,
        allocations: Allocations,
        blamed_nodes: Integers,
        attribution: Attribution,
    ) -> None:
        self._members, self._sharing = members, sharing
        blamed = blamed_nodes[blamed_nodes >= 0]
        # Every array's node, and the node and the holder under which its memory is counted.
        self._arrays = np.append(allocations.array_nodes, blamed)
        self._counted_at = np.append(blamed_nodes[allocations.of_arrays], blamed)
        self._holders = attribution.holder[self._counted_at]

    def open(
        self,
        rows: Sequence[tuple[str, list[int], Contents]],
        name: Callable[[int], str],
        required: int,
        deadline: float,
    ) -> bool:
        """Fill in each row, given its path and nodes. Says if the first `required` are complete.

        Those get their members even after the deadline.
        """
        finished = 0
        for rank, (path, nodes, contents) in enumerate(rows):
            if rank >= required and time.monotonic() >= deadline:
                break
            named = [(name(member.node), member) for member in self._members.largest(nodes)]
            named = [(part, member) for part, member in named if part != path]
            contents.parts = [(part, member.nbytes, member.arrays) for part, member in named]
            lengths = {part: self._members.length(member.node) for part, member in named}
            lengths[path] = self._members.length(nodes[0])
            contents.containers = {part: length for part, length in lengths.items() if length}
            try:
                arrays = self._arrays[np.isin(self._holders, nodes)]
                contents.also_held_by = self._other_holders(path, nodes[0], arrays)
                if contents.also_held_by and rank < required:
                    contents.unshared_parts = self._unshared(named)
            except OutOfTimeError:
                continue
            finished += 1
        return finished >= min(required, len(rows))

    def _other_holders(self, path: str, holder: int, arrays: Integers) -> list[str]:
        return [other for other in self._sharing.other_holders(holder, arrays) if other != path]

    def _unshared(self, named: list[tuple[str, Member]]) -> list[str]:
        total = sum(member.nbytes for _, member in named)
        return [path for path, m in named if m.nbytes * 10 >= total and not self._is_shared(m.node)]

    def _is_shared(self, member: int) -> bool:
        self._sharing.check_time()
        arrays = self._arrays[self._members.contains(member, self._counted_at)]
        return bool(self._sharing.other_holders(member, arrays, whole_path=False))
