"""How many threads can run at once, given the CPU affinity and the cgroup quotas.

The engine starts no more than that, since more would only be throttled.

Every process under `memotable run` loads this file by itself at start-up, so it may import only
modules that Python has loaded already. `host/ram.py` uses its cgroup parser too.
"""

import os

_UNREADABLE = FileNotFoundError, PermissionError, NotADirectoryError
_ESCAPES = {r"\040": " ", r"\011": "\t", r"\012": "\n", r"\134": "\\"}
_NO_QUOTA_CORES = 1 << 16
_limit = 0  # The result of `core_limit`, once it is known.


def usable_cores() -> int:
    """The cores that the calling thread may use. Its affinity can change, so this is not cached."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min(len(os.sched_getaffinity(0)), core_limit())


def core_limit() -> int:
    """The most cores that any thread may use, whatever its affinity."""
    global _limit
    _limit = _limit or cgroup_cores() or _NO_QUOTA_CORES
    return _limit


def cgroup_cores(proc: str = "/proc/self") -> int | None:
    """The tightest quota of the process's cgroups and their ancestors, rounded up."""
    return min(filter(None, map(_quota_cores, cgroup_directories("cpu", proc))), default=None)


def cgroup_directories(controller: str, proc: str, default_mount: str = "") -> list[str]:
    """The directories of the process's cgroups for a controller, and of their ancestors.

    Versions 1 and 2 are both covered. `default_mount` is tried if `proc` lists no cgroup mount.
    """
    own_groups, directories = {}, []
    for line in _read(proc, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own_groups["cgroup" if controllers else "cgroup2"] = path
    mounts = _cgroup_mounts(proc)
    if default_mount and not mounts:
        mounts = [("cgroup2", "/", default_mount), ("cgroup", "/", f"{default_mount}/{controller}")]
    for filesystem, root, mount_point in mounts:
        if filesystem not in own_groups:
            continue
        # A container may see only its own part of the tree, mounted as if it were the whole.
        inside = os.path.relpath(own_groups[filesystem], root).split("/")
        inside = [] if inside[0] == os.pardir else inside
        directories += [os.path.join(mount_point, *inside[:n]) for n in range(len(inside) + 1)]
    return directories


def _cgroup_mounts(proc: str) -> list[tuple[str, str, str]]:
    """For each cgroup mount: its file system type, the group at its root, and its mount point."""
    mounts = []
    for line in _read(proc, "mountinfo").split("\n"):
        mount, _, details = line.partition(" - ")
        if (filesystem := details.partition(" ")[0]) in ("cgroup", "cgroup2"):
            root, mount_point = map(_unescape, mount.split(" ")[3:5])
            mounts.append((filesystem, root, mount_point))
    return mounts


def _read(directory: str, name: str) -> str:
    try:
        with open(os.path.join(directory, name), "rb") as file:
            return os.fsdecode(file.read())
    except _UNREADABLE:
        return ""


def _unescape(field: str) -> str:
    for escape, character in _ESCAPES.items():
        field = field.replace(escape, character)
    return field


def _quota_cores(directory: str) -> int | None:
    words = _read(directory, "cpu.max").split() or [
        _read(directory, name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    # No limit is written as "max" or as -1.
    limited = len(words) == 2 and all(word.isdigit() and int(word) for word in words)
    return -(-int(words[0]) // int(words[1])) if limited else None
