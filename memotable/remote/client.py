"""Asking another process. Whatever it sends is only data, and may be malformed."""

import json
import os
import socket
import time

from memotable.remote.injection import HOW_TO_HOOK, inject
from memotable.remote.process import Process, examine
from memotable.remote.protocol import READY, RemoteError, Request, peer_of

_POLL_S = 0.05
_HOOKED_TIMEOUT_S = 0.7  # A listener whose socket the program has closed has a new one by then.
_INJECTED_TIMEOUT_S = 4.0
_READY_TIMEOUT_S = 8.0
_ANSWER_TIMEOUT_S = 120.0
_MAX_ATTEMPTS = 3
_MAX_REPLY_BYTES = 256 << 20

_NOT_READY = (
    f"has not responded in {_READY_TIMEOUT_S:.0f} s: it is frozen, or one of its threads holds "
    "the GIL in a long call. Try again later"
)
_NO_ANSWER = (
    f"has not finished in {_ANSWER_TIMEOUT_S:.0f} s: it may be waiting for the device, and will "
    "finish by itself"
)
_NOT_INJECTED = (
    "does not have memotable's hook, and has not responded to sys.remote_exec: its main thread is "
    f"blocked, or its Python lacks memotable. {HOW_TO_HOOK}"
)


def ask(pid: int, request: Request) -> str:
    """The result that the process sends. Raises RemoteError if there is none."""
    for _ in range(_MAX_ATTEMPTS):  # It may be replacing its socket.
        with _connect(examine(pid)) as connection:
            line = _read_line(connection, pid, _READY_TIMEOUT_S, _NOT_READY)
            if line == READY:
                _send(connection, request)
                return _result_of(_read_line(connection, pid, _ANSWER_TIMEOUT_S, _NO_ANSWER))
            if line:
                break
    return _result_of(line)


def _connect(process: Process) -> socket.socket:
    if (connection := _wait_for_listener(process, _HOOKED_TIMEOUT_S)) is not None:
        return connection
    if _is_in_other_namespace(process):
        raise RemoteError("is in another network namespace: run this command in its container")
    inject(process)
    if (connection := _wait_for_listener(process, _INJECTED_TIMEOUT_S)) is None:
        raise RemoteError(_NOT_INJECTED)
    return connection


def _is_in_other_namespace(process: Process) -> bool:
    try:
        return not os.path.samefile("/proc/self/ns/net", f"/proc/{process.pid}/ns/net")
    except OSError:
        return bool(process.socket_names(process.pid) - process.socket_names())


def _wait_for_listener(process: Process, seconds: float) -> socket.socket | None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name in process.socket_names():
            if (connection := _try_name(process, name)) is not None:
                return connection
        time.sleep(_POLL_S)
        process = examine(process.pid)
    return None


def _try_name(process: Process, name: str) -> socket.socket | None:
    """Anyone can take a name, so only the kernel's word on who listens there counts."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_POLL_S)
    if connection.connect_ex(name) == 0:
        pid, uid = peer_of(connection)  # Root's process may have become a user's since it listened.
        if pid == process.pid and uid in (0, process.uid):
            return connection
    connection.close()
    return None


def _send(connection: socket.socket, request: Request) -> None:
    try:
        connection.sendall(request.line(), socket.MSG_NOSIGNAL)
    except OSError:  # The read that follows finds the connection closed.
        return


def _read_line(connection: socket.socket, pid: int, seconds: float, if_late: str) -> bytes:
    """This is empty if the connection ends first."""
    line, deadline = bytearray(), time.monotonic() + seconds
    while not line.endswith(b"\n"):
        if time.monotonic() > deadline:
            raise RemoteError(if_late)
        if len(line) > _MAX_REPLY_BYTES:
            raise RemoteError("has sent a reply that is too long to be memotable's")
        try:
            part = connection.recv(1 << 20)
        except TimeoutError:
            examine(pid)  # It may have been stopped meanwhile.
            continue
        except OSError:
            part = b""
        if not part:
            return b""
        line += part
    return bytes(line)


def _result_of(line: bytes) -> str:
    if not line:
        raise RemoteError("has ended or closed the connection without an answer")
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    match message:
        case {"result": str(result)}:
            return result
        case {"error": str(error)}:
            raise RemoteError(f"cannot answer: {error}")
    raise RemoteError("has sent a reply that is not memotable's")
