"""Adding up the allocations by holder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from memotable.diagnostics.search.addresses import Integers
from memotable.diagnostics.search.allocations import Allocations
from memotable.diagnostics.search.grouping import Attribution
from memotable.libraries.memory import Segment
from memotable.sizes import MiB

# Pools round their requests to the driver up by less than this, which is not a holder's fault.
_POOL_ROUNDING_BYTES = 20 * MiB


@dataclass(slots=True)
class Total:
    """What one holder keeps. `graph`, `idle` and `trapped` are parts of `nbytes`."""

    nbytes: int = 0
    arrays: int = 0
    graph: int = 0  # Saved in autograd graphs.
    idle: int = 0  # In idle entries for its host arrays.
    trapped: int = 0  # Cached by a pool, in segments that its arrays keep from being freed.
    largest_bytes: int = 0
    largest_node: int = -1  # The node of its largest array.

    def add(self, other: "Total") -> None:
        self.nbytes += other.nbytes
        self.arrays += other.arrays
        self.graph += other.graph
        self.idle += other.idle
        self.trapped += other.trapped
        if other.largest_bytes > self.largest_bytes:
            self.largest_bytes, self.largest_node = other.largest_bytes, other.largest_node


class Weights(NamedTuple):
    """What each node adds to its holder's total, by node."""

    nbytes: Integers
    arrays: Integers


def totals_by_holder(
    allocations: Allocations,
    blamed_nodes: Integers,
    attribution: Attribution,
    segments: Sequence[Segment],
) -> tuple[dict[int, Total], Weights]:
    """The totals by the holder's node. `blamed_nodes` has a node for each allocation, or -1."""
    # The allocations that have a holder, sorted so that the largest and nearest comes last.
    blamed = np.flatnonzero(blamed_nodes >= 0)
    blamed = blamed[np.lexsort((-blamed_nodes[blamed], allocations.sizes[blamed]))]
    nodes, sizes = blamed_nodes[blamed], allocations.sizes[blamed]
    idle = allocations.nearest[blamed] < 0
    holders, rows = np.unique(attribution.holder[nodes], return_inverse=True)
    largest = np.zeros(len(holders), np.intp)
    np.maximum.at(largest, rows, np.arange(len(rows)))
    row_of = np.full(len(blamed_nodes), -1)
    row_of[blamed] = rows

    def by_row(values: Any, among: Any = rows) -> Integers:
        sums = np.zeros(len(holders), np.intp)
        np.add.at(sums, among, values)
        return sums

    # An array counts for the holder of its memory, and once with the base or pointer inside it.
    arrays, numbers = allocations.array_nodes, allocations.of_arrays
    counted = np.append(holders, -1)[row_of[numbers]] == attribution.holder[arrays]
    distinct = np.unique(
        attribution.outermost[arrays[counted]] * len(blamed_nodes) + numbers[counted]
    )
    counts = by_row(1, row_of[distinct % max(len(blamed_nodes), 1)]) + by_row(idle)

    trapped = np.zeros(len(holders), np.intp)
    for segment, inside in allocations.within(segments):
        weights = allocations.sizes[inside] * (row_of[inside] >= 0)
        if weights.any():
            trapped[row_of[inside][weights.argmax()]] += segment.cached
    trapped *= trapped > _POOL_ROUNDING_BYTES

    graph, idle_bytes = by_row(sizes * attribution.in_graph[nodes]), by_row(sizes * idle)
    columns = by_row(sizes) + trapped, counts, graph, idle_bytes, trapped
    table = np.column_stack([holders, *columns, sizes[largest], nodes[largest]]).tolist()
    by_node = Weights(*np.zeros((2, len(attribution.holder)), np.intp))
    np.add.at(by_node.nbytes, nodes, sizes)
    np.add.at(by_node.arrays, np.append(distinct // max(len(blamed_nodes), 1), nodes[idle]), 1)
    return {holder: Total(*figures) for holder, *figures in table}, by_node
