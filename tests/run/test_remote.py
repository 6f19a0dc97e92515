"""`memotable report PID` and `memotable reclaim PID`: what they show, and whom they reach."""

import json
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
from fake_driver import fake_driver_environment
from support import NEW_ARRAY, MiB, eventually, start_python
from targets import socket_names, target

from memotable.remote import client
from memotable.run.commands import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

HOLDING = """
    import memotable, numpy as np
    memotable.install()
    kept = memotable.asarray(x := np.ones(MiB))
    globals()["\\x1b[2J<script>"] = memotable.asarray(y := np.ones(MiB // 4))
    pause()
"""


@pytest.fixture
def command(capsys):
    def command(*words, status=0):
        returned, (out, err) = main(list(map(str, words))), capsys.readouterr()
        assert returned == status, err
        return err if status else out

    return command


@pytest.fixture
def impatient(monkeypatch):
    for name in "_HOOKED_TIMEOUT_S", "_INJECTED_TIMEOUT_S":
        monkeypatch.setattr(client, name, 0.1)


@pytest.fixture(scope="module")
def holder():
    with target(HOLDING) as process:
        yield process


def test_the_report_names_the_holders_while_the_main_thread_is_blocked(holder):
    done = start_python("-m", "memotable", "report", str(holder.pid))
    assert (done.returncode, done.stderr) == (0, "")
    assert "__main__.kept" in done.stdout
    assert "[2J<script>" in done.stdout
    assert "\x1b" not in done.stdout


def test_the_extension_chooses_the_form(holder, command, tmp_path):
    for name in "r.txt", "r.json", "r.html":
        assert command("report", holder.pid, "--output", tmp_path / name) == ""
    assert (tmp_path / "r.txt").read_text().startswith("memotable report")
    largest = json.loads((tmp_path / "r.json").read_text())["holders"]
    assert ("__main__.kept", 8 * MiB) in [(each["path"], each["nbytes"]) for each in largest]
    assert "&lt;script&gt;" in (tmp_path / "r.html").read_text()
    error = command("report", holder.pid, "--output", tmp_path / "no/r.txt", status=2)
    assert "its folder does not exist" in error


@pytest.mark.parametrize("words", ["report", "report 0", "reclaim x", "report 1 --output r.pdf"])
def test_bad_arguments_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())


def test_reclaim_collects_and_evicts_on_each_device_in_use_and_touches_no_other(command):
    code = """
        import gc, memotable, numpy as np
        from memotable.libraries.memory import LibraryMemory
        gc.disable()
        backend = memotable.testing.EmulatedBackend(devices=3)
        backend.framework.libraries = [library := LibraryMemory()]
        library.name, library.clear_caches = "cupy", (cleared := []).append
        table, x = memotable.install(memotable.MemoTable(backend=backend)).table, np.ones(MiB)
        for device in 1, 2:
            with backend.use_device(device):
                cycle = [table.asarray(x)]
                cycle.append(cycle)
        del cycle
        for _ in range(3):
            pause((len(table), cleared, sorted(backend.devices), backend.errors))
    """
    with target(code) as process:
        assert "unreachable" in command("report", process.pid)
        text = command("reclaim", process.pid)
        assert "device 1: freed 8.0 MiB (0 entries)" in text
        assert "\ndevice 2: " in text
        assert process.go_on() == "(2, [], [1, 2], [])"
        assert command("reclaim", process.pid, "--evict", "--caches").count("(1 entry)") == 2
        assert process.go_on() == "(0, [1, 2], [1, 2], [])"


def test_cuda_starts_only_on_the_device_that_a_library_uses(command):
    code = """
        import ctypes, memotable
        from fake_driver import cu, fake
        from memotable.libraries.numba.memory import MEMORY
        memotable.install()
        pause()
        pause(fake.calls("cuInit"))
        cu.start(1)
        MEMORY.devices = lambda: [1]
        pause()
        active, flags = ctypes.c_int(), ctypes.c_uint()
        cu.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
        pause((active.value, fake.misuses()))
    """
    with target(code, **fake_driver_environment(FAKE_CUDA_DEVICES=2)) as process:
        assert "Device" not in command("report", process.pid)
        assert "nothing to reclaim" in command("reclaim", process.pid)
        assert process.go_on() == "0"
        process.go_on()
        assert "Device cuda:1" in command("report", process.pid)
        assert command("reclaim", process.pid).startswith("device 1: ")
        assert process.go_on() == "(0, 0)"


def test_each_process_of_a_run_answers_for_itself(command, tmp_path):
    code = """
        import multiprocessing, memotable, numpy as np

        def work(name, pipe):
            globals()[name] = memotable.asarray(np.ones(MiB))
            pipe.send(os.getpid())
            pipe.recv()

        if __name__ == "__main__":
            ours, theirs = multiprocessing.Pipe()
            pids = [os.getpid()]
            for how in "fork", "spawn":
                context = multiprocessing.get_context(how)
                context.Process(target=work, args=(f"in_{how}", theirs), daemon=True).start()
                pids.append(ours.recv())
            in_main = memotable.asarray(np.ones(MiB))
            pause(pids)
    """
    names = "in_main", "in_fork", "in_spawn"
    with target(code, "-m", "memotable", "run", folder=tmp_path) as process:
        for pid, name in zip(json.loads(process.first), names, strict=True):
            text = command("report", pid)
            assert [each for each in names if each in text] == [name]


