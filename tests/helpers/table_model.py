"""A table on an emulator, beside a plain model of what it should do."""

import contextlib
import gc
import inspect
import threading

import numpy as np
from lifetimes import Cycle, allocated, read_later, scribble, squeeze, unchecked_loans
from support import PER_THREAD, pointer, same

import memotable
from memotable.cuda.driver import Driver
from memotable.memory.block import State
from memotable.resources import CachingResource, DriverResource, PoolResource
from memotable.testing import EmulatedBackend

LIMIT = 40_000  # times the scale
TICKS = 16  # A range of rows is given in this many parts of its array.
RESOURCES = {
    "default": lambda backend: None,
    "gives way": lambda backend: None,
    "driver": DriverResource,
    "pool": PoolResource,
    "caching": lambda backend: CachingResource(DriverResource(backend)),
}
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "half": lambda a: a[: len(a) // 2],
    "reversed": lambda a: a[::-1, ::2],
    "flipped": lambda a: a[::-1],
    "column": lambda a: a[:, 3],
    "odd bytes": lambda a: a.ravel().view("u1")[1:-3],
    "swapped": lambda a: a.view(">i4"),
    "broadcast": lambda a: np.broadcast_to(a, (2, *a.shape)),
}
STREAMS = ("default", "first", "second", "handle", "per-thread")
PLACES = ("device 0", "device 1", "own context")


class Faults:
    """Fails one of the calls that memotable makes to a backend, by its number."""

    def __init__(self, driver):
        self.calls, self.fail_at, self.error, self.failed = 0, None, None, None
        self.history = []  # The names of the calls.
        self._armed = threading.local()
        for name in Driver.__abstractmethods__ - {"is_alive"}:  # which cannot fail
            setattr(driver, name, self._wrap(name, getattr(driver, name)))

    @contextlib.contextmanager
    def armed(self, on=True):
        before, self._armed.on = getattr(self._armed, "on", False), on
        try:
            yield
        finally:
            self._armed.on = before

    def _wrap(self, name, method):
        def call(*arguments):
            if not getattr(self._armed, "on", False):
                return method(*arguments)
            self.calls += 1
            self.history.append(name)
            with self.armed(False):
                if self.calls != self.fail_at:
                    return method(*arguments)
                self.failed = name
                raise self.error(f"injected into {name}")

        return call


