"""Where the write watch cannot be used: other processes' writes, forks and other systems."""

import errno
import logging
import mmap
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from changing import HIT, call, methods, paged, reasons, settle
from detecting import opened_watch
from support import MiB, random, run_python

from memotable.detect import userfaultfd as kernel
from memotable.detect.registry import registry
from memotable.host import mappings
from memotable.host.mappings import Backing, backing
from memotable.host.memory import PAGE, address_range

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def failing(code):
    def fail(*args):
        raise kernel.KernelError(code, errno.errorcode[code])

    return fail


@pytest.fixture(params=["PROCMAP_QUERY", "/proc/self/maps"])
def either_classifier(request, monkeypatch):
    if request.param != "PROCMAP_QUERY":
        monkeypatch.setattr(mappings, "_query", failing(errno.ENOTTY))


@linux
def test_mappings_are_classified(either_classifier, tmp_path):
    (tmp_path / "x").write_bytes(bytes(PAGE))
    private = np.ones(3)
    assert backing(address_range(private)) == Backing(anonymous=True, writable=True, file=False)
    shared = np.frombuffer(mmap.mmap(-1, PAGE))
    assert not backing(address_range(shared)).anonymous
    for mode in "r", "r+", "c":
        x = np.memmap(tmp_path / "x", mode=mode)
        assert backing(address_range(x)) == Backing(
            anonymous=False, writable=mode != "r", file=True
        )
    assert backing((0, PAGE)) is None


@pytest.mark.watch
def test_only_private_memory_is_watched(table, either_classifier, tmp_path):
    random(6 * MiB).tofile(tmp_path / "x")
    x, y = np.memmap(tmp_path / "x", np.int32), paged(6 * MiB)
    settle(table, x)
    settle(table, y)
    assert reasons(table) == ["shared or file-backed memory", "private memory"]
    writer = "import sys, numpy; numpy.memmap(sys.argv[1], 'i4')[5000] = 0"
    assert run_python(writer, str(tmp_path / "x")).returncode == 0
    assert call(table, x) == ("refresh", 2 * MiB)


@pytest.mark.watch
def test_a_forked_child_leaves_the_parents_state_alone():
    result = run_python("""
        import os
        from changing import paged
        from detecting import opened_watch

        x = paged(1 << 20)
        watch, span = opened_watch(x)
        x[2000] = -1
        if os.fork() == 0:
            try:
                watch.changed(span)
            except Exception as error:
                print(error, end=", ")
            watch.close()
            own, _ = opened_watch(x)
            print(own.is_clean(span), end=" ")
            x[-2000] = -1
            print(own.is_clean(span), flush=True)
            os._exit(0)
        os.wait()
        print([start for start, _ in watch.changed(span)], watch.is_clean(span))
    """)
    assert result.stdout == "the process has forked, True False\n[4096] True\n", result.stderr


@pytest.fixture
def unstarted(monkeypatch):
    monkeypatch.setattr(registry, "kernel", None)
    monkeypatch.setattr(registry, "cause", None)
    monkeypatch.delenv("MEMOTABLE_WATCH", raising=False)


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("environment", "MEMOTABLE_WATCH=0"),
        ("machine", "needs Linux 6.7 or later on x86-64 or Arm64"),
        pytest.param(errno.EPERM, "EPERM; in Docker, allow userfaultfd", marks=linux),
        pytest.param(errno.ENOSYS, "ENOSYS; it needs Linux 6.7", marks=linux),
        pytest.param("self-test", "missed a write in the self-test", marks=pytest.mark.watch),
    ],
)
def test_without_the_watch_the_cause_is_logged_once_and_digests_are_used(
    table, unstarted, monkeypatch, caplog, obstacle, cause
):
    if obstacle == "environment":
        monkeypatch.setenv("MEMOTABLE_WATCH", "0")
    elif obstacle == "machine":
        monkeypatch.setattr(kernel, "_SYSCALLS", {})
    elif obstacle == "self-test":
        monkeypatch.setattr(kernel.Userfaultfd, "any_written", lambda self, scan_arguments: False)
    else:
        monkeypatch.setattr(kernel.Userfaultfd, "_open", failing(obstacle))
    arrays = [random(6 * MiB), random(1 * MiB)]
    with caplog.at_level(logging.INFO, "memotable"):
        for x in arrays:
            settle(table, x)
            x[5000] = 0
            assert (call(table, x)[0], call(table, x)) == ("refresh", HIT)
    (message,) = (m for m in caplog.messages if "write watch is unavailable" in m)
    assert cause in message
    assert methods(table) == ["digest"] * 2


@pytest.mark.watch
def test_a_kernel_that_fails_the_first_self_test_is_also_asked_for_holes(monkeypatch):
    real = kernel.Userfaultfd._sees_changes
    monkeypatch.setattr(kernel.Userfaultfd, "_sees_changes", lambda k: k._misses_holes and real(k))
    tested = kernel.Userfaultfd()
    try:
        assert len(tested.scan_arguments((0, PAGE))) == 2
    finally:
        tested.close()


@pytest.mark.watch
def test_a_scan_that_fails_means_that_everything_changed(table, monkeypatch):
    x = paged(6 * MiB)
    settle(table, x)
    for name in "any_written", "rearm":
        monkeypatch.setattr(registry.kernel, name, failing(errno.EBADF))
    x[5000] = -1
    assert (call(table, x), call(table, x)) == (("refresh", x.nbytes), HIT)
    assert methods(table) == ["digest"]


@pytest.mark.watch
def test_the_kernel_is_asked_once_whether_a_changed_array_is_clean(table, monkeypatch):
    x = paged(6 * MiB)
    settle(table, x)
    ask = Mock(wraps=registry.kernel.any_written)
    monkeypatch.setattr(registry.kernel, "any_written", ask)
    x[5000] = -1
    assert (call(table, x)[0], ask.call_count) == ("refresh", 1)
    assert (call(table, x), ask.call_count) == (HIT, 2)


@pytest.mark.watch
def test_a_change_that_awaits_its_report_spoils_only_its_own_range():
    x = paged(MiB)
    watch, (start, stop) = opened_watch(x)
    head, tail = (start, MiB // 2), (MiB // 2, stop)
    try:
        x.view("u1")[-3 * PAGE] += 1
        watch.track([(start, start + 1), (stop - 1, stop)])  # This re-arms all that lies between.
        assert (watch.is_clean(head), watch.is_clean(tail)) == (True, False)
        assert watch.changed(head) == []
        assert watch.changed(tail) == [(MiB - 3 * PAGE, MiB - 2 * PAGE)]
    finally:
        watch.close()


@pytest.mark.watch
def test_a_forked_child_closes_no_descriptor_that_the_program_has_reused():
    code = """
        import os, tempfile, warnings, numpy as np, memotable
        warnings.simplefilter("ignore", DeprecationWarning)
        memotable.shared(x := np.ones(1 << 20))
        os.closerange(3, 64)
        files = [tempfile.TemporaryFile(buffering=0) for _ in range(8)]
        x[5000] = 7
        assert memotable.shared(x)[5000] == 7
        if not os.fork():
            os._exit(sum(file.write(b"x") for file in files))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = run_python(code, MEMOTABLE_BACKEND="emulated")
    assert (done.stdout, done.stderr) == ("8\n", "")
