"""How much more RAM this process can take. psutil does not see a container's limit."""

from pathlib import Path

from memotable._native.cores import cgroup_directories
from memotable.concurrency.interrupts import ignoring

# For each version of cgroups: the limit's file, the usage's file, and the statistics' prefix.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "memory.max", "memory.current", ""


def machine_ram() -> int:
    """What is available on the whole machine, page cache included."""
    import psutil  # It is slow to import, and few programs come here.

    return int(psutil.virtual_memory().available)


def available_ram(root: Path = Path("/")) -> int:
    """The least of the machine's available RAM and the room under each cgroup limit."""
    groups: list[str] = []
    with ignoring(OSError):
        groups = cgroup_directories("memory", str(root / "proc/self"), str(root / "sys/fs/cgroup"))
    rooms = (_room(Path(group), *files) for group in groups for files in (_V1, _V2))
    return min([machine_ram(), *(room for room in rooms if room is not None)])


def _room(group: Path, limit_file: str, usage_file: str, prefix: str) -> int | None:
    """The bytes left under one cgroup's limit, or None if it has no limit."""
    room = None
    with ignoring(OSError, ValueError, KeyError):  # A group with no limit has "max" there.
        room = int((group / limit_file).read_text())
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # The kernel drops cached files before it kills anything.
        cache = int(stats[f"{prefix}active_file"]) + int(stats[f"{prefix}inactive_file"])
        room = max(room - int((group / usage_file).read_text()) + cache, 0)
    return room
