"""The first upload of a whole array, in one straight line.

This does exactly what a `Request` would, in half the time for a small array.
"""

from memotable.cache import loans
from memotable.cache.counting import count_upload
from memotable.cache.entry import Entry, Extent
from memotable.cache.kinds import FOR_A_LIBRARY, HOOKED, CallKind
from memotable.cache.range_update import MIN_PARTIAL_BYTES, allocate, stream_for
from memotable.cache.results import copy_part
from memotable.cache.stats import call_site
from memotable.cache.store import JobStatus, Store
from memotable.cache.windows import can_lend
from memotable.copy.staging import stager
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.host.layout import Layout


def whole_upload(
    store: Store, entry: Entry, kind: CallKind, layout: Layout, ptr: int, stream: Stream, mode: str
) -> DeviceArray | None:
    """Fill a new entry with all of its owner, and answer as `hit` does.

    A copy that finds no room is sent uncached.
    """
    site, answers = call_site(3), []

    def job(entry: Entry) -> JobStatus:
        context, monitor, nbytes = entry.context, entry.monitor, layout.nbytes
        may_be_partial = ptr and nbytes > MIN_PARTIAL_BYTES
        if entry.owned or (may_be_partial and not store.lru(context).could_fit(context, nbytes)):
            return JobStatus.DECLINED
        entry.is_explicit |= kind is not HOOKED
        fill_stream = stream_for(context, nbytes, stream)
        extent = Extent(entry, span := (0, nbytes))
        if allocate(store, extent, nbytes, fill_stream, needed=not ptr, lendable=not ptr):
            allocation = extent.allocation
            entry.extents.append((0, nbytes, extent))
            is_fresh = kind not in FOR_A_LIBRARY
            plan = monitor.begin_first_upload(span, mode, is_fresh, fill_stream is not stream)
            send = stager.send, context, plan, allocation.ptr, fill_stream
            digests = allocation.write(fill_stream, *send)
            monitor.commit(plan, digests)
            if ptr:
                copy_part(extent, span, ptr, stream)
                answers.append(True)
            elif can_lend(extent, span):  # A user's resource may not align its blocks.
                answers.append(loans.lend(extent, span, layout, stream))
        else:
            stager.send_bytes(context, entry.image.address, nbytes, ptr, stream)
            answers.append(True)
        count_upload(store, entry, layout, nbytes, False, site)
        return JobStatus.DONE

    store.work_on(entry, job)
    return answers.pop() if answers else None