class Model:
    """Its methods take small numbers and names, and are valid in any order."""

    def __init__(self, resource="default", validate="auto", scale=1):
        """At a scale of 64, arrays are large enough to be watched."""
        self.scale = scale
        self.emulator = emulator = EmulatedBackend(memory=scale * 2**23, devices=2)
        self.faults = Faults(emulator.driver)
        self.table = memotable.MemoTable(
            backend=emulator,
            limit=LIMIT * scale,
            validate=validate,
            resource=RESOURCES[resource](emulator),
        )
        self.table._store.gives_way = resource == "gives way"
        self.contexts, self.streams = {}, {}
        for place in PLACES:
            self._open(place)
        self.place = PLACES[0]
        self.hosts = [self._new_host(n) for n in range(4)]
        self.results = []  # (array or buffer, its values, place)
        self.answers = self.writes = 0
        self.spoiled = False  # Some entry may hold a write that no call has found yet.

    def _new_host(self, n):
        return np.arange((400 * (n + 1) + 1000) * self.scale, dtype=np.int32).reshape(-1, 20).copy()

    def _open(self, place):
        emulator = self.emulator
        if place == "own context":
            self.contexts[place] = emulator.create_context()
        else:
            with emulator.use_device(PLACES.index(place)) as self.contexts[place]:
                pass
        with emulator.use_context(self.contexts[place]):
            self.streams[place] = emulator.create_stream(), emulator.create_stream()

    def _stream(self, name):
        first, second = self.streams[self.place]
        return dict(zip(STREAMS, (None, first, second, first.ptr, PER_THREAD), strict=True))[name]

    def _call(self, method, *arguments, **options):
        """A table call. None if it failed, as it may for lack of room or by an injected fault."""
        emulator, failed = self.emulator, self.faults.failed
        with emulator.use_context(self.contexts[self.place]):
            before = list(emulator.driver._thread.contexts), emulator.driver._thread.relaxed
            try:
                with self.faults.armed():
                    return method(*arguments, **options)
            except memotable.OutOfMemoryError:
                tight = self.table.limit < LIMIT * self.scale
                assert self.results or tight, "nothing is in use, so there must be room"
            except (memotable.BackendError, MemoryError, KeyboardInterrupt):
                if self.faults.failed == failed:
                    raise
            finally:
                assert (emulator.driver._thread.contexts, emulator.driver._thread.relaxed) == before
        return None

    def _rows(self, index, rows):
        a = self.hosts[index]
        start, stop = sorted(len(a) * tick // TICKS for tick in rows)
        return a[min(start, len(a) - 2) : max(stop, start + 2)]

    def request(self, how, index, view, stream, keep, rows=(0, TICKS), dtype=None):
        a, uploaded = VIEWS[view](self._rows(index, rows)), self.table._store.stats().bytes_uploaded
        if how != "asarray" and np.asarray(a, dtype).nbytes > LIMIT * self.scale:
            return
        result = self._call(getattr(self.table, how), a, dtype=dtype, stream=self._stream(stream))
        a = np.asarray(a, dtype)
        if result is None:
            return
        if how == "lookup":
            assert self.table.stats().bytes_uploaded == uploaded
        self.answers += 1
        same(getattr(result, "array", result), a)
        if keep:
            self.results.append((result, a.copy(), self.place))

    def insert(self, index, keep=False):
        a = self.hosts[index]
        if (copy := self._call(memotable.upload, a, backend=self.emulator)) is not None:
            self._call(self.table.insert, a, copy)
            if keep:
                self.results.append((copy, a.copy(), self.place))

    def spoil(self, number, position):
        """Write to a result. Only the arrays that are over that very byte may change."""
        if not self.results:
            return
        arrays = [getattr(result, "array", result) for result, *_ in self.results]
        target = arrays[number := number % len(arrays)]
        offset = position * self.scale * 7 % target.nbytes
        with self.emulator.use_context(self.contexts[self.results[number][2]]):
            scribble(self.emulator, target, offset)
        for array, (_, values, _) in zip(arrays, self.results, strict=True):
            if 0 <= pointer(target) + offset - pointer(array) < array.nbytes:
                values[...] = array
        self.spoiled = True

    def request_and_spoil(self, how, index, view, stream, position, **options):
        """The same request follows at once, as it seldom would by chance."""
        self.request(how, index, view, stream, True, **options)
        self.spoil(-1, position)
        self.request(how, index, view, stream, False, **options)

    def _without_waits(self):
        """For steps that hold a stream. With no write left to find, loans need no check."""
        if self.spoiled:
            self.table.clear()
            self.spoiled = False
        return unchecked_loans()

    def write(self, index, position):
        self.writes += 1
        self.hosts[index].flat[position * self.scale] = -self.writes

    def replace_host(self, index, in_cycle):
        if in_cycle:
            Cycle(self.hosts[index])
        self.hosts[index] = None
        self.hosts[index] = self._new_host(index)  # likely at the same id and address
        self.write(index, 0)

    def drop_result(self, number, in_cycle):
        if self.results:
            result = self.results.pop(number % len(self.results))[0]
            if in_cycle:
                Cycle(result)
            elif isinstance(result, memotable.DeviceBuffer):
                self._call(result.free)

    def set_limit(self, share):
        self._call(setattr, self.table, "limit", int(LIMIT * self.scale * share))

    def discard(self, index, rows=(0, TICKS)):
        self._call(self.table.discard, self._rows(index, rows))

    def reclaim(self, evict):
        self._call(self.table.reclaim, evict=evict)

    def squeeze(self):
        """Another library takes all that gives way. Nothing tells the table."""
        with self.emulator.use_context(self.contexts[self.place]):
            squeeze(self.emulator)

    def crowd(self):
        """Another process fills the device, and the daemon has a look."""
        emulator, store = self.emulator, self.table._store
        with emulator.use_context(self.contexts[self.place]):
            ptr = emulator.driver.malloc(emulator.mem_info()[0])
            if (giving_way := store.giving_way(emulator.current())) is not None:
                self._call(emulator.driver.call_relaxed, giving_way.look)
            emulator.driver.free(ptr)

    def lose_and_request(self, *request, **options):
        """No check comes between these, so it is the request that finds the loss."""
        self.request(*request, **options)
        self.squeeze()
        self.request(*request, **options)

    def collect(self):
        gc.collect()

    def move(self, place):
        self.place = place

    def destroy(self, place):
        self.results = [result for result in self.results if result[2] != place]
        self.emulator.destroy_context(self.contexts[place])
        self._open(place)

    def slow_reader(self, index, stream, other):
        """While a reader is queued, its array is dropped and the entry changed and discarded."""
        emulator, a, on = self.emulator, self.hosts[index], self._stream(stream)
        expected, seen = a.copy(), np.zeros_like(a)
        unchecked = self._without_waits()
        with emulator.use_context(self.contexts[self.place]), emulator.hold(on), unchecked:
            if (d := self._call(self.table.shared, a, stream=on)) is None:
                return
            self.answers += 1
            read_later(emulator, on or 0, d, seen)
            del d
            self.write(index, 1)
            self.answers += self._call(self.table.shared, a, stream=self._stream(other)) is not None
            self.discard(index)
        assert np.array_equal(seen, expected)

    def slow_copy(self, index, stream, other):
        """While a copy is queued, its entry is squeezed, refreshed and discarded."""
        emulator, a, on = self.emulator, self.hosts[index], self._stream(stream)
        unchecked = self._without_waits()
        for _ in range(2):  # A read-back would wait for the held stream, so it is done now.
            self.answers += self._call(self.table.asarray, a) is not None
        before = a.copy()
        with emulator.use_context(self.contexts[self.place]), emulator.hold(on), unchecked:
            old = self._call(self.table.asarray, a, stream=on)
            self.squeeze()
            self.write(index, 2)
            new = self._call(self.table.asarray, a, stream=self._stream(other))
            self.discard(index)
        self.answers += (old is not None) + (new is not None)
        if old is not None:
            same(old, before)
        if new is not None:
            same(new, a)

    def slow_refresh(self, index, stream, rows):
        """While a refresh is queued, the result that it copies from is dropped."""
        emulator, a, on = self.emulator, self._rows(index, rows), self._stream(stream)
        unchecked = self._without_waits()
        old = self._call(self.table.shared, a)
        self.answers += old is not None
        self.writes += 1
        a[len(a) // 2, 0] = -self.writes
        with emulator.use_context(self.contexts[self.place]):
            # A read-back would wait for the held stream, so it is done now.
            self._call(self.table.lookup, a)
            with emulator.hold(on), unchecked:
                new = self._call(self.table.shared, a, stream=on)
                self.answers += new is not None
                del old
                self.table.stats()
        if new is not None:
            same(new, a)

    def check(self):
        table, emulator = self.table, self.emulator
        for result, values, _ in self.results:
            same(getattr(result, "array", result), values)
        stats = table.stats()
        assert stats.entries == len(table) == len(table._store.live_entries())
        for ordinal, device in emulator.devices.items():
            blocks, mine = list(device.blocks), table.stats(ordinal)
            kept = [block.nbytes for block in blocks if block.state is State.KEPT]
            assert mine.entries <= len(kept)
            assert mine.device_bytes == sum(kept)
            assert 0 <= mine.idle_bytes <= mine.device_bytes == device.entry_bytes
            assert mine.peak_bytes <= LIMIT * self.scale
            if not self.faults.failed and not isinstance(table._store.resource, CachingResource):
                assert sum(b.nbytes for b in blocks if b.resource) == allocated(emulator, ordinal)
        if not self.faults.failed:
            assert stats.hits + stats.misses + stats.refreshes == self.answers
        assert emulator.errors == []

    def finish(self):
        """Drop everything, and return the bytes that the emulator has not had back."""
        self.results.clear()
        self.hosts.clear()
        self.faults.fail_at = None
        for device in (0, 1):
            self.table.reclaim(device=device)
        assert (len(self.table), self.table.stats().device_bytes) == (0, 0)
        self.table.close()
        devices = self.emulator.devices.values()
        assert self.faults.failed or not any(device.blocks for device in devices)
        assert self.emulator.errors == []  # so none was freed twice
        return allocated(self.emulator, 0) + allocated(self.emulator, 1)


STEPS = [
    name
    for name, _ in inspect.getmembers(Model, inspect.isfunction)
    if name[0] != "_" and name not in ("check", "finish")
]
