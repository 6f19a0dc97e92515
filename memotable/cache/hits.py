"""The hit, for the hook and the explicit calls alike.

A `HitPlan` saves only the work of finding out what to check. Every check is made on every hit,
under the entry's lock. At any doubt `hit` answers None, and a `Request` deals with the call.
"""

from bisect import bisect_left

from memotable import tracing
from memotable.cache import loans, results
from memotable.cache.counting import count_hit
from memotable.cache.entry import DROPPED, EVERYTHING
from memotable.cache.kinds import HOOKED, PRESENCE, CallKind
from memotable.cache.owners import HitPlan, OwnerRef
from memotable.cache.routes import Route
from memotable.cache.store import Store
from memotable.cache.windows import can_lend
from memotable.concurrency.locks import take
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.errors import OutOfMemoryError
from memotable.host.image import Image
from memotable.memory.allocation import LostError


def new_plan(owner_ref: OwnerRef, context: Context, start: int, nbytes: int) -> HitPlan | None:
    """A plan for a range of an owner's unconverted bytes, or None if those have no entry."""
    low, high = owner_ref.bounds
    entry = owner_ref.entries.get((context.id, Image.of_bytes(low, high)))
    if entry is None or not low <= start < start + nbytes <= high:
        return None
    return HitPlan(entry, Route(entry.image, (start - low, start - low + nbytes)), nbytes)


def plan_for_bytes(
    owner_ref: OwnerRef, context: Context, start: int, nbytes: int
) -> HitPlan | None:
    """As `new_plan`, but reuse an earlier call's plan, and keep a new one."""
    key = context.id, start, nbytes
    plan = owner_ref.plans.get(key) if owner_ref.plans else None
    if plan is not None and plan.entry.state is not DROPPED:
        return plan
    if (plan := new_plan(owner_ref, context, start, nbytes)) is not None:
        owner_ref.remember(key, plan)
    return plan


def hit(
    store: Store, plan: HitPlan, kind: CallKind, dst_ptr: int, stream: Stream, mode: str
) -> DeviceArray | bool | None:
    """Serve the plan's range, if it is current and lies in one extent.

    With a `dst_ptr`, a copy is queued to it, and the answer is True. So it is for `PRESENCE`.
    Otherwise the answer is a window.
    """
    entry, route = plan.entry, plan.route
    start, stop = span = route.span
    is_window = not dst_ptr and kind is not PRESENCE
    if not take(entry.lock):
        return None
    try:
        if entry.busy_range is not None or entry.written or tracing.enabled():
            return None
        if entry.float_errors or (entry.has_unchecked_copies and mode != "trust"):
            return None
        if route.gather is not None and (is_window or route.converts_floats):
            return None
        try:
            entry.busy_range = EVERYTHING

            # Find the extent. Plans name none, since extents move and are evicted.
            after = bisect_left(entry.extents, (start + 1,))
            if entry.state is DROPPED or not after:
                return None
            _, end, extent = entry.extents[after - 1]
            if stop > end or (is_window and not can_lend(extent, span)):
                return None

            # Check the host. This comes after the cheap refusals, as a request would hash again.
            if not entry.monitor.quick_check(plan.hit_check, mode):
                return None

            # Queue the copy. Each of these raises LostError if the extent has given way.
            if dst_ptr and route.gather is None:
                allocation, copy = extent.allocation, entry.context.driver.copy_on_device
                source, nbytes = allocation.ptr + start - extent.start, stop - start
                allocation.read(stream, copy, dst_ptr, source, nbytes, stream.handle)
            elif dst_ptr:
                try:
                    results.gather(store, entry, route, dst_ptr, stream)
                except OutOfMemoryError:  # There is no room to align its source in.
                    return None
            elif not is_window:
                results.raise_if_lost(entry, span)

            # Check the device, if the extent has been lent: after a copy, and before a window.
            is_checked = extent.loan is not None and mode != "trust"
            if is_checked and not loans.is_intact(extent, [span], stream, not is_window):
                return None
            result = loans.lend(extent, span, plan.layout, stream) if is_window else True
            if kind is not HOOKED and kind is not PRESENCE:
                entry.is_explicit = True
            count_hit(store, entry, plan.nbytes, extent)
            return result
        except LostError:  # A request will find the same, and start over.
            return None
        except BaseException:
            store.drop(entry, "failure")  # The monitor may be half way through noting a change.
            raise
        finally:
            entry.busy_range = None
    finally:
        entry.lock.release()
        if entry.state is DROPPED:
            entry.dispose()
