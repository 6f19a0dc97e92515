"""`map_chunks`: one chunk is uploaded while another is computed and a third is downloaded."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

from memotable.concurrency.cleanup import warn_from_cleanup
from memotable.concurrency.interrupts import always
from memotable.concurrency.reaper import reaper
from memotable.copy.chunks.block_pool import BlockPool
from memotable.copy.chunks.progress import Progress, reporting
from memotable.copy.chunks.results import ListResults, RowResults
from memotable.copy.chunks.slots import PipelineSlot
from memotable.copy.chunks.source import RowSource
from memotable.cuda.backends import backend_for
from memotable.cuda.context import Backend, Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.cuda.resource import Resource
from memotable.detect.registry import registry
from memotable.errors import BackendError, UnsupportedArrayError
from memotable.libraries.inputs import unmasked
from memotable.memory.resources.base import attach, backend_under
from memotable.memory.resources.sources import default_resource
from memotable.sizes import MiB, parse_size

_DEFAULT_CHUNK_BYTES = 64 * MiB


def map_chunks(
    fn: Callable[[DeviceArray], Any],
    a: Any,
    out: Any = None,
    *,
    chunk: int | str | None = None,
    streams: int = 3,
    collect: bool = False,
    resource: Resource | None = None,
    progress: bool | Progress | None = None,
    backend: Backend | str | None = None,
) -> Any:
    """Run `fn` on device chunks of `a` along axis 0, overlapping upload, compute and download.

    The call first waits for CuPy's current stream, and returns when all results are on the host. If
    `fn` raises, the streams are drained and the error gets a note that names the chunk.

    Args:
        fn: Takes a C-ordered device chunk. Returns as many rows as it got, of any dtype and row
            shape, or None if it worked in place. It must queue its work on CuPy's current stream.
            That work follows the previous call's, so `fn` may carry device arrays along.
        a: A host array. A lazy one, such as an h5py or Zarr array, is read one chunk at a time.
        out: A NumPy array for the results, or None for a new one. It may be `a`, but must not
            overlap it otherwise.
        chunk: A number of rows, or a size as a string such as "16MiB". None is 64 MiB, or less on a
            small device.
        streams: The number of streams that the chunks take turns on.
        collect: Let `fn` return results of any shape, also in tuples, lists or dicts. There can
            then be no `out`.
        resource: Serves the chunk buffers and `fn`'s temporaries. None is memotable's pool.
        progress: True shows a bar on a terminal. A callable gets the rows done and the rows in all.
        backend: "cuda", "emulated" or a backend object. None is the resource's, or the default.

    Returns:
        `out` or a new NumPy array. With `collect`, a list of each chunk's result, with NumPy arrays
        in place of device arrays.

    Raises:
        OutOfMemoryError: A chunk does not fit on the device, or the new array would not fit in RAM.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if collect and out is not None:
        raise ValueError("collect=True returns a list, so there can be no out")
    streams = _count(streams, "streams")
    if backend is None and resource is not None:
        backend = backend_under(resource)
    backend = backend_for(backend, a, out)
    with backend.current() as context, reporting(progress) as report:
        if context.framework.on_device(a) is not None:
            raise UnsupportedArrayError("a is on the device already: call fn on it directly")
        source = RowSource(a, out)
        step = _chunk_rows(context, source, chunk, streams)
        results = ListResults(context) if collect else RowResults(context, source.array, out)
        resource = default_resource(context) if resource is None else attach(resource, backend)
        if len(source.array):
            pipeline = _Pipeline(context, source, step, streams, resource, report)
            with always(lambda: _note_written(out)), always(pipeline.close):
                pipeline.run(fn, results)
    return results.value


def _note_written(out: Any) -> None:
    if out is not None:
        registry.note_written(unmasked(out))


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}")
    return operator.index(value)


