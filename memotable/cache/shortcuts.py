"""The two commonest calls, each in one straight line: a hit, and the first upload of an array.

Each does exactly what a `Request` would. For a small array, its generality would double their time.
With a `ptr` they copy the bytes there and return True, and without one they return a window. None
means that it takes a `Request` after all.
"""

from memotable import events
from memotable.cache import loans
from memotable.cache.counting import count_hit, count_upload
from memotable.cache.extents import Extent
from memotable.cache.fill import SMALLEST_PART, allocate, stream_for
from memotable.cache.mirror import EVERYTHING, Mirror
from memotable.cache.results import copy_part
from memotable.cache.stats import call_site
from memotable.cache.store import Outcome, Store
from memotable.device.allocation import LostError
from memotable.driver.base import Stream
from memotable.frameworks.base import DeviceArray
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.locks import take


def hit(
    store: Store, mirror: Mirror, span: Span, layout: Layout, ptr: int, stream: Stream, mode: str
) -> DeviceArray | None:
    """Serve `span` as it stands, if it is current and lies in one extent."""
    if not take(mirror.lock):
        return None
    try:
        if mirror.protected is not None or mirror.written or events.tracing():
            return None
        if mirror.float_errors or (mirror.unchecked and mode != "trust"):
            return None
        try:
            mirror.protected = EVERYTHING
            extents = mirror.extents
            parts = extents if len(extents) == 1 else extents.overlapping(span)
            if mirror.dropped or len(parts) != 1 or not (ptr or parts[0][2].can_lend(span)):
                return None
            # This comes last, since a request would hash the same bytes again.
            if not mirror.monitor.recheck(span, mode):
                return None
            extent = parts[0][2]
            if ptr:
                copy_part(extent, span, ptr, stream)
            is_checked = extent.loan is not None and mode != "trust"
            if is_checked and not loans.is_intact(extent, [span], stream, reading=bool(ptr)):
                return None
            result = True if ptr else loans.lend(extent, span, layout, stream)
            count_hit(store, mirror, layout.nbytes, extent)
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


def first_upload(
    store: Store, mirror: Mirror, layout: Layout, ptr: int, stream: Stream, mode: str, reused: bool
) -> DeviceArray | None:
    """Fill a new mirror with all of its owner. A copy that finds no room is sent uncached."""
    site, made = call_site(4), []

    def job(mirror: Mirror) -> Outcome:
        context, monitor, nbytes = mirror.context, mirror.monitor, layout.nbytes
        in_part = ptr and nbytes > SMALLEST_PART and not mirror.lru.could_fit(context, nbytes)
        if mirror.owned or in_part:
            return Outcome.DECLINED
        on, stager = stream_for(store, context, nbytes, stream), store.backend.stager
        extent = Extent(mirror, span := (0, nbytes))
        if allocate(store, extent, nbytes, on, needed=not ptr, lendable=not ptr):
            allocation = extent.allocation
            mirror.extents.append((0, nbytes, extent))
            plan = monitor.plan_first(span, mode, not reused, on is not stream)
            digests = allocation.write(on, stager.send, context, plan, allocation.ptr, on)
            monitor.commit(plan, digests)
            if ptr:
                copy_part(extent, span, ptr, stream)
                made.append(True)
            elif extent.can_lend(span):  # A user's resource may not align its blocks.
                made.append(loans.lend(extent, span, layout, stream))
        else:
            stager.send_bytes(context, mirror.image.address, nbytes, ptr, stream)
            made.append(True)
        count_upload(store, mirror, layout, nbytes, False, site)
        return Outcome.DONE

    store.work_on(mirror, job)
    return made.pop() if made else None
