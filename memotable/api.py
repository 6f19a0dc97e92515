"""The public `MemoTable`, and the module-level functions."""

from collections.abc import Callable, Sequence
from typing import Any

from memotable import events
from memotable.backends import get_backend, started_default
from memotable.backends.base import Backend, all_backends
from memotable.cache.buffers import DeviceBuffer
from memotable.cache.calls import Answer, ask
from memotable.cache.inserts import insert
from memotable.cache.requests import Want
from memotable.cache.stats import Stats
from memotable.cache.store import Store, open_stores
from memotable.device import reclaim as passes
from memotable.device.device import Cache, Resource
from memotable.device.reclaim import Reclaimed
from memotable.device.release import reaper
from memotable.diagnostics.report import Report, make_report
from memotable.errors import BackendError
from memotable.frameworks.base import DeviceArray
from memotable.host.inputs import as_host_array, find_owner, unmasked
from memotable.host.memory import extent
from memotable.interrupts import ignoring
from memotable.locks import short_lock
from memotable.resources._base import attach, backend_under
from memotable.settings import check_mode, default_limit, default_mode
from memotable.sizes import parse_size

_COPY, _SHARED = Want.COPY, Want.SHARED  # A global is quicker to reach than a member.


class MemoTable:
    """Remembers which host arrays are on the device. It may be used from any thread.

    limit: a cap, for each device, on the entries' bytes. None: what the device can spare.
    validate: how a hit is known to be current: "auto", "digest", "trust" or "paranoid".
    resource: where device memory comes from; see `memotable.resources`.
    backend: "cuda", "emulated" or a backend object. None: the process's default.
    name: what reports and the trace call it.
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
        events.print_trace_if_asked()
        self._store = store = Store(backend, name, validate, resource)
        reaper.finalize(self, store.close, "dead table")
        self.limit = limit

    @property
    def name(self) -> str:
        return self._store.name

    @property
    def backend(self) -> Backend:
        return self._store.backend

    @property
    def xp(self) -> Any:
        """The module whose arrays this table returns: `cupy`, or `numpy` on the emulator."""
        return self.backend.xp

    @property
    def validate(self) -> str:
        return self._store.validate

    @property
    def limit(self) -> int | None:
        """In bytes; a percentage is taken of the current device. Lowering it evicts at once."""
        limit = self._store.limit
        if limit is None:
            return None
        return limit.of(self._store.runtime.current().device.total if limit.relative else 0)

    @limit.setter
    def limit(self, limit: int | str | None) -> None:
        store = self._store
        store.limit = size = None if limit is None else parse_size(limit, "limit")
        store.limit_as_given = None if size is None else str(limit) if size.relative else size.of(0)
        if size is not None and store.lrus:
            store.runtime.sweep()
            for lru in list(store.lrus.values()):
                lru.shrink(size.of(lru.device.total))
            reaper.drain()

    def _ask(
        self, want: Want, a: Any, dtype: Any, order: str | None, stream: Any, validate: str | None
    ) -> Answer:
        store = self._store
        mode = store.validate if validate is None else check_mode(validate)
        context = store.runtime.current()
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
        """Like `cupy.asarray`: a private, writable copy. But `a` crosses the bus only once."""
        return self._ask(_COPY, a, dtype, order, stream, validate)[0]

    def shared(
        self,
        a: Any,
        *,
        dtype: Any = None,
        order: str | None = None,
        stream: Any = None,
        validate: str | None = None,
    ) -> DeviceArray:
        """The entry's own array, meant for reading. A write to it reaches no later result."""
        return self._ask(_SHARED, a, dtype, order, stream, validate)[0]

    def lookup(
        self, a: Any, *, dtype: Any = None, order: str | None = None, stream: Any = None
    ) -> DeviceArray | None:
        """As `shared`, but it never uploads: None if `a` is absent or out of date."""
        return self._ask(Want.LOOKUP, a, dtype, order, stream, None)[0]

    def __contains__(self, a: Any) -> bool:
        return self._ask(Want.PRESENCE, a, None, None, None, None)[0] is not None

    def buffer(
        self,
        a: Any,
        *,
        dtype: Any = None,
        order: str | None = None,
        stream: Any = None,
        validate: str | None = None,
    ) -> DeviceBuffer:
        """As `shared`, but as a `DeviceBuffer`, which can be freed explicitly."""
        store = self._store
        array, mirror, span = self._ask(_SHARED, a, dtype, order, stream, validate)

        def drop() -> None:
            if mirror is not None:
                store.discard_range(mirror, span, "free", overlapping=False)
            reaper.drain()

        context = store.runtime.current()
        return DeviceBuffer(context, context.resolve(stream), array, drop)

    def insert(self, a: Any, device: Any, *, stream: Any = None) -> None:
        """Record that `device` mirrors `a`, as of the work now on `stream`.

        `device` is a device array, or a `cuMemAlloc` pointer, which the table will free. Each hit
        checks it for writes.
        """
        insert(self._store, a, device, stream)

    def discard(self, a: Any) -> None:
        """Forget every entry over `a`'s memory."""
        if self.backend.framework.on_device(a) is not None:
            raise TypeError("discard takes the host array, not a device array")
        host = as_host_array(a := unmasked(a))
        owner, bounds = find_owner(a, host)
        whole = extent(host) == bounds or host is owner or host.flags.owndata
        self._store.discard(owner, extent(host), whole)
        reaper.catch_up()

    def reclaim(
        self,
        *,
        evict: bool = False,
        need: int | str | None = None,
        device: int | None = None,
        caches: bool = False,
    ) -> Reclaimed:
        """Force GC, finish pending frees, and give every library's idle pool memory back.

        `evict=True` also drops all this table's idle entries. `need=size` drops them, oldest
        first, only until the device has that much free. `caches=True` also drops other libraries'
        caches, such as FFT plans and cuBLAS workspaces, which a captured CUDA graph may point into.
        """
        lrus = list(self._store.lrus.values())
        return _reclaim([self.backend], lrus, evict, need, device, caches)

    def stats(self, device: int | None = None) -> Stats:
        """The counters for one device, or summed over all."""
        store = self._store
        ordinal = None if device is None else store.runtime.check_device(device)
        store.runtime.sweep()
        return store.stats(ordinal)

    def report(self, *, holders: bool = True) -> Report:
        """What is on the device, and who keeps it there."""
        return make_report([self.backend], [self._store], holders)

    def clear(self) -> None:
        """Drop every entry. Arrays that were handed out stay valid, and the counters stay."""
        self._store.clear()
        reaper.drain()

    def close(self) -> None:
        """Clear the table for good: requests raise `FreedError` from now on."""
        self._store.close()
        reaper.drain()

    def __enter__(self) -> "MemoTable":
        self._store.check_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __len__(self) -> int:
        self._store.runtime.sweep()
        return sum(lru.counters.entries for lru in list(self._store.lrus.values()))

    def __reduce__(self) -> Any:
        raise TypeError(
            "a MemoTable cannot be pickled, since it holds this process's device memory: make one "
            "in each process, as memotable.default_table() and memotable.dask.Plugin do"
        )

    def __repr__(self) -> str:
        store = self._store
        state = "closed" if store.closed else f"{len(store.entries())} entries"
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
_set_up_default: Callable[[MemoTable], object] = id


