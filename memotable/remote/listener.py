"""The socket and the thread that wait for requests, and their life across forks and at exit.

The thread is unknown to `threading` and takes no signals. Python 3.12 and later warn of a fork in a
process that has threads, so there it ends before each fork and starts again afterwards.
"""

import _socket
import _thread
import atexit
import os
import signal
import sys
import time
from functools import partial

from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import always, atomic, ignoring, start_thread
from memotable.concurrency.locks import short_lock, take
from memotable.remote import fork_warning, serving
from memotable.remote.protocol import name_prefix
from memotable.remote.sockets import Socket

_CHECK_PERIOD_S = 0.5  # Nothing wakes the thread if the program closes the socket.
_STOP_TIMEOUT_S = 1.0
_VISIT_S = 5.0  # A process without the hook listens for this long after `sys.remote_exec`.
# Only where it is needed, as Python discards an interrupt that strikes inside a fork handler.
_PAUSES_FOR_FORKS = sys.version_info >= (3, 12)


class _Thread:
    """What others can see of one listening thread."""

    def __init__(self) -> None:
        self.is_started = self.must_end = self.is_ending = False
        self.native_id: int | None = None

    def wait_for_end(self) -> None:
        """Wait until the kernel no longer counts it. A finalizer may call this on that thread."""
        if self.native_id == _thread.get_native_id():
            return
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self._exists() and time.monotonic() < deadline:
            time.sleep(50e-6)

    def _exists(self) -> bool:
        return not self.is_ending or os.access(f"/proc/self/task/{self.native_id}", os.F_OK)


class _Listener:
    """Every method is safe to repeat after an interrupt."""

    def __init__(self) -> None:
        self.is_closed = False
        self._socket: Socket | None = None
        self._name: str | None = None  # This is set once the socket listens.
        self._thread = _Thread()

    def resume(self) -> None:
        if self._thread.is_started and not self._thread.must_end:
            return
        self._bind()
        self._thread = thread = _Thread()
        # A thread inherits the mask. Otherwise it would get signals that the program has blocked.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        with always(partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)):
            signal.pthread_sigmask(signal.SIG_BLOCK, {*signal.valid_signals()} - faults)
            thread.is_started = start_thread(partial(self._run, thread))

    def pause(self) -> None:
        """End the thread. Clients that connect meanwhile wait for the next."""
        thread = self._thread
        thread.must_end = True
        if thread.is_started and not thread.is_ending:
            self._wake()
            thread.wait_for_end()

    def close(self) -> None:
        self.is_closed = True
        self.pause()
        self.drop_socket()

    def drop_socket(self) -> None:
        self._name = None
        if (socket := self._socket) is not None:
            socket.discard()

    def _bind(self) -> Socket:
        """The listening socket. It is a new one if the program has closed the last."""
        if self._socket is None or self._name is None or not self._socket.is_ours():
            self.drop_socket()
            name = f"\0{name_prefix(os.getpid())}{os.urandom(8).hex()}"
            self._socket = atomic(Socket, _socket.AF_UNIX)
            self._socket.claim()
            self._socket.bind(name)
            self._socket.listen()
            self._name = name
        return self._socket

    def _wake(self) -> None:
        waker = None
        with ignoring(Exception), always(lambda: waker and waker.close()):
            if (name := self._name) is not None:
                waker = atomic(Socket, _socket.AF_UNIX)
                waker.setblocking(False)
                waker.connect(name)

    def _run(self, thread: _Thread) -> None:
        thread.native_id = _thread.get_native_id()
        while not thread.must_end:
            if not self._accept_one(thread):
                time.sleep(_CHECK_PERIOD_S / 10)
            if not _is_wanted():
                _end_visit()
        if self.is_closed:
            self.drop_socket()
        thread.is_ending = True

    def _accept_one(self, thread: _Thread) -> bool:
        """False after an error, as when the process has no descriptor left."""
        with ignoring(Exception):
            socket = self._bind()
            if socket.wait(_CHECK_PERIOD_S) and not thread.must_end:
                serving.admit(socket.take_connection())
            return True
        return False


_lock = short_lock()
_listener: _Listener | None = None
_is_hooked = False
_visit_ends = 0.0
_has_handlers = False


def set_listening(is_hooked: bool) -> None:
    """Start or stop answering requests. Where that cannot be done, the program just goes on."""
    global _is_hooked
    with always(_settle):
        _is_hooked = is_hooked


def listen_briefly() -> None:
    """`injected.py` calls this, perhaps from another version of memotable, so keep the name."""
    global _visit_ends
    _visit_ends = time.monotonic() + _VISIT_S
    _settle()


def _is_wanted() -> bool:
    return sys.platform == "linux" and (_is_hooked or time.monotonic() < _visit_ends)


def _settle() -> None:
    """Have a listener if one is wanted, and none otherwise."""
    global _listener
    with _lock, ignoring(Exception):
        if _listener is not None and (_listener.is_closed or not _is_wanted()):
            _listener.close()
            _listener = None
        if _is_wanted():
            _add_handlers()
            _listener = _listener or _Listener()
            _listener.resume()


def _end_visit() -> None:
    if take(_lock):  # Otherwise its holder may be waiting for this thread to end.
        try:
            _settle()
        finally:
            _lock.release()


def _add_handlers() -> None:
    global _has_handlers
    if not _has_handlers:
        if _PAUSES_FOR_FORKS:
            os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
        atexit.register(_stop_at_exit)
        _has_handlers = True


def _before_fork() -> None:
    fork_warning.show_again()
    with _lock:
        if _listener is not None:
            _listener.pause()


def _after_fork() -> None:
    with always(_settle):
        if _listener is not None:
            fork_warning.hide_if_alone()


def _stop_at_exit() -> None:
    global _visit_ends
    _visit_ends = 0.0
    set_listening(False)
    serving.finish_requests()


@after_fork
def _listen_in_child() -> None:
    global _listener, _visit_ends
    inherited, _listener, _visit_ends = _listener, None, 0.0
    if inherited is not None:
        inherited.drop_socket()
        _settle()
