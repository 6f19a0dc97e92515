"""The emulator's list of idle blocks, which acts as `_native/idle.c` does."""

from memotable.cuda.driver import Driver
from memotable.cuda.emulator.memory import Pool
from memotable.cuda.emulator.streams import Context, Event, Scheduler, is_held_here


class Listing:
    """An emulated `driver.Listing`. It needs no lock: no call comes between a test and a change."""

    def __init__(self, driver: Driver, context: Context, pool: Pool, ptr: int) -> None:
        self._driver, self._context, self._pool, self._ptr = driver, context, pool, ptr
        self._fences: tuple[Event, ...] = ()
        self._state = "withdrawn"

    def take(self) -> bool:
        if not self.withdraw():
            return False
        self._state, self._pool.device.listed[self] = "taken", None
        return True

    def give_back(self, fences: tuple[Event, ...], event: Event | None, stream: int, /) -> int:
        if self._state == "taken":
            if event is not None:
                self._driver.record(event, stream)
            self._state, self._fences = "idle", fences
        return 0

    def withdraw(self) -> bool:
        if self._state in ("idle", "taken"):
            self._state = "withdrawn"
            del self._pool.device.listed[self]
        return self._state == "withdrawn"

    def is_freed(self) -> bool:
        return self._state == "freed"

    def free(self, scheduler: Scheduler) -> None:
        """Wait for its work and free it, unless it is taken or this thread holds that work up."""
        pool, device, fences = self._pool, self._pool.device, self._fences
        with scheduler.lock:
            is_stuck = any(map(is_held_here, [fence.mark for fence in fences]))
        if is_stuck or self._state != "idle" or fences is not self._fences:
            return
        self._state = "freeing"
        del device.listed[self]
        try:
            for fence in fences:
                scheduler.wait(fence.mark)
            with scheduler.lock:
                if self._context.alive:
                    nbytes = (cell := device.heap.cells[self._ptr]).nbytes
                    device.heap.release(cell)
                    pool.used -= nbytes
                    device.used -= nbytes
                    device.freed_bytes += nbytes
                    self._state = "freed"
        finally:
            if self._state == "freeing":
                self._state = "withdrawn"
