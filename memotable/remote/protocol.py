"""What the two ends agree on.

The target listens on an abstract Unix socket, which has no file and goes with the process.

1. The client connects. Each end asks the kernel who the other is.
2. The target sends `READY`, or else an error.
3. The client sends one of the lines in `REQUESTS`. So one that has given up has asked for nothing.
4. The target sends one line of JSON: an object with "result" or "error".
"""

import _socket
import json
import struct
from typing import NamedTuple

from memotable.errors import MemoTableError

READY = b"ready\n"
_CREDENTIALS = struct.Struct("iII")


class RemoteError(MemoTableError):
    """A process cannot be asked, or has not answered. The text follows "process 123"."""


class Request(NamedTuple):
    command: str
    evict: bool = False
    caches: bool = False

    def line(self) -> bytes:
        return f"{self.command}{' evict' * self.evict}{' caches' * self.caches}\n".encode()


_RECLAIMS = [Request("reclaim", e, c) for e in (False, True) for c in (False, True)]
REQUESTS = {request.line(): request for request in (Request("report"), *_RECLAIMS)}


def reply(kind: str, text: str) -> bytes:
    return json.dumps({kind: text}).encode() + b"\n"


def name_prefix(pid: int) -> str:
    """A random part follows, since anyone can take a name, and containers share process ids."""
    return f"memotable-{pid}-"


def peer_of(connection: _socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end, according to the kernel."""
    raw = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid
