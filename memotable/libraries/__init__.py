"""All that is known about other libraries, in one folder for each.

A library's folder has two modules that the rest of the package loads by name:

- `memory.py` has `MEMORY`, which tells the report and `reclaim` what the library holds. A
  library with no arrays of its own has none.
- `hook.py` has `ADAPTER`, the class that patches the library for `install`.

Neither imports the library itself. A folder may also have `explicit.py`, for a public call such as
`memotable.torch.as_tensor`.

The files beside the folders serve all of them. `inputs.py` finds the ndarray and the owner behind
any host array, and asks `torch/tensors.py` about tensors.
"""
