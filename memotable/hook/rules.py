"""Which uploads get an entry. The rules count bytes and never time, so a run can be repeated.

1. Small copies, and refilled buffers under 16 MiB, go to the driver, and the engine makes the
   other pageable copies.
2. An array gets an entry when some of its bytes come again, or from its second view if it has
   64 MiB and is no mapped file, unless a hit would have to hash it and that is slower than
   sending it.
3. An entry earns the bytes that it saves, pays 3 for each byte first sent and 16 for each byte
   rewritten, and is dropped when a rewrite leaves it four times its size in debt.
4. A dropped entry's debt stops new entries of its size until uncached copies have repaid it, at 2%
   of their bytes.
5. The hook's idle entries go after ten seconds unused, and when the program empties its library's
   pool.

The interposer keeps the first rule (`_native/copies.c`), and the table the last. All of this is
only advice, so threads share it without a lock. Hits are proved by the table.
"""

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sized

import numpy as np

from memotable._native import loader
from memotable._native.cores import usable_cores
from memotable.cache.calls import FillResult
from memotable.cache.stats import NEW_OR_REWRITTEN, Site, call_site
from memotable.cache.store import Store
from memotable.detect.registry import registry
from memotable.diagnostics.traffic import Reason
from memotable.host import Array, Span
from memotable.host.mappings import backing
from memotable.host.memory import address, bytes_at, overlap
from memotable.sizes import MiB

MIN_BYTES = MiB
LOOPED_OVER = 64 * MiB  # A second view of an owner this large is taken for a loop over it.
# Making an entry takes about as long as three uploads, and the watch's page faults slow the
# program's own writes by as much as sixteen.
FIRST_SEND_COST, REWRITE_COST = 3, 16
MAX_DEBT_IN_SIZES = 4
REPAID_SHARE = 0.02
# One thread hashes 4.5 GB/s, in pieces of 2 MiB, and the link carries 50.
HASHING_PAYS_FROM_BYTES, HASHING_PAYS_FROM_CORES = 32 * MiB, 12

_MAX_SIGHTINGS = 1 << 16
_SAMPLED_WORDS = 16


class _Sighting:
    """What is known of an owner with no entry, which this does not keep alive.

    A repeat must be the same object, and a few words of its first view must be unchanged.
    """

    __slots__ = ("first", "is_mapped", "owner", "reached", "sample", "wasted")

    def __init__(self, owner: object, view: Span, sample: bytes) -> None:
        # NumPy would refuse to resize an array with a weak reference. Only its words can tell.
        is_resizable = isinstance(owner, np.ndarray) and owner.flags.owndata
        self.owner = None if is_resizable else weakref.ref(owner)
        self.first, self.sample = view, sample
        self.reached = view  # All its views so far have lain between these addresses.
        self.is_mapped = False  # It is known to be mapped from a file, or shared.
        self.wasted: list[tuple[Site, int]] = []  # These are taken back if it comes again.


class _Account:
    """The bytes that one owner's entries have earned and cost. It keeps no array alive."""

    __slots__ = ("balance", "entries", "key", "nbytes", "size_class")

    def __init__(self, key: int, entries: Sized, size_class: int) -> None:
        self.key = key
        self.entries = entries  # The table empties this when they go, for any reason.
        self.size_class = size_class
        self.balance = self.nbytes = 0


