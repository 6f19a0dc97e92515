"""When and where memotable looks at free memory, and acts on it.

The interposer asks for a look when the program has allocated enough to matter. It cannot take one
itself, since the library that called it holds its allocator's lock. So a look runs on the main
thread, between two bytecodes, where Python could also have started a collection by itself.

A second thread, the *watcher*, does the rest. It asks for ten looks a second while a pool could
fill up without calling the driver. And it looks by itself when the main thread cannot. Some
finalizers, such as Tk's, crash on any other thread, so it collects only where they could run on one
already, or where the program is waiting for that memory.
"""

import atexit
import math
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from memotable import tracing
from memotable._native import loader
from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import ignoring, reraise_interrupt
from memotable.concurrency.locks import new_lock, take
from memotable.libraries import native_code
from memotable.libraries.memory import of_all_libraries
from memotable.pressure.pools import Reading, read
from memotable.pressure.relief import Relief
from memotable.pressure.totals import Totals

T = TypeVar("T")

_MAIN_THREAD_TIMEOUT_S = 1.0  # JAX's allocator waits ten seconds for memory before it fails.
_MIN_GAP_S = 0.02
_GAP_FACTOR = 200  # Looks that only time calls for are this many times their own length apart.


class Looks:
    def __init__(self) -> None:
        self.totals = Totals()
        self.reliefs: dict[int, Relief] = {}  # By device.
        self._is_on = False
        self._is_postponed = False  # The last look came inside an allocator.
        self._lock = new_lock()
        self._next_poll = 0.0  # This is infinite while the interposer sees all that matters.
        self._asked_main_thread_at: float | None = None

    def set_on(self, is_on: bool) -> None:
        """Turning it off waits for a look that is under way."""
        if is_on:
            tracing.print_trace_if_asked()
            of_all_libraries()  # A look can come in the middle of an import, so it must need none.
            engine, self._is_on = loader.engine(), True
            engine.set_lookers(self.on_main_thread, self._on_watcher, threading.main_thread().ident)
            if engine.active_devices():
                engine.look_soon()
        elif self._is_on:
            loader.engine().set_lookers()
            with self._lock:
                self._is_on = False

    def count_in(self, totals: Totals) -> None:
        self.totals, self.reliefs = totals, {}

    def look_at_next_allocation(self) -> None:
        if self._is_on:
            loader.engine().look_again_at(0, 0, 0)

    def give_back_other_pools(self, library: str) -> None:
        """For an allocation that has failed, and whose wrapper can try it again."""

        def give_back(device: int) -> None:
            reading = read(device)
            self._relief(device).make_room_for(reading.pools.get(library, reading.native), reading)

        if self._is_on and not loader.engine().is_capturing():
            for device in loader.engine().active_devices():
                with ignoring(Exception):
                    loader.engine().call_on_device(device, partial(give_back, device))

    def _relief(self, device: int) -> Relief:
        return self.reliefs.setdefault(device, Relief(device, self.totals))

    def wrap_allocator(self, stock: Callable[..., T]) -> Callable[..., T]:
        """A look comes at once inside an allocator that is in Python, and is taken after this."""

        def allocate(*args: Any, **options: Any) -> T:
            memory = stock(*args, **options)
            if self._is_postponed:
                self._look(may_collect=True)
            return memory

        return allocate

    def on_main_thread(self) -> None:
        self._asked_main_thread_at = None
        self._look(may_collect=True)

    def _on_watcher(self, allocating_thread: int) -> None:
        now, asked_at = time.monotonic(), self._asked_main_thread_at
        if not allocating_thread and now < self._next_poll:
            return
        threads = _programs_threads()
        if allocating_thread in threads:
            self._look(may_collect=True)
        elif asked_at is None:
            self._asked_main_thread_at, self._next_poll = now, now
            loader.engine().look_on_main_thread()
        elif now - asked_at > _MAIN_THREAD_TIMEOUT_S:
            self._look(may_collect=len(threads) > 1)

    def _look(self, may_collect: bool) -> None:
        if take(self._lock):
            try:
                if self._is_on and not loader.engine().is_capturing():
                    self._look_at_devices(may_collect)
            finally:
                self._lock.release()

    def _look_at_devices(self, may_collect: bool) -> None:
        engine, plan = loader.engine(), _Plan()
        driver_bytes, pool_bytes = engine.bytes_asked()
        self._is_postponed = False
        for device in engine.active_devices():
            try:
                engine.call_on_device(device, partial(self._look_at, device, may_collect, plan))
            except Exception as error:  # It would come out of whatever line the program is on.
                reraise_interrupt(error)
                tracing.log("pressure", "the look at device %d failed: %s", device, repr(error))
        gap = max(_MIN_GAP_S, _GAP_FACTOR * plan.seconds_reading)
        # JAX may take its whole pool before it has figures for it, and never call the driver again.
        plan.must_poll |= any(
            each.waits_for_room and each.name in sys.modules for each in of_all_libraries()
        )
        engine.look_again_at(driver_bytes + plan.driver_bytes, pool_bytes + plan.pool_bytes, gap)
        self._next_poll = time.monotonic() + gap if plan.must_poll else math.inf

    def _look_at(self, device: int, may_collect: bool, plan: "_Plan") -> None:
        relief = self._relief(device)
        start, reading = time.thread_time(), read(device)
        plan.seconds_reading += time.thread_time() - start
        crowded = relief.pool_to_make_room_for(reading)
        is_main_thread = threading.get_ident() == threading.main_thread().ident
        short = relief.short_pools(reading, is_main_thread)
        if (crowded or short) and is_main_thread and native_code.is_in_allocator():
            self._is_postponed = True
            plan.look_again_at_once()
            return
        if crowded is not None:
            reading = relief.make_room_for(crowded, reading)
            short = relief.short_pools(reading, is_main_thread)
        if short and (may_collect or any(pool.library.waits_for_room for pool in short)):
            reading = relief.collect(short, reading, is_main_thread)
        relief.note(reading)
        plan.add(relief, reading)


def _programs_threads() -> list[int | None]:
    """The threads that were started through `threading`. It also lists others that have used it."""
    dummy = vars(threading)["_DummyThread"]
    return [thread.ident for thread in threading.enumerate() if not isinstance(thread, dummy)]


class _Plan:
    """How much may be allocated before the next look, from the driver and from its pools."""

    def __init__(self) -> None:
        self.driver_bytes = self.pool_bytes = 1 << 40
        self.must_poll = False
        self.seconds_reading = 0.0

    def add(self, relief: Relief, reading: Reading) -> None:
        for pool in reading.pools.values():
            mark, most = relief.mark(pool), pool.ceiling / 16
            # A pool may use up its cached blocks unseen, so they do not count here.
            driver_bytes = max(pool.available - mark, pool.available / 8)
            if pool.library.can_trim and pool.cached > reading.free:
                driver_bytes = 0  # Any other library that starts to grow may need those.
            self.driver_bytes = int(min(self.driver_bytes, driver_bytes, most))
            # A stream-ordered pool's reuse is seen, so a loop reaches this figure again and again.
            self.pool_bytes = int(min(self.pool_bytes, max(pool.room - mark, pool.room / 4), most))
            self.must_poll |= pool is not reading.native and pool.available < pool.ceiling / 4

    def look_again_at_once(self) -> None:
        self.driver_bytes = self.pool_bytes = 0
        self.must_poll = True


looks = Looks()
atexit.register(looks.set_on, False)  # Python would end the watcher inside a library's C++.


@after_fork
def _start_afresh() -> None:
    looks._lock = new_lock()
    looks.count_in(Totals())
