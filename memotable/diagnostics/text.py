"""A report as aligned text, at most 100 columns wide."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from memotable.diagnostics import summary
from memotable.diagnostics.summary import Record, count, printable
from memotable.diagnostics.traffic import Row
from memotable.diagnostics.transfers import format_transfers
from memotable.sizes import format_size

_MAX_COLUMNS = 100
_MAX_ROWS = 20
_BAR_COLUMNS = 40
_INDENT = "  "


def render_text(data: Mapping[str, Any]) -> str:
    """The text form of `Report.to_dict()`."""
    sections = _growth(data) if "since" in data else _snapshot(data)
    texts = ("\n".join(line.rstrip() for line in section) for section in sections)
    return "\n\n".join(filter(None, texts))


def _snapshot(data: Record) -> Iterator[Iterable[str]]:
    yield _wrap("memotable report, ", data["created"])
    yield _holder_totals("Who holds device memory", data)
    yield from map(_device, data["devices"])
    yield _caches(data["caches"])
    yield _transfers(data["transfers"])
    yield _overview(data)
    yield _tables(data["tables"])
    yield _entries(data)
    yield _strays(data["strays"])
    yield _waste(data["waste"])


def _growth(data: Record) -> Iterator[Iterable[str]]:
    yield _wrap("memotable report, ", f"changes from {data['since']} to {data['created']}")
    yield _holder_totals("What has grown", data)
    yield from map(_device_change, data["devices"])
    yield _transfers(data["transfers"])


def _holder_totals(title: str, data: Record) -> Iterator[str]:
    yield title
    signed = "since" in data
    shown = list(summary.with_notes(summary.holder_rows(data, _MAX_ROWS)))
    rows = [["size", "arrays"]]
    for row, _, _ in shown:
        arrays = f"{row['arrays']:{'+' * signed},}" if row["arrays"] else "-"
        rows.append([summary.size(row["nbytes"], signed), arrays])
    heading, *leads = _align(rows, ">>")
    yield f"{heading}{_INDENT}holder" if shown else _INDENT + summary.no_holders(data)
    for lead, (row, _, notes) in zip(leads, shown, strict=True):
        yield from _wrap(lead + _INDENT, row["path"])
        for note in notes:
            yield from _wrap(" " * len(lead) + _INDENT * 2, note)
    if data["search"]["ran"]:
        if not data["search"]["complete"]:
            yield from _wrap(_INDENT, f"The search {summary.search_line(data['search'])}.")
        yield from _wrap(_INDENT, summary.remainder_line(data, _MAX_ROWS))


def _device_change(device: Record) -> Iterator[str]:
    change = summary.size(device["used_bytes"], True) if device["used_bytes"] else "no change"
    yield from _wrap("Device ", f"{summary.device_title(device)}, {device['name']}: {change}")
    changes = ((label, device["split"][part]) for part, label in summary.PARTS.items())
    yield from _align([[label, summary.size(n, True)] for label, n in changes if n], "<>")


def _caches(caches: Sequence[Record]) -> Iterator[str]:
    if not caches:
        return
    yield "Libraries' own caches"
    leads = _align([[summary.cache_size(cache)] for cache in caches], ">")
    for lead, cache in zip(leads, caches, strict=True):
        yield from _wrap(lead + _INDENT, f"{cache['name']}, {summary.cache_place(cache)}")
        yield from _wrap(" " * len(lead) + _INDENT * 2, cache["remedy"])


def _transfers(rows: Sequence[Row]) -> Iterator[str]:
    for line in format_transfers(rows).split("\n") if rows else ():
        yield from _wrap("", line)  # That table counts a wide character as one column.


def _overview(data: Record) -> Iterator[str]:
    totals = data["totals"]
    size = {name: format_size(value) for name, value in totals.items() if "bytes" in name}
    yield "Summary"
    for label, line in {
        "cached": f"{size['device_bytes']} in {count(totals['entries'], 'entry', 'entries')}, "
        f"{size['idle_bytes']} idle, peak {size['peak_bytes']}",
        "requests": f"{summary.requests(totals)}, {count(totals['evictions'], 'eviction')}",
        "traffic": f"{size['bytes_saved']} saved, {size['bytes_uploaded']} uploaded, "
        f"{size['bytes_hashed']} hashed",
        "host": summary.process_line(data["process"]),
        "write watch": summary.watch_line(data["watch"]),
        "holder search": summary.search_line(data["search"]),
    }.items():
        yield from _wrap(f"{_INDENT}{label:15}", line)


def _device(device: Record) -> Iterator[str]:
    used = device["used_bytes"]
    yield from _wrap("Device ", f"{summary.device_title(device)}, {device['name']}")
    yield (
        f"{_INDENT}{format_size(used)} used of {format_size(device['total_bytes'])}, "
        f"{format_size(device['free_bytes'])} free; "
        f"{format_size(device['memotable_bytes'])} is memotable's"
    )
    rows = []
    for part, label in summary.PARTS.items():
        if nbytes := device["split"][part]:
            bar = "#" * round(_BAR_COLUMNS * min(nbytes / max(used, 1), 1))
            rows.append([label, format_size(nbytes), summary.share(nbytes, used), bar])
    yield from _align(rows, "<>><")
    parts = summary.outside_parts(device)
    yield from _align([["", format_size(part["nbytes"]), part["name"]] for part in parts], "<><")
    for pool in device["pools"]:
        yield from _wrap(_INDENT, summary.pool_line(pool))
    if contexts := summary.shown_contexts(device):
        rows = [["", "in use", "idle", "detached", "pending"]]
        rows += [
            [summary.context_title(c), *(format_size(c[part]) for part in summary.CONTEXT_PARTS)]
            for c in contexts[:_MAX_ROWS]
        ]
        yield from _align(rows, "<>>>>")
        if len(contexts) > _MAX_ROWS:
            yield f"{_INDENT}and {count(len(contexts) - _MAX_ROWS, 'more context')}"


def _tables(tables: Sequence[Record]) -> Iterator[str]:
    if not tables:
        return
    yield "Tables"
    counters = ("entries", "hits", "misses", "refreshes", "evictions")
    rows = [["name", "validate", "limit", "size", *counters]]
    for table in tables[:_MAX_ROWS]:
        stats = table["stats"]
        row = [table["name"], table["validate"], summary.limit(table)]
        rows.append(
            [*row, format_size(stats["device_bytes"]), *(f"{stats[c]:,}" for c in counters)]
        )
    yield from _align(rows, "<<>>>>>>>")
    if len(tables) > _MAX_ROWS:
        yield f"{_INDENT}and {count(len(tables) - _MAX_ROWS, 'more table')}"


def _entries(data: Record) -> Iterator[str]:
    entries = data["entries"]
    if not entries:
        yield "No entries."
        return
    yield "Entries, largest first"
    shown = entries[:_MAX_ROWS]
    columns: list[tuple[str, str, Callable[[Record], object]]] = [
        ("size", ">", lambda e: format_size(e["nbytes"])),
        ("array", "<", summary.array_type),
        ("state", "<", lambda e: e["state"]),
        ("age", ">", lambda e: summary.duration(e["age_seconds"])),
        ("hits", ">", lambda e: f"{e['hits']:,}"),
        ("check", "<", lambda e: e["validation"]),
    ]
    if len(data["tables"]) > 1:
        columns.append(("table", "<", lambda e: e["table"] or "-"))
    if len(data["devices"]) > 1:
        columns.append(("dev", ">", lambda e: e["device"]))
    columns.append(("uploaded at", "<", lambda e: summary.short_site(e["site"])))
    rows: list[list[object]] = [[title for title, _, _ in columns]]
    rows += [[cell(entry) for _, _, cell in columns] for entry in shown]
    heading, *lines = _align(rows, "".join(side for _, side, _ in columns))
    yield heading
    for entry, line in zip(shown, lines, strict=True):
        yield line
        yield from _held_by(entry)
    yield from _more_rows(entries, "entry", "entries")
    # Few reasons serve many entries, so each is given once.
    for check, reason in dict.fromkeys((e["validation"], e["reason"]) for e in shown):
        if reason:
            yield from _wrap(f"{_INDENT}check {_fit(printable(check), 20)}: ", reason)


def _strays(strays: Sequence[Record]) -> Iterator[str]:
    if not strays:
        return
    yield "Device arrays outside memotable"
    rows = [["size", "array", "library", "device"]]
    rows += [
        [format_size(s["nbytes"]), summary.array_type(s), s["library"], s["device"]]
        for s in strays[:_MAX_ROWS]
    ]
    heading, *lines = _align(rows, "><<>")
    yield heading
    for stray, line in zip(strays, lines, strict=False):
        yield line
        yield from _held_by(stray)
    yield from _more_rows(strays, "array")


def _waste(waste: Sequence[Record]) -> Iterator[str]:
    if not waste:
        return
    yield "Uploads that never hit"
    rows = [["size", "uploads", "cause", "line"]]
    rows += [
        [format_size(w["nbytes"]), f"{w['uploads']:,}", w["cause"], w["site"]]
        for w in waste[:_MAX_ROWS]
    ]
    yield from _align(rows, ">><<")
    yield from _more_rows(waste, "line")


def _held_by(record: Record) -> Iterator[str]:
    for holder in record["holders"]:
        lead = f"{_INDENT * 3}{_fit(printable(holder['of']), 6)} array held by "
        yield from _wrap(lead, summary.holder_path(holder))


def _more_rows(records: Sequence[Record], noun: str, plural: str = "") -> Iterator[str]:
    if line := summary.more_rows_line(records, _MAX_ROWS, noun, plural):
        yield _INDENT + line


def _align(rows: Sequence[Sequence[object]], sides: str) -> Iterator[str]:
    """Lay out a table, shrinking the widest columns to fit. `sides` has "<" or ">" for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for _ in range(sum(widths) + len(_INDENT) * len(widths) - _MAX_COLUMNS):
        widest = max(range(len(widths)), key=lambda i: widths[i] - 4 * (sides[i] == ">"))
        widths[widest] -= 1
    for row in cells:
        line = ""
        for cell, width, side in zip(row, widths, sides, strict=True):
            cell = _fit(cell, width)
            padding = " " * (width - _width(cell))
            line += _INDENT + (padding + cell if side == ">" else cell + padding)
        yield line


def _wrap(lead: str, value: object) -> Iterator[str]:
    """Lines of `lead` and then `value`, whose further lines are indented to where it starts."""
    text, room = printable(value), _MAX_COLUMNS - _width(lead)
    while _width(text) > room:
        line = _prefix(text, room)
        space = line.rfind(" ")
        line = line[: space + 1] if space > len(line) // 2 else line
        yield lead + line
        lead, text = " " * _width(lead), text[len(line) :]
    yield lead + text


def _fit(text: str, width: int) -> str:
    """Shorten text to `width` by cutting its middle, since both ends of a path or a type matter."""
    if _width(text) <= width:
        return text
    head = _prefix(text, (width - 2) // 3)
    return f"{head}..{_prefix(text[::-1], width - 2 - _width(head))[::-1]}"


def _prefix(text: str, width: int) -> str:
    text = text[: max(width, 0)]
    while text and _width(text) > width:
        text = text[:-1]
    return text


def _width(text: str) -> int:
    """Terminal columns. Combining marks count as one, which errs on the narrow side."""
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)
