"""What PyTorch's tensors are for: weights, gradients, optimizer state or activations."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from memotable.libraries import peek
from memotable.libraries.memory import ACTIVATIONS, MODEL_ROLES, OLD_GRAPHS, LibraryMemory

_MIN_OLD_PASSES = 5


def count_roles(
    memory: LibraryMemory, device: int, error: BaseException, deadline: float
) -> dict[str, int]:
    """Each allocation counts once, under the first role that has it."""
    totals = dict.fromkeys([*MODEL_ROLES, ACTIVATIONS, OLD_GRAPHS], 0)
    seen: set[int] = set()
    tensor_class = peek.imported_classes("torch._C", "TensorBase")

    def add(role: str, objects: Iterable[object]) -> None:
        for tensor in filter(lambda each: peek.is_a(each, tensor_class), objects):
            if time.monotonic() > deadline:
                return
            for block in memory.memory_of(tensor):
                if block.device == device and block.start not in seen:
                    seen.add(block.start)
                    totals[role] += block.nbytes

    weights, gradients, state = MODEL_ROLES
    parameters = _instances("torch.nn.parameter", "Parameter")
    modules = _instances("torch.nn.modules.module", "Module")
    add(weights, [*parameters, *(each for m in modules for each in _values(m, "_buffers"))])
    add(gradients, (each for p in parameters for each in memory.hidden_referents(p)))
    for optimizer in _instances("torch.optim.optimizer", "Optimizer"):
        for table in _values(optimizer, "state"):
            add(state, list(dict.values(table)) if peek.is_a(table, dict) else ())
    tensors, nodes, links = _instances("torch._C", "TensorBase"), dict[int, object](), list[int]()
    for position, saved in memory.saved_by_autograd(tensors, nodes, links):
        if time.monotonic() > deadline:
            break
        is_loss = math.prod(memory.describe(tensors[position])[0]) == 1
        add(OLD_GRAPHS if is_loss else ACTIVATIONS, saved)
        add(ACTIVATIONS, [tensors[position]])
    # One step may well have two or three losses. Many more are being added up, or kept.
    if _is_in_backward(error) or _count_passes(nodes, links) < _MIN_OLD_PASSES:
        totals[ACTIVATIONS] += totals[OLD_GRAPHS]
        totals[OLD_GRAPHS] = 0
    return totals


def _count_passes(nodes: dict[int, object], links: list[int]) -> int:
    """How many forward passes the graphs have: the usual number of uses of one weight."""
    uses = Counter(links[1::2])
    leaves = [key for key, node in nodes.items() if type(node).__name__ == "AccumulateGrad"]
    return sorted(uses[key] for key in leaves)[len(leaves) // 2] if leaves else 0


def _instances(module: str, name: str) -> list[Any]:
    classes = peek.imported_classes(module, name)
    return list(peek.tracked_objects(lambda types: map(issubclass, types, repeat(classes))))


def _values(obj: object, attribute: str) -> Iterator[Any]:
    table = dict.get(peek.instance_dict(obj) or {}, attribute)
    return iter(list(dict.values(table)) if isinstance(table, dict) else ())


def _is_in_backward(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") != "torch.autograd":
        trace = trace.tb_next
    return trace is not None
