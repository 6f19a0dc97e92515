"""The memory that each array library holds: its arrays, its pools and its own caches.

Nothing here imports a library or starts one. A library that is not in use holds nothing.
"""

from memotable.libraries.cupy.memory import CupyMemory
from memotable.libraries.jax.memory import JaxMemory
from memotable.libraries.memory import Library
from memotable.libraries.numba.memory import NumbaMemory
from memotable.libraries.torch.memory import TorchMemory

CUDA_LIBRARIES: tuple[Library, ...] = CupyMemory(), TorchMemory(), JaxMemory(), NumbaMemory()
