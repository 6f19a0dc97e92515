"""Answering one call: find an entry, check it, bring it up to date, and make the result."""

from collections.abc import Iterable
from functools import partial

from memotable import tracing
from memotable.cache import derived, loans, results, sparse
from memotable.cache.admission import ContendedError
from memotable.cache.counting import count_hit, count_uncached, count_upload
from memotable.cache.entry import LIVE, Entry, Extent
from memotable.cache.kinds import COPY, FOR_A_LIBRARY, HOOKED, LOOKUP, PRESENCE, SHARED, CallKind
from memotable.cache.owners import HitPlan, OwnerRef
from memotable.cache.range_update import RangeUpdate, allocate
from memotable.cache.routes import Route, routes
from memotable.cache.stats import call_site
from memotable.cache.store import JobStatus, Store
from memotable.cache.windows import window
from memotable.copy.staging import stager
from memotable.copy.synchronous import new_like
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.detect.monitor import HitCheck
from memotable.errors import MemoTableError, OutOfMemoryError
from memotable.host import Array, Span, float_errors
from memotable.host.image import CopyPlan, Image
from memotable.host.layout import Layout
from memotable.host.ranges import total
from memotable.memory import allocator


class Request:
    """One call for one view. `run` leaves its answer in `is_hit`, `result`, `entry` and `route`."""

    __slots__ = (
        "_bounds",
        "_cached_image",
        "_context",
        "_extra_send_bytes",
        "_hit_check",
        "_host",
        "_kind",
        "_may_upload",
        "_mode",
        "_no_room_message",
        "_owner",
        "_ptr",
        "_store",
        "_stream",
        "changed_bytes",
        "entry",
        "is_hit",
        "layout",
        "result",
        "route",
        "sent_bytes",
    )

    route: Route
    _hit_check: HitCheck | None  # The plan's hit_check, if the call has a plan.

    def __init__(
        self,
        store: Store,
        context: Context,
        kind: CallKind,
        host: Array,
        owner: object,
        bounds: Span,
        layout: Layout,
        stream: Stream,
        mode: str,
    ) -> None:
        self._store = store
        self._context = context
        self._kind = kind
        self._may_upload = kind is not LOOKUP and kind is not PRESENCE
        self._host = host
        self._owner = owner
        self._bounds = bounds
        self._stream = stream
        self._mode = mode
        self._ptr = 0  # The address of a private result.
        # If a later route has an entry, this is its image. Earlier routes may then send nothing.
        self._cached_image: Image | None = None
        self._extra_send_bytes = 0  # See sparse.py.
        self._no_room_message = ""  # Why there is no room for a shared result.
        self.layout = layout
        self.changed_bytes = 0  # Host bytes that were found to have changed.
        self.sent_bytes = layout.nbytes
        self.is_hit = False
        self.result: DeviceArray | None = None
        self.entry: Entry | None = None  # The entry that served the call.

    def set_destination(self, result: DeviceArray | None, ptr: int) -> None:
        """Give a request for a copy the private array that it is to fill."""
        self.result, self._ptr = result, ptr

    def run(self, plan: HitPlan | None) -> None:
        store, self._hit_check = self._store, None if plan is None else plan.hit_check
        try:
            if plan is not None and not self.layout.plain:  # Routing such a view again is slow.
                self.route = plan.route
                if self._try(plan.entry) is JobStatus.DONE:
                    return
            status = self._try_until_decided()
            if status is JobStatus.LOST:  # After a second loss, the bytes are sent uncached.
                status = self._try_until_decided()
            if self._no_room_message:
                raise OutOfMemoryError(self._no_room_message)
            if status is not JobStatus.DONE and self._may_upload:
                if self.result is None and not self._ptr:
                    self.set_destination(
                        *new_like(self._context, self.layout, self._stream, store.resource)
                    )
                self._send_directly(self._ptr)
                count_uncached(store, self._context, self.layout.nbytes)
        except BaseException:
            self.result = None  # Otherwise the traceback would keep the allocation.
            raise

    def _send_directly(self, ptr: int) -> None:
        plan = CopyPlan.whole(self._host, self.layout)
        stager.send(self._context, plan, ptr, self._stream)

    # Choosing a route

    @property
    def _max_send_bytes(self) -> float:
        """The most bytes that may be sent by the current route."""
        elsewhere = self._cached_image is not None and self._cached_image != self.route.image
        if elsewhere or not self._may_upload:
            return 0
        return self.route.max_send_bytes + self._extra_send_bytes

    def _routes(self, owner_ref: OwnerRef | None) -> Iterable[Route]:
        """The routes to try, best first. This also sets how much each may send."""
        lazy_options = routes(self._host, self.layout, self._bounds)
        if owner_ref is None or self.layout.plain:
            return lazy_options
        options = list(lazy_options)
        cached = [r.image for r in options[1:] if (self._context.id, r.image) in owner_ref.entries]
        self._cached_image = cached[-1] if cached else None
        self._extra_send_bytes = sparse.extra_send_bytes(owner_ref, self.layout)
        return options

    def _try_until_decided(self) -> JobStatus:
        status = JobStatus.RETRY
        while status is JobStatus.RETRY:
            status = self._try_routes(self._store.find(self._owner, self._bounds))
        return status

    def _try_routes(self, owner_ref: OwnerRef | None) -> JobStatus:
        store, context = self._store, self._context
        for route in self._routes(owner_ref):
            self.route = route
            entry = None if owner_ref is None else owner_ref.entries.get((context.id, route.image))
            if entry is None and not (
                self._may_upload and total([route.span]) <= self._max_send_bytes
            ):
                continue
            if route.gather is not None and not context.driver.can_gather():
                continue
            if entry is None:
                entry = store.add(context, self._owner, self._bounds, route.image, self.layout)
            status = self._try(entry)
            if status is not JobStatus.DECLINED or self._no_room_message:
                return status
        return JobStatus.DECLINED

    def _try(self, entry: Entry) -> JobStatus:
        status = self._store.work_on(entry, self._serve)
        if status is JobStatus.LOST and self._kind in (SHARED, LOOKUP):
            self.result = None  # It was made before its bytes turned out to be gone.
        return status

    # Serving the call from one entry, whose lock is held

    def _serve(self, entry: Entry) -> JobStatus:
        """Check the entry, send what it lacks, make the result, and count the call."""
        span, kind = self.route.span, self._kind
        max_send_bytes = self._max_send_bytes
        if entry.has_unchecked_copies and self._mode != "trust":
            self._store.drop(entry, "replace")
            return JobStatus.RETRY
        if self._may_upload and sparse.is_too_costly_to_check(
            entry, self.route, self.layout, self._mode
        ):
            return JobStatus.DECLINED
        if self._may_upload and self.layout.cast:
            if self.route.converts_floats and self._would_hide_errors(float_errors.ALL):
                return JobStatus.DECLINED
            if entry.float_errors and self._would_hide_errors(entry.float_errors):
                entry.monitor.invalidate(span)
        missing = self._check(entry, max_send_bytes)
        parts = entry.extents.overlapping(span)
        stale = total(missing) - total(entry.extents.gaps(span)) if parts and missing else 0
        if refreshed := stale > 0:
            self.changed_bytes = max(self.changed_bytes, entry.image.host_bytes(stale))
        if missing and (total(missing) > max_send_bytes or self._cannot_fit_twice()):
            return JobStatus.DECLINED
        is_new = entry.state is not LIVE
        if is_new and not self._may_upload:
            return JobStatus.DECLINED
        with self._store.lock:
            for _, _, extent in parts:
                self._store.lru(self._context).touch(extent)
        entry.is_explicit |= kind not in (HOOKED, PRESENCE)
        update = RangeUpdate(self._store, entry, span, missing, self._stream, self._mode)
        update.reused = kind in FOR_A_LIBRARY
        try:
            if kind is SHARED or kind is LOOKUP:
                self._share(entry, update)
            elif kind is PRESENCE:
                results.raise_if_lost(entry, span)
                self._check_loans(entry)
            else:
                if missing or len(parts) > 1:
                    update.upload_missing(join=self.route.gather is not None)
                self._deliver(entry, update, self._ptr)
                if parts:  # A new extent has not been lent.
                    self._check_loans(entry)
        except loans.DeviceWriteError as error:
            return self._repair(entry, error.extent)
        except OutOfMemoryError as error:  # This leaves the entry whole.
            if isinstance(error, ContendedError):
                return JobStatus.RETRY
            if not self._may_upload:
                return JobStatus.DECLINED
            # Updating can take room for two copies, where starting over needs only one.
            held = {extent for *_, extent in entry.extents.overlapping(span)}
            if not (parts and held):
                self._no_room_message = str(error)
                return JobStatus.DECLINED
            for extent in held:
                entry.remove(extent)
            return JobStatus.RETRY
        if self._mode == "paranoid" and parts:
            self._verify_against_host(entry, update.missing)
        self._no_room_message, self.sent_bytes = "", update.sent_bytes
        self.entry, self.is_hit = entry, not (missing or is_new or update.sent_bytes)
        if self.is_hit:
            count_hit(self._store, entry, self.layout.nbytes, None)
            if tracing.enabled():
                self._store.trace("hit", entry, "", self.layout)
        else:
            has_changed = self.changed_bytes > 0
            count_upload(self._store, entry, self.layout, self.sent_bytes, has_changed, call_site())
        if update.sent_bytes and not refreshed and isinstance(owner_ref := entry.owner, OwnerRef):
            sparse.note_upload(self._store, owner_ref, entry, self.layout, update.sent_bytes)
        return JobStatus.DONE

    def _would_hide_errors(self, errors: frozenset[str]) -> bool:
        """Whether the user would miss a cast's errors. A library's own call must warn as well."""
        return float_errors.would_be_reported(errors, warnings_count=self._kind in FOR_A_LIBRARY)

    def _check_loans(self, entry: Entry) -> None:
        """Raise DeviceWriteError if the range that has just been read was written while lent."""
        for start, stop, extent in entry.extents.within(self.route.span):
            if not self._is_intact(extent, (start, stop), reading=True):
                raise loans.DeviceWriteError(extent)

    def _is_intact(self, extent: Extent, span: Span, reading: bool) -> bool:
        return self._mode == "trust" or loans.is_intact(extent, [span], self._stream, reading)

    def _repair(self, entry: Entry, extent: Extent) -> JobStatus:
        """Drop an extent that was written on the device, so that the retry uploads it again."""
        if self._kind is not COPY:
            self.result = None
        self._report_write(extent)
        entry.remove(extent)
        return JobStatus.RETRY

    def _report_write(self, extent: Extent) -> None:
        """Trace a write to lent memory, or raise for it in paranoid mode."""
        # A loan with no fingerprints fails every check, though no write was seen.
        if extent.loan is not None and extent.loan.baseline_ptr:
            self._raise_unless(self._mode != "paranoid")
            if tracing.enabled():
                self._store.trace("spoil", extent.entry, ", written on the device")

    def _cannot_fit_twice(self) -> bool:
        """Whether the limit has no room for both a derived result and its source."""
        if self._kind is not SHARED or self.route.gather is None:
            return False
        nbytes = total([self.route.span]) + self.layout.nbytes
        return not self._store.lru(self._context).could_fit(self._context, nbytes)

    def _check(self, entry: Entry, max_send_bytes: float) -> list[Span]:
        """The ranges that would have to be sent, or enough of them to exceed `max_send_bytes`."""
        span, monitor = self.route.span, entry.monitor
        if entry.written:
            self._store.apply_writes(entry)
        if not monitor.valid:
            return [span] if span[1] else []
        hit_check = (
            self._hit_check if self._hit_check and self._hit_check.span == span else HitCheck(span)
        )
        if monitor.quick_check(hit_check, self._mode):
            return []
        if max_send_bytes < span[1] - span[0]:
            absent = monitor.valid.gaps(span)
            if total(absent) > max_send_bytes:
                return absent
        read_back = partial(results.read_back, entry, self._stream)
        return monitor.check(span, self._mode, read_back, not self._may_upload)

    # Making the result

    def _deliver(self, entry: Entry, update: RangeUpdate, ptr: int) -> None:
        """Fill a dense array. What found no room in the entry is sent straight to it."""
        route, stream = self.route, self._stream
        if route.gather is None:
            results.copy_range(entry, route.span, update.missing, ptr, stream)
            if update.missing:
                plan = CopyPlan(route.image, update.missing)
                stager.send(self._context, plan, ptr - route.span[0], stream)
                update.sent_bytes += total(update.missing)
            return
        if not update.missing:
            try:
                results.gather(self._store, entry, route, ptr, stream)
                return
            except OutOfMemoryError:  # There is no room to join the extents in.
                update.missing = [route.span]
        self._send_directly(ptr)
        update.sent_bytes += self.layout.nbytes

    def _share(self, entry: Entry, update: RangeUpdate) -> None:
        """Make a shared result: a window of an extent if possible, and otherwise a derived copy."""
        route = self.route
        if not update.missing and self._share_again(entry):
            return
        dense = route.gather is None and self.layout.nbytes
        if not dense or (extent := update.as_window(needed=bool(update.missing))) is None:
            self._derive(entry, update)
        elif self._is_intact(extent, route.span, reading=False):
            self.result = loans.lend(extent, route.span, self.layout, self._stream)
        else:
            raise loans.DeviceWriteError(extent)

    def _share_again(self, entry: Entry) -> bool:
        """Reuse an earlier derived result, and return whether there was one."""
        if (extent := derived.find(entry, self.route)) is None:
            return False
        # Hold the lease first, since a result that is not charged is freed with its last array.
        lease = extent.lease()
        if lease is None and extent.charged is None:
            return False
        whole = 0, extent.nbytes
        if not self._is_intact(extent, whole, reading=False):
            self._report_write(extent)
            return False
        self.result = loans.lend(extent, whole, self.layout, self._stream)
        del lease
        with self._store.lock:
            self._store.lru(self._context).touch(extent)
        if self._mode == "paranoid" and extent.nbytes:
            image = Image.of(self._host, self.layout)
            self._raise_unless(results.matches(extent, image, whole, self._stream))
        return True

    def _derive(self, entry: Entry, update: RangeUpdate) -> None:
        """Copy the view into an extent of its own. Only a miss may evict to make room for that."""
        store, context, stream = self._store, self._context, self._stream
        extent = Extent(entry, whole := (0, self.layout.nbytes))
        extent.generation, entry.owned[extent] = -1, None
        entry.set_busy(self.route.span)
        try:
            if update.missing:
                allocate(store, extent, extent.nbytes, stream, needed=True, lendable=True)
            else:
                resource = store.resource_in(context)
                extent.allocation = allocator.allocate(context, resource, extent.nbytes, stream)
        except OutOfMemoryError:
            entry.release(extent)
            raise
        finally:
            entry.set_busy()
        # The window keeps the extent from eviction.
        self.result = window(extent, whole, self.layout)
        try:
            update.upload_missing(join=self.route.gather is not None)
            self._deliver(entry, update, extent.allocation.ptr)
            for start, stop, source in entry.extents.within(self.route.span):
                loans.check_source(source, [(start, stop)], stream, self._mode)
        except loans.DeviceWriteError:
            entry.release(extent)
            raise
        extent.allocation.note_write(stream)
        loans.note_lent(extent, whole, stream)
        derived.keep(store.lru(context), entry, self.route, extent)

    # Checks of the paranoid mode

    def _verify_against_host(self, entry: Entry, skip: list[Span]) -> None:
        for start, stop, extent in () if skip else entry.extents.within(self.route.span):
            self._raise_unless(results.matches(extent, entry.image, (start, stop), self._stream))

    def _raise_unless(self, intact: bool) -> None:
        if not intact:
            raise MemoTableError(
                f"the shared device array of shape {self.layout.shape} no longer matches its host "
                "array: someone wrote to it. Use asarray() for a copy that may be written"
            )
