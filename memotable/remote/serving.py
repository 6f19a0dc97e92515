"""One connection in the target: who may ask, and a thread that answers."""

import os
import time
from functools import partial

from memotable.concurrency.fork import after_fork
from memotable.concurrency.interrupts import ignoring, reraise_interrupt, start_thread
from memotable.remote.answers import answer
from memotable.remote.protocol import READY, REQUESTS, Request, peer_of, reply
from memotable.remote.sockets import Socket

_MAX_CONNECTIONS = 16
_MAX_REQUEST_BYTES = 64
_CLIENT_TIMEOUT_S = 5.0
_EXIT_TIMEOUT_S = 10.0
_UNMAPPED_UID = 65534  # In a user namespace, the kernel gives this for every user from outside.

_connections: set[Socket] = set()
_working: set[Socket] = set()  # The threads of these may be inside the driver or a library.
_is_exiting = False


def admit(connection: Socket) -> None:
    """Hand the connection to a new thread, or close it. This never waits for the client."""
    _connections.add(connection)
    is_served = False
    with ignoring(Exception):
        connection.claim()
        pid, uid = peer_of(connection)
        if pid == os.getpid():  # That only wakes the listener.
            pass
        elif not _may_ask(uid):
            connection.write(reply("error", "only its own user or root may ask"), 0)
        elif len(_connections) > _MAX_CONNECTIONS:
            connection.write(reply("error", "it is busy with other requests: try again"), 0)
        else:
            is_served = start_thread(partial(_serve, connection))
    if not is_served:
        _close(connection)


def _may_ask(uid: int) -> bool:
    return uid in (0, os.geteuid()) and (uid != _UNMAPPED_UID or _are_all_users_mapped())


def _are_all_users_mapped() -> bool:
    with open("/proc/self/uid_map", "rb") as file:
        return file.read().split() == [b"0", b"0", b"4294967295"]


def _serve(connection: Socket) -> None:
    with ignoring(Exception):  # Nothing that a client does may show in the program's output.
        connection.write(READY, _CLIENT_TIMEOUT_S)
        if connection.wait(_CLIENT_TIMEOUT_S):
            request = REQUESTS.get(connection.recv(_MAX_REQUEST_BYTES))
            connection.write(_reply_to(request, connection), _CLIENT_TIMEOUT_S)
    _close(connection)


def _reply_to(request: Request | None, connection: Socket) -> bytes:
    if request is None:
        return reply("error", "it does not know that request: use its own version of memotable")
    try:
        _working.add(connection)  # This comes first, so either the exit waits or we see it.
        return reply("error", "it is exiting") if _is_exiting else reply("result", answer(request))
    except Exception as error:
        reraise_interrupt(error)
        return reply("error", f"{type(error).__name__}: {error}")
    finally:
        _working.discard(connection)


def _close(connection: Socket) -> None:
    connection.discard()
    _connections.discard(connection)


def finish_requests() -> None:
    """At exit, wait for the work in hand. Python would end its thread inside a library's C++."""
    global _is_exiting
    _is_exiting, deadline = True, time.monotonic() + _EXIT_TIMEOUT_S
    while _working and time.monotonic() < deadline:
        time.sleep(0.01)


@after_fork
def _drop_parents_connections() -> None:
    _working.clear()
    for connection in list(_connections):
        _close(connection)
