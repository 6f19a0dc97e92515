"""A copy in flight."""

import weakref
from collections.abc import Callable

from memotable.concurrency.cleanup import leaked
from memotable.concurrency.interrupts import reraise_interrupt
from memotable.concurrency.locks import Rank, ranked_lock
from memotable.concurrency.reaper import reaper
from memotable.copy.staging.pins import PinnedRef
from memotable.cuda.context import Context
from memotable.cuda.driver import Stream
from memotable.errors import BackendError
from memotable.host import Array, Span
from memotable.host.memory import address_range, overlap
from memotable.libraries.inputs import keep_memory


class _Box(list[object]):
    """A list that takes weak references."""


class PendingCopy:
    """Keeps both sides of a queued copy alive and pinned. The reaper keeps this alive in turn."""

    def __init__(
        self,
        context: Context,
        stream: Stream,
        keep: object,
        host: Array | None = None,
        pin: PinnedRef | None = None,
        on_complete: Callable[[], object] | None = None,
    ) -> None:
        self.context = context
        self.error: Exception | None = None
        self.is_finished = False
        # NumPy refuses to resize an array that is referred to. So the host array is kept in a box,
        # which `settle` empties as soon as the copy has ended, without waiting for the reaper.
        box = _Box([] if host is None else [host, keep_memory(host)])
        self._box = weakref.ref(box)
        self._keep: object = keep, stream, on_complete, box
        self._span = (0, 0) if host is None else address_range(host)
        self._pin = pin
        self._on_complete = on_complete  # The host's work, once the device's is done.
        self._callbacks: list[Callable[[], object]] = []
        self._finishing = ranked_lock(Rank.COPY)
        self._event = context.mark(stream.handle)
        self._waiters = 0  # threads that may be about to use the event
        try:
            context.backend.pending_copies[self] = None  # Until it has let go of both sides.
            reaper.submit(self, urgent=host is not None)
        except BaseException:
            self._on_complete = None
            reaper.submit(self)
            raise

    def uses(self, span: Span, pin: PinnedRef | None) -> bool:
        """Whether the copy is from or to that memory, or relies on a range that `pin` holds."""
        own = self._pin
        return overlap(span, self._span) or bool(own and pin and own.shares_a_pin(pin))

    def settle(self, wait: bool) -> bool:
        """On a user's thread: finish the copy if it has ended, and return whether it has.

        Without `wait`, the unpinning is left to the reaper, since it can block.
        """
        if not self.is_finished and not self.context.check_alive():
            self.abandon(None)
        if not self.is_finished:
            try:
                with self.context:
                    self._finish_if_done(wait)
            except BackendError as error:
                self.abandon(error)
        if self.is_finished and wait:
            self._release()
            reaper.drop_now()
        if self.is_finished and self.error is None and (box := self._box()) is not None:
            box.clear()
        return self.is_finished

    def _finish_if_done(self, wait: bool) -> None:
        if self.is_finished:
            return
        driver = self.context.driver
        self._waiters += 1
        try:
            if wait:
                driver.synchronize_event(self._event)
            elif not driver.event_done(self._event):
                return
        finally:
            self._waiters -= 1
        self._finish(None)

    def _finish(self, error: Exception | None) -> None:
        with self._finishing:
            if self.is_finished:
                return
            try:
                if error is None and self._on_complete is not None:
                    self._on_complete()
            except Exception as failure:
                reraise_interrupt(failure)
                error = failure
            self._on_complete, self.error, self.is_finished = None, error, True
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        """Run the callbacks that are left. `_release` repeats this in case of an interrupt."""
        while self._callbacks:
            with self._finishing:
                if self._callbacks:
                    reaper.drop_later(callback := self._callbacks[0])
                    callback()
                    del self._callbacks[:1]

    def _release(self) -> None:
        self._run_callbacks()
        if (pin := self._pin) is not None:
            pin.release()
        reaper.drop_later(self._keep)
        self._pin = self._keep = None
        if self._event is not None and not self._waiters:
            self.context.spare_events += (self._event,)
            self._event = None
        self.context.backend.pending_copies.pop(self, None)

    def advance(self) -> bool:
        self._finish_if_done(wait=False)
        if is_finished := self.is_finished:
            self._release()
        return is_finished

    def abandon(self, error: Exception | None) -> None:
        if error is not None and not self.is_finished and self.context.check_alive():
            leaked.append((self._keep, self._pin))  # The copy may still be running.
            self._pin = None
        self._finish(
            error or BackendError("the context was destroyed before the copy was seen to end")
        )
        self._release()

    def notify(self, callback: Callable[[], object]) -> bool:
        """Have `callback` called at the end, or return False if that has passed.

        It must not block, and is called again if it is interrupted.
        """
        with self._finishing:
            if not self.is_finished:
                self._callbacks.append(callback)
            return not self.is_finished
