"""All that is known about other libraries, in one folder for each.

A library's folder has two modules that the rest of the package loads by name:

- `memory.py` has `MEMORY`, which tells the report and `reclaim` what the library holds. A
  library with no arrays of its own has none.
- `hook.py` has `ADAPTER`, the class that patches the library for `install`.

Neither imports the library itself. A folder may also have `explicit.py`, for a public call such as
`memotable.torch.as_tensor`.

An adapter checks the library's release and the names that it needs, and wraps its copies. Usually a
wrapper only names the array, with `UploadListener.call`. If the library hides the array from the
driver, the wrapper gives `copies.upload` two functions instead: the stock call, and its own, which
raises `DeclinedError` for anything that it cannot match exactly. An error of ours always leaves the
call to the library. `tests/libraries/` compares each adapter with its stock library.

The files beside the folders serve all of them. `inputs.py` finds the ndarray and the owner behind
any host array, and asks `torch/tensors.py` about tensors. `native_code.py` names the shared
libraries that have allocated.
"""
