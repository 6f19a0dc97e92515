"""The public `MemoTable`, and the module-level functions."""

from collections.abc import Callable, Sequence
from typing import Any

from memotable import tracing
from memotable.cache.buffers import DeviceBuffer
from memotable.cache.calls import Answer, ask
from memotable.cache.inserts import insert
from memotable.cache.kinds import COPY, LOOKUP, PRESENCE, SHARED, CallKind
from memotable.cache.stats import Stats
from memotable.cache.store import Store, open_stores
from memotable.concurrency.interrupts import ignoring
from memotable.concurrency.locks import short_lock
from memotable.concurrency.reaper import reaper
from memotable.cuda.backends import get_backend, started_default
from memotable.cuda.context import Backend, all_backends
from memotable.cuda.device import Cache
from memotable.cuda.framework import DeviceArray
from memotable.cuda.resource import Resource
from memotable.diagnostics.report import Report, make_report
from memotable.errors import BackendError
from memotable.host.memory import address_range
from memotable.libraries.inputs import as_host_array, find_owner, unmasked
from memotable.memory import reclaim as passes
from memotable.memory.reclaim import Reclaimed
from memotable.memory.resources.base import attach, backend_under
from memotable.settings import check_mode, default_limit, default_mode
from memotable.sizes import parse_size


