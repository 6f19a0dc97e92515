"""Naming a reference cycle that holds device memory, as in `<Node>.parent.children[0]`."""

import gc
from collections import defaultdict, deque
from functools import partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from memotable.concurrency.interrupts import Guard
from memotable.concurrency.locks import try_to_collect
from memotable.diagnostics.search.steps import Steps
from memotable.diagnostics.summary import printable
from memotable.libraries import peek
from memotable.libraries.memory import LibraryMemory, of_all_libraries

_MAX_OBJECTS = 200_000
_MAX_STEPS = 8


class Garbage(NamedTuple):
    cycle: str | None = None  # This one holds the largest dead array.
    awaited_bytes: int = 0  # The size of the dead arrays of libraries that wait for room.


def examine(generation: int, device: int) -> Garbage:
    """This runs the garbage's finalizers, but frees none of it. A full collection must follow."""
    garbage = _saved_garbage(generation)[:_MAX_OBJECTS]
    sizes: dict[int, int] = {}
    awaited_bytes = 0
    for library in of_all_libraries():
        if types := library.array_types():
            arrays = [each for each in garbage if peek.is_a(each, types)]
            library.run_without_user_hooks(partial(_measure, library, arrays, device, sizes))
            awaited_bytes += sum(sizes[id(each)] for each in arrays if library.waits_for_room)
    if not any(sizes.values()):
        return Garbage()
    objects = {id(each): each for each in garbage}
    cycle = _cycle_above(max(sizes, key=sizes.__getitem__), objects)
    name = printable(_spell([objects[each] for each in cycle])) if cycle else None
    return Garbage(name, awaited_bytes)


def _saved_garbage(generation: int) -> list[object]:
    flags, first, saved = gc.get_debug(), len(gc.garbage), []

    def restore() -> None:
        gc.set_debug(flags)
        saved.extend(gc.garbage[first:])
        del gc.garbage[first:]

    if not flags & gc.DEBUG_SAVEALL:  # Otherwise the program wants that list for itself.
        with Guard(partial(gc.set_debug, flags | gc.DEBUG_SAVEALL), restore):
            try_to_collect(generation)
    return saved


def _measure(library: LibraryMemory, arrays: list[Any], device: int, sizes: dict[int, int]) -> None:
    for array in arrays:
        blocks = list(library.memory_of(array))  # Numba's finalizer has freed them already.
        sizes[id(array)] = sum(b.nbytes for b in blocks if b.device == device) if blocks else 1


def _cycle_above(start: int, objects: dict[int, object]) -> list[int]:
    """The ids of a short cycle that leads to `start`, in the order of its references."""
    referrers = defaultdict(list)
    for parent, obj in objects.items():
        for child in filter(objects.__contains__, map(id, gc.get_referents(obj))):
            referrers[child].append(parent)
    # Only garbage refers to garbage, so going up from any of it must come round.
    seen = set()
    while start not in seen and referrers[start]:
        seen.add(start)
        start = referrers[start][0]
    child_of, queue = dict[int, int](), deque([start])
    while queue and start not in child_of:
        child = queue.popleft()
        parents = [parent for parent in referrers[child] if parent not in child_of]
        child_of.update(dict.fromkeys(parents, child))
        queue.extend(parents)
    cycle = [start] if start in child_of else []
    while cycle and child_of[cycle[-1]] != start:
        cycle.append(child_of[cycle[-1]])
    return cycle


def _spell(cycle: list[object]) -> str:
    """Start at an instance of a class of the program's, if there is one."""
    tables = {id(peek.instance_dict(each)) for each in cycle}
    cycle = [each for each in cycle if id(each) not in tables]
    is_builtin = [peek.class_package(type(each)) == "builtins" for each in cycle]
    first = is_builtin.index(min(is_builtin))
    cycle = cycle[first:] + cycle[:first]
    steps, pairs = Steps(), list(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    path = "".join(
        steps.attribute(parent, child) or steps.item(parent, child) or f" -> {_title(child)}"
        for parent, child in pairs[:_MAX_STEPS]
    )
    return _title(cycle[0]) + path + "..." * (len(pairs) > _MAX_STEPS)


def _title(obj: object) -> str:
    if type(obj) is FrameType:
        return f"<the variables of {peek.truncate(obj.f_code.co_qualname)}()>"
    if type(obj) is FunctionType:
        return f"<function {peek.truncate(obj.__qualname__)}>"
    return f"<{peek.class_name(type(obj))}>"
