"""One limit for the default tables of all the processes of a run, on each device.

A table may grow into whatever the others leave. But those that have lately asked for room are each
due an equal share, and a thread in every process evicts what stands in the way of that.
"""

import threading
import time

import xxhash

from memotable.cache.lru import DeviceLRU
from memotable.cache.store import Store
from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import start_thread
from memotable.cuda.context import Context
from memotable.run.ledger import Ledger, TableRecord
from memotable.run.siblings import Offers

# These are in seconds.
_SHARE_KEPT_S = 5.0  # A share is kept for this long after its table last asked for room.
_POLL_S = 0.05
_LIVENESS_CACHE_S = 0.005  # Finding out who is alive takes system calls, so the answer is kept.


class SharedBudget:
    def __init__(self, ledger: Ledger, store: Store) -> None:
        self._ledger = ledger
        self._store = store
        self._limit = store.limit
        self._start_afresh()
        after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        # These are the living processes' records, among the first so many of the ledger.
        self._others: tuple[list[TableRecord], int] = [], 0
        self._next_roll_call = 0.0
        self._polling = False
        self._offers = Offers(self._ledger)

    def cap(self, context: Context) -> int | None:
        """The table's cap, for when it wants to grow."""
        lru = self._store.lru(context)
        if not isinstance(record := lru.counters, TableRecord):
            return None
        if not record.device:
            identity = context.driver.device_uuid(context.device.ordinal)
            record.device = xxhash.xxh3_64_intdigest(identity)
        # This comes before the look at the others, so of two that ask at once, one sees the other.
        record.last_request = time.monotonic()
        self._offers.expect_growth(context)
        if not self._polling:
            self._polling = start_thread(self._poll)
        return self._allowance(lru, record)

    def _allowance(self, lru: DeviceLRU, own: TableRecord) -> int | None:
        if self._store.limit != self._limit:  # The program has given this table its own room.
            own.last_request = 0
            return None
        now = time.monotonic()
        rivals = [r for r in self._living(now) if r.last_request and r.device == own.device]
        if not rivals:
            return None
        total = lru.device.total
        budget = total // 2 if self._limit is None else self._limit.of(total)
        claims = [(r.held, now - r.last_request < _SHARE_KEPT_S) for r in rivals]
        share = budget // (1 + sum(map(any, claims)))
        free = budget - sum(held for held, _ in claims)
        unclaimed = budget - sum(max(held, share * asking) for held, asking in claims)
        # Within its share a table keeps what it has, but must wait for others to give way.
        return max(unclaimed, min(share, max(free, own.held)))

    def _living(self, now: float) -> list[TableRecord]:
        ledger, (others, seen) = self._ledger, self._others
        new = ledger.tables(seen)
        if new or now >= self._next_roll_call:
            others = [
                record
                for record in others + new
                if record.process != ledger.process and ledger.is_alive(record.process)
            ]
            self._others, self._next_roll_call = (others, seen + len(new)), now + _LIVENESS_CACHE_S
        return others

    def _poll(self) -> None:
        threading.current_thread().name = "memotable-budget"
        while not self._store.closed:
            time.sleep(_POLL_S)
            self._offers.answer()
            for lru in list(self._store.lrus.values()):
                self._give_way(lru)

    def _give_way(self, lru: DeviceLRU) -> None:
        """This only evicts. The reaper frees, and knows which contexts a thread may touch."""
        record = lru.counters
        if isinstance(record, TableRecord) and record.last_request and record.held:
            allowance = self._allowance(lru, record)
            if allowance is not None and record.held > allowance:
                lru.shrink(allowance)