class MemoTable:
    """A cache of host arrays on the GPU. It may be used from any thread.

    An entry holds the parts of one host buffer that have been asked for, and serves every view of
    them. A size is a byte count or a string such as "512MiB" or "50%" (of the device). The table
    closes at the end of a `with` block, or when it is collected.

    Args:
        limit: A size that caps the entries' bytes on each device. Private copies do not count. With
            None, idle entries may hold half the device, and must leave a tenth of it free.
        validate: How a hit is known to be current. "auto" uses the cheapest sound check, and
            "digest" only the content. "trust" checks nothing, so call `discard` after writing to
            the host array or a shared one. "paranoid" also reads the device back, and raises
            MemoTableError if a shared array was written.
        resource: Serves all the table's device allocations; see `memotable.resources`. None uses a
            pool for entries, and CuPy's current allocator for private copies.
        backend: "cuda", "emulated" or a backend object. None is the resource's, or the default.
        name: What reports and the trace call the table.

    Raises:
        BackendError: The driver cannot start.
    """

    def __init__(
        self,
        *,
        limit: int | str | None = None,
        validate: str = "auto",
        resource: Resource | None = None,
        backend: Backend | str | None = None,
        name: str | None = None,
    ) -> None:
        check_mode(validate)
        if limit is not None:
            parse_size(limit, "limit")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if resource is not None:
            backend = backend or backend_under(resource)
        backend = get_backend(backend)
        if resource is not None:
            attach(resource, backend)
        tracing.print_trace_if_asked()
        self._store = store = Store(backend, name, validate, resource)
        reaper.finalize(self, store.close, "dead table")
        self.limit = limit

    @property
    def name(self) -> str:
        """What reports and the trace call this table."""
        return self._store.name

    @property
    def backend(self) -> Backend:
        """The backend that this table uses. It has a `name` and `create_stream()`."""
        return self._store.backend

    @property
    def xp(self) -> Any:
        """The module whose arrays this table returns: `cupy`, or `numpy` on the emulator."""
        return self.backend.xp

    @property
    def validate(self) -> str:
        """How hits are checked by default: "auto", "digest", "trust" or "paranoid"."""
        return self._store.validate

    @property
    def limit(self) -> int | None:
        """The cap on the entries' bytes on each device, or None.

        Set it to a byte count, a string such as "512MiB" or "50%", or None. Lowering it evicts idle
        entries at once. A percentage reads back as bytes of the current device.
        """
        limit = self._store.limit
        if limit is None:
            return None
        return limit.of(self._store.backend.current().device.total if limit.relative else 0)

    @limit.setter
    def limit(self, limit: int | str | None) -> None:
        store = self._store
        store.limit = size = None if limit is None else parse_size(limit, "limit")
        store.limit_as_given = None if size is None else str(limit) if size.relative else size.of(0)
        if size is not None and store.lrus:
            store.backend.sweep()
            for lru in list(store.lrus.values()):
                lru.shrink(size.of(lru.device.total))
            reaper.drain()

    def _ask(
        self,
        want: CallKind,
        a: Any,
        dtype: Any,
        order: str | None,
        stream: Any,
        validate: str | None,
    ) -> Answer:
        store = self._store
        mode = store.validate if validate is None else check_mode(validate)
        context = store.backend.current()
        return ask(store, context, want, a, dtype, order, context.resolve(stream), mode)

    def asarray(
        self,
        a: Any,
        dtype: Any = None,
        order: str | None = None,
        *,
        stream: Any = None,
        validate: str | None = None,
    ) -> DeviceArray:
        """Return a private, writable device copy of `a`, uploading only what is not cached.

        The result is the caller's own, as from `cupy.asarray`, and `a` may be changed as soon as
        this returns. What has no room in the entry is uploaded uncached. An upload may wait for
        `stream`, and a hit on memory that `shared` has handed out waits for a check for writes.

        Args:
            a: A host array, in any layout. A device array that needs no conversion is returned.
            dtype: The result's dtype. None keeps `a`'s.
            order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
            stream: The stream or handle that the result is ready on. None is CuPy's current one.
            validate: "auto", "digest", "trust" or "paranoid" for this call. None is the table's.

        Raises:
            OutOfMemoryError: There is no room for the copy.
            UnsupportedArrayError: `a` cannot go to a device, as with an object dtype.
        """
        return self._ask(COPY, a, dtype, order, stream, validate)[0]

    def shared(
        self,
        a: Any,
        *,
        dtype: Any = None,
        order: str | None = None,
        stream: Any = None,
        validate: str | None = None,
    ) -> DeviceArray:
        """Return `a` on the device for reading, uploading only what is not cached.

        The result is a view of the entry, or a copy made on the device if that view would be
        strided, not 256-byte aligned, or a small part of the entry. It keeps its values and memory
        while it lives, even if `a` changes. Results can share memory, so a write to one shows in
        those that exist, but in no later one unless `validate` is "trust".

        An upload may wait for `stream`. A hit on memory that was handed out before waits for the
        streams that have used it, to check it for writes.

        Args:
            a: A host array, in any layout. A device array that needs no conversion is returned.
            dtype: The result's dtype. None keeps `a`'s.
            order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
            stream: The stream or handle that the result is ready on. None is CuPy's current one.
            validate: "auto", "digest", "trust" or "paranoid" for this call. None is the table's.

        Raises:
            OutOfMemoryError: The entry does not fit on the device, or within the limit.
            UnsupportedArrayError: `a` cannot go to a device, as with an object dtype.
        """
        return self._ask(SHARED, a, dtype, order, stream, validate)[0]

    def lookup(
        self, a: Any, *, dtype: Any = None, order: str | None = None, stream: Any = None
    ) -> DeviceArray | None:
        """Return what `shared` would if `a` is cached, and never upload.

        Args:
            a: The host array to look for.
            dtype: The result's dtype. None keeps `a`'s.
            order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
            stream: The stream or handle that the result is ready on. None is CuPy's current one.

        Returns:
            A device array for reading, or None if `a` is absent, has changed, or was written on the
            device.
        """
        return self._ask(LOOKUP, a, dtype, order, stream, None)[0]

    def __contains__(self, a: Any) -> bool:
        """Whether `lookup` would find the host array `a`."""
        return self._ask(PRESENCE, a, None, None, None, None)[0] is not None

    def buffer(
        self,
        a: Any,
        *,
        dtype: Any = None,
        order: str | None = None,
        stream: Any = None,
        validate: str | None = None,
    ) -> DeviceBuffer:
        """Return what `shared` would, as a `DeviceBuffer` that can be freed explicitly.

        Args:
            a: A host array, in any layout. A device array that needs no conversion is returned.
            dtype: The result's dtype. None keeps `a`'s.
            order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
            stream: The stream or handle that the result is ready on. None is CuPy's current one.
            validate: "auto", "digest", "trust" or "paranoid" for this call. None is the table's.

        Raises:
            OutOfMemoryError: The entry does not fit on the device, or within the limit.
        """
        store = self._store
        array, entry, span = self._ask(SHARED, a, dtype, order, stream, validate)

        def drop() -> None:
            if entry is not None:
                store.discard_range(entry, span, "free", overlapping=False)
            reaper.drain()

        context = store.backend.current()
        return DeviceBuffer(context, context.resolve(stream), array, drop)

    def insert(self, a: Any, device: Any, *, stream: Any = None) -> None:
        """Make an entry from device memory that already holds `a`'s values.

        Nothing is uploaded, and the two are not compared. Later hits check the device memory for
        writes, unless `validate` is "trust".

        Args:
            a: The host array.
            device: A contiguous device array with `a`'s shape and dtype, which the table keeps
                alive. Or a `cuMemAlloc` pointer, which the table will free unless this call raises.
            stream: The stream whose queued work fills `device`. None is CuPy's current stream.

        Raises:
            ForeignPointerError: The pointer does not start a `cuMemAlloc` block of the current
                context, or is memotable's already.
            OutOfMemoryError: The table has no room for the entry.
        """
        insert(self._store, a, device, stream)

    def discard(self, a: Any) -> None:
        """Forget all that is cached over `a`'s memory.

        Device arrays that were handed out stay valid.

        Args:
            a: A host array or a view of one. A whole array drops all its entries.
        """
        if self.backend.framework.on_device(a) is not None:
            raise TypeError("discard takes the host array, not a device array")
        host = as_host_array(a := unmasked(a))
        owner, bounds = find_owner(a, host)
        whole = address_range(host) == bounds or host is owner or host.flags.owndata
        self._store.discard(owner, address_range(host), whole)
        reaper.catch_up()

    def reclaim(
        self,
        *,
        evict: bool = False,
        need: int | str | None = None,
        device: int | None = None,
        caches: bool = False,
    ) -> Reclaimed:
        """Give unused device memory back to the driver.

        This forces a garbage collection, waits for pending frees, and trims every library's pools,
        pinned ones too. Only this table's entries are evicted.

        Args:
            evict: Also drop all idle entries.
            need: Drop idle entries, oldest first, until this much is free: bytes, "2GiB" or "50%".
            device: A device's number. None is the current device.
            caches: Also drop other libraries' caches, such as FFT plans and cuBLAS workspaces. A
                captured CUDA graph may point into these.

        Returns:
            What was freed, as a `Reclaimed`. An unmet `need` makes its `satisfied` false, and does
            not raise.
        """
        lrus = list(self._store.lrus.values())
        return _reclaim([self.backend], lrus, evict, need, device, caches)

    def stats(self, device: int | None = None) -> Stats:
        """Return a snapshot of the table's counters. It is cheap enough to poll.

        Args:
            device: A device's number. None sums all devices.
        """
        store = self._store
        ordinal = None if device is None else store.backend.check_device(device)
        store.backend.sweep()
        return store.stats(ordinal)

    def report(self, *, holders: bool = True) -> Report:
        """Return a `Report` of this table's entries, and of who holds device memory.

        Args:
            holders: Search Python's objects for what keeps each array alive, for up to about five
                seconds. False skips the search.
        """
        return make_report([self.backend], [self._store], holders)

    def clear(self) -> None:
        """Drop every entry. Arrays that were handed out stay valid, and the counters stay."""
        self._store.clear()
        reaper.drain()

    def close(self) -> None:
        """Drop every entry for good. Later requests raise `FreedError`.

        Arrays that were handed out stay valid.
        """
        self._store.close()
        reaper.drain()

    def __enter__(self) -> "MemoTable":
        self._store.check_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of entries, on all devices."""
        self._store.backend.sweep()
        return sum(lru.counters.entries for lru in list(self._store.lrus.values()))

    def __reduce__(self) -> Any:
        raise TypeError(
            "a MemoTable cannot be pickled, since it holds this process's device memory: make one "
            "in each process, as memotable.default_table() and memotable.dask.Plugin do"
        )

    def __repr__(self) -> str:
        store = self._store
        state = "closed" if store.closed else f"{len(store.live_entries())} entries"
        return f"<MemoTable {store.name!r} on {self.backend.name}, {state}>"


def store_of(table: MemoTable) -> Store:
    """The table's private side, for the rest of this package."""
    return table._store


