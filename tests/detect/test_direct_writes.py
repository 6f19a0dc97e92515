"""Devices write to pinned pages without a fault. Every call after such a write must see it."""

import contextlib
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from changing import HIT, call, methods, paged, reasons, settle
from kernel_io import aio_context, fixed_buffer
from support import KiB, MiB, same

from memotable.detect import direct_io
from memotable.host import mappings

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs Linux")


@contextlib.contextmanager
def direct_file(contents, access=os.O_RDONLY):
    with tempfile.NamedTemporaryFile() as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
        try:
            descriptor = os.open(file.name, access | os.O_DIRECT)
        except OSError:
            pytest.skip("this file system has no direct I/O")
        try:
            yield descriptor
        finally:
            os.close(descriptor)


@pytest.mark.parametrize("nbytes", [600 * KiB, 6 * MiB])
@pytest.mark.parametrize("cached_first", [False, True])
def test_reads_into_a_fixed_buffer_are_seen(table, nbytes, cached_first):
    x = paged(nbytes)
    if cached_first:
        settle(table, x)
    with fixed_buffer(x) as read, tempfile.TemporaryFile() as file:
        for value in range(1, 6):
            os.pwrite(file.fileno(), bytes([value]) * nbytes, 0)
            read(file)
            assert (x.view("u1") == value).all()
            for _ in range(3):
                same(table.asarray(x), x)


def test_a_direct_read_that_was_in_flight_during_a_call_is_seen_by_the_next(table):
    with direct_file(b"\7" * (16 * MiB)) as descriptor, ThreadPoolExecutor(1) as pool:
        for _ in range(8):  # This is a race with the disk.
            x = paged(16 * MiB).view("u1")
            reading = pool.submit(os.preadv, descriptor, [x], 0)
            while not reading.done():
                table.asarray(x)
            assert reading.result() == x.nbytes
            same(table.asarray(x), np.full(x.size, 7, "u1"))


@contextlib.contextmanager
def rdma(monkeypatch):
    """The kernel counts a registered memory region in `VmPin`."""
    read = direct_io._read
    with monkeypatch.context() as patch:
        patch.setattr(
            direct_io, "_read", lambda path: read(path).replace(b"VmPin:\t ", b"VmPin:\t4")
        )
        yield


@contextlib.contextmanager
def aio_on_an_old_kernel(monkeypatch):
    with aio_context(), monkeypatch.context() as patch:
        patch.setattr(mappings, "_PROCMAP_QUERY", mappings._PROCMAP_QUERY + 1)
        yield


@contextlib.contextmanager
def fuse_file(monkeypatch):
    """A file in /proc stands for it, since a real one needs a server and the right to mount."""
    read = direct_io._read
    with monkeypatch.context() as patch, open("/proc/version"):
        patch.setattr(
            direct_io, "_read", lambda path: read(path).replace(b" - proc ", b" - fuse.s3fs ")
        )
        direct_io._fuse_mounts.cache_clear()
        yield
    direct_io._fuse_mounts.cache_clear()


MEANS = {
    "direct reads": lambda _: direct_file(b""),
    "io_uring": lambda _: fixed_buffer(paged(4 * KiB)),
    "Linux AIO": lambda _: aio_context(),
    "uses Linux AIO": aio_on_an_old_kernel,
    "RDMA": rdma,
    "FUSE": fuse_file,
}


@pytest.mark.watch
@pytest.mark.parametrize("cause", MEANS)
def test_digests_stand_in_for_as_long_as_a_device_could_write(table, monkeypatch, cause):
    old, new = paged(6 * MiB), paged(6 * MiB)
    settle(table, old)
    with MEANS[cause](monkeypatch):
        settle(table, new)
        assert (call(table, old), methods(table)) == (HIT, ["watch", "digest"])
        old[1 << 18] += 1  # This could also have been a pin.
        assert call(table, old)[0] != "hit"
        assert methods(table) == ["digest", "digest"]
        assert [cause in reason for reason in reasons(table)] == [True, True]
    for _ in range(16):
        assert call(table, old) == call(table, new) == HIT
    assert methods(table) == ["watch", "watch"]


@pytest.mark.watch
def test_other_descriptors_leave_the_watch_on(table):
    with direct_file(b"", os.O_WRONLY), socket.socket(socket.AF_UNIX), tempfile.TemporaryFile():
        settle(table, x := paged(6 * MiB))
        assert (methods(table), x in table) == (["watch"], True)


@pytest.mark.watch
def test_a_search_that_fails_counts_as_a_find(table, monkeypatch):
    monkeypatch.setattr(direct_io, "_read", lambda path: os.open("/no/such/file", os.O_RDONLY))
    settle(table, x := paged(6 * MiB))
    assert (methods(table), x in table) == (["digest"], True)
