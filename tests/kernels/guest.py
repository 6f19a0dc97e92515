"""What a guest of `make test-kernels` runs, as root: the tests, as nobody, in each configuration.

plain       The kernel as it is, with swap and KSM on.
seccomp     userfaultfd is refused, as in a default Docker container.
migration   As plain, while the tests' pages are moved from one NUMA node to the other and back.
"""

import argparse
import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys
import time
from pathlib import Path

CONFIGURATIONS = "plain", "seccomp", "migration"
TESTS = [f"tests/detect/test_{name}.py" for name in ("contract", "changes", "direct_writes")]
TESTS += ["tests/kernels/test_guest.py"]
NOBODY = 65534
USERFAULTFD, MIGRATE_PAGES = 323, 256
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
MS_BIND = 4096

libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def expose(folders):
    """Let any user of the guest reach these folders, though they may lie in a private home."""
    handles = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, handle in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 1:
                check(libc.mount(b"none", bytes(parent), b"tmpfs", 0, b"mode=755"))
        if not folder.exists():
            folder.mkdir(parents=True)
            check(libc.mount(b"/proc/self/fd/%d" % handle, bytes(folder), None, MS_BIND, None))


def start_swap_and_ksm():
    for command in "mkswap", "swapon":
        subprocess.run(["/bin/busybox", command, "/dev/vda"], check=True, capture_output=True)
    Path("/sys/kernel/mm/ksm/pages_to_scan").write_text("2000")
    Path("/sys/kernel/mm/ksm/run").write_text("1")


def refuse_userfaultfd():
    instructions = [
        (0x20, 0, 0, 0),  # Load the number of the system call.
        (0x15, 0, 1, USERFAULTFD),  # Skip the next instruction unless it is this one.
        (0x06, 0, 0, 0x5_0000 | errno.EPERM),
        (0x06, 0, 0, 0x7FFF_0000),  # Allow it.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    check(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    check(libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0))


def migrated_pages():
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counters["pgmigrate_success"])


def migrate_until_done(process):
    nodes = [ctypes.byref(ctypes.c_ulong(mask)) for mask in (1, 2)]
    while process.poll() is None:
        began = time.monotonic()
        libc.syscall(MIGRATE_PAGES, process.pid, 3, *nodes)
        nodes.reverse()
        time.sleep(2 * (time.monotonic() - began))  # The tests get most of the time.


def expected_detector(configuration):
    version = tuple(int(n) for n in platform.release().split(".")[:2])
    return "watch" if version >= (6, 7) and configuration != "seccomp" else "digest"


def passes(configuration, arguments):
    print(f"Linux {platform.release()}, {configuration}", flush=True)
    environment = {
        "PATH": "/usr/bin:/bin",
        "TMPDIR": "/dev/shm",
        "MEMOTABLE_BACKEND": "emulated",
        "EXPECTED_DETECTOR": expected_detector(configuration),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    options = [
        "-q",
        "-rfEP",
        "--show-capture=stdout",
        "--color=no",
        "-p",
        "pytest_timeout",
        "-p",
        "no:cacheprovider",
    ]
    before = migrated_pages()
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", *options, *(arguments or TESTS)],
        env=environment,
        user=NOBODY,
        group=NOBODY,
        extra_groups=[],
        preexec_fn=refuse_userfaultfd if configuration == "seccomp" else None,
    )
    if configuration == "migration":
        migrate_until_done(process)
        print(f"{migrated_pages() - before} pages were migrated", flush=True)
        if migrated_pages() == before:
            return False
    return process.wait() == 0


def main():
    if not Path("/dev/job/command").exists():
        sys.exit("this formats /dev/vda, so it runs only in a guest of `make test-kernels`")
    parser = argparse.ArgumentParser(epilog="Other arguments go to pytest.")
    parser.add_argument("--configuration", action="append", choices=CONFIGURATIONS)
    options, arguments = parser.parse_known_args()
    expose({Path.cwd(), Path(sys.prefix), Path(sys.base_prefix)})
    start_swap_and_ksm()
    results = [passes(name, arguments) for name in options.configuration or CONFIGURATIONS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
