"""The transfers by line, as plain rows: their sums, their differences and their text."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from memotable.diagnostics.savings import seconds_saved
from memotable.diagnostics.summary import count, printable, share, short_site
from memotable.diagnostics.traffic import NOTHING_TO_GAIN, SUMMED, Reason, Row
from memotable.sizes import format_size

_WIDTH = 100
_MIN_SHARE = 0.01  # A row that takes less of the run than this needs no advice.
_MAX_ROWS = 20
_HEADINGS = "time", "calls", "size", "rate", "saved", "copy", "line"
_SIDES = ">>>>><"  # The last column takes the room that is left.

_NOT_TIMED = {each.value[0] for each in (Reason.PINNED, Reason.CAPTURED, Reason.NOT_LINEAR)}

_Key = tuple[str | None, str | None, str, str]


def combine(*lists: Iterable[Row]) -> list[Row]:
    """One row for each line and direction of several processes' rows, the slowest first."""
    groups: dict[_Key, list[Row]] = {}
    for rows in lists:
        for row in rows:
            groups.setdefault(_key(row), []).append(row)
    return sorted(map(_sum, groups.values()), key=lambda row: -row["seconds_copying"])


def since(later: Iterable[Row], earlier: Iterable[Row]) -> list[Row]:
    """What one process has copied between two readings, the slowest first.

    A row keeps the later reading's reason, unless all its new bytes were saved.
    """
    before = {_key(row): row for row in earlier}
    return combine(
        row if old is None else _difference(row, old)
        for row in later
        if (old := before.get(_key(row))) is None or row["calls"] > old["calls"]
    )


def format_transfers(rows: Sequence[Row], run_seconds: float = 0) -> str:
    """A table of the first rows, at most 100 columns wide, and a line that sums up the rest."""
    if not rows:
        return "No transfers were recorded."
    shown, rest = rows[:_MAX_ROWS], rows[_MAX_ROWS:]
    cells = [_HEADINGS, *map(_cells, shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["Transfers by line, slowest first"]
    for row, (*figures, place) in zip([None, *shown], cells, strict=True):
        columns = zip(figures, _SIDES, widths, strict=False)
        lead = "".join(f"  {cell:{side}{width}}" for cell, side, width in columns) + "  "
        lines += _wrap(place, lead, " " * len(lead))
        for note in _notes(row) if row and could_gain(row, run_seconds) else ():
            lines += _wrap(note, " " * 6, " " * 8)
    if rest:
        nbytes, seconds = (
            sum(row["nbytes"] for row in rest),
            sum(row["seconds_copying"] for row in rest),
        )
        lines.append(
            f"  and {count(len(rest), 'more line')}, "
            f"{format_size(nbytes)} and {format_seconds(seconds)} in all"
        )
    return "\n".join(lines)


def could_gain(row: Row, run_seconds: float) -> bool:
    """Whether the row's reason is worth the reader's time."""
    has_cause = row["reason"] is not None and row["reason"] not in NOTHING_TO_GAIN
    return has_cause and row["seconds_copying"] >= _MIN_SHARE * run_seconds


def describe_gain(processes: Sequence[Sequence[Row]], seconds: float, whole: str) -> Iterator[str]:
    """Lines on what the processes have copied and saved, in a run or a cell of that length."""
    rows = list(chain.from_iterable(processes))
    if not (timed := [row for row in rows if row["reason"] not in _NOT_TIMED]):
        return
    yield "copied " + ", and ".join(filter(None, (_moved(timed, way) for way in ("up", "down"))))
    # Processes copy side by side, so the run is shorter only by what one of them has saved.
    savings = [saved for each in processes if (saved := seconds_saved(each)) is not None]
    busiest = max(sum(row["seconds_copying"] for row in each) for each in processes)
    where = " in the busiest process" if len(processes) > 1 else ""
    part = share(round(busiest * 1e9), round(seconds * 1e9))
    took = f"copying took {part} of the {whole}'s {format_seconds(seconds)}{where}"
    if savings and max(savings) > 0:
        took = f"time saved: an estimated {format_seconds(max(savings))}; {took}"
    yield took
    waits = {
        "for kernels": sum(row["seconds_waited"] for row in rows),
        "for CUDA to start": sum(row["seconds_starting"] for row in rows),
    }
    notable = [
        f"{format_seconds(s)} {what}" for what, s in waits.items() if s >= _MIN_SHARE * seconds
    ]
    if notable:
        yield f"those calls also waited {' and '.join(notable)}"


def untimed_bytes(rows: Iterable[Row]) -> int:
    return sum(row["nbytes"] for row in rows if row["reason"] in _NOT_TIMED)


def _moved(rows: Sequence[Row], way: str) -> str | None:
    rows = [row for row in rows if row["direction"].startswith(way)]
    if not rows:
        return None
    total = _sum(rows)
    moved, seconds = f"{format_size(total['nbytes'])} {way}", total["seconds_copying"]
    return f"{moved} in {format_seconds(seconds)} ({format_rate(total)})" if seconds else moved


def format_rate(row: Row) -> str:
    """A copy that was only queued, as one from pinned memory is, has no rate that we could know."""
    if row["reason"] in _NOT_TIMED or not row["seconds_copying"]:
        return "not timed"
    rate = row["nbytes"] / row["seconds_copying"] / 1e9
    return f"{rate:,.{0 if rate >= 99.95 else 1 if rate >= 0.995 else 2}f} GB/s"


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 0.99995 else f"{seconds:,.2f} s"


def _key(row: Row) -> _Key:
    return row["line"], row["caller"], row["library"], row["direction"]


def _sum(rows: list[Row]) -> Row:
    total = rows[0].copy()
    for name in SUMMED:
        total[name] = sum(row[name] for row in rows)  # type: ignore[literal-required]
    unsaved: Counter[tuple[str | None, str | None]] = Counter()
    for row in rows:
        if row["reason"] is not None:
            unsaved[row["reason"], row["remedy"]] += row["nbytes"] - row["bytes_spared"]
    total["reason"], total["remedy"] = max(unsaved, key=unsaved.__getitem__, default=(None, None))
    return total


def _difference(later: Row, earlier: Row) -> Row:
    row = later.copy()
    for name in SUMMED:
        row[name] -= earlier[name]  # type: ignore[literal-required]
    if row["bytes_spared"] == row["nbytes"]:
        row["reason"] = row["remedy"] = None
    return row


def _cells(row: Row) -> tuple[str, ...]:
    place = _place(row["caller"] or row["line"]) if row["line"] else "other lines"
    if row["caller"]:
        place += f", through {_place(row['line'])}"
    return (
        format_seconds(row["seconds_copying"]),
        f"{row['calls']:,}",
        format_size(row["nbytes"]),
        format_rate(row),
        format_size(row["bytes_spared"]),
        f"{row['library']} {row['direction']}",
        place,
    )


def _place(site: str | None) -> str:
    """A line of an installed package starts with that package's name."""
    *installed, inside = re.split(r"[/\\](?:site|dist)-packages[/\\]", site or "")
    return inside if installed else short_site(site)


def _notes(row: Row) -> Iterator[str]:
    if row["reason"]:
        yield f"reason: {row['reason']}"
    if row["remedy"]:
        yield f"remedy: {row['remedy']}"


def _wrap(text: str, first: str, others: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=others,
        break_on_hyphens=False,
    )
