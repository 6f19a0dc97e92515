"""The hit, for the hook and the explicit calls alike.

A `Plan` saves only the work of finding out what to check. Every check is made on every hit, under
the mirror's lock. At any doubt `hit` answers None, and a `Request` deals with the call.
"""

from bisect import bisect_left

from memotable import tracing
from memotable.cache import loans, results
from memotable.cache.counting import count_hit
from memotable.cache.entry import EVERYTHING
from memotable.cache.owners import Owner, Plan
from memotable.cache.requests import Want
from memotable.cache.routes import Route
from memotable.cache.store import Store
from memotable.concurrency.locks import take
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.errors import OutOfMemoryError
from memotable.host.image import Image
from memotable.memory.allocation import LostError

_HOOKED, _PRESENCE = Want.HOOKED, Want.PRESENCE  # A global is quicker to reach than a member.


def new_plan(record: Owner, context: Context, start: int, nbytes: int) -> Plan | None:
    """A plan for a run of an owner's own bytes. None if those have no mirror."""
    low, high = record.bounds
    mirror = record.mirrors.get((context.id, Image.of_bytes(low, high)))
    if mirror is None or not low <= start < start + nbytes <= high:
        return None
    return Plan(mirror, Route(mirror.image, (start - low, start - low + nbytes)), nbytes)


def plan_for_bytes(record: Owner, context: Context, start: int, nbytes: int) -> Plan | None:
    """As `new_plan`, but it is remembered."""
    key = context.id, start, nbytes
    plan = record.plans.get(key) if record.plans else None
    if plan is not None and not plan.mirror.dropped:
        return plan
    if (plan := new_plan(record, context, start, nbytes)) is not None:
        record.remember(key, plan)
    return plan


def hit(
    store: Store, plan: Plan, want: Want, ptr: int, stream: Stream, mode: str
) -> DeviceArray | None:
    """Serve the plan's range, if it is current and lies in one extent.

    A copy is queued to `ptr`, and answered with True, as is `Want.PRESENCE`. Otherwise the answer
    is a window.
    """
    mirror, route = plan.mirror, plan.route
    start, stop = span = route.span
    is_window = not ptr and want is not _PRESENCE
    if not take(mirror.lock):
        return None
    try:
        if mirror.protected is not None or mirror.written or tracing.tracing():
            return None
        if mirror.float_errors or (mirror.unchecked and mode != "trust"):
            return None
        if route.gather is not None and (is_window or route.converts_floats):
            return None
        try:
            mirror.protected = EVERYTHING

            # Find the extent. Plans name none, since extents move and are evicted.
            after = bisect_left(mirror.extents, (start + 1,))
            if mirror.dropped or not after:
                return None
            _, end, extent = mirror.extents[after - 1]
            if stop > end or (is_window and not extent.can_lend(span)):
                return None

            # Check the host. This comes after the cheap refusals, as a request would hash again.
            if not mirror.monitor.recheck(plan.proof, mode):
                return None

            # Queue the copy. Each of these raises LostError if the extent has given way.
            if ptr and route.gather is None:
                allocation, copy = extent.allocation, mirror.context.driver.copy_on_device
                source, nbytes = allocation.ptr + start - extent.start, stop - start
                allocation.read(stream, source, nbytes, copy, ptr, source, nbytes, stream.handle)
            elif ptr:
                try:
                    results.gather(store, mirror, route, ptr, stream)
                except OutOfMemoryError:  # There is no room to align its source in.
                    return None
            elif not is_window:
                results.confirm(mirror, span, stream)

            # Check the device, if the extent has been lent: after a copy, and before a window.
            is_checked = extent.loan is not None and mode != "trust"
            if is_checked and not loans.is_intact(extent, [span], stream, not is_window):
                return None
            result = loans.lend(extent, span, plan.layout, stream) if is_window else True
            if want is not _HOOKED and want is not _PRESENCE:
                mirror.is_explicit = True
            count_hit(store, mirror, plan.nbytes, extent)
            return result
        except LostError:  # A request will find the same, and start over.
            return None
        except BaseException:
            store.drop(mirror, "failure")  # The monitor may be half way through noting a change.
            raise
        finally:
            mirror.protected = None
    finally:
        mirror.lock.release()
        if mirror.dropped:
            mirror.dispose()
