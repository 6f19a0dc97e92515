"""Answering one call: find an entry, check it, bring it up to date, and make the result."""

import enum
import math
from collections.abc import Iterable
from functools import partial

from memotable import tracing
from memotable.cache import derived, loans, results
from memotable.cache.admission import ContendedError
from memotable.cache.counting import count_hit, count_uncached, count_upload
from memotable.cache.entry import LIVE, Entry, Extent
from memotable.cache.fill import Fill, allocate
from memotable.cache.owners import HitPlan, Owner
from memotable.cache.routes import Route, routes
from memotable.cache.stats import call_site
from memotable.cache.store import Outcome, Store
from memotable.cache.windows import window
from memotable.copy.staging import stager
from memotable.copy.synchronous import new_like
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.detect.monitor import Proof
from memotable.errors import MemoTableError, OutOfMemoryError
from memotable.host import Array, Span, float_errors
from memotable.host.image import CopyPlan, Image
from memotable.host.layout import Layout
from memotable.host.ranges import total
from memotable.memory import stages
from memotable.sizes import KiB, MiB

_CHEAPEST_MISS = 16 * KiB  # Any miss costs at least as much as sending this many bytes.
# Gathering one element from memory takes about as long as hashing this many bytes on all threads.
_HASHED_FOR_AN_ELEMENT, _HASHED_AT_NO_COST = 1 * KiB, 8 * MiB
_CREDIT_BUYS = 4  # Packed views may cost a quarter of what caching all they reach would.


class CallKind(enum.Enum):
    COPY = "a private copy"
    FILL = "a copy into a library's own array, of an owner that is likely to be seen again"
    HOOKED = "the same for the hook. All the others are explicit calls"
    SHARED = "the entry's own array"
    LOOKUP = "the entry's own array, if that takes no upload"
    PRESENCE = "only whether a lookup would succeed"


COPY, FILL, HOOKED, SHARED, LOOKUP, PRESENCE = CallKind  # A global is quicker than a member.
FOR_A_LIBRARY = FILL, HOOKED


