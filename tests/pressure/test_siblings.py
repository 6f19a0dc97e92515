"""A worker's idle entries go when an allocation fails in another process of the run.

Each process has a fake device of its own, so the failure is injected.
"""

import pytest

pytestmark = pytest.mark.native

START = """
    import signal, subprocess
    import numpy as np
    from fake_arrays import use_bare_arrays

    if sys.argv[1:]:
        use_bare_arrays()
        result = memotable.asarray(x := np.ones(200 * MiB, "u1"))
        while True:
            print(fake.free_memory(0) // MiB, flush=True)
            sys.stdin.readline() or os._exit(0)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = subprocess.Popen([sys.executable, __file__, "worker"], **pipes)
    assert int(worker.stdout.readline()) < 624

    def is_tried_again():
        fake.fail("cuMemAlloc_v2", 1, 2)
        return cu.result("cuMemAlloc_v2", np.zeros(1, "u8"), MiB) == 0

    def free_in_worker():
        print(file=worker.stdin, flush=True)
        return int(worker.stdout.readline())
"""


def test_the_allocation_waits_for_the_workers_memory_and_succeeds(run):
    run(f"""{START}
    assert is_tried_again()
    assert free_in_worker() > 800
    assert not is_tried_again()  # Nobody has anything left.
    """)


def test_a_worker_that_has_died_is_not_asked(run):
    run(f"""{START}
    worker.kill(), worker.wait()
    assert not is_tried_again()
    """)


def test_a_worker_that_is_stopped_is_given_up_on(run):
    run(f"""{START}
    worker.send_signal(signal.SIGSTOP)
    answers = [is_tried_again() for _ in range(100)]  # A wait for each would exceed the timeout.
    worker.kill()
    assert all(answers)
    """)


def test_a_worker_on_another_device_is_not_asked(run):
    code = f"""{START}
    cu.start(1)
    assert not is_tried_again()
    assert free_in_worker() < 624
    """
    run(code, FAKE_CUDA_DEVICES=2)
