"""Recognizing each library's error, from its words."""

import pytest
from support import MiB

import memotable
from memotable.pressure.failure import find_failure
from memotable.testing import EmulatedBackend


class OutOfMemoryError(RuntimeError):
    def __str__(self):
        raise AssertionError("the program's code has run")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has", ("torch", 3, 1536 * MiB)),
        ("CUDA out of memory. Tried to allocate 512 bytes. GPU 0 has", ("torch", 0, 512)),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", ("torch", None, None)),
        ("Allocation on device 0 would exceed\nRequested    : 2.00 MiB", ("torch", None, 2 * MiB)),
        ("Out of memory allocating 1,048,576 bytes (allocated so far", ("cupy", None, MiB)),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 77 bytes.", ("jax", None, 77)),
        (
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8.00MiB.",
            ("jax", None, 8 * MiB),
        ),
        (
            "RESOURCE_EXHAUSTED: Failed to allocate request for 1.00MiB (1048576B)",
            ("jax", None, MiB),
        ),
    ],
)
def test_the_library_the_device_and_the_size_are_read(text, expected, monkeypatch):
    monkeypatch.setattr("memotable._native.loader.why_unavailable", lambda: "it has seen others")
    assert find_failure(OutOfMemoryError(text))[1:] == expected
    assert find_failure(ExceptionGroup("", [ValueError(), OutOfMemoryError(text)]))[1:] == expected


def test_memotables_own_error_is_read():
    with pytest.raises(memotable.OutOfMemoryError) as caught:
        memotable.MemoTable(backend=EmulatedBackend(memory=MiB)).asarray(bytearray(2 * MiB))
    assert find_failure(caught.value)[1:] == ("memotable", 0, 2 * MiB)


def test_a_chain_that_loops_ends():
    error = ValueError()
    error.__cause__ = error
    assert find_failure(error) is None
