"""What /proc says of the process that is to be asked."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from memotable.remote.protocol import RemoteError, name_prefix


class Process(NamedTuple):
    pid: int
    uid: int
    inner_pid: int  # This is what `os.getpid` gives there, which differs in a container.

    def socket_names(self, seen_by: int | str = "self") -> set[str]:
        """The names that claim to be its, in the network namespace of the process `seen_by`."""
        try:
            table = Path(f"/proc/{seen_by}/net/unix").read_text("latin-1")
        except OSError:
            return set()
        names = re.findall(rf" @({name_prefix(self.inner_pid)}[0-9a-f]{{16}})\n", table)
        return {f"\0{name}" for name in names}


def examine(pid: int) -> Process:
    """Raises RemoteError unless the process is running, and this user may ask it."""
    if sys.platform != "linux":
        raise RemoteError("cannot be reached, as that needs Linux: call memotable.report() in it")
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().decode("latin-1").split("\n")
    except PermissionError:
        raise RemoteError("belongs to another user: ask as that user, or as root") from None
    except OSError:
        raise RemoteError("does not exist, or has ended") from None
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    state, uid = status["State"][0], int(status["Uid"][1])
    if state in "ZX":
        raise RemoteError("has ended")
    if os.geteuid() not in (0, uid):
        raise RemoteError(f"belongs to another user (uid {uid}): ask as that user, or as root")
    if (leader := int(status["Tgid"][0])) != pid:
        raise RemoteError(f"is a thread of process {leader}: ask that")
    if pid == os.getpid():
        raise RemoteError("is this very command")
    if state == "T":
        raise RemoteError(f"is stopped: `kill -CONT {pid}` lets it go on")
    if state == "t":
        raise RemoteError("is stopped by a debugger: let it go on there")
    return Process(pid, uid, int(status.get("NSpid", [pid])[-1]))
