"""One stream of a pipeline, with the buffers and the copies of the chunk that is on it."""

import math
from typing import Any

import numpy as np

from memotable.copy.arguments import as_native, assign, check_device
from memotable.copy.chunks.block_pool import BlockPool
from memotable.copy.staging.background import BackgroundCopy
from memotable.copy.staging.direct import queue_pinned
from memotable.copy.staging.pins import PinnedRef, pins_of
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.cuda.framework import DeviceArray
from memotable.host import Array
from memotable.host.layout import Layout, target_dtype
from memotable.host.memory import address_range

# A download holds its ring while it waits for `fn`'s work, and uploads need the other rings.
_MAX_DOWNLOADS = 2


class PipelineSlot:
    """A chunk goes through `upload`, `fn`, `set_aside`, `download` and `finish`."""

    def __init__(self, context: Context, stream: Stream, buffers: BlockPool) -> None:
        self.stream = stream
        self.buffers = buffers
        self.rows = 0  # of the chunk, once `download` has been called
        self._context = context
        self._input: list[DeviceArray] = []
        self._outputs: list[tuple[int, Array, Layout]] = []
        # All that the chunk's copies need until `finish`.
        self._keep: list[object] = []
        self._pins: list[PinnedRef] = []
        # Staging is the host's work, and `fn` may block its own thread, as CuPy's sort does.
        self._upload: BackgroundCopy | None = None
        self._downloads: list[BackgroundCopy] = []

    def upload(self, rows: Array, last: bool, rows_stay_valid: bool) -> None:
        """Start a chunk's upload.

        Without `rows_stay_valid`, the rows may be overwritten once `finish_upload` has returned.
        """
        self.buffers.begin(self.stream, last)
        layout = Layout(rows, target_dtype(rows, None), "C")
        array, ptr = self._buffer(layout.shape, layout.dtype)
        self._input.append(array)
        if not (rows_stay_valid and self._queue_if_pinned(layout, rows, ptr, upload=True)):
            self._upload = self._copy(layout, rows, ptr, upload=True)
            self._upload.start()
            if not self._upload.started:
                self.finish_upload()

    def finish_upload(self) -> None:
        if self._upload is not None:
            self._upload.finish()
            self._upload = None

    def take_input(self) -> DeviceArray:
        """The chunk, once all of its upload is queued."""
        self.finish_upload()
        return self._input.pop()

    def set_aside(self, result: DeviceArray, host: Array, temporaries: BlockPool) -> None:
        """Copy `result` on the device, since the next `fn` may write it during the download."""
        view = self._context.framework.inspect(result)
        if not result.nbytes:
            return
        check_device(self._context, view, "fn's result")
        source = as_native(result)
        copy, ptr = self._buffer(source.shape, source.dtype)
        self._keep.append(copy if temporaries.holds(view.ptr) else (copy, result))
        assign(self._context, copy, source, self.stream)
        self._outputs.append((ptr, host, Layout(host, result.dtype, "C")))

    def download(self, rows: int) -> None:
        outputs, self._outputs, self.rows = self._outputs, [], rows
        for ptr, host, layout in outputs:
            if not self._queue_if_pinned(layout, host, ptr, upload=False):
                self._downloads.append(self._copy(layout, host, ptr, upload=False))

    def start_downloads(self) -> bool:
        """Start the downloads that can run in the background, and return whether any is running."""
        running = sum(copy.running for copy in self._downloads)
        for copy in self._downloads:
            if running < _MAX_DOWNLOADS and not copy.started:
                copy.start()
                running += copy.started
        return running > 0

    def finish(self) -> None:
        """Wait for the chunk, and let go of it. If a wait fails, all is kept."""
        for copy in self._downloads:
            copy.finish()
        self.release()

    def cancel(self) -> None:
        for copy in filter(None, (self._upload, *self._downloads)):
            copy.cancel()

    def release(self) -> None:
        """Drain the stream and let go of the chunk, whose copies are finished or cancelled."""
        self._context.driver.synchronize_stream(self.stream.handle)
        self._input, self._outputs, self._keep, self.rows = [], [], [], 0
        self._upload, self._downloads = None, []
        for pin in self._pins:
            pin.release()
        self._pins = []

    def _buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[DeviceArray, int]:
        ptr, lease = self.buffers.lend(math.prod(shape) * dtype.itemsize)
        context = self._context
        return context.framework.wrap(ptr, shape, dtype, "C", lease, context.info.device, True), ptr

    def _queue_if_pinned(self, layout: Layout, host: Array, ptr: int, upload: bool) -> bool:
        if not layout.plain:
            return False
        if (pin := pins_of(self._context.backend).borrow(address_range(host))) is None:
            return False
        self._pins.append(pin)
        self._keep.append(host)
        queue_pinned(self._context, pin.parts, ptr, self.stream.handle, upload)
        return True

    def _copy(self, layout: Layout, host: Array, ptr: int, upload: bool) -> BackgroundCopy:
        return BackgroundCopy(self._context, host, layout, ptr, self.stream, upload)
