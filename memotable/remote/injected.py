"""The script that `sys.remote_exec` runs in a process without the hook, to make it listen.

It interrupts the main thread, under any lock, so another thread does the importing.
"""

import _thread


def _listen() -> None:
    try:
        from memotable.remote.listener import listen_briefly

        listen_briefly()
    except Exception:  # This Python may lack memotable. The command says so, and the program not.
        return


def _start() -> None:
    try:
        _thread.start_new_thread(_listen, ())
    except RuntimeError:  # It is exiting, or has no thread left.
        return


if __name__ != "memotable.remote.injected":
    _start()