class Rules:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sightings: OrderedDict[Span, _Sighting] = OrderedDict()  # by their owners' bounds
        self._accounts: dict[int, _Account] = {}  # by their owners' ids
        self._open: deque[_Account] = deque()
        self._debts: defaultdict[int, float] = defaultdict(float)  # by the size's logarithm

    def why_uncached(self, owner: object, bounds: Span, view: Span, nbytes: int) -> Reason | None:
        """None if the upload is to go through the table: its owner has an entry, or gets one."""
        if (record := self._store.owners.get(id(owner))) is not None and record() is owner:
            return None
        if self._open:
            self._close_ended_accounts()
        sighting, reason = self._look_at(owner, bounds, view)
        size_class = nbytes.bit_length()
        if debt := self._debts[size_class]:
            self._debts[size_class] = max(debt - REPAID_SHARE * nbytes, 0)
        if reason is not None:
            sighting.wasted.append((site := call_site(), nbytes))
            with self._store.lock:
                self._store.waste.add(site, NEW_OR_REWRITTEN, nbytes)
            return reason
        with self._store.lock:
            wasted, sighting.wasted = sighting.wasted, []
            for site, earlier in wasted:
                self._store.waste.retract(site, NEW_OR_REWRITTEN, earlier)
        return Reason.NEVER_PAYS if debt else self._why_unwatched(sighting, bounds, nbytes)

    def _look_at(self, owner: object, bounds: Span, view: Span) -> tuple[_Sighting, Reason | None]:
        """The reason is None if the owner has come again."""
        sample, seen, reason = _sample(view), self._sightings.get(bounds), None
        is_other = seen is not None and seen.owner is not None and seen.owner() is not owner
        if seen is None or is_other or (view == seen.first and sample != seen.sample):
            reason = Reason.FIRST if seen is None else Reason.NEW
            seen = self._sightings[bounds] = _Sighting(owner, view, sample)
            if len(self._sightings) > _MAX_SIGHTINGS:
                self._sightings.popitem(last=False)
        elif not overlap(view, seen.reached) and not _is_likely_looped_over(seen, bounds):
            seen.reached = min(view[0], seen.reached[0]), max(view[1], seen.reached[1])
            reason = Reason.FIRST
        return seen, reason

    def _why_unwatched(self, sighting: _Sighting, bounds: Span, nbytes: int) -> Reason | None:
        mode = self._store.validate
        if mode not in ("auto", "digest") or hashing_pays(nbytes):
            return None
        if mode == "digest" or registry.start() is None:
            return Reason.HASHING
        return Reason.MAPPED if _is_mapped(sighting, bounds) else None

    def note_cached(self, owner: object, nbytes: int, filled: FillResult) -> Reason | None:
        """Account for an upload through the table, and say why it sent anything."""
        sent, changed, is_cached = filled
        account = self._accounts.get(id(owner))
        if account is None or not account.entries:
            account = self._open_account(owner, nbytes)
        account.balance += nbytes - sent
        if not sent:
            return None
        if not changed:
            account.balance -= FIRST_SEND_COST * sent
            account.nbytes += sent
            return Reason.FIRST if is_cached else Reason.NO_ROOM
        account.balance -= REWRITE_COST * changed
        if account.balance < -MAX_DEBT_IN_SIZES * max(account.nbytes, nbytes):
            self._store.forget(owner)
        return Reason.CHANGED

    def _open_account(self, owner: object, nbytes: int) -> _Account:
        record = self._store.owners.get(key := id(owner))
        account = _Account(key, () if record is None else record.entries, nbytes.bit_length())
        self._accounts[key] = account
        self._open.append(account)
        self._close_ended_accounts(skip=account)
        return account

    def _close_ended_accounts(self, skip: _Account | None = None) -> None:
        """Look at the newest, which is the likeliest to be a temporary's, and at two in turn."""
        for take in self._open.pop, self._open.popleft, self._open.popleft:
            try:
                account = take()
            except IndexError:
                return
            if account.entries or account is skip:
                self._open.append(account)
                continue
            self._debts[account.size_class] += max(-account.balance, 0)
            if self._accounts.get(account.key) is account:
                self._accounts.pop(account.key, None)


def _is_likely_looped_over(sighting: _Sighting, bounds: Span) -> bool:
    """A mapped file is often read only once, and its entry would fill the device for nothing."""
    return bounds[1] - bounds[0] >= LOOPED_OVER and not _is_mapped(sighting, bounds)


def _is_mapped(sighting: _Sighting, bounds: Span) -> bool:
    if not sighting.is_mapped:
        sighting.is_mapped = (kind := backing(bounds)) is not None and not kind.anonymous
    return sighting.is_mapped


def engine_helps() -> bool:
    """One thread stages no faster than a library does."""
    return not loader.why_unavailable() and usable_cores() > 1


def is_refilled(a: Array) -> bool:
    """The first rule, for an upload that will not reach the interposer."""
    if loader.why_unavailable() or not a.flags.forc:
        return False
    return bool(loader.engine().is_refilled(address(a), a.nbytes))


def hashing_pays(nbytes: int) -> bool:
    """Whether a hit that must hash the array is quicker than the engine's upload of it."""
    if nbytes < HASHING_PAYS_FROM_BYTES or loader.why_unavailable():
        return False
    return usable_cores() >= HASHING_PAYS_FROM_CORES and loader.hash_functions() is not None


def _sample(view: Span) -> bytes:
    """The rest of the view's owner must not be read: it may lie beyond the end of a file."""
    start, stop = view
    if stop - start < 8:
        return b""
    words = bytes_at(start, stop - (stop - start) % 8).cast("Q")
    step = len(words) // _SAMPLED_WORDS | 1
    return words[step // 2 :: step].tobytes()
