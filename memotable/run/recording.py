"""Keeping this process's counters in the ledger, and reading other processes' from there."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from memotable.cache.counters import Counters
from memotable.concurrency.weak import OrderedWeakSet
from memotable.diagnostics.traffic import Reason, Row, SiteTotals, driver_rows, make_row, traffic
from memotable.run.ledger import Ledger

if TYPE_CHECKING:
    from memotable.cache.lru import DeviceLRU

_POSITIONS = {reason: position for position, reason in enumerate(Reason)}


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
            traffic.new_site = lambda *label: _RecordedTotals(ledger, label)
            traffic.count_in(ledger.new_counts(traffic.driver_counts()))
            traffic.left_alone = _RecordedCauses(ledger, traffic.left_alone)

    def disown(self) -> None:
        """In a forked child, dropping the parent's entries must not change the parent's records."""
        for lru in self._lrus:
            lru.counters = Counters()
        self._lrus = OrderedWeakSet()


class _RecordedTotals(SiteTotals):
    __slots__ = ("_ledger", "_record")

    def __init__(self, ledger: Ledger, label: object) -> None:
        super().__init__()
        self._ledger = ledger
        self._record = ledger.new_site(label)

    def add(self, nbytes: int, seconds: float, saved: int, reason: Reason | None) -> None:
        super().add(nbytes, seconds, saved, reason)
        self._publish()

    def _publish(self) -> None:
        record = self._record
        if record.process == self._ledger.process:  # A forked child can still reach its parent's.
            record.calls, record.hits, record.nbytes = self.calls, self.hits, self.nbytes
            record.saved, record.seconds = self.saved, self.seconds
            for reason, nbytes in self.reasons.copy().items():
                record.reasons[_POSITIONS[reason]] = nbytes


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
        record, line = ledger.line(index), SiteTotals()
        line.calls, line.hits, line.nbytes = record.calls, record.hits, record.nbytes
        line.saved, line.seconds = record.saved, record.seconds
        line.reasons = dict(zip(Reason, record.reasons, strict=True))
        if line.calls:
            yield record.process, make_row(place, caller, library, direction, [line])
    for counted in ledger.counts():
        yield from ((counted.process, row) for row in driver_rows(counted.counts))
