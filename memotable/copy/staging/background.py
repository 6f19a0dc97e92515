"""A copy of pageable memory that the engine's threads make while the calling thread goes on."""

from typing import TYPE_CHECKING

from memotable._native import loader, tuning
from memotable.copy.staging import stager
from memotable.copy.staging.rings import candidates
from memotable.copy.staging.stager import is_small
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.host import Array, native
from memotable.host.image import CopyPlan, Image
from memotable.host.layout import Layout

if TYPE_CHECKING:
    from memotable._native.engine import Task


class BackgroundCopy:
    """One copy on the engine's threads. If it could not be started, `finish` makes it instead.

    Its owner stores it before starting it, and keeps the device's memory until `finish` or `cancel`
    has returned and the stream has been drained. The context must be current.
    """

    def __init__(
        self,
        context: Context,
        host: Array,
        layout: Layout,
        ptr: int,
        stream: Stream,
        upload: bool,
    ) -> None:
        self._context, self._stream = context, stream
        self._host, self._image = host, Image.of(host, layout)
        self._ptr, self._upload = ptr, upload
        self._task: Task | None = None

    @property
    def started(self) -> bool:
        return self._task is not None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self) -> None:
        """Hand the copy to the engine, if it is worth a thread and a ring is free.

        The ring is claimed before the thread starts, so the caller learns at once from `started`
        whether it must make the copy itself.
        """
        image, nbytes, stream = self._image, self._image.nbytes, self._stream.handle
        if self._task or is_small(nbytes) or not (described := native.describe(image)):
            return
        context, driver = self._context, self._context.driver
        choose = tuning.for_upload if self._upload else tuning.for_download
        choices, key = choose(nbytes, image.plain, False), driver.stream_id(stream)
        job = described, [(0, nbytes, False)], self._ptr, stream, key, choices
        keep = self._host, self._stream
        for ring in candidates(driver, nbytes):
            try:
                # No variable may hold the task, or a traceback could keep it running unseen.
                self._task = ring.start(self._upload, job, context.info.handle, keep)
            except loader.engine().DriverError as error:
                raise driver.engine_failure(error) from None
            if self._task:
                return

    def finish(self) -> None:
        """Return when the host's memory has been read or written. An upload is then all queued."""
        context, image = self._context, self._image
        if self._task:
            try:
                self._task.wait()
            except loader.engine().DriverError as error:
                raise context.driver.engine_failure(error) from None
        elif not self._upload:
            stager.fetch(context, image, self._ptr, self._stream)
        elif image.nbytes:
            plan = CopyPlan(image, [(0, image.nbytes)])
            stager.send(context, plan, self._ptr, self._stream)

    def cancel(self) -> None:
        """Stop the copy and wait for its threads. This is safe to repeat."""
        if self._task:
            self._task.cancel()
