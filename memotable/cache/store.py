"""A table's bookkeeping: which entries there are, and how they leave."""

import enum
import itertools
from collections.abc import Callable

from memotable import tracing
from memotable.cache import derived
from memotable.cache.entry import DROPPED, LIVE, NEW, Entry, Extent
from memotable.cache.giving_way import GivingWay, release_hook_entries
from memotable.cache.lru import DeviceLRU
from memotable.cache.owners import AddressIndex, OwnerRef, new_owner_ref
from memotable.cache.stats import EVICTED, NEW_ARRAY, Stats, Waste, total
from memotable.concurrency.locks import Rank, may_wait_for, short_lock, take, wait_for
from memotable.concurrency.reaper import reaper
from memotable.cuda.context import Backend, Context
from memotable.cuda.device import Device
from memotable.cuda.resource import Resource
from memotable.detect.monitor import Monitor
from memotable.detect.registry import registry
from memotable.errors import FreedError
from memotable.host import Span
from memotable.host.image import Image
from memotable.host.layout import Layout
from memotable.libraries.inputs import may_be_remapped
from memotable.memory.allocation import LostError
from memotable.memory.resources.sources import default_resource
from memotable.sizes import Size

_table_numbers = itertools.count(1)
_open_stores: "dict[Store, None]" = {}
_setup_lock = short_lock()
# Each is called when a table first uses a device, and may replace the new LRU's counters.
lru_listeners: list[Callable[[DeviceLRU], None]] = []


def open_stores() -> "list[Store]":
    return list(_open_stores)


class JobStatus(enum.Enum):
    """How a job that was given to `Store.work_on` has ended."""

    DONE = "the job is done"
    RETRY = "the entry has left the table, so start over with a new one"
    LOST = "its memory had given way to another allocator, so it has left the table"
    DECLINED = "this entry should not serve the job"
    UNAVAILABLE = "the caller is a finalizer or a signal handler, and must not wait for the entry"


