"""Device blocks that a pipeline uses again for chunk after chunk."""

from collections.abc import Sequence

from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.resource import Resource
from memotable.memory import allocator
from memotable.memory.allocation import Allocation
from memotable.memory.recycling import best_fits

_MIN_BLOCK_BYTES = 512


class BlockPool:
    """Lends a block again once no array is over it. The pipeline orders the work on the blocks."""

    def __init__(
        self, context: Context, resource: Resource, streams: Sequence[Stream], caller: Stream
    ) -> None:
        self._context = context
        self._resource = resource
        self._streams = streams  # Any of them may use any block.
        self._caller = caller  # Arrays that `fn` has kept will be used there afterwards.
        self._stream = streams[0]
        self._any_size = False
        self._allocations: list[Allocation] = []
        # The block that served each request, for this chunk and the one before. Best fit alone
        # can choose differently the second time, and then find nothing for a later request.
        self._served: list[Allocation] = []
        self._served_before: list[Allocation] = []

    def begin(self, stream: Stream, last: bool) -> None:
        """Start a chunk, and let go of what the one before did not use."""
        self._stream, self._any_size = stream, last
        self._served_before, self._served = self._served, []
        self._retire(set(self._allocations).difference(self._served_before))

    def lend(self, nbytes: int) -> tuple[int, object]:
        if not nbytes:
            return 0, None
        nbytes = max(nbytes, _MIN_BLOCK_BYTES)
        allocation = self._find(nbytes) or self._allocate(nbytes)
        self._served.append(allocation)
        return allocation.ptr, allocation.lend()

    def holds(self, ptr: int) -> bool:
        return any(0 <= ptr - a.ptr < a.nbytes for a in self._allocations)

    def _find(self, nbytes: int) -> Allocation | None:
        idle = [a for a in self._allocations if a.lease() is None]
        fitting, turn = best_fits(idle, nbytes, self._any_size), len(self._served)
        if turn < len(self._served_before) and self._served_before[turn] in fitting:
            return self._served_before[turn]
        return fitting[0] if fitting else None

    def _allocate(self, nbytes: int) -> Allocation:
        while True:
            try:
                allocation = allocator.allocate(self._context, self._resource, nbytes, self._stream)
            except MemoryError:
                if not self._retire_idle():
                    raise
            else:
                # Dropping the allocation frees it, so it must know all its streams from the start.
                allocation.streams.update({stream.key: stream for stream in self._streams})
                self._allocations.append(allocation)
                return allocation

    def _retire_idle(self) -> bool:
        if idle := {a for a in self._allocations if a.lease() is None}:
            self._served_before = []
            self._served = [a for a in self._served if a not in idle]
            self._retire(idle)
        return bool(idle)

    def _retire(self, allocations: set[Allocation], drained: bool = False) -> None:
        for allocation in allocations:
            if drained:
                allocation.streams.clear()
            if allocation.lease() is not None:
                allocation.streams[self._caller.key] = self._caller
            allocation.retire()
        self._allocations = [a for a in self._allocations if a not in allocations]

    def close(self) -> None:
        """Give up all blocks. The pipeline's streams must have no work left."""
        self._served_before, self._served = [], []
        self._retire(set(self._allocations), drained=True)
