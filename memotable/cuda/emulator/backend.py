"""The emulator as its users see it: NumPy arrays over its memory, and controls for tests."""

import contextlib
from collections.abc import Callable, Iterator

from memotable.cuda.context import Backend
from memotable.cuda.emulator.driver import EmulatedDriver
from memotable.cuda.emulator.framework import EmulatedFramework, EmulatedStream, framework_of
from memotable.cuda.emulator.streams import Context
from memotable.errors import BackendError
from memotable.sizes import parse_size


class _Framework(EmulatedFramework):
    """Its arrays and streams lead back to their backend, and keep it alive."""

    def __init__(self, driver: EmulatedDriver, backend: Backend) -> None:
        super().__init__(driver)
        self.backend = backend


def backend_of(obj: object) -> Backend | None:
    """The emulator that `obj` belongs to, if it is an emulated array or stream."""
    framework = framework_of(obj)
    return framework.backend if isinstance(framework, _Framework) else None


class EmulatedBackend(Backend):
    """Devices in host memory, for testing without a GPU. Pass it as `backend=`.

    It reuses pointers and handles at once and poisons freed memory. Its device arrays are NumPy
    arrays, whose arithmetic runs at once and on no stream; `launch` queues work as a kernel.

    Args:
        memory: Each device's size, as bytes or a string such as "512MiB", but not a percentage.
        devices: The number of devices.

    Attributes:
        errors: Each misuse seen, such as a double free or a copy into freed memory.
    """

    driver: EmulatedDriver

    def __init__(self, memory: int | str = "4GiB", devices: int = 1) -> None:
        size = parse_size(memory, "memory")
        if size.relative:
            raise ValueError(f"memory cannot be a percentage: {memory!r}")
        if not isinstance(devices, int) or devices < 1:
            raise ValueError(f"devices must be a whole number, 1 or more, not {devices!r}")
        driver = EmulatedDriver(size.of(0), devices)
        super().__init__(driver, _Framework(driver, self))
        self.errors = driver.errors

    def create_context(self, device: int = 0) -> Context:
        """Return a new context, which is not primary and not yet current.

        Args:
            device: The number of the device that it is on.
        """
        return self.driver.create_context(device, primary=False)

    @contextlib.contextmanager
    def use_context(self, ctx: Context) -> Iterator[Context]:
        """Make a context current on this thread, inside a `with` block that gives it.

        Args:
            ctx: A context from `create_context` or `use_device`.

        Raises:
            BackendError: The context has been destroyed.
        """
        if not ctx.alive:
            raise BackendError("this context has been destroyed")
        self.driver.push(ctx.handle)
        try:
            yield ctx
        finally:
            self.driver.pop()

    def use_device(self, device: int) -> contextlib.AbstractContextManager[Context]:
        """Make a device's primary context current, inside a `with` block that gives the context.

        Args:
            device: The device's number, as for `cupy.cuda.Device`.
        """
        return self.use_context(self.driver.primary_context(device))

    def destroy_context(self, ctx: Context) -> None:
        """Destroy a context, with its memory and streams.

        Args:
            ctx: The context. Destroying a primary one is a device reset.

        Raises:
            BackendError: The context has been destroyed already.
        """
        if not ctx.alive:
            raise BackendError("this context has been destroyed already")
        self.driver.destroy_context(ctx)

    def hold(self, stream: EmulatedStream | int | None) -> contextlib.AbstractContextManager[None]:
        """Keep work queued on `stream` from running until the `with` block ends.

        If this thread waits for that work inside the block, it gets a MemoTableError.

        Args:
            stream: An emulated stream or its handle. None is the current stream.
        """
        return self.driver.hold(self._handle(stream))

    def launch(self, stream: EmulatedStream | int | None, fn: Callable[[], object]) -> None:
        """Queue a function on `stream`, as a kernel would be. It runs at once unless held up.

        Args:
            stream: An emulated stream or its handle. None is the current stream.
            fn: Takes no arguments, and must not call memotable.
        """
        self.driver.launch(self._handle(stream), fn)

    @contextlib.contextmanager
    def capture(self, stream: EmulatedStream) -> Iterator[None]:
        """Act out a CUDA graph capture in global mode, inside a `with` block.

        Args:
            stream: A stream from `create_stream`. It is current inside the block.

        Raises:
            BackendError: At the end of the block, if a call broke the capture.
        """
        with self.driver.capture(stream.ptr), stream:
            yield

    def _handle(self, stream: EmulatedStream | int | None) -> int:
        if isinstance(stream, int):
            return stream
        return int((stream or self.framework.current_stream()).ptr)
