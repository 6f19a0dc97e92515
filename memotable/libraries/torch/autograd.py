"""Finding what PyTorch's autograd graphs keep alive, without running any hook."""

from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any

from memotable.concurrency.interrupts import ignoring
from memotable.libraries import peek
from memotable.libraries.modules import release_of

_BATCH_OBJECTS = 2048  # The caller looks at the clock after this many objects.
_SAVED_FIELDS = "data", "unpack_hook"  # Activation checkpointing keeps its inputs in the hook.
_MAX_SAFE_DEPTH = 1000  # This many nested destructors fit on any thread's stack.


class _NodeReader:
    """Reads autograd nodes through their C++ class, bypassing a custom function's subclass."""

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
                found += [getattr(each, part, None) for each in several for part in _SAVED_FIELDS]
        return found


def walk_graphs(
    roots: Sequence[tuple[int, Any]], seen: dict[int, object], links: MutableSequence[int]
) -> Iterator[tuple[int, Sequence[object]]]:
    """For each label and `grad_fn`, batches of the nodes not yet `seen` and of what they saved.

    `links` gets two ids for each reference: a node's, and that of its input or of what it saved.
    """
    readers: dict[int, _NodeReader] = {}

    def reader_for(node: object) -> _NodeReader:
        cls = type(node)
        return readers.get(id(cls)) or readers.setdefault(id(cls), _NodeReader(cls))

    may_overflow_stack = _frees_visited_nodes_recursively()
    # The newest goes first, so that a running sum is blamed and not its last term.
    newest_first = sorted(roots, key=lambda root: -reader_for(root[1]).sequence_number(root[1]))
    for label, root in newest_first:
        pending = [root]
        found: list[object] = []
        while pending:
            if (node := pending.pop()) is not None and id(node) not in seen:
                seen[id(node)] = node  # A node's wrapper may last only while someone holds it.
                reader = reader_for(node)
                inputs = [edge for edge, _ in reader.edges(node)]
                if may_overflow_stack and len(seen) > _MAX_SAFE_DEPTH:
                    reader.metadata(node)[peek.PACKAGE] = inputs
                pending += inputs
                saved = [each for each in reader.saved_by(node) if each is not None]
                found += node, *saved
                for each in inputs + saved:
                    links.extend((id(node), id(each)))
            if len(found) >= _BATCH_OBJECTS or not pending:
                yield label, found
                found = []


def checkpoint_inputs(frame: object) -> list[object]:
    """The inputs of an activation checkpoint, which newer releases keep in `SavedTensor` objects.

    A checkpoint's `SavedTensor` owns its tensor. Any other may point into a node that has died, so
    the search reads only these.
    """
    saved = peek.imported_classes("torch._C._autograd", "SavedTensor")
    arguments = (peek.instance_dict(frame) or {}).get("saved_args", ())
    return [each.data for each in arguments if peek.is_a(each, saved)]


def _frees_visited_nodes_recursively() -> bool:
    """Whether freeing a long graph can overflow the stack once Python has seen its nodes.

    That is so in PyTorch 2.13, and not in 2.11. As a remedy, `walk_graphs` gives each node a list
    of its inputs, which the node keeps alive anyway. They then die with that list, and CPython
    frees nested lists without deep recursion.
    """
    return release_of(peek.module_globals("torch.version")["__version__"]) > (2, 11)
