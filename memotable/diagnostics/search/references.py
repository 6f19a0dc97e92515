"""Every reference that the walk met, by address, so that it can be followed backwards."""

from array import array

import numpy as np

from memotable.diagnostics.search.addresses import Integers


class References:
    """The walk's tree has one path to each object. This has the others too."""

    def __init__(self) -> None:
        self.is_recording = True
        # Flattened pairs: a parent's node and a child's address, and two addresses in a graph.
        self.from_nodes, self.in_graphs = array("q"), array("q")

    def add(self, parent: int, child_address: int) -> None:
        if self.is_recording:
            self.from_nodes.extend((parent, child_address))

    def add_all(self, parents: Integers, child_addresses: Integers) -> None:
        if self.is_recording:
            self.from_nodes.frombytes(np.column_stack([parents, child_addresses]).tobytes())


class Referrers:
    """An index of references by their target. `node_addresses` is indexed by node."""

    def __init__(self, references: References, node_addresses: Integers) -> None:
        parents, children = np.frombuffer(references.from_nodes, np.int64).reshape(-1, 2).T
        later, earlier = np.frombuffer(references.in_graphs, np.int64).reshape(-1, 2).T
        targets = np.concatenate([children, earlier])
        order = targets.argsort()
        self._sources = np.concatenate([node_addresses[parents], later])[order]
        self._targets = targets[order]
        self._is_taken = np.zeros(len(order) + 1, bool)

    def restart(self) -> None:
        self._is_taken[:] = False

    def take(self, targets: Integers) -> tuple[Integers, Integers]:
        """The sources and targets of the references to some addresses, each once per `restart`."""
        targets = np.sort(targets)
        lows, highs = (self._targets.searchsorted(targets, side) for side in ("left", "right"))
        is_new = (highs > lows) & ~self._is_taken[lows]
        is_new[1:] &= targets[1:] != targets[:-1]
        lows, counts = lows[is_new], (highs - lows)[is_new]
        self._is_taken[lows] = True
        at = np.repeat(lows - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return self._sources[at], self._targets[at]
