import pickle

import numpy as np
import pytest
from lifetimes import allocated
from support import KiB, pointer, random, same

import memotable


@pytest.fixture
def emulated(emulator):
    with memotable.MemoTable(backend=emulator) as table:
        yield table


def test_a_buffer_describes_the_entrys_own_array(table):
    x = random(4 * KiB).reshape(32, 32)
    buffer = table.buffer(x)
    assert (buffer.shape, buffer.dtype, buffer.nbytes) == (x.shape, x.dtype, x.nbytes)
    assert buffer.ptr == pointer(buffer.array) == pointer(table.shared(x))
    assert buffer.__cuda_array_interface__["data"] == (buffer.ptr, False)
    same(table.xp.from_dlpack(buffer), x)
    assert f"{buffer.ptr:#x}" in repr(buffer)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(buffer)


def test_a_freed_buffer_is_defunct(table):
    x = random(4 * KiB)
    with table.buffer(x) as buffer:
        assert not buffer.freed
    assert (buffer.freed, len(table), buffer.shape) == (True, 0, x.shape)
    assert "freed" in repr(buffer)
    for name in ("array", "ptr", "__cuda_array_interface__"):
        with pytest.raises(memotable.FreedError):
            getattr(buffer, name)
    for name in ("__dlpack__", "__dlpack_device__", "__enter__"):
        with pytest.raises(memotable.FreedError):
            getattr(buffer, name)()


def test_a_second_free_spares_a_newer_entry(table):
    x = random(4 * KiB)
    first, twin = table.buffer(x), table.buffer(x)
    first.free()
    table.shared(x)
    first.free()
    twin.free()
    assert x in table


def test_free_gives_the_bytes_back_at_once(emulated, emulator):
    x = random(4 * KiB)
    buffer = emulated.buffer(x)
    assert allocated(emulator) == x.nbytes
    buffer.free()
    assert allocated(emulator) == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda table, x, buffer: buffer.array[10:],
        lambda table, x, buffer: table.buffer(x),
        lambda table, x, buffer: np.from_dlpack(buffer),
        lambda table, x, buffer: buffer.__cuda_array_interface__ and buffer,
    ],
    ids=["view", "other buffer", "dlpack", "array interface"],
)
def test_the_bytes_outlive_free_while_anything_is_over_them(emulated, emulator, hold):
    x = random(4 * KiB)
    buffer = emulated.buffer(x)
    holder = hold(emulated, x, buffer)
    buffer.free()
    del buffer
    assert (len(emulated), allocated(emulator)) == (0, x.nbytes)
    del holder
    assert (len(emulated), allocated(emulator)) == (0, 0)


def test_an_empty_buffer(table):
    with table.buffer(np.empty((0, 3))) as buffer:
        assert (buffer.ptr, buffer.nbytes, buffer.array.shape) == (0, 0, (0, 3))


@pytest.mark.parametrize("export", ["__cuda_array_interface__", "__dlpack__"])
@pytest.mark.parametrize("borrowed", [False, True])
def test_an_export_follows_the_stream_that_the_buffer_was_asked_on(
    table, controls, export, borrowed
):
    x, asked, current = random(4 * KiB), controls.create_stream(), controls.create_stream()
    table.buffer(random(4 * KiB)).free()  # A first use may wait for the device.
    table.reclaim()
    with controls.hold(asked), current:
        buffer = table.buffer(x, stream=asked.ptr if borrowed else asked)
        assert current.done
        exported = buffer.__dlpack__() if export == "__dlpack__" else getattr(buffer, export)
        assert not current.done
    current.synchronize()
    same(buffer.array, x)
    if export != "__dlpack__" and table.backend.name == "cuda":
        assert exported["stream"] == current.ptr