def table_from_environment(name: str, limit: int | str | None = None) -> MemoTable:
    """A table with the defaults that MEMOTABLE_LIMIT and MEMOTABLE_VALIDATE set."""
    limit = default_limit() if limit is None else limit
    return MemoTable(limit=limit, validate=default_mode(), name=name)


_default: MemoTable | None = None
_making_default = short_lock()
_default_set_ups: dict[str, Callable[[MemoTable], object]] = {}


def configure_default_table(purpose: str, set_up: Callable[[MemoTable], object]) -> None:
    """Pass each default table to `set_up` before it is used, without making one now.

    This replaces any earlier function for that `purpose`.
    """
    with _making_default:
        _default_set_ups[purpose] = set_up
        if _default is not None:
            set_up(_default)


def default_table() -> MemoTable:
    """Return the table behind `memotable.asarray`, `shared`, `lookup` and `discard`.

    It is made on first use, with the settings in MEMOTABLE_LIMIT and MEMOTABLE_VALIDATE. If it is
    closed, the next call makes another.
    """
    global _default
    if _default is None or _default._store.closed:
        with _making_default:
            if _default is None or _default._store.closed:
                table = table_from_environment("default")
                for set_up in _default_set_ups.values():
                    set_up(table)
                _default = table
    return _default


