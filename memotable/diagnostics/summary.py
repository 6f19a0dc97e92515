"""The wording and arithmetic that the text and HTML forms of a report share."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from memotable.libraries.catalog import ARRAY_LIBRARIES
from memotable.sizes import format_size

Record = Mapping[str, Any]

PARTS = {
    "in_use": "entries in use",
    "idle": "idle entries",
    "detached": "detached arrays",
    "pending": "pending frees",
    "pools": "memotable pools",
    **{f"{name}_pool": str(library.pool_title) for name, library in ARRAY_LIBRARIES.items()},
    "other": "everything else",
}
"""The parts of a device's used memory, memotable's first."""

CONTEXT_PARTS = ("in_use", "idle", "detached", "pending")

_MAX_TEXT_CHARS = 1000
_MAX_OTHER_HOLDERS = _MAX_OUTSIDE_PARTS = 8
_NOTE_BY_PART = {
    "graph": "{} of it is in an autograd graph: keep tensor.detach() or tensor.item() instead",
    "trapped": "{} of it is cached memory that cannot go back, as it lies in one block with these "
    "arrays: drop them, or make them before the large temporaries",
    "idle": "{} of it is in idle entries for these host arrays: reclaim(evict=True) frees that",
}


def printable(value: object) -> str:
    """Text with control, format and unpaired surrogate characters spelled as escapes."""
    text = str(value)
    if len(text) > _MAX_TEXT_CHARS:
        text = f"{text[: _MAX_TEXT_CHARS // 2]}...{text[-_MAX_TEXT_CHARS // 2 :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, scale, unit in ((0.9995, 1e-3, "ms"), (99.5, 1, "s"), (5970, 60, "min")):
        if seconds < limit:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:.0f} d"


def share(part: int, whole: int) -> str:
    if whole <= 0:
        return "-"
    return "<0.1%" if 0 < part < whole / 1000 else f"{part / whole:.1%}"


def requests(stats: Record) -> str:
    return (
        f"{count(stats['hits'], 'hit')}, {count(stats['misses'], 'miss', 'misses')}, "
        f"{count(stats['refreshes'], 'refresh', 'refreshes')}"
    )


def hit_rate(stats: Record) -> str:
    return share(stats["hits"], stats["hits"] + stats["misses"] + stats["refreshes"])


def array_type(record: Record) -> str:
    """For example "float32[1024, 3]"."""
    return f"{record['dtype']}[{', '.join(map(str, record['shape']))}]"


def limit(table: Record) -> str:
    value: int | str | None = table["limit"]
    return format_size(value) if isinstance(value, int) else "none" if value is None else value


def device_title(device: Record) -> str:
    return f"{device['backend']}:{device['device']}"


def context_title(context: Record) -> str:
    return f"context {context['id']}{' (primary)' if context['primary'] else ''}"


def shown_contexts(device: Record) -> Sequence[Record]:
    """The contexts to list: none if the device has only its primary context."""
    contexts: Sequence[Record] = device["contexts"]
    return contexts if len(contexts) > 1 or not all(c["primary"] for c in contexts) else ()


def short_site(site: str | None) -> str:
    """The file's name and its folder, with the line."""
    return "/".join(site.replace("\\", "/").split("/")[-2:]) if site else "-"


def holder_path(holder: Record) -> str:
    remedy = "; reclaim() would free it" if holder["kind"] == "cycle" else ""
    return f"{holder['path']}{remedy}"


def without_traceback(path: str) -> str:
    """A failed call's variable, without the exception that keeps it."""
    return re.sub(r",? in the traceback of .*", "", path)


def size(nbytes: int, signed: bool = False) -> str:
    return f"{'+' * (signed and nbytes > 0)}{format_size(nbytes)}"


def holder_rows(data: Record, shown: int) -> Iterator[tuple[Record, Record]]:
    return zip(data["holders"][:shown], data["holder_details"], strict=False)


def notable_parts(row: Record) -> list[Record]:
    """The member that is most of a holder, and any closure's variable that is a tenth of it."""
    closures = row["path"].count(" in the closure of ")
    return [
        part
        for part in row["parts"]
        if part["nbytes"] * 2 > row["nbytes"]
        or (
            part["nbytes"] * 10 >= row["nbytes"]
            and part["path"].count(" in the closure of ") > closures
        )
    ]


