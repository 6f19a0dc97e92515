"""Keeping the suite's own heap out of each test's collections and searches for holders.

With PyTorch, JAX and thousands of collected tests, it has about a million objects. One pass over
them takes longer than most tests do.
"""

import gc
import itertools
import sys
from types import ModuleType

from memotable.diagnostics.search.walk import Walk

_TESTS_BETWEEN_THAWS = 500
_tests = itertools.count()


def freeze():
    """Collect the last test's garbage, and leave all that survives out of later collections."""
    if not next(_tests) % _TESTS_BETWEEN_THAWS:  # Some frozen objects have become garbage since.
        gc.unfreeze()
    gc.collect()
    gc.freeze()


def _library_namespaces(test_module):
    """A module that a test has made has no spec, and is not a library."""
    modules = {n: m for n, m in sys.modules.copy().items() if issubclass(type(m), ModuleType)}
    namespaces = {n: object.__getattribute__(m, "__dict__") for n, m in modules.items()}
    libraries = {name for name, namespace in namespaces.items() if namespace.get("__spec__")}
    libraries -= {"memotable", test_module.__name__}
    return [each for name, each in namespaces.items() if name.partition(".")[0] in libraries]


def narrow_searches(monkeypatch, item):
    """Make searches pass over the globals of imported libraries, and pytest's other tests."""
    start, session = Walk.__init__, item.session

    def start_past_them(walk, *arguments, **options):
        start(walk, *arguments, **options)
        plugins = session.config.pluginmanager.get_plugins()
        others = (each for each in session.items if each is not item)
        for each in itertools.chain(_library_namespaces(item.module), plugins, others):
            walk.seen.add(id(each))

    monkeypatch.setattr(Walk, "__init__", start_past_them)
