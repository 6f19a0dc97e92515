"""What `reclaim` says about the memory that did not come back."""

from collections.abc import Iterator

from memotable.cuda.context import Backend
from memotable.diagnostics import collector, summary
from memotable.diagnostics.gather import gather
from memotable.diagnostics.summary import Record, count, printable
from memotable.sizes import MiB, format_size

_SEARCH_TIMEOUT_S = 2.0
_MAX_HOLDERS = 3
_MIN_NOTABLE_BYTES = MiB
_STILL_CACHED = "the library cannot give that back yet"


def explain_leftovers(backends: list[Backend], device: int, has_cleared_caches: bool) -> list[str]:
    """A line for each of the largest holders, caches and pools, with the call that frees it."""
    with collector.paused():
        data = gather(backends, [], _SEARCH_TIMEOUT_S)
    lines = *_holder_lines(data), *_cache_lines(data, device, has_cleared_caches)
    return list(map(printable, lines))


def _holder_lines(data: Record) -> Iterator[str]:
    rows = summary.holder_rows(data, len(data["holders"]))
    # Caches get their own lines, and `reclaim` has said already what evicting would free.
    largest = [
        (row, details)
        for row, details in rows
        if details["kind"] != "cache"
        and row["nbytes"] - details["parts"]["idle"] >= _MIN_NOTABLE_BYTES
    ]
    for row, details, notes in summary.with_notes(largest[:_MAX_HOLDERS]):
        size, arrays = format_size(row["nbytes"]), count(row["arrays"], "array")
        if not details["remedy"] and details["kind"] != "cycle":
            notes.append(f"let go of {_what_to_drop(row, details)}, and reclaim() again")
        yield f"{size} is held by {row['path']} ({arrays}): {'; '.join(notes) or 'as above'}"
    if len(largest) > _MAX_HOLDERS or not data["search"]["complete"]:
        yield "print(memotable.report()) lists more holders"
    elif (unheld := data["remainder"]["unheld_bytes"]) >= _MIN_NOTABLE_BYTES:
        yield f"{format_size(unheld)} is live, but has no holder that Python can see"


def _what_to_drop(row: Record, details: Record) -> str:
    if row["also_held_by"]:
        is_free = any(p["path"] in details["unshared_parts"] for p in summary.notable_parts(row))
        return "that member, or of all these holders" if is_free else "all of them"
    return "that member or the whole" if summary.notable_parts(row) else "it"


def _cache_lines(data: Record, ordinal: int, has_cleared_caches: bool) -> Iterator[str]:
    for cache in data["caches"]:
        if cache["device"] == ordinal:
            size = "some memory" if cache["nbytes"] is None else summary.cache_size(cache)
            is_spent = has_cleared_caches and cache["remedy"].startswith("reclaim(caches=True)")
            yield f"{size} is in {cache['name']}: {_STILL_CACHED if is_spent else cache['remedy']}"
    for device in data["devices"]:
        for pool in device["pools"] if device["device"] == ordinal else ():
            if pool["cached_bytes"] >= _MIN_NOTABLE_BYTES:
                # `reclaim()` has just run, so advising it would not help.
                is_spent = pool["remedy"].startswith("reclaim()")
                yield summary.pool_line(pool | {"remedy": _STILL_CACHED} if is_spent else pool)