def _holder_facts(row: Record, details: Record) -> Iterator[str]:
    """Where in a holder the memory is, and who else has it."""
    for part in notable_parts(row):
        amount = "all" if part["nbytes"] == row["nbytes"] else format_size(part["nbytes"])
        alone = ", which can be freed alone" * (part["path"] in details["unshared_parts"])
        yield f"{amount} of it is in {part['path']} ({count(part['arrays'], 'array')}){alone}"
    if others := row["also_held_by"]:
        rest = len(others) - _MAX_OTHER_HOLDERS
        names = "; ".join(others[:_MAX_OTHER_HOLDERS]) + f"; and {rest:,} more" * (rest > 0)
        yield f"also held, in whole or in part, by {names}"


def _holder_advice(details: Record) -> Iterator[str]:
    """What a holder keeps besides its own arrays, and how to get the memory back."""
    for part, note in _NOTE_BY_PART.items():
        if (nbytes := details["parts"][part]) > 0:
            # A failed call's graph is no leak, and no change to the call would free it now.
            is_fact = part == "graph" and details["kind"] == "traceback"
            yield (note.partition(":")[0] if is_fact else note).format(format_size(nbytes))
    if details["kind"] == "cycle":
        yield "it is garbage: reclaim() would free it"
    if details["remedy"]:
        yield details["remedy"]


def with_notes(rows: Iterable[tuple[Record, Record]]) -> Iterator[tuple[Record, Record, list[str]]]:
    """Add each holder's notes. A failed call's variables share a remedy, which is given once."""
    given = set()
    for row, details in rows:
        notes = [*_holder_facts(row, details), *_holder_advice(details)]
        yield row, details, [note for note in notes if note not in given]
        if details["kind"] == "traceback":
            given.add(details["remedy"])


def no_holders(data: Record) -> str:
    if not data["search"]["ran"]:
        return "The holder search was not run."
    return "No holder has grown." if "since" in data else "No device array was found."


def remainder_line(data: Record, shown: int) -> str:
    """How much is beyond the first `shown` holders, and how much no holder or pool explains."""
    rest, remainder, signed = data["holders"][shown:], data["remainder"], "since" in data
    number = len(rest) + max(remainder["holders"], 0)
    nbytes = sum(row["nbytes"] for row in rest) + remainder["nbytes"]
    parts = {
        "that is live, but has no holder that Python can see": remainder["unheld_bytes"],
        "outside all pools (contexts, other code, other processes)": remainder["other_bytes"],
    }
    known = ", and ".join(f"{size(n, signed)} {part}" for part, n in parts.items() if n)
    hidden = f"{size(nbytes, signed)} in {count(number, 'more holder')}" if number else "nothing"
    return f"Not shown: {hidden}. Not explained: {known or 'nothing'}."


def pool_line(pool: Record) -> str:
    line = (
        f"{PARTS.get(pool['library'] + '_pool', pool['library'])}: "
        f"{format_size(pool['live_bytes'])} live, {format_size(pool['cached_bytes'])} cached"
    )
    return f"{line}; {pool['remedy']}" if pool["cached_bytes"] and pool["remedy"] else line


def outside_parts(device: Record) -> Sequence[Record]:
    """The largest parts of "everything else", if anything is known of it."""
    parts: Sequence[Record] = device["outside"]
    return parts[:_MAX_OUTSIDE_PARTS] if any(part["kind"] != "unknown" for part in parts) else ()


def cache_size(cache: Record) -> str:
    if cache["nbytes"] is None:
        return "unknown"
    return f"{'about ' * cache['estimated']}{format_size(cache['nbytes'])}"


def cache_place(cache: Record) -> str:
    return "pinned host memory" if cache["device"] is None else f"device {cache['device']}"


def more_rows_line(
    records: Sequence[Record], shown: int, noun: str, plural: str = ""
) -> str | None:
    """A line that sums up the rows beyond the first `shown`, if there are any."""
    rest = records[shown:]
    if not rest:
        return None
    total = format_size(sum(record["nbytes"] for record in rest))
    return f"and {count(len(rest), f'more {noun}', plural and f'more {plural}')}, {total} in all"


def process_line(process: Record) -> str:
    sizes = (format_size(process[f"{name}_bytes"]) for name in ("rss", "pinned", "staging"))
    return "{} resident, {} pinned, {} staging".format(*sizes)


def watch_line(watch: Record) -> str:
    if watch["available"] is None:
        return "not tried yet"
    if watch["available"]:
        return "available"
    return f"unavailable: {watch['cause']}" if watch["cause"] else "unavailable"


def search_line(search: Record) -> str:
    if not search["ran"]:
        return "not run"
    seconds = duration(search["seconds"])
    if search["complete"]:
        return f"complete in {seconds}"
    return f"gave up after {seconds}, so some holders and arrays may be missing"
