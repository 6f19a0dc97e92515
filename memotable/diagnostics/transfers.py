"""The transfers by line, as plain rows: their sums, their differences and their text."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from memotable.diagnostics.summary import count, printable, share, short_site
from memotable.diagnostics.traffic import Row
from memotable.sizes import format_size

_WIDTH = 100
_MAX_ROWS = 20
_HEADINGS = "time", "calls", "size", "saved", "copy", "line"
_SIDES = ">>>><"  # The last column takes the room that is left.

_Key = tuple[str | None, str | None, str, str]


def combine(*lists: Iterable[Row]) -> list[Row]:
    """One row for each line and direction of several processes' rows, the slowest first."""
    groups: dict[_Key, list[Row]] = {}
    for rows in lists:
        for row in rows:
            groups.setdefault(_key(row), []).append(row)
    return sorted(map(_sum, groups.values()), key=lambda row: -row["seconds"])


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


def format_transfers(rows: Sequence[Row]) -> str:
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
        for note in _notes(row) if row else ():
            lines += _wrap(note, " " * 6, " " * 8)
    if rest:
        nbytes, seconds = sum(row["nbytes"] for row in rest), sum(row["seconds"] for row in rest)
        lines.append(
            f"  and {count(len(rest), 'more line')}, "
            f"{format_size(nbytes)} and {format_seconds(seconds)} in all"
        )
    return "\n".join(lines)


def describe_time(processes: Sequence[Sequence[Row]], seconds: float, whole: str) -> str:
    """The size and the time of each process's transfers together, as a share of `whole`.

    The share is an estimate, since a copy may wait for a kernel, or end after its call returns.
    """
    sizes = Counter[str]()
    for row in chain.from_iterable(processes):
        sizes[row["direction"]] += row["nbytes"]
    each = [sum(row["seconds"] for row in rows) for rows in processes]
    took = format_seconds(sum(each))
    if len(each) > 1:
        took += f" in all, and {format_seconds(max(each))} in the busiest process"
    return (
        f"({format_size(sizes['upload'])} up, {format_size(sizes['download'])} down) took {took}: "
        f"an estimated {share(round(max(each) * 1e9), round(seconds * 1e9))} "
        f"of the {whole}'s {format_seconds(seconds)}"
    )


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 0.99995 else f"{seconds:,.2f} s"


def _key(row: Row) -> _Key:
    return row["line"], row["caller"], row["library"], row["direction"]


def _sum(rows: list[Row]) -> Row:
    total = rows[0].copy()
    for name in "calls", "hits", "nbytes", "bytes_spared", "seconds":
        total[name] = sum(row[name] for row in rows)
    unsaved: Counter[tuple[str | None, str | None]] = Counter()
    for row in rows:
        if row["reason"] is not None:
            unsaved[row["reason"], row["remedy"]] += row["nbytes"] - row["bytes_spared"]
    total["reason"], total["remedy"] = max(unsaved, key=unsaved.__getitem__, default=(None, None))
    return total


def _difference(later: Row, earlier: Row) -> Row:
    row = later.copy()
    for name in "calls", "hits", "nbytes", "bytes_spared", "seconds":
        row[name] -= earlier[name]
    if row["bytes_spared"] == row["nbytes"]:
        row["reason"] = row["remedy"] = None
    return row


def _cells(row: Row) -> tuple[str, ...]:
    place = short_site(row["caller"] or row["line"]) if row["line"] else "other lines"
    if row["caller"]:
        place += f", through {short_site(row['line'])}"
    return (
        format_seconds(row["seconds"]),
        f"{row['calls']:,}",
        format_size(row["nbytes"]),
        format_size(row["bytes_spared"]),
        f"{row['library']} {row['direction']}",
        place,
    )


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
