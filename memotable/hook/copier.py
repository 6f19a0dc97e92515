"""Deciding how each large copy is made, whichever library asks, and learning from how it went.

A copy is served by the table, made by the engine with no caching, or left to its library. Whatever
goes wrong on the first two ways leads to the third, so the only errors are the library's own.
"""

import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from memotable import events
from memotable.api import MemoTable, store_of
from memotable.cache.counting import count_download, count_uncached
from memotable.cache.store import Store
from memotable.detect.registry import registry
from memotable.device.context import Context
from memotable.errors import MemoTableError
from memotable.hook import copies, costs
from memotable.hook.admission import AdmissionFilter
from memotable.hook.copies import Copy, DeclinedError, Download, Source, Upload
from memotable.hook.policy import Account, Policy
from memotable.hook.rests import Rest, Rests
from memotable.host.mappings import backing
from memotable.host.ranges import clip
from memotable.interrupts import ignoring, reraise_interrupt
from memotable.traffic import Direction, Line, Reason, traffic

T = TypeVar("T")
C = TypeVar("C", bound=Copy)

_MOST_MAPPED = 4096


class Library(Protocol):
    name: str

    def prefers_engine(self, direction: Direction, nbytes: int) -> bool | None: ...

    def cap(self, context: Context) -> int | None: ...


class Call:
    """The state of one call, from the decision to the record."""

    __slots__ = ("line", "nbytes", "policy", "raced", "reason", "timed")

    def __init__(self, line: Line, policy: Policy, nbytes: int) -> None:
        self.line = line
        self.policy = policy
        self.nbytes = nbytes
        self.raced = False  # The policy's race has chosen who makes the copy.
        self.reason: Reason | None = None
        self.timed = False  # The library's own copy has ended when it returns, so its time counts.


