"""Allocating device memory from a resource. A refusal goes to the reclaim stages."""

import functools
import time
from typing import TypeVar

from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.resource import Resource
from memotable.memory.allocation import Allocation
from memotable.memory.reclaim_stages import retry_with_reclaim

A = TypeVar("A", bound=Allocation)

# Other threads can take what one round has freed.
_MEM_INFO_PERIOD_S = 0.25  # How often allocations read free memory for the report's timeline.


def allocate(
    context: Context, resource: Resource, nbytes: int, stream: Stream, thorough: bool = True
) -> Allocation:
    """Allocate from `resource`, reclaiming memory if it refuses. The context must be current."""
    return allocate_as(Allocation, context, resource, nbytes, stream, thorough)


def allocate_as(
    allocation_class: type[A],
    context: Context,
    resource: Resource,
    nbytes: int,
    stream: Stream,
    thorough: bool,
) -> A:
    allocation = allocation_class(context, None, 0, 0, stream)
    if not nbytes:
        return allocation
    context.device.resources.add(resource)
    try:
        context.driver.call_relaxed(_allocate, allocation, resource, nbytes, stream, thorough)
    except BaseException:
        allocation.retire()  # Otherwise the memory would last as long as the traceback.
        raise
    return allocation


def _allocate(
    allocation: Allocation, resource: Resource, nbytes: int, stream: Stream, thorough: bool
) -> None:
    device = allocation.context.device
    if not device.usage or time.monotonic() - device.usage[-1][0] > _MEM_INFO_PERIOD_S:
        device.note_free(allocation.context.driver.mem_info()[0])
    try:
        return allocation.allocate(resource, nbytes, stream.handle)
    except MemoryError:
        pass  # Retry outside the handler, whose traceback may hold what could be freed.
    attempt = functools.partial(allocation.allocate, resource, nbytes, stream.handle)
    return retry_with_reclaim(allocation.context, nbytes, attempt, thorough, resource)