class Store:
    """The state behind one `MemoTable`. It lives until `close`, which the table's death calls."""

    def __init__(
        self, backend: Backend, name: str | None, validate: str, resource: Resource | None
    ) -> None:
        self.backend = backend
        self.name = f"table {next(_table_numbers)}" if name is None else name
        self.validate = validate
        self.resource = resource
        self.limit: Size | None = None
        self.limit_as_given: int | str | None = None
        # Each gives the most bytes that the table may now hold on a context's device, or None.
        # They are asked whenever it grows, with that context current, and must not call the table.
        self.caps: list[Callable[[Context], int | None]] = []
        # If True, new extents give way to other allocators: see giving_way.py.
        self.gives_way = False
        self.closed = False
        # This guards the fields below. It is never held across a driver call or an upload.
        self.lock = short_lock()
        self.owners: dict[int, OwnerRef] = {}  # By id.
        self.entries: dict[Entry, None] = {}  # Oldest first.
        self.lrus: dict[int, DeviceLRU] = {}  # By device.
        self.waste = Waste()
        self._giving_way: dict[int, GivingWay] = {}  # By context id.
        self._index: AddressIndex | None = None  # It is built when it is first needed.
        _open_stores[self] = None

    # Devices and limits

    def lru(self, context: Context) -> DeviceLRU:
        if (ordinal := context.device.ordinal) not in self.lrus:
            with _setup_lock:
                if ordinal not in self.lrus:
                    self._add_lru(context.device)
        return self.lrus[ordinal]

    def _add_lru(self, device: Device) -> None:
        lru = DeviceLRU(device, self)
        for listener in lru_listeners:
            listener(lru)
        self.check_open()
        if device.ordinal not in self.lrus:  # A finalizer may have added one meanwhile.
            self.lrus[device.ordinal] = lru
            device.caches = [*device.caches, lru]

    def resource_in(self, context: Context) -> Resource:
        return default_resource(context) if self.resource is None else self.resource

    def giving_way(self, context: Context) -> GivingWay | None:
        """The task that makes this context's entries give way, or None if they are not to."""
        if not (self.gives_way and self.resource is None and context.primary):
            return None
        if context.id not in self._giving_way:
            fresh = GivingWay(context, lru := self.lru(context))
            if context.id not in self._giving_way:  # Another thread may have been quicker.
                self._giving_way[context.id], lru.forget_lost = fresh, fresh.forget_lost
        return self._giving_way[context.id]

    def enforce_caps(self) -> None:
        """Evict idle entries until the table is within its caps on every device, if it can be."""
        for context in list(self.backend.contexts.values()) if self.caps else ():
            lru = self.lrus.get(context.device.ordinal)
            if lru is not None and lru.nbytes and context.check_alive():
                with context:
                    cap = lru.cap(context)
                if lru.shrink(cap):
                    reaper.drain()

    def release_hook_entries(self) -> None:
        """Give the driver the memory of all entries that only the hook has used.

        This waits for the copies that are queued from them. One that another thread is using stays.
        """
        for lru in list(self.lrus.values()):
            release_hook_entries(self.backend, lru)

    def stats(self, device: int | None = None) -> Stats:
        return total([lru.stats() for n, lru in list(self.lrus.items()) if device in (None, n)])

    def live_entries(self) -> list[Entry]:
        return [entry for entry in list(self.entries) if entry.state is LIVE]

    def check_open(self) -> None:
        if self.closed:
            raise FreedError(f"{self.name!r} has been closed: make a new MemoTable")

    # Finding and adding entries

    def find(self, owner: object, bounds: Span) -> OwnerRef | None:
        """The reference to `owner`, if any. One to a dead owner or to other memory is dropped."""
        owner_ref = self.owners.get(id(owner))
        if owner_ref is None or (owner_ref() is owner and owner_ref.bounds == bounds):
            return owner_ref
        self._drop_owner(owner_ref)
        return None

    def add(
        self, context: Context, owner: object, bounds: Span, image: Image, layout: Layout
    ) -> Entry:
        """The entry of `image`: a new, empty one, unless there is one already."""
        while True:
            owner_ref = self.find(owner, bounds) or new_owner_ref(owner, bounds, self._owner_died)
            if (known := owner_ref.entries.get((context.id, image))) is not None:
                return known
            monitor = Monitor(context.driver, image, bounds, not may_be_remapped(owner))
            entry = Entry(context, image, monitor, self.lru(context), layout)
            try:
                if self._register(owner_ref, entry):
                    return entry
                self.drop(entry, "replace")
            except BaseException:
                self.drop(entry, "failure")  # It may be in some of the lists only.
                raise

    def _register(self, owner_ref: OwnerRef, entry: Entry) -> bool:
        """Make a new entry findable. Return False if another call has replaced it or its owner."""
        ident, key = owner_ref.ident, (entry.context.id, entry.image)
        with self.lock:
            self.check_open()
            self.entries[entry] = None
            if self._index is not None:
                self._index.add(entry)
            # Requests find it from here on. No call may come between the tests and the assignments.
            is_replaced = ident in self.owners and self.owners[ident] is not owner_ref
            if is_replaced or entry.state is DROPPED or key in owner_ref.entries:
                return False
            entry.owner, owner_ref.entries[key], self.owners[ident] = owner_ref, entry, owner_ref
            return True

    def forget(self, owner: object) -> None:
        """Drop the entries of `owner` itself, and not those of others over the same memory."""
        owner_ref = self.owners.get(id(owner))
        for entry in [] if owner_ref is None else list(owner_ref.entries.values()):
            self.drop(entry, "discard")

    def _owner_died(self, ident: int) -> None:
        if (owner_ref := self.owners.get(ident)) is not None and owner_ref() is None:
            self._drop_owner(owner_ref)

    def _drop_owner(self, owner_ref: OwnerRef) -> None:
        for entry in list(owner_ref.entries.values()):
            self.drop(entry, "finalize")
        with self.lock:
            self._unlist_if_empty(owner_ref)

    def _unlist_if_empty(self, owner_ref: OwnerRef) -> None:
        ident = owner_ref.ident  # A finalizer could run after a call to `get`.
        if not owner_ref.entries and ident in self.owners and self.owners[ident] is owner_ref:
            del self.owners[ident]

    # Working on an entry

    def work_on(
        self, entry: Entry, job: Callable[[Entry], JobStatus], wait: bool = True
    ) -> JobStatus:
        """Run `job` with the entry to itself. An entry that is left empty is dropped."""
        lock = entry.lock
        if not take(lock) and not (wait and may_wait_for(Rank.ENTRY) and wait_for(lock)):
            return JobStatus.UNAVAILABLE
        try:
            if entry.state is DROPPED:
                return JobStatus.RETRY
            if entry.busy_range is not None:  # A caller further up this thread's stack is at work.
                return JobStatus.UNAVAILABLE
            try:
                entry.set_busy()
                status = job(entry)
                if not entry.owned and entry.image.nbytes:
                    self.drop(entry, "empty")
                return status
            except LostError:
                self.drop(entry, "evict")
                with self.lock:
                    self.lru(entry.context).counters.evictions += 1
                return JobStatus.LOST
            except BaseException:
                self.drop(entry, "failure")  # It may be half written.
                raise
            finally:
                entry.busy_range = None
        finally:
            lock.release()
            if entry.state is DROPPED:  # `drop` does not wait for the lock's holder.
                entry.dispose()

    def mark_live(self, entry: Entry) -> None:
        """With the table's lock: count an entry that has been filled, and make it LIVE."""
        lru = self.lru(entry.context)
        if entry.state is NEW:
            entry.state = LIVE
            lru.counters.entries += 1
        lru.counters.peak = max(lru.counters.peak, lru.nbytes)

    # Removing entries

    def evict(self, extent: Extent) -> None:
        """With its entry's lock: give up an idle extent for room."""
        entry = extent.entry
        if extent.generation is None:
            with self.lock:
                self.lru(entry.context).counters.evictions += 1
                if not entry.was_hit:
                    self.waste.add(entry.site, EVICTED, extent.nbytes)
        if len(entry.owned) == 1 and entry.busy_range is None:
            self.drop(entry, "evict")
            return
        busy_range = entry.busy_range
        try:
            entry.set_busy()  # A finalizer must neither use nor change it meanwhile.
            entry.remove(extent)
        except BaseException:
            self.drop(entry, "failure")  # The extent may be half gone.
            raise
        finally:
            entry.busy_range = busy_range
        entry.context.device.note("evict")
        if tracing.enabled():
            self.trace("evict", entry, f", {extent.nbytes} of them")

    def drop(self, entry: Entry, why: str) -> None:
        """Take `entry` out. This never waits for whoever may be working on it."""
        try:
            self._drop(entry, why)
        except BaseException:
            self._drop(entry, why)
            raise

    def _drop(self, entry: Entry, why: str) -> None:
        """The work of `drop`. Each step is safe to repeat."""
        lru, nbytes = self.lru(entry.context), entry.nbytes
        with self.lock:
            self._unlist(entry)  # This is first, or a finalizer would retry the entry for ever.
            was_live, entry.state = entry.state is LIVE, DROPPED
            lru.counters.entries -= was_live  # No call comes between the state and the counts.
            lru.device.entries_removed += was_live
            for extent in list(entry.owned):
                lru.unclaim(extent)
            if was_live:
                lru.device.note("evict" if why == "evict" else "drop")
                if not entry.was_hit and why == "finalize":
                    self.waste.add(entry.site, NEW_ARRAY, nbytes)
        if not entry.dispose():  # Whoever is at work will do it, unless they are interrupted.
            reaper.defer(Entry.dispose, entry)
        self.entries.pop(entry, None)
        if was_live and tracing.enabled():
            table = "dead" if self.closed else "live"
            context = "live" if entry.context.check_alive() else "dead"
            tag = why if why in ("evict", "finalize") else "finalize" if "dead" in why else "drop"
            self.trace(tag, entry, f", {table} table, {context} context")

    def _unlist(self, entry: Entry) -> None:
        """Make `entry` unfindable. The owner's reference goes with its last entry."""
        if isinstance(owner_ref := entry.owner, OwnerRef):
            key, owner_ref.plans = (entry.context.id, entry.image), None
            if key in owner_ref.entries and owner_ref.entries[key] is entry:
                del owner_ref.entries[key]
            self._unlist_if_empty(owner_ref)
            entry.forget_owner()
        if self._index is not None:
            self._index.remove(entry)

    def trace(self, tag: str, entry: Entry, detail: str = "", layout: Layout | None = None) -> None:
        layout = layout or entry.layout
        what = f"{layout.shape} {layout.dtype} at {entry.image.address:#x}, {layout.nbytes} bytes"
        tracing.log(tag, "%s: %s%s", self.name, what, detail)

    # Entries by host address

    def _over(self, addresses: Span) -> list[Entry]:
        with self.lock:
            return list(self._indexed().over(addresses))

    def _indexed(self) -> AddressIndex:
        while self._index is None:  # A finalizer may add an entry during the loop.
            index, entries = AddressIndex(), list(self.entries)
            for entry in filter(lambda entry: entry.state is not DROPPED, entries):
                index.add(entry)
            if entries == [*self.entries]:  # One could also run after a call to `list`.
                self._index = index
        return self._index

    def discard(self, owner: object, addresses: Span, whole: bool) -> None:
        """Forget what is over `addresses`, and with `whole` every entry of `owner`."""
        if whole:
            self.forget(owner)
        for entry in self._over(addresses):
            self.discard_range(entry, entry.image.offsets(addresses), "discard", overlapping=True)

    def discard_range(self, entry: Entry, span: Span, why: str, overlapping: bool) -> None:
        """Drop the derived results, and the extents in `span` or those that overlap it.

        If another call is working on the entry, the whole entry is dropped.
        """

        def job(entry: Entry) -> JobStatus:
            touched = {extent for *_, extent in entry.extents.overlapping(span)}
            for extent in touched if overlapping else entry.replaced_by(span):
                entry.remove(extent)
            derived.forget_all(entry)
            return JobStatus.DONE

        if not entry.image.nbytes or self.work_on(entry, job, wait=False) is JobStatus.UNAVAILABLE:
            self.drop(entry, why)

    def note_written(self, addresses: Span) -> None:
        with self.lock:
            for entry in self._over(addresses):
                entry.note_written(addresses)

    def apply_writes(self, entry: Entry) -> None:
        """With the entry's lock: invalidate the ranges that `note_written` has reported."""
        with self.lock:
            written, entry.written = entry.written, ()
        for addresses in written:
            entry.monitor.invalidate(entry.image.offsets(addresses))

    # Removing many entries

    def forget_dead_contexts(self) -> None:
        for ident, giving_way in list(self._giving_way.items()):
            if giving_way.context.dead:
                self._giving_way.pop(ident, None)
        for entry in list(self.entries):
            if entry.context.dead:
                self.drop(entry, "dead context")

    def clear(self, why: str = "clear") -> None:
        for entry in list(self.entries):
            self.drop(entry, why)

    def close(self, why: str = "close") -> None:
        with self.lock:
            self.closed = True
        self.clear(why)
        with _setup_lock:
            _open_stores.pop(self, None)
            for lru in self.lrus.values():
                lru.device.remove_cache(lru)


def _note_written(addresses: Span) -> None:
    for store in open_stores():
        store.note_written(addresses)


registry.listeners.append(_note_written)
