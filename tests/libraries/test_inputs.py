"""What is accepted besides a plain ndarray, and whose life an entry follows."""

import array
import ctypes
import gc
import mmap
import warnings
from multiprocessing import shared_memory

import numpy as np
import pytest
from changing import HIT, SIZES, call, settle
from numpy.lib.stride_tricks import as_strided
from support import eventually, random, same

from memotable import UnsupportedArrayError
from memotable.libraries.inputs import last_array

sizes = pytest.mark.parametrize("nbytes", SIZES.values(), ids=SIZES)


class Lying(np.ndarray):
    base = property(lambda self: np.ones(1))


class Converts:
    def __init__(self, convert):
        self.convert = convert

    def __array__(self, dtype=None, copy=None):
        return self.convert()


WRAPPERS = {
    "matrix": lambda x: x.reshape(4, -1).view(np.matrix),
    "recarray": lambda x: x.view([("a", "i4"), ("b", "i4")]).view(np.recarray),
    "overridden base": lambda x: x.view(Lying),
    "nothing masked": lambda x: np.ma.array(x, mask=False),
    "read-only": lambda x: as_strided(x, writeable=False),
    "memoryview": memoryview,
    "through a memoryview": lambda x: np.frombuffer(memoryview(x)[2:], x.dtype),
    "__array__": lambda x: Converts(lambda: x),
    "Series": lambda x: pytest.importorskip("pandas").Series(x, copy=False),
    "DataFrame": lambda x: pytest.importorskip("pandas").DataFrame(x.reshape(4, -1).T, copy=False),
    "DataArray": lambda x: pytest.importorskip("xarray").DataArray(x),
}


