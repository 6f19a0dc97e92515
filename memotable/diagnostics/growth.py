"""What has grown between two reports, worked out from their plain data."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from memotable.diagnostics import transfers
from memotable.diagnostics.summary import Record


def growth(later: Record, earlier: Record) -> dict[str, Any]:
    """The data of `Report.since`. A key means what it does in a report, but as a difference."""
    if "since" in later or "since" in earlier:
        raise ValueError("since() compares two reports, and not the result of another since()")
    if earlier["created"] > later["created"]:
        raise ValueError("the argument is the later report: write later.since(earlier)")
    searches = later["search"], earlier["search"]
    search = {
        "ran": all(each["ran"] for each in searches),
        "complete": all(each["complete"] for each in searches),
        "seconds": max(each["seconds"] for each in searches),
    }
    grown = list(_grown_holders(later, earlier)) if search["ran"] else []
    grown.sort(key=lambda pair: -pair[0]["nbytes"])
    return {
        "schema": later["schema"],
        "created": later["created"],
        "since": earlier["created"],
        "holders": [row for row, _ in grown],
        "holder_details": [details for _, details in grown],
        "remainder": _difference(later["remainder"], earlier["remainder"]),
        "devices": list(_device_changes(later, earlier)),
        "process": _difference(later["process"], earlier["process"]),
        "transfers": transfers.since(later["transfers"], earlier["transfers"]),
        "search": search,
    }


def _difference(later: Record, earlier: Record) -> dict[str, int]:
    return {name: value - earlier.get(name, 0) for name, value in later.items()}


def _grown_holders(later: Record, earlier: Record) -> Iterator[tuple[Record, Record]]:
    before: dict[str, Counter[str]] = {row["path"]: Counter() for row in later["holders"]}
    for row, details in zip(earlier["holders"], earlier["holder_details"], strict=True):
        # A container that has grown is one row, where its few items may have had their own.
        path = row["path"]
        if path not in before:
            path = max((p for p in before if _is_prefix(p, row["path"])), key=len, default=path)
        if path in before:
            before[path].update(details["parts"], nbytes=row["nbytes"], arrays=row["arrays"])
    earlier_rows = {row["path"]: row for row in earlier["holders"]}
    for row, details in zip(later["holders"], later["holder_details"], strict=True):
        old = before[row["path"]]
        if row["nbytes"] > old["nbytes"]:
            change = {name: row[name] - old[name] for name in ("nbytes", "arrays")}
            change["parts"] = _grown_parts(row, earlier_rows.get(row["path"]), change["nbytes"])
            yield row | change, details | {"parts": _difference(details["parts"], old)}


def _grown_parts(row: Record, old_row: Record | None, limit: int) -> list[Record]:
    """The members that grew. One that was not listed before counts as new if it stands out."""
    old = {part["path"]: part for part in old_row["parts"]} if old_row else {}
    sizes = [part["nbytes"] for part in old.values()]
    unlisted = old_row["nbytes"] - sum(sizes) if old_row else 0
    largest_unlisted = min([unlisted, *sizes])
    grown = []
    for part in row["parts"]:
        if before := old.get(part["path"]):
            grown.append(part | {name: part[name] - before[name] for name in ("nbytes", "arrays")})
        elif largest_unlisted < part["nbytes"]:
            grown.append(part)
    grown = [part | {"nbytes": min(part["nbytes"], limit)} for part in grown if part["nbytes"] > 0]
    return sorted(grown, key=lambda part: -part["nbytes"])


def _is_prefix(outer: str, inner: str) -> bool:
    """Whether `inner` is `outer` with more steps, as "x[0] in f()" is "x in f()"."""
    expression, _, place = outer.partition(" in ")
    return inner.startswith((f"{expression}.", f"{expression}[")) and inner.endswith(place)


def _device_changes(later: Record, earlier: Record) -> Iterator[Record]:
    before = {(device["backend"], device["device"]): device for device in earlier["devices"]}
    for device in later["devices"]:
        old = before.get((device["backend"], device["device"]), {})
        yield {
            **{name: device[name] for name in ("backend", "device", "name")},
            "used_bytes": device["used_bytes"] - old.get("used_bytes", 0),
            "split": _difference(device["split"], old.get("split", {})),
        }