class Copier:
    """It makes its table at the first large copy, so that other programs never start CUDA."""

    def __init__(self, make_table: Callable[[], MemoTable]) -> None:
        self._make_table = make_table
        self._table: MemoTable | None = None  # Its death would close the store.
        self._admission: AdmissionFilter
        self._policies: dict[tuple[Line, int], Policy] = {}  # The int is the size's logarithm.
        self._accounts: dict[int, Account] = {}  # By their owner's id.
        self._rests = {"upload": Rests(), "download": Rests()}
        # Adapters that can ask this of an upload before they examine it spare themselves that too.
        self.at_rest = self._rests["upload"].find
        self._mapped: dict[int, weakref.ref[object]] = {}  # Owners that no watch can cover, by id.
        self._is_set_up = False
        self.libraries: list[Library] = []
        self.store: Store | None = None
        self.active = True

    def start(self) -> Store:
        if self.store is None:
            table = self._make_table()
            store = store_of(table)
            admission = AdmissionFilter(store.waste, store.lock)
            if self.store is None:  # No thread can switch between this test and the assignments.
                self._table, self._admission, self.store = table, admission, store
                store.caps, store.gives_way = [*store.caps, self._cap], True
        return self.store

    def stop(self) -> None:
        self.active = False
        for rests in self._rests.values():
            rests.clear()
        if (store := self.store) is not None:
            store.caps = [cap for cap in store.caps if cap != self._cap]
            store.gives_way = False

    def _cap(self, context: Context) -> int | None:
        caps = [library.cap(context) for library in self.libraries]
        return min([cap for cap in caps if cap is not None], default=None)

    # The three ways in

    def upload(
        self, library: Library, source: Source, ours: Callable[[Upload], T], stock: Callable[[], T]
    ) -> T:
        """Return `ours(upload)`, or `stock()` if that is quicker, declines or fails."""

        def plan(call: Call, store: Store) -> Upload | None:
            call.reason = self._why_uncached(call, store, source)
            if call.reason is None or self._takes_engine(call, library, "upload", source.view[0]):
                return Upload(store, source, cached=call.reason is None)
            if (context := call.policy.context) is not None:
                count_uncached(store, context, source.nbytes)
            return None

        def learn(call: Call, upload: Upload, seconds: float) -> None:
            sent = upload.filled.sent
            if upload.cached:
                call.reason = self._weigh(call.policy, upload, source, seconds - upload.waited)
            else:
                self._note_uncached(call, True, seconds, upload.waited)
            call.line.add(upload.nbytes, seconds, upload.nbytes - sent, call.reason)
            if upload.context is not None and library.cap(upload.context) is not None:
                upload.store.enforce_caps()  # The library's own pool may just have grown.

        return self._run(library, "upload", source.nbytes, plan, ours, learn, stock)

    def download(
        self, library: Library, nbytes: int, ours: Callable[[Download], T], stock: Callable[[], T]
    ) -> T:
        """As `upload`."""

        def plan(call: Call, store: Store) -> Download | None:
            policy = call.policy
            remembers = policy.returned > 0 and not _hits_hash(store) and self._can_invest(policy)
            if remembers or self._takes_engine(call, library, "download"):
                return Download(store, remembers)
            if policy.context is not None:
                count_download(store, policy.context, nbytes)
            call.reason = Reason.NO_GAIN
            return None

        def learn(call: Call, download: Download, seconds: float) -> None:
            policy, extra = call.policy, download.remembering
            self._note_uncached(call, True, seconds - (extra or 0))
            call.line.add(nbytes, seconds, 0, None)
            if download.new is not None and extra is None:
                self._admission.note_download(download.new[1], policy)
            elif download.new is not None and extra is not None:
                account = self._open(policy, download.store, download.new[0])
                self._invest(account, extra, policy.uncached_seconds(nbytes))
                account.downloaded, policy.returned = True, policy.returned - 1

        return self._run(library, "download", nbytes, plan, ours, learn, stock)

    def leave(
        self,
        library: Library,
        direction: Direction,
        nbytes: int,
        stock: Callable[[], T],
        reason: Reason = Reason.UNMATCHED,
    ) -> T:
        """Return `stock()`, and only record that copy."""
        began, result = copies.clock(), stock()
        if self.active:
            traffic.line(library.name, direction).add(nbytes, copies.clock() - began, 0, reason)
        return result

    def _run(
        self,
        library: Library,
        direction: Direction,
        nbytes: int,
        plan: Callable[[Call, Store], C | None],
        ours: Callable[[C], T],
        learn: Callable[[Call, C, float], None],
        stock: Callable[[], T],
    ) -> T:
        if nbytes < costs.SMALLEST or not self.active:
            return self.leave(library, direction, nbytes, stock, Reason.SMALL)
        rests = self._rests[direction]
        if (rest := rests.find(nbytes)) is not None:
            rest.repeat(nbytes)
            return stock()
        rests.end(nbytes)
        began, line = copies.clock(), traffic.line(library.name, direction)
        key = line, nbytes.bit_length()
        policy = self._policies.get(key) or self._policies.setdefault(key, Policy())
        call = Call(line, policy, nbytes)
        if policy.resting > 0:
            policy.resting -= 1
            call.reason = policy.reason
        else:
            try:
                if (copy := plan(call, self._open_store(library))) is not None:
                    result = ours(copy)
                    policy.note_taken(copy.context)
                    # Deciding counts as our time, since a line that rests is spared it.
                    seconds = copies.clock() - began
                    learn(call, copy, seconds)
                    rests.note_ours(nbytes, seconds - copy.waited)
                    return result
            except DeclinedError as error:
                self._note_declined(call, error.reason)
            except Exception as error:
                reraise_interrupt(error)
                self._note_declined(call, self._recover(library, error))
        start, result = copies.clock(), stock()
        end = copies.clock()
        self._note_uncached(call, False, end - start)
        if call.raced and call.reason and nbytes < costs.SURE_WIN:
            policy.note_examined_in_vain(start - began, nbytes, call.reason)
        line.add(nbytes, end - began, 0, call.reason)
        if policy.resting > 0:
            rests.note_resting(nbytes, Rest(line, policy, end - start, call.reason))
        return result

    def _open_store(self, library: Library) -> Store:
        if (store := self.store) is None:
            try:
                store = self.start()
            except (MemoTableError, ValueError) as error:
                reraise_interrupt(error)
                traffic.left_alone[library.name] = str(error)
                raise DeclinedError(Reason.UNAVAILABLE) from None
        if store.closed:
            raise DeclinedError(Reason.UNAVAILABLE)
        return store

    def _note_declined(self, call: Call, reason: Reason) -> None:
        call.reason, call.raced, call.timed = reason, False, False
        call.policy.note_declined(call.nbytes, reason)

    def _recover(self, library: Library, error: Exception) -> Reason:
        """If the library has found no room for its result, it must find ours on its next try."""
        events.trace("hook", "a copy is left to %s after %s", library.name, repr(error))
        if type(error).__name__ == "OutOfMemoryError" or "RESOURCE_EXHAUSTED" in str(error):
            if self._table is not None and self._table.stats().idle_bytes:
                with ignoring(MemoTableError):
                    self._table.reclaim(evict=True)
            return Reason.NO_ROOM
        return Reason.UNMATCHED

    # The engine or the library

    def _takes_engine(
        self, call: Call, library: Library, direction: Direction, start: int | None = None
    ) -> bool:
        """`start` is the address of an upload's source."""
        call.policy.repay(call.nbytes)
        if (known := library.prefers_engine(direction, call.nbytes)) is not None:
            return known
        call.timed = True
        if start and call.reason:
            call.policy.note_source(start, call.nbytes, call.reason)
        # Other cores would take a buffer out of this one's cache, and slow the program's next write
        # to it by more than they save. No race can see that.
        if call.policy.refills:
            return False
        call.raced = True
        return call.policy.race.ours_is_next()

    def _note_uncached(self, call: Call, ours: bool, seconds: float, waited: float = 0.0) -> None:
        """A race counts waits, as the library's times do. The pace does not, nor do hits."""
        if call.raced:
            call.policy.race.note(ours, seconds / call.nbytes)
        if ours or call.timed:
            call.policy.note_uncached(call.nbytes, seconds - waited)

    # The table

    def _why_uncached(self, call: Call, store: Store, source: Source) -> Reason | None:
        owner, bounds, view, nbytes = source
        mapped = (known := self._mapped.get(id(owner))) is not None and known() is owner
        if (mapped or _hits_hash(store)) and not costs.hashing_pays(nbytes):
            return Reason.MAPPED if mapped else Reason.HASHING
        if (record := store.owners.get(id(owner))) is not None and record() is owner:
            return Reason.TRIAL if call.policy.takes_trial() else None
        if not self._can_invest(call.policy):
            return Reason.NEVER_PAYS
        if call.policy.stake > costs.MOST_AT_STAKE and nbytes < costs.SURE_WIN:
            return Reason.GRADUAL
        if not self._admission.admit(bounds, clip(view, bounds), nbytes, call.line):
            return Reason.NEW
        # Asking the kernel takes time, so it waits until an owner has been admitted.
        if not mapped and (kind := backing(bounds)) is not None and not kind.anonymous:
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped.clear()
            self._mapped[id(owner)] = weakref.ref(owner)
            return None if costs.hashing_pays(nbytes) else Reason.MAPPED
        return None

    def _can_invest(self, policy: Policy) -> bool:
        for ended in policy.settle():
            if self._accounts.get(ended.key) is ended:
                self._accounts.pop(ended.key, None)
        return policy.debt <= 0

    def _open(self, policy: Policy, store: Store, owner: object) -> Account:
        record = store.owners.get(key := id(owner))
        self._accounts[key] = account = policy.open(key, () if record is None else record.mirrors)
        account.note_protected(store.protected_bytes(owner))
        return account

    def _invest(self, account: Account, extra: float, uncached: float) -> None:
        """The first entry is free, since its time includes self-tests that are never repeated."""
        if self._is_set_up:
            account.invest(extra, uncached)
        self._is_set_up = True

    def _weigh(
        self, policy: Policy, upload: Upload, source: Source, seconds: float
    ) -> Reason | None:
        """Account for an upload through the table, and say why it sent anything."""
        store, owner, (sent, changed, cached) = upload.store, source.owner, upload.filled
        account = self._accounts.get(id(owner))
        if account is None or not account.mirrors:
            account = self._open(policy, store, owner)
        elif sent:
            account.note_protected(store.protected_bytes(owner))
        uncached = policy.uncached_seconds(source.nbytes)
        is_first = sent > 0 and cached and not changed
        if is_first and (2 * sent > upload.nbytes or seconds > uncached):
            self._invest(account, seconds - uncached * sent / upload.nbytes, uncached)
            return Reason.FIRST
        seconds = account.weigh(seconds, uncached, source.nbytes, sent)
        faults = account.faults_for(changed)
        policy.note_cached(source.nbytes, seconds, faults)
        if not account.earn(seconds, uncached, faults, changed / source.nbytes):
            store.forget(owner)
        elif account.gain > 0:
            self._admission.confirm(source.bounds)
        if is_first or not sent:
            return Reason.FIRST if sent else None
        return Reason.CHANGED if changed else Reason.NO_ROOM


def _hits_hash(store: Store) -> bool:
    if store.validate == "auto":
        return registry.start() is None
    return store.validate == "digest"
