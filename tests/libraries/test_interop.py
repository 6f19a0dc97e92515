"""Results in other libraries: no copy, and valid after the host array and the table have gone."""

import warnings

import numpy as np
import pytest
from support import MiB, host, pointer, random

import memotable

pytestmark = pytest.mark.cuda


def to_torch(d):
    tensor = pytest.importorskip("torch").from_dlpack(d)
    return tensor.data_ptr(), lambda: tensor.cpu().numpy()


def to_torch_by_interface(d):
    tensor = pytest.importorskip("torch").as_tensor(d, device="cuda")
    return tensor.data_ptr(), lambda: tensor.cpu().numpy()


def to_jax(d):
    if pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    array = pytest.importorskip("jax.dlpack").from_dlpack(d)
    return array.unsafe_buffer_pointer(), lambda: np.asarray(array)


def to_numba(d):
    cuda = pytest.importorskip("numba.cuda")
    if not cuda.is_available():
        pytest.skip("this Numba has no CUDA")
    array = cuda.as_cuda_array(d)
    return array.__cuda_array_interface__["data"][0], array.copy_to_host


@pytest.mark.parametrize("method", ["asarray", "shared", "buffer"])
@pytest.mark.parametrize("export", [to_torch, to_torch_by_interface, to_jax, to_numba])
def test_an_export_outlives_the_host_array_and_the_table(table, method, export):
    x = random(4 * MiB)
    expected, result = x.copy(), getattr(table, method)(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the other libraries' own
        exported_at, read = export(result)
    assert exported_at == (result.ptr if method == "buffer" else pointer(result))
    if method == "buffer":
        result.free()
    del x, result
    table.close()
    memotable.reclaim()
    with memotable.MemoTable() as other:  # these would take its place if it had been freed
        zeros = np.zeros_like(expected)
        assert not host(other.asarray(zeros) + other.shared(zeros)).any()
        np.testing.assert_array_equal(read(), expected)


def test_a_pytorch_stream_and_tensor_are_accepted(table):
    torch = pytest.importorskip("torch")
    x, stream = random(4 * MiB), torch.cuda.Stream()
    for method in table.asarray, table.shared:
        d = method(x, stream=stream)
        stream.synchronize()
        np.testing.assert_array_equal(host(d), x)
    tensor = torch.arange(5, device="cuda")
    assert pointer(table.asarray(tensor)) == tensor.data_ptr()
    np.testing.assert_array_equal(memotable.download(tensor), np.arange(5))


def test_a_cuda_parameter_is_a_device_array(table):
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.arange(5.0, device="cuda"))
    assert pointer(table.shared(parameter)) == parameter.data_ptr()
    np.testing.assert_array_equal(memotable.download(parameter), np.arange(5))


def test_a_bfloat16_cuda_tensor_keeps_its_dtype(table):
    torch, bfloat16 = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes").bfloat16
    tensor = torch.arange(6, device="cuda").to(torch.bfloat16)
    d = table.shared(tensor)
    assert (d.dtype, pointer(d)) == (bfloat16, tensor.data_ptr())
    np.testing.assert_array_equal(memotable.download(tensor[::2]).astype(float), [0, 2, 4])


def test_a_private_copy_may_be_donated_to_jax(table):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    x = random(4 * MiB)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX may decline the donation.
        step = jax.jit(lambda v: v + 1, donate_argnums=0)
        np.testing.assert_array_equal(step(jax.dlpack.from_dlpack(table.asarray(x))), x + 1)
    np.testing.assert_array_equal(host(table.shared(x)), x)
