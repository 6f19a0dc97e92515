"""Keeping this process's counters in the ledger, and reading other processes' from there."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from memotable.cache.counters import Counters
from memotable.concurrency.weak import OrderedWeakSet
from memotable.diagnostics.traffic import (
    DriverCounts,
    Row,
    driver_rows,
    make_row,
    traffic,
)
from memotable.run.ledger import Ledger

if TYPE_CHECKING:
    from memotable.cache.lru import DeviceLRU


class Recorder:
    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self._lrus: OrderedWeakSet[DeviceLRU] = OrderedWeakSet()
        self.counters: list[Counters] = []  # Those of closed tables stay.

    def record_table(self, lru: "DeviceLRU") -> None:
        if self._ledger is not None:
            lru.counters = self._ledger.new_table()
            self._lrus.add(lru)
        self.counters.append(lru.counters)

    def record_traffic(self) -> None:
        """Only a worker does this. The main process reads its own traffic directly."""
        if (ledger := self._ledger) is not None:
            traffic.new_site = lambda *label: ledger.new_site(label)
            traffic.count_in(ledger.new_counts())
            traffic.left_alone = _RecordedCauses(ledger, traffic.left_alone)

    def disown(self) -> None:
        """In a forked child, dropping the parent's entries must not change the parent's records."""
        for lru in self._lrus:
            lru.counters = Counters()
        self._lrus = OrderedWeakSet()


class _RecordedCauses(dict[str, str]):
    def __init__(self, ledger: Ledger, known: dict[str, str]) -> None:
        super().__init__(known)
        self._ledger = ledger

    def __setitem__(self, library: str, cause: str) -> None:
        if self.get(library) != cause:
            self._ledger.note("left alone", [library, cause])
        super().__setitem__(library, cause)


def recorded_rows(ledger: Ledger) -> Iterator[tuple[int, Row]]:
    """The workers' transfers, each with its process's number."""
    for index, (place, caller, library, direction) in ledger.notes("line"):
        if (totals := ledger.line(index)).calls:
            yield totals.process, make_row(place, caller, library, direction, [totals])
    for process, counts in recorded_counts(ledger):
        yield from ((process, row) for row in driver_rows(counts))


def recorded_counts(ledger: Ledger) -> Iterator[tuple[int, Any]]:
    """Each worker's `DriverCounts`. One that has only the interposer leaves them as it exits."""
    yield from ((record.process, record.counts) for record in ledger.counts())
    for number, text in enumerate(ledger.notes("counts"), 1):
        yield -number, DriverCounts.from_buffer_copy(bytes.fromhex(text))
