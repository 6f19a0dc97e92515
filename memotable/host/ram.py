"""How much more RAM this process can take. psutil does not see a container's limit."""

from collections.abc import Iterator
from pathlib import Path

from memotable.concurrency.interrupts import ignoring

# For each version of cgroups: the limit's file, the usage's file, and the statistics' prefix.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "memory.max", "memory.current", ""


def machine_ram() -> int:
    """What is available on the whole machine, page cache included."""
    import psutil  # It is slow to import, and few programs come here.

    return int(psutil.virtual_memory().available)


def available_ram(root: Path = Path("/")) -> int:
    return min([machine_ram(), *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """The room under each limit that applies: that of our own group, and of each one above it."""
    lines = ["0::/"]
    with ignoring(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        group = Path(name.lstrip("/"))
        # A container may see its own group at the mount point, whatever the name says.
        for level in group, *group.parents:
            if (room := _room(mount / level, *(_V1 if controllers else _V2))) is not None:
                yield room


def _room(group: Path, limit_file: str, usage_file: str, prefix: str) -> int | None:
    room = None
    with ignoring(OSError, ValueError, KeyError):  # A group with no limit has "max" there.
        room = int((group / limit_file).read_text())
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # The kernel drops cached files before it kills anything.
        cache = int(stats[f"{prefix}active_file"]) + int(stats[f"{prefix}inactive_file"])
        room = max(room - int((group / usage_file).read_text()) + cache, 0)
    return room