def configure_default_table(set_up: Callable[[MemoTable], object]) -> None:
    """Pass each default table to `set_up` before it is used, without making one now."""
    global _set_up_default
    with _making_default:
        _set_up_default = set_up
        if _default is not None:
            set_up(_default)


def default_table() -> MemoTable:
    """The table behind the module-level functions. If it is closed, the next call makes another."""
    global _default
    if _default is None or _default._store.closed:
        with _making_default:
            if _default is None or _default._store.closed:
                _set_up_default(table := table_from_environment("default"))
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
    """`MemoTable.asarray` on the default table."""
    return default_table().asarray(a, dtype, order, stream=stream, validate=validate)


def shared(
    a: Any,
    *,
    dtype: Any = None,
    order: str | None = None,
    stream: Any = None,
    validate: str | None = None,
) -> DeviceArray:
    """`MemoTable.shared` on the default table."""
    return default_table().shared(a, dtype=dtype, order=order, stream=stream, validate=validate)


def lookup(
    a: Any, *, dtype: Any = None, order: str | None = None, stream: Any = None
) -> DeviceArray | None:
    """`MemoTable.lookup` on the default table."""
    return default_table().lookup(a, dtype=dtype, order=order, stream=stream)


def discard(a: Any) -> None:
    """`MemoTable.discard` on the default table."""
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
    runtimes = [backend.runtime for backend in backends]
    result = passes.reclaim(runtimes, only, evict, need, device, caches)
    if need is not None and result.satisfied:  # The caller has the room, and needs no search.
        return result

    def explain() -> list[str]:
        from memotable.diagnostics.leftovers import explain_leftovers

        return explain_leftovers(backends, result.device)

    return passes.explained(result, explain)


def reclaim(
    *,
    evict: bool = False,
    need: int | str | None = None,
    device: int | None = None,
    caches: bool = False,
) -> Reclaimed:
    """`MemoTable.reclaim`, over every table."""
    covered = _backends_in_use()
    result = _reclaim(covered, None, evict, need, device, caches)
    for backend in all_backends():
        if backend not in covered and backend.runtime.contexts:
            passes.tidy(backend.runtime)
    return result


def report(*, holders: bool = True) -> Report:
    """`MemoTable.report`, over every table."""
    return make_report(_backends_in_use(), None, holders)


def report_without_fail() -> Report:
    """As `report`, but it leaves out the devices if there is none, or an error has spoilt one."""
    with ignoring(BackendError):
        return report()
    return make_report([], open_stores(), holders=True)