class Request:
    """One call for one view. `run` leaves its answer in `found`, `result`, `entry` and `route`."""

    __slots__ = (
        "_bonus",
        "_bounds",
        "_context",
        "_host",
        "_kind",
        "_mode",
        "_own_image",
        "_owner",
        "_proof",
        "_ptr",
        "_refusal",
        "_store",
        "_stream",
        "_uploads",
        "changed",
        "entry",
        "found",
        "layout",
        "result",
        "route",
        "sent",
    )

    route: Route
    _proof: Proof | None  # That of the plan.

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
        self._uploads = kind is not LOOKUP and kind is not PRESENCE
        self._host = host
        self._owner = owner
        self._bounds = bounds
        self._stream = stream
        self._mode = mode
        self._ptr = 0  # That of a private result.
        # The view has an entry on a later route, so the earlier ones serve it only for nothing.
        self._own_image: Image | None = None
        self._bonus = 0  # What the owner's credit adds to an allowance.
        self._refusal = ""  # Why there is no room for a shared result.
        self.layout = layout
        self.changed = 0  # Some entry has found that this many bytes of the host had changed.
        self.sent = layout.nbytes  # In bytes.
        self.found = False  # It was a hit.
        self.result: DeviceArray | None = None
        self.entry: Entry | None = None  # The one that served it.

    def fill_in(self, result: DeviceArray | None, ptr: int) -> None:
        """Give a request for a copy the private array that it is to fill."""
        self.result, self._ptr = result, ptr

    def run(self, plan: HitPlan | None) -> None:
        store, self._proof = self._store, None if plan is None else plan.proof
        try:
            if plan is not None and not self.layout.plain:  # Routing such a view again is slow.
                self.route = plan.route
                if self._try(plan.entry) is Outcome.DONE:
                    return
            outcome = self._settle()
            if outcome is Outcome.LOST:  # After a second loss, the bytes are sent uncached.
                outcome = self._settle()
            if self._refusal:
                raise OutOfMemoryError(self._refusal)
            if outcome is not Outcome.DONE and self._uploads:
                if self.result is None and not self._ptr:
                    self.fill_in(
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

    @property
    def _allowance(self) -> float:
        """The most bytes that may be sent by the current route."""
        elsewhere = self._own_image is not None and self._own_image != self.route.image
        return self.route.allowance + self._bonus if self._uploads and not elsewhere else 0

    def _routes(self, record: Owner | None) -> Iterable[Route]:
        found = routes(self._host, self.layout, self._bounds)
        if record is None or self.layout.plain:
            return found
        options = list(found)
        cached = [r.image for r in options[1:] if (self._context.id, r.image) in record.entries]
        self._own_image = cached[-1] if cached else None
        # Sparse views may have cost enough for a new one to be worth caching all that it reaches.
        self._bonus = 0 if self.layout.cast else _CREDIT_BUYS * record.credit
        return options

    def _settle(self) -> Outcome:
        outcome = Outcome.RETRY
        while outcome is Outcome.RETRY:
            outcome = self._try_routes(self._store.find(self._owner, self._bounds))
        return outcome

    def _try_routes(self, record: Owner | None) -> Outcome:
        store, context = self._store, self._context
        for route in self._routes(record):
            self.route = route
            entry = None if record is None else record.entries.get((context.id, route.image))
            if entry is None and not (self._uploads and total([route.span]) <= self._allowance):
                continue
            if route.gather is not None and not context.driver.can_gather():
                continue
            if entry is None:
                entry = store.add(context, self._owner, self._bounds, route.image, self.layout)
            outcome = self._try(entry)
            if outcome is not Outcome.DECLINED or self._refusal:
                return outcome
        return Outcome.DECLINED

    def _try(self, entry: Entry) -> Outcome:
        outcome = self._store.work_on(entry, self._serve)
        if outcome is Outcome.LOST and self._kind in (SHARED, LOOKUP):
            self.result = None  # It was made before its bytes turned out to be gone.
        return outcome

    def _serve(self, entry: Entry) -> Outcome:
        span, kind = self.route.span, self._kind
        allowance = self._allowance
        if entry.unchecked and self._mode != "trust":
            self._store.drop(entry, "replace")
            return Outcome.RETRY
        if self._uploads and self._is_too_dear_to_check(entry):
            return Outcome.DECLINED
        if self._uploads and self.layout.cast:
            if self.route.converts_floats and self._would_miss(float_errors.ALL):
                return Outcome.DECLINED
            if entry.float_errors and self._would_miss(entry.float_errors):
                entry.monitor.invalidate(span)
        missing = self._check(entry, allowance)
        parts = entry.extents.overlapping(span)
        stale = total(missing) - total(entry.extents.gaps(span)) if parts and missing else 0
        if refreshed := stale > 0:
            self.changed = max(self.changed, entry.image.host_bytes(stale))
        if missing and (total(missing) > allowance or self._cannot_fit_twice(entry)):
            return Outcome.DECLINED
        is_new = entry.state is not LIVE
        if is_new and not self._uploads:
            return Outcome.DECLINED
        with self._store.lock:
            for _, _, extent in parts:
                self._store.lru(self._context).touch(extent)
        entry.is_explicit |= kind not in (HOOKED, PRESENCE)
        fill = Fill(self._store, entry, span, missing, self._stream, self._mode)
        fill.reused = kind in FOR_A_LIBRARY
        try:
            if kind is SHARED or kind is LOOKUP:
                self._share(entry, fill)
            elif kind is PRESENCE:
                results.confirm(entry, span, self._stream)
                self._check_loans(entry)
            else:
                if missing or len(parts) > 1:
                    fill.in_parts(join=self.route.gather is not None)
                self._deliver(entry, fill, self._ptr)
                if parts:  # A new extent has not been lent.
                    self._check_loans(entry)
        except loans.SpoiledError as error:
            return self._repair(entry, error.extent)
        except OutOfMemoryError as error:  # This leaves the entry whole.
            if isinstance(error, ContendedError):
                return Outcome.RETRY
            if not self._uploads:
                return Outcome.DECLINED
            # Updating can take room for two copies, where starting over needs only one.
            held = {extent for *_, extent in entry.extents.overlapping(span)}
            if not (parts and held):
                self._refusal = str(error)
                return Outcome.DECLINED
            for extent in held:
                entry.remove(extent)
            return Outcome.RETRY
        if self._mode == "paranoid" and parts:
            self._audit(entry, fill.missing)
        self._refusal, self.sent = "", fill.sent
        self.entry, self.found = entry, not (missing or is_new or fill.sent)
        if self.found:
            count_hit(self._store, entry, self.layout.nbytes, None)
            if tracing.enabled():
                self._store.trace("hit", entry, "", self.layout)
        else:
            count_upload(self._store, entry, self.layout, fill.sent, self.changed > 0, call_site())
        if fill.sent and not refreshed and isinstance(record := entry.owner, Owner):
            self._settle_credit(record, entry, fill.sent)
        return Outcome.DONE

    def _would_miss(self, errors: frozenset[str]) -> bool:
        """A library's own call must warn as it would have. Ours need only raise."""
        return float_errors.would_be_missed(errors, warnings_count=self._kind in FOR_A_LIBRARY)

    def _check_loans(self, entry: Entry) -> None:
        """Raise SpoiledError if the range, which has just been read, was lent and then written."""
        for start, stop, extent in entry.extents.within(self.route.span):
            if not self._is_intact(extent, (start, stop), reading=True):
                raise loans.SpoiledError(extent)

    def _is_intact(self, extent: Extent, span: Span, reading: bool) -> bool:
        return self._mode == "trust" or loans.is_intact(extent, [span], self._stream, reading)

    def _repair(self, entry: Entry, spoiled: Extent) -> Outcome:
        """Whoever wrote to an extent keeps it. The entry gets its range from the host again."""
        if self._kind is not COPY:
            self.result = None
        self._report_write(spoiled)
        entry.remove(spoiled)
        return Outcome.RETRY

    def _report_write(self, extent: Extent) -> None:
        if extent.loan is not None and extent.loan.then:  # Otherwise it only could not be checked.
            self._expect(self._mode != "paranoid")
            if tracing.enabled():
                self._store.trace("spoil", extent.entry, ", written on the device")

    def _is_too_dear_to_check(self, entry: Entry) -> bool:
        """Whether hashing all that a very sparse view reaches would cost more than sending it."""
        start, stop = self.route.span
        if self.route.allowance == math.inf or stop - start <= _HASHED_AT_NO_COST:
            return False
        return stop - start > _HASHED_FOR_AN_ELEMENT * self.layout.size and entry.monitor.hashes(
            self._mode
        )

    def _cannot_fit_twice(self, entry: Entry) -> bool:
        """Whether the limit has no room for both a derived result and its source."""
        if self._kind is not SHARED or self.route.gather is None:
            return False
        nbytes = total([self.route.span]) + self.layout.nbytes
        return not self._store.lru(self._context).could_fit(self._context, nbytes)

    def _check(self, entry: Entry, allowance: float) -> list[Span]:
        """The ranges that would have to be sent, or enough of them to exceed `allowance`."""
        span, monitor = self.route.span, entry.monitor
        if entry.written:
            self._store.apply_writes(entry)
        if not monitor.valid:
            return [span] if span[1] else []
        proof = self._proof if self._proof and self._proof.span == span else Proof(span)
        if monitor.recheck(proof, self._mode):
            return []
        if allowance < span[1] - span[0] and total(absent := monitor.valid.gaps(span)) > allowance:
            return absent
        read_back = partial(results.read_back, entry, self._stream)
        return monitor.check(span, self._mode, read_back, not self._uploads)

    def _deliver(self, entry: Entry, fill: Fill, ptr: int) -> None:
        """Fill a dense array. What found no room in the entry is sent straight to it."""
        route, stream = self.route, self._stream
        if route.gather is None:
            results.copy_range(entry, route.span, fill.missing, ptr, stream)
            if fill.missing:
                plan = CopyPlan(route.image, fill.missing)
                stager.send(self._context, plan, ptr - route.span[0], stream)
                fill.sent += total(fill.missing)
            return
        if not fill.missing:
            try:
                results.gather(self._store, entry, route, ptr, stream)
                return
            except OutOfMemoryError:  # There is no room to join the extents in.
                fill.missing = [route.span]
        self._send_directly(ptr)
        fill.sent += self.layout.nbytes

    def _share(self, entry: Entry, fill: Fill) -> None:
        """The result is a window of an extent if it can be, and otherwise a derived copy."""
        route = self.route
        if not fill.missing and self._share_again(entry):
            return
        dense = route.gather is None and self.layout.nbytes
        if not dense or (extent := fill.as_window(needed=bool(fill.missing))) is None:
            self._derive(entry, fill)
        elif self._is_intact(extent, route.span, reading=False):
            self.result = loans.lend(extent, route.span, self.layout, self._stream)
        else:
            raise loans.SpoiledError(extent)

    def _share_again(self, entry: Entry) -> bool:
        if (extent := derived.find(entry, self.route)) is None:
            return False
        # The lease comes first, since one that is not counted goes with its last array.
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
            self._expect(results.matches(extent, image, whole, self._stream))
        return True

    def _derive(self, entry: Entry, fill: Fill) -> None:
        """A miss needs room under the limit for its result. A hit is not worth an eviction."""
        store, context, stream = self._store, self._context, self._stream
        extent = Extent(entry, whole := (0, self.layout.nbytes))
        extent.generation, entry.owned[extent] = -1, None
        entry.set_busy(self.route.span)
        try:
            if fill.missing:
                allocate(store, extent, extent.nbytes, stream, needed=True, lendable=True)
            else:
                resource = store.resource_in(context)
                extent.allocation = stages.allocate(context, resource, extent.nbytes, stream)
        except OutOfMemoryError:
            entry.release(extent)
            raise
        finally:
            entry.set_busy()
        self.result = window(extent, whole, self.layout)  # From now on it is not idle.
        try:
            fill.in_parts(join=self.route.gather is not None)
            self._deliver(entry, fill, extent.allocation.ptr)
            for start, stop, source in entry.extents.within(self.route.span):
                loans.check_source(source, [(start, stop)], stream, self._mode)
        except loans.SpoiledError:
            entry.release(extent)
            raise
        extent.allocation.note_write(stream)
        loans.record(extent, whole, stream)
        derived.keep(store.lru(context), entry, self.route, extent)

    def _audit(self, entry: Entry, skip: list[Span]) -> None:
        for start, stop, extent in () if skip else entry.extents.within(self.route.span):
            self._expect(results.matches(extent, entry.image, (start, stop), self._stream))

    def _expect(self, intact: bool) -> None:
        if not intact:
            raise MemoTableError(
                f"the shared device array of shape {self.layout.shape} no longer matches its host "
                "array: someone wrote to it. Use asarray() for a copy that may be written"
            )

    def _settle_credit(self, record: Owner, entry: Entry, sent: int) -> None:
        """Packed views earn credit. The owner's own bytes spend it, and replace those views."""
        if not entry.image.plain:
            if not (self.layout.dense or self.layout.cast):
                record.credit += max(sent, _CHEAPEST_MISS)
        elif record.credit:
            if not self.layout.dense:
                record.credit = max(record.credit - sent // _CREDIT_BUYS, 0)
            for other in list(record.entries.values()):
                image = other.image
                packed = not image.plain and image.nbytes and image.source == image.dtype
                absent = total(entry.monitor.valid.gaps(entry.image.offsets(image.bounds)))
                if packed and other.context is entry.context and absent <= image.nbytes:
                    self._store.drop(other, "replace")
