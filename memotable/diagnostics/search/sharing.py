"""Finding the other holders that must let go before a holder's memory comes back.

References are followed backwards from the holder's arrays until they come to a name: a variable, or
another attribute of an object on the holder's own path, as `trainer.optimizer` is beside
`trainer.model`. An autograd graph leads back to the tensors that have it.
"""

import functools
import time
from collections.abc import Callable, Iterator
from itertools import islice, pairwise, takewhile
from types import FrameType

import numpy as np
from numpy.typing import NDArray

from memotable.diagnostics.search.addresses import Integers, addresses_of
from memotable.diagnostics.search.references import Referrers
from memotable.diagnostics.search.roots import HISTORY_NAME, Roots
from memotable.diagnostics.search.steps import Steps
from memotable.diagnostics.search.walk import CALL_TYPES, OutOfTimeError, Walk
from memotable.libraries import peek

_MAX_REFERENCES = 100  # Named for one holder.
_OUTPUTS = "Out"  # This stands for all the names that a notebook gives to a cell's output.


class Sharing:
    """`name` spells a chain of nodes that starts at a root."""

    def __init__(
        self,
        walk: Walk,
        roots: Roots,
        steps: Steps,
        name: Callable[[list[int]], str],
        deadline: float,
    ) -> None:
        self._walk, self._roots, self._steps, self._name = walk, roots, steps, name
        self._deadline = deadline
        self._addresses = addresses_of(walk.nodes)
        self._variables = np.sort(np.fromiter(roots.names, np.intp))
        ends = self._addresses[walk.boundaries], addresses_of(roots.namespaces)
        self._boundaries = np.sort(np.concatenate(ends))

    def check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTimeError

    @functools.cached_property
    def _referrers(self) -> Referrers:
        return Referrers(self._walk.references, self._addresses)

    def other_holders(self, holder: int, arrays: Integers, whole_path: bool = True) -> list[str]:
        """The paths of all that reach `arrays`, other than by the holder's own path.

        With `whole_path`, whatever has an object on that path counts too.
        """
        self.check_time()
        path = self._walk.path_to(holder)
        own = self._addresses[path].tolist()
        starts = self._starts(path) if whole_path else [len(path) - 1]
        references, variables = self._trace(own, starts, self._addresses[arrays])
        names = [*self._name_variables(variables, own[0]), *self._name_references(references, path)]
        root = self._roots.labels[own[0]]
        is_own = {self._name(path[:end]) for end in (1, 2, len(path))}
        if root.kind == "notebook":
            is_own.add(_OUTPUTS)
        return [name for name in dict.fromkeys(names) if name not in is_own]

    def _starts(self, path: list[int]) -> list[int]:
        """The positions of the objects on a path that a user may let go of, innermost first."""
        is_open = ~_contains(self._boundaries, self._addresses[path])
        starts = list(takewhile(is_open.__getitem__, reversed(range(len(path)))))
        # A failed call's variable goes with the exception, if the program itself has saved that.
        errors = [at for at, n in enumerate(path) if peek.is_a(self._walk.nodes[n], BaseException)]
        if errors and self._roots.labels[int(self._addresses[path[0]])].kind != "traceback":
            starts += takewhile(is_open.__getitem__, range(errors[-1], -1, -1))
        return starts

    def _trace(
        self, own: list[int], starts: list[int], arrays: Integers
    ) -> tuple[list[tuple[int, int]], list[int]]:
        """The references at which the trace ends, and the variables' values that it passes.

        It starts again at each of `starts`, which are positions in the holder's own path. So a
        reference back to an object from one of its own attributes is not taken for another holder.
        """
        self._referrers.restart()
        references: dict[tuple[int, int], None] = {}
        variables: list[int] = []
        for at in starts:
            above, frontier = np.sort(np.array(own[:at], np.intp)), np.append(arrays, own[at])
            arrays = arrays[:0]
            while len(frontier):
                self.check_time()
                variables += frontier[_contains(self._variables, frontier)].tolist()
                sources, targets = self._referrers.take(frontier)
                ends = _contains(self._boundaries, sources) | _contains(above, sources)
                pairs = zip(sources[ends].tolist(), targets[ends].tolist(), strict=True)
                references.update(dict.fromkeys(islice(pairs, _MAX_REFERENCES)))
                frontier = sources[~ends]
        return list(references)[:_MAX_REFERENCES], list(dict.fromkeys(variables))[:_MAX_REFERENCES]

    def _name_variables(self, values: list[int], own_root: int) -> Iterator[str]:
        for value in values:
            for root in self._roots.names[value]:
                if root.kind == "notebook":
                    yield _OUTPUTS
                elif value != own_root or root is not self._roots.labels[value]:
                    yield root.name + root.place

    def _name_references(self, references: list[tuple[int, int]], own: list[int]) -> Iterator[str]:
        nodes, labels = self._walk.nodes, self._roots.labels
        own_steps = {(id(nodes[a]), id(nodes[b])) for a, b in pairwise(own)}
        # One remedy frees all the frames of a traceback, so only one of its variables is named.
        tracebacks = {self._start_of_frames(own)}
        for source, target in references:
            root = labels.get(source)
            if root is not None and root.is_namespace:
                if (child := self._node_at(target)) is not None:
                    yield from self._name_globals(self._node_at(source), child)
                continue
            if (source, target) in own_steps:
                continue
            parent, child = self._node_at(source), self._node_at(target)
            if parent is None or child is None or own[-1] in (path := self._walk.path_to(parent)):
                continue
            if any(
                type.__subclasscheck__(cls, type(nodes[parent])) for cls in self._walk.shell_types
            ):
                yield _OUTPUTS
            elif type(nodes[parent]) is not FrameType:
                yield self._name([*path, child])
            elif (start := self._start_of_frames(path)) not in tracebacks:
                tracebacks.add(start)
                yield self._name([*path, child])

    def _name_globals(self, namespace: int | None, child: int) -> Iterator[str]:
        if namespace is None:
            return
        variables, value = self._walk.nodes[namespace], self._walk.nodes[child]
        root = self._roots.labels[id(variables)]
        for name in self._steps.variables(variables, value):
            if root.name:
                yield f"{root.name}.{name}{root.place}"
            else:
                yield _OUTPUTS if HISTORY_NAME.fullmatch(name) else name + root.place

    def _start_of_frames(self, path: list[int]) -> int | None:
        """The first traceback or frame on a path."""
        return next((node for node in path if peek.is_a(self._walk.nodes[node], CALL_TYPES)), None)

    @functools.cached_property
    def _by_address(self) -> Integers:
        return self._addresses.argsort()

    def _node_at(self, address: int) -> int | None:
        at = self._addresses.searchsorted(address, sorter=self._by_address)
        node = int(self._by_address[min(int(at), len(self._addresses) - 1)])
        return node if self._addresses[node] == address else None


def _contains(ordered: Integers, values: Integers) -> NDArray[np.bool_]:
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values)