@sizes
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_entry_belongs_to_the_array_underneath(table, name, nbytes):
    x, wrap = random(nbytes), WRAPPERS[name]
    settle(table, wrap(x))
    assert type(table.shared(wrap(x))) is table.xp.ndarray
    x[x.size // 2] = 0
    assert call(table, wrap(x))[0] == "refresh"
    del x
    if name in ("Series", "DataFrame", "DataArray"):
        gc.collect()
    eventually(lambda: len(table) == 0)


@sizes
@pytest.mark.parametrize("kind", ["tensor", "mmap", "array", "ctypes"])
def test_an_object_that_exports_its_memory_is_the_owner(table, kind, nbytes):
    obj = {
        "tensor": lambda: pytest.importorskip("torch").ones(nbytes // 4),
        "mmap": lambda: mmap.mmap(-1, nbytes),
        "array": lambda: array.array("b", bytes(nbytes)),
        "ctypes": lambda: (ctypes.c_int8 * nbytes)(),
    }[kind]()
    settle(table, obj)
    obj[len(obj) // 2] = 5
    assert call(table, obj)[0] == "refresh"
    if kind == "mmap":
        obj.close()  # BufferError if the table had kept a view
    del obj
    eventually(lambda: len(table) == 0)


def test_only_an_ndarray_keeps_its_order(table):
    x = np.arange(12).reshape(3, 4).T
    assert table.asarray(x.view(Lying)).flags.f_contiguous
    assert table.asarray(Converts(lambda: x)).flags.c_contiguous
    assert table.asarray(Converts(lambda: x), order="F").flags.f_contiguous


@sizes
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_memmap(table, tmp_path, mode, nbytes):
    random(nbytes).tofile(tmp_path / "x")
    x = np.memmap(tmp_path / "x", np.int32, mode, offset=4)
    settle(table, x[1:])
    with open(tmp_path / "x", "r+b") as file:
        file.seek(nbytes // 2)
        file.write(bytes(4))
    assert call(table, x[1:])[0] == "refresh"


def test_shared_memory_written_through_another_mapping(table):
    ours = shared_memory.SharedMemory(create=True, size=SIZES["large"])
    theirs = shared_memory.SharedMemory(ours.name)
    try:
        x = np.ndarray(ours.size, np.uint8, ours.buf)
        settle(table, x)
        theirs.buf[ours.size // 2] = 9
        assert call(table, x)[0] == "refresh"
        del x
    finally:
        ours.unlink()
        theirs.close()
        ours.close()


@pytest.mark.parametrize("dtype", [None, "c8"])
@pytest.mark.parametrize(
    "obj",
    [3, 2.5, 1j, True, np.float32(2), [], [[1, 2], [3, 4]], (np.ones(2), np.zeros(2)), range(4)],
    ids=repr,
)
def test_python_values_leave_no_entry(table, obj, dtype):
    same(table.asarray(obj, dtype), obj, dtype)
    d = table.shared(obj, dtype=dtype)
    eventually(lambda: len(table) == 0)
    same(d, obj, dtype)


def test_objects_go_with_a_numeric_dtype_and_are_never_stale(table):
    x = np.array([1, 2.5, True], object)
    same(table.shared(x, dtype=float), [1, 2.5, 1])
    x[0] = 7
    same(table.shared(x, dtype=float), [7, 2.5, 1])


def masked():
    return np.ma.array([1.0, 2.0], mask=[False, True])


@pytest.mark.parametrize(
    "make",
    [
        masked,
        lambda: np.ma.masked,
        lambda: np.ma.array(np.ones(2, "i4,f4"), mask=[(0, 0), (0, 1)]),
        lambda: [np.ones(2), masked()],
        lambda: ([[1.0, 2.0]], [masked()]),
        lambda: [1.0, np.ma.masked],
        lambda: np.array([1.0, np.ma.masked], object),
        lambda: Converts(masked),
    ],
    ids=["array", "constant", "record", "in list", "nested", "element", "object", "__array__"],
)
def test_masked_values_are_refused(table, make):
    with pytest.raises(UnsupportedArrayError, match=r"masked values.*a\.filled"):
        table.asarray(make(), float)
    assert table.stats().peak_bytes == 0


def test_masking_a_value_of_a_cached_array_is_noticed(table):
    x = np.ma.array([1.0, 2.0])
    settle(table, x)
    same(table.shared([x, x]), [[1.0, 2.0]] * 2)
    x[0] = np.ma.masked
    with pytest.raises(UnsupportedArrayError, match="masked values"):
        table.shared(x)
    table.discard(x)
    assert len(table) == 0


@pytest.mark.parametrize(
    ("obj", "dtype", "cause"),
    [
        ([[1], [1, 2]], None, "inhomogeneous"),
        ([300], "u1", "uint8.*300"),
        (np.array([{}]), float, "float64.*dict"),
        (None, None, "object"),
        ("text", None, "U4"),
    ],
)
def test_what_numpy_cannot_convert_is_refused_with_its_reason(table, obj, dtype, cause):
    with pytest.raises(UnsupportedArrayError, match=cause):
        table.asarray(obj, dtype)


def test_a_list_that_holds_itself_is_refused(table):
    masked()
    endless = []
    endless.append(endless)
    with pytest.raises(UnsupportedArrayError, match="dimension"):
        table.asarray(endless)


def test_a_tensor_that_needs_gradients_is_refused_with_the_remedy(table):
    with pytest.raises(UnsupportedArrayError, match="detach"):
        table.asarray(pytest.importorskip("torch").ones(3, requires_grad=True))


@pytest.mark.parametrize("kind", [OSError, MemoryError, KeyError, RecursionError])
def test_an_objects_own_failure_passes_through(table, kind):
    def fail():
        raise kind("its own")

    with pytest.raises(kind, match="its own"):
        table.asarray(Converts(fail))


def test_a_base_chain_that_loops_ends():
    x = np.ones(4)
    view = as_strided(x)
    assert last_array(view) is x
    view.base.base = view.base
    assert last_array(view) is view
    view.base.base = x


def test_reused_ids_and_addresses_never_give_old_values(table):
    ids, total = set(), 2000
    for i in range(total):
        x = np.full(8, i)
        ids.add(id(x))
        same(table.shared(x, validate="trust" if i % 2 else "auto"), x)
        del x
    assert len(ids) < total
    assert (table.stats().misses, table.stats().hits) == (total, 0)
    eventually(lambda: table.stats().device_bytes == 0)


@sizes
def test_setstate_replaces_the_data_of_a_live_array(table, nbytes):
    x = random(nbytes)
    settle(table, x)
    for seed, size in enumerate([nbytes, nbytes, nbytes // 2, nbytes], 1):
        x.__setstate__(random(size, ">i4", seed).__reduce__()[2])  # swapped, so NumPy reallocates
        assert call(table, x)[0] != "hit"
        assert call(table, x) == HIT


@sizes
def test_changing_the_shape_or_dtype_of_a_live_array(table, nbytes):
    x = random(nbytes)
    settle(table, x)
    for name, value in ("shape", (-1, 8)), ("dtype", np.uint16), ("strides", (0, 2)):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            setattr(x, name, value)
        assert call(table, x) == call(table, x) == HIT
