"""The report's totals by holder, and the bytes that nothing explains."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from memotable.diagnostics.holders import SearchResult
from memotable.diagnostics.inventory import Inventory
from memotable.diagnostics.remedies import remedy_for
from memotable.diagnostics.summary import Record

_Row = tuple[dict[str, Any], dict[str, Any]]  # An item of "holders", and of "holder_details".


def blame(found: SearchResult, inventory: Inventory, devices: Sequence[Record]) -> dict[str, Any]:
    """The report's "holders", "holder_details" and "remainder"."""
    rows = sorted([*_array_rows(found), *_cache_rows(inventory)], key=lambda row: -row[0]["nbytes"])
    totals = [row.total for row in found.rows] + found.unnamed
    # Idle entries and cached memory are explained whether or not they have a holder.
    held = sum(total.nbytes - total.idle - total.trapped for total in totals)
    held += sum(row["nbytes"] for row, details in rows if details["kind"] == "cache")
    live = sum(pool["live_bytes"] for device in devices for pool in device["pools"])
    live += sum(device["split"][part] for device in devices for part in ("in_use", "detached"))
    other = sum(device["split"]["other"] for device in devices)
    return {
        "holders": [row for row, _ in rows],
        "holder_details": [details for _, details in rows],
        "remainder": {
            "holders": len(found.unnamed),
            "nbytes": sum(total.nbytes for total in found.unnamed),
            "unheld_bytes": max(live - held, 0),
            # Arrays from an allocator that gives no figures, such as RMM, count under "other".
            "other_bytes": max(other - max(held - live, 0), 0),
        },
    }


def _array_rows(found: SearchResult) -> Iterator[_Row]:
    for row in found.rows:
        total, kind = row.total, row.largest.kind
        members = [_sized(*part) for part in row.contents.parts]
        parts = {"graph": total.graph, "trapped": total.trapped, "idle": total.idle}
        remedy = remedy_for(kind, row.path, row.contents.also_held_by, found.in_notebook)
        yield (
            _sized(row.path, total.nbytes, total.arrays)
            | {"parts": members, "also_held_by": row.contents.also_held_by},
            {
                "kind": kind,
                "example": row.largest.path,
                "parts": parts,
                "remedy": remedy,
                "unshared_parts": row.contents.unshared_parts,
                "containers": row.contents.containers,
            },
        )


def _sized(path: str, nbytes: int, arrays: int) -> dict[str, Any]:
    return {"path": path, "nbytes": nbytes, "arrays": arrays}


def _cache_rows(inventory: Inventory) -> Iterator[_Row]:
    """A row for each library cache that consists of live blocks, summed over the devices."""
    sizes: Counter[tuple[str, str]] = Counter()
    for _, _, cache in inventory.caches:
        if cache.blocks:
            sizes[cache.name + " (estimated)" * cache.estimated, cache.remedy] += cache.nbytes or 0
    for (name, remedy), nbytes in sizes.items():
        parts = {"graph": 0, "trapped": 0, "idle": 0}
        yield (
            _sized(name, nbytes, 0) | {"parts": [], "also_held_by": []},
            {
                "kind": "cache",
                "example": None,
                "parts": parts,
                "remedy": remedy,
                "unshared_parts": [],
                "containers": {},
            },
        )
