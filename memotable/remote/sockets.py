"""A socket in someone else's program, which may close its descriptor and reuse the number."""

import _socket
import errno
import os
import select
import sys

from memotable.concurrency.interrupts import ignoring

if sys.platform == "linux":
    import fcntl

_FIRST_FREE_FD = 3


class Socket(_socket.socket):
    """It never blocks. Each use follows a `wait`, which checks that the descriptor is still its."""

    _identity: os.stat_result | None = None
    __del__ = _socket.socket.detach  # The base would close the number, whoever has it by now.

    def claim(self) -> None:
        """Call this first. It also moves the socket out of the place of a closed stdin."""
        if (low := self.fileno()) < _FIRST_FREE_FD:
            super().__init__(fileno=fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_FD))
            os.close(low)
        self._identity = os.fstat(self.fileno())
        self.setblocking(False)

    def is_ours(self) -> bool:
        with ignoring(OSError):
            found = os.fstat(self.fileno())
            return self._identity is None or os.path.samestat(found, self._identity)
        return False

    def wait(self, seconds: float, to_write: bool = False) -> bool:
        """Whether it has become ready in that time. Raises OSError if it is no longer ours."""
        self._check()
        poll = select.poll()
        poll.register(self.fileno(), select.POLLOUT if to_write else select.POLLIN)
        is_ready = bool(poll.poll(seconds * 1000))
        self._check()
        return is_ready

    def _check(self) -> None:
        if not self.is_ours():
            raise OSError(errno.EBADF, "the program has closed the socket")

    def take_connection(self) -> "Socket":
        descriptor, _ = self._accept()  # type: ignore[attr-defined]
        return Socket(fileno=descriptor)

    def write(self, data: bytes, seconds: float) -> None:
        """Give up if the reader takes nothing for that long. A closed peer causes no SIGPIPE."""
        rest = memoryview(data)
        while rest and self.wait(seconds, to_write=True):
            rest = rest[self.send(rest, _socket.MSG_NOSIGNAL) :]

    def discard(self) -> None:
        """This is safe to repeat."""
        if self.is_ours():
            with ignoring(OSError):
                self.close()
        self.detach()
