"""Answering `memotable report PID` and `memotable reclaim PID` from inside a running process.

Start with `protocol.py`. In the target, `listener.py` accepts connections, `serving.py` handles
each, and `answers.py` does the work. `client.py` is the command's end.
"""
