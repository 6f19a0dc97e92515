"""Gathering a report's facts as plain data. Nothing here counts as a use of an entry."""

import datetime
import heapq
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import psutil

from memotable.cache.entry import Entry
from memotable.cache.stats import Stats, format_site, total
from memotable.cache.store import Store, open_stores
from memotable.copy.staging.pins import pins_of
from memotable.cuda.context import Backend
from memotable.detect.registry import registry
from memotable.diagnostics.accounts import describe_devices
from memotable.diagnostics.blame import blame
from memotable.diagnostics.holders import Findings, Holder, Question, find_holders
from memotable.diagnostics.inventory import Inventory
from memotable.diagnostics.search.allocations import Claim
from memotable.diagnostics.traffic import traffic
from memotable.memory.block import Block, State

SCHEMA = 1
_SEARCHED = 20  # the largest entries, whose holders are looked for
_REASONS = {
    "private memory": "its memory is private, so the kernel reports each write",
    "small": "it is small, so reading it is as quick as asking the kernel",
    "not yet watched": "a watch is worth its cost only once there has been a hit",
    "trusted": "validate='trust'",
}

Data = dict[str, Any]


class _Row(NamedTuple):
    data: Data
    host: Callable[[], object]  # a weak reference
    lent: Block | None  # if an array over it may be alive


def gather(backends: list[Backend], only: list[Store] | None, seconds: float | None) -> Data:
    """Devices and holders are described whole. Tables, entries and waste are those of `only`.

    `seconds` is the time that the holder search may take. None skips it.
    """
    for backend in backends:
        backend.driver.refuse_if_forked()
        backend.sweep()
    everyone = [store for store in open_stores() if store.backend in backends]
    stores = everyone if only is None else only
    entries = {store: store.live_entries() for store in (*everyone, *stores)}
    idle = {
        block: entry
        for some in entries.values()
        for entry in some
        for extent in list(entry.owned)
        if (block := extent.block) and not extent.in_use
    }
    inventory = Inventory()
    devices = [each for r in backends for each in describe_devices(r, idle, inventory)]
    blocks = [b for r in backends for d in list(r.devices.values()) for b in list(d.blocks)]
    rows = [row for store in stores for row in _entry_rows(store, entries[store], idle)]
    rows += [_detached_row(b) for b in blocks if b.state is State.DETACHED and b.nbytes]
    rows.sort(key=lambda row: -row.data["nbytes"])
    stats = [store.stats() for store in stores]
    if seconds is None:
        searched = _no_search()
    else:
        found = _search(rows[:_SEARCHED], _claims(blocks, idle, inventory), inventory, seconds)
        searched = blame(found, inventory, devices) | _findings(found)
    return {
        "schema": SCHEMA,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "process": _process(backends),
        "watch": _watch(),
        "totals": total(stats).to_dict(),
        "devices": devices,
        "tables": list(map(_table, stores, stats)),
        "entries": [row.data for row in rows],
        "waste": _waste(stores),
        "transfers": traffic.rows(),
        "history": _history(backends),
        "usage": _usage(backends),
        "caches": inventory.rows(),
        **searched,
    }


def _table(store: Store, stats: Stats) -> Data:
    limit = store.limit_as_given
    return {
        "name": store.name,
        "validate": store.validate,
        "limit": limit,
        "stats": stats.to_dict(),
    }