def _chunk_rows(context: Context, source: RowSource, chunk: int | str | None, streams: int) -> int:
    if chunk is None:  # Two buffers for each stream take a quarter of the device at most.
        nbytes = min(_DEFAULT_CHUNK_BYTES, context.device.total // (8 * streams))
    elif not isinstance(chunk, str):
        return _count(chunk, "chunk, unless it is a size such as '64MiB',")
    elif not (nbytes := parse_size(chunk, "chunk").of(context.device.total)):
        raise ValueError(f"chunk cannot be empty: {chunk!r}")
    row = math.prod(source.array.shape[1:]) * source.array.itemsize
    return source.align(nbytes // (row or 1) or 1)


class _Pipeline:
    """One run of `map_chunks`.

    Whatever is queued first waits for the latest `fn`'s work. So the calls take effect in order,
    and a block that no array is over can be used again at once, on any slot.
    """

    def __init__(
        self,
        context: Context,
        source: RowSource,
        step: int,
        slots: int,
        resource: Resource,
        report: Progress,
    ) -> None:
        self._context = context
        self._source = source
        self._length = len(source.array)
        self._starts = range(0, self._length, step)
        self._report = report
        self._done = 0
        caller = context.resolve(None)
        context.driver.synchronize_stream(caller.handle)  # `fn` may use what was queued there
        natives = [context.backend.create_stream() for _ in self._starts[:slots]]
        streams = [Stream(native.ptr, native) for native in natives]
        pool = functools.partial(BlockPool, context, resource, streams, caller)
        self._slots = [PipelineSlot(context, stream, pool()) for stream in streams]
        self._downloading: deque[PipelineSlot] = deque()  # The oldest chunk comes first.
        self._temporaries = pool()
        self._computed = context.mark(streams[0].handle)

    def run(self, fn: Callable[[DeviceArray], Any], results: RowResults | ListResults) -> None:
        # The next upload starts before `fn`, which may not return until its kernels have ended.
        count, ahead = len(self._starts), min(len(self._slots) - 1, 1)
        for index in range(-ahead, count):
            if index + ahead < count:
                self._upload(index + ahead)
            if index >= 0:
                self._compute(index, fn, results)
        for index in range(count - len(self._slots), count):
            self._finish(self._slot(index))

    def _slot(self, index: int) -> PipelineSlot:
        return self._slots[index % len(self._slots)]

    def _span(self, index: int) -> tuple[int, int]:
        start = self._starts[index]
        return start, min(start + self._starts.step, self._length)

    def _upload(self, index: int) -> None:
        slot, (start, stop) = self._slot(index), self._span(index)
        if lazy := self._source.is_lazy:
            self._slot(index - 1).finish_upload()  # The read may reuse the memory of its rows.
        rows = self._source.read(start, stop)
        self._finish(slot)
        self._context.driver.wait_event(slot.stream.handle, self._computed)
        self._slot(index - 1).finish_upload()  # Two at once would only delay the earlier one.
        slot.upload(rows, last=stop == self._length, rows_stay_valid=not lazy)

    def _compute(
        self, index: int, fn: Callable[[DeviceArray], Any], results: RowResults | ListResults
    ) -> None:
        driver, framework = self._context.driver, self._context.framework
        temporaries = self._temporaries
        slot, (start, stop) = self._slot(index), self._span(index)
        chunk: DeviceArray | None = slot.take_input()
        try:
            driver.wait_event(slot.stream.handle, self._computed)
            temporaries.begin(slot.stream, last=stop == self._length)
            with framework.use_stream(slot.stream):
                with framework.use_lender(temporaries.lend):
                    result = fn(chunk)
                download = functools.partial(slot.set_aside, temporaries=temporaries)
                results.accept(chunk if result is None else result, start, stop, download)
        except Exception as error:
            where = f"chunk {index} of {len(self._starts)} (rows {start}:{stop})"
            error.add_note(f"memotable.map_chunks was working on {where}")
            raise
        finally:
            chunk = result = None  # or a traceback would keep their memory
        driver.record(self._computed, slot.stream.handle)
        slot.download(stop - start)
        self._downloading.append(slot)
        self._start_downloads()

    def _start_downloads(self) -> None:
        """Only one chunk's downloads run at a time, so that they cannot take all the rings."""
        for slot in self._downloading:
            if slot.start_downloads():
                return

    def _finish(self, slot: PipelineSlot) -> None:
        if rows := slot.rows:
            slot.finish()
            self._downloading.remove(slot)
            self._start_downloads()
            self._done += rows
            self._report(self._done, self._length)

    def close(self) -> None:
        """Stop the copies, drain the streams and free the buffers. This is safe to repeat."""
        _undrained.add(self)
        for slot in self._slots:
            slot.cancel()
        try:
            for slot in self._slots:
                slot.release()
        except BackendError as error:
            warn_from_cleanup(f"map_chunks leaked its buffers, as its streams failed: {error}")
            return
        _undrained.remove(self)
        for pool in (self._temporaries, *(slot.buffers for slot in self._slots)):
            pool.close()
        reaper.drain()


_undrained: set[_Pipeline] = set()  # Kept alive, as their copies may still use host memory.
