"""A program that listens for `memotable report PID` behaves as it would without."""

import contextlib
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
from signals import Timeout, count_points, strikers
from support import eventually, sample_size
from targets import socket_names, target

import memotable
from memotable.remote.client import ask
from memotable.remote.listener import set_listening
from memotable.remote.protocol import READY, RemoteError, Request

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def answers(pid):
    return '"holders"' in ask(pid, Request("report"))


def test_it_listens_only_while_the_hook_is_installed():
    memotable.uninstall()
    threads = set(threading.enumerate())
    with memotable.install():
        with memotable.install():
            names = socket_names(os.getpid())
        assert len(names) == 1
        assert socket_names(os.getpid()) == names
        assert set(threading.enumerate()) <= threads
    assert socket_names(os.getpid()) == set()


def test_an_interrupt_comes_out_and_leaves_no_socket_and_no_blocked_signal():
    def start_and_stop():
        set_listening(True)
        set_listening(False)

    def sockets():
        paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        return {path for path in paths if Path(path).is_socket()}

    start_and_stop()
    before, mask = sockets(), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    for striker in strikers(count_points(start_and_stop), 0, sample_size(60, 10_000)):
        try:
            striker.run(start_and_stop)
        except (Timeout, KeyboardInterrupt):
            pass
        else:
            assert striker.struck is None
        set_listening(True)
        assert len(socket_names(os.getpid())) == 1, striker.struck
        set_listening(False)
        assert socket_names(os.getpid()) == set(), striker.struck
        assert sockets() <= before, striker.struck
        assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == mask, striker.struck


def test_the_hook_works_where_no_socket_can_be_made(monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr("memotable.remote.listener.Socket", refuse)
    with memotable.install():
        assert socket_names(os.getpid()) == set()


def test_malformed_and_abandoned_requests_do_no_harm():
    code = """
        import memotable
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        memotable.install()
        pause()
    """
    with target(code) as process:
        descriptors = set(os.listdir(f"/proc/{process.pid}/fd"))
        for request in b"\xff\0", b"report", b"reclaim all\n", b"print(1)\n", b"x" * 10_000:
            with process.connect() as connection:
                assert connection.recv(100) == READY
                connection.sendall(request)
                assert b"does not know that request" in connection.recv(1000)
        process.connect().close()
        with process.connect() as connection:
            assert connection.recv(100) == READY
            connection.shutdown(socket.SHUT_RD)
            connection.sendall(b"report\n")
        with contextlib.ExitStack() as silent:
            silent.enter_context(process.connect())
            assert answers(process.pid)

            def crowd_it():  # An earlier connection may end meanwhile, and leave a place.
                for _ in range(40):
                    silent.enter_context(process.connect())
                    answers(process.pid)

            with pytest.raises(RemoteError, match="busy"):
                crowd_it()
        eventually(lambda: set(os.listdir(f"/proc/{process.pid}/fd")) == descriptors)
        assert answers(process.pid)


def test_a_program_may_close_every_descriptor_and_reuse_the_numbers():
    code = """
        import memotable, socket
        memotable.install()
        pause()
        pairs = [socket.socketpair() for _ in range(8)]
        high = [(os.dup2(a.detach(), 100 + n), b) for n, (a, b) in enumerate(pairs)]
        high = [(a, os.dup2(b.detach(), 200 + a)) for a, b in high]
        for number, (a, b) in enumerate(high, 3):  # This takes the listener's and the request's.
            os.dup2(a, number)
            os.write(b, b"report\\n")
        pause()
        memotable.uninstall()
        for number, (a, b) in enumerate(high, 3):
            os.write(number, b"mine")
        pause({(os.read(number, 99), os.read(b, 99)) for number, (a, b) in enumerate(high, 3)})
    """
    with target(code) as process, process.connect() as connection:
        assert connection.recv(100) == READY
        before = socket_names(process.pid)
        process.go_on()
        eventually(lambda: socket_names(process.pid) - before)
        assert answers(process.pid)
        assert process.go_on() == str({(b"report\n", b"mine")})


def test_it_takes_no_standard_descriptor_and_no_signal_and_is_not_inherited():
    code = """
        import memotable, subprocess
        stdin = os.dup(0)
        os.close(0)
        memotable.install()
        assert os.dup(stdin) == 0
        assert signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) == set()
        listing = subprocess.check_output(["ls", "-l", "/proc/self/fd"], close_fds=False)
        pause(b"socket" in listing)
        pause(int(signal.sigwait([signal.SIGTERM])))
    """
    with target(code, OPENBLAS_NUM_THREADS="1") as process:
        assert process.first == "False\n"
        process.terminate()
        assert process.go_on() == str(int(signal.SIGTERM))


def test_a_fork_warns_only_of_the_programs_own_threads():
    code = """
        counts = set()
        os.register_at_fork(before=lambda: counts.add(len(os.listdir("/proc/self/task"))))
        import memotable
        memotable.remote.listener._PAUSES_FOR_FORKS = True  # Python 3.11 has no such warning.
        memotable.install()
        warnings.simplefilter("always")
        for _ in range(20):
            os.waitpid(os.fork() or os._exit(0), 0)
        pause(counts)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        with warnings.catch_warnings(record=True) as seen:
            os.waitpid(os.fork() or os._exit(0), 0)
        pause(len(seen))
    """
    with target(code, OPENBLAS_NUM_THREADS="1") as process:
        assert process.first == "{1}\n"
        assert answers(process.pid)
        assert process.go_on() == ("1" if sys.version_info >= (3, 12) else "0")


def test_the_exit_waits_for_work_in_hand_but_not_for_a_silent_client():
    code = """
        import atexit, gc, memotable, numpy as np
        from memotable.remote import serving
        gc.disable()
        atexit.register(lambda: print(steps))
        memotable.install()
        memotable.shared(np.ones(MiB))
        steps, begun = [], threading.Event()

        class Garbage:
            def __del__(self):
                begun.set()
                while not serving._is_exiting:
                    time.sleep(0.001)
                steps.append("collected")

        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        print(flush=True)
        begun.wait()
        sys.exit(3)
    """
    with target(code, status=3) as process, process.connect(), process.connect() as connection:
        assert connection.recv(100) == READY
        connection.sendall(b"reclaim\n")
        assert process.line() == "['collected']"