def _entry_rows(store: Store, entries: list[Entry], idle: Collection[Block]) -> Iterator[_Row]:
    now = time.monotonic()
    names: dict[Any, str] = {}  # NumPy takes longer to name a dtype than the rest of a row takes.
    for entry in entries:
        layout, nbytes = entry.layout, entry.nbytes
        blocks = [extent.block for extent in list(entry.owned)]
        in_use = [block for block in blocks if block is not None and block not in idle]
        data = {
            "table": store.name,
            "device": entry.context.device.ordinal,
            "context": entry.context.id,
            "nbytes": nbytes,
            # An entry that holds more than one view is shown as a flat array.
            "shape": layout.shape if nbytes == layout.nbytes else [nbytes // layout.dtype.itemsize],
            "dtype": names.get(layout.dtype) or names.setdefault(layout.dtype, str(layout.dtype)),
            "age_seconds": round(now - entry.born, 3),
            "hits": entry.hits,
            "state": "loading" if None in blocks else "in use" if in_use else "idle",
            "validation": entry.monitor.method,
            "reason": _REASONS.get(entry.monitor.reason, entry.monitor.reason),
            "site": format_site(entry.site),
            "holders": [],
        }
        # Whoever inserted an array may still have it, though the entry is idle.
        lent = in_use or [block for block in blocks if block and block.source is not None]
        yield _Row(data, entry.owner, max(lent, key=lambda block: block.nbytes, default=None))


def _detached_row(block: Block) -> _Row:
    """A private copy, or a shared array whose entry has gone. Only its size is on record."""
    data: Data = {
        "table": None,
        "device": block.context.device.ordinal,
        "context": block.context.id,
        "nbytes": block.nbytes,
        "shape": [block.nbytes],
        "dtype": "bytes",
        "age_seconds": None,
        "hits": 0,
        "state": "detached",
        "validation": "none",
        "reason": "no entry refers to it, so it goes with the last device array over it",
        "site": None,
        "holders": [],
    }
    return _Row(data, lambda: None, block)


def _claims(blocks: list[Block], idle: dict[Block, Entry], inventory: Inventory) -> list[Claim]:
    claims = [
        Claim(block.ptr, block.nbytes, host=idle[block].owner if block in idle else None)
        for block in blocks
        if block.ptr and block.state is not State.FREED
    ]
    certain = (cache for _, _, cache in inventory.caches if not cache.estimated)
    return claims + [Claim(b.start, b.nbytes, True) for cache in certain for b in cache.blocks]


def _search(
    rows: list[_Row], claims: list[Claim], inventory: Inventory, seconds: float
) -> Findings:
    """Add their holders to `rows`, and correct the inventory's estimates."""
    hosts = [row.host for row in rows]
    pointers = [row.lent.ptr if row.lent else 0 for row in rows]
    found = find_holders(Question(hosts, pointers, claims, inventory.segments), seconds)
    for row, host, device in zip(rows, found.hosts, found.pointers, strict=True):
        row.data["holders"] = _held("host", host) + _held("device", device)
    inventory.settle(found.held)
    return found


def _findings(found: Findings) -> Data:
    strays = [
        {
            "library": stray.library,
            "device": stray.device,
            "nbytes": stray.nbytes,
            "shape": stray.shape,
            "dtype": stray.dtype,
            "holders": _held("device", stray.holder),
        }
        for stray in found.strays
    ]
    search = {"ran": True, "complete": found.complete, "seconds": found.seconds}
    return {"strays": strays, "search": search}


def _no_search() -> Data:
    search = {"ran": False, "complete": False, "seconds": 0.0}
    return blame(Findings([], []), Inventory(), []) | {"strays": [], "search": search}


def _held(side: str, holder: Holder | None) -> list[Data]:
    return [] if holder is None else [{"of": side, "kind": holder.kind, "path": holder.path}]


def _waste(stores: list[Store]) -> list[Data]:
    """Only lines that have done it more than once: one upload is what any array costs."""
    lines: dict[tuple[str, str], Data] = {}
    repeats: Counter[str] = Counter()
    for store in stores:
        with store.lock:
            rows = [(key, list(row)) for key, row in list(store.waste.rows.items())]
        for (where, cause), (uploads, nbytes) in rows:
            site = format_site(where) or "unknown"
            blank = {"site": site, "uploads": 0, "nbytes": 0, "cause": cause}
            line = lines.setdefault((site, cause), blank)
            line["uploads"] += uploads
            line["nbytes"] += nbytes
            repeats[site] += uploads
    wasteful = (line for line in lines.values() if repeats[line["site"]] > 1)
    return sorted(wasteful, key=lambda line: -line["nbytes"])


def _history(backends: list[Backend]) -> list[Data]:
    histories = [
        [(when, device.ordinal, nbytes, event) for when, nbytes, event in list(device.history)]
        for backend in backends
        for device in list(backend.devices.values())
    ]
    now = time.monotonic()
    return [
        {"seconds": round(when - now, 6), "device": device, "nbytes": nbytes, "event": event}
        for when, device, nbytes, event in heapq.merge(*histories)
    ]


def _usage(backends: list[Backend]) -> list[Data]:
    readings = [
        [(when, device.ordinal, nbytes) for when, nbytes in list(device.usage)]
        for backend in backends
        for device in list(backend.devices.values())
    ]
    now = time.monotonic()
    return [
        {"seconds": round(when - now, 6), "device": device, "used_bytes": nbytes}
        for when, device, nbytes in heapq.merge(*readings)
    ]


def _process(backends: list[Backend]) -> Data:
    return {
        "rss_bytes": psutil.Process().memory_info().rss,
        "pinned_bytes": sum(pins_of(backend).nbytes for backend in backends),
        "staging_bytes": sum(backend.driver.ring_bytes() for backend in backends),
    }


def _watch() -> Data:
    tried = registry.kernel is not None or registry.cause is not None
    return {"available": registry.kernel is not None if tried else None, "cause": registry.cause}
