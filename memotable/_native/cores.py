"""How many threads can run at once, given the CPU affinity and the cgroup quotas.

Every Python of a run loads this file as it starts, so it imports nothing that is not loaded yet.
"""

import os

_UNREADABLE = FileNotFoundError, PermissionError, NotADirectoryError
_ESCAPES = {r"\040": " ", r"\011": "\t", r"\012": "\n", r"\134": "\\"}
_limit = 0


def usable_cores() -> int:
    """The count for the calling thread, whose affinity can change at any time."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min(len(os.sched_getaffinity(0)), core_limit())


def core_limit() -> int:
    """The most that any thread's count can be."""
    global _limit
    _limit = _limit or cgroup_cores() or 1 << 16
    return _limit


def cgroup_cores(proc: str = "/proc/self") -> int | None:
    """The tightest quota of the process's cgroups and their ancestors, rounded up."""
    return min(filter(None, map(_quota, _cpu_cgroups(proc))), default=None)


def _read(directory: str, name: str) -> str:
    try:
        with open(os.path.join(directory, name), "rb") as file:
            return os.fsdecode(file.read())
    except _UNREADABLE:
        return ""


def _cpu_cgroups(proc: str) -> list[str]:
    """The directory of each visible cgroup that can limit this process, in version 1 or 2."""
    memberships, directories = {}, []
    for line in _read(proc, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = path
    for line in _read(proc, "mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        own = memberships.get(filesystem.partition(" ")[0])
        if own is None:
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A container may see only its own part of the tree, mounted as if it were the whole.
        inside = os.path.relpath(own, root).split("/")
        inside = [] if inside[0] == os.pardir else inside
        directories += [os.path.join(mount_point, *inside[:n]) for n in range(len(inside) + 1)]
    return directories


def _unescape(field: str) -> str:
    for escape, character in _ESCAPES.items():
        field = field.replace(escape, character)
    return field


def _quota(directory: str) -> int | None:
    words = _read(directory, "cpu.max").split() or [
        _read(directory, name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    # No limit is written as "max" or as -1.
    limited = len(words) == 2 and all(word.isdigit() and int(word) for word in words)
    return -(-int(words[0]) // int(words[1])) if limited else None
