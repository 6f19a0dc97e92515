"""Finding what PyTorch's autograd graphs keep alive, without running any hook."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.libraries import peek

_BATCH = 2048  # The caller looks at the clock after this many objects.
_PARTS = "data", "unpack_hook"  # Activation checkpointing keeps its inputs in the hook.
_SHALLOW = 1000  # This many nested destructors fit on any thread's stack.


class _NodeKind:
    """The members of a node's C++ class. A custom function has a Python subclass of that."""

    def __init__(self, cls: type) -> None:
        custom = peek.module_globals("torch._C")["_FunctionBase"]
        members = peek.field(custom if issubclass(cls, custom) else cls, type, "__dict__")
        self.sequence_number = members["_sequence_nr"]
        self.edges = members["next_functions"].__get__
        self.metadata = members["metadata"].__get__
        # The raw form of a saved tensor is read, since unpacking one runs the user's hooks.
        self._saved = [each for name, each in members.items() if name.startswith("_raw_saved_")]
        self._leaf = members.get("variable")  # Its gradient is what the node accumulates.

    def saved_by(self, node: object) -> list[object]:
        found = [] if self._leaf is None else [self._leaf.__get__(node)]
        for member in self._saved:
            with ignoring(RuntimeError):  # Some refuse once `backward` has freed their tensors.
                saved = member.__get__(node)
                several = saved if type(saved) is tuple else [saved]
                found += [getattr(each, part, None) for each in several for part in _PARTS]
        return found


def walk_graphs(
    roots: Sequence[tuple[int, Any]], seen: dict[int, object]
) -> Iterator[tuple[int, Sequence[object]]]:
    """For each label and `grad_fn`, batches of the nodes not yet `seen` and of what they saved."""
    kinds: dict[int, _NodeKind] = {}

    def kind_of(node: object) -> _NodeKind:
        return kinds.get(key := id(type(node))) or kinds.setdefault(key, _NodeKind(type(node)))

    is_fragile = _frees_visited_nodes_recursively()
    # The newest goes first, so that a running sum is blamed and not its last term.
    for label, root in sorted(roots, key=lambda root: -kind_of(root[1]).sequence_number(root[1])):
        pending = [root]
        found: list[object] = []
        while pending:
            if (node := pending.pop()) is not None and id(node) not in seen:
                seen[id(node)] = node  # A node's wrapper may last only while someone holds it.
                kind = kind_of(node)
                inputs = [edge for edge, _ in kind.edges(node)]
                if is_fragile and len(seen) > _SHALLOW:
                    kind.metadata(node)[peek.PACKAGE] = inputs
                pending += inputs
                found += node, *kind.saved_by(node)
            if len(found) >= _BATCH or not pending:
                yield label, found
                found = []


def checkpoint_inputs(frame: object) -> list[object]:
    """Newer releases keep them in `SavedTensor` objects.

    Those own their tensor here. Elsewhere one may point into a node that has died, so the search
    does not read every one that it meets.
    """
    saved = peek.imported_classes("torch._C._autograd", "SavedTensor")
    arguments = (peek.instance_dict(frame) or {}).get("saved_args", ())
    return [each.data for each in arguments if peek.is_a(each, saved)]


def _frees_visited_nodes_recursively() -> bool:
    """PyTorch 2.13 does so once Python has seen them, and a long graph then overflows the stack.

    So a node gets a list of its inputs, which it keeps alive anyway. They then die with that list,
    and CPython frees nested lists without deep recursion. PyTorch 2.11 needs none of this.
    """
    version = peek.module_globals("torch.version")["__version__"]
    return tuple(map(int, re.findall(r"\d+", version)[:2])) > (2, 11)
