"""Things to hold arrays in, and ways to look for them."""

import contextlib
import sys
import types
import weakref

import numpy as np
from support import run_python

from memotable.diagnostics.holders import HolderQuery, find_holders
from memotable.diagnostics.search.allocations import KnownBlock


class Box:
    def __init__(self, value=None):
        self.value = value

    def method(self):
        pass


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


class Tracker:
    """Makes arrays and finds their holders, without being one."""

    def __init__(self):
        self.refs = []

    def new(self, array=None):
        array = np.zeros(16) if array is None else array
        self.refs.append(weakref.ref(array))
        return array

    def find(self, **options):
        return find_holders(HolderQuery(self.refs), **options)

    def holder(self):
        findings = self.find(seconds=60)
        assert findings.complete
        (holder,) = findings.hosts
        return holder


def find_range(pointer, nbytes):
    return find_holders(HolderQuery([], [pointer], [KnownBlock(pointer, nbytes)]), 60).pointers[0]


def find_strays(claims=(), strays=1000):
    return find_holders(HolderQuery(claims=claims, strays=strays), 60).strays


def strays_of_app():
    return [stray for stray in find_strays() if "app." in stray.holder.path]


def totals(report):
    """The bytes and the count of each holder in the module `app`, largest first."""
    rows = report.to_dict()["holders"]
    return {row["path"]: (row["nbytes"], row["arrays"]) for row in rows if "app." in row["path"]}


def row_of(report, path):
    return next(row for row in report.to_dict()["holders"] if row["path"] == path)


def words(report):
    """The text, with its wrapping undone."""
    return " ".join(str(report).split())


@contextlib.contextmanager
def temporary_module(name):
    previous = sys.modules.get(name)
    module = sys.modules[name] = types.ModuleType(name)
    try:
        yield module
    finally:
        del sys.modules[name]
        if previous is not None:
            sys.modules[name] = previous
        vars(module).clear()


def abandon(value):
    box = Box(value)
    box.cycle = (box,)


def run_script(source):
    done = run_python(source)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