def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    stream: Any = None,
    validate: str | None = None,
) -> DeviceArray:
    """Return a private, writable device copy of `a`, uploading only what is not cached.

    This is `MemoTable.asarray` on the default table.

    Args:
        a: A host array, in any layout. A device array that needs no conversion is returned.
        dtype: The result's dtype. None keeps `a`'s.
        order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
        stream: The stream or handle that the result is ready on. None is CuPy's current one.
        validate: "auto", "digest", "trust" or "paranoid" for this call. None is the table's.
    """
    return default_table().asarray(a, dtype, order, stream=stream, validate=validate)


def shared(
    a: Any,
    *,
    dtype: Any = None,
    order: str | None = None,
    stream: Any = None,
    validate: str | None = None,
) -> DeviceArray:
    """Return `a` on the device for reading, uploading only what is not cached.

    This is `MemoTable.shared` on the default table. Results can share memory with each other, so
    use `asarray` for an array that you will write to.

    Args:
        a: A host array, in any layout. A device array that needs no conversion is returned.
        dtype: The result's dtype. None keeps `a`'s.
        order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
        stream: The stream or handle that the result is ready on. None is CuPy's current one.
        validate: "auto", "digest", "trust" or "paranoid" for this call. None is the table's.
    """
    return default_table().shared(a, dtype=dtype, order=order, stream=stream, validate=validate)


def lookup(
    a: Any, *, dtype: Any = None, order: str | None = None, stream: Any = None
) -> DeviceArray | None:
    """Return what `shared` would if `a` is cached, and never upload.

    This is `MemoTable.lookup` on the default table.

    Args:
        a: The host array to look for.
        dtype: The result's dtype. None keeps `a`'s.
        order: "C" or "F". None, "K" and "A" keep a NumPy array's Fortran order, or give C.
        stream: The stream or handle that the result is ready on. None is CuPy's current one.

    Returns:
        A device array for reading, or None if `a` is absent, has changed, or was written on the
        device.
    """
    return default_table().lookup(a, dtype=dtype, order=order, stream=stream)


def discard(a: Any) -> None:
    """Forget all that is cached over `a`'s memory.

    This is `MemoTable.discard` on the default table.

    Args:
        a: A host array or a view of one. A whole array drops all its entries.
    """
    default_table().discard(a)


def _backends_in_use() -> list[Backend]:
    """The default backend first, then the others that have tables."""
    used = {store.backend for store in open_stores()}
    others = [b for b in reversed(all_backends()) if b in used and not b.driver.forked]
    if others and not started_default():
        return others
    default = get_backend()
    return [default, *(backend for backend in others if backend is not default)]


def _reclaim(
    backends: list[Backend],
    only: Sequence[Cache] | None,
    evict: bool,
    need: int | str | None,
    device: int | None,
    caches: bool,
) -> Reclaimed:
    result = passes.reclaim(backends, only, evict, need, device, caches)
    if need is not None and result.satisfied:  # The caller has the room, and needs no search.
        return result

    def explain() -> list[str]:
        from memotable.diagnostics.leftovers import explain_leftovers

        return explain_leftovers(backends, result.device, caches)

    return passes.explained(result, explain)


def reclaim(
    *,
    evict: bool = False,
    need: int | str | None = None,
    device: int | None = None,
    caches: bool = False,
) -> Reclaimed:
    """Give unused device memory back to the driver.

    This is `MemoTable.reclaim` over every table. It forces a garbage collection, waits for pending
    frees, and trims every library's pools.

    Args:
        evict: Also drop all idle entries.
        need: Drop idle entries, oldest first, until this much is free: bytes, "2GiB" or "50%".
        device: A device's number. None is the current device.
        caches: Also drop other libraries' caches, such as FFT plans and cuBLAS workspaces. A
            captured CUDA graph may point into these.

    Returns:
        What was freed, as a `Reclaimed`. An unmet `need` makes its `satisfied` false, and does not
        raise.
    """
    covered = _backends_in_use()
    result = _reclaim(covered, None, evict, need, device, caches)
    for backend in all_backends():
        if backend not in covered and backend.contexts:
            passes.trim_pools(backend)
    return result


def report(*, holders: bool = True) -> Report:
    """Return a `Report` of what is on the device, and who keeps it there.

    This is `MemoTable.report` over every table.

    Args:
        holders: Search Python's objects for what keeps each array alive, for up to about five
            seconds. False skips the search.
    """
    return make_report(_backends_in_use(), None, holders)


def report_without_fail() -> Report:
    """As `report`, but it leaves out the devices if there is none, or an error has spoilt one."""
    with ignoring(BackendError):
        return report()
    return make_report([], open_stores(), holders=True)
