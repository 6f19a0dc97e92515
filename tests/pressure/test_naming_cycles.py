"""Naming the cycle that holds dead arrays."""

import gc

import pytest

from memotable.libraries.memory import HOST
from memotable.pressure.cycles import examine

torch = pytest.importorskip("torch")


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, []
        if parent is not None:
            parent.children.append(self)

    def __repr__(self):
        raise AssertionError("the program's code has run")


class Trainer:
    def __init__(self):
        self.hook, self.weights = self.step, torch.ones(1000)

    def step(self):
        pass


def a_dict():
    state = {"array": torch.ones(1000)}
    state["self"] = state


def a_tree():
    Node(Node()).data = [torch.ones(1000)]


def a_saved_error():
    batch = torch.ones(1000)
    try:
        raise ValueError(len(batch))
    except ValueError as error:
        saved = error
    return type(saved)


def the_larger_of_two():
    Trainer()
    small = [torch.ones(10)]
    small.append(small)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (a_dict, ["<dict>['self']"]),
        (a_tree, ["<Node>.parent.children[0]", "<Node>.children[0].parent"]),
        (Trainer, ["<Trainer>.hook.__self__"]),
        (the_larger_of_two, ["<Trainer>.hook.__self__"]),
        (lambda: Node(Node()), [None]),
    ],
)
def test_a_cycle_is_spelled_as_python(make, names):
    make()
    assert examine(2, HOST).cycle in names
    assert gc.get_debug() == 0 == len(gc.garbage)


def test_a_saved_error_names_its_function():
    a_saved_error()
    assert "<the variables of a_saved_error()>" in examine(2, HOST).cycle


def test_a_program_that_saves_its_garbage_keeps_it():
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        a_dict()
        assert examine(2, HOST).cycle is None
        assert gc.get_debug() == gc.DEBUG_SAVEALL
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
