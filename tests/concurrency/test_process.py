"""Import, exit and fork, each in a process of its own."""

import os

import pytest
from support import run_python


def test_importing_starts_nothing():
    done = run_python("""
        import sys, threading
        import memotable
        from memotable.cuda.context import all_backends
        print(threading.active_count(), "cupy" in sys.modules, all_backends())
    """)
    assert (done.stdout, done.stderr) == ("1 False []\n", "")


def test_a_program_can_look_at_every_object():
    """A hunt for leaks reads attributes and buffers, also just after host memory has gone."""
    done = run_python("""
        import contextlib, gc, warnings
        import numpy as np
        import memotable
        from lifetimes import no_daemon

        table, x = memotable.MemoTable(), np.ones(8 << 20)
        kept = [table.shared(x) for _ in range(3)]
        warnings.simplefilter("ignore")
        with no_daemon():
            del x
            for obj in gc.get_objects():
                for name in "value", "raw", "contents", "data":
                    with contextlib.suppress(Exception):
                        getattr(obj, name)
                with contextlib.suppress(Exception):
                    memoryview(obj).cast("B")[::4096][:4096].tobytes()
        print("done")
    """)
    assert (done.returncode, done.stdout) == (0, "done\n")


def test_exit_with_live_entries_and_a_copy_in_flight():
    done = run_python("""
        import atexit, threading
        import numpy as np
        import memotable
        from lifetimes import Cycle
        from support import same

        x, large = np.ones(100), np.ones(1 << 22)
        atexit.register(lambda: (same(memotable.shared(x + 1), x + 1), print('checked')))
        kept = memotable.shared(x), memotable.asarray(large), memotable.MemoTable().buffer(x)
        Cycle(memotable.shared(np.ones(5)))
        backend = memotable.default_table().backend
        stream = backend.create_stream()
        if backend.name == "emulated":
            hold = backend.hold(stream)
            hold.__enter__()
        memotable.upload_async(large, stream=stream)
        memotable.shared(np.ones(7), stream=stream)
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "checked\n", "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_the_device_alone():
    done = run_python("""
        import gc, os, sys, warnings
        import numpy as np
        import memotable
        from lifetimes import Cycle
        from support import same

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        table = memotable.default_table()
        x, y = np.ones(1 << 20), np.ones(4)
        d, buffer = table.shared(x), table.buffer(y)
        Cycle(table.shared(np.ones(5)))
        if os.fork() == 0:
            del x, d
            gc.collect()
            buffer.free()
            for call in (table.shared, table.asarray, memotable.upload, lambda _: table.reclaim()):
                try:
                    call(y)
                except memotable.BackendError as error:
                    print("spawn" in str(error), end=" ")
            print(len(table), getattr(table.backend, "errors", []))
            table.close()
            sys.exit()
        assert os.wait()[1] == 0
        same(d, x)
        x[300_000] = 2
        same(table.shared(x), x)
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True True True True 0 []\n", "")