def test_a_stopped_or_dead_process_is_named_and_leaves_nothing(command):
    code = """
        import memotable
        memotable.install()
        if not (child := os.fork()):
            sys.stdin.readline()
            os._exit(0)
        pause(child)
    """
    with target(code, status=-signal.SIGKILL) as process:
        eventually(lambda: socket_names(int(process.first)))
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        assert "is stopped: `kill -CONT" in command("report", process.pid, status=1)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert "has ended" in command("reclaim", process.pid, status=1)
        assert socket_names(process.pid) == set()  # Its child lives on, without the socket.
    assert "does not exist" in command("report", process.pid, status=1)


def test_a_process_that_is_not_python_is_left_alone(command, impatient):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        error = command("report", process.pid, status=1)
    assert "does not have memotable's hook" in error
    assert "memotable run" in error
    assert process.returncode == 0


def test_neither_a_thread_nor_the_command_is_taken_for_a_target(command):
    assert "this very command" in command("report", os.getpid(), status=1)
    errors = []
    thread = threading.Thread(
        target=lambda: errors.append(command("report", threading.get_native_id(), status=1))
    )
    thread.start()
    thread.join()
    assert f"is a thread of process {os.getpid()}" in errors[0]


@needs_root
def test_only_the_same_user_or_root_may_ask(holder, command):
    code = f"""
        import memotable, socket
        from memotable.remote.protocol import Request
        from memotable.run.commands.ask import ask_and_show
        sys.stderr = sys.stdout
        os.setuid(54321)
        memotable.install()
        ask_and_show({holder.pid}, Request("report"))
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect({socket_names(holder.pid).pop()!r})
            pause(connection.makefile().read().strip())
    """
    with target(code) as process:
        assert "belongs to another user" in process.first
        assert process.line() == '{"error": "only its own user or root may ask"}'
        assert "nothing to reclaim" in command("reclaim", process.pid)


def test_a_listener_that_only_has_the_name_is_not_asked(command, impatient):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        code = f"""
            import socket
            with socket.socket(socket.AF_UNIX) as server:
                server.bind("\\0memotable-{other.pid}-" + "0" * 16)
                server.listen()
                pause()
                with server.accept()[0] as connection:
                    pause(connection.recv(100))
        """
        with target(code) as process:
            assert "does not have memotable's hook" in command("report", other.pid, status=1)
            assert process.go_on() == "b''"


def test_whatever_a_target_sends_stays_text(command):
    code = r"""
        import socket
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(f"\0memotable-{os.getpid()}-" + "0" * 16)
            server.listen()
            print(flush=True)
            for reply in (
                rb'{"result": "\u001b[2J\r\ud800"}', rb'{"error": "\u001b[2J\n"}',
                b'{"result": "[]"}', b"[" * 100_000, None,
            ):
                with server.accept()[0] as connection:
                    connection.sendall(b"ready\n")
                    connection.recv(100)
                    reply and connection.sendall(reply + b"\n")
    """
    with target(code) as process:
        assert command("reclaim", process.pid) == "\\x1b[2J\\r\\ud800\n"
        for part in "\\x1b[2J\\n\n", "cannot show", "not memotable's", "without an answer":
            assert part in command("report", process.pid, status=1)


def test_a_request_that_has_timed_out_is_not_carried_out_later(command, monkeypatch):
    code = """
        import ctypes, memotable, numpy as np
        memotable.install()
        memotable.shared(x := np.ones(MiB))
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        byte = ctypes.create_string_buffer(1)
        list(map(lambda f, *a: f(*a), [libc.write, libc.read], [1, 0], [b"\\n", byte], [1, 1]))
        pause()
        pause(len(memotable.default_table()))
    """
    with target(code) as process:
        with monkeypatch.context() as patch:
            patch.setattr(client, "_READY_TIMEOUT_S", 0.1)
            assert "holds the GIL" in command("reclaim", process.pid, "--evict", status=1)
        process.go_on()
        command("report", process.pid)
        assert process.go_on() == "1"


@pytest.mark.skipif(not hasattr(sys, "remote_exec"), reason="needs Python 3.14")
@needs_root  # Others may lack the right to trace a process that is not their child.
def test_python_3_14_reaches_a_process_that_has_not_imported_memotable(command):
    code = """
        import select
        print(flush=True)
        while not select.select([0], [], [], 0.01)[0]:
            pass
    """
    with target(code) as process:
        assert command("report", process.pid).startswith("memotable report")
        assert "nothing to reclaim" in command("reclaim", process.pid)
        eventually(lambda: not socket_names(process.pid), seconds=60)


@pytest.mark.cuda
@pytest.mark.native
@pytest.mark.parametrize(("library", "new"), NEW_ARRAY.items())
def test_each_librarys_holders_are_named_and_its_garbage_freed(command, tmp_path, library, new):
    pytest.importorskip(library)
    code = f"""
        import gc, weakref, {library}
        gc.disable()
        kept, *cycle = [{new} for n in (64, 32)]
        dead = weakref.ref(cycle[0])
        cycle.append(cycle)
        del cycle
        pause()
        pause(dead() is None)
    """
    run = "-m", "memotable", "run"
    with target(code, *run, folder=tmp_path, MEMOTABLE_BACKEND="cuda") as process:
        text = command("report", process.pid)
        assert re.search(r"64.0 MiB .*__main__.kept", text), text
        assert re.search(r"32.0 MiB .*unreachable", text), text
        assert "64.0 MiB is held by __main__.kept" in command("reclaim", process.pid)
        assert process.go_on() == "True"
