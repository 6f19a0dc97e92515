"""What `memotable run` says at the end, of all its processes together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from memotable._native import loader
from memotable.concurrency.interrupts import ignoring
from memotable.diagnostics.summary import count, duration, printable, requests
from memotable.diagnostics.traffic import Row, pinned_bytes, traffic, untimed_copies
from memotable.diagnostics.transfers import (
    combine,
    could_gain,
    describe_gain,
    format_seconds,
    untimed_bytes,
)
from memotable.pressure.totals import Totals
from memotable.run.ledger import open_ledger
from memotable.run.options import Run
from memotable.run.recording import recorded_counts, recorded_rows
from memotable.settings import default_backend_name, default_mode
from memotable.sizes import format_size

if TYPE_CHECKING:
    from memotable.run.member import Member

_MAIN = 0  # No worker has this number.
_MAX_REASONS = 3


class Summary:
    def __init__(
        self, run: Run, member: "Member | None", why_unhooked: str | None, seconds: float
    ) -> None:
        self._run = run
        self._member = member
        self._ledger = member.ledger if member else run.address and open_ledger(run.address)
        self._seconds = seconds
        counters = [(_MAIN, each) for each in member.recorder.counters] if member else []
        rows = [(_MAIN, row) for row in traffic.rows()]
        self._left_alone = set(traffic.left_alone.items())
        if why_unhooked is not None:
            self._left_alone.add(("the main process", why_unhooked))
        self._unhooked: Counter[str] = Counter()
        counts = [traffic.driver_counts()]
        self._reliefs = [member.relief] if member else []
        if (ledger := self._ledger) is not None:
            self._reliefs += ledger.reliefs()
            counts += [each for _, each in recorded_counts(ledger)]
            counters += [(r.process, r) for r in ledger.tables() if r.process != ledger.process]
            rows += recorded_rows(ledger)
            self._left_alone |= set(map(tuple, ledger.notes("left alone")))
            self._unhooked.update(ledger.notes("unhooked"))
        self._untimed = sum(map(pinned_bytes, counts))
        self._small_copies, self._small_bytes = map(
            sum, zip(*map(untimed_copies, counts), strict=True)
        )
        self._tables = [each for _, each in counters]
        self._requests = sum(each.hits + each.misses + each.refreshes for each in self._tables)
        self._processes = {process for process, _ in (*counters, *rows)}
        self._rows: dict[int, list[Row]] = {}  # By process.
        for process, row in rows:
            self._rows.setdefault(process, []).append(row)
        self.rows = combine(*self._rows.values())
        self._untimed += untimed_bytes(self.rows)

    def lines(self) -> Iterator[str]:
        if self.rows:
            yield from describe_gain(list(self._rows.values()), self._seconds, "run")
        if self._untimed:
            size = format_size(self._untimed)
            yield f"not timed: {size} in pinned, captured, 2D or batched copies"
        if self._small_copies:
            copies = count(self._small_copies, "copy", "copies")
            yield f"not timed: {format_size(self._small_bytes)} in {copies} under 1 MiB"
        yield self._totals() if self._requests else f"0 hits, 0 misses: {self._why_no_request()}"
        yield from _describe_relief(self._reliefs)
        yield from self._coverage()
        if not self._run.profile:
            yield from self._reasons()
        if not loader.is_turned_off() and loader.extension() is None:
            yield f"no copy engine: {loader.why_unavailable()}"
        for library, cause in sorted(self._left_alone):
            yield f"left {library} alone: {printable(cause)}"
        for cause, number in self._unhooked.items():
            yield f"left {_processes(number)} alone: {printable(cause)}"
        if self._requests:
            with ignoring(Exception):  # An error may have left the device unusable.
                yield f"detector: {self._detector()}"

    def _totals(self) -> str:
        from memotable.cache.stats import snapshot, total  # A run with no table does without it.

        stats = total([snapshot(table, 0, 0) for table in self._tables])
        # The tables may have peaked at different times, so a sum of their peaks would mislead.
        peaks = [table.peak for table in self._tables if table.peak]
        return (
            f"{requests(stats.to_dict())}, {count(stats.evictions, 'eviction')}; "
            f"{format_size(stats.bytes_saved)} saved, "
            f"{format_size(stats.bytes_uploaded)} uploaded, "
            f"peak {format_size(max(peaks, default=0))}{' in one table' * (len(peaks) > 1)}"
        )

    def _why_no_request(self) -> str:
        if self.rows or self._untimed or self._small_copies:
            return "nothing was cached"
        if default_backend_name() == "emulated":
            return "on the emulated backend there is nothing to hook"
        where = " in the main process" if self._ledger is None else ""
        if loader.is_turned_off() or loader.extension() is None:
            return "most copies cannot be seen without the C extension"
        return f"no transfer was seen{where} in {format_seconds(self._seconds)}"

    def _coverage(self) -> Iterator[str]:
        ledger = self._ledger
        if ledger is not None and (workers := self._processes - {_MAIN}):
            running = sum(ledger.is_alive(worker) for worker in workers if worker > 0)
            yield (
                f"this counts {'the main process and ' * (_MAIN in self._processes)}"
                f"{count(len(workers), 'worker')}{f', {running} still running' * bool(running)}"
            )
        if self._run.address is not None and (ledger is None or ledger.incomplete):
            yield "some workers' figures may be missing, as the shared record was full or closed"

    def _reasons(self) -> Iterator[str]:
        unsaved = Counter[str]()
        for row in self.rows:
            if row["reason"] is not None and could_gain(row, self._seconds):
                unsaved[row["reason"]] += row["nbytes"] - row["bytes_spared"]
        for reason, nbytes in unsaved.most_common(_MAX_REASONS):
            yield f"not cached: about {format_size(nbytes)}, {reason}"
        if unsaved:
            yield "run with --profile to see the lines, and what to do about them"

    def _detector(self) -> str:
        from memotable.detect.advice import describe_detector

        if self._member is None or (table := self._member.table) is None:
            return describe_detector(default_mode())
        return describe_detector(table.validate, table.backend.driver)


def _processes(number: int) -> str:
    return count(number, "child process", "child processes")


def _describe_relief(totals: Sequence[Totals]) -> Iterator[str]:
    """What all the processes together have done under pressure."""
    if collected := sum(each.collected_bytes for each in totals):
        collections = count(sum(each.collections for each in totals), "collection")
        seconds = duration(sum(each.seconds for each in totals))
        yield (
            f"as the device filled, {collections} freed {format_size(collected)} of garbage "
            f"in {seconds}"
        )
        largest_first = sorted(totals, key=lambda each: -each.collected_bytes)
        if cycle := next(filter(None, (each.cycle for each in largest_first)), b""):
            yield f"break this reference cycle to free it at once: {cycle.decode(errors='ignore')}"
    if trimmed := sum(each.trimmed_bytes for each in totals):
        yield f"{format_size(trimmed)} of idle pools went back to the driver for another library"
