"""Gathering a report's facts as plain data. Nothing here counts as a use of an entry."""

import datetime
import heapq
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import psutil

from memotable.cache.entry import Entry
from memotable.cache.stats import Stats, format_site, total
from memotable.cache.store import Store, open_stores
from memotable.copy.staging.pins import pins_of
from memotable.cuda.context import Backend
from memotable.cuda.device import Device
from memotable.detect import reasons
from memotable.detect.registry import registry
from memotable.diagnostics.accounts import describe_devices
from memotable.diagnostics.blame import blame
from memotable.diagnostics.holders import Holder, HolderQuery, SearchResult, Stray, find_holders
from memotable.diagnostics.inventory import Inventory
from memotable.diagnostics.search.allocations import KnownBlock
from memotable.diagnostics.traffic import traffic
from memotable.memory.block import Block, State

SCHEMA = 1
_MAX_SEARCHED_ENTRIES = 20  # Holders are named for this many of the largest entries.

Data = dict[str, Any]


class _EntryRow(NamedTuple):
    """An item of the report's "entries", and what the holder search needs to know of it."""

    data: Data
    host: Callable[[], object]  # A weak reference to the entry's owner.
    lent: Block | None  # The largest block that a device array may still be using.


def gather(backends: list[Backend], only: list[Store] | None, seconds: float | None) -> Data:
    """The data of `Report.to_dict`.

    `only` limits the tables, entries and waste to those stores; the rest covers the process.
    `seconds` is the time that the holder search may take. None skips the search.
    """
    for backend in backends:
        backend.driver.refuse_if_forked()
        backend.sweep()
    all_stores = [store for store in open_stores() if store.backend in backends]
    stores = all_stores if only is None else only
    entries = {store: store.live_entries() for store in (*all_stores, *stores)}
    idle = {
        block: entry
        for some in entries.values()
        for entry in some
        for extent in list(entry.owned)
        if (block := extent.block) and not extent.in_use
    }
    inventory = Inventory()
    devices = [row for backend in backends for row in describe_devices(backend, idle, inventory)]
    all_devices = [device for backend in backends for device in list(backend.devices.values())]
    blocks = [block for device in all_devices for block in list(device.blocks)]
    rows = [row for store in stores for row in _entry_rows(store, entries[store], idle)]
    rows += [_detached_row(b) for b in blocks if b.state is State.DETACHED and b.nbytes]
    rows.sort(key=lambda row: -row.data["nbytes"])
    stats = [store.stats() for store in stores]
    if seconds is None:
        found = SearchResult([], [])
        holders = blame(found, Inventory(), [])
    else:
        claims = _claims(blocks, idle, inventory)
        found = _search(rows[:_MAX_SEARCHED_ENTRIES], claims, inventory, seconds)
        holders = blame(found, inventory, devices)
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
        "history": _time_series({d: d.history for d in all_devices}, "nbytes", "event"),
        "usage": _time_series({d: d.usage for d in all_devices}, "used_bytes"),
        "caches": inventory.rows(),
        **holders,
        "strays": list(map(_stray_row, found.strays)),
        "search": {
            "ran": seconds is not None,
            "complete": found.complete,
            "seconds": found.seconds,
            "in_notebook": found.in_notebook,
        },
    }


def _table(store: Store, stats: Stats) -> Data:
    return {
        "name": store.name,
        "validate": store.validate,
        "limit": store.limit_as_given,
        "stats": stats.to_dict(),
    }


def _entry_rows(store: Store, entries: list[Entry], idle: Collection[Block]) -> Iterator[_EntryRow]:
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
            "age_seconds": round(now - entry.created_at, 3),
            "hits": entry.hits,
            "state": "loading" if None in blocks else "in use" if in_use else "idle",
            "validation": entry.monitor.method,
            "reason": reasons.EXPLANATIONS.get(entry.monitor.reason, entry.monitor.reason),
            "site": format_site(entry.site),
            "holders": [],
        }
        # Whoever inserted an array may still have it, though the entry is idle.
        lent = in_use or [block for block in blocks if block and block.source is not None]
        yield _EntryRow(data, entry.owner, max(lent, key=lambda block: block.nbytes, default=None))


def _detached_row(block: Block) -> _EntryRow:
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
    return _EntryRow(data, lambda: None, block)


def _claims(
    blocks: list[Block], idle: dict[Block, Entry], inventory: Inventory
) -> list[KnownBlock]:
    claims = [
        KnownBlock(block.ptr, block.nbytes, host=idle[block].owner if block in idle else None)
        for block in blocks
        if block.ptr and block.state is not State.FREED
    ]
    certain = (cache for _, _, cache in inventory.caches if not cache.estimated)
    return claims + [KnownBlock(b.start, b.nbytes, True) for cache in certain for b in cache.blocks]


def _search(
    rows: list[_EntryRow], claims: list[KnownBlock], inventory: Inventory, seconds: float
) -> SearchResult:
    """Run the holder search, fill in each row's holders, and correct the inventory's estimates."""
    hosts = [row.host for row in rows]
    pointers = [row.lent.ptr if row.lent else 0 for row in rows]
    found = find_holders(HolderQuery(hosts, pointers, claims, inventory.segments), seconds)
    for row, host, device in zip(rows, found.hosts, found.pointers, strict=True):
        row.data["holders"] = _holder_rows("host", host) + _holder_rows("device", device)
    inventory.correct_estimates(found.held)
    return found


def _stray_row(stray: Stray) -> Data:
    return {
        "library": stray.library,
        "device": stray.device,
        "nbytes": stray.nbytes,
        "shape": stray.shape,
        "dtype": stray.dtype,
        "holders": _holder_rows("device", stray.holder),
    }


def _holder_rows(side: str, holder: Holder | None) -> list[Data]:
    return [] if holder is None else [{"of": side, "kind": holder.kind, "path": holder.path}]


def _waste(stores: list[Store]) -> list[Data]:
    """Uploads that never hit, by call site and cause. A site with only one is left out."""
    uploads: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    uploads_by_site: Counter[str] = Counter()
    for store in stores:
        with store.lock:
            rows = [(key, list(row)) for key, row in list(store.waste.rows.items())]
        for (where, cause), (number, nbytes) in rows:
            site = format_site(where) or "unknown"
            uploads[site, cause] += number
            sizes[site, cause] += nbytes
            uploads_by_site[site] += number
    return [
        {"site": site, "uploads": uploads[site, cause], "nbytes": nbytes, "cause": cause}
        for (site, cause), nbytes in sizes.most_common()
        if uploads_by_site[site] > 1
    ]


def _time_series(logs: dict[Device, Iterable[tuple[Any, ...]]], *keys: str) -> list[Data]:
    """Merge the devices' logs, oldest first. An item is a time and a value for each key."""
    series = [
        [(when, device.ordinal, *values) for when, *values in list(log)]
        for device, log in logs.items()
    ]
    now = time.monotonic()
    return [
        {"seconds": round(when - now, 6), "device": ordinal, **dict(zip(keys, values, strict=True))}
        for when, ordinal, *values in heapq.merge(*series)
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
